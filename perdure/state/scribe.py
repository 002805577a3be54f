"""All writing to a folder of checkpoints: in order, off the caller's thread, and again if it fails."""

import queue
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import msgspec

from perdure.cadence import Retention
from perdure.errors import Damaged, UsageError
from perdure.events import (
    CheckpointFailed,
    CheckpointSkipped,
    CheckpointWritten,
    Emit,
    Notice,
    StorageRecovered,
    printable,
)
from perdure.state.checkpoints import Checkpoints
from perdure.state.excerpt import excerpt, without_spares
from perdure.state.manifest import Checkpoint
from perdure.state.ranges import read_blocks
from perdure.state.snapshot import Files, Label, Part, SnapshotId

WRITE_TIMEOUT = 600.0  # the longest that anything waits for a checkpoint

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_LAST_PATIENCE = 30.0  # with storage that keeps failing, once the run has ended


class _Cargo:
    """A part of a checkpoint. It holds a slot until it is written, or has been moved to the local disk."""

    def __init__(self, files: Files, part: Part, sliced: bool) -> None:
        self.files = files
        self.part = part
        self.released: Future[None] = Future()
        self.at_rest = threading.Event()  # it is not being moved
        self.wanted = True
        self._sliced = sliced
        self._on_disk = ExitStack()

    def replicated(self) -> Iterable[bytes]:
        return read_blocks(*self.files.replicated) if self._sliced else excerpt(self.files.replicated, self.part)

    def spool(self) -> None:
        if not self.wanted:
            self.discard()
        elif not self.released.done():
            with suppress(OSError), ExitStack() as disk:  # if it fails, it stays in its slot
                own = {rank: _spooled(without_spares(file), disk) for rank, file in self.files.own.items()}
                self.files, self._sliced = Files(self.files.label, [_spooled(self.replicated(), disk)], own), True
                self._on_disk = disk.pop_all()
                self._release()
        self.at_rest.set()

    def discard(self) -> None:
        """The garbage collector would free the disk too late: a storage client's errors keep their frames alive."""
        self._on_disk.close()
        self._release()

    def _release(self) -> None:
        if not self.released.done():
            self.released.set_result(None)


@dataclass(eq=False)
class _Task:
    work: Callable[[], bool]
    step: int
    cargo: _Cargo | None = None
    done: Future[bool] = field(default_factory=Future)


