"""Starting real launchers in a test's folder, and looking at what they did."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from perdure.faults import environment as planting

TESTS = Path(__file__).parents[1]
SCRIPTS = TESTS / "scripts"
CLASSIFIER = SCRIPTS / "classifier.py"
EXPERIMENT = SCRIPTS / "experiment.py"
IMPORTS = {"PYTHONPATH": str(TESTS.parent)}  # for a script that uses `tests.support`
PERDURE = [sys.executable, "-P", "-m", "perdure"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE = 120
NOT_INHERITED = {"OMP_NUM_THREADS", "TORCHINDUCTOR_CACHE_DIR"}  # importing torch's compiler sets the second


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def find_server(name):
    unpacked = TESTS.parent / ".servers"
    found = shutil.which(
        name, path=os.pathsep.join([*map(str, unpacked.glob("*/*bin")), os.environ["PATH"], "/usr/sbin"])
    )
    return found or unavailable(f"there is no {name}, installed or in .servers")


def wait_for(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.01)
    return result


def logged_in(run_dir):
    """Each name's values by step."""
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    steps = [row.pop("step") for row in rows]
    assert steps == sorted(set(steps))
    values = {}
    for step, row in zip(steps, rows, strict=True):
        for name, value in row.items():
            values.setdefault(name, {})[step] = value
    return values


class Run:
    def __init__(self, folder, command, env, **streams):
        self.folder = folder
        self._tag = secrets.token_hex(8)
        self._output = folder / f"output-{self._tag}"
        with self._output.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | streams
            env = env | {"TEST_RUN_TAG": self._tag}
            self.process = subprocess.Popen(
                [*map(str, command)], cwd=folder, env=env, start_new_session=True, **streams
            )

    @property
    def output(self):
        return self._output.read_text()

    def finish(self, code=0, patience=PATIENCE):
        assert self.process.wait(patience) == code, self.output
        return self

    def wait_until(self, condition):
        def holds():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_for(holds)

    def wait_for_file(self, name):
        self.wait_until((self.folder / name).exists)

    def wait_for_output(self, pattern):
        return self.wait_until(lambda: re.search(pattern, self.output))

    @property
    def url(self):
        return self.wait_for_output(r"http://\S+(?=\n)")[0]

    def get(self, route):
        url = self.url
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + route, timeout=30) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def processes(self):
        """Every living process that this run started, wherever in the tree it has ended up."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_RUN_TAG") == self._tag:
                    found.append(process)
        return found

    def signal_all(self, number):
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(number)

    def events(self, kind):
        return [event for event in json.loads(self.get("/events")[1]) if event["event"] == kind]

    def progress(self):
        return json.loads(self.get("/progress")[1])

    def kill(self):
        self.signal_all(signal.SIGSTOP)  # so that no part of it lives to report the death of another
        self.signal_all(signal.SIGKILL)
        self.process.wait()


class Host:
    """A folder to launch in. Scripts leave their results there, and the run directory is `run`."""

    def __init__(self, folder):
        self.folder = folder
        self.run_dir = folder / "run"
        self.may_diverge = False  # or else the `host` fixture fails a test in which a resume was not exact
        self._runs = []

    def launch(self, *command, faults=(), env=None, **streams):
        inherited = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
        ours = planting(faults, self.folder) | {"CUDA_VISIBLE_DEVICES": ""}
        self._runs.append(Run(self.folder, command, inherited | ours | (env or {}), **streams))
        return self._runs[-1]

    def start(self, *words, ranks=3, **options):
        flags = [f"--nproc-per-node={ranks}", "--run-dir=run", "--snapshot-every=1", "--http-port=0"]
        return self.launch(*PERDURE, "run", *flags, *words, **options)

    def run(self, *words, code=0, **options):
        return self.start(*words, **options).finish(code)

    def run_unported(self, script, *arguments, ranks=2, **options):
        """Under torchrun, for a result to compare with."""
        flags = ["--standalone", f"--nproc-per-node={ranks}"]
        return self.launch(*TORCHRUN, *flags, SCRIPTS / "without_shutdown.py", script, *arguments, **options).finish()

    def command(self, *words, code=0, **options):
        """The output of a command such as `perdure save`."""
        return self.launch(*PERDURE, *words, **options).finish(code).output

    def status(self, where="run", **options):
        return json.loads(self.command("status", "--json", where, **options))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip())
        return path

    def slow_disk(self, pattern):
        """The environment for a run whose writes to matching files hang until `slow-disk` is removed."""
        self.write("slow-disk", pattern)
        return {"PYTHONPATH": str(TESTS / "support" / "slow_disk")}

    def events(self, kind):
        events = map(json.loads, (self.run_dir / "events.jsonl").read_text().splitlines())
        return [event for event in events if event["event"] == kind]

    def logged(self):
        return logged_in(self.run_dir)

    def digests(self):
        return [path.read_text() for path in sorted(self.folder.glob("digest-*"))]

    def steps(self, rank=0):
        """Each step whose optimizer update this rank made, in order, over all launches."""
        return [int(line) for line in (self.folder / f"steps-{rank}").read_text().split()]

    def checkpoint_steps(self):
        manifests = self.run_dir.glob("checkpoints/step-*/manifest.json")
        return sorted(json.loads(path.read_text())["id"]["step"] for path in manifests)

    def stored(self):
        """The bytes of everything in the run directory but its logs."""
        files = [self.run_dir / "run.json", *self.run_dir.glob("checkpoints/step-*/*")]
        return {path: path.read_bytes() for path in files}

    def divergences(self):
        """What any launch has printed, or any daemon has journalled, of a redone step that differed."""
        files = [*self.folder.glob("output-*"), *self.folder.rglob("events.jsonl"), *self.folder.rglob("events/*")]
        lines = (line for path in files if path.is_file() for line in path.read_bytes().splitlines())
        return [line.decode(errors="replace") for line in lines if b"the resume is not exact" in line]

    def close(self):
        for run in self._runs:
            run.kill()
