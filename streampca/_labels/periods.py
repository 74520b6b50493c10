"""Means that are stamped at the end of their period, as CESM stamps January on 1 February.

The stamps stay as they are. Months, seasons and ranges of dates go by a coordinate of midpoints.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError
from streampca._labels.times import MICROSECONDS_PER_DAY, are_dates, microseconds

_SUFFIX = "_midpoint"
Labelled = xr.DataArray | xr.Dataset


def midpoint_of(name: object) -> str:
    return f"{name}{_SUFFIX}"


def midpoint_names(holder: Labelled) -> list[str]:
    return [midpoint_of(name) for name in holder.coords if midpoint_of(name) in holder.coords]


def are_of_periods(attributes: Iterable[Mapping[Any, Any]]) -> bool:
    """Snapshots belong to their stamp, whatever bounds they share with a file's means."""
    methods = (str(attrs.get("cell_methods", "")) for attrs in attributes)
    return not all(re.search(r"time\w*: point", text) for text in methods)


def midpoints(name: object, stamps: xr.Variable, bounds: xr.Variable) -> dict[str, xr.Variable]:
    """Return that coordinate, or none unless the stamps end periods of a day or more."""
    if bounds.shape != (*stamps.shape, 2) or not (stamps.size and are_dates(bounds.values)):
        return {}
    start, end = bounds.values[..., 0], bounds.values[..., 1]
    is_long = np.median(microseconds(end) - microseconds(start)) >= MICROSECONDS_PER_DAY
    if not (is_long and np.array_equal(microseconds(end), microseconds(stamps.values))):
        return {}
    return {midpoint_of(name): xr.Variable(stamps.dims, start + (end - start) / 2)}


def with_midpoints(dataset: xr.Dataset) -> xr.Dataset:
    found: dict[str, xr.Variable] = {}
    for name, bounds in _bounded_dates(dataset).items():
        if bounds in dataset.variables:
            others = (x.attrs for key, x in dataset.data_vars.items() if key != bounds)
            if are_of_periods(others):
                found |= midpoints(name, dataset[name].variable, dataset[bounds].variable)
    return dataset.assign_coords(found) if found else dataset


def refuse_lost_bounds(field: xr.DataArray) -> None:
    """A DataArray from xarray has left its bounds behind, but its file still shows them."""
    source = field.encoding.get("source")
    if not (source and are_of_periods([field.attrs]) and Path(source).is_file()):
        return
    for name, bounds in _bounded_dates(field).items():
        found = {}
        with suppress(OSError, KeyError, ValueError), xr.open_dataset(source) as file:
            found = midpoints(name, file[name].variable, file[bounds].variable)
        if found:
            raise LayoutError(
                f"By its bounds {bounds!r}, {name!r} marks the end of each period, so January's "
                "mean would count as February's. Open the file with open_data, or pass a Dataset "
                "that holds those bounds too."
            )


def refuse_stamps_between_months(holder: Labelled, label: str) -> None:
    """Like the fitted data, these may end the months that they stand for."""
    name = label.partition(".")[0]
    if name not in holder.coords or not are_dates(holder[name].values):
        return
    if bool(((holder[name].dt.day == 1) & (holder[name].dt.hour == 0)).all()):
        raise LayoutError(
            f"The fitted data was stamped at the end of each period, and no bounds show that "
            f"{name!r} is too. Open files that have bounds with open_data, or add the coordinate "
            f"{midpoint_of(name)!r}, with a date inside each period."
        )


def _bounded_dates(holder: Labelled) -> dict[Any, str]:
    """Return the name of the bounds of each coordinate of dates that has no midpoints yet."""
    return {
        name: bounds
        for name, coord in holder.coords.items()
        if (bounds := (coord.attrs | coord.encoding).get("bounds"))
        and midpoint_of(name) not in holder.coords
        and coord.dtype.kind in "MO"
        and are_dates(coord.values)
    }
