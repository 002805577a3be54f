"""What each generation restored from, and so which checkpoints belong to the history that is kept."""

import re
from collections.abc import Iterable

from perdure.state.folders import Folder
from perdure.state.snapshot import SnapshotId

_RECORD = re.compile(r"g(\d+)-from-(.+)")
_COMMITTED = "committed-"


class Lineage:
    """A record is an empty file whose name says it all, so it is never half written and any host may make it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def record(self, generation: int, restored: SnapshotId | None) -> None:
        self._folder.write(f"g{generation}-from-{restored.name if restored else 'start'}", [])

    def record_commit(self, id: SnapshotId) -> None:
        """This tells a checkpoint that has lost its manifest from one that never had one."""
        self._folder.write(_COMMITTED + id.name, [])

    def forget_commit(self, id: SnapshotId) -> None:
        self._folder.remove(_COMMITTED + id.name)

    def commits(self) -> set[SnapshotId]:
        names = (name.removeprefix(_COMMITTED) for name in self._folder.names() if name.startswith(_COMMITTED))
        return set(filter(None, map(SnapshotId.parse, names)))

    def newest_generation(self) -> int:
        return max((generation for generation, _, _ in self._records()), default=-1)

    def kept(self, ids: Iterable[SnapshotId]) -> list[SnapshotId]:
        """Those of `ids` that no later generation went back over, as it would over whatever a stale group writes."""
        records = self._records()

        def left_behind(id: SnapshotId) -> bool:
            return any(later > id.generation and (start is None or start < id) for later, start, _ in records)

        return [id for id in ids if not left_behind(id)]

    def forget_up_to(self, generation: int) -> None:
        """For when no checkpoint of an earlier generation is left."""
        for recorded, _, name in self._records():
            if recorded < generation:
                self._folder.remove(name)

    def _records(self) -> list[tuple[int, SnapshotId | None, str]]:
        matches = filter(None, map(_RECORD.fullmatch, self._folder.names()))
        return [(int(match[1]), SnapshotId.parse(match[2]), match[0]) for match in matches]
