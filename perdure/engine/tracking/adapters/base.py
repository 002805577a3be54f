"""`Stateful`, the base class of all adapters, and what the adapters share."""

import operator
from collections import Counter
from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from perdure.engine import libraries
from perdure.engine.libraries import Kind
from perdure.engine.tracking.adapters import schedules
from perdure.engine.tracking.adapters.containers import attributes_of, has_attributes
from perdure.errors import UsageError
from perdure.state.format import shards
from perdure.state.format.values import Encoder
from perdure.state.restore.saved import SavedState
from perdure.state.restore.stored import StoredTensor
from perdure.torch_private import LAST_LR_KEY

# In `Stateful.structure`, describes a lazy part: one whose shape comes from its first input or from what it loads.
UNDECIDED = "lazy"
# In `Stateful.structure`, prefixes the name of a part that a script may set again in each step, such as a dropout rate.
# If such a part differs after a resume, the user gets a notice instead of an error.
SET_UP = "the set-up of "

_MAX_SETTING_DEPTH = 5
_MAX_SETTING_ITEMS = 64  # a longer list or nested dict is taken to be data, not hyperparameters


class Models:
    """An index of the parameters and buffers of all tracked modules, which the adapters share."""

    def __init__(self) -> None:
        self.keys: dict[torch.Tensor, str] = {}  # each parameter's key, as "NAME/path"
        self.names: dict[torch.Tensor, str] = {}  # likewise, but the first key of one that several modules have
        self.sharded: dict[str, Any] = {}  # the parameters that are DTensors, by key
        self.replaced = WeakIdKeyDictionary()  # parameters that the modules no longer have, but an optimizer may
        self._modules: list[nn.Module] = []

    def index(self, modules: list[nn.Module], parameters: Mapping[str, torch.Tensor]) -> None:
        """Rebuild the index, and remember the parameters that have left it."""
        former, self._modules = self.keys, modules
        self.keys = {parameter: key for key, parameter in parameters.items()}
        self.names = {parameter: key for key, parameter in reversed([*parameters.items()])}
        self.sharded = {key: parameter for key, parameter in parameters.items() if shards.is_dtensor(parameter)}
        self.replaced.update({parameter: key for parameter, key in former.items() if parameter not in self.keys})

    def addresses(self) -> set[int]:
        """Return the memory addresses of the modules' parameters and buffers."""
        tensors = (*self.keys, *(buffer for module in self._modules for buffer in module.buffers()))
        return {local.data_ptr() for tensor in tensors if type(local := shards.local_part(tensor)[0]) in shards.PLAIN}


class ExcludedFromDrill:
    """Base class for a tracked object whose state holds paths or times, so that `perdure drill` must not compare it."""


