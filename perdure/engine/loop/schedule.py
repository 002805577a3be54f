"""When to take a snapshot or a checkpoint: each rank's timers, its vote, and the decision from all ranks' votes."""

import enum
import statistics
import time
from collections import deque
from typing import NamedTuple

from perdure.state.cadence import Cadence

TIME_BUDGET = 0.02  # the share of training time that automatic snapshots may take


class Boundary(enum.IntEnum):
    """A point in a loop at which the ranks vote, and may take a snapshot."""

    ENTRY = enum.auto()  # before an epoch's first step
    STEP = enum.auto()  # after a step
    EPOCH = enum.auto()  # after an epoch's body
    END = enum.auto()  # after an outermost loop


class Vote(NamedTuple):
    """What a rank knows at a boundary. An all-reduce takes each field's maximum, so a flag means "on any rank".

    A condition that must hold on all ranks is therefore negated, as in `snapshot_not_due`.
    """

    # These two must be equal on all ranks. The maximum of the negation gives the minimum, which shows whether they are.
    place: int  # the step and the kind of boundary
    negated_place: int
    layout: int  # a hash of which replicated tensors there are
    negated_layout: int

    signal_and_rank: int  # a stop signal and the rank that got it, packed in one number, or 0
    exit_requested: int  # by the daemon: after a signal, or to let a host join
    finish_requested: int  # by `job.stop`
    save_requested: int  # by `job.save`
    save_ordered: int  # by `perdure save`, which can wait for a better boundary
    checkpoint_due: int
    snapshot_not_due: int
    mid_accumulation: int  # there are gradients that the optimizer has yet to use
    epoch_ending: int  # after an epoch's last step: a script that resumed here would find the loop's variables unset
    other_boundary_saves: int  # two boundaries lie between epochs, EPOCH and ENTRY, and only one takes the snapshot
    unreduced_gradients: int  # FSDP2 holds gradients that cannot be saved, so everything waits, even a stop
    writer_busy: int  # with earlier checkpoints
    no_free_slot: int
    crowded: int  # and none will be free until the candidate snapshot is promoted
    negated_slots: int  # how many slots there is memory for
    replicating: int  # the daemon is still checking the candidate snapshot, or copying it to a peer
    non_finite_suspected: int  # a NaN or Inf has been seen
    fingerprints_not_due: int  # it is not yet time to compare the replicas
    frozen_unsettled: int  # which weights are frozen has to be found out again
    frozen_changed: int  # a weight that was taken to be frozen
    diverged: int  # a redone step did not begin as it did the first time
    metrics_due: int  # a level of `metric_buffer.Due`

    @property
    def should_wait(self) -> bool:
        """Whether a snapshot that is not urgent should wait for a later boundary."""
        return bool(self.mid_accumulation or self.epoch_ending)


class Action(enum.Enum):
    """What the ranks save at a boundary."""

    NOTHING = enum.auto()
    SKIP = enum.auto()  # a snapshot is due, but there is no free slot
    SNAPSHOT = enum.auto()
    CHECKPOINT = enum.auto()


def exits_for_resize(boundary: Boundary, agreed: Vote) -> bool:
    """Whether to exit here so that a host can join. Pending gradients would not add up at another world size."""
    return bool(agreed.exit_requested) and boundary is not Boundary.END and not agreed.should_wait


def decide(boundary: Boundary, agreed: Vote) -> Action:
    """Choose what to save, given the combined vote. All ranks come to the same answer."""
    if boundary is Boundary.END or agreed.signal_and_rank or agreed.save_requested:
        return Action.CHECKPOINT
    if exits_for_resize(boundary, agreed):
        return Action.SNAPSHOT
    if agreed.other_boundary_saves or agreed.should_wait:
        return Action.NOTHING
    if agreed.save_ordered or (agreed.checkpoint_due and not agreed.writer_busy):
        return Action.CHECKPOINT
    if agreed.snapshot_not_due:
        return Action.NOTHING
    return Action.SKIP if agreed.no_free_slot else Action.SNAPSHOT


class Schedule:
    """One rank's timers for snapshots and checkpoints."""

    def __init__(self, cadence: Cadence, step: int, checkpoint_step: int, checkpoint_age: float) -> None:
        self._cadence = cadence
        self.snapshot_step = step
        self._snapshot_time = 0.0
        self._stalls: deque[float] = deque([0.0], maxlen=5)
        # These two carry over a restart, or a job that fails more often than it checkpoints would never write one.
        self._checkpoint_step = checkpoint_step
        self._checkpoint_time = time.monotonic() - checkpoint_age
        self._epoch_checkpoint_owed = False
        self._postponed = False

    def snapshot_due(self, boundary: Boundary, step: int) -> bool:
        """Whether the set number of steps has passed or, with `auto`, enough time to stay within `TIME_BUDGET`."""
        if every := self._cadence.snapshot_every:
            return boundary is Boundary.EPOCH or step // every > self.snapshot_step // every
        return statistics.median_high(self._stalls) <= TIME_BUDGET * (time.monotonic() - self._snapshot_time)

    def checkpoint_due(self, step: int) -> bool:
        every = self._cadence.checkpoint_every
        if every.unit == "steps":
            return step // every.count > self._checkpoint_step // every.count
        if every.unit == "seconds":
            return time.monotonic() - self._checkpoint_time >= every.count
        return self._epoch_checkpoint_owed

    def epoch_ended(self, epochs: int) -> None:
        self._epoch_checkpoint_owed |= epochs % self._cadence.checkpoint_every.count == 0

    def postpone_checkpoint(self) -> bool:
        """Note that a due checkpoint has to wait. Return True only the first time, so that it is reported once."""
        known, self._postponed = self._postponed, True
        return not known

    def stalled(self, seconds: float) -> None:
        """Note how long a snapshot held up training."""
        self._stalls.append(seconds)

    def taken(self, step: int, stall: float | None, durable: bool) -> None:
        """Note a snapshot, and its stall if that is known yet. If `durable`, it is a checkpoint too."""
        self.snapshot_step, self._snapshot_time = step, time.monotonic()
        if stall is not None:
            self.stalled(stall)
        if durable:
            self._checkpoint_step, self._checkpoint_time = step, self._snapshot_time
            self._epoch_checkpoint_owed = self._postponed = False
