"""The records in a checkpoint folder's `.lineage`.

They say what each generation restored from, and so which checkpoints were rolled back. They also say which run owns
each generation, with what retention settings, and which checkpoints must never be deleted.
"""

import logging
import os
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

import xxhash
from msgspec import Struct

from perdure.errors import ignoring
from perdure.state.cadence import Retention, parse_keep_every
from perdure.state.checkpoints.folders import Folder
from perdure.state.snapshots.records import SnapshotId

_log = logging.getLogger(__name__)

_ORIGIN_RECORD = re.compile(r"g(\d+)-from-(.+?)(?:-rollback-skip-(\d+))?")
_OWNER_RECORD = re.compile(r"owner-g(\d+)-run-(\w+)-job-(\w*)-last-([1-9]\d*|)-every-([\w.]*)")

# committed: distinguishes a checkpoint that has lost its manifest from one that never had one.
# kept: never deleted, because of --keep-every.
# pinned: never deleted, because a flag named it, a roll-back found it, or the settings that kept it are unknown.
Mark = Literal["committed", "kept", "pinned"]


class _Origin(NamedTuple):
    """The record of what one generation began from."""

    generation: int
    start: SnapshotId | None
    skip: int | None  # None unless `perdure rollback` chose the start; then, how many batches are skipped after it
    name: str


class Owner(Struct, frozen=True):
    """The run that owns the folder from generation `since` until the next owner's record begins."""

    since: int
    run_id: str
    job: str  # a digest of its --rdzv-id, or empty
    retention: Retention

    @classmethod
    def of(cls, run_id: str, rdzv_id: str | None) -> Self:
        job = xxhash.xxh3_64_hexdigest(os.fsencode(rdzv_id)) if rdzv_id else ""
        return cls(0, re.sub(r"\W", "_", run_id)[:64] or "_", job, Retention())

    @classmethod
    def parse(cls, name: str) -> Self | None:
        with ignoring(ValueError):
            if match := _OWNER_RECORD.fullmatch(name):
                since, run_id, job, last, every = match.groups()
                retention = Retention(int(last) if last else None, parse_keep_every(every) if every else None)
                return cls(int(since), run_id, job, retention)
        return None

    @property
    def name(self) -> str:
        """The name of the empty file that records it. Such a file fits on a full disk, and one listing reads all."""
        last, every = self.retention.last or "", self.retention.every or ""
        return f"owner-g{self.since}-run-{self.run_id}-job-{self.job}-last-{last}-every-{every}"

    def is_same_job(self, other: "Owner | None") -> bool:
        return other is not None and (self.run_id == other.run_id or (self.job == other.job != ""))


class Owners:
    """All owner records of a folder, oldest first. Checkpoints before the first predate these records."""

    def __init__(self, names: Iterable[str]) -> None:
        self.records = sorted(filter(None, map(Owner.parse, names)), key=lambda owner: (owner.since, owner.name))

    @property
    def newest(self) -> Owner | None:
        return self.records[-1] if self.records else None

    def at(self, generation: int) -> Owner | None:
        """The owner of `generation`."""
        return next((owner for owner in reversed(self.records) if owner.since <= generation), None)

    def newest_of(self, job: Owner) -> Owner | None:
        return next(filter(job.is_same_job, reversed(self.records)), None)

    def same_at(self, generation: int, other_generation: int) -> bool:
        """Whether one job owns both generations, or neither has a recorded owner."""
        owner, other = self.at(generation), self.at(other_generation)
        return owner.is_same_job(other) if owner else other is None


