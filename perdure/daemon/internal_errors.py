"""Catches unexpected exceptions in any of the daemon's threads, tasks and callbacks."""

import asyncio
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from perdure.daemon import command_server, edited_files
from perdure.daemon.peers import status, wire
from perdure.daemon.restart_policy import End
from perdure.errors import HostError, TransientError, UsageError, ignoring
from perdure.events import Emit, Notice, printable
from perdure.monitoring import journal, run_files
from perdure.monitoring.notify import notifier
from perdure.run.redaction import Redactor

_log = logging.getLogger(__name__)

# Training can go on without a task or thread that starts in one of these modules: it only reports, or serves one
# connection.
_DISPENSABLE = {
    module.__name__ for module in (status, command_server, edited_files, notifier, run_files, journal, wire)
}
_CHECKS, _CHECK_INTERVAL = 10, 0.05


class InternalErrors:
    """Saves and stops the job after such an exception, since a partly dead daemon may no longer protect it."""

    def __init__(self, emit: Emit, stop: Callable[[End], None]) -> None:
        """Install the hooks. Call this before any task is created. `stop` is called on the event loop."""
        self._emit = emit
        self._stop = stop
        self._seen: set[tuple[type, str | None]] = set()
        self._loop = asyncio.get_running_loop()
        self._loop.set_task_factory(self._create_task)
        self._loop.set_exception_handler(self._on_loop_error)
        threading.excepthook = self._on_thread_error

    def end_for(self, error: BaseException) -> End:
        """How the run ends if `error` ends it. The traceback of an unexpected one is printed."""
        if isinstance(error, UsageError):
            return End("refused", printable(str(error)))
        if isinstance(error, HostError | TransientError):
            return End("gave up", printable(f"giving up: {error}"))
        return End("gave up", f"giving up after {_report(error)}")

    def _create_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(work, loop=loop, **options)
        task.add_done_callback(self._check_task)
        return task

    def _check_task(self, task: asyncio.Task[Any], checks_left: int = _CHECKS) -> None:
        """Handle a task's exception if nobody retrieves it. asyncio would wait for the task to be garbage collected."""
        if not task._log_traceback:  # there is none, or it has been retrieved; asyncio has no public way to ask
            return
        if checks_left:  # whoever awaits it needs a few turns of the loop
            self._loop.call_later(_CHECK_INTERVAL, self._check_task, task, checks_left - 1)
        elif error := task.exception():
            self._handle(error)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and (error := context.get("exception")):  # a callback has raised
            self._handle(error)
        else:
            loop.default_exception_handler(context)

    def _on_thread_error(self, death: threading.ExceptHookArgs) -> None:
        if death.exc_value:
            with ignoring(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._handle, death.exc_value)

    def _handle(self, error: BaseException) -> None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        outermost = next((name for name in modules if name.startswith("perdure.")), None)
        if (type(error), outermost) in self._seen:  # a callback may raise at every turn of the loop
            return
        self._seen.add((type(error), outermost))
        _log.debug("unhandled %s in a task, thread or callback of %s", type(error).__name__, outermost)
        if outermost is None or outermost in _DISPENSABLE:
            self._emit(Notice(f"training goes on after {_report(error)}"))
        else:
            self._stop(self.end_for(error))


def _report(error: BaseException) -> str:
    """Print the traceback, and return a summary."""
    sys.stderr.write(Redactor(sys.argv)("".join(traceback.format_exception(error))))
    return printable(f"an internal error in the daemon ({type(error).__name__}: {str(error)[:300]})")
