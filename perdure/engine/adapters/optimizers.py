"""Tracked optimizers, whole or divided among the ranks."""

import sys
from typing import Any

import torch
from torch import nn

from perdure import torch_private
from perdure.engine.adapters.base import Models, Stateful, scalars, some
from perdure.errors import UsageError
from perdure.state import shards
from perdure.state.saved import SavedState
from perdure.state.stored import Reading, StoredTensor
from perdure.state.values import Partition

_ADDED_GROUPS = "perdure/added_groups"


class Optimizer(Stateful):
    def __init__(self, name: str, target: torch.optim.Optimizer, models: Models) -> None:
        super().__init__(name, target, models)
        self._first_groups = len(target.param_groups)
        self._first_read: dict[str, torch.Tensor] = {}  # the second restore goes into the same memory

    @property
    def live_state(self) -> dict[torch.Tensor, Any]:
        return self.target.state  # type: ignore[no-any-return]

    def state(self) -> dict[str, Any]:
        added = [
            [self._models.keys.get(p) for p in g["params"]] for g in self.target.param_groups[self._first_groups :]
        ]
        return self._state_dict() | ({_ADDED_GROUPS: added} if added else {})

    def read(self, saved: SavedState) -> Any:
        parameters, stepped_here, prefix = self.parameters(), self._stepped_here(), f"{self.name}/state/"
        reusable, self._first_read = self._first_read, {}

        def destination(stored: StoredTensor) -> torch.Tensor | None:
            index = stored.key.removeprefix(prefix).partition("/")[0]
            if not stored.key.startswith(prefix) or not index.isdecimal() or int(index) >= len(parameters):
                return None
            if (parameter := parameters[int(index)]) not in stepped_here:
                return torch.empty(0, device="meta")
            tensor = reusable.get(stored.key)
            if tensor is None and (tensor := _state_like(parameter, stored)) is not None and not reusable:
                self._first_read[stored.key] = tensor
            return tensor

        return saved.load(self.name, destination, all_partitions=self._needs_all_partitions(saved))

    def restore_foreign(self, saved: Any) -> None:
        if not isinstance(saved, dict) or not saved.keys() >= {"state", "param_groups"}:
            raise self.misfit("it is not an optimizer's state_dict")
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        with Reading() as reading:
            for parameter, index in zip(self.parameters(), indices, strict=False):
                for key, value in (state := saved["state"].get(index, {})).items():
                    stored = StoredTensor.of(value) if torch.is_tensor(value) else None
                    if stored and (tensor := _state_like(parameter, stored)) is not None:
                        state[key] = reading.fill(tensor, stored)
        self.restore(saved)

    def restore_early(self, saved: dict[str, Any]) -> None:
        """Without the groups that were added after `track`: the script may be about to add them again."""
        if added := saved.pop(_ADDED_GROUPS, None):
            saved["param_groups"] = groups = saved["param_groups"][: -len(added)]
            saved["state"] = {i: saved["state"][i] for group in groups for i in group["params"] if i in saved["state"]}
        self.restore(saved)

    def restore(self, saved: dict[str, Any]) -> None:
        self._add_missing_groups(saved.pop(_ADDED_GROUPS, []), len(saved["param_groups"]))
        now, then = ([len(g["params"]) for g in gs] for gs in (self.target.param_groups, saved["param_groups"]))
        if now != then:
            raise self.misfit(f"its groups had {then} parameters and now have {now}")
        known = self.target.defaults.keys() & self.target.param_groups[0].keys()
        try:
            self._load_state_dict(saved)
        except KeyError as error:
            raise self.misfit(f"it lacks {error}; was it another kind of optimizer?") from None
        if missing := known - self.target.param_groups[0].keys():
            raise self.misfit(f"it lacks {some(missing)}; was it another kind of optimizer?")
        self._undo_casts(saved)
        torch_private.mark_as_stepped(self.target)

    def settings(self) -> dict[str, str]:
        groups = self.target.param_groups
        return {
            f"{key} of group {index}" if len(groups) > 1 else key: value
            for index, group in enumerate(groups)
            for key, value in scalars(group).items()
            if key != "initial_lr"
        }

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def _state_dict(self) -> dict[str, Any]:
        return dict(self.target.state_dict())

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        self.target.load_state_dict(saved)

    def _stepped_here(self) -> set[torch.Tensor]:
        return set(self.parameters())

    def _needs_all_partitions(self, saved: SavedState) -> bool:
        return True

    def _add_missing_groups(self, added: list[list[str | None]], count: int) -> None:
        if added and len(self.target.param_groups) < count:
            del self.target.param_groups[count - len(added) :]  # the script may have added a later one alone
            parameters: dict[str | None, torch.Tensor] = {key: p for p, key in self._models.keys.items()}
            for keys in added:
                if not parameters.keys() >= set(keys):
                    raise self.misfit("a group was added to it whose parameters are in no tracked module")
                self.target.add_param_group({"params": [parameters[key] for key in keys]})

    def _undo_casts(self, saved: dict[str, Any]) -> None:
        """torch casts what it loads to the parameter's type, which ruins fp32 moments of bf16 weights."""
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        for parameter, index in zip(self.parameters(), indices, strict=True):
            for key, value in saved["state"].get(index, {}).items():
                loaded = self.live_state.get(parameter, {}).get(key)
                if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                    self.live_state[parameter][key] = value.to(loaded.device)


class ZeroOptimizer(Optimizer):
    """ZeRO's own `state_dict` would gather all on one rank. Each saves its part, under a plain optimizer's keys."""

    def __init__(self, name: str, target: Any, models: Models) -> None:
        super().__init__(name, target, models)
        if torch_private.overlaps_with_ddp(target):
            raise UsageError(f"cannot track {name}: with overlap_with_ddp=True, ZeRO has no state until it has trained")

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

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        torch.optim.Optimizer.load_state_dict(self.target, saved | {"state": {}})
        index, local = {parameter: index for index, parameter in enumerate(self.parameters())}, self.target.optim
        groups = [
            group | {"params": [index[parameter] for parameter in ours["params"]]}
            for group, ours in zip(saved["param_groups"], local.param_groups, strict=True)
        ]
        state = {i: saved["state"][i] for group in groups for i in group["params"] if i in saved["state"]}
        local.load_state_dict({"state": state, "param_groups": groups})

    def _stepped_here(self) -> set[torch.Tensor]:
        return {parameter for group in self.target.optim.param_groups for parameter in group["params"]}

    def _needs_all_partitions(self, saved: SavedState) -> bool:
        return bool(saved.source.world_size != self.target.world_size)


def _state_like(parameter: Any, stored: StoredTensor) -> torch.Tensor | None:
    """Memory for a tensor of `parameter`'s state, laid out as the optimizer would have it. None for a plain one."""
    if not stored.shape and stored.dims is None:  # a count of steps
        return None
    if stored.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=stored.dtype, requires_grad=False)
    if shards.is_dtensor(parameter):
        return shards.empty_on(parameter.device_mesh, stored.shape, stored.dtype, stored.dims)
    return None
