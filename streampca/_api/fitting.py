"""Run a solver, and turn its answer into a model or statistics."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streampca._api import choosing, fit_warnings, measuring, redoing
from streampca._api.job import Job
from streampca._api.lazy_fitting import fit_lazily
from streampca._api.modelling import model_of, request_of
from streampca._errors import PlanError, warn
from streampca._labels.coverage import Coverage
from streampca._labels.faults import in_labels
from streampca._labels.weights import feature_weights, weight_warnings
from streampca._locations.location import Location
from streampca._math import products
from streampca._math.arrays import Floats
from streampca._math.faults import GapsFound
from streampca._math.gaps import POLICIES
from streampca._math.modes import Solution
from streampca._math.moments import Moments
from streampca._math.reference import ReferenceBaseline
from streampca._math.scale import Request
from streampca._math.scatter import RFactor
from streampca._math.sketch import Sketch
from streampca._math.steps import RemoveBaseline
from streampca._matrix.matrix import Matrix
from streampca._models.pca_model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import OF_THE_READ, FitOptions
from streampca._run import advice, replanning, scheduler
from streampca._run.plan import Plan
from streampca._run.planner import modes_wanted
from streampca._solvers import SOLVERS, covariance, iterate, moments_pass
from streampca._solvers.gaps import require_samples


class Fitted(NamedTuple):
    model: PCAModel
    scores: Floats | None = None  # (m, k), if they are wanted and cost no read
    statistics: Statistics | None = None  # If they are wanted, and the solver found them.


def fit_data(job: Job, progress: bool | None) -> tuple[PCAModel, Floats | None]:
    """Return the model; and its (m, k) scores, if they are wanted and cost no read."""
    return fit_precisely(job, progress)[:2]


def fit_precisely(job: Job, progress: bool | None, wants_statistics: bool = False) -> Fitted:
    """Fit, and fit again more precisely until every mode is right or null."""
    warnings = _early_warnings(job)
    while True:
        try:
            if not job.is_lazy:
                return _fit(job, warnings, progress, wants_statistics)
            request = request_of(job.options, job.plan, job.metadata, None, None)
            return Fitted(*fit_lazily(job, request, warnings, progress))
        except redoing.Imprecise as found:
            job = redoing.next_job(job, found)
        except choosing.AllAboveNoise:
            job = choosing.next_job(job)


def _fit(job: Job, warnings: list[str], progress: bool | None, wants_statistics: bool) -> Fitted:
    with solved(job, progress, keeps_excerpt=True) as (x, solution):
        redoing.require_precise_steps(job, solution.modes)
        sampling, options = None, job.options
        if job.chooses_modes:
            sampling = measuring.of_fit(job, x, solution, solution.modes)
            solution = choosing.truncated(solution, sampling())
            options = replace(options, n_components=len(solution.modes.variance))
        if solution.n_resolved < len(solution.modes.variance):
            raise redoing.Unresolved(solution.n_resolved)
        model = as_model(job, x, solution, options, warnings)
        sampling = sampling or measuring.of_fit(job, x, solution, model._modes)
        model = PCAModel(model._decomposition.with_metadata(sampling=sampling))
        scores = _free_scores(x, solution, model) if job.wants_scores else None
    moments = solution.moments if wants_statistics else None
    return Fitted(model, scores, moments and _as_statistics(job, x, moments))


@contextmanager
def solved(
    job: Job, progress: bool | None, keeps_excerpt: bool = False
) -> Iterator[tuple[Matrix, Solution]]:
    """Run the plan's solver, or the exact one that takes over. The matrix can still be read."""
    options = job.options
    while True:
        with job.running(progress, keeps_excerpt) as x:
            solve = SOLVERS[job.plan.solver].solve
            if options.missing == "iterate":
                rounds, memory = options.most_rounds, job.plan.memory_limit
                solve = partial(iterate.solve, solver=solve, most_rounds=rounds, memory=memory)
            solution = solve(x, request_for(job, x))
            if not (solution.unconverged and job.plan._exact):
                yield x, solution
                return
            job.plan = job.plan._exact


def request_for(job: Job, x: Matrix) -> Request:
    features = x.grid.column_positions()
    return job.with_base(x, request_of(job.options, job.plan, job.metadata, job.weights, features))


