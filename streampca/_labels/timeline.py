"""The even steps along which samples follow each other, in one trajectory or in many."""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from streampca._errors import LayoutError
from streampca._labels.inputs import as_chunked, as_labelled
from streampca._labels.steps import even_time, time_coord
from streampca._labels.table import Table, coords_on
from streampca._labels.times import MICROSECONDS_PER_DAY, calendar_of, label_values, microseconds
from streampca._math.arrays import Ints
from streampca._matrix.vouching import vouched

TRAJECTORY = "trajectory"


class Timeline(NamedTuple):
    dim: Hashable
    step: float
    unit: str
    starts: Ints  # The places along the dim at which another trajectory begins.

    @classmethod
    def of(cls, table: Table, method: str) -> "Timeline":
        holder, dims = table.holder, table.sample_dims
        table.require_counted()
        if time_coord(holder, dims) is None:
            is_nameless = table.is_bare or all(str(dim).startswith("dim_") for dim in dims)
            named = [dim for dim in dims if str(dim).lower().startswith(("frame", "step"))]
            dims = tuple(named) or (dims[-1:] if is_nameless else dims)
        dim, name = time_coord(holder, dims) or (even_time(holder, dims, method), None)
        # Rows that only their files label have nothing to show that one file goes on from another.
        labels = [TRAJECTORY, *(["file"] if "row" in holder.coords and name is None else [])]
        changes = np.zeros(holder.sizes[dim] - 1, bool)
        for label in (holder[x] for x in labels if x in holder.coords and x != dim):
            changes |= label.dims == (dim,) and label.values[1:] != label.values[:-1]
        starts = np.flatnonzero(changes) + 1
        if name is None:
            return cls(dim, 1.0, "step", starts)
        steps = []
        for start, stop in pairwise([0, *starts, holder.sizes[dim]]):
            part = holder[name][start:stop]
            even_time(part, (dim,), method)
            ends = label_values(part)[[0, -1]]
            ends = microseconds(ends) / MICROSECONDS_PER_DAY if calendar_of(ends) else ends
            steps += [(float(ends[1]) - float(ends[0])) / (len(part) - 1)] if len(part) > 1 else []
        if steps and max(steps) > 1.01 * min(steps):
            raise LayoutError(
                f"{method} needs even steps, and those of the trajectories range from "
                f"{min(steps):g} to {max(steps):g}. Thin them to one step."
            )
        unit = str(holder[name].attrs.get("units", f"unit of {name}")).partition(" since ")[0]
        unit = "day" if calendar_of(label_values(holder[name])) else unit
        return cls(dim, steps[0] if steps else 1.0, unit, starts)

    def steps(self, positions: Ints) -> Ints:
        """Number some places so that only those which follow each other differ by one."""
        return positions + self.starts.searchsorted(positions, "right")

    def described(self) -> dict[str, Any]:
        return {"time_unit": self.unit, "trajectories": len(self.starts) and len(self.starts) + 1}


def as_trajectories(data: Any) -> Any:
    """Join a list of arrays of the same features along their first dim. Leave any other data."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    if not (is_list and all(getattr(each, "ndim", 0) > 1 for each in data)):
        return data
    if len({getattr(each, "name", None) for each in data if isinstance(each, xr.DataArray)}) > 1:
        return data  # They are variables.
    parts: list[Any] = [as_labelled(each)[0] for each in data]
    first, lengths = parts[0], [len(each) for each in parts]
    dim, features = first.dims[0], coords_on(first, first.dims[1:])
    for number, each in enumerate(parts):
        is_alike = each.dims == first.dims and each.shape[1:] == first.shape[1:]
        if not (is_alike and coords_on(each, first.dims[1:]).equals(features)):
            raise LayoutError(
                f"Trajectory {number} has other features than the first. Give each as "
                "(time, *features), with the same labels."
            )
    coords = {**features.coords, TRAJECTORY: (dim, np.arange(len(parts)).repeat(lengths))}
    if all(dim in each.coords for each in parts):
        coords[dim] = xr.Variable.concat([each[dim].variable for each in parts], dim)
    values = da.concatenate([vouched(as_chunked(each)) for each in parts])
    return xr.DataArray(values, coords, first.dims, first.name, first.attrs)
