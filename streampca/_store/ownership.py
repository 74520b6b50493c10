"""Replace only what streampca wrote and nobody has added to, and never an input."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import netCDF4

from streampca._errors import PathExistsError, StorageError, listing
from streampca._locations.bucket import Bucket
from streampca._locations.hdf5_locks import on_hdf5
from streampca._locations.location import TEMPORARY, Folder, Location, Stamp, file_stamp
from streampca._locations.lock import LOCK, confirm_lock
from streampca._locations.overlap import overlap
from streampca._locations.permissions import copy_permissions
from streampca._math.digest import digest
from streampca._store.draft import SPARE, Draft, workplace
from streampca._store.survey import MARKER, ROOT, Survey, at_once

# Users' own files inherit attributes from ours. This one is true of nothing but the original.
SEAL = "streampca_seal"
SEAL_ATTRIBUTE = "streampca"  # Of an object. Azure takes no "-", and some proxies drop a "_".
_BOOKKEEPING = re.compile(rf"{MARKER}|{LOCK}|{SPARE}(/.*)?|[0-9a-f]{{32}}{TEMPORARY}")
_ARRAY_KEY = re.compile(r"[^/]+/(zarr\.json|c(/\d+)*)")
Names = Collection[Any] | None  # The variables about to be written, if they are known.


def refuse_inputs(target: Location, inputs: Iterable[str], source: Any = None) -> None:
    """`source` is what xarray's encoding says of the input."""
    named = [] if not source else [source if "://" in str(source) else Folder(source).name]
    for name in (*inputs, *named):
        if overlap(name, target.name):
            raise PathExistsError(
                f"The output {target.name} is, holds or lies inside the input {name}. "
                "Write somewhere else."
            )


def exists_error(target: Location) -> PathExistsError:
    return PathExistsError(
        f"{target.name} exists. Choose another path, or replace it with overwrite=True "
        "(--overwrite)."
    )


def foreign_error(target: Location, kind: str, detail: str = "") -> PathExistsError:
    return PathExistsError(
        f"{target.name} exists and is not just a streampca {kind}{detail}, so it is never "
        "replaced. Choose another path, or remove it yourself."
    )


def check_target(
    target: Location,
    kind: str,
    overwrite: bool,
    names: Names = None,
    form: str | None = None,
    draft: Draft | None = None,
) -> bool:
    """Raise unless this kind of thing may, and can, be written. Return whether it replaces one.

    A `draft` that is yet to start shares what it has found, and will try the rights itself.
    """
    if form and isinstance(target, Bucket):
        checks = partial(check_object, target, kind, overwrite), partial(_check_work, target, draft)
        return bool(at_once(target, *checks)[0])
    is_file = isinstance(target, Folder) and target.path.is_file()
    found = draft.found if draft and draft.is_in_place else Survey(target)
    entries = [name for name in found.entries if not _BOOKKEEPING.fullmatch(name)]
    exists = is_file or (bool(entries) and not found.is_unfinished)
    if exists:
        if not is_file:  # The first release wrote zarr whatever the name.
            _check_store(found, kind, names)
        elif form:
            (_check_netcdf if form == "netCDF" else _check_marked)(target, kind, names)
        else:
            raise foreign_error(target, kind)
        if not overwrite:
            raise exists_error(target)
    if isinstance(target, Folder):
        work = Folder(workplace(target).name)
        entries = [name for name in work.entries() if name != MARKER + TEMPORARY]
        if work.path.is_file() or (entries and MARKER not in entries):
            raise foreign_error(work, "draft")
    if not (draft and target.is_distant):
        target.check_writable()
    return exists


def check_object(target: Bucket, kind: str, overwrite: bool) -> bool:
    """Raise unless an output of one file may be put there. Return whether it replaces one."""
    found, below = at_once(target, partial(target.head, ""), target.entries)
    if below:
        raise foreign_error(target, kind, " (it is a folder)")
    if found is None:
        return False
    if found.attributes.get(SEAL_ATTRIBUTE) != object_seal(target, kind, found.stamp.size):
        folder, key = target.parent()
        if folder.get(seal_beside(key)) != seal_of_stamp(target, kind, found.stamp):
            raise foreign_error(target, kind, " (or was copied, renamed or changed)")
    if not overwrite:
        raise exists_error(target)
    return True


def _check_work(target: Bucket, draft: Draft | None) -> None:
    found = draft.found if draft else Survey(workplace(target, is_file=True))
    if found.job is None and not all(map(_BOOKKEEPING.fullmatch, found.entries)):
        raise foreign_error(found.location, "draft")
    if draft is None:
        found.location.check_writable()


def object_seal(target: Location, kind: str, size: int | None) -> str:
    """It is kept in the object's metadata, which whoever rewrites the object drops."""
    return digest(Path(target.name).name, kind, size)


def seal_of_stamp(target: Location, kind: str, stamp: Stamp) -> bytes:
    return digest(Path(target.name).name, kind, stamp.size, stamp.version.strip('"')).encode()


def seal_beside(name: str) -> str:
    return f".{name}.{SEAL}"


def store_seal(draft: Draft, attributes: Mapping[str, Any]) -> str:
    """Return the seal that a store will have once it is published."""
    return _seal_of_sizes(draft.target, attributes, _contents(draft.sizes()))


