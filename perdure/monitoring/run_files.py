"""What the status takes from the run's files, and not from events: checkpoints, curves, daemons and exclusions."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import Struct

from perdure.errors import UsageError, ignoring
from perdure.events import printable
from perdure.monitoring.curves import Curves, Points, thinned
from perdure.run import commands, metrics_rows
from perdure.state.checkpoints.catalog import Catalog
from perdure.state.checkpoints.folders import open_folder
from perdure.state.checkpoints.retention import newest_by_name
from perdure.state.format.manifest import Manifest
from perdure.state.snapshots.records import SnapshotId

Value = TypeVar("Value")

_BRIEF_CURVES, _BRIEF_POINTS = 16, 300
_REMOTE_REST = 5.0  # seconds between two listings of an object store
_LISTED = 100  # checkpoints, besides those that have a name


class Listed(Struct, frozen=True):
    """A checkpoint that exists."""

    step: int
    path: str
    names: list[str]  # only those that no newer checkpoint has taken over
    size: int
    time: float
    set_aside: bool  # by a roll-back


class Files(Struct, frozen=True):
    checkpoints: list[Listed] | None  # None if the storage has not answered
    curves: Points
    daemons: list[commands.Daemon]
    excluded: list[str]


class _Reading(Generic[Value]):
    """A value that a thread reads when it is asked for. While the storage fails or hangs, the last one is given."""

    def __init__(self, read: Callable[[], Value], value: Value, rest: float = 0.0) -> None:
        self._read = read
        self._value = value
        self._rest = rest
        self._read_at = -math.inf
        self._under_way: asyncio.Future[None] | None = None

    async def get(self, patience: float) -> Value:
        if (not self._under_way or self._under_way.done()) and time.monotonic() - self._read_at >= self._rest:
            done: Future[None] = Future()
            # Not an executor's thread: snapshots are checked on those, and a dead disk would use them up.
            threading.Thread(target=self._refresh, args=[done], name="perdure-status", daemon=True).start()
            self._under_way = asyncio.wrap_future(done)
        assert self._under_way
        await asyncio.wait([self._under_way], timeout=patience)
        return self._value

    def _refresh(self, done: Future[None]) -> None:
        try:
            with ignoring(OSError, UsageError):
                self._value = self._read()
        finally:
            self._read_at = time.monotonic()
            done.set_result(None)


class RunFiles:
    """Reads them only while somebody looks. `patience` is how many seconds an answer may wait for the storage."""

    def __init__(self, run_dir: Path, checkpoints: str, patience: float) -> None:
        self._location = checkpoints
        self._patience = patience
        self._manifests: dict[SnapshotId, Manifest] = {}
        self._file = Curves(run_dir / metrics_rows.FILE_NAME)
        self._steps: range | None = None
        self._checkpoints = _Reading[list[Listed] | None](self._list, None, _REMOTE_REST * ("://" in checkpoints))
        self._curves = _Reading[Points](self._file.read, {})
        self._details = _Reading[Points](lambda: self._file.read(self._steps), {})
        self._brief = _Reading[Points](lambda: _brief(self._file.read()), {})
        self._daemons = _Reading[list[commands.Daemon]](lambda: commands.living_daemons(run_dir), [])
        self._excluded = _Reading[list[str]](lambda: commands.excluded_hosts(run_dir), [])
        self._zooming = asyncio.Lock()

    async def read(self) -> Files:
        readings: list[_Reading[Any]] = [self._checkpoints, self._brief, self._daemons, self._excluded]
        return Files(*await asyncio.gather(*(reading.get(self._patience) for reading in readings)))

    async def brief_curves(self, patience: float) -> Points:
        return await self._brief.get(patience)

    async def curves(self, steps: range | None) -> Points:
        if steps is None:
            return await self._curves.get(self._patience)
        async with self._zooming:
            self._steps = steps
            return await self._details.get(self._patience)

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(open_folder(self._location))

    def _list(self) -> list[Listed]:
        catalog = self._catalog
        history, set_aside = catalog.history(), catalog.set_aside()
        # Only the newest manifest can change, when it is given another name.
        known = {id: self._manifests[id] for id in self._manifests.keys() & {*history[1:], *set_aside}}
        new = catalog.manifests([id for id in (*history, *set_aside) if id not in known])
        self._manifests = manifests = known | {manifest.id: manifest for manifest in new}
        aside, kept = ([manifests[id] for id in ids if id in manifests] for ids in (set_aside, history))
        holders, listed = newest_by_name(aside) | newest_by_name(kept), []
        for group in (kept, aside):
            for index, manifest in enumerate(group):
                names = [name for name in manifest.names if holders[name] is manifest]
                if names or index < _LISTED:
                    path = printable(str(catalog.root / manifest.id.name))
                    listed.append(Listed(manifest.id.step, path, names, manifest.size, manifest.time, group is aside))
        return listed


def _brief(curves: Points) -> Points:
    return {name: thinned(curves[name], _BRIEF_POINTS) for name in list(curves)[:_BRIEF_CURVES]}
