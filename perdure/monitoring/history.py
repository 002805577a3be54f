"""A run's timeline, failures and changes, built from the event stream and bounded in size."""

from typing import Literal

from msgspec import Struct, field

from perdure import events
from perdure.monitoring.clock import Activity, Clock

RecoveryStage = Literal["regrouping", "fetching", "setup", "restoring"]

_SPANS, _FAILURES, _WRITES, _TRACEBACK = 600, 50, 12, 8000
_LEAST_REDONE = 10.0  # seconds that get a span of their own; the journal's samples are no finer
_ENDS_STAGE: dict[type, RecoveryStage] = {
    events.Restarting: "regrouping",
    events.GenerationStarted: "fetching",
    events.Initialized: "setup",
    events.Resumed: "restoring",
}


class Failure(Struct):
    time: float
    rank: int
    host: str
    cause: events.Cause
    summary: str
    traceback: str
    generation: int | None = None
    steps_redone: int | None = None
    stages: dict[RecoveryStage, float] = {}  # of the recovery, in seconds
    tier: events.Tier | None = None  # once it has recovered
    resumed_step: int | None = None
    in_place: bool = False  # whether the survivors kept their processes
    why_restart: str | None = None  # why they did not, under `--recovery in-place`


class RunHistory(Struct):
    """Call it with each event. Hosts send it to each other, so that it outlives any one of them."""

    clock: Clock = field(default_factory=Clock)
    timeline: list[tuple[float, Activity | Literal["stalled", "redone"]]] = []  # when each span began
    failures: list[Failure] = []
    divergences: list[events.ResumeDiverged] = []
    changes: list[events.RolledBack | events.SettingsChanged] = []
    restarts: int = 0  # over all launches
    write_seconds: dict[str, float] = {}  # of the last checkpoints, by path
    recovering: bool = False  # whether the newest failure's recovery is still under way
    uses_perdure: bool = True

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Launched):
            self.clock.end_launch()
            self.recovering = False
            self._note_activity()
        redone = self.clock.wasted["redone"]
        self.clock(event)
        self._note_activity()
        if (redone := self.clock.wasted["redone"] - redone) >= _LEAST_REDONE:
            self._mark_as_redone(redone)
        match event:
            case events.LoopStarted():
                self.uses_perdure = event.uses_perdure
            case events.CheckpointWritten():
                self.write_seconds = dict([*self.write_seconds.items(), (event.path, event.seconds)][-_WRITES:])
            case events.WorkerFailed():
                facts = event.time, event.rank, event.host, event.cause, event.summary, event.traceback[-_TRACEBACK:]
                self.failures, self.recovering = [*self.failures, Failure(*facts, event.generation)][-_FAILURES:], True
            case events.ResumeDiverged():
                self.divergences = [*self.divergences, event][-_FAILURES:]
            case events.RolledBack() | events.SettingsChanged():
                # A failure before the next snapshot has the same settings applied again.
                earlier = [it for it in self.changes[-1:] if it.summary != event.summary]
                self.changes = [*self.changes[:-1], *earlier, event][-_FAILURES:]
            case events.Restarting():
                self.restarts += 1
        if self.recovering:
            self._follow_recovery(self.failures[-1], event)

    def _note_activity(self) -> None:
        clock = self.clock
        since, before = self.timeline[-1] if self.timeline else (0.0, None)
        if clock.stalled_since is not None:
            self.timeline += [(max(since, clock.stalled_since), "stalled")] if before != "stalled" else []
        elif clock.time and before != clock.activity:
            self.timeline.append((clock.time, clock.activity))
        del self.timeline[:-_SPANS]

    def _mark_as_redone(self, seconds: float) -> None:
        """Repaint the last `seconds` of training, now that its steps turn out not to be kept."""
        timeline = self.timeline
        for index in reversed(range(len(timeline) - 1)):
            (start, activity), end = timeline[index], timeline[index + 1][0]
            if activity == "training" and seconds < end - start:
                timeline.insert(index + 1, (end - seconds, "redone"))
                return
            if activity == "training":
                timeline[index], seconds = (start, "redone"), seconds - (end - start)

    def _follow_recovery(self, failure: Failure, event: events.Event) -> None:
        if stage := _ENDS_STAGE.get(type(event)):
            since = max(0.0, event.time - failure.time - sum(failure.stages.values()))
            failure.stages[stage] = failure.stages.get(stage, 0.0) + since
        if isinstance(event, events.Restarting) and self.uses_perdure:  # or only the script knows where it resumes
            failure.steps_redone, failure.resumed_step = event.steps_redone, event.step
        elif isinstance(event, events.FellBack):
            failure.why_restart = event.reason
        elif isinstance(event, events.Resumed):
            failure.tier, failure.in_place = event.tier, event.in_place
        self.recovering = not isinstance(event, events.Resumed | events.Progressed | events.RunEnded)
