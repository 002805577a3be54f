"""Where the time of perdure's recovery goes. A stage ends when the last rank is through it."""

import argparse
import statistics
import time
from collections import defaultdict

from benchmarks.contenders import CONTENDERS, RANKS, Contender
from benchmarks.harness import Arena, arena
from perdure.events import GenerationStarted
from perdure.monitoring import journal

PAUSE = {"toy": 1, "transformer": 5}  # seconds in which the standbys get ready and the slots fill


def stages_since(killed: float, job: Arena) -> dict[str, float]:
    events = journal.read(job.folder / "run/events.jsonl")
    ends = {"replacing the workers": max(event.time for event in events if type(event) is GenerationStarted)}
    for line in (job.folder / "stages").read_text().splitlines():
        when, name = line.split(maxsplit=1)
        ends[name] = max(float(when), ends.get(name, 0))
    beginnings = [killed, *ends.values()]
    return {name: end - began for (name, end), began in zip(ends.items(), beginnings, strict=False)}


def trial(kind: type[Contender], model: str, kills: int) -> dict[str, list[float]]:
    seconds = defaultdict(list)
    with arena() as job:
        kind(job, {"MODEL": model}).start()
        job.next_step_of_a_new_group(RANKS)
        time.sleep(PAUSE[model])
        for _ in range(kills):
            killed = job.kill(RANKS - 1) + time.time() - time.monotonic()
            job.next_step_of_a_new_group(RANKS)
            time.sleep(PAUSE[model])
            stages = stages_since(killed, job)
            for name, spent in (stages | {"in all": sum(stages.values())}).items():
                seconds[name].append(spent)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=list(PAUSE), default=list(PAUSE))
    options = parser.parse_args()
    for model in options.models:
        for name in ("perdure", "perdure --standby"):
            print(f"\nThe stages of a recovery, {model}, {name}")
            for stage, samples in trial(CONTENDERS[name], model, options.kills).items():
                median, least, most = (1000 * pick(samples) for pick in (statistics.median, min, max))
                print(f"  {stage:32} {median:5.0f} ms  ({least:.0f} to {most:.0f}, n={len(samples)})")


if __name__ == "__main__":
    main()
