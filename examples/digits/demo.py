"""Train twice, once in peace and once with ranks killed on the way, and compare the weights."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import torch

TRAIN = Path(__file__).with_name("train.py")
KILLS = {40: 1, 110: 0, 180: 2, 250: 1}  # from this step on, that rank


class Daemon:
    def __init__(self, run_dir):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        flags = ["--nproc-per-node=3", "--snapshot-every=1", f"--run-dir={run_dir}", f"--http-port={self.port}"]
        on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # so that three ranks fit any machine
        self.process = subprocess.Popen([sys.executable, "-m", "perdure", "run", *flags, TRAIN], env=on_cpu)

    def get(self, route):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET", route)
        return json.load(connection.getresponse())

    def wait_for_step(self, step):
        while self.process.poll() is None:
            with suppress(ConnectionError):  # it is not listening yet
                progress = self.get("/progress")
                if progress["state"] == "training" and progress["step"] >= step:
                    return
            time.sleep(0.02)
        sys.exit(f"the run ended before step {step}")

    def kill(self, rank):
        *_, newest = (event for event in self.get("/events") if event["event"] == "GenerationStarted")
        os.kill(newest["pids"][rank], signal.SIGKILL)


def train(run_dir, kills):
    daemon = Daemon(run_dir)
    try:
        for step, rank in kills.items():
            daemon.wait_for_step(step)
            print(f"\ndemo: kill -9 rank {rank}", flush=True)
            daemon.kill(rank)
        if daemon.process.wait():
            sys.exit("the run failed")
    finally:
        daemon.process.kill()
    return torch.load(run_dir / "weights.pt")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        print("demo: first a clean run", flush=True)
        clean = train(Path(scratch, "clean"), {})
        print(f"\ndemo: now the same run, with {len(KILLS)} kills", flush=True)
        survivor = train(Path(scratch, "killed"), KILLS)
    differing = [key for key in clean if not torch.equal(clean[key], survivor[key])]
    if differing:
        sys.exit(f"\ndemo: the weights differ from the clean run's, in {', '.join(differing)}")
    print(f"\ndemo: after {len(KILLS)} kills, all {len(clean)} tensors equal the clean run's, bit for bit")


if __name__ == "__main__":
    main()
