"""Real daemons whose hosts fail a health check, before they take part or after a failure."""

import re
import signal
import sys

import pytest
import torch

from perdure.faults import Fault
from tests.support.fake_nvml import FakeNvml
from tests.support.launch import CLASSIFIER, IMPORTS, PERDURE, SCRIPTS

WITH_GPUS = sys.executable, SCRIPTS / "daemon_with_gpus.py"


def start_with_gpus(host, *words, env, **options):
    flags = "--nproc-per-node=2", "--run-dir=run", "--snapshot-every=1", "--http-port=0"
    return host.launch(*WITH_GPUS, *PERDURE, "run", *flags, *words, env=IMPORTS | env, **options)


def lines_of(host, name):
    return (host.folder / name).read_text().splitlines()


def test_a_kill_waits_for_no_device_test_and_a_lost_gpu_ends_the_run_with_its_state_saved(host):
    nvml = FakeNvml(host.folder / "nvml")
    host.write("hold", "")
    faults = [Fault("step", 3), Fault("step", 6, do="pause"), Fault("after optimizer", 6)]
    env = nvml.env | {"CUDA_WORKS": "1"}
    run = start_with_gpus(host, "--health-check=echo >> commands", CLASSIFIER, env=env, faults=faults)
    run.wait_for_file("fault-1")
    assert lines_of(host, "device-tests") == ["0 free", "1 free"] and len(lines_of(host, "commands")) == 2

    nvml.raise_xid(1, 79)
    (host.folder / "hold").unlink()
    reason = "GPU 1 reported Xid 79 (it fell off the bus)"
    assert f"this host stays out, since {reason}; step 6 is saved" in run.finish(4).output
    assert [event["problem"] for event in host.events("HealthCheckFailed")] == [reason]
    assert host.checkpoint_steps() == [6] and len(host.events("GenerationStarted")) == 2


@pytest.mark.soak
def test_survivors_wait_in_place_while_a_suspect_gpu_is_tested(host):
    nvml = FakeNvml(host.folder / "nvml")
    host.write("hold", "")
    faults = [Fault("step", 3, rank=1, do="pause"), Fault("step", 4, rank=1)]
    run = start_with_gpus(host, "--recovery=in-place", CLASSIFIER, env=nvml.env | {"CUDA_WORKS": "1"}, faults=faults)
    run.wait_for_file("fault-0")
    nvml.raise_xid(0, 74)
    (host.folder / "hold").unlink()
    assert re.search(
        r"GPU 0 reported Xid 74\n.*testing this host's GPUs, since rank 1 .*\n(.*\n)+.*resumed in place",
        run.finish().output,
    )
    assert lines_of(host, "device-tests")[2:] == ["0 occupied", "1 occupied"]


@pytest.mark.soak
@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_a_host_whose_driver_has_failed_does_not_take_part(host):
    output = start_with_gpus(host, CLASSIFIER, env={}).finish(4).output
    assert re.search(r"this host stays out, since GPU \d could not be opened: \w", output)
    assert "set CUDA_VISIBLE_DEVICES= to train on the CPU" in output and not host.events("GenerationStarted")


@pytest.mark.soak
def test_a_stop_does_not_wait_for_a_check_and_saves(host):
    hang_the_second_time = "test ! -e passed && touch passed || { touch hanging; sleep 1000; }"
    run = host.start(f"--health-check={hang_the_second_time}", CLASSIFIER, ranks=1, faults=[Fault("step", 4)])
    run.wait_for_file("hanging")
    run.process.send_signal(signal.SIGTERM)
    assert "stopped by SIGTERM; step 4 is saved" in run.finish(143).output
    assert not run.processes()


@pytest.mark.soak
def test_only_the_host_that_caused_a_failure_is_checked_and_it_hands_its_snapshots_over(cluster):
    check = '--health-check=echo "$NAME" >> checked; ! grep "$NAME" sick'
    runs = {name: cluster.start("1:2", check, env={"NAME": name}) for name in ("left", "right")}
    sick, healthy = cluster.wait_for_training(runs.values())
    name = next(name for name, run in runs.items() if run is sick)
    cluster.host.write("sick", f"{name}: the link is down")
    pids = sick.events("GenerationStarted")[-1]["pids"]
    next(process for process in sick.processes() if process.pid in pids).kill()

    assert f"stays out, since --health-check exited with code 1: {name}: the link is down" in sick.finish(4).output
    late = cluster.start("1:2", check, env={"NAME": name})
    assert "has failed a health check" in late.finish(4).output
    cluster.wait_for_training([healthy])
    cluster.finish([healthy])  # this checks the state that rank 0 alone had
    assert lines_of(cluster.host, "checked")[2:] == [name, name]
    assert cluster.steps_redone() <= 1 and "storage" not in {event["tier"] for event in cluster.events("Resumed")}
