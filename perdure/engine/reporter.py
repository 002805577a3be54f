"""Turning the loops' progress into events."""

from perdure.engine.feeds import Feed
from perdure.engine.position import Loop
from perdure.events import Emit, LoopEnded, LoopStarted, Progressed


class Reporter:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._total_steps: int | None = None
        self._announced: set[str] = set()
        self._reported: tuple[int, int] | None = None

    def pass_began(self, key: str, feed: Feed, total_steps: int | None) -> None:
        self._total_steps = total_steps
        if key not in self._announced:
            self._announced.add(key)
            loop, _, name = key.partition("/")
            self._emit(LoopStarted(loop if name == loop else key, feed.global_batch_size, feed.rank_batch_size))

    def loop_ended(self, name: str) -> None:
        self._emit(LoopEnded(name))

    def progressed(self, step: int, loop: Loop, values: dict[str, float]) -> None:
        if values or self._reported != (step, loop.epoch):
            self._reported = step, loop.epoch
            self._emit(Progressed(step, loop.epoch, sum(loop.passes.values()), self._total_steps, values))
