"""The examples learn through a fault, and show none of the troubles that scripts of their kinds are known for."""

import itertools
import os
import re
import sys

import msgspec
import pytest

from perdure.drill.comparison import differences
from perdure.faults import Fault
from perdure.ipc.traces import Request, Trace
from perdure.ipc.variables import TRACE_VARIABLE
from perdure.state.checkpoints import locations
from perdure.state.restore import flat_view
from perdure.state.snapshots.records import Start
from tests.support import readers
from tests.support.launch import PERDURE, TESTS

NAMES = ["segmentation", "multi_optimizer", "sequence_regression", "lightning_hydra", "video_language"]


def script(name):
    return TESTS.parent / "examples" / name / "train.py"


def start(host, name, *flags, faults=()):
    """Steps are traced as in a drill. With a snapshot every fifth, a fault has some of them trained twice."""
    env = {TRACE_VARIABLE: msgspec.json.encode(Request(str(host.folder), None, False)).decode()}
    return host.start("--snapshot-every=5", *flags, script(name), faults=faults, env=env)


def assert_resumed_whole_on_fresh_data(host):
    traces = Trace.all_in(host.folder)
    (restart,) = host.events("Restarting")
    assert restart["step"] > 0 and restart["steps_redone"] > 0
    assert not [found for found in differences(traces, traces) if found.state or found.batch]
    batches = {
        (t.header.rank, record.place.step): record.batch for t in traces for record in t.records() if record.batch
    }
    assert len(set(batches.values())) == len(batches) > 200  # no rank or epoch repeats another's
    assert len(list(host.run_dir.glob("launches/*"))) == 1


def named(host, name):
    return int((host.run_dir / "checkpoints" / name).resolve().name.split("-")[1])


@pytest.mark.soak
def test_segmentation_gets_over_a_frozen_rank(host):
    start(host, "segmentation", "--hang-timeout=6", faults=[Fault("after step", 43, 2, "freeze")]).finish()
    assert [(failure["rank"], failure["cause"]) for failure in host.events("WorkerFailed")] == [(2, "hang")]
    assert_resumed_whole_on_fresh_data(host)

    logged = host.logged()
    schedule = {step + 1: 0.02 * min(1, (step + 1) / 20) * (1 - step / 160) ** 0.9 for step in range(160)}
    assert logged["learning_rate"] == schedule  # over two ends of an epoch
    assert max(logged["validation_iou"].values()) > 2 / 11  # calling all of it background gets under 1/11
    assert named(host, "best") == max(logged["validation_iou"], key=logged["validation_iou"].get)
    assert readers.wandb_points(host.run_dir, "loss") == list(logged["loss"].items())
    assert any(name.startswith("gradients/") for _, row in readers.wandb_history(host.run_dir) for name in row)
    assert [record.alert.title for record in readers.wandb_records(host.run_dir) if record.HasField("alert")]
    copies = {path.name for path in host.run_dir.glob("launches/*/**/*.*")}
    assert copies == {"command.sh", "config.yaml", "model.py", "train.py"}


def test_multi_optimizer(host):
    notes = host.write("run/notes.txt", "mine")
    start(host, "multi_optimizer", faults=[Fault("after step", 93, 1)]).finish()
    assert_resumed_whole_on_fresh_data(host)
    assert notes.exists()
    accuracy = readers.tensorboard_points(host.run_dir / "tensorboard", "validation/accuracy")
    assert [step for step, _ in accuracy] == [40, 80, 120, 160, 200] and accuracy[-1][1] > 0.8
    images = readers.tensorboard_events(host.run_dir / "tensorboard").Images("reconstructions")
    assert {image.step for image in images} >= {40, 120, 160, 200}  # the one at 80 may not have reached the disk
    assert [named(host, name) for name in ("after-3-epochs", "after-100-steps", "current", "final")] == [
        72,
        100,
        200,
        200,
    ]
    written = [event["path"] for event in host.events("CheckpointWritten") if "current" in event["names"]]
    assert len(set(written)) == 5  # none was overwritten in place


@pytest.mark.soak
def test_sequence_regression(host):
    run = start(host, "sequence_regression", faults=[Fault("after step", 43, 0)]).finish()
    assert_resumed_whole_on_fresh_data(host)
    ((error, constant),) = re.findall(r"squared error (\S+), against (\S+)", run.output)
    assert float(error) < 0.7 * float(constant)
    rates = [rate for rate, _ in itertools.groupby(host.logged()["lr"].values())]
    assert rates == pytest.approx([0.01 * 0.7**epoch for epoch in range(4)]) and "Warning" not in run.output
    assert len(host.logged()["epoch/loss"]) == 4
    last = [list(trace.records())[-2] for trace in Trace.all_in(host.folder) if trace.header.generation]
    assert len({record.logged["validation/loss"] for record in last}) == 1 < len(last)  # no rank has one of its own


