"""The eigenproblems that the exact solvers end in."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from streampca._errors import SolverError
from streampca._math.arrays import EPSILON, Floats, Ints, mirrored, spans

_LARGEST_RESIDUAL = 1e-11  # Relative to the largest eigenvalue. A sound solve leaves about 1e-15.


class Eigenpairs(NamedTuple):
    """Leading eigenpairs of ZᵀZ, or of ZZᵀ. Vectors are rows."""

    values: Floats  # (k,)
    vectors: Floats  # (k, size)
    noise: Floats  # (k,) how much of each value rounding could account for
    next_values: tuple[float, ...] = ()  # The one after the last, if it is known.

    def first_noisy(self, among: int) -> int:
        """Return the number of the first of some modes that is near the rounding level, or 0."""
        is_noisy = (self.values < 20 * self.noise)[:among]
        return int(is_noisy.argmax()) + 1 if is_noisy.any() else 0

    def leading(self, k: int) -> "Eigenpairs":
        next_values = tuple(self.values[k : k + 1].tolist()) or self.next_values
        return Eigenpairs(self.values[:k], self.vectors[:k], self.noise[:k], next_values)


def of_root(root: Floats, k: int) -> Eigenpairs:
    """Solve by the SVD of an R with RᵀR = ZᵀZ, which never squares the condition number."""
    if 0 in root.shape:
        return Eigenpairs(np.zeros(0), np.zeros((0, root.shape[1])), np.zeros(0))
    _, singular, vectors = np.linalg.svd(root, full_matrices=False)
    values = singular[:k] ** 2
    check(lambda rows: (rows @ root.T) @ root, values, vectors[:k])
    return Eigenpairs(values, vectors[:k], np.full(len(values), (32 * EPSILON) ** 2 * values[0]))


def of_small(matrix: Floats) -> tuple[Floats, Floats]:
    """Return all eigenvalues, largest first, and their vectors as rows, from the lower triangle."""
    matrix = mirrored(matrix.T.copy())
    values, vectors = np.linalg.eigh(matrix)
    values, vectors = values[::-1], vectors.T[::-1].copy()
    check(lambda rows: rows @ matrix, values, vectors)
    return values, vectors


def check(
    times: Callable[[Floats], Floats], values: Floats, vectors: Floats, allowed: float = 0
) -> None:
    """Measure every residual, and orthonormality along a probe. LAPACK can fail in silence."""
    size = np.abs(values).max(initial=np.finfo(float).tiny)
    probe = np.cos(np.arange(len(values)))
    errors = [np.abs(vectors @ (probe @ vectors) - probe).max(initial=0) / 1e3]
    for modes in spans(len(values), 64):
        residuals = times(vectors[modes]) - values[modes, None] * vectors[modes]
        errors.append(np.linalg.norm(residuals / size, axis=1).max())
    if not np.max(errors) <= max(allowed, _LARGEST_RESIDUAL):
        raise SolverError(
            f"LAPACK's answer to an eigenproblem of order {vectors.shape[1]:,} is wrong: its "
            f"relative residual is {np.max(errors):.1e}. Choose another solver, or install NumPy "
            "and SciPy with another BLAS library."
        )


def orthonormal_rows(rows: Floats) -> Floats:
    """Orthonormalise rows in order, keeping directions. Null rows become unit vectors too."""
    q, r = scipy.linalg.qr(rows.T, mode="economic", overwrite_a=True, check_finite=False)
    q *= np.where(r.diagonal() < 0, -1, 1)
    return q.T


def modes_for(values: Floats, total: float, fraction: float | None) -> int:
    """Return how many of the leading values it takes to reach a share of the total."""
    if fraction is None:
        return len(values)
    needed = np.searchsorted(np.cumsum(np.maximum(values, 0)), fraction * total * (1 - 1e-12)) + 1
    return min(int(needed), len(values))


def signs(components: Floats, order: Ints) -> Floats:
    """Return ±1 for each row, to make its first near-largest entry in `order` positive.

    A plain argmax would let rounding choose between entries of equal size.
    """
    result = np.ones(len(components))
    for mode, component in enumerate(components):
        ordered = np.nan_to_num(component[order])
        size = np.abs(ordered)
        if ordered[np.argmax(size >= size.max() * (1 - 1e-6))] < 0:
            result[mode] = -1
    return result
