"""A thread that samples the main thread's stack a few times a second, and sends the daemon heartbeats."""

import _thread
import atexit
import faulthandler
import io
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from perdure import memfd, torch_private
from perdure.errors import ignoring
from perdure.events import printable
from perdure.ipc import crash_report
from perdure.ipc.channel import Channel
from perdure.ipc.messages import (
    HEARTBEAT_INTERVAL,
    STACK_SIGNAL,
    Attached,
    Heartbeat,
    Phase,
    ProbeState,
    Stack,
    Stepped,
    ToDaemon,
    ToWorker,
    connect_to_daemon,
)
from perdure.ipc.variables import ADDRESS_VARIABLE
from perdure.probe.cpu_meter import CpuMeter
from perdure.probe.liveness import Liveness
from perdure.probe.stack_sample import StackSampler
from perdure.probe.step_breakdown import StepBreakdown

_SAMPLE_INTERVAL = 0.05  # seconds apart, on average
_BUSY = 0.2  # of a core
_DEVICE_READS = 2  # the steps in which an optimizer's count is read even from a GPU, which synchronizes

_probes: dict[int, "Probe"] = {}  # by process, since a forked child inherits its parent's probe but not the thread


def current() -> "Probe":
    if os.getpid() not in _probes:
        _probes[os.getpid()] = Probe()
    return _probes[os.getpid()]


