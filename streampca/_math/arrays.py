"""The few array operations that differ between NumPy, CuPy and sparse blocks."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
from array_api_compat import array_namespace, is_cupy_array
from numpy.typing import NDArray

Array = Any  # An array of any array-API library, wherever it lives.
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]

EPSILON = float(np.finfo(np.float64).eps)
RUN = 256  # Terms summed in the block's own precision before float64 takes over.
_CACHED_VALUES = 1 << 19
_SMALL_PRODUCT = 500  # Up to this many results, matmul keeps the GIL, however long it takes.


def is_short_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iub" and dtype.itemsize <= 2


def namespace(block: Array) -> Any:
    is_host = isinstance(block, np.ndarray) or scipy.sparse.issparse(block)
    return np if is_host else array_namespace(block)


def to_host(block: Array) -> NDArray[Any]:
    """Return a result as a NumPy array. Nothing else leaves the device."""
    if isinstance(block, np.ndarray):
        return block
    return block.get() if is_cupy_array(block) else np.from_dlpack(block)


def like(host: NDArray[Any], block: Array) -> Array:
    """Return a host array on the block's device and in its precision."""
    return namespace(block).asarray(host, dtype=block.dtype)


def dense(block: Array) -> Array:
    return block.toarray() if scipy.sparse.issparse(block) else block


def as_float(block: Array, precision: str) -> Array:
    """Return the block in "float32" or "float64", without a copy if it already is."""
    xp = namespace(block)
    return xp.astype(block, getattr(xp, precision), copy=False)


def dot(a: Array, b: Array) -> Array:
    """Multiply two matrices, and let other threads run meanwhile."""
    is_small = isinstance(a, np.ndarray) and a.shape[0] * b.shape[1] <= _SMALL_PRODUCT
    return np.dot(a, b) if is_small else a @ b


def take(block: Array, index: NDArray[Any], axis: int) -> Array:
    """Select along an axis by host positions, or by a host mask."""
    if index.dtype == bool:
        if index.all():
            return block
        index = np.flatnonzero(index)
    if isinstance(block, np.ndarray) and block.flags.c_contiguous:
        return block.take(index, axis, mode="wrap")  # Which skips the check of each position.
    if _is_by_columns(block) and block.ndim == 2:
        return take(block.T, index, 1 - axis).T
    xp = namespace(block)
    return xp.take(block, xp.asarray(index), axis=axis)


def _is_by_columns(block: Array) -> bool:
    return (
        isinstance(block, np.ndarray) and block.flags.f_contiguous and not block.flags.c_contiguous
    )


def column_sums(block: Array) -> Array:
    """Sum each column to float64, at the speed of BLAS."""
    xp = namespace(block)
    n_rows, n_columns = block.shape
    whole = n_rows - n_rows % RUN
    if _is_by_columns(block):  # Its runs of rows could not be laid out without a copy.
        runs = block.T[:, :whole].reshape(n_columns, whole // RUN, RUN) @ np.ones(RUN, block.dtype)
        return (runs.sum(axis=1, dtype=float) + block[whole:].sum(axis=0, dtype=float))[None]
    ones = xp.ones((1, RUN), dtype=block.dtype)
    total = 0
    if whole < n_rows:
        total = as_float(ones[:, : n_rows - whole] @ block[whole:, :], "float64")
    if whole:
        runs = ones @ xp.reshape(block[:whole, :], (whole // RUN, RUN, n_columns))
        total = total + xp.sum(as_float(runs, "float64"), axis=0)
    return total


def column_squares(block: Array) -> Array:
    """Sum the squares of each column to float64."""
    n_rows, n_columns = block.shape
    if n_rows % RUN == 0 and _is_by_columns(block):
        runs = block.T.reshape(n_columns, -1, RUN)
        return np.vecdot(runs, runs).sum(axis=1, dtype=float)[None]
    if not (isinstance(block, np.ndarray) and block.flags.c_contiguous):
        return column_sums(block * block)
    whole = n_rows - n_rows % RUN
    runs, rest = block[:whole].reshape(whole // RUN, RUN, n_columns), block[whole:]
    total = np.einsum("rij,rij->rj", runs, runs).sum(axis=0, dtype=np.float64, keepdims=True)
    return total + np.einsum("ij,ij->j", rest, rest)


def minus_row(block: Array, row: Array, empty: Allocator | None) -> Array:
    """Subtract a (1, n) row from every row: into memory from `empty`, or else in place."""
    xp = namespace(block)
    shape = block.shape
    # NumPy pays a fixed price for each row, so short rows are laid end to end.
    fold = int(np.gcd(shape[0], 1 << (2048 // shape[1]).bit_length()))
    if fold > 1 and xp is np and block.flags.c_contiguous:
        block, row = block.reshape(-1, fold * shape[1]), np.tile(row, fold)
    if empty is None:
        block -= row
    elif xp is np and block.flags.c_contiguous:
        block = np.subtract(block, row, out=empty(block.shape, np.result_type(block, row)))
    elif _is_by_columns(block):
        block = np.subtract(block, row, out=empty(shape[::-1], np.result_type(block, row)).T)
    else:
        block = block - row
    return xp.reshape(block, shape)


def triangular_factor(block: Array) -> Array:
    """Return R of the QR decomposition."""
    if isinstance(block, np.ndarray) or is_cupy_array(block):
        return np.linalg.qr(block, mode="r")  # The standard has no way to skip Q.
    return namespace(block).linalg.qr(block)[1]


def empty_like(block: Array, empty: Allocator) -> Array:
    xp = namespace(block)
    return empty(block.shape, block.dtype) if xp is np else xp.empty_like(block)


def divide(numerator: Any, denominator: Any) -> Floats:
    """Divide, with zero where the denominator is zero."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


def widen(values: NDArray[Any], kept: Mask) -> NDArray[Any]:
    """Spread the last axis over all features, with zeros on those that are not kept."""
    if kept.all():
        return values
    wide = np.zeros((*values.shape[:-1], len(kept)), values.dtype)
    wide[..., kept] = values
    return wide


def mirrored(matrix: Floats) -> Floats:
    """Copy the upper triangle onto the lower, in place."""
    for span in spans(len(matrix), 128):
        square = np.triu(matrix[span, span])
        matrix[span, span] = square + np.triu(square, 1).T
        matrix[span.stop :, span] = matrix[span, span.stop :].T
    return matrix


def spans(size: int, longest: int) -> list[slice]:
    """Split a range evenly, at multiples of 64 where they are short next to a span."""
    count = -(-size // longest)
    unit = 64 if longest >= 1024 else 1
    edges = [size * i // count // unit * unit for i in range(count)]
    return [slice(start, stop) for start, stop in pairwise([*edges, size])]


def rows_of(values: Array, rows: Ints) -> Array:
    """A run of rows is a slice, which copies nothing and keeps a lazy array in its chunks."""
    return values[rows[0] : rows[-1] + 1] if (np.diff(rows) == 1).all() else values[rows]


def shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def cached_rows(values: Array, fewest: int = 1) -> list[slice]:
    """Split rows so that temporaries stay in the CPU's cache. A GPU takes them all at once."""
    n_rows, n_columns = values.shape
    rows = max(_CACHED_VALUES // max(n_columns, 1), fewest)
    return spans(n_rows, rows if isinstance(values, np.ndarray) else max(n_rows, 1))
