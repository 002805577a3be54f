"""Waiting for a condition without polling."""

import asyncio
from collections.abc import Callable


class Waiter:
    """Whatever changes the daemon's state calls `wake`; the one task that acts on that state waits here."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()

    async def until(self, condition: Callable[[], object], timeout: float | None) -> bool:
        """Whether `condition` came to hold in time."""
        try:
            async with asyncio.timeout(timeout):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            return bool(condition())
        return True
