"""Words how a run has ended on this host, and what has become of its state."""

from perdure import events
from perdure.daemon.rendezvous.records import Plan
from perdure.daemon.restart_policy import End
from perdure.monitoring.log_lines import plural


def run_ended(end: End, plan: Plan, saved: bool | None) -> events.RunEnded:
    """`saved` is None if this host cannot tell whether the state was saved."""
    return events.RunEnded(*_outcome_and_summary(end, plan, saved), unsaved=saved is False)


def _outcome_and_summary(end: End, plan: Plan, saved: bool | None) -> tuple[events.Outcome, str]:
    step = f"step {plan.step:,}"
    if end.outcome == "finished":
        if saved is False:
            return "gave up", f"the script finished, but its state at {step} is not saved"
        after = f", after {plural(plan.history.restarts, 'restart')}" if plan.history.restarts else ""
        return "finished", "finished" + (f" at {step}" if plan.origin else "") + after
    if end.outcome == "refused" or not plan.origin:
        return end.outcome, end.summary
    if saved is None:
        others = f"; the other hosts {'go on from' if plan.running else 'hold'} {step}" if plan.nodes else ""
        return end.outcome, end.summary + others
    kept = (
        "is saved, and the same command resumes there"
        if saved
        else "is not saved, so the run resumes from an earlier one"
    )
    return end.outcome, f"{end.summary}; {step} {kept}"