class Probe:
    """Counts this process's steps and phases and, if there is a daemon, reports them.

    A `Job` says where steps begin and end. In a script without one, the optimizers' steps are counted.
    """

    def __init__(self) -> None:
        self.load = 1.0  # this rank's part of a step, against the busiest rank's
        self._in_step = True
        self._pid = os.getpid()
        self._steps = 0
        self._uses_job = False
        self._stepped: set[int] = set()  # the optimizers that have had their turn in the newest step
        self._first_step: int | None = None  # by the optimizers' own counts, if they keep any
        self._phases: list[Phase] = []
        self._phase_numbers = itertools.count()
        self._channel: Channel[ToWorker] | None = None
        if ADDRESS_VARIABLE in os.environ:
            with ignoring(OSError):  # a process that has outlived its generation
                self._attach()

    def use_job(self) -> None:
        self._uses_job, self._in_step = True, False
        self._send_standing()

    def step_ended(self) -> None:
        self._steps += 1
        if self._steps == 1:
            self._send_standing()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self._in_step, self.load = True, 1.0
        try:
            yield
        finally:
            self._in_step = False

    @contextmanager
    def phase(self, name: str, timeout: float | None, may_block: bool) -> Iterator[None]:
        self._phases.append(phase := Phase(next(self._phase_numbers), name, timeout, may_block))
        self._send_standing()
        try:
            yield
        finally:
            self._phases.remove(phase)
            self._send_standing()

    def _attach(self) -> None:
        self._channel = connect_to_daemon()
        if os.getsid(0) == self._pid:  # the worker itself. It may well survive an error in a process that it started
            crash_report.install()
        crash_report.report_debuggers()
        _keep_lines_whole()
        stacks = memfd.create("perdure-stacks")
        faulthandler.register(STACK_SIGNAL, stacks)  # in C, so it needs neither the GIL nor the main thread
        self._channel.send(Attached(), [stacks])
        register_optimizer_step_post_hook(self._optimizer_stepped)
        # Bare locks and a bare thread: they cost less, and `threading` shows the script nothing that it did not start.
        running, watching = threading.Lock(), threading.Lock()
        running.acquire()
        watching.acquire()

        def watch() -> None:
            try:
                self._watch(running)
            finally:
                watching.release()

        def stop() -> None:
            if os.getpid() == self._pid:  # a thread that is inside torch when Python ends aborts the process
                running.release()
                watching.acquire(timeout=HEARTBEAT_INTERVAL)

        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # which the thread inherits
        _thread.start_new_thread(watch, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        atexit.register(stop)

    def _watch(self, running: threading.Lock) -> None:
        main, rng = threading.main_thread(), random.Random()
        liveness, sampler, breakdown = Liveness(), StackSampler(), StepBreakdown()
        last_sample = last_heartbeat = time.monotonic()
        steps_sent, advanced, cpu = 0, False, CpuMeter()
        # Random intervals, or the samples could always hit the same point of a step.
        while not running.acquire(timeout=rng.uniform(0, 2 * _SAMPLE_INTERVAL) if self._steps else HEARTBEAT_INTERVAL):
            if not (frame := sys._current_frames().get(main.ident or 0)):
                continue
            sample, steps, now = sampler.sample(frame), self._steps, time.monotonic()
            if now - last_heartbeat >= HEARTBEAT_INTERVAL:
                self._answer_for_the_stack(frame)
            del frame
            timed = self._in_step and not self._phases
            if timed and steps:
                breakdown.add(sample.stage, now - last_sample, steps)
            advanced |= sample.new_forward or not timed or steps != steps_sent
            last_sample = now
            if now - last_heartbeat >= HEARTBEAT_INTERVAL:
                thread_works = cpu.take() >= _BUSY * (now - last_heartbeat) and sample.awaits_thread
                moved = (liveness.has_run() and not sample.same_wait) or steps != steps_sent or thread_works
                collectives = {} if moved and advanced else torch_private.collectives_begun()
                on_gpu = torch.cuda.is_initialized()
                self._send(Heartbeat(moved, advanced, collectives, breakdown.take_window(), self.load, on_gpu))
                last_heartbeat, steps_sent, advanced = now, steps, False

    def _answer_for_the_stack(self, frame: FrameType) -> None:
        with suppress(OSError):  # as in `_send`
            if self._channel and self._channel.drain():
                places = ((it.f_code.co_filename, line, it.f_code.co_name) for it, line in traceback.walk_stack(frame))
                self._send(Stack(printable("".join('  File "{}", line {} in {}\n'.format(*it) for it in places))))

    def _optimizer_stepped(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """With several optimizers, a new step begins when one of them comes round again."""
        if torch.compiler.is_compiling() or self._uses_job:
            return
        if id(optimizer) in self._stepped or not self._steps:
            self._stepped.clear()
            self.step_ended()
            # Not only at the first step: a script may make one to create the state that it then loads into.
            if (count := _own_count(optimizer, may_wait=self._steps <= _DEVICE_READS)) is not None:
                self._first_step = max(self._first_step or 0, count - self._steps)
            if os.environ.get("LOCAL_RANK") == "0":
                self._send(Stepped((self._first_step or 0) + self._steps, from_zero=self._first_step == 0))
        self._stepped.add(id(optimizer))

    def _send_standing(self) -> None:
        """Report at once and from the calling thread, which may never release the GIL again."""
        self._send(ProbeState(self._uses_job, self._steps > 0, list(self._phases)))

    def _send(self, message: ToDaemon) -> None:
        if self._channel and os.getpid() == self._pid:
            with suppress(OSError):  # at every heartbeat, if the script has closed descriptors that were not its own
                self._channel.send(message)


def _keep_lines_whole() -> None:
    """Under `python -u` a print is one write for each of its pieces, and those of other ranks land in between."""
    if isinstance(stream := sys.__stdout__, io.TextIOWrapper) and not stream.closed:
        stream.reconfigure(write_through=False, line_buffering=True)


def _own_count(optimizer: torch.optim.Optimizer, *, may_wait: bool) -> int | None:
    """The optimizer's count of its steps, which includes those in a checkpoint that the script has loaded."""
    state = next(iter(optimizer.state.values()), None)
    count = state.get("step") if isinstance(state, dict) else None
    if isinstance(count, torch.Tensor) and count.numel() == 1:
        readable = count.is_cpu or (may_wait and count.is_cuda and not torch.cuda.is_current_stream_capturing())
        return int(count) if readable else None
    return count if isinstance(count, int) else None
