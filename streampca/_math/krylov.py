"""Block Krylov iteration for the leading eigenpairs of a matrix known only by its products."""

from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Floats, Mask
from streampca._math.eigen import of_small

# An eigenvalue is off by about residual² / gap. By default that is held to this share of it.
_EIGENVALUE_ERROR = 3e-7


class Ritz(NamedTuple):
    """The best eigenpairs within the space so far, leading first. Vectors are rows."""

    values: Floats
    vectors: Floats
    images: Floats  # The matrix times each vector, as measured; then any columns carried along.

    def errors(self) -> Floats:
        return self.images[:, : self.vectors.shape[1]] - self.values[:, None] * self.vectors

    def residuals(self, rounding: float) -> Floats:
        """Return ‖Av - λv‖ / λ, with λ no smaller than the products' rounding level."""
        floor = max(rounding * self.values[0], np.finfo(float).tiny)
        return np.linalg.norm(self.errors(), axis=1) / np.maximum(self.values, floor)

    def unconverged(self, k: int, tol: float | None, rounding: float) -> Mask:
        """Mark those of the first k pairs whose residual is too large and could still shrink."""
        values = np.maximum(self.values, max(rounding * self.values[0], np.finfo(float).tiny))
        residuals = self.residuals(rounding)
        # The relative gap to the modes outside the block, which may reach above its last value.
        gap = np.maximum(1 - values[-1] * (1 + residuals[-1]) / values, _EIGENVALUE_ERROR)
        allowed = np.sqrt(_EIGENVALUE_ERROR * gap) if tol is None else tol
        return ((residuals > allowed) & (residuals * values > 8 * rounding * values[0]))[:k]


class Krylov:
    """An orthonormal basis and its images, restarted from the Ritz vectors when full.

    An image may be followed by `carried` more columns of any other linear map of its vector.
    """

    def __init__(self, size: int, block: int, capacity: int, carried: int = 0) -> None:
        self._block = block
        self._basis = np.empty((capacity, size))
        self._images = np.empty((capacity, size + carried))
        self._projected = np.zeros((capacity, capacity))
        self._used = 0

    def extend(self, vectors: Floats, images: Floats) -> Ritz:
        """Add orthonormal rows with their images, and return the leading Ritz pairs."""
        start, stop = self._used, self._used + len(vectors)
        self._basis[start:stop], self._images[start:stop], self._used = vectors, images, stop
        basis = self._basis[:stop]
        self._projected[start:stop, :stop] = images[:, : basis.shape[1]] @ basis.T
        values, rotation = (x[: self._block] for x in of_small(self._projected[:stop, :stop]))
        return Ritz(values, rotation @ basis, rotation @ self._images[:stop])

    def next_vectors(self, ritz: Ritz) -> Floats:
        """Return the rows to multiply next. There are none once the space is exhausted."""
        capacity, size = self._basis.shape
        if self._used + min(self._block, size - self._used) > capacity:
            self._used = 0
            self.extend(ritz.vectors, ritz.images)
        fresh = orthonormalise(ritz.errors(), self._basis[: self._used])
        return fresh[: capacity - self._used]


def orthonormalise(rows: Floats, against: Floats | None = None) -> Floats:
    """Return an orthonormal basis of the rows, less what lies in the span of `against`."""
    norms = np.linalg.norm(rows, axis=1)
    rows = rows[norms > 0] / norms[norms > 0, None]
    for least in (1e-12, 0.25):  # Twice is enough; what shrinks the second time was noise.
        if against is not None:
            rows -= (rows @ against.T) @ against
        values, rotation = of_small(rows @ rows.T)
        keep = values > least
        rows = (rotation[keep] / np.sqrt(values[keep, None])) @ rows
    return rows
