"""`perdure doctor` on a fit host, and each check on what it is meant to find."""

import asyncio
import errno
import fcntl
import os
import re
import socket
import sys
from importlib import metadata

import pytest
from torch.distributed.elastic.rendezvous import RendezvousParameters

from perdure.daemon.rendezvous.settings import Settings
from perdure.doctor import estimates, rendezvous, storage
from perdure.doctor import host as host_checks
from perdure.doctor.recovery import TinyJob
from perdure.errors import UsageError
from perdure.run.directory import RunDir
from perdure.run.launch import Launch
from perdure.state.cadence import Interval
from perdure.state.sizes import parse_size
from tests.support.etcd import free_port
from tests.support.fake_nvml import FakeNvml
from tests.support.launch import IMPORTS, PERDURE, SCRIPTS


def verdicts(results):
    results = list(results)
    assert all(result.advice for result in results if result.verdict in ("FAILED", "warning"))
    return [result.verdict for result in results]


def lines(output, verdict):
    return re.findall(rf"^{verdict} +(\w+(?: \w+)?)  +(.*)", output, re.MULTILINE)


def try_rendezvous(backend, endpoint, **conf):
    return asyncio.run(rendezvous.check(Settings(RendezvousParameters(backend, endpoint, "job", 1, 2, **conf))))


@pytest.mark.soak
def test_a_fit_host_passes_whatever_the_users_settings_and_nothing_is_left(host):
    env = {"PERDURE_HEALTH_CHECK": "echo >> checked", "PERDURE_RESUME_FROM": "elsewhere", "PET_MAX_RESTARTS": "0"}
    output = host.launch(*PERDURE, "doctor", "--run-dir=runs/new", "--state-size=100MB", env=env).finish().output
    recoveries = [text for subject, text in lines(output, "ok") if subject == "recovery"]
    assert [re.match(r"with --recovery (\S+),.* the same bits", text)[1] for text in recoveries] == [
        "restart",
        "in-place",
    ]
    assert "a snapshot of 100.0 MB takes" in output and output.endswith("this host is fit to train\n")
    assert (host.folder / "checked").read_text() == "\n"
    assert [path.name for path in host.folder.iterdir() if not path.name.startswith("output-")] == ["checked"]


def test_every_failed_check_is_reported_with_what_to_do(host):
    nvml = FakeNvml(host.folder / "nvml")
    nvml.set(1, {"ecc": 1})
    host.write("file", "")
    host.write("flags.yaml", "health-check: echo the key is $MY_SECRET; false\nrun-dir: file/run")
    flags = "--config=flags.yaml", "--nproc-per-node=3", "--state-size=900TB", "--nnodes=2"
    flags += "--rdzv-backend=etcd-v3", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    env = IMPORTS | nvml.env | {"CUDA_WORKS": "1", "MY_SECRET": "hunter22"}
    output = host.launch(sys.executable, SCRIPTS / "daemon_with_gpus.py", "perdure", "doctor", *flags, env=env)
    output = output.finish(1).output
    subjects = ["devices", "devices", "health check", "memory", "run directory", "checkpoints", "rendezvous"]
    assert [subject for subject, _ in lines(output, "FAILED")] == subjects
    assert len(re.findall(r"^FAILED.*\n +what to do: \w", output, re.MULTILINE)) == len(subjects)
    assert "GPU 1 has had 1 uncorrectable ECC error" in output and "the key is ***" in output
    assert output.endswith("this host is NOT fit to train: 7 checks failed\n")


@pytest.mark.soak
def test_a_recovery_that_changes_the_bits_fails(tmp_path, monkeypatch):
    def copy_unseeded(source, folder):
        (script := folder / source.name).write_text(source.read_text().replace("torch.manual_seed(job.rank)", ""))
        return script

    monkeypatch.setattr("shutil.copy", copy_unseeded)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    restart, _ = results = list(TinyJob(tmp_path, 1).check())
    assert verdicts(results) == ["FAILED", "skipped"] and "first differs from an undisturbed run" in restart.text


def test_a_package_that_is_too_old_fails(monkeypatch):
    assert "FAILED" not in verdicts(host_checks.versions())
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "2.9.1+cu128" if name == "torch" else real(name))
    (failure,) = (result for result in host_checks.versions() if result.verdict == "FAILED")
    assert failure.text.startswith("torch is 2.9.1+cu128, and perdure needs")


