"""What each generation restored from, and so which checkpoints belong to the history that is kept."""

import re
from collections.abc import Iterable
from pathlib import Path

from perdure.files import sync_directory
from perdure.state.snapshot import SnapshotId

_RECORD = re.compile(r"g(\d+)-from-(.+)")


class Lineage:
    """A record is an empty file whose name says it all, so it is never half written and any host may make it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def record(self, generation: int, restored: SnapshotId | None) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"g{generation}-from-{restored.name if restored else 'start'}").touch()
        sync_directory(self._folder)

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
        for recorded, _, path in self._records():
            if recorded < generation:
                path.unlink(missing_ok=True)

    def _records(self) -> list[tuple[int, SnapshotId | None, Path]]:
        matches = ((_RECORD.fullmatch(path.name), path) for path in self._folder.glob("g*"))
        return [(int(match[1]), SnapshotId.parse(match[2]), path) for match, path in matches if match]
