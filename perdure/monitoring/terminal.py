"""What the person who started the run sees: sentences, and a progress line."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import TextIO

from perdure import events
from perdure.monitoring.log_lines import LogLines, recoveries, some_ranks
from perdure.monitoring.progress import Progress

_LIVE_INTERVAL = 0.1
_PLAIN_INTERVAL = 10.0
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"


class Terminal:
    """Prints events and progress. On a terminal the progress line stays in the bottom row, which does not scroll.

    The workers' output goes to the same terminal byte for byte. A line redrawn at the cursor would be torn by
    their prints, progress bars and debugger prompts.
    """

    def __init__(self, stream: TextIO, progress: Progress) -> None:
        self._stream = stream
        self._progress = progress
        self._print_event = LogLines(lambda line: self._write(line + "\n"))
        self._live = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._rows = 0  # the terminal's height when the bottom row was set aside
        self._shown = 0.0

    def __call__(self, event: events.Event) -> None:
        self._print_event(event)
        if isinstance(event, events.RunEnded):
            self.close()
        elif isinstance(event, events.Progressed):
            interval = _LIVE_INTERVAL if self._live else _PLAIN_INTERVAL
            if event.time - self._shown >= interval and self._progress.steps_per_second:
                self._shown = event.time
                self._show()
        elif self._rows and not isinstance(event, events.SnapshotTaken | events.SnapshotCopied):
            self._show()

    def close(self) -> None:
        if self._rows:
            self._write(f"{_SAVE_CURSOR}\x1b[r\x1b[{self._rows};1H\x1b[2K{_RESTORE_CURSOR}")
            self._rows = 0

    def _show(self) -> None:
        line = progress_line(self._progress)
        columns = rows = 0
        with suppress(OSError):
            columns, rows = os.get_terminal_size(self._stream.fileno()) if self._live else (0, 0)
        if rows < 3:
            self._write(f"perdure: {line}\n")
            self._live = False
            return
        if rows != self._rows:
            self._rows = rows  # make room by scrolling if the cursor is at the bottom, then fence the row off
            self._write(f"\x1bD\x1b[A{_SAVE_CURSOR}\x1b[1;{rows - 1}r{_RESTORE_CURSOR}")
        bar = f" {line}"[: columns - 1].ljust(columns - 1)
        self._write(f"{_SAVE_CURSOR}\x1b[{rows};1H\x1b[7m{bar}\x1b[0m\x1b[K{_RESTORE_CURSOR}")

    def _write(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal must not keep the run from saving
            self._stream.write(text)
            self._stream.flush()


def progress_line(progress: Progress) -> str:
    parts = [f"step {progress.step:,}", f"epoch {progress.epoch:,}"]
    if total := progress.total_steps:
        parts[0] += f"/{total:,} ({progress.step * 100 // total}%)"
    if progress.state != "training":
        parts.append(progress.state)
    elif progress.phase:
        parts.append(inert(progress.phase))
    elif rate := progress.steps_per_second:
        parts.append(f"{rate:,.1f} steps/s" if rate >= 1 else f"{1 / rate:,.1f} s/step")
    if (eta := progress.eta_seconds) is not None:
        parts.append(f"ETA {timedelta(seconds=round(min(eta, 1e9)))}")
    if progress.restarts:
        parts.append(recoveries(progress.restarts, progress.recoveries_in_place))
    if progress.absent_ranks:
        parts.append(f"{some_ranks(progress.absent_ranks)} absent")
    for name, value in list(progress.values.items())[:4]:
        parts.append(f"{inert(name)} {value:.4g}")
    return " | ".join(parts)


def inert(name: str) -> str:
    """`name`, escaped if it holds control characters that a terminal would act on."""
    return name if name.isprintable() else ascii(name)
