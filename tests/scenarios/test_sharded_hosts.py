"""Sharded state under real daemons: restored from memory, and resharded from peers' memories."""

import re
import signal

import pytest

from perdure.faults import Fault
from tests.support.launch import IMPORTS, PERDURE, SCRIPTS

SHARDED = SCRIPTS / "sharded.py"


def states(host):
    return [line.split() for line in (host.folder / "states").read_text().splitlines()]


def restores(host):
    """The world size of each restore. Each must have brought back what was last trained at its step."""
    trained, sizes = {}, []
    for what, step, size, digest in states(host):
        if what == "restored":
            assert digest == trained[step], (step, size)
            sizes.append(int(size))
        trained[step] = digest
    return sizes


@pytest.mark.soak
def test_shards_go_from_four_ranks_to_three_to_five_and_back_in_memory_with_the_storage_off(cluster, minio):
    options = {"script": SHARDED, "env": IMPORTS | minio.env}
    flags = "1:3", "--checkpoint-dir=s3://bucket/run"
    lost = cluster.start(*flags, **options)
    cluster.wait_for_training([lost])
    stayer = cluster.start(*flags, ranks=3, **options)
    cluster.wait_for_training([lost, stayer], 4)
    assert re.search(r"^perdure_peer_copy_lag_steps \d\.0$", stayer.get("/metrics")[1], re.MULTILINE)
    minio.kill()

    lost.kill()
    cluster.wait_for_training([stayer], 3)
    joiner = cluster.start(*flags, ranks=2, **options)
    cluster.wait_for_training([stayer, joiner], 5)
    stayer.process.send_signal(signal.SIGTERM)
    cluster.wait_for_training([joiner], 2)
    assert restores(cluster.host) == [4, 3, 5, 2]
    assert "storage" not in {event["tier"] for event in cluster.events("Resumed")}


@pytest.mark.soak
def test_zero_resumes_from_memory_as_if_nothing_had_happened(host):
    env = IMPORTS | {"KIND": "zero", "STEPS": "6"}
    host.run(SHARDED, env=env)
    clean = states(host)[-1]
    host.run("--fresh", SHARDED, env=env, faults=[Fault("step", 3, rank=1)])
    assert restores(host) == [3] and states(host)[-1] == clean


@pytest.mark.soak
def test_only_a_multiple_of_hosts_trains_and_those_that_become_spares_lose_no_shard(cluster):
    def start():
        return cluster.start("1:5", "--nnodes-multiple=2", script=SHARDED, env=IMPORTS)

    pair = cluster.wait_for_training([start(), start()])
    third = start()
    third.wait_for_output("waiting as a spare: --nnodes-multiple is 2, so the job needs 1 more host to grow")
    cluster.wait_for_training(pair)
    assert pair[0].progress()["generation"] == 0
    status = cluster.host.launch(*PERDURE, "status", pair[0].url).finish().output
    assert "2 hosts, 1 spare waiting for 1 more host (--nnodes-multiple)" in status

    first, lost, second, last = cluster.wait_for_training([*pair, third, start()])
    lost.kill()
    last.wait_for_output("(?s)waits as a spare, since.*waiting as a spare")
    cluster.wait_for_training([first, second])
    cluster.wait_until(cluster.host.checkpoint_steps)

    first.kill()
    cluster.wait_until(lambda: len(restores(cluster.host)) == 3)
    assert restores(cluster.host) == [4, 2, 2]
    assert cluster.wait_for_training([second, last]) == [last, second]
    assert "storage" not in {event["tier"] for event in cluster.events("Resumed")}


@pytest.mark.soak
def test_frozen_shards_outlive_their_host_and_are_resharded_from_peers(cluster):
    options = {"script": SHARDED, "env": IMPORTS | {"FROZEN": "1"}}
    stayer, lost = cluster.wait_for_training(cluster.start_many(2, "1:2", **options))
    lost.kill()
    cluster.wait_for_training([stayer])
    cluster.wait_for_training([stayer, cluster.start("1:2", ranks=2, **options)], 3)
    assert restores(cluster.host)[-2:] == [1, 3]
    assert "storage" not in {event["tier"] for event in cluster.events("Resumed")}
