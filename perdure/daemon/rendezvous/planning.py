"""The next plan, as a function of the board. One host works it out and all obey it, so they cannot disagree."""

from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from perdure.daemon.decisions import End, Failure, History, decide, first_cause, is_consequence
from perdure.daemon.rendezvous import origins
from perdure.daemon.rendezvous.records import Card, Origin, Plan
from perdure.daemon.rendezvous.view import View
from perdure.errors import UsageError
from perdure.events import WorkerFailed
from perdure.state.snapshot import SnapshotId


class Archive(Protocol):
    """The run directory, as the planner sees it. No recovery from memory asks it anything."""

    run_id: str

    def next_generation(self) -> int: ...

    def newest_checkpoint(self) -> SnapshotId | None: ...

    def is_shared_with(self, hosts: Sequence[str]) -> bool: ...


def next_plan(view: View, archive: Archive, max_restarts: int | None) -> Plan:
    """Call this when the view `is_due`."""
    plan = _judge(view, max_restarts) if _continues(view) else _begin(view, archive)
    seats = [] if plan.end else view.next_seats
    seated = {card.id for card in seats}
    if newcomers := [card.id for card in seats if card.id not in view.seats]:
        shared = archive.is_shared_with(newcomers) and (plan.shared or not seated & view.seats.keys())
        plan = replace(plan, shared=shared)
    plan = replace(plan, seats=seats, leavers=[member.card for member in view.veterans if member.card.id not in seated])
    if len(seats) < view.terms.min_hosts:
        return _standing_still(plan, view)
    try:
        return _running(plan, view, archive)
    except UsageError as refusal:
        return replace(plan, seats=[], leavers=plan.leavers + seats, end=End("refused", str(refusal)))


def verdict(view: View) -> Failure | None:
    """The first cause of the generation's end, or None if that was no failure."""
    outcomes = {report.outcome for report in view.reports.values()}
    endings = [ending for report in view.reports.values() for ending in report.endings]
    failed = [ending for ending in endings if ending.crash or ending.exit_code]
    bystanders = sum(map(is_consequence, failed))
    lost = {id: loss for id, loss in view.lost.items() if loss != "finished"}
    for index, card in enumerate(view.plan.seats):
        if card.id in lost and "paused" not in outcomes and not _went_on_purpose(view, card.id):
            what = {"closed": "was lost", "silent": "went silent"}.get(lost[card.id])
            what = what or f"did not answer at {card.address} port {card.port}"
            return Failure(view.plan.ranks_at(index)[0], "host", what, bystanders=bystanders)
    if len(failed) == bystanders and (not failed or lost or outcomes & {"paused", "dismissed"}):
        return None
    return first_cause(endings)


def _went_on_purpose(view: View, host: str) -> bool:
    """A spare may be told to leave just as it is given a seat, and be gone before anyone has called it."""
    if member := view.members.get(host):
        return member.leaving or view.lost[host] == "left"
    return view.lost[host] in ("left", "absent")


def _continues(view: View) -> bool:
    """Whether any host has seen the last plan at work. If none has, this is a new launch."""
    return bool(view.veterans) or any(loss != "absent" for loss in view.lost.values())


def _begin(view: View, archive: Archive) -> Plan:
    return Plan(max(view.plan.generation + 1, archive.next_generation()), run_id=archive.run_id, history=History())


def _judge(view: View, max_restarts: int | None) -> Plan:
    last, reports = view.plan, view.reports.values()
    plan = Plan(last.generation + 1, run_id=last.run_id, shared=last.shared, history=last.history)
    if view.finished:
        names = sorted({name for report in reports for name in report.late_names})
        return replace(plan, end=End("finished", ""), late_names=names)
    if not last.running or not (failure := verdict(view)):
        return plan
    reached = max((report.step for report in reports if report.step is not None), default=None)
    kept = max((holding.id.step for held in view.holdings.values() for holding in held), default=last.step)
    history = last.history.after_failure(kept)
    end = decide(history, failure, max_restarts)
    host = _host_of(last, failure.rank).name
    event = WorkerFailed(failure.rank, host, failure.cause, failure.summary(host, reached), failure.traceback)
    history = history if end else history.after_restart()
    return replace(plan, history=history, failure=event, step_reached=reached, end=end)


def _running(plan: Plan, view: View, archive: Archive) -> Plan:
    origin = origins.newest_in_memory(view.holdings, plan.world_size)
    if origin is None and (checkpoint := archive.newest_checkpoint()):
        origin = Origin(checkpoint)
    # Hosts that are told to leave are often only the first of all.
    writers = origins.original_writers(origin) if origin and plan.leavers else {}
    first = view.ready[plan.seats[0].id].ready
    assert first
    return replace(plan, running=True, store_port=first.store_port, origin=origin, writers=writers)


def _standing_still(plan: Plan, view: View) -> Plan:
    """Whether the job ends or waits, its newest state is made durable first."""
    if not plan.end:
        plan = replace(plan, vacant=[index for index, card in enumerate(view.next_row) if card is None])
    if origin := origins.newest_in_memory(view.holdings, None):
        heirs = origins.heirs(origin, [card.id for card in plan.seats])
        return replace(plan, origin=origin, writers=origins.writers(origin), heirs=heirs)
    return replace(plan, origin=Origin(view.plan.origin.id) if view.plan.origin else None)


def _host_of(plan: Plan, rank: int) -> Card:
    return next(card for index, card in enumerate(plan.seats) if rank in plan.ranks_at(index))
