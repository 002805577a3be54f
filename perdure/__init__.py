"""Fault-tolerant training for PyTorch: a crash costs one step and changes no bit of the result."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.engine.job import Job, init
    from perdure.engine.loader import Loader
    from perdure.engine.stream import Stream
    from perdure.engine.tracked import PerRank
    from perdure.errors import Fatal
    from perdure.state.dcp import CheckpointReader

__all__ = ["CheckpointReader", "Fatal", "Job", "Loader", "PerRank", "Stream", "init"]

# Importing perdure must not import torch: the command and the fork server both start without it.
_MODULES = {
    "CheckpointReader": "state.dcp",
    "Fatal": "errors",
    "Job": "engine.job",
    "Loader": "engine.loader",
    "PerRank": "engine.tracked",
    "Stream": "engine.stream",
    "init": "engine.job",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'perdure' has no attribute {name!r}")
    return getattr(import_module(f"perdure.{_MODULES[name]}"), name)
