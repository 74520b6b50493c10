"""Resolve `feature_weights` to one weight for each feature."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing, suggestion
from streampca._labels.grid import Grid
from streampca._labels.inputs import Labelled, require_numbers
from streampca._labels.matching import positions
from streampca._math.arrays import Floats

_NORTH = {"degrees_north", "degree_north", "degrees_n", "degree_n", "degreesn", "degreen"}
_USUAL_NAMES = {"lat", "lats", "latitude", "nav_lat", "xlat", "ylat", "tlat", "ulat", "geolat"}
_USUAL_NAMES |= {"lat_rho", "latcell", "clat", "yt_ocean", "grid_yt", "lat_0", "hlat"}


def feature_weights(given: Any, grid: Grid, holder: Labelled | None) -> Floats | None:
    """Return the weights. NaN is left for the pass to judge: it is right where data has none."""
    if given is None:
        return None
    if isinstance(given, str) and given != "coslat":
        given = _look_up(given, grid, holder)
    if not isinstance(given, str | xr.DataArray | xr.Dataset) and np.shape(given) == (grid.size,):
        require_numbers(np.asarray(given).dtype, "feature_weights")
        if hasattr(given, "to_xarray"):  # A pandas Series names its features.
            [dim] = next(iter(grid.templates.values())).dims[:1]
            return feature_weights(given.rename_axis(dim).to_xarray(), grid, holder)
        weights = np.array(given, float)
    else:
        fields = grid.templates.items()
        each = (np.broadcast_to(_on(given, name, field), field.shape) for name, field in fields)
        weights = np.concatenate([values.ravel() for values in each])
    if (bad := (weights < 0) | np.isinf(weights)).any():
        first = int(bad.argmax())
        raise LayoutError(
            f"feature_weights must be finite and not negative, and is {weights[first]:.3g} for "
            f'{grid.describe(first)}. Clip them at zero, as "coslat" does.'
        )
    if not (weights > 0).any():
        raise LayoutError(
            "Every one of feature_weights is zero or NaN. Give some feature a weight."
        )
    return weights


def compact_weights(given: Any, grid: Grid, holder: Labelled) -> list[Floats] | None:
    """Return weights that broadcast against each variable, and are not spread over it."""
    if given is None:
        return None
    given = _look_up(given, grid, holder) if isinstance(given, str) and given != "coslat" else given
    found = [_on(given, *item) for item in grid.templates.items()]
    is_bad = any(((weights < 0) | np.isinf(weights)).any() for weights in found)
    if is_bad or not any((weights > 0).any() for weights in found):
        raise LayoutError(
            "feature_weights must be finite and not negative, and some must be above zero. Clip "
            'them at zero, as "coslat" does.'
        )
    return found


def _look_up(name: str, grid: Grid, holder: Labelled | None) -> xr.DataArray:
    known = {key: c for each in grid.templates.values() for key, c in each.coords.items()}
    known |= dict(holder.data_vars) if isinstance(holder, xr.Dataset) else {}
    if name not in known:
        raise LayoutError(
            f'feature_weights={name!r} is neither "coslat" nor a variable of the data, which has '
            f"{listing(known)}.{suggestion(name, ['coslat', *known])}"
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


def latitudes(field: xr.DataArray) -> list[xr.DataArray]:
    """Return the coordinates that CF metadata, or else their names, mark as latitude."""
    coords = [coord for coord in field.coords.values() if coord.dtype.kind in "fiu"]
    declared = [
        coord
        for coord in coords
        if coord.attrs.get("standard_name") == "latitude"
        or str(coord.attrs.get("units")).lower() in _NORTH
    ]
    return declared or [coord for coord in coords if str(coord.name).lower() in _USUAL_NAMES]


def latitude(field: xr.DataArray) -> xr.DataArray:
    found = latitudes(field)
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
    degrees = latitude.values.astype(float)
    if str(latitude.attrs.get("units")).lower().startswith("rad"):
        degrees = np.rad2deg(degrees)
    if (np.abs(degrees) > 90.001).any():
        raise LayoutError(
            f"{latitude.name!r} reaches {np.nanmax(np.abs(degrees)):.6g}, so is not a latitude "
            "in degrees. Pass the weights as an array."
        )
    return latitude.copy(data=np.where(np.abs(degrees) >= 90, 0, np.cos(np.deg2rad(degrees))))
