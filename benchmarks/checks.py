"""What the checks for hangs, stragglers, bad numbers and corruption add to a step of 100 ms."""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.harness import JOBS, PERDURE, arena, tree

RANKS = 2
FLAGS = {"on": [], "off": ["--hang-timeout=0", "--on-bad-numbers=ignore", "--compare-every=never"]}


def cpu_seconds(root: psutil.Process) -> float:
    """Of every thread of the daemon and the workers. The scheduler counts in nanoseconds, and `times` does not."""
    counts = (path for process in tree(root) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in counts) / 1e9


def measure(checks: str, seconds: float) -> tuple[float, float]:
    """A step's mean wall time, and its CPU time for each rank."""
    with arena() as job:
        daemon = job.launch([*PERDURE, f"--nproc-per-node={RANKS}", *FLAGS[checks], JOBS / "paced.py", checks])
        job.next_step_of_a_new_group(RANKS)
        time.sleep(2)  # for the slots to be touched
        before, began = cpu_seconds(daemon), time.monotonic()
        time.sleep(seconds)
        load = (cpu_seconds(daemon) - before) / (time.monotonic() - began)
        lines = map(str.split, (job.folder / "steps").read_text().splitlines())
        ends = [float(when) for when, _, rank, *_ in lines if rank == "0" and float(when) > began]
    step = (ends[-1] - ends[0]) / (len(ends) - 1)
    return step, load * step / RANKS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=10, help="in each launch")
    options = parser.parse_args()
    samples = defaultdict(list)
    for _ in range(options.launches):
        for checks in FLAGS:
            samples[checks].append(measure(checks, options.seconds))
    step = statistics.median(wall for wall, _ in samples["off"])
    print(f"\nWhat the checks add to a step of {step * 1000:.1f} ms")
    for index, name in enumerate(("wall time", "CPU time a rank")):
        added = [(on[index] - off[index]) / step for on, off in zip(samples["on"], samples["off"], strict=True)]
        print(f"  {name:16} {statistics.median(added):6.2%}  ({min(added):.2%} to {max(added):.2%}, n={len(added)})")


if __name__ == "__main__":
    main()
