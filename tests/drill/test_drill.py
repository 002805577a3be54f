import re

import pytest

from perdure import events
from perdure.drill import schedule
from perdure.drill.recoveries import Recovery, recoveries_in
from perdure.ipc.traces import Place
from tests.support.launch import CLASSIFIER, EXPERIMENT, IMPORTS, PERDURE, SCRIPTS

SCRIPT = """
    import os, random, time, torch, perdure

    job = perdure.init()
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    noise = {noise}
    job.track(model=model, optimizer=optimizer)
    for x in job.steps([torch.ones(2)] * 4, total=10**9):
        optimizer.zero_grad()
        job.backward(model(x * noise.random()).square().sum())
        optimizer.step()
        job.log(now=time.time())
"""

WARM_UP = """
    import torch, perdure

    job = perdure.init()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), static_graph={static_graph})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    job.track(model=model, optimizer=optimizer)
    count = first = job.step  # which is right after a restart
    for x in job.steps([torch.ones(2) + job.rank] * 12):
        optimizer.zero_grad()
        count += 1
        job.backward(loss := model(x).square().sum() * {warm_up} / 100)
        optimizer.step()
        job.log(loss=loss)
"""
IN_PLACE = "--recovery=in-place", "--nproc-per-node=2"


def drill(host, *words, code, env=None):
    return host.launch(*PERDURE, "drill", *words, env=env).finish(code).output


def test_a_script_that_resumes_exactly_passes_and_no_real_run_is_touched(host):
    host.write("job.yaml", "nproc-per-node: 3\nrun-dir: real\ncheckpoint-dir: real-checkpoints\n")
    output = drill(host, "--config=job.yaml", CLASSIFIER, code=0)
    assert int(re.search(r"PASSED: through (\d+) faults", output)[1]) >= 8
    assert re.search(r"[\d.]+ s from start to perdure.init, and [\d.]+ s from there to the first step", output)
    assert not list(host.folder.glob("real*")) and not (host.folder / "perdure-runs").exists()


def test_untracked_state_is_named(host):
    host.write("train.py", SCRIPT.format(noise="random.Random(0)"))
    output = drill(host, "--steps=8", "train.py", code=1)
    assert re.search(r"does not resume exactly. The runs first differ in step 1, on rank 0: model/weight", output)
    assert (
        "not given to job.track: noise (Random)" in output and "differ between clean runs too: the logged now" in output
    )


@pytest.mark.soak
def test_a_script_that_is_not_deterministic_is_told_from_one_that_does_not_resume(host):
    host.write("train.py", SCRIPT.format(noise="random.SystemRandom()"))
    output = drill(host, "--steps=8", "train.py", code=1)
    assert "not deterministic, even with no fault. Two clean runs first differ in step 0" in output
    assert "does not resume" not in output


@pytest.mark.soak
def test_a_model_that_is_not_tracked_does_not_pass(host):
    host.write(
        "train.py",
        SCRIPT.format(noise="random.seed(0) or random").replace("job.track(model=model, optimizer=optimizer)", ""),
    )
    output = drill(host, "--steps=4", "train.py", code=1)
    assert re.search(r"does not resume exactly.* the untracked model", output)


@pytest.mark.soak
def test_an_exact_script_comes_through_resizes(host):
    output = drill(host, "--resize", "--steps=16", "--nproc-per-node=3", EXPERIMENT, "convnet", code=0, env=IMPORTS)
    assert re.findall(r"with (\d) rank", output) == ["2", "1", "3"]
    assert "PASSED: through 4 faults and 3 resizes" in output


@pytest.mark.soak
def test_a_script_that_is_not_exact_is_told_so_at_its_first_resize(host):
    words = "--resize", "--steps=16", "--nproc-per-node=2", EXPERIMENT, "convnet"
    output = drill(host, *words, code=1, env=IMPORTS | {"INEXACT": "1"})
    first_stop = int(re.search(r"as step (\d+) begins, with 1 rank", output)[1])
    assert f"first differ in step {first_stop + 1}," in output and "does not call perdure.init(exact=True)" in output


@pytest.mark.soak
def test_a_variable_that_lives_on_in_the_survivors_is_named(host):
    host.write("train.py", WARM_UP.format(warm_up="count", static_graph=False))
    output = drill(host, *IN_PLACE, "train.py", code=1)
    named = re.search(
        r"does not recover in place exactly.*\n.*not tracked: count \((\d+) on rank 1, not (\d+)\)\. ", output
    )
    assert int(named[1]) == int(named[2]) + 1


@pytest.mark.soak
def test_a_variable_that_lives_on_and_changes_nothing_passes(host):
    host.write("train.py", WARM_UP.format(warm_up="job.step", static_graph=False))
    host.write("job.yaml", "nproc-per-node: 3\nrecovery: in-place\nstandby: true\n")
    output = drill(host, "--config=job.yaml", "train.py", code=0)
    assert "recovered in place from 3 of 3 failures" in output
    assert "(out of memory?): every worker restarted, since" in output  # for the kill in a restore


@pytest.mark.soak
def test_a_script_whose_every_recovery_falls_back_does_not_pass(host):
    host.write("train.py", WARM_UP.format(warm_up="count", static_graph=True))
    output = drill(host, *IN_PLACE, "train.py", code=1)
    assert (
        len(re.findall(r"at step \d+.*: every worker restarted, since rank . uses DDP with static_graph", output)) == 3
    )
    assert "FAILED: no recovery was in place" in output


@pytest.mark.soak
@pytest.mark.parametrize("steps", [[], ["--steps=17"]])
def test_an_exact_script_passes_although_ranks_are_absent(host, steps):
    run = host.launch(*PERDURE, "drill", *IN_PLACE, "--nproc-per-node=3", *steps, SCRIPTS / "exact.py")
    run.wait_for_output("now with faults that restart")  # a wait is sized for fewer jobs than this drill runs
    output = run.finish().output
    assert re.search(r"PASSED.*; (\d) of the first \1 were recovered in place", output)


@pytest.mark.soak
def test_an_exact_script_that_counts_its_own_micro_batches_does_not_pass(host):
    env = {"IN_STEP": "optimizer.param_groups[0]['computed'] = len(micro_batches)"}
    output = drill(host, *IN_PLACE, SCRIPTS / "exact.py", code=1, env=env)
    assert "a survivor computes an absent rank's too" in output


def test_a_restart_when_absent_ranks_should_join_counts_against_their_failures():
    def fails(rank):
        return events.WorkerFailed(rank, "host", "signal", f"rank {rank} died; 2 others lost it", "")

    resumed = events.Resumed(1, "memory", 0.1)
    journal = [fails(0), resumed, fails(1), events.AbsentChanged([1]), resumed]
    journal += [events.AbsentChanged([]), events.FellBack("it cannot"), resumed]
    assert recoveries_in(journal) == [Recovery("rank 0 died"), Recovery("rank 1 died", "it cannot")]


def test_the_seed_chooses_the_faults():
    places = [Place(step, "step", "train", 0) for step in range(1, 50)]
    assert (
        schedule.choose(places, 4, seed=1) == schedule.choose(places, 4, seed=1) != schedule.choose(places, 4, seed=2)
    )
