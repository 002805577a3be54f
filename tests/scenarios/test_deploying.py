"""What is in `deploy/`, against a real Kubernetes control plane and a real SLURM, and with Kubeflow's variables."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from perdure.cli import flags
from perdure.daemon import slurm
from perdure.daemon.options import Options
from tests.support.cluster import TALLY, Cluster
from tests.support.etcd import free_port
from tests.support.kubernetes import Kubernetes
from tests.support.launch import PERDURE, TESTS, find_server, unavailable, wait_for
from tests.support.network import Network

DEPLOY = TESTS.parent / "deploy"
SBATCH = DEPLOY / "slurm" / "train.sbatch"


def of_the_prometheus_operator(kind):
    """A definition that accepts any content."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture
def network():
    if os.geteuid():
        unavailable("pods and SLURM's nodes need root")
    with Network() as made:
        yield made


@pytest.fixture
def kubernetes(network, host, etcd):
    cluster = Kubernetes(host, etcd(), network)
    for kind in ("PodMonitor", "PrometheusRule"):
        cluster.kubectl("apply", "--filename=-", text=json.dumps(of_the_prometheus_operator(kind)))
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    cluster.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    cluster.kubectl("create", "secret", "generic", "perdure", "--from-literal=PERDURE_JOB_SECRET=between-us")
    return cluster


def apply(kubernetes, host, script, **pod):
    """As a user's overlay would. `pod` has fields for the trainers' pods."""
    patch = [{"op": "replace", "path": "/spec/template/spec/containers/0/args", "value": [str(script)]}]
    patch += [{"op": "add", "path": f"/spec/template/spec/{field}", "value": value} for field, value in pod.items()]
    overlay = {"resources": [os.path.relpath(DEPLOY / "kubernetes", host.folder / "overlay")]}
    overlay["patches"] = [{"target": {"kind": "Job"}, "patch": json.dumps(patch)}]
    kubernetes.kubectl("apply", "--kustomize", host.write("overlay/kustomization.yaml", json.dumps(overlay)).parent)


def job_status(kubernetes):
    status = kubernetes.call("/apis/batch/v1/namespaces/default/jobs/perdure")["status"]
    return status | {each["type"]: each.get("reason") for each in status.get("conditions", ())}


def trainers(kubernetes):
    """Those that are running."""
    runs = kubernetes.runs.items()
    return {name: run for name, run in runs if re.match(r"perdure-\d", name) and run.process.poll() is None}


def train_on(kubernetes, host, hosts):
    def state():
        return json.loads((host.folder / "place-1").read_text()) if (host.folder / "place-1").exists() else {}

    (host.folder / "place-1").unlink(missing_ok=True)
    kubernetes.wait_until(lambda: state().get("world_size") == len(trainers(kubernetes)) == hosts)
    step = state()["step"]
    kubernetes.wait_until(lambda: state()["step"] > step + 10)


def complete(kubernetes, host):
    """End the tally, check it, and return the Job's status."""
    host.write("enough", "")
    status = kubernetes.wait_until(lambda: "Complete" in (status := job_status(kubernetes)) and status)
    assert all(epoch == [1] * 30 for epoch in json.loads((host.folder / "tally").read_text()))
    return status


