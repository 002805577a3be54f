"""`perdure save`, `stop`, `rollback`, `exclude`, `logs` and `stacks`: on live jobs, ended ones and in a recovery."""

import json
import re
import signal
import socket

import psutil
import pytest

from perdure.run import commands
from perdure.run.directory import RunDir
from perdure.run.launch import Launch
from tests.scenarios.test_storm import assert_a_clean_runs_bits
from tests.support.cluster import Cluster
from tests.support.etcd import free_port
from tests.support.in_place import IN_PLACE
from tests.support.launch import EXPERIMENT, IMPORTS, PERDURE, SCRIPTS

WATCHED = SCRIPTS / "watched.py"
CONVNET = {"script": EXPERIMENT, "arguments": ["convnet"], "env": IMPORTS}
SKIPPING = """
    import os, time, perdure
    job = perdure.init()
    seen = []
    job.track(seen=seen)
    for step in job.steps(total=10**6):
        seen.append(step)
        job.log(value=step + int(os.environ.get("OFFSET", 0)))
        print("trained", step)
        time.sleep(0.02)
        if os.path.exists("enough"):
            job.stop()
    print("missed", sorted(set(range(job.step)) - set(seen)))
"""


def step_in(text):
    return int(re.search(r"step ([\d,]+)", text)[1].replace(",", ""))


def undo_in(text):
    return re.search(r"--to (\S+) undoes it", text)[1]


def label(run):
    return f"{socket.gethostname()}:{run.process.pid}"


def on_disk(host):
    """All that a refused command must leave alone."""
    names = [*host.run_dir.glob("checkpoints/.lineage/*"), *host.run_dir.glob("*/*metrics*")]
    return sorted(names), list(host.run_dir.glob("excluded/*")), host.stored()


def assert_wrong_commands_change_nothing(host):
    before = on_disk(host)
    for words, message in [
        (["rollback", "run", "--to=999999"], "no checkpoint of step 999,999; the nearest are of the steps"),
        (["rollback", "run", "--to=god"], "no checkpoint is named 'god'; did you mean good?"),
        (["rollback", "run", "--to=good", "--skip-batches=-1"], "is not a whole number"),
        (["save", "run", "../up"], "cannot name a checkpoint"),
        (["exclude", "run", "nobody"], "has had no host nobody"),
        (["exclude", "run", "nobody", "--undo"], "is not excluded"),
        (["logs", "run", "--rank=7"], "no output of (that|any) rank"),
    ]:
        assert re.fullmatch(f"perdure: .*{message}.*\n", host.command(*words, code=2))
    assert on_disk(host) == before


@pytest.mark.parametrize("words", ["save", "stop", "rollback --to=1", "exclude vm", "logs", "stacks", "status --web"])
def test_a_wrong_folder_is_refused_and_left_as_it_is(host, words):
    host.write("runs/first/run.json", "{}")
    command, *rest = words.split()
    assert "has no run.json; did you mean runs/first?" in host.command(command, "runs/frist", *rest, code=2)
    assert "it holds runs, such as runs/first" in host.command(command, "runs", *rest, code=2)
    assert [path.name for path in (host.folder / "runs").rglob("*")] == ["first", "run.json"]


def test_a_live_run_does_not_pass_for_an_ended_one_where_locks_hold_only_within_a_host(host, monkeypatch):
    RunDir(host.run_dir, Launch.describe("train.py", None, [])).close()
    monkeypatch.setattr(commands, "hold", lambda descriptor: None)
    inbox = commands.Inbox(host.run_dir, commands.Daemon("id", "far-away", 1, ""))
    list(inbox.take())
    assert "the run is not running" in host.command("stop", "run")  # as it does not answer, it was killed
    stopping = host.launch(*PERDURE, "stop", "run")
    stopping.wait_until(lambda: list(inbox.take()))
    assert "do not hold between hosts; give this command on far-away" in stopping.finish(1).output


