"""Which checkpoints a folder has. It reads only names and manifests, and imports no torch."""

from contextlib import suppress

from perdure.errors import Damaged, ignoring
from perdure.state.checkpoints.folders import Folder
from perdure.state.checkpoints.lineage import Lineage
from perdure.state.format.manifest import FILE_NAME, Checkpoint, Manifest
from perdure.state.snapshots.records import SnapshotId


class Catalog:
    """The checkpoints in the folder `root`.

    The *kept history* is those that no later generation has rolled back (see `Lineage.kept`). No other is restored,
    unless `perdure rollback` names it.
    """

    def __init__(self, root: Folder) -> None:
        self.root = root
        self.lineage = Lineage(root / ".lineage")

    def next_generation(self) -> int:
        """A generation number that nothing here has used, so that nothing is ever overwritten."""
        return max([self.lineage.newest_generation(), *(id.generation for id in self._ids())]) + 1

    def history(self) -> list[SnapshotId]:
        """The committed checkpoints of the kept history, newest first."""
        committed = self.lineage.marked("committed")
        return [id for id in self.lineage.kept(self._ids()) if id in committed or self.is_committed(id)]

    def set_aside(self) -> list[SnapshotId]:
        """The checkpoints that `perdure rollback` has gone back over, newest first."""
        pinned = self.lineage.marked("pinned").intersection(self._ids())
        return sorted(pinned.difference(self.lineage.kept(pinned)), reverse=True)

    def manifests(self, ids: list[SnapshotId] | None = None) -> list[Manifest]:
        """The manifests of `ids`, or else of `history`, without the damaged ones."""
        manifests = []
        for id in self.history() if ids is None else ids:
            with ignoring(Damaged):
                manifests.append(self.open(id).manifest)
        return manifests

    def committed_since(self, since: SnapshotId | None, name: str | None) -> Checkpoint | None:
        """The newest checkpoint of the kept history that is no older than `since`, and has `name` if that is given."""
        for id in self.history():
            with ignoring(Damaged):
                if (not since or id >= since) and name in (None, *(checkpoint := self.open(id)).manifest.names):
                    return checkpoint
        return None

    def open(self, id: SnapshotId) -> Checkpoint:
        checkpoint = Checkpoint.open(self.root / id.name)
        if checkpoint.manifest.id != id:
            raise Damaged(f"{FILE_NAME} is that of {checkpoint.manifest.id.name}")
        return checkpoint

    def is_committed(self, id: SnapshotId) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):  # a normal answer, and writers poll for it
            (self.root / id.name).size(FILE_NAME)
            return True
        return False

    def _ids(self) -> list[SnapshotId]:
        """The ids of all checkpoint folders, committed or not, newest first."""
        return sorted(filter(None, map(SnapshotId.parse, self.root.names())), reverse=True)
