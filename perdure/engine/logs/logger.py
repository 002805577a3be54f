"""`perdure.Logger`, and the thread that feeds one so that its errors and delays never reach training."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from perdure.engine.logs.metrics_file import MetricsFile
from perdure.errors import UsageError
from perdure.probe import probe
from perdure.run.metrics_rows import Row

_log = logging.getLogger(__name__)

_OPEN_TIMEOUT = 30.0
_RETRY_PAUSE = 30.0


class Run(NamedTuple):
    """What a `Follower` needs to know of the job."""

    id: str
    resumed_step: int  # -1 for a new run
    step_under_way: Callable[[], int]
    warn: Callable[[str], None]


class Logger(ABC):
    """The base class for a destination of `job.log`. Give an instance to `job.log_to`.

    A subclass implements `open`, `write` and `close`. They are called only on rank 0, on a thread of their own. If one
    raises, the error is reported, training goes on, and `open` is called again 30 s later.

    Attributes:
        client: The logging library's own object. `open` sets it, and `use` passes it on.

    Example:
        class Printer(perdure.Logger):
            def open(self, run_id, run_dir, step):
                return step

            def write(self, rows):
                print(*rows)

            def close(self):
                pass
    """

    client: Any = None
    _follower: "Follower | None" = None

    @abstractmethod
    def open(self, run_id: str, run_dir: Path, step: int) -> int:
        """Connect to the destination, and say how much of the run it already has.

        Args:
            run_id: The run's identifier, which is the same after every restart.
            run_dir: The run directory.
            step: The last step whose values are still valid, or -1 for a new run. Later steps are being redone, so
                delete their values if the destination allows it.

        Returns:
            The last step that the destination holds, or -1 for none. `write` then gets every later step, once and in
            order, however long ago it was logged.
        """

    @abstractmethod
    def write(self, rows: list[Row]) -> None:
        """Send values to the destination.

        Args:
            rows: Pairs of a step and a dict of its values, in order of step.
        """

    @abstractmethod
    def close(self) -> None:
        """Flush and disconnect. It is called when the script exits."""

    def use(self, action: Callable[[Any], object]) -> None:
        """Call `action` with the library's own object, as for an image or an alert.

        Any rank may call it. It has an effect only on rank 0, after `job.log_to`, and waits up to 30 s for the logger
        to open. An error in `action` is reported and not raised. A step that is redone calls it again.

        Args:
            action: Takes `client`.

        Example:
            tensorboard.use(lambda writer: writer.add_image("sample", image, job.step))
        """
        if self._follower:
            self._follower.use(action)


def import_extra(module: str, extra: str) -> Any:
    """Import a logger's optional library. Call it on the script's thread, since concurrent imports can fail."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(f"this logger needs `pip install 'perdure[{extra}]'`: {error}") from None


class Follower:
    """A thread that feeds one logger from the metrics file, and reopens the logger after an error."""

    def __init__(self, logger: Logger, metrics_file: MetricsFile, run: Run, opened: Callable[[], object]) -> None:
        """Start the thread. It calls `opened` each time that the logger has been opened."""
        self.run = run
        self._logger = logger
        self._metrics_file = metrics_file
        self._opened = opened
        self._name = type(logger).__name__
        self._open = False
        self._open_attempted = threading.Event()  # set once `open` has returned, raised or been waited for
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="perdure-logger", daemon=True)
        logger._follower = self
        self._thread.start()

    def await_opening(self) -> None:
        if not self._open_attempted.is_set():
            with probe.current().phase("logging", None, may_block=True):
                if not self._open_attempted.wait(_OPEN_TIMEOUT):
                    self._report(TimeoutError(f"it has not opened in {_OPEN_TIMEOUT:.0f} s"))
            self._open_attempted.set()

    def use(self, action: Callable[[Any], object]) -> None:
        self.await_opening()
        if self._open:
            try:
                action(self._logger.client)
            except Exception as error:
                self._report(error)

    def close(self, timeout: float) -> None:
        """Wait for the logger to catch up and close. The metrics file must be closed first."""
        self._closing.set()
        self._thread.join(timeout)
        _log.debug("closing %s: finished=%s", self._name, not self._thread.is_alive())

    def _follow(self) -> None:
        while True:
            last_try = self._closing.is_set()
            try:
                valid_until = max(self.run.resumed_step, self._metrics_file.await_rewind())
                held = self._logger.open(self.run.id, self._metrics_file.path.parent, valid_until)
                _log.debug("opened %s: it has steps up to %d, and %d is the last valid", self._name, held, valid_until)
                if held > valid_until == -1:
                    self.run.warn(f"the logger {self._name} has steps up to {held:,} already, and keeps those")
                self._opened()
                self._open = True
                self._open_attempted.set()
                for rows in self._metrics_file.follow(held):
                    self._logger.write(rows)
                self._open = False
                return self._logger.close()
            except Exception as error:
                self._open = False
                self._open_attempted.set()
                self._report(error)
            if last_try:
                return None
            self._closing.wait(_RETRY_PAUSE)

    def _report(self, error: Exception) -> None:
        _log.debug("the logger %s failed", self._name, exc_info=error)
        self.run.warn(f"the logger {self._name} failed, and training goes on: {type(error).__name__}: {error}"[:500])
