"""Where to strike: at the places of a clean run that resuming most often gets wrong."""

import random
from collections.abc import Sequence
from itertools import pairwise

from perdure.faults import Fault
from perdure.traces import Place

_WHAT = {"kill": "kill rank {rank}", "raise": "raise in rank {rank}", "preempt": "stop the job and start it again"}
_WHERE = {
    "before step": "as step {step:,} begins",
    "after step": "as step {step:,} ends",
    "after epoch": "after an epoch's body, at step {step:,}",
    "mid snapshot": "in the snapshot of step {step:,}",
    "mid restore": "while it restores",
}


def choose(places: Sequence[Place], ranks: int, seed: int) -> list[Fault]:
    """`places` are one rank's, in order. A step is known by the number of steps before it."""
    dice = random.Random(seed)
    steps = [place.step - 1 for place in places if place.boundary == "step"]
    if not steps:
        return []
    epoch_ends = [place.step for place in places if place.boundary == "epoch"]
    stage_starts = [before.step for before, after in pairwise(places) if before.loop != after.loop and after.loop]
    inner = [step for step in steps[1:-1] if step + 1 not in epoch_ends] or steps
    wanted: list[tuple[str, int | None, str]] = [
        ("mid restore", None, "kill"),
        ("after step", steps[min(1, len(steps) - 1)], "kill"),  # back to when the optimizer's state was new
        ("before step", dice.choice(inner), "raise"),
        ("mid snapshot", dice.choice(inner) + 1, "kill"),
        ("before step", dice.choice(inner), "preempt"),
        ("after step", steps[-1], "kill"),
        *(("before step", step, "kill") for step in stage_starts[:2]),
    ]
    if epoch_ends:
        wanted += [
            ("after step", dice.choice(epoch_ends) - 1, "kill"),
            ("after epoch", dice.choice(epoch_ends), "kill"),
            ("before step", dice.choice(epoch_ends), "kill"),
        ]
    faults = [Fault(at, step, dice.randrange(ranks), do) for at, step, do in dict.fromkeys(wanted)]
    return sorted(faults, key=lambda fault: -1 if fault.step is None else fault.step)


def describe(fault: Fault) -> str:
    return f"{_WHAT[fault.do]} {_WHERE[fault.at]}".format(rank=fault.rank, step=fault.step)
