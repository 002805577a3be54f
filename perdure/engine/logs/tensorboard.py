"""`perdure.TensorBoard`: a logger that writes TensorBoard's event files."""

import os
import time
from pathlib import Path

from perdure.engine.logs.logger import Logger, import_extra
from perdure.errors import ignoring
from perdure.run.files import scratch_name
from perdure.run.metrics_rows import Row


class TensorBoard(Logger):
    """Logs to TensorBoard, which hides the steps that a restart has undone. `client` is a `SummaryWriter`.

    Any rank may create it, and only rank 0 writes.

    Args:
        folder: Where the event files go. The default is `tensorboard` in the run directory.

    Raises:
        UsageError: `perdure[tensorboard]` is not installed.

    Example:
        job.log_to(perdure.TensorBoard())
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._library = import_extra("torch.utils.tensorboard", "tensorboard")
        self._folder = Path(folder).absolute() if folder else None

    def open(self, run_id: str, run_dir: Path, step: int) -> int:
        folder = self._folder or run_dir / "tensorboard"
        # Finding the last step in the event files would mean reading them all.
        self._last_step_file = folder / f".last-step-{run_id}"
        held = -1
        with ignoring(FileNotFoundError, ValueError):
            held = min(step, int(self._last_step_file.read_text()))
        _await_a_later_name(folder)
        self.client = self._library.SummaryWriter(folder, purge_step=step + 1)
        self._flush(held)
        return held

    def write(self, rows: list[Row]) -> None:
        for step, values in rows:
            for name, value in values.items():
                self.client.add_scalar(name, value, step)
        self._flush(rows[-1][0])

    def close(self) -> None:
        self.client.close()

    def _flush(self, step: int) -> None:
        self.client.flush()
        (scratch := scratch_name(self._last_step_file)).write_text(str(step))
        scratch.replace(self._last_step_file)


def _await_a_later_name(folder: Path) -> None:
    """Sleep until a new event file will sort last: TensorBoard reads by name, and names start with the second."""
    seconds = (path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*"))
    newest = max((int(second) for second in seconds if second.isdecimal()), default=0)
    time.sleep(min(5.0, max(0.0, newest + 1 - time.time())))
