"""Resolve `feature_weights` to one weight for each feature."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing, suggestion
from streampca._labels import geography
from streampca._labels.areas import (
    CELL_AREA,
    area_of,
    measure_name,
    require_known_units,
    why_not_coslat,
)
from streampca._labels.grid import Grid
from streampca._labels.inputs import Labelled, require_numbers
from streampca._labels.matching import positions
from streampca._labels.units import plain_units
from streampca._math.arrays import Floats


def feature_weights(given: Any, grid: Grid) -> Floats | None:
    if given is None:
        return None
    found = usable(compact(given, grid, None), grid)
    return spread(found, grid) / unit_of(given, found, grid, None)


def unit_of(given: Any, found: list[Floats] | None, grid: Grid, holder: Labelled | None) -> float:
    """Return what weights are divided by. Areas get a mean of 1, so results keep their units."""
    if isinstance(given, str) and given != "coslat" and _is_variable(given, grid, holder):
        given = _look_up(given, grid, holder)
    arrays = given.data_vars.values() if isinstance(given, xr.Dataset) else [given]
    measures = {measure_name(each.attrs) for each in grid.templates.values()} - {None}
    if found is None or not all(_is_area(each, measures) for each in arrays):
        return 1.0
    repeats = [x.size / weights.size for weights, x in zip(found, grid.templates.values())]
    total = sum(np.nansum(weights) * n for weights, n in zip(found, repeats))
    return float(total / sum(np.isfinite(weights).sum() * n for weights, n in zip(found, repeats)))


def _is_area(given: Any, measures: set[Any]) -> bool:
    if not isinstance(given, xr.DataArray):
        return isinstance(given, str) and given == "area"
    is_named = given.attrs.get("standard_name") == CELL_AREA or given.name in measures
    return is_named or plain_units(given.attrs.get("units")) in ("m2", "km2", "cm2")


def compact(given: Any, grid: Grid, holder: Labelled | None) -> list[Floats]:
    """Return weights that broadcast against each variable, and are not spread over it."""
    if isinstance(given, str) and given == "area" and not _is_variable(given, grid, holder):
        others = holder.data_vars if isinstance(holder, xr.Dataset) else {}
        others = {**others, **({} if holder is None else holder.coords)}
        return [_on(area_of(x, others), name, x) for name, x in grid.templates.items()]
    if isinstance(given, str) and given != "coslat":
        given = _look_up(given, grid, holder)
    if not isinstance(given, str | xr.DataArray | xr.Dataset) and np.shape(given) == (grid.size,):
        require_numbers(np.asarray(given).dtype, "feature_weights")
        if not hasattr(given, "to_xarray"):
            return grid.shaped(np.array(given, float))
        [dim] = next(iter(grid.templates.values())).dims[:1]
        given = given.rename_axis(dim).to_xarray()  # A pandas Series names its features.
    return [_on(given, *item) for item in grid.templates.items()]


def usable(found: list[Floats], grid: Grid) -> list[Floats]:
    """NaN is left for the pass to judge: it is right where the data has none."""
    for weights, (_, each, span) in zip(found, grid.spans()):
        for index in np.argwhere((weights < 0) | np.isinf(weights))[:1]:
            feature = span.start + int(np.ravel_multi_index(tuple(index), each.shape))
            raise LayoutError(
                f"feature_weights must be finite and not negative, and is {weights[*index]:.3g} "
                f'for {grid.describe(feature)}. Clip them at zero, as "coslat" does.'
            )
    if not any((weights > 0).any() for weights in found):
        raise LayoutError(
            "Every one of feature_weights is zero or NaN. Give some feature a weight."
        )
    return found


def spread(found: list[Floats], grid: Grid) -> Floats:
    shapes = (each.shape for each in grid.templates.values())
    return np.concatenate([x.ravel() for x in map(np.broadcast_to, found, shapes)])


def weight_warnings(given: Any, grid: Grid) -> list[str]:
    is_coslat = isinstance(given, str) and given == "coslat"
    reasons = dict.fromkeys(why_not_coslat(x) for x in grid.templates.values() if is_coslat)
    return [
        f'feature_weights="coslat" is not the area of these cells: {reason}. Pass "area" instead.'
        for reason in reasons
        if reason
    ]


def _is_variable(name: str, grid: Grid, holder: Labelled | None) -> bool:
    is_coord = any(name in each.coords for each in grid.templates.values())
    return is_coord or (isinstance(holder, xr.Dataset) and name in holder.data_vars)


def _look_up(name: str, grid: Grid, holder: Labelled | None) -> xr.DataArray:
    known = {key: c for each in grid.templates.values() for key, c in each.coords.items()}
    known |= dict(holder.data_vars) if isinstance(holder, xr.Dataset) else {}
    if name not in known:
        raise LayoutError(
            f'feature_weights={name!r} is not "coslat", "area" or a variable of the data, which '
            f"has {listing(known)}.{suggestion(name, ['coslat', 'area', *known])}"
        )
    return known[name]


def _on(given: Any, name: Hashable, field: xr.DataArray) -> Floats:
    if isinstance(given, str):
        given = _coslat(latitude(field))
    elif isinstance(given, xr.Dataset):
        if name not in given.data_vars:
            raise LayoutError(
                f"feature_weights has {listing(given.data_vars)} but not {name!r}. Give weights "
                "for each variable under its own name."
            )
        given = given[name]
    elif not isinstance(given, xr.DataArray):
        array = np.asarray(given)
        if array.ndim != field.ndim or any(
            a not in (1, b) for a, b in zip(array.shape, field.shape)
        ):
            raise LayoutError(
                f"feature_weights has shape {array.shape}, and the features have {field.shape} "
                f"on {listing(field.dims)}. Give that shape, or a DataArray."
            )
        given = xr.DataArray(np.broadcast_to(given, field.shape, subok=True), dims=field.dims)
    require_numbers(given.dtype, "feature_weights")
    given = given.squeeze([d for d in given.dims if d not in field.dims and given.sizes[d] == 1])
    if stray := [dim for dim in given.dims if dim not in field.dims]:
        raise LayoutError(
            f"feature_weights varies along {listing(stray)}, but the feature dims are "
            f"{listing(field.dims)}. Rename it, or give a Dataset with weights for each variable."
        )
    aligned = given.variable.isel(positions(given, field, "feature_weights and the data differ"))
    return aligned.set_dims(field.dims).values.astype(float)


def latitude(field: xr.DataArray) -> xr.DataArray:
    found = geography.latitudes(field)
    if len(found) == 1:
        return found[0]
    problem = (
        f"several: {listing(c.name for c in found)}"
        if found
        else f"none in {listing(field.coords)}"
    )
    raise LayoutError(
        f'feature_weights="coslat" needs one latitude among the features, and finds {problem}. '
        "Pass the weights as an array, such as np.cos(np.deg2rad(data.y))."
    )


def _coslat(latitude: xr.DataArray) -> xr.DataArray:
    degrees = geography.degrees(latitude)
    require_known_units(latitude)
    if (np.abs(degrees) > 90.001).any():
        raise LayoutError(
            f"{latitude.name!r} reaches {np.nanmax(np.abs(degrees)):.6g}, so is not a latitude "
            "in degrees. Pass the weights as an array."
        )
    return latitude.copy(data=np.where(np.abs(degrees) >= 90, 0, np.cos(np.deg2rad(degrees))))
