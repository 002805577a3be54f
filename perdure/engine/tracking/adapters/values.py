"""The adapters for random number generators and for plain values, both of which are restored in place."""

import random
from collections import deque
from itertools import zip_longest
from typing import Any, cast

import numpy as np
import torch

from perdure.engine.tracking.adapters.base import Stateful, scalars
from perdure.engine.tracking.adapters.containers import MEMBER, attributes_of, has_attributes, is_stateful, split
from perdure.state.format.shards import local_part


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
            raise self.mismatch(str(error)) from None


class Value(Stateful):
    """A dict, list, dataclass, Namespace, tensor or array. Its stateful members have adapters of their own."""

    def follow(self, target: Any) -> bool:
        return super().follow(target) and isinstance(target, torch.Tensor)

    def state(self) -> Any:
        rest = split(self.target, self.name)[1]
        return attributes_of(rest) if has_attributes(rest) else rest

    def structure(self) -> dict[str, str]:
        return {}

    def restore(self, saved: Any) -> None:
        # A tensor in a container may share memory with a tracked module, and must not overwrite the restored weights.
        merger = Merger(set() if isinstance(self.target, torch.Tensor) else self._models.addresses())
        if has_attributes(self.target) and isinstance(saved, dict):
            merger.merge_attributes(self.target, saved)
        elif merger.merge(self.target, saved) is not self.target:
            raise self.mismatch(f"it was saved as {_describe(saved)} and is now {_describe(self.target)}")

    def settings(self) -> dict[str, Any]:
        state = self.state()
        return {k: v for k, v in scalars(state).items() if v != MEMBER} if isinstance(state, dict) else {}


class Merger:
    """Copies saved values into the script's existing objects, since the script may hold other references to them.

    Each object is written at most once, and memory whose address is in `off_limits` is never written.
    """

    def __init__(self, off_limits: set[int]) -> None:
        self._taken = set(off_limits)  # addresses of tensors' memory, and ids of containers
        self._destinations: dict[int, torch.Tensor] = {}  # by the saved tensor's id, so that tied ones stay tied

    def merge(self, live: Any, saved: Any) -> Any:
        """Fill `live` from `saved` and return `live`. If that cannot be done in place, return `saved` instead."""
        match live, saved:
            case _ if _is_member(saved) or is_stateful(live):
                pass  # it has an adapter of its own
            case _, torch.Tensor():
                if id(saved) not in self._destinations:
                    self._destinations[id(saved)] = self._merge_tensor(live, saved)
                return self._destinations[id(saved)]
            case np.ndarray(), np.ndarray() if _alike(live, saved) and live.flags.writeable:
                live[...] = saved
            case torch.Generator(), torch.Generator():
                live.set_state(saved.get_state())
            case dict(), dict() if self._take(id(live)):
                present = (key for key, value in saved.items() if key in live or not _is_member(value))
                merged = {key: self.merge(live.get(key), saved[key]) for key in present}
                merged |= {key: value for key, value in live.items() if is_stateful(value)}
                live.clear()
                for key, value in merged.items():
                    live[key] = value
            case list(), list() if self._take(id(live)):
                live[:] = [self.merge(old, new) for old, new in zip_longest(live[: len(saved)], saved)]
            case deque(), deque() if live.maxlen == saved.maxlen and self._take(id(live)):
                live.clear()
                live.extend(saved)
            case set(), set() if self._take(id(live)):
                live.clear()
                live.update(saved)
            case _ if has_attributes(live) and type(live) is type(saved):
                self.merge_attributes(live, attributes_of(saved))
            case _, dict() if has_attributes(live) and split(live, "")[0]:
                self.merge_attributes(live, saved)
            case _:
                return saved
        return live

    def merge_attributes(self, live: Any, saved: dict[str, Any]) -> None:
        for key, value in saved.items():
            object.__setattr__(live, key, self.merge(getattr(live, key, None), value))

    def _merge_tensor(self, live: Any, saved: torch.Tensor) -> torch.Tensor:
        fits = isinstance(live, torch.Tensor) and _alike(live, saved) and not (live.is_sparse or saved.is_sparse)
        if not fits or ((local := local_part(live)[0]).numel() and not self._take(local.data_ptr())):
            return saved
        live.detach().copy_(saved)
        return cast(torch.Tensor, live)

    def _take(self, address: int) -> bool:
        free = address not in self._taken
        self._taken.add(address)
        return free


def _is_member(saved: Any) -> bool:
    return isinstance(saved, str) and saved == MEMBER


def _alike(live: Any, saved: Any) -> bool:
    return bool(live.shape == saved.shape and live.dtype == saved.dtype)


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
