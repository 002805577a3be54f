"""The read-only HTTP routes. The daemon's own event loop serves them, so an answer shows that it is not stuck."""

import asyncio
import errno
import logging
import re
import socket
import time
from contextlib import suppress
from typing import Any, Protocol

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from perdure.errors import UsageError, ignoring
from perdure.ipc.variables import DEFAULT_PORT
from perdure.monitoring import page
from perdure.monitoring.curves import Points
from perdure.monitoring.monitor import Monitor

_log = logging.getLogger(__name__)

_MAX_CONNECTIONS, _CONNECTION_LIFE = 64, 10.0
_MAX_HEADERS = 100
_SHARE_OF_THE_LOOP = 0.1
_SHORTEST_REST, _LONGEST_REST = 0.005, 0.5
_PAGE_INTERVAL = 1.0  # seconds between a page's updates


class Run(Protocol):
    """What the page shows: a daemon's `Monitor`, or a run directory under `perdure status --web`."""

    async def status(self) -> dict[str, Any]: ...

    async def curves(self, steps: range | None) -> Points: ...


def listen(host: str, port: int | None) -> socket.socket:
    """Listen on `port` or, if none was chosen, on the default one or else any free one."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)[0]
        try:
            return socket.create_server((str(address[0]), DEFAULT_PORT if port is None else port), family=family)
        except OSError as error:
            if port is not None or error.errno != errno.EADDRINUSE:
                raise
            _log.debug("port %d is in use, so a free one is taken", DEFAULT_PORT)
            return socket.create_server((str(address[0]), 0), family=family)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on --http-host {host} --http-port {port or DEFAULT_PORT}: {error}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server:
    """Accepts connections at a limited rate, so that requests cannot starve the daemon's event loop.

    Each gets one answer and a few seconds. When there are too many the oldest is closed, so idle connections cannot
    lock out a liveness probe.
    """

    def __init__(self, listener: socket.socket, run: Run) -> None:
        self._listener = listener
        self._run = run
        self._ended = asyncio.Event()
        self._watched_until = 0.0
        self._open: dict[asyncio.BaseTransport, asyncio.TimerHandle] = {}
        self._busy = 0.0  # seconds spent answering since the last pause
        quiet = logging.Logger("perdure.http")  # a bad request does not belong in the job's log
        quiet.disabled = True
        self._protocols = web.Server(
            self._answer, logger=quiet, access_log=None, lingering_time=0, max_headers=_MAX_HEADERS
        )
        self._accepting = asyncio.create_task(self._accept())

    async def tell_the_end(self) -> None:
        """If a page is open, stay until it has fetched the last status and the last curves."""
        self._ended.set()
        if time.monotonic() < self._watched_until:
            await asyncio.sleep(_PAGE_INTERVAL)

    def close(self) -> None:
        self._accepting.cancel()
        for transport in list(self._open):
            self._drop(transport)

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        while True:
            with ignoring(OSError):  # it has hung up already, or descriptors are short
                connection, _ = await loop.sock_accept(self._listener)
                transport, _ = await loop.connect_accepted_socket(self._protocols, connection)
                self._open[transport] = loop.call_later(_CONNECTION_LIFE, self._drop, transport)
            for closed in [each for each in self._open if each.is_closing() and not _is_sending(each)]:
                self._drop(closed)
            if len(self._open) > _MAX_CONNECTIONS:
                self._drop(next(iter(self._open)))
            rest, self._busy = max(_SHORTEST_REST, self._busy / _SHARE_OF_THE_LOOP), 0.0
            await asyncio.sleep(min(rest, _LONGEST_REST))

    def _drop(self, transport: Any) -> None:
        self._open.pop(transport).cancel()
        transport.abort()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            response = web.Response(status=405, text="the routes are read-only\n", headers={"Allow": "GET, HEAD"})
        elif request.body_exists:
            response = web.Response(status=413, text="a request has no body here\n")
        else:
            document = await self._read(request)
            began = time.perf_counter()
            response = self._route(request.path) if document is None else _json(document)
            self._busy += time.perf_counter() - began
        response.headers.update({"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"})
        response.force_close()
        return response

    async def _read(self, request: web.BaseRequest) -> object:
        """The JSON of a route that has to wait for files or peers. None for any other request."""
        if request.path == "/curves":
            steps = re.fullmatch(r"(?:from=(\d{1,18})&to=(\d{1,18}))?", request.query_string)
            return steps and await self._run.curves(range(int(steps[1]), int(steps[2]) + 1) if steps[0] else None)
        if request.path != "/status":
            return None
        if "wait" in request.query:  # the pause is made here, since a browser slows the timers of a hidden page
            self._watched_until = time.monotonic() + _CONNECTION_LIFE / 2
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _PAGE_INTERVAL)
        return await self._run.status()

    def _route(self, path: str) -> web.Response:
        monitor = self._run
        match path:
            case "/":
                headers = {"Content-Security-Policy": page.POLICY}
                return web.Response(text=page.TEXT, content_type="text/html", headers=headers)
            case "/curves":
                return web.Response(status=400, text="/curves takes no query, or from=STEP&to=STEP\n")
            case "/healthz":
                return web.Response(text="ok\n")
            case "/readyz" if isinstance(monitor, Monitor):
                state = monitor.progress.state
                return web.Response(text=f"{state}\n", status=200 if state in ("running", "training") else 503)
            case "/metrics" if isinstance(monitor, Monitor):
                monitor.metrics.catch_up()
                text = generate_latest(monitor.metrics.registry)
                return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
            case "/progress" if isinstance(monitor, Monitor):
                return _json(monitor.progress.report())
            case "/events" if isinstance(monitor, Monitor):
                return _json(list(monitor.journal.recent))
        return web.Response(status=404, text="there is no such route\n")


def _is_sending(transport: Any) -> bool:
    return bool(transport.get_write_buffer_size())


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
