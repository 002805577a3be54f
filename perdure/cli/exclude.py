"""`perdure exclude`: drain a host and keep it out of the job, or let it in again."""

from collections.abc import Sequence

from perdure import events
from perdure.cli.operated_run import OperatedRun, parser_for, say
from perdure.errors import UsageError, did_you_mean, ignoring
from perdure.monitoring import journal
from perdure.run import commands
from perdure.run.directory import JOURNAL_FILE


def main(words: Sequence[str]) -> int:
    parser = parser_for("exclude", "Take a host out of the job without losing a step, and keep it out.")
    parser.add_argument("host", metavar="HOST", help="its name, or NAME:PID for one of several daemons on it")
    parser.add_argument("--undo", action="store_true", help="let the host take part again")
    arguments = parser.parse_args(words)
    run, host = OperatedRun(arguments.run), arguments.host

    def keep_out() -> str:
        commands.set_excluded(run.path, host, True)
        return f"the run is not running; {host} is kept out of its later launches"

    with run.explaining_errors():
        excluded = commands.excluded_hosts(run.path)
        if arguments.undo:
            if host not in excluded:
                raise UsageError(f"{host} is not excluded{did_you_mean(host, excluded)}")
            commands.set_excluded(run.path, host, False)
            return say(f"{host} may take part again")
        if host not in (known := _known_hosts(run).union(excluded)):
            raise UsageError(f"the run has had no host {host}{did_you_mean(host, known) or '; see perdure status'}")
    return say(run.have_done(commands.Exclude(host, timeout=arguments.timeout), keep_out))


def _known_hosts(run: OperatedRun) -> set[str]:
    known = {name for daemon in run.daemons for name in (daemon.host, daemon.label)}
    with ignoring(FileNotFoundError):
        for event in journal.read(run.path / JOURNAL_FILE):
            known.update(seat.name for seat in (event.seats if isinstance(event, events.Seated) else ()))
    return known
