"""Tracked modules."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from perdure import torch_private
from perdure.engine.adapters.base import Models, Stateful, some
from perdure.state import shards
from perdure.state.saved import SavedState
from perdure.state.stored import StoredTensor


class Module(Stateful):
    """Its keys are those of the bare model, however it is wrapped in DDP or `torch.compile`."""

    def __init__(self, name: str, target: nn.Module, models: Models) -> None:
        super().__init__(name, target, models)
        self.fsdp_groups = torch_private.fsdp_groups(target)
        if self.fsdp_groups:
            target.state_dict()  # this puts the sharded parameters back, if a forward pass has left whole ones
        self._bare_keys: dict[str, str] = {}
        self.modules = [(self._bare(f"{path}.x")[:-2], module) for path, module in _own_modules(target)]
        self.parameters = [(self._bare(key), parameter) for key, parameter in target.named_parameters()]
        self._first_modes = self._modes()

    def state(self) -> dict[str, Any]:
        return {self._bare(key): value for key, value in self.target.state_dict(keep_vars=True).items()}

    def read(self, saved: SavedState) -> Any:
        """Parameters and buffers are read straight into their own memory."""
        state = self.state()
        own = {id(tensor) for tensor in (*self.target.parameters(), *self.target.buffers())}
        live = self._models.sharded | {f"{self.name}/{key}": value for key, value in state.items() if id(value) in own}

        def destination(stored: StoredTensor) -> torch.Tensor | None:
            tensor: torch.Tensor | None = live.get(stored.key)
            if tensor is None or not (type(tensor) in shards.PLAIN or shards.is_dtensor(tensor)):
                return None
            return tensor if tensor.shape == stored.shape and not (tensor.is_meta or tensor.is_sparse) else None

        return saved.load(self.name, destination)

    def restore(self, saved: dict[str, Any]) -> None:
        state: OrderedDict[str, Any] = self.target.state_dict(keep_vars=True)
        keys = {self._bare(key): key for key in state}
        if missing := keys.keys() - saved.keys():
            raise self.misfit(f"it lacks {some(missing)}")
        if extra := saved.keys() - keys.keys():
            raise self.misfit(f"it has {some(extra)}, which the model lacks")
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

    def changed_modes(self) -> dict[str, bool]:
        """What the script has frozen, thawed or put in evaluation mode since `track`."""
        return {key: on for key, on in self._modes().items() if on != self._first_modes[key]}

    def restore_modes(self, changed: Mapping[str, bool]) -> None:
        modes = self._first_modes | dict(changed)
        for path, module in self.modules:
            module.training = modes[f"{path}:training"]
        for key, parameter in self.parameters:
            parameter.requires_grad = modes[key]

    def _modes(self) -> dict[str, bool]:
        modes = {f"{path}:training": module.training for path, module in self.modules}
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
