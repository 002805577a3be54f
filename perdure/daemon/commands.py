"""Carries out `perdure save`, `stop`, `rollback`, `exclude`, `stacks` and `status` for a live job."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from perdure import events
from perdure.daemon.health import stacks
from perdure.daemon.rendezvous.membership import Membership
from perdure.daemon.rendezvous.records import Rollback
from perdure.daemon.snapshots.store import SaveRequest, SnapshotStore
from perdure.daemon.waiting import Waiter
from perdure.daemon.workers.pool import WorkerPool
from perdure.errors import CommandFailed, Damaged, UsageError, ignoring
from perdure.monitoring.log_lines import plural
from perdure.monitoring.monitor import Monitor
from perdure.run import commands
from perdure.run.commands import Answer, Request, RollBack
from perdure.state.checkpoints import rollback
from perdure.state.checkpoints.directory import Checkpoints, describe_saved
from perdure.state.format.manifest import Checkpoint, checked_name
from perdure.state.snapshots.records import SnapshotId

_log = logging.getLogger(__name__)

_COMMIT_POLL = 0.2  # any host may be the one to commit a checkpoint, and tells no other


class _Elsewhere(Exception):
    """This host cannot do it, and another may."""


class Commands:
    """Each method returns the text that the command prints. A UsageError means that nothing was changed."""

    def __init__(
        self,
        *,
        membership: Membership,
        snapshot_store: SnapshotStore,
        checkpoints: Checkpoints,
        pool: WorkerPool,
        monitor: Monitor,
        waiter: Waiter,
        run_dir: Path,
        stop_the_job: Callable[[], None],
    ) -> None:
        self._membership = membership
        self._snapshot_store = snapshot_store
        self._checkpoints = checkpoints
        self._pool = pool
        self._monitor = monitor
        self._waiter = waiter
        self._run_dir = run_dir
        self._stop_the_job = stop_the_job
        self._rolling_back = asyncio.Lock()
        self._ended: events.RunEnded | None = None
        self._write_failure: events.CheckpointFailed | None = None
        self._resumed_in = -1  # the newest generation in which this host's workers have resumed
        monitor.listeners.append(self._observe)

    async def carry_out(self, request: Request) -> Answer:
        _log.debug("carrying out %s", request)
        try:
            async with asyncio.timeout(request.timeout) as deadline:
                return Answer("done", await self._dispatch(request))
        except _Elsewhere as reason:
            return Answer("elsewhere", str(reason))
        except UsageError as refusal:
            return Answer("refused", events.printable(str(refusal)))
        except (CommandFailed, OSError, Damaged) as error:
            late = f"it was not done in {request.timeout:g} s, and the job is {self._monitor.progress.describe()}"
            advice = "; a job that cannot save can be rolled back once it is stopped" * isinstance(request, RollBack)
            return Answer("failed", events.printable((late if deadline.expired() else str(error)) + advice))

    async def _dispatch(self, request: Request) -> str:
        match request:
            case commands.Status():
                return msgspec.json.encode(await self._monitor.status()).decode()
            case commands.Stacks():
                return await self._stacks()
            case commands.Stop():
                return await self._stop()
        await self._waiter.until(lambda: self._membership.joined, None)
        match request:
            case commands.Save(name):
                if not (saved := await self._save(name and checked_name(name))):
                    raise UsageError("the run has no state to save yet")
                return describe_saved(saved)
            case RollBack(to, skip_batches):
                async with self._rolling_back:
                    return await self._roll_back(to, skip_batches)
            case commands.Exclude(host):
                return await self._exclude(host)

    def _observe(self, event: events.Event) -> None:
        match event:
            case events.RunEnded():
                self._ended = event
                self._waiter.wake()
            case events.CheckpointFailed():
                self._write_failure = event
            case events.Resumed():
                self._resumed_in = self._membership.plan.generation

    async def _stacks(self) -> str:
        workers = self._pool.training
        texts = await asyncio.gather(
            *(stacks.look_at(each.rank, each.pid or 0, each.rank_progress) for each in workers)
        )
        by_rank = {worker.rank: self._monitor.redact(text) for worker, text in zip(workers, texts, strict=True)}
        return msgspec.json.encode(by_rank).decode()

    async def _stop(self) -> str:
        self._stop_the_job()
        await self._waiter.until(lambda: self._ended, None)
        assert self._ended
        if self._ended.unsaved:
            raise CommandFailed(self._ended.summary)
        if self._membership.plan.nodes or not self._membership.plan.info_of(self._membership.id):
            raise _Elsewhere(self._ended.summary)  # only a host that held the last state knows what became of it
        return self._ended.summary

    async def _save(self, name: str | None) -> Checkpoint | None:
        """Return a checkpoint of the job's present state, once it is committed. None if it has no state."""
        membership, earlier_failure = self._membership, self._write_failure
        self._check_that_it_holds_state()
        request, since = SaveRequest(name), None
        with self._requesting(request):
            while True:
                plan = membership.plan
                if plan.running:
                    self._check_that_it_holds_state()
                    since = since or request.taken
                    if request.taken and request.taken.generation != plan.generation:  # a writer may have been lost
                        request.taken = None
                        self._snapshot_store.on_save_request(request)
                    saved = await asyncio.to_thread(self._find_committed, since, name) if since else None
                else:  # the plan itself has the newest snapshot written
                    saved = await asyncio.to_thread(self._name_newest, plan.origin.id if plan.origin else None, name)
                if saved or not (plan.running or plan.origin):
                    return saved
                if (failure := self._write_failure) and failure is not earlier_failure:
                    raise CommandFailed(f"cannot write the checkpoint: {failure.reason}; the daemon goes on trying")
                if membership.cut_off and membership.me.report:
                    raise CommandFailed(
                        f"the hosts cannot agree on a checkpoint: the job is {self._monitor.progress.describe()}"
                    )
                await asyncio.sleep(_COMMIT_POLL)

    @contextmanager
    def _requesting(self, request: SaveRequest) -> Iterator[None]:
        store = self._snapshot_store
        store.save_requests.append(request)
        store.on_save_request(request)
        try:
            yield
        finally:
            store.save_requests.remove(request)

    def _find_committed(self, since: SnapshotId, name: str | None) -> Checkpoint | None:
        with ignoring(OSError):  # if that lasts, the write fails too, and says why
            return self._checkpoints.committed_since(since, name)
        return None

    def _name_newest(self, since: SnapshotId | None, name: str | None) -> Checkpoint | None:
        saved = self._checkpoints.committed_since(since, None)
        return self._checkpoints.name(saved.manifest.id, name) if saved and name else saved

    def _check_that_it_holds_state(self) -> None:
        plan, node_rank = self._membership.plan, self._membership.node_rank
        if plan.running and (node_rank is None or not plan.present_at(node_rank)):
            raise _Elsewhere("no host that uses this run directory has a rank in the job")
        if not self._monitor.progress.uses_perdure:
            raise UsageError("the script does not call perdure.init, so perdure has none of its state")
        if not plan.shared:
            raise UsageError("the hosts do not share a folder for checkpoints; see --checkpoint-dir")

    def _check_the_rendezvous(self) -> None:
        if self._membership.cut_off:
            raise CommandFailed("the rendezvous cannot be reached, and the group cannot change without it")

    async def _roll_back(self, to: str, skip_batches: int) -> str:
        membership, checkpoints = self._membership, self._checkpoints
        self._check_that_it_holds_state()
        self._check_the_rendezvous()
        target = await asyncio.to_thread(rollback.find, checkpoints, to)
        pinned = await asyncio.to_thread(rollback.keep_all, checkpoints)  # or the next checkpoint might displace it
        try:
            left = await self._save(None)  # so that it can be undone
        except BaseException:
            await asyncio.to_thread(rollback.release, checkpoints, pinned)
            raise
        summary = rollback.describe(target, skip_batches, left.manifest.id if left else None)
        order = Rollback(secrets.token_hex(8), target, skip_batches, summary)
        membership.update(rollback=order)
        try:
            await self._waiter.until(lambda: membership.me.rollback is None, None)
        finally:
            membership.update(rollback=None)
        generation = membership.plan.generation

        def is_settled() -> bool:
            return self._resumed_in >= generation or membership.node_rank is None or not membership.plan.running

        await self._waiter.until(is_settled, None)
        return summary

    async def _exclude(self, host: str) -> str:
        membership = self._membership
        self._check_the_rendezvous()
        daemons = await asyncio.to_thread(commands.living_daemons, self._run_dir)
        ids, view = {daemon.id for daemon in daemons if daemon.is_named(host)}, membership.view
        others = [id for id in view.members if id not in ids and view.stays(id)]
        if ids & view.nodes.keys() and len(others) < view.terms.min_hosts:
            needs = f"--nnodes needs {plural(view.terms.min_hosts, 'host')}"
            raise UsageError(f"{needs}, and only {len(others):,} would be left without {host}; start a spare first")
        await asyncio.to_thread(commands.set_excluded, self._run_dir, host, True)
        if not ids & view.nodes.keys():
            return f"{host} has no rank in the job, and is kept out of it"
        await self._waiter.until(lambda: not ids & membership.view.nodes.keys() and membership.view.all_fetched, None)
        plan = membership.plan
        hosts = plural(len(plan.nodes), "host")
        return f"{host} is drained and kept out; the job goes on from step {plan.step:,} on {hosts}"
