"""After any number of restarts a logger has one run, with one value a step. None can stop training."""

import json
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perdure
from perdure.engine.logs.metrics_file import MetricsFile
from perdure.faults import Fault
from tests.support import readers
from tests.support.forked import point
from tests.support.launch import wait_for

SCRIPT = """
    import json, os, time, perdure

    class Mock(perdure.Logger):
        def open(self, run_id, run_dir, step):
            print("opened", run_id, "at", step)
            rows = [json.loads(line) for line in open("mock")] if os.path.exists("mock") else []
            self.client = open("mock", "w", buffering=1)
            self.write(rows := [row for row in rows if row[0] <= step])
            return rows[-1][0] if rows else -1

        def write(self, rows):
            self.client.writelines(json.dumps(row) + "\\n" for row in rows)

        def close(self):
            self.client.close()

    def has_step_30():
        return "[30, {" in open("mock").read() and int(next(job.run_dir.glob("*/.last-step-*")).read_text()) >= 30

    job = perdure.init()
    perdure.engine.logs.metric_buffer._MAX_PENDING_STEPS = 4
    begun = job.step
    for logger in (Mock(), tensorboard := perdure.TensorBoard(), wandb := perdure.WandB(project="test")):
        job.log_to(logger).use(lambda client: None)
    for epoch in job.epochs(1):
        for _ in job.steps(range(60)):
            job.log(loss=job.step + job.rank, attempt=int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
            if job.step % 5 == 4:
                tensorboard.use(lambda writer: (writer.add_scalar("direct", 1, job.step + 1), writer.flush()))
                wandb.attach(note=job.step)
            # Steps that are about to be lost reach the loggers first.
            while job.rank == 0 and job.step == 44 and not begun and not has_step_30():
                time.sleep(0.01)
        job.log(accuracy=epoch)
    job.log(final=1)
"""


def test_curves_do_not_double_back_and_have_no_gaps(host):
    host.write("train.py", SCRIPT)
    faults = [Fault("before step", 45, 0), Fault("after step", 52, 1)]
    run = host.run("--snapshot-every=25", "train.py", ranks=2, faults=faults)
    run_id = json.loads((host.run_dir / "run.json").read_text())["run_id"]
    assert all(f"opened {run_id} at {step}\n" in run.output for step in (-1, 25, 50))

    attempts = [(step, 0 if step <= 25 else 1 if step <= 50 else 2) for step in range(1, 61)]
    expected = {"loss": [(step + 1, step + 0.5) for step in range(60)], "attempt": attempts}
    mock = [json.loads(line) for line in (host.folder / "mock").read_text().splitlines()]
    for name, points in (expected | {"accuracy": [(60, 0)], "final": [(60, 1)]}).items():
        assert list(host.logged()[name].items()) == points
        assert [(step, values[name]) for step, values in mock if name in values] == points
        assert readers.tensorboard_points(host.run_dir / "tensorboard", name) == points
        assert readers.wandb_points(host.run_dir, name) == points
    assert readers.tensorboard_points(host.run_dir / "tensorboard", "direct") == [(s, 1) for s in range(5, 61, 5)]
    assert readers.wandb_points(host.run_dir, "note") == [(55, 54), (60, 59)]
    assert {record.run.run_id for record in readers.wandb_records(host.run_dir)} == {"", run_id}


class SharedRun:
    """An offline run that acts as one in shared mode, which needs W&B's server. `summary` is what that would resume."""

    settings = SimpleNamespace(mode="shared")

    def __init__(self, run, summary):
        self._run = run
        run.summary.update(summary)

    def __getattr__(self, name):
        assert name != "step", "shared mode cannot read the step"
        return getattr(self._run, name)

    def log(self, data, step=None, commit=None):
        self._run.log(data, commit=commit)


def logging_to_a_shared_run(job, summary):
    import wandb

    init = wandb.init
    wandb.init = lambda **options: SharedRun(init(**options | {"mode": "offline"}), summary)
    logger = job.log_to(perdure.WandB(mode="shared"))
    for _ in job.steps(range(10)):
        if job.step % 2:
            job.log(loss=job.step)
        if job.step in (0, 4, 7):
            logger.attach(note=job.step)


