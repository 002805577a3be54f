"""The limits at which a loop ends."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from perdure.engine.loop.position import Loop


class LoopLimits(NamedTuple):
    """A loop's limits. None means no limit."""

    epochs: int | None = None
    steps: int | None = None
    # The rest are for Lightning's and Hugging Face's trainers.
    steps_an_epoch: int | None = None
    reached: Callable[[], bool] = bool  # the trainer's own stopping rule, on which all ranks agree
    steps_to_go: Callable[[], int | None] = lambda: None  # at most how many steps until that rule stops the loop
    in_place_of_skipped: Callable[[Any], Any] | None = None  # for a trainer that has to hear of each skipped batch

    @property
    def set_by_a_framework(self) -> bool:
        return self.reached is not bool

    def allow_an_epoch(self, loop: Loop) -> bool:
        return loop.epoch < _bound(self.epochs) and loop.steps < _bound(self.steps) and not self.reached()

    def allow_a_step(self, loop: Loop, name: str) -> bool:
        return loop.steps < _bound(self.steps) and loop.passes[name] < _bound(self.steps_an_epoch)

    def total_reached(self, loop: Loop) -> bool:
        return loop.steps >= _bound(self.steps)

    def steps_left(self, loop: Loop, length: int | None) -> int | None:
        """Return how many steps the loop has left, given the loader's `length`, or None if that is unknown."""
        each = min(_bound(length), _bound(self.steps_an_epoch)) if len(loop.passes) == 1 else math.inf
        by_epochs = each * (_bound(self.epochs) - loop.epoch) - sum(loop.passes.values()) if each else 0
        left = min(by_epochs, _bound(self.steps) - loop.steps, _bound(self.steps_to_go()))
        return int(left) if left < math.inf else None


def _bound(limit: int | None) -> float:
    return math.inf if limit is None else limit
