"""What the planner may ask of the run directory."""

from collections.abc import Sequence

from perdure.events import Emit
from perdure.run_dir import RunDir
from perdure.state.checkpoints import Checkpoints
from perdure.state.snapshot import SnapshotId


class RunArchive:
    def __init__(self, run_dir: RunDir, host: str, emit: Emit) -> None:
        self.run_id = run_dir.run_id
        self.emit = emit
        self._run_dir = run_dir
        self._host = host
        self._checkpoints = Checkpoints(run_dir.checkpoints)
        self._found: list[SnapshotId | None] = []

    def look_ahead(self) -> SnapshotId | None:
        """Find now the checkpoint for the first plan. This is for a lone host: no other can add one meanwhile."""
        self._found = [self.newest_checkpoint()]
        return self._found[0]

    def next_generation(self) -> int:
        return self._checkpoints.next_generation()

    def newest_checkpoint(self) -> SnapshotId | None:
        if self._found:
            return self._found.pop()
        checkpoint = self._checkpoints.newest_good(self.emit)
        return checkpoint.manifest.id if checkpoint else None

    def is_shared_with(self, hosts: Sequence[str]) -> bool:
        """A host makes its journal before it joins."""
        return all(host == self._host or self._run_dir.journal(host).exists() for host in hosts)
