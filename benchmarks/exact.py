"""What exact mode costs over plain accumulation, in time and in memory."""

import argparse
import json
import signal
import statistics
from contextlib import suppress

import psutil

from benchmarks.harness import JOBS, PERDURE, arena, signal_tree

TURN = 3  # seconds


def measure(model: str, ranks: int, each: int, steps: int, **variables: str) -> list[dict[str, float]]:
    """Of a plain job and an exact one. They take turns, for a machine drifts by more than they differ."""
    flags = [f"--nproc-per-node={ranks}", "--snapshot-every=1000", "--max-restarts=0", JOBS / "accumulating.py"]
    with arena() as plain, arena() as exact:
        launchers = [
            job.launch([*PERDURE, *flags, mode, model, str(ranks * each), str(steps)], **variables)
            for job, mode in ((plain, "plain"), (exact, "exact"))
        ]
        while running := [launcher for launcher in launchers if launcher.poll() is None]:
            for launcher in running:
                for other in running:
                    signal_tree(other, signal.SIGCONT if other is launcher else signal.SIGSTOP)
                with suppress(psutil.TimeoutExpired):
                    launcher.wait(TURN)
        if any(launcher.returncode for launcher in launchers):
            raise RuntimeError("".join(job.output for job in (plain, exact)))
        return [json.loads((job.folder / "result").read_text()) for job in (plain, exact)]


def time_taken(model: str, ranks: int, each: int, launches: int) -> None:
    pairs = [[result["step"] for result in measure(model, ranks, each, 120 // ranks)] for _ in range(launches)]
    added = [exact / plain - 1 for plain, exact in pairs]
    print(
        f"  {model:12} {ranks} ranks x {each}: plain {statistics.median(plain for plain, _ in pairs) * 1000:6.1f} ms, "
        f"exact {statistics.median(added):+6.1%}  ({min(added):+.1%} to {max(added):+.1%}, n={launches})",
        flush=True,
    )


def memory_taken(each: int) -> None:
    # With this, what is freed goes back to the system at once, and the peak is that of live tensors.
    plain, exact = measure("wide", 2, each, 2, MALLOC_MMAP_THRESHOLD_="65536")
    print(f"  {each:3} micro-batches a rank: {(exact['peak'] - plain['peak']) / plain['gradient']:+.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=3)
    launches = parser.parse_args().launches
    print("\nA step, by ranks x micro-batches a rank")
    for model in ("convnet", "transformer"):
        for ranks, each in ((2, 4), (3, 5)):
            time_taken(model, ranks, each, launches)
    print("\nExact mode's extra peak memory, in copies of the gradient")
    for each in (4, 16, 64):
        memory_taken(each)


if __name__ == "__main__":
    main()
