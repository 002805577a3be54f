"""The run directory: its id, its lock, and `run.json`, which records how the run was last launched."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from perdure.errors import UsageError, ignoring
from perdure.events import printable
from perdure.run.files import write_atomically
from perdure.run.launch import Launch
from perdure.run.lock import JobLock

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
JOURNAL_FILE = "events.jsonl"

_MAX_RECORD_SIZE = 1 << 24

Stored = TypeVar("Stored")


class _Versioned(Struct):
    format_version: int


def decode_versioned(text: bytes, path: str, shape: type[Stored], newest: int) -> Stored:
    """Decode stored JSON as `shape`. Raises UsageError first if its format version is above `newest`."""
    version = msgspec.json.decode(text, type=_Versioned).format_version
    if version > newest:
        raise UsageError(f"{path} has format version {version}; this perdure reads up to {newest}, so upgrade it")
    return msgspec.json.decode(text, type=shape)


class Record(Struct, frozen=True):
    """The contents of `run.json`."""

    format_version: int
    run_id: str
    launch: Launch
    checkpoint_dir: str | None = None  # None if the checkpoints are in the run directory
    # Whether the checkpoint folder records this run as an owner. None if written before perdure recorded owners.
    started: bool | None = None
    path: str | None = None  # the run directory at its last launch; a copy of the directory finds its original by it

    def checkpoints_of(self, run_dir: Path) -> str:
        """The path or URL of the checkpoint folder."""
        return self.checkpoint_dir or str(run_dir.absolute() / "checkpoints")


def read_record(run_dir: Path) -> Record | None:
    """Read `run.json`. Returns None if there is none, and raises UsageError if it cannot be read."""
    path = run_dir / "run.json"
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_RECORD_SIZE + 1)
        if len(text) > _MAX_RECORD_SIZE:
            raise UsageError(f"{path} is larger than {_MAX_RECORD_SIZE >> 20} MB, so it is no record of perdure's")
        return decode_versioned(text, str(path), Record, FORMAT_VERSION)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


class RunDir:
    """A run directory that this process has locked."""

    _record: Record
    _stored: Record | None

    def __init__(
        self,
        path: Path,
        launch: Launch,
        *,
        checkpoint_dir: str | None = None,
        start_over: Callable[[str], None] | None = None,
        guard: Callable[[JobLock], AbstractContextManager[bool]] = lambda lock: nullcontext(True),
        job: str | None = None,
    ) -> None:
        """Create and lock the directory, and read its record. Processes that give the same `job` share it.

        `start_over` is given for `--fresh`, and counts only in the first process to take the lock. It is called with a
        label for the old run, whose files then move to `replaced/LABEL`. Both happen inside the context manager that
        `guard` returns, and only if that yields True.
        """
        self.path = path.absolute()
        self.checkpoint_dir = checkpoint_dir  # once given, it is remembered
        self.earlier_checkpoints: str | None = None  # the previous checkpoint folder, if this launch changes it
        self.logs = self.path / "logs"
        self.notices: list[str] = []
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock = JobLock(self.path / "lock", job)
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                if start_over:
                    self._start_over(start_over, guard(self.lock) if self.lock.first else nullcontext(False))
                self._open_record(launch)
                on_failure.pop_all()
            self.lock.admit_others()
        except OSError as error:
            file = f" ({error.filename})" if error.filename not in (None, str(self.path)) else ""
            raise UsageError(f"cannot use {self.path} as the run directory: {error.strerror}{file}") from None
        self.launch = launch
        self.had_started = self._record.started is not False
        self.predates_owners = self._record.started is None and not self.earlier_checkpoints
        _log.debug("opened %s as run %s (started before: %s)", self.path, self.run_id, self.had_started)

    @property
    def run_id(self) -> str:
        return self._record.run_id

    @property
    def checkpoints(self) -> str:
        return self._record.checkpoints_of(self.path)

    def remember_launch(self) -> None:
        """Write `run.json`. Call it once the launch is known to fit the run: a refused launch must change nothing."""
        if (record := self._record) != self._stored:
            write_atomically(self.path / "run.json", [msgspec.json.format(msgspec.json.encode(record))])
            self._stored = record
            _log.debug("wrote run.json of run %s", record.run_id)

    def remember_start(self) -> None:
        """Record that the run has started. From now on it refuses a folder that another run has continued."""
        self._record = replace(self._record, started=True)
        self.remember_launch()

    def join(self, run_id: str) -> None:
        """Adopt the job's run id. Hosts with separate run directories share one id, so any can relaunch the job."""
        if run_id != self.run_id:
            _log.debug("run %s adopts the job's id, %s", self.run_id, run_id)
            self._record = replace(self._record, run_id=run_id)

    def close(self) -> None:
        self.lock.close()

    def journal(self, host_id: str | None) -> Path:
        """The event file of the run, or of one host. Each has one writer at a time, as NFS mixes up appends."""
        return self.path / "events" / f"{host_id}.jsonl" if host_id else self.path / JOURNAL_FILE

    def _start_over(self, start_over: Callable[[str], None], guard: AbstractContextManager[bool]) -> None:
        with guard as allowed:
            if allowed:
                _log.debug("--fresh: moving the old run in %s aside", self.path)
                start_over(label := f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
                self._move_old_run_aside(label)
            else:
                self.notices.append("--fresh is ignored, since another host of this job is running")

    def _open_record(self, launch: Launch) -> None:
        stored = self._stored = read_record(self.path)
        self.launched_before = stored is not None
        path = printable(str(self.path))
        if stored:
            self.checkpoint_dir = self.checkpoint_dir or stored.checkpoint_dir
            if changes := launch.changes_since(stored.launch):
                self.notices.append(f"changed since the last start: {', '.join(changes)}")
        if stored and self.lock.first and self._shares_its_originals_folder(stored):
            self.notices.append(
                f"{path} is a copy of {stored.path} with the same checkpoint folder, so it is a new run"
            )
            stored = None
        if stored is None:
            self._record = Record(FORMAT_VERSION, secrets.token_hex(6), launch, self.checkpoint_dir, False, path)
            self.remember_launch()
        else:
            if self.checkpoint_dir != stored.checkpoint_dir:
                self.earlier_checkpoints = stored.checkpoints_of(self.path)
            continuing = launch.continuing(stored.launch)
            self._record = replace(stored, launch=continuing, checkpoint_dir=self.checkpoint_dir, path=path)

    def _shares_its_originals_folder(self, stored: Record) -> bool:
        """Whether this directory is a copy of another that still exists and uses the same checkpoint folder.

        With one run id, the two would delete each other's checkpoints. A directory that was moved has no original.
        """
        with ignoring(OSError, UsageError):
            if self.checkpoint_dir and stored.path and not self.path.samefile(stored.path):
                original = read_record(Path(stored.path))
                if original and original.run_id == stored.run_id:
                    return self.checkpoint_dir == (original.checkpoint_dir or f"{stored.path}/checkpoints")
        return False

    def _move_old_run_aside(self, label: str) -> None:
        """Move the entries to `replaced/LABEL`. The directory stays: it may be a mount point or a working directory."""
        if not (self.path / "run.json").exists() and not (self.path / "checkpoints").exists():
            return
        aside = self.path / "replaced" / label
        old = [entry for entry in self.path.iterdir() if entry.name not in ("lock", "replaced")]
        if Path.cwd().is_relative_to(self.path.resolve()):  # the script and its data live here too
            ours: tuple[str, ...] = ("run.json", "checkpoints", JOURNAL_FILE, "events", "logs", "launches")
            ours += ("metrics.jsonl", "tensorboard", "wandb", "stacks", ".claims")
            ours += ("daemons", "excluded", "rollbacks")
            old = [entry for entry in old if entry.name in ours]
        aside.mkdir(parents=True)
        for entry in old:
            entry.rename(aside / entry.name)
        self.notices.append(f"the old run is now in {aside}")
