"""Run a solver, and turn its answer into a model or statistics."""

import warnings
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streampca._api import cautions
from streampca._api.job import Job
from streampca._api.lazy_fitting import fit_lazily
from streampca._errors import ConvergenceWarning, PlanError
from streampca._labels.coverage import Coverage
from streampca._labels.faults import in_labels
from streampca._labels.grid import Grid
from streampca._labels.metadata import Metadata
from streampca._labels.weights import feature_weights, weight_cautions
from streampca._locations.location import Location
from streampca._math import eigen, products
from streampca._math.arrays import Floats, Ints
from streampca._math.base import Base
from streampca._math.modes import Solution
from streampca._math.scale import Request, Scaling
from streampca._math.scatter import Root
from streampca._math.sketch import Sketch
from streampca._math.steps import RemoveBaseline
from streampca._matrix.matrix import Matrix
from streampca._models.model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import OF_THE_READ, FitOptions
from streampca._run import scheduler
from streampca._run.plan import Plan
from streampca._run.planner import modes_wanted
from streampca._solvers import SOLVERS, covariance, iterate
from streampca._solvers.gaps import require_samples


def fit_data(job: Job, progress: bool | None) -> tuple[PCAModel, Floats | None]:
    """Return the model; and its (m, k) scores, if they are wanted and cost no read."""
    options = job.options
    if job.is_lazy:
        request = _request(
            options, job.plan, job.metadata, _scaling(options, job.metadata.grid, None)
        )
        return fit_lazily(job, request, _notes(job), progress)
    reads, notes = 0, _notes(job)
    while True:
        with job.running(progress) as x:
            solve = SOLVERS[job.plan.solver].solve
            if options.missing == "iterate":
                solve = partial(iterate.solve, solver=solve, most_rounds=options.most_rounds)
            solution = solve(x, request_for(job, x))
            if solution.unconverged and job.plan._exact:
                job.plan, reads = job.plan._exact, reads + x.passes.reads
                continue
            model = as_model(job, x, solution, options, notes, reads)
            return model, _free_scores(x, solution, model) if job.wants_scores else None


def request_for(job: Job, x: Matrix) -> Request:
    scaling = _scaling(job.options, job.metadata.grid, job.weights).take(x.grid.column_positions())
    return job.with_base(x, _request(job.options, job.plan, job.metadata, scaling))


def as_model(
    job: Job,
    x: Matrix,
    solution: Solution,
    options: FitOptions,
    said: list[str] | None = None,
    earlier_reads: int = 0,
) -> PCAModel:
    notes = [*(_notes(job) if said is None else said), *job.plan._warnings]
    features, reads = x.grid.column_positions(), earlier_reads + x.passes.reads
    return _model(solution, features, job.metadata, options, job.plan, reads, notes)


def _notes(job: Job) -> list[str]:
    """Say what is doubtful before the read."""
    is_scaled = bool(job.options.standardize) or job.options.feature_weights is not None
    notes = cautions.of_units(job.metadata, is_scaled) + job.analysis.notes
    _warn(notes, UserWarning, depth=5)
    return notes


def _free_scores(x: Matrix, solution: Solution, model: PCAModel) -> Floats | None:
    modes = model._modes
    (m, _), k = x.shape, len(modes.variance)
    if modes.n_samples < m or 8 * m * k > x.problem.n_bytes / 8:
        return None
    if (
        solution.unit_scores is not None
        and len(solution.unit_scores) >= k
        and x.samples.weight is None
    ):
        divisor = m - model._metadata.options["ddof"]
        scores = solution.unit_scores[:k].T * np.sqrt(modes.variance * divisor)
    elif x.passes.schedule.cached_bytes:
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
    """A sketch is sized and scaled for any modes, weights and standardising in the options."""
    solver = SOLVERS.get(options.solver, covariance.COVARIANCE)
    if solver.form is None or options.first_missing == "fill_mean":
        raise PlanError(
            'Statistics merge only under solver="covariance", "svd" or "sketch", and with '
            'missing="raise", "drop_samples" or "drop_features": the others need all the data '
            "at once. Use fit."
        )
    if options.base_period:
        raise PlanError(
            "Statistics take no base_period: a part may hold none of it, and its baseline is known "
            "only once all are merged. Use fit, which finds it in the same read."
        )
    k = options.n_components if solver.form is Sketch else None
    job = Job(
        data, replace(options, solver=solver.name, n_components=k or 1), checkpoint, is_part=True
    )
    with job.running(progress) as x:
        scaling = _scaling(options, job.metadata.grid, job.weights).take(x.grid.column_positions())
        moments = covariance.moments_of(x, scaling, options.missing, solver.form)
    moments = moments.reorder(np.argsort(x.grid.column_positions()))
    origin, matrix = moments.regression.means.origin, moments.scatter.matrix
    checksum = zlib.crc32(matrix.tobytes(), zlib.crc32(origin.tobytes()))
    coverage = Coverage.of(job.table, f"{moments.counts.n_rows}-{checksum}")
    return Statistics(moments, job.metadata, (coverage,))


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
    if options.base_period:
        raise PlanError(
            "Statistics do not keep a base_period's samples apart. Fit the data itself."
        )
    if not options.center and statistics._metadata.design.label_names:
        raise PlanError("center=False removes no baseline, and these statistics were read for one.")
    require_samples(statistics.count, options.ddof)
    statistics._metadata.design.refuse_collinear(moments.regression)
    m, n = statistics.count, len(moments.counts.present)
    k, limit = modes_wanted(m, n, options), scheduler.resources(options.memory_limit).driver_memory
    peak = 8 * n * n * (6 if solver.form is Root else 1) + 32 * n * k
    if isinstance(sketch := moments.scatter, Sketch):
        if (options.n_components or 0) > sketch.size:
            raise PlanError(f"This sketch keeps {sketch.size:,} modes, not {k:,}. Ask for fewer.")
        k = min(k, sketch.size)
        peak = 32 * n * (sketch.size + k)
    reason = "the statistics hold all that it needs"
    return Plan(solver.name, reason, m, n, k, 0, 0, 0, 0, peak, peak, limit)


