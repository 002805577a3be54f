"""What the commands that act on a run share: finding the run, asking its daemons, and locking one that has ended."""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from perdure.cli.own_flags import explained
from perdure.errors import CommandFailed, CommandParser, Damaged, UsageError, did_you_mean, ignoring
from perdure.events import printable
from perdure.monitoring.terminal import inert
from perdure.run import commands
from perdure.run.commands import Answer, Call, Daemon, Request
from perdure.run.directory import read_record
from perdure.run.lock import JobLock, is_locked
from perdure.state.cadence import parse_seconds

if TYPE_CHECKING:
    from perdure.state.checkpoints.directory import Checkpoints

POLL_INTERVAL = 0.05

_TIMEOUT = 600.0
_TAKING_TIMEOUT = 5.0  # for a daemon to take a request, before another is asked
_PROBE_TIME = 1.0
_SETTLING_TIME = 30.0  # for a daemon that is starting, or a spare, to become able to act


def parser_for(command: str, description: str, *, waits: bool = True) -> CommandParser:
    parser = CommandParser(prog=f"perdure {command}", description=description)
    parser.add_argument("run", metavar="RUN", help="the run directory")
    if waits:
        meaning = "how long to wait for it to be done (default: %(default)g)"
        parser.add_argument("--timeout", type=explained(_timeout), default=_TIMEOUT, metavar="SECONDS", help=meaning)
    return parser


def say(text: str) -> int:
    """Print what a command has done, and return its exit code."""
    print(inert(printable(text)), flush=True)
    return 0


def runs_in(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob("*/run.json"))


class OperatedRun:
    """A run directory that a command was given. Raises UsageError if it is none."""

    def __init__(self, text: str) -> None:
        if "://" in text:
            raise UsageError(f"give the run directory, and not {text}: a daemon's HTTP routes are read-only")
        self.path = path = Path(text).expanduser()
        if not (record := read_record(path)):
            with self.explaining_errors():
                inside, beside = (list(map(str, runs_in(folder))) for folder in (path, path.parent))
            hint = f"; it holds runs, such as {inside[0]}" if inside else did_you_mean(text, beside)
            raise UsageError(f"{text} is not a run directory, since it has no run.json{hint}")
        self.record = record
        with ignoring(OSError):  # as for a user who may only read the directory
            self._refuse_if_locks_are_local()

    @property
    def is_live(self) -> bool:
        return is_locked(self.path / "lock")

    @property
    def daemons(self) -> list[Daemon]:
        return commands.living_daemons(self.path)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, Damaged) as error:
            raise CommandFailed(f"cannot use the run in {self.path}: {error}") from None

    def have_done(self, request: Request, if_ended: Callable[[], str]) -> str:
        """Have one daemon carry `request` out, or else call `if_ended`. Returns what was done.

        Raises UsageError if it was refused, and CommandFailed if it has failed.
        """
        began = unserved_since = time.monotonic()
        with self.explaining_errors():
            while self.is_live:
                reason = (
                    "the process that uses it takes no commands; it may run without perdure run, or still be starting"
                )
                for daemon in self.daemons:
                    asked = time.monotonic()
                    match self.ask([daemon], request)[daemon]:
                        case Answer("done", text):
                            return text
                        case Answer("refused", text):
                            raise UsageError(text)
                        case Answer("failed", text):
                            raise CommandFailed(text)
                        case Answer(_, reason):
                            pass
                        case None:
                            reason = f"its daemon {daemon.label} does not answer"
                    if time.monotonic() - asked > 2 * _TAKING_TIMEOUT:  # it was at work, and was lost
                        unserved_since = time.monotonic()
                if time.monotonic() > min(unserved_since + _SETTLING_TIME, began + request.timeout) and self.is_live:
                    raise CommandFailed(f"cannot act on the run in {self.path}: {reason}")
                time.sleep(10 * POLL_INTERVAL)
            return if_ended()

    def ask(self, daemons: Sequence[Daemon], request: Request) -> dict[Daemon, Answer | None]:
        """Send `request` to all of `daemons` at once. One that ends, or does not answer in time, has None."""
        began, answers = time.monotonic(), dict[Daemon, Answer | None]()
        with ExitStack() as opened:
            calls = [opened.enter_context(closing(Call(self.path, daemon, request))) for daemon in daemons]
            while calls := [call for call in calls if call.daemon not in answers]:
                time.sleep(POLL_INTERVAL)
                waited = time.monotonic() - began
                for call in calls:
                    is_gone = not call.is_alive  # asked first, since a daemon answers and then ends
                    is_late = waited > request.timeout + _TAKING_TIMEOUT
                    is_ignored = waited > min(_TAKING_TIMEOUT, request.timeout) and call.withdraw()
                    if (answer := call.answer()) or is_gone or is_late or is_ignored:
                        answers[call.daemon] = answer
        return answers

    def _refuse_if_locks_are_local(self) -> None:
        """A live run would seem to have ended. That shows if a daemon which seems dead takes a request."""
        others = [each for each in commands.unlocked_daemons(self.path) if each.host != socket.gethostname()]
        if others and not self.is_live:
            with closing(Call(self.path, daemon := others[-1], commands.Status(timeout=_PROBE_TIME))) as call:
                time.sleep(_PROBE_TIME)
                if not call.withdraw():
                    cause = f"the locks of {self.path} do not hold between hosts"
                    raise CommandFailed(f"the run is live, but {cause}; give this command on {daemon.host}")

    @contextmanager
    def ended(self) -> Iterator["Checkpoints"]:
        """The checkpoints of a run that has ended, with every launch kept out meanwhile."""
        from perdure.state.checkpoints.directory import Checkpoints  # these import torch, which takes seconds
        from perdure.state.checkpoints.folders import open_folder
        from perdure.state.checkpoints.ownership import exclusive_use

        location = self.record.checkpoints_of(self.path)
        with closing(JobLock(self.path.absolute() / "lock", None)) as lock, exclusive_use(location, lock):
            checkpoints = Checkpoints(open_folder(location))
            if (owner := checkpoints.lineage.owners().newest) and owner.run_id != self.record.run_id:
                where = checkpoints.lineage.run_dir_of(owner) or owner.run_id
                raise UsageError(printable(f"{location} has since been continued by the run in {where}"))
            yield checkpoints


def _timeout(text: str) -> float:
    if not (seconds := parse_seconds(text)):
        raise ValueError("it must be more than 0")
    return seconds
