"""What the board says at one moment, and what follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from perdure.daemon.rendezvous.records import Card, Holding, Loss, Member, Plan, Report, Terms


@dataclass(frozen=True)
class View:
    plan: Plan
    members: Mapping[str, Member]  # those with a lease, oldest first
    terms: Terms

    @cached_property
    def seats(self) -> dict[str, Card]:
        return {card.id: card for card in self.plan.seats}

    @cached_property
    def current(self) -> dict[str, Member]:
        """The members that have seen the plan."""
        return {id: member for id, member in self.members.items() if member.generation == self.plan.generation}

    @cached_property
    def lost(self) -> dict[str, Loss]:
        """When hosts accuse each other, the one that has lost the most peers is the one that is cut off."""
        accusers = [(id, member.losses) for id, member in self.current.items() if member.losses]
        lost: dict[str, Loss] = {}
        for accuser, losses in sorted(accusers, key=lambda entry: (entry[0] not in self.seats, len(entry[1]))):
            for id, loss in losses.items() if accuser not in lost else ():
                # A newcomer that cannot reach a seat says more about its own network than about the seat.
                credible = accuser in self.seats or id not in self.members or loss not in ("absent", "silent")
                if credible and id in self.seats:
                    lost.setdefault(id, loss)
        return lost

    @cached_property
    def reports(self) -> dict[str, Report]:
        posted = {id: member.report for id, member in self.current.items() if member.report and id in self.seats}
        return {id: Report("finished") for id, loss in self.lost.items() if loss == "finished"} | posted

    @cached_property
    def ready(self) -> dict[str, Member]:
        """Seats first, in their order. The first of all makes the next plan."""
        ready = {id: member for id, member in self.current.items() if member.ready and id not in self.lost}
        return {id: ready[id] for id in self.seats if id in ready} | ready

    @property
    def spares(self) -> int:
        return sum(id not in self.seats and not member.leaving for id, member in self.members.items())

    @property
    def veterans(self) -> list[Member]:
        return [member for id, member in self.ready.items() if id in self.seats]

    @property
    def holdings(self) -> dict[str, list[Holding]]:
        """Only seats count: any other host's memory is from a history that was not kept."""
        ready = {member.card.id: member.ready for member in self.veterans if member.ready}
        doubts = {each.doubt for each in ready.values() if each.doubt}
        return {
            id: [holding for holding in each.holdings if not any(doubt.covers(holding.label.id) for doubt in doubts)]
            for id, each in ready.items()
        }

    @cached_property
    def next_row(self) -> list[Card | None]:
        """The seats that the next plan would have, with None where a host has gone and none has come."""
        left_out: set[str] = set()
        row, benched = self._row(left_out), self.plan.benched
        for id in [*benched, *(id for id, member in self.current.items() if member.slow)]:
            needed = min(_hosts(row), self.terms.min_hosts) if id in benched else _hosts(row)
            if _hosts(without := self._row(left_out | {id})) >= needed:
                row, left_out = without, left_out | {id}
        return row

    @property
    def displaced(self) -> list[Card]:
        """The seats that the next plan would take from hosts that are willing to stay."""
        return [card for card in self.plan.seats if self._stays(card.id) and card not in self.next_row]

    def benching(self, hosts: list[str]) -> "View":
        return View(replace(self.plan, benched=hosts), self.members, self.terms)

    def _stays(self, id: str) -> bool:
        return id not in self.lost and not (id in self.members and self.members[id].leaving)

    def _row(self, left_out: set[str]) -> list[Card | None]:
        row = [card if self._stays(card.id) and card.id not in left_out else None for card in self.plan.seats]
        for index in self.plan.vacant:
            row.insert(index, None)
        node_ranks = {card.node_rank for card in row if card}
        for id, member in self.ready.items():
            card = member.card
            rank_taken = card.node_rank is not None and card.node_rank in node_ranks
            if id in self.seats or id in left_out or member.leaving or rank_taken:
                continue
            if None in row:
                row[row.index(None)] = card
            elif len(row) < self.terms.max_hosts:
                row.append(card)
            node_ranks.add(card.node_rank)
        return row

    @property
    def next_seats(self) -> list[Card]:
        return sorted(filter(None, self.next_row), key=lambda card: card.node_rank or 0)

    @cached_property
    def broken(self) -> bool:
        """Whether the generation cannot go on."""
        gave_out = any(report.outcome not in ("finished", "paused") for report in self.reports.values())
        return gave_out or any(loss != "finished" for loss in self.lost.values())

    @cached_property
    def wants_to_grow(self) -> bool:
        """Or to give a spare the seat of a host that is slow or keeps failing."""
        unwanted = self.plan.benched or any(member.slow for member in self.current.values())
        return (len(self.next_seats) > len(self.seats) or bool(unwanted and self.displaced)) and not self.reports

    @property
    def hung(self) -> bool:
        return any(report.hang for report in self.reports.values())

    @property
    def settled(self) -> bool:
        """Whether every host that the plan gives something to do has done it, or is gone."""
        busy = (card.id for card in self.plan.seats + self.plan.leavers if card.id not in self.lost)
        return not any(id in self.members and not (id in self.current and self.current[id].supplied) for id in busy)

    @property
    def at_work(self) -> bool:
        return self.plan.running and not self.broken and not self.seats.keys() <= self.ready.keys()

    def is_due(self, last_call_over: bool) -> bool:
        """Whether it is time for the next plan."""
        if any(id not in self.ready and id not in self.lost for id in self.seats):
            return False
        hosts = len(self.next_seats)
        if self.finished:
            return True
        if hosts < self.terms.min_hosts:
            changed = self.plan.running or self.lost or any(member.leaving for member in self.veterans)
            return bool(self.veterans and changed)
        if not any(self.holdings.values()) and self._someone_is_departing():
            return False  # it may be writing the checkpoint that the job should go on from
        return bool(self.veterans) or hosts == self.terms.max_hosts or last_call_over

    @property
    def finished(self) -> bool:
        outcomes = [report.outcome for report in self.reports.values()]
        # A spare hears one seat only. If all have gone while the board was away, that one speaks for the rest.
        unheard = 0 if self.veterans else list(self.lost.values()).count("absent")
        return "finished" in outcomes and outcomes.count("finished") + unheard == len(self.seats)

    def _someone_is_departing(self) -> bool:
        leavers = {card.id for card in self.plan.leavers} - set(self.plan.benched)
        return any(id in leavers or (member.leaving and id not in self.seats) for id, member in self.members.items())


def _hosts(row: list[Card | None]) -> int:
    return len(row) - row.count(None)
