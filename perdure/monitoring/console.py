"""The daemon's stdout and stderr, safe to write to even if the pipe, file or terminal behind them stalls or fails.

The debug log is written through here, so this module logs nothing itself.
"""

import fcntl
import io
import os
import select
import signal
import stat
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

BACKLOG = 1 << 20  # bytes that may wait for a reader
STALL = 3.0  # seconds without progress, after which a reader is no longer waited for
READ_SIZE = 1 << 16  # all that a pipe holds, so a read never ends inside a worker's write

_MOST_QUEUED = 4 * BACKLOG
_SOURCES_AT_ONCE = 16  # so that one turn of reading cannot fill the queue
_OWN_WRITE_WAIT = 0.1
_LONGEST_FLUSH = 30.0
_LEAST_RESERVE, _MOST_RESERVE = 1 << 20, 1 << 30


class DiskReserve:
    """Drops workers' output before it takes the disk space that the next checkpoint needs."""

    def __init__(self) -> None:
        self.checkpoint_size = 0
        self._device = self._blocks = -1

    def keep_for(self, folder: str) -> None:
        with suppress(OSError):
            self._device, self._blocks = os.stat(folder).st_dev, os.statvfs(folder).f_blocks

    def allows(self, descriptor: int, size: int) -> bool:
        with suppress(OSError):
            if self.checkpoint_size and stat.S_ISREG((file := os.fstat(descriptor)).st_mode):
                disk = os.fstatvfs(descriptor)
                # Subvolumes and overlays of one disk have device numbers of their own, but all give its size.
                if disk.f_blocks and (file.st_dev == self._device or disk.f_blocks == self._blocks):  # FUSE may give 0
                    reserve = min(2 * self.checkpoint_size + _LEAST_RESERVE, _MOST_RESERVE)
                    return disk.f_bavail * disk.f_frsize - size >= reserve
        return True


class _Chunk(NamedTuple):
    data: bytes
    own: bool  # the daemon's, and not a worker's
    dropped_before: int


class Writer:
    """Writes to one destination on a thread. Output that it does not accept is dropped, and a line says how much."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.for_workers = descriptor  # for the fork server
        self._queue: deque[_Chunk] = deque()
        self._queued = self._dropped = 0
        self._waiting_since = 0.0
        self._changed = threading.Condition()
        self._sources: dict[int, Callable[[bytes], None]] = {}  # what keeps a copy, by the descriptor to read
        self._readable = select.epoll()
        self._is_terminal = os.isatty(descriptor)
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        for work in (self._write_all, self._relay):
            threading.Thread(target=work, name="perdure-output", daemon=True).start()
        if not self._is_terminal:
            self.for_workers = self.open_source(lambda data: None)

    def open_source(self, keep: Callable[[bytes], None]) -> int:
        """A descriptor whose output comes here, and to `keep` too. It is a terminal if the destination is one."""
        ours, theirs = os.openpty() if self._is_terminal else os.pipe()
        os.set_blocking(ours, False)
        if self._is_terminal:
            modes = termios.tcgetattr(theirs)
            modes[1] &= ~termios.OPOST  # the real terminal turns "\n" into "\r\n"
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
            self._copy_size(ours)
        with self._changed:
            self._sources[ours] = keep
            self._readable.register(ours, select.EPOLLIN)
        return theirs

    def catch_up(self) -> None:
        """Take in what the workers have written so far."""
        with self._changed:
            if self._queued < 2 * BACKLOG:  # else each call pulls in more than a slow reader takes, and some is lost
                self._read_sources()

    def write_own(self, data: bytes) -> None:
        """Queue the daemon's own output.

        This runs on the event loop, so it waits briefly, and only on an empty queue.
        """
        with self._changed:
            idle = not self._queue
            self.catch_up()  # what the workers wrote before comes first
            self._enqueue(data, own=True)
            if idle:
                self._changed.wait_for(lambda: not self._queue, _OWN_WRITE_WAIT)

    def write(self, data: bytes) -> None:
        """Queue workers' output. This waits for a slow reader, but not for one that has stalled."""
        with self._changed:
            self._wait_until_below(BACKLOG)
            self._enqueue(data, own=False)

    def flush(self) -> None:
        with self._changed:
            self._read_sources()
            self._wait_until_below(1, time.monotonic() + _LONGEST_FLUSH)

    def _relay(self) -> None:
        while True:
            _wait_for(self._readable.fileno(), select.POLLIN)
            with self._changed:
                self._wait_until_below(BACKLOG)
                self._read_sources(_SOURCES_AT_ONCE)

    def _read_sources(self, most: int = -1) -> None:
        for source, _ in self._readable.poll(0, most):
            data, ended = _read_available(source)
            if data:
                self._sources[source](data)
                self._enqueue(data, own=False)
            if ended:
                self._readable.unregister(source)
                del self._sources[source]
                os.close(source)
            elif self._is_terminal:
                self._copy_size(source)

    def _copy_size(self, terminal: int) -> None:
        with suppress(OSError):  # the real one has hung up
            fcntl.ioctl(terminal, termios.TIOCSWINSZ, fcntl.ioctl(self.descriptor, termios.TIOCGWINSZ, bytes(8)))

    def _wait_until_below(self, size: int, deadline: float = float("inf")) -> None:
        while self._queued >= size and (left := min(self._waiting_since + STALL, deadline) - time.monotonic()) > 0:
            self._changed.wait(left)

    def _enqueue(self, data: bytes, own: bool) -> None:
        stalled = time.monotonic() - self._waiting_since >= STALL
        if self._queued >= (BACKLOG if stalled and not own else _MOST_QUEUED):
            self._dropped += len(data)
        elif data:
            if not self._queue:
                self._waiting_since = time.monotonic()
            self._queue.append(_Chunk(data, own, self._dropped))
            self._queued, self._dropped = self._queued + len(data), 0
            self._changed.notify_all()

    def _write_all(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # or `stty tostop` stops a daemon in the background
        unwritten = 0
        while True:
            with self._changed:
                data, own, dropped_before = self._changed.wait_for(lambda: self._queue)[0]
            unwritten += dropped_before
            if not own and not disk_reserve.allows(self.descriptor, len(data)):
                unwritten += len(data)
            else:
                if unwritten and not self._put(_dropped_notice(unwritten)):
                    unwritten = 0
                unwritten += self._put(data)
            with self._changed:
                self._queue.popleft()
                self._queued -= len(data)
                self._waiting_since = time.monotonic()
                self._changed.notify_all()

    def _put(self, data: bytes) -> int:
        """Returns how many bytes the destination refused."""
        rest = memoryview(data)
        with suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(self.descriptor, rest if self._is_file else _first_lines(rest)) :]
                    self._waiting_since = time.monotonic()
                except BlockingIOError:  # another process has made it non-blocking
                    _wait_for(self.descriptor, select.POLLOUT)
        return len(rest)


