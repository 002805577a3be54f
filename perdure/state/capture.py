"""Copying one rank's share of the state into a slot. This is the only work that stalls training."""

import json
import mmap
import os
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import xxhash

from perdure import torch_private
from perdure.errors import UsageError
from perdure.state.layout import VALUES_KEY, Chunk, Layout, Spec, slice_of
from perdure.state.snapshot import Slot
from perdure.state.values import Encoder

_MIN_VALUES_ROOM = 4096


class _MemoryFile:
    """One memfd, mapped and divided into tensors."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()
        self._layout: Layout | None = None
        self._views: list[torch.Tensor] = []

    def views(self, layout: Layout) -> list[torch.Tensor]:
        """Arrange the file for `layout`, which destroys what it held unless that had the same layout."""
        with self._lock:
            if layout is not self._layout:
                self._layout, self._views = None, []
                memory = self._map(layout.size)
                memory[: len(layout.header)] = layout.header
                with torch.inference_mode(False):
                    self._views = layout.views(torch.frombuffer(memory, dtype=torch.uint8))
                self._layout = layout
            return self._views

    def _map(self, size: int) -> mmap.mmap:
        try:
            os.ftruncate(self._descriptor, size)
            os.posix_fallocate(self._descriptor, 0, size)  # an error now, and not SIGBUS in mid-copy
            return mmap.mmap(self._descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except OSError as error:
            raise UsageError(f"cannot reserve {size:,} bytes of memory for a snapshot: {error.strerror}") from None


class _Plan:
    """A layout, kept for as long as the tensors keep their keys, types and shapes."""

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self._slice = index, count
        self._specs: list[tuple[str, torch.dtype, torch.Size]] = []
        self.layout = Layout([])
        self.digest = 0

    def follow(self, tensors: Mapping[str, torch.Tensor]) -> None:
        specs = [(key, tensor.dtype, tensor.shape) for key, tensor in tensors.items()]
        if specs != self._specs:
            self._specs = specs
            # Sorted, because ranks may meet the same tensors in different orders.
            ordered = sorted(Spec(*spec) for spec in specs)
            self.layout = Layout(slice_of(ordered, *self._slice))
            self.digest = xxhash.xxh32_intdigest(repr(ordered).encode())


class Capturer:
    def __init__(self, slots: Sequence[Slot], index: int, count: int) -> None:
        """This rank copies the `index`th of `count` slices of the replicated state."""
        self._files = [(_MemoryFile(slot.replicated), _MemoryFile(slot.own)) for slot in slots]
        self._plans = _Plan(index, count), _Plan()
        self._values_room = _MIN_VALUES_ROOM
        self._preparing: threading.Thread | None = None
        self._prepared: Layout | None = None
        self.setup_seconds = 0.0

    @property
    def replicated_digest(self) -> int:
        """The same on ranks whose last snapshots agree on what is replicated, as their slices must."""
        return self._plans[0].digest

    def capture(self, state: Mapping[str, Any], replicated: Collection[int], slot: int) -> None:
        """Copy `state` into `slot`. `replicated` holds the ids of the tensors that all ranks have in common."""
        encoder = Encoder()
        text = json.dumps({key: encoder.encode(value, key) for key, value in state.items()}).encode()
        common = {key: tensor for key, tensor in encoder.tensors.items() if id(tensor) in replicated}
        own = {key: tensor for key, tensor in encoder.tensors.items() if key not in common}
        # JSON may end in spaces, so the values get room to grow and the layout seldom changes.
        if len(text) > self._values_room:
            self._values_room = 2 * len(text)
        own[VALUES_KEY] = torch.frombuffer(bytearray(text.ljust(self._values_room)), dtype=torch.uint8)

        setup_began = time.perf_counter()
        if self._preparing:
            self._preparing.join()
        targets: list[torch.Tensor] = []
        chunks: list[Chunk] = []
        for plan, file, tensors in zip(self._plans, self._files[slot], (common, own), strict=True):
            plan.follow(tensors)
            targets += file.views(plan.layout)
            chunks += plan.layout.chunks
        self.setup_seconds = time.perf_counter() - setup_began

        with torch.no_grad():
            everything = common | own
            torch_private.copy_all(targets, [chunk.of(everything) for chunk in chunks])

    def prepare(self, slots: Iterable[int]) -> None:
        """Fault in the pages of free `slots` off the training thread: a first touch costs more than a copy."""
        layouts = [plan.layout for plan in self._plans]
        if layouts[0] is self._prepared:
            return
        self._prepared = layouts[0]
        work = [pair for slot in slots for pair in zip(self._files[slot], layouts, strict=True)]

        def fault_in() -> None:
            with suppress(UsageError):  # the snapshot that needs the slot reports it
                for file, layout in work:
                    file.views(layout)

        self._preparing = threading.Thread(target=fault_in, name="perdure-slots")
        self._preparing.start()
