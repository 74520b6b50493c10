"""The eigenproblems that the exact solvers end in."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from streampca._errors import SolverError
from streampca._math.arrays import EPSILON, Floats, Ints, mirrored, spans

MARGIN = 100  # A mode is resolved if its value is this many times its noise.
LARGEST_NULL = 5e-7  # No eigenvalue above this share of the largest is ever called null.
FINEST = 1e-13  # Of a feature's deviation: float64 arithmetic alone can make a mode this small.
_LARGEST_RESIDUAL = 1e-11  # Relative to the largest eigenvalue. A sound solve leaves about 1e-15.


class Eigenpairs(NamedTuple):
    """Leading eigenpairs of ZᵀZ, or of ZZᵀ. Vectors are rows."""

    values: Floats  # (k,)
    vectors: Floats  # (k, size)
    noise: Floats  # (k,) how far rounding could have moved each value; 0 if it is known to be null
    next_values: tuple[float, ...] = ()  # The one after the last, if it is known.

    @property
    def n_resolved(self) -> int:
        """How many of the leading values are right to 1% of themselves, or are null."""
        return int(np.logical_and.accumulate(self.values >= MARGIN * self.noise).sum())

    def leading(self, k: int) -> "Eigenpairs":
        next_values = tuple(self.values[k : k + 1].tolist()) or self.next_values
        return Eigenpairs(self.values[:k], self.vectors[:k], self.noise[:k], next_values)

    def null_from(self, r: int) -> "Eigenpairs":
        """Return the pairs, now that all after the first r are known to be null."""
        if r >= len(self.values):
            return self
        values, noise = (np.where(np.arange(len(x)) < r, x, 0) for x in (self.values, self.noise))
        return Eigenpairs(values, self.vectors, noise, (0.0,) * len(self.next_values))

    def padded(self, k: int) -> "Eigenpairs":
        """Return at least k pairs, with zero for any further values."""
        r, size = self.vectors.shape
        if r >= k:
            return self
        others = orthonormal_rows(np.vstack([self.vectors, np.zeros((k - r, size))]))[r:]
        values, noise = (np.pad(x, (0, k - r)) for x in (self.values, self.noise))
        return Eigenpairs(values, np.vstack([self.vectors, others]), noise, (0.0,) * (k < size))


def product_noise(rounding: float, order: int) -> float:
    """Bound the error in the eigenvalues of a matrix of products that has a unit diagonal.

    Values that repeat, as counts do, round the same way time after time, and set the constant.
    """
    return rounding * (24 + order**0.5 / 4)


def along(vectors: Floats, per_feature: Floats) -> Floats:
    """Return how much of some independent sums of squares each vector picks up."""
    return np.einsum("ij,ij,j->i", vectors, vectors, per_feature)


def mainly_along(vectors: Floats, per_feature: Floats) -> Floats:
    """The same, without a vector's faint entries. On huge features their own error would count."""
    sums = np.empty(len(vectors))
    for modes in spans(len(vectors), 64):
        sizes = abs(vectors[modes])
        sizes *= sizes > 0.01 * sizes.max(axis=1, keepdims=True)
        sums[modes] = along(sizes, per_feature)
    return sums


def is_graded(squares: Floats) -> bool:
    """Whether features differ so much in size as to suggest mixed units."""
    return bool(squares.min() < 1e-4 * squares.max())


def of_root(root: Floats, k: int, rounding: float = EPSILON) -> Eigenpairs:
    """Solve by the SVD of an R with RᵀR = ZᵀZ, which never squares the condition number.

    `rounding` is the machine epsilon of the arithmetic that made each column of R.
    """
    if 0 in root.shape:
        return Eigenpairs(np.zeros(0), np.zeros((0, root.shape[1])), np.zeros(0))
    squares = np.einsum("ij,ij->j", root, root)
    _, singular, vectors = np.linalg.svd(root, full_matrices=False)
    check(lambda rows: (rows @ root.T) @ root, singular[:k] ** 2, vectors[:k])
    is_null = singular <= FINEST * np.sqrt(mainly_along(vectors, squares))
    is_blurred = (singular < 1e-12 * singular[0]) & (~is_null | is_graded(squares))
    if is_blurred[: k + int(is_null[:k].sum())].any():
        _, singular, vectors = graded_svd(root)
        check(lambda rows: (rows @ root.T) @ root, singular[:k] ** 2, vectors[:k])
        is_null = singular <= FINEST * np.sqrt(mainly_along(vectors, squares))
    order = np.argsort(is_null, kind="stable")[:k]
    singular, vectors = np.where(is_null, 0, singular)[order], vectors[order]
    noise = 4 * rounding * singular * np.sqrt(along(vectors, squares))
    return Eigenpairs(singular**2, vectors, noise)


def graded_svd(matrix: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the thin SVD by Jacobi's method, which rows and columns of any scales cost no digits
    (Drmač and Veselić, 2008). It is several times slower than the usual one.
    """
    is_wide = matrix.shape[0] < matrix.shape[1]
    tall = matrix.T if is_wide else matrix
    singular, u, v, work, _, failure = scipy.linalg.lapack.dgejsv(tall, joba=2, jobr=0, jobp=0)
    if failure:
        raise SolverError(f"LAPACK failed on the SVD of a matrix of shape {matrix.shape}.")
    singular *= work[0] / work[1]
    return (v, singular, u.T) if is_wide else (u, singular, v.T)


def eigh(a: Any, b: Any = None, k: int | None = None) -> tuple[Floats, Any]:
    """Solve av = λbv, real or complex, from the lower triangles. The answer is checked.

    Return the k largest values, or all, and their vectors as rows, which are orthonormal under b.
    """
    if b is not None:  # With b = LLᴴ, it is the plain problem of L⁻¹aL⁻ᴴ.
        solve = partial(scipy.linalg.solve_triangular, np.linalg.cholesky(b), lower=True)
        values, vectors = eigh(solve(solve(_hermitian(a)).conj().T), k=k)
        return values, solve(vectors.T, trans="C").T
    a = _hermitian(a)
    if k is None:
        values, vectors = np.linalg.eigh(a)
    else:
        values, vectors = scipy.linalg.eigh(a, subset_by_index=(len(a) - k, len(a) - 1))
    values, vectors = values[::-1], vectors.T[::-1].copy()
    check(lambda rows: rows @ a.T, values, vectors)
    return values, vectors


def _hermitian(lower: Any) -> Any:
    if np.iscomplexobj(lower):
        return np.tril(lower) + np.tril(lower, -1).conj().T
    return mirrored(lower.T.copy())


def check(
    times: Callable[[Floats], Floats], values: Floats, vectors: Floats, allowed: float = 0
) -> None:
    """Measure every residual, and orthonormality along a probe. LAPACK can fail in silence."""
    size = np.abs(values).max(initial=np.finfo(float).tiny)
    probe = np.cos(np.arange(len(values)))
    errors = [np.abs(vectors @ (probe @ vectors).conj() - probe).max(initial=0) / 1e3]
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
