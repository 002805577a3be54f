"""Daemons that take each other for hosts of one job, rightly or wrongly, and storage that fails under a planner."""

import json

import pytest

from perdure.cli import flags
from perdure.daemon.options import Options
from tests.support.cluster import Cluster
from tests.support.etcd import free_port

WAITING = """
    import os, time
    while not os.path.exists("enough"):
        open(f"running-{os.environ['NAME']}", "w").close()
        time.sleep(0.05)
"""


@pytest.mark.soak
def test_a_two_host_job_that_is_submitted_twice_is_refused_the_second_time(host):
    cluster, port, script = Cluster(host), free_port(), host.write("wait.py", WAITING)

    def submit(name, addresses, *more):
        common = f"--master-port={port}", "--local-addr=127.0.0.1", *more
        return [
            cluster.start("2", *common, f"--master-addr={at}", f"--node-rank={rank}", script=script, env={"NAME": name})
            for rank, at in enumerate(addresses)
        ]

    first = submit("first", ["127.0.0.1", "localhost"])  # hosts of one job may spell the address differently
    first[0].wait_for_file("running-first")
    second = submit("second", ["127.0.0.2"] * 2, "--checkpoint-dir=elsewhere")
    cluster.wait_until(lambda: second[0].process.poll() is not None or (host.folder / "running-second").exists())
    assert not (host.folder / "running-second").exists()
    for run in second:
        assert f"{host.run_dir} is in use by another job" in run.finish(2).output and "to fork" in run.output
    host.write("enough", "")
    for run in first:
        run.finish()


@pytest.mark.soak
def test_a_late_host_leaves_the_live_jobs_checkpoints_alone_and_both_say_how_they_differ(cluster):
    folder = cluster.host.folder / "bucket"
    common = "1:2", "--rdzv-id=job", f"--checkpoint-dir=local://{folder}", "--checkpoint-every=5", "--fresh"
    first = cluster.start(*common, "--run-dir=first", arguments=["--lr=1", "--api-key=hunter22"])
    first.wait_for_output("checkpoint at step")
    late = cluster.start(*common, "--run-dir=late", "--resume-from=first", arguments=["--lr=2"])
    cluster.finish(cluster.wait_for_training([first, late]))
    assert not (folder / "replaced").exists() and "--fresh is ignored" in late.output
    assert "the arguments: --lr=1 --api-key=*** there, --lr=2 here" in late.output
    assert "the arguments: --lr=2 there" in first.output
    assert "--resume-from has no effect this time" in late.output
    ids = {json.loads((cluster.host.folder / name / "run.json").read_text())["run_id"] for name in ("first", "late")}
    assert len(ids) == 1


FAILING_LISTINGS = """
    import errno, os

    listdir = os.listdir

    def failing_listdir(path="."):
        if str(path).endswith(".lineage") and os.path.exists("outage"):
            open("outage-noticed", "w").close()
            raise OSError(errno.EIO, "Input/output error", str(path))
        return listdir(path)

    os.listdir = failing_listdir
"""


@pytest.mark.soak
@pytest.mark.parametrize("hosts", ["1", "1:2"])
def test_storage_that_fails_for_a_while_at_a_launch_is_tried_again(host, hosts):
    host.write("site/sitecustomize.py", FAILING_LISTINGS)
    host.write("outage", "")
    rendezvous = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    env = {"PYTHONPATH": str(host.folder / "site")}
    run = Cluster(host).start(hosts, *rendezvous, script=host.write("nothing.py", ""), env=env)
    run.wait_for_file("outage-noticed")
    if hosts != "1":
        run.wait_for_output(r"Input/output error: .*\.lineage.*; trying again")
    (host.folder / "outage").unlink()
    run.finish()


def test_fresh_moves_nothing_from_under_another_live_job(host):
    script = host.write("wait.py", WAITING)
    holder = host.start(script, ranks=1, env={"NAME": "holder"})
    holder.wait_for_file("running-holder")
    host.write("run/checkpoints/step-1-g0-b1/file", "")
    other = host.start(
        "--run-dir=other", "--checkpoint-dir=run/checkpoints", "--fresh", host.write("none.py", ""), ranks=1
    )
    assert "is in use by another job" in other.finish(2).output
    assert (host.run_dir / "checkpoints/step-1-g0-b1").exists()


@pytest.mark.parametrize(
    ("words", "idle"),
    [
        ([], []),
        (["--nnodes=2", "--rdzv-endpoint=127.0.0.1:1", "--exclude-after=1", "--rdzv-conf=ttl=3"], []),
        (["--monitor-interval=5", "--start-method=fork"], ["--monitor-interval", "--start-method"]),
        (["--rdzv-endpoint=127.0.0.1:1", "--exclude-after=1"], ["--rdzv-endpoint", "--exclude-after"]),
        (["--nnodes=2", "--rdzv-conf=close_timeout=3"], ["close_timeout"]),
        (["--standby", "--no-python"], ["--standby"]),
    ],
)
def test_a_flag_that_has_no_effect_gets_a_notice(host, words, idle):
    (script := host.write("train.py", "")).chmod(0o755)
    assert [text.split()[0] for text in Options(flags.parse([*words, str(script)])).notices] == idle
