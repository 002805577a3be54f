"""Three hosts: from the loss of one to the next step that the other two finish."""

import argparse
import signal
import time
from collections import defaultdict

from benchmarks.harness import JOBS, PERDURE, TORCHRUN, arena, compare, signal_tree
from tests.support.etcd import Etcd, free_port

LEASE = 2
# The shortest waits with which torchrun's group still forms on a busy machine.
TUNED = "keep_alive_interval=1,keep_alive_max_attempt=2,last_call_timeout=1,heartbeat_timeout=2"
LOSSES = {"Killed": signal.SIGKILL, "Silent": signal.SIGSTOP}


def time_loss(launcher: str, number: int) -> float:
    with arena() as job, Etcd(job.folder) as etcd:
        with_etcd = ["--rdzv-backend=etcd-v3", f"--rdzv-endpoint={etcd.endpoint}"]
        c10d = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
        command, conf, script = {
            "perdure": ([*PERDURE, *with_etcd], f"ttl={LEASE}", "with_perdure.py"),
            "perdure, c10d": ([*PERDURE, *c10d], f"ttl={LEASE}", "with_perdure.py"),
            "torchrun": ([*TORCHRUN, *c10d], TUNED, "with_torchrun.py"),
        }[launcher]
        command += ["--nnodes=2:3", "--rdzv-id=job", "--local-addr=127.0.0.1"]
        for index in range(3):  # the last is lost, and does not keep the c10d store
            conf_flag = f"--rdzv-conf={conf},is_host={index == 0}"
            last = job.launch([*command, conf_flag, JOBS / script], OMP_NUM_THREADS="1")
        job.next_step_of_a_new_group(3)
        time.sleep(2)  # of steady training
        began = time.monotonic()
        signal_tree(last, number)
        return job.next_step_of_a_new_group(2) - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=5)
    seconds = {loss: defaultdict(list) for loss in LOSSES}
    for _ in range(parser.parse_args().launches):
        for loss, number in LOSSES.items():
            # torchrun leaves a silent host to the collective's timeout, which is half an hour.
            for launcher in ("perdure", "perdure, c10d", *(["torchrun"] if loss == "Killed" else [])):
                seconds[loss][launcher].append(time_loss(launcher, number))
    seconds["Silent"]["the lease + 1 s"] = [LEASE + 1]
    for loss in LOSSES:
        compare(f"{loss} host to the next finished step", seconds[loss])


if __name__ == "__main__":
    main()
