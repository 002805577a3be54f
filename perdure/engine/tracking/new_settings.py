"""Gives a restored optimizer and its schedulers the settings that the script has built them with.

The aim is the learning rate that the new script would have at this step, had it run from the start. Most of torch's
schedulers compute each rate from the last, so they are set back and stepped up to here again.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Self

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from perdure import torch_private
from perdure.engine.tracking.adapters import Optimizer, Stateful
from perdure.errors import UsageError

Group = dict[str, Any]

_SCHEDULED = "lr", "_momentum"  # how the keys end that a scheduler puts into a parameter group


class AsBuilt(NamedTuple):
    """A tracked object as the script made it, before any restore."""

    target: Callable[[], Any] | None  # a weak reference to an optimizer or a scheduler
    settings: dict[str, Any]
    groups: list[Group]  # an optimizer's own, or those of a scheduler's optimizer
    state: Any  # a scheduler's
    functions: str

    @classmethod
    def of(cls, adapter: Stateful, functions: str) -> Self:
        optimizer = adapter.target if isinstance(adapter, Optimizer) else adapter.scheduled
        if optimizer is None:
            return cls(None, adapter.settings(), [], None, functions)
        groups = [
            {key: it for key, it in group.items() if key.endswith(_SCHEDULED)} for group in optimizer.param_groups
        ]
        state = adapter.state() if _can_be_replayed(adapter) else None
        return cls(
            weakref.ref(adapter.target), adapter.settings(), deepcopy(groups), _copied(state, optimizer), functions
        )

    def is_of(self, adapter: Stateful) -> bool:
        """False once the script has put another optimizer or scheduler in its place."""
        return self.target is None or self.target() is adapter.target


def is_a_rate(key: str) -> bool:
    return key.partition(" ")[0] == "lr"


def has_a_scheduler(optimizer: Optimizer) -> bool:
    return any("initial_lr" in group for group in optimizer.target.param_groups)


def prepare_for_a_scheduler(optimizer: Optimizer, built: AsBuilt, changed: Mapping[str, Any]) -> None:
    """After an early restore, put back the starting rates, for a scheduler that the script has yet to build."""
    is_new = any(map(is_a_rate, changed))
    for group, as_built in zip(optimizer.target.param_groups, built.groups, strict=False):
        if "initial_lr" in group and "initial_lr" not in as_built:
            _assign(group, dict.fromkeys(("lr", "initial_lr"), as_built["lr"] if is_new else group["initial_lr"]))


def apply(
    optimizer: Optimizer,
    schedulers: Sequence[Stateful],
    built: Mapping[str, AsBuilt],
    changed: Mapping[str, dict[str, Any]],
    first: Mapping[str, str],
) -> None:
    """`built` and `changed` are by tracked name, and `first` has the optimizer's settings until now."""
    new, groups = changed[optimizer.name], optimizer.target.param_groups
    if not schedulers:
        optimizer.change_settings(new)
        return
    optimizer.change_settings({key: value for key, value in new.items() if not is_a_rate(key)})
    starts = built[optimizer.name].groups
    if "initial_lr" not in starts[0]:  # its schedulers were built after it was tracked
        starts = built[schedulers[-1].name].groups
    if len(schedulers) == 1 and _can_be_replayed(schedulers[0]):
        for group, start in zip(groups, starts, strict=False):
            _assign(group, start)
        _replay(schedulers[0], built[schedulers[0].name].state)
        return
    # It is not known how to step one that goes by a score or is another library's, nor in which order to step several.
    # So they keep their progress, and the rate changes as its base does.
    for index, (group, start) in enumerate(zip(groups, built[optimizer.name].groups, strict=False)):
        base, key = start["initial_lr" if "initial_lr" in start else "lr"], optimizer.setting_name("lr", index)
        if "initial_lr" in start or key in new:
            old = group["initial_lr"] if "initial_lr" in group else number_in(first[key])
            _assign(group, {"lr": group["lr"] * (base / old) if old else base})
            _assign(group, {"initial_lr": base} if "initial_lr" in group else {})
    for scheduler in schedulers:
        scheduler.change_settings(changed[scheduler.name])


def _can_be_replayed(adapter: Stateful) -> bool:
    return isinstance(adapter.unwrapped, LRScheduler) and not isinstance(adapter.unwrapped, ReduceLROnPlateau)


def _replay(scheduler: Stateful, start: Any) -> None:
    steps = torch_private.scheduler_steps(scheduler.unwrapped)
    scheduler.restore(_copied(start, scheduler.scheduled))
    try:
        with warnings.catch_warnings():  # about the order of the optimizer's and the scheduler's steps
            warnings.simplefilter("ignore")
            for _ in range(steps - torch_private.scheduler_steps(scheduler.unwrapped)):
                scheduler.unwrapped.step()
    except ValueError as error:
        raise UsageError(f"with its new settings, {scheduler.name} cannot reach its step {steps:,}: {error}") from None


def _copied(state: Any, optimizer: Any) -> Any:
    """A scheduler's state may hold another scheduler, which refers to the optimizer."""
    return deepcopy(state, {id(optimizer): optimizer})


def number_in(text: str) -> float:
    """The number whose `repr` is `text`."""
    return float(text.rpartition("(")[2].rstrip(")"))  # NumPy prints its type around it


def _assign(group: Group, values: Group) -> None:
    for key, value in values.items():
        if torch.is_tensor(group.get(key)):  # a compiled step may have captured it
            group[key].fill_(value)
        else:
            group[key] = deepcopy(value)
