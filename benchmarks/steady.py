"""What a snapshot at every step adds to a transformer's step, beside bare DDP that saves nothing."""

import argparse
import signal
import statistics
import time
from itertools import pairwise

from benchmarks.harness import JOBS, PATIENCE, PERDURE, TORCHRUN, arena, signal_tree
from perdure.events import SnapshotTaken
from perdure.monitoring import journal

RANKS, STEPS_A_TURN = 2, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--batch", default="16", help="sequences of 64 tokens in a step")
    options = parser.parse_args()
    variables = {"MODEL": "transformer", "BATCH": options.batch, "SAVES": "never"}
    ranks = f"--nproc-per-node={RANKS}"
    with arena() as bare, arena() as ours:
        launchers = {
            bare: bare.launch(
                [*TORCHRUN, "--monitor-interval=0.1", "--standalone", ranks, JOBS / "with_torchrun.py"], **variables
            ),
            ours: ours.launch([*PERDURE, ranks, JOBS / "with_perdure.py"], **variables),
        }
        for job in launchers:
            job.next_step_of_a_new_group(RANKS)

        def turn(job) -> float:
            """The two take turns, for a machine drifts by more than they differ."""
            for other, launcher in launchers.items():
                signal_tree(launcher, signal.SIGCONT if other is job else signal.SIGSTOP)
            began = time.monotonic()
            while len(ends := [s.time for s in job.steps if s.rank == 0 and s.time > began]) <= STEPS_A_TURN:
                if time.monotonic() > began + PATIENCE:
                    raise TimeoutError((job.folder / "output").read_text())
                time.sleep(0.1)
                job.catch_up()
            return statistics.mean(later - earlier for earlier, later in pairwise(ends))

        pairs = [(turn(bare), turn(ours)) for _ in range(options.turns + 2)][2:]  # the first fill the slots
        stalls = [
            event.stall for event in journal.read(ours.folder / "run/events.jsonl") if type(event) is SnapshotTaken
        ]
    added = [ours / bare - 1 for bare, ours in pairs]
    print(
        f"\nA transformer's step, {RANKS} ranks, a batch of {options.batch}\n"
        f"  bare DDP {statistics.median(bare for bare, _ in pairs):.3f} s, "
        f"perdure {statistics.median(added):+.1%}  ({min(added):+.1%} to {max(added):+.1%}, n={len(added)})\n"
        f"  a snapshot's stall {statistics.median(stalls[1:]) * 1000:.0f} ms  (n={len(stalls) - 1})"
    )


if __name__ == "__main__":
    main()
