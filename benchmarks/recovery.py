"""One host, beside every peer: from a killed rank to the next finished step, and the goodput under such kills."""

import argparse
import statistics
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from benchmarks import peers, plot
from benchmarks.contenders import CONTENDERS, RANKS, Contender, Perdure, Torchft
from benchmarks.harness import Step, arena, compare

PERIOD, KILLS = 10, 2  # a third would leave the in-process restart no rank
SET_UP = 10


def trial(kind: type[Contender], period: float, **variables: str) -> tuple[list[float], float]:
    """The seconds from each kill to the next step, and the share of the time that went into kept steps."""
    with arena() as job:
        contender, ranks, recoveries = kind(job, variables), RANKS, []
        contender.start()
        job.next_step_of_a_new_group(ranks)
        time.sleep(period if "SET_UP" in variables else 2)
        began = time.monotonic()
        for _ in range(KILLS):
            killed = job.kill(ranks - 1)
            ranks = contender.ranks_after_a_kill(ranks)
            recoveries.append(job.next_step_of_a_new_group(ranks) - killed)
            if isinstance(contender, Torchft):
                contender.start_replica(ranks)  # only now, or its imports would slow the survivors
                job.next_step_of_a_new_group(ranks := RANKS)
            time.sleep(max(1, killed + period - time.monotonic()))
        wall = time.monotonic() - began
        job.catch_up()
        return recoveries, 1 - time_lost(job.steps, began) / wall


def time_lost(steps: list[Step], since: float) -> float:
    """By how much the steps at which the group changed came later than a usual one. Any redone are part of that."""
    first, makers = {}, defaultdict(set)
    for step in steps:
        first.setdefault(step.number, step.time)
        makers[step.number].add(step.maker)
    usual, disturbed = [], []
    for before, number in pairwise(sorted(first)[:-1]):  # not all ranks have finished the last
        if first[number] > since:
            (usual if makers[number] == makers[before] else disturbed).append(first[number] - first[before])
    return sum(max(0.0, seconds - statistics.median(usual or [0])) for seconds in disturbed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", type=int, default=3, metavar="LAUNCHES")
    parser.add_argument("--transformer", type=int, default=2, metavar="LAUNCHES")
    parser.add_argument("--plot", type=Path, default=Path("docs/recovery.svg"))
    options = parser.parse_args()
    for peer in peers.REQUIREMENTS:
        peers.program(peer, "python")

    launches = {model: count for model in ("toy", "transformer") if (count := getattr(options, model))}
    seconds, goodput = {model: defaultdict(list) for model in launches}, defaultdict(list)
    for model, count in launches.items():
        for _ in range(count):
            for name, kind in CONTENDERS.items():
                try:
                    recoveries, share = trial(kind, PERIOD, MODEL=model)
                except TimeoutError as stuck:
                    if issubclass(kind, Perdure):
                        raise
                    print(f"{model}, {name}: stuck, so this launch is left out; {stuck}")
                    continue
                print(f"{model}, {name}: {' and '.join(f'{each:.3f} s' for each in recoveries)}")
                seconds[model][name] += recoveries
                if model == "toy":  # the transformer makes too few steps between two kills to tell a usual one
                    goodput[name].append(share)
            if model == "toy":
                recoveries, _ = trial(CONTENDERS["perdure --standby"], PERIOD + 2, MODEL=model, SET_UP=str(SET_UP))
                seconds[model][f"perdure --standby, {SET_UP} s set-up"] += recoveries
        compare(f"Kill to the next finished step, {model}, {RANKS} ranks", seconds[model])
    print(f"\nGoodput, toy, a kill every {PERIOD} s")
    for name, shares in goodput.items():
        print(f"  {name:32} {statistics.median(shares):6.1%}  ({min(shares):.1%} to {max(shares):.1%})")
    plot.recoveries(seconds, options.plot)


if __name__ == "__main__":
    main()
