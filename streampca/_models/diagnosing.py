"""How far samples lie from a model's modes and along them, and how far is too far."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import PlanError, warn
from streampca._labels.metadata import Metadata
from streampca._labels.table import coords_on
from streampca._math import control_limits
from streampca._math.arrays import Floats, divide
from streampca._math.control_limits import FittedVariances, Residual, Untold
from streampca._math.gap_sums import LOST_LEVERAGE, LOST_VARIANCE, LOST_VARYING, SQUARES
from streampca._math.modes import Modes
from streampca._matrix.gappy import Scoring, finished_rows
from streampca._models.labelling import finished
from streampca._models.matched import Matched, Usage
from streampca._models.scoring import sums_of
from streampca._options import checked, fraction

_LONG_NAMES = {"spe": "squared prediction error", "t2": "Hotelling's T2"}
# Standardised, a constant feature is taken to deviate by this share of its value. That is well
# above the rounding of float32.
_DEVIATION_OF_CONSTANTS = 1e-4


def diagnostics(modes: Modes, metadata: Metadata, data: Any, usage: Usage) -> xr.Dataset:
    given, variance = Matched.of(modes, metadata, data, usage), _residual_variances(modes)
    sums, scoring = sums_of(given, modes, usage.missing, (_factor(modes, metadata), variance))
    try:
        residual = control_limits.residual_of(_spectrum(modes, metadata))
    except Untold:
        residual = None
    finish = partial(
        _spe_and_t2,
        scoring=scoring,
        total=float(variance.sum()),
        n_varying=int(np.count_nonzero(modes.factor > 0)),
        residual=residual,
    )
    both, table = finished_rows(sums, finish, 2), given.labels.table
    variables = {
        name: (table.sample_dims, both[..., i], {"long_name": long_name})
        for i, (name, long_name) in enumerate(_LONG_NAMES.items())
    }
    coords = coords_on(table.holder, table.sample_dims).drop_encoding().coords
    return finished(xr.Dataset(variables, coords), table.is_lazy, table.source)


def limits(modes: Modes, metadata: Metadata, level: float) -> xr.Dataset:
    if not 0.5 <= (level := checked("level", fraction, level)) < 1:
        raise PlanError(
            f"level is the share of samples that stay below the limits, such as 0.99. It must be "
            f"at least 0.5 and less than 1, not {level:g}."
        )
    spectrum, found = _spectrum(modes, metadata), xr.Dataset(attrs={"level": level})
    for name, limit in (("spe", control_limits.of_spe), ("t2", control_limits.of_t2)):
        attrs = {"long_name": f"limit of {_LONG_NAMES[name]}"}
        try:
            found[name] = ((), limit(spectrum, level), attrs)
        except Untold as reason:
            warn(f"The limit of {name} is NaN. {reason}")
            found[name] = ((), np.nan, attrs | {"reason": str(reason)})
    return found


def _spe_and_t2(
    sums: Floats, scoring: Scoring, total: float, n_varying: int, residual: Residual | None
) -> Floats:
    """`total` is the sum of the features' residual variances."""
    (scores, explained), totals = scoring.fitted(sums), scoring.layout.parts(sums)[1]
    spe, variance = (totals[:, SQUARES] - explained).clip(0), scoring.prior.variance
    if scoring.missing == "least_squares":
        is_gappy = totals[:, LOST_VARYING] > 0
        gappy, k = totals[is_gappy], np.count_nonzero(variance)
        n_values = n_varying - gappy[:, LOST_VARYING]
        # The fit takes k degrees of freedom from the values, however few those are.
        freedom = np.where(n_values > k, n_values - k, np.nan)
        share = 1 - divide(gappy[:, LOST_VARIANCE], total)
        share = share * divide(freedom, freedom + gappy[:, LOST_LEVERAGE])
        scaled = spe[is_gappy] / np.where(share > 0, share, np.nan)
        if residual is not None:
            scaled = residual.as_if_complete(scaled, 1 / freedom - 1 / (n_varying - k))
        spe[is_gappy] = scaled
    return np.column_stack([spe, scores**2 @ divide(1, variance)])


def _residual_variances(modes: Modes) -> Floats:
    """Return what the modes leave of each feature's variance in z."""
    explained = np.einsum("i,ij,ij->j", modes.variance, modes.components, modes.components)
    return np.nan_to_num(modes.feature_variance * modes.factor**2 - explained).clip(0)


def _factor(modes: Modes, metadata: Metadata) -> Floats:
    """Return the model's factor, with one for the features that it found constant."""
    factor, is_constant = modes.factor.copy(), modes.feature_variance == 0
    if not is_constant.any():
        return factor
    if metadata.options["standardize"] is True:
        deviations = np.sqrt(modes.feature_variance[modes.feature_variance > 0])
        least = deviations.min() if len(deviations) else 1
        size = np.maximum(abs(modes.baseline.mean[:, is_constant]).max(axis=0), least)
        factor[is_constant] = 1 / (_DEVIATION_OF_CONSTANTS * size)
        return factor
    for _, _, span in metadata.grid.spans():  # Its own weight is lost, so it gets a usual one.
        own = factor[span]
        own[is_constant[span]] = np.median(own[own > 0]) if (own > 0).any() else 1
    return factor


def _spectrum(modes: Modes, metadata: Metadata) -> FittedVariances:
    diagnostics, options, design = metadata.diagnostics, metadata.options, metadata.design
    recorded = diagnostics.get("spectrum", {})
    count = recorded.get("equivalent_samples") or modes.n_samples
    return FittedVariances(
        known=np.array([*diagnostics["variances"], *recorded.get("further", ())]),
        k=int(np.count_nonzero(modes.variance)),
        total=modes.total_variance,
        concentration=recorded.get("concentration"),
        residual_variances=_residual_variances(modes)[modes.factor > 0],
        n_samples=count,
        unevenness=modes.n_samples / count - 1,
        divisor=count - options["ddof"],
        n_terms=metadata.n_terms(),
        n_slopes=len(design.terms),
        is_standardized=options["standardize"] is True,
        filled=diagnostics["filled_values"] / (modes.n_samples * modes.baseline.seen.sum()),
        is_mean_filled=options["missing"] == "fill_mean",
    )
