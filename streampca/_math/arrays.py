"""The few array operations that differ between NumPy, CuPy and sparse blocks."""

from typing import Any

import numpy as np
import scipy.sparse
from array_api_compat import array_namespace, is_cupy_array
from numpy.typing import NDArray

from streampca._math.buffers import empty_slab

Block = Any  # An array of any array-API library, wherever it lives.
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

EPSILON = float(np.finfo(np.float64).eps)
_RUN = 256  # Terms summed in the block's own precision before float64 takes over.


def namespace(block: Block) -> Any:
    is_host = isinstance(block, np.ndarray) or scipy.sparse.issparse(block)
    return np if is_host else array_namespace(block)


def to_host(block: Block) -> NDArray[Any]:
    """Return a result as a NumPy array. Nothing else leaves the device."""
    if isinstance(block, np.ndarray):
        return block
    return block.get() if is_cupy_array(block) else np.from_dlpack(block)


def like(host: NDArray[Any], block: Block) -> Block:
    """Return a host array on the block's device and in its precision."""
    return namespace(block).asarray(host, dtype=block.dtype)


def dense(block: Block) -> Block:
    return block.toarray() if scipy.sparse.issparse(block) else block


def as_float(block: Block, precision: str) -> Block:
    """Return the block in "float32" or "float64", without a copy if it already is."""
    xp = namespace(block)
    return xp.astype(block, getattr(xp, precision), copy=False)


def take(block: Block, index: NDArray[Any], axis: int) -> Block:
    """Select along an axis by host positions, or by a host mask."""
    if index.dtype == bool:
        if index.all():
            return block
        index = np.flatnonzero(index)
    xp = namespace(block)
    return xp.take(block, xp.asarray(index), axis=axis)


def column_sums(block: Block) -> Block:
    """Sum each column to float64, at the speed of BLAS."""
    xp = namespace(block)
    n_rows, n_columns = block.shape
    whole = n_rows - n_rows % _RUN
    ones = xp.ones((1, _RUN), dtype=block.dtype)
    total = (
        as_float(ones[:, : n_rows - whole] @ block[whole:, :], "float64") if whole < n_rows else 0
    )
    if whole:
        runs = ones @ xp.reshape(block[:whole, :], (whole // _RUN, _RUN, n_columns))
        total = total + xp.sum(as_float(runs, "float64"), axis=0)
    return total


def column_squares(block: Block) -> Block:
    """Sum the squares of each column to float64."""
    n_rows, n_columns = block.shape
    if n_rows % _RUN or not (isinstance(block, np.ndarray) and block.flags.c_contiguous):
        return column_sums(block * block)
    runs = block.reshape(-1, _RUN, n_columns)
    return np.einsum("rij,rij->rj", runs, runs).sum(axis=0, dtype=np.float64, keepdims=True)


def minus_row(block: Block, row: Block, *, in_place: bool = False) -> Block:
    """Subtract a (1, n) row from every row of a block."""
    xp = namespace(block)
    shape = block.shape
    # NumPy pays a fixed price for each row, so short rows are laid end to end.
    fold = int(np.gcd(shape[0], 1 << (2048 // shape[1]).bit_length()))
    if fold > 1 and xp is np and block.flags.c_contiguous:
        block, row = block.reshape(-1, fold * shape[1]), np.tile(row, fold)
    if in_place:
        block -= row
    elif xp is np and block.flags.c_contiguous:
        block = np.subtract(block, row, out=empty_slab(block.shape, np.result_type(block, row)))
    else:
        block = block - row
    return xp.reshape(block, shape)


def triangular_factor(block: Block) -> Block:
    """Return R of the QR decomposition."""
    if isinstance(block, np.ndarray) or is_cupy_array(block):
        return np.linalg.qr(block, mode="r")  # The standard has no way to skip Q.
    return namespace(block).linalg.qr(block)[1]