@pytest.mark.parametrize("flags", [[], pytest.param([IN_PLACE, "--standby"], marks=pytest.mark.soak)], ids=str)
def test_a_run_that_is_saved_rolled_back_and_stopped_ends_with_a_clean_runs_bits(cluster, host, forked, flags):
    runs = cluster.start_many(2, "2", "--keep-last=1", *flags, **CONVNET)
    cluster.wait_for_training(runs)
    good = step_in(saved := host.command("save", "run", "good"))
    assert saved.endswith(f"as good, in {(host.run_dir / 'checkpoints' / 'good').resolve()}\n")
    assert host.command("checkpoints", "verify", "run/checkpoints/good").endswith(": good\n")
    assert_wrong_commands_change_nothing(host)
    assert "start a spare first" in host.command("exclude", "run", label(runs[0]), code=2)
    stacks = host.command("stacks", "run")
    assert re.findall(r"\d", "".join(re.findall(r"^ranks? (\S+) on", stacks, re.M))) in (["0", "1"], ["1", "0"])
    status = host.status()
    assert {each["pid"] for each in status["daemons"]} == {run.process.pid for run in runs}
    assert host.status(".")["run"]["daemons"] == status["daemons"] and label(runs[1]) in host.command("status", ".")

    later = step_in(host.command("save", "run"))
    back = host.command("rollback", "run", f"--to={good}")
    assert step_in(back) == good < later and {good, later} < set(host.checkpoint_steps())
    for run in runs:
        run.wait_for_output(f"resumed at step {good} from storage")
    undone = step_in(host.command("rollback", "run", "--to", undo_in(back)))
    assert undone > later
    cluster.wait_for_training(runs)

    last = step_in(stopped := host.command("stop", "run"))
    assert [run.process.wait(5) for run in runs] == [3, 3] and "is saved" in stopped and last > undone
    assert host.status().items() >= {"state": "stopped", "step": last, "failures": [], "daemons": []}.items()
    assert "the run is not running" in host.command("stop", "run")
    assert "has no daemon" in host.command("stacks", "run", code=1)
    assert f"step {last} is saved as last" in host.command("save", "run", "last")
    if flags:
        assert_wrong_commands_change_nothing(host)
    kept = host.checkpoint_steps()
    assert step_in(host.command("rollback", "run", "--to=good")) == host.status()["step"] == good

    again = host.start(*flags, "--keep-last=1", EXPERIMENT, "convnet", env=IMPORTS, ranks=2)
    again.wait_for_output(f"resuming the run {status['run_id']} from step {good} ")
    again.wait_until(lambda: again.progress()["step"] > good + 12)
    host.write("enough", "")
    again.finish()
    assert_a_clean_runs_bits(host, forked)
    assert set(kept) <= set(host.checkpoint_steps())


def test_skipped_batches_stay_skipped_through_a_failure_and_a_relaunch_and_the_old_curve_is_kept(host):
    script = host.write("train.py", SKIPPING)
    run = host.start(script, ranks=1)
    run.wait_for_output("trained 5\n")
    good = step_in(host.command("save", "run", "good"))
    following = host.launch(*PERDURE, "logs", "run", "--follow")
    run.wait_for_output(f"trained {good + 70}\n")
    assert "the next 40 batches are skipped" in host.command("rollback", "run", "--to=good", "--skip-batches=40")
    psutil.Process(run.events("GenerationStarted")[-1]["pids"][0]).kill()
    run.wait_for_output("--rank=0 --generation=1\n")
    following.wait_for_output("generation 2 <==\ntrained")  # a killed daemon loses the output that it has not written
    run.kill()  # before any checkpoint that is past the skipped batches
    assert re.search(r"generation 0 <==\n(trained \d+\n){70,}.*generation 1 <==\n", following.finish().output)
    assert host.command("logs", "run", "--rank=0", "--generation=1").endswith(
        "was killed by SIGKILL (out of memory?)\n"
    )

    run = host.start(script, ranks=1, env={"OFFSET": "1000"})
    run.wait_for_output(f"trained {good + 45}\n")
    host.write("enough", "")
    assert f"missed {list(range(good, good + 40))}" in run.finish().output
    values = host.logged()["value"]
    assert list(values)[: good + 1] == [*range(1, good + 1), good + 41] and values[good + 41] == good + 1040
    (earlier,) = host.run_dir.glob("rollbacks/*")
    assert {"step": good + 10, "value": good + 9} in map(json.loads, earlier.read_text().splitlines())


