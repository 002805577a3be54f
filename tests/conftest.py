import json
import os
import shutil
import signal
from contextlib import ExitStack

import pytest
from filelock import FileLock
from hypothesis import settings
from playwright.sync_api import expect, sync_playwright

pytest.register_assert_rewrite("tests.support")

from tests.support.cluster import Cluster  # noqa: E402
from tests.support.etcd import Etcd  # noqa: E402
from tests.support.forked import Forked  # noqa: E402
from tests.support.launch import CLASSIFIER, Host, unavailable  # noqa: E402
from tests.support.minio import Minio  # noqa: E402

# A shell ignores it in what it starts in the background, and every process here would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Nothing here may call home.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")

settings.register_profile("perdure", deadline=None, derandomize=True, database=None)
settings.load_profile("perdure")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"host", "forked", "etcd", "minio"}.isdisjoint(item.fixturenames):
            item.add_marker("quick")


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    host.close()
    assert host.may_diverge or not host.divergences()


@pytest.fixture
def etcd(tmp_path_factory):
    """A function that starts an etcd."""
    with ExitStack() as started:
        yield lambda **options: started.enter_context(Etcd(tmp_path_factory.mktemp("etcd"), **options))


@pytest.fixture
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def cluster(host, etcd):
    return Cluster(host, etcd())


@pytest.fixture
def page():
    """A tab of a real browser, which reaches no host but this one."""
    program = shutil.which(os.environ.get("CHROMIUM", "chromium")) or unavailable("there is no chromium")
    quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=program, args=quiet).new_page(has_touch=True), []
        page.on("pageerror", errors.append)
        expect.set_options(timeout=60_000)
        yield page
        assert errors == []


@pytest.fixture
def forked(tmp_path):
    return Forked(tmp_path)


@pytest.fixture(scope="session")
def clean_digests(tmp_path_factory, worker_id):
    """What an undisturbed run of the classifier on three ranks ends with. Test processes share one such run."""
    root = tmp_path_factory.getbasetemp()
    result = (root if worker_id == "master" else root.parent) / "clean.json"
    with FileLock(f"{result}.lock"):
        if not result.exists():
            host = Host(tmp_path_factory.mktemp("clean"))
            host.run(CLASSIFIER)
            assert host.steps() == list(range(21))
            assert len(set(host.digests())) == 3
            result.write_text(json.dumps(host.digests()))
    return json.loads(result.read_text())
