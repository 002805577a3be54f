"""The timeouts of the health checks."""

from typing import Self

from msgspec import Struct

from perdure.errors import UsageError

HANG_TIMEOUT = 300.0
STEP_FACTOR = 10
FIRST_STEP_STALL = 30.0

_SHORTEST_STALL, _STALL_FACTOR = 10.0, 5
_STARTUP_FACTOR, _SHORTEST_STARTUP = 12, 120.0


class Limits(Struct, frozen=True):
    """Seconds, from --hang-timeout, --step-timeout and --startup-timeout, and the time allowed to a straggler."""

    hang: float  # 0 for no limits at all
    step: float
    startup: float
    slowness: float | None  # how long a rank may stay slow before its host asks a spare to replace it

    def stall(self, usual_step: float) -> float:
        """How long the job may make no progress before its state says so."""
        return max(min(_SHORTEST_STALL, self.hang / 2 or _SHORTEST_STALL), _STALL_FACTOR * usual_step)

    @classmethod
    def of(cls, hang: float, step: float | None, startup: float | None, slowness: float | None) -> Self:
        if 0 < hang < 1:
            raise UsageError(f"--hang-timeout is at least 1 s, or 0 to turn it off, not {hang:g} s")
        for flag, seconds in (("--step-timeout", step), ("--startup-timeout", startup)):
            if seconds is not None and not hang:
                raise UsageError(f"{flag} has no effect with --hang-timeout=0")
            if seconds is not None and seconds < hang:
                raise UsageError(f"{flag} ({seconds:g} s) is shorter than --hang-timeout ({hang:g} s)")
        startup = startup or max(_STARTUP_FACTOR * hang, _SHORTEST_STARTUP)
        return cls(hang, step or STEP_FACTOR * hang, startup, slowness)
