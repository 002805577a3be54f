"""From the launch to the first finished step, beside torchrun."""

import argparse
import time
from collections import defaultdict

from benchmarks.contenders import CONTENDERS, RANKS, Contender
from benchmarks.harness import arena, compare


def trial(kind: type[Contender]) -> float:
    with arena() as job:
        launched = time.monotonic()
        kind(job, {"MODEL": "toy"}).start()
        return job.next_step_of_a_new_group(RANKS) - launched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=7)
    options = parser.parse_args()
    seconds = defaultdict(list)
    for _ in range(options.launches):
        for name in ("perdure", "torchrun"):
            seconds[name].append(trial(CONTENDERS[name]))
    compare(f"Launch to the first finished step, toy, {RANKS} ranks", seconds)


if __name__ == "__main__":
    main()
