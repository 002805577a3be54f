"""The status page, put together as one file that loads nothing but `status`."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

# Read at once: a route must never wait for a disk.
_HTML, _STYLE, _SCRIPT = (files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))


@cache
def text() -> str:
    return _HTML.replace("<style>", f"<style>{_STYLE}").replace("<script>", f"<script>{_SCRIPT}")


@cache
def policy() -> str:
    """Under it a browser runs this script and no other, whatever a traceback or a name may hold."""
    style, script = (base64.b64encode(hashlib.sha256(part.encode()).digest()).decode() for part in (_STYLE, _SCRIPT))
    own = f"style-src 'sha256-{style}'; script-src 'sha256-{script}'"
    return f"default-src 'none'; connect-src 'self'; img-src data:; {own}"