@pytest.mark.parametrize("held", [pytest.param(None, marks=pytest.mark.soak), 4])
def test_a_shared_wandb_run_gets_the_jobs_steps_as_values_and_none_twice(forked, held):
    forked.run(logging_to_a_shared_run, summary={"perdure/step": held} if held else {})
    assert "failed" not in forked.output
    rows = [row for _, row in readers.wandb_history(forked.run_dir)]
    for name, steps in {"loss": (2, 4, 6, 8, 10), "note": (1, 5, 8)}.items():
        points = [(row["perdure/step"], row[name]) for row in rows if name in row]
        assert points == [(step, step - 1) for step in steps if step > (held or 0)]
    axes = {record.metric.name: record.metric.step_metric for record in readers.wandb_records(forked.run_dir)}
    assert axes["loss"] == axes["note"] == "perdure/step"


class Troubled(perdure.Logger):
    """It has step 3 already, as a service that cannot go back might."""

    def __init__(self, trouble):
        self.trouble, self.steps = trouble, []

    def open(self, run_id, run_dir, step):
        if self.trouble == "open":
            raise ConnectionError("no route")
        return 3

    def write(self, rows):
        if self.trouble == "hang":
            threading.Event().wait()
        if self.trouble == "write":
            self.trouble = None
            raise OSError("quota")
        self.steps += [step for step, _ in rows]

    def close(self):
        pass


def logging_through_trouble(job):
    perdure.engine.logs.logger._RETRY_PAUSE = 0.01
    perdure.engine.logs.metric_buffer._CLOSE_TIMEOUT = 0.1
    loggers = [job.log_to(Troubled(trouble)) for trouble in ("open", "hang", "write", None)]
    loggers[-1].use(lambda client: 1 / 0)
    for _ in job.steps(range(8)):
        job.log(loss=1)
    wait_for(lambda: all(7 in logger.steps for logger in loggers[2:]))
    return [logger.steps.copy() for logger in loggers]


def test_a_logger_that_fails_or_hangs_holds_up_neither_training_nor_the_others_and_catches_up(forked):
    assert forked.run(logging_through_trouble) == [[[], [], [4, 5, 6, 7], [4, 5, 6, 7]]]
    for error in ("ConnectionError: no route", "OSError: quota", "ZeroDivisionError"):
        assert forked.output.count(f"the logger Troubled failed, and training goes on: {error}") == 1


def logging_unusual_values(job):
    for _ in job.steps(range(4)):
        point(job.step)
        job.log(step=7, **{'a "b"\n': float("inf")})


def test_values_that_could_not_be_written_wait_in_the_checkpoint(forked):
    (forked.run_dir / "metrics.jsonl").mkdir(parents=True)
    forked.run(logging_unusual_values, crash_at=(3,))
    assert "metrics.jsonl, and training goes on: Is a directory" in forked.output
    (forked.run_dir / "metrics.jsonl").rmdir()
    forked.run(logging_unusual_values)
    assert forked.logged() == {"logged_step": dict.fromkeys(range(1, 5), 7), 'a "b"\n': dict.fromkeys(range(1, 5))}


def test_a_run_that_starts_from_nothing_keeps_the_old_values_aside(forked):
    forked.run_dir.mkdir()
    (forked.run_dir / "metrics.jsonl").write_text(old := '{"step":900,"loss":1}\n')
    forked.run(logging_unusual_values)
    assert [path.read_text() for path in forked.run_dir.glob("metrics.before-*.jsonl")] == [old]
    assert "loss" not in forked.logged()


@given(st.sets(st.integers(0, 30)), st.integers(-1, 31), st.sampled_from([b"", b'{"step":1', b'{"step":1}', b"\0\0\n"]))
def test_the_file_goes_back_to_any_step_whatever_a_crash_left_at_its_end(tmp_path_factory, steps, standing, torn):
    path = tmp_path_factory.mktemp("metrics") / "metrics.jsonl"
    lines = {step: b'{"step":%d,"x":%d}\n' % (step, 10**step % 10**9) for step in sorted(steps)}
    path.write_bytes(b"".join(lines.values()) + torn)
    metrics_file = MetricsFile(path, standing, [], pytest.fail)
    metrics_file.add({40: {"x": 0.5}}, final=40)
    metrics_file.close(60)
    assert path.read_bytes() == b"".join(lines[s] for s in lines if s <= standing) + b'{"step":40,"x":0.5}\n'
    followed = [step for rows in metrics_file.follow(after=10) for step, _ in rows]
    assert followed == [*(step for step in lines if 10 < step <= standing), 40]
