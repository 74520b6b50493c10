"""Models and statistics: small zarr groups or netCDF files that are checksummed and kept whole."""

import json
import math
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
from zarr.buffer import default_buffer_prototype
from zarr.storage import MemoryStore

from streampca._errors import FormatError, PathNotFoundError, StorageError
from streampca._labels.packing import jsonable
from streampca._locations.bucket import Bucket
from streampca._locations.hdf5_locks import on_hdf5
from streampca._locations.location import AccessDenied, Folder, Location, Stamp
from streampca._locations.lock import one_writer
from streampca._locations.threads import side_by_side
from streampca._locations.website import Website
from streampca._math.digest import digest
from streampca._matrix.graph import with_zarr_readers
from streampca._matrix.source import grown_chunks
from streampca._store.downloads import download, may_be_bundle
from streampca._store.draft import SPARE, Draft
from streampca._store.files import format_of
from streampca._store.netcdf import SUFFIXES, write_netcdf
from streampca._store.ownership import SEAL, check_target, publish_file, seal_netcdf
from streampca._store.survey import MARKER, ROOT, at_once, parsed_root
from streampca._store.uploads import staging, upload

KINDS = ("model", "statistics")
_NEWEST_FORMAT = 3
_CHUNK_VALUES = 4 << 20


def encoded(dataset: xr.Dataset, encoding: dict[Any, Any]) -> dict[str, bytes]:
    """Return the keys of a Dataset as zarr. Of lazy variables there is only metadata."""
    buffers: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        dataset.to_zarr(
            MemoryStore(buffers), zarr_format=3, consolidated=True, encoding=encoding, compute=False
        )
    return {key: buffers.pop(key).to_bytes() for key in list(buffers)}


def save_bundle(dataset: xr.Dataset, target: Location, overwrite: bool) -> None:
    is_netcdf = format_of(target, is_result=False) is not None
    with one_writer(target, is_file=is_netcdf):
        draft = Draft(target, is_netcdf)
        check_bundle(target, dataset.attrs["streampca"], overwrite, draft)
        if not is_netcdf:
            _save(dataset, draft)
        elif isinstance(target, Bucket):
            with staging(target) as folder:
                _write_netcdf(dataset, folder / "file")
                seal_netcdf(folder / "file", target)
                upload(folder / "file", target, dataset.attrs["streampca"], overwrite)
        else:
            _save_netcdf(dataset, draft)


def check_bundle(target: Location, kind: str, overwrite: bool, draft: Draft | None = None) -> None:
    """Raise unless it can be saved there."""
    form = format_of(target, is_result=False)
    check_target(target, kind, overwrite, form=form and form.name, draft=draft)


def _save_netcdf(dataset: xr.Dataset, draft: Draft) -> None:
    target = draft.target
    assert isinstance(target, Folder)
    try:
        draft.start("")
        with target.failing_to("write"):
            _write_netcdf(dataset, temporary := draft.new_file())
            publish_file(temporary, target, "netCDF")
    finally:
        draft.discard()


def _write_netcdf(dataset: xr.Dataset, path: Path) -> None:
    write_netcdf(dataset, path, path)
    on_hdf5(path, _add_checksum, path)


def _add_checksum(path: Path) -> None:
    checksum = _checksum(_read_netcdf(path))
    with netCDF4.Dataset(path, "a") as file:
        file.setncattr("checksums", checksum)


def _read_netcdf(path: Path) -> xr.Dataset:
    dataset = xr.load_dataset(path, engine="netcdf4", decode_cf=False)
    dataset.attrs = jsonable(dataset.attrs)
    return dataset


def _checksum(dataset: xr.Dataset) -> str:
    attributes = {key: x for key, x in dataset.attrs.items() if key not in ("checksums", SEAL)}
    arrays = {
        str(k): x.values if x.dtype.kind in "fiu" else x.values.tolist()
        for k, x in dataset.variables.items()
    }
    return digest(sorted(attributes.items()), sorted(arrays.items()))


