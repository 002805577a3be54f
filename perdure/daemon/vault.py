"""The job's state as one daemon holds it from one generation to the next."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from perdure.daemon.rendezvous.records import Duty, Holding, Plan
from perdure.events import Emit, Tier
from perdure.protocol import Backlog, Welcome
from perdure.run_dir import RunDir
from perdure.state.checkpoints import Checkpoints
from perdure.state.keeper import Keeper, Snapshot
from perdure.state.manifest import Checkpoint
from perdure.state.scribe import Scribe
from perdure.state.settings import StateSettings
from perdure.state.snapshot import Doubt, Files, Part, Share, SnapshotId, Source

_CONFIRMATION_TIMEOUT = 30.0


class Vault:
    """Its own ranks' snapshots lie in their slots. What came from other hosts lies beside them, as *copies*."""

    def __init__(
        self,
        run_dir: RunDir,
        checkpoints: Checkpoints,
        ranks: int,
        settings: StateSettings,
        emit: Emit,
        is_current: Callable[[], Coroutine[Any, Any, bool]],
    ) -> None:
        self.on_release: Callable[[int, int], None] = lambda local_rank, slot: None
        self.on_backlog: Callable[[Backlog], None] = lambda backlog: None
        self.backlog = Backlog()
        self.doubt: Doubt | None = None
        self._run_dir = run_dir
        self._cadence = settings.cadence
        self._is_current = is_current
        self._loop = asyncio.get_running_loop()
        self._keeper = Keeper(ranks, emit)
        self._checkpoints = checkpoints
        note_backlog = partial(self._on_the_loop, self._note_backlog)
        self._scribe = Scribe(checkpoints, settings.retention, emit, is_current=self._confirm, on_change=note_backlog)
        self._copies: dict[SnapshotId, Files] = {}
        self._parts: dict[int, Part] = {}  # this host's, by generation
        self._plan = Plan()
        self._checkpoint: Checkpoint | None = None
        self._anchors: list[SnapshotId] = []  # the anchor, and the next if there is one
        self._on_record = False
        self._last_checkpoint: tuple[int, float] | None = None

    async def flaws(self, id: SnapshotId) -> dict[int, str]:
        """For each local rank whose share has weights that are not finite, the key of one."""
        snapshot = self._keeper.snapshots[id]
        keys = await asyncio.gather(*(asyncio.to_thread(snapshot.flaw, rank) for rank in range(len(snapshot.slots))))
        return {local_rank: key for local_rank, key in enumerate(keys) if key}

    def distrust_after(self, step: int) -> None:
        self.doubt = Doubt(self._plan.generation, min(step, self.doubt.good_until) if self.doubt else step)
        self._keeper.distrust(self.doubt)

    async def holdings(self) -> list[Holding]:
        """Without any that has bad weights. Those do not heal, so what precedes a sound snapshot is sound."""
        while (newest := self._keeper.newest) and await self.flaws(newest.files.id):
            newest.wanted = False
        own = self._keeper.snapshots
        return [
            Holding(files.label, bool(files.replicated), sorted(files.own), self._duty(own.get(id)))
            for id in sorted({*own, *self._copies})
            if (files := self.files(id))
        ]

    def has_taken(self, id: SnapshotId) -> bool:
        return id in self._keeper.snapshots

    def own_files(self, id: SnapshotId) -> Files:
        return self._keeper.snapshots[id].files

    def files(self, id: SnapshotId) -> Files | None:
        own, copy = self._keeper.snapshots.get(id), self._copies.get(id)
        return (own.files.joined(copy) if copy else own.files) if own else copy

    def origin_file(self, number: int) -> int | None:
        """By its number in the `Source`, if it is on this host."""
        files = self.files(self._plan.origin.id) if self._plan.origin else None
        if files and number >= files.label.world_size:
            return files.replicated[number - files.label.world_size]
        return files.own.get(number) if files else None

    def make_room_for(self, id: SnapshotId) -> None:
        """A peer sends a snapshot only once the one before is the anchor, so no older one is needed."""
        anchor = max((known for known in self._copies if known < id), default=None)
        self._copies = {known: files for known, files in self._copies.items() if known in (anchor, id)}

    def accept(self, files: Files) -> None:
        known = self._copies.get(files.id)
        self._copies[files.id] = known.joined(files) if known else files

    def keep_only(self, id: SnapshotId | None) -> None:
        self._keeper.keep_only(id)
        self._copies = {id: self._copies[id]} if id in self._copies else {}

    async def begin(self, plan: Plan, seat: int) -> None:
        """Get ready for a generation. Raises Damaged if it starts from a checkpoint that this host cannot see."""
        origin = plan.origin
        self._plan, self._on_record, self._checkpoint, self.doubt = plan, False, None, None
        self.keep_only(origin.id if origin and origin.holders else None)
        self._keeper.seat(plan.ranks_at(seat).start)
        self._parts = {
            number: part for number, part in self._parts.items() if origin and number == origin.id.generation
        }
        self._parts[plan.generation] = Part(seat, len(plan.seats))
        self._anchors = [origin.id] if origin else []
        if not self._last_checkpoint or self._last_checkpoint[0] > plan.step:
            self._last_checkpoint = plan.step, time.monotonic()
        if origin and not origin.holders:
            self._checkpoint = await asyncio.to_thread(self._checkpoints.open, origin.id)

    def welcome(self, local_rank: int, rank: int, watched: bool) -> tuple[Welcome, list[int]]:
        """What a new worker needs to go on from the plan's origin, and the descriptors to send with it."""
        assert self._last_checkpoint
        plan, (checkpoint_step, checkpoint_time) = self._plan, self._last_checkpoint
        source = self._source(rank)
        in_slots = self._keeper.snapshots.get(source.id) if source and plan.origin else None
        welcome = Welcome(
            run_id=plan.run_id,
            run_dir=os.fsencode(self._run_dir.path),
            generation=plan.generation,
            cadence=self._cadence,
            slice_index=local_rank,
            slice_count=len(self._keeper.slots),
            source=source,
            checkpoint_step=checkpoint_step,
            checkpoint_age=time.monotonic() - checkpoint_time,
            held_slots=sorted(self._keeper.held_slots(local_rank)),
            restored_slot=in_slots.slots[local_rank] if in_slots else None,
            has_peers=len(plan.seats) > 1,
            start=None if source else plan.start,
            checks=plan.checks,
            watched=watched,
        )
        return welcome, [file for slot in self._keeper.slots[local_rank] for file in slot]

    def commit_to_plan(self) -> None:
        """Call this once the origin has proved to fit the script: a refused launch must leave no mark."""
        if not self._on_record:
            self._on_record = True
            with suppress(OSError):  # only a later "what has changed" depends on it
                self._run_dir.remember_launch()
            if self._plan.shared:
                origin = self._plan.origin
                self._scribe.record_lineage(self._plan.generation, origin.id if origin else None)

    def overwrite(self, local_rank: int, slot: int) -> None:
        self._keeper.overwrite(local_rank, slot)

    def record(self, local_rank: int, share: Share) -> None:
        if not (snapshot := self._keeper.record(local_rank, share)):
            return
        if len(self._plan.seats) == 1:
            self._copies, self._anchors = {}, []
        if share.durable and (duty := self._duty(snapshot)):
            self.commit_to_plan()
            self._last_checkpoint = snapshot.files.id.step, time.monotonic()
            if self._plan.shared:
                self.save(snapshot.files.id, duty)
            else:
                self._release(snapshot)

    def still_to_store(self) -> set[int]:
        return self._keeper.still_to_store()

    def copying(self, id: SnapshotId) -> None:
        """The ranks ask for a copy only once the last is the anchor."""
        self._anchors = [*self._anchors[-1:], id]

    def save(self, id: SnapshotId, duty: Duty) -> None:
        """Start on this host's part of a checkpoint, unless it has."""
        own, files = self._keeper.snapshots.get(id), self.files(id)
        if own and own.write and duty == self._duty(own):
            return
        if files and files.replicated and files.own.keys() >= set(duty.ranks):
            anchor = self._anchors[0] if self._anchors else None
            write = self._scribe.write(files.only(duty.ranks, replicated=True), duty.part, anchor)
            if own:
                own.write = write
                self._when_done(write, lambda: self._release(own))

    def save_without_a_plan(self) -> SnapshotId | None:
        """Write all that might complete a checkpoint, as the other hosts do, and the previous seat's part too."""
        snapshots = self._keeper.snapshots if self._plan.shared else {}
        for id, snapshot in reversed(snapshots.items()):
            if (duty := self._duty(snapshot)) and (not self._anchors or id >= self._anchors[0]):
                self.save(id, duty)
                if id.generation == self._plan.generation and (copy := self._copies.get(id)):
                    part = Part((duty.part.index - 1) % duty.part.count, duty.part.count)
                    self.save(id, Duty(part, sorted(copy.own)))
        return max(snapshots, default=None)

    def finish(self, id: SnapshotId, late_names: Sequence[str], done: Callable[[], None]) -> Future[bool]:
        """Whether the checkpoint is committed once this host's writes have ended."""
        finished = self._scribe.finish(id, late_names)
        self._when_done(finished, done)
        return finished

    def _source(self, rank: int) -> Source | None:
        plan = self._plan
        if self._checkpoint:
            return self._checkpoint.source
        if not plan.origin or not (files := self.files(plan.origin.id)):
            return plan.start.whole if plan.start else None
        size, own = files.label.world_size, self._keeper.snapshots.get(files.id)
        needed = range(size) if plan.reshards else [rank if rank < size else 0]
        tier: Tier = "memory" if own and own.files.own.keys() >= set(needed) else "peers"
        return Source(files.id, tier, size, len(files.replicated))

    def _note_backlog(self) -> None:
        if (backlog := Backlog(self._scribe.busy, self._scribe.idle)) != self.backlog:
            self.backlog = backlog
            self.on_backlog(backlog)

    def _duty(self, snapshot: Snapshot | None) -> Duty | None:
        return Duty(self._parts[snapshot.files.id.generation], sorted(snapshot.files.own)) if snapshot else None

    def _release(self, snapshot: Snapshot) -> None:
        self._note_backlog()  # first, or a rank would take its slot's release for the end of the writing
        for local_rank, slot in enumerate(snapshot.slots):
            if slot not in self._keeper.held_slots(local_rank):
                self.on_release(local_rank, slot)

    def _confirm(self) -> bool:
        """On the scribe's thread, before it deletes anything."""
        with suppress(RuntimeError, TimeoutError):
            return asyncio.run_coroutine_threadsafe(self._is_current(), self._loop).result(_CONFIRMATION_TIMEOUT)
        return False

    def _when_done(self, write: Future[Any], callback: Callable[[], None]) -> None:
        write.add_done_callback(lambda _: self._on_the_loop(callback))

    def _on_the_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the daemon gave up waiting, and its loop is closed
            self._loop.call_soon_threadsafe(callback)
