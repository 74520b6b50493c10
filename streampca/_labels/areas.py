"""True areas of cells on the Earth, in square metres, from a grid's bounds or its spacing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError
from streampca._labels.geography import degrees, is_in_radians, latitudes, longitudes
from streampca._math.arrays import Floats

CELL_AREA = "cell_area"  # The coordinate that `open_data` adds where spacing cannot tell.
RADIUS = 6_371_000.0


def area_of(field: xr.DataArray, variables: Mapping[Any, Any]) -> xr.DataArray:
    """`variables` holds whatever else came with the field, such as bounds."""
    known = {**variables, **field.coords}
    measures = [
        name for name, x in field.coords.items() if x.attrs.get("standard_name") == CELL_AREA
    ]
    for name in (measure_name(field.attrs), CELL_AREA, *measures):
        if name in known:
            return known[name].compute()
    lat, lon = _axes(field)
    if lat is not None:
        require_known_units(lat)
    bounds = [known.get((x.attrs | x.encoding).get("bounds")) for x in (lat, lon) if x is not None]
    if lat is not None and lon is not None and not any(each is None for each in bounds):
        return xr.DataArray(from_bounds(*(_in_degrees(*each) for each in zip((lat, lon), bounds))))
    if lat is not None and _is_rectilinear(lat, lon):
        heights = xr.Variable(lat.dims, _heights(_edges(degrees(lat), False)))
        widths = (
            np.array(360.0) if lon is None or lon.size < 2 else _widths(_edges(degrees(lon), True))
        )
        is_even = np.ptp(widths) <= 1e-4 * widths.max()  # Then the weights stay small.
        across = widths.mean() if is_even or lon is None else xr.Variable(lon.dims, widths)
        return xr.DataArray(heights * np.deg2rad(across) * RADIUS**2)
    measure = measure_name(field.attrs)
    named = f" Its cell_measures names {measure!r}, which is in another file." if measure else ""
    raise LayoutError(
        'feature_weights="area" needs cell_measures, bounds, or a regular or rotated grid of '
        f"latitudes and longitudes, and {field.name or 'the data'} has none.{named} Open the file "
        "with open_data, which keeps its bounds, or pass the areas (FILE:VARIABLE in a shell)."
    )


def measure_name(attrs: Mapping[Any, Any]) -> str | None:
    words = str(attrs.get("cell_measures", "")).replace(":", ": ").split()
    return dict(zip(words[::2], words[1::2])).get("area:")


def from_bounds(lat: xr.Variable, lon: xr.Variable) -> xr.Variable:
    """The last dim of each holds a cell's two edges, or its corners in order, in degrees."""
    if lat.dims[:-1] == lon.dims[:-1] and lat.shape[-1] > 2:
        return xr.Variable(lat.dims[:-1], _polygons(lat.values, lon.values) * RADIUS**2)
    heights = xr.Variable(lat.dims[:-1], _heights(lat.values))
    return heights * xr.Variable(lon.dims[:-1], np.deg2rad(_widths(lon.values))) * RADIUS**2


def are_midway(centres: Floats, bounds: Floats) -> bool:
    """Whether 1-D bounds say no more than the spacing does."""
    widths, spacing = _widths(bounds), _widths(_edges(centres, True))
    is_polar = np.isclose(abs(centres), 90)
    return len(centres) > 1 and bool(np.allclose(widths[~is_polar], spacing[~is_polar], rtol=1e-4))


def require_known_units(lat: xr.DataArray) -> None:
    if lat.size > 1 and "units" not in lat.attrs and 0 < abs(lat).max() <= np.pi / 2 + 1e-6:
        raise LayoutError(
            f"{lat.name!r} has no units, and its values could be degrees or radians. Set its "
            "attribute units to 'degrees_north' or 'radian', or pass the weights as an array."
        )


def why_not_coslat(field: xr.DataArray) -> str | None:
    """Return why cos(latitude) is not this grid's cell area, or None if it is."""
    [lat], lon = latitudes(field), next(iter(longitudes(field)), None)
    lat, lon = _flattened(lat), lon if lon is None else _flattened(lon)
    if _rotated(field, "latitude") is not None or (lat.ndim and not _is_rectilinear(lat, lon)):
        return "the grid is curvilinear, rotated or unstructured"
    for coord in (x for x in (lat, lon) if x is not None and x.size > 2):
        steps = _widths(_edges(degrees(coord), coord is lon))
        if np.ptp(steps) > 0.1 * steps.max():
            return f"{coord.name!r} is unevenly spaced"
    return None


def _axes(field: xr.DataArray) -> list[xr.DataArray | None]:
    """On a rotated grid, cells are regular in its own latitude and longitude."""
    rotated = [_rotated(field, kind) for kind in ("latitude", "longitude")]
    if not any(each is None for each in rotated):
        return rotated
    found = (latitudes(field), longitudes(field))
    return [_flattened(each[0]) if len(each) == 1 else None for each in found]


def _rotated(field: xr.DataArray, kind: str) -> xr.DataArray | None:
    by_name = dict(field.coords) | {x.attrs.get("standard_name"): x for x in field.coords.values()}
    return by_name.get(f"grid_{kind}", by_name.get(f"r{kind[:3]}"))


def _flattened(coord: xr.DataArray) -> xr.DataArray:
    """Drop the dims along which a 2-D coordinate merely repeats."""
    for dim in coord.dims if coord.ndim > 1 else ():
        if (coord.variable == coord.variable.isel({dim: 0})).all():
            coord = coord.isel({dim: 0}, drop=True)
    return coord


def _is_rectilinear(lat: xr.DataArray, lon: xr.DataArray | None) -> bool:
    is_sorted = lat.ndim == 1 and lat.size > 1 and abs(np.sign(np.diff(degrees(lat))).mean()) == 1
    return is_sorted and (lon is None or (lon.ndim <= 1 and lon.dims != lat.dims))


def _in_degrees(coord: Any, bounds: Any) -> xr.Variable:
    variable = bounds.variable.transpose(*coord.dims, ...).astype(float)
    return variable * (180 / np.pi if is_in_radians(coord) else 1)


def _edges(centres: Floats, is_cyclic: bool) -> Floats:
    centres = np.unwrap(centres, period=360) if is_cyclic else centres
    padded = np.pad(centres, 1, "reflect", reflect_type="odd")
    middles = (padded[:-1] + padded[1:]) / 2
    return np.stack([middles[:-1], middles[1:]], axis=-1)


def _heights(bounds: Floats) -> Floats:
    return np.ptp(np.sin(np.deg2rad(bounds.clip(-90, 90))), axis=-1)


def _widths(bounds: Floats) -> Floats:
    widths = np.ptp(bounds, axis=-1)
    return np.where((widths > 180) & (widths < 360), 360 - widths, widths)


def _polygons(lat: Floats, lon: Floats) -> Floats:
    """Sum a fan of spherical triangles. Corners that are absent repeat the first."""
    lat, lon = (np.deg2rad(np.where(np.isnan(x), x[..., :1], x)) for x in (lat, lon))
    corners = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)
    a, total = corners[..., 0, :], np.zeros(lat.shape[:-1])
    for i in range(1, lat.shape[-1] - 1):
        b, c = corners[..., i, :], corners[..., i + 1, :]
        volume = np.vecdot(a, np.cross(b - a, c - a))
        total += 2 * np.arctan2(volume, 1 + np.vecdot(a, b) + np.vecdot(b, c) + np.vecdot(c, a))
    return abs(total)
