"""Find the value that an option gives to each sample."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import LayoutError, listing, suggestion
from streampca._labels.inputs import Labelled
from streampca._labels.periods import midpoint_names, midpoint_of
from streampca._labels.table import Dims
from streampca._labels.text_labels import AMBIGUITY
from streampca._labels.times import are_boxed_dates, are_dates, calendar_of, label_values, unboxed
from streampca._math.arrays import spans
from streampca._options import parts_of

_PIECE = 1 << 18  # Samples labelled at a time. Dates take many temporaries of 8 bytes a sample.


def date_names(holder: Labelled, dims: Dims) -> list[str]:
    """Return the coordinates that date the samples: their indexes, if any of those do."""
    found = [
        str(name)
        for name, coord in holder.coords.items()
        if set(coord.dims) <= set(dims)
        and name not in midpoint_names(holder)
        and coord.dtype.kind in "MO"
        and are_dates(label_values(coord))
    ]
    varying = [name for name in found if holder[name].ndim]
    return [name for name in found if name in dims] or varying or found


def period(holder: Labelled, dims: Dims) -> list[str] | None:
    """Return the first and last date, as text that sorts as they do."""
    for name in date_names(holder, dims)[:1]:
        dates = unboxed(label_values(holder[name]), local=True).ravel()
        runs = (dates[span] for span in spans(len(dates), _PIECE))
        known = (run[~pd.isna(run)] for run in runs)
        if ends := [end for run in known if len(run) for end in (run.min(), run.max())]:
            texts = (str(each).replace("T", " ") for each in (min(ends), max(ends)))
            return [text[:16].removesuffix(" 00:00") for text in texts]
    return None


def pieces(given: Any, holder: Labelled, dims: Dims, option: str) -> Iterator[NDArray[Any]]:
    """Yield the labels in runs along the first dim, or once if they do not vary along it."""
    size = holder.sizes[dims[0]] if dims else 1
    if not (isinstance(given, str) and size > _PIECE):
        yield per_sample(given, holder, dims, option)
        return
    for span in spans(size, _PIECE):
        yield (labels := per_sample(given, holder.isel({dims[0]: span}), dims, option))
        if len(labels) == 1:
            return


def converted(
    convert: Callable[[Any], NDArray[Any]], given: Any, holder: Labelled, dims: Dims, option: str
) -> NDArray[Any]:
    each = map(convert, pieces(given, holder, dims, option))
    first = next(each)
    if not dims or len(first) in (1, holder.sizes[dims[0]]):
        return first
    whole, done = np.resize(first, (holder.sizes[dims[0]], *first.shape[1:])), len(first)
    for piece in each:
        whole[done : (done := done + len(piece))] = piece
    return whole


def on_samples(labels: Any, dims: Dims, option: str) -> xr.DataArray:
    if isinstance(labels, xr.DataArray):
        return labels
    if np.ndim(labels) != len(dims):
        raise LayoutError(f"{option} needs one value for each sample, on {listing(dims)}.")
    return xr.DataArray(np.asarray(labels), dims=dims)


def per_sample(given: Any, holder: Labelled, dims: Dims, option: str) -> NDArray[Any]:
    given = look_up(given, holder, option) if isinstance(given, str) else given
    labels = on_samples(given, dims, option)
    if stray := [dim for dim in labels.dims if dim not in dims]:
        raise LayoutError(
            f"{option} varies along {listing(stray)}, but may vary only along the sample dims, "
            f"{listing(dims)}."
        )
    try:
        xr.align(labels, holder, join="exact", copy=False)
    except ValueError:
        raise LayoutError(
            f"{option} is not labelled like the data's samples, or their number is unknown. Give "
            f"one label for each, with the same coordinates along {listing(labels.dims)}."
        ) from None
    values = xr.Variable(labels.dims, label_values(labels)).set_dims(dims).values
    if (absent := pd.isna(values)).any() or (values.dtype.kind == "f" and np.isinf(values).any()):
        raise LayoutError(
            f"{option} is missing or infinite for {max(absent.sum(), 1):,} samples. Label them, "
            "or leave them out."
        )
    return values


def _joined(coords: list[xr.DataArray]) -> xr.DataArray:
    """Return labels such as "r1,12", or None where any part is missing."""
    codes, texts = xr.Variable((), 0), np.array([""], object)
    for coord in coords:
        member, labels = pd.factorize(label_values(coord).ravel())
        own = xr.Variable(coord.dims, member.reshape(coord.shape))
        both = codes * len(labels) + own
        is_known = ((codes >= 0) & (own >= 0)).transpose(*both.dims).values
        found, inverse = np.unique(both.values[is_known], return_inverse=True)
        texts = np.array(
            [f"{texts[i // len(labels)]},{labels[i % len(labels)]}" for i in found], object
        )
        codes = both.copy(data=np.full(both.shape, -1))
        codes.values[is_known] = inverse
    joined = np.array([*(each[1:] for each in texts), None], object)
    return xr.DataArray(joined[codes.values], dims=codes.dims)


def look_up(name: str, holder: Labelled, option: str) -> xr.DataArray:
    known = list(holder.variables if isinstance(holder, xr.Dataset) else holder.coords)
    if "," in name and name not in known:
        return _joined([look_up(each, holder, option) for each in parts_of(name)])
    base, _, part = name.partition(".")
    if name not in known and base not in known:
        raise LayoutError(
            f"{option}={name!r} needs the coordinate {base!r}, and the data has {listing(known)}."
            f"{suggestion(base, known) or ' Add it with assign_coords.'}"
        )
    if base in known and (ambiguity := holder[base].attrs.get(AMBIGUITY)):
        raise LayoutError(ambiguity)
    if base in known and (midpoints := midpoint_of(base)) in known:
        found = look_up(f"{midpoints}.{part}" if part else midpoints, holder, option)
        return found if part else found.rename(base)
    try:
        if name not in known and are_boxed_dates(dates := label_values(holder[base])):
            local = xr.DataArray(unboxed(dates, local=True), dims=holder[base].dims)
            return getattr(local.dt, part)
        return holder[name]
    except (KeyError, AttributeError, TypeError):
        if calendar_of(holder[base].values) is None:
            raise LayoutError(
                f"{option}={name!r} needs dates, and {base!r} holds {holder[base].dtype} values. "
                "Decode them, or give an array of labels."
            ) from None
        raise LayoutError(
            f"Dates have no part {part!r}. Use month, season, dayofyear, hour or year."
        ) from None
