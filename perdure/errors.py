"""The kinds of error. Whose fault an error is decides whether, and where, the job is tried again."""

import argparse
import logging
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from types import TracebackType
from typing import NoReturn


class UsageError(Exception):
    """The user's input is wrong, and no restart can mend it. The command prints one line and exits with 2."""


class HostError(Exception):
    """This host lacks memory, page-locked memory or local disk. The message gives the size that is needed.

    A spare or the other hosts go on without the host. If the job cannot do without it, the job saves and gives up.
    """


class TransientError(Exception):
    """Storage or the network is failing for now. The job tries again, and no host is blamed."""


class CommandFailed(Exception):
    """A command such as `perdure save` was in order, but has not succeeded. It prints one line and exits with 1."""


class Fatal(Exception):
    """Raise it, or a subclass, for an error that is not worth retrying. The job saves and gives up.

    It takes the arguments of any exception. One rank is enough: the others need not raise it.

    Example: `raise perdure.Fatal("the vocabulary does not match the checkpoint")`
    """


class Damaged(Exception):
    """A stored file is not as it was written."""


class ignoring(suppress):
    """Like `contextlib.suppress`, but it notes the error, and where it was ignored, in the debug log."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, stack: TracebackType | None
    ) -> bool:
        if (ignored := bool(super().__exit__(kind, error, stack))) and stack:
            where = stack.tb_frame.f_globals.get("__name__")
            logging.getLogger(where).debug("ignored %r at line %d", error, stack.tb_lineno)
        return ignored


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError` in place of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def shortened(text: str, limit: int) -> str:
    """`text` without its middle, if it has more than `limit` characters."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} characters left out] {text[-(limit // 2) :]}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one, if any is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
