"""The link under plain torchrun or python: each rank keeps its own slots and writes its own files."""

import os
import secrets
import signal
import sys
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import Any

from perdure.cadence import Cadence, Interval, parse_snapshot_every
from perdure.engine.group import Group
from perdure.errors import UsageError
from perdure.events import Event, Notice, RunStarted, StopRequested, printable
from perdure.monitoring.narrator import Narrator
from perdure.protocol import Stop, Welcome
from perdure.run_dir import Launch, RunDir
from perdure.state.checkpoints import Checkpoints
from perdure.state.keeper import Keeper
from perdure.state.manifest import read_manifest
from perdure.state.scribe import WRITE_TIMEOUT, Scribe
from perdure.state.snapshot import Part, Share, Slot, SnapshotId


class SoloLink:
    def __init__(self, group: Group, run_dir: Path | None) -> None:
        self.stop: Stop | None = None
        self.copying = False
        self.slots: list[Slot] = []
        self._group = group
        self._say = Narrator(partial(print, file=sys.stderr))
        self._run_dir: RunDir | None = None
        self._keeper = Keeper(1, self._say)
        self._scribe: Scribe | None = None
        self._part = Part(group.rank, group.size)
        self._on_record = False

        run = group.gather(self._open_run(run_dir) if group.rank == 0 else None)[0]
        if "refusal" in run:
            raise UsageError(run["refusal"])
        source = None
        if run_dir:
            root = run_dir / "checkpoints"
            if folder := run["checkpoint"]:
                source = read_manifest(root / folder).source(root / folder, group.rank)
            self._scribe = Scribe(Checkpoints(root), self._say, sliced=True)
            self._keeper.seat(group.rank, group.size)
            self.slots = self._keeper.slots[0]
        self.welcome = Welcome(
            run_id=run["id"],
            run_dir=os.fsencode(run_dir) if run_dir else None,
            generation=run["generation"],
            cadence=_cadence_from_environment(),
            slice_index=group.rank,
            slice_count=group.size,
            source=source,
            checkpoint_step=source.id.step if source else 0,
        )

    def emit(self, event: Event) -> None:
        if self._group.rank == 0:
            self._say(event)

    def overwrite(self, slot: int) -> None:
        self._keeper.overwrite(0, slot)

    def store(self, share: Share) -> None:
        assert self._scribe
        if self._run_dir and not self._on_record:
            self._on_record = True
            self._run_dir.remember_launch()
            self._scribe.record_lineage(share.id.generation, self._resumed_from)
        if (snapshot := self._keeper.record(0, share)) and share.durable:
            snapshot.write = self._scribe.write(snapshot.files, self._part)

    def copy(self, id: SnapshotId) -> None:
        raise AssertionError("without a daemon there are no peers")

    def held_slots(self) -> set[int]:
        return self._keeper.held_slots(0)

    def await_writes(self, until_held: int = 0) -> None:
        while len(writes := self._keeper.unfinished_writes()) > until_held:
            if wait(writes[:1], WRITE_TIMEOUT).not_done:
                raise TimeoutError(f"no checkpoint write has ended in {WRITE_TIMEOUT:.0f} s")

    def announce_stop(self, signal_number: int, rank: int, /) -> None:
        self.emit(StopRequested(signal.Signals(signal_number).name))
        self.await_writes()
        self._group.barrier()  # torchrun kills the rest once one has exited

    def close(self, late_names: list[str]) -> None:
        if self._scribe is None:
            return
        # After an exception the other ranks come here too, most often with the same snapshot.
        newest = self._keeper.newest
        if newest:
            self._scribe.write(newest.files, self._part)
        if id := newest.files.id if newest else self._resumed_from:
            wait([self._scribe.finish(id, late_names)], WRITE_TIMEOUT)

    @property
    def _resumed_from(self) -> SnapshotId | None:
        return self.welcome.source.id if self.welcome.source else None

    def _open_run(self, path: Path | None) -> dict[str, Any]:
        """Rank 0 locks the run directory and chooses the checkpoint, for all."""
        if path is None:
            self._say(Notice("nothing is saved: use perdure run, PERDURE_RUN_DIR or init(run_dir=...)"))
            return {"id": secrets.token_hex(6), "generation": 0}
        script = Path(sys.argv[0])
        try:
            launch = Launch.describe(sys.argv[0], script if script.is_file() else None, sys.argv[1:])
            run_dir = self._run_dir = RunDir(path, launch)
            checkpoints = Checkpoints(run_dir.checkpoints)
            newest = checkpoints.newest_good(self._say)
        except UsageError as refusal:
            return {"refusal": str(refusal)}
        step = newest.manifest.id.step if newest else None
        self._say(RunStarted(run_dir.run_id, printable(str(run_dir.path)), self._group.size, step))
        for text in run_dir.notices:
            self._say(Notice(text))
        return {
            "id": run_dir.run_id,
            "generation": checkpoints.next_generation(),
            "checkpoint": newest.folder.name if newest else None,
        }


def _cadence_from_environment() -> Cadence:
    parsers: dict[str, Callable[[str], Any]] = {
        "snapshot_every": parse_snapshot_every,
        "checkpoint_every": Interval.parse,
    }
    settings = {}
    for name, parse in parsers.items():
        variable = f"PERDURE_{name.upper()}"
        if text := os.environ.get(variable):
            try:
                settings[name] = parse(text)
            except ValueError as error:
                raise UsageError(f"{variable}: {error}") from None
    return Cadence(**settings)
