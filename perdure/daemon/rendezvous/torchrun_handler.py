"""`torchrun --rdzv-backend=etcd-v3`: perdure's rendezvous for torch's own agent, without the daemon."""

import asyncio
import atexit
import logging
import sys
import threading
from collections.abc import Collection, Coroutine, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from msgspec.structs import replace
from torch.distributed import TCPStore
from torch.distributed.elastic import rendezvous

from perdure.daemon.peers import addresses
from perdure.daemon.rendezvous.membership import Membership, TimedOut, new_host_id
from perdure.daemon.rendezvous.records import Plan, Ready, Report
from perdure.daemon.rendezvous.settings import Settings
from perdure.daemon.restart_policy import End, Policy
from perdure.daemon.waiting import Waiter
from perdure.errors import UsageError
from perdure.monitoring.log_lines import LogLines

_log = logging.getLogger(__name__)

Result = TypeVar("Result")

_STORE_TIMEOUT = timedelta(seconds=60)


class NoStorage:
    """A `planning.Storage` with nothing in it. Under torchrun, the script keeps its own checkpoints."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id

    def begin(self, group: str, hosts: Collection[str]) -> int:
        return 0

    def follow(self, plan: Plan) -> None:
        return

    def newest(self, *, patient: bool, thorough: bool) -> None:
        return None

    def skipped_steps(self) -> list[tuple[int, int]]:
        return []

    def roll_back(self, rollback: object, /) -> None:
        raise AssertionError("under torchrun no daemon takes commands")

    def is_shared_with(self, hosts: Sequence[str]) -> bool:
        return True


class EtcdHandler(rendezvous.RendezvousHandler):
    """torch's `RendezvousHandler` on top of a `Membership`, which runs in an event loop on a thread of its own."""

    def __init__(self, parameters: rendezvous.RendezvousParameters) -> None:
        self._parameters = parameters
        self._settings = Settings(parameters)
        self._waiter = Waiter()
        self._membership: Membership | None = None
        self._closed = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="perdure-rendezvous", daemon=True).start()
        atexit.register(lambda: self._call(self._leave()))  # after a signal, torchrun does not call `shutdown`

    def get_backend(self) -> str:
        return self._parameters.backend

    def get_run_id(self) -> str:
        return self._parameters.run_id

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        try:
            membership = self._membership = self._membership or self._call(self._join())
            address = membership.me.host_info.address
            with addresses.listen_for_peers(address, 0) as listener:
                plan, rank = self._call(self._next_node_rank(membership, listener.getsockname()[1]))
                first = (plan.nodes[0].address, plan.store_port)
                listening = listener.detach() if rank == 0 else None
                store = TCPStore(*first, is_master=rank == 0, timeout=_STORE_TIMEOUT, master_listen_fd=listening)
        except rendezvous.RendezvousGracefulExitError:
            raise SystemExit(0) from None  # torchrun would catch that error, and then crash as it has no result
        except UsageError as error:
            raise rendezvous.RendezvousConnectionError(str(error)) from None
        except TimedOut as error:
            raise rendezvous.RendezvousTimeoutError(str(error)) from None
        _log.debug("generation %d: this agent is node %d of %d", plan.generation, rank, len(plan.nodes))
        bootstrap = rendezvous.RendezvousStoreInfo.build(rank, store, address)
        return rendezvous.RendezvousInfo(store, rank, len(plan.nodes), bootstrap)

    def num_nodes_waiting(self) -> int:
        """The agent restarts its workers when this is not zero, so a broken group counts too."""

        async def count(membership: Membership) -> int:
            return int(membership.superseded or membership.view.broken or membership.view.wants_to_grow)

        return self._call(count(self._membership)) if self._membership else 0

    def is_closed(self) -> bool:
        return self._closed or bool(self._membership and self._membership.ended_elsewhere)

    def set_closed(self) -> None:
        async def end(membership: Membership) -> None:
            plan = membership.plan
            ended = Plan(plan.generation + 1, run_id=plan.run_id, leavers=plan.nodes)
            await membership.impose(replace(ended, end=End("gave up", "the rendezvous was closed")))

        self._closed = True
        if self._membership:
            self._call(end(self._membership))

    def shutdown(self) -> bool:
        self._closed = True
        self._call(self._finish())
        return True

    async def _join(self) -> Membership:
        emit = LogLines(_log.warning)
        storage = NoStorage(self._parameters.run_id)
        membership = Membership(
            self._settings, new_host_id(), storage, Policy(sys.maxsize, exclude_after=0), self._waiter, emit
        )
        try:
            await membership.join("torchrun", 1, "", lambda: False)
        except UsageError:
            await membership.close()
            raise
        return membership

    async def _next_node_rank(self, membership: Membership, port: int) -> tuple[Plan, int]:
        """Wait for a running plan in which this host is a node, and return it with the node rank."""
        if self._closed:
            raise rendezvous.RendezvousClosedError
        if membership.plan.running and membership.node_rank is not None:
            membership.update(report=Report("dismissed"))
        while (plan := await membership.next_plan(Ready([], port), lambda: False)) and not plan.end:
            if plan.running and membership.node_rank is not None:
                return plan, membership.node_rank
        self._closed = True
        if plan and plan.end and plan.end.outcome == "finished":
            raise rendezvous.RendezvousGracefulExitError
        raise rendezvous.RendezvousClosedError

    async def _finish(self) -> None:
        """Report that this host has finished, and wait for the other nodes to, so that spares learn of it and exit."""
        if (membership := self._membership) and membership.node_rank is not None:
            membership.update(report=Report("finished"), leaving=True)
            deadline = self._loop.time() + self._settings.ttl
            await membership.next_plan(Ready([], 0), lambda: self._loop.time() > deadline)
        await self._leave()

    async def _leave(self) -> None:
        if membership := self._membership:
            self._membership = None
            await membership.close()

    def _call(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
