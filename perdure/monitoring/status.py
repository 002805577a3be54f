"""The whole job in one document, which the status page and `perdure status` both show."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from perdure import events
from perdure.monitoring.curves import Points
from perdure.monitoring.history import RunHistory
from perdure.monitoring.run_files import Files

_OF_A_HOST = ("state", "phase", "step_seconds", "stragglers", "copied_step", "storage_up", "rendezvous_up")


class HostStatus(msgspec.Struct):
    """One host's answer to a status request. Only it knows its ranks' step times."""

    progress: dict[str, Any]
    history: RunHistory | None = None
    curves: Points = {}  # from the host of rank 0, whose run directory the others may not share


def status_of(
    progress: dict[str, Any],
    history: RunHistory,
    seats: Sequence[events.Seat],
    heard: Mapping[str, HostStatus],
    files: Files,
    now: float,
) -> dict[str, Any]:
    """The body of /status. `heard` holds the answers by host id, and a host that gave none has the state `None`."""
    hosts = []
    for seat in seats:
        theirs = heard[seat.id].progress if seat.id in heard else {}
        hosts.append(asdict(seat) | {key: theirs.get(key) for key in _OF_A_HOST})
    newest = next((each.step for each in files.checkpoints or () if not each.set_aside), None)
    reports = [progress, *(host_status.progress for host_status in heard.values())]
    return progress | {
        "time": now,
        "restarts_in_all": max(history.restarts, progress["restarts"]),
        "recoveries_in_place": max(each["recoveries_in_place"] for each in reports),  # a later host has seen fewer
        "checkpoint_step": progress["checkpoint_step"] if newest is None else newest,
        "goodput": history.clock.goodput,
        "seconds": history.clock.seconds,
        "wasted_seconds": history.clock.wasted,
        "timeline": history.timeline,
        "curves": files.curves or next((each.curves for each in heard.values() if each.curves), {}),
        "failures": history.failures[::-1],
        "divergences": history.divergences[::-1],
        "changes": history.changes[::-1],
        "checkpoints": [
            asdict(each) | {"event": "CheckpointWritten", "seconds": history.write_seconds.get(each.path, 0.0)}
            for each in files.checkpoints or ()
        ],
        "checkpoints_listed": files.checkpoints is not None,
        "seats": hosts,
        "daemons": files.daemons,
        "excluded": files.excluded,
    }
