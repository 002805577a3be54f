"""The rows of `metrics.jsonl`: reading one, finding a step, and what a roll-back does with them."""

import math
import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from perdure.run.files import scratch_name, write_atomically

FILE_NAME = "metrics.jsonl"

Row = tuple[int, dict[str, float]]

_LINE = msgspec.json.Decoder(dict[str, int | float | None])
_EARLIER = re.compile(r"metrics-before-g(\d+)\.jsonl")
_BLOCK = 1 << 20


def parse(line: bytes) -> Row | None:
    """Return a line's row, or None if it is not one. JSON stores NaN and Inf as `null`, which is read as NaN."""
    try:
        values = _LINE.decode(line) if line.strip() else {}
    except (msgspec.DecodeError, UnicodeError):
        return None
    if not isinstance(step := values.pop("step", None), int):
        return None
    return step, {name: math.nan if value is None else value for name, value in values.items()}


def end_of_step(file: BinaryIO, step: int, size: int) -> int:
    """Return the offset at which the rows up to `step` end. It bisects, since a run may have millions of rows."""

    def next_line(offset: int) -> int:
        file.seek(max(0, offset - 1))
        return offset and offset - 1 + len(file.readline())

    def is_past(offset: int) -> bool:
        next_line(offset)
        rows = (parse(line) for line in iter(file.readline, b"") if line.endswith(b"\n"))
        return next((row[0] > step for row in rows if row), True)

    return min(size, next_line(bisect_left(range(size), True, key=is_past)))


@contextmanager
def going_back(run_dir: Path, generation: int, saved_in: int, step: int) -> Iterator[None]:
    """If the block succeeds, move the file to `rollbacks/`, and leave the rows that led to a checkpoint.

    That is of `step`, and of the generation `saved_in`. Its rows are in the file that the first roll-back since then
    moved away, or else in the present one.
    """
    present, folder = run_dir / FILE_NAME, run_dir / "rollbacks"
    earlier = {int(it[1]): path for path in folder.glob("*") if (it := _EARLIER.fullmatch(path.name))}
    source = next((earlier[number] for number in sorted(earlier) if number > saved_in), present)
    if not source.exists():
        yield
        return
    scratch = scratch_name(present)
    try:
        folder.mkdir(exist_ok=True)
        write_atomically(scratch, _blocks_up_to(source, step))
        yield
        if generation not in earlier and present.exists():
            present.rename(folder / f"metrics-before-g{generation}.jsonl")
        scratch.replace(present)
    finally:
        scratch.unlink(missing_ok=True)


def _blocks_up_to(path: Path, step: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        end = end_of_step(file, step, os.fstat(file.fileno()).st_size)
        for offset in range(0, end, _BLOCK):
            yield os.pread(file.fileno(), min(_BLOCK, end - offset), offset)
