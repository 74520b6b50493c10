"""Find the samples of one dataset that lie some steps of time before those of another."""

from typing import Any

import cftime
import numpy as np
import pandas as pd

from streampca._errors import LayoutError
from streampca._labels.pairing import Side, period_numbers
from streampca._labels.times import calendar_of, label_values, microseconds
from streampca._math.arrays import Floats, Ints

_SHORTEST_MONTH = 27 * 864e8  # In microseconds, less a margin.


class Lagging:
    """It goes by the clock and not by position, so a break in time is never stepped over."""

    def __init__(
        self, ours: Side, whole: Side, theirs: Side, match: str | None, paired: Ints
    ) -> None:
        """A step is the commonest of `whole`, which our samples were selected from. `paired`
        holds their position for each of ours, at no lag.
        """
        assert whole.time is not None
        dim, name = whole.time
        if name is None and len(paired) < whole.holder.sizes[dim]:
            raise LayoutError(f"lags need labels along {dim!r}, to see what is left out. Add them.")
        calendar = _calendar(whole)
        period = "month" if match != "year" and _is_monthly(whole) else match
        self._times = _clock(ours, period, calendar)
        has_clock = name and theirs.time and theirs.time[1] and _calendar(theirs) == calendar
        if match or has_clock:
            clock = _clock(theirs, period, calendar)
        else:  # They were paired by other labels, or by position.
            clock = np.full(theirs.holder.sizes[dim], np.nan)
            clock[paired] = self._times
        known = np.flatnonzero(np.isfinite(clock))
        self._known = known[np.argsort(clock[known])]
        self._clock = pd.Index(clock[self._known])
        steps, counts = np.unique_counts(np.diff(np.unique(_clock(whole, period, calendar))))
        if not len(steps) or not self._clock.is_unique:
            raise LayoutError(
                f"lags need one sample in each {period or 'step of time'}, and {theirs.name} has "
                "several. Average them, or keep one of each."
            )
        self._step = steps[counts.argmax()]

    def positions(self, lag: int) -> Ints:
        """Return their position that is `lag` steps before each of our samples, or -1."""
        wanted = pd.Index(self._times - lag * self._step)
        near = self._clock.get_indexer(wanted, "nearest", tolerance=self._step / 100)
        return np.where(near < 0, -1, self._known[near])


def _calendar(side: Side) -> str | None:
    name = (side.time or (None, None))[1]
    return None if name is None else calendar_of(label_values(side.holder[name]))


def _is_monthly(side: Side) -> bool:
    """Whether the dates are whole months apart, so that equal steps are not equal times."""
    if _calendar(side) in (None, "duration"):
        return False
    months, times = np.sort(period_numbers(side, "month")), np.sort(_clock(side, None, None))
    if len(months) < 2 or not np.diff(months).all():
        return False
    lengths = np.diff(times) / np.diff(months)
    return bool(lengths.min() > _SHORTEST_MONTH and lengths.max() < 1.2 * _SHORTEST_MONTH)


def _clock(side: Side, period: str | None, calendar: str | None) -> Floats:
    """Return times that advance evenly. Days are those of `calendar`, and NaN if it lacks them."""
    assert side.time is not None
    dim, name = side.time
    if name is None:
        return np.arange(side.holder.sizes[dim], dtype=float)
    if period is None:
        values = label_values(side.holder[name])
        return (microseconds(values) if calendar_of(values) else values).astype(float)
    numbers = period_numbers(side, period)
    if period != "day":
        return numbers
    is_dated = np.isfinite(numbers)
    months, which = np.unique_inverse(np.where(is_dated, numbers // 31, 12).astype(int))
    calendar = "proleptic_gregorian" if calendar == "standard" else calendar
    firsts, nexts = (
        np.array([_first_day(month, calendar) for month in each.tolist()])[which]
        for each in (months, months + 1)
    )
    days = firsts + numbers % 31
    return np.where(days < nexts, days, np.nan)


def _first_day(month: int, calendar: Any) -> int:
    return cftime.datetime(month // 12, month % 12 + 1, 1, calendar=calendar).toordinal()
