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
ENVIRONMENT = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": ""}
PATIENCE = 120


class Step(NamedTuple):
    time: float
    pid: int
    rank: int
    world_size: int
    number: int
    formation: int

    @property
    def maker(self) -> tuple[int, int]:
        return self.pid, self.formation


class Arena:
    """One job's folder and the launchers that were started in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._launchers: list[psutil.Popen] = []
        self.steps: list[Step] = []
        self._file = (folder / "steps").open("a+")
        self._looked_at = 0

    @property
    def output(self) -> str:
        return (self.folder / "output").read_text()

    def launch(self, command: Sequence[str | Path], **variables: str) -> psutil.Popen:
        with (self.folder / "output").open("a") as output:
            environment = os.environ | ENVIRONMENT | variables
            launcher = psutil.Popen(command, cwd=self.folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
        self._launchers.append(launcher)
        return launcher

    def kill(self, rank: int) -> float:
        """Returns when that was."""
        self.catch_up()
        self._looked_at = len(self.steps)
        victim, now = next(step.pid for step in reversed(self.steps) if step.rank == rank), time.monotonic()
        os.kill(victim, signal.SIGKILL)
        return now

    def catch_up(self) -> None:
        self.steps += [Step(float(when), *map(int, rest)) for when, *rest in map(str.split, self._file.readlines())]

    def next_step_of_a_new_group(self, world_size: int) -> float:
        """When each of its `world_size` workers had finished a step."""
        deadline, old = time.monotonic() + PATIENCE, {step.maker for step in self.steps[: self._looked_at]}
        first: dict[int, Step] = {}
        while len(first) < world_size:
            if self._looked_at == len(self.steps):
                self._look_again(deadline)
                continue
            step, self._looked_at = self.steps[self._looked_at], self._looked_at + 1
            if step.maker not in old and step.world_size == world_size:
                first.setdefault(step.rank, step)
        return max(step.time for step in first.values())

    def await_step(self, number: int) -> None:
        deadline = time.monotonic() + PATIENCE
        while not self.steps or self.steps[-1].number < number:
            self._look_again(deadline)

    def close(self) -> None:
        for launcher in self._launchers:
            signal_tree(launcher, signal.SIGKILL)
            launcher.wait()
        self._file.close()

    def _look_again(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"no step was made:\n{self.output[-5000:]}")
        time.sleep(0.05)  # the times are the workers' own, so this does not blur them
        self.catch_up()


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
    """Print each launcher's median and range, and its ratio to the first one's, which is perdure's."""
    print(f"\n{measure}")
    ours = statistics.median(next(iter(seconds.values())))
    for launcher, samples in seconds.items():
        median = statistics.median(samples)
        spread = f"{min(samples):.3f} to {max(samples):.3f}, n={len(samples)}"
        print(f"  {launcher:42} {median:7.3f} s  ({spread})  {median / ours:5.2f} x perdure's")
