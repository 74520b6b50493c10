"""The CRS and affine transform that put each pixel of a result where its coordinates say."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca._errors import listing
from streampca._labels.geography import degrees
from streampca._math.arrays import Floats
from streampca._store.map_axes import (
    Pair,
    axis_of,
    crs_of,
    geographic_pair,
    grid_mapping,
    grid_pair,
    unplaceable,
)

_METRES = {
    **dict.fromkeys(["m", "meter", "metre"], 1.0),
    **dict.fromkeys(["km", "kilometer", "kilometre"], 1000.0),
    **dict.fromkeys(["ft", "foot", "feet", "international_foot", "international_feet"], 0.3048),
    **dict.fromkeys(["us_survey_foot", "us_survey_feet", "us-ft", "ftus"], 1200 / 3937),
}
_RADIANS = {"rad": 1.0, "radian": 1.0, "microradian": 1e-6, "urad": 1e-6}
_UNEVEN = 0.02  # Of a pixel. Gaussian latitudes are within half of this.
_CHECKED = 9  # A CRS is checked against the latitudes of this many rows and columns.


class Placement(NamedTuple):
    """`matrix`, of shape (2, 3), takes (column, row, 1) at a pixel's corner to (east, north)."""

    dims: tuple[Any, Any]  # Of the rows, and of the columns.
    reversed_dims: tuple[Any, ...] = ()
    matrix: Floats | None = None
    crs: Any = None


def map_dims(field: xr.DataArray) -> tuple[Any, ...] | None:
    """Return the dims of the rows and of the columns, if anything says which they are."""
    if pair := grid_pair(field) or geographic_pair(field):
        east, north = pair
        if east.ndim == north.ndim == 1:
            return north.dims[0], east.dims[0]
        dims = [dim for dim in field.dims if dim in (*east.dims, *north.dims)]
        return tuple(sorted(dims, key=lambda dim: {"y": 0, "x": 2}.get(axis_of(dim, {}) or "", 1)))
    named = {axis_of(dim, {}): dim for dim in field.dims}
    return (named["y"], named["x"]) if {"y", "x"} <= named.keys() else None


def placement(field: xr.DataArray, dims: tuple[Any, Any]) -> Placement:
    import pyproj

    own, geographic, mapping = grid_pair(field), geographic_pair(field), grid_mapping(field)
    crs = crs_of(mapping, _METRES.get(_unit(own[0]), 1) if own else 1)
    if crs is None and geographic:
        crs = pyproj.CRS.from_epsg(4326)
    if crs is None:
        return _without_crs(field, dims, own, mapping)
    is_plain = crs.is_geographic and not crs.is_derived  # A rotated pole is derived.
    pair = geographic if geographic and is_plain else own
    if pair is None:
        raise unplaceable(
            f"no coordinates of {listing(dims)} are the x and y of its CRS",
            'Give them the attributes axis="X" and axis="Y"',
        )
    east, north = (_in_units_of(crs, x) for x in pair)
    if crs.is_geographic:
        east = _unwrapped(east, north, crs)
    matrix = _fitted(east, north, pair, dims, field, mapping)
    if geographic and pair is not geographic:
        _check_against(geographic, matrix, crs, dims, field)
    return _north_up(Placement(dims, (), matrix, crs), field, mapping)


def _without_crs(
    field: xr.DataArray, dims: tuple[Any, Any], pair: Pair | None, mapping: dict[Any, Any]
) -> Placement:
    """Nothing says where on Earth it is, so the pixels get the coordinates as they are."""
    if pair is None:
        if not any(dim in field.coords for dim in dims):
            return Placement(dims)
        pair = field[dims[1]], field[dims[0]]
    for coord in pair:
        if coord.dtype.kind not in "fiu":
            raise unplaceable(f"{coord.name!r} holds labels or dates, not positions")
    east, north = (x.variable.to_base_variable().astype(float) for x in pair)
    return Placement(dims, (), _fitted(east, north, pair, dims, field, mapping))


def _unit(coord: xr.DataArray) -> str:
    unit = str(coord.attrs.get("units", "")).strip().lower().replace(" ", "_")
    return unit if unit in _METRES else unit.removesuffix("s")


def _in_units_of(crs: Any, coord: xr.DataArray) -> xr.Variable:
    unit, size = _unit(coord), crs.axis_info[0].unit_conversion_factor  # In metres or radians.
    if not unit and _satellite_height(crs) and abs(coord).max() < 1:
        unit = "rad"  # As CF has them.
    if crs.is_geographic:
        found = math.pi / 180 if unit.startswith("deg") else _RADIANS.get(unit)
    elif unit in _RADIANS and (height := _satellite_height(crs)):
        found = _RADIANS[unit] * height  # PROJ takes a scan angle times the satellite's height.
    else:
        found = _METRES.get(unit)
    if found is None and unit not in ("", crs.axis_info[0].unit_name.lower().replace(" ", "_")):
        raise unplaceable(
            f"{coord.name!r} is in {coord.attrs['units']!r}, and its CRS in "
            f"{crs.axis_info[0].unit_name!r}",
            "Correct its units or the CRS",
        )
    factor = 1 if found is None or math.isclose(found, size) else found / size
    return coord.variable.to_base_variable().astype(float) * factor


def _satellite_height(crs: Any) -> float | None:
    operation = (crs.source_crs if crs.is_bound else crs).coordinate_operation
    for parameter in operation.params if operation else ():
        if parameter.name.lower() == "satellite height":
            return parameter.value * parameter.unit_conversion_factor
    return None


