"""What the planner may ask of the run's storage."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from perdure.errors import UsageError
from perdure.events import Emit, Notice, printable
from perdure.run_dir import RunDir
from perdure.state import locations
from perdure.state.checkpoints import Checkpoints
from perdure.state.folders import open_folder
from perdure.state.scribe import WRITE_TIMEOUT
from perdure.state.snapshot import SnapshotId, Start

Answer = TypeVar("Answer")

_RETRY_PAUSE = 5.0


class RunArchive:
    def __init__(self, run_dir: RunDir, start: Start | None, host: str, emit: Emit) -> None:
        self.run_id = run_dir.run_id
        self.emit = emit
        self.checkpoints = Checkpoints(open_folder(run_dir.checkpoints))
        self._run_dir = run_dir
        self._start = start
        self._host = host
        self._marks = self.checkpoints.root / ".hosts"
        self._found: list[SnapshotId | Start | None] = []

    def look_ahead(self) -> SnapshotId | Start | None:
        """Find now what the first plan goes on from. This is for a lone host: no other can add to it meanwhile."""
        self.next_generation()
        self._found = [self.newest(patient=False)]
        return self._found[0]

    def leave_mark(self) -> None:
        """By it, the other hosts can tell whether they share the folder with this one."""
        if self._marks.is_local:
            with suppress(OSError):  # a host may join while the storage is down
                self._marks.write(self._host, [])

    def next_generation(self) -> int:
        def ask() -> int:
            locations.check_checkpoint_dir(self._run_dir, self.checkpoints)
            return self.checkpoints.next_generation()

        return self._insist(ask, patient=False)

    def newest(self, patient: bool) -> SnapshotId | Start | None:
        def ask() -> SnapshotId | Start | None:
            if checkpoint := self.checkpoints.newest_good(self.emit):
                return checkpoint.manifest.id
            return self._start and locations.resolve(self._start, self.emit)

        return self._found.pop() if self._found else self._insist(ask, patient)

    def is_shared_with(self, hosts: Sequence[str]) -> bool:
        """Storage that shows not even this host's own mark is remote, or down, and gets the benefit of the doubt."""
        if list(hosts) == [self._host]:
            return True
        self.leave_mark()
        return not self._marks.is_local or not self._has_mark(self._host) or all(map(self._has_mark, hosts))

    def _has_mark(self, host: str) -> bool:
        with suppress(OSError):
            return self._marks.size(host) == 0
        return False

    def _insist(self, ask: Callable[[], Answer], patient: bool) -> Answer:
        """Storage that does not answer must never pass for storage that is empty."""
        deadline = time.monotonic() + (WRITE_TIMEOUT if patient else 0)
        while True:
            try:
                return ask()
            except OSError as error:
                problem = printable(f"cannot use the checkpoints in {self.checkpoints.root}: {error}")
                if time.monotonic() >= deadline:
                    raise UsageError(problem) from None
                self.emit(Notice(f"{problem}; trying again"))
                time.sleep(_RETRY_PAUSE)
