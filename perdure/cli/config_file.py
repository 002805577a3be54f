"""Reads the YAML file of `--config`, with limits on its size and errors that name the line."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from perdure.errors import UsageError

MAX_SIZE = 1_000_000  # bytes in the file, and characters once its aliases are expanded
MAX_VALUES = 10_000
MAX_DEPTH = 10
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()


class Setting(NamedTuple):
    """One value in the file, and the line that it is on."""

    text: str
    line: int


class _BoundedLoader(yaml.SafeLoader):
    """A loader that stops at the first value past a limit. A YAML alias counts at its expanded size."""

    def __init__(self, content: bytes, path: Path) -> None:
        super().__init__(content)
        self._path = path
        self._depth = self._values = self._characters = 0
        self._weights: dict[yaml.Node, tuple[int, int]] = {}  # the values and characters in each node

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        place = f"{self._path}:{self.peek_event().start_mark.line + 1}"  # type: ignore[no-untyped-call]
        if self._depth >= MAX_DEPTH:
            raise UsageError(f"{place}: nested too deeply; a config file is a flat list of `flag: value`")
        values, characters = self._values, self._characters
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        own_text = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        weight = self._weights.setdefault(node, (self._values - values + 1, self._characters - characters + own_text))
        self._values, self._characters = values + weight[0], characters + weight[1]
        if self._values > MAX_VALUES:
            raise UsageError(f"{place}: more than {MAX_VALUES:,} values, the limit for a config file")
        if self._characters > MAX_SIZE:
            raise UsageError(f"{place}: its aliases expand to more than 1 MB, the limit for a config file")
        return node


def read_config(path: Path) -> dict[str, Setting]:
    """Each setting, by the name of its flag, as the text that would follow the flag on a command line.

    YAML's own types are not used: it reads `nnodes: 1:4` as the number 64, and `role: no` as False.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise UsageError(f"cannot read --config {path}: {error.strerror}") from None
    if len(content) > MAX_SIZE:
        raise UsageError(f"{path} is larger than 1 MB, the limit for a config file")
    pasted = "; it has a no-break space, which is no space to YAML" if _NO_BREAK_SPACE in content else ""
    try:
        root = _BoundedLoader(content, path).get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise UsageError(f"{path}:{line}: not valid YAML: {problem}{pasted}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}") from None
    if root is None or _is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold lines of the form `flag: value`, with a space after the colon{pasted}")

    settings: dict[str, Setting] = {}
    for key_node, value_node in root.value:
        line = key_node.start_mark.line + 1
        key = _scalar(key_node, path).removeprefix("--").replace("_", "-")
        if key in settings:
            raise UsageError(f"{path}:{line}: {key} is already set on line {settings[key].line}")
        if not _is_null(value_node) or key == "event-log-handler":  # whose default is named "null"
            settings[key] = Setting(_text(key, value_node, path), line)
    return settings


def _text(key: str, node: yaml.Node, path: Path) -> str:
    """A few flags may be written as a YAML list or mapping, which is joined here into torchrun's syntax."""
    if isinstance(node, yaml.SequenceNode) and key.endswith(("-filter", "-filters", "-to-handle")):
        return ",".join(_scalar(item, path).replace(",", ",,") for item in node.value)
    if isinstance(node, yaml.SequenceNode) and key == "notify":
        return " ".join(_scalar(item, path) for item in node.value)
    if isinstance(node, yaml.MappingNode) and key in ("rdzv-conf", "redirects", "tee"):
        joint = "=" if key == "rdzv-conf" else ":"
        return ",".join(_scalar(name, path) + joint + _scalar(value, path) for name, value in node.value)
    return _scalar(node, path)


def _scalar(node: yaml.Node, path: Path) -> str:
    if node.tag == "tag:yaml.org,2002:merge":
        raise UsageError(f"{path}:{node.start_mark.line + 1}: merge keys (<<) are not read; write the settings out")
    if not isinstance(node, yaml.ScalarNode):
        kind = "list" if isinstance(node, yaml.SequenceNode) else "mapping"
        raise UsageError(f"{path}:{node.start_mark.line + 1}: expected a single value, not a {kind}")
    if "\0" in node.value:
        raise UsageError(f"{path}:{node.start_mark.line + 1}: a value cannot hold a NUL character")
    return str(node.value).strip()


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
