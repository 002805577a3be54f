"""What happens between steps: the ranks vote, take a snapshot if one is due, and obey a request to stop."""

import logging
import os
import time
from functools import partial

from perdure import faults
from perdure.engine.checks.resume_check import ResumeCheck
from perdure.engine.checks.state_checks import StateChecks
from perdure.engine.checks.tracer import Tracer, tracer_if_asked
from perdure.engine.distributed.group import Group
from perdure.engine.links.daemon import Link
from perdure.engine.logs.metric_buffer import MetricBuffer
from perdure.engine.loop.schedule import Action, Boundary, Schedule, Vote, decide, exits_for_resize
from perdure.engine.loop.signals import DeferredSignals
from perdure.engine.loop.slot_budget import SlotBudget
from perdure.engine.tracking.tracked import Tracked
from perdure.errors import UsageError
from perdure.events import CheckpointSkipped, Notice, SnapshotSkipped, printable
from perdure.state.restore.flat_view import INTERNAL_PREFIX
from perdure.state.snapshots import cuda_graphs
from perdure.state.snapshots.capture import Capturer
from perdure.state.snapshots.overlap import Overlap, overlap_is_wanted
from perdure.state.snapshots.records import FEWEST_SLOTS, SLOTS, FrozenFiles, Label, Share, Slot, SnapshotId
from perdure.state.snapshots.stall_clock import StallClock

_log = logging.getLogger(__name__)

# After this many boundaries with pending gradients, a snapshot stops waiting and saves the gradients too.
_LONGEST_ACCUMULATION = 64
_RANKS = 1 << 32  # `Vote.signal_and_rank` is signal * _RANKS + rank


class Paused(Exception):
    """The ranks have taken a snapshot and stop there, so that absent ones can join."""

    def __init__(self, needs_every_rank: bool) -> None:
        self.needs_every_rank = needs_every_rank  # they will not go on without them