def fit_statistics(
    statistics: Statistics,
    options: FitOptions,
    said: Sequence[str] = (),
    weights: Floats | None = None,
) -> PCAModel:
    """A stream has found its weights, and may have `said` something, at its first batch."""
    plan, metadata = plan_statistics(statistics, options), statistics._metadata
    read = {k: metadata.options[k] for k in ("sample_dims", "feature_dims", *OF_THE_READ)}
    read["center"] = options.center and metadata.options["center"]
    metadata = replace(metadata, options=options.summary() | read)
    if weights is None:
        weights = feature_weights(options.feature_weights, metadata.grid)
    notes = cautions.of_units(metadata, bool(options.standardize) or weights is not None)
    notes += weight_cautions(options.feature_weights, metadata.grid)
    _warn(notes, UserWarning)
    request = _request(options, plan, metadata, _scaling(options, metadata.grid, weights))
    request = request if read["center"] else request._replace(base=Base.zero(metadata.grid.size))
    with in_labels(metadata.grid):
        n_groups = metadata.design.n_groups
        solution = covariance.modes_of(
            *covariance.about_baseline(statistics._moments, request, n_groups)
        )
    return _model(
        solution, np.arange(metadata.grid.size), metadata, options, plan, 0, [*said, *notes]
    )


def _scaling(options: FitOptions, grid: Grid, weights: Floats | None) -> Scaling:
    fields = grid.field_numbers() if options.standardize == "field" else None
    return Scaling(options.standardize is True, weights, fields)


def _request(options: FitOptions, plan: Plan, metadata: Metadata, scaling: Scaling) -> Request:
    return Request(
        scaling,
        plan.n_components,
        options.variance_fraction,
        options.first_missing if options.missing == "iterate" else metadata.options["missing"],
        options.ddof,
        metadata.findings["product_rounding"],
        metadata.findings["stored_rounding"],
        options.seed,
        options.tol,
        plan._most_passes or options.most_passes,
    )


def _model(
    solution: Solution,
    features: Ints,
    metadata: Metadata,
    options: FitOptions,
    plan: Plan,
    reads: int,
    notes: list[str],
) -> PCAModel:
    """Put the features in the grid's order, fix the signs, and say what the user should know."""
    modes, counts, design = solution.modes, solution.counts, metadata.design
    if (np.diff(features) < 0).any():
        order = np.argsort(features)
        modes, counts = modes.take(order), counts._replace(present=counts.present[order])
    if design.groups is not None and len(solution.groups) < len(design.groups):
        # A group whose samples were all left out has no mean, so the model has not seen it.
        baseline = modes.baseline._replace(mean=modes.baseline.mean[solution.groups])
        modes = modes._replace(baseline=baseline)
        design = replace(design, groups=design.groups[solution.groups])
    signs = eigen.signs(modes.components, metadata.grid.canonical_order())[:, None]
    for maps in (modes.components, modes.patterns):
        maps *= signs
    if solution.unit_scores is not None:
        solution.unit_scores[: len(signs)] *= signs[: len(solution.unit_scores)]

    solution = solution._replace(modes=modes, counts=counts)
    inaccuracies = list(cautions.of_accuracy(solution, options, plan, metadata, reads))
    omissions = list(cautions.of_omissions(solution, options, metadata))
    _warn(inaccuracies, ConvergenceWarning, depth=5)
    _warn(omissions, UserWarning, depth=5)
    n_gaps = int((counts.n_rows - counts.present[counts.seen]).sum())
    findings = {
        **{key: x for key, x in metadata.findings.items() if key in ("period", "base_period")},
        "solver": plan.solver,
        "reads": reads,
        "variances": [*modes.variance.tolist(), *solution.next_variances],
        "empty_samples": max(metadata.findings["n_offered"] - counts.n_rows, 0),
        "dropped_samples": counts.n_rows - modes.n_samples,
        "dropped_features": int(np.count_nonzero(counts.present) - counts.seen.sum()),
        "filled_values": n_gaps if metadata.options["missing"] in ("fill_mean", "iterate") else 0,
        "rounds": solution.rounds,
        "warnings": notes + omissions + inaccuracies,
    }
    return PCAModel(modes, replace(metadata, design=design, findings=findings))


def _warn(texts: list[str], category: type[Warning], depth: int = 4) -> None:
    for text in texts:
        warnings.warn(text, category, stacklevel=depth)
