"""This host's part in the rendezvous: it posts its record, watches its peers' heartbeats, and plans in its turn."""

import asyncio
import hmac
import logging
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from perdure.daemon.health.activity import Activity
from perdure.daemon.peers import addresses, wire
from perdure.daemon.peers.heartbeats import HeartbeatMonitor, answer_watch
from perdure.daemon.peers.messages import Request, StateRequest, StatusRequest, Watch, port_key
from perdure.daemon.rendezvous.differences import new_differences
from perdure.daemon.rendezvous.embedded_store import EmbeddedStore
from perdure.daemon.rendezvous.planning import Storage, next_plan
from perdure.daemon.rendezvous.records import PROTOCOL, HostInfo, Member, Plan, Ready, Terms
from perdure.daemon.rendezvous.settings import Settings
from perdure.daemon.rendezvous.store import LocalStore, RendezvousStore
from perdure.daemon.rendezvous.view import View
from perdure.daemon.restart_policy import Policy
from perdure.daemon.waiting import Waiter
from perdure.errors import TransientError, UsageError, ignoring
from perdure.events import Emit, Notice, RendezvousChanged, SparesChanged, Waiting, printable
from perdure.monitoring.log_lines import plural

_log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.25  # how often a waiting host checks its timeouts; a change in the store wakes it at once
_STORAGE_PAUSE = 2.0  # before planning again, after the storage has failed


class TimedOut(Exception):
    """The group has not formed within join_timeout."""