@pytest.mark.parametrize(
    "command",
    [
        "rollback run --to=good",
        *(pytest.param(it, marks=pytest.mark.soak) for it in ("save run mid", "stop run", "exclude run LAST")),
    ],
)
def test_a_command_that_comes_during_a_recovery_is_carried_out(cluster, host, command):
    runs = cluster.wait_for_training(cluster.start_many(2, "1:2"))
    good = step_in(host.command("save", "run", "good"))
    cluster.wait_for_training(runs)
    hold = host.write("hold-start", "")
    psutil.Process(runs[1].events("GenerationStarted")[-1]["pids"][0]).kill()
    for run, rank in zip(runs, "01", strict=True):
        run.wait_for_file(f"held-{rank}")
    assert host.status()["state"] == "recovering"
    assert re.search(r'tally.py", line \d+ in <module>', host.command("stacks", "run"))
    host.launch(*PERDURE, "logs", "run", "--rank=1", "--follow").wait_for_output("was killed by SIGKILL")
    assert "was killed by SIGKILL" in host.command("logs", "run", "--rank=1")
    if command.startswith(("save", "rollback")):
        assert "not done in 1 s, and the job is recovering" in host.command(*command.split(), "--timeout=1", code=1)
        assert list(host.run_dir.glob("checkpoints/.lineage/pinned-*")) == []

    asked = host.launch(*PERDURE, *command.replace("LAST", label(runs[1])).split())
    if command == "stop run":
        assert step_in(asked.finish().output) == host.checkpoint_steps()[-1] > good
        assert [run.process.wait(5) for run in runs] == [3, 3]
        return
    asked.wait_until(lambda: list(host.run_dir.glob("daemons/*/*.taken")))
    hold.unlink()
    step = step_in(asked.finish().output)
    assert step == good if command.startswith("rollback") else step > good
    cluster.wait_for_training(runs[:1] if command.startswith("exclude") else runs)
    cluster.finish(runs)


def test_an_excluded_host_is_drained_and_stays_out_until_that_is_undone(cluster, host):
    first, second = cluster.wait_for_training(cluster.start_many(2, "1:2"))
    assert "is drained and kept out" in host.command("exclude", "run", label(first))
    cluster.wait_for_training([second])
    assert "exclude --undo" in first.progress()["summary"] and host.status()["excluded"] == [label(first)]
    assert step_in(host.command("save", "run")) > 10  # whichever of the two is asked first
    host.command("exclude", "run", label(first), "--undo")
    cluster.wait_for_training([first, second])
    cluster.finish([first, second])
    assert cluster.steps_redone() == 0 and host.events("WorkerFailed") == []

    assert "kept out of its later launches" in host.command("exclude", "run", socket.gethostname())
    assert "this host is excluded" in host.run(WATCHED, code=2).output


@pytest.mark.soak
def test_a_host_that_is_excluded_by_name_does_not_join_when_it_is_started_again(cluster, host):
    named = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname bad && exec "$@"', "sh"]
    good, bad = cluster.start("1:2"), cluster.start("1:2", wrapper=named)
    cluster.wait_for_training([good, bad])
    host.command("exclude", "run", "bad")
    bad.kill()
    bad = cluster.start("1:2", wrapper=named)
    bad.wait_for_output("waiting outside the job")
    cluster.wait_for_training([good])
    cluster.finish([good, bad])
    assert cluster.place_of(bad) is None


