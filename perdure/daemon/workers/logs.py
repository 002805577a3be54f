"""Copies workers' output to log files and the console, as `--redirects` and `--tee` ask.

Workers write to pipes and not to the files, so that a full disk fails no `print`.
"""

import errno
import os
import select
import threading
import time
from collections.abc import Callable, Sequence

from perdure.errors import ignoring
from perdure.events import Emit, Notice, printable
from perdure.monitoring import console

MAX_LINE = 1 << 16  # bytes; the log file has the rest

_CUT = f" [perdure: cut at {MAX_LINE >> 10} KiB; the log file has the whole line]".encode()
_IDLE_MILLISECONDS = 200  # after which an unfinished line, such as a prompt, is shown


class LogFile:
    """A log file that drops what the disk refuses, with one notice. It opens on first use, off the event loop."""

    def __init__(self, path: str, emit: Emit) -> None:
        self._path = path
        self._emit = emit
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._complained = False

    def write(self, data: bytes) -> None:
        with self._lock:
            try:
                self._append(data)
            except OSError as error:
                if not self._complained:
                    self._complained = True
                    self._emit(Notice(printable(f"output is being dropped from {self._path}: {error.strerror}")))

    def close(self) -> None:
        with self._lock:
            descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with ignoring(OSError):  # NFS reports a full disk only now
                os.close(descriptor)

    def _append(self, data: bytes) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if not console.disk_reserve.allows(self._descriptor, len(data)):
            raise OSError(errno.ENOSPC, "the last of the disk is kept for checkpoints")
        while data:
            data = data[os.write(self._descriptor, data) :]


class LineSplitter:
    """Turns a stream into lines of at most MAX_LINE bytes. A carriage return ends one too, as under torchrun."""

    def __init__(self) -> None:
        self.unfinished = b""
        self._skipping = False  # the rest of a line that was cut
        self._shown_early = False  # an unfinished line was flushed, so its line ending must not add an empty line

    def feed(self, data: bytes) -> list[bytes]:
        lines = []
        for piece in data.splitlines(keepends=True):
            text = piece.rstrip(b"\r\n")
            ended, line = text != piece, self.unfinished + text
            self.unfinished = b""
            if self._skipping:
                self._skipping = not ended
            elif len(line) > MAX_LINE:
                lines.append(line[:MAX_LINE] + _CUT)
                self._skipping = not ended
            elif not ended:
                self.unfinished = line
            elif line or not self._shown_early:
                lines.append(line)
            self._shown_early = False
        return lines

    def flush(self) -> list[bytes]:
        """Return the unfinished line, if any, without waiting for its end."""
        line, self.unfinished = self.unfinished, b""
        self._shown_early |= bool(line)
        return [line] if line else []


class Tee:
    """Shows one stream's lines on the console, and copies those that contain one of `filters` to `filtered`."""

    def __init__(
        self, prefix: str, show: Callable[[bytes], None], filters: Sequence[str], filtered: LogFile | None
    ) -> None:
        self._prefix = os.fsencode(prefix)
        self._show = show
        self._filters = [os.fsencode(text_filter) for text_filter in filters]
        self._filtered = filtered

    def write(self, lines: list[bytes]) -> None:
        if lines:
            self._show(self._joined(lines))
        if self._filtered:
            self._filtered.write(self._joined([line for line in lines if any(each in line for each in self._filters)]))

    def close(self) -> None:
        if self._filtered:
            self._filtered.close()  # another rank that still writes opens it again

    def _joined(self, lines: list[bytes]) -> bytes:
        return b"".join(self._prefix + line + b"\n" for line in lines)


class LogPipe(threading.Thread):
    """A thread that copies one worker's stdout or stderr. It ends once every holder of `write_end` has closed it."""

    def __init__(self, file: LogFile, tee: Tee | None, keep: Callable[[bytes], None]) -> None:
        super().__init__(name="perdure-logs", daemon=True)
        self._read_end, self.write_end = os.pipe()
        self._file = file
        self._tee = tee
        self._keep = keep
        self.start()

    def run(self) -> None:
        tee, splitter, poller = self._tee, LineSplitter(), select.poll()
        poller.register(self._read_end, select.POLLIN)
        self._file.write(b"")  # it exists even if the worker says nothing
        try:
            while data := os.read(self._read_end, console.READ_SIZE):
                self._keep(data)
                self._file.write(data)
                if tee:
                    tee.write(splitter.feed(data))
                    if splitter.unfinished and not poller.poll(_IDLE_MILLISECONDS):
                        tee.write(splitter.flush())
            if tee:
                tee.write(splitter.flush())
                tee.close()
        finally:
            os.close(self._read_end)
            self._file.close()


def await_log_pipes(timeout: float) -> None:
    """Wait until all that the workers wrote has been passed on. Call this once they are gone."""
    deadline = time.monotonic() + timeout
    for thread in threading.enumerate():
        if isinstance(thread, LogPipe):
            thread.join(max(0, deadline - time.monotonic()))
