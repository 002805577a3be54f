"""Reading `--config job.yaml`."""

from pathlib import Path
from typing import NamedTuple

import yaml

from perdure.errors import UsageError

MAX_SIZE = 1_000_000
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()


class Setting(NamedTuple):
    text: str
    line: int


def read_config(path: Path) -> dict[str, Setting]:
    """Each setting as the text that would follow its flag.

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
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise UsageError(f"{path}:{line}: not valid YAML: {problem}{pasted}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply; a config file is a flat list of `flag: value`") from None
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
    if isinstance(node, yaml.SequenceNode) and key.endswith(("-filter", "-filters", "-to-handle")):
        return ",".join(_scalar(item, path).replace(",", ",,") for item in node.value)
    if isinstance(node, yaml.MappingNode) and key in ("rdzv-conf", "redirects", "tee"):
        joint = "=" if key == "rdzv-conf" else ":"
        return ",".join(_scalar(name, path) + joint + _scalar(value, path) for name, value in node.value)
    return _scalar(node, path)


def _scalar(node: yaml.Node, path: Path) -> str:
    if not isinstance(node, yaml.ScalarNode):
        kind = "list" if isinstance(node, yaml.SequenceNode) else "mapping"
        raise UsageError(f"{path}:{node.start_mark.line + 1}: expected a single value, not a {kind}")
    if "\0" in node.value:
        raise UsageError(f"{path}:{node.start_mark.line + 1}: a value cannot hold a NUL character")
    return str(node.value).strip()


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