class Lineage:
    """Reads and writes the records. Each is the name of an empty file: never half written, and any host can add it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def record(self, generation: int, restored: SnapshotId | None) -> None:
        _log.debug(
            "recording that generation %d began from %s", generation, restored.name if restored else "no snapshot"
        )
        self._folder.write(f"g{generation}-from-{restored.name if restored else 'start'}", [])

    def record_rollback(self, generation: int, target: SnapshotId, skip: int) -> None:
        _log.debug("recording that generation %d goes back to %s, and skips %d batches", generation, target.name, skip)
        self._folder.write(f"g{generation}-from-{target.name}-rollback-skip-{skip}", [])

    def skipped_steps(self) -> list[tuple[int, int]]:
        """The ranges of steps, as start and stop, whose batches the roll-backs on the run's present path skip."""
        return [(it.start.step, it.start.step + it.skip) for it in self._in_effect() if it.start and it.skip]

    def mark(self, mark: Mark, id: SnapshotId) -> None:
        _log.debug("marking %s as %s", id.name, mark)
        self._folder.write(f"{mark}-{id.name}", [])

    def unmark(self, mark: Mark, id: SnapshotId) -> None:
        _log.debug("unmarking %s as %s", id.name, mark)
        self._folder.remove(f"{mark}-{id.name}")

    def marked(self, mark: Mark) -> set[SnapshotId]:
        names = (name.removeprefix(f"{mark}-") for name in self._folder.names() if name.startswith(f"{mark}-"))
        return set(filter(None, map(SnapshotId.parse, names)))

    def owners(self) -> Owners:
        return Owners(self._folder.names())

    def record_owner(self, owner: Owner, run_dir: str) -> None:
        _log.debug("recording the owner %s", owner.name)
        self._folder.write(owner.name, [])
        with ignoring(OSError):  # the run directory's path is used only in messages
            self._folder.write(f"run-{owner.run_id}", [run_dir.encode()])

    def run_dir_of(self, owner: Owner) -> str | None:
        with ignoring(OSError):
            return b"".join(self._folder.blocks(f"run-{owner.run_id}"))[:4096].decode(errors="replace")
        return None

    def generations(self) -> set[int]:
        return {record.generation for record in self._records()}

    def newest_generation(self) -> int:
        return max([-1, *self.generations(), *(owner.since for owner in self.owners().records)])

    def kept(self, ids: Iterable[SnapshotId]) -> list[SnapshotId]:
        """Those of `ids` that no later generation has rolled back by resuming from an earlier state.

        This also excludes whatever a stale group of hosts writes after it has been replaced.
        """
        records = self._in_effect()

        def rolled_back(id: SnapshotId) -> bool:
            return any(it.generation > id.generation and (it.start is None or it.start < id) for it in records)

        return [id for id in ids if not rolled_back(id)]

    def forget_up_to(self, generation: int) -> None:
        """Delete the records of generations before `generation`. Call it once none of their checkpoints is left."""
        for recorded, _, _, name in self._records():
            if recorded < generation:
                _log.debug("deleting the record %s: no checkpoint that old is left", name)
                self._folder.remove(name)

    def forget_owners(self, current: Owner, generations: Iterable[int]) -> None:
        """Delete this job's earlier owner records, except those that the checkpoints of `generations` need."""
        owners = self.owners()
        needed = {owners.at(generation) for generation in generations}
        for owner in owners.records:
            if owner.since < current.since and current.is_same_job(owner) and owner not in needed:
                _log.debug("deleting the record %s: no checkpoint needs it", owner.name)
                self._folder.remove(owner.name)
                if all(other.run_id != owner.run_id for other in owners.records if other != owner):
                    self._folder.remove(f"run-{owner.run_id}")

    def _in_effect(self) -> list[_Origin]:
        """The records, less those between a roll-back and its target. That is how one roll-back undoes another."""
        records, in_effect = sorted(self._records(), key=lambda record: record.generation, reverse=True), []
        newest = records[0].generation if records else 0
        for record in records:
            if record.generation > newest:
                continue
            if record.skip is not None and record.start:
                # The host that planned it was lost, and another planned this generation without it.
                if any(it.generation == record.generation and it.start != record.start for it in records):
                    continue
                newest = record.start.generation
            in_effect.append(record)
        return in_effect

    def _records(self) -> list[_Origin]:
        matches = filter(None, map(_ORIGIN_RECORD.fullmatch, self._folder.names()))
        return [_Origin(int(it[1]), SnapshotId.parse(it[2]), int(it[3]) if it[3] else None, it[0]) for it in matches]
