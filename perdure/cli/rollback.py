"""`perdure rollback`: take a live or ended run back to one of its checkpoints."""

from collections.abc import Sequence
from contextlib import closing

from perdure import events
from perdure.cli.operated_run import OperatedRun, parser_for, say
from perdure.cli.own_flags import whole_number
from perdure.monitoring.journal import Journal
from perdure.run.commands import RollBack
from perdure.run.directory import JOURNAL_FILE


def main(words: Sequence[str]) -> int:
    parser = parser_for("rollback", "Go back to a checkpoint. Nothing is deleted, and it can be undone.")
    parser.add_argument("--to", required=True, metavar="STEP|NAME", help="a checkpoint's step, name or folder name")
    meaning = "do not train on the next N batches; they still count as steps"
    parser.add_argument("--skip-batches", type=whole_number(), default=0, metavar="N", help=meaning)
    arguments = parser.parse_args(words)
    run = OperatedRun(arguments.run)
    request = RollBack(arguments.to[:200], arguments.skip_batches, timeout=arguments.timeout)
    say(run.have_done(request, lambda: _roll_back_ended(run, request)))
    if (run.path / "wandb").is_dir():
        say("W&B cannot delete steps, so it goes on showing the old values of those that are trained again")
    return 0


def _roll_back_ended(run: OperatedRun, request: RollBack) -> str:
    from perdure.state.checkpoints import rollback

    with run.ended() as checkpoints:
        target, left = rollback.find(checkpoints, request.to), next(iter(checkpoints.history()), None)
        rollback.carry_out(checkpoints, run.path, checkpoints.next_generation(), target, request.skip_batches)
        summary = rollback.describe(target, request.skip_batches, left)
        ended = events.RunEnded("stopped", f"rolled back; the run's command goes on from step {target.step:,}")
        with closing(Journal(run.path / JOURNAL_FILE)) as journal:
            journal(events.RolledBack(target.step, request.skip_batches, summary))
            journal(ended)
    return f"{summary}; the run is not running, and its command goes on from there"
