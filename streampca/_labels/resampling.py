"""Means over whole periods of the calendar, such as winters."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, PlanError, listing
from streampca._labels.base_period import require_covered
from streampca._labels.conditions import NothingSelected
from streampca._labels.inputs import as_chunked
from streampca._labels.lookup import date_names, look_up
from streampca._labels.selection import Selection
from streampca._labels.table import Table
from streampca._labels.times import MICROSECONDS_PER_DAY, label_values, microseconds, unboxed
from streampca._math.arrays import Ints, Mask
from streampca._matrix.smoothing import means_over_periods
from streampca._matrix.vouching import vouched
from streampca._options import FitOptions

_NAMED_BY_ITS_END = re.compile(r"\d*(ME|QE|YE|W)\b")


class Periods(NamedTuple):
    dim: Hashable
    name: str  # Of the dates.
    labels: Any  # One for each period that has all its samples.
    member: Ints  # The period of each sample, or -1.
    warnings: list[str]

    @classmethod
    def of(cls, table: Table, rule: str, select: Mapping[str, Any]) -> "Periods":
        """Conditions on months and the like say which samples a period should have."""
        holder = table.holder
        names = [x for x in date_names(holder, table.sample_dims) if holder[x].ndim == 1]
        if not names:
            raise LayoutError(f"resample needs dates along one of {listing(table.sample_dims)}.")
        name, [dim] = names[0], holder[names[0]].dims
        dates = unboxed(label_values(look_up(name, holder, "resample")), local=True)
        times = microseconds(dates)
        if len(times) < 2 or (np.diff(times) <= 0).any():
            raise LayoutError(f"resample needs several dates that increase. Sort {name!r}.")
        labels, edges = _edges(dates, rule)
        seasons = {key: x for key, x in select.items() if _is_seasonal(key, name)}

        def periods_of(dates: Any) -> Ints:
            steps = xr.DataArray(np.zeros(len(dates)), {name: dates}, name)
            bare = Table({None: steps}, (name,), steps, False, False, False)
            is_wanted = Selection.of(bare, seasons, "select").mask.values
            found = edges.searchsorted(microseconds(dates), "right") - 1
            return np.where(is_wanted & (found < len(labels)), found, -1)

        member = periods_of(dates)
        has, needs = (
            np.bincount(each[each >= 0], minlength=len(labels))
            for each in (member, periods_of(_every_step(dates, edges)))
        )
        is_whole, warnings = (has >= needs) & (has > 0), []
        if not is_whole.any():
            raise NothingSelected(f"No period of {rule!r} has all its samples. Add the rest.")
        if lacking := [str(label)[:10] for label in labels[~is_whole & (has > 0)]]:
            warnings = [f"Left out the periods of {listing(lacking, 4)}, which lack some samples."]
        numbers = np.append(np.where(is_whole, is_whole.cumsum() - 1, -1), -1)
        return cls(dim, name, labels[is_whole], numbers[member], warnings)

    def samples_of(self, periods: Selection) -> Selection:
        """Return the selection of the samples that some periods are made of."""
        spread = (x.isel({self.dim: self.member}, missing_dims="ignore") for x in periods.masks)
        return Selection((*spread, xr.Variable([self.dim], self.member >= 0)))

    def means(self, table: Table, samples: Selection) -> Table:
        """The table has been cut to those samples. Of their labels, numbers are averaged too."""
        numbers, member = np.unique(self.member[samples.positions[self.dim]], return_inverse=True)

        def mean_of(variable: xr.Variable) -> xr.Variable:
            values = vouched(as_chunked(xr.DataArray(variable)))
            means = means_over_periods(values, variable.get_axis_num(self.dim), member)
            return xr.Variable(variable.dims, means, variable.attrs)

        def relabelled(rest: xr.Dataset) -> xr.Dataset:
            along = {key: x for key, x in rest.variables.items() if self.dim in x.dims}
            means = {
                key: mean_of(x.to_base_variable()).compute(scheduler="sync")
                for key, x in along.items()
                if x.dtype.kind in "fiu" and key != self.dim
            }
            dates = {self.name: xr.Variable([self.dim], self.labels[numbers])}
            return rest.drop_dims([self.dim], errors="ignore").assign_coords(means | dates)

        fields = {}
        for key, field in table.fields.items():
            axis, coords = (
                field.get_axis_num(self.dim),
                relabelled(field.coords.to_dataset()).coords,
            )
            values = means_over_periods(vouched(as_chunked(field)), axis, member)
            fields[key] = xr.DataArray(values, coords, field.dims, field.name, field.attrs)
        return table.holding(fields, relabelled)

    def of_all(self, table: Table) -> Table:
        samples = self.samples_of(Selection())
        return self.means(samples.cut(table), samples)

    def with_conditions(self, table: Table, options: FitOptions) -> tuple[Table, FitOptions]:
        """Return the means, and the options for them. A period meets what all its samples meet."""
        means, changes = self.of_all(table), dict[str, Any]()
        for option in ("select", "base_period"):
            conditions, is_met = {}, np.ones(len(self.labels), bool)
            for key, condition in (getattr(options, option) or {}).items():
                try:
                    mask = Selection.of(table, {key: condition}, option, True).mask
                except NothingSelected as nothing:
                    if option == "select" or nothing.dims != (self.dim,):
                        raise
                    mask = xr.Variable([self.dim], np.zeros(len(self.member), bool))
                if self.dim not in mask.dims:
                    conditions[key] = condition
                elif mask.ndim > 1:
                    raise LayoutError(f"Under resample, {key!r} may vary only along {self.dim!r}.")
                else:
                    is_met[self.member[(self.member >= 0) & ~mask.values]] = False
                    conditions[f"whole periods in {option}"] = [True]
            if option == "base_period" and is_met.any():
                require_covered(table.holder, options.base_period or {})
            means = _with_coord(means, f"whole periods in {option}", self.dim, is_met)
            changes[option] = conditions
        return means, replace(options, **changes)


def _with_coord(table: Table, name: str, dim: Hashable, values: Mask) -> Table:
    fields = {key: x.assign_coords({name: (dim, values)}) for key, x in table.fields.items()}
    return table.holding(fields, lambda rest: rest.assign_coords({name: (dim, values)}))


def _is_seasonal(condition: str, dates: str) -> bool:
    return condition.startswith(f"{dates}.") and condition != f"{dates}.year"


def _like(dates: Any, **how: Any) -> Any:
    calendar = {"calendar": dates[0].calendar, "use_cftime": True} if dates.dtype == object else {}
    return xr.date_range(**how, **calendar).values


def _edges(dates: Any, rule: str) -> tuple[Any, Ints]:
    """Return each period's label, as xarray gives it, and the moments between the periods."""
    try:
        ends = xr.DataArray([0, 0], {"time": dates[[0, -1]]}, "time")
        labels = ends.resample(time=rule).count()["time"].values
        if _NAMED_BY_ITS_END.match(rule):
            edges = _like(dates, end=labels[-1], periods=len(labels) + 1, freq=rule)
            return labels, microseconds(edges) + MICROSECONDS_PER_DAY
        edges = microseconds(_like(dates, start=labels[0], periods=len(labels) + 1, freq=rule))
        if edges[0] <= microseconds(dates[:1])[0]:
            return labels, edges
    except (ValueError, TypeError):
        pass
    raise PlanError(f'resample={rule!r} is no period. Give one such as "1D", "MS" or "QS-DEC".')


def _every_step(dates: Any, edges: Ints) -> Any:
    """Return the dates that the record would have had, had it covered all its periods."""
    times = microseconds(dates)
    step = int(np.quantile(np.diff(times), 0.5, method="lower"))
    rule, first = f"{step}us", dates[0]
    if (
        step >= 27 * MICROSECONDS_PER_DAY
        and abs((months := step / MICROSECONDS_PER_DAY / 30.4) / round(months) - 1) < 0.1
    ):
        rule, first = f"{round(months)}MS", _edges(dates, "MS")[0][0]
    before, after = (int(abs(edge - times[0]) * 1.12 // step) + 2 for edge in edges[[0, -1]])
    start = _like(dates, end=first, periods=before, freq=rule)[0]
    return _like(dates, start=start, periods=before + after, freq=rule)
