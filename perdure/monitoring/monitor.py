"""The daemon's event stream, and all that listens to it."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, get_args

from msgspec.structs import replace

from perdure import events
from perdure.errors import ignoring, shortened
from perdure.monitoring import console, journal
from perdure.monitoring.curves import Points
from perdure.monitoring.history import RunHistory
from perdure.monitoring.metrics import Metrics
from perdure.monitoring.progress import Progress
from perdure.monitoring.run_files import RunFiles
from perdure.monitoring.status import HostStatus, status_of
from perdure.monitoring.terminal import Terminal
from perdure.run.directory import RunDir
from perdure.run.redaction import Redactor

_log = logging.getLogger(__name__)

_TEXTS = ("text", "summary", "traceback", "reason", "problem", "path")
_MAX_TEXT = 1 << 16
_PATIENCE, _PEERS_PATIENCE = 2.0, 0.5  # seconds for which an answer waits for the run's files


class Monitor:
    """Redacts each event, and hands it to the progress, history, metrics, journal, terminal and `listeners`."""

    def __init__(self, run_dir: RunDir, host_id: str, alone: bool, redact: Redactor) -> None:
        """The leader writes the run's journal. In a job of several hosts, each also writes a journal of its own."""
        self._run_dir = run_dir
        self.progress, self.history = Progress(leads=alone), self._history_on_record()
        self.metrics = Metrics(self.progress, self.history)
        self.journal = journal.Journal(run_dir.journal(None if alone else host_id))
        self.ask_peers: Callable[[], Awaitable[Mapping[str, HostStatus]]] | None = None
        self.listeners: list[events.Emit] = []
        self.redact = redact
        self._files = RunFiles(run_dir.path, run_dir.checkpoints, _PATIENCE)
        self._runs_journal = None if alone else journal.Journal(run_dir.journal(None))
        self._host_id = host_id
        self._printed_an_error = False
        self._terminal = Terminal(sys.stderr, self.progress)
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.current_thread()
        self._known_until = self.history.clock.time
        self._before_joining: list[events.Event] | None = None if alone else []
        self.emit(events.Launched())

    def emit(self, event: events.Event) -> None:
        """Any thread may call this."""
        if threading.current_thread() is not self._loop_thread:
            with ignoring(RuntimeError):  # a write that the daemon gave up on has ended after all
                self._loop.call_soon_threadsafe(self.emit, event)
            return
        if texts := {name: text for name in _TEXTS if (text := getattr(event, name, None))}:
            event = replace(event, **{name: shortened(self.redact(text), _MAX_TEXT) for name, text in texts.items()})
        if not isinstance(event, journal.FREQUENT):
            _log.debug("%s", event)
        if isinstance(event, events.Seated):
            self._guarded(self.metrics.catch_up)
        if isinstance(event, events.SnapshotTaken):
            console.disk_reserve.checkpoint_size = event.size * max(1, len(self.progress.seats))
        own: list[events.Emit] = [self.progress, self.history, self.metrics, self.journal, self._terminal]
        for consume in own + self.listeners:
            self._guarded(consume, event)
        if self._runs_journal:
            self._guarded(self._keep_for_the_run, event, self._runs_journal)

    async def host_status(self, with_history: bool) -> HostStatus:
        has_rank_zero = any(seat.id == self._host_id and seat.first_rank == 0 for seat in self.progress.seats)
        curves = await self._files.brief_curves(_PEERS_PATIENCE) if has_rank_zero else {}
        return HostStatus(self.progress.report(), self.history if with_history else None, curves)

    def adopt(self, history: RunHistory) -> None:
        """Take over the leader's history, which goes further back."""
        for name in set(RunHistory.__struct_fields__) - {"write_seconds"}:
            setattr(self.history, name, getattr(history, name))

    async def status(self) -> dict[str, Any]:
        files = await self._files.read()
        heard = dict(await self.ask_peers()) if self.ask_peers else {}
        heard[self._host_id] = HostStatus(self.progress.report())
        self.history.clock.advance(now := time.time())
        leaders = next((each for each in heard.values() if each.history), heard[self._host_id])
        is_own = self.progress.takes_part or self.progress.state in get_args(events.Outcome)
        progress = (heard[self._host_id] if is_own else leaders).progress
        return status_of(progress, self.history, self.progress.seats, heard, files, now)

    async def curves(self, steps: range | None) -> Points:
        return await self._files.curves(steps)

    def close(self) -> None:
        self._terminal.close()
        for each in filter(None, (self.journal, self._runs_journal)):
            each.close()

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        """Keep an error in monitoring from breaking the job. The first is printed, and all go to the debug log."""
        try:
            work(*arguments)
        except Exception as error:
            _log.debug("%s in monitoring: %s", type(error).__name__, self.redact(str(error)))
            if not self._printed_an_error:
                self._printed_an_error = True
                sys.stderr.write(self.redact(traceback.format_exc()))
                sys.stderr.write("perdure: training goes on after an internal error in the daemon's monitoring\n")

    def _keep_for_the_run(self, event: events.Event, runs_journal: journal.Journal) -> None:
        if (backlog := self._before_joining) is not None and self.progress.seated and self.progress.seats:
            self._before_joining = None
            if self.progress.leads:
                self._lead_on_joining(backlog, runs_journal)
        elif backlog is not None and isinstance(event, events.Launched | events.Waiting):
            backlog[2:] = [event]
        if self.progress.leads:
            runs_journal(event)

    def _lead_on_joining(self, backlog: list[events.Event], runs_journal: journal.Journal) -> None:
        """This host leads as it joins: it begins a launch, or is a spare that outlived all hosts with the history."""
        if (on_record := self._history_on_record()).clock.time > self._known_until:
            self.adopt(on_record)
        else:
            for event in backlog:
                runs_journal(event)

    def _history_on_record(self) -> RunHistory:
        history = RunHistory()
        with ignoring(OSError):
            for event in journal.read(self._run_dir.journal(None)):
                history(event)
        return history
