"""Prometheus metrics. Every family exists from the start, so that rates and alerts see the first change.

What is true of the whole job is counted and shown only by the host that leads it, so a sum over hosts is the job's.
"""

import itertools
import time
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from perdure import events
from perdure.monitoring.clock import Activity, Clock, Waste
from perdure.monitoring.history import RecoveryStage, RunHistory
from perdure.monitoring.progress import STATES, Progress

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_MAX_PHASES = 20


class Metrics(Collector):
    """Metrics that events feed are declared in `__init__`. Gauges of the current state are read in `collect`."""

    def __init__(self, progress: Progress, history: RunHistory) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._progress = progress
        self._history = history
        self._version = version("perdure")
        self._clock = Clock()  # this daemon's own, since the history's includes other launches and hosts
        self._counted: dict[str, float] = {}
        self._phase: tuple[str | None, float] = None, 0.0
        self._phases: set[str] = set()

        def counter(name: str, meaning: str, **labels: Any) -> Counter:
            made = Counter(f"perdure_{name}", meaning, list(labels), registry=registry)
            for values in _combinations(labels):
                made.labels(*values)
            return made

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"perdure_{name}", meaning, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"perdure_{name}", meaning, labels, registry=registry, buckets=_SECONDS)

        self._restarts = counter("restarts_total", "The job's recoveries after a failure, of either kind.")
        self._in_place = counter("recoveries_in_place_total", "Those in which the survivors kept their processes.")
        self._fallbacks = counter("fallbacks_total", "Restarts of every worker in spite of --recovery in-place.")
        self._failures = counter("failures_total", "The job's failures, by their first cause.", cause=events.Cause)
        self._redone = counter("steps_redone_total", "Finished steps that a restart went back over.")
        self._diverged = counter("resumes_diverged_total", "Recoveries after which a redone step differed.")
        self._spent = counter("time_seconds_total", "The job's time, by what it went into.", activity=Activity)
        self._spent.remove("down")
        self._wasted = counter("wasted_seconds_total", "Time in training that gave no step to keep.", reason=Waste)
        self._in_phase = counter("phase_seconds_total", "Time in each named phase.", phase=None)
        self._recovery = histogram("recovery_seconds", "From a failure to the restored state.", "tier")
        self._stages = counter(
            "recovery_stage_seconds_total", "The same, by stage.", stage=RecoveryStage, tier=events.Tier
        )
        self._skipped = counter("snapshots_skipped_total", "The job's snapshots skipped for want of a free slot.")
        self._writes_skipped = counter("checkpoints_skipped_total", "The job's checkpoints put off by slow storage.")
        self._write_failures = counter("checkpoint_failures_total", "This host's attempts to write that failed.")
        self._stall = histogram("snapshot_stall_seconds", "How long a snapshot held up this host's slowest rank.")
        self._write = histogram("checkpoint_write_seconds", "How long a checkpoint that this host committed took.")
        self._size = gauge("snapshot_size_bytes", "This host's part of the newest snapshot.")
        self._step_time = gauge("last_step_timestamp_seconds", "When this host last finished a step.")
        self._snapshot_time = gauge("last_snapshot_timestamp_seconds", "When this host last took a snapshot.")
        self._checkpoint_time = gauge("last_checkpoint_timestamp_seconds", "When this host last committed one.")
        gauge("start_timestamp_seconds", "When this daemon started.").set_to_current_time()
        for tier in get_args(events.Tier):
            self._recovery.labels(tier)
        registry.register(self)

    def __call__(self, event: events.Event) -> None:
        """Call this after `Progress` and `RunHistory` have had the event."""
        self._clock(event)
        match event:
            case events.Progressed():
                self._step_time.set(event.time)
            case events.SnapshotTaken():
                self._stall.observe(event.stall)
                self._size.set(event.size)
                self._snapshot_time.set(event.time)
            case events.CheckpointWritten():
                self._write.observe(event.seconds)
                self._checkpoint_time.set(event.time)
            case events.CheckpointFailed():
                self._write_failures.inc()
            case events.PhaseChanged() | events.GenerationStarted():
                self._count_phase(event.time)
            case _ if self._progress.leads:
                self._count_for_the_job(event)

    def catch_up(self) -> None:
        """Bring the time counters up to now. Call this before a scrape, and before the leader changes."""
        clock, now = self._clock, time.time()
        clock.advance(now)
        self._history.clock.advance(now)
        self._count_phase(now)
        if not self._progress.leads and not self._progress.seats:  # the first wait is for the first leader to count
            return
        totals: list[tuple[Counter, Mapping[Any, float]]] = [(self._spent, clock.seconds), (self._wasted, clock.wasted)]
        for counter, seconds in totals:
            for label in seconds.keys() - {"down"}:
                if self._progress.leads:
                    counter.labels(label).inc(seconds[label] - self._counted.get(label, 0.0))
                self._counted[label] = seconds[label]

    def collect(self) -> Iterator[Metric]:
        """Yield gauges of the current state, at each scrape."""
        progress = self._progress
        for name, meaning, value in self._of_the_job():
            yield GaugeMetricFamily(f"perdure_{name}", meaning, value if progress.leads else None)
        values = {(name,): value for name, value in progress.values.items() if progress.leads}
        yield _family("logged_value", "The last value given to job.log.", ["name"], values)

        lag = max(0, progress.step - (progress.copied_step or 0)) if progress.hosts > 1 and progress.takes_part else 0
        yield _family("peer_copy_lag_steps", "This host's steps that no peer has a copy of.", [], {(): lag})
        yield _family("rendezvous_up", "1 while etcd or the store answers.", [], {(): progress.rendezvous_up})
        yield _family("storage_up", "0 while checkpoints cannot be written.", [], {(): progress.storage_up})
        yield _family("info", "Always 1.", ["run_id", "version"], {(progress.run_id, self._version): 1})
        states = {(state,): state == progress.state for state in STATES}
        yield _family("state", "1 for the state that this host is in.", ["state"], states)
        by_rank = progress.step_seconds
        stages = {(rank, stage): seconds for rank in by_rank for stage, seconds in by_rank[rank].items()}
        yield _family("step_seconds", "A usual step, by stage.", ["rank", "stage"], stages)
        slow = {(rank,): rank in progress.stragglers for rank in by_rank}
        yield _family("straggler", "1 for a rank that stays slow.", ["rank"], slow)

    def _of_the_job(self) -> list[tuple[str, str, float | None]]:
        progress = self._progress
        return [
            ("step", "Steps completed.", progress.step),
            ("last_step", "The step at which the loop will end, if that is known.", progress.total_steps),
            ("epoch", "Epochs completed.", progress.epoch),
            ("steps_per_second", "Over the last minute or so.", progress.steps_per_second),
            ("eta_seconds", "Until the loop's end, at that rate.", progress.eta_seconds),
            ("goodput_ratio", "The share of the run's time that went into kept steps.", self._history.clock.goodput),
            ("generation", "The current formation of the group.", progress.generation),
            ("world_size", "Ranks in the job.", progress.world_size),
            ("absent_ranks", "Those whose micro-batches the others compute.", len(progress.absent_ranks)),
            ("hosts", "Hosts in the job, without spares.", progress.hosts),
            ("max_hosts", "The most hosts that the job takes.", progress.max_hosts),
            ("spares", "Hosts that wait to join the group.", progress.spares),
        ]

    def _count_for_the_job(self, event: events.Event) -> None:
        match event:
            case events.SnapshotSkipped():
                self._skipped.inc()
            case events.CheckpointSkipped():
                self._writes_skipped.inc()
            case events.WorkerFailed():
                self._failures.labels(event.cause).inc()
            case events.ResumeDiverged():
                self._diverged.inc()
            case events.Restarting():
                self._restarts.inc()
                self._redone.inc(event.steps_redone)
            case events.FellBack():
                self._fallbacks.inc()
            case events.Resumed() if event.recovery_seconds is not None:
                self._in_place.inc(event.in_place)
                self._recovery.labels(event.tier).observe(event.recovery_seconds)
                for stage, seconds in self._history.failures[-1].stages.items() if self._history.failures else ():
                    self._stages.labels(stage, event.tier).inc(seconds)

    def _count_phase(self, now: float) -> None:
        (name, since), self._phase = self._phase, (self._progress.phase, now)
        if name and self._progress.leads and (name in self._phases or len(self._phases) < _MAX_PHASES):
            self._phases.add(name)
            self._in_phase.labels(name).inc(max(0.0, now - since))


def _combinations(labels: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    """Each label comes with the `Literal` of its values, if those are known."""
    return itertools.product(*map(get_args, labels.values())) if labels else iter(())


def _family(name: str, meaning: str, labels: list[str], samples: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"perdure_{name}", meaning, labels=labels)
    for values, sample in samples.items():
        family.add_metric(list(map(str, values)), sample)
    return family
