"""Run a solver, and turn its answer into a model."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streampca._api.job import Job, mixed_units_warning
from streampca._errors import ConvergenceWarning, PlanError, listing
from streampca._labels.faults import in_labels, worst_features
from streampca._labels.weights import feature_weights
from streampca._locations.location import Location
from streampca._math import eigen
from streampca._math.arrays import Floats, Ints
from streampca._math.baseline import Scaling
from streampca._math.modes import Modes, Request
from streampca._models.model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import FitOptions
from streampca._run import scheduler
from streampca._run.plan import Plan
from streampca._run.planner import plan_for_statistics
from streampca._solvers import exact
from streampca._solvers.randomized import Iteration, by_krylov
from streampca._solvers.survey import Solution, Tally, require_samples
from streampca._store.provenance import Provenance


def fit_data(job: Job, checkpoint: Location | None, progress: bool | None) -> PCAModel:
    options = job.options
    notes = mixed_units_warning(job.about, options.standardize or job.weights is not None)
    passes = job.passes(checkpoint, progress)
    plan, about = job.plan, job.with_facts()
    features = job.matrix.column_positions()
    request = _request(options, plan, about, None if job.weights is None else job.weights[features])
    with in_labels(about.grid, features):
        if plan.solver == "gram":
            solution = exact.by_gram(passes, request, options.missing)
        elif plan.solver == "randomized":
            iteration = Iteration(options.seed, options.tol, plan.passes)
            solution = by_krylov(passes, request, options.missing, iteration)
        else:
            solution = exact.by_moments(passes, request, options.missing, plan.solver == "svd")
    return _model(solution, features, about, options, plan, passes.reads, notes)


def plan_statistics(statistics: Statistics, options: FitOptions) -> Plan:
    moments, stored = statistics._moments, statistics._about.options
    solver = "svd" if moments.is_root else "covariance"
    fixed = {name: stored[name] for name in ("groupby", "detrend", "missing", "precision")}
    for name, value in (fixed | {"solver": solver}).items():
        given = options.summary()[name]
        if given not in (value, getattr(FitOptions(), name)):
            raise PlanError(
                f"These statistics were read with {name}={value!r}, which cannot become "
                f"{given!r} without the data. Pass it to accumulate instead."
            )
    require_samples(statistics.count, options.ddof)
    shape = (statistics.count, len(moments.present))
    return plan_for_statistics(solver, shape, scheduler.resources(options.memory_limit), options)


def fit_statistics(statistics: Statistics, options: FitOptions) -> PCAModel:
    plan, about = plan_statistics(statistics, options), statistics._about
    of_pass = ("sample_dims", "feature_dims", "groupby", "detrend", "missing", "precision")
    about = replace(about, options=options.summary() | {key: about.options[key] for key in of_pass})
    weights = feature_weights(options.feature_weights, about.grid, None)
    notes = mixed_units_warning(about, options.standardize or weights is not None)
    request = _request(options, plan, about, weights)
    with in_labels(about.grid):
        solution = exact.from_moments(statistics._moments, request, about.options["missing"])
    return _model(solution, np.arange(about.grid.size), about, options, plan, 0, notes)


def _request(options: FitOptions, plan: Plan, about: Provenance, weights: Floats | None) -> Request:
    return Request(
        Scaling(options.standardize, weights, options.ddof),
        plan.n_components,
        options.variance_fraction,
        about.facts["product_rounding"],
        about.facts["stored_rounding"],
    )


def _model(
    solution: Solution,
    features: Ints,
    about: Provenance,
    options: FitOptions,
    plan: Plan,
    reads: int,
    notes: list[str],
) -> PCAModel:
    """Put the features in the grid's order, fix the signs, and say what the user should know."""
    modes, tally = solution.modes, solution.tally
    if (np.diff(features) < 0).any():
        order = np.argsort(features)
        modes, tally = modes.take(order), tally._replace(present=tally.present[order])
    modes, about = _without_empty_groups(modes, about)
    signs = eigen.signs(modes.components, about.grid.canonical_order())[:, None]
    for maps in (modes.components, modes.patterns):
        maps *= signs

    doubts = _doubts(solution, options, plan, about)
    for text in doubts:
        warnings.warn(text, ConvergenceWarning, stacklevel=4)
    remarks = list(_remarks(modes, tally, about, options))
    for text in remarks:
        warnings.warn(text, stacklevel=4)
    n_gaps = int((tally.n_rows - tally.present[tally.present > 0]).sum())
    facts = {
        "solver": plan.solver,
        "reads": reads,
        "variances": [*modes.variance.tolist(), *modes.following],
        "empty_samples": max(about.facts["n_offered"] - tally.n_rows, 0),
        "dropped_samples": tally.n_rows - modes.n_samples,
        "filled_values": n_gaps if about.options["missing"] == "fill_mean" else 0,
        "warnings": notes + remarks + doubts,
    }
    return PCAModel(modes, replace(about, facts=facts))


def _without_empty_groups(modes: Modes, about: Provenance) -> tuple[Modes, Provenance]:
    """A group whose samples were all left out has no mean, so the model has not seen it."""
    groups, counts = about.design.groups, modes.group_counts
    if groups is None or counts is None or counts.all():
        return modes, about
    baseline = modes.baseline._replace(mean=modes.baseline.mean[counts > 0])
    design = replace(about.design, groups=groups[counts > 0])
    return modes._replace(baseline=baseline), replace(about, design=design)


def _remarks(modes: Modes, tally: Tally, about: Provenance, options: FitOptions) -> Iterator[str]:
    if n_dropped := tally.n_rows - modes.n_samples:
        yield (
            f"Dropped {n_dropped:,} of {tally.n_rows:,} samples for their gaps. The worst "
            f"features: {worst_features(about.grid, tally.present, tally.n_rows)}."
        )
    k = len(modes.variance)
    if options.variance_fraction is None and k < (options.n_components or 0):
        yield (
            f"n_components={options.n_components} is more modes than exist once the samples and "
            f"features with no values are left out. The model has all {k}."
        )


def _doubts(solution: Solution, options: FitOptions, plan: Plan, about: Provenance) -> list[str]:
    modes, doubts = solution.modes, []
    if solution.unconverged:
        assert modes.residual is not None
        doubts.append(
            f"Modes {listing(solution.unconverged)} have not converged in {plan.passes} passes: "
            f"the largest residual is {modes.residual.max():.1e}. Raise max_passes, or use an "
            "exact solver."
        )
    if solution.first_blurred and plan.solver != "svd":
        is_single = about.facts["product_rounding"] > 1e-10
        doubts.append(
            f"From mode {solution.first_blurred} on, eigenvalues are near the rounding level of "
            f"the {plan.solver} solver, or are zero. If those modes matter, pass "
            + ('precision="double" or solver="svd".' if is_single else 'solver="svd".')
        )
    reached = modes.variance.sum() / (modes.total_variance or np.nan)
    is_capped = len(modes.variance) == plan.n_components < min(modes.n_samples - 1, plan.n_features)
    if options.n_components is None and is_capped and reached < (options.variance_fraction or 0):
        doubts.append(
            f"The {plan.n_components} modes sought explain {reached:.1%} of the variance, short of "
            f"variance_fraction={options.variance_fraction}. Pass a larger n_components as the cap."
        )
    return doubts
