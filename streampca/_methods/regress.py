"""The regression of a field's anomalies on some series, in one read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np
import xarray as xr

from streampca._api.fitting import as_model
from streampca._api.job import Job
from streampca._api.modelling import request_of
from streampca._api.resuming import checkpoint_of
from streampca._api.surveying import surveyed
from streampca._errors import MissingDataError, PlanError, warn
from streampca._labels.analysis import Analysis
from streampca._labels.grid import Grid
from streampca._labels.index import Index
from streampca._labels.keywords import (
    Data,
    Period,
    RegressionOptions,
)
from streampca._labels.pairing import checked_match
from streampca._locations.location import Location
from streampca._math import slopes
from streampca._math.arrays import Floats
from streampca._math.digest import digest
from streampca._math.faults import GapsFound
from streampca._math.gaps import FILL_MEAN, POLICIES
from streampca._math.index_products import (
    EACH_SERIES,
    FEWEST_ROWS,
    OPERAND_VALUES,
    moments_and_products,
)
from streampca._math.modes import Solution
from streampca._math.scale import Scale
from streampca._matrix.matrix import Matrix
from streampca._methods.common import checked_lags, options_of
from streampca._methods.regressors import Regressors
from streampca._models.pca_model import PCAModel
from streampca._options import FitOptions
from streampca._run.advice import REGRESSION
from streampca._run.costs import Budget, Cost, Solver, feature_bytes, free_pass, total_cost
from streampca._solvers import gaps

_PANEL_VALUES = (1 << 14, 1 << 20)  # The fewest and the most that are finished at a time.


class Regressed(NamedTuple):
    maps: xr.Dataset
    model: PCAModel  # It has no modes. It says what was fitted.
    details: dict[str, str]  # For its summary.


def regress(
    field: Data,
    index: Data,
    *,
    lags: Sequence[int] | None = None,
    match: Period = None,
    **options: Unpack[RegressionOptions],
) -> xr.Dataset:
    """Regress each feature of a field on each series of an index, in one read.

    Parameters
    ----------
    field
        Any data that `fit` takes. A feature with gaps is regressed on the samples that it has.
    index
        One or more series on the field's samples, or on its time alone.
    lags
        Steps of time by which the index leads. The results gain the dim `lag`.
    match
        "day", "month" or "year": pair the samples by that period, on their overlap.
    **options
        Those of `fit` that choose the anomalies. The index loses the same baseline.

    Returns
    -------
    Dataset
        `slope`, `correlation`, `standard_error`, `p_value` and `q_value`. The last three allow
        for autocorrelation, and are NaN where a record is too short to tell.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> index = np.random.default_rng(0).standard_normal(50)
    >>> streampca.regress(np.outer(index, [2, -1]), index)["slope"].values.round(6).tolist()
    [2.0, -1.0]
    """
    return regressed(field, index, lags, match, options).maps


def regressed(
    field: Any,
    given_index: Any,
    lags: Any,
    match: Any,
    given: Mapping[str, Any],
) -> Regressed:
    options, match = _checked_options(given), checked_match(match)
    lags = None if lags is None else checked_lags(lags, least=-(10**12))
    analysis = Analysis(
        surveyed(field, options, checkpoint_of(given), given.get("progress")), options
    )
    index = Index(given_index, analysis.whole, lags, match)
    regressors = Regressors(index, analysis, options)
    # With no word on gaps, each feature is regressed on its own samples, if there is room for that.
    takes_gaps, no_room, checkpoint = "missing" not in given, None, checkpoint_of(given)
    try:
        job = _job(regressors, options, takes_gaps, checkpoint)
    except PlanError as refusal:
        job, takes_gaps, no_room = _job(regressors, options, False, checkpoint), False, refusal
    warnings = regressors.warnings + analysis.warnings
    warn(*warnings)
    with job.running(given.get("progress")) as x:
        try:
            found, scale = _read(job, x, regressors, takes_gaps, stops_at_gaps=bool(no_room))
        except GapsFound:
            if no_room is None:
                raise
            raise PlanError(f"The field has gaps, which take more memory. {no_room}") from None
        untold = list(_untold(found, scale))
        warn(*untold)
        warnings = [*analysis.whole.warnings, *warnings, *untold]
        model = as_model(job, x, Solution.of_nothing(scale), options, warnings)
        found = found[..., np.argsort(x.grid.column_positions())]
    maps = _labelled(found, model._modes.feature_variance > 0, index, model._metadata.grid)
    if warnings := model._metadata.diagnostics["warnings"]:
        maps.attrs["warnings"] = " ".join(warnings)
    details, counts = regressors.details, scale.features.counts
    if takes_gaps and (n_gappy := np.count_nonzero(counts.present[counts.seen] < counts.n_rows)):
        details["gaps"] = f"in {n_gappy:,} of the features, each regressed on its own samples"
    return Regressed(maps, model, details)


def _checked_options(given: Mapping[str, Any]) -> FitOptions:
    options = options_of(given)
    scaled = options.standardize or options.feature_weights is not None or options.n_components
    if (
        scaled
        or options.variance_fraction
        or options.solver != "auto"
        or POLICIES[options.missing].fills
    ):
        raise PlanError(
            "regress takes each feature by itself, so has no use for modes, a solver, standardize "
            "or feature_weights, and filled gaps would bias it. Leave those options out."
        )
    return replace(options, precision="double", n_components=1)


def _job(
    regressors: Regressors, options: FitOptions, takes_gaps: bool, checkpoint: Location | None
) -> Job:
    solver = Solver("regress", regress, partial(_costs, regressors, takes_gaps), 1)
    analysis, count = regressors.analysis, regressors.index.n_columns
    settings: dict[str, Any] = {"may_be_lazy": False, "solver": solver, "accepted": REGRESSION}
    if checkpoint is not None:
        settings["depends_on"] = {"the index or its gaps": digest(regressors.digest(), takes_gaps)}
    try:
        return Job(analysis, options, checkpoint, **settings)
    except PlanError as refusal:
        if count == 1 or "of memory" not in str(refusal):
            raise
        advice = f"It holds {count:,} maps, so fewer series or lags at a time would need less."
        raise PlanError(f"{refusal} {advice}") from None


def _read(
    job: Job, x: Matrix, regressors: Regressors, takes_gaps: bool, *, stops_at_gaps: bool
) -> tuple[Floats, Scale]:
    """Return the (RESULTS, columns of the index, n) results, and what was found of the features."""
    terms, subsets, columns = regressors.laid_out(x)
    request = request_of(job.options, job.plan, job.metadata, None, x.grid.column_positions())
    if takes_gaps:  # That policy finds each feature's baseline on its own samples. None is filled.
        request = request._replace(gaps=FILL_MEAN)
    request, offered = job.with_base(x, request), None
    if request.gaps.drops_samples:
        x, offered = gaps.complete_samples(x, gaps.read_features(x, request), request)
    statistic = partial(
        moments_and_products,
        subsets=subsets,
        keeps_gaps=takes_gaps,
        refuses_gaps=stops_at_gaps or gaps.stops_at_gaps(x, request.gaps),
    )
    totals = x.reduce("regression", statistic)
    scale = gaps.anomalies(x, totals, request, offered)[1]
    is_used = gaps.values_per_sample(x, totals) > 0
    if not any(subset.weight[is_used].any() for subset in subsets):
        raise MissingDataError(
            "The index has no value at any sample that the field has values for."
        )
    panel = int(
        np.clip(request.spare_bytes / 2 / _panel_bytes(x.samples.n_covariates), *_PANEL_VALUES)
    )
    found = np.empty((len(slopes.RESULTS), regressors.index.n_columns, x.shape[1]))
    for number, (subset, own) in enumerate(zip(subsets, columns)):
        found[:, own] = slopes.finished(totals, number, subset, scale, terms, is_used, panel)
    return found, scale


def _untold(found: Floats, scale: Scale) -> Iterator[str]:
    slope, *_, p_value = np.isnan(found[..., scale.features.baseline.seen])
    if count := np.count_nonzero(slope):
        yield (
            f"{count:,} of {slope.size:,} slopes are NaN, as those features have too many gaps: "
            "the baseline leaves nothing of the index, or has no base_period value for some group."
        )
    if count := np.count_nonzero(p_value & ~slope):
        yield (
            f"{count:,} of {slope.size:,} p-values and standard errors are NaN, as the record is "
            f"too short to tell: a test needs {slopes.FEWEST_SPARE_SAMPLES} samples more than the "
            "terms that are fitted, and fails where both series are little but one trend or cycle. "
            "Use a longer record, or remove that with detrend or groupby."
        )


def _labelled(found: Floats, varies: Any, index: Index, grid: Grid) -> xr.Dataset:
    results = dict(zip(slopes.RESULTS, found))
    results["q_value"] = results["p_value"].copy()
    for _, _, span in grid.spans():
        for values in results["q_value"][:, span]:
            is_tested = varies[span] & ~np.isnan(values)
            values[is_tested] = slopes.false_discovery_rates(values[is_tested])
    fields = dict[str, Any]()
    for name, values in results.items():
        has_units = name in ("slope", "standard_error")
        maps = grid.wrap(values.reshape(*index.shape, -1), name, index.coords, has_units=has_units)
        fields |= (
            {f"{name}_{key}": x for key, x in maps.items()} if grid.is_dataset else {name: maps}
        )
    for each in (x for x in fields.values() if "units" in x.attrs and index.units != "1"):
        each.attrs["units"] = f"{each.attrs['units']} per {index.units}"
    return xr.Dataset(fields)


def _panel_bytes(n_covariates: int) -> int:
    """For each value of a panel."""
    return 8 * (2 * n_covariates + 12)


def _costs(regressors: Regressors, takes_gaps: bool, budget: Budget) -> Iterator[Cost]:
    problem, (m, n) = budget.problem, budget.problem.shape
    n_series, n_subsets = regressors.index.n_columns, regressors.n_subsets
    if takes_gaps:
        budget = budget._replace(gaps=FILL_MEAN)
    width = n_subsets + EACH_SERIES * n_series
    # Each feature's sums, with gaps their totals too, and its moments over each subset.
    each = 8 * width * (1 + takes_gaps) + feature_bytes(budget, 1) * n_subsets
    copying = budget._replace(problem=replace(problem, step_copies=3))
    main = free_pass(copying, int(1.5 * each / 8))  # A task's sums, a slab's, and their merge.
    operand = 24 * min(max(OPERAND_VALUES, FEWEST_ROWS * width), m * width)
    held = each * n + m * n / 8 * takes_gaps + regressors.n_bytes + operand * budget.threads
    panel = _panel_bytes(problem.n_covariates) * max(_PANEL_VALUES[0], m)
    driver = held * (2 if budget.resources.workers else 1) + 128 * n_series * n
    driver += max(panel, regressors.scratch_bytes)
    passes = 1 + (budget.gaps.drops_samples)
    yield total_cost(
        budget, None, "one read", (main, passes), (main, 0), held=held, driver=driver, order=1
    )
