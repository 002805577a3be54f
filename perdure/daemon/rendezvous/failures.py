"""The half of planning that finds why the last generation ended, and decides to restart, exclude a host or give up."""

import logging

from msgspec.structs import replace

from perdure.daemon.health.culprit import blame, shows_the_culprit
from perdure.daemon.rendezvous.records import Plan
from perdure.daemon.rendezvous.view import View
from perdure.daemon.restart_policy import (
    PATIENCE,
    End,
    Failure,
    Policy,
    after_non_finite,
    decide,
    first_cause,
    is_consequence,
)
from perdure.events import WorkerFailed
from perdure.state.findings import Finding

_log = logging.getLogger(__name__)


def plan_after_end(view: View, policy: Policy) -> Plan:
    """The next plan without its nodes and origin: the failure, the updated history, and the run's end if it is over."""
    last, reports = view.plan, view.reports.values()
    plan = Plan(
        last.generation + 1,
        run_id=last.run_id,
        excluded=[id for id in last.excluded if id in view.members],
        shared=last.shared,
        history=replace(last.history, pause=0.0),
        checks=last.checks,
        launched_in=last.launched_in,
        rollback=last.rollback,
        step_reached=max((report.step for report in reports if report.step is not None), default=None),
    )
    if view.finished:
        names = sorted({name for report in reports for name in report.late_names})
        return replace(plan, end=End("finished", ""), late_names=names)
    failure = find_failure(view) if last.running else None
    return _after_failure(failure, plan, view, policy) if failure else plan


def find_failure(view: View) -> Failure | None:
    """The first cause of the generation's end, or None if it did not end in a failure."""
    outcomes = {report.outcome for report in view.reports.values()}
    endings = [ending for report in view.reports.values() for ending in report.endings]
    failed = [ending for ending in endings if ending.crash or ending.exit_code]
    bystanders = sum(map(is_consequence, failed))
    lost = {id: loss for id, loss in view.lost.items() if loss != "finished"}
    for index, node in enumerate(view.plan.nodes):
        if node.id in lost and "paused" not in outcomes and not _left_on_purpose(view, node.id):
            what = {"closed": "was lost", "silent": "went silent"}.get(lost[node.id])
            what = what or f"did not answer at {node.address} port {node.port}"
            _log.debug("the first cause is the loss of %s (%s), which %s", node.name, node.id, what)
            return Failure(view.plan.ranks_at(index)[0], "host", what, bystanders=bystanders)
    hangs = [report.hang for report in view.reports.values() if report.hang]
    if len(failed) == bystanders and any(hang.rank_reports for hang in hangs):
        return blame(hangs)
    if len(failed) == bystanders and (not failed or lost or outcomes & {"paused", "dismissed"}):
        _log.debug("the generation ended without a failure: outcomes %s, lost %s", outcomes, lost)
        return None
    return first_cause(endings)


def _left_on_purpose(view: View, host: str) -> bool:
    """Whether a lost node had been told to leave.

    A spare may be told so just as it becomes a node, and be gone before any peer has connected to it ("absent").
    """
    if member := view.members.get(host):
        return member.leaving or view.lost[host] == "left"
    return view.lost[host] in ("left", "absent")


def _after_failure(failure: Failure, plan: Plan, view: View, policy: Policy) -> Plan:
    """Count `failure` in the plan's history, apply a remedy if there is one, and decide whether to restart."""
    counted = max((report.optimizer_steps or 0 for report in view.reports.values()), default=0)
    steps_held = (holding.label.id.step for held in view.holdings.values() for holding in held)
    host, reached = view.plan.host_of(failure.rank), plan.step_reached
    summary = failure.summary(host.name, (counted or None) if reached is None else reached)
    kept = max(steps_held, default=view.plan.step if reached is not None else max(view.plan.step, counted))
    counting = [report for report in view.reports.values() if report.optimizer_steps]
    started_over = bool(plan.history.step and reached is None and counting and all(r.from_zero for r in counting))
    if started_over:  # however far it got this time, the next start will lose that too
        kept = min(kept, plan.history.step)
    plan = replace(
        plan,
        history=plan.history.after_failure(kept, host.id if _could_be_one_host(failure, view) else None, failure.cause),
        failure=WorkerFailed(failure.rank, host.name, failure.cause, summary, failure.traceback, view.plan.generation),
    )
    _log.debug("failure (%s) of rank %d on %s: %s", failure.cause, failure.rank, host.id, plan.history)
    if failure.finding and failure.cause == "numbers":
        plan = _retrying_or_skipping(plan, failure.finding)
    elif (
        plan.history.host_to_exclude(policy, failure.cause) == host.id
        and host in view.excluding([*plan.excluded, host.id]).displaced
    ):
        often = f"it was the cause of the last {plan.history.blamed_times} failures"
        remedy = f"leaving {host.name} out: {failure.detail if failure.cause == 'resources' else often}"
        _log.debug("excluding %s, which caused the last %d failures", host.id, plan.history.blamed_times)
        history = replace(plan.history.after_remedy(), excluded_at=kept)
        plan = replace(plan, excluded=[*plan.excluded, host.id], history=history, remedy=remedy)
    if end := plan.end or decide(plan.history, failure, policy.max_restarts, view.terms.max_hosts):
        if started_over and plan.history.failures_without_progress >= PATIENCE:
            end = replace(end, summary=f"{end.summary}; the script started again from step 0")
        _log.debug("not restarting (%s): %s", end.outcome, end.summary)
        return replace(plan, end=end, remedy=None)
    _log.debug("restart %d is allowed (--max-restarts %s)", plan.history.restarts + 1, policy.max_restarts)
    return replace(plan, history=plan.history.after_restart())


def _could_be_one_host(failure: Failure, view: View) -> bool:
    """Whether one host could be at fault: no rank on another host failed by itself, and the data is not the cause."""
    failing = [
        report
        for report in view.reports.values()
        if any((ending.crash or ending.exit_code) and not is_consequence(ending) for ending in report.endings)
    ]
    if failure.cause in ("corruption", "resources"):
        return True
    if failure.cause == "hang" and not shows_the_culprit([r.hang for r in view.reports.values() if r.hang]):
        return False
    return failure.cause not in ("numbers", "connection") and len(failing) <= 1


def _retrying_or_skipping(plan: Plan, finding: Finding) -> Plan:
    """After NaN or Inf: retry with checks at every step, skip the batch, or end the run."""
    checks = after_non_finite(plan.checks, finding)
    _log.debug("after NaN or Inf at step %d: %s", finding.step, checks)
    if isinstance(checks, End):
        return replace(plan, end=checks)
    if checks.skipped == plan.checks.skipped:
        return replace(plan, checks=checks)
    remedy = f"skipping the batch of step {finding.step:,}, which has failed twice"
    return replace(plan, checks=checks, history=plan.history.after_remedy(), remedy=remedy)
