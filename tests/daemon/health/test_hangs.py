import os
import re
import subprocess
import sys

import pytest
import torch

from perdure import memfd, torch_private
from perdure.daemon.health.culprit import Hang, RankReport, blame
from perdure.daemon.health.limits import Limits
from perdure.daemon.health.rank_progress import ProbedProcess, RankProgress
from perdure.errors import UsageError
from perdure.faults import Fault
from perdure.ipc.messages import ProbeState
from tests.support.cluster import failures_told_by
from tests.support.launch import CLASSIFIER, SCRIPTS, wait_for

PYTHONPATH = {"PYTHONPATH": str(SCRIPTS)}


def test_each_kind_of_hang_is_pinned_on_its_rank_and_changes_nothing(host, clean_digests):
    faults = [
        Fault("step", 2, 1, "sleep"),
        Fault("step", 4, 2, "freeze"),
        Fault("after optimizer", 5, 0, "hold the GIL"),
        Fault("sample", 1, 2, "sleep"),
        Fault("step", 16, 1, "spin"),
    ]
    run = host.run("--hang-timeout=2", "--step-timeout=6s", CLASSIFIER, faults=faults, env={"LOADER_WORKERS": "1"})
    failures = host.events("WorkerFailed")
    assert [(failure["rank"], failure["cause"]) for failure in failures] == [(f.rank, "hang") for f in faults]
    signs = ["it is at faults.py", "it is stopped", "it holds the GIL", "waits for a loader worker", "--step-timeout"]
    frames = ["in sleep_forever", "in freeze", "in hold_the_gil", "in __getitem__", "in spin"]
    for failure, sign, frame in zip(failures, signs, frames, strict=True):
        assert sign in failure["summary"] and "2 other ranks wait for it" in failure["summary"]
        assert frame in failure["traceback"] and frame in run.output
    stacks = list(host.run_dir.glob("stacks/generation-*/rank-*.txt"))
    assert len(stacks) == 3 * len(faults) and all("classifier.py" in path.read_text() for path in stacks)
    assert host.digests() == clean_digests


@pytest.mark.soak
def test_slow_starts_validations_and_compiles_are_not_hangs_but_a_stall_in_a_phase_is(host):
    host.write(
        "patient.py",
        """
        import concurrent.futures, subprocess, sys, time, torch, perdure
        from faults import point

        def work(seconds):
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                torch.ones(50, 50).sum()

        job = perdure.init()
        for since_start, _ in enumerate(job.steps(range(5))):
            if job.rank == 0 and since_start == 0 and job.step < 4:  # at the launch, and after the first restart
                time.sleep(3)
            if job.rank == 0 and job.step == 1:
                with job.phase("validation", timeout=100):
                    work(12)
                with job.phase("upload", timeout=100, may_block=True):
                    time.sleep(3)
                torch.distributed.barrier()
            if job.rank == 1 and job.step == 2:
                compiler = "import time\\nuntil = time.time() + 3\\nwhile time.time() < until: pass"
                subprocess.run([sys.executable, "-c", compiler])
            if job.rank == 1 and job.step == 1:
                with job.phase("scoring"):
                    torch.distributed.barrier()
                    concurrent.futures.ThreadPoolExecutor().submit(work, 3).result()
            if job.step == 3:
                with job.phase("validation", timeout=100):
                    point("stall", job.step)
            if job.step == 4:
                with job.phase("export", timeout=1):
                    point("overrun", job.step)
        """,
    )
    faults = [Fault("stall", 3, 1, "sleep"), Fault("overrun", 4, 1, "spin")]
    host.run("--hang-timeout=1.5", "--step-timeout=4", "patient.py", ranks=2, faults=faults, env=PYTHONPATH)
    stall, overrun = (failure["summary"] for failure in host.events("WorkerFailed"))
    assert re.match(r"rank 1 .* at step 3: no rank has moved for 1.5 s in the phase 'validation'", stall)
    assert re.match(r"rank 1 .* at step 4: the phase 'export' has passed its deadline of 1 s", overrun)
    assert {"validation", "upload"} <= {event["phase"] for event in host.events("PhaseChanged")}


