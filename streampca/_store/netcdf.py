"""Results and models as one netCDF file."""

import json
import math
import re
from pathlib import Path
from typing import Any

import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.geography import latitudes, longitudes
from streampca._locations.hdf5_locks import on_hdf5
from streampca._matrix.source import grown_chunks

SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_NAME = re.compile(r"(\w|[^\0-\x7f])[^\0-\x1f\x7f]*(?<! )")
_CHUNK_VALUES = 1 << 18
_MOST_CHUNK_VALUES = 1 << 27  # HDF5 takes no chunk of 4 GiB.


def check_netcdf(dataset: xr.Dataset, path: Path) -> None:
    if names := [name for name, x in dataset.variables.items() if x.dtype.kind == "c"]:
        raise LayoutError(
            f"{path.name} cannot hold the complex {listing(names)}. Write the two parts, or zarr."
        )
    if names := [x for x in {*dataset.variables, *dataset.dims} if not _NAME.fullmatch(str(x))]:
        raise LayoutError(f"netCDF forbids the names {listing(names)}. Rename them, or write zarr.")


def write_netcdf(dataset: xr.Dataset, path: Path, _: Path) -> None:
    dataset = dataset.drop_encoding()
    holders: list[Any] = [dataset, *dataset.variables.values()]
    for holder in holders:
        holder.attrs = {key: _attribute(value) for key, value in holder.attrs.items()}
    encoding = {}
    if dataset.attrs["streampca"] == "result":  # A model has a checksum of its own.
        if "mode" in dataset.dims and len(plane := _map_dims(dataset)) == 2:
            dataset = dataset.transpose(..., *plane)  # GDAL takes the last two for a map.
        encoding = {name: _encoding(x) for name, x in dataset.variables.items()}
    on_hdf5(path, _to_netcdf, dataset, path, encoding)


def _to_netcdf(dataset: xr.Dataset, path: Path, encoding: dict[Any, Any]) -> None:
    dataset.to_netcdf(path, engine="netcdf4", encoding=encoding)


def _encoding(variable: xr.Variable) -> dict[str, Any]:
    encoding: dict[str, Any] = {"dtype": "f4"} if variable.dtype == "f2" else {}
    # HDF5 has checksums only for chunks of numbers.
    if variable.ndim and variable.size and not isinstance(_first(variable), str):
        # A checksummed chunk that is written in parts would be read back for each.
        chunks = variable.chunks and [along[0] for along in variable.chunks]
        if not chunks or math.prod(chunks) > _MOST_CHUNK_VALUES:
            grown = grown_chunks(variable.shape, (1,) * variable.ndim, _CHUNK_VALUES)
            chunks = [along[0] for along in grown]
        encoding |= {"fletcher32": True, "chunksizes": tuple(chunks)}
    return encoding


def _first(variable: xr.Variable) -> Any:
    return variable.values.flat[0] if variable.dtype.kind in "OTU" else None


def _map_dims(dataset: xr.Dataset) -> list[Any]:
    """Return the dims that run north and east, if there are both."""
    if {"y", "x"} <= set(dataset.dims):
        return ["y", "x"]
    found = [*latitudes(dataset)[:1], *longitudes(dataset)[:1]]
    return list(dict.fromkeys(x.dims[0] for x in found if x.ndim == 1))


def _attribute(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    is_plain = isinstance(value, str) or all(type(item) in (int, float) for item in items)
    return value if is_plain else json.dumps(value)
