"""Which coordinates and dims of a result run east and north, and in what system."""

import re
from typing import Any

import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.geography import latitudes, longitudes

_GRID_NAMES = {
    "x": re.compile(r"(x|xc|x_?\d|rlon|grid_longitude|east(ing)?s?|projection_x_\w+)"),
    "y": re.compile(r"(y|yc|y_?\d|rlat|grid_latitude|north(ing)?s?|projection_y_\w+)"),
}
_WKT_KEYS = ("crs_wkt", "spatial_ref")
Pair = tuple[xr.DataArray, xr.DataArray]  # East, then north.


def unplaceable(cause: str, remedy: str = "") -> LayoutError:
    way_out = f"{remedy}, or write netCDF" if remedy else "Write netCDF"
    return LayoutError(f"A GeoTIFF cannot place this map: {cause}. {way_out}.")


def is_grid_mapping(coord: xr.DataArray) -> bool:
    return any(key in coord.attrs for key in (*_WKT_KEYS, "grid_mapping_name", "GeoTransform"))


def axis_of(name: Any, attrs: dict[Any, Any]) -> str | None:
    """Return "x" or "y" for a coordinate or dim of the grid's own system."""
    for said in (attrs.get("standard_name"), attrs.get("axis"), name):
        for axis, names in _GRID_NAMES.items():
            if names.fullmatch(str(said).lower()):
                return axis
    return None


def geographic_pair(field: xr.DataArray) -> Pair | None:
    """Return the true longitudes and latitudes, if both vary."""
    found = [
        [x for x in each if x.ndim and not _is_rotated(x)]
        for each in (longitudes(field), latitudes(field))
    ]
    return _pair(*found)


def _is_rotated(coord: xr.DataArray) -> bool:
    """Some files give these the units of true ones."""
    return str(coord.attrs.get("standard_name", coord.name)).startswith(("grid_l", "rlat", "rlon"))


def grid_pair(field: xr.DataArray) -> Pair | None:
    """Return the coordinates in the grid's own system, unless those are the geographic ones."""
    geographic = [x.name for x in geographic_pair(field) or ()]
    coords = [
        x
        for x in field.coords.values()
        if x.ndim and x.dtype.kind in "fiu" and x.name not in geographic
    ]
    return _pair(*([x for x in coords if axis_of(x.name, x.attrs) == axis] for axis in "xy"))


def _pair(easts: list[xr.DataArray], norths: list[xr.DataArray]) -> Pair | None:
    if not (easts and norths):
        return None
    east, north = (
        min(each, key=lambda x: (x.ndim, x.name not in x.dims)) for each in (easts, norths)
    )
    return (east, north) if len({*east.dims, *north.dims}) == 2 else None


def grid_mapping(field: xr.DataArray) -> dict[Any, Any]:
    """Return the attributes of the coordinate that holds the CRS, which are none without one."""
    named = str(field.attrs.get("grid_mapping", "")).partition(":")[0].strip()
    if named in field.coords:
        if not is_grid_mapping(field[named]) and grid_pair(field):
            raise unplaceable(
                f"its grid mapping {named!r} gives no CRS", "Set one with rio.write_crs"
            )
        return field[named].attrs
    found = {name: x.attrs for name, x in field.coords.items() if is_grid_mapping(x)}
    if len({repr(attrs) for attrs in found.values()}) > 1:
        raise unplaceable(f"it has the grid mappings {listing(found)}", "Drop all but one")
    if named and not found and grid_pair(field):
        raise unplaceable(
            f"its grid mapping {named!r} is not among its coordinates",
            'Open the data with open_data, or with xarray\'s decode_coords="all"',
        )
    if not found and isinstance(field.attrs.get("crs"), str):
        return {"crs_wkt": field.attrs["crs"]}
    return next(iter(found.values()), {})


def crs_of(mapping: dict[Any, Any], metres: float) -> Any:
    """Return a pyproj CRS, or None. CF's false origin is in the coordinates' unit, `metres`."""
    import pyproj

    text = next((mapping[key] for key in _WKT_KEYS if mapping.get(key)), None)
    if not text and "grid_mapping_name" not in mapping:
        return None
    try:
        if text:
            return pyproj.CRS.from_user_input(text)
        origin = mapping.keys() & {"false_easting", "false_northing"}
        return pyproj.CRS.from_cf(mapping | {key: float(mapping[key]) * metres for key in origin})
    except (pyproj.exceptions.CRSError, KeyError, TypeError, ValueError) as error:
        raise unplaceable(
            f"its grid mapping gives no CRS ({error!s:.200})", "Set one with rio.write_crs"
        ) from None
