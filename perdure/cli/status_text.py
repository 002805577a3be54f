"""The lines that `perdure status` prints, of one run or of a folder of runs."""

import shlex
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from perdure.monitoring.log_lines import logs_command, plural, recoveries, some_ranks

_SHOWN = 5  # rows in each list
_BARS = "▁▂▃▄▅▆▇█"


def table(runs: Mapping[str, dict[str, Any]]) -> Iterator[str]:
    """A line for each run, by the name of its directory."""
    rows = [("run", "state", "step", "as of", "daemons")]
    for name, status in runs.items():
        daemons = ", ".join(f"{each['host']}:{each['pid']}" for each in status["daemons"][:_SHOWN])
        more = f" and {len(status['daemons']) - _SHOWN:,} more" if len(status["daemons"]) > _SHOWN else ""
        rows.append((name, status["state"], next(_progress(status))[5:], _timestamp(status["time"]), daemons + more))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(status: dict[str, Any], run_dir: str) -> Iterator[str]:
    yield f"run        {status['run_id'] or 'not begun'}"
    yield f"state      {status['state']}" + (f" ({status['summary']})" if status["summary"] else "")
    yield f"as of      {_timestamp(status['time'])}"
    yield f"progress   {', '.join(_progress(status))}"
    if absent := status.get("absent_ranks"):
        yield f"absent     {some_ranks(absent)}, whose micro-batches the others compute"
    if not status.get("uses_perdure", True):
        yield "saved      nothing by perdure, since the script does not call perdure.init"
    if status["goodput"] is not None:
        lost = {use: s for use, s in status["seconds"].items() if use not in ("training", "down")}
        parts = [f"{use} {_duration(s)}" for use, s in (lost | status["wasted_seconds"]).items() if s >= 0.05]
        yield f"goodput    {status['goodput']:.1%}" + (f"; the rest: {', '.join(parts)}" if parts else "")
    recovered = recoveries(status.get("restarts_in_all", status["restarts"]), status.get("recoveries_in_place", 0))
    sections = {
        "values": [
            f"{name} {_sparkline(curve)} {_number(curve[-1][1])}" for name, curve in status["curves"].items() if curve
        ],
        f"{plural(len(status['seats']), 'host')}, {_spares(status)}": [*map(_host, status["seats"])],
        "daemons": [f"pid {each['pid']} on {each['host']}, at {each['url']}" for each in status.get("daemons", [])],
        "excluded": status.get("excluded", []),
        "checkpoints": [*_checkpoints(status)],
        "changes": [f"{_timestamp(each['time'])}  {each['summary']}" for each in status.get("changes", [])[:_SHOWN]],
        f"failures ({recovered})": [*map(_failure, status["failures"][:_SHOWN])],
        "resumes that were not exact": [
            f"{_timestamp(each['time'])}  {each['summary']}" for each in status.get("divergences", [])[:_SHOWN]
        ],
    }
    for title, rows in sections.items():
        yield from ["", title, *(f"  {row}" for row in rows)] if rows else ()
    last = status["failures"][0] if status["failures"] else {}
    if traceback := last.get("traceback"):
        yield from ["", "the last failure's stack", *(f"  {line}" for line in traceback.splitlines())]
    if last.get("generation") is not None:
        yield from ["", f"its output: {logs_command(shlex.quote(run_dir), last['rank'], last['generation'])}"]


def _progress(status: dict[str, Any]) -> Iterator[str]:
    total = status["total_steps"]
    yield f"step {status['step']:,}" + (f" of {total:,} ({status['step'] * 100 // total}%)" if total else "")
    yield f"epoch {status['epoch']:,}"
    if status["state"] == "training" and status["steps_per_second"]:
        yield f"{status['steps_per_second']:,.3g} steps/s"
    if status["eta_seconds"] is not None:
        yield f"{_duration(status['eta_seconds'])} left"


def _spares(status: dict[str, Any]) -> str:
    awaited = status.get("hosts_awaited")
    why = f" waiting for {plural(awaited, 'more host')} (--nnodes-multiple)" if awaited else ""
    return plural(status["spares"], "spare") + why


def _host(node: dict[str, Any]) -> str:
    first, count = node["first_rank"], node["ranks"]
    parts = [f"rank {first}" if count == 1 else f"ranks {first}-{first + count - 1}", *filter(None, [node["state"]])]
    if steps := [sum(stages.values()) for stages in (node["step_seconds"] or {}).values()]:
        parts.append(f"{max(steps):.3g} s a step")
    parts += [f"rank {rank} is slow" for rank in node["stragglers"] or ()]
    parts += [f"cannot reach the {what}" for what in ("storage", "rendezvous") if node[f"{what}_up"] is False]
    return f"{node['name']}: {', '.join(parts)}"


def _checkpoints(status: dict[str, Any]) -> Iterator[str]:
    """The newest few, and all that have a name."""
    if not status.get("checkpoints_listed", True):
        yield "their folder cannot be read from here"
    shown = [each for index, each in enumerate(status["checkpoints"]) if index < _SHOWN or each["names"]]
    for each in shown:
        tags = each["names"] + ["rolled back"] * each.get("set_aside", False)
        step = f"step {each['step']:,}" + (f" ({', '.join(tags)})" if tags else "")
        yield f"{_timestamp(each['time'])}  {step}, {each['size'] / 1e6:,.1f} MB, {each['path']}"
    if len(shown) < len(status["checkpoints"]):
        yield "and more; see perdure checkpoints list"


def _failure(failure: dict[str, Any]) -> str:
    parts = [" ".join(failure["summary"].split())]
    if reason := failure.get("why_restart"):
        parts.append(f"every worker restarted, since {reason}")
    if failure["tier"]:
        how = "in place" if failure.get("in_place") else f"from {failure['tier']}"
        parts.append(f"back {how} in {sum(failure['stages'].values()):.2f} s")
    return f"{_timestamp(failure['time'])}  {'; '.join(parts)}"


def _sparkline(points: list[list[Any]]) -> str:
    values = [value for _, value in points[:: -(-len(points) // 30)] if value is not None]
    low, high = min(values, default=0), max(values, default=0)
    return "".join(_BARS[int((value - low) / (high - low or 1) * (len(_BARS) - 1))] for value in values)


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(min(seconds, 1e9))))


def _timestamp(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
