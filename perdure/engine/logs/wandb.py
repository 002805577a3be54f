"""`perdure.WandB`: a logger for Weights & Biases."""

import logging
import math
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perdure.engine.logs.logger import Logger, import_extra
from perdure.run.metrics_rows import Row

_log = logging.getLogger(__name__)

_MAX_ATTACHED = 1000
_SHARED_STEP = "perdure/step"  # in shared mode W&B numbers the rows itself, so the job's step is one of the values


class WandB(Logger):
    """Logs to one Weights & Biases run, however often the job restarts. `client` is the `wandb.Run`.

    Any rank may create it, and only rank 0 logs. With `mode="shared"`, the job's step is logged as `perdure/step`,
    which is the x-axis of the job's charts.

    Args:
        **options: Keywords for `wandb.init`. `id` defaults to `job.run_id`, and `dir` to the run directory.

    Raises:
        UsageError: `perdure[wandb]` is not installed.

    Example:
        logger = job.log_to(perdure.WandB(project="llama"))
    """

    def __init__(self, **options: Any) -> None:
        self._library = import_extra("wandb", "wandb")
        self._options = {name: value for name, value in options.items() if value is not None}
        self._attached: deque[tuple[int, dict[str, Any]]] = deque(maxlen=_MAX_ATTACHED)
        self._held = -1
        self._shared = False
        self._charted: set[str] = set()  # the names that have the job's step as their x-axis

    def attach(self, /, **media: Any) -> None:
        """Log media with the values of the current step. Any rank may call it, and only rank 0's are logged.

        Args:
            **media: Images, tables and the like, by name.

        Example:
            logger.attach(sample=wandb.Image(image))
        """
        if self._follower:
            self._attached.append((self._follower.run.step_under_way(), media))

    def open(self, run_id: str, run_dir: Path, step: int) -> int:
        """Start or resume the run. W&B cannot delete steps, so redone ones keep their first values, which are equal."""
        if failed := self.client:
            self.client = None
            failed.finish(exit_code=1)
        self.client = run = self._library.init(**{"id": run_id, "dir": run_dir, "resume": "allow"} | self._options)
        if run.offline:
            _set_earlier_starts_aside(Path(run.dir).parent, run.id)
        self._shared, self._charted = run.settings.mode == "shared", {_SHARED_STEP}
        # `run.step` raises in shared mode. A resumed run's summary has the last value of each name.
        self._held = int(run.summary.get(_SHARED_STEP, -1)) if self._shared else int(run.step) - 1
        return self._held

    def write(self, rows: list[Row]) -> None:
        for step, values in rows:
            self._log_attached(step)
            self._send(values, step, commit=True)
            self._held = step

    def close(self) -> None:
        self._log_attached(math.inf)
        self.client.finish()

    def _log_attached(self, until: float) -> None:
        while self._attached and self._attached[0][0] <= until:
            step, media = self._attached.popleft()
            if step > self._held:
                # Without `step=`, an open row would be merged into a later step's.
                self._send(media, step, commit=self._shared and step < until)

    def _send(self, values: Mapping[str, Any], step: int, *, commit: bool) -> None:
        if not self._shared:
            self.client.log(values, step=step, commit=commit)
            return
        for name in values.keys() - self._charted:  # not "*", which would cover the other writers' charts too
            self.client.define_metric(name, step_metric=_SHARED_STEP)
            self._charted.add(name)
        self.client.log({**values, _SHARED_STEP: step}, commit=commit)


def _set_earlier_starts_aside(folder: Path, id: str) -> None:
    """Move this run's older offline folders away, so that only the newest is synced.

    W&B cannot resume offline, so each start of the job gets a new folder with the whole history.
    """
    for earlier in list(folder.parent.glob("offline-run-*")):
        if earlier != folder and earlier.name.split("-", 3)[-1] == id:
            (aside := folder.with_name("earlier-starts")).mkdir(exist_ok=True)
            _log.debug("moving the earlier offline run %s to %s", earlier.name, aside)
            earlier.rename(aside / earlier.name)
