"""The job's state as the daemon holds it from one generation to the next."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from perdure.cadence import Cadence
from perdure.events import Emit
from perdure.protocol import Welcome
from perdure.run_dir import RunDir
from perdure.state.checkpoints import Checkpoint, Checkpoints
from perdure.state.keeper import Keeper, Write
from perdure.state.snapshot import Share, SnapshotId


class Vault:
    def __init__(
        self, run_dir: RunDir, checkpoint: Checkpoint | None, ranks: int, cadence: Cadence, emit: Emit
    ) -> None:
        self.on_release: Callable[[int, int], None] = lambda rank, slot: None
        self._run_dir = run_dir
        self._checkpoint = checkpoint
        self._ranks = ranks
        self._cadence = cadence
        self._resumed_from = checkpoint.manifest.id if checkpoint else None
        self._keeper = Keeper(range(ranks), ranks, Checkpoints(run_dir.checkpoints), self._resumed_from, emit)
        self._checkpoint_step, self._checkpoint_time = self.step, time.monotonic()

    @property
    def newest(self) -> SnapshotId | None:
        """The state from which the next generation would go on."""
        return self._keeper.newest.id if self._keeper.newest else self._resumed_from

    @property
    def step(self) -> int:
        return self.newest.step if self.newest else 0

    def welcome(self, rank: int, generation: int) -> tuple[Welcome, list[int]]:
        """What a new worker needs to go on from the newest state, and the descriptors to send with it."""
        source, descriptors = self._keeper.source(rank) or (None, [])
        if source is None and self._checkpoint:
            source = self._checkpoint.manifest.source(self._checkpoint.folder, rank)
        welcome = Welcome(
            run_id=self._run_dir.run_id,
            run_dir=os.fsencode(self._run_dir.path),
            generation=generation,
            cadence=self._cadence,
            slice_index=rank,
            slice_count=self._ranks,
            source=source,
            checkpoint_step=self._checkpoint_step,
            checkpoint_age=time.monotonic() - self._checkpoint_time,
            held_slots=sorted(self._keeper.held_slots(rank)),
            newest_slot=self._keeper.newest.slots[rank] if self._keeper.newest else None,
        )
        return welcome, [file for slot in self._keeper.slots[rank] for file in slot] + descriptors

    def record(self, rank: int, share: Share) -> None:
        if write := self._keeper.record(rank, share):
            self._checkpoint_step, self._checkpoint_time = share.id.step, time.monotonic()
            self._when_done(write, lambda: self._release(write))

    def save_newest(self, names: Sequence[str], done: Callable[[], None]) -> Write | None:
        if write := self._keeper.save_newest(names):
            self._when_done(write, done)
        return write

    def _release(self, write: Write) -> None:
        for rank, slot in write.snapshot.slots.items():
            self.on_release(rank, slot)

    def _when_done(self, write: Write, callback: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def call_on_the_loop(_: object) -> None:
            with suppress(RuntimeError):  # the daemon gave up waiting, and its loop is closed
                loop.call_soon_threadsafe(callback)

        write.done.add_done_callback(call_on_the_loop)
