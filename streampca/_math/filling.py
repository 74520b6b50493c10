"""The scores that a sample's gaps are filled from while a fit iterates.

They are those of least squares with a ridge on each mode: the noise's variance over its own.
That is their expectation under probabilistic PCA, so few values give no wild fills.
"""

import numpy as np

from streampca._math.arrays import Array, Floats, namespace, spans, to_host
from streampca._math.least_squares import PANEL_VALUES, squares, triangle_width, triangles
from streampca._math.modes import Modes
from streampca._math.slab import Slab


def operand(modes: Modes) -> Floats:
    """Return (n, k + 2): the components, the factor, and what is seen."""
    columns = [modes.components, modes.factor, modes.baseline.seen]
    return np.nan_to_num(np.vstack(columns)).T.copy()


def width(k: int) -> int:
    return 2 + k + triangle_width(k)


def normal_equations(anomalies: Slab, matrix: Array) -> Array:
    """Return each sample's count, ‖z‖², right-hand side and triangle. They add over features."""
    values = anomalies.values()
    xp, vectors = namespace(values), matrix[:, :-2]
    is_there = ~xp.isnan(values)
    z = xp.where(is_there, values, 0) * matrix[:, -2]
    count, size = is_there.astype(z.dtype) @ matrix[:, -1:], (z * z).sum(axis=1, keepdims=True)
    return xp.concat([count, size, z @ vectors, triangles(is_there, vectors)], axis=1)


def solved(equations: Array, penalty: Floats) -> Floats:
    """Return the (rows, k) scores; NaN for a sample with no values."""
    equations, k = to_host(equations), len(penalty)
    scores = np.empty((len(equations), k))
    for rows in spans(len(scores), max(PANEL_VALUES // k**2, 1)):
        _, wanted, normal = _parts(equations[rows], k)
        scores[rows] = np.linalg.solve(normal + np.diag(penalty), wanted[..., None])[..., 0]
    scores[equations[:, 0] == 0] = np.nan
    return scores


def errors(known: Floats, hidden: Floats, penalty: Floats) -> Floats:
    """Return the number of hidden values, and their squared error in z under 1, 2, ... k modes.

    Both are normal equations of the same samples. One Cholesky factor serves every count.
    """
    k, tested = len(penalty), np.flatnonzero((known[:, 0] > 0) & (hidden[:, 0] > 0))
    total = np.zeros(k)
    for span in spans(len(tested), max(PANEL_VALUES // (4 * k**2), 1)):
        _, wanted, normal = _parts(known[tested[span]], k)
        inverse = np.linalg.inv(np.linalg.cholesky(normal + np.diag(penalty)))
        scores = (inverse * np.matvec(inverse, wanted)[..., None]).cumsum(axis=1)  # Count, mode.
        size, products, normal = _parts(hidden[tested[span]], k)
        each = size[:, None] + np.vecdot(scores @ normal - 2 * products[:, None], scores)
        total += each.sum(axis=0)
    return np.append(hidden[tested, 0].sum(), total.clip(0))


def _parts(equations: Floats, k: int) -> tuple[Floats, Floats, Floats]:
    return equations[:, 1], equations[:, 2 : 2 + k], squares(equations[:, 2 + k :], k)
