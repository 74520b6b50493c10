"""Dates of any calendar as plain numbers."""

import datetime
from typing import Any

import cftime
import numpy as np
import pandas as pd
from numpy.typing import NDArray

_GREGORIAN = ("standard", "gregorian", "proleptic_gregorian")
MICROSECONDS_PER_DAY = 86_400_000_000


def calendar_of(values: NDArray[Any]) -> str | None:
    """Return the calendar of dates, "duration" for time spans, and None for anything else."""
    if values.dtype.kind in "Mm":
        return "standard" if values.dtype.kind == "M" else "duration"
    if are_boxed_dates(values):
        return "standard"
    if values.dtype == object and values.size and isinstance(values.flat[0], cftime.datetime):
        calendar = values.flat[0].calendar
        return "standard" if calendar in _GREGORIAN else calendar
    return None


def label_values(labels: Any) -> NDArray[Any]:
    """Return a coordinate's values. For an index with a time zone, xarray's own are integers."""
    if isinstance(labels.dtype, pd.DatetimeTZDtype):
        variable = getattr(labels, "variable", labels).to_base_variable()
        return (
            np.asarray(variable.to_index(), object) if variable.ndim else np.array(variable.item())
        )
    return np.asarray(labels.values)


def are_boxed_dates(values: NDArray[Any]) -> bool:
    """NumPy has no type for dates with a zone, for periods, or for Python's own."""
    kinds = datetime.date | pd.Period
    return values.dtype == object and values.size > 0 and isinstance(values.flat[0], kinds)


def unboxed(values: NDArray[Any], *, local: bool = False) -> NDArray[Any]:
    """Return such dates as datetime64: in UTC or by their own clock, and periods at their start."""
    if not are_boxed_dates(values):
        return values
    index = pd.Index(values.ravel().tolist())
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    has_zone = local and getattr(index, "tz", None) is not None
    index = index if has_zone else pd.to_datetime(index, utc=True)
    return index.tz_localize(None).to_numpy().reshape(values.shape)


def microseconds(values: NDArray[Any]) -> NDArray[np.int64]:
    """Count dates from 1970 in their own calendar."""
    values = unboxed(values)
    if values.dtype == object:
        counted = cftime.date2num(values.ravel(), "microseconds since 1970-01-01")
        return np.asarray(counted, np.int64).reshape(values.shape)
    return values.astype(f"{values.dtype.kind}8[us]").astype(np.int64)


def are_dates(values: NDArray[Any]) -> bool:
    return calendar_of(values) not in (None, "duration")


def year_share(dates: NDArray[Any]) -> NDArray[np.float64]:
    """Return how much of its own year has elapsed at each date."""
    if (dates := unboxed(dates, local=True)).dtype != object:
        years = dates.astype("M8[Y]")
        start, stop = microseconds(years), microseconds(years + np.timedelta64(1, "Y"))
    else:
        years, index = np.unique_inverse([date.year for date in dates.flat])
        like = {"calendar": dates.flat[0].calendar, "has_year_zero": dates.flat[0].has_year_zero}
        start, stop = (
            microseconds(np.array([cftime.datetime(y, 1, 1, **like) for y in each.tolist()]))[index]
            for each in (years, years + 1)
        )
    elapsed = microseconds(dates).ravel() - start.ravel()
    return (elapsed / (stop - start).ravel()).reshape(dates.shape)
