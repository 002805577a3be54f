"""The flags that `perdure run` adds to torchrun's.

To add a flag, declare it here and read it in `perdure.daemon.options`. It can then also be set by its
`PERDURE_*` variable and in the config file, with no more code.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

from perdure.daemon.health.limits import HANG_TIMEOUT
from perdure.daemon.restart_policy import PATIENCE
from perdure.ipc.variables import DEFAULT_PORT
from perdure.monitoring.debug_log import LEVELS
from perdure.state.cadence import (
    Interval,
    parse_count,
    parse_keep_every,
    parse_seconds,
    parse_snapshot_every,
    parse_snapshot_memory,
)
from perdure.state.findings import parse_compare_every, parse_on_bad_numbers
from perdure.state.settings import parse_on_changed_settings


def add_to(parser: argparse.ArgumentParser) -> set[str]:
    """Add the flags. Returns the `dest` of each one that has a `PERDURE_*` variable: those that torchrun lacks."""
    parser.conflict_handler = "resolve"
    added = set()

    def add(name: str, meaning: str, parse: Callable[[str], Any] | None = None, **settings: Any) -> None:
        """Add a flag to the current `group`, spelled with hyphens and with underscores as torchrun's are."""
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}"))
        settings |= {"type": explained(parse)} if parse else {}
        added.add(group.add_argument(*spellings, help=meaning, **settings).dest)

    group = parser.add_argument_group("starting, restarting and stopping")
    add(
        "max-restarts",
        "the most restarts in all (default: no limit, but give up after three failures in a row without progress)",
        whole_number(),
    )
    add(
        "shutdown-timeout",
        "how long a stop may take, its checkpoint included (default: 30 s to finish the step, 600 s to write)",
        whole_number(),
        default=os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"),
        metavar="SECONDS",
    )
    added.clear()  # those two replace flags of torchrun's, and have only its PET_* variables
    add("config", "a YAML file whose keys are the names of these flags", metavar="FILE")
    add("run-dir", "where events, logs and checkpoints go (default: under ./perdure-runs, by script and arguments)")
    add("fresh", "move the old run aside and start a new one", action="store_true")
    add(
        "nnodes-multiple",
        "use only a multiple of N hosts, such as whole pipelines; the rest are spares (default: 1)",
        whole_number(least=1),
        default=1,
        metavar="N",
    )
    add(
        "recovery",
        "after a failure, restart every worker, or replace only those that failed (default: restart)",
        str.lower,
        choices=("restart", "in-place"),
    )
    add("standby", "keep extra workers waiting at perdure.init, for a faster restart", action="store_true")
    add("no-warm-start", "start each worker as a fresh interpreter, with no imports done ahead", action="store_true")

    group = parser.add_argument_group("snapshots and checkpoints")
    add(
        "snapshot-every",
        "steps between snapshots in memory (default: auto, as often as possible within 2%% of the training time)",
        parse_snapshot_every,
        metavar="auto|N",
    )
    add(
        "snapshot-memory",
        "the most that snapshots and peers' copies may take on this host (default: auto, half of the free memory)",
        parse_snapshot_memory,
        metavar="auto|SIZE",
    )
    add(
        "checkpoint-every",
        "steps, time or epochs between durable checkpoints (default: 5m)",
        Interval.parse,
        metavar="N|30s|5m|1epoch",
    )
    add(
        "checkpoint-dir",
        "a folder or an fsspec URL, such as s3://bucket/run, for checkpoints (default: the run directory)",
        metavar="DIR|URL",
    )
    add("keep-last", "how many recent checkpoints to keep (default: 3); the run remembers it", parse_count, metavar="N")
    add(
        "keep-every",
        "also keep the first checkpoint of each such period permanently; the run remembers it",
        parse_keep_every,
        metavar="N|6h|1epoch|never",
    )
    add("resume-from", "a checkpoint to start from; ignored once the run has one of its own", metavar="PATH|URL")
    add("weights-only", "load only the models' weights from --resume-from", action="store_true")
    add("allow-pickle", "let --resume-from unpickle a file, which can run code", action="store_true")
    add(
        "inexact-resume",
        "go on where the data's position cannot be carried over exactly, though samples may be skipped or repeated",
        action="store_true",
    )

    add(
        "on-changed-settings",
        "whether a resume keeps the saved hyperparameters, or applies the script's new ones (default: keep)",
        parse_on_changed_settings,
        metavar="keep|apply",
    )

    group = parser.add_argument_group("hangs, slow or failing hosts, and NaN")
    timeouts = {
        "hang-timeout": "how long all ranks may make no progress (default: 300; 0 also turns off the next two)",
        "step-timeout": "how long a step may take, even if the ranks are busy (default: 10 times --hang-timeout)",
        "startup-timeout": "replaces --hang-timeout until the first step (default: 12 times it, and at least 120)",
        "replace-stragglers-after": "replace a host that has been slow for this long by a spare (default: never)",
    }
    for name, meaning in timeouts.items():
        add(name, meaning, parse_seconds, metavar="SECONDS")
    parser.set_defaults(hang_timeout=HANG_TIMEOUT)
    add(
        "exclude-after",
        "exclude a host that causes N failures in a row, if a spare or --nnodes allows it (default: 3; 0 for never)",
        whole_number(),
        default=PATIENCE,
        metavar="N",
    )
    add(
        "health-check",
        "a shell command that a host must pass before it takes part, and again after it causes a failure",
        metavar="COMMAND",
    )
    add(
        "on-bad-numbers",
        "what to do if a step's loss or weights are NaN or Inf again when the step is redone (default: stop)",
        parse_on_bad_numbers,
        metavar="stop|skip|ignore",
    )
    add(
        "compare-every",
        "steps between checks that the replicas agree (default: auto, within 0.2%% of the training time)",
        parse_compare_every,
        metavar="auto|N|never",
    )

    group = parser.add_argument_group("monitoring")
    add("http-host", "the address on which status and metrics are served (default: loopback)", default="127.0.0.1")
    add("http-port", f"their port (default: {DEFAULT_PORT}, or a free one if that is busy)", whole_number(most=65535))
    add(
        "notify",
        "where to tell of failures and of the run's end: an http(s) URL for JSON, or one of Apprise's; may be repeated",
        action="append",
        metavar="URL",
    )
    add("log-level", "debug logs each decision and ignored error (default: warning)", str.lower, choices=LEVELS)
    return added


def whole_number(least: int = 0, most: int = 2**31 - 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or len(text) > 10 or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r:.100} is not a whole number from {least} to {most}")
        return int(text)

    return convert


def explained(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap `convert` so that argparse shows the message of its ValueError, and not a generic one."""

    def converting(text: str) -> Any:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return converting
