"""The daemon's event stream, and all that listens to it."""

import asyncio
import socket
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from perdure.events import Emit, Event
from perdure.monitoring import http
from perdure.monitoring.journal import Journal
from perdure.monitoring.metrics import Metrics
from perdure.monitoring.progress import Progress
from perdure.monitoring.terminal import Terminal


@asynccontextmanager
async def monitoring(journal_path: Path, listener: socket.socket) -> AsyncIterator[Emit]:
    """Gives the function that publishes an event. Any thread may call it."""
    progress, journal = Progress(), Journal(journal_path)
    metrics, terminal = Metrics(progress), Terminal(sys.stderr, progress)
    loop, loop_thread = asyncio.get_running_loop(), threading.current_thread()

    def emit(event: Event) -> None:
        if threading.current_thread() is loop_thread:
            for consume in (progress, metrics, journal, terminal):
                consume(event)
        else:
            with suppress(RuntimeError):  # a write that the daemon gave up on has ended after all
                loop.call_soon_threadsafe(emit, event)

    server = await http.serve(listener, progress, metrics, journal)
    try:
        yield emit
    finally:
        terminal.close()
        journal.close()
        await server.cleanup()
