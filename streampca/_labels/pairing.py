"""Pair the samples of two datasets: by label, by the period that they lie in, or at a lag."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import cftime
import numpy as np
import pandas as pd

from streampca._errors import LayoutError, listing
from streampca._labels.inputs import Labelled
from streampca._labels.lookup import look_up
from streampca._labels.steps import time_coord
from streampca._labels.table import Dims
from streampca._labels.times import are_dates, calendar_of, label_values
from streampca._math.arrays import Floats, Ints
from streampca._options import checked, choice

PERIODS = ("day", "month", "year")


class Side(NamedTuple):
    """The samples of one dataset."""

    holder: Labelled
    dims: Dims
    name: str  # For messages, such as "the index".

    @property
    def time(self) -> tuple[Hashable, str | None] | None:
        return time_coord(self.holder, self.dims)


class Places(NamedTuple):
    """Where our samples along one dim lie in the other dataset."""

    dim: Hashable  # Its name there.
    positions: Ints  # -1 for those that it lacks.


def checked_match(match: Any) -> str | None:
    return None if match is None else checked("match", choice(*PERIODS), match)


def paired(
    ours: Side, theirs: Side, match: str | None, *, may_be_more: bool = False
) -> dict[Hashable, Places]:
    """Find our samples among theirs, along each of our dims. Only `match` lets any be lacking."""
    found = {}
    if match:
        dim, other = (_dated(side, match)[0] for side in (ours, theirs))
        found[dim] = Places(other, _by_period(ours, theirs, match))
    for dim in (dim for dim in ours.dims if dim not in found):
        found[dim] = Places(dim, _by_label(ours, theirs, dim, may_be_more))
    return found


def has_more(ours: Side, theirs: Side, match: str | None) -> bool:
    """Whether we have samples that they lack. Both have the same dims, and have been paired."""
    for dim in ours.dims:
        a, b = ours.holder.indexes.get(dim), theirs.holder.indexes.get(dim)
        if match and dim == _dated(ours, match)[0]:
            a, b = (pd.Index(period_numbers(side, match)) for side in (ours, theirs))
        if a is not None and b is not None and not a.isin(b).all():
            return True
    return False


def _by_label(ours: Side, theirs: Side, dim: Hashable, may_be_more: bool) -> Ints:
    subject, sizes = theirs.name.capitalize(), [x.holder.sizes.get(dim) for x in (ours, theirs)]
    if dim not in theirs.dims:
        raise LayoutError(
            f"{subject} lacks the sample dim {dim!r}; it has {listing(theirs.dims)}. Rename "
            f"one{_advice(ours, theirs, dim)}."
        )
    a, b = ours.holder.indexes.get(dim), theirs.holder.indexes.get(dim)
    if a is None or b is None:
        if a is not b or sizes[0] != sizes[1]:
            raise LayoutError(
                f"{subject} cannot be matched along {dim!r}: one side has no labels, and they "
                f"have {sizes[0]:,} and {sizes[1]:,} samples. Label both."
            )
        return np.arange(ours.holder.sizes[dim])
    if a.equals(b):
        return np.arange(len(a))
    if not (a.is_unique and b.is_unique):
        raise LayoutError(f"{subject} cannot be matched: {dim!r} repeats labels, in another order.")
    if _are_comparable(a, b):
        lacking, more = a[~a.isin(b)], b[~b.isin(a)]
    else:
        lacking, more = a, b
    if len(lacking) or (len(more) and not may_be_more):
        verb, odd = ("lacks", lacking) if len(lacking) else ("alone has", more)
        raise LayoutError(
            f"{subject} {verb} {dim} = {listing(map(str, odd), 3)}. Select the samples that both "
            f"have{_advice(ours, theirs, dim)}."
        )
    return b.get_indexer(a)


def _are_comparable(a: pd.Index, b: pd.Index) -> bool:
    """Dates of two calendars are not, nor are periods and dates."""
    if isinstance(a, pd.PeriodIndex) != isinstance(b, pd.PeriodIndex):
        return False
    calendars = {x[0].calendar for x in (a, b) if len(x) and isinstance(x[0], cftime.datetime)}
    return len(calendars) < 2 and calendar_of(a.to_numpy()) == calendar_of(b.to_numpy())


def _advice(ours: Side, theirs: Side, dim: Hashable) -> str:
    """Name the period that pairs the most samples; of equals, the shortest."""
    counts = {}
    for period in PERIODS if (ours.time or [None])[0] == dim else ():
        try:
            counts[period] = np.count_nonzero(_by_period(ours, theirs, period) >= 0)
        except LayoutError:
            continue
    if not counts:
        return ""
    best = max(counts, key=counts.__getitem__)
    return f', or pass match="{best}" to pair the {counts[best]:,} that share a {best}'


def _by_period(ours: Side, theirs: Side, period: str) -> Ints:
    numbers = [period_numbers(side, period) for side in (ours, theirs)]
    shared = np.intersect1d(numbers[0], numbers[1])
    if not len(shared):
        spans = (f"{_text(np.nanmin(x), period)} to {_text(np.nanmax(x), period)}" for x in numbers)
        raise LayoutError(
            f"No {period} has a sample of both {ours.name} ({next(spans)}) and {theirs.name} "
            f"({next(spans)}). Use data that overlap, or match by a longer period."
        )
    for side, own in zip((ours, theirs), numbers):
        values, counts = np.unique_counts(own[np.isin(own, shared)])
        if counts.max() > 1:
            raise LayoutError(
                f'match="{period}" needs one sample in each {period}, and {side.name} has '
                f"{counts.max():,} in {_text(values[counts.argmax()], period)}. Average them "
                "first, as with resample, or select one of each, or match by a shorter period."
            )
    known = np.flatnonzero(np.isin(numbers[1], shared))
    found = pd.Index(numbers[1][known]).get_indexer(pd.Index(numbers[0]))
    return np.where(found < 0, -1, known[found])


def _dated(side: Side, period: str) -> tuple[Hashable, str]:
    """Return the dim of time and its labels, which may be the years' own numbers."""
    dim, name = side.time or (None, None)
    if name is not None and side.holder[name].size:
        values = label_values(side.holder[name])
        is_year = period == "year" and values.dtype.kind in "iu"
        if is_year or are_dates(values):
            return dim, name
    raise LayoutError(
        f'match="{period}" needs dates, and {side.name} has none along {listing(side.dims)}. '
        "Decode them, or give both the same labels."
    )


def period_numbers(side: Side, period: str) -> Floats:
    """Number each sample's year, month or day alike in all calendars. Months have 31 days."""
    name = _dated(side, period)[1]
    if not are_dates(values := label_values(side.holder[name])):
        return values.astype(float)

    def part(unit: str) -> Floats:
        return look_up(f"{name}.{unit}", side.holder, "match").values.astype(float)

    if period == "year":
        return part("year")
    months = 12 * part("year") + part("month") - 1
    return months if period == "month" else 31 * months + part("day") - 1


def _text(number: float, period: str) -> str:
    if period == "year":
        return f"{number:.0f}"
    if period == "month":
        return f"{number // 12:.0f}-{number % 12 + 1:02.0f}"
    return f"{_text(number // 31, 'month')}-{number % 31 + 1:02.0f}"
