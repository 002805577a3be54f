"""`--snapshot-memory`: a job stays within it, says what that costs, and still recovers exactly."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

from perdure.engine.loop import slot_budget
from perdure.errors import UsageError
from perdure.faults import Fault
from perdure.state.sizes import parse_size
from tests.support.forked import bits
from tests.support.in_place import run_function

STATE = 3 * 4 * 500 * 501  # bytes of weights and of Adam's two moments, which appear in the first step


def training(job, free=None):
    """Returns the weights, and the most memory that this rank's slots had after any step."""
    if free:
        slot_budget.free_memory = lambda: free - allocated(job)
    torch.manual_seed(0)
    model, most = nn.Linear(500, 500), 0
    optimizer = torch.optim.Adam(model.parameters())
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(total=12):
        optimizer.zero_grad()
        model(torch.ones(500)).square().mean().backward()
        optimizer.step()
        if step in (4, 5):
            job.save(f"at-{step}")  # which cannot be skipped, although the last may still hold a slot
        most = max(most, allocated(job))
    return bits(model), most


def allocated(job):
    return sum(os.fstat(file).st_blocks * 512 for slot in job._link.slots for file in slot)


@pytest.mark.parametrize("slots", [2, pytest.param(3, marks=pytest.mark.soak)])
def test_a_job_stays_within_the_limit_and_recovers_from_memory(host, forked, slots):
    limit = int((slots + 0.5) * STATE)
    faults = [Fault("before step", 3, rank=1), Fault("mid snapshot", 6, rank=0)]
    results, run = run_function(host, training, f"--snapshot-memory={limit}", faults=faults)

    assert sum(most for _, most in results) <= limit
    assert results[0][0] == forked.run(training, run_dir="clean")[0][0]
    assert run.output.count(f"there is memory for only {slots} snapshots") == 1
    assert [event["tier"] for event in host.events("Resumed")] == ["memory"] * 2
    assert {"at-4", "at-5"} <= {name for event in host.events("CheckpointWritten") for name in event["names"]}


def test_too_little_is_refused_with_a_size_that_is_enough(forked):
    with pytest.raises(UsageError, match=r"--snapshot-memory is 3\.0 MB") as refusal:
        forked.run(training, env={"PERDURE_SNAPSHOT_MEMORY": "3MB"})
    enough = re.search("at least (.*?);", str(refusal.value))[1]
    ((_, most),) = forked.run(training, env={"PERDURE_SNAPSHOT_MEMORY": enough})
    assert 2 * STATE < most <= parse_size(enough)


@pytest.mark.parametrize(("free", "slots"), [(5 * STATE, 2), (3 * STATE, 2), (7 * STATE, 3)])
def test_auto_takes_half_of_the_free_memory_or_else_two_slots(forked, free, slots):
    ((_, most),) = forked.run(training, free=free)
    assert round(most / STATE) == slots and f"memory for only {slots} snapshots" in forked.output


def memory_files(run):
    sizes = {}
    for link in Path(f"/proc/{run.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if re.search("memfd:perdure-(rank|replicated|copy|frozen)", str(link.readlink())):
                status = link.stat()
                sizes[status.st_ino] = status.st_size
    return sizes


@pytest.mark.soak
def test_hosts_with_two_slots_survive_the_loss_of_one_and_save_when_stopped(cluster):
    limit = 660_000  # the tally has 240,000 bytes
    flags = "1:3", f"--snapshot-memory={limit}"
    lost, *others = cluster.wait_for_training(cluster.start_many(3, *flags))
    assert sum(memory_files(lost).values()) <= limit
    lost.kill()
    cluster.wait_for_training(others)
    for run in others:
        run.process.send_signal(signal.SIGTERM)
    for run in others:
        run.finish(143)
    assert "storage" not in {event["tier"] for event in cluster.events("Resumed")}
    assert any("memory for only 2 snapshots" in run.output for run in others)
    cluster.finish(cluster.wait_for_training([cluster.start(*flags)]))
