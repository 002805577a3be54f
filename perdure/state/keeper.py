"""The owner of snapshot memory: the daemon, or each rank itself when there is no daemon."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from perdure.events import CheckpointFailed, CheckpointWritten, Emit, SnapshotTaken, printable
from perdure.state.checkpoints import Checkpoint, Checkpoints
from perdure.state.manifest import Damaged
from perdure.state.snapshot import SLOTS, Share, Slot, SnapshotId, Source

WRITE_TIMEOUT = 600.0  # the longest that anything waits for a checkpoint


class Snapshot(NamedTuple):
    id: SnapshotId
    slots: dict[int, int]  # by rank
    names: tuple[str, ...] = ()


class Write(NamedTuple):
    snapshot: Snapshot
    done: Future[bool]  # whether it succeeded


class Keeper:
    """Knows which snapshot is the newest whole one, and writes checkpoints from slots on a thread of its own.

    The slots are memfds: they outlive a worker, have no name to leak, and need no room in /dev/shm.
    `emit` is also called from the writing thread.
    """

    def __init__(
        self,
        ranks: Iterable[int],
        world_size: int,
        checkpoints: Checkpoints,
        resumed_from: SnapshotId | None,
        emit: Emit,
    ) -> None:
        self.slots = {rank: [_new_slot(rank) for _ in range(SLOTS)] for rank in ranks}
        self.newest: Snapshot | None = None
        self._world_size = world_size
        self._checkpoints = checkpoints
        self._resumed_from = resumed_from
        self._emit = emit
        self._shares: dict[SnapshotId, dict[int, Share]] = {}
        self._writes: list[Write] = []
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Not an executor: its thread is joined at exit, and a dead disk would then hold the process forever.
        threading.Thread(target=self._work, name="perdure-checkpoints", daemon=True).start()

    def record(self, rank: int, share: Share) -> Write | None:
        """Note one rank's share. If it completes a snapshot that is to be durable, start writing that."""
        shares = self._shares.setdefault(share.id, {})
        shares[rank] = share
        if len(shares) < len(self.slots):
            return None
        self._shares = {id: others for id, others in self._shares.items() if id > share.id}
        self.newest = Snapshot(share.id, {rank: shares[rank].slot for rank in self.slots}, share.names)
        size = sum(os.fstat(file).st_size for slot in self._files(self.newest).values() for file in slot)
        self._emit(SnapshotTaken(share.id.step, size, max(share.stall for share in shares.values())))
        return self._write(self.newest) if share.durable else None

    def unfinished_writes(self) -> list[Write]:
        self._writes = [write for write in self._writes if not write.done.done()]
        return self._writes

    def held_slots(self, rank: int) -> set[int]:
        return {write.snapshot.slots[rank] for write in self.unfinished_writes() if write.snapshot.slots}

    def source(self, rank: int) -> tuple[Source, list[int]] | None:
        """The newest snapshot for `rank` to restore, and its descriptors: the rank's own file, then the slices."""
        if self.newest is None:
            return None
        files = self._files(self.newest)
        source = Source(self.newest.id, "memory", self._world_size, b"", [b""] * len(files))
        return source, [files[rank].own, *(slot.replicated for slot in files.values())]

    def save_newest(self, names: Sequence[str] = ()) -> Write | None:
        """Make the newest snapshot durable, if it is not yet. No rank may be writing to its slots any more."""
        if self.newest:
            return self._write(self.newest, names)
        return self._write(Snapshot(self._resumed_from, {}), names) if self._resumed_from else None

    def _files(self, snapshot: Snapshot) -> dict[int, Slot]:
        return {rank: self.slots[rank][slot] for rank, slot in snapshot.slots.items()}

    def _write(self, snapshot: Snapshot, late_names: Sequence[str] = ()) -> Write:
        write = Write(snapshot, Future())
        self._writes.append(write)
        self._tasks.put(lambda: write.done.set_result(self._write_now(snapshot, late_names)))
        return write

    def _write_now(self, snapshot: Snapshot, late_names: Sequence[str]) -> bool:
        id, started = snapshot.id, time.monotonic()
        checkpoint: Checkpoint | None = None
        try:
            if not self._checkpoints.is_committed(id):
                names = {*snapshot.names, *late_names}
                checkpoint = self._checkpoints.write(id, self._files(snapshot), self._world_size, sorted(names))
            elif late_names:
                checkpoint = self._checkpoints.add_names(id, late_names)
        except (OSError, Damaged) as error:
            self._emit(CheckpointFailed(id.step, printable(str(error))))
            return False
        if checkpoint:
            folder, manifest = checkpoint
            size = sum(file.size for file in manifest.replicated + manifest.ranks)
            seconds = time.monotonic() - started
            self._emit(CheckpointWritten(id.step, printable(str(folder)), manifest.names, size, seconds))
        return True

    def _work(self) -> None:
        while True:
            self._tasks.get()()


def _new_slot(rank: int) -> Slot:
    return Slot(os.memfd_create(f"perdure-replicated-{rank}"), os.memfd_create(f"perdure-rank-{rank}"))
