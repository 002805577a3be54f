"""The read-only HTTP routes. They are served by the daemon's own loop, so an answer means that it turns."""

import errno
import socket

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from perdure.errors import UsageError
from perdure.monitoring.journal import Journal
from perdure.monitoring.metrics import Metrics
from perdure.monitoring.progress import Progress

DEFAULT_PORT = 29300


def listen(host: str, port: int | None) -> socket.socket:
    """Listen on `port` or, if none was chosen, on the default one or else any free one."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)[0]
        try:
            return socket.create_server((str(address[0]), DEFAULT_PORT if port is None else port), family=family)
        except OSError as error:
            if port is not None or error.errno != errno.EADDRINUSE:
                raise
            return socket.create_server((str(address[0]), 0), family=family)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on --http-host {host} --http-port {port or DEFAULT_PORT}: {error}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve(listener: socket.socket, progress: Progress, metrics: Metrics, journal: Journal) -> web.AppRunner:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        ready = progress.state in ("running", "training")
        return web.Response(text=f"{progress.state}\n", status=200 if ready else 503)

    async def metrics_text(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def progress_json(_: web.Request) -> web.Response:
        return _json(progress.report())

    async def events_json(_: web.Request) -> web.Response:
        return _json(list(journal.recent))

    application = web.Application()
    application.add_routes(
        [
            web.get("/healthz", healthz),
            web.get("/readyz", readyz),
            web.get("/metrics", metrics_text),
            web.get("/progress", progress_json),
            web.get("/events", events_json),
        ]
    )
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    return runner


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
