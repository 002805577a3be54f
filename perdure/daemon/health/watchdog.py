"""Watching one generation's workers on this host for a stall, a hang, and a rank that holds the others up."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from perdure import events
from perdure.daemon.health import oom, stacks
from perdure.daemon.health.activity import Activity
from perdure.daemon.health.culprit import Hang
from perdure.daemon.health.limits import FIRST_STEP_STALL, Limits
from perdure.daemon.health.stragglers import Pace, at_full_load, work_share
from perdure.daemon.peers.heartbeats import BEAT_INTERVAL
from perdure.daemon.rendezvous.records import Plan
from perdure.daemon.workers.worker import Worker

_log = logging.getLogger(__name__)

_TICK = 0.25
_LATE_TICK = 1.0
_WRITE_TIMEOUT = 5.0  # the run directory may be what hangs


class Watchdog:
    """Checks for stalls, stragglers and hangs a few times a second. An alarm ends the generation."""

    def __init__(
        self,
        limits: Limits,
        plan: Plan,
        workers: Sequence[Worker],
        activity: Activity,
        usual_step: Callable[[], float | None],
        emit: events.Emit,
    ) -> None:
        self.alarm: str | None = None
        self.oom_kills = oom.Kills()
        self._limits = limits
        self._plan = plan
        self._workers = workers
        self._activity = activity
        self._usual_step = usual_step
        self._emit = emit
        self._stalled = False
        self._margin = BEAT_INTERVAL * len(plan.nodes)  # for heartbeats to carry progress round the ring of hosts
        self._phase: str | None = None
        self._paces = {worker.rank: Pace() for worker in workers}
        self._slow_since: float | None = None
        _log.debug("watching generation %d with %s", plan.generation, limits)
        activity.work = activity.neighbours_work = []
        activity.note(activity.now(), activity.now())

    async def run(self, ask_for_a_spare: Callable[[bool], None]) -> None:
        """Run the checks until one sets `alarm`."""
        activity = self._activity
        while not self.alarm:
            before = activity.now()
            await asyncio.sleep(_TICK)
            if (late := activity.now() - before - _TICK) > _LATE_TICK:
                _log.debug("the daemon did not run for %.1f s; restarting the ranks' timeouts", late)
                activity.discount(late)
                for worker in self._workers:
                    worker.rank_progress.excuse()
            self.oom_kills.recent()
            self._follow_phase()
            self._compare_paces()
            self._note_activity()
            self._follow_stall()
            if self._limits.hang:
                self.alarm = self._check()
            if (patience := self._limits.slowness) is not None:
                ask_for_a_spare(self._slow_since is not None and activity.now() - self._slow_since >= patience)

    async def investigate(self, run_dir: Path) -> Hang:
        """Collect and save every rank's stacks. Stopped ranks come last, since they run on briefly when asked."""
        conditions = {worker: stacks.condition_of(worker.pid or 0, worker.rank_progress) for worker in self._living()}
        _log.debug("collecting stacks: alarm %r, conditions %s", self.alarm, {w.rank: c for w, c in conditions.items()})
        seen = []
        for stopped in (False, True):
            chosen = [worker for worker, condition in conditions.items() if (condition == "is stopped") == stopped]
            seen += await asyncio.gather(*(stacks.report_on(w.rank, w.rank_progress, conditions[w]) for w in chosen))
        folder = run_dir / "stacks" / f"generation-{self._plan.generation}"

        def save() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            for report, text in seen:
                (folder / f"rank-{report.rank}.txt").write_text(text)

        try:
            await asyncio.wait_for(asyncio.to_thread(save), _WRITE_TIMEOUT)
            outcome = f"the ranks' stacks are in {folder}"
        except OSError as error:
            outcome = f"the ranks' stacks cannot be saved in {folder}: {error.strerror or 'it does not answer'}"
        self._emit(events.Notice(events.printable(f"{self.alarm or 'the job is hung'}; {outcome}")))
        return Hang(self.alarm, [report for report, _ in seen])

    def _living(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.is_running]

    def _note_activity(self) -> None:
        living = self._living()
        debugging = any(worker.debugging for worker in living)
        for worker in living:
            if debugging:
                worker.rank_progress.excuse()
            if self._limits.hang:
                worker.rank_progress.look_at_children(worker.pid or 0, self._limits)
            self._activity.note(*worker.rank_progress.latest(self._limits))

    def _follow_stall(self) -> None:
        """Tell when a loop stands still for longer than is usual, which is well before it counts as hung."""
        activity, living, usual_step = self._activity, self._living(), self._usual_step()
        stalled, seconds = False, 0.0
        if living and usual_step is not None:
            seconds, limit = activity.now() - min(activity.moved, activity.advanced), self._limits.stall(usual_step)
            if any(worker.rank_progress.starting for worker in living):  # `activity` has the allowance for start-up
                seconds, limit = min(worker.rank_progress.still_for for worker in living), FIRST_STEP_STALL
            stalled = seconds > limit + self._margin or any(worker.debugging for worker in living)
        if stalled != self._stalled:
            self._stalled = stalled
            self._emit(events.StallChanged(stalled, seconds if stalled else 0.0))

    def _check(self) -> str | None:
        """The timeout that has passed, as a sentence for the user, or None."""
        limits, activity, living = self._limits, self._activity, self._living()
        for worker in living:
            if phase := worker.rank_progress.overdue():
                return f"the phase {phase.name!r} has passed its deadline of {phase.timeout:g} s"
        starting = any(worker.rank_progress.starting for worker in living)
        if living and activity.now() - activity.moved > limits.hang + self._margin:
            if starting:
                return f"no rank has moved for {limits.startup:g} s during start-up (--startup-timeout)"
            where = f" in the phase {self._phase!r}" if self._phase else ""
            return f"no rank has moved for {limits.hang:g} s{where} (--hang-timeout)"
        if living and activity.now() - activity.advanced > limits.step + self._margin:
            slow_step = f"a step has taken over {limits.step:g} s (--step-timeout)"
            return "the first step never came" if starting else slow_step
        return None

    def _follow_phase(self) -> None:
        phase = next(filter(None, (worker.rank_progress.phase for worker in self._living())), None)
        if phase != self._phase:
            self._phase = phase
            self._emit(events.PhaseChanged(phase))

    def _compare_paces(self) -> None:
        """Look for stragglers among this host's ranks and the next host's, once each has a new step breakdown."""
        if not self._workers or not all(worker.rank_progress.times for worker in self._workers):
            return
        times = {worker.rank: worker.rank_progress.times or {} for worker in self._workers}
        for worker in self._workers:
            worker.rank_progress.times = None
        self._emit(events.StepTimes(times))
        work = {rank: work_share(stages) for rank, stages in times.items()}
        measures = {worker.rank: at_full_load(work[worker.rank], worker.rank_progress.load) for worker in self._workers}
        self._activity.work = list(measures.values())
        for rank, pace in self._paces.items():
            others = [share for other, share in measures.items() if other != rank] + self._activity.neighbours_work
            if pace.judge(work[rank], others):
                step, own = sum(times[rank].values()), times[rank].copy()
                del own["waiting"]
                host, stage = self._plan.host_of(rank).name, max(own, key=own.__getitem__)
                self._emit(events.Straggling(rank, host, pace.slow, max(0.0, pace.excess) * step, step, stage))
        slow = any(pace.slow for pace in self._paces.values())
        self._slow_since = (self._slow_since or self._activity.now()) if slow else None
