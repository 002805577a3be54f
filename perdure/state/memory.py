"""How much more memory this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Past a container's limit an allocation does not fail: the kernel kills a process. So that limit counts."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        own = _CGROUPS / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # it has no limit
                limit, used = (int((group / name).read_text()) for name in ("memory.max", "memory.current"))
                counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free.append(limit - used + int(counts["inactive_file"]) + int(counts["active_file"]))
    return min(free)
