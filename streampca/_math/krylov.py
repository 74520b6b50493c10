"""Block Krylov iteration for the leading eigenpairs of a matrix known only by its products."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from streampca._math.arrays import EPSILON, Array, Floats, Ints, Mask, spans
from streampca._math.eigen import eigh, orthonormal_rows

_EIGENVALUE_ERROR = 8e-7  # The share of an eigenvalue that its error is held to, by default.
_SPARE_VECTORS = 10  # Multiplied beside those of the wanted modes, in a narrow step.
_PANEL_VALUES = 1 << 21
_TINY = float(np.finfo(float).tiny)


class Ritz(NamedTuple):
    """The best eigenpairs within the space so far, leading first. An error is Av - λv."""

    values: Floats
    rotation: Floats  # Each vector, as a combination of the basis.
    error_products: Floats  # Of each error with each.
    rounding: float  # Machine epsilon of the products.

    @property
    def norms(self) -> Floats:
        """Those of the errors."""
        return np.sqrt(self.error_products.diagonal())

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
        """Return the errors of the first k refined values, over what is allowed."""
        if tol is not None:
            return (self.residuals**2 * self.is_unconverged)[:k] / tol**2
        return self._estimated_errors()[:k] / _EIGENVALUE_ERROR

    def errors(self, k: int) -> Floats:
        """Estimate the errors of the first k refined values, as a share of each.

        On a flat spectrum the residual is the closer bound.
        """
        return np.minimum(self._estimated_errors(), self.residuals)[:k]

    def _estimated_errors(self) -> Floats:
        """Refining gains residual², and leaves at most that times outside / (1 - outside). A mode
        that is only now coming into view shows as a larger gain.
        """
        squares = self.residuals**2 * self.is_unconverged
        gain = (np.sort(self.nystrom()[0])[::-1] - self.values) / self._floored
        gain = np.where(gain > 4 * _EIGENVALUE_ERROR, gain, 0)
        outside = self.outside
        return np.maximum(squares, gain) * outside / (1 - outside)

    def worth_expanding(self, excess: Floats) -> Ints:
        """Return the wanted pairs that are still unconverged, and the likeliest rivals to them.

        The others stay in the space, where they keep their eigenvalues out of the way.
        """
        k, n_pairs = len(excess), len(self.values)
        unconverged = np.flatnonzero(excess > 0.1)
        rivals = k + np.argsort(-(self.values + self.norms)[k:])
        gain = (self.outside[:k] / (2 - self.outside[:k])) ** 2  # Of one step.
        width = -(-(len(unconverged) + _SPARE_VECTORS) // 8) * 8
        if (excess * gain**2).max() > 1:  # The end is not near, and a wide block brings it nearer.
            return np.arange(n_pairs)
        width = width if (excess * gain).max() <= 1 else max(width, n_pairs // 16 * 8)
        return np.concatenate([unconverged, rivals, np.flatnonzero(excess <= 0.1)[::-1]])[:width]

    def nystrom(self) -> tuple[Floats, Floats]:
        """Return the eigenvalues of Y(VᵀY)⁻¹Yᵀ, for Y = AV, which lie between the Ritz values and
        the true ones; and the combinations of V whose images are its eigenvectors.
        """
        values, mixing, unconverged = (
            self.values.copy(),
            np.eye(len(self.values)),
            self.is_unconverged,
        )
        if unconverged.any():
            block, root = (
                np.ix_(unconverged, unconverged),
                np.sqrt(self.values[unconverged] / self.values[0]),
            )
            products = self.error_products[block] / self.values[0] ** 2
            found, rotation = eigh(np.diag(root**2) + products / np.outer(root, root))
            values[unconverged] = found * self.values[0]
            mixing[block] = np.sqrt(found)[:, None] * rotation / root
        return values, mixing

    @property
    def _floored(self) -> Floats:
        return np.maximum(self.values, max(self.rounding * self.values[0], _TINY))

    @property
    def is_unconverged(self) -> Mask:
        """Whether a pair's error is more than rounding, so could still shrink."""
        level = 8 * self.rounding * self.values[0]
        return (self.norms > level) & (self.values > level)


