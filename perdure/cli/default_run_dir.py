"""Chooses the run directory without `--run-dir`: the same command resumes its run, and a changed one starts anew.

The exception is a run that gave up. An edit after that is taken to mend it, so the same command continues it.
"""

import glob
import logging
import re
from pathlib import Path

import msgspec
import xxhash

from perdure import events
from perdure.errors import UsageError, ignoring
from perdure.events import printable
from perdure.monitoring import journal
from perdure.run.directory import JOURNAL_FILE, read_record
from perdure.run.launch import Launch

_log = logging.getLogger(__name__)

ROOT = Path("perdure-runs")


def default_run_dir(launch: Launch) -> tuple[Path, str | None]:
    """The directory and, after an edit, a notice of how to get the other choice between a new run and the old."""
    stem = re.sub(r"[^\w.-]", "_", Path(launch.script).name.removesuffix(".py"))[:50]
    earlier = _runs(stem, launch.array_index)
    # The hash in the name is not enough: an argument may name a file that the run itself has created since.
    for path, then in earlier:
        same_files = then.config_digests.keys() <= launch.config_digests.keys()
        if same_files and not launch.changes_since(then) and (launch.script_digest or launch.script == then.script):
            _log.debug("resuming %s, which the same command started", path)
            return path, None
    path = ROOT / f"{stem}-{xxhash.xxh3_64_hexdigest(msgspec.json.encode(launch))[:10]}"
    if not earlier:
        return path, None
    old, then = earlier[0]
    changes = ", ".join(launch.changes_since(then)) or "the files that it names"
    if (launch.script, launch.arguments) == (then.script, then.arguments) and _gave_up_with_state(old):
        return old, printable(f"continuing the run that gave up, after the change to {changes}; --fresh starts over")
    return path, printable(f"this is a new run because of a change to {changes}; --run-dir {old} continues the last")


def _gave_up_with_state(path: Path) -> bool:
    """Whether the run has trained under perdure, and not since it gave up. Another host may be starting it."""
    gave_up = uses_perdure = trained = False
    with ignoring(OSError):
        for event in journal.read(path / JOURNAL_FILE):
            match event:
                case events.RunEnded("gave up"):
                    gave_up = True
                case events.RunEnded("finished"):
                    gave_up = False
                case events.Progressed(step):
                    gave_up, trained = False, trained or step > 0
                case events.Initialized():
                    uses_perdure = True
    return gave_up and uses_perdure and trained


def _runs(stem: str, array_index: str | None) -> list[tuple[Path, Launch]]:
    """The earlier runs of this script and SLURM array index, most recently started first."""
    runs = []
    for path in ROOT.glob(f"{glob.escape(stem)}-{'[0-9a-f]' * 10}"):
        with ignoring(UsageError, OSError):  # if this command's own run is damaged, opening it will report that
            if (record := read_record(path)) and record.launch.array_index == array_index:
                runs.append(((path / "lock").stat().st_mtime if (path / "lock").exists() else 0, path, record.launch))
    return [(path, launch) for _, path, launch in sorted(runs, key=lambda run: run[0], reverse=True)]
