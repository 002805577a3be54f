"""What happens between steps: the ranks agree, a snapshot may be taken, and a stop is obeyed."""

import os
import time

from perdure.engine.group import Group
from perdure.engine.link import Link
from perdure.engine.schedule import Action, Ballot, Boundary, Schedule, decide, regroups
from perdure.engine.signals import DeferredSignals
from perdure.engine.slots import Slots
from perdure.engine.tracked import Tracked
from perdure.errors import UsageError
from perdure.events import SnapshotSkipped
from perdure.state.capture import Capturer
from perdure.state.snapshot import SLOTS, Share, SnapshotId

# After so many boundaries with gradients pending, a snapshot stops waiting and takes them along.
_LONGEST_ACCUMULATION = 64
_RANKS = 1 << 32


class Boundaries:
    def __init__(self, group: Group, link: Link, tracked: Tracked) -> None:
        self.signals = DeferredSignals()
        self.finish_requested = False
        self.requested_names: set[str] = set()
        self.at_rest = tracked.position.loop_ended  # the newest snapshot is of a loop's end
        self._group = group
        self._link = link
        self._tracked = tracked
        welcome = link.welcome
        self._capturer = Capturer(link.slots, welcome.slice_index, welcome.slice_count)
        step = tracked.position.step
        self._schedule = Schedule(welcome.cadence, step, welcome.checkpoint_step, welcome.checkpoint_age)
        self._slots = Slots(link)
        self._waited = 0

    def meet(self, boundary: Boundary, *, may_exit: bool, epoch_ending: bool) -> Ballot:
        """Wait until every rank is here, and combine their votes."""
        position = self._tracked.position
        position.boundary += 1
        self.at_rest = boundary is Boundary.END
        if boundary is Boundary.EPOCH:
            assert position.loop is not None
            self._schedule.epoch_ended(position.loops[position.loop].epoch)
        agreed = Ballot(*self._group.maximum(self._vote(boundary, may_exit, epoch_ending)))
        self._check_agreement(agreed)
        position.stopped |= bool(agreed.finish)
        self._waited += agreed.awkward
        return agreed

    def cross(self, boundary: Boundary, agreed: Ballot) -> None:
        """Do what the ranks have agreed on. After a stop signal that is to save and raise SystemExit."""
        names = set().union(*self._group.gather([*self.requested_names]) if agreed.named else [])
        self.requested_names.clear()

        if not agreed.copying:
            self._slots.advance_anchor()
        action = decide(boundary, agreed) if self._link.slots else Action.NOTHING
        if action is Action.SKIP:
            self._link.emit(SnapshotSkipped(self._tracked.position.step))
        elif action is not Action.NOTHING:
            self._snapshot(action is Action.CHECKPOINT, tuple(sorted(names)))

        if agreed.signal_and_rank:
            signal, rank = divmod(agreed.signal_and_rank, _RANKS)
            self._link.announce_stop(signal, rank)
            raise SystemExit(128 + signal)
        if regroups(boundary, agreed):
            self._link.announce_stop(0, self._group.rank)
            raise SystemExit(os.EX_TEMPFAIL)
        self._slots.copy_newest()
        if boundary is Boundary.END:  # code after the loop may want to read the checkpoint
            self._link.await_writes()
            self._group.barrier()

    def _vote(self, boundary: Boundary, may_exit: bool, epoch_ending: bool) -> Ballot:
        step, held = self._tracked.position.step, self._link.held_slots()
        stop = self._link.stop
        signal = (stop.signal if stop else 0) or self.signals.received if may_exit else 0
        place, layout = step * len(Boundary) + boundary, self._capturer.replicated_digest
        snapshot_due = self._schedule.snapshot_due(boundary, step)
        checkpoint_due = self._schedule.checkpoint_due(step)
        may_wait = bool(snapshot_due or checkpoint_due or stop) and self._waited < _LONGEST_ACCUMULATION
        return Ballot(
            place=place,
            negated_place=-place,
            layout=layout,
            negated_layout=-layout,
            signal_and_rank=signal and signal * _RANKS + self._group.rank,
            regroup=stop is not None,
            finish=self.finish_requested,
            named=bool(self.requested_names),
            checkpoint_due=checkpoint_due,
            snapshot_not_due=not snapshot_due,
            # After an epoch's last step a resumed script would find its loop's variables unset.
            awkward=epoch_ending or (may_wait and self._tracked.gradients.accumulating()),
            writer_busy=len(held) >= SLOTS - 2,
            no_free_slot=not self._slots.free(held),
            copying=self._link.copying,
        )

    def _check_agreement(self, agreed: Ballot) -> None:
        step = self._tracked.position.step
        if agreed.place != -agreed.negated_place:
            raise UsageError(
                f"the ranks are at different places in their loops near step {step:,}: every rank must have as "
                "many batches and break at the same step; to end the job from one rank, call job.stop()"
            )
        if agreed.layout != -agreed.negated_layout:
            raise UsageError(
                f"before step {step:,} the ranks came to differ in which parameters or optimizer state they have; "
                "track a model that differs by rank as perdure.PerRank(model)"
            )

    def _snapshot(self, durable: bool, names: tuple[str, ...]) -> None:
        slot, *spare = self._slots.await_free()
        began, position = time.perf_counter(), self._tracked.position
        self._tracked.notice_drift()
        self._link.overwrite(slot)
        self._capturer.capture(self._tracked.state(), self._tracked.replicated_ids(), slot)
        stall = time.perf_counter() - began
        id = SnapshotId(self._link.welcome.generation, position.boundary, position.step)
        self._link.store(Share(id, slot, stall, durable, names))
        self._slots.filled(slot, id)
        self._waited = 0
        self._schedule.taken(position.step, stall - self._capturer.setup_seconds, durable)
        self._capturer.prepare(slot for slot in spare if slot < SLOTS - 1)  # the last is seldom needed
