"""A request to stop (SIGTERM, SIGINT and their like), and how much time is left to stop in."""

import logging
import signal
import time

from perdure.state.checkpoints.writer import WRITE_TIMEOUT

_log = logging.getLogger(__name__)

_DEFAULT_GRACE = 30.0  # torchrun's
_WORKERS_SHARE = 0.8  # of --shutdown-timeout; the rest is for writing the newest snapshot


class StopRequest:
    """The first stop signal that the daemon received, and the deadlines that follow from --shutdown-timeout."""

    def __init__(self, shutdown_timeout: int | None) -> None:
        self.signal = 0  # 0 until a signal comes
        self.by_command = False  # the whole job stops, because of `perdure stop`
        self.impatient = False  # a further signal was SIGINT, so the workers get no more time
        self.grace = _DEFAULT_GRACE if shutdown_timeout is None else shutdown_timeout
        self.grace_in_loop = self.grace if shutdown_timeout is None else self.grace * _WORKERS_SHARE
        self._timeout = shutdown_timeout
        self._deadline: float | None = None

    def receive(self, number: int) -> bool:
        """Record a signal, and return whether it is the first."""
        if self.signal:
            self.impatient |= number == signal.SIGINT  # schedulers repeat their signals, but Ctrl-C means hurry
            return False
        self.signal = number
        self.start_the_clock()
        return True

    def start_the_clock(self) -> None:
        if self._timeout is not None:
            self._deadline = time.monotonic() + self._timeout
            _log.debug("the daemon has %d s to stop", self._timeout)

    def time_left(self) -> float:
        """Seconds until the deadline or, if there is none, the time that a checkpoint write is allowed."""
        return WRITE_TIMEOUT if self._deadline is None else self._deadline - time.monotonic()
