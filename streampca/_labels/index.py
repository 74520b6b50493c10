"""The index of a regression: its series at the field's samples, at each lag."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, MissingDataError, listing
from streampca._labels import doubts
from streampca._labels.inputs import require_numbers
from streampca._labels.lagging import Lagging
from streampca._labels.lookup import date_names
from streampca._labels.pairing import Side, has_more, paired
from streampca._labels.steps import time_coord
from streampca._labels.stored_scores import on_dims, with_modes
from streampca._labels.table import Table
from streampca._math.fills import SMALLEST_FILL


class Index:
    """Its columns are its series at the first lag, then at the next."""

    def __init__(self, given: Any, whole: Table, lags: list[int] | None, match: str | None) -> None:
        """`whole` is the field before any selection."""
        array = _as_array(given, whole)
        require_numbers(array.dtype, "The index")
        if not array.size:
            raise LayoutError(f"The index is empty: its sizes are {dict(array.sizes)}. Check it.")
        self._lags, self._match, self._time = lags or [0], match, _time_of(whole)
        if match and self._time not in array.dims:
            array = _with_time_as(array, self._time)
        # One index serves all members, so it may lack every dim but time.
        self.dims = tuple(
            dim for dim in whole.sample_dims if dim in array.dims or self._time in (None, dim)
        )
        others = [dim for dim in array.dims if dim not in self.dims]
        is_paired = set(self.dims) <= set(array.dims)  # If not, pairing will say so.
        if is_paired and (shared := [dim for dim in others if dim in whole.holder.dims]):
            raise LayoutError(f"The index shares the feature dim {listing(shared)}. Rename it.")
        if lags is not None:
            _require_time(self._time, array, whole)
        self._array, self._others, self._whole = array.compute(), others, self._field(whole)
        self._side = Side(self._array, self.dims if is_paired else array.dims, "the index")
        if (abs(self._array.values.astype(float)) >= SMALLEST_FILL).any():
            raise MissingDataError("The index holds infinity or a fill value. Replace it with NaN.")
        self.units = str(array.attrs.get("units", "unit of the index"))
        self.coords: dict[str, Any] = {} if lags is None else {"lag": np.array(lags)}
        self.coords |= {str(dim): array[dim].values for dim in others}
        self.shape = tuple(map(len, self.coords.values()))

    @property
    def n_columns(self) -> int:
        return math.prod(self.shape)

    def at(self, table: Table) -> xr.Variable:
        """Return (*dims, column) values at a table's samples; NaN where the index has none."""
        ours, theirs = self._field(table), self._side
        places = paired(ours, theirs, self._match, may_be_more=True)
        columns = []
        if any(self._lags):
            lagging = Lagging(ours, self._whole, theirs, self._match, places[self._time].positions)
        for lag in self._lags:
            positions = {dim: each.positions for dim, each in places.items()}
            if lag:
                positions[self._time] = lagging.positions(lag)
            values = self._array.variable.isel(positions).astype(float)
            for dim, found in positions.items():
                values = values.where(xr.Variable([dim], found >= 0))
            values = values.transpose(*self.dims, *self._others)
            columns.append(values.values.reshape(*values.shape[: len(self.dims)], -1))
        return xr.Variable((*self.dims, "column of the index"), np.concatenate(columns, axis=-1))

    def has_more(self) -> bool:
        """Whether it has samples that the field lacks. Those that `select` left out are no news."""
        return has_more(self._side, self._whole, self._match)

    def describe(self, column: int) -> str:
        numbers = np.unravel_index(column, self.shape)
        labels = [f"{dim}={values[i]}" for (dim, values), i in zip(self.coords.items(), numbers)]
        return f"the index at {', '.join(labels)}" if labels else "the index"

    def _field(self, table: Table) -> Side:
        return Side(table.holder, self.dims, "the field")


def _time_of(table: Table) -> Hashable | None:
    return (time_coord(table.holder, table.sample_dims) or [None])[0]


def _as_array(index: Any, table: Table) -> xr.DataArray:
    if isinstance(index, xr.Dataset):
        return index.to_dataarray("series")
    dims, time = table.sample_dims, _time_of(table)
    if isinstance(index, xr.DataArray):
        return _of_table(index, table) if index.dims[1:] == ("feature",) else index
    if isinstance(index, pd.Series | pd.DataFrame) and time is not None:
        array = xr.DataArray(index, dims=(time, "series")[: index.ndim])
        has_labels = time in table.holder.indexes or not isinstance(index.index, pd.RangeIndex)
        return array if has_labels else array.drop_vars([time])
    if np.ndim(index) == 1 and time is not None:
        return xr.DataArray(index, dims=[time])
    return xr.DataArray(index, dims=(*dims, "series")[: np.ndim(index)])


def _of_table(index: xr.DataArray, table: Table) -> xr.DataArray:
    """Its columns are series, and its dates may have any heading."""
    doubts.refuse(index)
    dims, time = table.sample_dims, _time_of(table)
    index = on_dims(with_modes(index), dims)
    if "feature" in index.dims and "feature" in table.holder.dims:
        index = index.rename(feature="series")
    row, dates = index.dims[0], date_names(index, index.dims[:1])
    if row in dims or time is None:
        return index
    return (
        on_dims(index, dates[:1]).rename({dates[0]: time}) if dates else index.rename({row: time})
    )


def _with_time_as(array: xr.DataArray, name: Hashable | None) -> xr.DataArray:
    found = time_coord(array, array.dims)
    if found is None or name is None:
        return array
    if name in array.coords and array[name].dims == found[:1]:
        return array.swap_dims({found[0]: name})
    return array.drop_vars([name], errors="ignore").rename({found[0]: name})


def _require_time(time: Hashable | None, index: xr.DataArray, table: Table) -> None:
    if time is None:
        raise LayoutError(
            f"lags cannot tell which of {listing(table.sample_dims)} is time. Name it 'time'."
        )
    if "lag" in (*index.dims, *table.holder.dims, *table.holder.coords):
        raise LayoutError("lags add the dim 'lag', and the data has one of that name. Rename it.")
