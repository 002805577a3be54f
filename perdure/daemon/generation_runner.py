"""Runs one generation on this host: fetches its state, starts and watches the workers, and reports how they ended."""

import asyncio
import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from perdure import events
from perdure.daemon.generation import Generation, ending_now
from perdure.daemon.health.watchdog import Watchdog
from perdure.daemon.options import Options
from perdure.daemon.parking import park
from perdure.daemon.peers import wire
from perdure.daemon.plan_events import PlanEvents
from perdure.daemon.rendezvous.failures import find_failure
from perdure.daemon.rendezvous.membership import Membership
from perdure.daemon.rendezvous.origins import ranks_to_fetch
from perdure.daemon.rendezvous.records import Plan, Report, Survivors
from perdure.daemon.rendezvous.recovery import NOT_TRAINING
from perdure.daemon.restart_policy import signal_name
from perdure.daemon.snapshots.replication import Replicator
from perdure.daemon.snapshots.requests import SnapshotRequests
from perdure.daemon.snapshots.store import SnapshotStore
from perdure.daemon.stop import StopRequest
from perdure.daemon.waiting import Waiter
from perdure.daemon.workers.launcher import Launcher
from perdure.daemon.workers.pool import WorkerPool
from perdure.daemon.workers.spawner import Spawner
from perdure.daemon.workers.worker import Worker
from perdure.errors import Damaged, HostError, TransientError, UsageError
from perdure.ipc import crash_report
from perdure.ipc.messages import Crashed, FoundDamage, WarmStartDiffers
from perdure.state.snapshots.records import SnapshotId

_log = logging.getLogger(__name__)

_CAUSE_TIMEOUT = 2.0  # to learn which rank died, after others have reported a lost connection
_STACKS_TIMEOUT = 10.0  # for the other hosts to take stack traces of a hung job before its workers are killed


