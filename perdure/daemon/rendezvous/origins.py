"""Which state in the hosts' memories to go on from, and who writes which part of it."""

from collections.abc import Iterable, Mapping, Sequence

from perdure.daemon.rendezvous.records import Duty, Holding, Origin, Plan
from perdure.state.snapshot import Part, SnapshotId


def newest_in_memory(holdings: Mapping[str, Sequence[Holding]], world_size: int | None) -> Origin | None:
    """The newest snapshot that a group of `world_size` can restore or, with None, of which nothing is missing."""
    by_id: dict[SnapshotId, dict[str, Holding]] = {}
    for host, held in holdings.items():
        for holding in held:
            by_id.setdefault(holding.label.id, {})[host] = holding
    for id, holders in sorted(by_id.items(), key=lambda entry: entry[0], reverse=True):
        label = Origin(id, holders).label
        needed = range(label.world_size if label.sharded or not world_size else min(label.world_size, world_size))
        if any(holding.replicated for holding in holders.values()) and _ranks(holders.values()).issuperset(needed):
            return Origin(id, holders)
    return None


def original_writers(origin: Origin) -> dict[str, Duty]:
    """The hosts that took the snapshot, if all are still here. They need nothing from each other."""
    duties = {host: holding.duty for host, holding in origin.holders.items() if holding.duty}
    return duties if all(duty.part.count == len(duties) for duty in duties.values()) else {}


def writers(origin: Origin) -> dict[str, Duty]:
    if original := original_writers(origin):
        return original
    ranks: dict[str, list[int]] = {}
    for rank in sorted(_ranks(origin.holders.values())):
        ranks.setdefault(holder_of(origin, rank), []).append(rank)
    return {host: Duty(Part(index, len(ranks)), ranks[host]) for index, host in enumerate(ranks)}


def heirs(origin: Origin, stayers: Sequence[str]) -> dict[str, list[int]]:
    """Share out among the hosts that stay the ranks that none of them has."""
    kept = _ranks(origin.holders[host] for host in stayers if host in origin.holders)
    orphans = sorted(_ranks(origin.holders.values()) - kept)
    return {host: orphans[index :: len(stayers)] for index, host in enumerate(stayers) if orphans[index:]}


def holder_of(origin: Origin, rank: int) -> str:
    """The rank's own host if it is still here, which spreads the load."""
    hosts = {host: holding.duty for host, holding in origin.holders.items() if rank in holding.ranks}
    return next((host for host, duty in hosts.items() if duty and rank in duty.ranks), next(iter(hosts)))


def lender_of(plan: Plan, rank: int) -> str:
    """A seat that has the origin's `rank` once all have fetched their share. Leavers are gone by then."""
    assert plan.origin
    seated = {host: holding for host, holding in plan.origin.holders.items() if plan.index_of(host) is not None}
    if rank in _ranks(seated.values()):
        return holder_of(Origin(plan.origin.id, seated), rank)
    successors = {card.id: plan.ranks_at(index) for index, card in enumerate(plan.seats)}
    return next(host for host, ranks in (plan.heirs or successors).items() if rank in ranks)


def _ranks(holdings: Iterable[Holding]) -> set[int]:
    return {rank for holding in holdings for rank in holding.ranks}
