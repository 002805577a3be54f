"""Masks passwords, tokens and keys in what perdure prints, serves and stores."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

_MASK = "***"
_SHORTEST = 6  # masking anything shorter would garble the text around it
_LONGEST_NAME = 16  # the longest match of `_SECRET_NAME`; searching further back would take quadratic time
# Names such as pad_token and max_token belong to a tokenizer, and hold no secret.
_OF_A_TOKENIZER = "".join(f"(?<!{kind}.)" for kind in ("pad", "bos", "eos", "unk", "sep", "cls", "mask", "max", "new"))
_SECRET_NAME = re.compile(
    rf"(secret|passw(or)?d|{_OF_A_TOKENIZER}token|(api|access|secret|private).?key|notify)\Z", re.I
)
# In a URL, a password may hold any character, but digits up to a slash are a port. A long user name alone is a token.
_PASSWORD_IN_A_URL = re.compile(r"(?<=://)([^/\s:@]{0,256}):(?!\d+/)\S{1,256}@")
_TOKEN_IN_A_URL = re.compile(r"(?<=://)[^/\s:@]{20,256}@")


class Redactor:
    """A callable that masks secrets in text. It finds them in URLs, and by the names of variables and flags."""

    def __init__(self, words: Sequence[str] = ()) -> None:
        """Collect secrets from the environment, and from the command line `words`."""
        found = {*(value for name, value in os.environ.items() if _SECRET_NAME.search(name)), *_secrets_among(words)}
        found |= set(_secrets_among([os.environ.get("PET_RDZV_CONF", "")]))
        self._secrets: list[str] = []
        self.add(found)

    def add(self, secrets: Iterable[str | None]) -> None:
        long_enough = {text for secret in secrets if len(text := (secret or "").strip()) >= _SHORTEST}
        escaped = {repr(secret)[1:-1] for secret in long_enough}  # as a traceback shows them
        self._secrets = sorted({*self._secrets, *long_enough, *escaped}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, _MASK)
        return _TOKEN_IN_A_URL.sub(f"{_MASK}@", _PASSWORD_IN_A_URL.sub(rf"\1:{_MASK}@", text))


def _secrets_among(words: Sequence[str]) -> Iterator[str]:
    for before, word in pairwise(["", *words]):
        follows_a_secret_flag = before.startswith("-") and _SECRET_NAME.search(before)
        if follows_a_secret_flag and not word.startswith("--") and not word.endswith(".py"):
            yield word
        if _SECRET_NAME.search((parts := word.partition("="))[0]):
            yield parts[2]
        for setting in word.split(","):
            for at in re.finditer("=", setting):
                if _SECRET_NAME.search(setting, max(0, at.start() - _LONGEST_NAME), at.start()):
                    yield setting[at.end() :]
