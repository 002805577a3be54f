"""Keeps the resume check's step logs across restarts.

Each rank records how its steps began in a memory file, and compares a step that it redoes with that record.
"""

import logging

from perdure import memfd
from perdure.daemon.rendezvous.records import Plan
from perdure.state.snapshots.records import Descriptor, SnapshotId

_log = logging.getLogger(__name__)


class StepLogs:
    """One memory file for each rank. Only workers read them; the daemon drops them if redone steps may differ."""

    def __init__(self) -> None:
        self._files: dict[int, Descriptor] = {}  # by rank
        self._last: Plan | None = None  # the last plan in which this host ran workers
        self._since: SnapshotId | None = None  # the snapshot at which the logs start; None for step 0

    def begin(self, plan: Plan, ranks: range) -> None:
        """Start a generation: keep the logs of this host's `ranks` if its steps must repeat them, or else drop all."""
        if self._last and repeats(self._last, plan, self._since):
            self._files = {rank: file for rank, file in self._files.items() if rank in ranks}
        else:
            _log.debug("generation %d starts with empty step logs", plan.generation)
            self._files, self._since = {}, plan.origin.id if plan.origin else None
        self._last = plan

    def file_of(self, rank: int) -> int:
        if rank not in self._files:
            self._files[rank] = Descriptor(memfd.create("perdure-step-log"))
        return self._files[rank]


def repeats(last: Plan, plan: Plan, since: SnapshotId | None) -> bool:
    """Whether the steps of `plan` must equal those logged between the snapshot `since` and the end of plan `last`."""
    if not plan.origin or not plan.step or plan.world_size != last.world_size or plan.absent or last.absent:
        return False
    if plan.rollback != last.rollback:
        return False  # to a checkpoint that may be of another path
    if plan.checks != last.checks or (plan.failure and plan.failure.cause in ("numbers", "corruption")):
        return False  # batches are skipped now, or it was the first attempt that went wrong
    # Such a change may also separate the logs from an older snapshot, or from one taken without this host.
    return (since is None or plan.origin.id >= since) and plan.origin.id.generation <= last.generation
