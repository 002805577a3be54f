"""More faults for a test script to inflict on itself, at points that it names."""

import ctypes
import os
import signal
import time
from pathlib import Path

import psutil

from perdure.faults import ACTIONS, point

__all__ = ["ACTIONS", "daemon", "point"]


def daemon():
    return psutil.Process().parent().parent()


def pause():
    """Until the test, which has seen the marker, removes its `hold` file."""
    while Path("hold").exists():
        time.sleep(0.01)


def sleep_forever():
    time.sleep(10**6)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)
    sleep_forever()  # it is woken to give its stack, and must not run on into the next fault


def hold_the_gil():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def spin(seconds=10**6):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


ACTIONS |= {
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "pause": pause,
    "debug": lambda: breakpoint(),
    "kill fork server": lambda: (psutil.Process().parent().kill(), time.sleep(60)),
    "kill daemon": lambda: (daemon().kill(), time.sleep(60)),
    "freeze": freeze,
    "sleep": sleep_forever,
    "hold the GIL": hold_the_gil,
    "spin": spin,
    "work for a while": lambda: spin(5),
}
