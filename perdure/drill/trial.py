"""One run of the script under the real daemon, in a scratch folder."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from perdure import events, faults
from perdure.daemon.workers.processes import die_with_parent
from perdure.ipc.traces import Request, Trace
from perdure.ipc.variables import TRACE_VARIABLE
from perdure.monitoring import journal
from perdure.run.directory import JOURNAL_FILE

_SHOWN_LINES = 40


@dataclass(frozen=True)
class Trial:
    """Runs the script with the planted faults, relaunches it after each planted stop, and gives its traces."""

    folder: Path
    flags: Sequence[str]
    command: Sequence[str]
    steps: int | None
    resized: bool
    in_place: bool
    planted: Sequence[faults.Fault] = ()
    sizes: Sequence[int] = ()  # the numbers of ranks for the launches after the first

    @property
    def traces(self) -> list[Trace]:
        """The workers' traces. With --resize only rank 0's, since other ranks do not see the whole run."""
        return [trace for trace in Trace.all_in(self.folder) if not (self.resized and trace.header.rank)]

    @property
    def ranks(self) -> int:
        return len({trace.header.rank for trace in Trace.all_in(self.folder)})

    @property
    def struck(self) -> list[faults.Fault]:
        return [fault for number, fault in enumerate(self.planted) if faults.mark(self.folder, number).exists()]

    @property
    def last_output(self) -> str:
        return "\n".join((self.folder / "output").read_text(errors="replace").splitlines()[-_SHOWN_LINES:])

    def variant(self, name: str, planted: Sequence[faults.Fault] = (), sizes: Sequence[int] = ()) -> "Trial":
        return replace(self, folder=self.folder.with_name(name), planted=planted, sizes=sizes)

    def run(self) -> int:
        """The exit code of the last launch. After each stop that was planted it is launched again."""
        self.folder.mkdir()
        code, relaunches = self._launch(), 0
        while code == 128 + signal.SIGTERM and relaunches < sum(fault.do == "preempt" for fault in self.struck):
            size = [f"--nproc-per-node={self.sizes[relaunches]}"] if self.sizes else []
            code, relaunches = self._launch(*size), relaunches + 1
        return code

    def journal(self) -> Iterator[events.Event]:
        return journal.read(self.folder / "run" / JOURNAL_FILE)

    def generation_starts(self) -> dict[int, float]:
        return {each.generation: each.time for each in self.journal() if isinstance(each, events.GenerationStarted)}

    def _launch(self, *flags: str) -> int:
        folder = self.folder
        # These come last, so they beat the user's flags, environment and config file: no real run is touched.
        ours = [f"--run-dir={folder / 'run'}", f"--checkpoint-dir={folder / 'checkpoints'}", "--http-port=0"]
        ours += ["--standalone", "--nnodes=1", "--nnodes-multiple=1", "--notify="]
        ours += ["--snapshot-every=1", f"--max-restarts={len(self.planted)}", *flags]
        request = msgspec.json.encode(Request(str(folder), self.steps, self.resized, self.in_place)).decode()
        with (folder / "output").open("ab") as output:
            return subprocess.run(
                [sys.executable, "-P", "-m", "perdure", "run", *self.flags, *ours, "--", *self.command],
                env=os.environ | faults.environment(self.planted, folder) | {TRACE_VARIABLE: request},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=partial(die_with_parent, True),
            ).returncode