@pytest.mark.soak
def test_a_kubernetes_job_is_scaled_and_preempted_while_it_runs_and_completes(kubernetes, host):
    kubernetes.kubectl("apply", "--dry-run=server", "--kustomize", DEPLOY / "kubernetes" / "gpu")
    kubernetes.kubectl("apply", "--filename", DEPLOY / "kubernetes" / "alerts.yaml")
    apply(kubernetes, host, TALLY)
    journal = host.folder / "perdure-runs" / "perdure" / "events.jsonl"

    def scale(hosts):
        kubernetes.kubectl(
            "patch",
            "job",
            "perdure",
            "--patch",
            json.dumps({"spec": dict.fromkeys(("completions", "parallelism"), hosts)}),
        )
        train_on(kubernetes, host, hosts)

    train_on(kubernetes, host, 3)
    first, *_ = trainers(kubernetes)
    assert all(kubernetes.probe(first, f"{kind}Probe") for kind in ("startup", "liveness", "readiness"))
    daemon = kubernetes.first_process(first)
    subprocess.run(["nsenter", f"--target={daemon.pid}", "--pid", "sh", "-c", "sleep 0.1 &"], check=True)
    kubernetes.wait_until(lambda: len(daemon.children()) == 1)  # it has reaped that orphan, and keeps its fork server
    scale(4)
    scale(2)
    daemon.send_signal(signal.SIGTERM)  # as a node that shuts down sends it
    kubernetes.wait_until(lambda: first not in trainers(kubernetes))
    train_on(kubernetes, host, 2)

    assert not complete(kubernetes, host).get("failed") and kubernetes.runs[first].process.returncode == 143
    assert len(host.steps()) == len(set(host.steps())) and "WorkerFailed" not in journal.read_text()
    assert not any("start cold" in run.output for run in kubernetes.runs.values())


@pytest.mark.soak
def test_a_kubernetes_job_fails_at_once_when_perdure_gives_up(kubernetes, host):
    apply(kubernetes, host, host.write("broken.py", "raise ValueError"))
    assert kubernetes.wait_until(lambda: job_status(kubernetes).get("Failed")) == "PodFailurePolicy"
    assert len(kubernetes.runs) == 5  # etcd, the pod reaper, and no second try of a trainer
    assert any("ValueError" in run.output for run in kubernetes.runs.values())


@pytest.mark.soak
@pytest.mark.timeout(480)
def test_a_dead_nodes_trainer_is_replaced_unaided_and_its_etcd_once_the_node_is_out_of_service(kubernetes, host):
    at_once = [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute", "tolerationSeconds": 0}]
    apply(kubernetes, host, TALLY, tolerations=at_once, terminationGracePeriodSeconds=5)
    train_on(kubernetes, host, 3)
    etcd = kubernetes.runs["perdure-etcd-0"]
    lost, *_ = trainers(kubernetes)
    kubernetes.kill_node(lost)
    train_on(kubernetes, host, 2)
    node = kubernetes.kill_node("perdure-etcd-0")
    kubernetes.kubectl("delete", "pod", "perdure-etcd-0", "--grace-period=1", "--wait=false")  # as in five minutes

    kubernetes.wait_until(lambda: len(trainers(kubernetes)) == 3)
    assert lost not in kubernetes.kubectl("get", "pods") and kubernetes.runs["perdure-etcd-0"] is etcd
    kubernetes.kubectl("taint", "node", node, "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute")
    train_on(kubernetes, host, 3)
    assert not complete(kubernetes, host).get("failed")


@pytest.mark.soak
@pytest.mark.timeout(480)
def test_a_stopped_kubernetes_job_stays_stopped_and_goes_on_when_it_is_applied_again(kubernetes, host):
    apply(kubernetes, host, TALLY)
    train_on(kubernetes, host, 3)
    daemons = trainers(kubernetes)
    inside = ["nsenter", f"--target={kubernetes.first_process(min(daemons)).pid}", "--all"]
    host.launch(*inside, *PERDURE, "stop", host.folder / "perdure-runs" / "perdure")  # it may die with the container
    assert kubernetes.wait_until(lambda: job_status(kubernetes).get("Failed")) == "PodFailurePolicy"
    assert [run.process.returncode for run in daemons.values()] == [3, 3, 3] and len(kubernetes.runs) == 5

    kubernetes.kubectl("delete", "job", "perdure")
    apply(kubernetes, host, TALLY)
    train_on(kubernetes, host, 3)
    complete(kubernetes, host)
    assert len(host.steps()) == len(set(host.steps()))


@pytest.mark.parametrize("file", ["kubernetes/base/job.yaml", "kubeflow/trainer-v2.yaml"])
def test_a_pod_failure_policy_replaces_a_signalled_or_evicted_pod_but_not_a_stopped_one(file):
    spec = next(yaml.safe_load_all((DEPLOY / file).read_text()))["spec"]
    spec = spec["template"]["spec"]["replicatedJobs"][0]["template"]["spec"] if "mlPolicy" in spec else spec

    def action(code, evicted=False):
        for rule in spec["podFailurePolicy"]["rules"]:
            if code in rule["onExitCodes"]["values"] if "onExitCodes" in rule else evicted:
                return rule["action"]
        return "Count"

    assert action(1) == action(2) == action(3) == action(3, evicted=True) == "FailJob"
    assert (action(143), action(137, evicted=True), action(137)) == ("Ignore", "Ignore", "Count")


def test_the_compose_file_and_the_image_give_commands_that_perdure_takes(monkeypatch):
    monkeypatch.chdir(DEPLOY.parent)
    services = yaml.safe_load((DEPLOY / "docker" / "compose.yaml").read_text())["services"]
    default = json.loads(re.search(r"^CMD (.*)", (DEPLOY / "docker" / "Dockerfile").read_text(), re.MULTILINE)[1])
    for command, hosts in ((services["host-1"]["command"], 2), (default, 1)):
        assert command[0] == "run" and Options(flags.parse(command[1:])).rendezvous.max_hosts == hosts
    (scraped,) = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())["scrape_configs"]
    assert scraped["static_configs"][0]["targets"] == [f"{name}:29300" for name in services if "host" in name]
    mounted = [volume.split(":")[0] for service in services.values() for volume in service.get("volumes", ())]
    assert all((DEPLOY / "docker" / path).exists() for path in mounted if path.startswith("."))


