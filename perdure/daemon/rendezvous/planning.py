"""Computes the next plan from a view of the rendezvous store. One host does so and all follow, so they agree."""

import logging
import secrets
from collections.abc import Collection, Sequence
from typing import Protocol

from msgspec.structs import replace

from perdure.daemon.rendezvous import origins
from perdure.daemon.rendezvous.failures import plan_after_end
from perdure.daemon.rendezvous.records import HostInfo, Origin, Plan, Rollback
from perdure.daemon.rendezvous.recovery import with_cohort
from perdure.daemon.rendezvous.view import View
from perdure.daemon.restart_policy import STOPPED_BY_COMMAND, End, Policy
from perdure.errors import UsageError
from perdure.monitoring.log_lines import some_hosts
from perdure.state.snapshots.records import SnapshotId, Start

_log = logging.getLogger(__name__)


class Storage(Protocol):
    """What planning needs from the run directory and the checkpoints. A recovery from memory never calls it.

    While the storage is failing, its methods raise TransientError.
    """

    @property
    def run_id(self) -> str: ...

    def begin(self, group: str, hosts: Collection[str]) -> int:
        """Claim the run's folders for `group`, made up of `hosts`. Return a generation number not yet used there."""

    def follow(self, plan: Plan) -> None:
        """Every host calls this with each plan that it acts on. It does not wait for the storage."""

    def newest(self, *, patient: bool, thorough: bool) -> SnapshotId | Start | None:
        """The newest good checkpoint, or else what the run was told to start from.

        With `patient`, every storage error counts as transient, because the job has already used this storage.
        With `thorough`, every byte is verified now, and not only by the rank that restores it.
        """

    def skipped_steps(self) -> list[tuple[int, int]]:
        """The ranges of steps whose batches are skipped, because of `perdure rollback --skip-batches`."""

    def roll_back(self, rollback: Rollback, /) -> None:
        """Record that the run goes on from the roll-back's target, which `newest` then returns."""

    def is_shared_with(self, hosts: Sequence[str]) -> bool:
        """Whether all of `hosts` see the same folders as this host."""


def next_plan(view: View, storage: Storage, policy: Policy) -> Plan:
    """Compute the plan that follows `view.plan`. Call it when `view.is_due`, and again after a TransientError."""
    _log.debug(
        "planning after generation %d: reports %s, lost %s, leaving %s, ready %s",
        view.plan.generation,
        {id: report.outcome for id, report in view.reports.items()},
        view.lost,
        [id for id, member in view.members.items() if member.leaving],
        list(view.ready),
    )
    plan = Plan(view.plan.generation + 1, group=view.plan.group or secrets.token_hex(8))
    try:
        if _continues(view):
            plan = replace(plan_after_end(view, policy), group=plan.group)
        else:
            plan = _begin(plan, view, storage, policy)
        if view.is_to_stop:
            plan = replace(plan, end=plan.end or STOPPED_BY_COMMAND)
        elif view.rollback and not plan.end:
            plan = _rolling_back(plan, replace(view.rollback, generation=plan.generation), storage)
        return _with_nodes(plan, view.excluding(plan.excluded).after(plan.rollback), storage)
    except UsageError as refusal:
        _log.debug("the plan refuses the run: %s", refusal)
        leavers = [member.host_info for member in view.participants]
        return replace(plan, leavers=leavers, end=End("refused", str(refusal)))


def _with_nodes(plan: Plan, view: View, storage: Storage) -> Plan:
    """Complete `plan` with its nodes and leavers, and with the state that it resumes from or saves."""
    nodes = [] if plan.end else _choose_nodes(view)
    ids = {node.id for node in nodes}
    # A host that joins a group with shared storage has checked that for itself.
    if ids and ids != view.nodes.keys() and not (plan.shared and view.participants):
        plan = replace(plan, shared=storage.is_shared_with(sorted(ids)))
    if slow := [node for node in view.displaced if node.id not in (*ids, *plan.excluded) and not plan.end]:
        _log.debug("replacing the slow hosts %s with spares", [node.id for node in slow])
        remedy = f"a spare takes the place of {', '.join(node.name for node in slow)}, which stays slow"
        plan = replace(plan, excluded=plan.excluded + [node.id for node in slow], remedy=plan.remedy or remedy)
    leavers = [member.host_info for member in view.participants if member.host_info.id not in ids]
    if idle := [node.name for node in leavers if nodes and view.stays(node.id) and node.id not in plan.excluded]:
        _log.debug("the healthy hosts %s become spares", idle)
        waits = "waits as a spare" if len(idle) == 1 else "wait as spares"
        remedy = f"{some_hosts(idle)} {waits}, since --nnodes-multiple is {view.terms.multiple}"
        plan = replace(plan, remedy="; ".join(filter(None, (plan.remedy, remedy))))
    plan = replace(plan, nodes=nodes, leavers=leavers)
    if len(nodes) < view.terms.min_hosts:
        return _not_running(plan, view)
    if plan.rolls_back:  # no survivor can go back that far
        return _running(replace(plan, cohort=plan.generation), view, storage)
    return with_cohort(plan, view, lambda plan: _running(plan, view, storage))


