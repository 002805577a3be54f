"""The contents of the rendezvous store at one moment, and what follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from perdure.daemon.rendezvous.records import Holding, HostInfo, Loss, Member, Plan, Report, Rollback, Terms
from perdure.state.snapshots.records import SnapshotId


@dataclass(frozen=True)
class View:
    """An immutable copy of the plan and the members. Every property is a pure function of those."""

    plan: Plan
    members: Mapping[str, Member]  # those with a lease, oldest first
    terms: Terms

    @cached_property
    def nodes(self) -> dict[str, HostInfo]:
        return {node.id: node for node in self.plan.nodes}

    @cached_property
    def current(self) -> dict[str, Member]:
        """The members that have seen the plan."""
        return {id: member for id, member in self.members.items() if member.generation == self.plan.generation}

    @cached_property
    def lost(self) -> dict[str, Loss]:
        """The nodes that count as lost, and how each was lost.

        When hosts report each other as lost, the one that has lost the most peers is taken to be the one that is cut
        off.
        """
        accusers = [(id, member.losses) for id, member in self.current.items() if member.losses]
        lost: dict[str, Loss] = {}
        for accuser, losses in sorted(accusers, key=lambda entry: (entry[0] not in self.nodes, len(entry[1]))):
            for id, loss in losses.items() if accuser not in lost else ():
                # If a joining host cannot reach a node that has a lease, its own network is the likelier fault.
                credible = accuser in self.nodes or id not in self.members or loss not in ("absent", "silent")
                if credible and id in self.nodes:
                    lost.setdefault(id, loss)
        return lost

    @cached_property
    def reports(self) -> dict[str, Report]:
        """How each node's workers ended. A node that finished and then exited counts as finished."""
        posted = {id: member.report for id, member in self.current.items() if member.report and id in self.nodes}
        return {id: Report("finished") for id, loss in self.lost.items() if loss == "finished"} | posted

    @cached_property
    def ready(self) -> dict[str, Member]:
        """The members that are waiting for a plan, nodes first and in rank order. The first makes the next plan."""
        ready = {id: member for id, member in self.current.items() if member.ready and id not in self.lost}
        return {id: ready[id] for id in self.nodes if id in ready} | ready

    @property
    def spares(self) -> int:
        return sum(id not in self.nodes and self.stays(id) for id in self.members)

    @property
    def participants(self) -> list[Member]:
        """The nodes of the current plan that are ready for the next."""
        return [member for id, member in self.ready.items() if id in self.nodes]

    @property
    def holdings(self) -> dict[str, list[Holding]]:
        """The valid snapshots on each ready node. Any other host's are from a history that the job has not kept."""
        ready = {member.host_info.id: member.ready for member in self.participants if member.ready}
        invalidations = {each.invalidation for each in ready.values() if each.invalidation}
        first_generation = self.plan.rollback.generation if self.plan.rollback else 0

        def is_valid(id: SnapshotId) -> bool:
            return id.generation >= first_generation and not any(bad.covers(id) for bad in invalidations)

        return {id: [held for held in each.holdings if is_valid(held.label.id)] for id, each in ready.items()}

    @cached_property
    def is_to_stop(self) -> bool:
        """Whether any host has been given `perdure stop`."""
        return any(member.stops_the_job for member in self.current.values())

    @cached_property
    def rollback(self) -> Rollback | None:
        """The roll-back that the next plan is to carry out, if any."""
        return next((member.rollback for member in self.current.values() if member.rollback), None)

    @cached_property
    def next_positions(self) -> list[HostInfo | None]:
        """The next plan's nodes by position, with None where a host has gone and none has replaced it."""
        surplus = {host.id for host in self.surplus}
        return [host if host and host.id not in surplus else None for host in self._candidates]

    @cached_property
    def surplus(self) -> list[HostInfo]:
        """The hosts that the next plan leaves out only for --nnodes-multiple. Joining hosts go before nodes do."""
        hosts = sorted(filter(None, self._candidates), key=lambda it: (it.id not in self.nodes, it.node_rank or 0))
        return hosts[self.terms.usable(len(hosts)) :]

    @property
    def hosts_awaited(self) -> int:
        """How many more hosts must come before the surplus ones can take part. 0 if there are none."""
        return -len(self.surplus) % self.terms.multiple

    @property
    def displaced(self) -> list[HostInfo]:
        """The nodes that are willing to stay, but that the next plan would leave out as excluded or slow."""
        candidates = set(self._candidates)
        return [node for node in self.plan.nodes if self.stays(node.id) and node not in candidates]

    @cached_property
    def _candidates(self) -> list[HostInfo | None]:
        """`next_positions`, with the surplus hosts still in it.

        An excluded host is left out if the job still has its minimum of hosts without it, and a slow host only if a
        spare takes its place.
        """
        left_out: set[str] = set()
        positions, excluded = self._positions(left_out), self.plan.excluded
        for id in [*excluded, *(id for id, member in self.current.items() if member.slow)]:
            usable = self.terms.usable(_hosts(positions))
            needed = min(usable, self.terms.min_hosts) if id in excluded else usable
            if _hosts(without := self._positions(left_out | {id})) >= needed:
                positions, left_out = without, left_out | {id}
        return positions

    def excluding(self, hosts: list[str]) -> "View":
        """This view as it would be if the plan excluded `hosts`."""
        return View(replace(self.plan, excluded=hosts), self.members, self.terms)

    def after(self, rollback: Rollback | None) -> "View":
        """This view as it would be if `rollback` had been carried out."""
        return View(replace(self.plan, rollback=rollback), self.members, self.terms)

    def stays(self, id: str) -> bool:
        """Whether the host is neither lost, leaving nor barred."""
        member = self.members.get(id)
        return id not in self.lost and not (member and (member.leaving or member.barred))

    def _positions(self, left_out: set[str]) -> list[HostInfo | None]:
        """Keep each remaining node in its position. Ready spares fill the gaps first, and then go at the end."""
        positions = [node if self.stays(node.id) and node.id not in left_out else None for node in self.plan.nodes]
        for index in self.plan.vacant:
            positions.insert(index, None)
        node_ranks = {node.node_rank for node in positions if node}
        gaps = [index for index, node in enumerate(positions) if node is None][::-1]
        for id, member in self.ready.items():
            node = member.host_info
            rank_taken = node.node_rank is not None and node.node_rank in node_ranks
            if id in self.nodes or id in left_out or not self.stays(id) or rank_taken:
                continue
            if gaps:
                positions[gaps.pop()] = node
            elif len(positions) < self.terms.max_hosts:
                positions.append(node)
            node_ranks.add(node.node_rank)
        return positions

    @cached_property
    def next_nodes(self) -> list[HostInfo]:
        return sorted(filter(None, self.next_positions), key=lambda node: node.node_rank or 0)

    @cached_property
    def broken(self) -> bool:
        """Whether the generation cannot go on, because a node was lost or its workers ended without agreement."""
        failed = any(report.outcome not in ("finished", "paused") for report in self.reports.values())
        return failed or any(loss != "finished" for loss in self.lost.values())

    @cached_property
    def wants_to_grow(self) -> bool:
        """Whether to regroup, to add a host or absent ranks, or to take out a slow, failing or barred host."""
        unwanted = self.plan.excluded or any(member.slow for member in self.current.values())
        joining = len(self.next_nodes) > len(self.nodes) or any(member.joining for member in self.current.values())
        barred = any(member.barred for id, member in self.current.items() if id in self.nodes)
        return (joining or barred or bool(unwanted and self.displaced)) and not self.reports

    @property
    def has_leaving_nodes(self) -> bool:
        return any(member.leaving for id, member in self.members.items() if id in self.nodes)

    @property
    def hung(self) -> bool:
        return any(report.hang for report in self.reports.values())

    @property
    def all_fetched(self) -> bool:
        """Whether every node and leaver has fetched what the plan asks of it, or is gone."""
        busy = (node.id for node in self.plan.nodes + self.plan.leavers if node.id not in self.lost)
        return not any(id in self.members and not (id in self.current and self.current[id].fetched) for id in busy)

    @property
    def is_training(self) -> bool:
        """Whether the generation is running, with no failure so far."""
        return self.plan.running and not self.broken and not self.nodes.keys() <= self.ready.keys()

    def is_due(self, last_call_over: bool) -> bool:
        """Whether it is time for the next plan. `last_call_over`: no host has arrived for last_call_timeout."""
        if any(id not in self.ready and id not in self.lost for id in self.nodes):
            return False
        hosts = len(self.next_nodes)
        if self.finished or self.is_to_stop or self.rollback:
            return True
        if hosts < self.terms.min_hosts:
            changed = self.plan.running or self.lost or not all(map(self.stays, self.nodes))
            return bool(self.participants and changed)
        if not any(self.holdings.values()) and self._someone_is_leaving():
            return False  # it may be writing the checkpoint that the job should resume from
        return bool(self.participants) or hosts == self.terms.max_hosts or last_call_over

    @property
    def finished(self) -> bool:
        """Whether the script has finished on every node."""
        outcomes = [report.outcome for report in self.reports.values()]
        # A spare gets heartbeats from one node only. If all nodes exited while the store was unreachable, that node's
        # exit status counts for the rest.
        unheard = 0 if self.participants else list(self.lost.values()).count("absent")
        return "finished" in outcomes and outcomes.count("finished") + unheard == len(self.nodes)

    def _someone_is_leaving(self) -> bool:
        # A plan that ends the job sends all of its leavers away. Those of any other may have stayed, as spares.
        leavers = {node.id for node in self.plan.leavers if self.plan.end} - set(self.plan.excluded)
        return any(id in leavers or (member.leaving and id not in self.nodes) for id, member in self.members.items())


def _hosts(positions: list[HostInfo | None]) -> int:
    return sum(node is not None for node in positions)
