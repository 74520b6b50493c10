"""Find the files that a path, a pattern or a list means, here or in a bucket."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from zarr.abc.store import Store

from streampca._errors import FormatError, PathNotFoundError, PlanError
from streampca._locations.bucket import SCHEMES, Bucket
from streampca._locations.locate import is_url
from streampca._locations.location import AccessDenied, Folder, expanded, is_desktop_file
from streampca._locations.places import Places
from streampca._locations.secrets import refuse_credentials, without_secrets
from streampca._locations.threads import side_by_side

_PATTERN = re.compile(r"[*?[]")
TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}


def expand(source: Any, places: Places) -> list[Any]:
    """Return absolute paths, URLs or stores. The matches of a pattern are in natural order."""
    if isinstance(source, list | tuple) and source:
        return [path for item in source for path in expand(item, places)]
    if isinstance(source, Store):
        return [source]
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise PlanError(
            "The input must be a path, a pattern, a URL, a list of these, or a zarr store."
        )
    refuse_credentials(text := os.fspath(source))
    if is_url(text):
        found = _expand_url(text, places) if in_bucket(text) and _PATTERN.search(text) else [text]
    else:
        path = expanded(text.removeprefix("file://"))
        if not os.path.exists(path) and not _PATTERN.search(text):  # noqa: PTH110
            raise PathNotFoundError(f"{path} does not exist. Check the path.")
        is_there = os.path.exists(path)  # noqa: PTH110
        matches = [path] if is_there else glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches = [x for x in map(str, matches) if is_there or not is_desktop_file(Path(x).name)]
        found = [_absolute(match) for match in sorted(matches, key=natural_key)]
    if not found:
        raise PathNotFoundError(f"No file matches {without_secrets(text)}. Check the pattern.")
    return found


def _absolute(path: str) -> str:
    """A link to a file keeps its own name: in a cache of blobs, only that tells the format."""
    resolved = Folder(path)
    return (
        str(Folder(Path(path).parent).path / Path(path).name)
        if resolved.path.is_file()
        else resolved.name
    )


def natural_key(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def in_bucket(url: str) -> bool:
    return url.partition(":")[0] in SCHEMES


def names_in(folder: str, places: Places) -> list[str]:
    """Return the folders and files directly in a folder of a bucket."""
    bucket, key = _bucket(folder, places)
    folders, files = bucket.level(key)
    places.note(folder, files)
    _refuse_table_logs(folder, folders)
    return [*folders, *files]


def files_under(folder: str, places: Places) -> list[str]:
    """Return the files at any depth in a folder of a bucket, relative to it."""
    bucket, key = _bucket(folder, places)
    files = bucket.listing(key)
    places.note(folder, files)
    _refuse_table_logs(folder, files)
    return list(files)


def _bucket(folder: str, places: Places) -> tuple[Bucket, str]:
    bucket, key = places.of(folder)
    assert isinstance(bucket, Bucket)
    return bucket, key


def _expand_url(pattern: str, places: Places) -> list[str]:
    top = _PATTERN.split(pattern)[0].rpartition("/")[0]
    parts = pattern[len(top) + 1 :].strip("/").split("/")
    try:
        found = _matches(top, parts, places)
    except AccessDenied:
        if "*" not in pattern:
            return [pattern]  # It may be the very name of a file.
        raise AccessDenied(
            f"Cannot list {top}/, as a pattern needs. Check the credentials; if they only allow "
            "reading, give a list of the files."
        ) from None
    return sorted(dict.fromkeys(found), key=natural_key)


def _matches(folder: str, parts: Sequence[str], places: Places) -> list[str]:
    if not parts:
        return [folder]
    if parts[0] == "**":
        keys = [tuple(key.split("/")) for key in files_under(folder, places)]
        paths = {key[:depth] for key in keys for depth in range(1, len(key) + 1)}
        return ["/".join([folder, *path]) for path in paths if _is_match(path, parts)]
    names = names_in(folder, places)
    # As on a disk, a name that exists is no pattern.
    chosen = parts[:1] if parts[0] in names else [x for x in names if _is_match([x], parts[:1])]
    if len(parts) == 1:
        return [f"{folder}/{name}" for name in chosen]
    inside = [f"{folder}/{x}" for x in chosen if f"{folder}/{x}" not in places.stamps]
    found = side_by_side(lambda path: _matches(path, parts[1:], places), inside, 32)
    return [path for each in found for path in each]


def _is_match(names: Sequence[str], parts: Sequence[str]) -> bool:
    """Match as `glob` does: ** is any number of folders, and no wildcard finds a hidden name."""
    if not names or not parts:
        return not names and all(part == "**" for part in parts)
    is_visible = not names[0].startswith(".") or parts[0].startswith(".")
    if parts[0] == "**":
        return _is_match(names, parts[1:]) or (is_visible and _is_match(names[1:], parts))
    return is_visible and fnmatchcase(names[0], parts[0]) and _is_match(names[1:], parts[1:])


def _refuse_table_logs(folder: str, keys: Iterable[str]) -> None:
    for names in (key.split("/") for key in keys):
        for log in TABLE_LOGS.keys() & set(names):
            raise versioned_table("/".join([folder, *names[: names.index(log)]]), TABLE_LOGS[log])
        if names[-1].endswith(".metadata.json") and names[-2:-1] == ["metadata"]:
            raise versioned_table("/".join([folder, *names[:-2]]), "an Iceberg")


def versioned_table(folder: str, kind: str) -> FormatError:
    return FormatError(
        f"{folder} is {kind} table, whose folder also holds deleted and replaced rows. Read it "
        "with its own library and pass that, or export it to plain Parquet."
    )