def _choose_nodes(view: View) -> list[HostInfo]:
    """The next plan's nodes.

    Joining hosts wait for the next snapshot if the larger group would need the state of a rank that was lost.
    """
    nodes, last = view.next_nodes, view.plan.origin
    staying = [node for node in nodes if node.id in view.nodes]
    del staying[view.terms.usable(len(staying)) :]

    def can_resume(group: list[HostInfo]) -> bool:
        origin = origins.newest_in_memory(view.holdings, sum(node.ranks for node in group))
        return origin is not None and (last is None or origin.id >= last.id)

    if len(staying) >= view.terms.min_hosts and not can_resume(nodes) and can_resume(staying):
        _log.debug("joining hosts wait for the next snapshot: with them, the job would need a lost rank's state")
        return staying
    return nodes


def _continues(view: View) -> bool:
    """Whether any host has seen the last plan in effect. If none has, this is a new launch."""
    return bool(view.participants) or any(loss != "absent" for loss in view.lost.values())


def _begin(plan: Plan, view: View, storage: Storage, policy: Policy) -> Plan:
    """Start a new launch: claim the run's folders, and number the generation after all that they hold."""
    _log.debug("no host has seen an earlier plan in effect, so this is a new launch")
    generation = max(plan.generation, storage.begin(plan.group, {*view.members, *view.nodes}))
    checks = replace(policy.checks, skipped_ranges=storage.skipped_steps())
    return replace(plan, generation=generation, launched_in=generation, run_id=storage.run_id, checks=checks)


def _rolling_back(plan: Plan, rollback: Rollback, storage: Storage) -> Plan:
    _log.debug("rolling back to %s", rollback.target.name)
    storage.roll_back(rollback)
    checks = replace(plan.checks, strict_until=-1, skipped=[], skipped_ranges=storage.skipped_steps())
    history = plan.history.after_rollback(rollback.target.step)
    return replace(plan, rollback=rollback, checks=checks, history=history, step_reached=None)


def _running(plan: Plan, view: View, storage: Storage) -> Plan:
    """Make `plan` run from the newest usable snapshot in memory, or else from the newest checkpoint."""
    first = view.ready[plan.nodes[0].id].ready
    assert first
    plan = replace(plan, running=True, store_port=first.store_port)
    if not (origin := origins.newest_in_memory(view.holdings, plan.snapshot_size)):
        _log.debug("no snapshot in memory serves %d ranks; looking for a checkpoint", plan.world_size)
        continues, last = _continues(view), view.plan.origin
        # The last generation may have ended because a rank found its checkpoint damaged.
        past = storage.newest(patient=continues, thorough=continues and bool(last and not last.holders))
        return replace(plan, origin=Origin(past)) if isinstance(past, SnapshotId) else replace(plan, start=past)
    # Leavers drop their snapshots, and in a preemption the rest often follow. So write a checkpoint too. That needs
    # every rank's state, which after the loss of a host may mean an older snapshot.
    if plan.leavers and (whole := origins.newest_in_memory(view.holdings, None)):
        origin, plan = whole, replace(plan, writers=origins.writers(whole))
    plan = replace(plan, origin=origin, fallback=origins.fallback(view.holdings, plan.nodes, origin))
    first_taken_over = 0 if plan.reshards else plan.snapshot_size  # lower ranks go to the hosts that now run them
    return replace(plan, takeovers=origins.takeovers(origin, [node.id for node in plan.nodes], first_taken_over))


def _not_running(plan: Plan, view: View) -> Plan:
    """Make `plan` end the job or wait for more hosts. Either way, the newest snapshot is written as a checkpoint."""
    _log.debug(
        "the plan does not run: %d of at least %d hosts, end %s", len(plan.nodes), view.terms.min_hosts, plan.end
    )
    if not plan.end:
        plan = replace(plan, vacant=[index for index, node in enumerate(view.next_positions) if node is None])
    if origin := origins.newest_in_memory(view.holdings, None):
        takeovers = origins.takeovers(origin, [node.id for node in plan.nodes])
        return replace(plan, origin=origin, writers=origins.writers(origin), takeovers=takeovers)
    if plan.rollback and plan.rolls_back:
        return replace(plan, origin=Origin(plan.rollback.target))
    last = view.plan.origin
    return replace(plan, origin=Origin(last.id) if last and (plan.step_reached or 0) <= last.id.step else None)
