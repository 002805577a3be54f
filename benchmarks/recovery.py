"""One host, beside every peer: what a killed rank costs, and the goodput under such kills."""

import argparse
import statistics
import time
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks import peers, plot
from benchmarks.contenders import CONTENDERS, RANKS, Contender, ExactInPlace, Perdure, Torchft
from benchmarks.harness import Step, arena, compare

PERIOD, KILLS = 10, 2  # a third would leave the in-process restart no rank
SET_UP = 10
WARM_UP = 6  # steps
WITH_SET_UP = "perdure --standby", "perdure in place --standby"


class Interval(NamedTuple):
    """From one step to the next. A step counts when the last rank finishes it for the last time."""

    ended: float
    seconds: float
    regrouped: bool  # other processes or another group made this step than the one before


class Trial(NamedTuple):
    kills: list[float]
    ended: float
    recoveries: list[float]  # from each kill to the next step of a new group
    steps: list[Step]

    def intervals(self, since: float, until: float) -> list[Interval]:
        ends, makers = {}, defaultdict(set)
        for step in self.steps:
            ends[step.number] = step.time
            makers[step.number].add(step.maker)
        pairs = pairwise(sorted(ends)[1:-1])  # the first is slow, and not all ranks have finished the last
        every = (Interval(ends[b], ends[b] - ends[a], makers[a] != makers[b]) for a, b in pairs)
        return [interval for interval in every if since < interval.ended <= until]

    def usual_step(self, since: float, until: float) -> float:
        return statistics.median([each.seconds for each in self.intervals(since, until) if not each.regrouped] or [0])

    def time_lost(self) -> list[float]:
        """For each kill, by how much the steps at which the group changed took longer than a usual one before it."""
        lost = []
        for before, killed, until in zip([0, *self.kills], self.kills, [*self.kills[1:], self.ended], strict=False):
            usual = self.usual_step(before, killed) or self.usual_step(0, killed)
            lost.append(sum(max(0, each.seconds - usual) for each in self.intervals(killed, until) if each.regrouped))
        return lost

    def goodput(self) -> float:
        return 1 - sum(self.time_lost()) / (self.ended - self.kills[0])


def trial(kind: type[Contender], period: float, **variables: str) -> Trial:
    with arena() as job:
        contender, ranks, kills, recoveries = kind(job, variables), RANKS, [], []
        contender.start()
        job.next_step_of_a_new_group(ranks)
        job.await_step(WARM_UP)
        time.sleep(period if "SET_UP" in variables else 2)
        for _ in range(KILLS):
            kills.append(job.kill(ranks - 1))
            ranks = contender.ranks_after_a_kill(ranks)
            recoveries.append(job.next_step_of_a_new_group(ranks) - kills[-1])
            if isinstance(contender, Torchft):
                contender.start_replica(ranks)  # only now, or its imports would slow the survivors
            if isinstance(contender, Torchft | ExactInPlace):
                job.next_step_of_a_new_group(ranks := RANKS)
            time.sleep(max(3 if "SET_UP" in variables else 1, kills[-1] + period - time.monotonic()))
        ended = time.monotonic()
        job.catch_up()
        job.await_step(job.steps[-1].number + 1)  # the last is not counted, and may be the one that a kill delayed
        return Trial(kills, ended, recoveries, job.steps)


def beside_the_peers(model: str, launches: int, names: list[str]) -> dict[str, list[float]]:
    """Print the tables for one model, and return the seconds from each kill to the next step."""
    trials = defaultdict(list)
    for _ in range(launches):
        for name in names:
            try:
                trials[name].append(trial(CONTENDERS[name], PERIOD, MODEL=model))
            except TimeoutError as stuck:
                if issubclass(CONTENDERS[name], Perdure):
                    raise
                print(f"{model}, {name}: stuck, so this launch is left out; {stuck}")
        for name in (name for name in WITH_SET_UP if name in names):
            with_set_up = trial(CONTENDERS[name], SET_UP + 6, MODEL=model, SET_UP=str(SET_UP))
            trials[f"{name}, {SET_UP} s set-up"].append(with_set_up)

    seconds = {name: [each for one in some for each in one.recoveries] for name, some in trials.items()}
    compare(f"Kill to the next finished step, {model}, {RANKS} ranks", seconds)
    compare(
        "Time lost to a kill", {name: [x for one in some for x in one.time_lost()] for name, some in trials.items()}
    )
    print(f"\nA usual step, and the goodput with a kill every {PERIOD} s")
    for name, some in trials.items():
        step, shares = statistics.median(one.usual_step(0, one.kills[0]) for one in some), [*map(Trial.goodput, some)]
        goodput = f"{statistics.median(shares):6.1%}  ({min(shares):.1%} to {max(shares):.1%})"
        print(f"  {name:42} {step:7.3f} s  {'' if 'set-up' in name else goodput}")
    return seconds


def carrying_on(launches: int) -> None:
    """Exact mode with no standby, beside torchft, which trains on too but drops the dead rank's samples."""
    variables, batch = {"MODEL": "transformer", "SET_UP": str(SET_UP)}, 6
    ratios, redone, rates = [], 0, defaultdict(list)
    for _ in range(launches):
        ours, theirs = (trial(kind, 2 * SET_UP, **variables) for kind in (ExactInPlace, Torchft))
        for killed in ours.kills:
            after = ours.intervals(killed, ours.ended)
            first, joined, *_ = (index for index, each in enumerate(after) if each.regrouped)
            ratios.append(after[first].seconds / statistics.median(each.seconds for each in after[first + 1 : joined]))
        redone += sum(count - 1 for count in Counter(step.number for step in ours.steps if step.rank == 0).values())
        for name, one, samples in (("perdure", ours, batch), ("torchft", theirs, batch // RANKS)):
            timed = [step for step in one.steps if one.kills[0] < step.time <= one.ended]
            counted = [step for step in timed if name == "torchft" or not step.rank]
            rates[name].append(samples * len(counted) / (one.ended - one.kills[0]))
    print(f"\nExact mode in place, transformer, {SET_UP} s set-up, a kill every {2 * SET_UP} s: {redone} steps redone")
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}, n={len(ratios)}"
    print(f"  the step of the kill, in later steps of the survivors alone: {statistics.median(ratios):.2f}  ({spread})")
    for name, each in rates.items():
        print(f"  {name}: {statistics.median(each):.2f} samples a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", type=int, default=3, metavar="LAUNCHES")
    parser.add_argument("--transformer", type=int, default=2, metavar="LAUNCHES")
    parser.add_argument("--exact", type=int, default=2, metavar="LAUNCHES")
    parser.add_argument("--only", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS), metavar="LAUNCHER")
    parser.add_argument("--plot", type=Path, default=Path("docs/recovery.svg"))
    options = parser.parse_args()
    for peer in peers.REQUIREMENTS:
        peers.program(peer, "python")

    launches = {model: count for model in ("toy", "transformer") if (count := getattr(options, model))}
    if seconds := {model: beside_the_peers(model, count, options.only) for model, count in launches.items()}:
        without_set_up = {model: {name: s[name] for name in options.only if name in s} for model, s in seconds.items()}
        plot.recoveries(without_set_up, options.plot)
    if options.exact:
        carrying_on(options.exact)


if __name__ == "__main__":
    main()
