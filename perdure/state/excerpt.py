"""Cutting a host's whole copy of the replicated state anew, so that each host writes only its part."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perdure.state.layout import CHUNKS_KEY, DTYPE_CODES, Chunk, Layout, Spec, slice_of
from perdure.state.manifest import read_blocks
from perdure.state.snapshot import Part

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


class _Piece(NamedTuple):
    offset: int  # in its tensor, in bytes
    size: int
    descriptor: int
    position: int  # in its file


def excerpt(slices: Sequence[int], part: Part) -> Iterator[bytes]:
    """The bytes of a safetensors file that holds `part` of what the files `slices` hold together.

    The cut depends on the tensors alone, so it is the same on hosts with different numbers of ranks.
    """
    pieces: defaultdict[Spec, list[_Piece]] = defaultdict(list)
    for descriptor in slices:
        for spec, piece in _contents(descriptor):
            pieces[spec].append(piece)
    layout = Layout(slice_of(sorted(pieces), part.index, part.count))
    yield layout.header
    for chunk in layout.chunks:
        for offset, size, descriptor, position in sorted(pieces[chunk.spec]):
            begin, end = max(0, chunk.offset - offset), min(size, chunk.offset + chunk.size - offset)
            yield from read_blocks(descriptor, position + begin, position + end)


def _contents(descriptor: int) -> Iterator[tuple[Spec, _Piece]]:
    length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
    header = json.loads(os.pread(descriptor, length, 8))
    places = json.loads(header.pop("__metadata__")[CHUNKS_KEY])
    for key, entry in header.items():
        place = places.get(key)
        spec = Spec(key, _DTYPES[entry["dtype"]], tuple((place or entry)["shape"]))
        offset = Chunk(spec, range(place["offsets"][0])).size if place else 0
        begin, end = entry["data_offsets"]
        yield spec, _Piece(offset, end - begin, descriptor, 8 + length + begin)
