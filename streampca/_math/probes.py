"""Probes: a few random combinations of the rows of a matrix X.

For any vector w, the mean square of probes·w estimates ‖Xw‖². Nothing was squared to make them, so
they tell a null mode from a small one where XᵀX cannot.
"""

import zlib
from functools import cache

import numpy as np

from streampca._math.arrays import Array, Floats, as_float, like, namespace, to_host
from streampca._math.eigen import MARGIN, product_noise

N_PROBES = 8
_RUN = 256  # Rows combined in their own precision before float64 takes over.
_ROTATIONS = 64


class Need:
    """Whether a task must keep probes. It need not if its first slab alone resolves k modes."""

    def __init__(self, k: int | None) -> None:
        self._k, self._is_needed = k, True
        self.is_deficient = False  # Whether that slab was seen not to.

    def __call__(self, scatter: Array, n_rows: int) -> bool:
        k, self._k = self._k, None
        if k is not None and k**3 < 64 * n_rows * scatter.shape[0]:  # Or else probes cost less.
            self._is_needed = self.is_deficient = not _resolves(scatter, k)
        return self._is_needed


def of(rows: Array) -> Floats:
    """Return the (N_PROBES, n) probes of dense rows, on the host."""
    xp, (n_rows, n) = namespace(rows), rows.shape
    if 0 in rows.shape:
        return np.zeros((N_PROBES, n))
    mixing, n_runs = like(_run_weights(), rows), n_rows // _RUN
    total = as_float(mixing[:, : n_rows % _RUN] @ rows[n_runs * _RUN :, :], "float64")
    if n_runs:
        runs = mixing @ xp.reshape(rows[: n_runs * _RUN, :], (n_runs, _RUN, n))
        runs = as_float(xp.reshape(runs, (-1, n)), "float64")
        # Every run was combined alike, so each is turned its own way.
        turns = np.random.default_rng(0).integers(_ROTATIONS, size=n_runs)
        total = total + like(np.hstack(list(_rotations()[turns])), runs) @ runs
    return to_host(total)


def added(a: Floats | None, b: Floats | None) -> Floats | None:
    """Return the probes of two sets of rows. One is turned, so that like rows never cancel."""
    if a is None or b is None:
        return None
    return a + _rotations()[zlib.crc32(a[:, :16].tobytes()) % _ROTATIONS] @ b


def weights(rows: slice, count: int = N_PROBES) -> Floats:
    """Return (rows, count) normal numbers, the same for a row in whichever slab it lies."""
    first, step = rows.start, 4 * _RUN
    blocks = [
        np.random.default_rng(number).standard_normal((step, count))
        for number in range(first // step, -(-rows.stop // step))
    ]
    return np.concatenate(blocks)[first % step :][: rows.stop - first]


def _resolves(scatter: Array, k: int) -> bool:
    """The k-th eigenvalue is at least the smallest of any k features alone."""
    xp = namespace(scatter)
    diagonal = to_host(xp.linalg.diagonal(scatter))
    rounding = float(np.finfo(diagonal.dtype).eps)
    least = MARGIN * product_noise(rounding, len(diagonal)) * float(diagonal.max(initial=0))
    large = np.flatnonzero(diagonal > least)
    if len(large) < k:
        return False
    picked = xp.asarray(large[np.arange(k) * len(large) // k])
    part = to_host(xp.take(xp.take(scatter, picked, axis=0), picked, axis=1))
    try:
        np.linalg.cholesky(part - least * np.eye(k))
    except np.linalg.LinAlgError:
        return False
    return True


@cache
def _run_weights() -> Floats:
    return np.random.default_rng(0).standard_normal((N_PROBES, _RUN))


@cache
def _rotations() -> Floats:
    normal = np.random.default_rng(1).standard_normal((_ROTATIONS, N_PROBES, N_PROBES))
    q, r = np.linalg.qr(normal)
    return q * np.sign(np.linalg.diagonal(r))[:, None]
