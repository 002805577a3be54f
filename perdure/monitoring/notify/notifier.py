"""Turns events into notifications: one host speaks for the job, and repeats are gathered into a digest."""

import asyncio
import re
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from perdure import events
from perdure.errors import shortened
from perdure.monitoring.log_lines import sentence
from perdure.monitoring.notify.receivers import Kind, Message, Receiver, Undelivered, name_of
from perdure.monitoring.progress import Progress

QUIET_TIME = 300.0  # seconds after a message, in which others of its kind wait for a digest

_RETRY_PAUSES = 1.0, 10.0, 60.0
_MOST_WAITING = 20  # for one receiver; the oldest are dropped
_CLOSE_TIMEOUT = 5.0
_MAX_MESSAGE = 1500  # characters


class Notifier:
    """Call it with each event, after `progress` has had it."""

    def __init__(self, receivers: Sequence[Receiver], progress: Progress, run_dir: Path, emit: events.Emit) -> None:
        self._outboxes = [_Outbox(receiver, emit) for receiver in receivers]
        self._progress = progress
        self._run_dir = events.printable(str(run_dir))
        self._sent_at: dict[Kind, float] = {}
        self._held: Counter[Kind] = Counter()
        self._latest: dict[Kind, str] = {}  # of the held ones, oldest first
        self._timer: asyncio.TimerHandle | None = None
        self._storage_up = True
        self._told_of_the_rendezvous = False

    def __call__(self, event: events.Event) -> None:
        if not self._outboxes or not (kind := self._kind_of(event)):
            return
        text = sentence(event) or kind
        if isinstance(event, events.RunEnded):
            self._send_digest()
        if time.monotonic() - self._sent_at.get(kind, -QUIET_TIME) >= QUIET_TIME:
            self._send(self._message(kind, text))
            return
        self._held[kind] += 1
        self._latest.pop(kind, None)
        self._latest[kind] = text
        self._timer = self._timer or asyncio.get_running_loop().call_later(QUIET_TIME, self._send_digest)

    async def close(self) -> None:
        """Give the last messages a few seconds. By now the job has ended, and its state is saved."""
        self._send_digest()
        await asyncio.gather(*(asyncio.to_thread(outbox.close, _CLOSE_TIMEOUT) for outbox in self._outboxes))

    def _kind_of(self, event: events.Event) -> Kind | None:
        progress = self._progress
        storage_was_up, self._storage_up = self._storage_up, progress.storage_up
        # Without the rendezvous no new leader can be chosen, and the old one may be what was lost.
        speaks = progress.leads or not progress.seats or (progress.is_deputy and not progress.rendezvous_up)
        match event:
            case events.HealthCheckFailed():
                return "unfit host"
            case events.RendezvousChanged(None) if self._told_of_the_rendezvous:
                self._told_of_the_rendezvous = False
                return "rendezvous recovered"
            case _ if not speaks:
                return None
            case events.Waiting() if progress.seats and not progress.rendezvous_up and not self._told_of_the_rendezvous:
                self._told_of_the_rendezvous = True
                return "rendezvous failing"
            case events.WorkerFailed() if event.cause not in ("refusal", "debugger"):  # the run's end tells of those
                return "failure"
            case events.Resumed(recovery_seconds=float()):
                return "recovery"
            case events.ResumeDiverged():
                return "divergence"
            case events.CheckpointFailed() if storage_was_up:
                return "storage failing"
            case events.StorageRecovered():
                return "storage recovered"
            case events.RunEnded(outcome):
                return outcome
        return None

    def _send_digest(self) -> None:
        if timer := self._timer:
            timer.cancel()
            lines = (
                f"{kind}: {self._held[kind]:,} more, the last being: {text}" for kind, text in self._latest.items()
            )
            self._send(replace(self._message("digest", "\n".join(lines)), counts=dict(self._held)))
            self._sent_at |= dict.fromkeys(self._held, time.monotonic())
            self._timer, self._held, self._latest = None, Counter(), {}

    def _message(self, kind: Kind, text: str) -> Message:
        run_id, host = self._progress.run_id, events.printable(socket.gethostname())
        title = " ".join(["perdure run", *re.findall(r"\w+", run_id)]) + f": {kind}"
        text = shortened(text, _MAX_MESSAGE)
        return Message(kind, title, text, run_id, self._run_dir, host, self._progress.step, time.time())

    def _send(self, message: Message) -> None:
        self._sent_at[message.kind] = time.monotonic()
        for outbox in self._outboxes:
            outbox.put(message)


class _Outbox:
    """Delivers to one receiver on a thread, so that it holds up neither the daemon nor another receiver."""

    def __init__(self, receiver: Receiver, emit: events.Emit) -> None:
        self._receiver = receiver
        self._emit = emit
        self._waiting: deque[Message] = deque(maxlen=_MOST_WAITING)
        self._changed = threading.Condition()
        self._closing = self._failing = False
        self._thread = threading.Thread(target=self._deliver_all, name="perdure-notify", daemon=True)
        self._thread.start()

    def put(self, message: Message) -> None:
        with self._changed:
            self._waiting.append(message)
            self._changed.notify()

    def close(self, timeout: float) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(timeout)

    def _deliver_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                if not self._waiting:
                    return
                message = self._waiting.popleft()
            pauses = iter(_RETRY_PAUSES)
            while not self._deliver(message) and not self._closing and (pause := next(pauses, 0)):
                with self._changed:
                    self._changed.wait_for(lambda: self._closing, pause)

    def _deliver(self, message: Message) -> bool:
        try:
            self._receiver.send(message)
        except Undelivered as reason:
            if not self._failing:
                self._emit(events.Notice(f"cannot deliver to {name_of(self._receiver.url)}: {reason}"))
            self._failing = True
        else:
            self._failing = False
        return not self._failing
