"""All that one generation's workers ask of the vault, and of other hosts' memories."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from perdure.daemon.peers import wire
from perdure.daemon.peers.courier import Courier
from perdure.daemon.rendezvous.records import Plan
from perdure.daemon.vault import Vault
from perdure.daemon.worker import Worker
from perdure.protocol import (
    Borrow,
    Copied,
    Copy,
    Hello,
    Lent,
    Overwriting,
    Refused,
    Released,
    Stored,
    Tainted,
    ToDaemon,
    ToWorker,
)
from perdure.state.snapshot import Files, SnapshotId

_EXAMINING_BUDGET = 0.002  # of one core, on a host that has no peer waiting for its snapshots


class Porter:
    def __init__(self, plan: Plan, seat: int, vault: Vault, courier: Courier, watched: bool) -> None:
        self.vault = vault
        self._watched = watched
        self._plan = plan
        self._ranks = plan.ranks_at(seat)
        self._courier = courier
        self._workers: dict[int, Worker] = {}  # by local rank, once they have said hello
        self._to_copy: asyncio.Queue[tuple[Files, Callable[[], None]]] = asyncio.Queue()
        self._asking_for_a_copy: list[SnapshotId] = []
        self._tasks: set[asyncio.Task[None]] = set()
        vault.on_release = self._release
        vault.on_backlog = self._tell_all
        next_seat = plan.seats[(seat + 1) % len(plan.seats)]
        self._spawn(courier.keep_copying(next_seat, self._to_copy))
        if len(plan.seats) > 1:
            self._copy_origin(plan.seats[seat].id)

    def handle(self, worker: Worker, message: ToDaemon) -> None:
        local_rank = worker.rank - self._ranks.start
        match message:
            case Hello():
                self._workers[local_rank] = worker
                worker.send(*self.vault.welcome(local_rank, worker.rank, self._watched))
                worker.send(self.vault.backlog)
            case Borrow(number, []):
                file = self.vault.origin_file(number)
                worker.send(Lent(file is not None), [] if file is None else [file])
            case Borrow():
                self._spawn(self._lend_from_a_peer(worker, message))
            case Overwriting(slot):
                self.vault.overwrite(local_rank, slot)
            case Stored(share):
                self.vault.record(local_rank, share)
                self._copy_if_due()
            case Copy(id):
                self._asking_for_a_copy.append(id)
                self._copy_if_due()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _copy_origin(self, host: str) -> None:
        """It is the anchor until the first new snapshot is copied, so none of it may lie on one host alone."""
        origin = self._plan.origin
        if origin and (files := self.vault.files(origin.id)):
            others = [card.id for card in self._plan.seats if card.id != host and card.id in origin.holders]
            elsewhere = {rank for other in others for rank in origin.holders[other].ranks}
            if alone := sorted(files.own.keys() - elsewhere):
                self._to_copy.put_nowait((files.only(alone, replicated=False), lambda: None))

    def _copy_if_due(self) -> None:
        """A GPU may still be filling the slot when its rank asks."""
        asking = self._asking_for_a_copy
        if len(asking) == len(self._ranks) and self.vault.has_taken(asking[0]):
            self.vault.copying(asking[0])
            self._spawn(self._examine_and_copy(asking[0]))
            asking.clear()

    async def _examine_and_copy(self, id: SnapshotId) -> None:
        began = time.process_time()
        if flaws := await self.vault.flaws(id):
            for local_rank, key in flaws.items():
                self._workers[local_rank].send(Tainted(id.step, key))
        elif len(self._plan.seats) == 1:
            self._tell_all(Copied((time.process_time() - began) / _EXAMINING_BUDGET))
        else:
            self._to_copy.put_nowait((self.vault.own_files(id), lambda: self._tell_all(Copied(0))))

    async def _lend_from_a_peer(self, worker: Worker, request: Borrow) -> None:
        try:
            worker.send(Lent(True), [await self._courier.read(self._plan, request.number, request.ranges)])
        except wire.FAILURES as error:
            worker.send(Refused(wire.explain(error)))

    def _release(self, local_rank: int, slot: int) -> None:
        if worker := self._workers.get(local_rank):
            worker.send(Released(slot))

    def _tell_all(self, message: ToWorker) -> None:
        for worker in self._workers.values():
            worker.send(message)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
