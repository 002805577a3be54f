"""What all tracked objects have in common."""

from collections.abc import Mapping
from typing import Any

import torch

from perdure.errors import UsageError
from perdure.state import shards
from perdure.state.saved import SavedState
from perdure.state.stored import StoredTensor
from perdure.state.values import Encoder


class Models:
    """What the tracked modules own."""

    def __init__(self) -> None:
        self.keys: dict[torch.Tensor, str] = {}  # of their parameters
        self.memory: set[int] = set()
        self.sharded: dict[str, Any] = {}  # the parameters that are DTensors, by key

    def add(self, parameters: Mapping[str, torch.Tensor], buffers: list[torch.Tensor]) -> None:
        self.keys |= {parameter: key for key, parameter in parameters.items()}
        self.sharded |= {key: parameter for key, parameter in parameters.items() if shards.is_dtensor(parameter)}
        local = (shards.local_part(tensor)[0] for tensor in (*parameters.values(), *buffers))
        self.memory.update(tensor.data_ptr() for tensor in local if type(tensor) in shards.PLAIN)


class Bookkeeping:
    """Derive from it for a tracked object with paths or times in its state, which a drill is not to compare."""


class Stateful:
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, target: Any, models: Models) -> None:
        self.name = name
        self.target = target
        self._models = models

    def state(self) -> Any:
        return self.target.state_dict()

    def read(self, saved: SavedState) -> Any:
        """What `restore` takes, with each tensor sharded as its counterpart is now."""
        live: dict[str, Any] = {}

        def destination(stored: StoredTensor) -> torch.Tensor | None:
            if stored.dims is None and not self._models.sharded:
                return None
            if not live:
                (encoder := Encoder()).encode(self.state(), self.name)
                live.update(self._models.sharded | encoder.originals)
            if (counterpart := live.get(stored.key)) is not None and counterpart.shape == stored.shape:
                return torch.empty_like(counterpart, dtype=stored.dtype) if shards.is_dtensor(counterpart) else None
            meshes = (parameter.device_mesh for parameter in self._models.sharded.values())
            mesh = next((mesh for mesh in meshes if stored.dims and mesh.ndim == len(stored.dims)), None)
            return None if mesh is None else shards.empty_on(mesh, stored.shape, stored.dtype, stored.dims)

        return saved.load(self.name, destination)

    def restore(self, saved: Any) -> None:
        self.target.load_state_dict(saved)

    def restore_early(self, saved: Any) -> None:
        """In `track`, when the script has yet to pass the code between there and the point of capture."""
        self.restore(saved)

    def restore_foreign(self, saved: Any) -> None:
        """From what a script saved for itself, in which no tensor is sharded."""
        self.restore(saved)

    def settings(self) -> dict[str, str]:
        """Hyperparameters as the script has just set them, which a restore is about to override."""
        is_scheduler = isinstance(self.target, torch.optim.lr_scheduler.LRScheduler)
        return scalars(self.state()) if is_scheduler else {}

    def misfit(self, reason: str) -> UsageError:
        return UsageError(f"the saved state does not fit {self.name}: {reason}")


def scalars(values: Mapping[Any, Any]) -> dict[str, str]:
    def is_scalar(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return len(value) <= 4 and all(isinstance(item, int | float) for item in value)
        return value is None or isinstance(value, int | float | str)

    return {str(key): repr(value) for key, value in values.items() if is_scalar(value)}


def some(keys: set[str]) -> str:
    first, *rest = sorted(keys)
    return f"{first} and {len(rest)} more" if rest else first
