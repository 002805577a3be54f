"""What a snapshot at every step adds to a transformer's step, beside bare DDP that saves nothing."""

import argparse
import signal
import statistics
import time
from itertools import cycle

import psutil

from benchmarks.harness import JOBS, PERDURE, TORCHRUN, Arena, arena, signal_tree, tree

RANKS = 2
WARM_UP = 3  # steps, in which the slots are first filled
TURN = 0.1  # seconds. A shared machine's speed drifts from one step to the next by more than the two jobs differ.
REPORT_TIME = 5  # seconds for a launcher to say why one of its processes ended
# By default malloc hands some memory back at each step. How much is luck, and faulting it in again costs up to 3%.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
_RANKS = f"--nproc-per-node={RANKS}"
COMMANDS = {
    "bare DDP": [*TORCHRUN, "--monitor-interval=0.1", "--standalone", _RANKS, JOBS / "with_torchrun.py"],
    "perdure": [*PERDURE, _RANKS, JOBS / "with_perdure.py"],
    "perdure in place": [*PERDURE, "--recovery=in-place", _RANKS, JOBS / "with_perdure.py"],
}


class Runner:
    """A job that runs only in its turns, and has a clock that stands still between them."""

    def __init__(self, job: Arena, name: str, batch: int) -> None:
        launcher = job.launch(COMMANDS[name], MODEL="transformer", BATCH=str(batch), SAVES="never", **_KEEP_MEMORY)
        job.await_step(WARM_UP)
        self._job = job
        self._processes = tree(launcher)
        self._turns: list[tuple[float, float]] = []
        self._signal(signal.SIGSTOP)

    def take_turn(self) -> None:
        began = time.monotonic()
        self._signal(signal.SIGCONT)
        time.sleep(TURN)
        self._signal(signal.SIGSTOP)
        self._turns.append((began, time.monotonic()))

    def mean_step(self) -> float:
        self._job.catch_up()
        first, *later = (step.time for step in self._job.steps if step.rank == 0 and step.time > self._turns[0][0])
        return sum(max(0, min(ended, later[-1]) - max(began, first)) for began, ended in self._turns) / len(later)

    def _signal(self, number: int) -> None:
        try:
            for process in self._processes:
                process.send_signal(number)
        except psutil.NoSuchProcess as error:
            signal_tree(self._processes[0], signal.SIGCONT)
            time.sleep(REPORT_TIME)
            raise RuntimeError(f"process {error.pid} has ended:\n{self._job.output}") from None


def mean_steps(names: list[str], batch: int, seconds: float) -> list[float]:
    """Of two jobs, which are launched in the order given."""
    with arena() as first, arena() as second:
        runners = [Runner(job, name, batch) for job, name in zip((first, second), names, strict=True)]
        deadline, turns = time.monotonic() + seconds, cycle(runners)
        while time.monotonic() < deadline:
            next(turns).take_turn()
        return [runner.mean_step() for runner in runners]


def compare(baseline: str, name: str, batch: int, seconds: float, launch: int) -> tuple[float, float]:
    """The baseline's step, and the share that `name` adds to it."""
    order = -1 if launch % 2 else 1  # the job that is launched second can be 1% faster
    bare, other = mean_steps([baseline, name][::order], batch, seconds)[::order]
    return bare, other / bare - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=4, help="of each job, which is first in every other one")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 64], help="sequences of 64 tokens in a step")
    parser.add_argument("--against", choices=list(COMMANDS), default="perdure", help="bare DDP again shows the noise")
    parser.add_argument("--baseline", choices=list(COMMANDS), default="bare DDP")
    options = parser.parse_args()
    print(f"\nWhat {options.against} adds to a transformer's step on {RANKS} ranks, under {options.baseline}")
    for batch in options.batches:
        pairs = [compare(options.baseline, options.against, batch, options.seconds, n) for n in range(options.launches)]
        steps, added = zip(*pairs, strict=True)
        spread = f"{min(added):+.1%} to {max(added):+.1%}, n={len(added)}"
        print(f"  a batch of {batch}, {statistics.median(steps):.2f} s: {statistics.median(added):+.1%}  ({spread})")


if __name__ == "__main__":
    main()
