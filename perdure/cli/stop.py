"""`perdure stop`: save and stop the whole job, so that no scheduler starts it again."""

import time
from collections.abc import Sequence

from perdure.cli.operated_run import POLL_INTERVAL, OperatedRun, parser_for, say
from perdure.errors import CommandFailed
from perdure.run.commands import Answer, Stop

_ARRIVAL_TIME = 30.0  # for a daemon that has locked the run to begin taking commands


def main(words: Sequence[str]) -> int:
    parser = parser_for("stop", "Save and stop the job on all hosts, and wait for that. Its daemons exit with 3.")
    arguments = parser.parse_args(words)
    run, deadline = OperatedRun(arguments.run), time.monotonic() + arguments.timeout
    answers: list[Answer] = []
    with run.explaining_errors():
        if not run.is_live:
            return say("the run is not running; if a scheduler is to start it again, cancel it there")
        seen_at = time.monotonic()
        # All are told, since they cannot tell each other while the rendezvous is down. So is any that starts meanwhile.
        while run.is_live:
            if (now := time.monotonic()) > min(deadline, seen_at + _ARRIVAL_TIME):
                left = ", ".join(daemon.label for daemon in run.daemons) or "a process that takes no commands"
                raise CommandFailed(f"the job has not stopped; still running: {left}")
            if daemons := run.daemons:
                answers += filter(None, run.ask(daemons, Stop(timeout=deadline - now)).values())
                seen_at = time.monotonic()
            time.sleep(POLL_INTERVAL)
    for outcome in ("failed", "done", "elsewhere"):
        if answer := next((answer for answer in answers if answer.outcome == outcome), None):
            if outcome == "failed":
                raise CommandFailed(answer.text)
            return say(answer.text)
    return say(f"the run has ended by itself; perdure status {arguments.run} tells how")