def _unwrapped(east: xr.Variable, north: xr.Variable, crs: Any) -> xr.Variable:
    """Return longitudes that run on across the date line."""
    turn = round(2 * math.pi / crs.axis_info[0].unit_conversion_factor, 9)
    values = east.values
    if abs(north.values).max() > 0.26 * turn or abs(values).max() > 2 * turn:
        raise unplaceable("its CRS is in degrees, and its coordinates are not", "Correct the CRS")
    for axis in range(values.ndim):
        values = np.unwrap(values, period=turn, axis=axis)
    return east.copy(data=values - turn if values.max() > turn >= east.values.max() else values)


def _stored_matrix(mapping: dict[Any, Any]) -> Floats | None:
    """GDAL's GeoTransform is that of the file read, whatever has been selected since."""
    with suppress(KeyError, ValueError):
        words = str(mapping["GeoTransform"]).strip("[]").replace(",", " ").split()
        return np.array(words, float).reshape(2, 3)[:, [1, 2, 0]]
    return None


def _fitted(
    east: xr.Variable,
    north: xr.Variable,
    given: Pair,
    dims: tuple[Any, Any],
    field: xr.DataArray,
    mapping: dict[Any, Any],
) -> Floats:
    """Return the matrix through the first and last pixels, if all the others lie on it too."""
    sizes, stored = np.array([field.sizes[dim] for dim in dims[::-1]]), _stored_matrix(mapping)
    # Each is (columns, rows), but of length 1 where it does not vary.
    planes = [x.set_dims([*dims[::-1]]).values for x in (east, north)]
    first = np.array([x[0, 0] for x in planes])
    steps = np.array([[x[-1, 0], x[0, -1]] - x[0, 0] for x in planes]) / np.maximum(sizes - 1, 1)
    if 1 in sizes:
        # The size of the file's pixels holds only if the other side still has it.
        is_long = sizes > 1
        if stored is None or not np.allclose(
            abs(steps[:, is_long]), abs(stored[:, :2][:, is_long])
        ):
            raise unplaceable("it is one pixel wide, and nothing gives the size of that pixel")
        steps = np.where(is_long, steps, stored[:, :2])
    for coord, plane, step in zip(given, planes, steps):
        columns, rows = np.indices(plane.shape, sparse=True)
        error = abs(plane - plane[0, 0] - step[0] * columns - step[1] * rows).max()
        pixel = math.hypot(*step)
        rounding = np.finfo(coord.dtype).eps * abs(plane).max() if coord.dtype.kind == "f" else 0
        if not (error <= min(_UNEVEN * pixel + rounding, pixel / 4) and pixel):
            raise unplaceable(f"it needs an even grid, and {coord.name!r} is uneven", "Regrid it")
    matrix = np.c_[steps, first - steps.sum(axis=1) / 2]  # From the first centre to its corner.
    margin = 1e-6 * abs(steps).max() / np.array([*sizes, 1])
    return stored if stored is not None and (abs(stored - matrix) <= margin).all() else matrix


def _check_against(
    geographic: Pair, matrix: Floats, crs: Any, dims: tuple[Any, Any], field: xr.DataArray
) -> None:
    """Longitudes and latitudes beside the grid's own coordinates must tell the same story."""
    import pyproj

    picks = {
        dim: np.unique(np.linspace(0, field.sizes[dim] - 1, _CHECKED).astype(int)) for dim in dims
    }
    pair = xr.broadcast(*(x.isel(picks, missing_dims="ignore") for x in geographic))
    if set(pair[0].dims) != set(dims):
        return
    lon, lat = (degrees(x.transpose(*dims)) for x in pair)
    is_given = (abs(lat) <= 90) & (abs(lon) <= 720)  # A satellite also sees space.
    rows, columns = np.meshgrid(*picks.values(), indexing="ij")
    expected = matrix @ [columns[is_given] + 0.5, rows[is_given] + 0.5, np.ones(is_given.sum())]
    misses = []
    # Nothing says on which datum they are.
    for datum in (4326, crs.source_crs if crs.is_geographic else crs.geodetic_crs):
        with suppress(pyproj.exceptions.ProjError), np.errstate(invalid="ignore"):
            to_grid = pyproj.Transformer.from_crs(datum, crs, always_xy=True)
            offsets = np.array(to_grid.transform(lon[is_given], lat[is_given])) - expected
            if crs.is_geographic:
                offsets[0] = (offsets[0] + 180) % 360 - 180
            pixels = np.nan_to_num(np.linalg.inv(matrix[:, :2]) @ offsets, nan=np.inf)
            misses.append(abs(pixels).max(initial=0))
    if misses and min(misses) > 0.5:
        raise unplaceable(
            f"its CRS puts pixels up to {min(misses):.3g} cells from where "
            f"{listing(x.name for x in geographic)} do",
            "Correct the grid mapping or the units, or drop those coordinates",
        )


def _north_up(found: Placement, field: xr.DataArray, mapping: dict[Any, Any]) -> Placement:
    """Turn a map as most programs expect it, unless it came from a raster that lay this way."""
    assert found.matrix is not None
    matrix, stored, reversed_dims = found.matrix.copy(), _stored_matrix(mapping), []
    is_rotated = matrix[0, 1] != 0 or matrix[1, 0] != 0
    for axis, (dim, wanted) in enumerate(zip(found.dims[::-1], (1, -1))):
        step = matrix[axis, axis]
        if (
            step * wanted < 0
            and not is_rotated
            and (stored is None or stored[axis, axis] * step < 0)
        ):
            matrix[axis, 2] += step * field.sizes[dim]
            matrix[axis, axis] = -step
            reversed_dims.append(dim)
    return found._replace(matrix=matrix, reversed_dims=tuple(reversed_dims))
