"""perdure without etcd, and etcd without perdure's daemon."""

import re

import pytest

from perdure.faults import Fault
from tests.support.cluster import Cluster
from tests.support.etcd import free_port
from tests.support.launch import CLASSIFIER, TORCHRUN


def test_c10d_shrinks_and_outlives_the_host_that_serves_the_store_if_another_can_take_its_address(host):
    cluster, flags = Cluster(host), ["--rdzv-backend=c10d", f"--rdzv-endpoint=[::1]:{free_port()}", "--rdzv-id=job"]
    server = cluster.start("1:3", *flags)
    cluster.wait_for_training([server])
    outsider = cluster.start("1:3", *flags, env={"PERDURE_JOB_SECRET": "another"})
    _, second, third = cluster.wait_for_training([server, *cluster.start_many(2, "1:3", *flags)])
    assert "its --rdzv-id or PERDURE_JOB_SECRET differs" in outsider.finish(2).output
    second.kill()
    cluster.wait_for_training([server, third])
    server.kill()
    cluster.wait_for_training([third])
    cluster.finish([third])
    assert "after 2 restarts" in third.output and "from storage" not in third.output


@pytest.mark.soak
def test_static_keeps_node_ranks_and_waits_with_its_state_saved_for_node_0_to_come_back(host, clean_digests):
    cluster, master = Cluster(host), ["--master-addr=localhost", f"--master-port={free_port()}"]
    options = {"script": CLASSIFIER, "faults": [Fault("step", 4, rank=2), Fault("step", 11, do="kill daemon")]}
    last = cluster.start("2", *master, "--node-rank=1", **options)
    last.wait_for_output("cannot reach the rendezvous")
    first = cluster.start("2", *master, "--node-rank=0", ranks=2, **options)
    first.finish(-9)
    cluster.wait_until(host.checkpoint_steps)
    again = cluster.start("2", *master, "--node-rank=0", ranks=2, **options)
    assert all("after 2 restarts" in run.finish().output for run in (last, again))
    assert host.digests() == clean_digests
    assert re.search(r"resumed at step \d+ from peers", again.output)


@pytest.mark.soak
def test_plain_torchrun_forms_grows_and_shrinks_through_etcd_v3(cluster):
    script = cluster.host.write(
        "plain.py",
        """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print(f"rank {dist.get_rank()} of {dist.get_world_size()}")
        while True:
            dist.all_reduce(enough := torch.tensor(float(os.path.exists("enough"))))
            if enough:
                break
            time.sleep(0.05)
        dist.destroy_process_group()
        """,
    )

    def torchrun():
        flags = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-id=job", "--rdzv-conf=ttl=2,last_call_timeout=0"]
        return cluster.host.launch(*TORCHRUN, *cluster.rendezvous, *flags, script)

    first = torchrun()
    first.wait_for_output("rank 0 of 1")
    second = torchrun()
    second.wait_for_output("rank 1 of 2")
    spare = torchrun()
    spare.wait_for_output("waiting as a spare")
    first.kill()
    spare.wait_for_output("rank 0 of 2")
    last_spare = torchrun()
    last_spare.wait_for_output("waiting as a spare")
    cluster.host.write("enough", "")
    for run in (second, spare, last_spare):
        run.finish()
