"""Collects Python stacks from a rank's processes: by a signal that `faulthandler` answers, or from its probe."""

import asyncio
import os
import re
import signal
from pathlib import Path

import psutil

from perdure.daemon.health.culprit import Condition, RankReport, waits_for_loader
from perdure.daemon.health.rank_progress import ProbedProcess, RankProgress
from perdure.errors import ignoring
from perdure.ipc.messages import STACK_SIGNAL

_DUMP_TIMEOUT = 1.0
_POLL_INTERVAL = 0.02  # a signal handler cannot say when it is done
_MAX_STACK, _MAX_HELPERS = 4000, 8  # reports go into the rendezvous store, so they are kept small


def condition_of(pid: int, rank_progress: RankProgress) -> Condition | None:
    with ignoring(psutil.Error):
        status = psutil.Process(rank_progress.trainer.pid if rank_progress.trainer else pid).status()
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "is stopped"
        if status == psutil.STATUS_DISK_SLEEP:
            return "is stuck in the kernel"
    return None if rank_progress.answers else "holds the GIL"


async def look_at(rank: int, pid: int, rank_progress: RankProgress) -> str:
    """Where a rank is now. One that may be healthy is asked through its probe, since a signal interrupts its waits."""
    condition = condition_of(pid, rank_progress)
    if (trainer := rank_progress.trainer) and not condition:
        trainer.stack = None
        trainer.ask_for_stack()
        for _ in range(round(_DUMP_TIMEOUT / _POLL_INTERVAL)):
            await asyncio.sleep(_POLL_INTERVAL)
            if trainer.stack and not (waits_for_loader(trainer.stack) and rank_progress.still_for > _DUMP_TIMEOUT):
                return _main_thread(trainer.stack)
    report, text = await report_on(rank, rank_progress, condition)
    return (f"It {condition}.\n" if condition else "") + (report.stack + report.helpers or text)


async def report_on(rank: int, rank_progress: RankProgress, condition: Condition | None) -> tuple[RankReport, str]:
    """The rank's report, and the full stacks of every thread of its training process and that one's children."""
    if not (trainer := rank_progress.trainer):
        text = "It has not imported torch, so it cannot be asked for its stack.\n"
        return RankReport(rank, condition=condition), text
    collectives, overdue = trainer.collectives, bool(rank_progress.overdue())
    text, helpers = await _dump(trainer.pid, trainer), []
    stack = _main_thread(text)
    with ignoring(psutil.Error):
        for child in psutil.Process(trainer.pid).children(recursive=True):
            own = next((probed for probed in rank_progress.probed.values() if probed.pid == child.pid), trainer)
            if dump := await _dump(child.pid, own):
                text += f"\nIts child, process {child.pid}:\n{dump}"
                helpers.append(_main_thread(dump))
    fetching = dict.fromkeys(helper for helper in helpers if "/fetch.py" in helper or "/dataloader.py" in helper)
    shown = list(fetching or dict.fromkeys(helpers))[:_MAX_HELPERS] if waits_for_loader(stack) else []
    described = "".join(f"Stack of a loader worker:\n{helper}" for helper in shown)
    return RankReport(rank, stack, described, condition, collectives, overdue, trainer.on_gpu), text


async def _dump(pid: int, probed: ProbedProcess) -> str:
    with ignoring(OSError, psutil.Error):
        if not _handles_the_signal(pid):  # the signal would kill it
            return ""
        begin = size = os.fstat(probed.stacks).st_size
        stopped = psutil.Process(pid).status() == psutil.STATUS_STOPPED
        os.kill(pid, STACK_SIGNAL)
        if stopped:
            os.kill(pid, signal.SIGCONT)  # the handler runs before anything else does
        for _ in range(round(_DUMP_TIMEOUT / _POLL_INTERVAL)):
            await asyncio.sleep(_POLL_INTERVAL)
            last, size = size, os.fstat(probed.stacks).st_size
            if begin < size == last:
                break
        if stopped:
            os.kill(pid, signal.SIGSTOP)
        return os.pread(probed.stacks, size - begin, begin).decode(errors="backslashreplace")
    return ""


def _handles_the_signal(pid: int) -> bool:
    caught = re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    return bool(caught and int(caught[1], 16) >> (STACK_SIGNAL - 1) & 1)


def _main_thread(dump: str) -> str:
    """The main thread's stack, which comes last in a dump, without the fork server's frames."""
    lines = dump.rpartition("(most recent call first):\n")[2].splitlines(keepends=True)
    text = "".join(line for line in lines if "/workers/fork_server/" not in line and '"<string>", line 1 ' not in line)
    return text if len(text) <= _MAX_STACK else text[: text.rfind("\n", 0, _MAX_STACK) + 1] + "  ...\n"
