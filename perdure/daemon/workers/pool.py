"""The workers of this host. The pool outlives a generation, which takes one worker from it for each rank."""

import logging
import os
import signal
from collections.abc import Callable, Collection
from functools import partial

from perdure.daemon.health.rank_progress import RankProgress
from perdure.daemon.rendezvous.records import Plan, Survivors
from perdure.daemon.waiting import Waiter
from perdure.daemon.workers.launcher import Launcher
from perdure.daemon.workers.spawner import Spawner, standby_notice
from perdure.daemon.workers.step_logs import StepLogs
from perdure.daemon.workers.worker import Worker
from perdure.events import Emit, Notice, printable
from perdure.ipc.messages import Declined, Hello, ToDaemon, Welcome

_log = logging.getLogger(__name__)


class WorkerPool:
    """Starts and kills workers. Under `--recovery in-place` it keeps survivors and standbys between generations."""

    def __init__(
        self, launcher: Launcher, spawner: Spawner, clock: Callable[[], float], waiter: Waiter, emit: Emit
    ) -> None:
        self.survivors: Survivors | None = None  # what this host offers to the next plan
        self.obstacle: str | None = None  # why no replacement would get through the set-up, as a standby has shown
        self._launcher = launcher
        self._spawner = spawner
        self._clock = clock
        self._waiter = waiter
        self._emit = emit
        self._step_logs = StepLogs()
        self._workers: dict[int, Worker] = {}  # by rank, as are the standbys
        self._standbys: dict[int, Worker] = {}
        self._dismissed: list[Worker] = []

    def take(self, plan: Plan, node_rank: int) -> list[Worker]:
        """Return a worker for each rank that is present here: a survivor, or else a standby, or else a new one."""
        ranks, present, self.survivors = plan.ranks_at(node_rank), plan.present_at(node_rank), None
        self._step_logs.begin(plan, ranks)
        self._launcher.keep_output_as(plan.generation)
        self._close([worker for worker in self._all() if worker.exit_code is not None])
        for rank in self._standbys.keys() & present - self._workers.keys():
            _log.debug("the standby of rank %d takes its place", rank)
            self._workers[rank] = self._standbys.pop(rank)
        self._workers |= self._start(plan, node_rank, set(present) - self._workers.keys(), standby=False)
        return [self._workers[rank] for rank in present]

    def start_standbys(self, plan: Plan, node_rank: int, ranks: Collection[int], welcome: Welcome) -> list[Worker]:
        """Return a standby for each of `ranks`, started if need be. It runs the whole set-up, as a replacement does."""

        def handle(worker: Worker, message: ToDaemon) -> None:
            match message:
                case Hello():
                    worker.send(welcome)
                case Declined(reason):
                    self.obstacle = f"a replacement for rank {worker.rank} {reason}"
                    self._emit(Notice(printable(f"a failure will restart every worker, since {self.obstacle}")))
                    worker.signal(signal.SIGKILL)

        self._close([worker for worker in self._standbys.values() if worker.exit_code is not None])
        for rank, worker in self._start(plan, node_rank, set(ranks) - self._standbys.keys(), standby=True).items():
            self._standbys[rank], worker.handle = worker, handle
        return [self._standbys[rank] for rank in ranks]

    async def keep_only(self, survivors: Collection[Worker], *, standbys: bool) -> None:
        """Kill the other workers, and read their last messages, which may complete a snapshot."""
        kept = [*survivors, *(self._standbys.values() if standbys else ())]
        others = [worker for worker in self._all() if worker not in kept]
        _log.debug("killing %d workers, and keeping %d", len(others), len(kept))
        for worker in others:
            worker.signal(signal.SIGKILL)
        self._dismissed = others
        server = self._spawner.server_pid
        await self._spawner.sweep([worker.pid for worker in kept if worker.pid])
        self._close(others if server == self._spawner.server_pid else self._all())  # a server takes its workers along
        if not standbys:
            self.obstacle = None

    async def clear(self) -> None:
        """Kill the survivors and standbys that were kept for a recovery in place, if there are any."""
        self.survivors = None
        if self._all():
            await self.keep_only((), standbys=False)

    @property
    def training(self) -> list[Worker]:
        """The living workers that have a rank."""
        return [worker for worker in self._workers.values() if worker.is_running]

    @property
    def standby_count(self) -> int:
        return sum(worker.exit_code is None for worker in self._standbys.values())

    def _all(self) -> list[Worker]:
        return [*self._workers.values(), *self._standbys.values()]

    def _start(self, plan: Plan, node_rank: int, ranks: set[int], *, standby: bool) -> dict[int, Worker]:
        workers = {
            rank: Worker(rank, RankProgress(self._clock), self._step_logs, self._waiter) for rank in sorted(ranks)
        }
        sockets = {plan.ranks_at(node_rank).index(rank): worker.address for rank, worker in workers.items()}
        starts = self._launcher.prepare(plan, node_rank, sockets, self._spawner.warm, standby=standby)
        for worker, start in zip(workers.values(), starts, strict=True):
            self._spawner.spawn(start, worker.lifeline, worker.started, partial(self._exited, worker))
            os.close(worker.lifeline)
        return workers

    def _exited(self, worker: Worker, code: int) -> None:
        worker.exited(code)
        is_idle_standby = worker in self._standbys.values() and not worker.declined and worker not in self._dismissed
        if is_idle_standby and (notice := standby_notice(code, worker.crash.error if worker.crash else "")):
            self._emit(notice)

    def _close(self, workers: list[Worker]) -> None:
        for worker in workers:
            worker.close()
        for by_rank in (self._workers, self._standbys):
            for rank in [rank for rank, worker in by_rank.items() if worker in workers]:
                del by_rank[rank]