def as_model(
    job: Job, x: Matrix, solution: Solution, options: FitOptions, early: list[str] | None = None
) -> PCAModel:
    if job.analysis.base is not None:
        fit_warnings.require_base(solution.n_in_base, solution.modes.n_samples, job.analysis)
    warnings = [*(_early_warnings(job) if early is None else early), *job.plan._warnings]
    features = x.grid.column_positions()
    return model_of(
        solution, features, job.metadata, options, job.plan, job.reads, warnings, job.accepted
    )


def _early_warnings(job: Job) -> list[str]:
    """Say what is doubtful before the read."""
    warnings = fit_warnings.of_units(job.metadata, job.options) + job.analysis.warnings
    warn(*warnings)
    return [*job.analysis.whole.warnings, *warnings]


def _free_scores(x: Matrix, solution: Solution, model: PCAModel) -> Floats | None:
    modes = model._modes
    (m, _), k = x.shape, len(modes.variance)
    if modes.n_samples < m or 8 * m * k > x.problem.n_bytes / 8:
        return None
    if solution.counts.has_gaps:  # The fit filled them, and `transform` does not.
        return None
    if (
        solution.unit_scores is not None
        and len(solution.unit_scores) >= k
        and x.samples.weight is None
    ):
        divisor = m - model._metadata.options["ddof"]
        scores = solution.unit_scores[:k].T * np.sqrt(modes.variance * divisor)
    elif x.passes.schedule.cached_bytes or x.passes.schedule.share_on_disk:
        modes = modes.take(x.grid.column_positions())
        operand = np.nan_to_num(modes.components * modes.factor).T
        anomalies = x.map(RemoveBaseline.of(modes.baseline, modes.feature_variance, fills=True))
        scores = anomalies.reduce("scores", partial(products.times, matrix=operand)).matrix((m, k))
    else:
        return None
    return scores[np.argsort(x.grid.rows.positions())]


def accumulate_data(
    data: object, options: FitOptions, checkpoint: Location | None, progress: bool | None
) -> Statistics:
    return accumulate_part(part_job(data, options, checkpoint, advice.STATISTICS), progress)


def part_job(
    data: object, options: FitOptions, checkpoint: Location | None, accepted: advice.Accepted
) -> Job:
    """A sketch is sized and scaled for any modes, weights and standardising in the options."""
    solver = SOLVERS.get(options.solver, covariance.COVARIANCE)
    if solver.form is None or POLICIES[options.missing].fills:
        raise PlanError(
            'Statistics merge only under solver="covariance", "svd" or "sketch", and with '
            'missing="raise", "drop_samples" or "drop_features": the others need all the data '
            "at once. Use fit."
        )
    if solver.form is Sketch and choosing.is_auto(options):
        raise PlanError("A sketch is sized before its read. Give n_components a number.")
    k = options.n_components if solver.form is Sketch else None
    options = replace(options, solver=solver.name, n_components=k or 1)
    job = Job(data, options, checkpoint, is_part=True, accepted=accepted)
    if job.analysis.needs_survey:
        raise _needs_all([*job.analysis.survey_purposes, "clip" if options.clip else "band"][0])
    return job


def _needs_all(option: str) -> PlanError:
    return PlanError(
        f"{option} needs a read of all the samples before the fit's own, which batches and "
        "statistics cannot give. Fit a stored array."
    )


def accumulate_part(job: Job, progress: bool | None) -> Statistics:
    while True:
        with job.running(progress) as x:
            options, features = job.options, x.grid.column_positions()
            request = request_of(options, job.plan, job.metadata, job.weights, features)
            form, base = SOLVERS[options.solver].form, None
            if job.analysis.base is None:
                moments = moments_pass.moments_of(x, request.scaling, request.gaps, form)
            else:
                moments, request = moments_pass.read_moments(
                    x, request._replace(n_components=len(features)), form
                )
                assert request.base is not None
                fit_warnings.require_base(
                    request.base.n_samples, moments.counts.n_complete, job.analysis
                )
                base = request.base.take(np.argsort(features))
            if options.missing == "raise" and moments.counts.has_gaps:
                raise GapsFound(moments.counts, True)
        if not (redoing.preprocesses_in_float32(job) and redoing.has_far_features(moments)):
            return _as_statistics(job, x, moments, base)
        job = redoing.next_job(job, redoing.Rounded())


