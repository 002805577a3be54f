"""The status page in a real browser, `perdure status`, and requests and texts that mean harm or are just wrong."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import msgspec
import pytest
from playwright.sync_api import expect

from perdure import events
from perdure.cli import status
from perdure.errors import UsageError
from perdure.monitoring import journal
from perdure.monitoring.clock import Clock
from perdure.monitoring.history import RunHistory
from perdure.run.redaction import Redactor
from tests.support.launch import PERDURE

MARKUP = "<img src=x onerror='window.harmed=1'></script>\x1b[2J"
SECRETS = ["of-the-job", "on-the-command-line", "in-an-address"]
SCRIPT = f"""
    import os, sys, time, perdure
    job = perdure.init()
    for _ in job.steps(range(10), total=100_000):
        job.log(loss=1 / (job.step + 1), **{{{MARKUP!r}: float("nan")}})
        time.sleep(0.01)
        if job.rank == 1 and os.path.exists("fail"):
            os.remove("fail")
            raise ValueError({MARKUP!r}, os.environ["PERDURE_JOB_SECRET"], sys.argv, "s3://me:in-an" "-address@bucket")
        if os.path.exists("enough"):
            job.stop()
"""


def start(host):
    flags = ["--checkpoint-every=50", host.write("train.py", SCRIPT), "--api-key", "on-the-command-line"]
    run = host.start(*flags, ranks=2, env={"PERDURE_JOB_SECRET": "of-the-job"})
    run.wait_for_output("checkpoint at step")
    return run


def test_a_restart_appears_on_the_page_without_a_reload_and_text_stays_text(host, page):
    run, complaints, requests = start(host), [], set()
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("request", lambda request: requests.add(request.url))
    page.goto(run.url)
    expect(page.locator("#state")).to_have_text("training")
    expect(page.locator("#failures")).to_have_text("None so far.")
    page.evaluate("window.loadedOnce = true")

    host.write("fail", "")
    expect(page.locator("#failures")).to_contain_text("Back from memory")
    page.get_by_text("Stack", exact=True).click()
    shown = page.locator("#steps").inner_text()
    expect(page.locator("#steps")).not_to_have_text(shown)
    expect(page.locator("#failures pre")).to_be_visible()  # an update leaves it open
    expect(page.locator("#failures pre")).to_contain_text("<img src=x onerror=")
    expect(page.locator("#curves h2")).to_have_text(["loss", MARKUP])
    expect(page.locator("#timeline b")).to_have_count(1)
    expect(page.locator(".rank")).to_have_count(2)
    assert page.evaluate("[window.loadedOnce, window.harmed, document.images.length]") == [True, None, 0]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert not complaints and requests == {f"{run.url}/{route}" for route in ("", "status", "status?wait", "curves")}

    live = host.launch(*PERDURE, "status", run.url, env={"no_proxy": "*"}).finish().output
    replies = [run.get(route)[1] for route in ("/status", "/events", "/progress", "/metrics")]
    host.write("enough", "")
    output = run.finish().output
    expect(page.locator("#state")).to_have_text("finished")
    ended = host.launch(sys.executable, "-X", "importtime", "-m", "perdure", "status", "run").finish().output
    assert "  training\n" in live and "  finished (" in ended and " torch\n" not in ended and " msgspec\n" in ended
    for text in (live, ended):
        assert "back from memory" in text and "rank 1 on" in text and "raise ValueError" in text and "\x1b" not in text
    told = "".join(
        [*replies, host.command("logs", "run"), live, ended, output, (host.run_dir / "events.jsonl").read_text()]
    )
    assert [secret for secret in SECRETS if secret in told] == [] and "me:***@bucket" in told


@pytest.mark.soak
def test_bad_requests_are_refused_and_idle_ones_hold_up_neither_a_probe_nor_a_recovery(host):
    run = start(host)
    address = "127.0.0.1", int(run.url.rpartition(":")[2])

    def answer_to(request):
        with socket.create_connection(address, 60) as connection, suppress(ConnectionError):
            connection.sendall(request)
            return connection.recv(12)[9:]
        return b""

    assert answer_to(b"\x16\x03\x01 not http\r\n\r\n") == b"400"
    assert answer_to(b"GET /" + b"a" * 20_000 + b" HTTP/1.1\r\nHost: x\r\n\r\n") in (b"400", b"")
    assert answer_to(b"GET / HTTP/1.1\r\nHost: x\r\n" + b"A: b\r\n" * 200 + b"\r\n") == b"400"
    assert answer_to(b"GET / HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n") == b"413"
    assert answer_to(b"POST /progress HTTP/1.1\r\nHost: x\r\n\r\n") == b"405"
    assert answer_to(b"GET /../run.json HTTP/1.1\r\nHost: x\r\n\r\n") == b"404"

    def descriptors():
        return len(os.listdir(f"/proc/{run.process.pid}/fd"))

    before = descriptors()
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(120)]
        idle[-1].sendall(b"GET /metrics HTTP/1.1\r\nHos")
        assert run.get("/healthz") == (200, "ok\n") and descriptors() < before + 80
        host.write("fail", "")
        run.wait_for_output("resumed at step")
        with suppress(ConnectionError):
            assert idle[-1].recv(1) == b""  # it is dropped at its deadline
    assert "aiohttp" not in run.output


@pytest.mark.parametrize(
    ("where", "message"),
    [("nowhere", "give the directory of a `perdure run`"), ("http://127.0.0.1:{}", "no daemon answers")],
)
def test_status_says_what_is_wrong_with_its_argument(where, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command = [*PERDURE, "status", where.format(closed.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"no_proxy": "*"})
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1


def test_status_of_a_killed_run_says_so_and_passes_over_a_damaged_manifest(tmp_path, capsys):
    (tmp_path / "events.jsonl").touch()
    with pytest.raises(UsageError, match="has no event that can be read"):
        status.main([str(tmp_path)])

    kept = journal.Journal(tmp_path / "events.jsonl")
    for event in [*list(a_run(5, fails_every=9))[:-1], events.CheckpointWritten(3, "gone", [], 1, 0.1, time=1009)]:
        kept(event)
    kept.close()
    (damaged := tmp_path / "checkpoints" / "step-4").mkdir(parents=True)
    (damaged / "manifest.json").write_text("{")
    assert status.main([str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "killed (no daemon is left" in shown and "checkpoints" not in shown


def test_secrets_are_known_by_their_names_and_other_words_are_left_alone(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "first-secret")
    monkeypatch.setenv("MAX_TOKENS", "1000000")
    redact = Redactor(["--rdzv-conf=user=trainer,password=second=one", "--pad-token=<padding>", "hf.token=third-one"])
    assert redact("first-secret, second=one and third-one") == "***, *** and ***"
    assert redact(harmless := "trainer 1000000 <padding> http://host:80/a@b ssh://git@host") == harmless


def test_a_secret_may_have_any_character():
    redact = Redactor(["--password=ab,cdefghij", "--token", "back\\slash", "--use-auth-token", "--batch-size"])
    assert redact(repr(["ab,cdefghij", "back\\slash", "--batch-size"])) == "['***', '***', '--batch-size']"
    urls = "s3://me:ab/cd+ef@bucket db://me:p@ss1234@db https://abc_0123456789abcdefghij@host"
    assert redact(urls) == "s3://me:***@bucket db://me:***@db https://***@host"


def a_run(steps, fails_every):
    """A second a step, of which a hundredth is a snapshot. Each failure hangs for 5 s, redoes 2 steps and takes 3 s."""
    now, step, restarts = 1000.0, 0, 0
    yield events.Launched(time=now)
    yield events.RunStarted("id", "run", 1, None, time=now)
    while step < steps:
        yield events.GenerationStarted(restarts, [1], True, 1, 1, restarts, time=now + 1)
        yield events.Initialized(time=now + 2.5)
        yield events.LoopStarted("train", 1, 1, time=(now := now + 3))
        yield from [events.Resumed(step, "memory", 3.0, time=now)] * bool(restarts)
        yield events.Progressed(step, 0, 0, steps, {}, time=now)
        for step in range(step + 1, min(steps, step + fails_every) + 1):  # noqa: B020
            yield events.Progressed(step, 0, 0, steps, {"loss": 1 / step}, time=(now := now + 1))
            yield events.SnapshotTaken(step, 1, 0.01, time=now)
        if step < steps:
            yield events.WorkerFailed(0, "host", "hang", "it hung", "stack\n" * 100, time=(now := now + 5))
            yield events.Restarting(restarts := restarts + 1, step := step - 2, 2, time=now + 0.25)
    yield events.RunEnded("finished", "finished", time=now)


def test_every_second_is_accounted_for():
    history = RunHistory()
    for event in a_run(200, fails_every=102):
        history(event)
    seconds = dict.fromkeys(Clock().seconds, 0) | {"starting": 3, "training": 207, "recovering": 3}
    assert history.clock.seconds == seconds and history.clock.wasted == pytest.approx(
        {"snapshots": 2.02, "redone": 7, "stalled": 0}
    )
    assert history.clock.goodput == pytest.approx((200 - 2.02) / 213)
    assert history.failures[0].stages == {"regrouping": 0.25, "fetching": 0.75, "setup": 1.5, "restoring": 0.5}
    for event in a_run(1, 9):
        history(msgspec.structs.replace(event, time=event.time + 313))
    assert history.clock.seconds["down"] == 100 and [kind for _, kind in history.timeline][-4:] == [
        "down",
        "starting",
        "training",
        "down",
    ]


@pytest.mark.parametrize(("saved", "redone"), [(None, 100), (70, 30)])
def test_what_a_killed_launch_had_not_saved_is_no_goodput(saved, redone):
    history = RunHistory()
    killed = list(a_run(100, fails_every=999))[:-1]
    again = [events.Launched(time=2000), events.RunStarted("id", "run", 1, saved, time=2000)]
    for event in (*killed, *again, *[events.Resumed(saved, "storage", None, time=2000)] * bool(saved)):
        history(event)
    assert (history.clock.wasted["redone"], history.clock.seconds["down"]) == (redone, 897)
    assert (1103 - redone, "redone") in history.timeline


def test_a_stall_is_booked_once_whether_it_ends_in_a_step_or_in_a_restart():
    history = RunHistory()
    for event in (
        *list(a_run(10, fails_every=999))[:-1],
        events.StallChanged(True, 10, time=1023),
        events.Progressed(11, 0, 0, 99, {}, time=1043),
        events.StallChanged(False, time=1043.2),
        events.StallChanged(True, 10, time=1053),
        events.GenerationEnded("failure", time=1103),
        events.Waiting("for the rendezvous", time=1104),
        events.WorkerFailed(0, "host", "hang", "it hung", "", time=1103),
        events.Restarting(1, 11, 0, time=1204),
        events.GenerationStarted(1, [1], True, 1, 1, 1, time=1204),
    ):
        history(event)
    assert history.clock.wasted == pytest.approx({"snapshots": 0.1, "stalled": 90, "redone": 0})
    assert history.clock.seconds["training"] == 100


def test_a_script_with_checkpoints_of_its_own_is_not_taken_to_start_over():
    history = RunHistory()
    for event in list(a_run(100, fails_every=999))[:-1]:
        if not isinstance(event, events.Initialized):
            history(event)
    history(events.Restarting(1, 0, 0, time=1103))
    history(events.Launched(time=2000))
    history(events.RunStarted("id", "run", 1, None, time=2000))
    assert history.clock.wasted["redone"] == 0


@pytest.mark.soak
def test_a_spare_that_outlives_the_others_tells_the_whole_story(cluster):
    first = cluster.start("1:1")
    cluster.wait_for_training([first])
    spare = cluster.start("1:1")
    spare.wait_for_output("spare")
    cluster.wait_for_training([first])
    first.process.terminate()
    cluster.wait_for_training([spare])
    timeline = [activity for _, activity in json.loads(spare.get("/status")[1])["timeline"]]
    assert timeline.count("training") == 2 and "down" not in timeline
    cluster.finish([spare])
    kinds = [type(event) for event in journal.read(cluster.host.run_dir / "events.jsonl")]
    assert kinds[0] is events.Launched and kinds.count(events.Launched) == 1


def test_a_long_runs_journal_is_bounded_and_still_tells_its_story(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_SIZE", 1 << 16)
    monkeypatch.setattr(journal, "_KEPT_OF_A_KIND", 20)
    monkeypatch.setattr(journal, "_FLUSH_TIMEOUT", 60)
    kept, live, told = journal.Journal(path := tmp_path / "events.jsonl"), RunHistory(), RunHistory()
    for event in a_run(30_000, fails_every=4000):
        kept(event)
        live(event)
    kept.close()
    assert path.stat().st_size <= journal.MAX_SIZE and all(map(json.loads, path.read_text().splitlines()))
    for event in journal.read(path):
        told(event)
    assert told.failures == live.failures and told.timeline == live.timeline
    assert told.clock.wasted == pytest.approx(live.clock.wasted, rel=0.01)
