"""The fork server: it imports torch once, runs no tensor work, and is the parent of every worker."""

import gc
import json
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any, NoReturn

from perdure import last_words
from perdure.channel import Channel
from perdure.daemon import processes
from perdure.daemon.warm import script
from perdure.daemon.warm.gates import Gates
from perdure.daemon.warm.messages import Exited, Ready, Report, Request, Spawn, Spawned, Sweep, Swept

_SWEEP_PAUSE = 0.05  # the longest wait for a child's end before looking for new descendants


def main() -> None:
    """In the server this never returns. In a warm worker it returns when the script does."""
    _, descriptor, daemon, preload, *_ = sys.argv
    processes.die_with_parent(True)  # nothing else would notice the daemon's death during the imports
    if os.getppid() != int(daemon):
        os._exit(1)
    server = _Server(Channel(socket.socket(fileno=int(descriptor)), Request))
    gates = Gates(json.loads(preload))
    processes.adopt_orphans()
    processes.die_with_parent(False)  # from here on it stays, to clean up
    gc.freeze()  # a collection in a worker would otherwise copy every page that holds an object
    server.send(Ready(gates.obstacle))

    spawn = server.serve()
    command = [os.fsdecode(word) for word in spawn.command]
    if not spawn.warm:
        _execute(command, spawn.environment)
    os.environb.clear()
    os.environb.update(spawn.environment)
    last_words.install()
    script.run(command, gates)


class _Server:
    def __init__(self, channel: Channel[Request]) -> None:
        self._channel = channel
        self._wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # A scheduler signals every process of a job. The daemon says when the server's work is over.
        numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
        self._handlers: dict[int, Any] = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
        self._handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)

    def send(self, report: Report) -> None:
        self._channel.send(report)

    def serve(self) -> Spawn:
        """Returns only in a new worker, with what that is to run."""
        while not self._channel.ended:
            select.select([self._channel.connection.fileno(), self._wakeups], [], [])
            self._report_exits()
            for request in self._channel.drain():
                if isinstance(request, Sweep):
                    self._sweep()
                    self.send(Swept())
                    continue
                (lifeline,) = self._channel.take_descriptors(1)
                # A worker may be signalled before it has its own handlers back, and must not miss that.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)
                if pid := os.fork():
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                    os.close(lifeline)
                    self.send(Spawned(pid))
                else:
                    self._become_worker(request, lifeline)
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                    return request
        self._sweep()
        os._exit(0)

    def _report_exits(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._wakeups, 1 << 16)
        for pid, code in processes.reap():
            self.send(Exited(pid, code))

    def _sweep(self) -> None:
        while processes.kill_descendants():
            select.select([self._wakeups], [], [], _SWEEP_PAUSE)
            self._report_exits()

    def _become_worker(self, spawn: Spawn, lifeline: int) -> None:
        os.setsid()
        processes.die_with_lifeline(lifeline)
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._channel.close()
        os.close(self._wakeups)
        os.close(self._waker)
        for path, stream in ((spawn.stdout, 1), (spawn.stderr, 2)):
            if path:
                with open(path, "ab") as file:
                    os.dup2(file.fileno(), stream)
        if spawn.cpus:
            os.sched_setaffinity(0, spawn.cpus)


def _execute(command: list[str], environment: dict[bytes, bytes]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these; other programs expect not to
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"perdure: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(127)
