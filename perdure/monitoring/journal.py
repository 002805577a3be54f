"""The journal: events as JSON lines in the run directory's events.jsonl, with the latest also kept in memory."""

import logging
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from perdure import events
from perdure.errors import ignoring
from perdure.monitoring.progress import MAX_VALUES
from perdure.run.files import write_atomically

_log = logging.getLogger(__name__)

MAX_SIZE = 1 << 22

_SAMPLE_INTERVAL = 10.0
_RECENT = 1000
_MOST_UNWRITTEN = 10_000
_KEPT_OF_A_KIND = 1000  # of the frequent ones, when the file is thinned
_FLUSH_TIMEOUT = 2.0
FREQUENT = (
    events.Progressed,
    events.SnapshotTaken,
    events.SnapshotSkipped,
    events.SnapshotCopied,
    events.CheckpointSkipped,
    events.StepTimes,
)
_THINNED = (*FREQUENT, events.PhaseChanged, events.CheckpointWritten, events.CheckpointFailed)
# Before these, the events that sampling has held back are written, to say how far the run had come.
_INTERRUPTIONS = events.WorkerFailed | events.GenerationEnded | events.StallChanged | events.LoopEnded | events.RunEnded
_CONTEXT = (
    events.RunStarted,
    events.Seated,
    events.AbsentChanged,
    events.GenerationStarted,
    events.Initialized,
    events.LoopStarted,
)
_EVENT = msgspec.json.Decoder(events.Event)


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
        if before := self._passed_over.pop(kind, None):
            event = _merged(before, event)
        if kind in FREQUENT and event.time - self._last_kept.get(kind, 0) < _SAMPLE_INTERVAL:
            self._passed_over[kind] = event
            return
        if isinstance(event, _INTERRUPTIONS):
            for earlier in sorted(self._passed_over.values(), key=lambda earlier: earlier.time):
                self._keep(earlier)
            self._passed_over.clear()
        if isinstance(event, events.GenerationStarted | events.StallChanged):  # and then where it went on
            self._last_kept.pop(events.Progressed, None)
        self._keep(event)

    def close(self) -> None:
        self._lines.put(b"")
        self._writer.join(_FLUSH_TIMEOUT)

    def _keep(self, event: events.Event) -> None:
        self._last_kept[type(event)] = event.time
        self.recent.append(event)
        if self._lines.qsize() < _MOST_UNWRITTEN:
            self._lines.put(msgspec.json.encode(event) + b"\n")

    def _write(self) -> None:
        with ignoring(OSError):
            self._path.parent.mkdir(exist_ok=True)
        while line := self._lines.get():
            # A full disk must not stop training. The checkpoint that fails on it says so.
            with ignoring(OSError):
                with self._path.open("a+b") as file:
                    size = file.tell()
                    torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                    file.write(b"\n" + line if torn else line)
                if size + len(line) > MAX_SIZE:
                    _log.debug("thinning %s, which has reached %d bytes", self._path, size)
                    write_atomically(self._path, _thinned(list(read(self._path))))


def read(path: Path) -> Iterator[events.Event]:
    """The journal's events, skipping lines that are incomplete or were written by a later version."""
    with path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 2 * MAX_SIZE))
        for line in file:
            with ignoring(msgspec.DecodeError, UnicodeError, RecursionError):
                yield _EVENT.decode(line)


def _merged(earlier: events.Event, later: events.Event) -> events.Event:
    """`later`, with what would be lost by leaving `earlier` out."""
    match earlier, later:
        case events.Progressed(), events.Progressed() if 0 < len(earlier.values) < MAX_VALUES:
            return replace(later, values=earlier.values | later.values)
        case events.SnapshotTaken(), events.SnapshotTaken():
            return replace(later, earlier_stalls=earlier.earlier_stalls + earlier.stall + later.earlier_stalls)
    return later


def _thinned(past: list[events.Event]) -> list[bytes]:
    """Shrink the journal to half of `MAX_SIZE`.

    Frequent events are first sampled evenly over the run, and only then are the oldest events dropped.
    """
    span = past[-1].time - past[0].time if past else 0.0
    last_kept: dict[type, float] = defaultdict(float)
    passed_over: dict[type, events.Event] = {}
    kept: list[events.Event] = []
    for event in past:
        if (kind := type(event)) in _THINNED:
            event = _merged(passed_over.pop(kind), event) if kind in passed_over else event
            if event.time - last_kept[kind] <= span / _KEPT_OF_A_KIND:
                passed_over[kind] = event
                continue
            last_kept[kind] = event.time
        elif isinstance(event, _INTERRUPTIONS):
            kept += passed_over.values()
            passed_over.clear()
        kept.append(event)
    kept += passed_over.values()
    lines, room = [], MAX_SIZE // 2
    while kept and (room := room - len(line := msgspec.json.encode(kept[-1]) + b"\n")) >= 0:
        lines.append(line)
        kept.pop()
    # Of the dropped events, keep the newest of each kind that later events depend on.
    context = {type(event): event for event in kept if isinstance(event, _CONTEXT)}
    first = sorted(context.values(), key=lambda event: event.time)
    return [msgspec.json.encode(event) + b"\n" for event in first] + lines[::-1]
