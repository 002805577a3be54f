"""A folder of checkpoints: writing and committing one, choosing one to resume from, and deleting old ones."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence

import msgspec
import xxhash

from perdure.errors import Damaged, UsageError, ignoring
from perdure.events import Emit, Notice, printable
from perdure.state.cadence import Retention
from perdure.state.checkpoints.catalog import Catalog
from perdure.state.checkpoints.deduplication import without_spares
from perdure.state.checkpoints.folders import Folder, Unavailable
from perdure.state.checkpoints.frozen_files import write_frozen
from perdure.state.checkpoints.lineage import Owners
from perdure.state.checkpoints.retention import first_of_each_period, kept_for_good, newest_by_name, worth_keeping
from perdure.state.format.checksums import File, write_with_checksums
from perdure.state.format.layout import read_contents
from perdure.state.format.manifest import FILE_NAME, FORMAT_VERSION, Checkpoint, Manifest
from perdure.state.snapshots.records import Files, Label, Part, SnapshotId

_log = logging.getLogger(__name__)


class _Receipt(msgspec.Struct):
    """One writer's record that its files are complete. A checkpoint is committed once every writer has left one."""

    replicated: File
    ranks: dict[int, File]
    names: tuple[str, ...]
    frozen_replicated: File | None = None
    frozen: dict[int, File] = {}


