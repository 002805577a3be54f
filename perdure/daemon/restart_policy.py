"""Which rank failed first, and whether the job restarts or gives up. All of it is pure functions of plain data."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from perdure.events import Cause, Outcome
from perdure.ipc.messages import Crashed
from perdure.monitoring.log_lines import plural
from perdure.state.findings import Checks, Finding

PATIENCE = 3  # failures in a row without progress, after which the job gives up

_TRANSIENT_PATIENCE = 10  # the same for failures of storage or the network
_LONGEST_PAUSE = 60.0
_LEAST_LOSS_PATIENCE = 10  # the same for lost hosts; a large job tolerates more
_SKIPS_REMEMBERED = 100


class Policy(Struct, frozen=True):
    """The flags that govern restarts."""

    max_restarts: int | None = None
    exclude_after: int = PATIENCE  # failures in a row that one host causes before it is excluded; 0 for never
    checks: Checks = Checks()
    in_place: bool = False  # --recovery in-place


class Ending(Struct, frozen=True):
    """How one worker ended by itself, before the daemon killed the rest."""

    rank: int
    time: float
    exit_code: int | None  # None if it has reported a crash and has not exited yet
    crash: Crashed | None = None
    out_of_memory: bool = False  # the kernel's OOM killer has just killed a process on its host


@dataclass(frozen=True)
class Failure:
    """The first cause of a generation's end, with the words that describe it to the user."""

    rank: int
    cause: Cause
    what: str
    detail: str = ""
    traceback: str = ""
    bystanders: int = 0  # ranks that only lost their connection to it
    others: int = 0  # ranks that failed later, in some other way
    finding: Finding | None = None

    def summary(self, host: str, step: int | None) -> str:
        who = f"{host}, the host of rank {self.rank}," if self.cause == "host" else f"rank {self.rank} on {host}"
        step = self.finding.step if self.finding else step
        text = f"{who} {self.what}" + (f" at step {step:,}" if step is not None else "")
        if self.detail:
            text += f": {self.detail[: 2000 if self.finding else 300]}"
        if self.bystanders:
            their = "its" if self.bystanders == 1 else "their"
            text += f"; {plural(self.bystanders, 'other rank')} lost {their} connection to it"
        if self.others:
            text += f"; {plural(self.others, 'other rank')} failed after it"
        return text


def is_consequence(ending: Ending) -> bool:
    """Whether the worker ended only because it lost its connection to another rank."""
    return ending.crash is not None and ending.crash.cause == "connection"


def first_cause(endings: Sequence[Ending]) -> Failure:
    """The earliest failure that is not just a lost connection. It goes by time, as reports arrive in any order."""
    in_order = sorted(endings, key=lambda ending: ending.time)
    bystanders = [ending for ending in in_order if is_consequence(ending)]
    others = [ending for ending in in_order if not is_consequence(ending)]
    failed = [ending for ending in others if ending.crash or ending.exit_code]
    culprit = (failed or others or bystanders)[0]
    crash = culprit.crash
    if crash and (finding := crash.finding):  # all ranks report it
        return Failure(finding.rank, finding.cause, finding.what, finding.details, finding=finding)
    if crash and crash.cause in ("refusal", "debugger"):
        return Failure(culprit.rank, crash.cause, "stopped", crash.error)
    lost_it = sum(ending is not culprit for ending in bystanders)
    return Failure(culprit.rank, *_described(culprit), bystanders=lost_it, others=len(failed[1:]))


def _described(ending: Ending) -> tuple[Cause, str, str, str]:
    """The cause, what happened, the detail and the traceback of a `Failure`."""
    crash, code = ending.crash, ending.exit_code or 0
    if crash and crash.cause == "signal":
        return crash.cause, crash.error, "", ""
    if crash and crash.cause in ("resources", "transient"):
        return crash.cause, "could not go on", crash.error, ""
    if crash and ending.out_of_memory and "DataLoader worker" in crash.error:
        return "memory", "had a loader worker killed for want of memory", "", crash.traceback
    if crash:
        kind, _, message = crash.error.partition(": ")
        return crash.cause, f"raised {kind}", message, crash.traceback
    if ending.out_of_memory and code in (-signal.SIGKILL, 128 + signal.SIGKILL):  # a shell exits with 128 + signal
        return "memory", "ran out of memory and was killed", "", ""
    if code < 0:  # an OOM killer in user space does not show in the kernel's count
        return "signal", f"was killed by {signal_name(-code)}{' (out of memory?)' * (-code == signal.SIGKILL)}", "", ""
    return "exit", f"exited {f'with code {code}' if code else 'early'}", "", ""


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


