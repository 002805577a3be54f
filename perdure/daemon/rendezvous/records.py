"""The records in the rendezvous store: one `Member` for each host, and one `Plan` for the whole job.

A *node* is a host that the plan gives a node rank. A *spare* is any other member that is willing to run, and a *leaver*
is a node of the last plan that has no place in this one.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from perdure.daemon.health.culprit import Hang
from perdure.daemon.restart_policy import End, Ending, History
from perdure.events import WorkerFailed
from perdure.state.findings import Checks
from perdure.state.snapshots.records import Invalidation, Label, Part, SnapshotId, Start, number_without, step_of

PROTOCOL = 5  # the version of all that hosts say to each other

ExitStatus = Literal["finished", "left"]  # what a host has said of itself, in case it then disappears
# How a node was lost: it closed its connections, its heartbeats stopped, it never answered ("absent"), or it had
# announced its exit.
Loss = Literal["closed", "silent", "absent", ExitStatus]


class HostInfo(Struct, frozen=True):
    """Who a host is, and how to reach its daemon."""

    id: str  # new at every start of a daemon: names and addresses may be shared or reused
    name: str
    address: str
    port: int
    token: str  # part of the key that authenticates connections to that port
    ranks: int  # how many workers it runs
    node_rank: int | None = None  # its --node-rank, with static rendezvous


class Terms(Struct, frozen=True):
    """The settings that all hosts of a job must share. Every version of the protocol must be able to read them."""

    protocol: int
    launcher: str = ""
    min_hosts: int = 0
    max_hosts: int = 0
    loopback: bool = False
    secret_proof: str = ""  # a digest that shows whether two hosts have the same PERDURE_JOB_SECRET
    multiple: int = 1  # a running plan has a multiple of so many hosts; `min_hosts` and `max_hosts` are such multiples

    def difference(self, other: "Terms") -> str:
        """How another host's terms differ from these, as the end of a sentence about that host."""
        if other.protocol != self.protocol:
            return f"speaks version {other.protocol} of perdure's protocol, and this host version {self.protocol}"
        if other.launcher != self.launcher:
            return f"runs {other.launcher}, and this host {self.launcher}"
        if other.multiple != self.multiple:
            return f"has --nnodes-multiple={other.multiple}, and this host --nnodes-multiple={self.multiple}"
        if other.nnodes != self.nnodes:
            rounded = f", both rounded to multiples of {self.multiple}" if self.multiple > 1 else ""
            return f"has --nnodes={other.nnodes}, and this host --nnodes={self.nnodes}{rounded}"
        if other.loopback != self.loopback:
            return (
                f"cannot {'be reached at its' if other.loopback else 'reach this'} loopback address; give --local-addr"
            )
        return "has another PERDURE_JOB_SECRET than this host"

    def usable(self, hosts: int) -> int:
        """How many of `hosts` become nodes. With too few to run, all do, so that they keep their snapshots."""
        return hosts if hosts < self.min_hosts else hosts - hosts % self.multiple

    @property
    def nnodes(self) -> str:
        return f"{self.min_hosts}:{self.max_hosts}" if self.min_hosts != self.max_hosts else str(self.min_hosts)


class Holding(Struct, frozen=True):
    """What a host has in memory of one snapshot."""

    label: Label
    replicated: bool  # whether it has the state that all ranks share
    ranks: list[int]
    write_task: "WriteTask | None" = None  # its part of a checkpoint, if this host took the snapshot


class WriteTask(Struct, frozen=True):
    """One host's share of writing a checkpoint: a part of the replicated state, and the files of `ranks`."""

    part: Part
    ranks: list[int]


class Report(Struct, frozen=True):
    """How a host's workers ended.

    "paused" means that all ranks agreed to stop at a boundary. "dismissed" means that their daemon ended them for a
    reason of its own, such as a stop signal, and "interrupted" that it did so because of another host.
    """

    outcome: Literal["finished", "paused", "dismissed", "interrupted", "failed", "hung"]
    endings: list[Ending] = []  # of the workers that ended by themselves
    step: int | None = None
    late_names: list[str] = []
    optimizer_steps: int | None = None  # counted only for a script that does not use perdure
    hang: Hang | None = None
    from_zero: bool = False  # whether the optimizer's own count shows that `optimizer_steps` began at 0


