"""The settings for snapshots, checkpoints and checks."""

import argparse
import os
from collections.abc import Callable
from typing import Any, Self

from perdure.errors import UsageError
from perdure.events import printable
from perdure.state import cadence
from perdure.state.cadence import Cadence, Interval, Retention
from perdure.state.checkpoints.folders import open_folder
from perdure.state.findings import Checks, parse_compare_every, parse_on_bad_numbers
from perdure.state.snapshots.records import Start


def parse_on_changed_settings(text: str) -> str:
    if text.lower() not in ("keep", "apply"):
        raise ValueError(f"{text!r} is not keep or apply")
    return text.lower()


_PARSERS: dict[str, Callable[[str], Any]] = {
    "snapshot_every": cadence.parse_snapshot_every,
    "snapshot_memory": cadence.parse_snapshot_memory,
    "checkpoint_every": Interval.parse,
    "checkpoint_dir": str,
    "keep_last": cadence.parse_count,
    "keep_every": cadence.parse_keep_every,
    "resume_from": str,
    "weights_only": cadence.parse_switch,
    "allow_pickle": cadence.parse_switch,
    "inexact_resume": cadence.parse_switch,
    "on_changed_settings": parse_on_changed_settings,
    "on_bad_numbers": parse_on_bad_numbers,
    "compare_every": parse_compare_every,
}


class StateSettings:
    """Validated settings. The daemon builds them from its flags, and a script without one from PERDURE_* variables."""

    def __init__(self, given: argparse.Namespace) -> None:
        checkpoint_every = given.checkpoint_every or Cadence().checkpoint_every
        self.cadence = Cadence(given.snapshot_every, checkpoint_every, given.snapshot_memory)
        self.retention = Retention(given.keep_last, given.keep_every)
        self.checkpoint_dir = str(open_folder(given.checkpoint_dir)) if given.checkpoint_dir else None
        self.checks = Checks(given.on_bad_numbers or Checks().on_bad_numbers, given.compare_every)
        self.inexact_resume = bool(given.inexact_resume)
        self.apply_settings = given.on_changed_settings == "apply"
        self.notices: list[str] = []
        self.start = None
        if given.resume_from:
            self.start = Start(os.fsencode(given.resume_from), bool(given.weights_only), bool(given.allow_pickle))
        elif given.weights_only or given.allow_pickle:
            raise UsageError("--weights-only and --allow-pickle go with --resume-from")
        if self.checkpoint_dir and printable(self.checkpoint_dir) != self.checkpoint_dir:
            raise UsageError(f"--checkpoint-dir must be valid UTF-8, and {printable(self.checkpoint_dir)} is not")

    @classmethod
    def from_environment(cls) -> Self:
        given = argparse.Namespace()
        for name, parse in _PARSERS.items():
            variable = f"PERDURE_{name.upper()}"
            try:
                setattr(given, name, parse(text) if (text := os.environ.get(variable)) else None)
            except ValueError as error:
                raise UsageError(f"{variable}: {error}") from None
        settings = cls(given)
        if os.environ.get("PERDURE_FRESH", "").lower() in ("1", "true", "yes", "on"):
            settings.notices.append("PERDURE_FRESH has no effect without perdure run; use a new run directory")
        return settings
