"""The reads before a fit that choose its features, and find the numbers of its steps."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca._api.choosing import job_for
from streampca._api.fit_warnings import require_base
from streampca._api.fitting import request_for
from streampca._api.job import Job
from streampca._errors import MissingDataError, PlanError
from streampca._labels import provenance, survey
from streampca._labels.analysis import Analysis
from streampca._labels.preprocessing import DEVIATION, MEAN, SHARE
from streampca._labels.selection import Selection
from streampca._labels.survey import Survey, Surveyed
from streampca._labels.table import Table
from streampca._locations.location import Location
from streampca._math import products
from streampca._math.arrays import Floats, dense, divide
from streampca._math.partial_sums import PartialSums
from streampca._math.preprocessing import USUAL_TOTAL, Steps, preprocessed
from streampca._math.reference import ReferenceBaseline
from streampca._math.slab import Slab
from streampca._math.variable_features import most_variable
from streampca._options import FitOptions
from streampca._run import advice, replanning
from streampca._run.costs import Budget, Cost, Solver, feature_bytes, one_pass, total_cost
from streampca._run.plan import Plan
from streampca._solvers.gaps import read_base, values_per_sample

_BEARING = ("select", "preprocess", "target_sum", "top_features")  # On what is read.


class _Tallies(NamedTuple):
    """On the whole table's features and samples, with NaN for those that were not read."""

    n_present: xr.Variable
    mean: xr.Variable
    variance: xr.Variable
    sums: xr.Variable  # Of the raw values, if the read took whole samples.
    n_values: xr.Variable  # In each sample,
    totals: xr.Variable  # and their raw sum.


def surveyed_job(
    data: object,
    options: FitOptions,
    checkpoint: Location | None,
    progress: bool | None,
    **how: Any,
) -> Job:
    """Return the job of a fit. Its mistakes show before any survey."""
    job = job_for(data, options, checkpoint, **how)
    if not job.analysis.needs_survey:
        return job
    found, jobs = _surveyed(data, job.analysis, options, checkpoint, progress, how.get("stage", ""))
    job = job_for(found, options, checkpoint, **how)
    job.follow(jobs)
    return job


def surveyed(
    data: object,
    options: FitOptions,
    checkpoint: Location | None,
    progress: bool | None,
    side: str = "",
) -> object:
    """Return the data, with what a survey has found if its options need one."""
    is_open = options.top_features or options.clip or options.preprocess or options.select
    is_open = is_open or options.band
    if not (is_open and (analysis := Analysis(data, options)).needs_survey):
        return data
    return _surveyed(data, analysis, options, checkpoint, progress, side)[0]


def with_survey(job: Job) -> Plan:
    plan, analysis = job.plan, job.analysis
    n_bytes = (
        sum(field.nbytes for field in analysis.whole.fields.values()) * job.matrix.problem.density
    )
    if analysis.survey_purposes:
        purpose = f"an earlier read is for {' and '.join(analysis.survey_purposes)}"
        plan = replanning.after_a_read(plan, int(n_bytes), purpose)
    if job.options.clip:
        plan = replanning.after_a_read(plan, int(n_bytes), "an earlier read finds where to clip")
    if analysis.unfiltered and job.options.center:
        n_bytes = sum(field.nbytes for field in analysis.unfiltered.to_read.table.fields.values())
        purpose = "band filters anomalies, so an earlier read finds their baseline"
        plan = replanning.after_a_read(plan, int(n_bytes), purpose)
    return plan


