"""How a command such as `perdure save` reaches a daemon: through files in the run directory.

Each daemon has a folder under `daemons/`, and holds a lock on its record there while it lives. A command writes
`TOKEN.request` into that folder. The daemon renames it to `TOKEN.taken`, and later writes `TOKEN.answer`. So it works
from any host, needs no port, and is open to exactly those who may write the run directory.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from perdure.errors import ignoring
from perdure.run.files import scratch_name
from perdure.run.lock import hold, is_locked

_RECORD = "daemon.json"
_MAX_REQUEST = 1 << 16


class Daemon(Struct, frozen=True):
    """What a daemon says of itself in its folder."""

    id: str
    host: str
    pid: int
    url: str

    @property
    def label(self) -> str:
        return f"{self.host}:{self.pid}"

    def is_named(self, name: str) -> bool:
        return name in (self.host, self.label)


class _Request(Struct, frozen=True, kw_only=True, tag=True):
    timeout: float  # seconds, after which the daemon stops working on it


class Save(_Request, frozen=True):
    name: str | None


class Stop(_Request, frozen=True):
    pass


class RollBack(_Request, frozen=True):
    to: str
    skip_batches: int


class Exclude(_Request, frozen=True):
    host: str


class Stacks(_Request, frozen=True):
    """The answer's text is JSON: each rank's stack, by rank."""


class Status(_Request, frozen=True):
    """The answer's text is the JSON of /status."""


Request = Save | Stop | RollBack | Exclude | Stacks | Status


class Answer(Struct, frozen=True):
    """A refusal has changed nothing. "elsewhere" means that another daemon has to be asked, and the text says why."""

    outcome: Literal["done", "refused", "failed", "elsewhere"]
    text: str


def living_daemons(run_dir: Path) -> list[Daemon]:
    """The run's daemons, oldest first."""
    return _recorded(run_dir, locked=True)


def unlocked_daemons(run_dir: Path) -> list[Daemon]:
    """Those that were killed, and those on other hosts if the file system's locks do not hold between hosts."""
    return _recorded(run_dir, locked=False)


def _recorded(run_dir: Path, *, locked: bool) -> list[Daemon]:
    daemons = []
    for name in sorted(_names(run_dir / "daemons")):
        with ignoring(OSError, msgspec.DecodeError):
            if is_locked(record := run_dir / "daemons" / name / _RECORD) == locked:
                daemons.append(msgspec.json.decode(record.read_bytes(), type=Daemon))
    return daemons


def excluded_hosts(run_dir: Path) -> list[str]:
    """The names that `perdure exclude` was given. Each is an empty file, which fits on a full disk."""
    return sorted(map(unquote, _names(run_dir / "excluded")))


def set_excluded(run_dir: Path, host: str, excluded: bool) -> None:
    marker = _make_folder(run_dir / "excluded", run_dir) / quote(host, safe=":")
    marker.touch() if excluded else marker.unlink(missing_ok=True)


class Inbox:
    """A daemon's side. Its methods do blocking I/O, and raise OSError."""

    def __init__(self, run_dir: Path, me: Daemon) -> None:
        self._run_dir = run_dir
        self._me = me
        self._folder = run_dir / "daemons" / me.id
        self._lock: int | None = None

    def take(self) -> Iterator[tuple[str, Request | None]]:
        """Yield each new request with its token, or with None if this version cannot read it."""
        if _RECORD not in (names := _names(self._folder)):
            self._register()
        for token in (name.removesuffix(".request") for name in names if name.endswith(".request")):
            request = None
            with ignoring(FileNotFoundError):  # the command has withdrawn it
                taken = (self._folder / f"{token}.request").rename(self._folder / f"{token}.taken")
                with ignoring(msgspec.DecodeError, RecursionError), taken.open("rb") as file:
                    request = msgspec.json.decode(file.read(_MAX_REQUEST), type=Request)
                yield token, request

    def answer(self, token: str, answer: Answer) -> None:
        if (self._folder / f"{token}.taken").exists():  # or else the command has stopped waiting
            _publish(self._folder / f"{token}.answer", answer)

    def close(self) -> None:
        (self._folder / _RECORD).unlink(missing_ok=True)
        self._unlock()
        self._folder.rmdir()  # if a command has yet to read its answer, it removes the folder

    def _register(self) -> None:
        parent = _make_folder(self._folder.parent, self._run_dir)
        for name in _names(parent) if self._lock is None else ():
            if (record := parent / name / _RECORD).exists() and not is_locked(record):  # its daemon was killed
                shutil.rmtree(parent / name, ignore_errors=True)
        self._unlock()
        record = _make_folder(self._folder, self._run_dir) / _RECORD
        self._lock = os.open(scratch := record.with_suffix(".new"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        hold(self._lock)
        os.write(self._lock, msgspec.json.encode(self._me))
        os.fsync(self._lock)
        scratch.replace(record)

    def _unlock(self) -> None:
        if (lock := self._lock) is not None:
            self._lock = None
            os.close(lock)


class Call:
    """A command's side of one request. Creating it sends the request."""

    def __init__(self, run_dir: Path, daemon: Daemon, request: Request) -> None:
        self.daemon = daemon
        self._folder = run_dir / "daemons" / daemon.id
        self._token = secrets.token_hex(8)
        with ignoring(FileNotFoundError):  # the daemon has just ended, as `is_alive` will show
            _publish(self._file("request"), request)

    @property
    def is_alive(self) -> bool:
        return is_locked(self._folder / _RECORD)

    def answer(self) -> Answer | None:
        if (file := self._file("answer")).name in _names(self._folder):
            return msgspec.json.decode(file.read_bytes(), type=Answer)
        return None

    def withdraw(self) -> bool:
        """Take the request back if the daemon has not taken it, and return whether that was so."""
        with ignoring(FileNotFoundError):
            self._file("request").unlink()
            return True
        return False

    def close(self) -> None:
        with ignoring(OSError):
            for kind in ("request", "taken", "answer"):
                self._file(kind).unlink(missing_ok=True)
            self._folder.rmdir()  # which succeeds only after the daemon has ended

    def _file(self, kind: str) -> Path:
        return self._folder / f"{self._token}.{kind}"


def _names(folder: Path) -> list[str]:
    """A listing, and not a lookup of one name, since NFS caches that a name is missing."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _make_folder(folder: Path, like: Path) -> Path:
    """Create a folder that the same users may write as the folder `like`, whatever the umask."""
    if not folder.is_dir():
        folder.mkdir(exist_ok=True)
        with ignoring(OSError):
            os.chown(folder, -1, like.stat().st_gid)
        with ignoring(OSError):
            shutil.copymode(like, folder)
    return folder


def _publish(path: Path, message: Struct) -> None:
    scratch = scratch_name(path)
    try:
        scratch.write_bytes(msgspec.json.encode(message))
        with ignoring(OSError):
            scratch.chmod(0o644)  # the reader may be another user
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
