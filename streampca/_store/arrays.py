"""Results as one bare array: npy, and GeoTIFF with a band for each mode."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.geography import latitudes, longitudes
from streampca._math.arrays import spans
from streampca._store.tables import COLUMN_DIMS, PIECE_VALUES


def map_dims(dataset: xr.Dataset) -> list[Any]:
    """Return the dims that run north and east, if there are both."""
    found = [
        x.dims[0]
        for each in (latitudes(dataset), longitudes(dataset))
        for x in each[:1]
        if x.ndim == 1
    ]
    return ["y", "x"] if {"y", "x"} <= set(dataset.dims) else list(dict.fromkeys(found))


def only_variable(dataset: xr.Dataset, path: Path) -> xr.DataArray:
    if len(dataset.data_vars) != 1:
        raise LayoutError(
            f"{path.name} holds one array, and the result has "
            f"{listing(dataset.data_vars)}. Write one, or netCDF."
        )
    return next(iter(dataset.data_vars.values()))


def write_npy(dataset: xr.Dataset, path: Path, final: Path) -> None:
    field = only_variable(dataset, final).variable
    header = {"descr": field.dtype.str, "fortran_order": False, "shape": field.shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        rows = max(PIECE_VALUES // max(math.prod(field.shape[1:]), 1), 1)
        for span in spans(len(field), rows) if field.ndim and field.size else [...]:
            file.write(field[span].values.tobytes())


def as_raster(dataset: xr.Dataset, path: Path) -> xr.DataArray:
    """Return the one variable as (bands, north, east), or with no bands."""
    field = only_variable(dataset, path)
    plane = [dim for dim in field.dims if dim not in COLUMN_DIMS]
    plane = map_dims(dataset) if len(map_dims(dataset)) == 2 else plane
    field = field.squeeze(
        [dim for dim in field.dims if dim not in plane and field.sizes[dim] == 1 and field.ndim > 3]
    )
    if len(plane) != 2 or field.ndim > 3:
        raise LayoutError(
            f"A GeoTIFF holds bands of one map, and the result has the dims "
            f"{listing(field.dims)}. Write netCDF."
        )
    for dim in plane:
        steps = np.diff(field[dim].values.astype(float))
        if len(steps) and np.ptp(steps) > 1e-2 * abs(steps).max():
            raise LayoutError(f"A GeoTIFF needs an even grid, and {dim!r} is uneven. Write netCDF.")
    return field.transpose(..., *plane)


def write_geotiff(dataset: xr.Dataset, path: Path, final: Path) -> None:
    field = as_raster(dataset, final)
    *bands, north, east = field.dims
    is_geographic = any(x.dims == (north,) for x in latitudes(field))
    field = (
        field.isel({north: slice(None, None, -1)})
        if is_geographic and field[north][0] < field[north][-1]
        else field
    )
    field = field.rename({old: new for old, new in ((north, "y"), (east, "x")) if old != new})
    if is_geographic and field.rio.crs is None:
        field.rio.write_crs("EPSG:4326", inplace=True)
    field.attrs["long_name"] = tuple(
        f"{dim} {x}" for dim in bands for x in field[dim].values
    ) or str(field.name)
    field.rio.write_nodata(np.nan if field.dtype.kind == "f" else None, inplace=True)
    field.rio.to_raster(
        path,
        driver="GTiff",
        windowed=True,
        tiled=True,
        blockxsize=512,
        blockysize=512,
        compress="deflate",
        BIGTIFF="IF_SAFER",
    )
