"""What the baseline depends on: a group and some covariates for each sample."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import LayoutError, listing
from streampca._labels.inputs import Labelled
from streampca._labels.lookup import converted, date_names, look_up, per_sample, pieces
from streampca._labels.table import Dims, Table
from streampca._labels.times import (
    MICROSECONDS_PER_DAY,
    are_dates,
    calendar_of,
    microseconds,
    year_share,
)
from streampca._math.arrays import Floats
from streampca._math.regression import Regression
from streampca._math.slab import Samples
from streampca._options import FitOptions, parts_of

_TIMES = " × "


@dataclass(frozen=True)
class Design:
    """How to find each sample's labels, in the fitted data or in new data."""

    groupby: str | None = None
    groups: NDArray[Any] | None = None  # Sorted.
    detrend: str | None = None
    calendar: str | None = None
    time_unit: str | None = None  # Of the trend.
    harmonics: int = 0
    dates: str | None = None  # The coordinate that gives the harmonics their phase.
    covariates: tuple[str, ...] = ()

    @classmethod
    def of(cls, table: Table, options: FitOptions, groupby: Any) -> "Design":
        holder, dims, detrend, trend_by = table.holder, table.sample_dims, options.detrend, []
        if detrend is not None and detrend not in holder.coords:
            detrend, *trend_by = parts_of(detrend)
        name = groups = calendar = unit = None
        if groupby is not None:
            name = groupby if isinstance(groupby, str) else _name_of(groupby, holder, dims)
            found = [pd.unique(x.ravel()) for x in pieces(groupby, holder, dims, "groupby")]
            groups = pd.factorize(np.concatenate(found), sort=True)[1]
        if detrend is not None:
            calendar = calendar_of(next(pieces(detrend, holder, dims, "detrend")))
            unit = "day" if calendar else look_up(detrend, holder, "detrend").attrs.get("units")
        dates = _dates(table, options) if options.harmonics else None
        covariates = tuple(map(str, options.covariates or ()))
        if not set(trend_by) <= set(parts_of(name or "")):
            raise LayoutError(
                f"A trend for each {listing(trend_by)} needs a mean for each. Add it to groupby."
            )
        covariates += tuple(f"{detrend}{_TIMES}{each}" for each in trend_groups(table, options)[1:])
        unit = str(unit).partition(" since ")[0] if unit else None
        return cls(name, groups, detrend, calendar, unit, options.harmonics or 0, dates, covariates)

    @property
    def n_groups(self) -> int:
        return 1 if self.groups is None else max(len(self.groups), 1)

    @property
    def terms(self) -> list[str]:
        """The name of each covariate, the trend's first."""
        waves = [f"{f} {j + 1}" for j in range(self.harmonics) for f in ("cos", "sin")]
        return [*filter(None, [self.detrend]), *waves, *self.covariates]

    @property
    def label_names(self) -> list[str]:
        """What new samples must carry."""
        names = filter(None, [*parts_of(self.groupby or ""), self.detrend, self.dates])
        return [*names, *(name for name in self.covariates if name not in self.own_trends)]

    @property
    def own_trends(self) -> list[str]:
        """The covariates by which a group's trend differs from the first group's."""
        return [name for name in self.covariates if name.startswith(f"{self.detrend}{_TIMES}")]

    def trend_units(self, units: Any) -> str:
        return f"{units or 1} per {self.time_unit or f'unit of {self.detrend}'}"

    def samples(self, holder: Labelled, dims: Dims, groupby: Any = None) -> Samples:
        """Return groups and covariates, each with `dims` at full length or length one."""
        group, columns = None, []
        if self.groups is not None:
            given = self.groupby if groupby is None else groupby
            group = converted(self._group, given, holder, dims, "groupby")
        elif groupby is not None:
            raise LayoutError("The model was fitted with no groups, so takes no groupby.")
        if self.detrend is not None:
            columns.append(converted(self._time, self.detrend, holder, dims, "detrend")[..., None])
        if self.dates is not None:
            columns.append(converted(self._waves, self.dates, holder, dims, "harmonics"))
        for name in self.covariates:
            if name in self.own_trends:
                by, _, label = name.partition(_TIMES)[2].partition("=")
                is_in = per_sample(by, holder, dims, "detrend").astype(str) == label
                columns.append(columns[0] * is_in[..., None])
                continue
            numbers = partial(_numbers, name)
            columns.append(converted(numbers, name, holder, dims, "covariates")[..., None])
        if len(columns) > 1:
            shape = np.broadcast_shapes(*(each.shape[:-1] for each in columns))
            columns = [
                np.concatenate([np.broadcast_to(x, (*shape, x.shape[-1])) for x in columns], -1)
            ]
        return Samples(group, *columns)

    def refuse_collinear(self, regression: Regression) -> None:
        """A trend that the groups already explain is merely zero."""
        terms, is_collinear = self.terms, regression.collinear()
        for j in range(self.detrend is not None, len(terms)):
            if is_collinear[j]:
                means = f"the means by {self.groupby}" if self.groupby else "the mean"
                others = f"{listing(terms[:j])} and " if j > 0 else ""
                is_wave = j < len(terms) - len(self.covariates)
                raise LayoutError(
                    f"The {'harmonic' if is_wave else 'covariate'} {terms[j]!r} is collinear with "
                    f"{others}{means} over the samples of the baseline, so its effect cannot be "
                    f"told apart. {'Ask for fewer harmonics' if is_wave else 'Leave it out'}."
                )

    def label_coords(self, holder: Labelled, dims: Dims, samples: Samples) -> dict[str, Any]:
        """Return what scores must carry, beside the sample coordinates, to be inverted."""
        names = [name.partition(".")[0] for name in self.label_names]
        variables = holder.data_vars if isinstance(holder, xr.Dataset) else {}
        coords: dict[str, Any] = {
            name: holder[name].variable for name in names if name in variables
        }
        if self.groupby and not {".", ","} & set(self.groupby):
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

    def _waves(self, dates: NDArray[Any]) -> Floats:
        if not are_dates(dates) and dates.size:
            raise LayoutError(f"harmonics needs dates, and {self.dates!r} holds none. Decode them.")
        phase = year_share(dates) if dates.size else np.zeros(dates.shape)
        angles = 2 * np.pi * phase[..., None] * np.arange(1, self.harmonics + 1)
        waves = np.stack([np.cos(angles), np.sin(angles)], -1)
        waves[abs(waves) < 1e-12] = 0  # Or the rounding of sin(kπ) would be fitted.
        return waves.reshape(*dates.shape, 2 * self.harmonics)


def trend_groups(table: Table, options: FitOptions) -> list[str]:
    """Name the groups that have trends of their own, as in "member=r1"."""
    by = (options.detrend or "").partition(",")[2].strip()
    if not by or options.detrend in table.holder.coords:
        return []
    labels = per_sample(by, table.holder, table.sample_dims, "detrend").astype(str)
    return [f"{by}={label}" for label in np.unique(labels)]


def _numbers(name: str, values: NDArray[Any]) -> Floats:
    if values.dtype.kind not in "fiub":
        raise LayoutError(
            f"The covariate {name!r} holds {values.dtype} values, not numbers. Use groupby for "
            "categories, and detrend for dates."
        )
    return values.astype(float)


def _dates(table: Table, options: FitOptions) -> str:
    found = date_names(table.holder, table.sample_dims)
    named = {name.partition(".")[0] for name in options.label_names}
    found = [name for name in found if name in named] or found
    if len(found) != 1:
        raise LayoutError(
            f"harmonics needs one coordinate of dates on {listing(table.sample_dims)}, and finds "
            f"{listing(found)}. Decode the dates, or drop all but one such coordinate."
        )
    return found[0]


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
