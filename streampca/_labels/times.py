"""Dates of any calendar as plain numbers."""

from typing import Any

import cftime
import numpy as np
from numpy.typing import NDArray

_GREGORIAN = ("standard", "gregorian", "proleptic_gregorian")
MICROSECONDS_PER_DAY = 86_400_000_000


def calendar_of(values: NDArray[Any]) -> str | None:
    """Return the calendar of dates, "duration" for time spans, and None for anything else."""
    if values.dtype.kind in "Mm":
        return "standard" if values.dtype.kind == "M" else "duration"
    if values.dtype == object and values.size and isinstance(values.flat[0], cftime.datetime):
        calendar = values.flat[0].calendar
        return "standard" if calendar in _GREGORIAN else calendar
    return None


def microseconds(values: NDArray[Any]) -> NDArray[np.int64]:
    """Count dates from 1970 in their own calendar."""
    if values.dtype == object:
        counted = cftime.date2num(values.ravel(), "microseconds since 1970-01-01")
        return np.asarray(counted, np.int64).reshape(values.shape)
    return values.astype(f"{values.dtype.kind}8[us]").astype(np.int64)
