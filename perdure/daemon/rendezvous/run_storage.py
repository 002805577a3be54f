"""The run directory and checkpoint folder, as planning sees them."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from perdure.daemon.rendezvous.records import Plan, Rollback
from perdure.errors import TransientError, UsageError, ignoring
from perdure.events import Emit
from perdure.run.directory import RunDir
from perdure.state.checkpoints import rollback
from perdure.state.checkpoints.folders import is_retryable
from perdure.state.checkpoints.ownership import Beginning, Ownership, explain
from perdure.state.format.manifest import Checkpoint
from perdure.state.settings import StateSettings
from perdure.state.snapshots.records import SnapshotId, Start

_log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_CLAIM_HOLDERS = 3  # hosts that renew a claim on the folder: enough to survive a loss, and few enough for S3


class RunStorage:
    """Implements `planning.Storage`: claims the folders, finds the newest checkpoint, and checks for sharing."""

    def __init__(self, run_dir: RunDir, settings: StateSettings, rdzv_id: str | None, host: str, emit: Emit) -> None:
        self.emit = emit
        self._ownership = Ownership(run_dir, settings, rdzv_id, lambda event: self.emit(event), host)
        self.checkpoints = self._ownership.checkpoints
        self._run_dir = run_dir
        self._host = host
        self._markers = self.checkpoints.root / ".hosts"
        self._found: Beginning | None = None
        self._has_run = False

    @property
    def run_id(self) -> str:
        return self._run_dir.run_id

    def look_ahead(self) -> SnapshotId | Start | None:
        """Find in advance what the first plan resumes from. Only for a single host: no other can write meanwhile."""
        self._found = self._ownership.begin_single_host(thorough=False)
        return _as_planned(self._found.past)

    def arrive(self) -> None:
        """Prepare one of many hosts to join: refuse a folder that another job holds, and write this host's marker.

        A host may join while the storage is down, so remote storage is not touched.
        """
        if self._markers.is_local:
            with ignoring(OSError):
                self._ownership.refuse_if_held()
        self._write_marker()

    def begin(self, group: str, hosts: Collection[str]) -> int:
        def ask() -> int:
            self._ownership.acquire(group, hosts)
            return self._ownership.next_generation()

        return self._found.generation if self._found else self._ask(ask, patient=False)

    def newest(self, *, patient: bool, thorough: bool) -> SnapshotId | Start | None:
        found, self._found = self._found, None
        find = partial(self._ownership.find_resume_state, thorough=thorough)
        return _as_planned(found.past if found else self._ask(find, patient))

    def skipped_steps(self) -> list[tuple[int, int]]:
        return self._found.skipped if self._found else self._ask(self.checkpoints.lineage.skipped_steps, patient=True)

    def roll_back(self, order: Rollback, /) -> None:
        self._found, facts = None, (order.generation, order.target, order.skip_batches)
        self._ask(partial(rollback.carry_out, self.checkpoints, self._run_dir.path, *facts), patient=True)

    def follow(self, plan: Plan) -> None:
        if not plan.info_of(self._host):
            self._ownership.release()
        if (node_rank := plan.index_of(self._host)) is None:
            return
        if node_rank < _CLAIM_HOLDERS:
            self._ownership.hold(plan.group)
        if plan.shared:
            self._run_dir.join(plan.run_id)
        if plan.running and plan.origin and not self._has_run:
            self._ownership.report_resume_from_ignored(plan.step)
        self._has_run |= plan.running

    def is_shared_with(self, hosts: Sequence[str]) -> bool:
        """Whether the markers of all `hosts` are visible here. Remote or failing storage is assumed to be shared."""
        if list(hosts) == [self._host]:
            return True
        self._write_marker()
        return not self._markers.is_local or not self._has_marker(self._host) or all(map(self._has_marker, hosts))

    def close(self) -> None:
        self._ownership.close()

    def _write_marker(self) -> None:
        """Write an empty file named for this host, by which other hosts can tell that they share the folder with it."""
        if self._markers.is_local:
            with ignoring(OSError):
                self._markers.write(self._host, [])

    def _has_marker(self, host: str) -> bool:
        with ignoring(OSError):
            return self._markers.size(host) == 0
        return False

    def _ask(self, ask: Callable[[], Answer], patient: bool) -> Answer:
        """Call `ask`, and turn an OSError into TransientError or UsageError.

        `patient` is for a job that has already used this storage, for which every error counts as transient.
        """
        try:
            return ask()
        except OSError as error:
            kind = TransientError if patient or is_retryable(error) else UsageError
            _log.debug("the storage raised %s, which counts as %s", type(error).__name__, kind.__name__)
            raise kind(explain(error, self.checkpoints.root)) from None


def _as_planned(past: Checkpoint | Start | None) -> SnapshotId | Start | None:
    return past.manifest.id if isinstance(past, Checkpoint) else past
