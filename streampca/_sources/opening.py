"""`open_data`: find the files, choose the variables, decode them, and join a series."""

import math
import os
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np
import xarray as xr

from streampca._errors import FormatError, LayoutError, PlanError, listing
from streampca._labels.areas import CELL_AREA
from streampca._labels.inputs import combined, require_numbers
from streampca._locations.locate import StorageOptions, StoreLike, is_url
from streampca._locations.secrets import without_secrets
from streampca._math.digest import digest
from streampca._matrix.source import as_dask
from streampca._options import InputOptions
from streampca._sources import cf
from streampca._sources.anndata import read_annotated_zarr, read_h5ad, read_npz
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.csv import read_csv
from streampca._sources.files import File, FileSource, expand, natural_key, reading
from streampca._sources.geotiff import read_geotiff
from streampca._sources.grib import read_grib
from streampca._sources.hdf5 import read_hdf5
from streampca._sources.measures import cell_area
from streampca._sources.netcdf import read_netcdf
from streampca._sources.npy import read_npy
from streampca._sources.parquet import parquet_parts, read_parquet
from streampca._sources.series import Opened, join
from streampca._sources.zarr_stores import ZarrStore

Reader = Callable[[File, InputOptions], Catalog]
_BY_SUFFIX: dict[str, Reader] = {
    **dict.fromkeys([".nc", ".nc3", ".nc4", ".cdf", ".netcdf"], read_netcdf),
    **dict.fromkeys([".h5", ".hdf5", ".he5", ".hdf"], read_hdf5),
    **dict.fromkeys([".grib", ".grib2", ".grb", ".grb2"], read_grib),
    **dict.fromkeys([".tif", ".tiff"], read_geotiff),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".csv", ".tsv"], read_csv),
    ".h5ad": read_h5ad,
    ".npy": read_npy,
    ".npz": read_npz,
}
_ZARR_KEYS = ("zarr.json", ".zarray", ".zgroup")


def open_data(
    source: StoreLike | Sequence[StoreLike],
    *,
    variables: str | Sequence[str] | None = None,
    nodata: float | Sequence[float] | None = None,
    valid_range: bool = True,
    concat_dim: str | None = None,
    id_column: str | None = None,
    exclude: str | Sequence[str] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    absent_chunks: str = "warn",
    storage_options: StorageOptions = None,
) -> Any:
    """Open a store, a file or a series of them lazily, with missing values as NaN.

    Parameters
    ----------
    source
        A path, a URL or a zarr store. A pattern or a list is joined in time order.
    variables
        One name gives a DataArray, and a list a Dataset. Needed if there are several candidates.
        For a table, the columns to use.
    nodata
        A sentinel that marks missing values, such as -9999, or a list of them.
    valid_range
        False keeps the values that lie outside a variable's stated range.
    concat_dim
        The dim to join files along, such as "member" or "band". It may be new.
    id_column, exclude, csv_options
        For a table: the column that names samples, those that are not features, and settings
        of `pandas.read_csv`.
    absent_chunks
        "warn", "raise" or "ignore", for chunks that a zarr store or an HDF5 file lacks.
    storage_options
        Endpoint, credentials and the like, for a URL.
    """
    options = InputOptions.pick(locals())
    paths = [file for path in expand(source, storage_options) for file in _parts(path)]
    files = [_open(path, reader, options, len(paths) > 1) for path, reader in paths]
    series: dict[tuple[str, ...], list[Opened]] = {}
    for file in files:
        series.setdefault(tuple(file.fields), []).append(file)
    joined = [join(each, concat_dim) for each in series.values()]
    parts = [_as_dataset(each, options) for each in joined]
    dataset = parts[0] if len(parts) == 1 else _merged(parts)
    is_table = files[0].catalog.is_table
    for name in () if is_table else options.wanted or ():
        if not {name, name.strip("/")} & {*dataset.variables}:
            raise LayoutError(f"No file has {name!r}. They have {listing(dataset.data_vars)}.")
    if not is_table and (id_column or exclude or csv_options):
        raise PlanError(
            "id_column, exclude and csv_options are for tables. Use variables or select."
        )
    for note in list(dict.fromkeys(x for file in files for x in file.catalog.notes))[:5]:
        warnings.warn(note, stacklevel=2)
    names = [name for each in series for name in each]
    is_one = len(names) == 1 and (is_table or variables is None or isinstance(variables, str))
    result = dataset[names[0]] if is_one else dataset
    is_pattern = len(files) > 1 and isinstance(source, str | os.PathLike)
    result.encoding["source"] = without_secrets(os.fspath(source)) if is_pattern else joined[0].name  # type: ignore[arg-type]
    return result


def _as_dataset(opened: Opened, options: InputOptions) -> xr.Dataset:
    # Options at their defaults stay out of the name, which checkpoints record.
    later = [
        options.concat_dim,
        options.id_column,
        options.exclude,
        options.csv_options,
        not options.valid_range,
    ]
    said = [options.nodata, *[later] * any(later)]
    fields = {
        name: xr.Variable(x.dims, as_dask(x.source, digest(opened.token, name, *said)), x.attrs)
        for name, x in opened.fields.items()
    }
    try:
        dataset = xr.Dataset(fields, {k: v for k, v in opened.coords.items() if k not in fields})
    except ValueError as error:
        raise LayoutError(
            f"The variables of {opened.name} do not share their dims: {error}."
        ) from None
    first = next(iter(fields))
    area = cell_area(opened.catalog, first, dataset[first], opened.token)
    is_new = area is not None and CELL_AREA not in dataset.variables
    return dataset.assign_coords({CELL_AREA: area}) if is_new else dataset


