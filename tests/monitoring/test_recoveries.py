"""What events, metrics and the status say of the two kinds of recovery, and of absent ranks."""

import json
import re
from unittest import mock

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from perdure import events
from perdure.daemon.plan_events import PlanEvents
from perdure.daemon.rendezvous.records import HostInfo, Origin, Plan
from perdure.faults import Fault
from perdure.monitoring.history import RunHistory
from perdure.state.snapshots.records import SnapshotId
from tests.support.cluster import Cluster
from tests.support.etcd import free_port
from tests.support.in_place import IN_PLACE
from tests.support.launch import CLASSIFIER, PERDURE, SCRIPTS

NODES = [HostInfo(name, name, "127.0.0.1", 0, "", 1) for name in "abc"]
FIRST = Plan(0, running=True, cohort=0, nodes=NODES)
FAILURE = events.WorkerFailed(1, "b", "signal", "killed", "")


def metrics(run):
    families = text_string_to_metric_families(run.get("/metrics")[1])
    return {s.name.removeprefix("perdure_"): s.value for family in families for s in family.samples if not s.labels}


def announcer(in_place):
    emitted = []
    plan_events = PlanEvents(mock.Mock(path="run", launched_before=False), "a", 3, in_place, emitted.append)
    plan_events.announce(FIRST)
    return plan_events, emitted


@pytest.mark.parametrize(("in_place", "told"), [(False, ["7.5"]), (True, [])])
def test_the_first_restart_with_a_long_set_up_mentions_the_flag(in_place, told):
    plan_events, emitted = announcer(in_place)
    for generation, seconds in enumerate([60, 0.2, 7.5, 9]):
        if generation:  # the launch itself is no restart
            plan_events.end_noticed()
            plan_events.announce(replace(FIRST, generation=generation, cohort=generation, failure=FAILURE))
        plan_events.relay(events.GenerationStarted(generation, [1], True, 3, 3, generation, time=100))
        plan_events.relay(events.Resumed(5, "memory", None, time=100 + seconds))
    notices = " ".join(event.text for event in emitted if isinstance(event, events.Notice))
    assert re.findall(r"spent ([\d.]+) s in the script's set-up, which --recovery in-place", notices) == told


def test_survivors_that_carry_on_go_back_to_no_snapshot_and_keep_their_ranks():
    plan_events, emitted = announcer(in_place=True)
    without_b = replace(FIRST, generation=1, nodes=NODES[::2], absent=[1], hostless=[1], carry_on=True)
    plan_events.announce(replace(without_b, origin=Origin(SnapshotId(0, 20, 20)), failure=FAILURE, step_reached=90))
    latest = {type(event): event for event in emitted}
    assert [(seat.name, seat.first_rank) for seat in latest[events.Seated].seats] == [("a", 0), ("c", 2)]
    assert (latest[events.Restarting].step, latest[events.Restarting].steps_redone) == (90, 0)


@pytest.mark.parametrize(("into_the_step", "lost"), [(0.5, 0), (30, 29)])
def test_carrying_on_loses_only_the_time_of_a_hang(into_the_step, lost):
    history, failed = RunHistory(), 110 + into_the_step
    history(events.Initialized(time=100))
    history(events.LoopStarted("train", 1, 1, time=100))
    for step in range(11):
        history(events.Progressed(step, 0, step, None, {}, time=100 + step))
    history(replace(FAILURE, time=failed))
    history(events.Restarting(1, 10, 0, in_place=True, carries_on=True, time=failed))
    history(events.Resumed(10, "memory", 0.1, in_place=True, time=failed + 0.1))
    assert history.clock.wasted["redone"] == lost and history.failures[0].in_place


def test_a_recovery_in_place_is_told_from_one_that_fell_back(host):
    host.write("hold", "")
    faults = [
        Fault("step", 3, rank=1),
        Fault("step", 9),
        Fault("mid restore", 9, rank=1),
        Fault("step", 12, do="pause"),
    ]
    run = host.start(IN_PLACE, CLASSIFIER, faults=faults, ranks=2)
    run.wait_until(lambda: run.progress()["step"] == 12)
    assert run.progress().items() >= {"state": "training", "restarts": 3, "recoveries_in_place": 1}.items()
    assert metrics(run).items() >= {"restarts_total": 3, "recoveries_in_place_total": 1, "fallbacks_total": 1}.items()
    (host.folder / "hold").unlink()
    run.finish()

    status = host.launch(*PERDURE, "status", "run").finish().output
    assert "failures (3 recoveries, 1 in place)" in status and status.count("; back in place in") == 1
    assert "every worker restarted, since not every rank was training; back from memory" in status


@pytest.mark.soak
def test_the_job_is_seen_to_train_while_all_ranks_of_its_leader_are_absent(host):
    cluster = Cluster(host)
    host.write("slow", "")
    host.write("hold", "")
    faults = [Fault("micro-batch", 2, rank=1), Fault("after optimizer", 8, do="pause")]
    options = {"script": SCRIPTS / "exact.py", "faults": faults}
    cluster.rendezvous = ["--master-addr=localhost", f"--master-port={free_port()}"]
    absent = cluster.start("2", IN_PLACE, "--node-rank=1", **options)
    absent.wait_for_output("cannot reach the rendezvous")  # the older host leads at first
    training = cluster.start("2", IN_PLACE, "--node-rank=0", **options)
    cluster.wait_until(lambda: training.progress()["step"] == 8)

    assert absent.events("Seated")[-2]["leader"] == absent.events("Seated")[-2]["host"]
    assert metrics(training).items() >= {"step": 8, "absent_ranks": 1, "recoveries_in_place_total": 1}.items()
    assert "step" not in metrics(absent) and metrics(absent)["peer_copy_lag_steps"] == 0
    for run in (absent, training):
        status = json.loads(run.get("/status")[1])
        assert (status["state"], status["step"], status["absent_ranks"]) == ("training", 8, [1])
        assert [seat["state"] for seat in status["seats"]] == ["training", "waiting"]
        assert status["timeline"][-1][1] == "training" and status["failures"][0]["in_place"]
    assert "absent     rank 1" in host.launch(*PERDURE, "status", "run").finish().output
    (host.folder / "slow").unlink()
    (host.folder / "hold").unlink()
    for run in (absent, training):
        run.finish()

    ended = json.loads(host.launch(*PERDURE, "status", "run", "--json").finish().output)
    assert (ended["step"], ended["restarts"], ended["recoveries_in_place"], ended["absent_ranks"]) == (24, 1, 1, [])
    activities = [activity for _, activity in ended["timeline"]]
    assert activities[activities.index("training") :][:5] == [
        "training",
        "recovering",
        "training",
        "regrouping",
        "training",
    ]
