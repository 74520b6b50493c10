"""Products of a CSR block with a block of vectors. With Numba the large ones are compiled."""

import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampca._math.arrays import Array

_WORTH_COMPILING = 1e7  # Multiplications in one slab. Compiling takes a second.
_LINE_BYTES = 64
_compiling = Lock()


def times(block: Array, matrix: NDArray[Any], left: Array, right: Array) -> NDArray[Any]:
    """Return block @ matrix - outer(left, right)."""
    out = _outer(left, -right, matrix.dtype)
    if not _is_large(block, matrix):
        return np.add(out, block @ matrix, out=out)
    compiled(_kernels(matrix.shape[1])[0])(*_parts(block), aligned(matrix), out)
    return out


def transpose_times(block: Array, matrix: NDArray[Any], left: Array, right: Array) -> NDArray[Any]:
    """Return block.T @ matrix - outer(left, right)."""
    out = _outer(left, -right, matrix.dtype)
    if not _is_large(block, matrix):
        return np.add(out, block.T @ matrix, out=out)
    compiled(_kernels(matrix.shape[1])[1])(*_parts(block), aligned(matrix), out)
    return out


def aligned(matrix: NDArray[Any]) -> NDArray[Any]:
    """Rows that straddle cache lines take a third longer."""
    if matrix.flags.c_contiguous and matrix.ctypes.data % _LINE_BYTES == 0:
        return matrix
    copy = _empty(matrix.shape, matrix.dtype)
    copy[...] = matrix
    return copy


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _LINE_BYTES :][:size].view(dtype).reshape(shape)


def _outer(left: Array, right: Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    out = _empty((len(left), len(right)), dtype)
    return np.dot(left.astype(dtype)[:, None], right.astype(dtype)[None], out=out)


def compiled(kernel: Callable[..., None]) -> Callable[..., None]:
    with _compiling:
        return _compiled(kernel)


@cache
def _compiled(kernel: Callable[..., None]) -> Callable[..., None]:
    import numba

    return numba.njit(kernel, nogil=True, fastmath={"contract"})  # type: ignore[arg-type]


def _is_large(block: Array, matrix: NDArray[Any]) -> bool:
    return block.nnz * matrix.shape[1] > _WORTH_COMPILING and bool(find_spec("numba"))


def _parts(block: Array) -> tuple[NDArray[Any], ...]:
    """Unsigned indices spare each access a test for a negative one."""
    columns = block.indices.view(f"u{block.indices.itemsize}")
    return block.indptr.astype(np.uint64), columns, block.data


@cache
def _kernels(width: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """A constant width lets the compiler unroll the inner loops."""

    def gather(edges: Any, columns: Any, values: Any, matrix: Any, out: Any) -> None:
        for row in range(len(out)):
            stop = edges[row + 1]
            rest = stop - (stop - edges[row]) % np.uint64(4)
            # Four values at a time, so that the sums are loaded and stored less often.
            for at in range(np.int64(edges[row]), np.int64(rest), 4):
                a, b, c, d = values[at], values[at + 1], values[at + 2], values[at + 3]
                p, q, r, s = columns[at], columns[at + 1], columns[at + 2], columns[at + 3]
                for j in range(width):
                    first = a * matrix[p, j] + b * matrix[q, j]
                    out[row, j] += first + c * matrix[r, j] + d * matrix[s, j]
            for last in range(rest, stop):
                value, column = values[last], columns[last]
                for j in range(width):
                    out[row, j] += value * matrix[column, j]

    def scatter(edges: Any, columns: Any, values: Any, matrix: Any, out: Any) -> None:
        for row in range(len(matrix)):
            for at in range(edges[row], edges[row + 1]):
                value, column = values[at], columns[at]
                for j in range(width):
                    out[column, j] += value * matrix[row, j]

    return gather, scatter
