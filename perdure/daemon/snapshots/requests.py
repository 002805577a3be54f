"""Serves workers' snapshot requests, and fetches from a peer what this host lacks."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from perdure.daemon.peers import wire
from perdure.daemon.rendezvous.holdings import unreplicated
from perdure.daemon.rendezvous.records import Plan
from perdure.daemon.snapshots.replication import Replicator
from perdure.daemon.snapshots.store import SaveRequest, SnapshotStore
from perdure.daemon.workers.worker import Worker
from perdure.ipc.messages import (
    Copied,
    Copy,
    FileOpened,
    Hello,
    NonFinite,
    OpenFile,
    Overwriting,
    Refused,
    Released,
    Save,
    Stored,
    ToDaemon,
    ToWorker,
)
from perdure.state.snapshots.records import Files, SnapshotId

_log = logging.getLogger(__name__)

# The share of one core that NaN checks may use on a single host, where no peer is waiting for the snapshots.
_CHECK_BUDGET = 0.002


class SnapshotRequests:
    """Handles one generation's messages about snapshots, and has each candidate checked and copied to the next node."""

    def __init__(
        self, plan: Plan, node_rank: int, snapshot_store: SnapshotStore, replicator: Replicator, watched: bool
    ) -> None:
        self.snapshot_store = snapshot_store
        self._watched = watched
        self._plan = plan
        self._ranks = plan.present_at(node_rank)
        self._replicator = replicator
        self._workers: dict[int, Worker] = {}  # by local rank, once they have said hello
        self._to_copy: asyncio.Queue[tuple[Files, Callable[[], None]]] = asyncio.Queue()
        self._copy_requests: list[SnapshotId] = []
        self._tasks: set[asyncio.Task[None]] = set()
        snapshot_store.on_release = lambda id: self._tell_all(Released(id))
        snapshot_store.on_backlog = self._tell_all
        snapshot_store.on_save_request = self._ask_for_a_checkpoint
        next_node = plan.nodes[(node_rank + 1) % len(plan.nodes)]
        self._spawn(replicator.keep_copying(next_node, self._to_copy))
        self._origin_to_copy = unreplicated(snapshot_store.table, plan, node_rank)
        if self._origin_to_copy:
            _log.debug("ranks %s of the origin are on this host only; copying them", list(self._origin_to_copy.own))
            self._to_copy.put_nowait((self._origin_to_copy, self._origin_copied))

    def handle(self, worker: Worker, message: ToDaemon) -> None:
        local_rank = self._ranks.index(worker.rank)  # its row of the slot table
        match message:
            case Hello():
                self._workers[local_rank] = worker
                worker.send(*self.snapshot_store.welcome(local_rank, worker.rank, self._watched))
                worker.send(self.snapshot_store.backlog)
                if not self._origin_to_copy:
                    worker.send(Copied(0))
                for request in self.snapshot_store.save_requests if local_rank == 0 else ():
                    self._ask_for_a_checkpoint(request)
            case OpenFile(number, []):
                file = self.snapshot_store.origin_file(number)
                worker.send(FileOpened(file is not None), [] if file is None else [file])
            case OpenFile():
                self._spawn(self._read_from_a_peer(worker, message))
            case Overwriting(slot, stable):
                self.snapshot_store.table.follow(stable)
                self.snapshot_store.table.clear(slot, local_rank)
            case Stored(share, frozen):
                self.snapshot_store.record(local_rank, share, frozen)
                self._copy_if_due()
            case Copy(id, stable):
                self.snapshot_store.table.follow(stable, id)
                self._copy_requests.append(id)
                self._copy_if_due()

    def close(self) -> None:
        self.snapshot_store.on_save_request = lambda request: None
        for task in self._tasks:
            task.cancel()

    def _ask_for_a_checkpoint(self, request: SaveRequest) -> None:
        """Tell one rank, whose vote tells the rest. Two might hear of it at different boundaries."""
        if (worker := self._workers.get(0)) and not request.taken:
            worker.send(Save(request.name))

    def _origin_copied(self) -> None:
        self._origin_to_copy = None
        self._tell_all(Copied(0))

    def _copy_if_due(self) -> None:
        """Start the copy once all local ranks have asked and stored. A rank may ask while its GPU fills the slot."""
        asking = self._copy_requests
        if len(asking) == len(self._ranks) and (files := self.snapshot_store.table.own_files(asking[0])):
            self._spawn(self._check_and_copy(files))
            asking.clear()

    async def _check_and_copy(self, files: Files) -> None:
        """Check a candidate for NaN and Inf and copy it to the next node, if any. Then tell the workers the result."""
        began = time.process_time()
        if non_finite_keys := await self.snapshot_store.non_finite_keys(files.id):
            _log.debug("%s holds NaN or Inf, by local rank: %s", files.id.name, non_finite_keys)
            for local_rank, key in non_finite_keys.items():
                self._workers[local_rank].send(NonFinite(files.id.step, key))
        elif len(self._plan.nodes) == 1:
            self._tell_all(Copied((time.process_time() - began) / _CHECK_BUDGET))
        else:
            self._to_copy.put_nowait((files, lambda: self._tell_all(Copied(0))))

    async def _read_from_a_peer(self, worker: Worker, request: OpenFile) -> None:
        try:
            worker.send(FileOpened(True), [await self._replicator.read(self._plan, request.number, request.ranges)])
        except wire.FAILURES as error:
            _log.debug("cannot read file %d from a peer for rank %d: %r", request.number, worker.rank, error)
            worker.send(Refused(wire.explain(error)))

    def _tell_all(self, message: ToWorker) -> None:
        for worker in self._workers.values():
            worker.send(message)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
