"""Starting launchers in a scratch folder, timing their steps from outside, and printing the result."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

JOBS = Path(__file__).with_name("jobs")
PERDURE = [sys.executable, "-m", "perdure", "run", "--snapshot-every=1", "--run-dir=run", "--http-port=0"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1000", "--monitor-interval=0.01"]
# Without the first, torchrun sometimes never recovers: its ranks dial the last attempt's ports.
ENVIRONMENT = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CUDA_VISIBLE_DEVICES": ""}
PATIENCE = 120


class Step(NamedTuple):
    time: float
    pid: int
    rank: int
    world_size: int


class Arena:
    """One job's folder and the launchers that were started in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._launchers: list[psutil.Popen] = []
        self._steps = (folder / "steps").open("a+")
        self._workers: dict[int, int] = {}  # the pids of the group that stepped last, by rank

    def launch(self, command: Sequence[str | Path], **variables: str) -> psutil.Popen:
        with (self.folder / "output").open("a") as output:
            environment = os.environ | ENVIRONMENT | variables
            launcher = psutil.Popen(command, cwd=self.folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
        self._launchers.append(launcher)
        return launcher

    def worker(self, rank: int) -> psutil.Process:
        return psutil.Process(self._workers[rank])

    def next_step_of_a_new_group(self, world_size: int) -> float:
        """When `world_size` new workers had each finished a step."""
        deadline, old = time.monotonic() + PATIENCE, set(self._workers.values())
        first: dict[int, Step] = {}
        while len(first) < world_size:
            if not (line := self._steps.readline()):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no step was made:\n{(self.folder / 'output').read_text()}")
                time.sleep(0.05)  # the times are the workers' own, so this does not blur them
                continue
            when, *numbers = line.split()
            step = Step(float(when), *map(int, numbers))
            if step.pid not in old and step.world_size == world_size:
                first.setdefault(step.rank, step)
        self._workers = {rank: step.pid for rank, step in first.items()}
        return max(step.time for step in first.values())

    def close(self) -> None:
        for launcher in self._launchers:
            signal_tree(launcher, signal.SIGKILL)
            launcher.wait()
        self._steps.close()


@contextmanager
def arena() -> Iterator[Arena]:
    with tempfile.TemporaryDirectory() as folder:
        made = Arena(Path(folder))
        try:
            yield made
        finally:
            made.close()


def tree(root: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [root, *root.children(recursive=True)]
    return []


def signal_tree(root: psutil.Process, number: int) -> None:
    for process in tree(root):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def compare(measure: str, seconds: Mapping[str, Sequence[float]]) -> None:
    """Print each launcher's median and range, and its ratio to perdure's."""
    print(f"\n{measure}")
    ours = statistics.median(seconds["perdure"])
    for launcher, samples in seconds.items():
        median = statistics.median(samples)
        spread = f"{min(samples):.3f} to {max(samples):.3f}, n={len(samples)}"
        print(f"  {launcher:16} {median:7.3f} s  ({spread})  {median / ours:5.2f} x perdure's")
