"""What the user should know of a fit that is right, and the refusal of one that is not.

Each text is a warning, and is kept in the model.
"""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from streampca._errors import MissingDataError, PlanError, listing
from streampca._labels.analysis import Analysis
from streampca._labels.faults import worst_features
from streampca._labels.metadata import Metadata
from streampca._math.modes import Modes, Solution
from streampca._math.slab import FITTED, IN_BASE
from streampca._options import FitOptions
from streampca._run.advice import Accepted
from streampca._run.plan import Plan

_HARMLESS_GAPS = 0.005
_LARGEST_ERROR = 0.01  # Of a mode's own variance, unless the user has set where iteration stops.


def of_units(metadata: Metadata, options: FitOptions) -> list[str]:
    """Weights that all variables share, such as areas, do nothing about their units."""
    templates = metadata.grid.templates
    units = {name: str(x.attrs["units"]) for name, x in templates.items() if "units" in x.attrs}
    are_shared = isinstance(options.feature_weights, str | xr.DataArray | None)
    if options.standardize or not are_shared or len(set(units.values())) < 2:
        return []
    return [
        f"The variables have different units ({listing(f'{k}: {v}' for k, v in units.items())}), "
        "so the one with the largest numbers will dominate. Pass standardize=True, or "
        "feature_weights for each variable."
    ]


def of_omissions(solution: Solution, metadata: Metadata, accepted: Accepted) -> Iterator[str]:
    present, n_rows = solution.counts[:2]
    if n_dropped := n_rows - solution.modes.n_samples:
        yield (
            f"Dropped {n_dropped:,} of {n_rows:,} samples for their gaps. The worst "
            f"features: {worst_features(metadata.grid, present, n_rows)}."
        )
    if metadata.options["missing"] == "fill_mean":
        yield from of_fills(1 - present.sum() / (n_rows * np.count_nonzero(present)), accepted)
    if n_lost := np.count_nonzero(present) - solution.counts.seen.sum():
        yield (
            f"Dropped {n_lost:,} of {np.count_nonzero(present):,} features for their gaps. The "
            f"worst: {worst_features(metadata.grid, present, n_rows)}."
        )


def of_fills(share: float, accepted: Accepted) -> Iterator[str]:
    if share > _HARMLESS_GAPS:
        text = (
            f"{share:.0%} of the values were filled with the mean, which can lower the variances "
            f"by as much as {1 - (1 - share) ** 2:.0%}."
        )
        if "iterate" in accepted.missing:
            text += ' missing="iterate" fills them from the modes.'
        yield text


def of_mode_count(modes: Modes, options: FitOptions, plan: Plan) -> Iterator[str]:
    k = len(modes.variance)
    if options.variance_fraction is None and k < (options.n_components or 0):
        yield (
            f"n_components={options.n_components} is more modes than exist once the samples and "
            f"features with no values are left out. The model has all {k}."
        )
    reached = modes.variance.sum() / modes.total_variance if modes.total_variance else 1
    is_capped = k == plan.n_components < min(modes.n_samples - 1, plan.n_features)
    is_short = reached < (options.variance_fraction or 0) * (1 - 1e-6) and modes.variance[-1] > 0
    if options.n_components is None and is_capped and is_short:
        raise PlanError(
            f"The {k} modes sought explain {reached:.1%} of the variance, short of "
            f"variance_fraction={options.variance_fraction}. Pass a larger n_components as the "
            f"cap, or n_components={k} to accept these."
        )


def of_convergence(
    solution: Solution, options: FitOptions, reads: int, accepted: Accepted
) -> Iterator[str]:
    is_default = options.max_passes is None and options.tol is None
    if solution.unconverged:
        assert solution.modes.residual is not None
        ways = [f'pass solver="{name}"' for name in accepted.solvers[:2]]
        if accepted.is_estimator or options.missing == "iterate":  # There, it counts rounds.
            ways.append(f"lower {accepted.modes}")
        else:
            ways.insert(0, "raise max_passes")
        text = (
            f"Modes {listing(solution.unconverged)} have not converged in {reads} passes: the "
            f"largest residual is {solution.modes.residual.max():.1e}. "
            f"{', or '.join(ways).capitalize()}."
        )
        if solution.error > _LARGEST_ERROR and (is_default or options.missing == "iterate"):
            raise PlanError(text)
        yield text


def require_base(n_usable: int, n_fitted: int, analysis: Analysis) -> None:
    """Refuse a base period that is mostly empty."""
    table, samples = analysis.with_base
    assert samples.mask is not None
    mask = np.broadcast_to(samples.mask, table.sample_shape)
    n_in_base, usual = np.count_nonzero(mask & IN_BASE), 1.0
    if mask.ndim > 1:  # Where pixels are samples, a mask may hide most of them at all times.
        usual = n_fitted / np.count_nonzero(mask & FITTED)
    if n_usable < n_in_base * usual / 2:
        raise MissingDataError(
            f"Only {n_usable:,} of the {n_in_base:,} samples of base_period have usable "
            "values, so its baseline would be that of a much shorter period. Choose a period "
            "that the data covers."
        )
