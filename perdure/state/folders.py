"""A folder of files, on this machine or at an fsspec URL."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, Self
from urllib.parse import urlsplit

from perdure.errors import UsageError
from perdure.files import scratch_name, sync_directory, write_atomically
from perdure.state.ranges import Fetched, LocalBytes, Range, Readable, gathered, read_blocks
from perdure.state.snapshot import Descriptor

_REQUEST_SIZE = 1 << 25
_REQUESTS_AT_ONCE = 8


class Unavailable(OSError):
    """The storage does not answer, or refuses. That says nothing about what it holds."""


class Folder(Protocol):
    """`str` gives its path or URL. What is not there raises FileNotFoundError."""

    is_local: bool

    def __truediv__(self, name: str) -> Self: ...

    def names(self) -> list[str]:
        """Of its entries. A folder that does not exist has none."""

    def size(self, name: str) -> int: ...

    def blocks(self, name: str) -> Iterator[bytes]: ...

    def open(self, name: str) -> Readable: ...

    def write(self, name: str, blocks: Iterable[bytes]) -> None:
        """Whole or not at all."""

    def remove(self, name: str) -> None:
        """A file or a folder, if it is there."""

    def move(self, name: str, into: str) -> None:
        """Into the subfolder `into`."""

    def link(self, name: str, target: str) -> None:
        """A convenience that not every storage offers, so nothing may depend on it."""


def open_folder(location: str | os.PathLike[str]) -> Folder:
    text = os.fspath(location)
    if "://" in text and not text.startswith("file://"):
        return RemoteFolder(text.rstrip("/"))
    return LocalFolder(Path(text.removeprefix("file://")).expanduser().absolute())


def split(location: str) -> tuple[Folder, str]:
    """The folder that `location` is in, and its name there."""
    parent, _, name = str(open_folder(location)).rpartition("/")
    return open_folder(parent or "/"), name


class LocalFolder:
    is_local = True

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    def names(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self.path)
        return []

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def blocks(self, name: str) -> Iterator[bytes]:
        yield from read_blocks(Descriptor(os.open(self.path / name, os.O_RDONLY)))

    def open(self, name: str) -> Readable:
        return LocalBytes(Descriptor(os.open(self.path / name, os.O_RDONLY)))

    def write(self, name: str, blocks: Iterable[bytes]) -> None:
        if not self.path.is_dir():
            self.path.mkdir(parents=True, exist_ok=True)
            sync_directory(self.path.parent)
        write_atomically(self.path / name, blocks)

    def remove(self, name: str) -> None:
        if (path := self.path / name).is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def move(self, name: str, into: str) -> None:
        (self.path / into).mkdir(parents=True, exist_ok=True)
        (self.path / name).rename(self.path / into / name)

    def link(self, name: str, target: str) -> None:
        with suppress(OSError):
            link = scratch_name(self.path / name)
            link.symlink_to(target)
            link.replace(self.path / name)


class RemoteFolder:
    """It takes its endpoint and credentials from the environment, as fsspec and its drivers do."""

    is_local = False

    def __init__(self, url: str, system: tuple[Any, str] | None = None) -> None:
        self._url = url
        self._fs, self._path = system or _file_system(url)

    def __str__(self) -> str:
        return self._url

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self._url}/{name}", (self._fs, self._at(name)))

    def names(self) -> list[str]:
        with suppress(FileNotFoundError), self._explained():
            paths = [path.rstrip("/") for path in self._fs.ls(self._path, detail=False)]
            return [path.rpartition("/")[2] for path in paths if path != self._path]
        return []

    def size(self, name: str) -> int:
        with self._explained():
            return int(self._fs.size(self._at(name)))

    def blocks(self, name: str) -> Iterator[bytes]:
        return self._read(name, [Range(0, self.size(name))])

    def open(self, name: str) -> Readable:
        return Fetched(lambda ranges: gathered(self._read(name, ranges)))

    def write(self, name: str, blocks: Iterable[bytes]) -> None:
        with self._explained():
            if not self._fs.async_impl:  # object stores have no folders, and would make a bucket
                self._fs.makedirs(self._path, exist_ok=True)
            file = self._fs.open(self._at(name), "wb")
            try:
                file.writelines(blocks)
                file.close()
            except BaseException:
                with suppress(Exception):  # closing would publish the part that was written
                    file.discard()
                with suppress(AttributeError):
                    file.closed = True
                raise

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._explained():
            self._fs.rm(self._at(name), recursive=True)

    def move(self, name: str, into: str) -> None:
        with self._explained():
            for path in self._fs.find(self._at(name)):
                self._fs.makedirs(parent := self._at(into) + path.removeprefix(self._path).rpartition("/")[0], True)
                self._fs.mv(path, f"{parent}/{path.rpartition('/')[2]}")

    def link(self, name: str, target: str) -> None:
        return

    def _read(self, name: str, ranges: Sequence[Range]) -> Iterator[bytes]:
        requests: list[Range] = []
        for begin, end in ranges:
            if requests and requests[-1].end == begin:
                begin = requests.pop().begin
            requests += [Range(at, min(end, at + _REQUEST_SIZE)) for at in range(begin, end, _REQUEST_SIZE)]
        for first in range(0, len(requests), _REQUESTS_AT_ONCE):
            begins, ends = map(list, zip(*requests[first : first + _REQUESTS_AT_ONCE], strict=True))
            with self._explained():
                for block in self._fs.cat_ranges([self._at(name)] * len(begins), begins, ends):
                    if isinstance(block, Exception):
                        raise block
                    yield block

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:  # each driver has errors of its own
            raise Unavailable(f"{self._url}: {error or type(error).__name__}") from None


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec  # only those who use a URL wait for this

    try:
        if urlsplit(url).scheme == "memory":
            raise UsageError(f"cannot use {url}: what is kept there goes with the process")
        if urlsplit(url).password:
            raise UsageError("a URL with a password would show in logs; give it in fsspec's FSSPEC_* variables")
        system, path = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
    except (ValueError, ImportError, OSError) as error:
        raise UsageError(f"cannot use {url}: {error}") from None
    return system, path.rstrip("/")
