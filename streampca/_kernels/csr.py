"""The kernel for sparse slabs. They stay sparse, and their mean is taken out of the products."""

import numpy as np
import scipy.sparse

from streampca._kernels import csr_products
from streampca._kernels.csr_scatter import SparseScatter
from streampca._math.arrays import Array, Floats, spans
from streampca._math.centring import Centred, mean_only
from streampca._math.counts import Counts
from streampca._math.features import FeatureMoments
from streampca._math.fills import SMALLEST_FILL
from streampca._math.moments import Moments
from streampca._math.probes import Need
from streampca._math.slab import Kernel, Slab

DENSE_ENOUGH = 0.15  # Above this share of stored values, dense BLAS is quicker.
_DENSE_VALUES = 1 << 20


class CSRKernel(Kernel):
    name = "CSR"

    def column_moments(self, slab: Slab) -> tuple[FeatureMoments, Centred] | None:
        if (block := _as_csr(slab)) is None:
            return None
        counts, (origin, offset, squares) = Counts.full(*block.shape), _mean_and_squares(block)
        regression = mean_only(counts.n_rows, origin[None], offset[None])
        centred = Centred(counts, np.array([len(origin)]), regression, None)
        return FeatureMoments(counts.present, regression, squares), centred

    def moments(self, slab: Slab, needs_probes: Need) -> Moments | None:
        if (block := _as_csr(slab)) is None or (scatter := SparseScatter.of(block)) is None:
            return None
        return Moments(Counts.full(*block.shape), scatter.regression, scatter)

    def shifted(self, slab: Slab, mean: Floats, farthest: float, fills: bool) -> Slab | None:
        """That costs a digit for each factor of ten in `farthest`, the mean in deviations."""
        most = 1e3 if slab.precision == "float32" else 10
        if not _is_thin(slab) or farthest > most or (fills and np.isnan(slab.stored.data).any()):
            return None
        slab = slab.in_float64() if farthest > 10 else slab
        block = slab.stored.astype(slab.precision, copy=False)
        return slab._replace(stored=block, shift=mean, is_copy=False)

    def operand(self, slab: Slab, matrix: Floats) -> Array:
        return csr_products.aligned(super().operand(slab, matrix))

    def times(self, slab: Slab, matrix: Array) -> Array:
        if slab.shift is None or not scipy.sparse.issparse(slab.stored):
            return super().times(slab, matrix)
        means = slab.shift[0].astype(matrix.dtype) @ matrix
        return csr_products.times(slab.stored, matrix, np.ones(slab.stored.shape[0]), means)

    def transpose_times(self, slab: Slab, matrix: Array) -> Array:
        if slab.shift is None or not scipy.sparse.issparse(slab.stored):
            return super().transpose_times(slab, matrix)
        sums = matrix.sum(axis=0, dtype=float)
        return csr_products.transpose_times(slab.stored, matrix, slab.shift[0], sums)


def _is_thin(slab: Slab) -> bool:
    """Whether a slab is sparse, and best left so."""
    block = slab.stored
    is_plain = scipy.sparse.issparse(block) and slab.shift is None and slab.samples.are_alike
    return is_plain and block.nnz <= DENSE_ENOUGH * block.shape[0] * block.shape[1]


def _as_csr(slab: Slab) -> Array | None:
    """Return a slab as float64 CSR, or None if it should be made dense."""
    if not _is_thin(slab):
        return None
    block = scipy.sparse.csr_array(slab.stored, dtype=np.float64)
    if not block.has_canonical_format:
        block = block.copy()  # It shares its indices with the caller's matrix.
        block.sum_duplicates()
    largest = max(block.data.max(initial=0), -block.data.min(initial=0))
    return block if largest < SMALLEST_FILL else None  # The dense route names what is wrong.


def _mean_and_squares(block: Array) -> tuple[Floats, Floats, Floats]:
    """Return each column's mean, as an origin and an offset, and its scatter about that."""
    n_rows, ones = block.shape[0], np.ones(block.shape[0])
    squared = scipy.sparse.csr_array((block.data**2, block.indices, block.indptr), block.shape)
    offset, about_zero = ones @ block / n_rows, ones @ squared
    origin, squares = np.zeros_like(offset), about_zero - n_rows * offset**2
    # That difference is safe where zeros prevail. The few other columns are centred first.
    if len(full := np.flatnonzero(4 * squares < about_zero)):
        for some in spans(len(full), max(_DENSE_VALUES // n_rows, 1)):
            values = block[:, full[some]].toarray()
            origin[full[some]] = values[0]  # So a constant becomes exactly zero.
            values -= values[:1].copy()
            offset[full[some]] = mean = values.mean(axis=0)
            squares[full[some]] = ((values - mean) ** 2).sum(axis=0)
    return origin, offset, squares
