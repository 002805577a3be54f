"""Keeps the end of every rank's output in the run directory, for `perdure logs`."""

import threading
from collections import defaultdict
from pathlib import Path

from perdure.errors import ignoring
from perdure.monitoring import console
from perdure.run import output_files
from perdure.run.output_files import SEGMENT_SIZE, Segment

_GATHERING = 0.2  # seconds, so that a chatty rank costs few writes
_MOST_UNWRITTEN = output_files.NEWEST_KEPT * SEGMENT_SIZE  # bytes of one rank; more would only be deleted
_MOST_GENERATIONS = 100  # that may wait for a disk that hangs


class KeptOutput:
    """Writes on a thread. A disk that is slow or full loses output, and holds up no worker."""

    def __init__(self, logs: Path) -> None:
        self.generation = 0  # to which output belongs from now on
        self._logs = logs
        self._changed = threading.Condition()
        self._unwritten: dict[int, dict[int, bytearray]] = {}  # by generation and rank
        self._writing = self._flushing = False
        self._newest: dict[int, Segment] = {}  # by rank
        threading.Thread(target=self._write_all, name="perdure-kept-output", daemon=True).start()

    def add(self, rank: int, data: bytes) -> None:
        """Any thread may call this."""
        with self._changed:
            if not self._unwritten:
                self._changed.notify_all()
            waiting = self._unwritten.setdefault(self.generation, defaultdict(bytearray))[rank]
            waiting += data
            del waiting[:-_MOST_UNWRITTEN]
            if len(self._unwritten) > _MOST_GENERATIONS:
                del self._unwritten[min(self._unwritten)]

    def flush(self, timeout: float) -> None:
        """Call it as the daemon exits."""
        with self._changed:
            self._flushing = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._unwritten and not self._writing, timeout)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten)
                self._writing, batch, self._unwritten = True, self._unwritten, {}
            for generation, by_rank in batch.items():
                for rank, data in by_rank.items():
                    with ignoring(OSError):
                        self._write(rank, generation, memoryview(data))
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._flushing, _GATHERING)

    def _write(self, rank: int, generation: int, data: memoryview) -> None:
        """The file is reopened each time: NFS shows other hosts a write on close."""
        newest = self._newest.get(rank)
        segment = newest if newest and newest.generation == generation else self._begin(rank, generation)
        while True:
            with segment.path(self._logs).open("ab") as file:
                if not console.disk_reserve.allows(file.fileno(), len(data)):
                    return
                data = data[file.write(data[: max(0, SEGMENT_SIZE - file.tell())]) :]
            if not data:
                return
            segment = self._begin(rank, generation)

    def _begin(self, rank: int, generation: int) -> Segment:
        """Choose the rank's next file, and delete those that it displaces. Other hosts may have written them."""
        segments = output_files.segments_of(self._logs, rank)
        sizes = [each.path(self._logs).stat().st_size for each in segments]
        segment = Segment(rank, segments[-1].number + 1 if segments else 0, generation)
        segment.path(self._logs).parent.mkdir(parents=True, exist_ok=True)
        for old in output_files.surplus([*segments, segment], sizes):
            old.path(self._logs).unlink(missing_ok=True)
        self._newest[rank] = segment
        return segment
