"""What a snapshot stalls and a restore takes, beside a bare copy and `dcp.async_save`; and the memory over time."""

import argparse
import json
import statistics
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import JOBS, PATIENCE, PERDURE, arena
from tests.support.etcd import free_port

# Parameters, and elements in each. AdamW keeps two more tensors like each parameter, and a count of steps.
STATES = {"100 MB": (8, 1_041_667), "1 GB": (8, 10_416_667), "3,000 small tensors, 49 MB": (1000, 4096)}


def measure(parameters: int, elements: int) -> dict[str, float]:
    with arena() as job:
        launcher = job.launch(
            [*PERDURE, "--max-restarts=3", JOBS / "copies.py", str(parameters), str(elements)], OMP_NUM_THREADS="1"
        )
        if launcher.wait(10 * PATIENCE):
            raise RuntimeError(job.output)
        samples = json.loads((job.folder / "samples").read_text())
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def snapshot_memory(daemon: psutil.Process) -> int:
    """Of all the memory files that it holds, its peer's copies included."""
    sizes = {}
    for link in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:perdure" in str(link.readlink()):
                status = link.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def memory_over_time() -> None:
    with arena() as job:
        command = [*PERDURE, "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
        daemon, _ = (job.launch([*command, JOBS / "sharded.py"], OMP_NUM_THREADS="1") for _ in range(2))
        job.next_step_of_a_new_group(2)
        peaks = [0] * 4
        while (step := (job.folder / "steps").read_text().count("\n") // 2) < 1000:
            peaks[step // 250] = max(peaks[step // 250], snapshot_memory(daemon))
            time.sleep(0.005)
        own = int((job.folder / "size").read_text())
    print("\nPeak snapshot memory over a host's state, in each 250 steps, under FSDP2 on two hosts")
    print("  " + "  ".join(f"{peak / own:.2f}" for peak in peaks))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, size in STATES.items():
        medians = measure(*size)
        print(f"\n{name}")
        for measured, seconds in medians.items():
            base = "bare copy, fresh" if measured in ("restore", "bare copy, fresh") else "bare copy"
            print(f"  {measured:24} {seconds * 1000:8.1f} ms  {seconds / medians[base]:6.2f} x {base}")
    memory_over_time()


if __name__ == "__main__":
    main()
