"""What the options say to analyse: which samples and features, with what labels and weights."""

import math
from collections.abc import Hashable
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels import doubts, periods, remembering, survey, variants, weights
from streampca._labels.averaging import Average
from streampca._labels.band import band_passed
from streampca._labels.base_period import require_covered
from streampca._labels.conditions import NothingSelected
from streampca._labels.design import Design, trend_groups
from streampca._labels.grid import Grid
from streampca._labels.inputs import require_numbers
from streampca._labels.loaded import Loaded
from streampca._labels.lookup import date_names, look_up, on_samples, per_sample
from streampca._labels.preprocessing import DEVIATION, clip, preprocess
from streampca._labels.resampling import Periods
from streampca._labels.selection import Selection
from streampca._labels.steps import even_time
from streampca._labels.survey import Survey, Surveyed
from streampca._labels.table import Table, as_table
from streampca._math.arrays import Floats, Ints, Mask, divide
from streampca._math.baseline import Baseline
from streampca._math.centring import design_regression
from streampca._math.slab import FITTED, IN_BASE, Samples
from streampca._options import FitOptions, parts_of


class Part(NamedTuple):
    """Some samples of the selected features."""

    table: Table
    samples: Samples

    def in_rows(self) -> Samples:
        """Return what is known of each sample, ravelled."""
        shape = self.table.sample_shape
        return self.samples.within(shape, [(slice(None),) * len(shape)])


