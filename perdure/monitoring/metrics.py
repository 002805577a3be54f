"""Prometheus metrics. Every family exists from the start, so that rates and alerts see the first change."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from perdure import events
from perdure.monitoring.progress import Progress

STATES = ("starting", "waiting", "running", "training", "recovering", "stopping", *get_args(events.Outcome))

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics(Collector):
    def __init__(self, progress: Progress) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._progress = progress

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"perdure_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"perdure_{name}", meaning, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"perdure_{name}", meaning, labels, registry=registry, buckets=_SECONDS)

        self._failures = counter("failures_total", "Failures, by their first cause.", "cause")
        self._redone = counter("steps_redone_total", "Finished steps that a restart went back over.")
        self._skipped = counter("snapshots_skipped_total", "Snapshots skipped for want of a free slot.")
        self._write_failures = counter("checkpoint_failures_total", "Attempts at a checkpoint that failed.")
        self._writes_skipped = counter("checkpoints_skipped_total", "Checkpoints skipped as the storage was behind.")
        self._recovery = histogram("recovery_seconds", "From a failure to the restored state.", "tier")
        self._stall = histogram("snapshot_stall_seconds", "How long a snapshot held up the slowest rank.")
        self._write = histogram("checkpoint_write_seconds", "How long a checkpoint took, in the background.")
        self._size = gauge("snapshot_size_bytes", "This host's part of the newest snapshot.")
        self._snapshot_time = gauge("last_snapshot_timestamp_seconds", "When the newest snapshot was taken.")
        self._checkpoint_time = gauge("last_checkpoint_timestamp_seconds", "When the newest one was committed.")
        for cause in get_args(events.Cause):
            self._failures.labels(cause)
        for tier in get_args(events.Tier):
            self._recovery.labels(tier)
        registry.register(self)

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.SnapshotTaken():
                self._stall.observe(event.stall)
                self._size.set(event.size)
                self._snapshot_time.set(event.time)
            case events.SnapshotSkipped():
                self._skipped.inc()
            case events.CheckpointWritten():
                self._write.observe(event.seconds)
                self._checkpoint_time.set(event.time)
            case events.CheckpointFailed():
                self._write_failures.inc()
            case events.CheckpointSkipped():
                self._writes_skipped.inc()
            case events.WorkerFailed():
                self._failures.labels(event.cause).inc()
            case events.Restarting():
                self._redone.inc(event.steps_redone)
            case events.Resumed() if event.recovery_seconds is not None:
                self._recovery.labels(event.tier).observe(event.recovery_seconds)

    def collect(self) -> Iterator[Metric]:
        """The metrics that are `/progress` under other names."""
        progress = self._progress
        yield GaugeMetricFamily("perdure_step", "Steps completed.", progress.step)
        yield GaugeMetricFamily("perdure_epoch", "Epochs completed.", progress.epoch)
        yield GaugeMetricFamily("perdure_world_size", "Ranks in the job.", progress.world_size)
        yield GaugeMetricFamily("perdure_generation", "The current formation of the group.", progress.generation)
        yield GaugeMetricFamily("perdure_hosts", "Hosts in the job, without spares.", progress.hosts)
        yield GaugeMetricFamily("perdure_rendezvous_up", "1 while etcd or the store answers.", progress.rendezvous_up)
        yield GaugeMetricFamily("perdure_storage_up", "0 while checkpoints cannot be written.", progress.storage_up)
        yield CounterMetricFamily("perdure_restarts", "The job's restarts after a failure.", progress.restarts)
        lag = progress.step - (progress.copied_step or 0) if progress.hosts > 1 else 0
        yield GaugeMetricFamily("perdure_peer_copy_lag_steps", "Steps that no peer has a copy of.", max(0, lag))
        states = GaugeMetricFamily("perdure_state", "1 for the state that the run is in.", labels=["state"])
        for state in STATES:
            states.add_metric([state], state == progress.state)
        yield states
        stages = GaugeMetricFamily("perdure_step_seconds", "A usual step, by stage.", labels=["rank", "stage"])
        stragglers = GaugeMetricFamily("perdure_straggler", "1 for a rank that stays slow.", labels=["rank"])
        for rank, times in progress.step_seconds.items():
            stragglers.add_metric([str(rank)], rank in progress.stragglers)
            for stage, seconds in times.items():
                stages.add_metric([str(rank), stage], seconds)
        yield from (stages, stragglers)
        values = GaugeMetricFamily("perdure_logged_value", "The last value given to job.log.", labels=["name"])
        for name, value in progress.values.items():
            values.add_metric([name], value)
        yield values
