"""The files that keep each rank's output: `logs/rank-R/NUMBER-generation-G.log` in the run directory."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SEGMENT_SIZE = 1 << 19  # bytes in one file
NEWEST_KEPT = 8  # files of a rank
ENDS_ROOM, ENDS_KEPT = 1 << 22, 100  # bytes and files, for the last file of each earlier generation

_FOLDER = re.compile(r"rank-(\d+)")
_FILE = re.compile(r"(\d+)-generation-(\d+)\.log")


class Segment(NamedTuple):
    """One file. A rank's are numbered in the order in which they were written."""

    rank: int
    number: int
    generation: int

    def path(self, logs: Path) -> Path:
        return logs / f"rank-{self.rank}" / f"{self.number:06}-generation-{self.generation}.log"


def ranks_in(logs: Path) -> list[int]:
    return sorted(int(match[1]) for match in _matches(logs, _FOLDER))


def segments_of(logs: Path, rank: int) -> list[Segment]:
    return sorted(Segment(rank, int(match[1]), int(match[2])) for match in _matches(logs / f"rank-{rank}", _FILE))


def surplus(segments: Sequence[Segment], sizes: Sequence[int]) -> list[Segment]:
    """Which of one rank's files to delete. How earlier generations ended is kept, however much a later one prints."""
    room, count, unwanted = ENDS_ROOM, ENDS_KEPT, []
    for index in reversed(range(len(segments) - NEWEST_KEPT)):
        is_an_end = segments[index].generation != segments[index + 1].generation
        if is_an_end and count and sizes[index] <= room:
            room, count = room - sizes[index], count - 1
        else:
            unwanted.append(segments[index])
    return unwanted


def _matches(folder: Path, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    with suppress(FileNotFoundError, NotADirectoryError):  # a normal answer, and `--follow` polls for it
        return list(filter(None, map(pattern.fullmatch, os.listdir(folder))))
    return []
