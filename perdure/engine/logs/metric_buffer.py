"""The buffer behind `job.log`: each rank collects its own values, and at some boundaries all are averaged at once."""

import enum
import logging
import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import msgspec
import torch

from perdure.engine.distributed.group import Group
from perdure.engine.logs.logger import Follower, Logger, Run
from perdure.engine.logs.metrics_file import MetricsFile
from perdure.engine.metrics.means import Means, Value
from perdure.engine.metrics.reductions import Reductions
from perdure.engine.tracking.tracked import Tracked
from perdure.events import Emit, Notice, printable
from perdure.probe import probe
from perdure.run.metrics_rows import FILE_NAME, Row

_log = logging.getLogger(__name__)

_FLUSH_INTERVAL = 1.0  # seconds
_MAX_PENDING_STEPS = 32  # values are part of every snapshot until they are averaged, so few may wait
_MIN_DEVICE_ROOM = 256  # values
# Seconds that loggers get to finish at exit: after a loop's end, and when a loop was interrupted.
_CLOSE_TIMEOUT, _INTERRUPTED_CLOSE_TIMEOUT = 60.0, 2.0


class Due(enum.IntEnum):
    """The work that logged values need at a boundary. Each level includes the one before."""

    NOTHING = 0
    REDUCING = 1  # of DTensors
    AVERAGING = 2  # over ranks


class _Saved(msgspec.Struct):
    """The buffer's part of a snapshot."""

    own: dict[str, tuple[float, float]]  # this rank's values that are not averaged yet, with their weights
    written: int  # the last step that the metrics file has
    rows: list[Row]  # averaged, and not yet in the file


# An encoded `_Saved`. Values on a GPU come beside it in a tensor, with their keys, so that no snapshot waits for them.
Record = bytes | tuple[bytes, list[str], torch.Tensor]


