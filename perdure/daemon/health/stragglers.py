"""Telling a rank that stays slow from one that had a slow moment."""

import statistics
from collections.abc import Mapping, Sequence

from perdure.events import Stage

_EXCESS = 0.25  # of a step, by which a rank works for longer than the others do
_WINDOWS = 3  # in a row, to be named and to be cleared


def work_share(times: Mapping[Stage, float]) -> float:
    """Every rank's step takes as long as the slowest's. They differ in how much of it they wait."""
    return 1 - times["waiting"] / sum(times.values())


def at_full_load(work: float, load: float) -> float:
    """A rank with fewer micro-batches than another is no measure of how long that one should take."""
    return min(1.0, work / load)


class Pace:
    """One rank's record."""

    def __init__(self) -> None:
        self.slow = False
        self.excess = 0.0
        self._streak = 0

    def judge(self, work: float, others: Sequence[float]) -> bool:
        """Whether `slow` has changed."""
        self.excess = work - statistics.median(others) if others else 0.0
        looks_slow = self.excess >= (_EXCESS / 2 if self.slow else _EXCESS)
        self._streak = self._streak + 1 if looks_slow != self.slow else 0
        if self._streak < _WINDOWS:
            return False
        self.slow, self._streak = looks_slow, 0
        return True
