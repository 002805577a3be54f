"""A lock that all hosts of one job share, and that keeps every other job out."""

import fcntl
import os
import socket
import time
from pathlib import Path

from perdure.errors import UsageError

_DOOR, _ROOM = 0, 1  # bytes of the file: one process at a time stands in the door, and all of a job are in the room
_DOOR_TIMEOUT = 60.0


class JobLock:
    """POSIX locks, unlike flock, work over NFS and are not kept alive by forked children."""

    def __init__(self, path: Path, job: str | None) -> None:
        """With no `job`, nobody else gets in. Until `admit_others`, nobody else even gets to look."""
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _DOOR_TIMEOUT
        while not self._try(fcntl.LOCK_EX, _DOOR):
            if time.monotonic() > deadline:
                self.close()
                raise UsageError(f"another process has been opening {path.parent} for {_DOOR_TIMEOUT:.0f} s")
            time.sleep(0.01)  # the blocking call has no deadline
        self.first = self._try(fcntl.LOCK_EX, _ROOM)
        if self.first:
            os.ftruncate(self._file, 0)
            os.write(self._file, f"process {os.getpid()} on {socket.gethostname()}\n{job!a}".encode())
        else:
            holder, _, its_job = os.read(self._file, 1 << 16).decode(errors="replace").partition("\n")
            if job is None or its_job != ascii(job):
                self.close()
                raise UsageError(f"{path.parent} is in use by another job ({holder})")
        self._try(fcntl.LOCK_SH, _ROOM)

    def admit_others(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _DOOR)

    def close(self) -> None:
        os.close(self._file)

    def _try(self, kind: int, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, kind | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