@pytest.mark.parametrize("operator", ["trainer-v2", pytest.param("training-operator-v1", marks=pytest.mark.soak)])
def test_kubeflows_variables_are_enough(host, etcd, monkeypatch, operator):
    *_, job = yaml.safe_load_all((DEPLOY / "kubeflow" / f"{operator}.yaml").read_text())
    if operator == "trainer-v2":
        command = job["spec"]["trainer"]["command"]
        env = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    else:
        policy = job["spec"]["elasticPolicy"]
        command = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0]["command"]
        env = {"PET_NNODES": "1:4", "PET_RDZV_BACKEND": policy["rdzvBackend"], "PET_RDZV_ID": policy["rdzvId"]}
        env |= {"PET_RDZV_ENDPOINT": etcd().endpoint, "PET_STANDALONE": "", "RANK": "7", "WORLD_SIZE": "9"}
        env["PET_RDZV_CONF"] = ",".join("{key}={value}".format(**each) for each in policy["rdzvConf"])
    words = [*command[1:], "--run-dir=run", "--http-host=127.0.0.1", "--http-port=0", TALLY]
    env |= {"PET_NPROC_PER_NODE": "1", "OMP_NUM_THREADS": "1"}
    with monkeypatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        rendezvous = Options(flags.parse([*map(str, words[1:])])).rendezvous
    assert rendezvous.join_timeout == rendezvous.connect_timeout == 24 * 3600
    cluster = Cluster(host)
    cluster.runs = runs = [host.launch(*PERDURE, *words, env=env | {"PET_NODE_RANK": rank}) for rank in "01"]
    cluster.wait_for_training(runs)
    cluster.finish(runs)
    assert all(event["warm"] for event in cluster.events("GenerationStarted"))


