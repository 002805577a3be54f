"""The line that the daemon prints for each kind of event."""

import shlex
from collections import deque
from collections.abc import Callable

from perdure import events

_WORK = {
    "data": "its data",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
}


class LogLines:
    """Prints events. A notice, traceback or loop start that every generation repeats is printed only once."""

    def __init__(self, write_line: Callable[[str], None]) -> None:
        self._run_dir = "RUN"
        self._write_line = write_line
        self._said: deque[int] = deque(maxlen=1000)
        self._has_state: bool | None = None  # whether perdure holds any of the script's state; None until workers start
        self._unchanged = False  # whether the script has trained without calling `perdure.init`

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.WorkerFailed) and event.traceback and self._is_new(event.traceback):
            self._write_line(event.traceback.rstrip())
        self._note_state(event)
        text = (self._has_state is False and self._sentence_without_state(event)) or sentence(event)
        if text and (not isinstance(event, events.Notice | events.LoopStarted) or self._is_new(text)):
            self._write_line(f"perdure: {text}")
        match event:
            case events.RunStarted():
                self._run_dir = shlex.quote(event.run_dir)
            case events.WorkerFailed(rank, generation=int(generation)) if event.cause not in ("refusal", "debugger"):
                self._write_line(f"perdure: to see its output: {logs_command(self._run_dir, rank, generation)}")
            case events.StallChanged(True, seconds) if seconds >= 1 and self._is_new("a stall"):
                self._write_line(
                    f"perdure: no progress for {seconds:.0f} s; to see where: perdure stacks {self._run_dir}"
                )

    def _note_state(self, event: events.Event) -> None:
        match event:
            case events.Initialized() | events.RunStarted(checkpoint_step=int()):
                self._has_state = True
            case events.GenerationStarted() if self._has_state is None:
                self._has_state = False
            case events.LoopStarted():
                self._unchanged = not event.uses_perdure

    def _sentence_without_state(self, event: events.Event) -> str | None:
        """The lines that differ while the script has not called `perdure.init`, and may save and resume by itself."""
        match event:
            case events.Restarting(step=0):
                return "restarting the script" + "; it resumes only from a checkpoint of its own" * self._unchanged
            case events.StopRequested(signal):
                return f"{signal}: stopping; perdure has no state to save"
        return None

    def _is_new(self, text: str) -> bool:
        if not (known := hash(text) in self._said):
            self._said.append(hash(text))
        return not known


def sentence(event: events.Event) -> str | None:
    match event:
        case events.RunStarted(run_id, run_dir, world_size, None, True):
            where = f"on {plural(world_size, 'rank')}, in {run_dir}"
            return f"starting the run {run_id} {where}; perdure has no checkpoint of it"
        case events.RunStarted(run_id, run_dir, world_size, None):
            return f"starting the new run {run_id} on {plural(world_size, 'rank')}, in {run_dir}"
        case events.RunStarted(run_id, run_dir, world_size, step):
            return f"resuming the run {run_id} from step {step:,} on {plural(world_size, 'rank')}, in {run_dir}"
        case events.Regrouped(hosts, world_size, joined, left):
            changes = [f"{some_hosts(names)} {verb}; " for names, verb in ((left, "left"), (joined, "joined")) if names]
            return f"{''.join(changes)}the job now has {plural(hosts, 'host')} and {plural(world_size, 'rank')}"
        case events.RendezvousChanged(problem):
            return f"{problem}; until it is back, the group cannot change" if problem else "the rendezvous is back"
        case events.LoopStarted(uses_perdure=False):
            return "the script has not called perdure.init, so perdure neither saves nor restores its state"
        case events.LoopStarted(name, int(total), int(each)):
            return f"{name}: global batch {total:,}, up to {each:,} per rank"
        case events.CheckpointWritten(step, _, names, size, seconds):
            named = f" ({', '.join(names)})" if names else ""
            return f"checkpoint at step {step:,}{named}: {size / 1e6:,.1f} MB in {seconds:.2f} s"
        case events.CheckpointFailed(step, reason):
            return f"could not write the checkpoint at step {step:,}: {reason}"
        case events.StorageRecovered():
            return "checkpoints can be written again"
        case events.WorkerFailed() if event.cause not in ("refusal", "debugger"):  # those end the run, which says it
            return event.summary
        case events.Resumed(step, tier, seconds, in_place):
            return f"resumed{' in place' * in_place} at step {step:,} from {tier}" + (
                f" in {seconds:.2f} s" if seconds else ""
            )
        case events.AbsentChanged([]):
            return "no rank is absent any more"
        case events.AbsentChanged(ranks):
            return f"training goes on without {some_ranks(ranks)}, whose micro-batches the others compute"
        case events.FellBack(reason):
            return f"every worker restarts, since {reason}"
        case events.ResumeDiverged() | events.RolledBack() | events.SettingsChanged():
            return event.summary
        case events.Restarting(step=0, in_place=False):
            return "restarting from the beginning"
        case events.Straggling(rank, host, True, excess, step, stage):
            most = f", and spends the most on {_WORK[stage]}" if stage in _WORK else ""
            return (
                f"rank {rank} on {host} is slow: the others wait {excess:.2g} s of each {step:.2g} s step for it{most}"
            )
        case events.Straggling(rank, host):
            return f"rank {rank} on {host} keeps up again"
        case events.HealthCheckFailed(host, problem, advice):
            return f"{host} has failed a health check: {problem}; {advice}"
        case events.StopRequested("perdure stop"):
            return "told to stop: saving and stopping"
        case events.StopRequested(signal):
            return f"{signal}: saving and stopping"
        case events.RunEnded(_, text) | events.Notice(text) | events.Waiting(text):
            return text
    return None


def logs_command(run_dir: str, rank: int, generation: int) -> str:
    return f"perdure logs {run_dir} --rank={rank} --generation={generation}"


def some_hosts(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else plural(len(names), "host")


def some_ranks(ranks: list[int]) -> str:
    return (
        f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if len(ranks) <= 3 else plural(len(ranks), "rank")
    )


def recoveries(total: int, in_place: int) -> str:
    if not in_place:
        return plural(total, "restart")
    return f"{total:,} {'recovery' if total == 1 else 'recoveries'}, {in_place:,} in place"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
