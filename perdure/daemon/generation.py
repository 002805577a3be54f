"""One formation of the group: its workers from their start to their end."""

import os
import signal
from collections.abc import Callable
from dataclasses import replace

from perdure import events
from perdure.daemon.decisions import Failure, first_cause, is_consequence, signal_name
from perdure.daemon.launcher import Launcher
from perdure.daemon.spawner import Spawner
from perdure.daemon.vault import Vault
from perdure.daemon.waiting import Waiter
from perdure.daemon.worker import Worker
from perdure.protocol import Hello, NameNewest, Published, Released, Stop, Stored, ToDaemon, Unfit

_CAUSE_TIMEOUT = 2.0  # for the news of a death, once its bystanders have reported
_CLEANUP_TIMEOUT = 5.0  # for a rank that raised to run its exit handlers


class Generation:
    def __init__(self, number: int, ranks: int, vault: Vault, waiter: Waiter, emit: events.Emit) -> None:
        self.number = number
        self.step: int | None = None  # the furthest that was finished
        self.late_names: set[str] = set()
        self.in_loop = False
        self._vault = vault
        self._waiter = waiter
        self._emit = emit
        self._stop: Stop | None = None
        self._workers = [Worker(rank, waiter, self._handle) for rank in range(ranks)]
        vault.on_release = lambda rank, slot: self._workers[rank].send(Released(slot))

    @property
    def unfit(self) -> Unfit | None:
        return next((worker.unfit for worker in self._workers if worker.unfit), None)

    @property
    def all_exited(self) -> bool:
        return all(worker.exit_code is not None for worker in self._workers)

    @property
    def troubled(self) -> bool:
        return any(worker.crash or worker.unfit or worker.exit_code for worker in self._workers)

    @property
    def debugging(self) -> bool:
        return any(worker.debugging for worker in self._workers)

    @property
    def stopped_in_step(self) -> bool:
        """Whether the ranks agreed to stop at a boundary."""
        return any(worker.stopped for worker in self._workers)

    async def start(self, launcher: Launcher, spawner: Spawner, restarts: int) -> None:
        workers = self._workers
        requests = launcher.prepare(restarts, [worker.address for worker in workers], spawner.warm)
        for worker, request in zip(workers, requests, strict=True):
            spawner.spawn(request, worker.lifeline, worker.started, worker.exited)
            os.close(worker.lifeline)
        await self._waiter.until(lambda: all(worker.pid for worker in workers) or spawner.lost, 60)
        self._emit(events.GenerationStarted(self.number, [worker.pid or 0 for worker in workers], spawner.warm))

    async def diagnose(self, launcher: Launcher) -> Failure:
        """The first cause of the trouble. Call this before anything is killed, or all would look alike."""
        workers = self._workers
        if stopped := next((worker.stopped for worker in workers if worker.stopped), None):
            await self._waiter.until(lambda: self.all_exited, _CLEANUP_TIMEOUT)
            return Failure(stopped.rank, "signal", f"was sent {signal_name(stopped.signal)}")

        def cause_is_known() -> bool:
            return any(w.ending and not is_consequence(w.ending) for w in workers) or self.all_exited

        await self._waiter.until(cause_is_known, _CAUSE_TIMEOUT)
        endings = [worker.ending for worker in workers if worker.ending]
        return first_cause(
            [replace(e, crash=launcher.recorded_crash(e.rank)) if e.exit_code and not e.crash else e for e in endings]
        )

    async def let_go(self, culprit: int, grace: float, interrupted: Callable[[], object]) -> None:
        """Before the kill, give time to those workers that can use it."""
        crashed = self._workers[culprit]
        # A script that does not use perdure may save on SIGTERM, as it would under torchrun.
        patient = not any(worker.uses_perdure for worker in self._workers)
        for worker in self._workers:
            if worker is not crashed:
                worker.signal(signal.SIGTERM if patient else signal.SIGKILL)
        timeout = grace if patient else _CLEANUP_TIMEOUT
        await self._waiter.until(lambda: self.all_exited or interrupted(), timeout)

    def request_stop(self, number: int) -> None:
        self._stop = Stop(number)
        for worker in self._workers:
            worker.send(self._stop)
        if not self.in_loop:
            self._forward_stop()

    async def end(self, spawner: Spawner) -> None:
        """Kill what is left, and read what was said before that: it may complete a snapshot."""
        for worker in self._workers:
            worker.signal(signal.SIGKILL)
        await spawner.sweep()
        for worker in self._workers:
            worker.close()

    def _forward_stop(self) -> None:
        """No boundary is coming, so the workers get the signal itself, as they would from torchrun."""
        assert self._stop
        for worker in self._workers:
            worker.signal(self._stop.signal)

    def _handle(self, worker: Worker, message: ToDaemon) -> None:
        match message:
            case Hello():
                worker.send(*self._vault.welcome(worker.rank, self.number))
                if self._stop:
                    worker.send(self._stop)
            case Stored(share):
                self._vault.record(worker.rank, share)
            case NameNewest(names):
                self.late_names.update(names)
            case Published(event):
                self._observe(event)
                self._emit(event)

    def _observe(self, event: events.Event) -> None:
        match event:
            case events.Progressed() | events.Resumed():
                self.step = event.step
            case events.LoopStarted():
                self.in_loop = True
            case events.LoopEnded():
                self.in_loop = False
                if self._stop and not self.stopped_in_step:
                    self._forward_stop()
