"""Which coordinates are latitudes and longitudes."""

from collections.abc import Hashable, Mapping
from typing import Any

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

BAND_NAME = "band_name"  # Where both sides have it, bands are matched by it.
_VERTICAL = ("lev", "plev", "height", "depth", "pressure", "isobaric", "altitude")


def _is_declared(coord: xr.DataArray, kind: str) -> bool:
    units = str(coord.attrs.get("units")).lower().replace("_", "").replace("degrees", "degree")
    way = "north" if kind == "latitude" else "east"
    return coord.attrs.get("standard_name") == kind or units in (f"degree{way}", f"degree{way[0]}")


def _found(field: xr.DataArray | xr.Dataset, kind: str) -> list[xr.DataArray]:
    """Return the coordinates that CF metadata, or else their names, mark as such."""
    coords = [coord for coord in field.coords.values() if coord.dtype.kind in "fiu"]
    declared = [coord for coord in coords if _is_declared(coord, kind)]
    return declared or [coord for coord in coords if str(coord.name).lower() in _NAMES[kind]]


def is_place(name: Hashable, attrs: Mapping[Any, Any]) -> bool:
    """Whether a variable holds latitudes or longitudes, by its name or its metadata."""
    described = xr.DataArray(0, attrs=attrs)
    return any(
        str(name).lower() in names or _is_declared(described, x) for x, names in _NAMES.items()
    )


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


def is_angle_in_radians(field: xr.DataArray | xr.Dataset, coord: xr.DataArray) -> bool:
    """Whether a coordinate is a latitude or a longitude in radians, as ICON's are."""
    places = (*latitudes(field), *longitudes(field))
    return is_in_radians(coord) and any(each.name == coord.name for each in places)


def degrees(coord: xr.DataArray) -> Floats:
    values = coord.values.astype(float)
    return np.rad2deg(values) if is_in_radians(coord) else values


def conflict(name: Hashable, a: xr.Variable, b: xr.Variable) -> str | None:
    """Say how two scalar coordinates put their data in different places, if they do."""
    wkt = [x.attrs.get("crs_wkt", x.attrs.get("spatial_ref")) for x in (a, b)]
    if all("grid_mapping_name" in x.attrs for x in (a, b)):
        # Names and WKT vary with the library that wrote them; the parameters do not.
        shared = [key for key, x in a.attrs.items() if key in b.attrs and not isinstance(x, str)]
        is_same = a.attrs["grid_mapping_name"] == b.attrs["grid_mapping_name"]
        is_same &= all(np.allclose(a.attrs[key], b.attrs[key], rtol=1e-7) for key in shared)
    else:
        is_same = not all(wkt) or wkt[0] == wkt[1]
    if not is_same:
        names = (
            x.attrs.get("projected_crs_name") or x.attrs.get("grid_mapping_name") for x in (a, b)
        )
        return f"the CRS ({' and '.join(map(str, names))})"
    is_level = (
        str(name).lower().startswith(_VERTICAL)
        or "positive" in a.attrs
        or a.attrs.get("axis") == "Z"
    )
    if (
        is_level
        and a.dtype.kind in "fiu"
        and b.dtype.kind in "fiu"
        and not np.isclose(a.values, b.values)
    ):
        return f"the level {name!r} ({a.values} and {b.values})"
    return None
