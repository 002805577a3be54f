"""One rank's progress, from its probe's heartbeats and its processes' CPU time."""

import logging
from collections.abc import Callable

import psutil

from perdure.daemon.health.limits import STEP_FACTOR, Limits
from perdure.errors import ignoring
from perdure.events import Stage
from perdure.ipc.messages import HEARTBEAT_INTERVAL, Heartbeat, Phase, ProbeState
from perdure.state.snapshots.records import Descriptor

_log = logging.getLogger(__name__)

_WORKING = 0.05  # of a core. An idle loader worker or a logger's helper uses less
_CPU_WINDOW = 0.4  # the kernel counts in hundredths of a second
_LOOK_AFTER = 0.05  # of the hang timeout


class ProbedProcess:
    """One of a rank's processes that has imported torch, and so runs a probe."""

    def __init__(self, pid: int, stacks: int, ask_for_stack: Callable[[], None]) -> None:
        self.pid = pid
        self.ask_for_stack = ask_for_stack
        self.stack: str | None = None  # the answer to that
        self.stacks = Descriptor(stacks)  # the file to which it and its forked children write their stacks
        self.standing = ProbeState()
        self.collectives: dict[str, int] = {}
        self.on_gpu = False
        self.heard = 0.0


class RankProgress:
    """When a rank last moved and advanced (see `activity.py`), and which `job.phase` blocks it is in."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.probed: dict[object, ProbedProcess] = {}
        self.times: dict[Stage, float] | None = None  # the newest step breakdown, until the watchdog takes it
        self.load = 1.0
        self._clock = clock
        self._moved = self._advanced = clock()
        self._has_stepped = False
        self._phases: dict[Phase, float] = {}  # when each began
        self._cpu: tuple[float, float] | None = None  # when it was read, and the reading

    @property
    def trainer(self) -> ProbedProcess | None:
        """The process that trains. The rank's others are its launcher or its loader workers."""
        return max(self.probed.values(), key=lambda p: (p.standing.uses_job, p.standing.has_stepped), default=None)

    @property
    def phase(self) -> str | None:
        return next((phase.name for phase in reversed(self._phases)), None)

    @property
    def starting(self) -> bool:
        return not self._has_stepped

    @property
    def still_for(self) -> float:
        return self._clock() - self._moved

    @property
    def answers(self) -> bool:
        """Whether heartbeats still arrive. They stop while another thread holds the GIL."""
        return not self.trainer or self._clock() - self.trainer.heard < 3 * HEARTBEAT_INTERVAL

    def attach(self, channel: object, probed: ProbedProcess) -> None:
        self.probed[channel], probed.heard = probed, self._clock()
        _log.debug("the probe of process %d has attached", probed.pid)

    def hear(self, probed: ProbedProcess, message: ProbeState | Heartbeat) -> None:
        probed.heard = now = self._clock()
        if isinstance(message, ProbeState):
            probed.standing = message
            _log.debug("process %d reports %s", probed.pid, message)
        if probed is not self.trainer:
            return
        if isinstance(message, ProbeState):
            self._moved = self._advanced = now
            self._has_stepped |= message.has_stepped
            self._phases = {phase: self._phases.get(phase, now) for phase in message.phases}
        else:
            self._moved = now if message.moved else self._moved
            self._advanced = now if message.advanced else self._advanced
            probed.collectives, self.times = message.collectives, message.times or self.times
            self.load, probed.on_gpu = message.load, message.on_gpu

    def excuse(self) -> None:
        """Restart the rank's timeouts, as after a suspension or in a debugger."""
        self._moved = self._advanced = now = self._clock()
        self._phases = dict.fromkeys(self._phases, now)

    def look_at_children(self, pid: int, limits: Limits) -> None:
        """Count CPU time of child processes, such as compilers and loader workers, as movement.

        With no probe, the rank's own CPU time counts too.
        """
        now, trainer = self._clock(), self.trainer
        # Finding the children means reading all of /proc, which is too much for every long backward pass.
        if now - self._moved < max(_CPU_WINDOW, _LOOK_AFTER * limits.hang):
            return
        if not self._cpu or now - self._cpu[0] >= _CPU_WINDOW:
            last, self._cpu = self._cpu, (now, _cpu_seconds(trainer.pid if trainer else pid, own=not trainer))
            if last and last[0] >= self._moved and self._cpu[1] - last[1] >= _WORKING * (now - last[0]):
                self._moved = now
                self._advanced = self._advanced if trainer else now

    def latest(self, limits: Limits) -> tuple[float, float]:
        """When the rank last moved and last advanced, shifted later by the allowances for start-up and phases."""
        now, moved, advanced = self._clock(), self._moved, self._advanced
        if self.starting:
            moved += limits.startup - limits.hang
            advanced += max(0, STEP_FACTOR * limits.startup - limits.step)
        if any(phase.may_block for phase in self._phases):
            moved = now
        return min(now, moved), now if self._phases else min(now, advanced)

    def overdue(self) -> Phase | None:
        now = self._clock()
        return next((p for p, began in self._phases.items() if p.timeout and now - began > p.timeout), None)


def _cpu_seconds(pid: int, own: bool) -> float:
    seconds = 0.0
    with ignoring(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with ignoring(psutil.Error):
                times = process.cpu_times()
                seconds += times.children_user + times.children_system
                seconds += times.user + times.system if own or process is not root else 0
    return seconds
