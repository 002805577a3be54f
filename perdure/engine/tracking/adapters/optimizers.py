"""The adapters for optimizers: ordinary ones, and ZeRO, whose state is partitioned among the ranks."""

import json
import logging
import sys
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from perdure import torch_private
from perdure.engine.tracking.adapters.base import SET_UP, Models, Stateful, scalars, some, with_scalars
from perdure.engine.tracking.adapters.in_place import loading_in_place
from perdure.errors import UsageError
from perdure.state.format import optimizer_state, shards
from perdure.state.format.values import Partition
from perdure.state.restore.saved import SavedState
from perdure.state.restore.stored import Reading, StoredTensor

_log = logging.getLogger(__name__)

_ADDED_GROUPS = "perdure/added_groups"  # the first release kept this in the state, in place of a layout

# Identifies one parameter of a group. It is the parameter's key if a tracked module has it, its shape if a tracked
# module once had it and has replaced it, and otherwise None.
_Entry = str | list[int] | None


class Optimizer(Stateful):
    """Saves an optimizer's state, and which parameters its groups hold if the script has changed that."""

    def __init__(self, name: str, target: torch.optim.Optimizer, models: Models) -> None:
        super().__init__(name, target, models)
        self._held = self._parameters_by_group()
        self._regrouped = False  # the groups have changed since `job.track`, in this process or an earlier one

    @property
    def live_state(self) -> dict[torch.Tensor, Any]:
        return self.target.state  # type: ignore[no-any-return]

    def follow(self, target: torch.optim.Optimizer) -> bool:
        replaced, before = super().follow(target), self._held
        self._held = self._parameters_by_group()
        regrouped = _ids(self._held) != _ids(before)
        self._regrouped |= regrouped
        return replaced or regrouped

    def state(self) -> dict[str, Any]:
        return optimizer_state.by_name(self._state_dict(), self.names())

    def structure(self) -> dict[str, str]:
        others = sum(entries.count(None) for entries in self._entries())
        return super().structure() | {SET_UP + self.name: f"one with {others:,} parameters outside the tracked modules"}

    def layout(self) -> str | None:
        """Return each group's parameters as JSON, or None while they are still those that `job.track` found."""
        replaced = self._models.replaced
        outdated = bool(replaced) and any(parameter in replaced for parameter in self.parameters())
        return json.dumps(self._entries()) if self._regrouped or outdated else None

    def read(self, saved: SavedState) -> Any:
        """Read the saved state. Tensors that the optimizer already has are read straight into their own memory."""
        parameters, stepped_here, prefix = self.parameters(), self._stepped_here(), f"{self.name}/state/"
        order = self._order(saved.outline(self.name, all_partitions=False)) or range(len(parameters))
        owners = {f"{prefix}{key}": parameter for key, parameter in zip(order, parameters, strict=False)}
        taken: set[int] = set()

        def destination(stored: StoredTensor) -> torch.Tensor | None:
            owner = stored.key
            while owner and owner not in owners:
                owner = owner.rpartition("/")[0]
            if not owner:
                return None
            parameter, key = owners[owner], stored.key.removeprefix(f"{owner}/")
            if parameter not in stepped_here:
                return torch.empty(0, device="meta")
            live = self.live_state.get(parameter, {}).get(key)
            if _can_hold(live, stored) and (address := shards.local_part(live)[0].data_ptr()) not in taken:
                taken.add(address)
                return live  # type: ignore[no-any-return]
            return _state_like(parameter, stored)

        return saved.load(self.name, destination, all_partitions=self._needs_all_partitions(saved))

    def restore_foreign(self, saved: Any) -> None:
        if not isinstance(saved, dict) or not saved.keys() >= {"state", "param_groups"}:
            raise self.mismatch("it is not an optimizer's state_dict")
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        with Reading() as reading:
            for parameter, index in zip(self.parameters(), indices, strict=False):
                for key, value in (state := saved["state"].get(index, {})).items():
                    stored = StoredTensor.of(value) if torch.is_tensor(value) else None
                    if stored and (tensor := _state_like(parameter, stored)) is not None:
                        state[key] = reading.fill(tensor, stored)
        self.restore(saved)

    def restore_early(self, saved: dict[str, Any], layout: str | None) -> None:
        """Restore all but the groups that were added after `job.track`, since the script may add them again."""
        now = self._entries()
        then = json.loads(layout) if layout else now if _ADDED_GROUPS in saved else None
        if then is not None:
            if then[: len(now)] != now:
                _log.debug("%s is not restored early: its groups had other parameters when saved", self.name)
                return
            groups = saved["param_groups"][: len(now)]
            state = {i: saved["state"][i] for group in groups for i in group["params"] if i in saved["state"]}
            saved = {key: value for key, value in saved.items() if key != _ADDED_GROUPS}
            saved |= {"state": state, "param_groups": groups}
        self.restore(saved)

    def restore_at_resume_point(self, saved: SavedState, layout: str | None) -> None:
        if layout:
            self._regroup(json.loads(layout))
        self.restore(self.read(saved))

    def restore(self, saved: dict[str, Any]) -> None:
        saved = optimizer_state.by_index(saved, self._order(saved))
        if added := saved.pop(_ADDED_GROUPS, None):
            self._regroup(self._entries()[: len(saved["param_groups"]) - len(added)] + added)
        now, then = ([len(g["params"]) for g in gs] for gs in (self.target.param_groups, saved["param_groups"]))
        if now != then:
            raise self.mismatch(f"its groups had {then} parameters and now have {now}")
        known = self.target.defaults.keys() & self.target.param_groups[0].keys()
        try:
            with loading_in_place(self.target):
                self._load_state_dict(saved)
                if missing := known - self.target.param_groups[0].keys():
                    raise self.mismatch(f"it lacks {some(missing)}; was it another kind of optimizer?")
        except KeyError as error:
            raise self.mismatch(f"it lacks {error}; was it another kind of optimizer?") from None
        self._undo_casts(saved)
        torch_private.mark_as_stepped(self.target)

    def setting_name(self, key: str, group: int) -> str:
        return f"{key} of group {group}" if len(self.target.param_groups) > 1 else key

    def change_settings(self, new: Mapping[str, Any]) -> None:
        for index, group in enumerate(self.target.param_groups):
            names = {key: self.setting_name(key, index) for key in scalars(group)}
            group.update(with_scalars(group, {key: new[name] for key, name in names.items() if name in new}))

    def settings(self) -> dict[str, Any]:
        return {
            self.setting_name(key, index): value
            for index, group in enumerate(self.target.param_groups)
            for key, value in scalars(group).items()
            if key != "initial_lr"
        }

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def names(self) -> list[optimizer_state.Key]:
        """Return the name of each parameter, or its index if no tracked module has it."""
        return [self._models.names.get(parameter, index) for index, parameter in enumerate(self.parameters())]

    def _state_dict(self) -> dict[str, Any]:
        return dict(self.target.state_dict())

    def _order(self, saved: Any) -> list[optimizer_state.Key] | None:
        """Return the saved key of each parameter. They are matched by position if any has another name now."""
        then, now = optimizer_state.keys_of(saved), self.names()
        return now if then and set(then) == set(now) else then

    def _parameters_by_group(self) -> list[list[nn.Parameter]]:
        return [list(group["params"]) for group in self.target.param_groups]

    def _entries(self) -> list[list[_Entry]]:
        keys, replaced = self._models.keys, self._models.replaced
        groups = self._parameters_by_group()
        return [[keys.get(p) or (list(p.shape) if p in replaced else None) for p in group] for group in groups]

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        self.target.load_state_dict(saved)

    def _stepped_here(self) -> set[torch.Tensor]:
        """Return the parameters whose optimizer state this rank holds."""
        return set(self.parameters())

    def _needs_all_partitions(self, saved: SavedState) -> bool:
        return True

    def _regroup(self, layout: list[list[_Entry]]) -> None:
        """Give each group the parameters that it had when `layout` was saved."""
        self._regrouped, groups, now = True, self.target.param_groups, self._entries()
        by_key = {key: parameter for parameter, key in self._models.keys.items()}
        others = iter([p for p in self.parameters() if p not in self._models.keys and p not in self._models.replaced])

        def parameter_for(entry: _Entry) -> torch.Tensor:
            if isinstance(entry, list):  # a replaced parameter: a placeholder keeps the later ones' indices
                placeholder = nn.Parameter(shards.local_part(groups[0]["params"][0])[0].new_zeros(entry))
                self._models.replaced[placeholder] = True
                return placeholder
            if (parameter := by_key.get(entry) if entry else next(others, None)) is None:
                raise self.mismatch(f"it trained {entry or 'a parameter'}, which is in no tracked module")
            return parameter

        alike = next((i for i, pair in enumerate(zip(now, layout, strict=False)) if pair[0] != pair[1]), None)
        kept = min(len(now), len(layout)) if alike is None else alike
        for _ in range(sum(entries.count(None) for entries in now[:kept])):
            next(others)
        _log.debug("%s: keeping %d of %d groups, and rebuilding %d", self.name, kept, len(now), len(layout) - kept)
        self._replace_groups(kept, [[parameter_for(entry) for entry in entries] for entries in layout[kept:]])

    def _replace_groups(self, first: int, parameters: list[list[torch.Tensor]]) -> None:
        groups = self.target.param_groups
        del groups[first + len(parameters) :]
        for group, ours in zip(groups[first:], parameters, strict=False):
            group["params"][:] = ours
        for ours in parameters[len(groups) - first :]:
            groups.append({**groups[0], "params": ours})

    def _undo_casts(self, saved: dict[str, Any]) -> None:
        """Undo torch's cast of loaded state to the parameter's dtype, which would ruin fp32 moments of bf16 weights."""
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        for parameter, index in zip(self.parameters(), indices, strict=True):
            for key, value in saved["state"].get(index, {}).items():
                loaded = self.live_state.get(parameter, {}).get(key)
                if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                    self.live_state[parameter][key] = value.to(loaded.device)


