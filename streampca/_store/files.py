"""Outputs that are one file. One process copies each from the finished zarr draft, in pieces."""

import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import xarray as xr

from streampca._errors import PlanError, listing, require
from streampca._locations.location import Folder, Location
from streampca._store.arrays import as_raster, map_dims, only_variable, write_geotiff, write_npy
from streampca._store.obsm import check_h5ad, write_h5ad
from streampca._store.tables import table_dims, write_csv, write_parquet

_UNWRITABLE = {
    *(".xlsx", ".xls", ".ods", ".json", ".txt", ".h5", ".hdf5", ".hdf", ".npz", ".mat", ".pkl"),
    *(".pickle", ".joblib", ".grib", ".grib2", ".grb", ".zip", ".gz", ".feather", ".arrow"),
    *(".png", ".jpg", ".pdf", ".html", ".loom", ".rds"),
}


class Format(NamedTuple):
    name: str
    write: Callable[[xr.Dataset, Path, Path], None]  # To a temporary path, and for a final one.
    check: Callable[[xr.Dataset, Path], object] = lambda *_: None
    needs: tuple[str, str] | None = None  # A module, and its extra.


def format_of(target: Location, is_result: bool = True) -> Format | None:
    """Return None for zarr."""
    suffix = PurePosixPath(target.name).suffix.lower()
    found = _FORMATS.get(suffix)
    if suffix in _UNWRITABLE or (found not in (None, NETCDF) and not is_result):
        known = listing([".zarr", *(_FORMATS if is_result else [".nc"])], 20)
        raise PlanError(
            f"{target.name} cannot be written as {suffix}. End its name in one of {known}."
        )
    if found and not isinstance(target, Folder):
        raise PlanError(
            f"{found.name} cannot be written to {target.name}. Write zarr, or a local file."
        )
    if found and found.needs:
        require(*found.needs, f"Writing {found.name}")
    return found


def write_netcdf(dataset: xr.Dataset, path: Path, _: Path) -> None:
    dataset = dataset.copy()
    holders: list[Any] = [dataset, *dataset.variables.values()]
    for holder in holders:
        holder.attrs = {key: _netcdf_attribute(value) for key, value in holder.attrs.items()}
    for variable in dataset.variables.values():
        if variable.dtype.kind not in "fiub":  # netCDF's type for text depends on the values.
            variable.load()
    if (
        dataset.attrs["streampca"] == "result"
        and "mode" in dataset.dims
        and len(map_dims(dataset)) == 2
    ):
        dataset = dataset.transpose(..., *map_dims(dataset))  # GDAL takes the last two for a map.
    dataset.to_netcdf(path, engine="netcdf4")


def _netcdf_attribute(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    is_plain = isinstance(value, str) or all(type(item) in (int, float) for item in items)
    return value if is_plain else json.dumps(value)


NETCDF = Format("netCDF", write_netcdf)
_FORMATS = {
    **dict.fromkeys([".nc", ".nc4", ".cdf", ".netcdf"], NETCDF),
    **dict.fromkeys(
        [".parquet", ".pq"], Format("Parquet", write_parquet, table_dims, ("pyarrow", "parquet"))
    ),
    **dict.fromkeys([".csv", ".tsv"], Format("CSV", write_csv, table_dims)),
    **dict.fromkeys(
        [".tif", ".tiff"], Format("GeoTIFF", write_geotiff, as_raster, ("rioxarray", "geotiff"))
    ),
    ".npy": Format("npy", write_npy, only_variable),
    ".h5ad": Format("AnnData", write_h5ad, check_h5ad, ("anndata", "hdf5")),
}