@pytest.mark.soak
@pytest.mark.parametrize("asked", ["the nodes' directory", "the spare's directory"])
def test_a_stop_reaches_hosts_that_do_not_share_the_run_directory(cluster, host, minio, asked):
    flags = ["--checkpoint-dir=s3://bucket/run", "--rdzv-id=job"]
    runs = [cluster.start("2", *flags, f"--run-dir={name}", env=minio.env) for name in ("run", "other")]
    cluster.wait_for_training(runs)
    spare = cluster.start("2", *flags, "--run-dir=spare", env=minio.env)
    spare.wait_for_output("waiting as a spare")
    good = step_in(host.command("save", "other", "good"))
    assert step_in(host.command("rollback", "run", "--to=good")) == good
    cluster.wait_for_training(runs)
    assert all(json.loads(run.get("/status")[1])["curves"]["first_sample"] for run in runs)
    host.command("stop", "spare" if "spare" in asked else "run")
    assert [run.process.wait(60) for run in (*runs, spare)] == [3, 3, 3]
    assert minio.checkpoint_steps()[-1] == host.steps()[-1] + 1 and cluster.place_of(spare) is None
    assert [each["names"] for each in host.status(env=minio.env)["checkpoints"]].count(["good"]) == 1


@pytest.mark.soak
def test_a_job_can_be_saved_and_stopped_while_its_rendezvous_is_down(cluster, host):
    runs = cluster.wait_for_training(cluster.start_many(2, "2"))
    cluster.etcd.kill()
    for run in runs:
        run.wait_for_output("until it is back")
    host.command("save", "run", "good")
    assert "the rendezvous cannot be reached" in host.command("rollback", "run", "--to=good", code=1)
    host.command("stop", "run")
    assert [run.process.wait(5) for run in runs] == [3, 3] and host.checkpoint_steps()[-1] == host.steps()[-1] + 1


@pytest.mark.soak
def test_a_job_that_waits_for_a_host_can_be_saved_and_rolled_back(cluster, host):
    first, second = cluster.wait_for_training(cluster.start_many(2, "2"))
    good = step_in(host.command("save", "run", "good"))
    cluster.wait_for_training([first, second])
    second.process.terminate()
    second.finish(143)
    assert step_in(host.command("save", "run", "waiting")) == host.steps()[-1] + 1
    host.command("rollback", "run", "--to=good")
    third = cluster.start("2")
    first.wait_for_output(f"resumed at step {good} from storage")
    cluster.finish([first, third])


@pytest.mark.soak
def test_a_command_fails_clearly_if_a_daemon_is_frozen_or_the_job_is_killed_under_it(host):
    cluster = Cluster(host)
    cluster.rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}"]
    keeper = cluster.start("1:3", conf="is_host=1")
    cluster.wait_for_training([keeper])
    cluster.wait_for_training([keeper, other := cluster.start("1:3", conf="is_host=0")])
    other.signal_all(signal.SIGSTOP)
    assert f"no answer from {label(other)}" in host.command("stacks", "run", code=1)
    other.signal_all(signal.SIGCONT)
    cluster.wait_for_training([keeper, other])
    hold = host.write("hold-start", "")
    psutil.Process(other.events("GenerationStarted")[-1]["pids"][0]).kill()
    other.wait_for_file("held-1")
    saving = host.launch(*PERDURE, "save", "run", "late")
    saving.wait_until(lambda: list(host.run_dir.glob("daemons/*/*.taken")))
    for run in (keeper, other):
        run.kill()
    hold.unlink()
    assert "has ended before it could save" in saving.finish(1).output


@pytest.mark.soak
def test_a_save_and_a_stop_fail_clearly_while_the_storage_does(host, minio):
    run = host.start("--checkpoint-dir=s3://bucket/run", WATCHED, ranks=1, env=minio.env)
    run.wait_until(lambda: run.progress()["step"] > 40)
    host.command("save", "run")
    minio.kill()
    assert "cannot write the checkpoint" in host.command("save", "run", code=1)
    assert "is not saved" in host.command("stop", "run", code=1)
    run.finish(3)


@pytest.mark.soak
def test_a_script_without_perdure_can_be_stopped_but_not_saved(host):
    script = """
        import time, torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        while True:
            optimizer.step()
            time.sleep(0.01)
    """
    run = host.start(host.write("plain.py", script), ranks=2)
    run.wait_for_output("has not called perdure.init")
    assert "does not call perdure.init" in host.command("save", "run", code=2)
    assert "plain.py" in host.command("stacks", "run")
    host.command("stop", "run")
    run.finish(3)
