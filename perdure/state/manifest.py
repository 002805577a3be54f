"""The manifest: the file whose presence commits a checkpoint, and whose checksums vouch for it."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash
from msgspec import Meta, Struct

from perdure.files import write_atomically
from perdure.run_dir import read_versioned
from perdure.state.snapshot import SnapshotId, Source

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"
NAME_PATTERN = r"\A(?!step-\d)\w[\w.=+-]{0,99}\Z"

_BLOCK = 1 << 22
_MAX_MANIFEST_SIZE = 1 << 26


class Damaged(Exception):
    """A checkpoint is not as it was written."""


class File(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=r"\A[\w-]+\.safetensors\Z")]
    size: int
    xxh3_128: str


class Manifest(Struct, frozen=True):
    format_version: int
    id: SnapshotId
    names: list[Annotated[str, Meta(pattern=NAME_PATTERN)]]
    replicated: list[File]
    ranks: Annotated[list[File], Meta(min_length=1)]

    def write(self, folder: Path) -> None:
        write_atomically(folder / FILE_NAME, [msgspec.json.format(msgspec.json.encode(self))])

    def verify(self, folder: Path) -> None:
        for file in self.replicated + self.ranks:
            try:
                with (folder / file.name).open("rb") as stored:
                    size = os.fstat(stored.fileno()).st_size
                    if size != file.size:
                        raise Damaged(f"{file.name} has {size:,} bytes, not {file.size:,}")
                    checksum = xxhash.xxh3_128()
                    for block in read_blocks(stored.fileno()):
                        checksum.update(block)
            except OSError as error:
                raise Damaged(f"{file.name}: {error.strerror}") from None
            if checksum.hexdigest() != file.xxh3_128:
                raise Damaged(f"{file.name} does not match its checksum")

    def source(self, folder: Path, rank: int) -> Source:
        own = self.ranks[rank if rank < len(self.ranks) else 0]  # an added rank starts as a copy of rank 0
        replicated = [os.fsencode(folder / file.name) for file in self.replicated]
        return Source(self.id, "storage", len(self.ranks), os.fsencode(folder / own.name), replicated)


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        if path.stat().st_size > _MAX_MANIFEST_SIZE:
            raise Damaged(f"{FILE_NAME} is larger than {_MAX_MANIFEST_SIZE >> 20} MB")
        return read_versioned(path, Manifest, FORMAT_VERSION)
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise Damaged(f"{FILE_NAME}: {error}") from None


def read_blocks(descriptor: int, offset: int = 0, end: int = sys.maxsize) -> Iterator[bytes]:
    while offset < end and (block := os.pread(descriptor, min(_BLOCK, end - offset), offset)):
        offset += len(block)
        yield block
