"""The `Link` interface, and `DaemonLink`, which implements it with messages to the host's daemon."""

import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, Protocol

from perdure.errors import Damaged, UsageError, ignoring
from perdure.events import Event, printable
from perdure.ipc import crash_report
from perdure.ipc.messages import (
    Backlog,
    Copied,
    Copy,
    Crashed,
    FileOpened,
    FoundDamage,
    Hello,
    NameNewest,
    NonFinite,
    OpenFile,
    Overwriting,
    Parked,
    Published,
    Refused,
    Released,
    Save,
    Stop,
    Stopped,
    Stored,
    ToDaemon,
    ToWorker,
    Welcome,
    connect_to_daemon,
)
from perdure.probe import probe
from perdure.state.checkpoints.writer import WRITE_TIMEOUT
from perdure.state.findings import Finding
from perdure.state.restore.ranges import Fetched, LocalBytes, Range, Readable
from perdure.state.snapshots.records import SLOTS, Descriptor, FrozenFiles, Share, Slot, SnapshotId, rank_of
from perdure.state.snapshots.slot_table import SlotTable

_log = logging.getLogger(__name__)

_WELCOME_TIMEOUT = 60.0


class Link(Protocol):
    """What a worker needs from whatever keeps its snapshots and writes its checkpoints."""

    welcome: Welcome  # the run's settings, and the state to resume from
    slots: list[Slot]  # the shared memory for this rank's snapshots; empty when nothing is saved
    stop: Stop | None  # the daemon's request to save and exit
    saves: list[Save]  # the daemon's requests for a checkpoint, until one is taken
    table: SlotTable  # with one row, this rank's
    keeps_stable: bool  # whether a stable snapshot is kept to go back to, which takes a daemon
    copying: bool  # whether the daemon is still at work on the last `copy`
    rested: float  # the monotonic time from which the daemon is ready for another `copy`
    non_finite: NonFinite | None  # a NaN or Inf that the daemon found in this rank's share of a snapshot
    backlog: Backlog  # of checkpoints that are being written

    def open_file(self, number: int, /) -> Readable:
        """Open the file with this number, of the in-memory snapshot that is being restored."""

    def report_damage(self, damage: Damaged, /) -> NoReturn:
        """End this rank's restore, which has read damaged bytes into the script's objects. Any thread may call it."""

    def emit(self, event: Event) -> None:
        """Publish an event. All ranks emit the same events, so only one rank's are passed on."""

    def overwrite(self, slot: int) -> None:
        """Forget the snapshot in a free slot. Call this before a byte of the slot changes."""

    def store(self, share: Share, frozen: FrozenFiles, /) -> None:
        """Report that this rank's share of a snapshot is complete. Any thread may, unless the share is durable."""

    def copy(self, id: SnapshotId, /) -> None:
        """Have a snapshot checked for NaN and Inf, and this host's per-rank state replicated. Sets `copying`."""

    def report_finding(self, finding: Finding, /) -> None:
        """Report bad state, so that no snapshot which it may affect is restored."""

    def refresh(self) -> None:
        """Update the attributes, without waiting."""

    def await_slot(self) -> None:
        """Wait until a checkpoint write releases one of the slots that it holds."""

    def await_writes(self) -> None:
        """Wait until all checkpoints are written, unless the storage is failing."""

    def announce_stop(self, signal: int, rank: int, /) -> None:
        """Report that the ranks are exiting because `rank` got `signal`. A signal of 0 is to let a host join."""

    def close(self, late_names: list[str]) -> None:
        """Finish, as the script exits. `late_names` are those given to `job.save` after the last boundary."""


