"""Running without a daemon, under plain torchrun or python."""

import logging
import os
import secrets
import signal
import sys
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NoReturn

import msgspec

from perdure.engine.distributed.group import Group
from perdure.errors import Damaged, UsageError
from perdure.events import Event, Notice, RunStarted, StopRequested, printable
from perdure.ipc.messages import Backlog, NonFinite, Save, Stop, Welcome
from perdure.monitoring.log_lines import LogLines
from perdure.run.directory import RunDir
from perdure.run.launch import Launch
from perdure.run.redaction import Redactor
from perdure.state.checkpoints import locations
from perdure.state.checkpoints.directory import Checkpoints
from perdure.state.checkpoints.folders import open_folder
from perdure.state.checkpoints.ownership import Ownership
from perdure.state.checkpoints.writer import WRITE_TIMEOUT, CheckpointWriter
from perdure.state.findings import Finding
from perdure.state.format.manifest import Checkpoint
from perdure.state.settings import StateSettings
from perdure.state.snapshots.records import (
    FrozenFiles,
    Invalidation,
    Part,
    Share,
    Slot,
    SnapshotId,
    Source,
    Start,
    step_of,
)
from perdure.state.snapshots.slot_memory import SlotMemory

_log = logging.getLogger(__name__)

_NOTHING_SAVED = "nothing is saved: use perdure run, PERDURE_RUN_DIR or init(run_dir=...)"


class _Run(msgspec.Struct):
    """What rank 0 finds in the run directory, and sends to the other ranks."""

    id: str = ""
    generation: int = 0
    checkpoints: bytes | None = None  # the folder's path or URL
    resume_source: Source | None = None  # this run's own checkpoint
    start: Start | None = None  # or what a new run starts from
    skipped: list[tuple[int, int]] = []  # the steps whose batches a roll-back skips
    refusal: str | None = None  # the message of a UsageError for all ranks to raise


