"""Where a run's time goes: a fold over the event stream."""

from typing import Literal, get_args

from msgspec import Struct, field

from perdure import events

Activity = Literal["starting", "training", "recovering", "regrouping", "waiting", "other", "down"]
Waste = Literal["snapshots", "redone", "stalled"]  # parts of training


class Clock(Struct):
    """Call it with each event.

    It sums seconds by activity, and the training time lost to snapshots, stalls and redone steps.
    """

    activity: Activity = "down"
    time: float = 0.0  # up to which all is accounted for
    seconds: dict[Activity, float] = field(default_factory=lambda: dict.fromkeys(get_args(Activity), 0.0))
    wasted: dict[Waste, float] = field(default_factory=lambda: dict.fromkeys(get_args(Waste), 0.0))
    # The step, and the seconds of training by then: at this generation's first, and at its newest.
    first: tuple[int, float] | None = None
    newest: tuple[int, float] | None = None
    steps: tuple[int, int] | None = None  # from which to which the kept training goes
    restores: bool = False  # if not, the script has its own checkpoints, and what it goes back to is not known
    stalled_since: float | None = None
    stalled_in_step: float = 0.0  # seconds, since the newest step
    failed: bool = False  # and has not trained since

    @property
    def goodput(self) -> float | None:
        """The share of the time, while a daemon was up, that went into steps which were kept."""
        up = sum(self.seconds.values()) - self.seconds["down"]
        return max(0.0, self.seconds["training"] - sum(self.wasted.values())) / up if up else None

    def end_launch(self) -> None:
        """Nothing more is known of the last launch, which may have been killed."""
        self.activity, self.first, self.newest, self.stalled_since, self.failed = "down", None, None, None, False

    def advance(self, now: float) -> None:
        if self.time and now > self.time:
            self.seconds[self.activity] += now - self.time
            if self.stalled_since is not None:
                self._count_stall(now - self.time)
        self.time = max(self.time, now)

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.SnapshotTaken():
                self.wasted["snapshots"] += event.stall + event.earlier_stalls
            case events.Progressed():
                self.advance(event.time)
                self.newest = event.step, self.seconds["training"]
                self.stalled_since, self.stalled_in_step = None, 0.0
                self.first = self.first or self.newest
                if self.restores:
                    self.steps = self.steps[0] if self.steps else event.step, event.step
            case events.StallChanged(True, seconds) if self.activity == "training" and self.stalled_since is None:
                self.advance(event.time)
                in_step = self.seconds["training"] - (self.newest[1] if self.newest else 0) - self.stalled_in_step
                self._count_stall(seconds := max(0.0, min(seconds, in_step)))
                self.stalled_since = self.time - seconds
            case events.StallChanged(False):
                self.advance(event.time)
                self.stalled_since = None
            case events.Initialized():
                self.restores = True
            case events.Launched():
                self.end_launch()
                self._enter("starting", event)
            case events.RunStarted():
                self._enter("recovering" if self.activity == "recovering" else "starting", event)
                if event.checkpoint_step is None:
                    self._go_back_to(0)
            case events.Resumed():
                self._go_back_to(event.step)
            case events.Waiting():
                self._enter("waiting", event)
            case events.WorkerFailed() | events.GenerationEnded("failure"):
                self._enter("recovering", event)
                self.failed = True
            case events.GenerationEnded(cause):
                self._enter("regrouping" if cause == "change" else "other", event)
            case events.Restarting():
                self.wasted["redone"] += self._cost_of(event)
                self.steps = self.steps and (min(self.steps[0], event.step), event.step)
            case events.GenerationStarted():
                starting = self.activity == "starting" or not (self.newest or event.in_place)
                self._enter("recovering" if self.failed else "starting" if starting else "regrouping", event)
                self.first, self.newest, self.stalled_in_step = None, None, 0.0
            case events.LoopStarted() | events.TrainingElsewhere():
                self._enter("training", event)
                self.failed = False
            case events.LoopEnded() if self.activity == "training":
                self._enter("other", event)
            case events.RunEnded():
                self._enter("down", event)

    def _enter(self, activity: Activity, event: events.Event) -> None:
        self.advance(event.time)
        self.activity, self.stalled_since = activity, None

    def _count_stall(self, seconds: float) -> None:
        self.wasted["stalled"] += seconds
        self.stalled_in_step += seconds

    def _cost_of(self, restart: events.Restarting) -> float:
        """The seconds that a restart loses: the redone steps, and the unfinished one up to where it stalled."""
        if not self.first or not self.newest:
            return 0.0
        made, took = self.newest[0] - self.first[0], self.newest[1] - self.first[1]
        # If the leader was lost, the journal lacks the last steps, and the restart may be from a later step.
        # Survivors that carry on keep the unfinished step, so they lose only what it took beyond a usual one.
        kept = restart.step + restart.carries_on
        back = (self.newest[0] - kept) * took / made if made > 0 and self.restores else 0.0
        return max(0.0, self.seconds["training"] - self.newest[1] - self.stalled_in_step + back)

    def _go_back_to(self, step: int) -> None:
        """Count steps lost without a restart, as when a killed job is launched again.

        All are taken to cost the same.
        """
        if self.steps and step < self.steps[1]:
            (start, end), kept = self.steps, self.seconds["training"] - self.wasted["redone"]
            self.wasted["redone"] += kept * min(1.0, (end - step) / max(1, end - start))
            self.steps = min(start, step), step
