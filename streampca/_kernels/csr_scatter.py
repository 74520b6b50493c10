"""The scatter of CSR blocks, without making them dense."""

from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from streampca._kernels.csr_products import compiled
from streampca._math import probes
from streampca._math.arrays import Array, Floats, Ints, mirrored, spans
from streampca._math.centring import mean_only
from streampca._math.scatter import Scatter

# Above this share of stored values, dense BLAS is quicker unless the products are compiled.
_DENSE_ENOUGH_FOR_SCIPY = 0.04
_PAIRS_WORTH_COMPILING = 1e6  # In one slab. Compiling takes a second.
_CACHED_VALUES = 1 << 18


class SparseScatter:
    """The sum of the scatters of sparse slabs, each about its own mean.

    XᵀX - count·mean·meanᵀ loses at most one bit in a column that is under half full,
    since the mean's square is then at most the variance. Fuller columns are centred first.
    """

    def __init__(self, block: Array) -> None:
        """Find the means only. The products wait until it is known whose sum they go to."""
        n_rows, n_columns = block.shape
        origin, offset = np.zeros(n_columns), block.sum(axis=0) / n_rows
        is_full = _stored(block) * 2 > n_rows
        # √count · mean, not yet subtracted.
        self._means: list[Floats] = [np.where(is_full, 0, offset * np.sqrt(n_rows))]
        residuals = block[:, is_full].toarray() if is_full.any() else None
        if residuals is not None:
            origin[is_full] = residuals[0]
            residuals -= origin[is_full]
            offset[is_full] = residuals.mean(axis=0)
            residuals -= offset[is_full]
            thin = np.where(is_full[block.indices], 0, block.data)
            block = scipy.sparse.csr_array((thin, block.indices, block.indptr), block.shape)
        self.regression = mean_only(n_rows, origin[None], offset[None])
        self._waiting = [(block, is_full, residuals)]
        weights = probes.weights(slice(0, n_rows))
        weights -= weights.mean(axis=0)  # Which centres what they combine.
        self._probes: Any = (block.T @ weights).T
        if residuals is not None:
            self._probes[:, is_full] = weights.T @ residuals

    @classmethod
    def of(cls, block: Array) -> "SparseScatter | None":
        """Return None if dense BLAS would be quicker."""
        is_thin = block.nnz <= _DENSE_ENOUGH_FOR_SCIPY * block.shape[0] * block.shape[1]
        return cls(block) if is_thin or _is_worth_compiling(block) else None

    def add(self, *others: "SparseScatter") -> "SparseScatter":
        for other in others:
            self._waiting += other._waiting
            self._means += other._means
            self._probes = probes.added(self._probes, other._probes)
        while self._waiting:
            block, is_full, residuals = self._waiting.pop()
            if residuals is not None:
                cross = block.T @ residuals
                cross[is_full] = residuals.T @ residuals / 2  # Added twice below.
                self._upper[:, is_full] += cross
                self._upper[is_full] += cross.T
            self._add_products(block)
        if len(self._means) >= 256:
            self._subtract_means()
        return self

    def add_rows(self, rows: Floats) -> "SparseScatter":
        self._upper += rows.T @ rows
        self._probes = probes.added(self._probes, probes.of(rows))
        return self

    def on_host(self) -> Scatter:
        self.add()._subtract_means()
        return Scatter(mirrored(self._upper), self._probes)

    @cached_property
    def _upper(self) -> Floats:
        """Below the diagonal is scrap."""
        return np.zeros((self.regression.cross.shape[1],) * 2)

    def _add_products(self, block: Array) -> None:
        if not _is_worth_compiling(block):
            pairs = (block.T.tocsr() @ block).tocoo()
            self._upper[pairs.coords] += pairs.data
            return
        n_rows, n_columns = block.shape
        for rows in spans(n_rows, max(n_rows * _CACHED_VALUES // block.nnz, 1)):
            edges = block.indptr[rows.start : rows.stop + 1]
            held = slice(edges[0], edges[-1])
            columns = block.indices[held].astype(np.uint32)
            counts = np.bincount(columns, minlength=n_columns)
            compiled(_add_upper_products)(
                (edges - edges[0]).astype(np.uint32),
                columns,
                block.data[held],
                counts.cumsum() - counts,
                np.empty((len(columns), 2), np.uint32),
                self._upper,
            )

    def _subtract_means(self) -> None:
        if self._means:
            rows, self._means = np.array(self._means), []
            self._upper -= rows.T @ rows


def _stored(block: Array) -> Ints:
    return np.bincount(block.indices, minlength=block.shape[1])


def _is_worth_compiling(block: Array) -> bool:
    return block.nnz**2 > _PAIRS_WORTH_COMPILING * block.shape[0] and bool(find_spec("numba"))


def _add_upper_products(
    edges: NDArray[Any],
    columns: NDArray[Any],
    values: Floats,
    next_free: Ints,
    tails: NDArray[Any],
    upper: Floats,
) -> None:
    """Add XᵀX on and above the diagonal, for CSR rows with sorted columns.

    Each value multiplies the tail of its row. The tails are first sorted by the column that
    they start in, so that one row of `upper` at a time stays in the nearest cache.
    """
    for row in range(len(edges) - 1):
        for at in range(edges[row], edges[row + 1]):
            place = next_free[columns[at]]
            tails[place, 0], tails[place, 1] = at, edges[row + 1]
            next_free[columns[at]] += 1
    for place in range(len(tails)):
        start, stop = np.uint64(tails[place, 0]), np.uint64(tails[place, 1])
        value, sums = values[start], upper[columns[start]]
        for at in range(start, stop):
            sums[columns[at]] += value * values[at]