class Krylov:
    """An orthonormal basis and its images, restarted from the Ritz vectors when full.

    The matrix's norm must be near 1. An image may be followed by `extra` more columns of any
    other linear map of its vector. Rows are stored as precisely as they were multiplied, and are
    combined in float64, a panel of columns at a time.
    """

    def __init__(
        self, size: int, block: int, capacity: int, rounding: float, extra: int = 0
    ) -> None:
        self._size, self._block, self._rounding = size, block, rounding
        dtype = np.float32 if rounding > EPSILON else np.float64
        self._basis = np.empty((capacity, size), dtype)
        self._images = np.empty((capacity, size), dtype)
        self._extra = np.empty((capacity, extra))  # In the data's units, so of any size.
        self._projected = np.zeros((capacity, capacity))
        self._used = 0

    def steps(
        self,
        times: Callable[[Array], Floats],
        vectors: Floats,
        images: Floats | None = None,
        choose: Callable[[Ritz], Ints | slice] = lambda _: slice(None),
        keep: Callable[[Floats], Floats] = lambda rows: rows,
    ) -> Iterator[Ritz]:
        """Yield the leading Ritz pairs after each product, until the space is exhausted.

        It starts from orthonormal rows, whose images may be known. `choose` gives the pairs to
        improve next, and `keep` may exchange the new rows for those of an earlier run.
        """
        while len(vectors):
            stored = self._basis[self._used : self._used + len(vectors)]
            stored[...] = vectors
            del vectors  # So that no other copy waits through the product.
            ritz, images = self._extend(times(stored) if images is None else images), None
            yield ritz
            vectors = keep(self._next_vectors(ritz, choose(ritz)))

    def _extend(self, images: Floats) -> Ritz:
        start, stop = self._used, self._used + len(images)
        self._images[start:stop], self._extra[start:stop] = np.hsplit(images, [self._size])
        self._used = stop
        self._projected[start:stop, :stop] = sum(
            images[:, panel] @ _double(self._basis[:stop, panel]).T for panel in self._panels()
        )
        values, rotation = (x[: self._block] for x in eigh(self._projected[:stop, :stop]))
        errors = (self._combined(rotation, -values[:, None] * rotation, x) for x in self._panels())
        products = sum((each @ each.T for each in errors), np.zeros((len(values),) * 2))
        return Ritz(values, rotation, products, self._rounding)

    def vectors(self, ritz: Ritz, k: int) -> Floats:
        return self._rows(np.zeros_like(ritz.rotation[:k]), ritz.rotation[:k])

    def refined(self, ritz: Ritz, k: int) -> tuple[Floats, Floats, Floats]:
        """Return the values, and the first k vectors with their extra columns, half a step on."""
        values, mixing = ritz.nystrom()
        order = np.argsort(-values, kind="stable")
        values, mixing = values[order], mixing[order[:k]] @ ritz.rotation
        is_unconverged = ritz.is_unconverged[order[:k], None]
        steps = np.divide(mixing, values[:k, None], out=np.zeros_like(mixing), where=is_unconverged)
        extra = mixing @ self._extra[: self._used]
        return values, orthonormal_rows(self._rows(steps, mixing * ~is_unconverged)), extra

    def _next_vectors(self, ritz: Ritz, pairs: Ints | slice) -> Floats:
        """Return the rows that improve some pairs. There are none once the space is exhausted."""
        rotation, capacity = ritz.rotation[pairs], len(self._basis)
        errors = self._rows(rotation, -ritz.values[pairs, None] * rotation)
        if self._used + min(len(errors), self._size - self._used) > capacity:
            self._restart(ritz)
        return orthonormalise(errors, self._basis[: self._used])[: capacity - self._used]

    def _restart(self, ritz: Ritz) -> None:
        kept = len(ritz.values)
        for rows in (self._basis, self._images, self._extra):
            for panel in _panels(self._used, rows.shape[1]):
                rows[:kept, panel] = ritz.rotation @ _double(rows[: self._used, panel])
        self._projected[:kept, :kept], self._used = np.diag(ritz.values), kept

    def _rows(self, of_images: Floats, of_basis: Floats) -> Floats:
        rows = np.empty((len(of_basis), self._size))
        for panel in self._panels():
            rows[:, panel] = self._combined(of_images, of_basis, panel)
        return rows

    def _combined(self, of_images: Floats, of_basis: Floats, panel: slice) -> Floats:
        rows = of_images @ _double(self._images[: self._used, panel])
        rows += of_basis @ _double(self._basis[: self._used, panel])
        return rows

    def _panels(self) -> list[slice]:
        return _panels(self._used, self._size)


def orthonormalise(rows: Floats, against: Array | None = None) -> Floats:
    """Return an orthonormal basis of the rows, less what lies in the span of `against`.

    It takes the rows' own memory.
    """
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    rows /= np.where(norms > 0, norms, 1)[:, None]
    panels = _panels(len(rows) + (0 if against is None else len(against)), rows.shape[1])
    for least in (1e-12, 0.25):  # Twice is enough; what shrinks the second time was noise.
        if against is not None:
            along = sum(rows[:, panel] @ _double(against[:, panel]).T for panel in panels)
            for panel in panels:
                rows[:, panel] -= along @ _double(against[:, panel])
        values, rotation = eigh(rows @ rows.T)
        keep = values > least
        mixing = rotation[keep] / np.sqrt(values[keep, None])
        for panel in panels:
            rows[: len(mixing), panel] = mixing @ rows[:, panel]
        rows = rows[: len(mixing)]
    return rows


def _panels(height: int, width: int) -> list[slice]:
    return spans(width, max(_PANEL_VALUES // max(height, 1), 64))


def _double(rows: Array) -> Floats:
    return rows.astype(np.float64, copy=False)
