"""`perdure status`: describe a run, by asking a daemon or by reading its directory, or list the runs in a folder.

It imports no torch, so that it starts at once.
"""

import asyncio
import http.client
import sys
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from perdure.cli import status_text
from perdure.cli.default_run_dir import ROOT
from perdure.cli.operated_run import OperatedRun, runs_in, say
from perdure.cli.own_flags import whole_number
from perdure.errors import CommandFailed, CommandParser, UsageError, ignoring
from perdure.events import printable
from perdure.ipc.variables import DEFAULT_PORT
from perdure.monitoring.curves import Points
from perdure.monitoring.recorded import Recorded
from perdure.monitoring.run_files import Files, RunFiles
from perdure.monitoring.terminal import inert
from perdure.run import commands
from perdure.run.directory import JOURNAL_FILE, read_record

_LOCAL_DAEMON = f"http://127.0.0.1:{DEFAULT_PORT}"
_TIMEOUT = 10.0
_MAX_ANSWER = 1 << 24
_DAEMONS_TRIED = 2


def main(words: Sequence[str]) -> int:
    parser = CommandParser(prog="perdure status", description="Show how a run is doing, or how it ended.")
    meaning = f"a daemon's URL, a run directory or a folder of them (default: %(default)s, or else ./{ROOT})"
    parser.add_argument("run", nargs="?", default=_LOCAL_DAEMON, help=meaning)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the JSON of the /status route")
    output.add_argument("--web", action="store_true", help="serve the status page of a run directory, until Ctrl-C")
    parser.add_argument("--http-host", default="127.0.0.1", help="the address for --web (default: loopback)")
    parser.add_argument("--http-port", type=whole_number(most=65535), default=0, help="its port (default: a free one)")
    arguments = parser.parse_args(words)
    if arguments.web:
        return _serve(arguments.run, arguments.http_host, arguments.http_port)
    try:
        document, lines = _look_at(arguments.run)
    except UsageError:
        if arguments.run != _LOCAL_DAEMON or not runs_in(ROOT):
            raise
        document, lines = _look_at(str(ROOT))
    text = "\n".join(map(inert, lines)).encode(sys.stdout.encoding, "replace")
    with ignoring(BrokenPipeError):
        sys.stdout.buffer.write(
            (msgspec.json.format(msgspec.json.encode(document)) if arguments.json else text) + b"\n"
        )
    return 0


class _Directory:
    """A run's status, from one of its daemons if it has any, and else from its files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        record = read_record(path)
        self._files = RunFiles(path, record.checkpoints_of(path) if record else str(path / "checkpoints"), _TIMEOUT)

    async def status(self) -> dict[str, Any]:
        if live := await asyncio.to_thread(_from_a_daemon, self._path):
            return live
        recorded = await asyncio.to_thread(_from_the_journal, self._path)
        return _plain(recorded.status(await self._files.read()))

    async def curves(self, steps: range | None) -> Points:
        return await self._files.curves(steps)


def _look_at(where: str) -> tuple[Any, list[str]]:
    """The JSON document and the lines of text."""
    if where.startswith(("http://", "https://")):
        try:
            return (status := msgspec.json.decode(_ask(where))), list(
                status_text.describe(status, status.get("run_dir") or "RUN")
            )
        except (msgspec.DecodeError, RecursionError, LookupError, TypeError, ValueError, AttributeError):
            raise UsageError(f"what answers at {where} is not a daemon of perdure's") from None
    path = Path(where).expanduser()
    with ignoring(OSError):  # reading the journal gives the reason
        if not (path / JOURNAL_FILE).exists() and (runs := runs_in(path)):
            statuses = {printable(str(run)): _in_brief(run) for run in runs}
            statuses = dict(sorted(statuses.items(), key=lambda entry: entry[1]["time"], reverse=True))
            return statuses, list(status_text.table(statuses))
    status = asyncio.new_event_loop().run_until_complete(_Directory(path).status())
    return status, list(status_text.describe(status, printable(where)))


def _ask(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url.rstrip("/") + "/status", timeout=_TIMEOUT) as answer:
            return bytes(answer.read(_MAX_ANSWER))
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        advice = "for a run that has ended, give its directory"
        raise UsageError(f"no daemon answers at {url}: {reason}; {advice}") from None


def _from_a_daemon(path: Path) -> dict[str, Any] | None:
    with ignoring(OSError, UsageError):  # as for a user who may only read the directory
        run = OperatedRun(str(path))
        for daemon in run.daemons[:_DAEMONS_TRIED]:
            if (answer := run.ask([daemon], commands.Status(timeout=_TIMEOUT))[daemon]) and answer.outcome == "done":
                return msgspec.json.decode(answer.text, type=dict[str, Any])
    return None


def _from_the_journal(path: Path) -> Recorded:
    if (recorded := Recorded(path)).is_live:
        recorded.progress.summary = "by its journal, since no daemon could be asked"
    return recorded


def _in_brief(path: Path) -> dict[str, Any]:
    """The fields of the status that a list shows. One run that cannot be read does not spoil the list."""
    status: dict[str, Any] = {"run_id": "", "state": "unknown", "step": 0, "total_steps": None, "time": 0.0}
    with ignoring(OSError, UsageError, CommandFailed):
        status["time"] = (path / "run.json").stat().st_mtime
        status = _from_a_daemon(path) or _from_the_journal(path).status(Files(None, {}, [], []))
    brief = {key: status.get(key) for key in ("run_id", "state", "summary", "step", "total_steps", "time")}
    return _plain(brief | {"daemons": commands.living_daemons(path)})


def _plain(status: dict[str, Any]) -> dict[str, Any]:
    """As a daemon would have sent it."""
    return msgspec.json.decode(msgspec.json.encode(status), type=dict[str, Any])


def _serve(where: str, host: str, port: int) -> int:
    from perdure.monitoring import http  # its libraries take a while to import

    if "://" in where:
        raise UsageError("--web needs a run directory; a daemon serves its own page")
    if port > 65535:
        raise UsageError(f"--http-port is at most 65535, not {port}")
    run = _Directory(OperatedRun(where).path)

    async def serve() -> None:
        await run.status()  # fail now if there is nothing to show
        server = http.Server(listener := http.listen(host, port), run)
        say(f"the status page is at {http.url_of(listener)}")
        try:
            await asyncio.Future()
        finally:
            server.close()

    asyncio.new_event_loop().run_until_complete(serve())
    return 0
