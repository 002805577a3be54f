"""Names for what a script makes more than one of."""

from collections.abc import Iterator
from itertools import chain, count


def suffixes() -> Iterator[str]:
    """The first keeps the plain names, under which exports and `--resume-from` look."""
    return chain([""], (f"-{number}" for number in count(2)))