class Survivors(Struct, frozen=True):
    """The workers that a host has kept from the last generation, under `--recovery in-place`."""

    cohort: int
    first_rank: int
    world_size: int
    ranks: list[int] = []  # of the survivors
    standbys: int = 0
    earliest: int = 0  # the oldest boundary that all of them can go back to
    obstacle: str | None = None  # why this host has kept none, as the end of a sentence
    # In exact mode: the collective at which all of them wait to carry on without the other ranks, if there is one.
    place: int | None = None
    paused: bool = False  # they have stopped at a snapshot, and could go on from it with ranks still absent
    joining: bool = False  # this host's absent ranks have replacements that are through their set-up


class Ready(Struct, frozen=True):
    """What a host posts when it runs no workers and is waiting for the next plan."""

    holdings: list[Holding]
    store_port: int  # for torch's TCPStore; already listening, in case this host gets rank 0
    invalidation: Invalidation | None = None
    survivors: Survivors | None = None


class Rollback(Struct, frozen=True):
    """What `perdure rollback` asks of the next plan."""

    id: str
    target: SnapshotId
    skip_batches: int
    summary: str
    generation: int = -1  # of the plan that has carried it out; no snapshot from before that is used again


class Member(Struct, frozen=True):
    """The record that a host keeps of itself in the rendezvous store, under a lease."""

    host_info: HostInfo
    terms: Terms
    leaving: bool = False
    launch: dict[str, str] = {}  # its script, arguments and flags, for other hosts to compare with theirs
    # The remaining fields describe the host under the plan of `generation`, and are reset for each new plan.
    generation: int = -1
    fetched: bool = False  # it has fetched all that it needs from other hosts' memory
    slow: bool = False  # it asks for a spare to take its place
    joining: bool = False  # it asks for a pause, so that its absent ranks can join
    losses: dict[str, Loss] = {}  # the nodes that it considers lost, by host id
    report: Report | None = None
    ready: Ready | None = None
    # These hold what a command has asked of this host, and last from one plan to the next.
    stops_the_job: bool = False
    barred: bool = False  # by `perdure exclude`
    rollback: Rollback | None = None  # until a plan has carried it out

    def under(self, plan: "Plan") -> "Member":
        """The record with which this host begins to act on `plan`."""
        done = self.rollback and plan.rollback and plan.rollback.id == self.rollback.id
        lasting = Member(self.host_info, self.terms, self.leaving, self.launch, plan.generation)
        rollback = None if done else self.rollback
        return replace(lasting, stops_the_job=self.stops_the_job, barred=self.barred, rollback=rollback)

    @property
    def exit_status(self) -> ExitStatus | None:
        if self.report and self.report.outcome == "finished":
            return "finished"
        return "left" if self.leaving else None

    def __str__(self) -> str:
        """For the debug log. Unlike `repr`, it leaves out the token and the script's arguments."""
        held = self.ready and [(each.label.id.name, each.ranks) for each in self.ready.holdings]
        return (
            f"{self.host_info.name} generation={self.generation} leaving={self.leaving} fetched={self.fetched} "
            f"slow={self.slow} lost={self.losses} report={self.report and self.report.outcome} ready_with={held}"
        )


class Origin(Struct, frozen=True):
    """The state that a generation resumes from, and the hosts that hold it in memory. With none, it is a checkpoint."""

    id: SnapshotId
    holders: dict[str, Holding] = {}

    @property
    def label(self) -> Label:
        """The snapshot's label, which is sharded if any holder's is. Only an origin in memory has one."""
        return max((holding.label for holding in self.holders.values()), key=lambda label: label.sharded)


