"""A run's status from its directory alone, for when no daemon can be asked."""

import time
from pathlib import Path
from typing import Any, get_args

from perdure import events
from perdure.errors import UsageError
from perdure.monitoring import journal
from perdure.monitoring.history import RunHistory
from perdure.monitoring.progress import Progress
from perdure.monitoring.run_files import Files
from perdure.monitoring.status import HostStatus, status_of
from perdure.run.directory import JOURNAL_FILE
from perdure.run.lock import is_locked


class Recorded:
    """What replaying `events.jsonl` gives. Raises UsageError if it cannot be read."""

    def __init__(self, run_dir: Path) -> None:
        self.progress, self.history = progress, history = Progress(), RunHistory()
        self.time, self._host = 0.0, ""
        path = run_dir / JOURNAL_FILE
        try:
            if not path.exists():  # a host with a run directory of its own has only its own journal, unless it led
                path = max(run_dir.glob("events/*.jsonl"), default=path)
            self.is_live = is_locked(run_dir / "lock")  # asked first, or a run that ends meanwhile would seem killed
            for event in journal.read(path):
                progress(event)
                history(event)
                self.time = max(self.time, event.time)
                self._host = event.host if isinstance(event, events.Seated) else self._host
        except OSError as error:
            advice = "give the directory of a `perdure run`, or a daemon's address with its http://"
            raise UsageError(f"cannot read {error.filename}: {error.strerror}; {advice}") from None
        if not self.time:
            raise UsageError(f"{path} has no event that can be read")
        if not self.is_live and progress.state not in get_args(events.Outcome):
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.time))
            progress.state, progress.summary = "killed", f"no daemon is left, and the last was heard of at {when}"

    def status(self, files: Files) -> dict[str, Any]:
        report = self.progress.report(self.time)
        return status_of(report, self.history, self.progress.seats, {self._host: HostStatus(report)}, files, self.time)
