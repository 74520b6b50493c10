"""The scatter of a sparse slab, without making it dense."""

import numpy as np
import scipy.sparse

from streampca._core.arrays import Floats
from streampca._core.centring import Centred, Coverage
from streampca._core.slabs import Slab

# Above this share of stored values, dense BLAS is quicker than a sparse product.
DENSE_ENOUGH = 0.04


def sparse_scatter(slab: Slab) -> tuple[Coverage, Centred, Floats] | None:
    """Return a slab's coverage, means and scatter, or None if the dense kernel should.

    XᵀX - count·mean·meanᵀ loses at most one bit in a column that is under half full,
    since the mean's square is then at most the variance. Fuller columns are centred first.
    """
    block = slab.stored
    if not scipy.sparse.issparse(block) or slab.has_labels:
        return None
    n_rows, n_columns = block.shape
    if block.nnz > DENSE_ENOUGH * n_rows * n_columns:
        return None
    block = scipy.sparse.csr_array(block, dtype=np.float64)
    if not np.abs(block.data).max(initial=0) < 1e140:
        return None
    mean = block.sum(axis=0) / n_rows
    scatter = (block.T.tocsr() @ block).toarray()
    scatter -= np.outer(n_rows * mean, mean)

    origin = np.zeros(n_columns)
    full = np.flatnonzero(np.bincount(block.indices, minlength=n_columns) * 2 > n_rows)
    if len(full):
        values = block[:, full].toarray()
        residuals = values - values[0]
        offset = residuals.mean(axis=0)
        residuals -= offset
        origin[full], mean[full] = values[0], offset
        cross = block.T @ residuals
        cross[full] = residuals.T @ residuals
        scatter[:, full], scatter[full] = cross, cross.T

    coverage = Coverage(np.full(n_columns, n_rows), n_rows, np.array([n_columns]))
    return (
        coverage,
        Centred(None, np.array([0]), np.array([n_rows]), origin[None], mean[None]),
        scatter,
    )
