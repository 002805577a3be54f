"""What daemons started under `WATCHED` have copied to their peers, and how far back their plans went."""

import itertools
import json
import sys
from collections import Counter

from tests.support.launch import SCRIPTS

WATCHED = [sys.executable, "-P", SCRIPTS / "watched_daemon.py"]


def notes(host, name):
    path = host.folder / name
    return [*map(json.loads, (path.read_text() if path.exists() else "").split("\n")[:-1])]


def copies(host):
    """The daemon's pid, its generation and the snapshot's step, for each copy."""
    return notes(host, "copies")


def stable_steps(host):
    """By generation, the newest step that all hosts have copied: none starts on a copy until all have made the last."""
    last, stable = {}, Counter()
    for pid, generation, step in copies(host):
        stable[generation] = max(stable[generation], last.get((pid, generation), 0))
        last[pid, generation] = step
    return stable


def stable_step(host):
    return max(stable_steps(host).values(), default=0)


def check_recoveries(host):
    """None may go back further than docs/guarantees.md says. Returns the steps that each loss of a host has cost."""
    plans = sorted({plan[0]: plan for plan in notes(host, "plans")}.values())
    skipped, stable_in, costs = notes(host, "skipped"), stable_steps(host), []
    for (before, _, _, were_seated, _), (generation, step, reached, seats, leavers) in itertools.pairwise(plans):
        stable = max((each for earlier, each in stable_in.items() if earlier < generation), default=0)
        assert step >= stable, f"generation {generation} went back past the stable snapshot"
        if reached is not None and before == generation - 1:
            if set(were_seated) <= {*seats, *leavers}:
                assert set(range(step + 1, reached)) <= set(skipped), f"generation {generation} lost more than a step"
            else:
                costs.append(reached - step)
    return costs
