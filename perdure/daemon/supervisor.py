"""The daemon's main loop: wait for a plan, carry out this host's part of it, and repeat until the run ends."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from perdure import events
from perdure.daemon.commands import Commands
from perdure.daemon.edited_files import Edits
from perdure.daemon.final_summary import run_ended
from perdure.daemon.generation_runner import GenerationRunner
from perdure.daemon.health.admission import Admission
from perdure.daemon.health.hardware import Unfit
from perdure.daemon.internal_errors import InternalErrors
from perdure.daemon.options import Options
from perdure.daemon.peers import wire
from perdure.daemon.peers.status import PeerStatus
from perdure.daemon.plan_events import PlanEvents
from perdure.daemon.rendezvous.failures import find_failure
from perdure.daemon.rendezvous.membership import Membership, TimedOut
from perdure.daemon.rendezvous.records import Plan, Ready
from perdure.daemon.rendezvous.run_storage import RunStorage
from perdure.daemon.restart_policy import STOPPED_BY_COMMAND, End, Failure, signal_name
from perdure.daemon.snapshots.replication import Replicator
from perdure.daemon.snapshots.store import SnapshotStore
from perdure.daemon.stop import StopRequest
from perdure.daemon.waiting import Waiter
from perdure.daemon.workers.fork_server.client import ForkServer
from perdure.daemon.workers.launcher import Launcher
from perdure.daemon.workers.pool import WorkerPool
from perdure.daemon.workers.spawner import BOOT_TIMEOUT, Spawner
from perdure.errors import ignoring
from perdure.monitoring.monitor import Monitor
from perdure.run.directory import RunDir
from perdure.state.snapshots.records import SnapshotId

_log = logging.getLogger(__name__)

_REPORTS_TIMEOUT = 10.0  # for the other hosts to say how their workers ended


class Supervisor:
    """Builds the daemon's parts and drives them, from joining the rendezvous to writing the last checkpoint."""

    def __init__(
        self,
        options: Options,
        run_dir: RunDir,
        storage: RunStorage,
        launcher: Launcher,
        server: ForkServer,
        monitor: Monitor,
    ) -> None:
        emit = monitor.emit
        self._internal_errors = InternalErrors(emit, self._stop_for)
        self.stop = StopRequest(options.shutdown_timeout)
        self.plan_events = PlanEvents(
            run_dir, options.host_id, options.rendezvous.max_hosts, options.policy.in_place, emit
        )
        self._options = options
        self._launcher = launcher
        self._emit = emit
        self._waiter = waiter = Waiter()
        self._spawner = Spawner(server, waiter, emit)
        self._membership = membership = Membership(
            options.rendezvous, options.host_id, storage, options.policy, waiter, emit
        )
        self._snapshot_store = SnapshotStore(
            run_dir, storage.checkpoints, options.ranks, options.state, emit, membership.is_current
        )
        self._replicator = Replicator(self._snapshot_store, membership.key, lambda: membership.plan.generation, emit)
        membership.on_request = self._replicator.answer
        self._peer_status = PeerStatus(membership, monitor)
        self._edits = Edits(options, emit)
        self._run_dir = run_dir
        self._pool = WorkerPool(launcher, self._spawner, membership.activity.now, waiter, emit)
        self._runner = GenerationRunner(
            membership=membership,
            snapshot_store=self._snapshot_store,
            replicator=self._replicator,
            launcher=launcher,
            spawner=self._spawner,
            pool=self._pool,
            stop=self.stop,
            waiter=waiter,
            plan_events=self.plan_events,
            options=options,
            run_dir=run_dir.path,
        )
        self._admission = Admission(options.health_check, options.ranks, options.check_gpus, emit)
        self.commands = Commands(
            membership=membership,
            snapshot_store=self._snapshot_store,
            checkpoints=storage.checkpoints,
            pool=self._pool,
            monitor=monitor,
            waiter=waiter,
            run_dir=run_dir.path,
            stop_the_job=self._stop_the_job,
        )
        self.set_excluded = membership.bar
        self.unfit = False  # this host has failed a health check
        self._own_end: End | None = None  # set once this host has to leave, whatever the other hosts do

    def on_signal(self, number: int) -> None:
        """Handle a stop signal. The first one makes this host leave the job."""
        _log.debug("received %s", signal_name(number))
        if self.stop.receive(number):
            self._emit(events.StopRequested(signal_name(number)))
            self._leave(End("stopped", f"stopped by {signal_name(number)}"))
        self._waiter.wake()

    async def run(self) -> events.RunEnded:
        """Take part in the job until it ends or this host leaves, and return how the run ended here."""
        obeying = asyncio.create_task(self._stop_with_the_others())
        try:
            try:
                plan = await self._follow_plans()
            finally:
                self._spawner.close()
                self._launcher.flush_logs()
            return await self._with_resume_advice(await (self._conclude(plan) if plan else self._conclude_alone()))
        except Exception as error:
            _log.debug("the main loop raised %s; saving what this host has", type(error).__name__)
            return await self._conclude_after(self._internal_errors.end_for(error))
        finally:
            obeying.cancel()
            self._edits.close()
            self._peer_status.close()
            await self._membership.close()

    async def _follow_plans(self) -> Plan | None:
        """Carry out plan after plan. Return the one that ends this host's part, or None if it leaves without one."""
        membership, options = self._membership, self._options
        await self._check_health(self._admission.at_start)
        if not await membership.join("perdure run", options.ranks, options.master_addr, lambda: self._own_end):
            return None
        self.plan_events.announce_nodes(membership.plan)  # now, because a spare may wait long for the next plan
        while plan := await self._next_plan():
            self.plan_events.announce(plan)
            node_rank = membership.node_rank
            if plan.end or (node_rank is None and plan.info_of(membership.id) and self._own_end):
                return plan
            if node_rank is None:
                _log.debug("generation %d has no place for this host, which is a spare", plan.generation)
                if plan.info_of(membership.id):  # it was a node of the last plan, and this one excludes it
                    await self._hand_over(plan)
                self._snapshot_store.drop_all()
                await self._pool.clear()
            elif plan.running:
                self._edits.announce()
                await self._runner.run(plan, node_rank)
            else:
                _log.debug("generation %d waits for more hosts", plan.generation)
                await self._do_write_tasks(plan)
                membership.update(fetched=True)
            await self._check_health(self._check_after_a_generation)
        return None

    async def _check_health(self, check: Callable[[], Awaitable[None]]) -> None:
        """Run `check`, unless this host is leaving or is told to meanwhile.

        A host that fails it leaves as it would on SIGTERM, so it hands its snapshots over first.
        """
        if not self._admission.has_checks or self._own_end:
            return
        checking = asyncio.ensure_future(check())
        checking.add_done_callback(lambda _: self._waiter.wake())
        await self._waiter.until(lambda: checking.done() or self._own_end, None)
        if checking.cancel():
            await asyncio.wait([checking])
            return
        try:
            checking.result()
        except Unfit as unfit:
            self.unfit = True
            self._emit(events.HealthCheckFailed(events.printable(socket.gethostname()), str(unfit), unfit.advice))
            self._leave(End("gave up", f"this host stays out, since {unfit}"))

    async def _check_after_a_generation(self) -> None:
        if self._membership.me.exit_status != "finished":
            kept = self._pool.survivors
            occupied = bool(kept and (kept.ranks or kept.standbys))
            await self._admission.after_a_generation(await self._failure_caused_here(), occupied)

    async def _failure_caused_here(self) -> Failure | None:
        """The last generation's failure, if the next plan will blame it on one of this host's ranks."""
        membership = self._membership
        plan, report, node_rank = membership.plan, membership.me.report, membership.node_rank
        if node_rank is None or not report or report.outcome not in ("failed", "hung"):
            return None

        def all_have_reported() -> bool:  # the next plan needs that too, so this wait does not delay it
            view = membership.view
            return view.nodes.keys() <= {*view.reports, *view.lost} or membership.superseded or membership.cut_off

        await self._waiter.until(all_have_reported, _REPORTS_TIMEOUT)
        failure = find_failure(membership.view)
        return failure if failure and failure.rank in plan.ranks_at(node_rank) else None

    async def _next_plan(self) -> Plan | None:
        """Tell the other hosts which snapshots this one holds, and wait for a plan. None means that it gave up."""
        membership, spawner = self._membership, self._spawner
        _log.debug("waiting for the fork server (ready: %s)", spawner.ready)
        await self._waiter.until(lambda: spawner.ready or spawner.lost or self._own_end, BOOT_TIMEOUT)
        if not spawner.ready:
            self._leave(End("gave up", "giving up: the fork server did not start"))
        elif membership.node_rank is None and membership.plan.nodes and not self._own_end:
            spawner.stand_by(self._launcher.guesses(membership.plan, len(membership.plan.nodes) - 1))
        ready = Ready(
            await self._snapshot_store.holdings(),
            self._launcher.reserve_port(membership.me.host_info.address),
            self._snapshot_store.invalidation,
            self._pool.survivors,
        )
        saving = asyncio.create_task(self._save_when_cut_off())
        try:
            return await membership.next_plan(ready, self._plan_wait_limit())
        except TimedOut as error:
            self._leave(End("gave up", str(error)))
            return None
        finally:
            saving.cancel()

    def _plan_wait_limit(self) -> Callable[[], bool]:
        """Return a function that says when to stop waiting for a plan.

        The wait is limited only while this host is leaving, or has finished and cannot reach the rendezvous store.
        """
        membership, since = self._membership, time.monotonic()

        def exhausted() -> bool:
            nonlocal since
            if not self._own_end and not (membership.me.exit_status == "finished" and membership.cut_off):
                since = time.monotonic()
                return False
            waited = time.monotonic() - since
            # A spare may be the only host that knows of `perdure stop`, so it stays for the plan that ends the job.
            is_needless = membership.node_rank is None and not (self.stop.by_command and membership.plan.nodes)
            if is_needless or (membership.cut_off and waited > self._options.rendezvous.ttl):
                return True
            if self.unfit and not self.stop.signal:  # another host may still be running its own checks
                return False
            # The other hosts need at most this long to end their workers. A single host plans at once.
            return waited > max(1, min(self.stop.grace + 5, self.stop.time_left() + waited))

        return exhausted

    async def _save_when_cut_off(self) -> None:
        """Write a checkpoint once the rendezvous store has been unreachable for a lease's length.

        No recovery is possible without the store, so the state might otherwise stay in memory alone for a long time.
        """
        while True:
            await self._waiter.until(lambda: self._membership.cut_off, None)
            if not await self._waiter.until(lambda: not self._membership.cut_off, self._options.rendezvous.ttl):
                _log.debug("the rendezvous has been unreachable for a whole lease; saving without a plan")
                self._snapshot_store.save_without_a_plan()
                return

    def _leave(self, end: End) -> None:
        _log.debug("this host leaves the job (%s): %s", end.outcome, end.summary)
        self._own_end = self._own_end or end
        self._membership.leave()

    def _stop_the_job(self) -> None:
        """Stop as SIGTERM would, and have all other hosts do so, spares too."""
        if not self.stop.by_command:
            self.stop.by_command = True
            self._emit(events.StopRequested("perdure stop"))
            if self._membership.joined:
                self._membership.update(stops_the_job=True)
            self._stop_for(STOPPED_BY_COMMAND)

    async def _stop_with_the_others(self) -> None:
        await self._waiter.until(lambda: self._membership.joined and self._membership.view.is_to_stop, None)
        self._stop_the_job()

    def _stop_for(self, end: End) -> None:
        """Stop as SIGTERM would, but end the run as `end` says."""
        self._leave(end)
        self.stop.receive(signal.SIGTERM)
        self._waiter.wake()

    async def _do_write_tasks(self, plan: Plan) -> None:
        """Fetch the ranks that this host takes over from leaving hosts, and start its part of the plan's checkpoint."""
        host, origin = self._membership.id, plan.origin
        write_task = plan.writers.get(host) if plan.shared else None
        if not origin or not (write_task or host in plan.takeovers):
            return
        ranks = [*plan.takeovers.get(host, ()), *(write_task.ranks if write_task else ())]
        try:
            await self._replicator.gather(plan, ranks, 0)
        except wire.FAILURES as error:
            self._emit(events.Notice(f"cannot fetch the state of step {plan.step:,}: {wire.explain(error)}"))
        if write_task:
            self._snapshot_store.save(origin.id, write_task)

    async def _hand_over(self, plan: Plan) -> None:
        """Stay until no other host needs a snapshot from this host's memory."""
        membership = self._membership
        if plan.origin:
            await self._do_write_tasks(plan)
            if membership.me.leaving:  # a host that stays as a spare can finish writing in the background
                await self._finish_writing(plan.origin.id, [])
        membership.update(fetched=True)
        await self._await_the_others()

    async def _await_the_others(self) -> None:
        membership = self._membership
        _log.debug("waiting for the other hosts to fetch and write what the plan asks of them")
        await self._wait_until_deadline(
            lambda: membership.view.all_fetched or membership.superseded or membership.cut_off
        )

    async def _conclude(self, plan: Plan) -> events.RunEnded:
        """End this host's run as `plan` says. However it ends, the newest snapshot is first written as a checkpoint."""
        membership, end = self._membership, plan.end or self._own_end
        assert end
        self.stop.by_command |= end == STOPPED_BY_COMMAND
        membership.leave()
        saved = None
        if (origin := plan.origin) and plan.info_of(membership.id):
            await self._hand_over(plan)
            if not plan.nodes and (plan.shared or end.outcome != "finished"):
                names = plan.late_names if plan.leavers[0].id == membership.id else []
                saved = await self._finish_writing(origin.id, names)
        elif plan.origin:  # a scheduler may take this spare's exit for the job's end, and kill the hosts that write
            await self._await_the_others()
        if not plan.nodes:
            self._launcher.remove_set_up_records()
        return run_ended(end, plan, saved)

    async def _conclude_alone(self) -> events.RunEnded:
        """End this host's run when no plan came: write what this host can, and report whether that was enough."""
        membership = self._membership
        end = self._own_end or End("finished", "finished, as far as this host can tell without the rendezvous")
        _log.debug("ending without a plan (%s): %s", end.outcome, end.summary)
        if membership.node_rank is None:
            return events.RunEnded(end.outcome, end.summary)
        if not membership.plan.running and (origin := membership.plan.origin):
            return run_ended(end, membership.plan, await self._finish_writing(origin.id, []))
        if not (newest := self._snapshot_store.save_without_a_plan()):
            return events.RunEnded(end.outcome, end.summary)
        report = membership.me.report
        saved = await self._finish_writing(newest, report.late_names if report else [])
        if end.outcome == "finished" and not saved:
            return events.RunEnded(
                "gave up", f"the script finished, but its state at step {newest.step:,} is not saved", True
            )
        kept = "is saved" if saved else "is saved only if the other hosts write their parts too"
        return events.RunEnded(end.outcome, f"{end.summary}; step {newest.step:,} {kept}", not saved)

    async def _conclude_after(self, end: End) -> events.RunEnded:
        """Save what this host has, now that an exception has ended the main loop."""
        self._own_end = end
        with ignoring(Exception):  # this call may be what ended the main loop
            await self._snapshot_store.holdings()  # called because it drops snapshots that hold NaN or Inf
        if not self._membership.plan.running:  # the checkpoint that the plan asked for may not have been started
            self._snapshot_store.save_without_a_plan()
        return await self._conclude_alone()

    async def _with_resume_advice(self, ended: events.RunEnded) -> events.RunEnded:
        """Add to the summary the --run-dir that resumes this run, if the script or a config file has changed.

        The default run directory depends on the text of those files, so the same command would now start a new run.
        Only the user can tell whether a change is an edit or the script's own output.
        """
        if ended.outcome == "finished" or self._options.run_dir or not (changes := await self._edits.changes()):
            return ended
        advice = f"after the change to {', '.join(changes)}, it needs --run-dir {self._run_dir.path}"
        return replace(ended, summary=events.printable(f"{ended.summary}; {advice}"))

    async def _finish_writing(self, id: SnapshotId, late_names: list[str]) -> bool:
        """Wait for this host's checkpoint writes, and return whether the checkpoint of `id` was committed in time."""
        _log.debug("waiting up to %.0f s for the checkpoint %s", self.stop.time_left(), id.name)
        finished = self._snapshot_store.finish(id, late_names, self._waiter.wake)
        await self._wait_until_deadline(finished.done)
        _log.debug("the wait for the checkpoint %s %s", id.name, "is over" if finished.done() else "timed out")
        return finished.done() and finished.result()

    async def _wait_until_deadline(self, condition: Callable[[], object]) -> None:
        """Wait for `condition` for as long as a stop allows. A stop signal during the wait may shorten it."""
        signal_before = self.stop.signal
        await self._waiter.until(lambda: condition() or self.stop.signal != signal_before, self.stop.time_left())
        if self.stop.signal != signal_before:
            await self._waiter.until(condition, self.stop.time_left())
