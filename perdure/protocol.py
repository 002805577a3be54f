"""What a worker and its daemon say to each other."""

import os
import socket

from msgspec import Struct

from perdure.cadence import Cadence
from perdure.channel import Channel
from perdure.events import Cause, Event
from perdure.state.snapshot import Share, SnapshotId, Source, Start

ADDRESS_VARIABLE = "PERDURE_WORKER_SOCKET"


class _Message(Struct, frozen=True, tag=True):
    pass


class Hello(_Message, frozen=True):
    """The script has called `perdure.init`."""


class Welcome(_Message, frozen=True):
    """The answer to `Hello`. It carries the rank's slots."""

    run_id: str
    run_dir: bytes | None
    generation: int
    cadence: Cadence
    slice_index: int  # which slice of the replicated state this rank copies
    slice_count: int
    source: Source | None
    checkpoint_step: int
    checkpoint_age: float = 0.0
    held_slots: list[int] = []
    restored_slot: int | None = None  # where the source lies, if in one of this rank's slots
    has_peers: bool = False
    start: Start | None = None  # weights to begin with, if there is no source


class Refused(_Message, frozen=True):
    reason: str


class Published(_Message, frozen=True):
    event: Event


class Borrow(_Message, frozen=True):
    """Asks for one of the files of a source in memory, by its number."""

    number: int
    ranges: list[tuple[int, int]] = []  # for one on another host


class Lent(_Message, frozen=True):
    """If `attached`, it carries the whole file or, where ranges were asked for, those one after another."""

    attached: bool


class Backlog(_Message, frozen=True):
    """How far behind the writing of checkpoints is."""

    busy: bool = False
    idle: bool = True


class Overwriting(_Message, frozen=True):
    """Whatever snapshot lay in this slot is about to be destroyed."""

    slot: int


class Stored(_Message, frozen=True):
    """The rank's share of a snapshot is whole in its slot."""

    share: Share


class Released(_Message, frozen=True):
    """A slot that was held for a checkpoint may be written again."""

    slot: int


class Copy(_Message, frozen=True):
    """The rank keeps this snapshot as the next anchor, and waits to hear that a peer has it."""

    id: SnapshotId


class Copied(_Message, frozen=True):
    pass


class NameNewest(_Message, frozen=True):
    """`job.save` was called after the last boundary."""

    names: list[str]


class Stop(_Message, frozen=True):
    """Save at the next boundary and exit. With no signal it is to let a host in, and a snapshot is enough."""

    signal: int


class Stopped(_Message, frozen=True):
    """The ranks have agreed to stop, because `rank` was told to."""

    signal: int
    rank: int


class Crashed(_Message, frozen=True):
    cause: Cause
    error: str
    traceback: str


class Debugging(_Message, frozen=True):
    active: bool


class Unfit(_Message, frozen=True):
    """This warm start would differ from a cold one. With a `module`, importing it with `variables` mends that."""

    reason: str
    module: str | None = None
    variables: dict[str, str | None] = {}


ToDaemon = Hello | Published | Borrow | Overwriting | Stored | Copy | NameNewest | Stopped | Crashed | Debugging | Unfit
ToWorker = Welcome | Refused | Lent | Backlog | Released | Copied | Stop


def connect_to_daemon() -> Channel[ToWorker]:
    """Each worker has an address of its own, so a connection says by itself who is calling."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("\0" + os.environ[ADDRESS_VARIABLE])
    return Channel(connection, ToWorker)