class ZeroOptimizer(Optimizer):
    """Each rank saves its own partition, under an ordinary optimizer's keys.

    ZeRO's own `state_dict` is avoided because it needs all the state gathered on one rank.
    """

    def __init__(self, name: str, target: Any, models: Models) -> None:
        super().__init__(name, target, models)
        if torch_private.overlaps_with_ddp(target):
            raise UsageError(f"cannot track {name}: with overlap_with_ddp=True, ZeRO has no state until it has trained")
        self._first_groups = len(target.param_groups)

    @staticmethod
    def takes(target: Any) -> bool:
        module = sys.modules.get("torch.distributed.optim")
        return module is not None and isinstance(target, module.ZeroRedundancyOptimizer)

    @property
    def live_state(self) -> dict[torch.Tensor, Any]:
        return self.target.optim.state  # type: ignore[no-any-return]

    def _state_dict(self) -> dict[str, Any]:
        state = self.live_state
        own = Partition({index: state[p] for index, p in enumerate(self.parameters()) if p in state})
        return torch.optim.Optimizer.state_dict(self.target) | {"state": own}

    def structure(self) -> dict[str, str]:
        """Include the partition: a restore can add groups, but cannot repartition the existing ones."""
        structure, first = super().structure(), self._entries()[: self._first_groups]
        structure[SET_UP + self.name] += f" and the partition {xxhash.xxh32_hexdigest(repr(first).encode())}"
        return structure

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        torch.optim.Optimizer.load_state_dict(self.target, saved | {"state": {}})
        index, local = {parameter: index for index, parameter in enumerate(self.parameters())}, self.target.optim
        groups = [
            group | {"params": [index[parameter] for parameter in ours["params"]]}
            for group, ours in zip(saved["param_groups"], local.param_groups, strict=True)
        ]
        state = {i: saved["state"][i] for group in groups for i in group["params"] if i in saved["state"]}
        local.load_state_dict({"state": state, "param_groups": groups})

    def _replace_groups(self, first: int, parameters: list[list[torch.Tensor]]) -> None:
        if first < len(self.target.param_groups):
            raise self.mismatch("its groups had other parameters, and ZeRO can only be given more groups")
        for ours in parameters:
            self.target.add_param_group({"params": ours})

    def _stepped_here(self) -> set[torch.Tensor]:
        return {parameter for group in self.target.optim.param_groups for parameter in group["params"]}

    def _needs_all_partitions(self, saved: SavedState) -> bool:
        return bool(saved.source.world_size != self.target.world_size)


def _ids(groups: list[list[nn.Parameter]]) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]


def _can_hold(live: Any, stored: StoredTensor) -> bool:
    """Whether `stored` can be read straight into `live`."""
    if not (type(live) in shards.PLAIN or shards.is_dtensor(live)) or live.is_sparse:
        return False
    return bool(live.shape == stored.shape and live.dtype == stored.dtype)


def _state_like(parameter: Any, stored: StoredTensor) -> torch.Tensor | None:
    """Allocate a tensor of `parameter`'s state, laid out as the optimizer would. None means a plain tensor will do."""
    if not stored.shape and stored.dims is None:  # a scalar, such as the step count
        return None
    if stored.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=stored.dtype, requires_grad=False)
    if shards.is_dtensor(parameter):
        return shards.empty_on(parameter.device_mesh, stored.shape, stored.dtype, stored.dims)
    return None
