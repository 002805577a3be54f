"""Settings and results of the checks for NaN, Inf and replicas that differ."""

from typing import Literal, get_args

from msgspec import Struct

from perdure.state.cadence import parse_count

OnBadNumbers = Literal["stop", "skip", "ignore"]


class Checks(Struct, frozen=True):
    """Which checks the workers run, and what they do about a NaN or Inf."""

    on_bad_numbers: OnBadNumbers = "stop"
    compare_every: int | None = None  # steps; None for as often as is cheap, and 0 for never
    strict_until: int = -1  # up to this step, run every check after every step, whatever that costs
    skipped: list[int] = []  # the steps whose batches are skipped for a NaN or Inf
    skipped_ranges: list[tuple[int, int]] = []  # and by `perdure rollback --skip-batches`, as start and stop

    def skips(self, step: int) -> bool:
        return step in self.skipped or any(start <= step < stop for start, stop in self.skipped_ranges)


class Finding(Struct, frozen=True):
    """A failed check. Its `cause` is "numbers" for a NaN or Inf, and "corruption" for replicas that differ."""

    cause: Literal["numbers", "corruption"]
    rank: int
    what: str
    step: int
    good_until: int  # no snapshot of a later step may be used
    detail: str = ""
    samples: str = ""

    def __str__(self) -> str:
        return f"rank {self.rank} {self.what} at step {self.step:,}" + (self.details and f": {self.details}")

    @property
    def details(self) -> str:
        return "; ".join(filter(None, (self.samples and f"it had {self.samples}", self.detail)))


class BadState(Exception):
    """A check of the training state has failed. All ranks raise this together."""


def parse_on_bad_numbers(text: str) -> str:
    if text not in get_args(OnBadNumbers):
        raise ValueError(f"{text!r} is not stop, skip or ignore")
    return text


def parse_compare_every(text: str) -> int | None:
    if text in ("auto", "never"):
        return None if text == "auto" else 0
    try:
        return parse_count(text)
    except ValueError:
        raise ValueError(f"{text!r} is not auto, never or a number of steps") from None
