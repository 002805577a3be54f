"""Which run a command belongs to, and what a refused launch leaves behind."""

import json
import socket
from contextlib import chdir
from pathlib import Path

import pytest

from perdure.cli.default_run_dir import default_run_dir
from perdure.errors import UsageError
from perdure.faults import Fault
from perdure.run.directory import RunDir
from perdure.run.launch import Launch
from tests.support.launch import CLASSIFIER, PERDURE


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_ARRAY_TASK_ID", raising=False)
    Path("train.py").write_text("pass")
    Path("base.yaml").write_text("lr: 1")


def launch(*arguments):
    return Launch.describe("train.py", Path("train.py"), arguments)


def start(*arguments):
    path, advice = default_run_dir(launch(*arguments))
    RunDir(path, launch(*arguments)).close()
    return path, advice


def test_the_same_command_resumes_and_an_edited_one_says_how_to_continue_the_old(project, monkeypatch):
    words = "--config=base.yaml", "--out", "result.json"
    first, _ = start(*words)
    Path("result.json").write_text("the run's own output")
    assert start(*words) == (first, None)

    Path("base.yaml").write_text("lr: 2")
    second, advice = start(*words)
    assert f"base.yaml; --run-dir {first} continues" in advice
    Path("train.py").write_text("pass  # edited")
    third, advice = start(*words)
    assert "the text of train.py" in advice
    fourth, advice = start("--seed=2")
    assert "the arguments" in advice
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    assert len({first, second, third, fourth, start("--seed=2")[0]}) == 5


def test_a_named_directory_keeps_its_run_and_says_what_has_changed(project):
    first = RunDir(Path("run"), launch("base.yaml"))
    first.close()
    Path("base.yaml").write_text("lr: 2")
    second = RunDir(Path("run"), launch("base.yaml", "--more"))
    assert second.run_id == first.run_id
    assert second.notices == ["changed since the last start: the arguments (they were: base.yaml), base.yaml"]


@pytest.mark.parametrize("where", ["run", "."])
def test_fresh_moves_the_old_run_aside_and_deletes_nothing(project, where):
    old = RunDir(Path(where), launch())
    (old.path / "checkpoints").mkdir()
    ((old.path / "checkpoints") / "weights").write_text("precious")
    old.close()
    new = RunDir(Path(where), launch(), start_over=lambda label: None)
    assert new.run_id != old.run_id and not (new.path / "checkpoints").exists()
    assert [path.read_text() for path in new.path.glob("replaced/*/checkpoints/weights")] == ["precious"]
    assert Path("train.py").exists()


def test_files_that_change_under_a_running_job_are_named_at_a_restart_and_at_a_stop(host):
    script = """
        import os, sys, time, perdure
        job = perdure.init()
        for _ in job.steps(range(10), total=10**6):
            if job.step == 3 and not job.resumed:
                for name in sys.argv:
                    print("# changed", file=open(name, "a"), flush=True)
                os._exit(1)
            time.sleep(0.01)
    """
    host.write("train.py", script)
    host.write("results.yaml", "")
    run = host.launch(*PERDURE, "run", "--http-port=0", "--snapshot-every=1", "train.py", "results.yaml")
    run.wait_for_output("read again by new workers: the text of train.py, results.yaml")
    run.wait_for_output("resumed at step")
    run.process.terminate()
    (folder,) = host.folder.glob("perdure-runs/*")
    assert run.finish(143).output.endswith(f"results.yaml, it needs --run-dir {folder}\n")


def test_a_run_directory_from_the_future_is_refused(project):
    RunDir(Path("run"), launch()).close()
    Path("run/run.json").write_text(json.dumps({"format_version": 99, "shape": "unknown"}))
    with pytest.raises(UsageError, match="format version 99"):
        RunDir(Path("run"), launch())


def test_a_refused_launch_leaves_no_mark_though_its_checkpoint_holds_logged_values(host):
    script = """
        import os, sys, torch, perdure
        job = perdure.init()
        job.track(model=torch.nn.Linear(len(sys.argv), 1))
        for _ in job.steps(range(10)):
            job.log(loss=1)
            if job.step == 3:
                os._exit(1)
    """
    host.run("--max-restarts=0", host.write("train.py", script), ranks=1, code=1)
    before = host.stored()
    assert "does not fit" in host.run("train.py", "--wider", ranks=1, code=2).output
    assert host.stored() == before


@pytest.mark.soak
def test_each_refusal_is_one_line_and_exit_2_and_changes_nothing(host):
    def refusal(*words, **options):
        lines = host.run(*words, ranks=2, code=2, **options).output.splitlines()
        assert all(line.startswith("perdure: ") for line in lines)
        assert host.stored() == before
        return lines

    host.write("hold", "")
    holder = host.start("--checkpoint-every=3", CLASSIFIER, ranks=2, faults=[Fault("step", 4, do="pause")])
    holder.wait_for_output("checkpoint at step 3")
    holder.wait_for_file("fault-0")
    before = host.stored()
    (line,) = refusal("--fresh", CLASSIFIER)
    assert f"in use by another job (process {holder.process.pid} on" in line
    holder.kill()

    (line,) = refusal("--run-dir=hold/run", CLASSIFIER)
    assert "hold/run as the run directory: Not a directory" in line
    with socket.create_server(("127.0.0.1", 0)) as busy:
        (line,) = refusal(f"--http-port={busy.getsockname()[1]}", CLASSIFIER)
    assert "already in use" in line

    *_, line = refusal(CLASSIFIER, "--wider", env={"WIDTH": "40"})
    assert "model: body.0.weight was saved with shape (33, 16) and now has shape (40, 16)" in line
    assert host.events("Restarting") == []

    (manifest,) = host.run_dir.glob("checkpoints/*/manifest.json")
    manifest.write_text(json.dumps({"format_version": 99}))
    before = host.stored()
    (line,) = refusal(CLASSIFIER)
    assert "format version 99" in line


@pytest.mark.soak
def test_an_edit_continues_a_run_that_gave_up_but_not_one_that_finished(host):
    script = """
        import perdure
        for step in perdure.init().steps(total=6):
            assert step != 4
    """

    def launch_edited(text, code=0):
        return host.launch(*PERDURE, "run", "--http-port=0", host.write("train.py", text)).finish(code).output

    launch_edited(script, code=1)
    mended = launch_edited(script.replace("!= 4", "< 9"))
    assert "continuing the run that gave up, after the change to the text" in mended and "--fresh starts over" in mended
    assert "resumed at step" in mended and len(list(host.folder.glob("perdure-runs/*"))) == 1
    (folder,) = host.folder.glob("perdure-runs/*")
    edited = Launch.describe(str(path := host.write("train.py", "pass")), path, [])
    with chdir(host.folder):
        assert default_run_dir(edited)[0].name != folder.name