def _surveyed(
    data: object,
    planned: Analysis,
    options: FitOptions,
    checkpoint: Location | None,
    progress: bool | None,
    side: str,
) -> tuple[Surveyed, list[Job]]:
    jobs: list[Job] = []
    plain = FitOptions(
        sample_dims=options.sample_dims,
        feature_dims=options.feature_dims,
        n_components=1,
        missing="fill_mean",
        precision=options.precision,
        memory_limit=options.memory_limit,
        cache_dir=False,
    )

    def read(analysis: Analysis, steps: Steps | None, stage: str) -> _Tallies:
        whole = "rows" if steps and steps.need_whole_samples else None
        solver = Solver("survey", _tallies, partial(_costs, whole), 1, whole)
        how: dict[str, Any] = {"may_be_lazy": False, "solver": solver, "stage": side + stage}
        how["depends_on"] = {name: str(options.summary()[name]) for name in _BEARING}
        jobs.append(Job(analysis, plain, checkpoint, accepted=advice.REGRESSION, **how))
        return _read(jobs[-1], steps, whole, stage, progress)

    found = Survey()
    if planned.unfiltered:
        missing = "fill_mean" if options.missing == "iterate" else options.missing
        unscaled = replace(options, n_components=1, solver="auto", missing=missing)
        solver = Solver("survey", read_base, partial(_costs, None), 1)
        how: dict[str, Any] = {"may_be_lazy": False, "solver": solver, "stage": f"{side}baseline"}
        jobs.append(Job(planned.unfiltered, unscaled, checkpoint, **how))
        found = Survey(baseline=_baseline(jobs[-1], progress))
    if planned.survey_purposes:
        steps = _steps_before_choice(planned.whole, options)
        measures = survey.measures_asked(planned.whole, options)
        labels = {k: x for k, x in (options.select or {}).items() if k not in measures}
        if steps and steps.need_whole_samples:
            dims = set(planned.whole.sample_dims)
            labels = {k: x for k, x in labels.items() if _varies_along(planned.whole, k, dims)}
        first = Analysis(Surveyed(data, found), replace(plain, select=labels))
        found = _concluded(read(first, steps, "survey"), planned.whole, options)
    if options.clip:
        second = Analysis(Surveyed(data, found), replace(options, clip=None, feature_weights=None))
        tallies = read(second, None, "limits")
        variance = (
            tallies.variance * (tallies.n_present - 1) / (tallies.n_present - options.ddof).clip(1)
        )
        found = found._replace(
            coords={**found.coords, MEAN: tallies.mean, DEVIATION: variance**0.5}
        )
    return Surveyed(data, found), jobs


def _baseline(job: Job, progress: bool | None) -> ReferenceBaseline:
    with job.running(progress) as x:
        request = request_for(job, x)
        found = request.base or read_base(x, request)
    if job.analysis.base:
        require_base(found.n_samples, x.shape[0], job.analysis)
    return found.take(np.argsort(x.grid.column_positions()))


def _varies_along(table: Table, name: str, dims: set[Any]) -> bool:
    coord = table.holder[name if name in table.holder.coords else name.partition(".")[0]]
    return not dims.isdisjoint(coord.dims)


def _steps_before_choice(table: Table, options: FitOptions) -> Steps | None:
    """scanpy chooses among normalised counts, so takes any logarithm back first."""
    names = options.preprocess or ()
    total = options.target_sum if isinstance(options.target_sum, float) else USUAL_TOTAL
    if names == ("pearson_residuals",):
        names = ("normalize_total",)
    elif "log1p" in names:
        names = names[: names.index("log1p")]
    elif not names and options.top_features:
        stage = next(iter(table.fields.values())).encoding.get(provenance.STAGE)
        names = ("expm1",) if stage in ("logged", "small fractions") else ()
    return Steps(names, total) if names else None