class DaemonLink:
    """The `Link` under `perdure run`. It talks to the daemon over a Unix socket, and maps the daemon's slots."""

    def __init__(self) -> None:
        crash_report.install()
        if "hydra" in sys.modules:  # or Hydra would turn every exception into a bare exit, hiding the root cause
            os.environ.setdefault("HYDRA_FULL_ERROR", "1")
        self._channel = connect_to_daemon()
        _log.debug("connected to the daemon; waiting for its welcome")
        self._channel.send(Hello())
        answer = self._channel.receive(_WELCOME_TIMEOUT)
        if isinstance(answer, Refused):
            raise UsageError(answer.reason)
        assert isinstance(answer, Welcome)
        self.slots: list[Slot] = []
        self.keeps_stable = True
        self.muted: Callable[[], bool] = lambda: False  # a step that a failure has spoiled has nothing true to report
        self._begin(answer)

    def park(self, parked: Parked) -> None:
        """Wait for the next generation's welcome. All that comes before it concerns the last generation."""
        self._channel.send(parked)
        while not isinstance(answer := self._channel.receive(None), Welcome):
            pass
        self._begin(answer)

    def send(self, message: ToDaemon) -> None:
        self._channel.send(message)

    def emit(self, event: Event) -> None:
        if self.welcome.slice_index == 0 and self.slots and not self.muted():
            self._channel.send(Published(event))

    def open_file(self, number: int) -> Readable:
        file = self._request_file(number, [])
        return LocalBytes(file) if file is not None else Fetched(partial(self._fetch, number))

    def report_damage(self, damage: Damaged) -> NoReturn:
        crash_report.tell_daemon(FoundDamage(printable(str(damage))))
        os._exit(1)  # an exception could be caught by the script, which would then train on those bytes

    def overwrite(self, slot: int) -> None:
        self.table.clear(slot)
        self._channel.send(Overwriting(slot, self.table.stable))

    def copy(self, id: SnapshotId) -> None:
        self.copying = True
        self._channel.send(Copy(id, self.table.stable))

    def report_finding(self, finding: Finding) -> None:
        _log.debug("reporting bad state: %s", finding)
        crash_report.tell_daemon(Crashed(finding.cause, "", "", finding))

    def store(self, share: Share, frozen: FrozenFiles, /) -> None:
        if self.muted():  # on a GPU, the copy may have waited for a collective that was then aborted
            return
        if share.durable:
            self.table.hold(share.label.id)
        self._channel.send(Stored(share, frozen.with_descriptors(map(int, frozen.descriptors))), frozen.descriptors)

    def refresh(self) -> None:
        for message in self._channel.drain():
            self._handle(message)

    def await_slot(self) -> None:
        held = len(self.table.held())
        _log.debug("waiting for a free slot; checkpoint writes hold %d", held)
        self._await(lambda: len(self.table.held()) < held or not held)

    def await_writes(self) -> None:
        _log.debug("waiting for checkpoint writes: %s", self.backlog)
        with ignoring(TimeoutError):  # the daemon keeps retrying, and reports the outcome
            self._await(lambda: not self.table.held() and self.backlog.idle)

    def announce_stop(self, signal: int, rank: int) -> None:
        self._channel.send(Stopped(signal, rank))

    def close(self, late_names: list[str]) -> None:
        if late_names:
            _log.debug("naming the newest checkpoint %s", late_names)
            self._channel.send(NameNewest(late_names))

    def _begin(self, welcome: Welcome) -> None:
        if welcome.table:
            slots = [Slot(*map(Descriptor, self._channel.take_descriptors(2))) for _ in range(SLOTS)]
            if not self.slots or not os.path.sameopenfile(slots[0].own, self.slots[0].own):
                self.slots = slots
        self.welcome = welcome
        self.table = welcome.table or SlotTable([[]])
        self.backlog = Backlog()
        self.stop: Stop | None = None
        self.saves: list[Save] = []
        # With peers, the daemon begins by replicating the snapshot that this generation resumes from.
        self.copying = welcome.has_peers and self.table.candidate is not None
        self.rested = 0.0
        self.non_finite: NonFinite | None = None

    def _await(self, condition: Callable[[], bool]) -> None:
        """Handle the daemon's messages until `condition` holds. The wait does not count as a hang."""
        try:
            with probe.current().phase("checkpoint", None, may_block=True):
                while not condition():
                    self._handle(self._channel.receive(WRITE_TIMEOUT))
        except TimeoutError:
            raise TimeoutError(f"no checkpoint write has ended in {WRITE_TIMEOUT:.0f} s") from None

    def _request_file(self, number: int, ranges: Sequence[Range]) -> int | None:
        """Return a descriptor of the file or of its `ranges`. A file on another host gives None without `ranges`."""
        self._channel.send(OpenFile(number, list(ranges)))
        while not isinstance(answer := self._channel.receive(WRITE_TIMEOUT), FileOpened | Refused):
            self._handle(answer)
        if isinstance(answer, Refused):  # in gloo's words, so that it is not taken for the root cause
            raise RuntimeError(f"Connection closed by the host with rank {rank_of(number)}'s state: {answer.reason}")
        return Descriptor(*self._channel.take_descriptors(1)) if answer.attached else None

    def _fetch(self, number: int, ranges: Sequence[Range]) -> int:
        file = self._request_file(number, ranges)
        assert file is not None
        return file

    def _handle(self, message: ToWorker) -> None:
        match message:
            case Released(id):
                _log.debug("the checkpoint of %s has released its slot", id)
                self.table.release(id)
            case Backlog():
                self.backlog = message
            case Copied(rest):
                self.copying, self.rested = False, time.monotonic() + rest
            case NonFinite():
                _log.debug("the daemon found NaN or Inf: %s", message)
                self.non_finite = message
            case Save():
                self.saves.append(message)
            case Stop():
                _log.debug("the daemon asks for a stop: %s", message)
                self.stop = message