def _load_netcdf(location: Location, path: Path) -> xr.Dataset:
    try:
        dataset = on_hdf5(path, _read_netcdf, path)
    except StorageError:
        raise
    except (OSError, RuntimeError, ValueError):
        dataset = xr.Dataset()
    _check_kind(location, dataset.attrs)
    if dataset.attrs.get("checksums") != _checksum(dataset):
        raise damaged(location, "its contents were changed")
    return dataset


def _save(dataset: xr.Dataset, draft: Draft) -> None:
    encoding = {
        name: {
            "chunks": [along[0] for along in grown_chunks(v.shape, (1,) * v.ndim, _CHUNK_VALUES)]
        }
        for name, v in dataset.data_vars.items()
        if math.prod(v.shape) > 1
    }
    files = encoded(dataset, encoding)
    root = json.loads(files.pop(ROOT))
    checksums = {key: zlib.crc32(data) for key, data in files.items()}
    checksums[ROOT] = _attributes_checksum(root["attributes"])
    root["attributes"]["checksums"] = json.dumps(checksums)
    files[ROOT] = json.dumps(root, indent=1).encode()

    # A remote store has no rename, so a whole copy is kept aside while the old one goes.
    needs_spare = draft.is_in_place and draft.found.root is not None
    try:
        if needs_spare:
            draft.put_all(files, f"{SPARE}/")
        draft.start("")
        draft.put_all(files)
    except BaseException:
        draft.discard()
        raise
    draft.publish()
    if draft.is_in_place:
        spare = {*files} if needs_spare else set()
        if SPARE in draft.found.entries:  # A killed job left it.
            spare |= draft.work.listing(SPARE).keys()
        draft.work.remove(f"{SPARE}/{key}" for key in spare)


def load_bundle(location: Location) -> xr.Dataset:
    """Return the Dataset in memory, undecoded, once every key has passed its checksum."""
    if isinstance(location, Folder) and location.path.is_file():
        return _load_netcdf(location, location.path)
    if _is_named_netcdf(location):
        with staging(location) as folder:
            if download(location, folder / "file"):  # Or else it is zarr, of the first release.
                return _load_netcdf(location, folder / "file")
    attributes = _root_attributes(location)
    if attributes.get("lazy"):
        return _open_lazily(location)
    try:
        checksums = json.loads(attributes.pop("checksums"))
        is_intact = checksums.pop(ROOT) == _attributes_checksum(attributes)
    except (KeyError, ValueError, TypeError, AttributeError):
        is_intact = False
    if not is_intact:
        raise damaged(location, "its attributes were changed")
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    files = {ROOT: json.dumps(group).encode()}
    gets = (partial(_key_of, location, key) for key in checksums)
    for (key, checksum), data in zip(checksums.items(), at_once(location, *gets)):
        if data is None or zlib.crc32(data) != checksum:
            raise damaged(location, f"{key} is {'absent' if data is None else 'altered'}")
        files[key] = data
    buffer = default_buffer_prototype().buffer
    store = MemoryStore({key: buffer.from_bytes(data) for key, data in files.items()})
    return xr.open_zarr(store, chunks=None, consolidated=False, decode_cf=False).load()


def _key_of(location: Location, key: str) -> bytes | None:
    return None if ".." in key.split("/") or key.startswith("/") else location.get(key)


def _is_named_netcdf(location: Location) -> bool:
    return isinstance(location, Bucket) and bool(set(location.suffixes) & set(SUFFIXES))


