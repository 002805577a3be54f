"""A folder of durable checkpoints: writing one, choosing one to resume from, and letting old ones go."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from perdure.errors import UsageError
from perdure.events import Emit, Notice, printable
from perdure.files import scratch_name, sync_directory, write_atomically
from perdure.state.manifest import (
    FILE_NAME,
    FORMAT_VERSION,
    Damaged,
    File,
    Manifest,
    read_blocks,
    read_manifest,
)
from perdure.state.snapshot import Slot, SnapshotId

KEEP = 3

_FOLDER = re.compile(r"step-(\d+)-g(\d+)-b(\d+)")


class Checkpoint(NamedTuple):
    folder: Path
    manifest: Manifest


class _Receipt(msgspec.Struct):
    replicated: dict[int, File]
    ranks: dict[int, File]


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self._root = root

    def next_generation(self) -> int:
        """A generation number that no folder here has used, so that nothing is ever overwritten."""
        return max((id.generation for id in self._folders()), default=-1) + 1

    def newest_good(self, emit: Emit) -> Checkpoint | None:
        """The newest checkpoint that verifies, or None if there has never been one."""
        faults = []
        for folder in self._committed().values():
            try:
                manifest = read_manifest(folder)
                manifest.verify(folder)
            except Damaged as fault:
                faults.append(printable(f"{folder}: {fault}"))
                continue
            for skipped in faults:
                emit(Notice(f"skipping the damaged checkpoint {skipped}"))
            return Checkpoint(folder, manifest)
        if faults:
            raise UsageError(f"no checkpoint is good, and the newest is {faults[0]}; --fresh starts over")
        return None

    def write(
        self, id: SnapshotId, slots: Mapping[int, Slot], world_size: int, names: Sequence[str]
    ) -> Checkpoint | None:
        """Write the files of the ranks in `slots`, and commit the checkpoint if they were the last missing."""
        folder = self._folder(id)
        folder.mkdir(parents=True, exist_ok=True)
        sync_directory(self._root)
        receipt = _Receipt(
            {rank: _copy(slot.replicated, folder, f"replicated-{rank:05}") for rank, slot in slots.items()},
            {rank: _copy(slot.own, folder, f"rank-{rank:05}") for rank, slot in slots.items()},
        )
        if len(slots) < world_size:
            # Writers do not talk to each other. Each leaves a receipt, and whoever finds them all commits.
            write_atomically(folder / f"receipt-{min(slots):05}.json", [msgspec.json.encode(receipt)])
            for path in folder.glob("receipt-*.json"):
                other = msgspec.json.decode(path.read_bytes(), type=_Receipt)
                receipt.replicated |= other.replicated
                receipt.ranks |= other.ranks
            if len(receipt.ranks) < world_size:
                return None
        replicated = [file for _, file in sorted(receipt.replicated.items())]
        ranks = [file for _, file in sorted(receipt.ranks.items())]
        return self._commit(folder, Manifest(FORMAT_VERSION, id, sorted(names), replicated, ranks))

    def is_committed(self, id: SnapshotId) -> bool:
        return (self._folder(id) / FILE_NAME).exists()

    def add_names(self, id: SnapshotId, names: Sequence[str]) -> Checkpoint:
        folder = self._folder(id)
        manifest = read_manifest(folder)
        return self._commit(folder, msgspec.structs.replace(manifest, names=sorted({*manifest.names, *names})))

    def _commit(self, folder: Path, manifest: Manifest) -> Checkpoint:
        manifest.write(folder)
        for name in manifest.names:
            with suppress(OSError):  # a convenience that not every file system offers; the manifest decides
                link = scratch_name(self._root / name)
                link.symlink_to(folder.name)
                link.replace(self._root / name)
        self._prune(manifest.id)
        return Checkpoint(folder, manifest)

    def _prune(self, newest: SnapshotId) -> None:
        names = {}
        for id, folder in self._committed().items():
            try:
                names[id] = read_manifest(folder).names
            except Damaged:
                names[id] = []
        kept = worth_keeping(names)
        for id, folder in self._folders().items():
            if id < newest and id not in kept:
                (folder / FILE_NAME).unlink(missing_ok=True)  # first, so that a half-deleted one is never chosen
                shutil.rmtree(folder, ignore_errors=True)

    def _folder(self, id: SnapshotId) -> Path:
        return self._root / f"step-{id.step:09}-g{id.generation}-b{id.boundary}"

    def _folders(self) -> dict[SnapshotId, Path]:
        """Newest first."""
        matches = ((_FOLDER.fullmatch(path.name), path) for path in self._root.glob("step-*"))
        folders = {SnapshotId(int(m[2]), int(m[3]), int(m[1])): path for m, path in matches if m}
        return dict(sorted(folders.items(), reverse=True))

    def _committed(self) -> dict[SnapshotId, Path]:
        return {id: folder for id, folder in self._folders().items() if (folder / FILE_NAME).exists()}


def worth_keeping(names: Mapping[SnapshotId, Sequence[str]]) -> set[SnapshotId]:
    """The newest checkpoint of each of the last `KEEP` steps that have one, and the newest of each name."""
    by_step: dict[int, SnapshotId] = {}
    by_name: dict[str, SnapshotId] = {}
    for id in sorted(names, reverse=True):
        by_step.setdefault(id.step, id)
        for name in names[id]:
            by_name.setdefault(name, id)
    return {*list(by_step.values())[:KEEP], *by_name.values()}


def _copy(descriptor: int, folder: Path, stem: str) -> File:
    path, checksum = folder / f"{stem}.safetensors", xxhash.xxh3_128()

    def summed_blocks() -> Iterator[bytes]:
        for block in read_blocks(descriptor):
            checksum.update(block)
            yield block

    write_atomically(path, summed_blocks())
    return File(path.name, path.stat().st_size, checksum.hexdigest())
