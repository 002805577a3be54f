"""A real Prometheus watches a job that is being killed, with the shipped alerts and the dashboard's queries."""

import json
import re
import signal
import subprocess
import urllib.parse
import urllib.request

import yaml

from perdure.faults import Fault
from tests.support.etcd import free_port
from tests.support.launch import PERDURE, TESTS, find_server

DEPLOY = TESTS.parent / "deploy"
ALERTS = DEPLOY / "prometheus" / "alerts.yml"
DASHBOARD = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())


def promtool(*words, text=None):
    result = subprocess.run([find_server("promtool"), *words], input=text, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr


def rules():
    return yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


def families(text):
    return set(re.findall(r"^# TYPE (\w+)", text, re.MULTILINE))


def test_each_alert_fires_and_stays_quiet_and_has_an_entry_in_the_runbook():
    promtool("check", "config", ALERTS.with_name("prometheus.yml"))
    promtool("test", "rules", tests := ALERTS.with_name("alerts_test.yml"))
    names = [rule["alert"] for rule in rules()]
    assert [case["name"] for case in yaml.safe_load(tests.read_text())["tests"]] == names
    assert re.findall(r"^## (\w+)", ALERTS.with_name("runbook.md").read_text(), re.MULTILINE) == names


def test_the_prometheus_operator_gets_the_same_alerts():
    resource = yaml.safe_load((DEPLOY / "kubernetes" / "alerts.yaml").read_text())
    assert (resource["kind"], resource["spec"]) == ("PrometheusRule", yaml.safe_load(ALERTS.read_text()))


class Prometheus:
    def __init__(self, host, runs):
        self._address = f"127.0.0.1:{free_port()}"
        targets = [{"targets": [run.url.removeprefix("http://") for run in runs]}]
        scraping = [{"job_name": "tally", "scrape_interval": "500ms", "static_configs": targets}]
        config = host.write("prometheus.yml", json.dumps({"scrape_configs": scraping}))
        program = find_server("prometheus")
        host.launch(
            program, f"--config.file={config}", f"--web.listen-address={self._address}", "--storage.tsdb.path=db"
        )

    def __call__(self, query):
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
                values = [float(series["value"][1]) for series in json.load(answer)["data"]["result"]]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, query  # it is still starting
            return []
        return [value for value in values if value == value]


def dashboard_queries():
    filled = {"$job": "tally", "$__rate_interval": "2m", "$__range": "1h", "${values:regex}": ".+"}
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", variable)[1] for variable in variables]
    return [re.sub("|".join(map(re.escape, filled)), lambda name: filled[name[0]], query) for query in queries]


def test_every_query_has_data_no_figure_doubles_and_every_host_shows_the_whole_job(host, cluster):
    options = {"faults": [Fault("step", 3, 1, "pause")]}
    host.write("hold", "")
    runs = [cluster.start("2", "--checkpoint-every=20", "--max-restarts=9", **options)]
    declared = families(runs[0].get("/metrics")[1])  # by a daemon that is alone and has no group yet
    runs += cluster.start_many(2, "2", "--checkpoint-every=20", "--max-restarts=9", **options)
    query = Prometheus(host, runs)
    cluster.wait_until(lambda: query("sum(perdure_spares)") == [1] and query("sum(up)") == [3])
    (host.folder / "hold").unlink()
    (spare,) = (run for run in runs if not run.progress()["seated"])
    follower, leader = sorted((run for run in runs if run is not spare), key=lambda run: run.progress()["leads"])
    cluster.wait_for_training([leader, follower])
    assert query("sum(perdure_world_size)") == query("sum(perdure_hosts)") == [2]

    for failures, victim in enumerate((follower, leader), start=1):
        subprocess.run(["kill", "-KILL", str(victim.events("GenerationStarted")[-1]["pids"][0])], check=True)
        cluster.wait_until(lambda: query("sum(perdure_recovery_seconds_count)") == [failures])  # noqa: B023
    assert query("sum(perdure_restarts_total)") == query("sum(perdure_failures_total)") == [2]
    cluster.wait_until(
        lambda: query("count(perdure_straggler)") == [2] and query("perdure_checkpoint_write_seconds_count > 1")
    )
    cluster.wait_until(lambda: all(map(query, dashboard_queries())))
    assert 0.5 < query("sum(rate(perdure_time_seconds_total[4s]))")[0] < 1.5

    for run in runs:
        promtool("check", "metrics", text=(text := run.get("/metrics")[1]))
        assert families(text) == declared
        status = json.loads(run.get("/status")[1])
        assert [list(seat["step_seconds"]) for seat in status["seats"]] == [["0"], ["1"]]
        assert (status["state"], status["spares"], len(status["failures"])) == ("training", 1, 2)
        assert status["checkpoints"] and status["curves"]["first_sample"] and 0 < status["goodput"] < 1
    assert set(re.findall(r"perdure_\w+", " ".join(rule["expr"] for rule in rules()))) <= declared

    leader.signal_all(signal.SIGKILL)
    cluster.wait_for_training([follower, spare])
    cluster.wait_until(
        lambda: query("sum(perdure_failures_total{cause='host'})") == query("count(perdure_step)") == [1]
    )
    cluster.finish([follower, spare])
    ended = json.loads(host.launch(*PERDURE, "status", "run", "--json").finish().output)
    assert (ended["state"], ended["restarts"], ended["step"]) == ("finished", 3, host.checkpoint_steps()[-1])
    assert [failure["cause"] for failure in ended["failures"]] == ["host", "signal", "signal"]
    assert [written["step"] for written in ended["checkpoints"]] == host.checkpoint_steps()[::-1]