def test_folders_are_checked_without_a_trace(tmp_path):
    assert verdicts(storage.run_directory(tmp_path / "a" / "run")) == ["ok"]
    checkpoints = storage.Storage(tmp_path / "a" / "run", None)
    first, *_, last = results = list(checkpoints.check(room=10**18))
    assert (first.verdict, last.verdict) == ("ok", "FAILED") and verdicts(results) and checkpoints.speed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "text"), [(errno.ENOSYS, "cannot lock a file"), (None, "does not keep a second job")]
)
def test_a_file_system_without_working_locks_fails(tmp_path, monkeypatch, error, text):
    def lock(*_):
        if error:
            raise OSError(error, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", lock)
    (result,) = storage.run_directory(tmp_path)
    assert verdicts([result]) == ["FAILED"] and text in result.text


@pytest.mark.parametrize("error", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_run_is_refused_a_file_system_without_locks_and_told_why(tmp_path, monkeypatch, error):
    def lock(*_):
        raise OSError(error, os.strerror(error))

    monkeypatch.setattr(fcntl, "lockf", lock)
    with pytest.raises(UsageError, match=rf"gives no POSIX locks \(fcntl: {os.strerror(error)}\); mount it"):
        RunDir(tmp_path, Launch.describe("", None, []))


@pytest.mark.parametrize(
    ("own", "groups", "warned"),
    [
        ("0::/", {".": 1}, True),
        ("0::/pods/one", {"pods": 1, "pods/one": 0}, True),
        ("0::/pods/one", {"pods/one": 0, "pods/other": 1}, False),
        ("4:memory:/pods/one\n0::/", {}, False),
    ],
)
def test_a_cgroup_that_is_oom_killed_as_a_whole_gets_a_warning(tmp_path, monkeypatch, own, groups, warned):
    (tmp_path / "own").write_text(f"{own}\n")
    for group, value in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / group / "memory.oom.group").write_text(f"{value}\n")
    monkeypatch.setattr(host_checks, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_checks, "_OWN_CGROUPS", tmp_path / "own")
    assert (
        verdicts(each for each in host_checks.memory(None) if "memory.oom.group" in each.text) == ["warning"] * warned
    )


@pytest.mark.soak
def test_an_object_store_is_written_to_and_wrong_credentials_fail(minio, monkeypatch, tmp_path):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    checkpoints = storage.Storage(tmp_path, "s3://bucket/run")
    assert verdicts(checkpoints.check(None)) == ["ok"] and not minio.files.find("bucket")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-password")
    (result,) = checkpoints.check(None)
    assert result.verdict == "FAILED" and "credentials" in result.advice


def test_one_etcd_server_that_answers_is_enough(etcd):
    live, dead = etcd().endpoint, f"127.0.0.1:{free_port()}"
    assert verdicts(try_rendezvous("etcd-v3", f"{dead},{live}"))[:2] == ["warning", "ok"]
    (refused,) = try_rendezvous("etcd-v3", live, user="someone", password="a password")
    assert verdicts([refused]) == ["FAILED"] and "has no users" in refused.text


def test_the_port_of_an_embedded_store_is_tried_from_either_side():
    endpoint = f"127.0.0.1:{(port := free_port())}"

    def first_lines():
        return [try_rendezvous("c10d", endpoint, is_host=is_host)[0] for is_host in ("true", "false")]

    assert verdicts(first_lines()) == ["ok", "warning"]
    with socket.create_server(("127.0.0.1", port)):
        assert verdicts(first_lines()) == ["warning", "ok"]


def test_speeds_become_times():
    (snapshot,) = estimates.for_snapshots(parse_size("40GB"), 20e9)
    assert snapshot.text.endswith("takes about 2 s, which is 2% of the time with one every 100 s")
    slow = estimates.for_checkpoints(parse_size("40 gb"), 100e6, Interval.parse("5m"))
    assert [(result.verdict, result.text[:40]) for result in slow] == [
        ("warning", "a checkpoint of 40.0 GB takes about 400 ")
    ]


def test_sizes_are_parsed_or_refused():
    assert [parse_size(text) for text in ("1.5G", "2GiB", "12")] == [1_500_000_000, 2 << 30, 12]
    for text in ("", "0", "-1GB", "large", "1e9"):
        with pytest.raises(ValueError, match="is not a size"):
            parse_size(text)
