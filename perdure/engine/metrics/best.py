"""What `job.best` returns."""

import math
from typing import TYPE_CHECKING, Any, Literal

from perdure.engine.metrics.means import as_value
from perdure.errors import UsageError

if TYPE_CHECKING:
    from perdure.engine.job import Job


class Best:
    """The best score so far, and how long ago it was reached. Rank 0's decides, so the ranks cannot disagree."""

    def __init__(
        self, job: "Job", name: str, mode: Literal["min", "max"], patience: int | None, min_delta: float
    ) -> None:
        if mode not in ("min", "max"):
            raise UsageError(f"mode is 'min' or 'max', not {mode!r}")
        if patience is not None and (not isinstance(patience, int) or patience < 1):
            raise UsageError(f"patience is a positive number of scores, or None, not {patience!r}")
        self.score: float | None = None
        self.step: int | None = None
        self.waited = 0  # scores since the best
        self._job = job
        self._name = name
        self._sign = 1 if mode == "max" else -1
        self._patience = patience
        self._min_delta = min_delta

    def update(self, score: Any) -> bool:
        """Whether `score` is the best yet. If so a checkpoint is named; once patience runs out, the job is stopped."""
        value = as_value("a score", score)
        if not isinstance(value, float) and value.numel() != 1:
            raise UsageError(f"a score is a single number, not of shape {tuple(value.shape)}")
        if self._job._tracked.replaying:
            return False
        value = float(value)
        improved = not math.isnan(value) and (self.score is None or self._sign * (value - self.score) > self._min_delta)
        if improved:
            self.score, self.step = value, self._job._step_under_way
        self.waited = 0 if improved else self.waited + 1
        if self._job.rank == 0 and improved:
            self._job.save(self._name)
        elif self._job.rank == 0 and self._patience and self.waited >= self._patience:
            self._job.stop()
        return improved

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.score, "step": self.step, "waited": self.waited}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.score, self.step, self.waited = saved["score"], saved["step"], saved["waited"]
