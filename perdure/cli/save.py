"""`perdure save`: write a checkpoint of the job's present state."""

from collections.abc import Sequence

from perdure.cli.operated_run import OperatedRun, parser_for, say
from perdure.errors import CommandFailed, UsageError
from perdure.monitoring.recorded import Recorded
from perdure.run.commands import Save
from perdure.state.format.manifest import checked_name


def main(words: Sequence[str]) -> int:
    parser = parser_for("save", "Write a checkpoint now, and wait until it is committed.")
    parser.add_argument("name", nargs="?", metavar="NAME", help="keep it under this name, until another has the name")
    arguments = parser.parse_args(words)
    run, name = OperatedRun(arguments.run), None if arguments.name is None else checked_name(arguments.name)

    was_live = run.is_live

    def name_the_newest() -> str:
        from perdure.state.checkpoints.directory import describe_saved

        if was_live and (progress := Recorded(run.path).progress).state != "finished":
            raise CommandFailed(f"the job has ended before it could save: it is {progress.describe()}")
        with run.ended() as checkpoints:
            if not (newest := checkpoints.committed_since(None, None)):
                raise UsageError("the run is not running, and has no checkpoint")
            newest = checkpoints.name(newest.manifest.id, name) if name else newest
        return f"the run is not running; its {describe_saved(newest)}"

    return say(run.have_done(Save(name, timeout=arguments.timeout), name_the_newest))
