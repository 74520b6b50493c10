"""Parse the command line, run a command, and turn a user's mistake into one message."""

import argparse
import io
import logging
import re
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import Field
from functools import partial
from pathlib import Path
from typing import Any

from streampca._cli.saying import Voice, refuse_option_as_path
from streampca._cli.settings import (
    COMMANDS,
    SECTIONS,
    SPECS,
    Command,
    Settings,
    comma_list,
    lines,
    mode_numbers,
    path,
    paths,
    place,
    results,
    specs_of,
    step_counts,
)
from streampca._debugging import log
from streampca._errors import PlanError, StreamPCAError
from streampca._locations.hdf5_locks import spare_hdf5_its_locks
from streampca._options import (
    SCALINGS,
    conditions,
    mapping,
    names,
    numbers_list,
    scaling_kind,
    steps,
    switch,
)
from streampca._version import VERSION

_ALIASES = {
    "variables": ["--variable"],
    "storage_options": ["--storage-option"],
    "csv_options": ["--csv-option"],
    "report": ["--output", "-o"],
}
_LISTS = (
    names,
    numbers_list,
    mapping,
    lines,
    conditions,
    steps,
    place,
    mode_numbers,
    results,
    step_counts,
)
_COMMA_LISTS = (
    "variables",
    "sample_dims",
    "feature_dims",
    "nodata",
    "covariates",
    "average",
    "field_dims",
    "preprocess",
    "exclude",
    "left_variables",
    "right_variables",
)


# Messages are written for Python. These options are unlikely to be the names of a user's dims.
_KEYWORD = re.compile(
    r"(?<![^ (])(sample_dims|feature_dims|n_components|variance_fraction|feature_weights|missing"
    r"|solver|precision|device|concat_dim|absent_chunks|nodata|baseline)=(['\"]?)(\w+(?:\.\d+)?)\2(?![\w/])"
)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Batch jobs often have an ASCII locale.
        sys.stdout.reconfigure(errors="replace")
    words = [*_unambiguous(arguments or sys.argv[1:])]
    voice = Voice(words)
    values = _parsed(words, voice)
    spare_hdf5_its_locks(map(Path, [".", *words]))
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    say = partial(_say, voice, values["command"] != "run")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            _run(values.pop("command"), _as_typed(values))
    except StreamPCAError as error:
        say("error", error)
        return 2
    except MemoryError as error:
        cause = f" ({error})" if str(error) else ""
        say(
            "error",
            f"The memory ran out{cause}. Lower --memory-limit to what this job may use, run fewer "
            "threads or workers, or give it more memory.",
        )
        return 2
    except KeyboardInterrupt:
        print("\nstreampca: interrupted", file=sys.stderr)
        return 130
    except Exception:
        sys.excepthook = voice.say_traceback
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _parsed(words: list[str], voice: Voice) -> dict[str, Any]:
    """A flag that takes a list would swallow the paths in `--variables emb INPUT MODEL`."""
    specs = specs_of(words[0] if words else "")
    lists = {
        flag for key, x in specs.items() if x.metadata["read"] in _LISTS for flag in _flags(key)
    }
    rest = iter(words)
    single = [f"{word}={next(rest, '')}" if word in lists else word for word in rest]
    parse, complaints = parser().parse_args, []
    for attempt in (words, single):
        with redirect_stderr(io.StringIO()) as complaint:
            try:
                return vars(parse(attempt))
            except SystemExit as stop:
                if not stop.code:
                    raise
        complaints.append(complaint.getvalue())
    voice.say(complaints[0])
    raise SystemExit(2)


def _flags(key: str) -> list[str]:
    return [f"--{key.replace('_', '-')}", *_ALIASES.get(key, [])]


def _run(name: str, values: dict[str, Any]) -> None:
    if name == "run":
        from streampca._cli.config import read_config

        name, configured = read_config(values.pop("config"))
        values = configured | values
    settings = Settings.of(values, name)

    from streampca._cli.commands import RUNNERS  # Late, so that help and typos answer at once.

    with _logging() if settings.arguments.verbose else nullcontext():
        RUNNERS[name](settings)


@contextmanager
def _logging() -> Iterator[None]:
    handler, level = logging.StreamHandler(), log.level
    handler.setFormatter(logging.Formatter("streampca: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="streampca", description="Exact PCA for data too large for memory."
    )
    top.add_argument("--version", action="version", version=f"streampca {VERSION}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, command: Command) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            epilog=f"example: streampca {command.example}",
            usage=" ".join(["%(prog)s", *map(str.upper, command.positional), "[options]"]),
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # A new flag must not break a script that shortened an old one.
        )
        for key in (key for key in command.positional if key in SPECS):
            about = SPECS[key].metadata
            count = "+" if about["read"] is paths else None
            sub.add_argument(key, nargs=count, help=about["help"], metavar=about["metavar"])
        for title, keys in SECTIONS.items():
            group = sub if title == "options" else sub.add_argument_group(title)
            for key in (key for key in command.optional if key in keys):
                _add_flag(group, specs_of(name)[key])
        return sub

    for name, command in COMMANDS.items():
        add(name, command)
    run = Command(
        "run the job in a YAML config",
        "run configs/laptop.yaml",
        ("config",),
        ("overwrite", "progress", "verbose"),
    )
    add("run", run).add_argument(
        "config", metavar="CONFIG", help="its keys are the flags' names, with _ for -"
    )
    return top


def _add_flag(group: Any, spec: Field[Any]) -> None:
    key, read, description = spec.name, spec.metadata["read"], spec.metadata["help"]
    flags = _flags(key)
    if read is switch:
        action = "store_true" if spec.default is False else argparse.BooleanOptionalAction
        group.add_argument(*flags, dest=key, action=action, help=description)
        return
    if spec.default is not None and "default" not in description:
        description += f" (default: {spec.default})"
    many = {"nargs": "+", "action": "extend"} if read in _LISTS else {}
    many = {"nargs": "?"} if read is scaling_kind else many
    group.add_argument(*flags, dest=key, metavar=spec.metadata["metavar"], help=description, **many)


def _unambiguous(arguments: Sequence[str]) -> Iterator[str]:
    """argparse would take -3.4e38 for a flag, and a path for the value of --standardize."""
    for word, following in zip(arguments, [*arguments[1:], None]):
        if word == "--standardize" and following not in SCALINGS:
            yield f"{word}=true"
        else:
            yield f" {word}" if re.fullmatch(r"-(inf|[0-9.]+e[-+]?[0-9]+)", word, re.I) else word


def _as_typed(values: dict[str, Any]) -> dict[str, Any]:
    for key, value in values.items():
        if key in SPECS and SPECS[key].metadata["read"] in (path, paths):
            for each in value if isinstance(value, list) else [value]:
                refuse_option_as_path(each)
    for key in values.keys() & _COMMA_LISTS:
        values[key] = comma_list(values[key])
    for key in values.keys() & {"storage_options", "csv_options"}:
        if not all("=" in pair for pair in values[key]):
            raise PlanError(f"Write each {key[:-1].replace('_', ' ')} as KEY=VALUE.")
        values[key] = dict(pair.split("=", 1) for pair in values[key])
    return values


def _say(voice: Voice, as_flags: bool, kind: str, message: object) -> None:
    text = str(message)
    if as_flags:
        text = _KEYWORD.sub(lambda found: f"{_flags(found[1])[0]} {found[3]}", text)
    voice.say(f"streampca: {kind}: {text}\n")
