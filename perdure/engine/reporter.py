"""Turning the loops' progress and the script's logged values into events."""

import time
from typing import Any

import torch

from perdure.engine.feeds import Feed
from perdure.engine.position import Loop
from perdure.errors import UsageError
from perdure.events import Emit, LoopEnded, LoopStarted, Progressed, printable

_DEVICE_READ_INTERVAL = 1.0  # reading a value from a GPU waits for the GPU


class Reporter:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._values: dict[str, float | torch.Tensor] = {}
        self._total_steps: int | None = None
        self._announced: set[str] = set()
        self._last_device_read = 0.0
        self._reported: tuple[int, int] | None = None

    def log(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
            self._values[name] = value.item() if value.is_cpu else value.detach().clone()
        elif hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0:
            self._values[name] = float(value)
        else:
            what = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise UsageError(f"job.log takes single numbers, and {name} is {what}")

    def pass_began(self, key: str, feed: Feed, total_steps: int | None) -> None:
        self._total_steps = total_steps
        if key not in self._announced:
            self._announced.add(key)
            loop, _, name = key.partition("/")
            self._emit(LoopStarted(loop if name == loop else key, feed.global_batch_size, feed.rank_batch_size))

    def loop_ended(self, name: str) -> None:
        self._emit(LoopEnded(name))

    def progressed(self, step: int, loop: Loop, *, last: bool = False) -> None:
        now = time.monotonic()
        if read_device := last or now - self._last_device_read >= _DEVICE_READ_INTERVAL:
            self._last_device_read = now
        ready = [name for name, value in self._values.items() if read_device or not torch.is_tensor(value)]
        values = {printable(name): float(self._values.pop(name)) for name in ready}
        if values or self._reported != (step, loop.epoch):
            self._reported = step, loop.epoch
            self._emit(Progressed(step, loop.epoch, sum(loop.passes.values()), self._total_steps, values))

    @property
    def has_values(self) -> bool:
        return bool(self._values)
