"""Turns plans into events. All hosts see the same plans, so their logs and status pages agree."""

import time

from msgspec.structs import replace

from perdure import events
from perdure.daemon.rendezvous.records import Plan
from perdure.run.directory import RunDir

_UNSHARED = (
    "the hosts do not share the run directory or --checkpoint-dir, so NO CHECKPOINT IS WRITTEN: the job lives in "
    "memory alone, and a stop or the loss of two neighbouring hosts loses all its work"
)
_LONG_SET_UP = 3.0  # seconds, from which a restart mentions --recovery in-place


class PlanEvents:
    """Emits the events that each new plan implies: a failure, a restart, or a change of hosts."""

    def __init__(self, run_dir: RunDir, host_id: str, max_hosts: int, in_place: bool, emit: events.Emit) -> None:
        self.last_failure: events.WorkerFailed | None = None
        self._run_dir = events.printable(str(run_dir.path))
        self._launched_before = run_dir.launched_before
        self._host_id = host_id
        self._max_hosts = max_hosts
        self._emit = emit
        self._announced: tuple[str, list[events.Seat]] | None = None  # the last leader and nodes
        self._started = False
        self._last_running: Plan | None = None
        self._awaiting_restart: Plan | None = None  # a plan with a failure that no restart has followed yet
        self._noticed: float | None = None
        self._failed_at: float | None = None
        self._knows_of_in_place = in_place  # the user has set the flag, or has been told of it
        self._set_up_began: float | None = None  # in a restart that a recovery in place could have been
        self._resized = False
        self._step = 0  # from which the last recovery went on

    def run_started(self, run_id: str, world_size: int, step: int | None) -> None:
        if not self._started:
            self._started = True
            self._emit(events.RunStarted(run_id, self._run_dir, world_size, step, self._launched_before))

    def end_noticed(self) -> None:
        """Record when this host saw the generation end. Recovery time is measured from then."""
        self._noticed = time.monotonic()

    def announce(self, plan: Plan) -> None:
        self.announce_nodes(plan)
        if plan.failure:
            self.last_failure, self._awaiting_restart = plan.failure, plan
            self._failed_at = self._failed_at or self._noticed
            # Date the failure by this host's clock, at the moment when this host noticed it.
            self._emit(replace(plan.failure, time=time.time() - time.monotonic() + (self._noticed or time.monotonic())))
        if plan.rollback and plan.rolls_back:
            self._emit(events.RolledBack(plan.rollback.target.step, plan.rollback.skip_batches, plan.rollback.summary))
        if plan.remedy:
            self._emit(events.Notice(plan.remedy))
        self._noticed = None
        if not plan.running:
            return
        self.run_started(plan.run_id, plan.world_size, plan.resumed_step)
        if failed := self._awaiting_restart:
            reached = max(plan.step, failed.step_reached or 0)
            self._step = step = reached if plan.carry_on else plan.step
            self._emit(events.Restarting(plan.history.restarts, step, reached - step, plan.in_place, plan.carry_on))
        if plan.absent != (self._last_running.absent if self._last_running else []):
            self._emit(events.AbsentChanged(plan.absent))
        if plan.why_restart:
            self._emit(events.FellBack(plan.why_restart))
        if (last := self._last_running) and last.nodes != plan.nodes:
            joined = [node.name for node in plan.nodes if node not in last.nodes]
            left = [node.name for node in last.nodes if node not in plan.nodes]
            self._emit(events.Regrouped(len(plan.nodes), plan.world_size - len(plan.hostless), joined, left))
        if not failed and not plan.carry_on and plan.step < (plan.step_reached or 0):
            self._emit(events.Notice(f"going back from step {plan.step_reached:,} to the newest whole state"))
        if not plan.shared:
            self._emit(events.Notice(_UNSHARED))
        self._resized = not last or last.world_size != plan.world_size
        self._last_running, self._awaiting_restart = plan, None

    def announce_nodes(self, plan: Plan) -> None:
        """Emit the plan's leader and nodes, if they have changed."""
        nodes = [events.Seat(n.id, n.name, plan.ranks_at(index).start, n.ranks) for index, n in enumerate(plan.nodes)]
        if not nodes and self._announced:  # the job is over; keep showing its last nodes
            nodes = self._announced[1]
        if plan.leader and (plan.leader, nodes) != self._announced:
            self._announced = plan.leader, nodes
            self._emit(events.Seated(self._host_id, plan.leader, nodes, self._max_hosts))

    def relay(self, event: events.Event) -> None:
        """Emit an event of the generation, adding the kind of recovery and, to the first `Resumed`, its time."""
        if isinstance(event, events.GenerationStarted | events.Resumed) and self._last_running:
            event = replace(event, in_place=self._last_running.in_place)
        if isinstance(event, events.Resumed) and self._failed_at:
            event = replace(event, recovery_seconds=time.monotonic() - self._failed_at)
        if isinstance(event, events.Resumed | events.Progressed):
            self._failed_at = None
        self._emit(event)
        if isinstance(event, events.GenerationStarted):
            self._set_up_began = event.time if self._failed_at and not self._resized else None
            if not event.pids:
                self._train_elsewhere()
        elif isinstance(event, events.Resumed) and self._set_up_began and event.tier != "storage":
            self._mention_in_place(event.time - self._set_up_began)

    def _train_elsewhere(self) -> None:
        """End the recovery on a host whose ranks are all absent, since no worker here will."""
        if self._failed_at:
            self.relay(events.Resumed(self._step, "memory", None))
        self._emit(events.TrainingElsewhere())

    def _mention_in_place(self, seconds: float) -> None:
        if seconds >= _LONG_SET_UP and not self._knows_of_in_place:
            self._knows_of_in_place = True
            self._emit(
                events.Notice(
                    f"this restart spent {seconds:.1f} s in the script's set-up, which --recovery in-place --standby "
                    "does ahead of a failure; perdure drill --recovery in-place tells whether the script is fit for it"
                )
            )
