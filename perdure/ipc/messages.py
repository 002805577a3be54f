"""The messages between a worker and its daemon. `ToDaemon` and `ToWorker` list them by direction."""

import os
import signal
import socket
import struct

from msgspec import Struct

from perdure.events import Cause, Event, Stage
from perdure.ipc.channel import Channel
from perdure.ipc.variables import ADDRESS_VARIABLE
from perdure.state.cadence import Cadence
from perdure.state.findings import Checks, Finding
from perdure.state.snapshots.records import FrozenFiles, Share, SnapshotId, Source, Start
from perdure.state.snapshots.slot_table import SlotTable

HEARTBEAT_INTERVAL = 0.25  # seconds between a probe's heartbeats
STACK_SIGNAL = signal.SIGRTMIN + 11  # scripts and schedulers have their own uses for the named ones

_CREDENTIALS = struct.Struct("iII")


class _Message(Struct, frozen=True, tag=True):
    pass


class Role(Struct, frozen=True):
    """What a worker must know from its start under `--recovery in-place`. It comes in an environment variable."""

    rank: int
    world_size: int
    cohort: int  # the generation in which all workers were last started together
    record: bytes  # the file that has the record of this rank's set-up
    replaces: bool = False  # the other ranks are through their set-up already
    standby: bool = False  # and this one's place is not free yet


class Absence(Struct, frozen=True):
    """The ranks that a generation trains without, in exact mode."""

    ranks: list[int] = []
    open_ended: bool = False  # a host is gone, so no replacement is being started for some of them
    carry_on: bool = False  # the workers go on from where they are, and restore nothing
    files: list[int] = []  # the numbers, in the source, of the ranks that have just failed


class Hello(_Message, frozen=True):
    """The script has called `perdure.init`."""


class Welcome(_Message, frozen=True):
    """The answer to `Hello` and to `Parked`. It carries the rank's slots, except to a standby."""

    run_id: str
    run_dir: bytes | None
    generation: int
    cadence: Cadence
    slice_index: int  # which slice of the replicated state this rank copies
    slice_count: int
    source: Source | None
    checkpoint_step: int
    checkpoint_age: float = 0.0
    table: SlotTable | None = None  # this rank's row of the daemon's
    has_peers: bool = False
    local_ranks: int = 1  # those that share this host's memory
    start: Start | None = None  # weights to begin with, if there is no source
    checks: Checks = Checks()
    watched: bool = False  # whether the daemon watches for hangs
    inexact_resume: bool = False
    apply_settings: bool = False  # --on-changed-settings apply
    resumes_by_choice: bool = True  # after a launch or a roll-back; a failure never changes a setting
    saved_rank: int | None = None  # this rank's number in the source, if that may differ from its rank
    absence: Absence = Absence()
    standby: bool = False  # the worker has no place yet, and gets another welcome when it has
    store: tuple[str, int] = ("", 0)  # the address and port of this generation's TCPStore


class Refused(_Message, frozen=True):
    reason: str


class Published(_Message, frozen=True):
    """An event for the daemon's event stream."""

    event: Event


class OpenFile(_Message, frozen=True):
    """Asks for one of the files of a source in memory, by its number."""

    number: int
    ranges: list[tuple[int, int]] = []  # for one on another host


class OpenStepLog(_Message, frozen=True):
    """Asks for the file in which this rank notes how each step began. The answer is `FileOpened`."""


class FileOpened(_Message, frozen=True):
    """If `attached`, it carries the whole file or, where ranges were asked for, those one after another."""

    attached: bool


class Backlog(_Message, frozen=True):
    """How far behind the writing of checkpoints is."""

    busy: bool = False
    idle: bool = True


class Overwriting(_Message, frozen=True):
    """Whatever snapshot lay in this slot is about to be destroyed."""

    slot: int
    stable: SnapshotId | None


class Stored(_Message, frozen=True):
    """The rank's share of a snapshot is whole in its slot. It carries the `frozen` files."""

    share: Share
    frozen: FrozenFiles = FrozenFiles()


class Released(_Message, frozen=True):
    """No checkpoint is being written from this snapshot's slots any more."""

    id: SnapshotId


class Copy(_Message, frozen=True):
    """Asks to check this candidate snapshot for NaN and Inf and replicate it. The answer is `Copied` or `NonFinite`."""

    id: SnapshotId
    stable: SnapshotId | None


