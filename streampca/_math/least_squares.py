"""The scores of samples with gaps, by least squares on the values that they have.

V holds the (n, k) orthonormal components, and U its rows at a sample's gaps. With b the scores of
the sample when its gaps are zero, the normal equations are (I - UᵀU)t = b.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import scipy.special

from streampca._math.arrays import Array, Floats, Ints, Mask, namespace, spans

PANEL_VALUES = 1 << 19
# Ridges, as shares of `Prior.smallest`. The first only chooses among fits that are equally good.
_TIE_BREAK, _DAMPING = 1e-10, (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_ROUNDING = 1e-14  # In UᵀU.
_NULL_PENALTY = 1e30
_IMPLAUSIBLE = 1e-5  # The chance that a normal sample has such scores.


def triangle_width(k: int) -> int:
    return k * (k + 1) // 2


def triangles(weights: Array, vectors: Array) -> Array:
    """Return the upper triangle of Vᵀ·diag(w)·V, for each row w of (rows, n) weights."""
    xp, k = namespace(vectors), vectors.shape[1]
    left, right = (xp.asarray(index) for index in np.triu_indices(k))
    total = xp.zeros((weights.shape[0], triangle_width(k)), dtype=vectors.dtype)
    for panel in spans(vectors.shape[0], max(PANEL_VALUES // max(total.shape), 16)):
        part = vectors[panel]
        total += weights[:, panel].astype(vectors.dtype) @ (part[:, left] * part[:, right])
    return total


def squares(upper: Floats, k: int) -> Floats:
    """Return the (rows, k, k) symmetric matrices of some triangles."""
    left, right = np.triu_indices(k)
    matrices = np.empty((len(upper), k, k))
    matrices[:, left, right] = matrices[:, right, left] = upper
    return matrices


class Prior(NamedTuple):
    """How large scores usually are."""

    variance: Floats  # (k,)
    smallest: float  # No direction outside the modes has more variance, even in new samples.

    @classmethod
    def of(cls, variance: Floats, n_samples: int) -> "Prior":
        # Few samples understate their last modes, so those are not trusted.
        trusted = variance[variance > 0][: max(n_samples // 2, 1)]
        return cls(variance, float(trusted[-1]) if len(trusted) else 1.0)

    def penalty(self, noise: float) -> Floats:
        """Return the ridge on each mode that suits values with noise of this variance."""
        varies = self.variance > 0
        ridge = noise / np.where(varies, self.variance, 1) + _ROUNDING
        return np.where(varies, ridge, _NULL_PENALTY)

    def distance(self, scores: Floats) -> Floats:
        """Return Hotelling's T², with no variance below the smallest that is trusted."""
        return scores**2 @ (1 / np.maximum(self.variance, self.smallest))


class Equations(Protocol):
    """Those of some samples with gaps."""

    @property
    def plain(self) -> Floats:
        """b, of shape (rows, k)."""

    def solved(self, penalty: Floats, rows: Ints) -> tuple[Floats, Floats]:
        """Return the t that fits some samples, and their scores with the gaps filled from it."""


class ByModes(NamedTuple):
    """k equations for each sample."""

    plain: Floats
    hidden: Floats  # (rows, k, k) UᵀU

    def solved(self, penalty: Floats, rows: Ints) -> tuple[Floats, Floats]:
        plain, hidden = self.plain[rows], self.hidden[rows]
        fitted: Array = np.linalg.solve(np.diag(1 + penalty) - hidden, plain[..., None])[..., 0]
        return fitted, plain + np.matvec(hidden, fitted)


class ByGaps(NamedTuple):
    """An equation for each gap instead, by Woodbury's identity, where gaps are fewer than modes."""

    plain: Floats
    lost: Floats  # (rows, gaps, k) U

    def solved(self, penalty: Floats, rows: Ints) -> tuple[Floats, Floats]:
        plain, lost = self.plain[rows], self.lost[rows]
        damped = lost / (1 + penalty)
        matrix = np.eye(lost.shape[1]) - damped @ lost.mT
        fills = np.linalg.solve(matrix, damped @ plain[..., None])[..., 0]
        scores = plain + np.vecmat(fills, lost)
        return scores / (1 + penalty), scores


def from_triangles(plain: Floats, upper: Floats) -> Iterator[tuple[Ints, Equations]]:
    """Yield some samples' numbers and equations, a few at a time."""
    k = plain.shape[1]
    for span in spans(len(plain), max(PANEL_VALUES // k**2, 1)):
        yield np.arange(span.start, span.stop), ByModes(plain[span], squares(upper[span], k))


def from_gaps(plain: Floats, is_gap: Mask, vectors: Floats) -> Iterator[tuple[Ints, Equations]]:
    """The same from the (rows, n) gaps themselves. Samples with as many are solved together."""
    k, counts = plain.shape[1], is_gap.sum(axis=1)
    for count in np.unique(counts):
        alike = np.flatnonzero(counts == count)
        for span in spans(len(alike), max(PANEL_VALUES // int(count * k), 1)):
            rows = alike[span]
            lost = vectors[np.nonzero(is_gap[rows])[1].reshape(len(rows), count)]
            if count < k:
                yield rows, ByGaps(plain[rows], lost)
            else:
                yield rows, ByModes(plain[rows], lost.mT @ lost)


class Fit(NamedTuple):
    scores: Floats  # (rows, k)
    explained: Floats  # (rows,) the most of the values' sum of squares that the modes can fit
    is_damped: Mask  # (rows,)


def fit(equations: Equations, prior: Prior) -> Fit:
    """Solve by least squares, and add a ridge only where that gives wild scores.

    An outlier's scores stay large under a ridge. Those of a sample whose values cannot tell the
    modes apart collapse, and it gets the least ridge that makes them ordinary.
    """

    def solved(share: float, rows: Ints) -> Floats:
        return equations.solved(prior.penalty(share * prior.smallest), rows)[1]

    plain, k = equations.plain, len(prior.variance)
    scores = solved(_TIE_BREAK, np.arange(len(plain)))
    explained, distance = np.vecdot(scores, plain), prior.distance(scores)
    is_damped = np.zeros(len(plain), bool)

    far = np.flatnonzero(distance > scipy.special.chdtri(k, _IMPLAUSIBLE))
    if len(far) == 0:
        return Fit(scores, explained, is_damped)
    safest = solved(1, far)
    is_wild = distance[far] > 4 * prior.distance(safest)
    wild = far[is_wild]
    scores[wild], is_damped[wild] = safest[is_wild], True
    ordinary = np.maximum(2 * prior.distance(scores), k)
    for share in _DAMPING:
        damped = solved(share, wild)
        is_tame = prior.distance(damped) <= ordinary[wild]
        scores[wild[is_tame]], wild = damped[is_tame], wild[~is_tame]
    return Fit(scores, explained, is_damped)
