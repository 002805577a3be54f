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
from perdure.protocol import Welcome
from perdure.run_dir import Launch, RunDir
from perdure.state.checkpoints import Checkpoints
from perdure.state.keeper import WRITE_TIMEOUT, Keeper
from perdure.state.manifest import read_manifest
from perdure.state.snapshot import Share, Slot


class SoloLink:
    def __init__(self, group: Group, run_dir: Path | None) -> None:
        self.stop_signal = 0
        self.slots: list[Slot] = []
        self._group = group
        self._say = Narrator(partial(print, file=sys.stderr))
        self._run_dir: RunDir | None = None
        self._keeper: Keeper | None = None

        run = group.gather(self._open_run(run_dir) if group.rank == 0 else None)[0]
        if "refusal" in run:
            raise UsageError(run["refusal"])
        source = None
        if run_dir:
            root = run_dir / "checkpoints"
            if folder := run["checkpoint"]:
                source = read_manifest(root / folder).source(root / folder, group.rank)
            resumed_from = source.id if source else None
            self._keeper = Keeper([group.rank], group.size, Checkpoints(root), resumed_from, self._say)
            self.slots = self._keeper.slots[group.rank]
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

    def store(self, share: Share) -> None:
        assert self._keeper
        if self._run_dir:
            self._run_dir.remember_launch()
        self._keeper.record(self._group.rank, share)

    def held_slots(self) -> set[int]:
        return self._keeper.held_slots(self._group.rank) if self._keeper else set()

    def await_writes(self, until_held: int = 0) -> None:
        while self._keeper and len(writes := self._keeper.unfinished_writes()) > until_held:
            if wait([writes[0].done], WRITE_TIMEOUT).not_done:
                raise TimeoutError(f"no checkpoint write has ended in {WRITE_TIMEOUT:.0f} s")
        self._group.barrier()  # a checkpoint is whole only when the slowest rank has written

    def announce_stop(self, signal_number: int, rank: int, /) -> None:
        self.emit(StopRequested(signal.Signals(signal_number).name))

    def close(self, late_names: list[str]) -> None:
        # After an exception the other ranks come here too, most often with the same snapshot.
        if self._keeper and (write := self._keeper.save_newest(late_names)):
            wait([write.done], WRITE_TIMEOUT)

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
