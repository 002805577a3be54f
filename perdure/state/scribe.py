"""All writing to a folder of checkpoints, in order, on a thread of its own."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from perdure.errors import UsageError
from perdure.events import CheckpointFailed, CheckpointWritten, Emit, printable
from perdure.state.checkpoints import Checkpoint, Checkpoints
from perdure.state.excerpt import excerpt
from perdure.state.manifest import Damaged, read_blocks
from perdure.state.snapshot import Files, Part, SnapshotId

WRITE_TIMEOUT = 600.0  # the longest that anything waits for a checkpoint


class Scribe:
    def __init__(
        self, checkpoints: Checkpoints, emit: Emit, is_current: Callable[[], bool] = lambda: True, sliced: bool = False
    ) -> None:
        """`emit` and `is_current` are called on the thread. `sliced` files hold just this writer's part."""
        self._checkpoints = checkpoints
        self._emit = emit
        self._is_current = is_current
        self._sliced = sliced
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Not an executor: its thread is joined at exit, and a dead disk would then hold the process forever.
        threading.Thread(target=self._work, name="perdure-checkpoints", daemon=True).start()

    def write(self, files: Files, part: Part, anchor: SnapshotId | None = None) -> Future[bool]:
        """Write `part` and the ranks' files. The job may yet go back to `anchor`, so what precedes it is kept."""

        def task() -> bool:
            began = time.monotonic()
            if not self._checkpoints.is_committed(files.id):
                replicated = read_blocks(*files.replicated) if self._sliced else excerpt(files.replicated, part)
                if checkpoint := self._checkpoints.write(files, part, replicated):
                    self._committed(checkpoint, began, anchor)
            return True

        return self._submit(task, files.id.step)

    def finish(self, id: SnapshotId, late_names: Sequence[str]) -> Future[bool]:
        """Whether the checkpoint is committed once all earlier work is done. If so, it is given `late_names`."""

        def task() -> bool:
            began, committed = time.monotonic(), self._checkpoints.is_committed(id)
            if committed and late_names:
                self._committed(self._checkpoints.add_names(id, late_names), began, None)
            return committed

        return self._submit(task, id.step)

    def record_lineage(self, generation: int, restored: SnapshotId | None) -> None:
        def task() -> bool:
            self._checkpoints.lineage.record(generation, restored)
            return True

        self._submit(task, restored.step if restored else 0)

    def _committed(self, checkpoint: Checkpoint, began: float, anchor: SnapshotId | None) -> None:
        folder, manifest = checkpoint
        size = sum(file.size for file in manifest.replicated + manifest.ranks)
        seconds = time.monotonic() - began
        if self._is_current():
            self._checkpoints.tidy(manifest.id, anchor)
        self._emit(CheckpointWritten(manifest.id.step, printable(str(folder)), manifest.names, size, seconds))

    def _submit(self, task: Callable[[], bool], step: int) -> Future[bool]:
        done: Future[bool] = Future()

        def run() -> None:
            try:
                done.set_result(task())
            except (OSError, Damaged, UsageError) as error:
                self._emit(CheckpointFailed(step, printable(str(error))))
                done.set_result(False)

        self._tasks.put(run)
        return done

    def _work(self) -> None:
        while True:
            self._tasks.get()()