class Plan(Struct, frozen=True):
    """What all hosts do in one generation. A plan that is not `running` waits for more hosts, or ends the job."""

    generation: int = -1
    protocol: int = PROTOCOL
    run_id: str = ""
    # A random id that lasts as long as the rendezvous. It tells this job's claims on a folder from another job's.
    group: str = ""
    running: bool = False
    cohort: int = -1  # the generation in which all workers were last started together; earlier if they recover in place
    why_restart: str | None = None  # why they do not, although `--recovery in-place` is set
    # In exact mode the survivors train on while ranks are absent, and each keeps its rank even if a host is gone.
    absent: list[int] = []
    hostless: list[int] = []  # the absent ranks that have no node
    carry_on: bool = False  # the survivors go on from where they are, and not from the origin
    nodes: list[HostInfo] = []  # in the order of their node ranks
    vacant: list[int] = []  # the positions among the nodes that joining hosts fill first
    leavers: list[HostInfo] = []
    excluded: list[str] = []  # hosts that kept failing or were slow; they become nodes only if the job needs them
    store_port: int = 0  # of torch's TCPStore, on the first node
    shared: bool = True  # whether all hosts see one run directory
    origin: Origin | None = None
    fallback: SnapshotId | None = None  # the hosts keep this snapshot too, until the origin has been copied to peers
    start: Start | None = None  # what a run with no origin was told to start from
    writers: dict[str, WriteTask] = {}  # by host: who writes which part of a checkpoint of the origin
    takeovers: dict[str, list[int]] = {}  # by host: the ranks whose state it fetches because only leavers have it
    history: History = History()
    checks: Checks = Checks()
    remedy: str | None = None  # a notice of what is done about the failure, besides a restart
    failure: WorkerFailed | None = None  # the failure that ended the previous generation
    step_reached: int | None = None  # by the previous generation
    launched_in: int = -1  # the first generation of this launch
    rollback: Rollback | None = None  # the newest that this job has carried out
    end: End | None = None
    late_names: list[str] = []  # names that the script gave its last checkpoint after the snapshot was taken

    def __str__(self) -> str:
        """For the debug log. Unlike `repr`, it leaves out the hosts' tokens."""
        origin = self.origin and (self.origin.id.name, list(self.origin.holders) or "checkpoint")
        return (
            f"generation={self.generation} running={self.running} nodes={[node.id for node in self.nodes]} "
            f"leavers={[node.id for node in self.leavers]} excluded={self.excluded} origin={origin} "
            f"fallback={self.fallback} writers={list(self.writers)} takeovers={self.takeovers} shared={self.shared} "
            f"failure={self.failure and self.failure.summary!r} remedy={self.remedy!r} end={self.end}"
        )

    @property
    def world_size(self) -> int:
        return sum(node.ranks for node in self.nodes) + len(self.hostless)

    @property
    def snapshot_size(self) -> int:
        """How many ranks take this generation's snapshots, in which they are numbered without the absent ones."""
        return self.world_size - len(self.absent)

    @property
    def rolls_back(self) -> bool:
        return self.rollback is not None and self.rollback.generation == self.generation

    @property
    def resumes_by_choice(self) -> bool:
        """Whether the origin is from before the launch or a roll-back, and not only from before a failure."""
        since = self.rollback.generation if self.rollback else self.launched_in
        return not self.origin or self.origin.id.generation < since

    @property
    def in_place(self) -> bool:
        return 0 <= self.cohort < self.generation

    @property
    def leader(self) -> str | None:
        """The id of the oldest host that has a rank present. Ids begin with the start time, so it is the smallest."""
        training = [node for index, node in enumerate(self.nodes) if not self.absent or self.present_at(index)]
        return min((node.id for node in training or self.leavers), default=None)

    @property
    def step(self) -> int:
        return self.resumed_step or 0

    @property
    def resumed_step(self) -> int | None:
        return step_of(self.origin.id if self.origin else self.start)

    @property
    def reshards(self) -> bool:
        """Whether the origin is sharded for another world size, so that ranks need ranges of each other's files."""
        label = self.origin.label if self.origin and self.origin.holders else None
        return bool(label and label.sharded and label.world_size != self.snapshot_size)

    def index_of(self, host: str) -> int | None:
        """The node rank of the host with this id, or None if it is not a node."""
        return next((index for index, node in enumerate(self.nodes) if node.id == host), None)

    def ranks_at(self, index: int) -> range:
        """The global ranks of the node whose node rank is `index`."""
        first = sum(node.ranks for node in self.nodes[:index])
        for rank in self.hostless:
            first += rank <= first
        return range(first, first + self.nodes[index].ranks)

    def present_at(self, index: int) -> list[int]:
        return [rank for rank in self.ranks_at(index) if rank not in self.absent]

    def saved_rank(self, rank: int) -> int | None:
        """The number of `rank` in the origin, which must be in memory. None if it took no part in that snapshot."""
        assert self.origin
        label = self.origin.label
        absent = label.absent if 0 <= self.cohort <= label.id.generation else ()  # a restart numbers the ranks anew
        number = number_without(absent, rank)
        return number if rank not in absent and number < label.world_size else None

    def host_of(self, rank: int) -> HostInfo:
        return next(node for index, node in enumerate(self.nodes) if rank in self.ranks_at(index))

    def info_of(self, host: str) -> HostInfo | None:
        """The node or leaver with this id, if there is one."""
        return next((node for node in self.nodes + self.leavers if node.id == host), None)
