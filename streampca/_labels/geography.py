"""Which coordinates are latitudes and longitudes."""

import numpy as np
import xarray as xr

from streampca._math.arrays import Floats

_USUAL = ("{}", "{}s", "nav_{}", "x{}", "y{}", "t{}", "u{}", "geo{}", "{}_rho", "{}cell", "c{}")
_USUAL += ("{}_0", "h{}")  # type: ignore[assignment]
_NAMES = {
    "latitude": {*(x.format("lat") for x in _USUAL), "latitude", "yt_ocean", "grid_yt"},
    "longitude": {*(x.format("lon") for x in _USUAL), "longitude", "xt_ocean", "grid_xt"}
    | {"long", "xlong", "tlong", "ulong"},
}


def _is_declared(coord: xr.DataArray, kind: str) -> bool:
    units = str(coord.attrs.get("units")).lower().replace("_", "").replace("degrees", "degree")
    way = "north" if kind == "latitude" else "east"
    return coord.attrs.get("standard_name") == kind or units in (f"degree{way}", f"degree{way[0]}")


def _found(field: xr.DataArray | xr.Dataset, kind: str) -> list[xr.DataArray]:
    """Return the coordinates that CF metadata, or else their names, mark as such."""
    coords = [coord for coord in field.coords.values() if coord.dtype.kind in "fiu"]
    declared = [coord for coord in coords if _is_declared(coord, kind)]
    return declared or [coord for coord in coords if str(coord.name).lower() in _NAMES[kind]]


def latitudes(field: xr.DataArray | xr.Dataset) -> list[xr.DataArray]:
    return _found(field, "latitude")


def longitudes(field: xr.DataArray | xr.Dataset) -> list[xr.DataArray]:
    return _found(field, "longitude")


def is_cyclic(coord: xr.DataArray) -> bool:
    """Whether a coordinate is a longitude in degrees, and so the same modulo 360."""
    is_named = str(coord.name).lower() in _NAMES["longitude"] and coord.dtype.kind in "fiu"
    return (is_named or _is_declared(coord, "longitude")) and not is_in_radians(coord)


def is_in_radians(coord: xr.DataArray) -> bool:
    return str(coord.attrs.get("units")).lower().startswith("rad")


def degrees(coord: xr.DataArray) -> Floats:
    values = coord.values.astype(float)
    return np.rad2deg(values) if is_in_radians(coord) else values
