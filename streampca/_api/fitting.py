"""Run a solver, and turn its answer into a model or statistics."""

import warnings
import zlib
from dataclasses import replace

import numpy as np

from streampca._api import cautions
from streampca._api.job import Job
from streampca._errors import ConvergenceWarning, PlanError
from streampca._labels.coverage import Coverage
from streampca._labels.faults import in_labels
from streampca._labels.metadata import Metadata
from streampca._labels.weights import feature_weights
from streampca._locations.location import Location
from streampca._math import eigen
from streampca._math.arrays import Floats, Ints
from streampca._math.modes import Solution
from streampca._math.scale import Request, Scaling
from streampca._math.scatter import Root
from streampca._models.model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import FitOptions
from streampca._run import scheduler
from streampca._run.plan import Plan
from streampca._run.planner import modes_wanted
from streampca._solvers import SOLVERS, covariance
from streampca._solvers.gaps import require_samples

_OPTIONS_OF_THE_READ = ("groupby", "detrend", "missing", "precision")


def fit_data(job: Job, progress: bool | None) -> PCAModel:
    options, weights = job.options, job.weights
    notes = cautions.of_units(job.metadata, options.standardize or weights is not None)
    _warn(notes, UserWarning)
    with job.running(progress) as x:
        features = x.grid.column_positions()
        weights = None if weights is None else weights[features]
        request = _request(options, job.plan, job.metadata, weights)
        solution = SOLVERS[job.plan.solver].solve(x, request)
    notes += job.plan._warnings
    return _model(solution, features, job.metadata, options, job.plan, x.passes.reads, notes)


def accumulate_data(
    data: object, options: FitOptions, checkpoint: Location | None, progress: bool | None
) -> Statistics:
    solver = SOLVERS.get(options.solver, covariance.COVARIANCE)
    if solver.form is None or options.missing == "fill_mean":
        raise PlanError(
            'Statistics merge only under solver="covariance" or "svd", and with missing="raise" '
            'or "drop_samples": the others need all the data at once. Use fit.'
        )
    job = Job(data, replace(options, solver=solver.name, n_components=1), checkpoint, 1)
    with job.running(progress) as x:
        moments = covariance.moments_of(x, Scaling(), options.missing, solver.form)
    moments = moments.reorder(np.argsort(x.grid.column_positions()))
    origin, matrix = moments.regression.means.origin, moments.scatter.matrix
    checksum = zlib.crc32(matrix.tobytes(), zlib.crc32(origin.tobytes()))
    coverage = Coverage.of(job.table, f"{moments.counts.n_rows}-{checksum}")
    return Statistics(moments, job.metadata, (coverage,))


def plan_statistics(statistics: Statistics, options: FitOptions) -> Plan:
    """The read is done, so only the eigenproblem is left."""
    moments, stored = statistics._moments, statistics._metadata.options
    [solver] = (each for each in SOLVERS.values() if each.form is type(moments.scatter))
    fixed = {name: stored[name] for name in _OPTIONS_OF_THE_READ} | {"solver": solver.name}
    for name, value in fixed.items():
        given = options.summary()[name]
        if given not in (value, getattr(FitOptions(), name)):
            raise PlanError(
                f"These statistics were read with {name}={value!r}, which cannot become "
                f"{given!r} without the data. Pass it to accumulate instead."
            )
    require_samples(statistics.count, options.ddof)
    m, n = statistics.count, len(moments.counts.present)
    k, limit = modes_wanted(m, n, options), scheduler.resources(options.memory_limit).driver_memory
    peak = 8 * n * n * (6 if solver.form is Root else 1) + 32 * n * k
    reason = "the statistics hold all that it needs"
    return Plan(solver.name, reason, m, n, k, 0, 0, 0, 0, peak, peak, limit)


def fit_statistics(statistics: Statistics, options: FitOptions) -> PCAModel:
    plan, metadata = plan_statistics(statistics, options), statistics._metadata
    read = {k: metadata.options[k] for k in ("sample_dims", "feature_dims", *_OPTIONS_OF_THE_READ)}
    metadata = replace(metadata, options=options.summary() | read)
    weights = feature_weights(options.feature_weights, metadata.grid, None)
    notes = cautions.of_units(metadata, options.standardize or weights is not None)
    _warn(notes, UserWarning)
    request = _request(options, plan, metadata, weights)
    with in_labels(metadata.grid):
        solution = covariance.from_moments(statistics._moments, request, metadata.design.n_groups)
    return _model(solution, np.arange(metadata.grid.size), metadata, options, plan, 0, notes)


def _request(
    options: FitOptions, plan: Plan, metadata: Metadata, weights: Floats | None
) -> Request:
    return Request(
        Scaling(options.standardize, weights),
        plan.n_components,
        options.variance_fraction,
        metadata.options["missing"],
        options.ddof,
        metadata.findings["product_rounding"],
        metadata.findings["stored_rounding"],
        options.seed,
        options.tol,
        options.most_passes,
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
        modes, design = (
            modes._replace(baseline=baseline),
            replace(design, groups=design.groups[solution.groups]),
        )
    signs = eigen.signs(modes.components, metadata.grid.canonical_order())[:, None]
    for maps in (modes.components, modes.patterns):
        maps *= signs

    solution = solution._replace(modes=modes, counts=counts)
    inaccuracies = list(cautions.of_accuracy(solution, options, plan, metadata, reads))
    omissions = list(cautions.of_omissions(solution, options, metadata))
    _warn(inaccuracies, ConvergenceWarning, depth=5)
    _warn(omissions, UserWarning, depth=5)
    n_gaps = int((counts.n_rows - counts.present[counts.seen]).sum())
    findings = {
        "solver": plan.solver,
        "reads": reads,
        "variances": [*modes.variance.tolist(), *solution.next_variances],
        "empty_samples": max(metadata.findings["n_offered"] - counts.n_rows, 0),
        "dropped_samples": counts.n_rows - modes.n_samples,
        "filled_values": n_gaps if metadata.options["missing"] == "fill_mean" else 0,
        "warnings": notes + omissions + inaccuracies,
    }
    return PCAModel(modes, replace(metadata, design=design, findings=findings))


def _warn(texts: list[str], category: type[Warning], depth: int = 4) -> None:
    for text in texts:
        warnings.warn(text, category, stacklevel=depth)