class History(Struct, frozen=True):
    """The job's count of restarts and failures, which each plan hands on to the next."""

    restarts: int = 0
    failures_without_progress: int = 0
    step: int = 0  # of the newest snapshot at the last failure
    blamed: str | None = None  # the host that alone was the cause of the last failures
    blamed_times: int = 0
    excluded_at: int = -1  # the step at which a host was last excluded
    # Lost hosts and transient errors are no fault of the script or the remaining hosts, so they are counted apart.
    losses_without_progress: int = 0
    transients_without_progress: int = 0
    pause: float = 0.0  # seconds to wait before the restart

    def after_failure(self, step: int, host: str | None = None, cause: Cause = "exception") -> "History":
        """Count a failure. `step` is the newest snapshot's, and `host` the only host that may be at fault, if any."""
        before = replace(self, step=step)
        if step > self.step:
            before = replace(before.after_remedy(), losses_without_progress=0, transients_without_progress=0)
        if cause == "host":
            return replace(before, losses_without_progress=before.losses_without_progress + 1)
        if cause == "transient":
            earlier = before.transients_without_progress
            pause = min(2.0 ** min(earlier, _TRANSIENT_PATIENCE), _LONGEST_PAUSE)
            return replace(before, transients_without_progress=earlier + 1, pause=pause)
        failures, times = before.failures_without_progress + 1, self.blamed_times + 1 if host == self.blamed else 1
        return replace(before, failures_without_progress=failures, blamed=host, blamed_times=times)

    def after_restart(self) -> "History":
        return replace(self, restarts=self.restarts + 1)

    def after_rollback(self, step: int) -> "History":
        """Count progress from `step`. What failed beyond it has no bearing any more."""
        return History(self.restarts, step=step)

    def after_remedy(self) -> "History":
        """Reset the count of failures, because what failed (a host or a batch) will not be tried again."""
        return replace(self, failures_without_progress=0)

    def host_to_exclude(self, policy: Policy, cause: Cause = "exception") -> str | None:
        """The host that has caused enough failures in a row to be excluded, if any.

        If the last exclusion brought no progress, the fault follows the rank and not the host, so no more are excluded.
        """
        if cause == "resources" and policy.exclude_after and self.failures_without_progress >= PATIENCE:
            return self.blamed  # the fault is known to be the host's, and the job would give up otherwise
        often = 0 < policy.exclude_after <= self.blamed_times
        return self.blamed if often and self.step > self.excluded_at else None


class End(Struct, frozen=True):
    """How a run ends, and the line that tells the user."""

    outcome: Outcome
    summary: str


STOPPED_BY_COMMAND = End("stopped", "stopped by perdure stop")


def decide(history: History, failure: Failure, max_restarts: int | None, max_hosts: int = 1) -> End | None:
    """Return how the run ends after `failure`, or None to restart. `history` already counts the failure."""
    if failure.cause == "refusal":
        return End("refused", failure.detail)
    if failure.cause == "debugger":
        return End("gave up", f"{failure.detail} on rank {failure.rank}, which is not retried")
    if failure.cause == "fatal":
        return End("gave up", f"giving up: rank {failure.rank} {failure.what}, which is not retried")
    reason = f": {failure.detail}" if failure.cause in ("resources", "transient") else ""
    if max_restarts is not None:
        spent = history.restarts >= max_restarts
        return End("gave up", f"giving up: --max-restarts is {max_restarts}{reason}") if spent else None
    if history.failures_without_progress >= PATIENCE:
        hint = " (track a model whose replicas differ on purpose as perdure.PerRank)" * (failure.cause == "corruption")
        return End("gave up", f"giving up after {PATIENCE} failures in a row without progress{hint}{reason}")
    if history.transients_without_progress >= _TRANSIENT_PATIENCE:
        return End("gave up", f"giving up after {_TRANSIENT_PATIENCE} tries without progress{reason}")
    # A script can crash its host, and a scheduler would supply new hosts for ever.
    if (losses := history.losses_without_progress) >= max(_LEAST_LOSS_PATIENCE, PATIENCE * max_hosts):
        return End("gave up", f"giving up after {losses} hosts were lost without progress; does the script crash them?")
    return None


def after_non_finite(checks: Checks, finding: Finding) -> Checks | End:
    """Decide what to do about NaN or Inf: return the checks for the next generation, or how the run ends.

    The first time, the job trains up to that step again and checks after every step, which finds the exact one. The
    second time, it skips that batch or gives up, as --on-bad-numbers says.
    """
    step = finding.step
    if step > checks.strict_until:
        return replace(checks, strict_until=step)
    if checks.on_bad_numbers != "skip":
        return End("gave up", f"giving up: on the second try too, {finding} (see --on-bad-numbers)")
    if all(step - back in checks.skipped for back in range(1, PATIENCE + 1)):
        return End("gave up", f"giving up: the last {PATIENCE} batches were skipped, and then {finding}")
    return replace(checks, strict_until=-1, skipped=[*checks.skipped[-_SKIPS_REMEMBERED:], step])
