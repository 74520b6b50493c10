"""Read a YAML config. Every scalar arrives as text, and the option that owns it reads it."""

import os
from pathlib import Path
from typing import Any

import yaml

from streampca._cli.settings import COMMANDS, SPECS, path, paths
from streampca._errors import FormatError, PathNotFoundError, PlanError, listing, suggestion
from streampca._options import conditions

VERSION = 1
MOST_BYTES = 256 << 10
_MOST_VALUES, _MOST_DEPTH = 20_000, 8  # Once aliases are expanded.
_NULLS = ("", "~", "null", "Null", "NULL")


def read_config(name: str) -> tuple[str, dict[str, Any]]:
    """Return the command and its settings. Relative paths start at the config's own folder."""
    file = Path(os.path.expanduser(name))  # noqa: PTH111
    values = _parse(file)
    version, command = values.pop("version", "1"), values.pop("command", "fit")
    if version != str(VERSION):
        raise FormatError(
            f"{file} has version {version}, and this streampca reads {VERSION}. Upgrade it."
        )
    if not isinstance(command, str) or command not in COMMANDS:
        raise PlanError(
            f"{file}: command must be one of {listing(COMMANDS)}.{suggestion(command, COMMANDS)}"
        )
    required, optional = COMMANDS[command][2:]
    for key in values:
        if key not in required + optional:
            hint = suggestion(key, [*required, *optional, "command", "version"])
            raise PlanError(
                f"{file}: {command} has no key "
                f"{key!r}.{hint or f' See streampca {command} --help.'}"
            )
    if lacking := [key for key in required if key not in values]:
        raise PlanError(f"{file}: {command} needs the key {listing(lacking)}. Add it.")
    folder = file.absolute().parent
    for key, value in values.items():
        is_weights_file = (
            key == "feature_weights" and isinstance(value, str) and ("." in value or ":" in value)
        )
        if SPECS[key].metadata["read"] is conditions and isinstance(value, dict):
            lists = {k: x[1:] for k, x in value.items() if isinstance(x, str) and x.startswith("@")}
            value |= {name: f"@{_anchored(each, folder)}" for name, each in lists.items()}
        is_cache = key == "cache_dir" and str(value).lower() not in ("true", "false")
        if SPECS[key].metadata["read"] in (path, paths) or is_weights_file or is_cache:
            values[key] = (
                [_anchored(x, folder) for x in value]
                if isinstance(value, list)
                else _anchored(value, folder)
            )
    return command, values


def _anchored(value: Any, folder: Path) -> Any:
    if not isinstance(value, str) or not value or "://" in value:
        return value
    return str(folder / os.path.expanduser(value))  # noqa: PTH111


def _parse(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as opened:
            text = opened.read(MOST_BYTES + 1)
    except OSError as error:
        raise PathNotFoundError(f"Cannot read the config {file}: {error.strerror}.") from None
    if len(text) > MOST_BYTES:
        raise FormatError(
            f"{file} is over {MOST_BYTES >> 10} KiB, the limit for a config. Use a pattern, not a "
            "list."
        )
    advice = "Correct the YAML."
    if "\u00a0".encode() in text:
        advice = "It has a no-break space, as text from a web page may. Type a plain one there."
    try:
        root = yaml.compose(text, yaml.BaseLoader)  # Builds nodes only: no tag is ever acted on.
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise FormatError(f"{file}, line {line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, RecursionError):
        raise FormatError(
            f"{file} is not YAML in UTF-8 or UTF-16, or is nested too deeply."
        ) from None
    if not isinstance(root, yaml.MappingNode):
        raise FormatError(
            f"{file} must hold `key: value` lines, such as `input: data.zarr`. {advice}"
        )
    return _Expansion(file).value(root, 0)


class _Expansion:
    def __init__(self, file: Path) -> None:
        self._file, self._count = file, 0

    def value(self, node: Any, depth: int) -> Any:
        self._count += 1
        where = f"{self._file}, line {node.start_mark.line + 1}"
        if self._count > _MOST_VALUES or depth > _MOST_DEPTH:
            raise FormatError(
                f"{self._file} expands to over {_MOST_VALUES:,} values or {_MOST_DEPTH} levels, "
                "the limit for a config. Remove its aliases."
            )
        if node.tag.removeprefix("tag:yaml.org,2002:") not in (
            "str",
            "seq",
            "map",
            "int",
            "float",
            "bool",
        ):
            raise FormatError(
                f"{where}: the YAML tag {node.tag} is not allowed. Write a plain value."
            )
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        found: dict[str, Any] = {}
        for key_node, item in node.value:
            key = str(self.value(key_node, depth + 1))
            key = key if depth else {"variable": "variables"}.get(key, key.replace("-", "_"))
            if key in found:
                raise FormatError(
                    f"{self._file}, line {key_node.start_mark.line + 1}: {key!r} is given twice. "
                    "Keep one."
                )
            found[key] = self.value(item, depth + 1)
        return {key: value for key, value in found.items() if value is not None}
