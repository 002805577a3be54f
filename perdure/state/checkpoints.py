"""A folder of durable checkpoints: writing one, choosing one to resume from, and letting old ones go."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec
import xxhash

from perdure.cadence import Retention
from perdure.errors import Damaged, UsageError
from perdure.events import Emit, Notice, printable
from perdure.state.excerpt import without_spares
from perdure.state.folders import Folder, Unavailable
from perdure.state.lineage import Lineage
from perdure.state.manifest import FILE_NAME, FORMAT_VERSION, Checkpoint, File, Manifest
from perdure.state.retention import newest_by_name, worth_keeping
from perdure.state.snapshot import Files, Part, SnapshotId


class _Receipt(msgspec.Struct):
    replicated: File
    ranks: dict[int, File]
    names: tuple[str, ...]


class Checkpoints:
    def __init__(self, root: Folder) -> None:
        self.root = root
        self.lineage = Lineage(root / ".lineage")

    def next_generation(self) -> int:
        """A generation number that nothing here has used, so that nothing is ever overwritten."""
        return max([self.lineage.newest_generation(), *(id.generation for id in self._ids())]) + 1

    def history(self) -> list[SnapshotId]:
        """Those of the kept history that were committed, newest first."""
        committed = self.lineage.commits()
        return [id for id in self.lineage.kept(self._ids()) if id in committed or self.is_committed(id)]

    def manifests(self) -> list[Manifest]:
        """Those of `history` that can be read."""
        manifests = []
        for id in self.history():
            with suppress(Damaged):
                manifests.append(self.open(id).manifest)
        return manifests

    def newest_good(self, emit: Emit, advice: str = "; --fresh starts over") -> Checkpoint | None:
        """The newest checkpoint of the kept history that verifies, or None if that has never had one."""
        faults, once_there, history = [], self.lineage.kept(self.lineage.commits()), self.history()
        for id in self.lineage.kept(self._ids()):
            if history and id <= history[0]:
                break
            emit(Notice(printable(f"skipping the unfinished checkpoint {self.root / id.name}: it has no {FILE_NAME}")))
        for id in history:
            try:
                checkpoint = self.open(id)
                checkpoint.verify()
            except Damaged as fault:
                faults.append(printable(f"{self.root / id.name}: {fault}"))
                continue
            for skipped in faults:
                emit(Notice(f"skipping the damaged checkpoint {skipped}"))
            return checkpoint
        if faults:
            raise UsageError(f"no checkpoint is good, and the newest is {faults[0]}{advice}")
        if once_there:
            raise UsageError(
                f"the checkpoints in {self.root} have gone, the newest being {max(once_there).name}{advice}"
            )
        return None

    def open(self, id: SnapshotId) -> Checkpoint:
        checkpoint = Checkpoint.open(self.root / id.name)
        if checkpoint.manifest.id != id:
            raise Damaged(f"{FILE_NAME} is that of {checkpoint.manifest.id.name}")
        return checkpoint

    def is_committed(self, id: SnapshotId) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.root / id.name).size(FILE_NAME)
            return True
        return False

    def write(self, files: Files, part: Part, replicated: Iterable[bytes]) -> Checkpoint | None:
        """Write one part, and commit the checkpoint if that was the last one missing."""
        folder = self.root / files.id.name
        receipt = _Receipt(
            _store(replicated, folder, f"replicated-{part.index:05}-of-{part.count:05}"),
            {rank: _store(without_spares(file), folder, f"rank-{rank:05}") for rank, file in files.own.items()},
            files.label.names,
        )
        receipts = _exchange(receipt, folder, part) if part.count > 1 else [receipt]
        ranks = {rank: file for receipt in receipts for rank, file in receipt.ranks.items()}
        label = files.label
        if len(ranks) < label.world_size:
            return None
        slices, own = [receipt.replicated for receipt in receipts], [ranks[rank] for rank in sorted(ranks)]
        manifest = Manifest(FORMAT_VERSION, files.id, sorted(label.names), slices, own, label.epoch, time.time())
        checkpoint = Checkpoint(folder, manifest)
        checkpoint.write_manifest()
        self.lineage.record_commit(files.id)
        return checkpoint

    def add_names(self, id: SnapshotId, names: Sequence[str]) -> Checkpoint:
        folder, manifest = self.open(id)
        checkpoint = Checkpoint(folder, msgspec.structs.replace(manifest, names=sorted({*manifest.names, *names})))
        checkpoint.write_manifest()
        return checkpoint

    def tidy(self, newest: SnapshotId, rule: Retention, anchor: SnapshotId | None = None) -> None:
        """Point each name at its newest checkpoint, and delete those before `newest` that are not worth keeping."""
        manifests, out_of_reach = [], set()
        for id in self.history():
            try:
                with suppress(Damaged):
                    manifests.append(self.open(id).manifest)
            except Unavailable:
                out_of_reach.add(id)
        if newest not in {manifest.id for manifest in manifests}:
            return
        for name, manifest in newest_by_name(manifests).items():
            self.root.link(name, manifest.id.name)
        kept = {*worth_keeping(manifests, rule, anchor), *out_of_reach}
        for id in self._ids():
            if id < newest and id not in kept:
                self.lineage.forget_commit(id)
                (self.root / id.name).remove(FILE_NAME)  # before the rest, so that half of one is never chosen
                self.root.remove(id.name)
        self.lineage.forget_up_to(min(kept).generation)

    def lost_names(self, newest: SnapshotId) -> dict[str, SnapshotId]:
        """Names that were last given to a checkpoint which a lost host never finished."""
        manifests = self.manifests()
        lost: dict[str, SnapshotId] = {}
        given = {name: manifest.id for name, manifest in newest_by_name(manifests).items()}
        for id in sorted(set(self.lineage.kept(self._ids())) - {manifest.id for manifest in manifests}):
            folder = self.root / id.name
            for receipt in [name for name in folder.names() if name.startswith("receipt-")][:1]:
                names = msgspec.json.decode(b"".join(folder.blocks(receipt)), type=_Receipt).names
                lost |= {name: id for name in names if id < newest and (name not in given or given[name] < id)}
        return lost

    def _ids(self) -> list[SnapshotId]:
        """Newest first."""
        return sorted(filter(None, map(SnapshotId.parse, self.root.names())), reverse=True)


def _exchange(mine: _Receipt, folder: Folder, part: Part) -> list[_Receipt]:
    """Writers do not talk to each other. Each leaves a receipt, and whoever finds them all commits."""
    # By name and not from a listing, which NFS may answer from its cache.
    names = [f"receipt-{index:05}-of-{part.count:05}.json" for index in range(part.count)]
    folder.write(names[part.index], [msgspec.json.encode(mine)])
    try:
        return [msgspec.json.decode(b"".join(folder.blocks(name)), type=_Receipt) for name in names]
    except FileNotFoundError:
        return []


def _store(blocks: Iterable[bytes], folder: Folder, stem: str) -> File:
    name, checksum, size = f"{stem}.safetensors", xxhash.xxh3_128(), 0

    def summed_blocks() -> Iterator[bytes]:
        nonlocal size
        for block in blocks:
            checksum.update(block)
            size += len(block)
            yield block

    folder.write(name, summed_blocks())
    return File(name, size, checksum.hexdigest())