def new_host_id() -> str:
    """An id that sorts by start time, and is unique even among thousands of hosts that start in one second."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(7)}"


class Membership:
    """Keeps this host's record in the rendezvous store, and gives the daemon each new plan.

    It also listens on the peer port, where it answers heartbeat requests and passes on requests for snapshots and
    status. Both `perdure run` and the torchrun handler use it.
    """

    me: Member  # this host's record, once it has joined

    def __init__(
        self, settings: Settings, id: str, storage: Storage, policy: Policy, waiter: Waiter, emit: Emit
    ) -> None:
        self.id = id
        self.plan = Plan()  # the one that this host is acting on
        self.job = settings.id or (storage.run_id if settings.backend == "etcd" else "")
        self.key = settings.job_key(self.job)
        self.activity = Activity()
        self.on_request: Callable[[wire.Connection, StateRequest], Awaitable[None]] | None = None
        self.on_status_request: Callable[[bool], Awaitable[Struct]] | None = None
        self._settings = settings
        self._storage = storage
        self._policy = policy
        self._waiter = waiter
        self._emit = emit
        self.joined = self._closed = self._was_node = self._barred = False
        self._view: View | None = None
        self._problem: str | None = None
        self._storage_problem: str | None = None
        self._reported_differences: set[str] = set()
        self._spares = 0, 0  # how many there are, and how many more hosts they wait for
        self._server: wire.Server | None = None
        self._planning: asyncio.Task[None] | None = None
        self._heartbeats = HeartbeatMonitor(self.key, settings.ttl, self.activity, self._changed)
        self._store = self._open_store()

    @property
    def view(self) -> View:
        """The current plan and the members that share this host's terms. It is a new object after every change."""
        if self._view is None:
            alike = {id: member for id, member in self._store.members.items() if member.terms == self.me.terms}
            self._view = View(self.plan, alike | {self.id: self.me}, self.me.terms)
        return self._view

    @property
    def node_rank(self) -> int | None:
        return self.plan.index_of(self.id)

    @property
    def superseded(self) -> bool:
        """Whether the store has a plan that replaces the one this host is acting on."""
        plan = self._store.plan
        return plan is not None and plan is not self.plan and plan.generation >= self.plan.generation

    @property
    def ended_elsewhere(self) -> bool:
        return self.superseded and bool(self._store.plan and self._store.plan.end)

    @property
    def cut_off(self) -> bool:
        """Whether this host cannot reach the rendezvous store."""
        return self._store.problem is not None

    async def join(self, launcher: str, ranks: int, address: str, abandon: Callable[[], object]) -> bool:
        """Connect to the store and post this host's record. Return False if `abandon()` becomes true first.

        `address` is used only by a job of one host. Raises UsageError if the store refuses this host or does not
        answer.
        """
        store, settings = self._store, self._settings
        _log.debug("waiting up to %g s for the rendezvous (backend %s)", settings.connect_timeout, settings.backend)
        await self._waiter.until(lambda: store.connected or store.refusal or abandon(), settings.connect_timeout)
        if not store.connected and not abandon():
            late = f"{store.problem or 'the rendezvous does not answer'} (tried for {settings.connect_timeout:g} s)"
            raise UsageError(store.refusal or late)
        name = printable(socket.gethostname())
        host_info = HostInfo(self.id, name, address, 0, secrets.token_hex(16), ranks, settings.node_rank)
        if store.endpoint:
            host_info = await self._listen(host_info, *store.endpoint)
        if abandon():
            return False
        proof = hmac.digest(self.key, b"proof", "sha256")[:8].hex()
        loopback = addresses.is_loopback(host_info.address)
        terms = Terms(PROTOCOL, launcher, settings.min_hosts, settings.max_hosts, loopback, proof, settings.multiple)
        self.me = Member(host_info, terms, launch=settings.launch, barred=self._barred)
        _log.debug("joining the job %r as %s, at %s port %d", self.job, self.id, host_info.address, host_info.port)
        self.joined = True
        self._adopt(store.plan or Plan())
        if not settings.id and settings.backend == "etcd" and settings.max_hosts > 1:
            self._emit(Notice(f"with no --rdzv-id, the job {self.job} is of those hosts that share its run directory"))
        return True

    def update(self, **changes: Any) -> None:
        """Change fields of this host's record, and post it if it now differs."""
        if (me := replace(self.me, **changes)) != self.me:
            self.me, self._view = me, None
            _log.debug("this host is now: %s", me)
            self._store.post(me)
            self._waiter.wake()

    def leave(self) -> None:
        """Tell the other hosts to leave this one out of the next plan."""
        if self.joined:
            self.update(leaving=True)

    def bar(self, barred: bool) -> None:
        """Keep this host out of the next plans, as a spare that is never used, or let it in again."""
        self._barred = barred
        if self.joined:
            self.update(barred=barred)

    async def next_plan(self, ready: Ready, abandon: Callable[[], object]) -> Plan | None:
        """Post `ready` and wait for the next plan. The first of the ready hosts makes it, which may be this one.

        Returns None if `abandon()` becomes true first. Raises TimedOut if no plan comes within join_timeout, and
        UsageError if this host does not fit the job.
        """
        _log.debug("waiting for the plan after generation %d", self.plan.generation)
        settings, began = self._settings, time.monotonic()
        timeout_from = last_arrival = began
        arrivals: set[str] = set()
        said = ""
        while not self.superseded:
            if abandon():
                _log.debug("no longer waiting for a plan")
                return None
            if not self.me.ready and self._check_terms(began) and await self._may_become_node():
                self.update(ready=ready)
                self._announce_differences()
            now = time.monotonic()
            view = self.view
            if not view.ready.keys() <= arrivals:
                arrivals, last_arrival = set(view.ready), now
                _log.debug(
                    "ready: %s; waiting for the nodes %s",
                    list(view.ready),
                    [id for id in view.nodes if id not in view.ready and id not in view.lost],
                )
            if next(iter(view.ready), None) == self.id and view.is_due(now - last_arrival >= settings.last_call):
                self._plan(view)
            if (self.me.ready and view.is_training and not self.cut_off) or self.me.barred:
                timeout_from = now
            if now - timeout_from > settings.join_timeout:
                reason = self._waiting_reason() or "no plan came"
                raise TimedOut(f"giving up after {settings.join_timeout:g} s: {reason}")
            worth_saying = now - began >= _POLL_INTERVAL and not self.me.leaving
            if worth_saying and (reason := self._waiting_reason()) not in ("", said):
                self._emit(Waiting(said := reason))
            await self._waiter.until(lambda: self.view is not view or abandon(), _POLL_INTERVAL)  # noqa: B023
        assert self._store.plan
        self._adopt(self._store.plan)
        self._storage.follow(self.plan)
        self._announce_differences()
        return self.plan

    async def impose(self, plan: Plan) -> None:
        """Propose `plan` even though it is not this host's turn to plan, and wait for the store's answer."""
        _log.debug("proposing out of turn: %s", plan)
        self._store.propose(plan, self._store.version)
        await self._waiter.until(lambda: not self._store.proposing, self._settings.ttl)

    async def is_current(self) -> bool:
        """Ask the store now whether this host's plan is still the latest, and has this host in it."""
        return await self._store.is_up_to_date() and not self.superseded and bool(self.plan.info_of(self.id))

    async def close(self) -> None:
        _log.debug("leaving the rendezvous")
        self.joined, self._closed = False, True
        self._heartbeats.close()
        await self._store.close()
        if self._server:
            await self._server.close()

    def _open_store(self) -> RendezvousStore:
        if self._settings.backend == "none":
            return LocalStore(self._changed)
        if self._settings.backend != "etcd":
            return EmbeddedStore(self._settings, self.key, self.id, self._changed)
        from perdure.daemon.rendezvous.etcd_store import EtcdStore  # gRPC is slow to import

        return EtcdStore(self._settings, self.job, self.id, self._changed)

    async def _listen(self, host_info: HostInfo, host: str, port: int) -> HostInfo:
        """Open the peer port, by default on the address that reaches the store. Return `host_info` with both."""
        try:
            address = self._settings.local_address or await asyncio.to_thread(addresses.facing, host, port)
            listener = addresses.listen_for_peers(address, self._settings.peer_port)
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot listen for other hosts; see --local-addr and peer_port: {error}") from None
        host_info = replace(host_info, address=address, port=listener.getsockname()[1])
        self._server = await wire.Server.start(listener, port_key(self.key, host_info), self._answer)
        return host_info

    async def _answer(self, connection: wire.Connection) -> None:
        request = await connection.receive(Request)
        if isinstance(request, Watch):
            await answer_watch(connection, request, self.key, self.activity, lambda: self.me.exit_status)
        elif isinstance(request, StatusRequest):
            if self.on_status_request:
                connection.send(await self.on_status_request(request.with_history))
                await connection.receive(StatusRequest)  # only waits for the peer to close the connection
        elif self.on_request:
            await self.on_request(connection, request)

    def _adopt(self, plan: Plan) -> None:
        """Start acting on `plan`, and reset the fields of this host's record that were about the last one."""
        _log.debug("new plan: %s", plan)
        self.plan = plan
        self._was_node |= self.node_rank is not None
        self.me = self.me.under(plan)
        self._storage_problem = None
        self._store.post(self.me)
        self._changed()

    def _announce_differences(self) -> None:
        view = self.view
        nodes = (view.members[id] for id in view.nodes if id in view.members and id not in view.lost)
        for node in nodes:
            if notice := new_differences(self.me, node, self._reported_differences):
                self._emit(notice)

    def _changed(self) -> None:
        """React to a change in the store or in a peer's heartbeats, and wake the main task."""
        self._view, store = None, self._store
        if bool(store.problem) != bool(self._problem) and not self._closed and (self.joined or not store.refusal):
            self._problem = store.problem
            waiting = Waiting(f"{store.problem}; trying again") if store.problem else Notice("the rendezvous answers")
            self._emit(RendezvousChanged(store.problem) if self.joined else waiting)
        if self.joined:
            if store.plan is not self.plan and store.plan == self.plan:  # the same plan, read again after reconnecting
                store.plan = self.plan
            if self.plan.nodes and store.plan is not self.plan and not self.superseded and not store.proposing:
                _log.debug("the store has lost the plan of generation %d; proposing it again", self.plan.generation)
                store.propose(self.plan, store.version)  # the store has lost its data
            newcomer = self.me.host_info if self.node_rank is None else None
            self.update(losses=self._heartbeats.survey(self._ring(), store.members, newcomer))
            if self.plan.running and (spares := self._count_spares()) != self._spares:
                self._spares = spares
                self._emit(SparesChanged(*spares))
        self._waiter.wake()

    def _count_spares(self) -> tuple[int, int]:
        view = self.view
        return view.spares, view.hosts_awaited if view.spares and view.terms.multiple > 1 else 0

    def _ring(self) -> list[HostInfo]:
        """The other nodes in the order in which this host watches them, starting with the next node rank."""
        nodes, node_rank = self.plan.nodes, self.node_rank
        return nodes if node_rank is None else nodes[node_rank + 1 :] + nodes[:node_rank]

    def _plan(self, view: View) -> None:
        """Compute the next plan on a thread and propose it, unless that is already under way."""

        async def work_out_and_propose(version: int) -> None:
            try:
                plan = await asyncio.to_thread(next_plan, view, self._storage, self._policy)
            except TransientError as error:
                _log.debug("planning failed, and is tried again in %g s: %s", _STORAGE_PAUSE, error)
                self._storage_problem = f"{error}; trying again"
                await asyncio.sleep(_STORAGE_PAUSE)
            else:
                _log.debug("proposing generation %d, to replace version %d of the plan", plan.generation, version)
                self._store.propose(plan, version)

        if self._planning and self._planning.done():
            self._planning.result()
            self._planning = None
        if self._store.connected and not self._store.proposing and not self._planning:
            self._planning = asyncio.create_task(work_out_and_propose(self._store.version))

    async def _may_become_node(self) -> bool:
        """Whether this host may post that it is ready.

        To join a live job, it must be reachable from a node, and must see the run directory if the nodes share it.
        """
        plan = self.plan
        if self.node_rank is not None or self.view.lost.keys() == self.view.nodes.keys():
            return True
        if not self._heartbeats.in_touch:
            return False
        if plan.shared and not self._was_node:
            _log.debug("checking that this host sees the nodes' run directory")
            seeing = asyncio.to_thread(self._storage.is_shared_with, [host_info.id for host_info in plan.nodes])
            with ignoring(TimeoutError):  # storage that hangs must not keep a replacement out
                if not await asyncio.wait_for(seeing, self._settings.ttl):
                    raise UsageError("this host cannot join: it does not see the job's run directory or checkpoints")
        return not self.superseded

    def _check_terms(self, since: float) -> bool:
        """Whether this host's terms match those of the oldest member, which sets them for the job.

        That member may be left over from a dead job, so a mismatch raises UsageError only once its lease could have
        expired.
        """
        if self._was_node or self.id not in self._store.terms:
            return self._was_node
        oldest, terms = next(iter(self._store.terms.items()))
        if terms != self.me.terms and time.monotonic() - since > self._settings.ttl + 1:
            name = member.host_info.name if (member := self._store.members.get(oldest)) else oldest
            raise UsageError(f"the host {name} of this job {self.me.terms.difference(terms)}")
        return terms == self.me.terms

    def _waiting_reason(self) -> str:
        """Why this host is not training, for the user. It is empty if the wait should be brief."""
        view, terms = self.view, self.me.terms
        if self._store.problem:
            return f"waiting for the rendezvous: {self._store.problem}"
        if self._storage_problem:
            return self._storage_problem
        if self._planning and not self._planning.done():
            return "looking through the checkpoints"
        if not self.me.ready and self._heartbeats.hears_a_node and not self._heartbeats.in_touch:
            return f"the job's hosts cannot reach this one at {self.me.host_info.address}; see --local-addr"
        if not self.me.ready:
            silent = [view.nodes[id] for id in self.me.losses]
            return f"no answer from {silent[0].name} at {silent[0].address} port {silent[0].port}" if silent else ""
        if self.me.barred:
            return "waiting outside the job, until perdure exclude --undo lets this host in"
        if self.node_rank is None and self.me.host_info not in view.next_nodes:
            if self.id in self.plan.excluded:
                return "waiting as a last resort: this host was left out"
            if self.me.host_info in view.surplus:
                awaited = plural(view.hosts_awaited, "more host")
                return f"waiting as a spare: --nnodes-multiple is {terms.multiple}, so the job needs {awaited} to grow"
            node_rank = self.me.host_info.node_rank
            if node_rank is not None and node_rank in (host.node_rank for host in view.next_nodes + view.surplus):
                return f"waiting as a spare: another host has --node-rank={node_rank}"
            return f"waiting as a spare: the job has its {plural(terms.max_hosts, 'host')}"
        if (hosts := len(view.next_nodes)) < terms.min_hosts:
            job = f"the job {printable(self.job)}" if self.job else "the job"
            return f"{job} has {hosts} of the {plural(terms.min_hosts, 'host')} that it needs"
        return ""
