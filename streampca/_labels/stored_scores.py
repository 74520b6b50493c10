"""Scores and indices that have been through a file with no dims: a table, an image or an array."""

from collections.abc import Hashable, Sequence
from typing import Any

import pandas as pd
import xarray as xr

from streampca._labels.columns import MODE_HEADING
from streampca._labels.geography import BAND_NAME
from streampca._labels.text_labels import as_typed


def with_modes(array: xr.DataArray) -> xr.DataArray:
    """Columns or bands that are named mode_1 and so on become the dim `mode`."""
    for name in (name for name in ("feature", BAND_NAME) if name in array.coords):
        found = [MODE_HEADING.fullmatch(str(x)) for x in array[name].values.ravel()]
        if array[name].ndim == 1 and all(found):
            [dim], numbers = array[name].dims, [int(each[1]) for each in found if each]
            numbers = [number + (0 in numbers) for number in numbers]  # Those were positions.
            bare = array.drop_vars([x for x, coord in array.coords.items() if dim in coord.dims])
            return bare.rename({dim: "mode"}).assign_coords(mode=numbers).rename("scores")
    return array


def last_as_modes(array: xr.DataArray) -> xr.DataArray:
    """An npy file, or a column of vectors, has its modes in order along the last axis."""
    last = array.dims[-1]
    is_vectors = last == "feature" and str(array[last].values[0]).endswith("[0]")
    if "mode" in array.dims or not (is_vectors or str(last).startswith("dim_")):
        return array
    return array.drop_vars([last], errors="ignore").rename({last: "mode"}).rename("scores")


def on_dims(array: xr.DataArray, dims: Sequence[Hashable]) -> xr.DataArray:
    """If a table's rows are labelled by all of these dims, lay them out on those again."""
    row: Any = array.dims[0]
    if "row" in array.coords and "row" not in dims and "file" in array.coords:
        array = array.drop_vars(["row", "file"])
    if row in dims or not all(x in array.coords and array[x].dims == (row,) for x in dims):
        return array
    if len(dims) == 1:
        return array.swap_dims({row: dims[0]})
    stacked: Any = {row: list(dims)}
    orders = {dim: pd.unique(array[dim].values) for dim in dims}
    array = array.drop_vars([row, *map(as_typed, dims)], errors="ignore")
    array = array.set_index(stacked)
    return array.unstack(row).sel(orders).transpose(*dims, ...)
