"""Checks of the run directory and the checkpoints' storage. They use scratch folders, so a live run is not touched."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import psutil

from perdure.doctor.results import Result, failed, ok, warning
from perdure.errors import UsageError, ignoring
from perdure.run.directory import read_record
from perdure.run.lock import JobLock
from perdure.state.checkpoints.folders import Folder, LocalFolder, open_folder
from perdure.state.sizes import size

_SCRATCH = ".perdure-doctor-"
_BLOCK, _MOST_BLOCKS, _WRITING_TIME = 1 << 22, 32, 3.0  # bytes; blocks; seconds after which no more are begun
_VOLATILE = {"tmpfs": "is in memory", "ramfs": "is in memory", "overlay": "is inside the container"}
_LOCAL_LOCKS = {"nolock", "localflock", "local_lock=all", "local_lock=posix"}  # mount options of NFS and Lustre

# POSIX locks do not exclude their own process.
_SECOND_JOB = """
import pathlib, sys
from perdure.errors import UsageError
from perdure.run.lock import JobLock
try:
    JobLock(pathlib.Path(sys.argv[1]), None)
except UsageError:
    print("refused")
"""


def run_directory(path: Path) -> Iterator[Result]:
    try:
        read_record(path)
    except UsageError as error:
        yield failed(str(error), "restore that file, or start over with --fresh")
    try:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=_nearest(path)) as scratch:
            yield _locks(Path(scratch, "lock"), path)
    except OSError as error:
        yield failed(f"cannot write to {path}: {error.strerror}", "give a --run-dir that this user can write to")


def _locks(file: Path, path: Path) -> Result:
    advice = "mount it with POSIX locks (for Lustre -o flock, for NFS without nolock), or give another --run-dir"
    try:
        with closing(JobLock(file, None)) as lock:
            lock.admit_others()
            second = subprocess.run([sys.executable, "-P", "-c", _SECOND_JOB, file], capture_output=True, text=True)
    except OSError as error:
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error  # without the lock's own advice
        return failed(f"cannot lock a file in {path}: {cause.strerror}", advice)
    if second.stdout.strip() != "refused":
        return failed(f"a lock in {path} does not keep a second job out", advice)
    if local := _LOCAL_LOCKS.intersection(_mount_of(file.parent)[1]):
        return warning(f"{path} is mounted with {min(local)}, so its locks do not hold against other hosts", advice)
    return ok(f"{path} can be written, and its lock keeps a second job out")


class Storage:
    """The place for checkpoints."""

    def __init__(self, run_dir: Path, checkpoint_dir: str | None) -> None:
        self.speed: float | None = None  # of one writer, in bytes a second, once `check` has passed
        self._run_dir = run_dir
        self._checkpoint_dir = checkpoint_dir

    def check(self, room: int | None) -> Iterator[Result]:
        """Write, list, read and delete a file. `room` is the bytes that the checkpoints will need, if that is known."""
        location = self._checkpoint_dir or self._remembered() or self._run_dir / "checkpoints"
        folder = open_folder(location)
        parent = LocalFolder(_nearest(folder.path)) if isinstance(folder, LocalFolder) else folder
        try:
            self.speed = _round_trip(parent, _SCRATCH + secrets.token_hex(4))
        except OSError as error:
            remote = "check the URL, the endpoint and the credentials, which must allow writing, listing and deleting"
            advice = "give a --checkpoint-dir that has room, and that this user can write to"
            yield failed(f"cannot use {folder}: {error.strerror or error}", advice if folder.is_local else remote)
            return
        yield ok(f"{folder} takes {size(self.speed)}/s, and gives back what was written")
        if isinstance(parent, LocalFolder):
            if where := _VOLATILE.get(_mount_of(parent.path)[0]):
                yield warning(f"{folder} {where}, and will be lost with it", "give a --checkpoint-dir that lasts")
            if room and room > (free := shutil.disk_usage(parent.path).free):
                text = f"{folder} has {size(free)} free, and this host's checkpoints take up to {size(room)}"
                yield failed(text, "make room, lower --keep-last, or give another --checkpoint-dir")

    def _remembered(self) -> str | None:
        with ignoring(UsageError):  # the check of the run directory reports it
            return record.checkpoint_dir if (record := read_record(self._run_dir)) else None
        return None


def _round_trip(parent: Folder, name: str) -> float:
    """Return the bytes written in a second. Raises OSError if any step fails."""
    folder, block, written = parent / name, os.urandom(_BLOCK), 0

    def blocks() -> Iterator[bytes]:
        nonlocal written
        while not written or (written < _MOST_BLOCKS * _BLOCK and time.monotonic() - began < _WRITING_TIME):
            written += _BLOCK
            yield block

    try:
        folder.write("first", [])  # so that the time of connecting is not counted
        began = time.monotonic()
        folder.write("data", blocks())
        speed = written / (time.monotonic() - began)
        if "data" not in folder.names() or b"".join(folder.blocks("data")) != block * (written // _BLOCK):
            raise OSError("a file that was just written is not listed, or reads back differently")
    except BaseException:
        with ignoring(OSError):
            parent.remove(name)
        raise
    parent.remove(name)
    return speed


def _nearest(path: Path) -> Path:
    """`path`, or the nearest of its parents that exists."""
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _mount_of(path: Path) -> tuple[str, list[str]]:
    """The type and the options of the file system that holds `path`."""
    real = path.resolve()
    holding = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    mount = max(
        reversed(holding), key=lambda each: len(each.mountpoint), default=None
    )  # a later mount hides an earlier
    return (mount.fstype, mount.opts.split(",")) if mount else ("", [])