class Boundaries:
    """One rank's work at each boundary. The loops call `vote`, and then `act` with its result."""

    def __init__(self, group: Group, link: Link, tracked: Tracked, metric_buffer: MetricBuffer, in_place: bool) -> None:
        """With `in_place`, each pass over a loader begins with a snapshot: a survivor cannot leave it to go back."""
        self.signals = DeferredSignals()
        self.tracer: Tracer | None = None
        self._group = group
        self._link = link
        self._tracked = tracked
        self._metric_buffer = metric_buffer
        self._in_place = in_place
        self._gpu_clock = clock = StallClock(group.device) if group.device.type == "cuda" else None
        self._overlap = Overlap(group.device, clock) if clock and overlap_is_wanted() else None
        if clock:
            cuda_graphs.before_capture(self._finish_background_work)
        self._slots: tuple[list[Slot], int] | None = None  # those of `_capturer`, and the number of slices
        self.finish_requested = False  # by `job.stop`
        self.requested_names: set[str] = set()  # by `job.save`, since the last boundary
        self.nears_the_end = self.nears_an_epochs_end = False  # one step is left of the loop, or of the epoch

    def begin_generation(self) -> None:
        """Start afresh from the link's welcome. Only the slots' mappings are kept from an earlier generation."""
        group, link, tracked, welcome = self._group, self._link, self._tracked, self._link.welcome
        if not welcome.absence.carry_on:
            if self._slots:
                self.state_checks.numbers.remove_hooks()
                self.resume_check.close()
            self.finish_requested = self.nears_the_end = self.nears_an_epochs_end = False
            self.requested_names.clear()
            self.state_checks: StateChecks = StateChecks(group, link, tracked)
            self.tracer = tracer_if_asked(tracked, group, welcome.generation)
            self.resume_check: ResumeCheck = ResumeCheck(group, link.emit, tracked, self.tracer)
            tracked.on_new_settings = self.resume_check.forget_first_attempts
        if self._slots != (link.slots, welcome.slice_count):
            if self._slots:
                self._capturer.close()
            self._slots = link.slots, welcome.slice_count
            self._capturer: Capturer = Capturer(link.slots, welcome.slice_index, welcome.slice_count, group.device)
        self._capturer.changed, self._capturer.thawed = set(), set()  # a replacement knows of none
        tracked.frozen.unsettle()
        step = tracked.position.step
        self._schedule = Schedule(welcome.cadence, step, welcome.checkpoint_step, welcome.checkpoint_age)
        self._table = link.table
        self._budget = SlotBudget(group, link, self._capturer)
        self._layout = 0  # a digest of the replicated tensors in this generation's newest snapshot
        self._boundaries_waited = 0  # since the last snapshot, for a better place to take the next

    def end_generation(self) -> None:
        """Stop writing to the slots, which the next generation may give to another rank."""
        self._finish_background_work()

    @property
    def sharded(self) -> bool:
        return self._capturer.sharded

    @property
    def snapshot_step(self) -> int:
        """The step of the newest snapshot, or of the state that this process resumed from."""
        return self._schedule.snapshot_step

    def vote(self, boundary: Boundary, *, may_exit: bool, epoch_ending: bool) -> Vote:
        """Wait until every rank is at this boundary, and return their combined vote. Collective.

        `may_exit` is false where SystemExit cannot be raised, as in a finalizer. Stop signals are then left out.
        """
        self.finish_copies()
        for stall in self._gpu_clock.read() if self._gpu_clock else ():
            self._schedule.stalled(stall)
        self._tracked.review()
        position = self._tracked.position
        position.boundary += 1
        self._tracked.at_rest = boundary is Boundary.END
        if boundary is Boundary.EPOCH:
            assert position.loop is not None
            self._schedule.epoch_ended(position.loops[position.loop].epoch)
        if tracer := self.tracer if boundary is not Boundary.ENTRY or not position.step else None:
            self.finish_requested |= tracer.has_seen_enough
        while True:
            with self._group.failures.repeatable():
                agreed = Vote(*self._group.vote(self._own_vote(boundary, may_exit, epoch_ending)))
            if not self._group.failures.carry_on():
                break
        if tracer:
            tracer.record(boundary.name.lower())
        self._check_agreement(agreed)
        self.state_checks.review(bool(agreed.non_finite_suspected))
        if agreed.diverged:
            self.resume_check.report()
        position.stopped |= bool(agreed.finish_requested)
        self._boundaries_waited += agreed.should_wait
        return agreed

    def act(self, boundary: Boundary, agreed: Vote) -> None:
        """Do what the ranks have agreed on. After a stop signal, that is to save and raise SystemExit. Collective."""
        if agreed.unreduced_gradients and boundary is not Boundary.END:
            _log.debug("step %d: FSDP2 holds unreduced gradients, so saves and stops wait", self._tracked.position.step)
            return
        if not agreed.replicating:
            self._table.promote(crowded=bool(agreed.crowded))
            if agreed.crowded:
                (no_free_slot,) = self._group.maximum([not self._table.free()])
                agreed = agreed._replace(no_free_slot=no_free_slot)
        self._budget.report(-agreed.negated_slots)
        action = decide(boundary, agreed) if self._link.slots else Action.NOTHING
        _log.debug("step %d, %r: %s after %s", self._tracked.position.step, boundary, action, agreed)
        names = self._take_names(agreed, action)
        if action is Action.SKIP:
            self._link.emit(SnapshotSkipped(self._tracked.position.step))
        elif action is not Action.NOTHING:
            if agreed.crowded and agreed.no_free_slot:
                self._budget.make_room(self.state_checks)
            self._check_and_snapshot(action is Action.CHECKPOINT, names, agreed)
        if action is Action.CHECKPOINT or agreed.frozen_changed:
            self._thaw()
        postponed = agreed.checkpoint_due and agreed.writer_busy and action is not Action.CHECKPOINT
        if postponed and self._schedule.postpone_checkpoint():
            self._link.emit(CheckpointSkipped(self._tracked.position.step))

        if agreed.signal_and_rank:
            signal, rank = divmod(agreed.signal_and_rank, _RANKS)
            _log.debug("exiting, because rank %d got signal %d", rank, signal)
            self._link.announce_stop(signal, rank)
            raise SystemExit(128 + signal)
        if exits_for_resize(boundary, agreed):
            _log.debug("stopping so that a host or a rank can join")
            self._link.announce_stop(0, self._group.rank)
            if self._link.welcome.absence.ranks:
                raise Paused(self._needs_every_rank(boundary))
            raise SystemExit(os.EX_TEMPFAIL)
        if self._link.welcome.has_peers:
            self._nominate()
        if boundary is Boundary.END:  # code after the loop may want to read the checkpoint
            self._link.await_writes()
            self._metric_buffer.await_loggers()
            self._group.barrier()

    def finish_copies(self) -> None:
        """Wait for the copies from the GPU that the last snapshot left running in the background."""
        if self._overlap:
            self._overlap.finish()

    def _finish_background_work(self) -> None:
        self.finish_copies()
        if self._slots:
            self._capturer.finish_preparing()

    def _own_vote(self, boundary: Boundary, may_exit: bool, epoch_ending: bool) -> Vote:
        self._link.refresh()
        step, stop = self._tracked.position.step, self._link.stop
        signal = (stop.signal if stop else 0) or self.signals.received if may_exit else 0
        place, layout = step * len(Boundary) + boundary, self._layout
        snapshot_due = self._schedule.snapshot_due(boundary, step) or (self._in_place and boundary is Boundary.ENTRY)
        checkpoint_due = self._schedule.checkpoint_due(step)
        wanted = snapshot_due or checkpoint_due or stop or self._link.saves
        may_wait = bool(wanted) and self._boundaries_waited < _LONGEST_ACCUMULATION
        # A script that must repeat a change to its model may do so at the top of an epoch, so save after that.
        saves_on_entry = self._tracked.script_repeats_changes or self._in_place
        return Vote(
            place=place,
            negated_place=-place,
            layout=layout,
            negated_layout=-layout,
            signal_and_rank=signal and signal * _RANKS + self._group.rank,
            exit_requested=stop is not None or self._needs_every_rank(boundary),
            finish_requested=self.finish_requested,
            save_requested=bool(self.requested_names),
            save_ordered=bool(self._link.saves),
            checkpoint_due=checkpoint_due,
            snapshot_not_due=not snapshot_due,
            # Looking at the gradients is slow, so it is done only where the answer matters.
            mid_accumulation=may_wait and not epoch_ending and self._tracked.gradients.accumulating(),
            epoch_ending=epoch_ending,
            other_boundary_saves=boundary is (Boundary.EPOCH if saves_on_entry else Boundary.ENTRY),
            unreduced_gradients=self._tracked.gradients.out_of_reach(),
            writer_busy=self._link.backlog.busy or len(self._table.held()) >= max(1, self._table.limit - 2),
            no_free_slot=not self._table.free(),
            crowded=self._table.crowded,
            negated_slots=-self._table.limit,
            replicating=self._link.copying,
            non_finite_suspected=self.state_checks.suspects(),
            fingerprints_not_due=not self.state_checks.wants_fingerprints(),
            frozen_unsettled=self._tracked.frozen.unsettled,
            frozen_changed=bool(self._capturer.changed),
            diverged=self.resume_check.found_difference(),
            metrics_due=self._metric_buffer.is_due(urgent=boundary is not Boundary.STEP or bool(stop or signal)),
        )

    def _take_names(self, agreed: Vote, action: Action) -> tuple[str, ...]:
        """The names that any rank was asked to give to this boundary's checkpoint. Collective."""
        names, self.requested_names = self.requested_names, set()
        if ordered := agreed.save_ordered and action is Action.CHECKPOINT:
            names |= {save.name for save in self._link.saves if save.name}
            self._link.saves.clear()
        return tuple(sorted(set().union(*self._group.gather([*names])))) if agreed.save_requested or ordered else ()

    def _needs_every_rank(self, boundary: Boundary) -> bool:
        """Whether to wait here for absent ranks. A lost host may never return, so an epoch may end without it."""
        absence = self._link.welcome.absence
        ending = self.nears_the_end or (self.nears_an_epochs_end and not absence.open_ended)
        return bool(absence.ranks) and boundary is Boundary.STEP and ending

    def _check_agreement(self, agreed: Vote) -> None:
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

    def _check_and_snapshot(self, durable: bool, names: tuple[str, ...], agreed: Vote) -> None:
        """Take a snapshot, after the checks that are due. A checkpoint or a snapshot before an exit is fully verified.

        On one host, a snapshot becomes stable only if the replicas were compared and agree. With peers, replication
        cannot wait for a comparison, so `act` nominates a snapshot at every boundary.
        """
        verified, compared = durable or bool(agreed.exit_requested), not agreed.fingerprints_not_due
        if verified:
            self.state_checks.verify()
        elif compared:
            self.state_checks.take_fingerprints()
        self._snapshot(durable, names, agreed)
        if verified and self._link.keeps_stable and not self._link.welcome.has_peers:
            self._table.stabilize(self._table.newest())  # it is verified, and there is no peer to copy it to
        elif compared and not verified and -agreed.negated_slots > FEWEST_SLOTS:
            self._nominate()

    def _thaw(self) -> None:
        """Report the frozen weights that any rank has found changed, and copy them at each snapshot. Collective."""
        capturer = self._capturer
        if keys := sorted(set().union(*self._group.gather([*capturer.changed]))):
            capturer.changed, capturer.thawed = set(), capturer.thawed | {*keys}
            which = keys[0] + f" (and {len(keys) - 1:,} more)" * (len(keys) > 1)
            text = (
                f"{which} was taken to be frozen, but has changed by step {self._tracked.position.step:,}; it is "
                "copied at every snapshot from now on, but a recovery before this may have restored an older value"
            )
            self._link.emit(Notice(printable(text)))

    def _nominate(self) -> None:
        """Make the newest snapshot the candidate for stable, if there is none, and have it checked and replicated."""
        if self._link.keeps_stable and (id := self._table.nominate()):
            self._link.copy(id)

    def _snapshot(self, durable: bool, names: tuple[str, ...], agreed: Vote) -> None:
        """Copy this rank's share of the state into a free slot. On a GPU, some copies may overlap the next step."""
        while not (free := self._table.free()):  # only a snapshot that cannot be skipped ever has to wait
            self._link.await_slot()
        slot, thorough = free[0], durable or bool(agreed.exit_requested)
        self._budget.release_surplus()
        began, tracked, position = time.perf_counter(), self._tracked, self._tracked.position
        clock, overlap = self._gpu_clock, None if thorough else self._overlap
        if clock:
            clock.start()
        tracked.notice_drift()
        self._link.overwrite(slot)
        state = tracked.state()
        if agreed.frozen_unsettled:
            tracked.frozen.settle()
        guarded = self.state_checks.numbers.guarded_ids
        replicated, spare_by_id, frozen = tracked.replicated_ids(), tracked.spare_by_id(), tracked.frozen.ids()
        copies = self._capturer.arrange(
            state, replicated, slot, guarded, spare_by_id, frozen, thorough, self._budget.fit
        )
        if clock:
            clock.lap(excluded=self._capturer.setup_seconds)
        faults.point("mid snapshot", position.step)
        if overlap:
            overlap.start(copies, tracked.optimized_ids())
        else:
            copies.make()

        stall = time.perf_counter() - began
        if clock:
            clock.lap()
            if overlap and clock.latest is not None:  # this one's is known only after the next step
                stall = clock.latest
        id = SnapshotId(self._link.welcome.generation, position.boundary, position.step)
        epoch = position.loops[position.loop].epoch if position.loop else 0
        pending = any(gradient is not None for gradient in state[INTERNAL_PREFIX + "gradients"].values())
        sharded = self._capturer.sharded or pending or bool(tracked.registry.pipeline.layout)
        absent = tuple(self._link.welcome.absence.ranks)
        label = Label(id, self._group.size - len(absent), epoch, names, sharded, absent)
        share = Share(label, slot, stall, durable, [] if durable else self._capturer.guarded, self._table.limit)
        self._table.fill(share, frozen=(frozen_files := self._capturer.frozen_files))
        if overlap:
            overlap.when_copied(partial(self._seal_and_store, share, frozen_files))
        else:
            self._seal_and_store(share, frozen_files)
        self._boundaries_waited, self._layout = 0, self._capturer.replicated_digest
        self._schedule.taken(position.step, None if clock else stall - self._capturer.setup_seconds, durable)
        if self._capturer.layout_changed:
            spare = [each for each in self._table.free() if each in free]
            self._prepare([each for each in spare if each < SLOTS - 1 or self._link.keeps_stable])

    def _seal_and_store(self, share: Share, frozen: FrozenFiles) -> None:
        self._capturer.seal(share.slot, share.label.id)
        self._link.store(share, frozen)

    def _prepare(self, slots: list[int]) -> None:
        """Set up spare slots for a new layout of the state, so that later snapshots do not stall for that."""
        for slot in slots:
            self._link.overwrite(slot)
        _log.debug("the state has a new layout; preparing the slots %s", slots)
        self._capturer.prepare(slots)
