"""A base period must be there: the mean of a part of it is another baseline."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import numpy as np

from streampca._errors import LayoutError
from streampca._labels.inputs import Labelled
from streampca._labels.lookup import look_up
from streampca._labels.times import are_dates, label_values
from streampca._options import condition_text


def require_covered(holder: Labelled, conditions: Mapping[str, Any]) -> None:
    """Refuse years that are asked for, and that data at its own pace would have had."""
    for name, condition in conditions.items():
        years = _years(holder, name)
        ends = [condition.start, condition.stop] if isinstance(condition, slice) else condition
        is_open = isinstance(condition, slice) and any(end is None for end in ends)
        if years is None or is_open:  # An open range asks for whatever there is.
            continue
        asked = [_year(each) for each in np.ravel(np.array(ends, object))]
        if not isinstance(condition, slice):
            is_covered = bool(np.isin(asked, years).all())
        else:
            first, last = min(asked), max(asked)
            inside = years[(years >= first) & (years <= last)]
            pace = np.median(np.diff(years)) if len(years) > 1 else 1
            is_covered = np.diff([first - 1, *inside, last + 1]).max() <= pace
        if not is_covered:
            raise LayoutError(
                f"base_period asks for {name}={condition_text(condition):.80}, and the data "
                f"lacks some of those years: it has {len(years):,}, from {years[0]} to "
                f"{years[-1]}. Add the data, or give the years that it has."
            )


def _years(holder: Labelled, name: str) -> Any:
    """Return the distinct years of a coordinate that holds dates or years, or else None."""
    if name in holder.coords and are_dates(label_values(holder[name])):
        name = f"{name}.year"
    elif not name.lower().endswith("year") or name.lower().endswith("ofyear"):
        return None
    values = look_up(name, holder, "base_period").values
    return (
        np.unique(values[np.isfinite(values)]).astype(int) if values.dtype.kind in "fiu" else None
    )


def _year(date: Any) -> int:
    return int("".join(takewhile(str.isdecimal, str(date)))[:4] or 0)
