"""What the baseline depends on: a group label and a time for each sample."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import LayoutError, listing, suggestion
from streampca._labels.inputs import Labelled
from streampca._labels.table import Dims, Table
from streampca._labels.times import MICROSECONDS_PER_DAY, calendar_of, microseconds
from streampca._math.arrays import spans
from streampca._math.slab import Samples

_PIECE = 1 << 18  # Samples labelled at a time. Dates take many temporaries of 8 bytes a sample.


@dataclass(frozen=True)
class Design:
    """How to find each sample's labels, in the fitted data or in new data."""

    groupby: str | None = None
    groups: NDArray[Any] | None = None  # Sorted.
    detrend: str | None = None
    calendar: str | None = None

    @classmethod
    def of(cls, table: Table, groupby: Any, detrend: str | None) -> "tuple[Design, Samples]":
        holder, dims = table.holder, table.sample_dims
        name = groups = calendar = None
        if groupby is not None:
            name = groupby if isinstance(groupby, str) else _name_of(groupby, holder, dims)
            found = [pd.unique(x.ravel()) for x in _pieces(groupby, holder, dims, "groupby")]
            groups = pd.factorize(np.concatenate(found), sort=True)[1]
        if detrend is not None:
            calendar = calendar_of(next(_pieces(detrend, holder, dims, "detrend")))
        design = cls(name, groups, detrend, calendar)
        return design, design.samples(holder, dims, groupby)

    @property
    def n_groups(self) -> int:
        return 1 if self.groups is None else max(len(self.groups), 1)

    def samples(self, holder: Labelled, dims: Dims, groupby: Any = None) -> Samples:
        """Return group numbers and times, each with `dims` at full length or length one."""
        group = time = None
        if self.groups is not None:
            given = self.groupby if groupby is None else groupby
            group = _converted(self._group, given, holder, dims, "groupby")
        elif groupby is not None:
            raise LayoutError("The model was fitted with no groups, so takes no groupby.")
        if self.detrend is not None:
            time = _converted(self._time, self.detrend, holder, dims, "detrend")[..., None]
        return Samples(group, time)

    def label_coords(self, holder: Labelled, dims: Dims, samples: Samples) -> dict[str, Any]:
        """Return what scores must carry, beside the sample coordinates, to be inverted."""
        names = [name.partition(".")[0] for name in (self.groupby, self.detrend) if name]
        variables = holder.data_vars if isinstance(holder, xr.Dataset) else {}
        coords: dict[str, Any] = {
            name: holder[name].variable for name in names if name in variables
        }
        if self.groupby and "." not in self.groupby:
            assert self.groups is not None and samples.group is not None
            used = xr.Variable(dims, np.asarray(self.groups[samples.group], self.groups.dtype))
            sizes = holder.sizes
            coords[self.groupby] = used.squeeze([d for d in dims if used.sizes[d] != sizes[d]])
        return coords

    def _group(self, labels: NDArray[Any]) -> NDArray[Any]:
        assert self.groups is not None
        group = pd.Index(self.groups).get_indexer(pd.Index(labels.ravel())).reshape(labels.shape)
        if (group < 0).any():
            raise LayoutError(
                f"The model never saw {self.groupby} = "
                f"{listing(pd.unique(labels[group < 0]).tolist())}, so has no mean for it. It "
                f"knows {listing(self.groups.tolist())}. Leave those samples out, or fit on "
                "them too."
            )
        return group.astype(np.min_scalar_type(-self.n_groups))

    def _time(self, values: NDArray[Any]) -> NDArray[np.float64]:
        calendar = calendar_of(values)
        if calendar is None and values.dtype.kind not in "fiu":
            raise LayoutError(
                f"detrend needs dates or numbers, and {self.detrend!r} holds neither."
            )
        if calendar != self.calendar and values.size:
            raise LayoutError(
                f"{self.detrend!r} was fitted as {self.calendar or 'plain numbers'} and is now "
                f"{calendar or 'plain numbers'}. Convert it, as with convert_calendar."
            )
        return microseconds(values) / MICROSECONDS_PER_DAY if calendar else values.astype(float)


def _name_of(groupby: Any, holder: Labelled, dims: Dims) -> str:
    """Recognise data.time.dt.month as "time.month", which new data can supply by itself."""
    name = getattr(groupby, "name", None)
    if not isinstance(name, str) or "." in name or name == "mode":
        return "group"
    for dim in dims:
        try:
            if holder[f"{dim}.{name}"].variable.equals(groupby.variable):
                return f"{dim}.{name}"
        except (KeyError, AttributeError, TypeError):
            continue
    is_taken = name in holder.coords and not np.array_equal(holder[name], groupby)
    return "group" if is_taken else name


def _pieces(given: Any, holder: Labelled, dims: Dims, option: str) -> Iterator[NDArray[Any]]:
    """Yield the labels in runs along the first dim, or once if they do not vary along it."""
    size = holder.sizes[dims[0]]
    if not (isinstance(given, str) and size > _PIECE):
        yield _per_sample(given, holder, dims, option)
        return
    for span in spans(size, _PIECE):
        yield (labels := _per_sample(given, holder.isel({dims[0]: span}), dims, option))
        if len(labels) == 1:
            return


def _converted(
    convert: Callable[[Any], NDArray[Any]], given: Any, holder: Labelled, dims: Dims, option: str
) -> NDArray[Any]:
    pieces = map(convert, _pieces(given, holder, dims, option))
    first = next(pieces)
    if len(first) in (1, holder.sizes[dims[0]]):
        return first
    whole, done = np.resize(first, (holder.sizes[dims[0]], *first.shape[1:])), len(first)
    for piece in pieces:
        whole[done : (done := done + len(piece))] = piece
    return whole


def _per_sample(given: Any, holder: Labelled, dims: Dims, option: str) -> NDArray[Any]:
    labels = _look_up(given, holder, option) if isinstance(given, str) else given
    if not isinstance(labels, xr.DataArray):
        if np.ndim(labels) != len(dims):
            raise LayoutError(f"{option} needs one label for each sample, on {listing(dims)}.")
        labels = xr.DataArray(np.asarray(labels), dims=dims)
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
    values = labels.variable.set_dims(dims).values
    if (absent := pd.isna(values)).any() or (values.dtype.kind == "f" and np.isinf(values).any()):
        raise LayoutError(
            f"{option} is missing or infinite for {max(absent.sum(), 1):,} samples. Label them, "
            "or leave them out."
        )
    return values


def _look_up(name: str, holder: Labelled, option: str) -> xr.DataArray:
    known = list(holder.variables if isinstance(holder, xr.Dataset) else holder.coords)
    base, _, part = name.partition(".")
    if name not in known and base not in known:
        raise LayoutError(
            f"{option}={name!r} needs the coordinate {base!r}, and the data has {listing(known)}."
            f"{suggestion(base, known) or ' Add it with assign_coords.'}"
        )
    try:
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
