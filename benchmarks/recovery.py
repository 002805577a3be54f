"""One host: from a launch to the first finished step, and from a killed rank to the next."""

import argparse
import time
from collections import defaultdict

from benchmarks.harness import JOBS, PERDURE, TORCHRUN, arena, compare

LAUNCHERS = {
    "perdure": (PERDURE, JOBS / "with_perdure.py"),
    "torchrun": ([*TORCHRUN, "--standalone", "--local-addr=127.0.0.1"], JOBS / "with_torchrun.py"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--kills", type=int, default=3, help="in each launch")
    options = parser.parse_args()

    startups, recoveries = defaultdict(list), defaultdict(list)
    for _ in range(options.launches):
        for name, (launcher, script) in LAUNCHERS.items():
            with arena() as job:
                began = time.monotonic()
                job.launch([*launcher, f"--nproc-per-node={options.ranks}", script])
                startups[name].append(job.next_step_of_a_new_group(options.ranks) - began)
                for kill in range(options.kills):
                    time.sleep(1)  # of steady training
                    victim, began = job.worker(kill % options.ranks), time.monotonic()
                    victim.kill()
                    recoveries[name].append(job.next_step_of_a_new_group(options.ranks) - began)
    compare(f"Launch to the first finished step, {options.ranks} ranks", startups)
    compare(f"Kill to the next finished step, {options.ranks} ranks", recoveries)


if __name__ == "__main__":
    main()
