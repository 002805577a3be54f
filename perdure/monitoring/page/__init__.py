"""The status page, as one HTML document with its styles and scripts inline. It fetches only /status and /curves.

`uplot/` holds the files of uPlot 1.6.32 as its authors publish them, with their MIT licence.
"""

import base64
import hashlib
from importlib.resources import files


def _read(*names: str) -> str:
    return "\n".join(files(__name__).joinpath(name).read_text("utf-8") for name in names)


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# Read at import, so that serving the page never waits for a disk.
_STYLE = _read("uplot/uPlot.min.css", "page.css")
_SCRIPT = '"use strict";\n' + _read("uplot/uPlot.iife.min.js", "dom.js", "wording.js", "charts.js", "page.js")

TEXT = _read("page.html").replace("<style>", f"<style>{_STYLE}").replace("<script>", f"<script>{_SCRIPT}")
# The Content-Security-Policy: a browser runs this script and no other, whatever a traceback or a name may hold.
_INLINE = f"style-src {_hash_source(_STYLE)}; script-src {_hash_source(_SCRIPT)}"
POLICY = f"default-src 'none'; connect-src 'self'; img-src data:; {_INLINE}"
