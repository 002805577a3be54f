"""Resolves a path or URL that a user gives to the checkpoint, or folder of checkpoints, that it means."""

import logging
import os
import secrets
from pathlib import Path

from perdure.errors import Damaged, UsageError, ignoring
from perdure.events import Emit
from perdure.run.directory import RunDir, read_record
from perdure.state.checkpoints.directory import Checkpoints
from perdure.state.checkpoints.folders import Folder, open_folder, split
from perdure.state.checkpoints.retention import newest_by_name
from perdure.state.format.manifest import FILE_NAME, Checkpoint
from perdure.state.restore import foreign
from perdure.state.snapshots.records import SnapshotId, Start

_log = logging.getLogger(__name__)


def find_folder(location: str) -> Checkpoints | None:
    """The checkpoints of `location`, if it is a run directory or a folder of checkpoints."""
    folder = open_folder(location)
    names = folder.names()
    if "run.json" in names and folder.is_local and (record := read_record(Path(str(folder)))):
        return Checkpoints(open_folder(record.checkpoints_of(Path(str(folder)))))
    return Checkpoints(folder) if holds_a_run(folder) else None


def holds_a_run(folder: Folder) -> bool:
    return any(name == ".lineage" or SnapshotId.parse(name) for name in folder.names())


def name_inside(location: str, checkpoints: Checkpoints) -> str:
    """The folder name of the checkpoint that `location` is, or is a file in. "" if it is outside `checkpoints`."""

    def real(folder: Folder) -> str:
        return os.path.realpath(str(folder)) if folder.is_local else str(folder)

    root, path = real(checkpoints.root), real(open_folder(location))
    if not path.startswith(f"{root}/"):
        return ""
    name = path.removeprefix(f"{root}/").partition("/")[0]
    named = None if SnapshotId.parse(name) else newest_by_name(checkpoints.manifests()).get(name)
    return named.id.name if named else name


def folder_of_one(location: str) -> Folder | None:
    """The checkpoint's folder, if `location` is a checkpoint or a name of one, such as `checkpoints/best`."""
    parent, name = split(location)
    inside = (parent / name).names()
    if FILE_NAME in inside or (inside and SnapshotId.parse(name)):
        # A name is a link that may move, and all ranks must read the same files.
        return open_folder(os.path.realpath(str(parent / name))) if parent.is_local else parent / name
    beside = None if inside else find_folder(str(parent))
    named = newest_by_name(beside.manifests()).get(name) if beside else None
    return beside.root / named.id.name if beside and named else None


def find_one(location: str) -> Checkpoint | None:
    return Checkpoint.open(folder) if (folder := folder_of_one(location)) else None


def find_good(location: str, emit: Emit) -> Checkpoint | None:
    """Verify and return the checkpoint at `location`, or the newest good one in it. None if it is not perdure's."""
    if checkpoints := find_folder(location):
        if newest := checkpoints.newest_good(emit, advice=""):
            return newest
        raise UsageError(f"there is no checkpoint in {checkpoints.root}")
    try:
        if checkpoint := find_one(location):
            checkpoint.verify()
    except Damaged as fault:
        raise UsageError(f"the checkpoint {location} is damaged: {fault}") from None
    return checkpoint


def resolve(start: Start, emit: Emit) -> Start:
    """Make `--resume-from` absolute, and find the checkpoint that it means if that is one of perdure's."""
    location = os.fsdecode(start.location)
    checkpoint = find_good(location, emit)
    if not checkpoint and not foreign.exists(location):
        raise UsageError(f"--resume-from: {location} does not exist")
    _log.debug("--resume-from means %s", checkpoint.folder if checkpoint else "a checkpoint that is not perdure's")
    absolute = os.fsencode(str(open_folder(location)))
    return Start(absolute, start.weights_only, start.allow_pickle, checkpoint.source if checkpoint else None)


def pin(start: Start) -> None:
    """If the resolved `start` names one checkpoint, pin it: the run that wrote it may still be deleting old ones."""
    with ignoring(OSError):  # another run's folder may be read-only
        if (source := start.source) and source.folder and not find_folder(os.fsdecode(start.location)):
            lineage = Checkpoints(split(os.fsdecode(source.folder))[0]).lineage
            if lineage.owners().newest:  # otherwise no run owns the folder
                _log.debug("pinning %s in the folder of the run that wrote it: --resume-from names it", source.id.name)
                lineage.mark("pinned", source.id)


def check_checkpoint_dir(run_dir: RunDir, checkpoints: Checkpoints) -> None:
    """Fail at launch, and not at the first checkpoint, if the folder is unwritable or lacks the run's checkpoints."""
    earlier = run_dir.earlier_checkpoints
    if earlier and not checkpoints.history() and Checkpoints(open_folder(earlier)).history():
        raise UsageError(
            f"this run's checkpoints are in {earlier}, and {checkpoints.root} has none; "
            "copy them there, or start a new run with --resume-from"
        )
    if run_dir.checkpoint_dir:
        checkpoints.root.write(probe := f".probe-{secrets.token_hex(4)}", [])
        checkpoints.root.remove(probe)


def goes_with_the_run(location: str, run_dir: str, checkpoint_dir: str | None) -> bool:
    """Whether `location` is the run directory, its checkpoint folder or one of its checkpoints."""
    folder = checkpoint_dir or f"{run_dir}/checkpoints"
    return location in (run_dir, folder) or (str(split(location)[0]) == folder and bool(folder_of_one(location)))


def move_aside(location: str, label: str) -> None:
    """For `--fresh`: move the checkpoints, their names and `.lineage` to `replaced/LABEL`. Other files stay."""
    try:
        checkpoints = Checkpoints(open_folder(location))
        names = {name for manifest in checkpoints.manifests() for name in manifest.names}
        for name in checkpoints.root.names():
            if name == ".lineage" or SnapshotId.parse(name) or (name in names and checkpoints.root.is_local):
                _log.debug("--fresh: moving %s to replaced/%s", name, label)
                checkpoints.root.move(name, f"replaced/{label}")
    except OSError as error:
        raise UsageError(f"cannot move the old checkpoints aside: {error}") from None