def _merged(parts: list[xr.Dataset]) -> xr.Dataset:
    """Files may hold a variable each."""
    fields = {name: field for part in parts for name, field in part.data_vars.items()}
    if len(fields) < sum(map(len, parts)):
        held = " and ".join(f"({listing(part.data_vars)})" for part in parts[:2])
        raise LayoutError(f"The files differ in variables: {held}. Narrow the pattern.")
    return combined(fields)


def _parts(path: Any) -> list[tuple[Any, Reader | None]]:
    """Return files with their readers, or a zarr store with None. A folder may be one table."""
    if not isinstance(path, str) or is_url(path) or not Path(path).is_dir():
        return [(path, _reader(path))]
    folder = Path(path)
    if not any((folder / key).exists() for key in _ZARR_KEYS):
        tables = (x for suffix in ("parquet", "pq") for x in folder.rglob(f"*.{suffix}"))
        if next(tables, None):
            return [(file, read_parquet) for file in parquet_parts(path)]
        if arrays := sorted(map(str, folder.glob("*.npy")), key=natural_key):
            return [(file, read_npy) for file in arrays]
    return [(path, None)]


def _reader(path: Any) -> Reader | None:
    if not isinstance(path, str):
        return None
    suffixes = [suffix.lower() for suffix in PurePosixPath(without_secrets(path)).suffixes]
    if suffixes[-2:] in ([".csv", ".gz"], [".tsv", ".gz"]):
        return read_csv
    if suffixes and suffixes[-1] in _BY_SUFFIX:
        return _BY_SUFFIX[suffixes[-1]]
    if is_url(path) or suffixes[-1:] == [".zip"]:
        return None
    with reading(path):
        head = File(path, None).head(4)
    if head.startswith((b"CDF", b"\x89HDF", b"GRIB")):
        return read_grib if head == b"GRIB" else read_netcdf
    raise FormatError(
        f"The format of {path} is not known. Give a zarr store or .zip, or a file that ends in "
        f"{', '.join(_BY_SUFFIX)}."
    )


def _open(path: Any, reader: Reader | None, options: InputOptions, is_one_of_many: bool) -> Opened:
    wanted, policy = options.wanted, options.absent_chunks
    with reading(without_secrets(str(path))):
        place, catalog = _catalogued(path, reader, options)
        held = [name for name in wanted or () if name.strip("/") in catalog.arrays]
        names = catalog.choose(None if catalog.is_table else (is_one_of_many and held) or wanted)
        fields, versions, labels, coords = {}, [], dict[str, Stored](), dict(catalog.coords)
        for name in names:
            subject = f"{name!r} in {catalog.name}"
            stored, version = _checked(place, name, catalog.arrays[name], subject, policy)
            bounded = subject if options.valid_range else None
            fields[name] = cf.decoded(stored, options.nodata or (), bounded)
            versions.append(version)
            labels |= catalog.labels_of(name)
            coords |= stored.coords or {}
        dims = {dim for field in fields.values() for dim in field.dims}
        coords = {name: coord for name, coord in coords.items() if set(coord.dims) <= dims}
        for name, stored in labels.items():
            if isinstance(place, ZarrStore) and math.prod(stored.source.shape) > 1:
                place.check_chunks(name, stored, policy)
            coords[name] = cf.decoded_label(stored)
    if catalog.is_table:
        coords = coords | _partition_keys(catalog.name, fields["data"], coords)
    return Opened(catalog.name, fields, coords, digest(catalog.name, wanted, versions), catalog)


def _catalogued(
    path: Any, reader: Reader | None, options: InputOptions
) -> tuple[File | ZarrStore, Catalog]:
    if reader is not None:
        file = File(path, options.storage_options)
        return file, reader(file, options)
    store = ZarrStore(path, options.storage_options, options.wanted)
    if store.is_anndata:
        store.catalog = read_annotated_zarr(store.catalog, store.group())
    return store, store.catalog


def _checked(
    place: File | ZarrStore, name: str, stored: Stored, subject: str, policy: str
) -> tuple[Stored, Any]:
    """Report what an array lacks. Return it as it is to be read, and its version."""
    require_numbers(stored.source.dtype, subject)
    if isinstance(place, ZarrStore):
        version = place.check_chunks(name, stored, policy)
        return place.with_zero_fill(name, stored), version
    if isinstance(stored.source, FileSource):
        stored = stored._replace(source=stored.source.checked(stored, subject, policy))
    return stored, place.stamp


def _partition_keys(path: str, table: Stored, taken: Container[str]) -> dict[str, xr.Variable]:
    """A partitioned table has folders such as year=2001."""
    pairs = (part.split("=", 1) for part in PurePosixPath(path).parent.parts if "=" in part)
    found = {key: int(x) if x.isdecimal() else unquote(x) for key, x in pairs if key not in taken}
    dim, size = table.dims[0], table.source.shape[0]
    return {
        key: xr.Variable(dim, np.full(size, x, None if isinstance(x, int) else object))
        for key, x in found.items()
    }
