"""The curves of `metrics.jsonl`, in a bounded number of points however long the run.

Every point is a logged value at its own step. Where points have to be left out, spikes and NaN stay in.
"""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from perdure.monitoring.progress import MAX_NAME, MAX_VALUES
from perdure.run import metrics_rows

Point = tuple[int, float]  # NaN, which JSON gives as null, stands for any value that is not finite
Points = dict[str, list[Point]]  # by name

_MOST_SPANS = 400
_OUTLINE = 5  # the most points that `_outline` leaves
_MOST_REREAD = 1 << 24  # bytes, for the details of a range of steps


class _Span(NamedTuple):
    """Consecutive rows of the file."""

    end: int  # the offset after them
    last_line: bytes  # shows whether the file still has them
    rows: int
    points: Points


class _Overview:
    """The outline of a part of the file, as spans of equally many rows."""

    def __init__(self, begin: int) -> None:
        self._begin = begin
        self._spans: list[_Span] = []
        self._stride = _OUTLINE
        self._names: set[str] = set()

    def update(self, file: BinaryIO, end: int) -> Points:
        """Read what is new up to the offset `end`. A restore or a roll-back may have replaced the last rows."""
        spans = self._spans
        while spans and (spans[-1].rows < self._stride or not _is_in(file, spans[-1])):
            spans.pop()
        if not spans:
            self._stride, self._names = _OUTLINE, set()
        offset = file.seek(spans[-1].end if spans else self._begin)
        while offset < end and (lines := [line for line in islice(file, self._stride) if line.endswith(b"\n")]):
            offset += sum(map(len, lines))
            spans.append(_Span(offset, lines[-1], len(lines), self._points_of(lines)))
            if len(lines) < self._stride:  # the file's end, which may be in the middle of a line
                break
            if len(spans) == _MOST_SPANS:
                spans[:] = map(_joined, spans[::2], spans[1::2])
                self._stride *= 2
        return _concatenated(span.points for span in spans)

    def _points_of(self, lines: list[bytes]) -> Points:
        points: Points = defaultdict(list)
        for step, values in filter(None, map(metrics_rows.parse, lines)):
            for name, value in values.items():
                points[name].append((step, value))
        self._names.update(islice((name for name in points if name not in self._names), MAX_VALUES - len(self._names)))
        return {name[:MAX_NAME]: _outline(each) for name, each in points.items() if name in self._names}


class Curves:
    """Reads one run's file. Each call reads only what has changed since the last. Any thread may call it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._whole = _Overview(0)
        self._lock = threading.Lock()

    def read(self, steps: range | None = None) -> Points:
        """The curves of the whole run, or of `steps` in more detail."""
        try:
            with self._lock, self._path.open("rb") as file:
                overview, end = self._whole, os.fstat(file.fileno()).st_size
                if steps is None:
                    return overview.update(file, end)
                first, last = (metrics_rows.end_of_step(file, step - 1, end) for step in (steps.start, steps.stop))
                if last - first <= _MOST_REREAD:
                    overview, end = _Overview(first), last
                return {
                    name: [it for it in each if it[0] in steps] for name, each in overview.update(file, end).items()
                }
        except FileNotFoundError:
            return {}


def thinned(points: list[Point], most: int) -> list[Point]:
    if len(points) <= most:
        return points
    size = math.ceil(len(points) / (most // _OUTLINE))
    return [point for at in range(0, len(points), size) for point in _outline(points[at : at + size])]


def _outline(points: list[Point]) -> list[Point]:
    """The first and the last point, the lowest and the highest, and the first that is not finite."""
    if len(points) <= _OUTLINE:
        return points
    finite = [point for point in points if math.isfinite(point[1])]
    kept = [points[0], points[-1], *islice((point for point in points if not math.isfinite(point[1])), 1)]
    kept += [pick(finite, key=lambda point: point[1]) for pick in (min, max) if finite]
    return sorted(dict(kept).items())


def _is_in(file: BinaryIO, span: _Span) -> bool:
    return os.pread(file.fileno(), len(span.last_line), span.end - len(span.last_line)) == span.last_line


def _joined(first: _Span, second: _Span) -> _Span:
    points = {name: _outline(each) for name, each in _concatenated([first.points, second.points]).items()}
    return second._replace(rows=first.rows + second.rows, points=points)


def _concatenated(parts: Iterable[Points]) -> Points:
    whole: Points = defaultdict(list)
    for part in parts:
        for name, points in part.items():
            whole[name] += points
    return whole
