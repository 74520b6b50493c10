"""Which entries of a coordinate meet a condition: a label, a list, or an inclusive range."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import LayoutError, listing
from streampca._labels.geography import degrees, is_cyclic
from streampca._labels.times import are_dates, label_values, unboxed
from streampca._math.arrays import Mask
from streampca._options import condition_text, switch


class NothingSelected(LayoutError):
    """A condition matches no entry along some dims."""

    dims: tuple[Any, ...] = ()


def meets(
    coord: xr.DataArray, condition: Any, subject: str, *, wraps: bool, may_lack: bool
) -> xr.Variable:
    """Labels may be text from a shell. A range of months `wraps` from December to January."""
    values = label_values(coord).ravel()
    subject = f"{subject}={condition_text(condition):.80}"
    labels = condition if isinstance(condition, list) else [condition]
    absent: list[Any] = []
    try:
        if isinstance(condition, slice):
            mask = _in_range(coord, values, condition, wraps)
        else:
            mask, absent = _among(coord, values, labels)
    except (ValueError, TypeError, KeyError) as error:
        raise LayoutError(
            f"{subject} does not suit {coord.name!r}, which {_extent(values)}: {error}."
        ) from None
    if not mask.any() or (absent and not may_lack):
        what = f"finds no {listing(absent, 4)}" if mask.any() else "matches nothing"
        nothing = NothingSelected(f"{subject} {what}: {coord.name!r} {_extent(values)}.")
        nothing.dims = coord.dims
        raise nothing
    return xr.Variable(coord.dims, mask.reshape(coord.shape))


def in_degrees(coord: xr.DataArray, condition: Any, subject: str) -> xr.DataArray:
    """Return a coordinate of radians in degrees, unless the condition could be in either."""
    given = [condition.start, condition.stop] if isinstance(condition, slice) else condition
    try:
        sizes = [abs(float(x)) for x in np.ravel(np.array(given, object)) if x is not None]
    except (TypeError, ValueError):
        sizes = []  # `meets` says what is wrong.
    if 0 < max(sizes, default=0) <= (2 * np.pi if abs(coord).max() > 1.6 else np.pi / 2) + 0.01:
        raise LayoutError(
            f"{subject}={condition_text(condition):.80} could be in degrees or in radians, which "
            f"{coord.name!r} is in. Places are given in degrees: for so small a number, convert "
            "the coordinate to degrees first."
        )
    converted = coord.copy(data=degrees(coord))
    converted.attrs["units"] = "degrees"
    return converted


def eastward(coord: xr.DataArray, span: slice) -> NDArray[Any]:
    """Return longitudes, moved by whole turns to follow the start of a range."""
    start, stop = _numbers(span)
    start -= 360 * (stop < start)
    turns = np.floor((coord.values - start + 1e-4) / 360)
    return (coord.values - 360 * turns).astype(np.result_type(coord.dtype, np.int16))


def is_arc(coord: xr.DataArray, condition: Any) -> bool:
    is_closed = isinstance(condition, slice) and None not in (condition.start, condition.stop)
    return is_closed and is_cyclic(coord)


def _in_range(coord: xr.DataArray, values: NDArray[Any], span: slice, wraps: bool) -> Mask:
    if values.dtype.kind in "Mm" or are_dates(values):
        return _at_times(values, slice(*(_time(end, values) for end in (span.start, span.stop))))
    if values.dtype.kind not in "fiu":  # Names have only the order that they are stored in.
        if all(end is None or str(end).isdecimal() for end in (span.start, span.stop)):
            member, names = pd.factorize(values)
            numbers = pd.to_numeric(pd.Index(names).astype(str), errors="coerce")
            if 2 * numbers.notna().sum() > len(names):  # But for numbers, as of chromosomes.
                start, stop = _numbers(span)
                return np.append((numbers >= start) & (numbers <= stop), False)[member]
        ends = (None if end is None else str(end) for end in (span.start, span.stop))
        mask = np.zeros(len(values), bool)
        mask[pd.Index(values).astype(str).slice_indexer(*ends)] = True
        return mask
    start, stop = _numbers(span)
    if is_arc(coord, span):
        return eastward(coord, span).ravel() <= stop + 1e-4
    if wraps and stop < start:
        return (values >= start) | (values <= stop)
    slack = _rounding(values)
    return (values >= min(start, stop) - slack) & (values <= max(start, stop) + slack)


def _among(coord: xr.DataArray, values: NDArray[Any], labels: list[Any]) -> tuple[Mask, list[Any]]:
    """Return the entries that have any of the labels, and the labels that none has."""
    if values.dtype.kind in "Mm" or are_dates(values):
        masks = [_at_times(values, slice(*[_time(label, values)] * 2)) for label in labels]
        return np.any(masks, axis=0), [x for x, mask in zip(labels, masks) if not mask.any()]
    if values.dtype.kind in "fiu":
        known, wanted = values.astype(float), np.array([float(label) for label in labels])
        known, wanted = (known % 360, wanted % 360) if is_cyclic(coord) else (known, wanted)
        slack = _rounding(values) + 1e-4 * is_cyclic(coord)
        return _is_near(known, wanted, slack), _absent(labels, _is_near(wanted, known, slack))
    if pd.api.types.infer_dtype(values) == "boolean":
        labels = [switch(label) for label in labels]
    known, wanted = pd.Index(values).astype(str), pd.Index(map(str, labels))
    return known.isin(wanted), _absent(labels, wanted.isin(known))


def _absent(labels: list[Any], is_found: Mask) -> list[Any]:
    return [label for label, found in zip(labels, is_found) if not found]


def _is_near(values: NDArray[Any], others: NDArray[Any], slack: float) -> Mask:
    others = np.sort(others)
    return others.searchsorted(values - slack) < others.searchsorted(values + slack, "right")


def _rounding(values: NDArray[Any]) -> float:
    """38.1 should find its float32, or its sum of steps, though never a neighbour."""
    if values.dtype.kind != "f":
        return 0
    distinct = np.unique(values[np.isfinite(values)]).astype(float)
    return min(2e-7 * abs(distinct).max(initial=0), 0.05 * np.diff(distinct).min(initial=np.inf))


def _numbers(span: slice) -> tuple[float, float]:
    start = -np.inf if span.start is None else float(span.start)
    return start, np.inf if span.stop is None else float(span.stop)


def _time(label: Any, values: NDArray[Any]) -> Any:
    if label is not None and values.dtype.kind == "m":
        return pd.Timedelta(label)
    return str(label) if isinstance(label, int) else label


def _at_times(values: NDArray[Any], span: slice) -> Mask:
    """pandas and cftime take "1981" for the whole of that year."""
    member, times = pd.factorize(values := unboxed(values, local=True), sort=True)
    index = xr.CFTimeIndex(times) if values.dtype == object else pd.Index(times)
    kept = np.zeros(len(times) + 1, bool)  # The last is for NaT.
    kept[:-1][index.slice_indexer(span.start, span.stop)] = True
    return kept[member]


def _extent(values: NDArray[Any]) -> str:
    distinct = pd.Index(values).dropna().unique()
    if len(distinct) <= 12 or (values.dtype.kind in "OUST" and not are_dates(values)):
        return f"holds {listing(map(str, distinct.tolist()))}"
    return f"runs from {distinct.min()} to {distinct.max()}"