class Analysis:
    """Making one reads labels, and no data. A part may be too short to fit a baseline alone."""

    def __init__(
        self, data: Any, options: FitOptions, *, is_part: bool = False, loaded: Loaded | None = None
    ) -> None:
        is_surveyed = isinstance(data, Surveyed)
        data, found = data if is_surveyed else (data, Survey())
        whole = as_table(data, options)
        _check_input(whole, options)
        self.survey_purposes = survey.purposes(whole, options)
        self.needs_survey = not is_surveyed and bool(
            self.survey_purposes or options.clip or options.band
        )
        whole, conditions = survey.with_survey(whole, options, found)
        self._raw, self._loaded, self.baseline = whole, loaded, found.baseline
        self._periods: Periods | None = None
        self._average: Average | None = None
        self.unfiltered: Analysis | None = None  # Under `band`, that of every step in time.
        if options.resample:
            self._periods = Periods.of(whole, options.resample, conditions)
            whole, options = self._periods.with_conditions(whole, options)
            conditions = options.select or {}
        self._options, self.whole, self._numbers = options, whole, dict(found.numbers)
        if isinstance(options.target_sum, float):
            self._numbers["total"] = options.target_sum
        selection, dims = Selection.of(whole, conditions, "select", is_part), whole.sample_dims
        self._features, rows = selection.on(dims, rest=True), selection.on(dims)
        if options.top_features and self.needs_survey:
            self._features = self._features.thinned(whole, options.top_features)
        base = self._base_period(is_part)
        self.sample_weight = self._sample_weights(rows if base is None else rows.union(base))
        if self.sample_weight is not None and not self.sample_weight.all():
            weighty = (self.sample_weight > 0).squeeze(
                [d for d in dims if self.sample_weight.sizes[d] == 1]
            )
            rows, base = rows.also(weighty), base and base.also(weighty)
        self._is_part, self._groups = is_part, self._groups_of_all(rows)
        if options.band:
            self._filter(rows, base)
        self._lay_out(rows, None if options.band else base)

    def _filter(self, rows: Selection, base: Selection | None) -> None:
        """The filter takes every step, whichever are then selected."""
        dim, band = even_time(self.whole.holder, self.whole.sample_dims, "band"), self._options.band
        if (length := self.whole.holder.sizes[dim]) <= 2 * band[1]:
            raise LayoutError(
                f"band needs more than {2 * band[1]:,} steps, twice its longest period, and "
                f"{dim!r} has {length:,}. Add data, or narrow the band."
            )
        self._lay_out(Selection(tuple(mask for mask in rows.masks if dim not in mask.dims)), base)
        self.unfiltered, (table, samples) = copy(self), self.fitted
        self.unfiltered.needs_survey = False
        baseline = self.baseline.baseline if self.baseline else Baseline.zero(self.grid.size)
        features = [each.values for each in self.grid.numbers().values()]
        self._filtered = band_passed(
            table, samples if self.baseline else Samples(), baseline, features, band
        )

    @property
    def to_read(self) -> Part:
        return self.fitted if self.base is None else self.with_base

    def loaded(self) -> Loaded:
        """Read all that it needs into memory."""
        rows = self._rows if self._base is None else self._rows.union(self._base)
        return Loaded.of(self.to_read.table, self._features.positions | rows.positions)

    def narrowed(self, kept: xr.Variable, *, in_base_too: bool = False) -> "Analysis":
        """Return the analysis of those of the fitted samples that a mask keeps."""
        if kept.all():
            return self
        mask = np.ones([self.whole.holder.sizes[dim] for dim in kept.dims], bool)
        mask[np.ix_(*map(self.positions, kept.dims))] = kept.values
        wide, narrow = xr.Variable(kept.dims, mask), copy(self)
        vars(narrow).pop("with_base", None)
        base = self._base.also(wide) if self._base and in_base_too else self._base
        narrow._lay_out(self._rows.also(wide), base)
        return narrow

    def _lay_out(self, rows: Selection, base: Selection | None) -> None:
        whole, options, is_part = self.whole, self._options, self._is_part
        self._rows, self._base, self.has_every_sample = rows, base, not rows.masks
        table = self._cut(rows)
        _require_few_harmonics(table if base is None else whole, options, is_part)
        self.grid, self.design = Grid.of(table), Design.of(table, options, self._groupby(rows))
        self.design = self.unfiltered.design if self.unfiltered else self.design
        self.base = None if base is None else self._base_part(base)
        self.fitted = self._labelled(table, rows)
        if (self.design.harmonics or self.design.covariates) and not (is_part or self.unfiltered):
            table, samples = self.base or self.fitted
            self.design.refuse_collinear(design_regression(samples, table.sample_shape))
        if self._average:
            means = options.feature_weights is not None and self._average.weights_of_means(
                self.grid
            )
            self.weights = self.given_weights = means or None
        else:
            self.given_weights, self.weights = self._weights(self.fitted.table, self.grid)
        if options.clip:  # The deviations stay those from before it.
            [features] = self.grid.templates.values()
            inverse = divide(1, np.nan_to_num(features[DEVIATION].values) ** 2)
            self.weights = [inverse * (self.weights[0] if self.weights else 1)]
        whole_grid = Grid.of(whole) if self._features.masks or self._average else self.grid
        self.warnings = weights.weight_warnings(options.feature_weights, whole_grid)
        self.warnings += variants.of_sex_chromosomes(self.grid)
        self.warnings += self._periods.warnings if self._periods else []
        self.input = remembering.record_of(self._raw, self.grid, options, self._numbers)
        if trends := trend_groups(self.fitted.table, options):
            self.input["trends"] = trends
        self.input |= {"average": self._average.to_json()} if self._average else {}

    def spread_weights(self) -> Floats | None:
        return weights.spread(self.weights, self.grid) if self.weights else None

    @cached_property
    def with_base(self) -> Part:
        """The fitted samples together with the base period's."""
        assert self._base is not None
        both = self._rows.union(self._base)
        table, samples = self._labelled(self._cut(both), both)
        mask = both.take(FITTED * self._rows.mask + IN_BASE * self._base.mask)
        return Part(
            table, samples._replace(mask=mask.set_dims(table.sample_dims).values.astype("i1"))
        )

    @property
    def constraints(self) -> int:
        """Anomalies sum to zero over a group's base samples, if all of those are fitted."""
        if self.base is None or self._base is None:
            return 0
        table, (group, *_) = self.base
        outside = self._base.take(self._base.mask & ~self._rows.mask).set_dims(table.sample_dims)
        group, outside = np.broadcast_arrays(0 if group is None else group, outside.values)
        n_inside = self.design.n_groups - len(np.unique(group[outside]))
        return n_inside + len(self.design.terms) * (not outside.any())

    def in_base(self) -> Mask | None:
        """Return which of the fitted samples, ravelled, are of the base period, if there is one."""
        if self._base is None:
            return None
        table = self.fitted.table
        sizes = dict(zip(table.sample_dims, table.sample_shape))
        return self._rows.take(self._base.mask).set_dims(sizes).values.ravel()

    def positions(self, dim: Hashable) -> Ints:
        """Return where the fitted samples, or features, lie along a dim of the input."""
        kept = self._features.positions | self._rows.positions
        return kept.get(dim, np.arange(self.whole.holder.sizes[dim]))

    def _cut(self, rows: Selection) -> Table:
        if not all(len(kept) for kept in rows.positions.values()):
            raise LayoutError("sample_weights are zero for all that is selected, or for the base.")
        if self.unfiltered:
            return Selection(tuple(map(self.unfiltered._rows.take, rows.masks))).cut(self._filtered)
        options, periods = vars(self._options), self._periods
        samples = periods.samples_of(rows) if periods else rows
        table = preprocess(samples.cut(self._raw), options, self._numbers)
        table = clip(self._features.cut(table), options)
        if dims := self._options.average:
            if self._average is None:
                given, mask = self._weights(table, Grid.of(table))[1], self._features.mask
                self._average = Average.of(table, dims, given, self._features.take(mask))
            table = self._average.means(table)
        table = periods.means(table, samples) if periods else table
        if self._loaded:
            table = self._loaded.serving(table, self._features.positions | rows.positions)
        return table

    def _labelled(self, table: Table, rows: Selection) -> Part:
        samples = self.design.samples(table.holder, table.sample_dims, self._groupby(rows))
        if (
            weight := self.sample_weight
        ) is not None:  # Any zero that is left is of an emptied sample.
            samples = samples._replace(weight=rows.take(weight.where(weight > 0, 1)).values)
        return Part(table, samples)

    def _base_period(self, is_part: bool) -> Selection | None:
        if not self._options.base_period:
            return None
        dims = self.whole.sample_dims
        try:
            base = Selection.of(self.whole, self._options.base_period, "base_period")
        except NothingSelected:
            if is_part:  # Another part has it.
                return None
            raise
        if base.on(dims, rest=True).masks:
            raise LayoutError(
                f"base_period picks samples, along {listing(dims)}. Pick features with select."
            )
        require_covered(self.whole.holder, self._options.base_period)
        return base

    def _base_part(self, base: Selection) -> Part:
        """The model knows the base period's groups, which may be more than are fitted."""
        table, fitted = self._cut(base), self.design.groups
        self.design = Design.of(table, self._options, self._groupby(base))
        if fitted is not None and len(lacking := pd.Index(fitted).difference(self.design.groups)):
            raise LayoutError(
                f"base_period has no sample with {self.design.groupby} = "
                f"{listing(lacking.tolist())}, so no mean for it. Widen the period, or select "
                "the other groups."
            )
        return self._labelled(table, base)

    def _groups_of_all(self, rows: Selection) -> Any:
        """Stretch labels of the selected samples over the input, so that fewer can be taken."""
        given = self._options.groupby
        if given is None or isinstance(given, str) or not rows.masks or self._options.base_period:
            return given
        labels, holder = on_samples(given, self.whole.sample_dims, "groupby"), self.whole.holder
        for dim, kept in rows.positions.items():
            if labels.sizes.get(dim) == len(kept) < holder.sizes[dim]:
                nearest = np.zeros(holder.sizes[dim], int)
                nearest[kept] = np.arange(len(kept))
                labels = labels.isel({dim: nearest})
        return labels

    def _groupby(self, rows: Selection) -> Any:
        """An array may label all the input's samples, or only the selected ones."""
        given = self._groups
        if given is None or isinstance(given, str) or not rows.masks:
            return given
        whole = self.whole
        labels = on_samples(given, whole.sample_dims, "groupby")
        sizes = {d: n for d, n in labels.sizes.items() if d in rows.positions}
        return labels.isel(
            {d: rows.positions[d] for d in sizes if sizes[d] == whole.holder.sizes[d]}
        )

    def _sample_weights(self, rows: Selection) -> xr.Variable | None:
        """Return them for all the input's samples; zero for those that are not read."""
        if (given := self._options.sample_weights) is None:
            return None
        holder, dims = self.whole.holder, self.whole.sample_dims
        given = look_up(given, holder, "sample_weights") if isinstance(given, str) else given
        given = on_samples(given, dims, "sample_weights")
        require_numbers(given.dtype, "sample_weights")
        if rows.masks and all(holder.sizes.get(dim) == n for dim, n in given.sizes.items()):
            given = given.where(xr.DataArray(rows.mask), 0)
        weight = xr.Variable(dims, per_sample(given, holder, dims, "sample_weights").astype(float))
        for index in np.argwhere(weight.values < 0)[:1]:
            where = ", ".join(f"{dim}={holder[dim].values[i]}" for dim, i in zip(dims, index))
            raise LayoutError(
                f"sample_weights must not be negative, and is {weight.values[*index]:.3g} at "
                f"{where}. Clip them at zero, which leaves a sample out."
            )
        if not weight.any():
            raise LayoutError("Every one of sample_weights is zero. Give some sample a weight.")
        return weight

    def _weights(self, table: Table, grid: Grid) -> tuple[list[Floats] | None, list[Floats] | None]:
        """Return the weights as they were given, and in their unit."""
        if (given := self._options.feature_weights) is None:
            return None, None
        found = self._given_weights(given, table, grid)
        unit = weights.unit_of(given, found, grid, table.holder)
        return found, found if unit == 1 else [each / unit for each in found]

    def _given_weights(self, given: Any, table: Table, grid: Grid) -> list[Floats]:
        """They too may lie on the whole grid, as areas must to be right at the edges."""
        if self._features.masks:
            whole = Grid.of(self.whole)
            try:
                found = weights.compact(given, whole, self.whole.holder)
            except LayoutError:
                if isinstance(given, str):
                    raise
            else:
                variables = map(xr.Variable, (x.dims for x in whole.templates.values()), found)
                taken = [np.asarray(self._features.take(each)) for each in variables]
                return weights.usable(taken, grid)
        return weights.usable(weights.compact(given, grid, table.holder), grid)


def _check_input(table: Table, options: FitOptions) -> None:
    uses_dates = (
        options.harmonics
        or options.resample
        or any(
            name.partition(".")[0] in date_names(table.holder, table.sample_dims)
            for name in options.label_names
            if name not in parts_of(options.detrend or "")
        )
    )
    for field in table.fields.values():
        if "feature" not in (options.select or ()):
            doubts.refuse(field)
        if uses_dates:
            periods.refuse_lost_bounds(field)
        remembering.refuse_second_log(field, options.preprocess)


def _require_few_harmonics(table: Table, options: FitOptions, is_part: bool) -> None:
    n_samples, n_terms = math.prod(table.sample_shape), 2 * (options.harmonics or 0)
    if n_terms >= n_samples > 0 and not is_part:
        raise LayoutError(
            f"harmonics={options.harmonics} fits {n_terms:,} terms to {n_samples:,} samples, so "
            "some are collinear. Ask for fewer harmonics."
        )
