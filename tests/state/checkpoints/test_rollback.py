"""Rolling back a run that has ended, with the command itself and scripts that run without a daemon."""

import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perdure
from perdure.cli import rollback
from perdure.errors import UsageError
from perdure.state.checkpoints.catalog import Catalog
from perdure.state.checkpoints.folders import open_folder
from perdure.state.checkpoints.lineage import Lineage
from perdure.state.snapshots.records import SnapshotId
from tests.engine.frameworks.test_frameworks import script
from tests.support.forked import point
from tests.support.launch import TESTS

EVERY_STEP = {"PERDURE_CHECKPOINT_EVERY": "1", "PERDURE_KEEP_LAST": "99"}


def counting(job, total, offset=0):
    seen = []
    job.track(seen=seen)
    for step in job.steps(total=total):
        point("step", step)
        seen.append(step + offset)
        job.log(value=step + offset)
        job.save(f"at{step + 1}")
    return seen


def roll_back(forked, capsys, *flags):
    assert rollback.main([str(forked.run_dir), *flags]) == 0
    return re.search(r"--to (\S+) undoes it|$", capsys.readouterr().out)[1]


def test_a_roll_back_is_undone_with_its_curve_and_its_skipped_batches(forked, capsys):
    forked.run(counting, total=6)
    first = roll_back(forked, capsys, "--to=2", "--skip-batches=2")
    assert forked.run(counting, total=8, offset=100) == [[0, 1, 104, 105, 106, 107]]
    second = roll_back(forked, capsys, "--to", first)
    assert forked.run(counting, total=7) == [[0, 1, 2, 3, 4, 5, 6]]
    assert list(forked.logged()["value"].values()) == [0, 1, 2, 3, 4, 5, 6]
    roll_back(forked, capsys, "--to", second)
    assert forked.run(counting, total=9) == [[0, 1, 104, 105, 106, 107, 8]]
    assert list(forked.logged()["value"].values()) == [0, 1, 104, 105, 106, 107, 8]
    roll_back(forked, capsys, "--to=at2")
    assert forked.run(counting, total=4) == [[0, 1, 2, 3]]


def test_a_damaged_target_and_a_folder_that_another_run_has_continued_are_refused(forked, capsys):
    forked.run(counting, total=3)
    next(forked.run_dir.glob("checkpoints/at1/rank-*")).write_text("cut")
    with pytest.raises(UsageError, match="is damaged"):
        roll_back(forked, capsys, "--to=1")
    forked.run(counting, total=4, run_dir="other", env={"PERDURE_CHECKPOINT_DIR": str(forked.run_dir / "checkpoints")})
    with pytest.raises(UsageError, match="has since been continued by the run in"):
        roll_back(forked, capsys, "--to=2")
    assert not (forked.run_dir / "rollbacks").exists()


@pytest.mark.parametrize("sample", ["format-1", "format-2"])
def test_a_stored_run_of_each_format_can_be_rolled_back_and_the_record_keeps_its_name(forked, capsys, sample):
    shutil.copytree(TESTS / "samples" / sample, forked.run_dir)
    roll_back(forked, capsys, "--to=9", "--skip-batches=2")
    assert (forked.run_dir / "checkpoints/.lineage/g1-from-step-000000009-g0-b12-rollback-skip-2").exists()
    catalog = Catalog(open_folder(forked.run_dir / "checkpoints"))
    assert catalog.history() == [SnapshotId(0, 12, 9)] and catalog.lineage.skipped_steps() == [(9, 11)]


def accumulating(job, steps):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    job.track(model=model, optimizer=optimizer)
    for micro_batches in job.accumulated_steps(perdure.Loader(torch.arange(24.0)[:, None], 4), 1, total=steps):
        optimizer.zero_grad()
        for x in micro_batches:
            job.backward(-model(x).mean())
        optimizer.step()
        job.save(f"at{job.step + 1}")
    return model.weight.item()


@pytest.mark.parametrize("exact", [False, True])
def test_all_micro_batches_of_a_skipped_batch_are_passed_over(forked, capsys, exact):
    forked.run(accumulating, steps=3, exact=exact)
    roll_back(forked, capsys, "--to=1", "--skip-batches=2")
    assert forked.run(accumulating, steps=5, exact=exact) == [1.5 + 13.5 + 17.5]


@pytest.mark.soak
@pytest.mark.parametrize(
    "options",
    [{"max_epochs": 2}, {"max_epochs": 2, "loader": "unsized"}, {"name": "train_gpt", "eval_strategy": "no"}],
    ids=["lightning", "unsized", "hf"],
)
def test_a_trainer_resumes_exactly_after_skipped_batches(forked, capsys, options):
    results = []
    for crash_at in (None, ("step", 5)):
        forked.run_dir = forked.folder / f"run-{bool(crash_at)}"
        clean = forked.run(script, run_dir=forked.run_dir, env=EVERY_STEP, **options)
        first = min(SnapshotId.parse(path.name) for path in forked.run_dir.glob("checkpoints/step-*")).step
        roll_back(forked, capsys, f"--to={first}", "--skip-batches=2")
        if crash_at:
            forked.run(script, run_dir=forked.run_dir, crash_at=crash_at, **options)
        results.append(forked.run(script, run_dir=forked.run_dir, **options))
    assert results[0] == results[1] != clean
    if "max_epochs" in options:
        assert len(forked.logged(forked.run_dir)["held_out"]) == 2  # it has validated after each epoch


class Names(set):
    """Enough of a folder for empty files."""

    names = set.copy

    def write(self, name, _):
        self.add(name)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 99), st.integers(0, 3), st.integers(0, 2)), max_size=12))
def test_the_kept_history_is_the_path_to_the_newest_state(generations):
    """Each generation resumes from a kept state or is rolled back to any, and then saves some more."""
    lineage, path = Lineage(Names()), [SnapshotId(0, 1, 1)]
    lineage.record(0, None)
    paths, skips, now = {path[0]: path}, {path[0]: []}, []
    for generation, (by_command, choice, saved, skip) in enumerate(generations, 1):
        if by_command:
            start = sorted(paths)[choice % len(paths)]
            lineage.record_rollback(generation, start, skip)
            now = [(start.step, start.step + skip)] * bool(skip) + skips[start]
        else:
            start = path[choice % len(path)]
        lineage.record(generation, start)
        path = paths[start]
        for step in range(start.step + 1, start.step + 1 + saved):
            path = [*path, id := SnapshotId(generation, step, step)]
            paths[id], skips[id] = path, now
        assert lineage.kept(sorted(paths)) == path and lineage.skipped_steps() == now
