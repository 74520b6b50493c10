"""Find the feature that lies nearest to some labels."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.conditions import in_degrees, meets
from streampca._labels.geography import degrees, is_angle_in_radians, is_cyclic, latitudes
from streampca._labels.grid import Grid


def distances(grid: Grid, labels: Mapping[str, Any]) -> tuple[Hashable, xr.Variable]:
    """Return a variable, and how far each of its features lies: infinitely, at other levels."""
    labels = dict(labels)
    wanted = labels.pop("variable", None) if grid.is_dataset else None
    names = [name for name in grid.templates if wanted in (None, name)]
    names = [
        x for x in names if set(labels) <= {*grid.templates[x].coords, *grid.templates[x].dims}
    ]
    if not names:
        known = {name: None for x in grid.templates.values() for name in (*x.dims, *x.coords)}
        variables = f", in the variables {listing(grid.templates)}" if grid.is_dataset else ""
        raise LayoutError(
            f"orient finds no {'variable' if wanted is None else repr(wanted)} with "
            f"{listing(labels)}. The features have {listing(known)}{variables}."
        )
    field = grid.templates[names[0]]
    fixed = {dim for name in labels for dim in field[name].dims}
    if free := [dim for dim in field.dims if dim not in fixed and field.sizes[dim] > 1]:
        raise LayoutError(f"orient needs one feature. Say where along {listing(free)} too.")
    for name in [name for name in labels if is_angle_in_radians(field, field[name])]:
        converted = in_degrees(field[name], list(labels.values()), f"orient {name}")
        field = field.assign_coords({name: converted.variable})
    for name, label in labels.items():
        if field[name].dtype.kind in "fiu":
            _require_near(field[name], _number(field[name], label))
    distance = xr.Variable((), 0.0)
    north = [x for x in latitudes(field) if x.name in labels]
    east = [field[name] for name in labels if is_cyclic(field[name])]
    if north and east:
        lat, lon = (xr.Variable(x.dims, np.deg2rad(degrees(x))) for x in (north[0], east[0]))
        y, x = (np.deg2rad(_number(c, labels.pop(str(c.name)))) for c in (north[0], east[0]))
        distance = 1 - np.sin(lat) * np.sin(y) - np.cos(lat) * np.cos(y) * np.cos(lon - x)
        if lat.dims == lon.dims:
            _require_among(distance, lat, lon)
    for name, label in labels.items():
        coord = field[name]
        if coord.dtype.kind in "fiu":
            apart = coord.variable.to_base_variable() - _number(coord, label)
            apart = abs((apart + 180) % 360 - 180 if is_cyclic(coord) else apart)
            distance = distance + (
                apart.where(apart == apart.min()) * 0 if north and east else apart**2
            )
        else:
            is_it = meets(coord, label, f"orient {name}", wraps=False, may_lack=False)
            distance = distance + xr.where(is_it, 0, np.nan)
    return names[0], distance.fillna(np.inf).set_dims(dict(field.sizes))


def _require_near(coord: xr.DataArray, label: float) -> None:
    """Refuse a label that lies beyond a coordinate's ends by more than the largest step."""
    values, is_round = coord.values.astype(float).ravel(), is_cyclic(coord)
    values = np.unique(
        values[np.isfinite(values)] % 360 if is_round else values[np.isfinite(values)]
    )
    steps, apart = np.diff(values), abs(values - label)
    if is_round:  # The largest step of all is the part of the circle that the grid leaves out.
        steps = np.sort(np.append(steps, 360 - np.ptp(values)))[:-1]
        apart = abs((apart + 180) % 360 - 180)
    if not apart.min() <= max(steps.max(initial=0), 1e-4 * abs(label)):
        raise LayoutError(
            f"orient {coord.name}={label:g} lies off the grid, where {coord.name!r} runs from "
            f"{float(coord.min()):g} to {float(coord.max()):g}. Name a place that was fitted."
        )


def _require_among(distance: xr.Variable, lat: xr.Variable, lon: xr.Variable) -> None:
    """On a mesh or a curved grid, a place may lie within both ranges and far from every cell."""
    y, x, apart = (each.transpose(*lat.dims).values.ravel() for each in (lat, lon, distance))
    i = int(np.nanargmin(apart))
    others = 1 - np.sin(y) * np.sin(y[i]) - np.cos(y) * np.cos(y[i]) * np.cos(x - x[i])
    neighbours = np.sort(others[others > 1e-14])[:8]
    if len(neighbours) and apart[i] > 4 * neighbours[-1]:  # These go as the square of a distance.
        away = np.rad2deg(np.arccos(1 - apart[i]))
        raise LayoutError(
            f"orient names a place {away:.3g}° off the grid. Name one that was fitted."
        )


def _number(coord: xr.DataArray, label: Any) -> float:
    try:
        return float(label)
    except (TypeError, ValueError):
        raise LayoutError(f"orient needs a number for {coord.name!r}, not {label!r}.") from None
