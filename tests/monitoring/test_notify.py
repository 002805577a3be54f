"""`--notify`, against real HTTP receivers."""

import asyncio
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from perdure import events
from perdure.cli import flags
from perdure.errors import UsageError
from perdure.monitoring.notify import Notifier, notifier, receivers
from perdure.monitoring.progress import Progress
from tests.support.cluster import Cluster
from tests.support.etcd import free_port
from tests.support.launch import SCRIPTS, wait_for

WATCHED = SCRIPTS / "watched.py"
SECRET = "a-secret-path"
DIRECT = {"no_proxy": "*", "NO_PROXY": "*"}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(status := self.server.statuses.pop(0) if self.server.statuses else 200)
        self.end_headers()
        self.server.bodies += [body] * (status == 200)

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    for name, value in DIRECT.items():
        monkeypatch.setenv(name, value)
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.bodies, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}/{SECRET}"
        server.kinds = lambda: [body["kind"] for body in server.bodies]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def notify(url, *steps):
    """Each step is an event, or a condition to wait for. Returns the notices."""

    async def run():
        progress, notices = Progress(), []
        tell = Notifier(receivers([url]), progress, Path("run"), notices.append)
        for step in steps:
            if callable(step):
                await asyncio.to_thread(wait_for, step)
            else:
                progress(step)
                tell(step)
        await tell.close()
        return [notice.text for notice in notices]

    return asyncio.run(run())


def failure(text):
    return events.WorkerFailed(0, "host", "exception", text, "")


def test_a_crash_loop_sends_a_digest_and_a_receiver_that_never_answers_holds_nothing_up(host, receiver):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = host.write("config.yaml", f"notify:\n- http://127.0.0.1:{silent.getsockname()[1]}/x\n- {receiver.url}")
        run = host.start(f"--config={config}", "--max-restarts=9", "--log-level=debug", WATCHED, receiver.url, ranks=1)
        run.wait_until(lambda: run.progress()["step"] > 5)
        host.write("broken", "")
        run.finish(1)
    assert receiver.kinds() == ["failure", "recovery", "digest", "gave up"]
    first, _, digest, last = receiver.bodies
    assert "it is broken" in first["message"] and digest["counts"] == {"failure": 9, "recovery": 8}
    assert (last["run_id"], last["run_dir"]) == (host.status()["run_id"], str(host.run_dir))
    assert SECRET not in run.output + (host.run_dir / "events.jsonl").read_text()


def test_a_digest_comes_when_the_quiet_time_is_over(receiver, monkeypatch):
    monkeypatch.setattr(notifier, "QUIET_TIME", 0.5)
    notify(receiver.url, *map(failure, "abc"), lambda: len(receiver.bodies) == 2)
    assert receiver.kinds() == ["failure", "digest"] and receiver.bodies[1]["message"].endswith(
        "2 more, the last being: c"
    )


def test_failing_storage_and_a_divergence_are_told_once_and_a_refused_message_is_sent_again(receiver):
    receiver.statuses.append(500)
    failed, diverged = events.CheckpointFailed(5, "the disk is full"), events.ResumeDiverged(5, 0, [], "it differs")
    happenings = failed, failed, events.StorageRecovered(), diverged, events.RunEnded("finished", "finished")
    notices = notify(receiver.url, *happenings, lambda: len(receiver.bodies) == 4)
    assert receiver.kinds() == ["storage failing", "storage recovered", "divergence", "finished"]
    assert notices == ["cannot deliver to --notify http://***: it answers with the status 500"]


def test_text_that_goes_through_apprise_mentions_nobody_and_links_nowhere(receiver):
    text = "<!channel> @everyone <http://a|b> [a](b)\r\nBcc: x"
    notify(receiver.url.replace("http", "json"), events.RunStarted("id\nBcc: x", "run", 1, None), failure(text))
    notify(receiver.url, failure(text))
    through_apprise, plain = receiver.bodies
    assert plain["message"] == text and "\n" not in through_apprise["title"]
    assert through_apprise["message"].replace("\N{ZERO WIDTH SPACE}", "").startswith(text)
    assert not any(markup in through_apprise["message"] for markup in ("<!", "@e", "<h", "]("))


@pytest.mark.parametrize("url", [SECRET, f"nothing://{SECRET}", f"http:///{SECRET}", f"http://host:{SECRET}"])
def test_a_wrong_url_is_refused_without_being_shown(url):
    with pytest.raises(UsageError, match="--notify") as refusal:
        receivers([url])
    assert SECRET not in str(refusal.value)


def test_the_flag_can_be_repeated_set_in_the_environment_and_switched_off(monkeypatch):
    def urls(*words):
        return [each.url for each in receivers(flags.parse([*words, "train.py"]).notify)]

    monkeypatch.setenv("PERDURE_NOTIFY", "http://a/1 http://a/2")
    assert urls() == urls("--notify", "http://a/1", "--notify=http://a/2") == ["http://a/1", "http://a/2"]
    assert urls("--notify=") == urls("--notify=http://a/1", "--notify=") == []


@pytest.mark.soak
def test_one_host_speaks_for_the_job_and_another_if_that_one_takes_the_rendezvous_with_it(host, receiver):
    cluster = Cluster(host)
    cluster.rendezvous = ["--master-addr=localhost", f"--master-port={free_port()}", f"--notify={receiver.url}"]
    keeper = cluster.start("3", "--node-rank=0")
    keeper.wait_for_output("1 of the 3 hosts")
    others = [cluster.start("3", f"--node-rank={rank}") for rank in (1, 2)]
    cluster.wait_for_training([keeper, *others])
    keeper.kill()
    cluster.wait_until(receiver.kinds)
    others.append(cluster.start("3", "--node-rank=0"))
    cluster.wait_for_training(others)
    cluster.finish(others)
    assert receiver.kinds() == ["rendezvous failing", "rendezvous recovered", "failure", "recovery", "finished"]
