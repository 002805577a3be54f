"""Reading one rank's state back from a snapshot or a checkpoint, which are the same files."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from perdure.errors import UsageError
from perdure.state.layout import CHUNKS_KEY, VALUES_KEY
from perdure.state.snapshot import Source
from perdure.state.values import decode


class _Piece(NamedTuple):
    first_row: int
    rows_in_all: int | None  # None for a whole tensor
    file: Any


class SavedState:
    def __init__(self, source: Source, device: torch.device) -> None:
        self.source = source
        self._device = device
        self._pieces: defaultdict[str, list[_Piece]] = defaultdict(list)
        for path in (source.own, *source.replicated):
            file = safe_open(os.fsdecode(path), framework="pt")
            chunks = json.loads(file.metadata()[CHUNKS_KEY])
            for key in file.keys():  # noqa: SIM118 (it is not a mapping)
                place = chunks.get(key, {"offsets": [0], "shape": [None]})
                self._pieces[key].append(_Piece(place["offsets"][0], place["shape"][0], file))
        self._trees: dict[str, Any] = json.loads(self._tensor(VALUES_KEY).numpy().tobytes())

    def __iter__(self) -> Iterator[str]:
        return iter(self._trees)

    def load(self, key: str) -> Any:
        """The value saved under `key`, in memory of its own: whoever keeps it must not train inside a slot."""

        @cache  # tied tensors come back tied
        def read(tensor_key: str, on_device: bool) -> torch.Tensor:
            return self._tensor(tensor_key).to(self._device if on_device else "cpu", copy=True)

        return decode(self._trees[key], read)

    def borrow(self, key: str) -> Any:
        """Like `load`, but the tensors lie in the source. For a caller that copies from them at once."""
        return decode(self._trees[key], lambda tensor_key, _: self._tensor(tensor_key))

    def _tensor(self, key: str) -> torch.Tensor:
        pieces = sorted(self._pieces[key], key=lambda piece: piece.first_row)
        tensors: list[torch.Tensor] = [piece.file.get_tensor(key) for piece in pieces]
        if pieces and pieces[0].rows_in_all is None:
            return tensors[0]
        if not pieces or sum(map(len, tensors)) != pieces[0].rows_in_all:
            raise UsageError(f"the state saved at step {self.source.id.step:,} lacks some or all of {key}")
        return torch.cat(tensors)
