"""Hundreds of faults, many in pairs, change no bit, cost no more steps than promised and leave nothing behind.

`STORM_SEED` and `STORM_FAULTS` choose another storm.
"""

import math
import os
import random
import re
import statistics
from collections import Counter, defaultdict

import psutil
import pytest

from tests.scenarios.test_sharded_hosts import SHARDED, states
from tests.support.copies import check_recoveries
from tests.support.experiments import train
from tests.support.in_place import IN_PLACE
from tests.support.launch import EXPERIMENT, IMPORTS
from tests.support.storm import Storm

RECOVERIES = pytest.mark.parametrize("recovery", ["restart", "in-place"])
SEED, FAULTS = int(os.environ.get("STORM_SEED", 1)), int(os.environ.get("STORM_FAULTS", 300))


def held_by(run):
    """A host's processes, and the descriptors and megabytes of those that last: the daemon and its fork server."""
    daemon = psutil.Process(run.process.pid)
    lasting = [daemon, *daemon.children()]
    memory = sum(each.memory_info().rss - each.memory_info().shared for each in lasting)
    return len(daemon.children(recursive=True)), sum(each.num_fds() for each in lasting), round(memory / 1e6)


def first_and_last_third(samples):
    """The median of each measure, early and late."""
    third = math.ceil(len(samples) / 3)
    return [[*map(statistics.median, zip(*part, strict=True))] for part in (samples[:third], samples[-third:])]


def assert_a_clean_runs_bits(host, forked):
    """Returns the number of steps, as does the next function."""
    ((steps, digest),) = {tuple(text.split()) for text in host.digests()}
    forked.patience += int(steps) / 10
    assert forked.run(train, kind="convnet", steps=int(steps), exact=True, run_dir=None) == [digest]
    return int(steps)


def assert_restores_what_was_trained(host):
    noted = states(host)
    trained, restored = (
        {(step, digest) for it, step, _, digest in noted if it == what} for what in ("trained", "restored")
    )
    assert restored and restored <= trained
    return int(noted[-1][1])


def run_a_storm(cluster, minio, recovery, *command):
    storm = Storm(cluster, minio, SEED, *command, flags=[f"--recovery={recovery}"])
    struck, held = Counter(), defaultdict(list)
    for _ in range(FAULTS):
        struck.update(storm.strike())
        place = cluster.place_of(storm.hosts[0]) or {}
        role = "serving the store" if place.get("rank") == 0 else "not serving it"  # serving takes descriptors
        held[role].append(held_by(storm.hosts[0]))
    restarts = cluster.wait_until(lambda: storm.hosts[0].progress()["restarts"])  # the journal drops the oldest
    storm.end()

    trends = {role: first_and_last_third(samples) for role, samples in held.items() if len(samples) >= FAULTS / 10}
    costs = check_recoveries(cluster.host)
    print(f"seed {SEED}: {dict(struck)}; {struck.total() - FAULTS} pairs; {restarts} restarts")
    print(f"steps that the loss of a host cost: {sorted(Counter(costs).items())}")
    for role, (early, late) in trends.items():
        print(f"{role}, {len(held[role])} samples: processes, descriptors and MB went from {early} to {late}")
    if recovery == "in-place":
        kinds = [event["in_place"] for event in cluster.host.events("Restarting")]
        reasons = re.findall("every worker restarts, since (.*)", storm.hosts[0].output)
        print(f"{sum(kinds)} in place; all restarted for: {Counter(re.sub('[0-9]+', 'N', it) for it in reasons)}")
        assert sum(kinds) > len(kinds) / 2
    assert restarts >= FAULTS / 2  # joins, drains and outages need none
    assert not any(run.processes() for run in cluster.runs)
    for early, late in trends.values():  # standbys and a peer's copies come and go
        assert late[0] <= early[0] + 2 and late[1] <= early[1] + 8 and late[2] <= early[2] * 1.1


@pytest.mark.soak
@pytest.mark.timeout(0)  # each fault has its own deadline
@RECOVERIES
def test_a_storm_of_faults(cluster, minio, forked, recovery):
    run_a_storm(cluster, minio, recovery, EXPERIMENT, "convnet")
    assert minio.checkpoint_steps()[-1] == assert_a_clean_runs_bits(cluster.host, forked)


@pytest.mark.soak
@pytest.mark.timeout(0)
@RECOVERIES
def test_a_storm_of_faults_under_fsdp2(cluster, minio, recovery):
    """Its bits go by the world size, so each restore is compared with the state that was trained."""
    run_a_storm(cluster, minio, recovery, SHARDED)
    assert minio.checkpoint_steps()[-1] == assert_restores_what_was_trained(cluster.host)


@pytest.mark.soak
@pytest.mark.timeout(0)
@pytest.mark.parametrize("command", [(EXPERIMENT, "convnet"), (SHARDED,)], ids=["exact", "fsdp2"])
def test_a_survivor_of_every_fault_does_not_grow(host, forked, command):
    """A storm restarts every worker too often to show that. Here the faults come one by one, and spare rank 0."""
    run = host.start(IN_PLACE, "--max-restarts=9999", *command, env=IMPORTS)
    dice, held = random.Random(SEED), []

    def pids_once_all_train(failures):
        def step():
            progress, generations = run.progress(), run.events("GenerationStarted")
            whole = progress["restarts"] == failures and generations and len(generations[-1]["pids"]) == 3
            return progress["step"] if whole and progress["state"] == "training" else 0

        first = run.wait_until(step)
        run.wait_until(lambda: step() >= first + 3)
        return run.events("GenerationStarted")[-1]["pids"]

    survivor = psutil.Process(pids_once_all_train(0)[0])
    for failures in range(FAULTS):
        first, *others = pids_once_all_train(failures)
        assert first == survivor.pid, run.output
        memory = survivor.memory_info()
        held.append((survivor.num_threads(), survivor.num_fds(), round((memory.rss - memory.shared) / 1e6, 1)))
        psutil.Process(dice.choice(others)).kill()
    pids_once_all_train(FAULTS)
    host.write("enough", "")
    run.finish()

    early, late = first_and_last_third(held)
    print(f"through {FAULTS} faults, the survivor's threads, descriptors and MB went from {early} to {late}")
    assert late[0] <= early[0] and late[1] <= early[1] and late[2] <= early[2] * 1.02
    if SHARDED in command:
        assert_restores_what_was_trained(host)
    else:
        assert_a_clean_runs_bits(host, forked)
