"""How the state of each kind of tracked object is read and put back."""

import argparse
import dataclasses
import random
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from perdure import torch_private
from perdure.errors import UsageError
from perdure.state.values import fields_of

_ADDED_GROUPS = "perdure/added_groups"


class Models:
    """What the tracked modules own."""

    def __init__(self) -> None:
        self.keys: dict[torch.Tensor, str] = {}  # of their parameters
        self.memory: set[int] = set()

    def add(self, module: "Module") -> None:
        self.keys |= {parameter: f"{module.name}/{key}" for key, parameter in module.parameters}
        tensors = (*module.target.parameters(), *module.target.buffers())
        self.memory.update(t.data_ptr() for t in tensors if type(t) in (torch.Tensor, nn.Parameter))


class Stateful:
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self.target = target

    def state(self) -> Any:
        return self.target.state_dict()

    def restore(self, saved: Any) -> None:
        self.target.load_state_dict(saved)

    def restore_early(self, saved: Any) -> None:
        """In `track`, when the script has yet to pass the code between there and the point of capture."""
        self.restore(saved)

    def settings(self) -> dict[str, str]:
        """Hyperparameters as the script has just set them, which a restore is about to override."""
        is_scheduler = isinstance(self.target, torch.optim.lr_scheduler.LRScheduler)
        return _scalars(self.state()) if is_scheduler else {}

    def misfit(self, reason: str) -> UsageError:
        return UsageError(f"the saved state does not fit {self.name}: {reason}")


class Module(Stateful):
    """Its keys are those of the bare model, however it is wrapped in DDP or `torch.compile`."""

    def __init__(self, name: str, target: nn.Module) -> None:
        super().__init__(name, target)
        self._bare_keys: dict[str, str] = {}
        self._modules = [(self._bare(f"{path}.x")[:-2], module) for path, module in _own_modules(target)]
        self.parameters = [(self._bare(key), parameter) for key, parameter in target.named_parameters()]
        self._first_modes = self._modes()

    def state(self) -> dict[str, Any]:
        return {self._bare(key): value for key, value in self.target.state_dict(keep_vars=True).items()}

    def restore(self, saved: dict[str, Any]) -> None:
        state: OrderedDict[str, Any] = self.target.state_dict(keep_vars=True)
        keys = {self._bare(key): key for key in state}
        if missing := keys.keys() - saved.keys():
            raise self.misfit(f"it lacks {_some(missing)}")
        if extra := saved.keys() - keys.keys():
            raise self.misfit(f"it has {_some(extra)}, which the model lacks")
        current = dict(state)
        state.update({key: saved[bare] for bare, key in keys.items()})
        try:
            self.target.load_state_dict(state)
        except RuntimeError:
            # Shapes are judged only now: lazy modules and observers take theirs from what they load.
            for bare, key in keys.items():
                then, now = (tuple(getattr(value, "shape", ())) for value in (saved[bare], current[key]))
                if then != now:
                    raise self.misfit(f"{bare} was saved with shape {then} and now has shape {now}") from None
            raise

    def has_extra_state(self) -> bool:
        """Such state is handed to the module as it is, where parameters and buffers are copied."""
        return any(type(module).set_extra_state is not nn.Module.set_extra_state for _, module in self._modules)

    def changed_modes(self) -> dict[str, bool]:
        """What the script has frozen, thawed or put in evaluation mode since `track`."""
        return {key: on for key, on in self._modes().items() if on != self._first_modes[key]}

    def restore_modes(self, changed: Mapping[str, bool]) -> None:
        modes = self._first_modes | dict(changed)
        for path, module in self._modules:
            module.training = modes[f"{path}:training"]
        for key, parameter in self.parameters:
            parameter.requires_grad = modes[key]

    def _modes(self) -> dict[str, bool]:
        modes = {f"{path}:training": module.training for path, module in self._modules}
        return modes | {key: parameter.requires_grad for key, parameter in self.parameters}

    def _bare(self, key: str) -> str:
        if key not in self._bare_keys:
            module, kept = self.target, []
            for part in key.removeprefix(".").split("."):
                if module is None or part != torch_private.wrapped_child(module):
                    kept.append(part)
                module = dict(module.named_children()).get(part) if module is not None else None
            self._bare_keys[key] = ".".join(kept)
        return self._bare_keys[key]


def _own_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((path, module) for path, module in root.named_modules() if not torch_private.wrapped_child(module))


class Optimizer(Stateful):
    def __init__(self, name: str, target: torch.optim.Optimizer, models: Models) -> None:
        super().__init__(name, target)
        self._models = models
        self._first_groups = len(target.param_groups)

    def state(self) -> dict[str, Any]:
        added = [
            [self._models.keys.get(p) for p in g["params"]] for g in self.target.param_groups[self._first_groups :]
        ]
        return dict(self.target.state_dict()) | ({_ADDED_GROUPS: added} if added else {})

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
            self.target.load_state_dict(saved)
        except KeyError as error:
            raise self.misfit(f"it lacks {error}; was it another kind of optimizer?") from None
        if missing := known - self.target.param_groups[0].keys():
            raise self.misfit(f"it lacks {_some(missing)}; was it another kind of optimizer?")
        self._undo_casts(saved)
        torch_private.mark_as_stepped(self.target)

    def settings(self) -> dict[str, str]:
        groups = self.target.param_groups
        return {
            f"{key} of group {index}" if len(groups) > 1 else key: value
            for index, group in enumerate(groups)
            for key, value in _scalars(group).items()
            if key != "initial_lr"
        }

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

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
                loaded = self.target.state[parameter].get(key)
                if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                    self.target.state[parameter][key] = value.to(loaded.device)


