"""The data path at larger sizes: snapshots on two ranks, frozen weights, and the bytes that a restore reads."""

import argparse
import json

from benchmarks.harness import JOBS, PATIENCE, PERDURE, Arena, arena

MB = 10**6


def run(job: Arena, kind: str, size: int, steps: int, *flags: str) -> list[dict[str, float]]:
    command = [*PERDURE, "--nproc-per-node=2", *flags, JOBS / "shares.py", kind, str(size), str(steps)]
    if job.launch(command).wait(10 * PATIENCE):
        raise RuntimeError(job.output)
    return [json.loads((job.folder / f"results-{rank}").read_text()) for rank in range(2)]


def stored(job: Arena) -> list[int]:
    """The size of each file in the checkpoints. Hard links count once."""
    files = (path.stat() for path in job.folder.glob("run/checkpoints/step-*/*"))
    return list({file.st_ino: file.st_size for file in files}.values())


def snapshots(kind: str, size: int) -> None:
    with arena() as job:
        ranks = run(job, kind, size, 30)
    bare, snapshot = (max(rank[name] for rank in ranks) for name in ("bare copy", "snapshot"))
    bare, copied = (2 * bare, "the model") if kind == "frozen" else (bare, "a rank's share")
    memory = sum(rank["memory"] for rank in ranks)
    print(
        f"  {kind:10} {size // MB:5} MB  {snapshot * 1000:6.1f} ms, {snapshot / bare:5.3f} x a bare copy of {copied} "
        f"({bare * 1000:.1f} ms); the slots take {memory / size:.2f} x the state"
    )


def frozen_on_disk(size: int) -> None:
    with arena() as job:
        for steps in range(1, 5):  # a checkpoint each, of which three are kept
            run(job, "frozen", size, steps)
        print(f"\nThree checkpoints with 99% frozen take {sum(stored(job)) / size:.2f} models")


def restore(size: int) -> None:
    with arena() as job:
        fresh = run(job, "sharded", size, 1)
        checkpoint = sum(stored(job))
        resumed = run(job, "sharded", size, 2)
    # Imports read files too, so what a new run reads is taken off.
    read = sum(after["read"] - before["read"] for before, after in zip(fresh, resumed, strict=True))
    read += resumed[0]["read by the daemon"] - fresh[0]["read by the daemon"]
    print(f"Restoring FSDP2's shards reads {read / checkpoint:.3f} checkpoints")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 400, 2000])
    print("\nSnapshots on two ranks")
    for size in parser.parse_args().megabytes:
        snapshots("replicated", size * MB)
        snapshots("frozen", size * MB)
    frozen_on_disk(400 * MB)
    restore(400 * MB)


if __name__ == "__main__":
    main()
