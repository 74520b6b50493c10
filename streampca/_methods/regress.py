"""The regression of a field's anomalies on some series, in one read."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from streampca._api import cautions
from streampca._api.fitting import as_model, request_for
from streampca._api.job import Job
from streampca._errors import LayoutError, MissingDataError, PlanError, listing
from streampca._labels.analysis import Analysis
from streampca._labels.inputs import require_numbers
from streampca._labels.matching import sample_order
from streampca._labels.steps import Runs, step_numbers, time_coord
from streampca._math import significance
from streampca._math.arrays import Floats, Ints, Mask, divide
from streampca._math.differences import Series, moments_and_products
from streampca._math.modes import Solution
from streampca._math.scale import Scale
from streampca._math.totals import Totals
from streampca._matrix.matrix import Matrix
from streampca._methods.common import options_of
from streampca._models.model import PCAModel
from streampca._run.advice import REGRESSION
from streampca._run.costs import Budget, Cost, Solver, free_pass, total_cost
from streampca._solvers import gaps


def regress(field: Any, index: Any, *, progress: bool | None = None, **options: Any) -> xr.Dataset:
    """Return the `slope`, `correlation` and `p_value` of each feature on each series of `index`.

    `options` are those of `fit` that choose the anomalies. P-values allow for autocorrelation.
    """
    return regress_with_model(field, index, progress, options)[0]


def regress_with_model(
    field: Any, index: Any, progress: bool | None, given: dict[str, Any]
) -> tuple[xr.Dataset, PCAModel]:
    """The model has no modes. It says what was fitted."""
    options = options_of(given)
    scaled = options.standardize or options.feature_weights is not None or options.n_components
    if (
        scaled
        or options.variance_fraction
        or options.solver != "auto"
        or options.first_missing == "fill_mean"
    ):
        raise PlanError(
            "regress takes each feature by itself, so has no use for modes, a solver, standardize "
            "or feature_weights, and filled gaps would bias it. Leave those options out."
        )
    options = replace(options, precision="double", n_components=1)
    analysis = Analysis(field, options)
    index, notes = _on_samples(index, analysis)
    cautions.warn(notes := notes + analysis.notes)
    dims = analysis.fitted.table.sample_dims
    values = index.values.reshape(-1, math.prod(index.shape[len(dims) :])).astype(float)
    solver = Solver("regress", regress, partial(_costs, values.shape[1]), 1)
    job = Job(analysis, options, None, may_be_lazy=False, solver=solver, accepted=REGRESSION)
    with job.running(progress) as x:
        request, rows, offered = request_for(job, x), x.grid.rows.positions(), None
        if options.missing == "drop_samples":
            x, offered = gaps.complete_samples(x, gaps.read_features(x, request), request)
        weight = x.grid.rows.ravelled(np.ones(()) if x.samples.weight is None else x.samples.weight)
        y = np.c_[np.ones(len(rows)), values[rows] - np.nanmean(values, axis=0)]
        series = Series(np.nan_to_num(y) * weight[:, None], _design(x), _follows(analysis, rows))
        statistic = partial(
            moments_and_products, series=series, refuses_gaps=gaps.stops_at_gaps(x, options.missing)
        )
        totals = x.reduce("regression", statistic)
        scale = gaps.anomalies(x, totals, request, offered)[1]
        is_used = gaps.values_per_sample(x, totals) > 0
        if np.isnan(y[is_used]).any():
            raise MissingDataError(
                "The index is NaN for samples that the field has. Select the others."
            )
        found = _finished(totals, scale, series, np.nan_to_num(y), weight * is_used)
        model = as_model(job, x, Solution.of_nothing(scale), options, notes)
        found = found[..., np.argsort(x.grid.column_positions())]
    return _labelled(found, index.isel(dict.fromkeys(dims, 0), drop=True), model), model


def _finished(totals: Totals, scale: Scale, series: Series, y: Floats, weight: Floats) -> Floats:
    """Take the baseline out of the sums of products, and return (3, q, n) results."""
    baseline, is_used, total = scale.features.baseline, weight > 0, weight.sum()
    parts = [part for _, part in totals.parts("products")]
    raw, origin = np.hstack([x.sums for x in parts]), np.concatenate([x.origin for x in parts])
    means = (baseline.mean - origin) + (0 if baseline.low is None else baseline.low)
    fitted = np.vstack([means - baseline.origin @ baseline.slope, baseline.slope])
    sums, *products = raw - (series.design.T @ (y * weight[:, None])).T @ fitted
    mean = weight @ y[:, 1:] / total
    y = y[:, 1:] - mean
    cross = np.array(products) - np.outer(mean, sums)
    squares, own = (scale.features.squares - sums**2 / total).clip(0), weight @ y**2
    cross *= np.sign(scale.features.squares)
    correlation = divide(cross, np.sqrt(np.outer(own, squares))).clip(-1, 1)

    later = np.flatnonzero(series.follows & is_used & np.roll(is_used, 1))
    count = independent = total**2 / (weight @ weight)
    if len(later):
        steps, design = (
            np.hstack([x.sums for _, x in totals.parts("steps")]),
            series.design[later] - series.design[later - 1],
        )
        steps = steps[0] + (fitted * ((design.T @ design) @ fitted - 2 * steps[1:])).sum(axis=0)
        a = significance.persistence(squares / total, steps / len(later), is_used.sum())
        b = significance.persistence(
            own / total, ((y[later] - y[later - 1]) ** 2).mean(axis=0), is_used.sum()
        )
        independent = significance.independent_samples(count, a, b[:, None])
    n_fitted = len(scale.features.groups) + len(baseline.slope)
    freedom = (independent - 2) * (1 - (n_fitted - 1) / max(count - 2, 1))
    return np.stack(
        [divide(cross, own[:, None]), correlation, significance.p_value(correlation, freedom)]
    )


def _on_samples(index: Any, analysis: Analysis) -> tuple[xr.DataArray, list[str]]:
    """Return the index at the fitted samples, and a note if it has some that the field lacks."""
    table = analysis.fitted.table
    dims, is_named = table.sample_dims, isinstance(index, pd.Series | pd.DataFrame)
    if is_named and len(dims) == 1:
        has_labels = dims[0] in table.holder.indexes or not isinstance(index.index, pd.RangeIndex)
        index = xr.DataArray(index, dims=(dims[0], "series")[: index.ndim])
        index = index if has_labels else index.drop_vars(dims[0])
    elif isinstance(index, xr.Dataset):
        index = index.to_dataarray("series")
    elif not isinstance(index, xr.DataArray):
        index = xr.DataArray(index, dims=(*dims, "series")[: np.ndim(index)])
    require_numbers(index.dtype, "The index")
    found = index.isel(sample_order(table, index, "The index", may_be_more=True)).transpose(
        *dims, ...
    )
    if shared := [dim for dim in found.dims[len(dims) :] if dim in table.holder.dims]:
        raise LayoutError(f"The index shares the feature dim {listing(shared)}. Rename it.")
    offered = analysis.whole.holder  # Those that `select` leaves out are no news.
    has_more = any(
        index.sizes[dim] > offered.sizes[dim]
        or (
            dim in index.indexes
            and dim in offered.indexes
            and index.sizes[dim] > found.sizes[dim]
            and not index.indexes[dim].isin(offered.indexes[dim]).all()
        )
        for dim in dims
    )
    notes = ["Left out the samples of the index that the field lacks."] if has_more else []
    return found.compute(), notes


def _design(x: Matrix) -> Any:
    group, covariates = x.grid.samples(range(len(x.grid.rows)))[:2]
    m = x.shape[0]
    indicators = (np.ones(m), np.zeros(m, int) if group is None else group, np.arange(m + 1))
    parts = [scipy.sparse.csr_array(indicators, (m, x.samples.n_groups))]
    return scipy.sparse.hstack(
        parts + ([] if covariates is None else [scipy.sparse.csr_array(covariates)]), "csr"
    )


def _follows(analysis: Analysis, rows: Ints) -> Mask:
    """Whether each row of the matrix is one step after the row before it."""
    table, previous = analysis.fitted.table, np.full(len(rows), -1)
    if found := time_coord(table.holder, table.sample_dims):
        dim, name = found
        steps = step_numbers(table.holder, name, table.holder.sizes[dim])
        if steps is None:
            raise LayoutError(
                f"The p-values need {name!r} to increase. Sort the field, with sortby."
            )
        runs = Runs.of(
            table.sample_shape, table.sample_dims.index(dim), steps, np.ones(len(rows), bool)
        )
        earlier, later = runs.windows([0, 1])
        previous[later] = earlier
    follows = previous[rows] == np.append(-2, rows[:-1])
    if (previous >= 0).any() and not follows.any():
        raise LayoutError(
            "The p-values need neighbours in time in one chunk. Put time last in sample_dims."
        )
    return follows


def _labelled(found: Floats, index: xr.DataArray, model: PCAModel) -> xr.Dataset:
    grid, fields = model._metadata.grid, dict[str, Any]()
    leading = {str(dim): index[dim].values for dim in index.dims}
    for name, values in zip(("slope", "correlation", "p_value"), found):
        maps = grid.wrap(values.reshape(*index.shape, -1), name, leading, has_units=name == "slope")
        fields |= (
            {f"{name}_{key}": x for key, x in maps.items()} if grid.is_dataset else {name: maps}
        )
    for each in (x for x in fields.values() if "units" in x.attrs):
        if (units := str(index.attrs.get("units", "unit of the index"))) != "1":
            each.attrs["units"] = f"{each.attrs['units']} per {units}"
    return xr.Dataset(fields)


def _costs(q: int, budget: Budget) -> Iterator[Cost]:
    problem = budget.problem
    width = q + problem.n_groups + problem.n_covariates + 4
    main = free_pass(budget._replace(problem=replace(problem, step_copies=3)), 2 * width)
    held = 8 * width * 3 * problem.shape[1] + 16 * (q + problem.n_covariates + 4) * problem.shape[0]
    passes = 1 + (budget.missing == "drop_samples")
    yield total_cost(
        budget, None, "one read", (main, passes), (main, 0), held=held, driver=3 * held, order=1
    )
