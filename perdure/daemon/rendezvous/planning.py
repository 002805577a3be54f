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
from perdure.state.snapshot import SnapshotId, Start


class Archive(Protocol):
    """The run directory, as the planner sees it. No recovery from memory asks it anything."""

    run_id: str

    def next_generation(self) -> int: ...

    def newest(self, patient: bool) -> SnapshotId | Start | None:
        """The newest good checkpoint, or else what the run was told to start from."""

    def is_shared_with(self, hosts: Sequence[str]) -> bool: ...


def next_plan(view: View, archive: Archive, max_restarts: int | None) -> Plan:
    """Call this when the view `is_due`."""
    plan = Plan(view.plan.generation + 1)
    try:
        plan = _judge(view, max_restarts) if _continues(view) else _begin(view, archive)
        return _seated(plan, view, archive)
    except UsageError as refusal:
        return replace(plan, leavers=[member.card for member in view.veterans], end=End("refused", str(refusal)))


def _seated(plan: Plan, view: View, archive: Archive) -> Plan:
    seats = [] if plan.end else _without_loss(view)
    seated = {card.id for card in seats}
    # A host that joins a group with shared storage has checked that for itself.
    if seated and seated != view.seats.keys() and not (plan.shared and view.veterans):
        plan = replace(plan, shared=archive.is_shared_with(sorted(seated)))
    plan = replace(plan, seats=seats, leavers=[member.card for member in view.veterans if member.card.id not in seated])
    return _standing_still(plan, view) if len(seats) < view.terms.min_hosts else _running(plan, view, archive)


def _without_loss(view: View) -> list[Card]:
    """Newcomers wait for the next snapshot if with them the job would need a rank's state that is gone."""
    seats, last = view.next_seats, view.plan.origin
    stayers = [card for card in seats if card.id in view.seats]

    def keeps_up(cards: list[Card]) -> bool:
        origin = origins.newest_in_memory(view.holdings, sum(card.ranks for card in cards))
        return origin is not None and (last is None or origin.id >= last.id)

    return stayers if len(stayers) >= view.terms.min_hosts and not keeps_up(seats) and keeps_up(stayers) else seats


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
    reached = max((report.step for report in reports if report.step is not None), default=None)
    plan = Plan(last.generation + 1, run_id=last.run_id, shared=last.shared, history=last.history, step_reached=reached)
    if view.finished:
        names = sorted({name for report in reports for name in report.late_names})
        return replace(plan, end=End("finished", ""), late_names=names)
    if not last.running or not (failure := verdict(view)):
        return plan
    kept = max((holding.label.id.step for held in view.holdings.values() for holding in held), default=last.step)
    history = last.history.after_failure(kept)
    end = decide(history, failure, max_restarts)
    host = _host_of(last, failure.rank).name
    event = WorkerFailed(failure.rank, host, failure.cause, failure.summary(host, reached), failure.traceback)
    history = history if end else history.after_restart()
    return replace(plan, history=history, failure=event, end=end)


def _running(plan: Plan, view: View, archive: Archive) -> Plan:
    first = view.ready[plan.seats[0].id].ready
    assert first
    plan = replace(plan, running=True, store_port=first.store_port)
    if not (origin := origins.newest_in_memory(view.holdings, plan.world_size)):
        past = archive.newest(patient=_continues(view))
        return replace(plan, origin=Origin(past)) if isinstance(past, SnapshotId) else replace(plan, start=past)
    # Hosts that are told to leave are often only the first of all.
    plan = replace(plan, origin=origin, writers=origins.original_writers(origin) if plan.leavers else {})
    return replace(plan, heirs=origins.heirs(origin, [card.id for card in plan.seats])) if plan.reshards else plan


def _standing_still(plan: Plan, view: View) -> Plan:
    """Whether the job ends or waits, its newest state is made durable first."""
    if not plan.end:
        plan = replace(plan, vacant=[index for index, card in enumerate(view.next_row) if card is None])
    if origin := origins.newest_in_memory(view.holdings, None):
        heirs = origins.heirs(origin, [card.id for card in plan.seats])
        return replace(plan, origin=origin, writers=origins.writers(origin), heirs=heirs)
    last = view.plan.origin
    return replace(plan, origin=Origin(last.id) if last and (plan.step_reached or 0) <= last.id.step else None)


def _host_of(plan: Plan, rank: int) -> Card:
    return next(card for index, card in enumerate(plan.seats) if rank in plan.ranks_at(index))
