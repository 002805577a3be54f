"""A healthy, uneven job on a machine that is busy with something else must raise no alarm."""

import argparse
import json
import os
import sys
from collections import Counter

from benchmarks.harness import JOBS, PATIENCE, PERDURE, arena

HANG_TIMEOUT = 3  # a hundredth of the default
ALARMS = ("WorkerFailed", "Straggling")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    seconds = 60 * parser.parse_args().minutes
    with arena() as job:
        for _ in os.sched_getaffinity(0):
            job.launch([sys.executable, "-c", "while True: pass"])
        flags = ["--nproc-per-node=3", f"--hang-timeout={HANG_TIMEOUT}"]
        code = job.launch([*PERDURE, *flags, JOBS / "uneven.py", str(HANG_TIMEOUT), str(seconds)]).wait(
            seconds + PATIENCE
        )
        events = [json.loads(line) for line in (job.folder / "run" / "events.jsonl").read_text().splitlines()]
        output = job.output
    counts, steps = Counter(event["event"] for event in events), max(event.get("step") or 0 for event in events)
    alarms = sum(counts[kind] for kind in ALARMS)
    print(
        f"\nFalse alarms in {seconds / 60:g} minutes and {steps:,} steps, with --hang-timeout={HANG_TIMEOUT}: {alarms}"
    )
    if alarms or code:
        sys.exit(output)


if __name__ == "__main__":
    main()
