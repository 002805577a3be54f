"""Faults that a test script inflicts on itself, each once, at points that it names."""

import json
import os
import signal
import time
from pathlib import Path

import psutil

PLANNED = json.loads(os.environ.get("FAULTS", "[]"))


def point(name, step):
    for number, fault in enumerate(PLANNED):
        if (fault["at"], fault["step"], fault["rank"]) == (name, step, int(os.environ.get("RANK", 0))):
            marker = Path(f"fault-{number}")
            if not marker.exists():
                marker.touch()
                ACTIONS[fault["do"]]()


def daemon():
    return psutil.Process().parent().parent()


def fail():
    raise ValueError("a planted fault")


def pause():
    """Until the test, which has seen the marker, removes its `hold` file."""
    while Path("hold").exists():
        time.sleep(0.01)


ACTIONS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "raise": fail,
    "pause": pause,
    "debug": lambda: breakpoint(),
    "kill fork server": lambda: (psutil.Process().parent().kill(), time.sleep(60)),
    "kill daemon": lambda: (daemon().kill(), time.sleep(60)),
}
