"""Keeping passwords and keys out of what perdure prints, serves and writes down."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

_MASK = "***"
_SHORTEST = 6  # masking anything shorter would garble the text around it
_SECRET_NAME = re.compile(r"(secret|passw(or)?d|(?<!pad.)(?<![be]os.)token|(api|access|secret|private).?key)\Z", re.I)
_LOGIN_IN_A_URL = re.compile(r"(?<=://)([^/\s:@]{0,256}):[^/\s@]{1,256}@")


class Redactor:
    """It knows secrets by the names of the variables and flags that hold them."""

    def __init__(self, words: Sequence[str] = ()) -> None:
        """`words` are those of a command line."""
        found = {*(value for name, value in os.environ.items() if _SECRET_NAME.search(name)), *_secrets_among(words)}
        found |= set(_secrets_among([os.environ.get("PET_RDZV_CONF", "")]))
        self._secrets: list[str] = []
        self.add(found)

    def add(self, secrets: Iterable[str | None]) -> None:
        long_enough = {text for secret in secrets if len(text := (secret or "").strip()) >= _SHORTEST}
        self._secrets = sorted({*self._secrets, *long_enough}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, _MASK)
        return _LOGIN_IN_A_URL.sub(rf"\1:{_MASK}@", text)


def _secrets_among(words: Sequence[str]) -> Iterator[str]:
    for before, word in pairwise(["", *words]):
        if before.startswith("-") and _SECRET_NAME.search(before):
            yield word
        for setting in word.split(","):
            yield from (
                setting[at.end() :] for at in re.finditer("=", setting) if _SECRET_NAME.search(setting[: at.start()])
            )