class StandaloneLink:
    """The `Link` without a daemon: each rank owns its slots, and writes its own part of each checkpoint."""

    def __init__(self, group: Group, run_dir: Path | None) -> None:
        self.stop: Stop | None = None
        self.saves: list[Save] = []
        self.keeps_stable = self.copying = False
        self.rested = 0.0
        self.non_finite: NonFinite | None = None
        self.backlog = Backlog()
        self.slots: list[Slot] = []
        self._group = group
        self._say = LogLines(lambda line: print(Redactor(sys.argv)(line), file=sys.stderr))
        self._run_dir: RunDir | None = None
        self._ownership: Ownership | None = None  # rank 0's
        self._slot_memory = SlotMemory(1, self._say)
        self.table = self._slot_memory.table
        self._writes: dict[SnapshotId, Future[None]] = {}
        self._writer: CheckpointWriter | None = None
        self._launch_recorded = False

        settings = StateSettings.from_environment()
        found = self._open_run(run_dir, settings) if group.rank == 0 else None
        run = msgspec.convert(group.gather(msgspec.to_builtins(found))[0], _Run)
        if run.refusal:
            raise UsageError(run.refusal)
        if run.checkpoints:
            folder = open_folder(os.fsdecode(run.checkpoints))
            checkpoints = self._ownership.checkpoints if self._ownership else Checkpoints(folder)
            self._writer = CheckpointWriter(checkpoints, settings.retention, self._say, sliced=True)
            self.table.begin(group.rank, Part(group.rank, group.size), None, None)
            self.slots = self.table.slots[0]
        self._resumed_from = run.resume_source.id if run.resume_source else None
        source = run.start.whole if run.start else run.resume_source
        self.welcome = Welcome(
            run_id=run.id,
            run_dir=os.fsencode(run_dir) if run_dir else None,
            generation=run.generation,
            cadence=settings.cadence,
            slice_index=group.rank,
            slice_count=group.size,
            local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            source=source,
            checkpoint_step=source.id.step if source else 0,
            start=None if source else run.start,
            checks=msgspec.structs.replace(settings.checks, skipped_ranges=run.skipped),
            inexact_resume=settings.inexact_resume,
            apply_settings=settings.apply_settings,
        )

    def emit(self, event: Event) -> None:
        if self._group.rank == 0:
            self._say(event)

    def open_file(self, number: int, /) -> NoReturn:
        raise AssertionError("without a daemon no memory outlives a process")

    def report_damage(self, damage: Damaged, /) -> NoReturn:
        raise damage

    def overwrite(self, slot: int) -> None:
        self.table.clear(slot)

    def store(self, share: Share, frozen: FrozenFiles, /) -> None:
        assert self._writer
        if self._run_dir and not self._launch_recorded:
            self._launch_recorded = True
            self._run_dir.remember_launch()
            self._writer.record_lineage(share.label.id.generation, self._resumed_from)
        self._slot_memory.announce(share.label.id)
        if share.durable:
            self._write(share.label.id)

    def copy(self, id: SnapshotId) -> None:
        raise AssertionError("without a daemon no snapshot is kept as stable")

    def report_finding(self, finding: Finding) -> None:
        _log.debug("invalidating snapshots after bad state: %s", finding)
        self.table.invalidate(Invalidation(self.welcome.generation, finding.good_until).covers)

    def refresh(self) -> None:
        if self._writer:
            self.backlog = Backlog(self._writer.busy, self._writer.idle)
        for id in [id for id, write in self._writes.items() if write.done()]:
            del self._writes[id]
            self.table.release(id)

    def await_slot(self) -> None:
        _log.debug("waiting for a free slot; %d checkpoints are being written", len(self._writes))
        if self._writes and not wait(self._writes.values(), WRITE_TIMEOUT, "FIRST_COMPLETED").done:
            raise TimeoutError(f"no checkpoint write has ended in {WRITE_TIMEOUT:.0f} s")
        self.refresh()

    def await_writes(self) -> None:
        if self._writer:
            _log.debug("waiting for checkpoint writes")
            self._writer.await_idle(WRITE_TIMEOUT)

    def announce_stop(self, signal_number: int, rank: int, /) -> None:
        self.emit(StopRequested(signal.Signals(signal_number).name))
        self.await_writes()
        self._group.barrier()  # torchrun kills the other ranks once one has exited, so all must have written

    def close(self, late_names: list[str]) -> None:
        if self._writer is None:
            return
        # Write the newest snapshot. After an exception the other ranks do so too, most often with the same one.
        newest = next(reversed(self.table.taken()), None)
        _log.debug("exiting with the newest snapshot %s and the late names %s", newest and newest.id, late_names)
        if newest and not (share := newest.shares[0]).durable and self._slot_memory.is_usable(0, share):
            self._write(newest.id)
        if id := newest.id if newest else self._resumed_from:
            wait([self._writer.finish(id, late_names)], WRITE_TIMEOUT)
        if self._ownership:
            self._ownership.close()

    def _write(self, id: SnapshotId) -> None:
        files = self.table.own_files(id)
        assert self._writer and files
        _log.debug("writing a checkpoint of %s", id)
        self.table.hold(id)
        self._writes[id] = self._writer.write(files, self.table.part)

    def _open_run(self, path: Path | None, settings: StateSettings) -> _Run:
        """On rank 0: lock the run directory, and choose the checkpoint from which all ranks resume."""
        try:
            run = self._find_checkpoint(path, settings) if path else _Run(secrets.token_hex(6))
            if settings.start and not path:
                run.start = locations.resolve(settings.start, self._say)
        except (UsageError, OSError) as refusal:
            _log.debug("cannot open the run", exc_info=True)
            if self._ownership:
                self._ownership.close()
            return _Run(refusal=printable(str(refusal)))
        if run_dir := self._run_dir:
            step = step_of(run.resume_source.id if run.resume_source else run.start)
            self._say(RunStarted(run.id, printable(str(run_dir.path)), self._group.size, step))
        for text in run_dir.notices if run_dir else [_NOTHING_SAVED]:
            self._say(Notice(text))
        return run

    def _find_checkpoint(self, path: Path, settings: StateSettings) -> _Run:
        script = Path(sys.argv[0])
        launch = Launch.describe(sys.argv[0], script if script.is_file() else None, sys.argv[1:])
        run_dir = self._run_dir = RunDir(path, launch, checkpoint_dir=settings.checkpoint_dir)
        self._ownership = Ownership(run_dir, settings, os.environ.get("TORCHELASTIC_RUN_ID"), self._say)
        # With no daemon to start the ranks again from an older checkpoint, damage has to be found beforehand.
        generation, past, skipped = self._ownership.begin_single_host(thorough=True)
        resume_source, start = (past.source, None) if isinstance(past, Checkpoint) else (None, past)
        return _Run(run_dir.run_id, generation, os.fsencode(run_dir.checkpoints), resume_source, start, skipped)
