"""Make an index ready for a regression: its samples, its anomalies and its surrogates."""

import math

import numpy as np
import xarray as xr

from streampca._errors import MissingDataError, PlanError, size_text
from streampca._labels.analysis import Analysis
from streampca._labels.index import Index
from streampca._labels.steps import circle_of, seasons_of
from streampca._labels.table import Table
from streampca._math.arrays import Floats, Ints, Mask
from streampca._math.digest import digest
from streampca._math.index_products import Series, Subset
from streampca._math.residuals import BaselineFit
from streampca._math.slab import Samples
from streampca._math.slopes import EXPLAINED, Terms
from streampca._math.surrogates import Surrogates
from streampca._matrix.matrix import Matrix
from streampca._options import FitOptions
from streampca._run import scheduler


class Regressors:
    """Each series at each lag is a column, which is regressed on the samples that it has."""

    def __init__(self, index: Index, analysis: Analysis, options: FitOptions) -> None:
        self.index, self._options = index, options
        self.warnings, self.details = list[str](), dict[str, str]()
        _require_room(index, analysis, options)
        values = index.at(analysis.fitted.table)
        is_known = values.notnull()
        counts = is_known.values.reshape(-1, index.n_columns).sum(axis=0)
        for column in np.flatnonzero(counts < 2).tolist():
            raise MissingDataError(
                f"The field has fewer than two samples at which {index.describe(column)} has a "
                "value. Use shorter lags, or an index that covers the field."
            )
        self._describe(counts, is_known.size // index.n_columns)
        self.analysis = analysis.narrowed(is_known.any(values.dims[-1]))
        table = self.analysis.fitted.table
        kept = {
            d: analysis.positions(d).searchsorted(self.analysis.positions(d)) for d in index.dims
        }
        self._values = _in_rows(values.isel(kept), table)
        subsets: dict[bytes, list[int]] = {}
        for column, values_of_one in enumerate(self._values.T):
            subsets.setdefault(np.isnan(values_of_one).tobytes(), []).append(column)
        self._columns = list(subsets.values())
        # Members that share an index must share its surrogates.
        alike = {dim for dim in table.sample_dims if _is_alike(values, dim)}
        self._circle = circle_of(table.holder, table.sample_dims, alike)

    @property
    def n_subsets(self) -> int:
        return len(self._columns)

    @property
    def n_bytes(self) -> int:
        """What is held throughout."""
        m, p = len(self._values), len(self.analysis.design.terms)
        return 8 * (
            self.index.n_columns * (3 * m + self._circle.size) + m * (self.n_subsets + p + 5)
        )

    @property
    def scratch_bytes(self) -> int:
        """What making one surrogate takes."""
        return 104 * self._circle.size

    def digest(self) -> str:
        """Of all the index's values that bear on the read."""
        base = self.analysis.base
        return digest(self._values, base and self.index.at(base.table).values, self._circle.places)

    def laid_out(self, x: Matrix) -> tuple[Terms, list[Subset], list[list[int]]]:
        """Return what goes with the rows of a matrix, and which columns each subset holds."""
        rows, base = x.grid.rows.positions(), self.analysis.base
        table, samples = self.analysis.fitted.table, self.analysis.fitted.in_rows()
        season = seasons_of(table.holder, table.sample_dims, samples.group)
        samples, season = samples.take(rows), None if season is None else season[rows]
        is_base = self.analysis.in_base()
        terms = Terms(samples, self._options.center, None if is_base is None else is_base[rows])
        circle = self._circle._replace(places=self._circle.places[rows])
        in_base = None if base is None else _in_rows(self.index.at(base.table), base.table)
        subsets = []
        for columns in self._columns:
            is_known = ~np.isnan(self._values[rows, columns[0]])
            weight, series = _weights(samples, is_known), []
            fit = terms.fit(weight[:, None])
            for column in columns:
                values = given = np.nan_to_num(self._values[rows, column])
                if in_base is not None:
                    values = self._about_base(column, values, is_known, samples, in_base[:, column])
                values = fit.remove(values[:, None])[:, 0] * is_known
                self._require_anomalies(column, values, given, weight)
                surrogates = Surrogates.of(values, is_known, circle, season, self._options.seed)
                series.append(Series(values, surrogates))
            subsets.append(Subset(weight, series))
        return terms, subsets, self._columns

    def _describe(self, counts: Ints, total: int) -> None:
        """Each column has values at `counts` of the field's samples."""
        index = self.index
        if "lag" in index.coords:
            fewest = counts.reshape(index.shape[0], -1).min(axis=1)
            each = (f"{lag} ({n:,})" for lag, n in zip(index.coords["lag"], fewest))
            self.details["lags (samples)"] = ", ".join(each)
        elif index.has_more():
            self.warnings.append("Left out the samples of the index that the field lacks.")
        if counts.min() < total:
            where = f"{total:,} samples" + (
                f" along {index.dims[0]!r}" if len(index.dims) == 1 else ""
            )
            worst = index.describe(int(counts.argmin()))
            others = ". No other map lost more" if index.n_columns > 1 else ""
            self.warnings.append(
                f"Left out {total - counts.min():,} of the field's {where}, for which {worst} has "
                f"no value{others}."
            )

    def _about_base(
        self, column: int, values: Floats, is_known: Mask, samples: Samples, in_base: Floats
    ) -> Floats:
        """Remove the baseline that a column has in the base period."""
        assert self.analysis.base is not None
        base, has_value = self.analysis.base.in_rows(), ~np.isnan(in_base)
        has_groups = (
            samples.group is None
            or base.group is None
            or _covers(base.group[has_value], samples.group[is_known])
        )
        if has_value.mean() < 0.5 or not has_groups:
            raise MissingDataError(
                f"The baseline of {self.index.describe(column)} cannot be that of base_period: it "
                f"has values for only {has_value.sum():,} of those {len(in_base):,} samples, and "
                "needs most, in every group. Choose a period that both cover."
            )
        both = Samples._make(
            None if a is None else np.concatenate([a, b]) for a, b in zip(base, samples)
        )
        weight = np.append(_weights(base, has_value), np.zeros(len(values)))
        stacked = np.append(np.nan_to_num(in_base), values)
        return BaselineFit(both, weight[:, None]).remove(stacked[:, None])[len(in_base) :, 0]

    def _require_anomalies(self, column: int, left: Floats, given: Floats, weight: Floats) -> None:
        spread = given - weight @ given / weight.sum()
        if weight @ left**2 <= EXPLAINED * (weight @ spread**2) + 1e-30 * (weight @ given**2):
            raise PlanError(
                f"Nothing is left of {self.index.describe(column)} once the field's baseline is "
                "removed from it, so it has no slope. Leave it out, or else the option that "
                "explains it: groupby, detrend, harmonics or covariates."
            )


def _require_room(index: Index, analysis: Analysis, options: FitOptions) -> None:
    """The plan counts these too, but only once they have been laid out."""
    m = math.prod(analysis.fitted.table.sample_shape)
    n_bytes, limit = (
        32 * m * index.n_columns,
        scheduler.resources(options.memory_limit).driver_memory,
    )
    if n_bytes > limit:
        raise PlanError(
            f"The index, as {index.n_columns:,} series of {m:,} samples, needs "
            f"{size_text(n_bytes)} of memory, and the limit is {size_text(limit)}. To go on, take "
            "fewer series or lags at a time, or raise memory_limit."
        )


def _in_rows(values: xr.Variable, table: Table) -> Floats:
    """Return (m, columns), with an index of time alone repeated for each member."""
    sizes = dict(zip(table.sample_dims, table.sample_shape)) | {values.dims[-1]: values.shape[-1]}
    return values.set_dims(sizes).values.reshape(-1, values.shape[-1])


def _weights(samples: Samples, is_known: Mask) -> Floats:
    return np.where(is_known, 1.0 if samples.weight is None else samples.weight, 0.0)


def _covers(groups: Ints, wanted: Ints) -> bool:
    return bool(np.isin(wanted, groups).all())


def _is_alike(values: xr.Variable, dim: object) -> bool:
    if dim not in values.dims:
        return True
    first = values.isel({dim: 0})
    return bool(((values == first) | (values.isnull() & first.isnull())).all())
