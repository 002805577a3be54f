"""Asks the other hosts for their status, so that any host's status page shows the whole job."""

import asyncio
import time

from msgspec.structs import replace

from perdure.daemon.peers import wire
from perdure.daemon.peers.messages import StatusRequest, call
from perdure.daemon.rendezvous.membership import Membership
from perdure.daemon.rendezvous.records import HostInfo
from perdure.errors import ignoring
from perdure.monitoring.monitor import Monitor
from perdure.monitoring.status import HostStatus

_TIMEOUT = 1.0
_AT_ONCE = 8
_FRESH_FOR, _FRESH_FOR_EACH_HOST = 1.0, 0.02
_TRAINING_POLL = 2.0


class PeerStatus:
    """Fetches and caches the other nodes' status, only while somebody is viewing it.

    It also fetches the run's history from the leader once after joining, since this host may outlive all that have it.
    """

    def __init__(self, membership: Membership, monitor: Monitor) -> None:
        self._membership = membership
        self._monitor = monitor
        self._heard: dict[str, HostStatus] = {}
        self._stale_at = 0.0
        self._connections = asyncio.Semaphore(_AT_ONCE)
        self._round: asyncio.Task[None] | None = None
        self._fetching_history = asyncio.create_task(self._fetch_history())
        membership.on_status_request, monitor.ask_peers = monitor.host_status, self.ask_peers

    async def ask_peers(self) -> dict[str, HostStatus]:
        """Each other node's status, by host id. During a recovery none is asked, since all take part in it."""
        if (state := self._monitor.progress.state) in ("recovering", "regrouping"):
            self._stale_at = 0.0
            return {id: replace(each, progress=each.progress | {"state": state}) for id, each in self._heard.items()}
        if time.monotonic() >= self._stale_at and (not self._round or self._round.done()):
            self._round = asyncio.create_task(self._ask_all())
        if self._round:
            await asyncio.wait([self._round], timeout=2 * _TIMEOUT)
        return self._heard

    def close(self) -> None:
        for task in filter(None, (self._fetching_history, self._round)):
            task.cancel()

    async def _ask_all(self) -> None:
        others = [host_info for host_info in self._membership.plan.nodes if host_info.id != self._membership.id]
        answers = await asyncio.gather(*map(self._ask, others))
        self._heard = {host_info.id: answer for host_info, answer in zip(others, answers, strict=True) if answer}
        self._stale_at = time.monotonic() + _FRESH_FOR + _FRESH_FOR_EACH_HOST * len(others)

    async def _ask(self, host_info: HostInfo) -> HostStatus | None:
        with ignoring(*wire.FAILURES):
            async with self._connections, call(host_info, self._membership.key, _TIMEOUT) as connection:
                connection.send(StatusRequest(with_history=host_info.id == self._membership.plan.leader))
                host_status: HostStatus = await connection.receive(HostStatus, _TIMEOUT)
            if host_status.history and not self._monitor.progress.leads:
                self._monitor.adopt(host_status.history)
            return host_status
        return None

    async def _fetch_history(self) -> None:
        while self._monitor.progress.state != "training":
            await asyncio.sleep(_TRAINING_POLL)
        plan = self._membership.plan
        if plan.leader and plan.leader != self._membership.id and (host_info := plan.info_of(plan.leader)):
            await self._ask(host_info)
