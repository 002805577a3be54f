"""A checkpoint's `manifest.json`. Writing it commits the checkpoint, and it holds each file's size and checksum."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Annotated, NamedTuple, NoReturn

import msgspec
from msgspec import Meta, Struct

from perdure.errors import Damaged, UsageError
from perdure.run.directory import decode_versioned
from perdure.state.checkpoints.folders import Folder, Unavailable
from perdure.state.format.checksums import File, VerifiedFile, verify_contents
from perdure.state.restore.ranges import Readable
from perdure.state.snapshots.records import SnapshotId, Source, rank_of

_log = logging.getLogger(__name__)

FORMAT_VERSION = 2
FILE_NAME = "manifest.json"
NAME_PATTERN = r"\A(?!step-\d)\w[\w.=+-]{0,99}\Z"

_MAX_MANIFEST_SIZE = 1 << 26
# Only these errors count as damage. Others, such as a stale NFS handle, may clear, and a checkpoint that is taken
# for damaged is eventually deleted.
_WRONG_KIND = (IsADirectoryError, NotADirectoryError)
_FILES_AT_ONCE = 4


def checked_name(name: str) -> str:
    """`name`, if a checkpoint can have it. Raises UsageError otherwise."""
    if not isinstance(name, str) or not re.match(NAME_PATTERN, name):
        raise UsageError(
            f"{name!r:.200} cannot name a checkpoint: use up to 100 letters, digits and _ . = + -, and not step-N"
        )
    return name


class Manifest(Struct, frozen=True, omit_defaults=True):
    """The contents of `manifest.json`."""

    format_version: int
    id: SnapshotId
    names: list[Annotated[str, Meta(pattern=NAME_PATTERN)]]
    replicated: list[File]
    ranks: Annotated[list[File], Meta(min_length=1)]
    epoch: int
    time: Annotated[float, Meta(ge=0, le=1e11)]  # of its commit
    frozen: dict[int, File] = {}  # by rank. Frozen tensors that are replicated have their files among `replicated`

    @property
    def files(self) -> list[File]:
        return [*self.ranks, *self.replicated, *self.frozen.values()]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Checkpoint(NamedTuple):
    """A committed checkpoint: its folder and its manifest."""

    folder: Folder
    manifest: Manifest

    @classmethod
    def open(cls, folder: Folder) -> "Checkpoint":
        """Read the manifest. Raises Damaged if it is missing or invalid, and Unavailable if the storage fails."""
        with _reading(folder, FILE_NAME):
            if folder.size(FILE_NAME) > _MAX_MANIFEST_SIZE:
                raise Damaged(f"{FILE_NAME} is larger than {_MAX_MANIFEST_SIZE >> 20} MB")
            text = b"".join(folder.blocks(FILE_NAME))
        try:
            return cls(folder, decode_versioned(text, f"{folder}/{FILE_NAME}", Manifest, FORMAT_VERSION))
        except (msgspec.DecodeError, RecursionError) as error:
            raise Damaged(f"{FILE_NAME}: {error}") from None

    @property
    def source(self) -> Source:
        manifest, location = self.manifest, os.fsencode(str(self.folder))
        return Source(manifest.id, "storage", len(manifest.ranks), len(manifest.replicated), location)

    def open_file(self, number: int, on_damage: Callable[[Damaged], NoReturn]) -> Readable:
        """Open a file by its number in the `Source`. If it has a table, whatever is read from it is verified."""
        file = self.manifest.files[number] if number >= 0 else self.manifest.frozen[rank_of(number)]
        return VerifiedFile(self.folder, file, on_damage) if file.block_size else self.folder.open(file.name)

    def write_manifest(self) -> None:
        self.folder.write(FILE_NAME, [msgspec.json.format(msgspec.json.encode(self.manifest))])

    def verify(self, *, thorough: bool = True, in_parallel: bool = True) -> None:
        """Raise Damaged unless every file matches. Sizes come first: they show the commonest damage without a read.

        Unless `thorough`, the contents of files that have a table are left to whoever reads them.
        """
        files = self.manifest.files
        to_read = [file for file in files if thorough or not file.block_size]
        _log.debug(
            "verifying the sizes of %d files in %s, and the contents of %d", len(files), self.folder, len(to_read)
        )
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            for check, checked in ((self._verify_sizes, files), (self._verify_contents, to_read)):
                list(pool.map(check, checked) if in_parallel else map(check, checked))

    def verify_file(self, file: File) -> None:
        self._verify_sizes(file)
        self._verify_contents(file)

    def _verify_sizes(self, file: File) -> None:
        for name, expected in file.sizes.items():
            with _reading(self.folder, name):
                if (size := self.folder.size(name)) != expected:
                    raise Damaged(f"{name} has {size:,} bytes, not {expected:,}")

    def _verify_contents(self, file: File) -> None:
        with _reading(self.folder, file.name):
            verify_contents(self.folder, file)


@contextmanager
def _reading(folder: Folder, name: str) -> Iterator[None]:
    """Raise an error in reading the file `name` as Damaged if the storage did answer, and else as Unavailable."""
    try:
        yield
    except Unavailable:
        raise
    except FileNotFoundError:
        raise Damaged(f"{name} is missing") from None
    except _WRONG_KIND as error:
        raise Damaged(f"{name}: {error.strerror}") from None
    except OSError as error:
        raise Unavailable.of(error, f"{folder}/{name}") from None
