"""Who failed first, and whether to restart: pure functions of plain views."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from perdure.events import Cause, Outcome
from perdure.monitoring.narrator import plural
from perdure.protocol import Crashed

PATIENCE = 3


class Ending(Struct, frozen=True):
    """How one worker ended by itself, before the daemon killed the rest."""

    rank: int
    time: float
    exit_code: int | None  # None if it has reported a crash and is still on its way out
    crash: Crashed | None = None


@dataclass(frozen=True)
class Failure:
    rank: int
    cause: Cause
    what: str
    detail: str = ""
    traceback: str = ""
    bystanders: int = 0

    def summary(self, host: str, step: int | None) -> str:
        who = f"{host}, the host of rank {self.rank}," if self.cause == "host" else f"rank {self.rank} on {host}"
        text = f"{who} {self.what}" + (f" at step {step:,}" if step is not None else "")
        if self.detail:
            text += f": {self.detail[:300]}"
        if self.bystanders:
            their = "its" if self.bystanders == 1 else "their"
            text += f"; {plural(self.bystanders, 'other rank')} lost {their} connection to it"
        return text


def is_consequence(ending: Ending) -> bool:
    return ending.crash is not None and ending.crash.cause == "connection"


def first_cause(endings: Sequence[Ending]) -> Failure:
    """The earliest failure that is not the mere loss of a peer. Which report arrives first is a race."""
    in_order = sorted(endings, key=lambda ending: ending.time)
    bystanders = [ending for ending in in_order if is_consequence(ending)]
    others = [ending for ending in in_order if not is_consequence(ending)]
    failed = [ending for ending in others if ending.crash or ending.exit_code]
    culprit = (failed or others or bystanders)[0]
    rank, count = culprit.rank, sum(ending is not culprit for ending in bystanders)
    if crash := culprit.crash:
        if crash.cause in ("refusal", "debugger"):
            return Failure(rank, crash.cause, "stopped", crash.error)
        if crash.cause == "signal":
            return Failure(rank, crash.cause, crash.error, bystanders=count)
        kind, _, message = crash.error.partition(": ")
        return Failure(rank, crash.cause, f"raised {kind}", message, crash.traceback, count)
    if (code := culprit.exit_code or 0) < 0:
        hint = " (out of memory?)" if -code == signal.SIGKILL else ""
        return Failure(rank, "signal", f"was killed by {signal_name(-code)}{hint}", bystanders=count)
    return Failure(rank, "exit", f"exited {f'with code {code}' if code else 'early'}", bystanders=count)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


class History(Struct, frozen=True):
    restarts: int = 0
    failures_without_progress: int = 0
    step: int = 0  # of the newest snapshot at the last failure

    def after_failure(self, step: int) -> "History":
        return History(self.restarts, 1 if step > self.step else self.failures_without_progress + 1, step)

    def after_restart(self) -> "History":
        return History(self.restarts + 1, self.failures_without_progress, self.step)


class End(Struct, frozen=True):
    outcome: Outcome
    summary: str


def decide(history: History, failure: Failure, max_restarts: int | None) -> End | None:
    """How the run ends after `failure`, which `history` includes, or None to restart it."""
    if failure.cause == "refusal":
        return End("refused", failure.detail)
    if failure.cause == "debugger":
        return End("gave up", f"{failure.detail} on rank {failure.rank}, which is not retried")
    if max_restarts is not None:
        if history.restarts >= max_restarts:
            return End("gave up", f"giving up: --max-restarts is {max_restarts}")
    elif history.failures_without_progress >= PATIENCE:
        return End("gave up", f"giving up after {PATIENCE} failures in a row without progress")
    return None
