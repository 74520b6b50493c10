"""Put options to a solver as a request, and turn its answer into a model."""

from dataclasses import replace
from typing import Any

import numpy as np

from streampca._api import fit_warnings
from streampca._errors import ConvergenceWarning, warn
from streampca._labels.grid import Grid
from streampca._labels.metadata import Metadata
from streampca._math import eigen
from streampca._math.arrays import Floats, Ints
from streampca._math.gaps import POLICIES
from streampca._math.modes import Filling, Solution, Validation
from streampca._math.scale import Request, Scaling
from streampca._models.decomposition import Decomposition
from streampca._models.pca_model import PCAModel
from streampca._options import FitOptions
from streampca._run.advice import Accepted
from streampca._run.plan import Plan

_KEPT_DIAGNOSTICS = ("period", "base_period", "redone", "input")


def request_of(
    options: FitOptions,
    plan: Plan,
    metadata: Metadata,
    weights: Floats | None,
    features: Ints | None,
) -> Request:
    """`features` holds the grid's number for each column; a lazy fit has none."""
    grid, diagnostics = metadata.grid, metadata.diagnostics
    fields = grid.field_numbers(options.field_dims) if options.standardize == "field" else None
    scaling, stored = (
        # Clipped values keep the deviations that they had before, which are among the weights.
        Scaling(
            options.standardize is True and not options.clip,
            weights,
            fields,
            options.standardize == "binomial",
        ),
        diagnostics["stored_rounding"],
    )
    if features is not None:
        scaling = scaling.take(features)
        if len(set((each := diagnostics.get("field_rounding", {})).values())) > 1:
            by_field = np.array([each[str(name)] for name in grid.templates])
            stored = by_field[grid.field_numbers()[features]]
    return Request(
        scaling,
        plan.n_components,
        options.variance_fraction,
        POLICIES[metadata.options["missing"]],
        options.ddof,
        diagnostics["product_rounding"],
        stored,
        options.seed,
        options.tol,
        plan._most_passes or options.most_passes,
        has_long_integers=diagnostics.get("has_long_integers", False),
        spare_bytes=max(plan.memory_limit - plan.peak_bytes, 0),
    )


def kept_diagnostics(metadata: Metadata) -> dict[str, Any]:
    """Return what a model repeats of all that was found before the solve."""
    return {key: x for key, x in metadata.diagnostics.items() if key in _KEPT_DIAGNOSTICS}


def model_of(
    solution: Solution,
    features: Ints,
    metadata: Metadata,
    options: FitOptions,
    plan: Plan,
    reads: int,
    warnings: list[str],
    accepted: Accepted,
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
    inaccuracies = list(fit_warnings.of_convergence(solution, options, reads, accepted))
    omissions = list(fit_warnings.of_omissions(solution, metadata, accepted))
    if accepted.modes == "n_components":  # The modes of an analysis's basis are not its own.
        omissions += fit_warnings.of_mode_count(modes, options, plan)
    warn(*inaccuracies, category=ConvergenceWarning)
    warn(*omissions)
    n_gaps = int((counts.n_rows - counts.present[counts.seen]).sum())
    diagnostics = {
        **kept_diagnostics(metadata),
        "solver": plan.solver,
        "reads": reads,
        "variances": [*modes.variance.tolist(), *solution.next_variances],
        "empty_samples": max(metadata.diagnostics["n_offered"] - counts.n_rows, 0),
        "dropped_samples": counts.n_rows - modes.n_samples,
        "dropped_features": int(np.count_nonzero(counts.present) - counts.seen.sum()),
        "filled_values": n_gaps if metadata.options["missing"] in ("fill_mean", "iterate") else 0,
        "rounds": solution.rounds,
        "spectrum": _spectrum(solution),
        "warnings": warnings + omissions + inaccuracies,
    }
    if modes.filling and solution.validation:
        diagnostics["filling"] = _filling(
            modes.filling, solution.validation, features, metadata.grid
        )
    return PCAModel(Decomposition(modes, replace(metadata, design=design, diagnostics=diagnostics)))


def _spectrum(solution: Solution) -> dict[str, Any]:
    """Return what control limits need beside the modes."""
    return {
        "concentration": solution.concentration,
        "further": list(solution.further_variances),
        "equivalent_samples": solution.counts.equivalent_samples,
    }


def _filling(
    filling: Filling, validation: Validation, features: Ints, grid: Grid
) -> dict[str, Any]:
    """Each variable has its own error, as they may differ in units."""
    fields = grid.field_numbers()[features]
    counts, squares = (np.bincount(fields, each) for each in validation.misses.T)
    return {
        "modes": len(filling.variance),
        "most_modes": validation.most_modes,
        "held_out": int(counts.sum()),
        "rms_error": [float(np.sqrt(x / n)) if n else None for x, n in zip(squares, counts)],
        "noise": filling.noise,
    }