def _open_lazily(location: Location) -> xr.Dataset:
    """A lazy model is too large to check by reading it, so its chunks are counted."""
    try:
        # A look for the keys of zarr 2 would be refused where nothing may be listed.
        dataset = xr.open_zarr(location.zarr_store(read_only=True), decode_cf=False, zarr_format=3)
    except (RuntimeError, ValueError) as error:
        raise damaged(location, f"its labels cannot be read ({error})") from None
    keys = [
        "/".join(map(str, (name, "c", *index)))
        for name, variable in dataset.data_vars.items()
        if variable.chunks is not None and variable.dims != ("mode",)
        for index in np.ndindex(variable.data.numblocks)
    ]
    stamps = _stamps_of(location, keys)
    for key in keys:
        if (stamp := stamps.get(key)) is None or stamp.size == 0:
            raise damaged(location, f"{key} is absent")
    for variable in dataset.variables.values():
        if variable.chunks is not None:  # A chunk that fails its checksum is then named.
            variable.data = with_zarr_readers(variable.data)
    return dataset


def _stamps_of(location: Location, keys: list[str]) -> Mapping[str, Stamp | None]:
    if not isinstance(location, Website):
        with suppress(AccessDenied):  # Reading a bucket and listing it are separate rights.
            return location.listing()
    return dict(zip(keys, side_by_side(location.stamp, keys)))


def damaged(location: Location, detail: str) -> FormatError:
    return FormatError(
        f"{location.name} is damaged: {detail}. Restore it from a copy, or fit again."
    )


def _root_attributes(location: Location) -> dict[str, Any]:
    root = parsed_root(location.get(ROOT))
    if root is None and isinstance(location, Folder) and not location.path.exists():
        raise PathNotFoundError(f"{location.name} does not exist. Check the path.")
    if root is None and location.get(MARKER) is not None:
        spare = (
            f" A whole copy is in {location.name}/{SPARE}."
            if location.get(f"{SPARE}/{ROOT}")
            else ""
        )
        raise FormatError(
            f"The writing of {location.name} was not finished. Run that job again.{spare}"
        )
    if root is None and not isinstance(location, Folder) and _is_empty(location):
        raise PathNotFoundError(f"Nothing is at {location.name}. Check the address.")
    if root == {}:
        raise damaged(location, f"{ROOT} cannot be read")
    return _check_kind(location, (root or {}).get("attributes"))


def _is_empty(location: Location) -> bool:
    return isinstance(location, Website) or not location.entries()


def is_bundle(location: Location) -> bool:
    if isinstance(location, Folder) and location.path.is_file():
        # A link may have been followed already, to a file with no suffix.
        may_be = set(location.suffixes) & set(SUFFIXES) or not any(location.suffixes)
        try:
            return bool(may_be) and on_hdf5(location.path, _is_netcdf_bundle, location.path)
        except (OSError, RuntimeError):
            return False
    # Whatever keeps this from being known is met again, and told, when it is opened as data.
    with suppress(StorageError if isinstance(location, Website) else AccessDenied):
        if _is_named_netcdf(location) and may_be_bundle(location):
            with staging(location) as folder:
                return download(location, folder / "x.nc") and is_bundle(Folder(folder / "x.nc"))
        attributes = (parsed_root(location.get(ROOT)) or {}).get("attributes", {})
        return attributes.get("streampca") in KINDS
    return False


def _is_netcdf_bundle(path: Path) -> bool:
    with path.open("rb") as opened:
        if opened.read(4) != b"\x89HDF":
            return False
    with warnings.catch_warnings(action="ignore"), netCDF4.Dataset(path) as file:
        return "checksums" in file.ncattrs() and str(getattr(file, "streampca", "")) in KINDS


def _check_kind(location: Location, attributes: Any) -> dict[str, Any]:
    if not isinstance(attributes, dict) or attributes.get("streampca") not in KINDS:
        raise FormatError(
            f"{location.name} is not a streampca model or statistics, or is damaged. "
            "Give the path that save or `streampca fit` wrote; data is opened with open_data."
        )
    version = attributes.get("format_version")
    if isinstance(version, int) and version > _NEWEST_FORMAT:
        raise FormatError(
            f"{location.name} has format version {version}, from a newer streampca; this one "
            f"reads up to {_NEWEST_FORMAT}. Upgrade streampca."
        )
    return attributes


def _attributes_checksum(attributes: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(attributes, sort_keys=True).encode())
