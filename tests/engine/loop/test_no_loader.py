"""Loops with no loader: `job.steps(total=N)` and `job.steps(range(n))`."""

import weakref

import pytest
import torch
from tqdm import tqdm

from perdure.errors import UsageError
from perdure.faults import Fault
from tests.support.forked import point
from tests.support.launch import IMPORTS, PERDURE
from tests.support.own_batches import prefetching, rollouts, unported

FORMS = {
    "total": lambda job, n: job.steps(total=n),
    "range": lambda job, n: job.steps(range(n)),
    "progress bar": lambda job, n: job.steps(tqdm(range(n))),
    "from the step": lambda job, n: job.steps(range(job.step, n)),
}


def drawing(job, n, form="total"):
    kept = job.keep(drawn=[], ahead=None)
    kept.ahead = torch.rand(())
    for step in FORMS[form](job, n):
        kept.drawn.append((step, kept.ahead.item()))
        kept.ahead = torch.rand(())
        point(step)
    return kept.drawn


@pytest.mark.parametrize("form", ["total", "range", "progress bar"])
def test_the_end_can_be_raised_after_a_crash_and_after_finishing(forked, form):
    forked.run(drawing, n=3, form=form, crash_at=(2,))
    forked.run(drawing, n=4, form=form)
    forked.run(drawing, n=6, form=form, crash_at=(4,))
    [drawn] = forked.run(drawing, n=6, form=form)
    assert [step for step, _ in drawn] == list(range(6))
    assert [drawn] == forked.run(drawing, n=6, run_dir="clean") == forked.run(drawing, n=5, form=form)


@pytest.mark.parametrize("crash_at", [(2,), None])
def test_a_range_that_skips_the_finished_steps_itself_is_refused(forked, crash_at):
    forked.run(drawing, n=4, form="from the step", crash_at=crash_at)
    with pytest.raises(UsageError, match="change only the range's end"):
        forked.run(drawing, n=6, form="from the step")


@pytest.mark.parametrize(
    ("script", "ranks"), [(prefetching, 1), (rollouts, 1), pytest.param(prefetching, 3, marks=pytest.mark.soak)]
)
def test_a_script_with_its_own_data_resumes_with_the_unported_scripts_bits(forked, script, ranks):
    assert forked.assert_exact(script, ranks=ranks) == forked.run(unported, run_dir=None, ranks=ranks, original=script)


@pytest.mark.parametrize("form", ["total", pytest.param("range", marks=pytest.mark.soak)])
def test_the_number_of_ranks_can_change(forked, form):
    [before] = forked.run(drawing, n=4, form=form, run_dir="clean")
    forked.run(drawing, n=4, form=form, crash_at=(2,))
    first, added = forked.run(drawing, n=4, form=form, ranks=2)
    assert first == before and added[:3] == first[:3] and added[3] != first[3]
    [alone] = forked.run(drawing, n=5, form=form)
    assert [step for step, _ in alone] == list(range(5))


def in_epochs(job):
    kept = job.keep(drawn=[])
    for epoch in job.epochs(2):
        for step in job.steps(total=2):
            kept.drawn.append((epoch, step))
            point(epoch, step)
    return kept.drawn


def test_inside_epochs_the_total_counts_the_steps_of_each(forked):
    assert forked.assert_exact(in_epochs) == [[(0, 0), (0, 1), (1, 0), (1, 1)]]


def misusing(job):
    kept = job.keep(best=None)
    for name, value, message in [
        ("bset", 1.0, "job.keep was given only best"),
        ("best", torch.nn.Linear(1, 1), "is for plain values"),
        ("best", lambda: 0, "kept.best"),
    ]:
        with pytest.raises(UsageError, match=message):
            setattr(kept, name, value)
    with pytest.raises(UsageError, match="needs a loader, or total="):
        job.steps()
    return kept.best


def test_keep_refuses_a_misspelt_name_and_a_value_that_it_cannot_save(forked):
    assert forked.run(misusing) == [None]


def replacing(job):
    references = []
    for _ in job.steps(total=3):
        activations = torch.zeros(3)
        references.append(weakref.ref(activations))
    return [reference() is not None for reference in references]


def test_no_variable_of_an_earlier_step_is_kept_alive(forked):
    assert forked.run(replacing) == [[False, False, True]]


SCRIPT = """
    import sys, torch, torch.distributed as dist, perdure
    from pathlib import Path
    from perdure.faults import point
    from tests.support import own_batches

    own_batches.point = lambda step, micro_step: point(f"micro-step {micro_step}", step)
    job = perdure.init() if sys.argv[2] == "ported" else dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    result = getattr(own_batches, sys.argv[1])(job, total=6)
    Path(f"{sys.argv[2]}-{dist.get_rank()}").write_text(repr(result))
"""


@pytest.mark.soak
@pytest.mark.parametrize("script", ["reading", "prefetching"])
def test_ranks_killed_under_the_daemon_end_with_the_unported_scripts_bits(host, script):
    path = host.write("train.py", SCRIPT)
    kills = [Fault("before step", 1), Fault("before step", 2, rank=1), Fault("micro-step 0", 5)]
    assert "after 3 restarts" in host.run(path, script, "ported", ranks=2, env=IMPORTS, faults=kills).output
    host.run_unported(path, script, "unported", env=IMPORTS)
    for rank in range(2):
        assert (host.folder / f"ported-{rank}").read_text() == (host.folder / f"unported-{rank}").read_text()


@pytest.mark.soak
@pytest.mark.parametrize("script", ["reading", "prefetching", "rollouts"])
def test_the_drill_passes(host, script):
    path = host.write("train.py", SCRIPT)
    host.launch(*PERDURE, "drill", "--nproc-per-node=2", path, script, "ported", env=IMPORTS).finish()
