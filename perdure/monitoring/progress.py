"""The state of the run now: a fold over the event stream."""

import time
from collections import deque
from typing import Any, get_args

from perdure import events

MAX_VALUES, MAX_NAME = 100, 200  # each becomes a time series

STATES = (
    *("starting", "waiting", "running", "training", "stalled", "recovering", "regrouping", "stopping"),
    *get_args(events.Outcome),
)

_RATE_WINDOW = 60  # samples, a second or more apart


class Progress:
    """Call it with each event. Its public attributes are the fields of /progress, so their names must not change."""

    def __init__(self, leads: bool = True) -> None:
        self.leads = leads  # whether this host is the leader
        self.seated = leads  # whether it is in the group, and not a spare
        self.seats: list[events.Seat] = []
        self.state = "starting"
        self.run_id = self.run_dir = ""
        self.uses_perdure = True  # False once the script has trained without calling `perdure.init`
        self.world_size = 0
        self.hosts = 0
        self.max_hosts = 1
        self.spares = 0
        self.hosts_awaited = 0  # by the spares, for the next multiple of --nnodes-multiple
        self.generation = 0
        self.restarts = 0  # recoveries of either kind
        self.recoveries_in_place = 0
        self.absent_ranks: list[int] = []
        self.step = 0
        self.epoch = 0
        self.step_in_epoch = 0
        self.total_steps: int | None = None
        self.snapshot_step: int | None = None
        self.copied_step: int | None = None
        self.checkpoint_step: int | None = None
        self.rendezvous_up = True
        self.storage_up = True
        self.values: dict[str, float] = {}
        self.last_failure: str | None = None
        self.summary: str | None = None  # of why it waits, or how it ended
        self.phase: str | None = None
        self.step_seconds: dict[int, dict[events.Stage, float]] = {}  # by rank, for this host's
        self.stragglers: list[int] = []
        self._samples: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW)
        self._latest = 0.0, 0
        self._host = ""
        self._stepped_at: float | None = None  # or when the loop began
        self._resuming: str | None = None  # the state that lasts until the workers have restored theirs

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Launched():  # in the run's journal, which may hold earlier launches
                self.state, self.summary, self._stepped_at, self._resuming = "starting", None, None, None
                self.restarts, self.recoveries_in_place, self.absent_ranks = 0, 0, []
            case events.RunStarted():
                self.run_id, self.run_dir, self.world_size = event.run_id, event.run_dir, event.world_size
                self.summary = None
                self.checkpoint_step = event.checkpoint_step
                self.step = event.checkpoint_step or 0
            case events.Seated():
                self._note_hosts(event)
            case events.SparesChanged():
                self.spares, self.hosts_awaited = event.spares, event.hosts_awaited
            case events.GenerationStarted():
                self._enter(self._resuming if self._resuming and self._stepped_at else "running")
                self.summary = None
                self.generation, self.restarts = event.generation, event.restarts
                self.hosts, self.world_size = event.hosts, event.world_size
                self.phase, self.step_seconds, self.stragglers = None, {}, []
            case events.GenerationEnded(cause):
                self._resuming = {"failure": "recovering", "change": "regrouping"}.get(cause)
                self._enter(self._resuming or "running")
                self.phase = None
            case events.StallChanged(stalled) if self.state in ("training", "stalled"):
                self.state = "stalled" if stalled else "training"
            case events.Waiting():
                self._enter("waiting")
                self.summary = event.reason
            case events.TrainingElsewhere():
                self._enter("waiting")
                self.summary = "the other hosts train on while this one's ranks are replaced"
            case events.RendezvousChanged():
                self.rendezvous_up = event.problem is None
            case events.LoopStarted():
                self._enter("training")
                self.uses_perdure = event.uses_perdure
                self._samples.clear()
                self._stepped_at, self._resuming = event.time, None
            case events.Progressed():
                self._advance(event)
            case events.LoopEnded() if self.state in ("training", "stalled"):
                self._enter("running")
            case events.PhaseChanged():
                self.phase = event.phase
            case events.StepTimes():
                self.step_seconds = event.ranks
            case events.Straggling(rank, _, slow):
                self.stragglers = sorted({*self.stragglers, rank} if slow else set(self.stragglers) - {rank})
            case events.SnapshotTaken():
                self.snapshot_step = event.step
            case events.SnapshotCopied():
                self.copied_step = event.step
            case events.CheckpointWritten():
                self.checkpoint_step = event.step
            case events.CheckpointFailed() | events.StorageRecovered():
                self.storage_up = isinstance(event, events.StorageRecovered)
            case events.WorkerFailed():
                self._enter("recovering")
                self.last_failure, self._resuming, self.summary = event.summary, "recovering", None
            case events.Restarting():
                self.restarts, self.step = event.restarts, event.step
            case events.Resumed():
                self.recoveries_in_place += event.in_place and event.recovery_seconds is not None
                if self.state == self._resuming:
                    self.state = "running"
            case events.RolledBack(step):
                self.step = self.checkpoint_step = step
                self.snapshot_step, self.copied_step, self.values = None, None, {}
            case events.RunEnded(outcome, summary):
                self.state, self.summary, self.absent_ranks, self.phase = outcome, summary, [], None
            case events.AbsentChanged():
                self.absent_ranks = event.ranks
            case events.StopRequested():
                self.state = "stopping"

    @property
    def takes_part(self) -> bool:
        """Whether this host is in the group, and has a rank that is not absent."""
        own = (range(seat.first_rank, seat.first_rank + seat.ranks) for seat in self.seats if seat.id == self._host)
        return self.seated and not any(set(ranks) <= set(self.absent_ranks) for ranks in own)

    @property
    def is_deputy(self) -> bool:
        """Whether this host would lead if the leader were lost."""
        return self._host in sorted(seat.id for seat in self.seats)[1:2]

    @property
    def steps_per_second(self) -> float | None:
        """Over the last minute or so, validation and other pauses included. None unless the job is training."""
        if self.state != "training" or not self._samples or self._latest <= self._samples[0]:
            return None
        (then, step_then), (now, step_now) = self._samples[0], self._latest
        return (step_now - step_then) / (now - then) if now > then else None

    @property
    def eta_seconds(self) -> float | None:
        rate = self.steps_per_second
        if not rate or self.total_steps is None:
            return None
        return max(0, self.total_steps - self.step) / rate

    def describe(self) -> str:
        """The state and the reason for it, as the end of a sentence."""
        return self.state + (f" ({summary})" if (summary := self.report()["summary"]) else "")

    def report(self, now: float | None = None) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_") and name != "seats"}
        if self.state == "stalled" and self._stepped_at:
            fields["summary"] = f"no step for {(now or time.time()) - self._stepped_at:,.0f} s"
        return fields | {"steps_per_second": self.steps_per_second, "eta_seconds": self.eta_seconds}

    def _enter(self, state: str) -> None:
        if self.state != "stopping":
            self.state = state

    def _note_hosts(self, event: events.Seated) -> None:
        if self._host and event.host != self._host:  # in the run's journal, which another daemon now writes
            self.state = "starting"
        self._host, self.seats, self.max_hosts = event.host, event.seats, event.max_hosts
        self.leads, self.seated = event.leader == event.host, any(seat.id == event.host for seat in event.seats)
        self.hosts = len(event.seats)
        if not self.seated:
            self.step_seconds, self.stragglers = {}, []

    def _advance(self, event: events.Progressed) -> None:
        self.step, self.epoch, self.step_in_epoch = event.step, event.epoch, event.step_in_epoch
        self.total_steps, self._stepped_at = event.total_steps, event.time
        if self.state == "stalled":
            self.state = "training"
        for name, value in event.values.items():
            if name[:MAX_NAME] in self.values or len(self.values) < MAX_VALUES:
                self.values[name[:MAX_NAME]] = value
        self._latest = event.time, event.step
        if not self._samples or event.time - self._samples[-1][0] >= 1:
            self._samples.append(self._latest)