class Generator(Stateful):
    """A random number generator of torch, NumPy or Python."""

    KINDS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random

    def state(self) -> Any:
        match self.target:
            case np.random.Generator():
                return self.target.bit_generator.state
            case random.Random():
                return self.target.getstate()
        return self.target.get_state()

    def restore(self, saved: Any) -> None:
        try:
            match self.target:
                case np.random.Generator():
                    self.target.bit_generator.state = saved
                case random.Random():
                    self.target.setstate(saved)
                case _:
                    self.target.set_state(saved)
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise self.misfit(str(error)) from None


class Value(Stateful):
    """A dict, list, dataclass, Namespace, tensor or array, restored in place."""

    def __init__(self, name: str, target: Any, off_limits: set[int]) -> None:
        """`off_limits` has the addresses of the models' memory, which a value may alias but must not write."""
        super().__init__(name, target)
        self._off_limits = off_limits

    def state(self) -> Any:
        return _attributes(self.target) if _has_attributes(self.target) else self.target

    def restore(self, saved: Any) -> None:
        merger = _Merger(set() if isinstance(self.target, torch.Tensor) else self._off_limits)
        if _has_attributes(self.target) and isinstance(saved, dict):
            merger.merge_attributes(self.target, saved)
        elif merger.merge(self.target, saved) is not self.target:
            raise self.misfit(f"it was saved as {_describe(saved)} and is now {_describe(self.target)}")

    def settings(self) -> dict[str, str]:
        state = self.state()
        return _scalars(state) if isinstance(state, dict) else {}


def adapt(name: str, target: Any, models: Models) -> Iterator[Stateful]:
    if isinstance(target, nn.Module):
        yield Module(name, target)
    elif isinstance(target, torch.optim.Optimizer):
        yield Optimizer(name, target, models)
    elif isinstance(target, Generator.KINDS):
        yield Generator(name, target)
    elif _is_stateful(target):
        yield Stateful(name, target)
    elif members := _stateful_members(target):
        for key, member in members.items():
            yield from adapt(f"{name}.{key}", member, models)
    elif _has_attributes(target) or isinstance(target, dict | list | torch.Tensor | np.ndarray):
        yield Value(name, target, models.memory)
    else:
        raise UsageError(
            f"cannot track {name}: a {type(target).__name__} cannot be restored in place; "
            "put it in a dict, or give it state_dict and load_state_dict"
        )


def _is_stateful(target: Any) -> bool:
    return hasattr(target, "state_dict") and hasattr(target, "load_state_dict")


def _stateful_members(target: Any) -> dict[Any, Any]:
    """The members of a collection such as `{"generator": optimizer, "critic": optimizer}`."""
    members = dict(enumerate(target)) if isinstance(target, list | tuple) else target
    return members if isinstance(members, dict) and all(map(_is_stateful, members.values())) else {}


def _has_attributes(value: Any) -> bool:
    return isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(type(value))


def _attributes(value: Any) -> dict[str, Any]:
    return vars(value) if isinstance(value, argparse.Namespace) else fields_of(value)


class _Merger:
    """Puts saved values inside the very objects that the script has now: it may hold other references to them."""

    def __init__(self, off_limits: set[int]) -> None:
        self._taken = set(off_limits)  # addresses of tensors' memory, and ids of containers
        self._homes: dict[int, torch.Tensor] = {}  # where each saved tensor went, so that tied ones stay tied

    def merge(self, live: Any, saved: Any) -> Any:
        match live, saved:
            case _, torch.Tensor():
                if id(saved) not in self._homes:
                    self._homes[id(saved)] = self._merge_tensor(live, saved)
                return self._homes[id(saved)]
            case np.ndarray(), np.ndarray() if _alike(live, saved) and live.flags.writeable:
                live[...] = saved
            case torch.Generator(), torch.Generator():
                live.set_state(saved.get_state())
            case dict(), dict() if self._take(id(live)):
                merged = {key: self.merge(live.get(key), value) for key, value in saved.items()}
                live.clear()
                for key, value in merged.items():
                    live[key] = value
            case list(), list() if self._take(id(live)):
                live[:] = [self.merge(old, new) for old, new in zip_longest(live[: len(saved)], saved)]
            case _ if _has_attributes(live) and type(live) is type(saved):
                self.merge_attributes(live, _attributes(saved))
            case _:
                return saved
        return live

    def merge_attributes(self, live: Any, saved: dict[str, Any]) -> None:
        for key, value in saved.items():
            object.__setattr__(live, key, self.merge(getattr(live, key, None), value))

    def _merge_tensor(self, live: Any, saved: torch.Tensor) -> torch.Tensor:
        fits = isinstance(live, torch.Tensor) and _alike(live, saved) and not (live.is_sparse or saved.is_sparse)
        if not fits or (live.numel() and not self._take(live.data_ptr())):
            return saved
        live.detach().copy_(saved)
        return cast(torch.Tensor, live)

    def _take(self, address: int) -> bool:
        free = address not in self._taken
        self._taken.add(address)
        return free


def _alike(live: Any, saved: Any) -> bool:
    return bool(live.shape == saved.shape and live.dtype == saved.dtype)


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def _scalars(values: Mapping[Any, Any]) -> dict[str, str]:
    def is_scalar(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return len(value) <= 4 and all(isinstance(item, int | float) for item in value)
        return value is None or isinstance(value, int | float | str)

    return {str(key): repr(value) for key, value in values.items() if is_scalar(value)}


def _some(keys: set[str]) -> str:
    first, *rest = sorted(keys)
    return f"{first} and {len(rest)} more" if rest else first
