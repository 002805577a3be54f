"""The run directory's lock, which all hosts of one job share and which keeps every other job out."""

import fcntl
import logging
import os
import secrets
import socket
import struct
import time
from pathlib import Path

from perdure.errors import UsageError

_log = logging.getLogger(__name__)

# Two bytes of the file are locked separately. The first is exclusive, and held while a process opens the directory.
# The second is shared by all processes of the job for as long as they run.
_OPENING_BYTE, _IN_USE_BYTE = 0, 1
_OPENING_TIMEOUT = 60.0
_FLOCK = struct.Struct("hhqqi4x")  # the kernel's `struct flock`
_WHOLE_FILE = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def hold(descriptor: int) -> None:
    """Lock a file until `descriptor` is closed. This process may open and close it elsewhere, and keeps the lock."""
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)


def is_locked(path: Path) -> bool:
    """Whether any process has a lock on the file. Asking would release a `JobLock` of the caller's own."""
    try:
        with path.open("rb") as file:
            return bool(_FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))[0] != fcntl.F_UNLCK)
    except (FileNotFoundError, NotADirectoryError):
        return False


def how_to_fork(source: object) -> str:
    """The advice that ends a refusal: how to start a separate run from `source`."""
    return f"to fork, give a new run a --run-dir and a --checkpoint-dir of its own, and --resume-from {source}"


class JobLock:
    """A lock on a file. It uses POSIX locks: unlike flock, they work over NFS and forked children do not hold them."""

    def __init__(self, path: Path, job: str | None) -> None:
        """Take the lock, or raise UsageError if another job holds it. With `job` None, it is never shared.

        Other processes, even of this job, wait here until this one calls `admit_others`.
        """
        self.folder = path.parent
        self.job = job
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _log.debug("locking %s", path)
        deadline = time.monotonic() + _OPENING_TIMEOUT
        while not self._try(fcntl.LOCK_EX, _OPENING_BYTE):
            if time.monotonic() > deadline:
                self.close()
                raise UsageError(f"another process has been opening {path.parent} for {_OPENING_TIMEOUT:.0f} s")
            time.sleep(0.01)  # the blocking call has no deadline
        self.first = self._try(fcntl.LOCK_EX, _IN_USE_BYTE)
        lines = os.read(self._file, 1 << 16).decode(errors="replace").split("\n")
        # `token` identifies this unbroken period of holding the lock. `previous_token` identifies the period before
        # it, whose holders have therefore all exited.
        holder, its_job, self.token, self.previous_token = [*lines, "", "", ""][:4]
        if self.first:
            self.token, self.previous_token = secrets.token_hex(8), self.token
            lines = [f"process {os.getpid()} on {socket.gethostname()}", ascii(job), self.token, self.previous_token]
            os.ftruncate(self._file, os.pwrite(self._file, "\n".join(lines).encode(), 0))
        elif job is None or its_job != ascii(job):
            _log.debug("%s is locked by another job (%s)", path, holder)
            self.close()
            raise UsageError(f"{self.folder} is in use by another job ({holder}); {how_to_fork(self.folder)}")
        self._try(fcntl.LOCK_SH, _IN_USE_BYTE)
        _log.debug("locked %s, %s", path, "as its first holder" if self.first else f"shared with {holder}")

    def admit_others(self) -> None:
        """Let the next process open the directory, now that this one has finished setting it up."""
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _OPENING_BYTE)

    def close(self) -> None:
        _log.debug("closing the lock of %s", self.folder)
        os.close(self._file)

    def _try(self, kind: int, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, kind | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:  # ENOLCK, ENOSYS or EOPNOTSUPP, whose own words do not say what is missing
            self.close()
            cause = f"its file system gives no POSIX locks (fcntl: {error.strerror})"
            advice = "mount it with them (Lustre: -o flock; NFSv3: a running lock service), or give another --run-dir"
            raise OSError(error.errno, f"{cause}; {advice}") from error
        return True
