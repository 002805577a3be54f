"""`perdure stacks`: show where each rank is now."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import msgspec

from perdure.cli.operated_run import OperatedRun, parser_for, say
from perdure.errors import CommandFailed
from perdure.monitoring.log_lines import some_hosts
from perdure.run.commands import Stacks

_TIMEOUT = 30.0


def main(words: Sequence[str]) -> int:
    parser = parser_for("stacks", "Show each rank's Python stack. The job is not disturbed.", waits=False)
    run = OperatedRun(parser.parse_args(words).run)
    with run.explaining_errors():
        answers = run.ask(run.daemons, Stacks(timeout=_TIMEOUT))
    if not answers:
        saved = f"; those of its hangs are in {run.path / 'stacks'}" if (run.path / "stacks").is_dir() else ""
        raise CommandFailed(f"the run has no daemon, so there are no stacks to show{saved}")
    places: dict[str, dict[int, str]] = defaultdict(dict)  # each rank's host, by stack
    silent = []
    for daemon, answer in answers.items():
        if not answer or answer.outcome != "done":
            silent.append(daemon.label)
            continue
        for rank, stack in msgspec.json.decode(answer.text, type=dict[int, str]).items():
            places[stack][rank] = daemon.host
    # The rank that holds the others up is most often alone in its place, so it comes last, where it stays in view.
    for stack, hosts in sorted(places.items(), key=lambda place: (-len(place[1]), min(place[1]))):
        say(f"{_ranges(sorted(hosts))} on {some_hosts(sorted(set(hosts.values())))} (most recent call first):")
        for line in (*stack.splitlines(), ""):
            say(line)
    if not places and not silent:
        say("no worker is running now")
    if silent:
        raise CommandFailed(f"no answer from {', '.join(silent)}")
    return 0


def _ranges(ranks: list[int]) -> str:
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"
