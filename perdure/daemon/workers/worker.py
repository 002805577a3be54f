"""The daemon's side of one worker: its process, its socket, and what it has reported."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from functools import partial

from perdure.daemon.health.rank_progress import ProbedProcess, RankProgress
from perdure.daemon.restart_policy import Ending
from perdure.daemon.waiting import Waiter
from perdure.daemon.workers.step_logs import StepLogs
from perdure.errors import ignoring
from perdure.ipc.channel import Channel
from perdure.ipc.messages import (
    AskStack,
    Attached,
    Crashed,
    Debugging,
    Declined,
    FileOpened,
    FoundDamage,
    Heartbeat,
    Hello,
    Interrupt,
    Listening,
    OpenStepLog,
    Parked,
    ProbeState,
    Recoverable,
    Refused,
    Stack,
    Stopped,
    Stored,
    ToDaemon,
    ToWorker,
    WarmStartDiffers,
    caller_of,
)
from perdure.state.snapshots.records import Descriptor

_log = logging.getLogger(__name__)


class Worker:
    """Listens on one rank's Unix socket, and records the rank's state from its messages.

    Several connections come to the socket: one from `perdure.init`, one from the probe of each of the rank's
    processes, and a short one for each crash report or other single message.
    """

    def __init__(self, rank: int, rank_progress: RankProgress, step_logs: StepLogs, waiter: Waiter) -> None:
        self.rank = rank
        # Gets the messages that concern the job and not just this worker.
        self.handle: Callable[[Worker, ToDaemon], None] = lambda worker, message: None
        self.rank_progress = rank_progress
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.crash: Crashed | None = None
        self.unfit: WarmStartDiffers | FoundDamage | None = None  # why it cannot go on as it was started
        self.stopped: Stopped | None = None
        self.debugging = False
        self.recoverable = Recoverable(False)
        self.parked: Parked | None = None
        self.declined: str | None = None  # why it cannot take part in a recovery in place
        self.address = f"perdure-{secrets.token_hex(16)}"
        self.lifeline, self._lifeline_held = os.pipe()  # closing our end kills the worker
        self._ended_at: float | None = None
        self._step_logs = step_logs
        self._waiter = waiter
        self._engine: Channel[ToDaemon] | None = None  # the connection from `perdure.init`
        self._interrupts: Channel[ToDaemon] | None = None
        self._channels: list[Channel[ToDaemon]] = []
        self._loop = asyncio.get_running_loop()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self.address)  # abstract: there is no file to leave behind
        self._listener.listen()
        self._loop.add_reader(self._listener, self._accept)

    @property
    def ending(self) -> Ending | None:
        """How the worker ended, once it has exited or reported a crash."""
        return Ending(self.rank, self._ended_at, self.exit_code, self.crash) if self._ended_at else None

    @property
    def is_running(self) -> bool:
        return self.pid is not None and self.exit_code is None

    @property
    def uses_perdure(self) -> bool:
        """Whether the script has called `perdure.init`."""
        return self._engine is not None

    def send(self, message: ToWorker, descriptors: list[int] | None = None) -> None:
        if self._engine and not self._engine.ended:
            self._engine.send(message, descriptors or ())

    def interrupt(self, generation: int) -> None:
        if self._interrupts and not self._interrupts.ended:
            self._interrupts.send(Interrupt(generation))

    def resume(self) -> None:
        """Forget how the last generation ended for a worker that was parked."""
        self.parked = self.crash = self.stopped = self._ended_at = None
        self.recoverable = Recoverable(False)
        self.rank_progress.excuse()

    def signal(self, number: int) -> None:
        """Signal the worker's process group, which includes DataLoader workers and the children of a shell script."""
        if self.pid and self.exit_code is None:
            _log.debug("sending signal %d to rank %d (pid %d)", number, self.rank, self.pid)
            with ignoring(ProcessLookupError, PermissionError):
                has_its_group = os.getpgid(self.pid) == self.pid  # false just after the fork
                (os.killpg if has_its_group else os.kill)(self.pid, number)

    def started(self, pid: int) -> None:
        _log.debug("rank %d is pid %d", self.rank, pid)
        self.pid = pid

    def exited(self, code: int) -> None:
        self.read_all()
        _log.debug("rank %d exited with code %d", self.rank, code)
        self.exit_code, self.debugging = code, False
        self._ended_at = self._ended_at or time.time()

    def read_all(self) -> None:
        for channel in list(self._channels):
            self._read(channel)

    def close(self) -> None:
        self.read_all()
        for channel in list(self._channels):
            self._drop(channel)
        self._loop.remove_reader(self._listener)
        self._listener.close()
        os.close(self._lifeline_held)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        # An abstract socket has no file permissions, so check the caller. Another user is accepted only within the
        # worker's session, since a wrapper script under a root daemon may switch users.
        pid, user = caller_of(connection)
        if user != os.geteuid() and not self._in_session(pid):
            _log.debug("rank %d: refused a connection from pid %d of user %d", self.rank, pid, user)
            connection.close()
            return
        channel: Channel[ToDaemon] = Channel(connection, ToDaemon)
        self._channels.append(channel)
        self._loop.add_reader(connection, self._read, channel)

    def _in_session(self, pid: int) -> bool:
        with ignoring(OSError):
            return pid > 0 and os.getsid(pid) == self.pid
        return False

    def _read(self, channel: Channel[ToDaemon]) -> None:
        messages = channel.drain()
        for message in messages:
            try:
                self._note(channel, message)
            except Exception as error:  # the job now stops and saves, for which it needs the messages that follow
                self._loop.call_exception_handler({"message": "a callback failed", "handle": None, "exception": error})
        lasting = channel in (self._engine, self._interrupts) or channel in self.rank_progress.probed
        if channel.ended or (messages and not lasting):  # closing acknowledges a single message
            self._drop(channel)
        self._waiter.wake()

    def _note(self, channel: Channel[ToDaemon], message: ToDaemon) -> None:
        match message:
            case Hello() if self._engine:
                reason = "perdure.init() was called by a second process of one rank; is a __main__ guard missing?"
                channel.send(Refused(reason))
            case Hello():
                _log.debug("rank %d has called perdure.init", self.rank)
                self._engine = channel
                self.handle(self, message)
            case OpenStepLog():
                channel.send(FileOpened(True), [self._step_logs.file_of(self.rank)])
            case Stored(share, frozen):
                descriptors = map(Descriptor, channel.take_descriptors(len(frozen.descriptors)))
                self.handle(self, Stored(share, frozen.with_descriptors(descriptors)))
            case Crashed():
                _log.debug("rank %d reports a crash (%s): %s", self.rank, message.cause, message.error)
                self.crash, self.debugging = self.crash or message, False
                self._ended_at = self._ended_at or time.time()
            case Listening():
                self._interrupts = channel
            case Recoverable():
                self.recoverable = message
            case Parked():
                _log.debug("rank %d is parked, and can go back to boundary %d", self.rank, message.earliest)
                self.parked = message
                self.handle(self, message)
            case Declined(reason):
                _log.debug("rank %d declines to recover in place: it %s", self.rank, reason)
                self.declined = reason
                self.handle(self, message)
            case WarmStartDiffers() | FoundDamage():
                self.unfit = message
            case Stopped():
                _log.debug("rank %d reports %s", self.rank, message)
                self.stopped = message
            case Debugging(active):
                _log.debug("rank %d: in a debugger=%s", self.rank, active)
                self.debugging = active
            case Attached():
                _log.debug("rank %d: a probe has attached", self.rank)
                pid, _ = caller_of(channel.connection)
                probed = ProbedProcess(pid, channel.take_descriptors(1)[0], partial(channel.send, AskStack()))
                self.rank_progress.attach(channel, probed)
            case Stack(text):
                self.rank_progress.probed[channel].stack = text
            case ProbeState() | Heartbeat():
                self.rank_progress.hear(self.rank_progress.probed[channel], message)
            case _:
                self.handle(self, message)

    def _drop(self, channel: Channel[ToDaemon]) -> None:
        self._channels.remove(channel)
        self.rank_progress.probed.pop(channel, None)
        self._loop.remove_reader(channel.connection)
        channel.close()
