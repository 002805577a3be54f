"""Hundreds of faults change no bit and leave nothing behind. `STORM_SEED` and `STORM_FAULTS` choose another storm."""

import os
import statistics
from collections import Counter

import psutil
import pytest

from tests.support.experiments import train
from tests.support.storm import Storm


def held_by(run):
    """The descriptors and the megabytes of a daemon."""
    daemon = psutil.Process(run.process.pid)
    memory = daemon.memory_info()
    return daemon.num_fds(), (memory.rss - memory.shared) / 1e6


@pytest.mark.soak
@pytest.mark.timeout(0)  # each fault has its own deadline
def test_a_storm_of_faults(cluster, minio, forked):
    seed, count = int(os.environ.get("STORM_SEED", 1)), int(os.environ.get("STORM_FAULTS", 300))
    storm, struck, held = Storm(cluster, minio, seed), Counter(), []
    for _ in range(count):
        struck[storm.strike()] += 1
        held.append(held_by(storm.hosts[0]))
    storm.end()

    ((steps, digest),) = {tuple(text.split()) for text in cluster.host.digests()}
    early, late = (
        [*map(statistics.median, zip(*part, strict=True))] for part in (held[: count // 3], held[-count // 3 :])
    )
    print(f"seed {seed}: {dict(struck)}; {steps} steps; descriptors and MB went from {early} to {late}")
    assert forked.run(train, kind="convnet", steps=int(steps), exact=True, run_dir=None) == [digest]
    assert minio.checkpoint_steps()[-1] == int(steps)
    assert not any(run.processes() for run in cluster.runs)
    assert late[0] <= early[0] + 8 and late[1] <= early[1] * 1.1  # a peer's copies come and go
