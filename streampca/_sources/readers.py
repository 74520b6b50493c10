"""The table of formats, and the choice of one for a path: by its name, or else by its contents."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from streampca._errors import FormatError, StorageError
from streampca._locations.locate import is_url, locate, open_zip
from streampca._locations.location import Folder
from streampca._locations.places import Places
from streampca._locations.threads import side_by_side
from streampca._options import InputOptions
from streampca._sources import csv, envi
from streampca._sources.anndata import read_annotated_zarr, read_h5ad
from streampca._sources.arrow import read_arrow
from streampca._sources.catalog import Catalog
from streampca._sources.failures import reading
from streampca._sources.files import File
from streampca._sources.finding import files_under, in_bucket, names_in, natural_key
from streampca._sources.geotiff import read_geotiff
from streampca._sources.grib import read_grib
from streampca._sources.netcdf import read_netcdf
from streampca._sources.npy import read_npy, read_npz
from streampca._sources.parquet import parquet_parts, read_parquet
from streampca._sources.plink import read_bed
from streampca._sources.references import ParquetReferences, references_in_json
from streampca._sources.safetensors import read_safetensors
from streampca._sources.tenx import read_h5, read_mtx
from streampca._sources.vcf_zarr import GENOTYPES, read_vcf_zarr
from streampca._sources.zarr_stores import ZarrStore


class FileFormat(NamedTuple):
    read: Callable[[File, InputOptions], Catalog]
    suffixes: tuple[str, ...]
    signatures: tuple[bytes, ...] = ()  # Its first bytes, for a file with no such suffix.


class StoreFormat(NamedTuple):
    """One of the ways to keep zarr arrays."""

    open: Callable[[Any, InputOptions], ZarrStore]
    suffixes: tuple[str, ...]


def _open_zarr(path: Any, options: InputOptions) -> ZarrStore:
    return _annotated(ZarrStore(locate(path, options.storage_options), options), options)


def _open_zip(path: str, options: InputOptions) -> ZarrStore:
    if is_url(path):
        raise FormatError(f"{path}: a zip is read from a local file only. Download it first.")
    return _annotated(ZarrStore(locate(open_zip(path)), options, path), options)


def _annotated(store: ZarrStore, options: InputOptions) -> ZarrStore:
    if store.is_anndata:
        store.catalog = read_annotated_zarr(store.catalog, store.group(), options.wanted)
    elif GENOTYPES in store.catalog.arrays and options.wanted in (None, ["calls"]):
        store.catalog = read_vcf_zarr(store)
    return store


def _open_json_references(path: str, options: InputOptions) -> ZarrStore:
    file = File(path, Places(options.storage_options))
    with file.local_copy() as copy:
        text = Path(copy).read_bytes()
    return ZarrStore(references_in_json(file.name, text, options.storage_options), options)


def _open_parquet_references(path: str, options: InputOptions) -> ZarrStore:
    location = locate(path, options.storage_options)
    document = json.loads(location.get(".zmetadata") or "{}")
    if "record_size" not in document:
        return _open_zarr(path, options)
    references = ParquetReferences(location, document)
    references.options = options.storage_options
    return ZarrStore(references, options)


Format = FileFormat | StoreFormat
ZARR = StoreFormat(_open_zarr, (".zarr",))
PARQUET = FileFormat(read_parquet, (".parquet", ".pq"))
_ARROW = FileFormat(read_arrow, (".arrow", ".arrows", ".feather", ".ipc"), (b"ARRO",))
_MTX = FileFormat(read_mtx, (".mtx", ".mtx.gz"))
_NPY = FileFormat(read_npy, (".npy",))
_PARQUET_REFERENCES = StoreFormat(_open_parquet_references, (".parq",))
_FORMATS: list[Format] = [
    ZARR,
    FileFormat(csv.read_csv, csv.SUFFIXES),
    StoreFormat(_open_zip, (".zip",)),
    StoreFormat(_open_json_references, (".json",)),
    _PARQUET_REFERENCES,
    FileFormat(read_netcdf, (".nc", ".nc3", ".nc4", ".cdf", ".netcdf"), (b"CDF", b"\x89HDF")),
    FileFormat(read_h5, (".h5", ".hdf5", ".he5", ".hdf")),
    FileFormat(read_grib, (".grib", ".grib2", ".grb", ".grb2"), (b"GRIB",)),
    FileFormat(read_geotiff, (".tif", ".tiff")),
    FileFormat(envi.read_envi, envi.SUFFIXES),
    PARQUET,
    _ARROW,
    FileFormat(read_safetensors, (".safetensors",)),
    FileFormat(read_h5ad, (".h5ad",)),
    _MTX,
    FileFormat(read_bed, (".bed",)),
    _NPY,
    FileFormat(read_npz, (".npz",)),
]
_ZARR_KEYS = {"zarr.json", ".zarray", ".zgroup"}


def with_formats(paths: list[Any], places: Places) -> list[tuple[Any, Format]]:
    """Return files and stores, each with its format. A folder may be one table."""
    urls = list(filter(is_url, paths))
    places.stamp_all([url for url in urls if isinstance(_by_suffix(url), FileFormat)])
    found = side_by_side(lambda path: _formats_in(path, places), paths, None if urls else 1)
    return [each for inside in found for each in inside]


def _formats_in(path: Any, places: Places) -> list[tuple[Any, Format]]:
    if not isinstance(path, str):
        return [(path, ZARR)]
    if not is_url(path):
        return _in_folder(path) if Path(path).is_dir() else [(path, _of_local_file(path, places))]
    named = _by_suffix(path)
    if named not in (None, PARQUET):
        return [(path, named)]
    with suppress(StorageError):  # Opening it will tell what is wrong.
        is_file = places.stamp(path) if named else places.stamps.get(path)
        if in_bucket(path) and not is_file and (found := _in_bucket(path, places)):
            return found
        if named is None and places.stamp(path):
            named = _by_signature(File(path, places))
    return [(path, named or ZARR)]


def _in_folder(path: str) -> list[tuple[Any, Format]]:
    folder = Path(path)
    if not any((folder / key).exists() for key in _ZARR_KEYS):
        if (folder / ".zmetadata").exists():
            return [(path, _PARQUET_REFERENCES)]
        tables = (x for suffix in PARQUET.suffixes for x in folder.rglob(f"*{suffix}"))
        if next(tables, None):
            return [(file, PARQUET) for file in parquet_parts(path)]
        if shards := _shards(sorted(Folder(path).entries(), key=natural_key)):
            return [(str(folder / name), form) for name, form in shards]
    return [(path, ZARR)]


def _in_bucket(url: str, places: Places) -> list[tuple[Any, Format]]:
    """Return what `_in_folder` would, or nothing if there is no such folder."""
    folder = url.rstrip("/")
    if not (names := names_in(folder, places)):
        return []
    if _ZARR_KEYS.isdisjoint(names):
        if ".zmetadata" in names:
            return [(url, _PARQUET_REFERENCES)]
        keys = sorted(files_under(folder, places), key=natural_key)
        if any(key.endswith(PARQUET.suffixes) for key in keys):
            # As pandas does, leave out "_" and "." names. An empty key marks a folder.
            keys = [x for x in keys if not any(name[:1] in "_." for name in x.split("/"))]
            paths = [f"{folder}/{key}" for key in keys]
            return [(path, PARQUET) for path in paths if getattr(places.stamps[path], "size", 0)]
        if shards := _shards([key for key in keys if "/" not in key]):
            return [(f"{folder}/{key}", form) for key, form in shards]
    return [(url, ZARR)]


def _shards(names: list[str]) -> list[tuple[str, Format]]:
    """Hugging Face keeps what was derived from a dataset beside it, under "cache-"."""
    for form in (_NPY, _MTX, _ARROW):
        found = [x for x in names if x.endswith(form.suffixes)]
        if found := [x for x in found if not (form is _ARROW and x.startswith("cache-"))]:
            return [(x, form) for x in found]
    return []


def _by_suffix(path: str) -> Format | None:
    name = (
        (urlsplit(path).path if path.startswith(("http://", "https://")) else path)
        .rstrip("/")
        .lower()
    )
    return next((each for each in _FORMATS if name.endswith(each.suffixes)), None)


def _by_signature(file: File) -> Format | None:
    with reading(file.name):
        head = file.head(4)
    formats = (each for each in _FORMATS if isinstance(each, FileFormat))
    return next((each for each in formats if head.startswith(each.signatures)), None)


def _of_local_file(path: str, places: Places) -> Format:
    # A link with no suffix may lead to a file with one.
    named = _by_suffix(path) or _by_suffix(Folder(path).name)
    if found := (None if named is ZARR else named) or _by_signature(File(path, places)):
        return found
    formats = (each for each in _FORMATS if isinstance(each, FileFormat))
    suffixes = (x for each in formats for x in each.suffixes if x.count(".") == 1)
    raise FormatError(
        f"The format of {path} is not known. Give a zarr store or .zip, kerchunk references, or a "
        f"file that ends in {', '.join(suffixes)}."
    )
