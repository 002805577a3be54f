"""Watches the run directory for commands, and for this host's exclusion."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path

from perdure.errors import ignoring
from perdure.run.commands import Answer, Daemon, Inbox, Request, excluded_hosts

_log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.25  # a network file system tells of no change that another host makes
_CLOSE_TIMEOUT = 2.0


class CommandServer:
    """Does its I/O on a thread of its own, since the run directory may hang, and calls back on the event loop."""

    def __init__(
        self,
        run_dir: Path,
        me: Daemon,
        carry_out: Callable[[Request], Awaitable[Answer]],
        set_excluded: Callable[[bool], None],
    ) -> None:
        self._run_dir = run_dir
        self._me = me
        self._carry_out = carry_out
        self._set_excluded = set_excluded
        self._inbox = Inbox(run_dir, me)
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._answers: deque[tuple[str, Answer]] = deque()
        self._has_news, self._closing = threading.Event(), False
        self._excluded: bool | None = None
        self._thread = threading.Thread(target=self._serve, name="perdure-commands", daemon=True)
        self._thread.start()

    async def close(self) -> None:
        """Send the answers that the run's end has settled. The other commands find the daemon gone."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_POLL_INTERVAL)
        self._closing = True
        self._has_news.set()
        self._thread.join(_CLOSE_TIMEOUT)

    def _serve(self) -> None:
        """A full disk must not stop training, so whatever fails here is only tried again at the next turn."""
        while not self._closing:
            with ignoring(OSError):
                self._follow_exclusion()
                for token, request in self._inbox.take():
                    self._loop.call_soon_threadsafe(self._begin, token, request)
            self._has_news.wait(_POLL_INTERVAL)
            self._has_news.clear()
            self._send_answers()
        self._send_answers()
        with ignoring(OSError):
            self._inbox.close()

    def _send_answers(self) -> None:
        with ignoring(OSError):
            while self._answers:
                self._inbox.answer(*self._answers[0])
                self._answers.popleft()

    def _follow_exclusion(self) -> None:
        if (excluded := any(map(self._me.is_named, excluded_hosts(self._run_dir)))) != self._excluded:
            _log.debug("this host is excluded: %s", excluded)
            self._excluded = excluded
            self._loop.call_soon_threadsafe(self._set_excluded, excluded)

    def _begin(self, token: str, request: Request | None) -> None:
        async def answer() -> None:
            result = Answer("failed", "the daemon has had an internal error, which its own output shows")
            try:
                unknown = Answer("refused", "the daemon cannot read this command; do both have the same perdure?")
                result = await self._carry_out(request) if request else unknown
            finally:
                self._answers.append((token, result))
                self._has_news.set()

        self._tasks.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._tasks.discard)
