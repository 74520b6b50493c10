"""What the user should know of a fit. Each text is a warning, and is kept in the model."""

from collections.abc import Iterator

import numpy as np

from streampca._errors import listing
from streampca._labels.faults import worst_features
from streampca._labels.metadata import Metadata
from streampca._math.modes import Solution
from streampca._options import FitOptions
from streampca._run.plan import Plan
from streampca._solvers import SOLVERS

_HARMLESS_GAPS = 0.005


def of_units(metadata: Metadata, is_scaled: bool) -> list[str]:
    templates = metadata.grid.templates
    units = {name: str(x.attrs["units"]) for name, x in templates.items() if "units" in x.attrs}
    if is_scaled or len(set(units.values())) < 2:
        return []
    return [
        f"The variables have different units ({listing(f'{k}: {v}' for k, v in units.items())}), "
        "so the one with the largest numbers will dominate. Pass standardize=True, or "
        "feature_weights."
    ]


def of_omissions(solution: Solution, options: FitOptions, metadata: Metadata) -> Iterator[str]:
    (present, n_rows), k = solution.counts[:2], len(solution.modes.variance)
    if n_dropped := n_rows - solution.modes.n_samples:
        yield (
            f"Dropped {n_dropped:,} of {n_rows:,} samples for their gaps. The worst "
            f"features: {worst_features(metadata.grid, present, n_rows)}."
        )
    gaps = 1 - present.sum() / (n_rows * np.count_nonzero(present))
    if metadata.options["missing"] == "fill_mean" and gaps > _HARMLESS_GAPS:
        yield (
            f"{gaps:.0%} of the values were filled with the mean, which can lower the variances by "
            f'as much as {1 - (1 - gaps) ** 2:.0%}. missing="iterate" fills them from the modes.'
        )
    if n_lost := np.count_nonzero(present) - solution.counts.seen.sum():
        yield (
            f"Dropped {n_lost:,} of {np.count_nonzero(present):,} features for their gaps. The "
            f"worst: {worst_features(metadata.grid, present, n_rows)}."
        )
    if options.variance_fraction is None and k < (options.n_components or 0):
        yield (
            f"n_components={options.n_components} is more modes than exist once the samples and "
            f"features with no values are left out. The model has all {k}."
        )


def of_accuracy(
    solution: Solution, options: FitOptions, plan: Plan, metadata: Metadata, reads: int
) -> Iterator[str]:
    modes = solution.modes
    if solution.unconverged:
        assert modes.residual is not None
        yield (
            f"Modes {listing(solution.unconverged)} have not converged in {reads} passes: "
            f"the largest residual is {modes.residual.max():.1e}. Raise max_passes, or use an "
            "exact solver."
        )
    if solution.rounds and not solution.rounds[2]:
        yield (
            f"The fills have not settled in {solution.rounds[0]} rounds: the modes last changed by "
            f"{solution.rounds[1]:.1e}. Raise max_passes, or ask for fewer modes."
        )
    yield from of_noise(solution.first_noisy, plan, metadata)
    size = np.abs(np.nan_to_num(modes.baseline.mean)).max(axis=0)
    is_rounded = (size >= 2**53) & (np.spacing(size) > 1e-10 * np.sqrt(modes.feature_variance))
    if metadata.findings.get("has_long_integers") and is_rounded.any():
        yield (
            f"The integers of {metadata.grid.describe(int(is_rounded.argmax()))} are above 2**53, "
            "so float64 has rounded them by more than their variation allows. Subtract a typical "
            "value from them first, as integers."
        )
    reached = modes.variance.sum() / modes.total_variance if modes.total_variance else 1
    is_capped = len(modes.variance) == plan.n_components < min(modes.n_samples - 1, plan.n_features)
    if options.n_components is None and is_capped and reached < (options.variance_fraction or 0):
        yield (
            f"The {plan.n_components} modes sought explain {reached:.1%} of the variance, short of "
            f"variance_fraction={options.variance_fraction}. Pass a larger n_components as the cap."
        )


def of_noise(first_noisy: int, plan: Plan, metadata: Metadata) -> Iterator[str]:
    if first_noisy and not SOLVERS[plan.solver].is_double:
        is_single = metadata.findings["product_rounding"] > 1e-10
        yield (
            f"From mode {first_noisy} on, eigenvalues are near the rounding level of "
            f"the {plan.solver} solver, or are zero. If those modes matter, pass "
            + ('precision="double" or solver="svd".' if is_single else 'solver="svd".')
        )
