"""The daemon's main loop: run a generation, see how it ended, and restart or end the run."""

import signal
import socket
import time
from contextlib import suppress

import msgspec

from perdure import events
from perdure.daemon.decisions import End, Failure, History, decide, signal_name
from perdure.daemon.generation import Generation
from perdure.daemon.launcher import Launcher
from perdure.daemon.options import Options
from perdure.daemon.spawner import BOOT_TIMEOUT, Spawner
from perdure.daemon.vault import Vault
from perdure.daemon.waiting import Waiter
from perdure.daemon.warm.client import ForkServer
from perdure.monitoring.narrator import plural
from perdure.run_dir import RunDir
from perdure.state.checkpoints import Checkpoint, Checkpoints
from perdure.state.keeper import WRITE_TIMEOUT

_DEFAULT_GRACE = 30.0  # torchrun's
_WORKERS_SHARE = 0.8  # of --shutdown-timeout; the rest is for writing the newest snapshot


class Supervisor:
    def __init__(
        self, options: Options, run_dir: RunDir, checkpoint: Checkpoint | None, server: ForkServer, emit: events.Emit
    ) -> None:
        self.stop_signal = 0
        self.last_failure: events.WorkerFailed | None = None
        self._options = options
        self._run_dir = run_dir
        self._emit = emit
        self._waiter = Waiter()
        self._spawner = Spawner(server, self._waiter, emit)
        self._vault = Vault(run_dir, checkpoint, options.ranks, options.cadence, emit)
        self._generation_number = Checkpoints(run_dir.checkpoints).next_generation()
        self._restarts = 0
        self._failures_without_progress = 0
        self._step_at_last_failure = self._vault.step
        self._failed_at: float | None = None
        self._stop_deadline: float | None = None
        self._impatient = False
        self._late_names: list[str] = []

    def on_signal(self, number: int) -> None:
        if not self.stop_signal:
            self.stop_signal = number
            self._emit(events.StopRequested(signal_name(number)))
            self._start_the_stop_clock()
        elif number == signal.SIGINT:  # schedulers repeat their signals; a person who does is in a hurry
            self._impatient = True
        self._waiter.wake()

    async def run(self, launcher: Launcher) -> events.RunEnded:
        try:
            while (end := await self._run_generation(launcher)) is None:
                self._generation_number += 1
        finally:
            self._spawner.close()
        launcher.flush_logs()
        return await self._conclude(end)

    async def _run_generation(self, launcher: Launcher) -> End | None:
        """None if there is to be another."""
        spawner, until = self._spawner, self._waiter.until
        await until(lambda: spawner.ready or spawner.lost or self.stop_signal, BOOT_TIMEOUT)
        if self.stop_signal:
            return End("stopped", "")
        if not spawner.ready:
            return End("gave up", "giving up: the fork server did not start")

        generation = Generation(self._generation_number, self._options.ranks, self._vault, self._waiter, self._relay)
        await generation.start(launcher, spawner, self._restarts)
        await until(lambda: generation.all_exited or generation.troubled or spawner.lost or self.stop_signal, None)
        noticed, failure = time.monotonic(), None
        if self.stop_signal:
            await self._stop(generation)
        elif spawner.lost and not generation.all_exited:
            failure = Failure(0, "signal", "lost its parent, the fork server,")
        elif generation.troubled and not generation.unfit:
            failure = await generation.diagnose(launcher)
            await generation.let_go(failure.rank, self._grace(), lambda: self.stop_signal or spawner.lost)
        await generation.end(spawner)
        launcher.end_generation()

        if self.stop_signal:  # never "finished": a script's own handler may have exited with 0
            return End("stopped", "")
        if failure:
            return self._judge(failure, generation, noticed)
        if generation.unfit:
            spawner.adapt(generation.unfit)
            return None
        self._late_names = sorted(generation.late_names)
        return End("finished", "")

    def _judge(self, failure: Failure, generation: Generation, noticed: float) -> End | None:
        step, host = self._vault.step, socket.gethostname()
        summary = failure.summary(host, generation.step)
        self.last_failure = events.WorkerFailed(failure.rank, host, failure.cause, summary, failure.traceback)
        self._emit(self.last_failure)
        progressed = step > self._step_at_last_failure
        self._failures_without_progress = 1 if progressed else self._failures_without_progress + 1
        self._step_at_last_failure = step
        history = History(self._restarts, self._failures_without_progress, self._options.max_restarts)
        if end := decide(history, failure):
            return end
        self._restarts += 1
        self._failed_at = self._failed_at or noticed
        self._emit(events.Restarting(self._restarts, step, max(0, (generation.step or 0) - step)))
        return None

    async def _stop(self, generation: Generation) -> None:
        def over() -> bool:
            broken = generation.in_loop and generation.troubled and not generation.stopped_in_step
            return generation.all_exited or broken or self._impatient or self._spawner.lost

        generation.request_stop(self.stop_signal)
        grace = self._grace()
        if generation.in_loop and self._options.shutdown_timeout is not None:
            grace *= _WORKERS_SHARE
        while not await self._waiter.until(lambda: over() or generation.debugging, grace) or not over():
            if not generation.debugging:
                if not generation.stopped_in_step:
                    self._emit(events.Notice(f"the workers have not stopped in {grace:g} s, and are killed"))
                return
            await self._waiter.until(lambda: over() or not generation.debugging, None)
            self._start_the_stop_clock()

    async def _conclude(self, end: End) -> events.RunEnded:
        """However the run ends, its newest snapshot is made durable first."""
        saved = True
        if write := self._vault.save_newest(self._late_names, self._waiter.wake):
            signal_before = self.stop_signal
            await self._waiter.until(lambda: write.done.done() or self.stop_signal != signal_before, self._time_left())
            if self.stop_signal != signal_before:
                await self._waiter.until(write.done.done, self._time_left())
            saved = write.done.done() and write.done.result()

        step = f"step {self._vault.step:,}"
        match end.outcome:
            case "refused":
                return events.RunEnded("refused", end.summary)
            case "finished" if not saved:
                return events.RunEnded("gave up", f"the script finished, but its state at {step} is not saved")
            case "finished":
                after = f", after {plural(self._restarts, 'restart')}" if self._restarts else ""
                return events.RunEnded("finished", "finished" + (f" at {step}" if write else "") + after)
        summary = end.summary or f"stopped by {signal_name(self.stop_signal)}"
        if write:
            kept = "is saved, and the same command resumes there"
            summary += f"; {step} {kept if saved else 'is not saved, so the run resumes from an earlier one'}"
        return events.RunEnded(end.outcome, summary)

    def _relay(self, event: events.Event) -> None:
        """Pass on what the workers publish."""
        if isinstance(event, events.Resumed) and self._failed_at:
            event = msgspec.structs.replace(event, recovery_seconds=time.monotonic() - self._failed_at)
        if isinstance(event, events.Resumed | events.Progressed):
            self._failed_at = None
            with suppress(OSError):  # only a later "what has changed" depends on it
                self._run_dir.remember_launch()
        self._emit(event)

    def _grace(self) -> float:
        timeout = self._options.shutdown_timeout
        return _DEFAULT_GRACE if timeout is None else timeout

    def _start_the_stop_clock(self) -> None:
        if self._options.shutdown_timeout is not None:
            self._stop_deadline = time.monotonic() + self._options.shutdown_timeout

    def _time_left(self) -> float:
        return WRITE_TIMEOUT if self._stop_deadline is None else self._stop_deadline - time.monotonic()