def _concluded(tallies: _Tallies, table: Table, options: FitOptions) -> Survey:
    n_samples, n_features = (int((x > 0).sum()) for x in (tallies.n_values, tallies.n_present))
    if n_samples < 2:
        raise MissingDataError("Fewer than two samples have values. Check the selection.")
    measures = {
        survey.MAF: lambda: 0.5 - abs(tallies.mean / 2 - 0.5),
        survey.MISSING: lambda: 1 - tallies.n_present / n_samples,
        survey.SAMPLE_MISSING: lambda: 1 - tallies.n_values / n_features,
    }
    coords = {name: measures[name]() for name in survey.measures_asked(table, options)}
    numbers, scale = {}, 1.0
    if options.target_sum == "median":
        numbers["total"] = float(np.median(tallies.totals.values[tallies.totals.values > 0]))
        scale = numbers["total"] / USUAL_TOTAL
    if options.preprocess == ("pearson_residuals",):
        coords[SHARE], numbers["limit"] = tallies.sums / tallies.sums.sum(), n_samples**0.5
    if options.top_features:
        known = replace(table, holder=table.holder.assign_coords(coords))
        features = Selection.of(known, options.select, "select").on(table.sample_dims, rest=True)
        is_offered = (
            ((tallies.n_present > 1) & features.mask).transpose(*tallies.n_present.dims).values
        )
        mean, variance = (
            x.values[is_offered] for x in (tallies.mean * scale, tallies.variance * scale**2)
        )
        if (mean < 0).any() or not (variance > 0).any():
            raise PlanError(
                "top_features compares each feature's variance with its mean, so is for counts "
                "that vary. For other data, choose the features with select."
            )
        chosen = np.zeros(is_offered.shape, bool)
        chosen[is_offered] = most_variable(mean, variance, options.top_features)
        coords[survey.CHOSEN] = tallies.n_present.copy(data=chosen)
    return Survey(coords, numbers)


def _read(
    job: Job, steps: Steps | None, whole: str | None, label: str, progress: bool | None
) -> _Tallies:
    with job.running(progress) as x:
        found = x.reduce(label, partial(_tallies, steps), whole)
    parts, (m, n) = [part for _, part in found.parts("features")], x.shape
    count = np.concatenate([part.present for part in parts])
    mean = np.concatenate([part.first_mean() for part in parts])
    variance = divide(np.concatenate([part.varying_squares() for part in parts]), count - 1)
    columns = (count, np.where(count, mean, np.nan), variance, found.matrix((n, 1), "sums")[:, 0])
    rows = (values_per_sample(x, found), found.matrix((m, 1), "totals")[:, 0])
    table, [name] = job.analysis.whole, job.table.fields

    def on_whole(values: Any, positions: Any, dims: Any) -> xr.Variable:
        places = [job.analysis.positions(dim) for dim in dims]
        spread = np.full([table.holder.sizes[dim] for dim in dims], np.nan)
        spread[np.ix_(*places)] = values[np.argsort(positions)].reshape([*map(len, places)])
        return xr.Variable(dims, spread)

    return _Tallies(
        *(on_whole(each, x.grid.column_positions(), table.feature_dims(name)) for each in columns),
        *(on_whole(each, x.grid.rows.positions(), table.sample_dims) for each in rows),
    )


def _tallies(steps: Steps | None, slabs: Iterable[Slab]) -> PartialSums:
    raw = PartialSums()

    def stepped(steps: Steps) -> Iterator[Slab]:
        for slab in slabs:
            block = slab.stored if hasattr(slab.stored, "nnz") else slab.values()
            if steps.need_whole_samples:
                for kind, span, axis in (("totals", slab.rows, 1), ("sums", slab.columns, 0)):
                    raw.put(kind, span, _sums(block, axis)[:, None])
            yield slab.holding(preprocessed(block, steps, (1,), slab.precision))

    return products.feature_moments(stepped(steps) if steps else slabs, refuses_gaps=False).merge(
        raw
    )


def _sums(block: Any, axis: int) -> Floats:
    if not hasattr(block, "nnz"):
        return np.nansum(block, axis, float)
    sums = (block if axis else block.T) @ np.ones(block.shape[axis])
    return _sums(dense(block), axis) if np.isnan(sums).any() else sums


def _costs(whole: str | None, budget: Budget) -> Iterator[Cost]:
    problem, (m, n) = budget.problem, budget.problem.shape
    result = feature_bytes(budget, n if whole else problem.largest_chunk[1])
    main = one_pass(
        budget, whole, shortest_slab=64, flops=0, result=result, scratch=result, slab_copies=4
    )
    held = 64 * m + 128 * n
    yield total_cost(budget, whole, "one read", (main, 1), (main, 0), held=0, driver=held, order=1)
