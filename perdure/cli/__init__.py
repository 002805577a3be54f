"""The `perdure` command. Each subcommand is imported only when it is used, since importing torch takes seconds."""

import os
import signal
import sys
import traceback
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from perdure.errors import CommandFailed, HostError, TransientError, UsageError, did_you_mean, shortened
from perdure.monitoring import console, debug_log
from perdure.run.redaction import Redactor

_OTHERS = "drill", "doctor", "status", "logs", "stacks", "save", "stop", "rollback", "exclude", "checkpoints"
_MAX_MESSAGE = 4000  # characters; an error may quote the input that caused it
_HELP = """\
usage: perdure run [flags] script.py [arguments]
       perdure drill [flags] script.py [arguments]
       perdure doctor [flags]
       perdure status [URL|RUN|FOLDER] [--json|--web]
       perdure logs RUN [--rank R] [--generation G] [--follow]
       perdure stacks RUN
       perdure save RUN [NAME]
       perdure stop RUN
       perdure rollback RUN --to STEP|NAME [--skip-batches N]
       perdure exclude RUN HOST [--undo]
       perdure checkpoints list|verify|export ...

`run` runs a PyTorch training script as torchrun does, and keeps it alive.
`drill` shows whether a script resumes exactly.
`doctor` checks that this host is fit to train.
`status`, `logs` and `stacks` show how a run is doing, or how it ended. RUN is its directory.
`save`, `stop`, `rollback` and `exclude` act on the whole job, from any host.
Each command has its own --help; `perdure --version` gives the version."""


def main() -> NoReturn:
    try:
        code = _dispatch(*sys.argv[1:])
    except (UsageError, HostError, TransientError, CommandFailed) as error:
        message = shortened(" ".join(Redactor(sys.argv)(str(error)).split()), _MAX_MESSAGE)
        print(f"perdure: {message}", file=sys.stderr)
        code = 2 if isinstance(error, UsageError) else 1
    except SystemExit as request:  # argparse's, after --help
        code = request.code if isinstance(request.code, int) else 1
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except Exception:  # printed here, or the process might exit with the traceback still in the console's queue
        print(Redactor(sys.argv)(traceback.format_exc()), end="", file=sys.stderr)
        code = 1
    console.flush()
    os._exit(code)  # nothing is left to save, so do not wait for torch's teardown or a thread stuck on a dead disk


def _dispatch(command: str = "", *words: str) -> int:
    match command:
        case "run":
            return _run(words)
        case _ if command in _OTHERS:
            debug_log.configure(command)
            return int(import_module(f"perdure.cli.{command}").main(words))
        case "-h" | "--help" | "help":
            print(_HELP)
        case "--version":
            print(f"perdure {version('perdure')}")
        case _:
            problem = f"unknown command {command!r}" if command else "no command given"
            hint = did_you_mean(command, ["run", *_OTHERS])
            raise UsageError(problem + (hint or "; try perdure run [flags] script.py"))
    return 0


def _run(words: tuple[str, ...]) -> int:
    from perdure.daemon.workers.fork_server.client import ForkServer
    from perdure.daemon.workers.fork_server.preload import forecast_from_words

    console.install()
    # Until the supervisor handles these signals there is nothing to save. PID 1 would ignore them without a handler.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda received, _: os._exit(128 + received))
    server = ForkServer(forecast_from_words(words), words)  # its import of torch overlaps ours

    from perdure.cli.run import run

    return run(words, server)
