"""A worker's link to whoever keeps its snapshots, and that link when a daemon does."""

import os
from typing import Protocol

import msgspec

from perdure import last_words
from perdure.errors import UsageError
from perdure.events import Event
from perdure.protocol import (
    Copied,
    Copy,
    Hello,
    NameNewest,
    Overwriting,
    Published,
    Refused,
    Released,
    Stop,
    Stopped,
    Stored,
    ToWorker,
    Welcome,
    connect_to_daemon,
)
from perdure.state.scribe import WRITE_TIMEOUT
from perdure.state.snapshot import SLOTS, Share, Slot, SnapshotId

_WELCOME_TIMEOUT = 60.0


class Link(Protocol):
    welcome: Welcome
    slots: list[Slot]  # empty when nothing is saved
    stop: Stop | None
    copying: bool

    def emit(self, event: Event) -> None:
        """Publish an event that is the same on all ranks. One of them speaks for the rest."""

    def overwrite(self, slot: int) -> None: ...

    def store(self, share: Share) -> None: ...

    def copy(self, id: SnapshotId, /) -> None:
        """Have a peer given this host's per-rank state. `copying` holds until it has it."""

    def held_slots(self) -> set[int]:
        """The slots from which checkpoints are still to be written. This also brings the attributes up to date."""

    def await_writes(self, until_held: int = 0) -> None:
        """Wait until at most so many slots are held."""

    def announce_stop(self, signal: int, rank: int, /) -> None: ...

    def close(self, late_names: list[str]) -> None:
        """The script is exiting. `late_names` were asked for after the last boundary."""


class DaemonLink:
    def __init__(self) -> None:
        last_words.install()
        self._channel = connect_to_daemon()
        self._channel.send(Hello())
        answer = self._channel.receive(_WELCOME_TIMEOUT)
        if isinstance(answer, Refused):
            raise UsageError(answer.reason)
        assert isinstance(answer, Welcome)
        self.slots = [Slot(*self._channel.take_descriptors(2)) for _ in range(SLOTS)]
        if (source := answer.source) and source.tier != "storage":
            descriptors = self._channel.take_descriptors(1 + len(source.replicated))
            own, *replicated = (os.fsencode(f"/proc/self/fd/{descriptor}") for descriptor in descriptors)
            source = msgspec.structs.replace(source, own=own, replicated=replicated)
        self.welcome = msgspec.structs.replace(answer, source=source)
        self.stop: Stop | None = None
        self.copying = False
        self._held = set(answer.held_slots)

    def emit(self, event: Event) -> None:
        if self.welcome.slice_index == 0:
            self._channel.send(Published(event))

    def overwrite(self, slot: int) -> None:
        self._channel.send(Overwriting(slot))

    def copy(self, id: SnapshotId) -> None:
        self.copying = True
        self._channel.send(Copy(id))

    def store(self, share: Share) -> None:
        if share.durable:
            self._held.add(share.slot)
        self._channel.send(Stored(share))

    def held_slots(self) -> set[int]:
        for message in self._channel.drain():
            self._handle(message)
        return self._held

    def await_writes(self, until_held: int = 0) -> None:
        try:
            while len(self._held) > until_held:
                self._handle(self._channel.receive(WRITE_TIMEOUT))
        except TimeoutError:
            raise TimeoutError(f"no checkpoint write has ended in {WRITE_TIMEOUT:.0f} s") from None

    def announce_stop(self, signal: int, rank: int) -> None:
        self._channel.send(Stopped(signal, rank))

    def close(self, late_names: list[str]) -> None:
        if late_names:
            self._channel.send(NameNewest(late_names))

    def _handle(self, message: ToWorker) -> None:
        match message:
            case Released(slot):
                self._held.discard(slot)
            case Copied():
                self.copying = False
            case Stop():
                self.stop = message
