"""The destinations of `--notify`: a plain URL gets JSON, and any other goes through Apprise."""

import asyncio
import logging
import re
from collections.abc import Sequence
from typing import Literal, Protocol
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Struct

from perdure.errors import UsageError

Kind = Literal[
    "failure",
    "recovery",
    "divergence",
    "unfit host",
    "storage failing",
    "storage recovered",
    "rendezvous failing",
    "rendezvous recovered",
    "digest",
    "finished",
    "stopped",
    "gave up",
    "refused",
]

_MAX_RECEIVERS = 16
_TIMEOUT = 10.0
_GOOD_NEWS = ("recovery", "storage recovered", "rendezvous recovered", "finished")
_BAD_NEWS = ("gave up", "refused")
# After these characters, chat services read mentions, links and formatting even in plain text.
_MARKUP = re.compile(r"(?<=[<@\]])|(?<=&lt;)|(?=\|)")


class Message(Struct, frozen=True):
    """The JSON that a plain URL gets."""

    kind: Kind
    title: str  # perdure's own words only
    message: str
    run_id: str
    run_dir: str
    host: str
    step: int
    time: float
    counts: dict[Kind, int] = {}  # what a digest stands for


class Undelivered(Exception):
    """Its text never holds the URL."""


class Receiver(Protocol):
    url: str

    def send(self, message: Message) -> None:
        """Deliver the message, or raise Undelivered. It may block for long."""


def receivers(values: Sequence[str]) -> list[Receiver]:
    """The receivers that the flag's values name. One may hold several URLs, and an empty one drops those before it."""
    urls: list[str] = []
    for value in values:
        urls = urls + value.split() if value else []
    if len(urls) > _MAX_RECEIVERS:
        raise UsageError(f"--notify takes at most {_MAX_RECEIVERS} URLs, not {len(urls):,}")
    plain = ("http://", "https://")
    return [(_Webhook if url.lower().startswith(plain) else _Apprise)(url) for url in dict.fromkeys(urls)]


def name_of(url: str) -> str:
    """What may be shown of a URL. Any part of it but the scheme may be the secret."""
    return f"--notify {match[0]}***" if (match := re.match(r"[a-zA-Z0-9]{1,20}://", url)) else "--notify ***"


class _Webhook:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            is_valid = (parts := urlsplit(url)).hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UsageError(f"{name_of(url)} has no valid host and port")

    def send(self, message: Message) -> None:
        try:
            status = asyncio.run(self._post(msgspec.json.encode(message)))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Undelivered(type(error).__name__) from None
        if not 200 <= status < 300:
            raise Undelivered(f"it answers with the status {status}")

    async def _post(self, body: bytes) -> int:
        headers, timeout = {"Content-Type": "application/json"}, aiohttp.ClientTimeout(_TIMEOUT)
        async with (
            aiohttp.ClientSession(headers=headers, timeout=timeout, trust_env=True) as session,
            session.post(self.url, data=body, allow_redirects=False) as answer,
        ):
            return answer.status


class _Apprise:
    def __init__(self, url: str) -> None:
        self.url = url
        if "://" not in url:
            raise UsageError("--notify takes a URL, such as https://host/path or slack://TOKEN/CHANNEL")
        try:
            import apprise
        except ImportError:
            raise UsageError(f"{name_of(url)} needs `pip install 'perdure[notify]'`") from None
        logging.getLogger("apprise").disabled = True  # its warnings quote parts of the URL
        self._client = apprise.Apprise()
        if not self._client.add(url):
            raise UsageError(f"{name_of(url)} is not a URL that Apprise can use")

    def send(self, message: Message) -> None:
        body = f"{message.message}\n\nStep {message.step:,} of {message.run_dir}, as seen from {message.host}"
        level = "success" if message.kind in _GOOD_NEWS else "failure" if message.kind in _BAD_NEWS else "warning"
        if not self._client.notify(_MARKUP.sub("\N{ZERO WIDTH SPACE}", body), message.title, level, "text"):
            raise Undelivered("Apprise could not send to it")
