"""Everything that happens in a run, as one stream of typed events.

Metrics, progress, the journal and the terminal are all made from these, so they cannot disagree.
"""

from collections.abc import Callable
from time import time as now
from typing import TYPE_CHECKING, Literal, Union

from msgspec import Struct, field

Tier = Literal["memory", "peers", "storage"]
Cause = Literal[
    "signal",
    "exception",
    "exit",
    "connection",
    "refusal",
    "debugger",
    "host",
    "hang",
    "numbers",
    "corruption",
    "memory",
    "fatal",
    "resources",  # the host lacks memory or disk for perdure's own work
    "transient",  # storage or the network failed for a while
]
Stage = Literal["data", "forward", "backward", "optimizer", "waiting", "other"]
Aspect = Literal["batch", "inputs", "learning_rate", "random_numbers"]  # of how a step begins
Outcome = Literal["finished", "stopped", "gave up", "refused"]


class _Event(Struct, frozen=True, kw_only=True, tag_field="event", tag=True):
    time: float = field(default_factory=now)


class Launched(_Event, frozen=True):
    """A daemon has started. In the run's journal this opens a launch, and ends any earlier one."""


class RunStarted(_Event, frozen=True):
    run_id: str
    run_dir: str
    world_size: int
    checkpoint_step: int | None  # None for a run with nothing to resume
    launched_before: bool = False


class GenerationStarted(_Event, frozen=True):
    generation: int
    pids: list[int]
    warm: bool
    hosts: int
    world_size: int
    restarts: int
    in_place: bool = False  # the surviving workers keep their processes


class GenerationEnded(_Event, frozen=True):
    """This host's workers have ceased to train. If that was a failure, `WorkerFailed` follows once the hosts agree."""

    cause: Literal["failure", "change", "finish"]  # a change is a join, a drain or a roll-back


class Seat(Struct, frozen=True):
    """One host of the group, and its range of ranks."""

    id: str
    name: str
    first_rank: int
    ranks: int


class Seated(_Event, frozen=True):
    """The rendezvous has settled the group's hosts.

    Of those that train, the one that has been up the longest is the *leader*, which reports the job-wide metrics.
    """

    host: str  # this one's id
    leader: str
    seats: list[Seat]
    max_hosts: int


class SparesChanged(_Event, frozen=True):
    spares: int
    hosts_awaited: int = 0  # how many more must come for the next multiple of --nnodes-multiple


class Initialized(_Event, frozen=True):
    """All of this host's workers have called `perdure.init`."""


class Regrouped(_Event, frozen=True):
    """Hosts have joined or left."""

    hosts: int
    world_size: int
    joined: list[str]
    left: list[str]


class Waiting(_Event, frozen=True):
    """This host cannot start workers yet."""

    reason: str


class RendezvousChanged(_Event, frozen=True):
    """The rendezvous store has stopped answering, or answers again."""

    problem: str | None  # None once it answers again


class LoopStarted(_Event, frozen=True):
    name: str
    global_batch_size: int | None
    rank_batch_size: int | None
    uses_perdure: bool = True  # False at the first optimizer step of a script that has not called `perdure.init`


class Progressed(_Event, frozen=True):
    step: int
    epoch: int
    step_in_epoch: int
    total_steps: int | None
    values: dict[str, float]


class LoopEnded(_Event, frozen=True):
    name: str


class StallChanged(_Event, frozen=True):
    """The job is in a loop, and has made no progress for an unusual time, or makes some again."""

    stalled: bool
    seconds: float = 0.0  # since the last progress


class PhaseChanged(_Event, frozen=True):
    phase: str | None


class StepTimes(_Event, frozen=True):
    """For each of this host's ranks, the seconds of a usual step that go to each stage."""

    ranks: dict[int, dict[Stage, float]]


class Straggling(_Event, frozen=True):
    """A rank has become a straggler, or has stopped being one."""

    rank: int
    host: str
    slow: bool  # False once it keeps up again
    excess_seconds: float
    step_seconds: float
    stage: Stage  # in which it spends the most


class SnapshotTaken(_Event, frozen=True):
    step: int
    size: int
    stall: float
    earlier_stalls: float = 0.0  # in a journal, the summed stalls of the snapshots that sampling left out


class SnapshotSkipped(_Event, frozen=True):
    step: int


class SnapshotCopied(_Event, frozen=True):
    """A peer now holds this host's per-rank state."""

    step: int
    size: int
    seconds: float


class CheckpointWritten(_Event, frozen=True):
    step: int
    path: str
    names: list[str]
    size: int
    seconds: float


class CheckpointFailed(_Event, frozen=True):
    step: int
    reason: str


class CheckpointSkipped(_Event, frozen=True):
    """The storage is behind, so a newer checkpoint is written in place of this one."""

    step: int


class StorageRecovered(_Event, frozen=True):
    """Checkpoints can be written again, after a `CheckpointFailed`."""


class WorkerFailed(_Event, frozen=True):
    rank: int
    host: str
    cause: Cause
    summary: str
    traceback: str
    generation: int | None = None


class Restarting(_Event, frozen=True):
    """A recovery of either kind begins."""

    restarts: int
    step: int
    steps_redone: int
    in_place: bool = False  # the surviving workers keep their processes, unless a `FellBack` follows
    carries_on: bool = False  # in exact mode, they also keep the step that they were in


class FellBack(_Event, frozen=True):
    """Every worker restarts, although `--recovery in-place` is set."""

    reason: str


class AbsentChanged(_Event, frozen=True):
    """In exact mode, the others compute the micro-batches of these ranks until they are replaced."""

    ranks: list[int]  # empty once all are back


class TrainingElsewhere(_Event, frozen=True):
    """All of this host's ranks are absent, so it hears of no step until they join."""


class Resumed(_Event, frozen=True):
    step: int
    tier: Tier
    recovery_seconds: float | None  # since the failure; None at a launch
    in_place: bool = False


class ResumeDiverged(_Event, frozen=True):
    """A redone step did not begin as it did the first time. There is at most one for each recovery."""

    step: int
    rank: int  # the lowest of those on which it differed
    differed: list[Aspect]
    summary: str


class RolledBack(_Event, frozen=True):
    """`perdure rollback` has taken the run to its checkpoint of `step`."""

    step: int
    skipped_batches: int
    summary: str


class SettingsChanged(_Event, frozen=True):
    """Under `--on-changed-settings apply`, the script's new settings hold from `step` on."""

    step: int
    summary: str


class HealthCheckFailed(_Event, frozen=True):
    """This host has failed a check of its hardware, and leaves the job or does not join it."""

    host: str
    problem: str
    advice: str


class StopRequested(_Event, frozen=True):
    signal: str  # its name, or "perdure stop"


class RunEnded(_Event, frozen=True):
    outcome: Outcome
    summary: str
    unsaved: bool = False  # this host held a newer state than any checkpoint has


class Notice(_Event, frozen=True):
    text: str


if TYPE_CHECKING:
    Event = _Event
else:  # msgspec decodes a tagged message only as a union, so this is the union of all the kinds above
    Event = Union[*_Event.__subclasses__()]
Emit = Callable[[Event], None]


def printable(text: str) -> str:
    """`text` without the lone surrogates that Python makes of file names that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