@pytest.mark.parametrize("command", [["plain.py"], ["--no-python", "sh", "wrapper.sh"]], ids=["warm", "wrapped"])
def test_an_unchanged_script_has_its_steps_counted_and_its_hang_caught(host, command):
    host.write("wrapper.sh", '"$PYTHON" plain.py; exit $?')
    host.write(
        "plain.py",
        """
        import torch
        from faults import point

        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
        for step in range(30):
            point("step", step)
            model(torch.ones(2)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        """,
    )
    env = PYTHONPATH | {"PYTHON": sys.executable}
    run = host.start(
        "--hang-timeout=2", "--max-restarts=0", *command, ranks=2, faults=[Fault("step", 20, 1, "sleep")], env=env
    )
    progress = run.wait_until(lambda: (now := run.progress())["step"] == 20 and now)
    assert progress["state"] == "training" and progress["steps_per_second"] > 0
    run.finish(1)
    assert re.search(r"rank 1 on \S+ hung at step 20: .*; 1 other rank waits for it", run.output)


@pytest.mark.soak
def test_all_hosts_name_the_one_rank_that_hangs_and_none_takes_a_wait_for_a_hang(cluster):
    """The ranks of one host stand still for a long time, and only the other host knows that the job does not."""
    faults = [Fault("step", 3, 1, "work for a while"), Fault("step", 8, 1, "sleep")]
    runs = cluster.start_many(2, "2", "--hang-timeout=2", faults=faults)
    cluster.wait_until(lambda: all(map(failures_told_by, runs)))
    cluster.finish(runs)
    (told,), (told_too,) = map(failures_told_by, runs)
    assert told == told_too and re.match(r"rank 1 on \S+ hung at step 8", told)


@pytest.mark.soak
def test_a_frozen_worker_and_an_etcd_that_is_gone_for_good_end_in_an_exit_with_a_reason(cluster):
    runs = cluster.start_many(
        2, "2", "--hang-timeout=2", conf="join_timeout=8", faults=[Fault("step", 30, 1, "freeze")]
    )
    cluster.wait_for_training(runs)
    cluster.etcd.kill()
    for run in runs:
        run.finish(1)
        assert "giving up after 8 s" in run.output
        wait_for(lambda run=run: not run.processes())
    assert any("no rank has moved for 2 s" in run.output for run in runs)


def test_on_a_gpu_the_culprit_is_the_rank_that_has_begun_fewer_collectives():
    """There a rank waits at whatever line next needs a result."""
    stack = '  File "train.py", line {} in <module>\n'.format
    reports = [RankReport(rank, stack(rank), collectives={"0": 7 if rank == 2 else 8}) for rank in range(4)]
    assert blame([Hang("stuck", reports[:2]), Hang(None, reports[2:])]).rank == 2


def counting(job):
    before = sum(torch_private.collectives_begun().values())
    for _ in range(3):
        torch.distributed.all_reduce(torch.ones(1))
    return sum(torch_private.collectives_begun().values()) - before


def test_torch_counts_the_collectives_that_a_rank_has_begun(forked):
    assert forked.run(counting, ranks=2) == [3, 3]


def bad_phases(job):
    for arguments, message in [
        ({"name": "x" * 101}, "up to 100 characters"),
        ({"name": "upload", "timeout": "5m"}, "positive number of seconds"),
        ({"name": "upload", "may_block": True}, "needs a timeout"),
    ]:
        with pytest.raises(UsageError, match=message):
            job.phase(**arguments)


def test_a_phase_that_could_not_be_watched_is_refused(forked):
    forked.run(bad_phases)


def test_a_rank_that_is_past_its_phases_deadline_because_it_waits_is_not_the_culprit():
    waiting = RankReport(0, '  File "/x/torch/distributed/distributed_c10d.py", line 1 in all_reduce\n', overdue=True)
    assert blame([Hang("overdue", [waiting, RankReport(1, '  File "train.py", line 9 in validate\n')])]).rank == 1


def test_the_processes_are_searched_for_a_working_child_only_once_a_rank_has_been_still_for_a_while():
    now, limits = 0, Limits.of(300, None, None, None)
    rank_progress = RankProgress(lambda: now)
    rank_progress.attach(None, probed := ProbedProcess(os.getpid(), memfd.create("stacks"), lambda: None))
    rank_progress.hear(probed, ProbeState(has_stepped=True))
    moved = []
    for now in (1, 2, 20, 21):  # noqa: B007
        subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.1: pass"], check=True)
        rank_progress.look_at_children(os.getpid(), limits)
        moved.append(rank_progress.latest(limits)[0])
    assert moved == [0, 0, 0, 21]