class Stateful:
    """The base class of adapters, and itself the adapter for anything with `state_dict` and `load_state_dict`.

    `name` is the name under which the object is tracked, and `target` is the object.
    """

    def __init__(self, name: str, target: Any, models: Models) -> None:
        self.name = name
        self.target = target
        self._models = models
        self._schedule = ""  # a scheduler's description, taken only once because its closures' variables may change

    def follow(self, target: Any) -> bool:
        """Point at the object now tracked under this name. Return whether it is a new one, or its structure changed."""
        replaced, self.target = target is not self.target, target
        if replaced:
            self._schedule = ""
        return replaced

    def state(self) -> Any:
        """Return what to save. It may refer to live tensors, since the snapshot copies them."""
        return self.target.state_dict()

    def structure(self) -> dict[str, str]:
        """Describe, part by part, what a restore cannot change, and a resumed script must therefore build itself."""
        structure = {self.name: type(self.target).__name__}
        if self.scheduled is not None:
            self._schedule = structure[SET_UP + self.name] = self._schedule or schedules.describe(self.target)
        return structure

    def layout(self) -> Any:
        """Return what `restore_at_resume_point` needs besides the state. It is saved unless it is None."""

    def read(self, saved: SavedState) -> Any:
        """Read the argument for `restore` from `saved`, with each tensor sharded as its live counterpart is now."""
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
        """Put `saved`, which is what `state` once returned, back into the target in place."""
        self.target.load_state_dict(saved)

    def restore_at_resume_point(self, saved: SavedState, layout: Any) -> None:
        """Restore in full. Subclasses first repeat the structural changes that need none of the script's code."""
        self.restore(self.read(saved))

    def restore_early(self, saved: Any, layout: Any) -> None:
        """Restore in `job.track`, before the script has run the code between there and the resume point."""
        self.restore(saved)

    def restore_foreign(self, saved: Any) -> None:
        """Restore from a file that a script saved without perdure, in which no tensor is sharded."""
        self.restore(saved)

    def settings(self) -> dict[str, Any]:
        """Return the target's current hyperparameters, so that a restore can tell which ones the user has changed."""
        state = self.state() if self.scheduled is not None else None
        found = scalars(state) if isinstance(state, Mapping) else {}
        return {key: value for key, value in found.items() if LAST_LR_KEY not in key}  # that one is an output

    def change_settings(self, new: Mapping[str, Any]) -> None:
        """Give some of the `settings` new values."""
        if new:
            self.restore(with_scalars(self.state(), new))

    def schedules(self, optimizer: "Stateful") -> bool:
        """Whether the target is a scheduler of that optimizer, or of a library's wrapper around it."""
        return self.scheduled is not None and self.scheduled.param_groups is optimizer.target.param_groups

    @property
    def unwrapped(self) -> Any:
        """The target or, if that is Accelerate's wrapper around a scheduler, the scheduler."""
        return self.target.scheduler if libraries.kind_of(self.target) is Kind.ACCELERATE_SCHEDULER else self.target

    @property
    def scheduled(self) -> torch.optim.Optimizer | None:
        """If the target is a scheduler, of any library, the optimizer whose learning rates it sets."""
        optimizer = getattr(self.unwrapped, "__dict__", {}).get("optimizer")
        is_scheduler = hasattr(self.target, "step") and not hasattr(self.target, "param_groups")
        return optimizer if is_scheduler and hasattr(optimizer, "param_groups") else None

    def mismatch(self, reason: str) -> UsageError:
        """Return the error to raise when the saved state does not fit the target."""
        return UsageError(f"the saved state does not fit {self.name}: {reason}")


def scalars(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """The numbers, strings and short lists of numbers in `values`, by their dotted paths."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        value = list(value.elements()) if isinstance(value, Counter) and key == "milestones" else value
        value = attributes_of(value) if has_attributes(value) else value
        if value is None or isinstance(value, int | float | str):
            found[f"{prefix}{key}"] = value
        elif not isinstance(value, dict | list | tuple) or len(value) > _MAX_SETTING_ITEMS:
            continue
        elif not isinstance(value, dict) and all(isinstance(item, int | float) for item in value):
            found[f"{prefix}{key}"] = copy(value)
        elif depth < _MAX_SETTING_DEPTH:
            found |= scalars(value if isinstance(value, dict) else dict(enumerate(value)), f"{prefix}{key}.", depth + 1)
    return found


def with_scalars(value: Any, new: Mapping[str, Any], path: str = "") -> Any:
    """A copy of `value` that has the `new` values at their paths, as `scalars` gives those."""
    if path in new:
        return Counter(new[path]) if isinstance(value, Counter) else copy(new[path])
    prefix = path and f"{path}."
    if not any(key.startswith(prefix) for key in new):
        return value
    if isinstance(value, list | tuple):
        items = [with_scalars(item, new, f"{prefix}{index}") for index, item in enumerate(value)]
        return items if isinstance(value, list) else getattr(type(value), "_make", tuple)(items)
    changed, assign = copy(value), object.__setattr__ if has_attributes(value) else operator.setitem
    for key, item in (attributes_of(value) if has_attributes(value) else value).items():
        assign(changed, key, with_scalars(item, new, f"{prefix}{key}"))
    return changed


def some(keys: set[str]) -> str:
    """Name the first of `keys` and count the rest, for a message."""
    first, *rest = sorted(keys)
    return f"{first} and {len(rest)} more" if rest else first