def _as_statistics(
    job: Job, x: Matrix, moments: Moments, base: ReferenceBaseline | None = None
) -> Statistics:
    moments = moments.reorder(np.argsort(x.grid.column_positions()))
    origin, matrix = moments.regression.means.origin, moments.scatter.matrix
    checksum = zlib.crc32(matrix.tobytes(), zlib.crc32(origin.tobytes()))
    coverage = Coverage.of(job.analysis.fitted.table, f"{moments.counts.n_rows}-{checksum}")
    diagnostics = job.metadata.diagnostics | {
        "warnings": [*job.analysis.whole.warnings, *job.analysis.warnings]
    }
    return Statistics(moments, replace(job.metadata, diagnostics=diagnostics), (coverage,), base)


def plan_statistics(statistics: Statistics, options: FitOptions) -> Plan:
    """The read is done, so only the eigenproblem is left."""
    moments, stored = statistics._moments, statistics._metadata.options
    [solver] = (each for each in SOLVERS.values() if each.form is type(moments.scatter))
    fixed = {name: stored[name] for name in OF_THE_READ} | {"solver": solver.name}
    for name, value in fixed.items():
        given = options.summary()[name]
        if given not in (value, getattr(FitOptions(), name)):
            raise PlanError(
                f"These statistics were read with {name}={value!r}, which cannot become "
                f"{given!r} without the data. Pass it to accumulate instead."
            )
    for name in (name for name in ("top_features", "clip", "band") if getattr(options, name)):
        raise _needs_all(name)
    if stored["base_period"] and statistics._base is None:
        raise PlanError("These statistics lack their base_period. Merge the part that has it.")
    if not options.center and (statistics._metadata.design.label_names or statistics._base):
        raise PlanError("center=False removes no baseline, and these statistics were read for one.")
    require_samples(statistics.count, options.ddof)
    statistics._metadata.design.refuse_collinear(moments.regression)
    m, n = statistics.count, len(moments.counts.present)
    if choosing.is_auto(options):
        choosing.require_undated(statistics._metadata.is_dated)
        options = replace(options, n_components=None)
    k, limit = modes_wanted(m, n, options), scheduler.resources(options.memory_limit).driver_memory
    peak = 8 * n * n * (6 if solver.form is RFactor else 1) + 32 * n * k
    if isinstance(sketch := moments.scatter, Sketch):
        if (options.n_components or 0) > sketch.size:
            raise PlanError(f"This sketch keeps {sketch.size:,} modes, not {k:,}. Ask for fewer.")
        k = min(k, sketch.size)
        peak = 32 * n * (sketch.size + k)
    return replanning.of_statistics(solver.name, (m, n), k, peak, limit)


def fit_statistics(
    statistics: Statistics,
    options: FitOptions,
    weights: Floats | None = None,
    accepted: advice.Accepted = advice.FIT_OF_STATISTICS,
) -> PCAModel:
    """A stream has found its weights at its first batch."""
    plan, metadata = plan_statistics(statistics, options), statistics._metadata
    read = {k: metadata.options[k] for k in ("sample_dims", "feature_dims", *OF_THE_READ)}
    read["center"] = options.center and metadata.options["center"]
    metadata, grid = replace(metadata, options=options.summary() | read), metadata.grid
    if weights is None:
        weights = feature_weights(options.feature_weights, grid)
    warnings = fit_warnings.of_units(metadata, options) + weight_warnings(
        options.feature_weights, grid
    )
    warn(*warnings)
    warnings = list(dict.fromkeys([*metadata.diagnostics.get("warnings", ()), *warnings]))
    features = np.arange(grid.size)
    request = request_of(options, plan, metadata, weights, features)
    base = statistics._base if read["center"] else ReferenceBaseline.zero(grid.size)
    request = request._replace(base=base)
    with in_labels(grid, groups=metadata.design.groups, policies=accepted.missing):
        n_groups = metadata.design.n_groups
        solution = covariance.modes_of(
            *moments_pass.about_baseline(statistics._moments, request, n_groups)
        )
    sampling = measuring.of_moments(statistics._moments, solution.modes, metadata)
    if choosing.is_auto(options):
        try:
            solution = choosing.truncated(solution, sampling())
        except choosing.AllAboveNoise:
            raise PlanError(
                f"All {plan.n_components:,} modes of this sketch stand above noise. Pass "
                f"n_components={plan.n_components} to accept these."
            ) from None
        options = replace(options, n_components=len(solution.modes.variance))
    if solution.n_resolved < len(solution.modes.variance):
        raise redoing.refusal_of_statistics(solution.n_resolved, metadata, accepted)
    metadata = replace(metadata, sampling=sampling)
    return model_of(solution, features, metadata, options, plan, 0, warnings, accepted)