@pytest.mark.soak
def test_lightning_hydra(host):
    run = start(host, "lightning_hydra", faults=[Fault("after step", 33, 2)]).finish()
    assert_resumed_whole_on_fresh_data(host)
    assert "global batch 50, up to 17 per rank" in run.output and "resumed at step 30 from memory" in run.output
    logged = host.logged()
    assert logged["accuracy"][125] > 0.9 and list(logged["loss_step"]) == list(range(1, 141))
    assert readers.wandb_points(host.run_dir, "lr-AdamW") == list(logged["lr-AdamW"].items())
    pictured = [step for step, row in readers.wandb_history(host.run_dir) if any("guesses" in key for key in row)]
    assert {event["total_steps"] for event in host.events("Progressed")} - {None} == {140}  # its max_steps
    assert pictured == [50, 75, 100, 125]  # the one at 25 went with the first start's folder
    assert list(host.folder.rglob("overrides.yaml")) == [host.run_dir / "hydra/.hydra/overrides.yaml"]


@pytest.mark.soak
def test_video_language(host):
    start(host, "video_language", faults=[Fault("after step", 83, 0)]).finish()
    assert_resumed_whole_on_fresh_data(host)
    logged = host.logged()
    steps = list(logged["recall"])
    assert logged["recall"][0] < 0.4 and logged["recall"][named(host, "best")] > 0.9
    assert steps.index(named(host, "best")) == len(steps) - 3 and named(host, "latest") == steps[-1] < 30 * 16
    assert all(len(logged[f"seconds/{part}"]) == len(steps) - 1 for part in ("data", "prepare", "forward", "backward"))
    assert "stopped after" in (host.run_dir / "train.log").read_text()
    best = locations.resolve(Start(os.fsencode(host.run_dir / "checkpoints" / "best")), print)
    tracked = flat_view.tracked_objects(best.source)
    assert tracked["options"]["patience"] == 2 and "see.0.weight" in tracked["model"]


def test_the_diff_in_the_manual_is_short_changes_no_result_and_survives_a_kill(host):
    diff = re.search(r"```diff\n(.*?)```", (TESTS.parent / "docs/moving-over.md").read_text(), re.DOTALL)[1]
    lines = diff.splitlines()
    assert sum(line.startswith(("+", "-")) for line in lines) <= 10
    for name, other in (("before.py", "+"), ("after.py", "-")):
        host.write(name, "\n".join(line[1:] for line in lines if not line.startswith(other)))
    host.run_unported("before.py")
    before = (host.folder / "weights.pt").read_bytes()
    (host.folder / "weights.pt").unlink()
    assert "resumed at step 11" in host.run("after.py", ranks=2, faults=[Fault("after step", 11, 1)]).output
    assert (host.folder / "weights.pt").read_bytes() == before


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", NAMES)
def test_each_passes_the_drill(host, name):
    drill = host.launch(*PERDURE, "drill", "--nproc-per-node=3", script(name))
    assert drill.process.wait() == 0 and "PASSED" in drill.output, drill.output


@pytest.mark.soak
@pytest.mark.parametrize("name", NAMES)
def test_each_runs_under_plain_python(host, name):
    assert "nothing is saved" in host.launch(sys.executable, script(name)).finish().output


@pytest.mark.soak
@pytest.mark.parametrize(("weights_only", "first_step"), [(False, 26), (True, 1)])
def test_lightning_hydra_starts_from_a_checkpoint_of_lightnings(host, weights_only, first_step):
    host.run("--run-dir=first", script("lightning_hydra"), "trainer.max_epochs=1", ranks=1)
    (path,) = host.folder.glob("first/**/*.ckpt")
    overrides = [f"start_from='{path}'", f"weights_only={weights_only}", "trainer.max_epochs=2"]
    host.run(script("lightning_hydra"), *overrides, ranks=1)
    losses = host.logged()["loss_step"]
    assert list(losses) == list(range(first_step, 51)) and losses[first_step] < 1.5  # from nothing it is 2.3


@pytest.mark.soak
def test_a_trial_of_a_sweep_resumes_itself_and_never_another(host):
    def sweep(rates, *flags, **options):
        words = ["--multirun", f"learning_rate={rates}", "trainer.max_epochs=1", "trainer.profiler=null"]
        run = host.run(*flags, script("lightning_hydra"), *words, ranks=2, **options)
        return run, re.findall(r"accuracy (\S+) after 25 steps", run.output)

    _, clean = sweep("0.0001,0.01", "--run-dir=clean")
    assert len(set(clean)) == 2
    faults = [Fault("after step", 7, 1, "raise"), Fault("after step", 33, 1)]
    run, finished = sweep("0.0001,0.01", "--max-restarts=1", faults=faults, code=1)
    assert finished == clean[:1] and "resumed at step 7" in run.output
    assert "but the script begins" in sweep("0.0001,0.02", code=2)[0].output
    run, resumed = sweep("0.0001,0.01")
    assert resumed == clean and "resumed at step 33" in run.output
    assert sorted(path.name for path in (host.run_dir / "hydra").iterdir()) == ["0", "1", "multirun.yaml"]
