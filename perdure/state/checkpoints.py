"""A folder of durable checkpoints: writing one, choosing one to resume from, and letting old ones go."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from perdure.errors import UsageError
from perdure.events import Emit, Notice, printable
from perdure.files import scratch_name, sync_directory, write_atomically
from perdure.state.lineage import Lineage
from perdure.state.manifest import FILE_NAME, FORMAT_VERSION, Damaged, File, Manifest, read_blocks, read_manifest
from perdure.state.snapshot import Files, Part, SnapshotId

KEEP = 3


class Checkpoint(NamedTuple):
    folder: Path
    manifest: Manifest


class _Receipt(msgspec.Struct):
    replicated: File
    ranks: dict[int, File]


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self.lineage = Lineage(root / ".lineage")
        self._root = root

    def next_generation(self) -> int:
        """A generation number that nothing here has used, so that nothing is ever overwritten."""
        return max([self.lineage.newest_generation(), *(id.generation for id in self._ids())]) + 1

    def newest_good(self, emit: Emit, newer_than: SnapshotId | None = None) -> Checkpoint | None:
        """The newest checkpoint of the kept history that verifies, or None if that has never had one."""
        faults = []
        for id in self._restorable():
            if newer_than and id <= newer_than:
                break
            try:
                checkpoint = self.open(id)
                checkpoint.manifest.verify(checkpoint.folder)
            except Damaged as fault:
                faults.append(printable(f"{self._root / id.name}: {fault}"))
                continue
            for skipped in faults:
                emit(Notice(f"skipping the damaged checkpoint {skipped}"))
            return checkpoint
        if faults and not newer_than:
            raise UsageError(f"no checkpoint is good, and the newest is {faults[0]}; --fresh starts over")
        return None

    def open(self, id: SnapshotId) -> Checkpoint:
        return Checkpoint(self._root / id.name, read_manifest(self._root / id.name))

    def is_committed(self, id: SnapshotId) -> bool:
        return (self._root / id.name / FILE_NAME).exists()

    def write(self, files: Files, part: Part, replicated: Iterable[bytes]) -> Checkpoint | None:
        """Write one part, and commit the checkpoint if that was the last one missing."""
        folder = self._root / files.id.name
        folder.mkdir(parents=True, exist_ok=True)
        sync_directory(self._root)
        receipt = _Receipt(
            _store(replicated, folder, f"replicated-{part.index:05}-of-{part.count:05}"),
            {rank: _store(read_blocks(file), folder, f"rank-{rank:05}") for rank, file in files.own.items()},
        )
        receipts = _exchange(receipt, folder, part) if part.count > 1 else [receipt]
        ranks = {rank: file for receipt in receipts for rank, file in receipt.ranks.items()}
        if len(ranks) < files.world_size:
            return None
        slices, own = [receipt.replicated for receipt in receipts], [ranks[rank] for rank in sorted(ranks)]
        manifest = Manifest(FORMAT_VERSION, files.id, sorted(files.names), slices, own)
        manifest.write(folder)
        return Checkpoint(folder, manifest)

    def add_names(self, id: SnapshotId, names: Sequence[str]) -> Checkpoint:
        folder, manifest = self.open(id)
        manifest = msgspec.structs.replace(manifest, names=sorted({*manifest.names, *names}))
        manifest.write(folder)
        return Checkpoint(folder, manifest)

    def tidy(self, newest: SnapshotId, anchor: SnapshotId | None = None) -> None:
        """Point each name at its newest checkpoint, and delete those before `newest` that are not worth keeping."""
        names = {id: self._names(id) for id in self._restorable()}
        if newest not in names:
            return
        for name, id in _newest_by_name(names).items():
            with suppress(OSError):  # a convenience that not every file system offers; the manifest decides
                link = scratch_name(self._root / name)
                link.symlink_to(id.name)
                link.replace(self._root / name)
        kept = worth_keeping(names, anchor)
        for id in self._ids():
            if id < newest and id not in kept:
                (self._root / id.name / FILE_NAME).unlink(missing_ok=True)  # first: half of one is never chosen
                shutil.rmtree(self._root / id.name, ignore_errors=True)
        self.lineage.forget_up_to(min(kept).generation)

    def _names(self, id: SnapshotId) -> list[str]:
        try:
            return self.open(id).manifest.names
        except Damaged:
            return []

    def _ids(self) -> list[SnapshotId]:
        """Newest first."""
        return sorted(filter(None, (SnapshotId.parse(path.name) for path in self._root.glob("step-*"))), reverse=True)

    def _restorable(self) -> list[SnapshotId]:
        return [id for id in self.lineage.kept(self._ids()) if self.is_committed(id)]


def worth_keeping(names: Mapping[SnapshotId, Sequence[str]], anchor: SnapshotId | None = None) -> set[SnapshotId]:
    """The newest checkpoint of each of the last `KEEP` steps that have one, of each name, and up to `anchor`."""
    by_step = {id.step: id for id in sorted(names)}
    up_to_anchor = sorted(id for id in names if anchor and id <= anchor)
    return {*sorted(by_step.values())[-KEEP:], *_newest_by_name(names).values(), *up_to_anchor[-1:]}


def _newest_by_name(names: Mapping[SnapshotId, Sequence[str]]) -> dict[str, SnapshotId]:
    return {name: id for id in sorted(names) for name in names[id]}


def _exchange(mine: _Receipt, folder: Path, part: Part) -> list[_Receipt]:
    """Writers do not talk to each other. Each leaves a receipt, and whoever finds them all commits."""
    # By name and not from a listing, which NFS may answer from its cache.
    paths = [folder / f"receipt-{index:05}-of-{part.count:05}.json" for index in range(part.count)]
    write_atomically(paths[part.index], [msgspec.json.encode(mine)])
    try:
        return [msgspec.json.decode(path.read_bytes(), type=_Receipt) for path in paths]
    except FileNotFoundError:
        return []


def _store(blocks: Iterable[bytes], folder: Path, stem: str) -> File:
    path, checksum = folder / f"{stem}.safetensors", xxhash.xxh3_128()

    def summed_blocks() -> Iterator[bytes]:
        for block in blocks:
            checksum.update(block)
            yield block

    write_atomically(path, summed_blocks())
    return File(path.name, path.stat().st_size, checksum.hexdigest())
