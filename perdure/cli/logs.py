"""`perdure logs`: show or follow the ranks' kept output."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from perdure.cli.operated_run import OperatedRun, parser_for
from perdure.cli.own_flags import whole_number
from perdure.errors import UsageError
from perdure.run import output_files
from perdure.run.output_files import Segment

_FOLLOW_INTERVAL = 0.25


def main(words: Sequence[str]) -> int:
    parser = parser_for("logs", "Show what the ranks have printed, oldest generation first.", waits=False)
    parser.add_argument("--rank", type=whole_number(), action="append", metavar="R", help="only this; may be repeated")
    parser.add_argument("--generation", type=whole_number(), metavar="G", help="only this start of the workers")
    parser.add_argument("-f", "--follow", action="store_true", help="go on showing new output until the run ends")
    arguments = parser.parse_args(words)
    run = OperatedRun(arguments.run)
    reader = _Reader(run, arguments.rank, arguments.generation)
    with run.explaining_errors(), suppress(BrokenPipeError):
        while arguments.follow and run.is_live:
            reader.show_new()
            time.sleep(_FOLLOW_INTERVAL)
        if not reader.show_new():
            raise UsageError(reader.explain_absence())
    return 0


class _Reader:
    """Copies the chosen files to stdout, with a heading wherever the rank or the generation changes."""

    def __init__(self, run: OperatedRun, ranks: list[int] | None, generation: int | None) -> None:
        self._logs = run.path / "logs"
        self._ranks = ranks
        self._generation = generation
        self._shown: dict[Segment, int] = {}  # how many bytes of each
        self._heading, self._at_line_start = b"", True

    def show_new(self) -> bool:
        """Returns whether there are any such files."""
        chosen = []
        for rank in self._ranks or output_files.ranks_in(self._logs):
            segments = output_files.segments_of(self._logs, rank)
            numbers = {-1, *(each.number for each in (*segments, *self._shown) if each.rank == rank)}
            chosen += [
                (it, it.number - 1 not in numbers) for it in segments if self._generation in (None, it.generation)
            ]
        for segment, follows_a_gap in sorted(chosen, key=lambda pair: (pair[0].generation, pair[0])):
            with suppress(FileNotFoundError), segment.path(self._logs).open("rb") as file:
                offset = file.seek(self._shown.get(segment, 0))
                if data := file.read():
                    self._write(segment, data, follows_a_gap and not offset)
                self._shown[segment] = offset + len(data)
        self._shown = {segment: self._shown[segment] for segment, _ in chosen if segment in self._shown}
        return bool(chosen)

    def explain_absence(self) -> str:
        if not (ranks := output_files.ranks_in(self._logs)):
            return "no output of any rank is kept in this run directory"
        wanted = [rank for rank in ranks if rank in (self._ranks or ranks)]
        if not wanted:
            return f"no output of that rank is kept; the ranks that have any are {_listed(ranks)}"
        generations = {each.generation for rank in wanted for each in output_files.segments_of(self._logs, rank)}
        return f"no output of that generation is kept; those that have any are {_listed(sorted(generations))}"

    def _write(self, segment: Segment, data: bytes, follows_a_gap: bool) -> None:
        heading = f"==> rank {segment.rank}, generation {segment.generation}".encode()
        if heading != self._heading or follows_a_gap:
            gap = b" (what came before is no longer kept)" * follows_a_gap
            data = b"\n" * (not self._at_line_start) + heading + gap + b" <==\n" + data
        self._heading, self._at_line_start = heading, data.endswith(b"\n")
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers)) if len(numbers) <= 10 else f"from {numbers[0]} to {numbers[-1]}"
