"""The leading eigenpairs of a matrix in memory: by iteration if they are few, else by LAPACK."""

from collections.abc import Callable

import numpy as np
import scipy.linalg

from streampca._debugging import fast_paths_are_on
from streampca._errors import SolverError
from streampca._math.arrays import EPSILON, Floats, mirrored
from streampca._math.eigen import Eigenpairs, check, eigh, product_noise
from streampca._math.krylov import Krylov, orthonormalise
from streampca._math.lapack import largest_eigenpairs, takes_short_integers

_SLOW_ORDER = 4000  # From here LAPACK takes seconds, during which other threads must run.
_LARGEST_SOLVED_WHOLE = 16_000
_SMALLEST_ITERATED = 1500
_BLOCKS_KEPT = 8
_USUAL_STEPS = 12


def leading(matrix: Floats, k: int, rounding: float, factor: Floats | None = None) -> Eigenpairs:
    """Solve factor·matrix·factor. With no factor, the matrix may be overwritten.

    `rounding` is the machine epsilon of the products that made the matrix.
    """
    order = len(matrix)
    k = min(k, order)
    if k == 0:
        return Eigenpairs(np.zeros(0), np.zeros((0, order)), np.zeros(0))
    scale = np.ones(order) if factor is None else factor
    diagonal = matrix.diagonal() * scale**2
    found = None
    if fast_paths_are_on() and _most_steps(order, k) and (trace := diagonal.sum()) > 0:
        unit = scale / np.sqrt(trace)
        found = _iterated(lambda rows: (rows * unit) @ matrix * unit, order, k, rounding)
        found = found and (found[0] * trace, found[1])
    if found is None and factor is not None:
        matrix = matrix * factor
        matrix *= factor[:, None]
    return _with_noise(*(found or _by_lapack(matrix, k)), diagonal, rounding)


def every(matrix: Floats, rounding: float) -> Eigenpairs:
    """Return all the eigenpairs, by a method that is quicker for that but needs more memory."""
    return _with_noise(*eigh(matrix), matrix.diagonal(), rounding)


def _with_noise(values: Floats, vectors: Floats, diagonal: Floats, rounding: float) -> Eigenpairs:
    # Rounding among the largest features can hide a mode, wherever the ones that were found lie.
    noise = product_noise(rounding, len(diagonal)) * diagonal.max() + 8 * EPSILON * values[0]
    return Eigenpairs(values, vectors, np.full(len(values), noise))


def flops(order: int, k: int) -> float:
    """Forecast the work, in operations at the speed of a float64 matrix product."""
    if _most_steps(order, k):
        return _USUAL_STEPS * _step_flops(order, k)
    return 4 * order**2 * (order + 3 * k)


def _block(k: int) -> int:
    return k + max(k // 4, 14)


def _step_flops(order: int, k: int) -> int:
    return 2 * order * _block(k) * (order + 30 * _block(k)) + 8 * order**2


def _most_steps(order: int, k: int) -> int:
    """Return how many steps cost as much as LAPACK, or 0 if that is too few to try."""
    steps = 4 * order**3 // _step_flops(order, k)
    return steps if order >= _SMALLEST_ITERATED and steps >= 2 * _USUAL_STEPS else 0


def _iterated(
    times: Callable[[Floats], Floats], order: int, k: int, rounding: float
) -> tuple[Floats, Floats] | None:
    """Return None unless every residual falls to the level of the matrix's own rounding."""
    krylov = Krylov(order, _block(k), _BLOCKS_KEPT * _block(k), EPSILON)
    vectors = orthonormalise(np.random.default_rng(0).standard_normal((_block(k), order)))
    for step, ritz in zip(range(_most_steps(order, k)), krylov.steps(times, vectors)):
        values = ritz.values[:k]
        allowed = np.maximum(rounding * values, 1e-14 * values[0])
        if step > 2 and (ritz.norms[:k] <= allowed).all():
            vectors = krylov.vectors(ritz, k)
            check(times, values, vectors, 2 * rounding)  # With products made afresh.
            return values, vectors
    return None


def _by_lapack(matrix: Floats, k: int) -> tuple[Floats, Floats]:
    order = len(matrix)
    diagonal = mirrored(matrix).diagonal().copy()  # gemm rounds the two triangles differently.
    is_slow = order >= _SLOW_ORDER and matrix.flags.c_contiguous
    if is_slow and fast_paths_are_on() and takes_short_integers():
        values, vectors = largest_eigenpairs(matrix, k)
    else:
        wanted = (order - k, order - 1)
        values, vectors = scipy.linalg.eigh(
            matrix.T, subset_by_index=wanted, overwrite_a=True, check_finite=False
        )
        values, vectors = values[::-1], np.ascontiguousarray(vectors.T[::-1])
    np.fill_diagonal(matrix, diagonal)  # LAPACK has used it, and one of the triangles.
    try:
        check(lambda rows: scipy.linalg.blas.dsymm(1, matrix.T, rows.T).T, values, vectors)
    except SolverError:  # Inverse iteration can lose its way among many values near zero.
        if order > _LARGEST_SOLVED_WHOLE:
            raise
        values, vectors = (each[:k].copy() for each in eigh(matrix))
    return values, vectors
