"""`open_data`: find the files, choose the variables, decode them, and join a series."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import xarray as xr

from streampca._errors import FormatError, LayoutError
from streampca._labels.areas import CELL_AREA
from streampca._labels.inputs import require_numbers
from streampca._locations.locate import StorageOptions, StoreLike, is_url
from streampca._locations.secrets import without_secrets
from streampca._math.digest import digest
from streampca._matrix.source import as_dask
from streampca._options import InputOptions
from streampca._sources import cf
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File, expand, reading
from streampca._sources.geotiff import read_geotiff
from streampca._sources.hdf5 import read_h5ad, read_hdf5
from streampca._sources.measures import cell_area
from streampca._sources.netcdf import read_netcdf
from streampca._sources.npy import read_npy
from streampca._sources.parquet import read_parquet
from streampca._sources.series import Opened, join
from streampca._sources.zarr_stores import ZarrStore

Reader = Callable[[File, Sequence[str] | None], Catalog]
_BY_SUFFIX: dict[str, Reader] = {
    **dict.fromkeys([".nc", ".nc3", ".nc4", ".cdf", ".netcdf"], read_netcdf),
    **dict.fromkeys([".h5", ".hdf5", ".he5", ".hdf"], read_hdf5),
    **dict.fromkeys([".tif", ".tiff"], read_geotiff),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    ".h5ad": read_h5ad,
    ".npy": read_npy,
}
_TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".dat"}


def open_data(
    source: StoreLike | Sequence[StoreLike],
    *,
    variables: str | Sequence[str] | None = None,
    nodata: float | Sequence[float] | None = None,
    absent_chunks: str = "warn",
    storage_options: StorageOptions = None,
) -> Any:
    """Open zarr, netCDF, HDF5, .h5ad, .npy, GeoTIFF or Parquet lazily, with missing values as NaN.

    Parameters
    ----------
    source
        A path, a URL or a zarr store. A pattern or a list is joined in time order.
    variables
        One name gives a DataArray, and a list a Dataset. Needed if there are several candidates.
        For Parquet, the columns to use.
    nodata
        A sentinel that marks missing values, such as -9999, or a list of them.
    absent_chunks
        "warn", "raise" or "ignore", for chunks that a zarr store lacks.
    storage_options
        Endpoint, credentials and the like, for a URL.
    """
    options = InputOptions.pick(locals())
    paths = [
        file for path in expand(source, storage_options) for file in _parquet_parts(path) or [path]
    ]
    files = [_open(path, options) for path in paths]
    opened = files[0] if len(files) == 1 else join(files)
    fields = {
        name: xr.Variable(
            each.dims,
            as_dask(each.source, digest(opened.token, name, options.nodata)),
            each.attrs,
        )
        for name, each in opened.fields.items()
    }
    try:
        dataset = xr.Dataset(fields, {k: v for k, v in opened.coords.items() if k not in fields})
    except ValueError as error:
        raise LayoutError(
            f"The variables of {opened.name} do not share their dims: {error}."
        ) from None
    first = next(iter(fields))
    area = cell_area(opened.catalog, first, dataset[first], opened.token)
    if area is not None and CELL_AREA not in dataset.variables:
        dataset = dataset.assign_coords({CELL_AREA: area})
    is_table = _reader(paths[0]) is read_parquet
    is_one = len(fields) == 1 and (is_table or variables is None or isinstance(variables, str))
    result = dataset[next(iter(fields))] if is_one else dataset
    is_pattern = len(files) > 1 and isinstance(source, str | os.PathLike)
    result.encoding["source"] = without_secrets(os.fspath(source)) if is_pattern else opened.name  # type: ignore[arg-type]
    return result


def _parquet_parts(path: Any) -> list[str]:
    """Dask and Spark write one table as a folder of files."""
    if not isinstance(path, str) or is_url(path) or not Path(path).is_dir():
        return []
    return expand(str(Path(path) / "*.parquet"), None) if any(Path(path).glob("*.parquet")) else []


def _reader(path: Any) -> Reader | None:
    """Return the reader of a file, or None for a zarr store."""
    if not isinstance(path, str) or (not is_url(path) and Path(path).is_dir()):
        return None
    suffixes = [suffix.lower() for suffix in PurePosixPath(without_secrets(path)).suffixes]
    if suffixes and suffixes[-1] in _BY_SUFFIX:
        return _BY_SUFFIX[suffixes[-1]]
    if _TEXT_SUFFIXES & set(suffixes[-2:]):
        raise FormatError(
            f"{without_secrets(path)} is text, which cannot be read in chunks. Convert it once, as "
            "with pandas.read_csv(path).to_parquet('table.parquet'), or pass the DataFrame to fit."
        )
    if is_url(path) or suffixes[-1:] == [".zip"]:
        return None
    if File(path, None).head(4).startswith((b"CDF", b"\x89HDF")):
        return read_netcdf
    raise FormatError(
        f"The format of {path} is not known. Give a zarr store or .zip, or a file that ends in "
        f"{', '.join(_BY_SUFFIX)}."
    )


def _open(path: Any, options: InputOptions) -> Opened:
    wanted = options.variables and [str(name) for name in options.variables]
    with reading(without_secrets(str(path))):
        reader = _reader(path)
        if reader is None:
            store = ZarrStore(path, options.storage_options, wanted)
            catalog = store.catalog
        else:
            file = File(path, options.storage_options)
            catalog = reader(file, wanted)
        names = catalog.choose(None if reader is read_parquet else wanted)
        fields, labels, versions = {}, dict[str, Stored](), list[Any]()
        for name in names:
            stored = catalog.arrays[name]
            require_numbers(stored.source.dtype, f"{name!r} in {catalog.name}")
            fields[name] = cf.decoded(stored, options.nodata or ())
            labels |= catalog.labels_of(name)
            versions.append(
                file.stamp if reader else store.check_chunks(name, stored, options.absent_chunks)
            )
        dims = {dim for field in fields.values() for dim in field.dims}
        coords = {name: coord for name, coord in catalog.coords.items() if set(coord.dims) <= dims}
        coords |= {name: cf.decoded_label(stored) for name, stored in labels.items()}
    return Opened(catalog.name, fields, coords, digest(catalog.name, wanted, versions), catalog)
