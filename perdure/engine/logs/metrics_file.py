"""`metrics.jsonl`: one line a step, in order. A restore truncates it, and every logger is fed from it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from perdure.run.metrics_rows import Row, end_of_step, parse

_log = logging.getLogger(__name__)

_MAX_UNWRITTEN_ROWS = 1000  # they are part of every snapshot, so they must not pile up if the disk fails
_BLOCK = 1 << 18
_RETRY_PAUSE = 5.0


class MetricsFile:
    """Appends rows on a thread. A row is part of each snapshot until it is written, so a crash leaves no gap."""

    def __init__(self, path: Path, written: int | None, rows: list[Row], warn: Callable[[str], None]) -> None:
        """Keep the file's rows up to the step `written`, and follow them with `rows`. A new run gives None."""
        self.path = path
        self._new = written is None
        self._written = self._final = -1 if written is None else written
        self._rows = dict(rows)
        self._warn = warn
        self._size: int | None = None  # the bytes that are valid; None until the file has been truncated
        self._restores = 0  # how often `go_back` was called; a write or a read that straddles one is void
        self._closing = self._closed = False
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._keep_writing, name="perdure-metrics-file", daemon=True)

    def state(self) -> tuple[int, list[Row]]:
        """Return the last step that is written and the rows that are not, for a snapshot."""
        with self._changed:
            return self._written, list(self._rows.items())

    def add(self, rows: dict[int, dict[str, float]], final: int) -> None:
        """Queue rows. Steps up to `final` will get no more values, so they can be written."""
        with self._changed:
            for step, values in rows.items():
                self._rows[step] = self._rows.get(step, {}) | values
            for step in sorted(self._rows)[:-_MAX_UNWRITTEN_ROWS]:
                del self._rows[step]
                self._warn(f"{self.path} is too far behind, so some logged values are left out of it")
            self._final = final
            self._changed.notify_all()
            if not self._writer.ident:
                self._writer.start()

    def go_back(self, written: int, rows: list[Row]) -> None:
        """Start again from an earlier `state`. Those who follow the file get no step twice."""
        with self._changed:
            self._written = self._final = written
            self._rows, self._size, self._new = dict(rows), None, self._new and self._size is None
            self._restores += 1
            self._changed.notify_all()

    def close(self, timeout: float) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        if self._writer.ident:
            self._writer.join(timeout)

    def await_rewind(self) -> int:
        """Wait until the rows of undone steps are removed. Return the last step that the file covers."""
        with self._changed:
            self._changed.wait_for(lambda: self._size is not None)
            return self._written

    def follow(self, after: int) -> Iterator[list[Row]]:
        """Yield the rows of the steps later than `after`, as they are written, until the file is closed."""
        position, restores = 0, -1
        while True:
            with self._changed:
                while not self._closed and (self._size is None or (self._size, self._restores) == (position, restores)):
                    self._changed.wait()
                end, moved, restores = self._size or 0, restores != self._restores, self._restores
            with self.path.open("rb") as file:
                position = file.seek(end_of_step(file, after, end) if moved else position)
                block = file.read(min(_BLOCK, end - position))
                block += b"" if block.endswith(b"\n") or not block else file.readline()
            if restores != self._restores or (moved and end == position):
                continue
            if end == position:
                return
            if not block:
                raise EOFError(f"{self.path} has been cut short")
            position += len(block)
            if rows := [row for row in map(parse, block.splitlines()) if row and row[0] > after]:
                after = rows[-1][0]
                yield rows

    def _keep_writing(self) -> None:
        while not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self._size is None or self._closing or self._due())
                rows, last, size, restores = self._due(), self._closing, self._size, self._restores
            try:
                size = self._append(self._rewind() if size is None else size, rows)
            except OSError as error:
                _log.debug("cannot write %s: %r", self.path, error)
                self._warn(f"cannot write {self.path}, and training goes on: {error.strerror}")
                with self._changed:
                    self._changed.wait_for(lambda: self._closing, _RETRY_PAUSE)
                    self._closed = last
                continue
            with self._changed:
                if restores == self._restores:
                    for self._written, _ in rows:
                        self._rows.pop(self._written, None)
                    self._size, self._closed = size, last
                    self._changed.notify_all()

    def _due(self) -> list[Row]:
        return sorted((step, values) for step, values in self._rows.items() if step <= self._final)

    def _rewind(self) -> int:
        """Return the size of the part of the file that is still valid. `_append` truncates the rest."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            size = file.tell()
            valid_size = end_of_step(file, self._written, size)
        _log.debug("%s: %d of %d bytes are valid, up to step %d", self.path, valid_size, size, self._written)
        if size and self._new:  # keep the old file: the run may be new only because a volume was not mounted
            self.path.rename(self.path.with_suffix(f".before-{time.strftime('%Y%m%d-%H%M%S')}.jsonl"))
        return valid_size

    def _append(self, size: int, rows: list[Row]) -> int:
        """Write `rows` at the offset `size`. The file is reopened each time: NFS shows other hosts a write on close."""
        lines = msgspec.json.Encoder().encode_lines({"step": step} | values for step, values in rows)
        with self.path.open("ab") as file:
            os.ftruncate(file.fileno(), min(size, file.tell()))
            file.write(lines)
            file.flush()
            return os.fstat(file.fileno()).st_size
