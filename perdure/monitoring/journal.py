"""The events worth keeping: one JSON object a line in the run directory, and the latest in memory."""

import os
import queue
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from perdure import events

_SAMPLE_INTERVAL = 10.0
_RECENT = 1000
_FLUSH_TIMEOUT = 2.0
_FREQUENT = (
    events.Progressed,
    events.SnapshotTaken,
    events.SnapshotSkipped,
    events.SnapshotCopied,
    events.CheckpointSkipped,
    events.StepTimes,
)


class Journal:
    """Events that come at every step are sampled. The disk is written on a thread, so no recovery waits for it."""

    def __init__(self, path: Path) -> None:
        self.recent: deque[events.Event] = deque(maxlen=_RECENT)
        self._path = path
        self._last_kept: dict[type, float] = {}
        self._passed_over: dict[type, events.Event] = {}
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="perdure-journal", daemon=True)
        self._writer.start()

    def __call__(self, event: events.Event) -> None:
        kind = type(event)
        if isinstance(event, events.Progressed) and isinstance(
            before := self._passed_over.get(kind), events.Progressed
        ):
            event = msgspec.structs.replace(event, values=before.values | event.values)  # keep the rarely logged
        if kind in _FREQUENT and event.time - self._last_kept.get(kind, 0) < _SAMPLE_INTERVAL:
            self._passed_over[kind] = event
            return
        self._passed_over.pop(kind, None)
        if isinstance(event, events.WorkerFailed | events.RunEnded):  # say how far the run had come
            for earlier in sorted(self._passed_over.values(), key=lambda earlier: earlier.time):
                self._keep(earlier)
            self._passed_over.clear()
        self._keep(event)

    def close(self) -> None:
        self._lines.put(b"")
        self._writer.join(_FLUSH_TIMEOUT)

    def _keep(self, event: events.Event) -> None:
        self._last_kept[type(event)] = event.time
        self.recent.append(event)
        self._lines.put(msgspec.json.encode(event) + b"\n")

    def _write(self) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
        while line := self._lines.get():
            # A full disk must not stop training. The checkpoint that fails on it says so.
            with suppress(OSError), self._path.open("a+b") as file:
                size = file.tell()
                torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write(b"\n" + line if torn else line)