class Copied(_Message, frozen=True):
    """The candidate snapshot is finite, and the peer, if there is one, has its copy."""

    rest: float  # seconds to let pass before the next `Copy`


class NonFinite(_Message, frozen=True):
    """The answer to `Copy` if this rank's share has weights with NaN or Inf."""

    step: int
    key: str


class NameNewest(_Message, frozen=True):
    """`job.save` was called after the last boundary."""

    names: list[str]


class Save(_Message, frozen=True):
    """`perdure save`: write a checkpoint at the next boundary that suits a snapshot. One rank is told."""

    name: str | None


class Stop(_Message, frozen=True):
    """Save at the next boundary and exit. With no signal, the stop is for a host to join, and a snapshot is enough."""

    signal: int


class Stopped(_Message, frozen=True):
    """The ranks have agreed to stop, because `rank` was told to."""

    signal: int
    rank: int


class Crashed(_Message, frozen=True):
    """The worker's crash report."""

    cause: Cause
    error: str
    traceback: str
    finding: Finding | None = None


class Recoverable(_Message, frozen=True):
    """Whether this rank could now survive another's failure. `obstacle` says why not, if it is in a loop."""

    now: bool
    obstacle: str | None = None


class Listening(_Message, frozen=True):
    """The first message of the connection on which a thread of the worker waits for `Interrupt`."""


class Interrupt(_Message, frozen=True):
    """A rank has failed: abort all collectives, go on to the next boundary and park there."""

    generation: int


class Parked(_Message, frozen=True):
    """The worker waits for the next generation's `Welcome`. It can go back as far as the boundary `earliest`."""

    earliest: int
    place: int | None = None  # as in `Survivors`
    paused: bool = False


class Declined(_Message, frozen=True):
    """The worker cannot take part in a recovery in place, and waits to be killed."""

    reason: str


class Debugging(_Message, frozen=True):
    active: bool


class WarmStartDiffers(_Message, frozen=True):
    """This warm start would differ from a cold one. If `module` is set, preloading it with `variables` fixes that."""

    reason: str
    module: str | None = None
    variables: dict[str, str | None] = {}


class FoundDamage(_Message, frozen=True):
    """The checkpoint that the worker was restoring does not match its checksums."""

    reason: str


class Attached(_Message, frozen=True):
    """A probe's first message. It carries the file to which its process writes its stacks on `STACK_SIGNAL`."""


class Phase(Struct, frozen=True):
    """An open `job.phase` block."""

    number: int
    name: str
    timeout: float | None
    may_block: bool


class ProbeState(_Message, frozen=True):
    """What decides which timeouts apply to a process. Its probe sends this at each change."""

    uses_job: bool = False
    has_stepped: bool = False
    phases: list[Phase] = []  # outermost first


class Heartbeat(_Message, frozen=True):
    """What the worker's main thread has done since the previous heartbeat."""

    moved: bool  # it has run Python, or a thread that it waits for is working
    advanced: bool  # it ended a step, began a forward pass, or was in a phase or between steps
    collectives: dict[str, int]
    times: dict[Stage, float] | None
    load: float  # its part of a step, against the busiest rank's
    on_gpu: bool = False


class AskStack(_Message, frozen=True):
    """Asks a probe for its process's `Stack`."""


class Stack(_Message, frozen=True):
    """The main thread's stack, as `faulthandler` words it."""

    text: str


class Stepped(_Message, frozen=True):
    """From a script that does not use perdure, whose optimizer has made so many steps."""

    step: int
    from_zero: bool = False  # the optimizer's own count shows that this process made all of them


_FromEngine = Hello | Published | OpenFile | Overwriting | Stored | Copy | NameNewest | Stopped
_FromProbe = Attached | ProbeState | Heartbeat | Stack | Stepped
_InPlace = Recoverable | Listening | Parked | Declined
ToDaemon = _FromEngine | _FromProbe | _InPlace | Crashed | Debugging | WarmStartDiffers | FoundDamage | OpenStepLog
ToWorker = Welcome | Refused | FileOpened | Backlog | Released | Copied | NonFinite | Save | Stop | Interrupt | AskStack


def connect_to_daemon() -> Channel[ToWorker]:
    """Each worker has an address of its own, so a connection says by itself who is calling."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("\0" + os.environ[ADDRESS_VARIABLE])
    return Channel(connection, ToWorker)


def caller_of(connection: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end."""
    pid, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, user


def daemon_pid() -> int:
    with connect_to_daemon().connection as connection:
        return caller_of(connection)[0]