class _Stream(io.RawIOBase):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._writer.write_own(bytes(data))
        return len(data)

    def fileno(self) -> int:
        return self._writer.descriptor

    def isatty(self) -> bool:
        return os.isatty(self._writer.descriptor)


# Like the streams themselves, these belong to the process.
writers: dict[int, Writer] = {}  # by descriptor: 1 and 2
disk_reserve = DiskReserve()


def install() -> None:
    """From here on no write to `sys.stdout` or `sys.stderr` blocks or fails. Call `flush` before exiting."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a socket would take a closed stream's number
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    writers[1] = Writer(os.dup(1))
    writers[2] = writers[1] if os.path.sameopenfile(1, 2) else Writer(os.dup(2))
    for number, name in ((1, "stdout"), (2, "stderr")):
        _never_block(number)
        stream = io.BufferedWriter(_Stream(writers[number]))
        encoding = getattr(getattr(sys, name), "encoding", None)
        setattr(sys, name, io.TextIOWrapper(stream, encoding, "backslashreplace", line_buffering=True))


def flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    for writer in set(writers.values()):
        writer.flush()


def for_workers(number: int) -> int | None:
    """What the fork server is given as that stream, or None for this process's own."""
    return writers[number].for_workers if writers else None


def open_for_a_worker(numbers: Collection[int], keep: Callable[[bytes], None]) -> dict[int, int]:
    """A descriptor for each of these streams of one worker, which the caller closes. `keep` gets a copy of both.

    Streams with one destination share a pipe or a terminal, which keeps their order.
    """
    opened: dict[Writer, int] = {}
    descriptors = {}
    for number in writers.keys() & numbers:
        with suppress(OSError):  # there are no pseudo-terminals, so the worker inherits the real one
            writer = writers[number]
            descriptors[number] = opened[writer] = (
                os.dup(opened[writer]) if writer in opened else writer.open_source(keep)
            )
    return descriptors


def catch_up() -> None:
    for writer in set(writers.values()):
        writer.catch_up()


def _read_available(source: int) -> tuple[bytes, bool]:
    """What there is to read, and whether all writers have closed their end. A terminal gives little at a time."""
    data = b""
    try:
        while len(data) < READ_SIZE:
            if not (block := os.read(source, READ_SIZE)):
                return data, True
            data += block
    except OSError as error:
        return data, not isinstance(error, BlockingIOError)
    return data, False


def _never_block(number: int) -> None:
    """Make the descriptor non-blocking, for C code that writes to it directly.

    It is reopened first, so that the shell's copy keeps its mode.
    """
    if os.isatty(number) or stat.S_ISFIFO(os.fstat(number).st_mode):
        with suppress(OSError):
            reopened = os.open(f"/proc/self/fd/{number}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            os.dup2(reopened, number)
            os.close(reopened)


def _wait_for(descriptor: int, event: int) -> None:
    poller = select.poll()
    poller.register(descriptor, event)
    poller.poll()


def _first_lines(data: memoryview) -> bytes:
    """The whole lines that fit in one atomic pipe write.

    Such a write ends as soon as there is room, so a reader's progress shows however slow it is.
    """
    piece = bytes(data[: select.PIPE_BUF])
    return piece if len(piece) == len(data) else piece[: piece.rfind(b"\n") + 1] or piece


def _dropped_notice(size: int) -> bytes:
    return f"\nperdure: {size:,} bytes of output could not be written here, and were dropped\n".encode()
