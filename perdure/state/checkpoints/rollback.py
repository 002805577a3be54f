"""Taking a run back to one of its checkpoints, as `perdure rollback` does for a live run and for an ended one."""

from pathlib import Path

from perdure.errors import Damaged, UsageError, did_you_mean, ignoring
from perdure.events import printable
from perdure.run import metrics_rows
from perdure.state.checkpoints.catalog import Catalog
from perdure.state.checkpoints.directory import Checkpoints
from perdure.state.checkpoints.retention import newest_by_name
from perdure.state.format.manifest import Manifest
from perdure.state.snapshots.records import SnapshotId

_NEAREST = 6  # steps that a refusal lists


def find(catalog: Catalog, wanted: str) -> SnapshotId:
    """The checkpoint that a step, a name or a folder's name means. Raises UsageError if there is no good one.

    The kept history comes before what an earlier roll-back has set aside, and a newer checkpoint before an older.
    """
    manifests = [*catalog.manifests(), *catalog.manifests(catalog.set_aside())]
    digits = wanted.replace(",", "").replace("_", "")
    step = int(digits) if digits.isdecimal() and len(digits) < 20 else None
    by_step = [each for each in manifests if each.id.step == step]
    by_name = [each for each in manifests if wanted in (*each.names, each.id.name)]
    if not (found := by_step or by_name):
        raise UsageError(printable(_not_found(wanted, step, manifests)))
    try:
        catalog.open(found[0].id).verify(thorough=False)
    except Damaged as fault:
        raise UsageError(printable(f"the checkpoint {catalog.root / found[0].id.name} is damaged: {fault}")) from None
    return found[0].id


def keep_all(catalog: Catalog) -> set[SnapshotId]:
    """Exempt the run's checkpoints from retention: later ones undo the roll-back, and earlier ones go further back.

    Returns those that were not exempt already.
    """
    for id in (new := set(catalog.history()) - catalog.lineage.marked("pinned")):
        catalog.lineage.mark("pinned", id)
    return new


def release(catalog: Catalog, ids: set[SnapshotId]) -> None:
    """Undo `keep_all`, for a roll-back that has failed."""
    with ignoring(OSError):
        for id in ids:
            catalog.lineage.unmark("pinned", id)


def carry_out(checkpoints: Checkpoints, run_dir: Path, generation: int, target: SnapshotId, skip: int) -> None:
    """Make `target` the run's newest state, from `generation` on. No worker may be running. It can be repeated."""
    keep_all(checkpoints)
    with metrics_rows.going_back(run_dir, generation, target.generation, target.step):
        checkpoints.lineage.record_rollback(generation, target, skip)
    checkpoints.link_names(checkpoints.manifests())


def describe(target: SnapshotId, skip: int, left: SnapshotId | None) -> str:
    """What a roll-back has done, and how to undo it. `left` was the newest checkpoint before it."""
    text = f"rolled back to step {target.step:,}"
    if skip:
        text += f", and the next {'batch is' if skip == 1 else f'{skip:,} batches are'} skipped"
    return text + (f"; --to {left.name} undoes it" if left and left != target else "")


def _not_found(wanted: str, step: int | None, manifests: list[Manifest]) -> str:
    if not manifests:
        return "the run has no checkpoint to go back to"
    if step is None:
        names = sorted(newest_by_name(manifests))
        known = did_you_mean(wanted, names) or (f"; the names are {', '.join(names)}" if names else "")
        return f"no checkpoint is named {wanted!r}{known}"
    nearest = sorted({each.id.step for each in manifests}, key=lambda other: abs(other - step))[:_NEAREST]
    return (
        f"there is no checkpoint of step {step:,}; the nearest are of the steps {', '.join(map(str, sorted(nearest)))}"
    )
