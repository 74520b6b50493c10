"""Block Krylov iteration for the leading eigenpairs of a matrix known only by its products."""

from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Floats, Ints, Mask
from streampca._math.eigen import of_small, orthonormal_rows

_EIGENVALUE_ERROR = 8e-7  # The share of an eigenvalue that its error is held to, by default.
_SPARE_VECTORS = 10  # Multiplied beside those of the wanted modes, in a narrow step.
_TINY = float(np.finfo(float).tiny)


class Ritz(NamedTuple):
    """The best eigenpairs within the space so far, leading first. Vectors are rows."""

    values: Floats
    vectors: Floats
    errors: Floats  # Av - λv
    norms: Floats  # Of the errors.
    carried: Floats  # Any other linear map of each vector.
    rounding: float  # Machine epsilon of the products.

    @property
    def residuals(self) -> Floats:
        """‖Av - λv‖ / λ, with λ no smaller than the products' rounding level."""
        return self.norms / self._floored

    @property
    def outside(self) -> Floats:
        """The largest eigenvalue outside the block, as a share of each within it."""
        largest = self._floored[-1] * (1 + self.residuals[-1])
        return np.clip(largest / self._floored, 0.02, 1 - _EIGENVALUE_ERROR)

    def excess(self, k: int, tol: float | None) -> Floats:
        """Return the errors of the first k refined values, over what is allowed.

        Refining gains residual², and leaves at most that times outside / (1 - outside). A mode
        that is only now coming into view shows as a larger gain.
        """
        squares = self.residuals**2 * self._is_rough
        if tol is not None:
            return squares[:k] / tol**2
        gain = (np.sort(self._nystrom()[0])[::-1] - self.values) / self._floored
        gain = np.where(gain > 4 * _EIGENVALUE_ERROR, gain, 0)
        outside = self.outside
        return (np.maximum(squares, gain) * outside / (1 - outside) / _EIGENVALUE_ERROR)[:k]

    def worth_expanding(self, excess: Floats) -> Ints:
        """Return the wanted pairs that are still rough, and the likeliest rivals to them.

        The others stay in the space, where they keep their eigenvalues out of the way.
        """
        k, n_pairs = len(excess), len(self.values)
        rough, rivals = (
            np.flatnonzero(excess > 0.1),
            k + np.argsort(-(self.values + self.norms)[k:]),
        )
        gain = (self.outside[:k] / (2 - self.outside[:k])) ** 2  # Of one step.
        width = -(-(len(rough) + _SPARE_VECTORS) // 8) * 8
        if (excess * gain**2).max() > 1:  # The end is not near, and a wide block brings it nearer.
            return np.arange(n_pairs)
        width = width if (excess * gain).max() <= 1 else max(width, n_pairs // 16 * 8)
        return np.concatenate([rough, rivals, np.flatnonzero(excess <= 0.1)[::-1]])[:width]

    def refined(self, k: int) -> tuple[Floats, Floats, Floats]:
        """Return the values, and the first k vectors with what they carry, half a step on."""
        values, mixing = self._nystrom()
        order = np.argsort(-values, kind="stable")
        values, mixing = values[order], mixing[order[:k]]
        lengths = np.where(self._is_rough[order[:k]], values[:k], 0)[:, None]
        steps = np.divide(mixing, lengths, out=np.zeros_like(mixing), where=lengths > 0)
        vectors = np.where(lengths > 0, steps * self.values, mixing) @ self.vectors
        vectors += steps @ self.errors
        return values, orthonormal_rows(vectors), mixing @ self.carried

    def _nystrom(self) -> tuple[Floats, Floats]:
        """Return the eigenvalues of Y(VᵀY)⁻¹Yᵀ, for Y = AV, which lie between the Ritz values and
        the true ones; and the combinations of V whose images are its eigenvectors.
        """
        values, mixing, rough = self.values.copy(), np.eye(len(self.values)), self._is_rough
        if rough.any():
            block, root = np.ix_(rough, rough), np.sqrt(self.values[rough] / self.values[0])
            products = (self.errors @ self.errors.T)[block] / self.values[0] ** 2
            found, rotation = of_small(np.diag(root**2) + products / np.outer(root, root))
            values[rough] = found * self.values[0]
            mixing[block] = np.sqrt(found)[:, None] * rotation / root
        return values, mixing

    @property
    def _floored(self) -> Floats:
        return np.maximum(self.values, max(self.rounding * self.values[0], _TINY))

    @property
    def _is_rough(self) -> Mask:
        """Whether a pair's error is more than rounding, so could still shrink."""
        level = 8 * self.rounding * self.values[0]
        return (self.norms > level) & (self.values > level)


class Krylov:
    """An orthonormal basis and its images, restarted from the Ritz vectors when full.

    The matrix's norm must be near 1. An image may be followed by `carried` more columns of any
    other linear map of its vector.
    """

    def __init__(
        self, size: int, block: int, capacity: int, rounding: float, carried: int = 0
    ) -> None:
        self._block, self._rounding = block, rounding
        self._basis = np.empty((capacity, size))
        self._images = np.empty((capacity, size + carried))
        self._projected = np.zeros((capacity, capacity))
        self._used = 0

    def extend(self, vectors: Floats, images: Floats) -> Ritz:
        """Add orthonormal rows with their images, and return the leading Ritz pairs."""
        start, stop, size = self._used, self._used + len(vectors), vectors.shape[1]
        self._basis[start:stop], self._images[start:stop], self._used = vectors, images, stop
        basis = self._basis[:stop]
        self._projected[start:stop, :stop] = self._images[start:stop, :size] @ basis.T
        values, rotation = (x[: self._block] for x in of_small(self._projected[:stop, :stop]))
        vectors, errors = rotation @ basis, rotation @ self._images[:stop, :size]
        for value, vector, error in zip(values, vectors, errors):
            error -= value * vector
        norms = np.sqrt(np.einsum("ij,ij->i", errors, errors))
        carried = rotation @ self._images[:stop, size:]
        return Ritz(values, vectors, errors, norms, carried, self._rounding)

    def next_vectors(self, ritz: Ritz, pairs: Ints | None = None) -> Floats:
        """Return the rows that improve some pairs. There are none once the space is exhausted."""
        (capacity, size), errors = (
            self._basis.shape,
            ritz.errors if pairs is None else ritz.errors[pairs],
        )
        if self._used + min(len(errors), size - self._used) > capacity:
            self._used = used = len(ritz.values)
            self._basis[:used], self._images[:used, size:] = ritz.vectors, ritz.carried
            np.multiply(ritz.values[:, None], ritz.vectors, out=self._images[:used, :size])
            self._images[:used, :size] += ritz.errors
            self._projected[:used, :used] = np.diag(ritz.values)
        return orthonormalise(errors, self._basis[: self._used])[: capacity - self._used]


def orthonormalise(rows: Floats, against: Floats | None = None) -> Floats:
    """Return an orthonormal basis of the rows, less what lies in the span of `against`."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    rows = rows / np.where(norms > 0, norms, 1)[:, None]
    for least in (1e-12, 0.25):  # Twice is enough; what shrinks the second time was noise.
        if against is not None:
            rows -= (rows @ against.T) @ against
        values, rotation = of_small(rows @ rows.T)
        keep = values > least
        rows = (rotation[keep] / np.sqrt(values[keep, None])) @ rows
    return rows
