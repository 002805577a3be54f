"""One way to read and restore each kind of object that a script can track."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from perdure.engine.adapters.base import Models, Stateful
from perdure.engine.adapters.modules import Module
from perdure.engine.adapters.optimizers import Optimizer, ZeroOptimizer
from perdure.engine.adapters.values import Generator, Value, has_attributes
from perdure.errors import UsageError

__all__ = ["Generator", "Models", "Module", "Optimizer", "Stateful", "ZeroOptimizer", "adapt"]


def adapt(name: str, target: Any, models: Models) -> Iterator[Stateful]:
    if isinstance(target, nn.Module):
        yield Module(name, target, models)
    elif isinstance(target, torch.optim.Optimizer):
        yield (ZeroOptimizer if ZeroOptimizer.takes(target) else Optimizer)(name, target, models)
    elif isinstance(target, Generator.KINDS):
        yield Generator(name, target, models)
    elif _is_stateful(target):
        yield Stateful(name, target, models)
    elif members := _stateful_members(target):
        for key, member in members.items():
            yield from adapt(f"{name}.{key}", member, models)
    elif has_attributes(target) or isinstance(target, dict | list | torch.Tensor | np.ndarray):
        yield Value(name, target, models)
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
