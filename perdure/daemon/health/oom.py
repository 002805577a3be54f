"""Whether the kernel has killed for want of memory. To the victim's parent that is a SIGKILL like any other."""

import re
import time
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_RECENT = 10.0  # a loader takes five seconds to notice that its worker is dead


class Kills:
    def __init__(self) -> None:
        self._count = _kill_count()
        self._recent_until = 0.0

    def recent(self) -> bool:
        """Ask often: a kill is dated by the first call after it."""
        if (count := _kill_count()) > self._count:
            self._count, self._recent_until = count, time.monotonic() + _RECENT
        return time.monotonic() < self._recent_until


def _kill_count() -> int:
    """In this process's control group, of either version, or else on the whole machine."""
    for path in (*_own_counters(), Path("/proc/vmstat")):
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE):
                return int(count[1])
    return 0


def _own_counters() -> list[Path]:
    with suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        if "memory" in groups:  # a container may see its own group at the root
            return [_CGROUPS / f"memory{group}/memory.oom_control" for group in (groups["memory"], "")]
        return [_CGROUPS / f".{groups.get('', '')}/memory.events"]
    return []
