"""Checks of the arguments that several of `Job`'s methods take. Each returns the value to use, or raises UsageError."""

from typing import Any

from perdure.errors import UsageError
from perdure.events import printable


def count(what: str, value: Any) -> int | None:
    if value is None:
        return None
    if not hasattr(value, "__index__") or value < 0:
        raise UsageError(f"{what} takes a whole number that is not negative, not {value!r}")
    return int(value)


def name(name: str) -> str:
    if not isinstance(name, str) or "/" in name:
        raise UsageError(f"a name is a string without a slash, not {name!r}")
    return printable(name)