def test_slurms_variables_stand_in_only_for_flags_that_are_not_given(monkeypatch):
    step = {"STEP_NUM_NODES": 3, "STEP_NUM_TASKS": 3, "NODEID": 2, "GPUS_ON_NODE": 8, "JOB_ID": 1234567}
    for name, value in (step | {"STEP_NODELIST": "gpu[2,5]-[08-11],login"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))

    def read(*words):
        chosen = flags.parse([*words, "train.py"])
        return chosen.nnodes, chosen.nproc_per_node, chosen.node_rank, chosen.master_addr

    assert read() == ("3", "8", 2, "gpu2-08")
    assert read("--nnodes=2:3", "--nproc-per-node=4") == ("2:3", "4", 2, "gpu2-08")
    assert read("--standalone")[1:] == read("--nnodes=1")[1:] == ("8", 0, "127.0.0.1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "24")
    assert read() == ("1:1", "1", 0, "127.0.0.1")
    assert [slurm.first_host(hosts) for hosts in ("a", "a-1,b", "n[7-9]")] == ["a", "a-1", "n7"]


STAND_INS = {
    # It signals only the tasks' own processes, as with cgroups, and exits as it does after any OOM kill.
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        for code in $CODES; do
            CODE=$code "$@" &
            until [[ -e ready-$code ]]; do sleep 0.01; done
            kill -USR1 $!
            wait
        done
        exit 1
    """,
    "perdure": """
        [[ ${*: -1} == "an argument" ]] || exit 2
        trap 'exit $CODE' USR1
        until [[ $(grep SigCgt /proc/$PPID/status) == *[2367abef]?? ]]; do sleep 0.01; done  # SIGUSR1 is caught
        touch ready-$CODE
        while sleep 0.01; do :; done
    """,
    "scontrol": 'echo scontrol "$@"',
}


@pytest.mark.parametrize(
    ("codes", "array", "code", "output"),
    [
        ("138 143", {}, 138, "scontrol requeue 7\n"),
        ("138", {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}, 138, "scontrol requeue 7_0\n"),
        ("0 138", {}, 0, ""),
        ("3 138", {}, 3, ""),
        ("1 143", {}, 1, ""),
    ],
)
def test_the_daemons_exit_codes_and_not_sruns_decide_a_requeue(host, codes, array, code, output):
    for name, text in STAND_INS.items():
        host.write(f"bin/{name}", f"#!/usr/bin/env bash\n{text}").chmod(0o755)
    env = {"PATH": f"{host.folder / 'bin'}:{os.environ['PATH']}", "CODES": codes}
    env |= {"SLURM_SUBMIT_DIR": str(host.folder), "SLURM_JOB_ID": "7"} | array
    assert host.launch("bash", SBATCH, "train.py", "an argument", env=env).finish(code).output == output
    assert not list(host.folder.glob(".perdure-*"))


SLURM_CONF = """
    ClusterName=test
    SlurmctldHost=head
    SlurmUser=root
    AuthType=auth/none
    AuthInfo=cred_expire=10
    CredType=cred/none
    SchedulerParameters=sched_interval=2
    ProctrackType=proctrack/linuxproc
    SlurmdParameters=config_overrides
    StateSaveLocation={folder}
    SlurmctldPidFile={folder}/head.pid
    SlurmdPidFile={folder}/%n.pid
    SlurmdSpoolDir={folder}/spool-%n
    NodeName=node[1-2] CPUs=1 RealMemory=4000
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU_Memory
    DefMemPerCPU=100
    PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm_says(network, host):
    """Starts a controller and two nodes. Call it with a command of SLURM's, to get that command's output."""
    tools = Path(find_server("sbatch")).parent
    env = {"SLURM_CONF": str(host.write("slurm.conf", SLURM_CONF.format(folder=host.folder))), "OMP_NUM_THREADS": "1"}
    env["PATH"] = os.pathsep.join(
        map(str, [host.folder / "bin", Path(sys.executable).parent, os.environ["PATH"], tools])
    )
    hosts = host.write("hosts", "127.0.0.1 localhost\n")
    head, *nodes = (network.add_named_host(name, hosts) for name in ("head", "node1", "node2"))
    controller = host.launch(*head, find_server("slurmctld"), "-D", env=env)
    for number, node in enumerate(nodes, start=1):
        (host.folder / f"spool-node{number}").mkdir()
        host.launch(*node, find_server("slurmd"), "-D", env=env)

    def says(program, *words):
        run = host.launch(*head, tools / program, *words, env=env)
        run.process.wait()
        time.sleep(0.2)  # it is polled
        return run.output

    controller.wait_until(lambda: "2 idle" in says("sinfo", "--format=%D %T"))
    yield says
    says("scancel", "--partition=all")  # or their slurmstepd would outlive the test
    wait_for(lambda: not says("squeue", "--noheader"))


def slurm_output(host):
    return "".join(path.read_text() for path in host.folder.glob("slurm-*.out"))


def assert_finishes_with_no_step_redone(host, slurm_says, job):
    wait_for(lambda: "resuming the run" in slurm_output(host))
    host.write("enough", "")
    wait_for(lambda: "JobState=COMPLETED" in slurm_says("scontrol", "show", "job", job))
    assert all(epoch == [1] * 30 for epoch in json.loads((host.folder / "tally").read_text()))
    assert len(host.steps()) == len(set(host.steps()))


@pytest.mark.soak
@pytest.mark.timeout(480)
def test_a_slurm_job_saves_before_its_time_limit_is_requeued_and_finishes(host, slurm_says):
    host.write("bin/srun", f'#!/bin/sh\n{find_server("srun")} "$@"\nexit 1  # as after an OOM kill').chmod(0o755)
    assert "Submitted" in slurm_says("sbatch", "--time=2", "--signal=USR1@70", SBATCH, TALLY)
    wait_for(lambda: "Restarts=1" in slurm_says("scontrol", "show", "job", "1"), 180)
    output = slurm_output(host)
    assert output.count("SIGUSR1: saving and stopping") == 2 and "on 2 ranks" in output, output
    assert_finishes_with_no_step_redone(host, slurm_says, "1")


@pytest.mark.soak
def test_a_task_of_a_slurm_array_has_its_nodes_memory_and_requeues_only_itself(host, slurm_says):
    script = host.write("sleep.py", "import time; print('asleep', flush=True); time.sleep(600)")
    assert "Submitted" in slurm_says("sbatch", "--nodes=1", "--array=0-1", SBATCH, "--http-port=0", script)
    wait_for(lambda: slurm_output(host).count("asleep") == 2)
    last = slurm_says("scontrol", "show", "job", "1_1")
    assert last.startswith("JobId=1 ") and "MinMemoryNode=0" in last, last  # it has the array's own id
    slurm_says("scancel", "--signal=USR1", "1_1")
    wait_for(lambda: "Restarts=1" in slurm_says("scontrol", "show", "job", "1_1"))
    first = slurm_says("scontrol", "show", "job", "1_0")
    assert "JobState=RUNNING" in first and "Restarts=0" in first, first


@pytest.mark.soak
@pytest.mark.timeout(480)
def test_a_stopped_slurm_job_is_not_requeued_and_another_job_continues_its_run(host, slurm_says):
    run_dir = host.folder / "perdure-runs" / "slurm-1"
    assert "Submitted" in slurm_says("sbatch", SBATCH, TALLY)
    wait_for(lambda: (host.folder / "steps-0").exists())
    host.launch(*PERDURE, "stop", run_dir).finish()  # from a machine that cannot reach the nodes
    ended = wait_for(lambda: "JobState=FAILED" in (job := slurm_says("scontrol", "show", "job", "1")) and job)
    assert "ExitCode=3:0" in ended and "Restarts=0" in ended, ended
    assert "Submitted" in slurm_says("sbatch", f"--export=ALL,PERDURE_RUN_DIR={run_dir}", SBATCH, TALLY)
    assert_finishes_with_no_step_redone(host, slurm_says, "2")