class Checkpoints(Catalog):
    """A `Catalog` that can also be written to."""

    def __init__(self, root: Folder, record_owner: Callable[[int], None] | None = None) -> None:
        """`record_owner` is called with a generation before anything of that generation is written."""
        super().__init__(root)
        self._record_owner = record_owner

    def begin_generation(self, generation: int, restored: SnapshotId | None) -> None:
        """Record who owns `generation`, and which state it restored."""
        if self._record_owner:
            self._record_owner(generation)
        self.lineage.record(generation, restored)

    def newest_good(
        self, emit: Emit, advice: str = "; --fresh starts over", *, thorough: bool = True
    ) -> Checkpoint | None:
        """The newest checkpoint of the kept history that passes `Checkpoint.verify`, or None if there never was one.

        Raises UsageError, ending in `advice`, if all are damaged or have disappeared.
        """
        faults, once_committed, history = [], self.lineage.kept(self.lineage.marked("committed")), self.history()
        _log.debug("choosing among the committed checkpoints in %s: %s", self.root, _names(history))
        kept = self.lineage.kept(ids := self._ids())
        _log.debug("passing over what a later generation rolled back: %s", _names(set(ids) - set(kept)))
        for id in kept:
            if history and id <= history[0]:
                break
            _log.debug("passing over %s: it was never committed", id.name)
            emit(Notice(printable(f"skipping the unfinished checkpoint {self.root / id.name}: it has no {FILE_NAME}")))
        for id in history:
            try:
                checkpoint = self.open(id)
                checkpoint.verify(thorough=thorough)
            except Damaged as fault:
                _log.debug("passing over %s: %s", id.name, fault)
                faults.append(printable(f"{self.root / id.name}: {fault}"))
                continue
            _log.debug("chose %s: it is the newest of the kept history that passes its check", id.name)
            for skipped in faults:
                emit(Notice(f"skipping the damaged checkpoint {skipped}"))
            return checkpoint
        _log.debug("no checkpoint chosen: %d damaged, %d once committed", len(faults), len(once_committed))
        if faults:
            raise UsageError(f"no checkpoint is good, and the newest is {faults[0]}{advice}")
        if once_committed:
            newest = max(once_committed).name
            raise UsageError(f"the checkpoints in {self.root} have gone, the newest being {newest}{advice}")
        return None

    def write(
        self, files: Files, part: Part, replicated: Iterable[bytes], frozen: Iterable[bytes] = ()
    ) -> Checkpoint | None:
        """Write one writer's part. If it was the last one missing, commit the checkpoint and return it.

        `replicated` and `frozen` yield the files that hold its part of each kind of replicated tensors.
        """
        if self._record_owner:
            self._record_owner(files.id.generation)
        folder = self.root / files.id.name
        _log.debug("writing part %d of %d of %s, with ranks %s", part.index + 1, part.count, folder, [*files.own])
        shared = write_with_checksums(folder, f"replicated-{part.index:05}-of-{part.count:05}.safetensors", replicated)
        receipt = _Receipt(shared, {}, files.label.names)
        for rank, file in files.own.items():
            receipt.ranks[rank] = write_with_checksums(folder, f"rank-{rank:05}.safetensors", without_spares(file))
        if files.frozen:
            self._write_frozen(files, part, frozen, receipt)
        if part.count == 1:
            return self._commit(files.label, [receipt])
        folder.write(_receipt_names(part.count)[part.index], [msgspec.json.encode(receipt)])
        with ignoring(Unavailable):  # the part is written, and `complete` can be called again
            return self.complete(files.label, part.count)
        return None

    def complete(self, label: Label, parts: int) -> Checkpoint | None:
        """Commit the checkpoint if the receipts of all `parts` are there. Writers coordinate only through these."""
        folder, names = self.root / label.id.name, _receipt_names(parts)
        # List first: that clears NFS's cache of missing names. The listing itself may be stale.
        listed = set(folder.names()).issuperset(names)
        try:
            receipts = [msgspec.json.decode(b"".join(folder.blocks(name)), type=_Receipt) for name in names]
        except FileNotFoundError as error:
            if listed:
                raise Unavailable(f"a receipt is listed, but cannot be opened: {error}") from None
            _log.debug("not committing %s yet, as a receipt is missing: %s", label.id.name, error)
            return None
        return self._commit(label, receipts)

    def add_names(self, id: SnapshotId, names: Sequence[str]) -> Checkpoint:
        folder, manifest = self.open(id)
        _log.debug("adding the names %s to %s", names, id.name)
        checkpoint = Checkpoint(folder, msgspec.structs.replace(manifest, names=sorted({*manifest.names, *names})))
        checkpoint.write_manifest()
        return checkpoint

    def name(self, id: SnapshotId, name: str) -> Checkpoint:
        """Give `name` to a committed checkpoint, and point its link there."""
        checkpoint = self.add_names(id, [name])
        self.root.link(name, id.name)
        return checkpoint

    def link_names(self, manifests: Sequence[Manifest]) -> None:
        """Point each name, such as `best`, at the newest checkpoint that has it."""
        for name, manifest in newest_by_name(manifests).items():
            self.root.link(name, manifest.id.name)

    def tidy(self, newest: SnapshotId, rule: Retention, stable: SnapshotId | None = None) -> None:
        """After `newest` is committed, update the names and delete its owner's older checkpoints as `rule` says."""
        manifests, unreadable = self._read_history()
        if newest not in {manifest.id for manifest in manifests}:
            _log.debug("deleting nothing: %s is not in the kept history, or cannot be read", newest.name)
            return
        self.link_names(manifests)
        marked = self.lineage.marked("kept")
        unwanted, permanent = self._apply_retention(newest, manifests, rule, stable)
        for id in permanent - marked:
            self.lineage.mark("kept", id)
        for id in marked - permanent:
            self.lineage.unmark("kept", id)
        for id in unwanted - unreadable:
            _log.debug("deleting %s: %s", id.name, _why_unwanted(id, manifests))
            self._delete(id)
        self._abort_uploads_before(newest)
        generations = {newest.generation, *(id.generation for id in self._ids())}
        self.lineage.forget_up_to(min(generations))
        if owner := self.lineage.owners().at(newest.generation):
            self.lineage.forget_owners(owner, generations)

    def make_room(
        self, label: Label, rule: Retention, stable: SnapshotId | None, abandoned: Collection[SnapshotId]
    ) -> list[SnapshotId]:
        """On a full disk, delete early what retention would delete once `label` is committed. Returns their ids.

        `label` may never be committed, so the newest good checkpoint stays, as does the newest with each name.
        `abandoned` are the checkpoints that this writer gave up. This generation's other unfinished ones stay, since
        another writer may still be working on them.
        """
        new, generations = label.id, self.lineage.generations()
        if self._record_owner:
            self._record_owner(new.generation)
        elif generations and new.generation not in generations:
            _log.debug("cannot make room: the owner of generation %d is not recorded yet", new.generation)
            return []
        manifests, unreadable = self._read_history()
        finished = {manifest.id for manifest in manifests}
        expected = [] if new in finished else [Manifest(FORMAT_VERSION, new, [], [], [], label.epoch, time.time())]
        unwanted = self._apply_retention(new, manifests + expected, rule, stable)[0] - unreadable
        unwanted -= self.lineage.marked("kept")
        unwanted = {id for id in unwanted if id in finished or id in abandoned or id.generation < new.generation}
        if unwanted & finished:
            unwanted.discard(next((id for id in sorted(finished, reverse=True) if self._is_good(id)), new))
        for id in unwanted:
            _log.debug("deleting %s early, as the disk is full: %s", id.name, _why_unwanted(id, manifests))
            self._delete(id)
        return sorted(unwanted)

    def lost_names(self, newest: SnapshotId) -> dict[str, SnapshotId]:
        """The names whose latest checkpoint was never committed, because a lost host did not write its part."""
        manifests = self.manifests()
        lost: dict[str, SnapshotId] = {}
        given = {name: manifest.id for name, manifest in newest_by_name(manifests).items()}
        own = self._with_same_owner(newest, self.lineage.owners())
        for id in sorted(set(self.lineage.kept(own)) - {manifest.id for manifest in manifests}):
            folder = self.root / id.name
            for receipt in [name for name in folder.names() if name.startswith("receipt-")][:1]:
                names = msgspec.json.decode(b"".join(folder.blocks(receipt)), type=_Receipt).names
                lost |= {name: id for name in names if id < newest and (name not in given or given[name] < id)}
        return lost

    def _write_frozen(self, files: Files, part: Part, replicated: Iterable[bytes], receipt: _Receipt) -> None:
        folder, earlier = self.root / files.id.name, []
        for id in self.history()[:2]:
            with ignoring(Damaged):
                earlier.append(self.open(id))
        if files.frozen_replicated:
            name = f"frozen-replicated-{part.index:05}-of-{part.count:05}.safetensors"
            contents = xxhash.xxh3_128_hexdigest(" ".join(map(read_contents, files.frozen_replicated)).encode())
            receipt.frozen_replicated = write_frozen(folder, name, contents, replicated, earlier)
        for rank, file in files.frozen_own.items():
            name = f"frozen-rank-{rank:05}.safetensors"
            receipt.frozen[rank] = write_frozen(folder, name, read_contents(file), without_spares(file), earlier)

    def _commit(self, label: Label, receipts: Sequence[_Receipt]) -> Checkpoint | None:
        ranks = {rank: file for receipt in receipts for rank, file in receipt.ranks.items()}
        if len(ranks) < label.world_size:
            _log.debug("not committing %s: it has %d of %d ranks' files", label.id.name, len(ranks), label.world_size)
            return None
        slices, own = [receipt.replicated for receipt in receipts], [ranks[rank] for rank in sorted(ranks)]
        slices += [receipt.frozen_replicated for receipt in receipts if receipt.frozen_replicated]
        frozen = {rank: file for receipt in receipts for rank, file in receipt.frozen.items()}
        names = sorted(label.names)
        manifest = Manifest(FORMAT_VERSION, label.id, names, slices, own, label.epoch, time.time(), frozen)
        checkpoint = Checkpoint(self.root / label.id.name, manifest)
        checkpoint.write_manifest()
        _log.debug("committed %s: all %d part(s) are written; names %s", label.id.name, len(receipts), manifest.names)
        with ignoring(OSError):  # the manifest commits it, with or without this mark
            self.lineage.mark("committed", label.id)
        return checkpoint

    def _read_history(self) -> tuple[list[Manifest], set[SnapshotId]]:
        """The manifests of `history`, and the checkpoints whose manifests are unavailable for now."""
        manifests, unreadable = [], set()
        for id in self.history():
            try:
                with ignoring(Damaged):
                    manifests.append(self.open(id).manifest)
            except Unavailable as error:
                _log.debug("leaving %s alone, as its manifest cannot be read now: %s", id.name, error)
                unreadable.add(id)
        return manifests, unreadable

    def _apply_retention(
        self, newest: SnapshotId, manifests: Sequence[Manifest], rule: Retention, stable: SnapshotId | None
    ) -> tuple[set[SnapshotId], set[SnapshotId]]:
        """Return the checkpoints that the owner of `newest` may delete, and those that --keep-every keeps forever."""
        owners = self.lineage.owners()
        owner = owners.at(newest.generation)
        rule = rule.over(owner.retention if owner else None)
        own = self._with_same_owner(newest, owners)
        history, marked = {manifest.id for manifest in manifests}, self.lineage.marked("kept")
        permanent = kept_for_good(marked & own, first_of_each_period(manifests, rule) & own, history) | (marked - own)
        kept = worth_keeping(manifests, rule, stable) | permanent | self.lineage.marked("pinned")
        _log.debug(
            "%s, with stable snapshot %s, keeps %s; permanent: %s", rule, stable, _names(kept), _names(permanent)
        )
        return {id for id in own - kept if id < newest}, permanent

    def _with_same_owner(self, newest: SnapshotId, owners: Owners) -> set[SnapshotId]:
        return {id for id in self._ids() if owners.same_at(newest.generation, id.generation)}

    def _abort_uploads_before(self, newest: SnapshotId) -> None:
        owners = self.lineage.owners()

        def is_abandoned(name: str) -> bool:
            id = SnapshotId.parse(name)
            return bool(id and id < newest and owners.same_at(newest.generation, id.generation))

        with ignoring(OSError):  # it takes permissions that a user need not have
            self.root.abort_uploads(is_abandoned)

    def _is_good(self, id: SnapshotId) -> bool:
        with ignoring(Damaged):
            self.open(id).verify(in_parallel=False)  # no new thread can start while the interpreter exits
            return True
        return False

    def _delete(self, id: SnapshotId) -> None:
        self.lineage.unmark("committed", id)
        (self.root / id.name).remove(FILE_NAME)  # first, so that a half-deleted checkpoint is never chosen
        self.root.remove(id.name)


def describe_saved(checkpoint: Checkpoint) -> str:
    manifest = checkpoint.manifest
    named = f" as {', '.join(manifest.names)}" if manifest.names else ""
    return printable(f"step {manifest.id.step:,} is saved{named}, in {checkpoint.folder}")


def _names(ids: Iterable[SnapshotId]) -> list[str]:
    return [id.name for id in sorted(ids, reverse=True)]


def _why_unwanted(id: SnapshotId, manifests: Sequence[Manifest]) -> str:
    in_history = any(manifest.id == id for manifest in manifests)
    return "no retention rule keeps it" if in_history else "it is unfinished, damaged or rolled back"


def _receipt_names(parts: int) -> list[str]:
    return [f"receipt-{index:05}-of-{parts:05}.json" for index in range(parts)]
