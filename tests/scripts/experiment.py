"""`experiment.py KIND`, in exact mode. It runs until `enough` exists, and does any action that `order-DAEMON` names."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from faults import ACTIONS, daemon

import perdure
from tests.support.experiments import train


def publish_place(job):
    scratch = Path(f"scratch-{os.getpid()}")
    scratch.write_text(json.dumps({"rank": job.rank, "world_size": job.world_size, "step": job.step}))
    scratch.replace(f"place-{daemon().pid}")
    with suppress(FileNotFoundError):
        ACTIONS[Path(f"order-{daemon().pid}").replace(f"obeyed-{os.getpid()}").read_text()]()
    time.sleep(0.02)
    if os.path.exists("enough"):
        job.stop()


job = perdure.init(exact=not os.environ.get("INEXACT"))
digest = train(job, sys.argv[1], 10**6, publish_place)
Path(f"digest-{job.rank}").write_text(f"{job.step} {digest}")
