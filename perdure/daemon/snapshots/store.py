"""The snapshots that this daemon holds. They outlive the workers, from one generation to the next."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from perdure.daemon.peers.messages import Transfer
from perdure.daemon.rendezvous import holdings
from perdure.daemon.rendezvous.records import Holding, Plan, WriteTask
from perdure.errors import ignoring
from perdure.events import Emit, Tier
from perdure.ipc.messages import Absence, Backlog, Welcome
from perdure.run.directory import RunDir
from perdure.state.checkpoints.directory import Checkpoints
from perdure.state.checkpoints.writer import CheckpointWriter
from perdure.state.format.layout import read_contents
from perdure.state.format.manifest import Checkpoint
from perdure.state.settings import StateSettings
from perdure.state.snapshots.records import Files, FrozenFiles, Invalidation, Share, SnapshotId, Source
from perdure.state.snapshots.slot_memory import SlotMemory

_log = logging.getLogger(__name__)

Result = TypeVar("Result")

_CONFIRMATION_TIMEOUT = 30.0


@dataclass(eq=False)
class SaveRequest:
    """A `perdure save` that is under way."""

    name: str | None
    taken: SnapshotId | None = None  # the snapshot that is being written for it


class SnapshotStore:
    """Does the I/O that goes with the slot table: checks snapshots, hands them out and writes checkpoints of them."""

    def __init__(
        self,
        run_dir: RunDir,
        checkpoints: Checkpoints,
        ranks: int,
        settings: StateSettings,
        emit: Emit,
        is_current: Callable[[], Coroutine[Any, Any, bool]],
    ) -> None:
        self.on_release: Callable[[SnapshotId], None] = lambda id: None
        self.on_backlog: Callable[[Backlog], None] = lambda backlog: None
        self.on_save_request: Callable[[SaveRequest], None] = lambda request: None
        self.save_requests: list[SaveRequest] = []
        self.backlog = Backlog()
        self.invalidation: Invalidation | None = None
        self._run_dir = run_dir
        self._cadence = settings.cadence
        self._settings = settings
        self._is_current = is_current
        self._loop = asyncio.get_running_loop()
        self._slot_memory = SlotMemory(ranks, emit)
        self.table = self._slot_memory.table
        self._checkpoints = checkpoints
        note_backlog = partial(self._on_the_loop, self._note_backlog)
        self._writer = CheckpointWriter(
            checkpoints, settings.retention, emit, is_current=self._confirm, on_change=note_backlog
        )
        self._begun: list[tuple[SnapshotId, WriteTask]] = []  # writes already started, so that none is repeated
        self._plan = Plan()
        self._checkpoint: Checkpoint | None = None
        self._committed = False
        self._last_checkpoint: tuple[int, float] | None = None

    async def non_finite_keys(self, id: SnapshotId) -> dict[int, str]:
        """For each local rank whose share of the snapshot holds NaN or Inf, the key of one such tensor."""
        keys = await self._check_shares(id, self._slot_memory.non_finite_key)
        return {local_rank: key for local_rank, key in keys.items() if key}

    def invalidate_after(self, step: int) -> None:
        """Never restore this generation's snapshots from after `step`."""
        _log.debug("invalidating the snapshots of generation %d after step %d", self._plan.generation, step)
        good_until = min(step, self.invalidation.good_until) if self.invalidation else step
        self.invalidation = Invalidation(self._plan.generation, good_until)
        self.table.invalidate(self.invalidation.covers)

    async def holdings(self) -> list[Holding]:
        """List this host's snapshots that hold no NaN or Inf. Such values persist, so only the newest need checking."""
        for entry in reversed(self.table.taken()):
            if all((await self._check_shares(entry.id, self._slot_memory.is_usable)).values()):
                break
            _log.debug("dropping %s, which failed its check", entry.id.name)
            self.table.invalidate(entry.id.__eq__)
        return holdings.offered(self.table)

    def files(self, id: SnapshotId) -> Files | None:
        return self.table.files(id)

    def origin_file(self, number: int) -> int | None:
        """The descriptor of the origin's file with this number in the `Source`, if it is on this host."""
        files = self.files(self._plan.origin.id) if self._plan.origin else None
        return files.numbered(number) if files else None

    def frozen_files(self) -> dict[str, int]:
        """All of this host's frozen files, by their contents."""
        held = filter(None, (self.files(entry.id) for entry in self.table.entries))
        return {read_contents(file): file for files in held for file in files.frozen}

    def make_room_for(self, transfer: Transfer) -> None:
        """Drop peers' copies that are older than the sender's stable snapshot."""
        self.table.stabilize(transfer.stable)

    def accept(self, files: Files) -> None:
        """Keep files that a peer has sent."""
        _log.debug("received ranks %s of %s from a peer", list(files.own), files.id)
        self.table.receive(files)

    def drop_all(self) -> None:
        _log.debug("dropping all snapshots")
        self.table.invalidate(lambda id: True)

    async def begin(self, plan: Plan, node_rank: int) -> None:
        """Get ready for a generation. Raises Damaged if it starts from a checkpoint that this host cannot see."""
        origin = plan.origin
        self._plan, self._committed, self._checkpoint, self.invalidation = plan, False, None, None
        holdings.adopt(self.table, plan, node_rank)
        if not self._last_checkpoint or self._last_checkpoint[0] > plan.step:
            self._last_checkpoint = plan.step, time.monotonic()
        if origin and not origin.holders:
            _log.debug("opening the checkpoint %s", origin.id.name)
            self._checkpoint = await asyncio.to_thread(self._checkpoints.open, origin.id)

    def welcome(self, local_rank: int, rank: int, watched: bool) -> tuple[Welcome, list[int]]:
        """What a new worker needs to resume from the plan's origin, and the descriptors to send with it."""
        assert self._last_checkpoint
        plan, (checkpoint_step, checkpoint_time) = self._plan, self._last_checkpoint
        source, present = self._source(rank), len(self.table.slots) - self.table.absent_rows
        _log.debug("rank %d restores from %s", rank, source and (source.id.name, source.tier))
        welcome = Welcome(
            run_id=plan.run_id,
            run_dir=os.fsencode(self._run_dir.path),
            generation=plan.generation,
            cadence=self._cadence,
            slice_index=local_rank,
            slice_count=present,
            source=source,
            checkpoint_step=checkpoint_step,
            checkpoint_age=time.monotonic() - checkpoint_time,
            table=self.table.row(local_rank),
            has_peers=len(plan.nodes) > 1,
            local_ranks=present,
            start=None if source else plan.start,
            checks=plan.checks,
            watched=watched,
            inexact_resume=self._settings.inexact_resume,
            apply_settings=self._settings.apply_settings,
            resumes_by_choice=plan.resumes_by_choice,
            store=(plan.nodes[0].address, plan.store_port),
            saved_rank=self._saved_rank(rank, source),
            absence=Absence(plan.absent, bool(plan.hostless), plan.carry_on, self._lost_ranks(source)),
        )
        return welcome, [file for slot in self.table.slots[local_rank] for file in slot]

    def standby_welcome(self, watched: bool) -> Welcome:
        """What a standby needs for the script's set-up. It gets no slots, and no state to resume from."""
        plan, run_dir = self._plan, os.fsencode(self._run_dir.path)
        welcome = Welcome(plan.run_id, run_dir, -1, self._cadence, 0, 1, None, 0, watched=watched, standby=True)
        return replace(
            welcome, inexact_resume=self._settings.inexact_resume, apply_settings=self._settings.apply_settings
        )

    def commit_to_plan(self) -> None:
        """Record this launch and this generation's lineage in the run's folders.

        Call it only once the origin has proved to fit the script, because a refused launch must leave no trace.
        """
        if not self._committed:
            self._committed = True
            _log.debug("recording the launch, and the lineage of generation %d", self._plan.generation)
            with ignoring(OSError):  # it only serves to tell a later launch what has changed
                self._run_dir.remember_launch()
            if self._plan.shared:
                origin = self._plan.origin
                self._writer.record_lineage(self._plan.generation, origin.id if origin else None)

    def record(self, local_rank: int, share: Share, frozen: FrozenFiles) -> None:
        """Note that a rank has stored its share. After the last local rank, start a checkpoint if one is due."""
        if not self.table.fill(share, local_rank, frozen):
            return
        self._slot_memory.announce(id := share.label.id)
        if share.durable and (write_task := holdings.own_write_task(self.table, id)):
            self.commit_to_plan()
            self._last_checkpoint = id.step, time.monotonic()
            for request in self.save_requests:
                if request.name in (None, *share.label.names):
                    request.taken = request.taken or id
            if self._plan.shared:
                self.save(id, write_task)
            else:
                self.on_release(id)

    def still_to_store(self) -> set[int]:
        """The local ranks that have not yet finished a snapshot that others have."""
        return self.table.behind()

    def save(self, id: SnapshotId, write_task: WriteTask) -> None:
        """Start writing this host's part of a checkpoint, unless that has begun or the host lacks the files."""
        table, files = self.table, self.files(id)
        if (id, write_task) in self._begun or not (
            files and files.replicated and files.own.keys() >= set(write_task.ranks)
        ):
            _log.debug("not writing %s of %s: it has begun, or files are missing here", write_task, id.name)
            return
        _log.debug("writing %s of the checkpoint %s", write_task, id.name)
        # Losing a host may still take the job back to the stable snapshot, so the checkpoint before that must stay.
        stable = table.stable or table.candidate if table.part.count > 1 else None
        write = self._writer.write(files.only(write_task.ranks, replicated=True), write_task.part, stable)
        self._begun = [begun for begun in self._begun if table.get(begun[0])] + [(id, write_task)]
        if table.own_files(id):
            table.hold(id)
            self._when_done(write, partial(self._release, id))

    def save_without_a_plan(self) -> SnapshotId | None:
        """Write every part that might complete a checkpoint, as the other hosts do. Return the newest snapshot's id."""
        write_tasks = list(holdings.write_tasks_without_a_plan(self.table)) if self._plan.shared else []
        for id, write_task in write_tasks:
            self.save(id, write_task)
        return max((id for id, _ in write_tasks), default=None)

    def finish(self, id: SnapshotId, late_names: Sequence[str], done: Callable[[], None]) -> Future[bool]:
        """A future that says whether the checkpoint is committed once this host's writes end. `done` is called then."""
        finished = self._writer.finish(id, late_names)
        self._when_done(finished, done)
        return finished

    def _source(self, rank: int) -> Source | None:
        """Where `rank` restores from: a checkpoint, this host's memory or peers. None if there is no state yet."""
        plan = self._plan
        if self._checkpoint:
            return self._checkpoint.source
        if not plan.origin or not (files := self.files(plan.origin.id)):
            return plan.start.whole if plan.start else None
        size, own = files.label.world_size, self.table.own_files(files.id)
        needed = range(size) if plan.reshards else [plan.saved_rank(rank) or 0]
        tier: Tier = "memory" if own and own.own.keys() >= set(needed) else "peers"
        return Source(files.id, tier, size, len(files.slices))

    def _saved_rank(self, rank: int, source: Source | None) -> int | None:
        if not source or not self._plan.in_place:
            return None
        return source.world_size if (number := self._plan.saved_rank(rank)) is None else number

    def _lost_ranks(self, source: Source | None) -> list[int]:
        """The origin's files of the ranks that have just become absent, as far as any host still has them."""
        plan = self._plan
        if not (source and plan.origin and plan.carry_on):
            return []
        held = {rank for holding in plan.origin.holders.values() for rank in holding.ranks}
        return [number for number in map(plan.saved_rank, plan.absent) if number is not None and number in held]

    def _note_backlog(self) -> None:
        if (backlog := Backlog(self._writer.busy, self._writer.idle)) != self.backlog:
            self.backlog = backlog
            self.on_backlog(backlog)

    async def _check_shares(self, id: SnapshotId, check: Callable[[int, Share], Result]) -> dict[int, Result]:
        """Run `check` on each local rank's share of the snapshot, each on a thread of its own."""
        shares = dict(entry.shares) if (entry := self.table.get(id)) else {}
        results = await asyncio.gather(*(asyncio.to_thread(check, *each) for each in shares.items()))
        return dict(zip(shares, results, strict=True))

    def _release(self, id: SnapshotId) -> None:
        self._note_backlog()  # first, or a rank would take its slot's release to mean that all writing is done
        if self.table.release(id):
            self.on_release(id)

    def _confirm(self) -> bool:
        """Whether this host is still in the current plan. The writer's thread asks before it deletes anything."""
        with ignoring(RuntimeError, TimeoutError):
            return asyncio.run_coroutine_threadsafe(self._is_current(), self._loop).result(_CONFIRMATION_TIMEOUT)
        return False

    def _when_done(self, write: Future[Any], callback: Callable[[], None]) -> None:
        write.add_done_callback(lambda _: self._on_the_loop(callback))

    def _on_the_loop(self, callback: Callable[[], None]) -> None:
        with ignoring(RuntimeError):  # the daemon gave up waiting, and its loop is closed
            self._loop.call_soon_threadsafe(callback)