class GenerationRunner:
    """Carries out each running plan in which this host is a node."""

    def __init__(
        self,
        *,
        membership: Membership,
        snapshot_store: SnapshotStore,
        replicator: Replicator,
        launcher: Launcher,
        spawner: Spawner,
        pool: WorkerPool,
        stop: StopRequest,
        waiter: Waiter,
        plan_events: PlanEvents,
        options: Options,
        run_dir: Path,
    ) -> None:
        self._options = options
        self._limits = options.limits
        self._pool = pool
        self._run_dir = run_dir
        self._membership = membership
        self._snapshot_store = snapshot_store
        self._replicator = replicator
        self._launcher = launcher
        self._spawner = spawner
        self._stop = stop
        self._waiter = waiter
        self._plan_events = plan_events
        self._found_damaged: set[SnapshotId | None] = set()

    async def run(self, plan: Plan, node_rank: int) -> None:
        """Run the plan's generation. On return, this host has posted its report and runs no workers."""
        _log.debug("generation %d: this host is node %d, with %s", plan.generation, node_rank, plan.ranks_at(node_rank))
        if not plan.in_place:
            await self._pool.clear()
        self._launcher.take_node_rank(plan, node_rank)
        if report := await self._prepare(plan, node_rank):
            _log.debug("generation %d ends before its workers start: %s", plan.generation, report.outcome)
            self._membership.update(report=report, fetched=True)
            return
        self._membership.update(fetched=True)

        activity, emit = self._membership.activity, self._plan_events.relay
        requests = SnapshotRequests(
            plan, node_rank, self._snapshot_store, self._replicator, watched=bool(self._limits.hang)
        )
        workers, stand_by = self._pool.take(plan, node_rank), partial(self._start_standbys, plan, node_rank)
        replacing = asyncio.create_task(self._replace_the_absent(plan, node_rank))
        generation = Generation(plan, node_rank, workers, requests, stand_by, self._waiter, emit)
        watchdog = Watchdog(self._limits, plan, workers, activity, lambda: generation.usual_step, emit)
        try:
            generation.start()
            await self._announce(plan, workers)
            generation.welcome_the_parked()
            await self._watch(generation, watchdog)
            self._plan_events.end_noticed()
            self._announce_end(generation)
            report = await self._build_report(generation, watchdog)
            report = replace(report, optimizer_steps=generation.optimizer_steps, from_zero=generation.from_zero)
            _log.debug("generation %d ended here at step %s: %s", plan.generation, generation.step, report.outcome)
            if report.outcome != "finished":  # post it now, so that other hosts need not wait for the cleanup
                self._membership.update(report=report)
            self._launcher.keep_endings(report.endings)
            if report.hang:
                _log.debug("waiting up to %g s for every host's report on the hang", _STACKS_TIMEOUT)
                await self._waiter.until(self._all_have_reported, _STACKS_TIMEOUT)
            may_keep = self._options.policy.in_place and not generation.unfit
            survivors = await self._park(generation, report, plan) if may_keep else []
            if not report.hang and report.outcome != "paused" and not self._stop.signal and not generation.unfit:
                await generation.wind_down(self._stop.grace, self._called_off, survivors)
            await self._pool.keep_only(
                survivors, standbys=bool(self._pool.survivors and not self._pool.survivors.obstacle)
            )
        finally:
            replacing.cancel()
            requests.close()
        if finding := generation.finding:
            self._snapshot_store.invalidate_after(finding.good_until)
        if report.outcome == "finished":
            self._membership.update(report=Report("finished", report.endings, late_names=sorted(generation.late_names)))
        elif isinstance(generation.unfit, WarmStartDiffers) and not self._stop.signal:
            self._spawner.adapt(generation.unfit)

    @property
    def _over_elsewhere(self) -> bool:
        """Whether the generation has ended because of another host: there is a newer plan, a failure or a lost host."""
        return self._membership.superseded or self._membership.view.broken

    def _called_off(self) -> bool:
        return bool(self._stop.signal or self._spawner.lost or self._membership.view.rollback)

    async def _announce(self, plan: Plan, workers: list[Worker]) -> None:
        spawner = self._spawner
        _log.debug("waiting for %d workers to start (warm: %s)", len(workers), spawner.warm)
        await self._waiter.until(lambda: all(worker.pid for worker in workers) or spawner.lost, 60)
        pids, size = [worker.pid or 0 for worker in workers], (len(plan.nodes), plan.world_size)
        started = events.GenerationStarted(plan.generation, pids, spawner.warm, *size, plan.history.restarts)
        self._plan_events.relay(started)

    def _announce_end(self, generation: Generation) -> None:
        """Say at once that training has ceased. The plan that says why may be long in coming."""
        view = self._membership.view
        if self._stop.signal or generation.unfit:  # the workers train on to a boundary, or have not begun
            return
        if generation.stopped or view.rollback or view.wants_to_grow or view.has_leaving_nodes:
            self._plan_events.relay(events.GenerationEnded("change"))
        else:
            finished = generation.all_exited and not generation.has_failure
            self._plan_events.relay(events.GenerationEnded("finish" if finished else "failure"))

    def _start_standbys(self, plan: Plan, node_rank: int) -> None:
        if not self._options.policy.in_place:
            self._spawner.stand_by(self._launcher.guesses(plan, node_rank))
        elif self._options.standby and not self._pool.obstacle:
            self._standbys_for(plan, node_rank, plan.ranks_at(node_rank))

    def _standbys_for(self, plan: Plan, node_rank: int, ranks: Collection[int]) -> list[Worker]:
        welcome = self._snapshot_store.standby_welcome(bool(self._limits.hang))
        return self._pool.start_standbys(plan, node_rank, ranks, welcome)

    async def _replace_the_absent(self, plan: Plan, node_rank: int) -> None:
        """Start replacements for this host's absent ranks, and ask for a pause once they are through their set-up.

        One that fails or hangs gets the pause too. The next generation starts it again, and watches it.
        """
        if absent := [rank for rank in plan.ranks_at(node_rank) if rank in plan.absent]:
            standbys = self._standbys_for(plan, node_rank, absent)
            _log.debug("waiting for the replacements of the ranks %s", absent)
            await self._waiter.until(lambda: all(w.parked or w.ending for w in standbys), self._limits.startup or None)
            self._membership.update(joining=True)

    async def _park(self, generation: Generation, report: Report, plan: Plan) -> list[Worker]:
        """Have the healthy workers wait at a boundary, and offer them to the next plan. Return those that do."""
        parked: list[Worker] | str = NOT_TRAINING
        if report.outcome == "paused" and not plan.absent:
            parked = "the ranks stopped for a change of hosts"
        elif self._pool.obstacle:
            parked = self._pool.obstacle
        elif report.outcome != "finished" and not self._called_off():
            failure = find_failure(self._membership.view) if report.hang else None
            hung = failure.rank if failure and failure.cause == "hang" else None
            parked = await park(generation, plan.generation, hung, self._waiter, self._called_off)
        offer = Survivors(plan.cohort, generation.ranks.start, plan.world_size)
        if isinstance(parked, str) or self._spawner.lost:
            obstacle = "the fork server was lost" if self._spawner.lost else str(parked)
            self._pool.survivors = replace(offer, obstacle=obstacle)
            return []
        waits = [worker.parked for worker in parked if worker.parked]
        places = {each.place for each in waits}
        self._pool.survivors = replace(
            offer,
            ranks=[worker.rank for worker in parked],
            standbys=self._pool.standby_count,
            earliest=max((each.earliest for each in waits), default=0),
            place=places.pop() if len(places) == 1 else None,
            paused=all(each.paused for each in waits),
            joining=self._membership.me.joining,
        )
        return parked

    def _all_have_reported(self) -> bool:
        membership, view = self._membership, self._membership.view
        return view.nodes.keys() <= {*view.reports, *view.lost} or membership.cut_off or bool(self._stop.signal)

    async def _prepare(self, plan: Plan, node_rank: int) -> Report | None:
        """Fetch the state that this host's ranks resume from.

        Returns None if the workers can start, or else a report: the fetch failed, or the generation is already over.
        """
        if pause := plan.history.pause:  # storage or the network needs time to come back
            _log.debug("waiting %g s before the restart, after a transient failure", pause)
            await self._waiter.until(lambda: self._stop.signal or self._over_elsewhere, pause)
        ranks = plan.ranks_at(node_rank)
        _log.debug("waiting for the state of step %d to be on this host", plan.step)
        preparing = asyncio.create_task(self._fetch_origin(plan, node_rank))
        preparing.add_done_callback(lambda _: self._waiter.wake())
        await self._waiter.until(lambda: preparing.done() or self._stop.signal or self._over_elsewhere, None)
        preparing.cancel()
        await asyncio.wait([preparing])
        match None if preparing.cancelled() else preparing.exception():
            case HostError() | TransientError() as error:
                return Report("failed", [ending_now(ranks[0], crash_report.describe(error))])
            case Damaged() | UsageError() as error:
                text = f"{self._membership.me.host_info.name} cannot read the checkpoint of step {plan.step:,}: {error}"
                crash = Crashed("refusal", events.printable(f"{text}; is the run directory shared?"), "")
                return Report("failed", [ending_now(ranks[0], crash)])
            case error if isinstance(error, wire.FAILURES):
                crash = Crashed("connection", f"ConnectionError: cannot fetch the state: {wire.explain(error)}", "")
                return Report("failed", [ending_now(ranks[0], crash)])
            case error if error:
                raise error
        if self._stop.signal:
            return Report("dismissed")
        return Report("interrupted") if self._over_elsewhere or preparing.cancelled() else None

    async def _fetch_origin(self, plan: Plan, node_rank: int) -> None:
        await self._snapshot_store.begin(plan, node_rank)
        if (origin := plan.origin) and origin.holders:
            if plan.shared and (write_task := plan.writers.get(self._membership.id)):
                self._snapshot_store.save(origin.id, write_task)
            await self._replicator.gather(plan, ranks_to_fetch(plan, node_rank), node_rank)

    async def _watch(self, generation: Generation, watchdog: Watchdog) -> None:
        """Wait until the generation is over or has to end. To let a new host in, stop the workers at a boundary."""

        def over() -> bool:
            here = generation.all_exited or generation.has_failure or generation.gave_way or watching.done()
            ended_elsewhere = not generation.workers and bool(self._membership.view.reports)
            return here or ended_elsewhere or self._called_off() or self._over_elsewhere

        watching = asyncio.create_task(watchdog.run(lambda slow: self._membership.update(slow=slow)))
        watching.add_done_callback(lambda _: self._waiter.wake())
        _log.debug("waiting for the workers to end, a stop signal, or a change in the group")
        await self._waiter.until(lambda: over() or self._membership.view.wants_to_grow, None)
        # A script that does not use perdure has no boundary to stop at.
        if not over() and (generation.uses_perdure or self._membership.plan.origin):
            _log.debug("the group is to change; waiting for the workers to reach a boundary")
            generation.request_stop(0)
            await self._waiter.until(over, None)
        _log.debug(
            "the watch is over: all exited %s, a worker failed %s, fork server lost %s, signal %d, over elsewhere %s",
            generation.all_exited,
            generation.has_failure,
            self._spawner.lost,
            self._stop.signal,
            self._over_elsewhere,
        )
        if not watching.cancel():
            watching.result()

    async def _build_report(self, generation: Generation, watchdog: Watchdog) -> Report:
        """Work out how the generation ended on this host, waiting where needed for workers to exit or stop."""
        stop, until = self._stop, self._waiter.until
        if (watchdog.alarm or self._membership.view.hung) and not (generation.cause_is_here or stop.signal):
            _log.debug(
                "a hang was found on %s; collecting stack traces", "this host" if watchdog.alarm else "another host"
            )
            return Report("hung", step=generation.step, hang=await watchdog.investigate(self._run_dir))
        if generation.has_failure and not generation.stopped and not generation.unfit:
            alone = len(self._membership.plan.nodes) == 1

            def explained() -> bool:
                elsewhere = self._over_elsewhere or (alone and generation.all_exited)
                return bool(generation.cause_is_here or elsewhere or stop.signal)

            _log.debug("waiting up to %g s to learn the failure's first cause", _CAUSE_TIMEOUT)
            await until(explained, _CAUSE_TIMEOUT)
        if generation.stopped:
            _log.debug("the ranks stopped at a boundary; waiting up to %g s for them to exit", stop.grace)
            await until(lambda: generation.all_exited or generation.gave_way or self._called_off(), stop.grace)
        if stop.signal:  # never "finished": a script's own handler may have exited with 0
            await self._stop_workers(generation)
            return Report("paused" if generation.stopped else "dismissed", step=generation.step)
        if stopped := generation.stopped:
            if not stopped.signal or stopped.rank not in generation.ranks:
                return Report("paused", step=generation.step)
            crash = Crashed("signal", f"was sent {signal_name(stopped.signal)}", "")
            return Report("failed", [ending_now(stopped.rank, crash)], generation.step)
        if self._spawner.lost and not generation.all_exited:
            crash = Crashed("signal", "lost its parent, the fork server,", "")
            return Report("failed", [ending_now(generation.ranks[0], crash)], generation.step)
        if isinstance(generation.unfit, FoundDamage):
            return self._report_damage(generation.unfit, generation.ranks[0])
        if generation.unfit:
            return Report("dismissed")
        if not generation.workers:  # all of this host's ranks are absent, so the generation ends as it does elsewhere
            return Report("interrupted" if self._over_elsewhere or not self._membership.view.reports else "paused")
        endings = generation.endings(self._launcher, watchdog.oom_kills.recent())
        if generation.has_failure:
            return Report("failed", endings, generation.step)
        if generation.all_exited:
            return Report("finished", [min(endings, key=lambda ending: ending.time)])
        return Report("interrupted" if self._over_elsewhere else "dismissed", endings, generation.step)

    def _report_damage(self, found: FoundDamage, rank: int) -> Report:
        """At first it is no failure: the next plan verifies the checkpoint, and passes over it if it is damaged."""
        plan = self._membership.plan
        if (id := plan.origin.id if plan.origin else None) not in self._found_damaged:
            self._found_damaged.add(id)
            return Report("dismissed")
        reason = f"reads the checkpoint of step {plan.step:,} wrongly, although it has been verified: {found.reason}"
        return Report("failed", [ending_now(rank, crash_report.describe(HostError(reason)))])

    async def _stop_workers(self, generation: Generation) -> None:
        """Ask the workers to stop, and wait out their grace period. Time spent in a debugger does not count."""

        def over() -> bool:
            broken = generation.in_loop and (generation.has_failure or self._over_elsewhere) and not generation.stopped
            return (
                generation.all_exited or not generation.workers or broken or self._stop.impatient or self._spawner.lost
            )

        generation.request_stop(self._stop.signal)
        grace = self._stop.grace_in_loop if generation.in_loop else self._stop.grace
        _log.debug("waiting up to %g s for the workers to stop (in a loop: %s)", grace, generation.in_loop)
        while not await self._waiter.until(lambda: over() or generation.debugging, grace) or not over():
            if not generation.debugging:
                if not generation.stopped:
                    self._plan_events.relay(
                        events.Notice(f"the workers have not stopped in {grace:g} s, and are killed")
                    )
                return
            _log.debug("waiting for a worker to leave its debugger")
            await self._waiter.until(lambda: over() or not generation.debugging, None)
            self._stop.start_the_clock()
