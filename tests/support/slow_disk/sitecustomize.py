"""On PYTHONPATH, this makes a process's disk hang in the middle of a chosen checkpoint file.

While the file `slow-disk` exists, an fsync of any path that matches the pattern in it does not return.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

fsync = os.fsync


def slow_fsync(descriptor):
    with suppress(FileNotFoundError):
        while re.search(Path("slow-disk").read_text(), os.readlink(f"/proc/self/fd/{descriptor}")):
            Path("disk-is-stuck").touch()
            time.sleep(0.01)
    fsync(descriptor)


os.fsync = slow_fsync