class MetricBuffer:
    """One rank's logged values until they are averaged. Rank 0's also owns the metrics file and the loggers."""

    def __init__(self, group: Group, tracked: Tracked, run_id: str, run_dir: Path | None, emit: Emit) -> None:
        self._group = group
        self._run_id = run_id
        self._run_dir = run_dir
        self._warn = cache(lambda text: emit(Notice(printable(text))))  # so that each is said once
        self._owner = os.getpid()
        self._tracked = tracked
        self._position = tracked.position
        self.reductions = Reductions(group, self._warn)
        self._followers: list[Follower] = []
        self._metrics_file: MetricsFile | None = None
        self._own = Means()  # the keys are "STEP NAME"
        self._device_room = 0  # the length of a `Record`'s tensor. It only grows, since it is part of a slot's layout
        tracked.add_record("log", self._state)

    def begin_generation(self) -> None:
        """Go on from the values that the state to resume from holds, or from none in a new run."""
        step, found = self._position.step, self._tracked.saved_record("log")
        self._resumed_step = step if self._tracked.replaying else -1
        self._saved = saved = _decoded(found) if found else _Saved({}, step - 1, [])
        self._own = Means(saved.own)
        self._last_flush, self._flushed_at = (0.0, 0), 0  # its time and step, and its boundary
        self.reductions.clear()
        if self._metrics_file:
            self._metrics_file.go_back(saved.written, saved.rows)
        elif self._run_dir and self._group.rank == 0:
            self._metrics_file = self._metrics_file_in(self._run_dir)

    def take_over(self, record: Record, boundary: int) -> None:
        """Add the values that a failed rank had at the snapshot of `boundary`, unless they have been averaged since."""
        if self._flushed_at <= boundary:
            for key, (value, weight) in _decoded(record).own.items():
                self._own.add(key, value, weight)

    @property
    def pending(self) -> dict[str, float]:
        """This rank's newest value of each name, among those that are not averaged yet."""
        return {name: value for values in _by_step(self._own_values()).values() for name, value in values.items()}

    def log(self, step: int, name: str, value: Value, weight: float, *, replace: bool) -> None:
        """Buffer a value. An earlier one for this step and name is overwritten if `replace`, or else averaged in."""
        key = f"{step} {'logged_step' if name == 'step' else printable(name)}"

        def add(known: Value) -> None:
            if replace:
                self._own.entries.pop(key, None)
            self._own.add(key, known, weight)

        self.reductions.when_known(name, value, add)

    def is_due(self, urgent: bool) -> Due:
        """Return this rank's vote on the work to do at a boundary. If `urgent`, values are averaged at once."""
        then, step = self._last_flush
        waited = time.monotonic() - then >= _FLUSH_INTERVAL or self._position.step - step >= _MAX_PENDING_STEPS
        if (self._own.entries or self.reductions) and (urgent or waited):
            return Due.AVERAGING
        return Due.REDUCING if self.reductions else Due.NOTHING

    def flush(self, due: int) -> dict[str, float]:
        """Do the agreed level of `Due` work. Return the newest mean of each name, if it averaged. Collective."""
        if due >= Due.REDUCING:
            self.reductions.reduce()
        if due < Due.AVERAGING:
            return {}
        rows, self._own = _by_step(self._own.over(self._group)), Means()
        self._last_flush, self._flushed_at = (time.monotonic(), self._position.step), self._position.boundary
        if self._metrics_file:
            self._metrics_file.add(rows, final=self._position.step - 1)  # an epoch's end may still log to this step
        return {name: value for values in rows.values() for name, value in values.items()}

    def add_logger(self, logger: Logger, step_under_way: Callable[[], int], opened: Callable[[], object]) -> None:
        """On rank 0, start feeding `logger`. Its thread calls `opened` each time that it has opened the logger."""
        if self._group.rank != 0:
            return
        self._tracked.await_state()  # a standby must not open what the rank that it waits for is writing to
        if not self._metrics_file:
            self._metrics_file = self._metrics_file_in(folder := Path("perdure-runs", self._run_id).absolute())
            self._warn(f"there is no run directory, so the logs go to {folder}")
        self._metrics_file.add({}, final=self._position.step - 1)
        run = Run(self._run_id, self._resumed_step, step_under_way, self._warn)
        self._followers.append(Follower(logger, self._metrics_file, run, opened))

    def await_loggers(self) -> None:
        """Wait for the loggers to open, which they cannot do once Python has begun to exit."""
        for follower in self._followers:
            follower.await_opening()

    def close(self) -> None:
        """Write what is left and close the loggers.

        The other ranks may have exited, so of the values logged after the last loop only rank 0's are kept.
        """
        if os.getpid() != self._owner or not (metrics_file := self._metrics_file):
            return
        self._metrics_file = None
        finished = self._tracked.at_rest
        if finished:
            self.reductions.drop()
        if finished and (self._own.entries or metrics_file.state()[1]):
            metrics_file.add(_by_step(self._own_values()), final=self._position.step + 1)
        _log.debug("closing the metrics file and %d loggers; the last loop ended=%s", len(self._followers), finished)
        deadline = time.monotonic() + (_CLOSE_TIMEOUT if finished else _INTERRUPTED_CLOSE_TIMEOUT)
        with probe.current().phase("logging", None, may_block=True):
            for close in (metrics_file.close, *(follower.close for follower in self._followers)):
                close(max(0.0, deadline - time.monotonic()))

    def _metrics_file_in(self, folder: Path) -> MetricsFile:
        written = self._saved.written if self._resumed_step >= 0 else None
        return MetricsFile(folder / FILE_NAME, written, self._saved.rows, self._warn)

    def _own_values(self) -> dict[str, Value]:
        return {key: value for key, (value, _) in self._own.entries.items()}

    def _state(self) -> Record:
        device, entries = self._group.device, self._own.entries
        tensors = {key: value for key, (value, _) in entries.items() if isinstance(value, torch.Tensor)}
        unread = {key: value for key, value in tensors.items() if value.device == device and not value.is_cpu}
        own = {key: (0.0 if key in unread else float(value), weight) for key, (value, weight) in entries.items()}
        written, rows = self._metrics_file.state() if self._metrics_file else (self._saved.written, [])
        encoded = msgspec.msgpack.encode(_Saved(own, written, rows))
        if len(unread) > self._device_room:
            self._device_room = max(_MIN_DEVICE_ROOM, 2 * len(unread))
        if not self._device_room:
            return encoded
        values = torch.zeros(self._device_room, dtype=torch.float64, device=device)
        if unread:
            values[: len(unread)] = torch.stack([*unread.values()])
        return encoded, [*unread], values


def _decoded(record: Record) -> _Saved:
    if isinstance(record, bytes):
        return msgspec.msgpack.decode(record, type=_Saved)
    saved = _decoded(record[0])
    for key, value in zip(record[1], record[2].tolist(), strict=False):
        saved.own[key] = value, saved.own[key][1]
    return saved


def _by_step(values: dict[str, Value]) -> dict[int, dict[str, float]]:
    rows: dict[int, dict[str, float]] = {}
    for key, value in values.items():
        step, _, name = key.partition(" ")
        rows.setdefault(int(step), {})[name] = float(value)
    return dict(sorted(rows.items()))
