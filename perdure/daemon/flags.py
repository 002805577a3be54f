"""The flags of `perdure run`: torchrun's own parser, with perdure's added, fed from three sources."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch.distributed.run import get_args_parser

from perdure.cadence import Interval, parse_count, parse_snapshot_every, parse_switch
from perdure.daemon.config_file import read_config
from perdure.errors import UsageError, did_you_mean
from perdure.monitoring.http import DEFAULT_PORT


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Flags beat the environment, which beats the config file."""
    parser = _Parser()
    flags, command = parser.split(words)
    arguments = parser.defaults()
    given = parser.read(flags, "")
    from_environment = parser.read_environment()
    if config := (from_environment | given).get("config"):
        vars(arguments).update(parser.read_file(Path(config).expanduser()))
    vars(arguments).update(from_environment | given)
    if not command:
        raise UsageError("no script given; usage: perdure run [flags] script.py [arguments]")
    arguments.training_script, *arguments.training_script_args = command
    return arguments


class _Parser:
    def __init__(self) -> None:
        # torch reads PET_* as it builds the parser, and fails on an empty one. They are read below, with the rest.
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("PET_")}
        self._parser = parser = get_args_parser()
        os.environ.update(hidden)
        parser.prog = "perdure run"
        parser.usage = "perdure run [flags] script.py [arguments]"
        parser.description = "Run a training script as torchrun does, and keep it alive."
        parser.error = _refuse  # type: ignore[method-assign]
        self._ours = {action.dest for action in _add_flags(parser)}
        # argparse offers no public list of a parser's options.
        self._actions = {name: action for action in parser._actions for name in action.option_strings}

    def defaults(self) -> argparse.Namespace:
        return self._parser.parse_args(["script"])

    def split(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """The flags, spelled out, and the script with its arguments.

        Left to itself, argparse would take some of the script's arguments for ambiguous flags.
        """
        flags, rest = [], list(words)
        while rest and rest[0].startswith("-"):
            word = rest.pop(0)
            if word == "--":
                break
            name, equals, value = word.partition("=")
            if not word.startswith("--") and name not in self._actions and word[:2] in self._actions:
                name, equals, value = word[:2], "=", word[2:]  # as in -t3
            action = self._find(name)
            if not equals and action.nargs != 0 and rest and not rest[0].startswith("--"):
                equals, value = "=", rest.pop(0)
            flags.append(_long_name(action) + equals + value)
        return flags, rest

    def read(self, flags: list[str], origin: str) -> dict[str, Any]:
        """The values of these flags alone."""
        try:
            parsed = self._parser.parse_args([*flags, "script"] if _all_complete(flags, self._actions) else flags)
        except UsageError as error:
            raise UsageError(f"{origin}{error}") from None
        return {dest: getattr(parsed, dest) for dest in (self._actions[f.partition("=")[0]].dest for f in flags)}

    def read_environment(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for action in set(self._actions.values()) - {self._actions["--help"]}:
            for prefix in ("PET_", "PERDURE_") if action.dest in self._ours else ("PET_",):
                if text := os.environ.get(variable := prefix + action.dest.upper()):
                    values |= self._read_setting(action, text, f"{variable}: ")
        return values

    def read_file(self, path: Path) -> dict[str, Any]:
        values: dict[str, Any] = {}
        known = {name[2:] for name in self._actions if name.startswith("--")} - {"help", "config"}
        for key, (text, line) in read_config(path).items():
            if key not in known:
                raise UsageError(f"{path}:{line}: unknown key {key!r}{did_you_mean(key, sorted(known))}")
            values |= self._read_setting(self._actions[f"--{key}"], text, f"{path}:{line}: ")
        return values

    def _read_setting(self, action: argparse.Action, text: str, origin: str) -> dict[str, Any]:
        if action.nargs != 0:
            return self.read([f"{_long_name(action)}={text}"], origin)
        try:
            return {action.dest: parse_switch(text)}
        except ValueError:
            raise UsageError(f"{origin}{_long_name(action)[2:]} is true or false, not {text!r}") from None

    def _find(self, name: str) -> argparse.Action:
        if name in self._actions:
            return self._actions[name]
        candidates = {action for known, action in self._actions.items() if known.startswith(name)}
        if len(candidates) == 1:
            return candidates.pop()
        if candidates:
            raise UsageError(f"{name} could be {' or '.join(sorted(map(_long_name, candidates)))}")
        raise UsageError(f"unknown flag {name}{did_you_mean(name, map(_long_name, self._actions.values()))}")


def _add_flags(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    parser.conflict_handler = "resolve"
    group = parser.add_argument_group("perdure's own options")
    group.add_argument(
        *_spellings("max-restarts"),
        type=_whole_number(),
        help="the most restarts in all (default: no cap, but give up after three failures in a row without progress)",
    )
    group.add_argument(
        *_spellings("shutdown-timeout"),
        type=_whole_number(),
        default=os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"),
        metavar="SECONDS",
        help="how long a stop may take, its checkpoint included (default: 30 s to finish the step, 600 s to write)",
    )
    return [
        group.add_argument("--config", metavar="FILE", help="a YAML file whose keys are these flags' names"),
        group.add_argument(
            *_spellings("run-dir"),
            help="where events, logs and checkpoints go (default: under ./perdure-runs, by script and arguments)",
        ),
        group.add_argument("--fresh", action="store_true", help="move the old run aside and start a new one"),
        group.add_argument(
            *_spellings("snapshot-every"),
            type=_explained(parse_snapshot_every),
            metavar="auto|N",
            help="steps between snapshots in memory (default: auto, as often as 2%% of the time allows)",
        ),
        group.add_argument(
            *_spellings("checkpoint-every"),
            type=_explained(Interval.parse),
            metavar="N|30s|5m|1epoch",
            help="steps, time or epochs between durable checkpoints (default: 5m)",
        ),
        group.add_argument(
            *_spellings("checkpoint-dir"),
            metavar="DIR|URL",
            help="a folder or an fsspec URL, such as s3://bucket/run, for checkpoints (default: the run directory)",
        ),
        group.add_argument(
            *_spellings("keep-last"),
            type=_explained(parse_count),
            metavar="N",
            help="how many of the newest checkpoints to keep (default: 3)",
        ),
        group.add_argument(
            *_spellings("keep-every"),
            type=_explained(Interval.parse),
            metavar="N|6h|1epoch",
            help="also keep for good the first checkpoint in each such period",
        ),
        group.add_argument(
            *_spellings("resume-from"),
            metavar="PATH|URL",
            help="a checkpoint to start from, for as long as the run has none of its own",
        ),
        group.add_argument(
            *_spellings("weights-only"), action="store_true", help="take only the models' weights from it"
        ),
        group.add_argument(*_spellings("allow-pickle"), action="store_true", help="unpickle it, which can run code"),
        group.add_argument(
            *_spellings("http-host"), default="127.0.0.1", help="where metrics are served (default: loopback)"
        ),
        group.add_argument(
            *_spellings("http-port"),
            type=_whole_number(most=65535),
            help=f"the port for that (default: {DEFAULT_PORT}, or a free one if it is busy)",
        ),
    ]


def _all_complete(flags: list[str], actions: dict[str, argparse.Action]) -> bool:
    return all("=" in flag or actions[flag].nargs == 0 for flag in flags)


def _spellings(name: str) -> tuple[str, str]:
    return f"--{name}", f"--{name.replace('-', '_')}"


def _long_name(action: argparse.Action) -> str:
    return next(name for name in action.option_strings if name.startswith("--"))


def _whole_number(most: int = 2**31 - 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or len(text) > 10 or int(text) > most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {most}")
        return int(text)

    return convert


def _explained(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse shows a converter's own message only if it comes as an ArgumentTypeError."""

    def converting(text: str) -> Any:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return converting


def _refuse(message: str) -> NoReturn:
    raise UsageError(message)