class Scribe:
    def __init__(
        self,
        checkpoints: Checkpoints,
        retention: Retention,
        emit: Emit,
        *,
        is_current: Callable[[], bool] = lambda: True,
        on_change: Callable[[], None] = lambda: None,
        sliced: bool = False,
    ) -> None:
        """The functions are called on its threads. `sliced` files hold just this writer's part."""
        self._checkpoints = checkpoints
        self._retention = retention
        self._emit = emit
        self._is_current = is_current
        self._on_change = on_change
        self._sliced = sliced
        self._failing = False
        self._give_up_at = float("inf")
        self._tasks: deque[_Task] = deque()
        self._changed = threading.Condition()
        self._to_spool: queue.SimpleQueue[_Cargo] = queue.SimpleQueue()
        # Not executors: their threads are joined at exit, and a dead disk would then hold the process forever.
        for target in (self._work, self._spool):
            threading.Thread(target=target, name="perdure-checkpoints", daemon=True).start()

    @property
    def busy(self) -> bool:
        """Whether the next checkpoint should wait. Hosts that each skipped their own might never complete one."""
        return self._backlog() >= (2 if self._checkpoints.root.is_local else 1)

    @property
    def idle(self) -> bool:
        """Whether all is written that the storage will take for now."""
        return not self._backlog()

    def await_idle(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.idle, timeout)

    def write(self, files: Files, part: Part, anchor: SnapshotId | None = None) -> Future[None]:
        """Done when `files` may be reused. The job may yet go back to `anchor`, so what precedes that is kept."""
        cargo = _Cargo(files, part, self._sliced)

        def work() -> bool:
            began = time.monotonic()
            if not self._checkpoints.is_committed(cargo.files.id) and (
                checkpoint := self._checkpoints.write(cargo.files, part, cargo.replicated())
            ):
                self._committed(checkpoint, began, anchor)
            return True

        if self._checkpoints.root.is_local and self.idle and not self._failing:
            cargo.at_rest.set()
        else:
            self._to_spool.put(cargo)
        self._submit(_Task(work, files.id.step, cargo))
        return cargo.released

    def finish(self, id: SnapshotId, late_names: Sequence[str]) -> Future[bool]:
        """Whether the checkpoint is committed once all earlier work is done. If so, it is given `late_names`."""

        def work() -> bool:
            began, committed = time.monotonic(), self._checkpoints.is_committed(id)
            if committed and late_names:
                self._committed(self._checkpoints.add_names(id, late_names), began, None)
            return committed

        self._give_up_at = min(self._give_up_at, time.monotonic() + _LAST_PATIENCE)
        return self._submit(_Task(work, id.step))

    def record_lineage(self, generation: int, restored: SnapshotId | None) -> None:
        def work() -> bool:
            self._checkpoints.lineage.record(generation, restored)
            return True

        self._submit(_Task(work, restored.step if restored else 0))

    def _backlog(self) -> int:
        with self._changed:
            return 0 if self._failing else sum(task.cargo is not None for task in self._tasks)

    def _committed(self, checkpoint: Checkpoint, began: float, anchor: SnapshotId | None) -> None:
        folder, manifest = checkpoint
        seconds = time.monotonic() - began
        if self._is_current():
            with suppress(OSError, msgspec.DecodeError):
                for name, id in self._checkpoints.lost_names(manifest.id).items():
                    self._emit(
                        Notice(f"the checkpoint {name} of step {id.step:,} is lost: a host did not write its part")
                    )
            with suppress(OSError):  # the next checkpoint tidies again
                self._checkpoints.tidy(manifest.id, self._retention, anchor)
        self._emit(CheckpointWritten(manifest.id.step, printable(str(folder)), manifest.names, manifest.size, seconds))

    def _submit(self, task: _Task) -> Future[bool]:
        with self._changed:
            if task.cargo:
                for old in list(self._tasks)[1:]:  # the first is being written
                    if self._replaces(task.cargo.files.label, old):
                        self._skip(old)
            self._tasks.append(task)
            self._changed.notify_all()
        self._on_change()
        return task.done

    def _replaces(self, new: Label, old: _Task) -> bool:
        label = old.cargo.files.label if old.cargo else new
        return label.id < new.id and set(label.names) <= set(new.names) and (self._failing or bool(label.names))

    def _skip(self, task: _Task) -> None:
        self._tasks.remove(task)
        self._emit(CheckpointSkipped(task.step))
        if cargo := task.cargo:
            cargo.wanted = False
            self._to_spool.put(cargo)  # it is released there, once nothing reads its slot

    def _spool(self) -> None:
        while True:
            self._to_spool.get().spool()

    def _work(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            with self._changed:
                task = self._changed.wait_for(lambda: self._tasks)[0]
            if task.cargo:
                task.cargo.at_rest.wait()
            result = self._attempt(task)
            if result is None and time.monotonic() < self._give_up_at:
                self._await_retry(task, pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                continue
            pause = _FIRST_PAUSE
            with self._changed:
                self._tasks.remove(task)
                self._changed.notify_all()
            self._on_change()
            if task.cargo:
                task.cargo.discard()
            task.done.set_result(bool(result))

    def _attempt(self, task: _Task) -> bool | None:
        """None if it should be tried again."""
        try:
            result = task.work()
        except (OSError, Damaged, UsageError) as error:
            self._emit(CheckpointFailed(task.step, printable(str(error))))
            return None if isinstance(error, OSError) else False
        if self._failing:
            self._failing = False
            self._emit(StorageRecovered())
        return result

    def _await_retry(self, task: _Task, pause: float) -> None:
        with self._changed:
            self._failing = True
            self._changed.notify_all()
        self._on_change()
        if task.cargo:
            task.cargo.spool()
        time.sleep(pause)
        with self._changed:
            for old in list(self._tasks):
                later = list(self._tasks)[self._tasks.index(old) + 1 :]
                if any(new.cargo and self._replaces(new.cargo.files.label, old) for new in later):
                    self._skip(old)


def _spooled(blocks: Iterable[bytes], disk: ExitStack) -> int:
    """The file has no name, so it cannot be left behind."""
    file = disk.enter_context(tempfile.TemporaryFile(prefix="perdure-spool-"))  # noqa: SIM115
    file.writelines(blocks)
    file.flush()
    return file.fileno()