def _netcdf_seal(target: Location, file: netCDF4.Dataset) -> str:
    variables = {name: (each.shape, each.ncattrs()) for name, each in file.variables.items()}
    return _seal(target, vars(file), variables, list(file.groups))


def seal_netcdf(path: Path, target: Location) -> None:
    """Without a seal inside, a copy would pass for an output of the first release."""
    on_hdf5(path, _add_netcdf_seal, path, target)


def _add_netcdf_seal(path: Path, target: Location) -> None:
    with netCDF4.Dataset(path, "a") as file:
        file.setncattr(SEAL, _netcdf_seal(target, file))


def _netcdf_contents(target: Location) -> tuple[dict[str, Any], str, list[str]]:
    with netCDF4.Dataset(target.name) as file:
        return vars(file), _netcdf_seal(target, file), [*file.variables, *file.groups]


def _seal(target: Location, attributes: Mapping[str, Any], *contents: Any) -> str:
    others = sorted((key, value) for key, value in attributes.items() if key != SEAL)
    return digest(Path(target.name).name, others, contents)


def _seal_of_sizes(
    target: Location, attributes: Mapping[str, Any], sizes: Mapping[str, Any]
) -> str:
    return _seal(target, attributes, sorted(sizes.items()))


def _contents(sizes: Mapping[str, int | None]) -> dict[str, int | None]:
    return {key: x for key, x in sizes.items() if key != ROOT and not _BOOKKEEPING.fullmatch(key)}


def _check_store(found: Survey, kind: str, names: Names) -> None:
    target, root = found.location, found.root or {}
    attributes = root.get("attributes", {})
    if attributes.get("streampca") != kind:
        raise foreign_error(target, kind)
    arrays = (root.get("consolidated_metadata") or {}).get("metadata", {})
    sizes = _contents({key: stamp.size for key, stamp in found.listing.items()})
    keys = [k for k in sizes if not (_ARRAY_KEY.fullmatch(k) and k.split("/")[0] in arrays)]
    if (
        kind != "result" and "lazy" not in attributes
    ):  # Models and statistics name their keys, each with its checksum.
        ours = attributes.get("checksums", "")
        keys += [name for name in arrays if json.dumps(f"{name}/{ROOT}") not in ours]
    elif SEAL not in attributes:
        keys += _not_rewritten(arrays, names)
    elif not keys and attributes[SEAL] != _seal_of_sizes(target, attributes, sizes):
        raise foreign_error(target, kind, " (it was copied, renamed or changed)")
    _refuse_additions(target, kind, keys)


def _check_netcdf(target: Location, kind: str, names: Names) -> None:
    try:
        attributes, seal, held = on_hdf5(Path(target.name), _netcdf_contents, target)
    except StorageError:
        raise
    except OSError:
        raise foreign_error(target, kind) from None
    if attributes.get("streampca") != kind:
        raise foreign_error(target, kind)
    if attributes.get(SEAL, seal) != seal:
        raise foreign_error(target, kind, " (it was copied, renamed or changed)")
    _refuse_additions(target, kind, [] if SEAL in attributes else _not_rewritten(held, names))


def publish_file(
    temporary: Path, target: Folder, form: str, sidecars: Collection[str] = ()
) -> None:
    """Seal a whole file as ours, and put it in its place with the files that belong beside it."""
    if form == "netCDF":
        seal_netcdf(temporary, target)
    confirm_lock(target)
    if form not in ("netCDF", "AnnData"):
        mark = _mark(target, temporary)
        try:
            os.setxattr(temporary, f"user.{SEAL}", mark)
        except (OSError, AttributeError):  # Not every file system has such attributes.
            _beside(target).write_bytes(mark)
    made = {x: path for x in sidecars if (path := Path(f"{temporary}{x}")).exists()}
    if target.path.exists():
        for path in (temporary, *made.values()):
            copy_permissions(target.path, path)
    for suffix in sidecars:
        if suffix in made:
            made[suffix].replace(target.name + suffix)
        else:  # One that is there describes a file that is no more.
            Path(target.name + suffix).unlink(missing_ok=True)
    old = Folder(f"{target.name}.replaced{TEMPORARY}")
    if target.path.is_dir():
        old.remove_whole()
        target.path.rename(old.path)
    temporary.replace(target.path)
    old.remove_whole()


def _check_marked(target: Location, kind: str, names: Names) -> None:
    path, marks = Path(target.name), []
    with suppress(OSError, AttributeError):
        marks.append(os.getxattr(path, f"user.{SEAL}"))
    with suppress(OSError):
        marks.append(_beside(target).read_bytes())
    if _mark(target, path) not in marks:
        raise foreign_error(target, kind, " (or was copied, renamed or changed)")


def _mark(target: Location, path: Path) -> bytes:
    return digest(Path(target.name).name, file_stamp(path.stat())).encode()


def _beside(target: Location) -> Path:
    return Path(target.name).with_name(seal_beside(Path(target.name).name))


def _not_rewritten(held: Iterable[str], names: Names) -> list[str]:
    """The first release set no seal, so any variable that would be lost may be the user's."""
    return [] if names is None else [name for name in held if name not in names]


def _refuse_additions(target: Location, kind: str, added: list[str]) -> None:
    if added:
        raise foreign_error(target, kind, f" (it also holds {listing(sorted(added), 3)})")
