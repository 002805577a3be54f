"""The owner of snapshot memory: the daemon, or each rank itself when there is no daemon."""

import os
from concurrent.futures import Future
from dataclasses import dataclass, field

from perdure.events import Emit, SnapshotTaken
from perdure.state.finite import first_not_finite
from perdure.state.snapshot import SLOTS, Doubt, Files, Share, Slot, SnapshotId, Span


@dataclass
class Snapshot:
    files: Files
    slots: list[int]  # by local rank
    guarded: list[list[tuple[int, list[Span]]]]  # for each local rank, its files and the weights in them
    write: Future[None] | None = None  # of a checkpoint, for as long as that needs these slots
    wanted: bool = True
    _flaws: dict[int, str | None] = field(default_factory=dict)

    def flaw(self, local_rank: int) -> str | None:
        """The key of a weight in that rank's share that is not finite. The first call reads them all."""
        if local_rank not in self._flaws:
            found = (first_not_finite(file, spans) for file, spans in self.guarded[local_rank])
            self._flaws[local_rank] = next(filter(None, found), None)
        return self._flaws[local_rank]


class Keeper:
    """Knows which snapshots lie whole in the local ranks' slots.

    The slots are memfds: they outlive a worker, have no name to leak, and need no room in /dev/shm.
    """

    def __init__(self, ranks: int, emit: Emit) -> None:
        self.slots = [[_new_slot(rank) for _ in range(SLOTS)] for rank in range(ranks)]
        self._emit = emit
        self._first_rank = 0
        self._shares: dict[SnapshotId, dict[int, Share]] = {}
        self._snapshots: list[Snapshot] = []  # oldest first

    @property
    def snapshots(self) -> dict[SnapshotId, Snapshot]:
        return {snapshot.files.id: snapshot for snapshot in self._snapshots if snapshot.wanted}

    @property
    def newest(self) -> Snapshot | None:
        return next(reversed(self.snapshots.values()), None)

    def seat(self, first_rank: int) -> None:
        """Say where in the group the local ranks are from now on."""
        self._first_rank = first_rank
        self._shares.clear()

    def overwrite(self, local_rank: int, slot: int) -> None:
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.slots[local_rank] != slot]
        self._shares = {
            id: shares
            for id, shares in self._shares.items()
            if local_rank not in shares or shares[local_rank].slot != slot
        }

    def record(self, local_rank: int, share: Share) -> Snapshot | None:
        """Note one rank's share. Returns the snapshot, if that completes it."""
        id = share.label.id
        shares = self._shares.setdefault(id, {})
        shares[local_rank] = share
        if len(shares) < len(self.slots):
            return None
        del self._shares[id]
        numbers = [shares[rank].slot for rank in range(len(shares))]
        slots = [self.slots[rank][number] for rank, number in enumerate(numbers)]
        own = {rank: slot.own for rank, slot in enumerate(slots, self._first_rank)}
        label = max((share.label for share in shares.values()), key=lambda label: label.sharded)
        files = Files(label, [slot.replicated for slot in slots], own)
        guarded = [list(zip(slot, shares[rank].guarded, strict=False)) for rank, slot in enumerate(slots)]
        self._snapshots.append(Snapshot(files, numbers, guarded))
        self._emit(SnapshotTaken(id.step, files.size, max(share.stall for share in shares.values())))
        return self._snapshots[-1]

    def still_to_store(self) -> set[int]:
        """The local ranks that have yet to finish a snapshot which others have."""
        return {rank for shares in self._shares.values() for rank in range(len(self.slots)) if rank not in shares}

    def keep_only(self, id: SnapshotId | None) -> None:
        """The others are never restored again, but hold their slots while they are being written."""
        for snapshot in self._snapshots:
            snapshot.wanted &= snapshot.files.id == id

    def distrust(self, doubt: Doubt) -> None:
        for snapshot in self._snapshots:
            snapshot.wanted &= not doubt.covers(snapshot.files.id)

    def unfinished_writes(self) -> list[Future[None]]:
        return [snapshot.write for snapshot in self._snapshots if snapshot.write and not snapshot.write.done()]

    def held_slots(self, local_rank: int) -> set[int]:
        return {s.slots[local_rank] for s in self._snapshots if s.write and not s.write.done()}


def _new_slot(rank: int) -> Slot:
    return Slot(os.memfd_create(f"perdure-replicated-{rank}"), os.memfd_create(f"perdure-rank-{rank}"))
