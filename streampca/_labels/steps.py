"""The order of samples in time, for methods that pair each with a later one."""

import math
from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.inputs import Labelled
from streampca._labels.lookup import date_names, look_up
from streampca._labels.table import Dims
from streampca._labels.times import are_dates, calendar_of, label_values, microseconds
from streampca._math.arrays import Ints, Mask
from streampca._math.surrogates import FEWEST_IN_A_SEASON, Circle

_BETWEEN_MEMBERS = 4  # Empty places, so that one's end is no neighbour of another's start.
_MONTH = 30.44 * 864e8  # In microseconds.
_MOST_PLACES = 16  # For each sample. Longer breaks in time are shortened.


class Runs(NamedTuple):
    """Samples by member and then by time. Those of one run follow each other step by step."""

    rows: Ints
    run: Ints

    @classmethod
    def of(cls, shape: tuple[int, ...], axis: int, steps: Ints, has_values: Mask) -> "Runs":
        rows = np.moveaxis(np.arange(has_values.size).reshape(shape), axis, -1).reshape(
            -1, shape[axis]
        )
        clock = steps + (steps.max(initial=0) + 2) * np.arange(len(rows))[:, None]
        rows, clock = rows[has_values[rows]], clock[has_values[rows]]
        return cls(rows, np.cumsum(np.diff(clock, prepend=clock[:1]) != 1))

    def windows(self, lags: list[int]) -> list[Ints]:
        """Return the rows at each lag, of every window that lies within one run."""
        span = max(lags)
        starts = np.flatnonzero(self.run[span:] == self.run[: max(len(self.run) - span, 0)])
        return [self.rows[starts + lag] for lag in lags]

    def each(self) -> list[Ints]:
        return np.split(self.rows, np.flatnonzero(np.diff(self.run)) + 1)


def names_time(dim: Hashable) -> bool:
    return str(dim).lower().startswith(("time", "year"))


def time_coord(holder: Labelled, dims: Dims) -> tuple[Hashable, str | None] | None:
    """Return the sample dim that is time, and the coordinate that labels it, if any does."""
    for name in (name for name in date_names(holder, dims) if holder[name].ndim == 1):
        return holder[name].dims[0], name
    named = [dim for dim in dims if names_time(dim)] or dims
    if len(named) != 1:
        return None
    is_labelled = named[0] in holder.coords and holder[named[0]].dtype.kind in "fium"
    return named[0], str(named[0]) if is_labelled else None


def step_numbers(holder: Labelled, name: str | None, size: int) -> Ints | None:
    """Count the commonest step from the first sample. None if time goes back, or stands still."""
    if name is None or size < 2:
        return np.arange(size)
    values = label_values(holder[name])
    times = microseconds(values) if calendar_of(values) else values
    times = (times - times[0]).astype(float) if values.dtype.kind != "u" else times.astype(float)
    if are_dates(values):
        year, month = (look_up(f"{name}.{part}", holder, "").values for part in ("year", "month"))
        is_monthly = (np.diff(months := 12.0 * year + month) > 0).all() and np.diff(
            times
        ).min() > 27 * 864e8
        times = months if is_monthly and np.ptp(np.diff(times)) > 0 else times
    if not ((gaps := np.diff(times)) > 0).all():
        return None
    counts = gaps / np.median(gaps)
    return np.append(0, np.where(abs(counts - 1) < 0.01, 1, np.ceil(counts) + 1).cumsum()).astype(
        int
    )


def even_time(holder: Labelled, dims: Dims, method: str) -> Hashable:
    """Return the dim of time, once it is known to advance in equal steps."""
    if (found := time_coord(holder, dims)) is None:
        raise LayoutError(f"{method} cannot tell which of {listing(dims)} is time. Name it 'time'.")
    dim, name = found
    steps = step_numbers(holder, name, holder.sizes[dim])
    if steps is None:
        raise LayoutError(
            f"{method} needs {name!r} to increase, and it does not. Sort it, with sortby."
        )
    for i in np.flatnonzero(np.diff(steps) != 1)[:1]:
        a, b = label_values(holder[name])[i : i + 2]
        raise LayoutError(
            f"{method} needs even steps, and {name!r} jumps from {a} to {b}. For a season, give "
            "the whole series with select; for lost steps, reindex to even ones, which are NaN."
        )
    return dim


def circle_of(holder: Labelled, dims: Dims, alike: Collection[Hashable] = ()) -> Circle:
    """Place the samples by member and then by time; or, with no time, row by row.

    Those that differ only along the dims `alike` share a place.
    """
    dim, name = time_coord(holder, dims) or (None, None)
    is_image = dim is None
    dim = dims[-1] if is_image else dim
    others = [each for each in dims if each != dim and each not in alike]
    shape = [holder.sizes[each] for each in others]
    members = xr.Variable(others, np.arange(count := math.prod(shape)).reshape(shape))
    along = _places_in_time(holder, dim, name)
    length = int(along.max()) + 1 + _BETWEEN_MEMBERS * (count > 1)
    places = _in_rows(members * length + xr.Variable([dim], along), holder, dims)
    return Circle(places, count * length, count * length if is_image else length)


def seasons_of(holder: Labelled, dims: Dims, group: Ints | None) -> Ints | None:
    """Return each sample's group, if it has one; or else its month, in a record of many years."""
    dim, name = time_coord(holder, dims) or (None, None)
    if group is not None or name is None or not are_dates(label_values(holder[name])):
        return group
    year, month = (look_up(f"{name}.{part}", holder, "").values for part in ("year", "month"))
    if len(np.unique(year)) < FEWEST_IN_A_SEASON or not np.isfinite(month).all():
        return None
    return _in_rows(xr.Variable([dim], month.astype("i1")), holder, dims)


def _in_rows(values: xr.Variable, holder: Labelled, dims: Dims) -> Ints:
    return values.set_dims({dim: holder.sizes[dim] for dim in dims}).values.ravel()


def _places_in_time(holder: Labelled, dim: Hashable, name: str | None) -> Ints:
    if name is None or holder.sizes[dim] < 2:
        return np.arange(holder.sizes[dim])
    values = label_values(holder[name])
    times = (microseconds(values) if calendar_of(values) else values).astype(float)
    is_time = calendar_of(values) or names_time(name)
    order = np.argsort(times, kind="stable")
    gaps = np.diff(times[order])
    # Numbers that are out of order, such as ids, say nothing of which samples are neighbours.
    if not (np.isfinite(gaps).all() and gaps.any() and (is_time or (np.diff(times) > 0).all())):
        return np.arange(len(times))
    step = np.quantile(gaps[gaps > 0], 0.1, method="lower")
    if are_dates(values) and abs(step / _MONTH - 1) < 0.1:
        step = _MONTH  # February is a poor measure of a break.
    steps = np.rint(gaps / step).clip(1)
    while steps.sum() > _MOST_PLACES * len(times):
        steps = steps.clip(1, steps.max() // 2)
    places = np.zeros(len(times), int)
    places[order[1:]] = steps.cumsum()
    return places
