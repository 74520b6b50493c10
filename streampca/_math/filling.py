"""Scores of samples that have gaps, by least squares."""

import numpy as np

from streampca._math.arrays import Array, Floats, divide, namespace, spans, to_host
from streampca._math.modes import Modes
from streampca._math.slab import Slab

PANEL_VALUES = 1 << 19
# A mode of which a sample's values hold less than this share is damped. Fills are fitted again,
# so must not amplify noise.
RIDGE_OF_SCORES, RIDGE_OF_FILLS = 1e-7, 1e-3


def operand(modes: Modes) -> Floats:
    """Return (n, 2k + 1): what takes anomalies to scores, the components, and what is seen."""
    columns = [modes.components * modes.factor, modes.components, modes.baseline.seen]
    return np.nan_to_num(np.vstack(columns)).T.copy()


def width(k: int) -> int:
    return 1 + k + k * (k + 1) // 2


def normal_equations(anomalies: Slab, matrix: Array) -> Array:
    """Return each sample's count, right-hand side and triangle. They add over features."""
    values, k = anomalies.values(), matrix.shape[1] // 2
    xp, (left, right) = (
        namespace(values),
        (namespace(values).asarray(x) for x in np.triu_indices(k)),
    )
    total = xp.zeros((values.shape[0], width(k)), dtype=values.dtype)
    for panel in spans(values.shape[1], max(PANEL_VALUES // max(width(k), values.shape[0]), 16)):
        part, is_there = matrix[panel], ~xp.isnan(values[:, panel])
        present = is_there.astype(values.dtype)
        total[:, 0] += present @ part[:, -1]
        total[:, 1 : k + 1] += xp.where(is_there, values[:, panel], 0) @ part[:, :k]
        total[:, k + 1 :] += present @ (part[:, k + left] * part[:, k + right])
    return total


def solved(equations: Array, k: int, ridge: float) -> Floats:
    """Return the (..., k) scores; NaN for a sample with no values."""
    flat = to_host(equations).reshape(-1, width(k)).astype(float)
    scores, (left, right) = np.empty((len(flat), k)), np.triu_indices(k)
    for rows in spans(len(flat), max(PANEL_VALUES // (k * k), 1)):
        normal = np.empty((rows.stop - rows.start, k, k))
        normal[:, left, right] = normal[:, right, left] = flat[rows, k + 1 :]
        inverse, wanted = np.linalg.inv(normal + ridge * np.eye(k)), flat[rows, 1 : k + 1]
        # The second step takes the ridge's bias from its first power to its second.
        scores[rows] = np.matvec(inverse, wanted + ridge * np.matvec(inverse, wanted))
    scores[flat[:, 0] == 0] = np.nan
    return scores.reshape(*equations.shape[:-1], k)


def squares_and_equations(anomalies: Slab, matrix: Array, is_complete: bool) -> Array:
    """Return ‖z‖², the count of gaps, and the normal equations; no triangle if `is_complete`.

    The matrix is `operand`, and then the factor.
    """
    values, k = anomalies.values(), matrix.shape[1] // 2 - 1
    xp, seen = namespace(values), matrix[:, -2:-1]
    is_gap = xp.isnan(values)
    filled, n_gaps = xp.where(is_gap, 0, values), is_gap.astype(values.dtype) @ seen
    rest = (
        [seen.sum() - n_gaps, filled @ matrix[:, :k]]
        if is_complete
        else [normal_equations(anomalies, matrix[:, :-1])]
    )
    return xp.concat([filled**2 @ matrix[:, -1:] ** 2, n_gaps, *rest], axis=1)


def diagnostics(sums: Array, variance: Floats, missing: str) -> Floats:
    """Return (..., 2): the squared residual, and Hotelling's T² over the modes that vary."""
    sums, k = to_host(sums), len(variance)
    scores = products = sums[..., 3 : 3 + k]
    if missing == "iterate":
        scores = solved(sums[..., 2:], k, RIDGE_OF_SCORES)
    both = [(sums[..., 0] - np.vecdot(scores, products)).clip(0), scores**2 @ divide(1, variance)]
    is_lost = (sums[..., 2] == 0) | ((sums[..., 1] > 0) & (missing not in ("iterate", "fill_mean")))
    return np.where(is_lost[..., None], np.nan, np.stack(both, axis=-1))
