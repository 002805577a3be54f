"""The memory that snapshots take, and copies that run beside training."""

import errno
import os
import threading

import pytest
import torch

from perdure.engine import boundaries
from perdure.errors import UsageError
from perdure.faults import Fault
from perdure.state import capture
from perdure.state.overlap import Overlap
from tests.support.forked import bits, point
from tests.support.launch import CLASSIFIER


def short_of_memory(job, how):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if how == "allocation":
        os.posix_fallocate = refuse
    else:
        capture.free_memory = lambda: 1000
    job.track(model=torch.nn.Linear(1000, 1000, bias=False))
    list(job.steps([0], total=1))


@pytest.mark.parametrize("how", ["allocation", "budget"])
def test_too_little_memory_is_refused_with_the_size_that_is_needed(forked, how):
    with pytest.raises(UsageError, match=r"cannot reserve 4,000,\d\d\d bytes of memory for a snapshot"):
        forked.run(short_of_memory, how=how)


@pytest.mark.soak
def test_killed_jobs_leave_no_shared_memory_behind_and_touch_no_other_jobs(host, clean_digests):
    before = set(os.listdir("/dev/shm"))
    host.write("hold", "")
    faults = [Fault("step", 3, do="pause"), Fault("step", 4)]
    bystander = host.start("--run-dir=other", CLASSIFIER, faults=faults)
    bystander.wait_for_file("fault-0")
    for number in range(2):
        unused = [Fault("none", 0)] * (2 + number)
        host.run(CLASSIFIER, ranks=1, faults=[*unused, Fault("step", 2, do="kill daemon")], code=-9)
    (host.folder / "hold").unlink()
    assert "resumed at step 4 from memory" in bystander.finish().output
    assert host.digests() == clean_digests
    assert not [name for name in set(os.listdir("/dev/shm")) - before if not name.startswith(("sem.", "torch_"))]


class LateEvent(torch.cpu.Event):
    """It ends only once something waits for it, or after a while, as a long copy on a side stream would."""

    def __init__(self):
        self._ended = threading.Event()

    def wait(self, stream=None):
        self._ended.set()

    def synchronize(self):
        self._ended.wait(0.5)


def overlapping(job, meddle=False):
    torch.cpu.Event = LateEvent
    job._boundaries._overlap = Overlap(job.device)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    job.track(model=model, optimizer=optimizer)
    for x in job.steps([torch.arange(8.0).view(4, 2)] * 4, total=4):
        point("step", job.step)
        if meddle:
            model[0].weight.detach().mul_(0.9)
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
    return bits(model)


def test_copies_beside_training_resume_exactly_and_a_script_that_would_tear_them_is_refused(forked):
    assert boundaries.overlap_for(torch.device("cpu")) is None
    forked.assert_exact(overlapping)
    with pytest.raises(UsageError, match="PERDURE_OVERLAP_COPIES=0"):
        forked.run(overlapping, run_dir="meddling", meddle=True)
