"""This host's workers in one generation: their messages, their state, and stopping or killing them."""

import logging
import signal
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection

from msgspec.structs import replace

from perdure import events
from perdure.daemon.rendezvous.records import Plan
from perdure.daemon.restart_policy import Ending, first_cause, is_consequence
from perdure.daemon.snapshots.requests import SnapshotRequests
from perdure.daemon.waiting import Waiter
from perdure.daemon.workers.launcher import Launcher
from perdure.daemon.workers.worker import Worker
from perdure.ipc.messages import (
    Crashed,
    FoundDamage,
    Hello,
    NameNewest,
    Parked,
    Published,
    Stepped,
    Stop,
    Stopped,
    ToDaemon,
    WarmStartDiffers,
)
from perdure.state.findings import Finding

_log = logging.getLogger(__name__)

_CLEANUP_TIMEOUT = 5.0  # for a rank that raised to run its exit handlers
_SNAPSHOT_TIMEOUT = 1.0  # for the other ranks to finish a snapshot that the failed rank has finished
_RECENT_STEPS = 9
_MAX_ERROR, _MAX_TRACEBACK = 2000, 1 << 15  # characters; both are posted to the rendezvous store


class Generation:
    """Handles the messages of this host's workers, and sums up their state for the `GenerationRunner`."""

    def __init__(
        self,
        plan: Plan,
        node_rank: int,
        workers: list[Worker],
        requests: SnapshotRequests,
        after_first_step: Callable[[], None],
        waiter: Waiter,
        emit: events.Emit,
    ) -> None:
        self.ranks = plan.ranks_at(node_rank)
        self.step: int | None = None  # the latest step that was finished
        self.optimizer_steps: int | None = None  # counted only for a script that does not use perdure
        self.from_zero = False  # whether that script's optimizer shows that it loaded no checkpoint
        self.late_names: set[str] = set()
        self.in_loop = False
        self._plan = plan
        self._requests = requests
        self._waiter = waiter
        self._emit = emit
        self._stop: Stop | None = None
        self._after_first_step: Callable[[], None] | None = after_first_step
        self._welcomed: set[Worker] = set()
        self._last_step_at: float | None = None
        self.longest_step = 0.0  # seconds, with whatever the script does between two steps
        self._recent_steps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._restoring = plan.resumed_step is not None and not plan.carry_on
        self._loop_start: events.LoopStarted | None = None  # held back until the state is restored
        self.workers = workers

    @property
    def usual_step(self) -> float | None:
        """How many seconds a step takes: 0 if that is not known yet, and None outside the loops."""
        if (not self.in_loop or self._restoring) and self.optimizer_steps is None:
            return None
        return statistics.median_low(self._recent_steps or [0.0])

    @property
    def unfit(self) -> WarmStartDiffers | FoundDamage | None:
        """A worker's report that it has to be started in another way, or from another checkpoint."""
        return next((worker.unfit for worker in self.workers if worker.unfit), None)

    @property
    def finding(self) -> Finding | None:
        """A worker's report of NaN or Inf, or of replicas that differ, if there is any."""
        return next(filter(None, (worker.crash.finding for worker in self.workers if worker.crash)), None)

    @property
    def all_exited(self) -> bool:
        return bool(self.workers) and all(worker.exit_code is not None for worker in self.workers)

    @property
    def has_failure(self) -> bool:
        """Whether a worker has crashed, exited with an error, or found its start unfit."""
        return any(worker.crash or worker.unfit or worker.exit_code for worker in self.workers)

    @property
    def cause_is_here(self) -> bool:
        """Whether a worker has ended for a reason other than the loss of a peer."""
        return any(worker.ending and not is_consequence(worker.ending) for worker in self.workers)

    @property
    def gave_way(self) -> bool:
        """Whether a worker waits for another generation, under `--recovery in-place`."""
        return any(worker.declined or worker.parked for worker in self.workers)

    @property
    def debugging(self) -> bool:
        return any(worker.debugging for worker in self.workers)

    @property
    def uses_perdure(self) -> bool:
        return any(worker.uses_perdure for worker in self.workers)

    @property
    def stopped(self) -> Stopped | None:
        """The ranks' agreement to stop at a boundary, if they have made one."""
        return next((worker.stopped for worker in self.workers if worker.stopped), None)

    def start(self) -> None:
        """Take over the workers' messages."""
        for worker in self.workers:
            worker.handle = self._handle

    def welcome_the_parked(self) -> None:
        """Call it once the generation is announced, since survivors report at once that they are training."""
        for worker in self.workers:
            if worker.parked:
                self._handle(worker, worker.parked)

    def endings(self, launcher: Launcher, out_of_memory: bool) -> list[Ending]:
        """How each worker has ended so far. Call this before killing any, or all would look killed."""
        endings = [worker.ending for worker in self.workers if worker.ending]
        for index, ending in enumerate(endings):
            if ending.exit_code and not ending.crash:
                ending = replace(ending, crash=launcher.recorded_crash(self.ranks.index(ending.rank)))
            endings[index] = replace(ending, out_of_memory=out_of_memory)
        return [_abridged(ending, ending.rank == first_cause(endings).rank) for ending in endings]

    async def wind_down(self, grace: float, interrupted: Callable[[], object], kept: Collection[Worker]) -> None:
        """Before the workers that are not `kept` are killed, let them finish a snapshot and run their exit handlers."""
        _log.debug(
            "waiting for unfinished snapshots, by local rank: %s", self._requests.snapshot_store.still_to_store()
        )

        def snapshot_is_settled() -> bool:
            late = [self.workers[local_rank] for local_rank in self._requests.snapshot_store.still_to_store()]
            return not late or any(worker.ending or worker.parked or worker.declined for worker in late)

        await self._waiter.until(snapshot_is_settled, _SNAPSHOT_TIMEOUT)
        # A script that does not use perdure may save on SIGTERM, as it would under torchrun.
        graceful = not self.uses_perdure
        leaving = [worker for worker in self.workers if worker not in kept]
        for worker in leaving:
            if not worker.ending or worker.parked or worker.declined or is_consequence(worker.ending):
                worker.signal(signal.SIGTERM if graceful else signal.SIGKILL)
        timeout = grace if graceful else _CLEANUP_TIMEOUT
        _log.debug("waiting up to %g s for the workers to exit after %s", timeout, "SIGTERM" if graceful else "SIGKILL")
        await self._waiter.until(lambda: all(w.exit_code is not None for w in leaving) or interrupted(), timeout)

    def request_stop(self, number: int) -> None:
        """Ask the workers to stop at their next boundary, because of the signal `number`.

        0 means no signal: the stop is to let a host in, which can wait however long the next boundary takes.
        """
        _log.debug("asking the workers to stop (signal %d, in a loop: %s)", number, self.in_loop)
        self._stop = Stop(number)
        for worker in self.workers:
            worker.send(self._stop)
        if not self.in_loop:
            self._forward_stop()

    def _forward_stop(self) -> None:
        """Send the stop signal itself to the workers, as torchrun would. Outside a loop, no boundary is coming."""
        if self._stop and self._stop.signal:
            _log.debug("forwarding signal %d to the workers, which are not in a loop", self._stop.signal)
            for worker in self.workers:
                worker.signal(self._stop.signal)

    def _handle(self, worker: Worker, message: ToDaemon) -> None:
        if isinstance(message, Parked) and worker not in self._welcomed:  # a survivor, or a standby
            worker.resume()
            message = Hello()
        self._requests.handle(worker, message)
        match message:
            case Hello():
                self._welcomed.add(worker)
                if self._stop:
                    worker.send(self._stop)
                if len(self._welcomed) == len(self.workers):
                    self._emit(events.Initialized())
            case NameNewest(names):
                self.late_names.update(names)
            case Published(event):
                self._observe(event)
                self._publish(event)
                if isinstance(event, events.Progressed) and event.step > self._plan.step:
                    self._stepped()
            case Stepped(step, from_zero) if worker is self.workers[0] and not self.uses_perdure:
                if self.optimizer_steps is None:
                    self._emit(events.LoopStarted("train", None, None, uses_perdure=False))
                self.optimizer_steps, self.from_zero = step, from_zero
                self._emit(events.Progressed(step, 0, step, None, {}))
                # A single rank may never create a process group, which is where a standby would wait.
                if self._plan.world_size == 1:
                    self._after_first_step = None
                self._stepped()

    def _publish(self, event: events.Event) -> None:
        """A script resumes inside its loop, but the time that its restore takes there is not training."""
        if self._restoring and isinstance(event, events.LoopStarted):
            self._loop_start = event
            return
        if isinstance(event, events.Resumed | events.Progressed):
            self._restoring = False
            if loop_start := self._loop_start:
                self._loop_start = None
                self._emit(replace(loop_start, time=event.time))
        self._emit(event)

    def _stepped(self) -> None:
        """Start the standbys after the first step, so that they do not slow the recovery and find set-up's caches."""
        last, self._last_step_at = self._last_step_at, time.monotonic()
        if last:
            self._recent_steps.append(self._last_step_at - last)
            self.longest_step = max(self.longest_step, self._recent_steps[-1])
        if self._after_first_step and not self.has_failure:
            _log.debug("the first step is done, so standbys may start")
            self._after_first_step()
            self._after_first_step = None

    def _observe(self, event: events.Event) -> None:
        match event:
            case events.Progressed() | events.Resumed():
                self.step = event.step
                self._requests.snapshot_store.commit_to_plan()
            case events.LoopStarted():
                self.in_loop = True
            case events.LoopEnded():
                self.in_loop = False
                if not self.stopped:
                    self._forward_stop()


def ending_now(rank: int, crash: Crashed) -> Ending:
    """An `Ending` for a failure that the daemon found, and that the rank's own process did not report."""
    return Ending(rank, time.time(), None, crash)


def _abridged(ending: Ending, is_first: bool) -> Ending:
    """Shorten an ending for the rendezvous store. Only the first cause keeps its traceback."""
    if not (crash := ending.crash):
        return ending
    traceback = crash.traceback[-_MAX_TRACEBACK:] if is_first else ""
    return replace(ending, crash=replace(crash, error=crash.error[:_MAX_ERROR], traceback=traceback))
