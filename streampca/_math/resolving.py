"""Settle the modes that a squared matrix leaves in doubt: find them, or show that they are null.

A mode that is neither keeps its noise, and is then reported as unresolved.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from streampca._math import eigen
from streampca._math.arrays import EPSILON, Floats, Ints
from streampca._math.eigen import LARGEST_NULL, Eigenpairs
from streampca._math.probes import N_PROBES
from streampca._math.scale import Scale

_SMALLEST_SOLVED = 1e-10  # Of the largest eigenvalue. Below it, a plain solve blurs the vectors.
_CHANCE = 5  # By chance, eight probes overstate a sum of squares this much 3 times in a million.
_LARGEST_LEAK = 3e-11  # Of a feature's variance: the most that is put down to an inexact basis.


class _CholeskyFactor(NamedTuple):
    """The Cholesky factor of a scatter with a unit diagonal, as far as that can be trusted.

    Its first r columns are triangular. The features after them depend on those.
    """

    matrix: Floats  # (r, n)
    order: Ints  # (n,) the feature in each column
    left: Floats  # (n - r,) the share of each dependent feature that the others do not explain
    original: Ints  # (n,) for each column, the one that it is an exact multiple of, or itself
    is_whole: bool = False  # Whether what is left is only rounding.

    @classmethod
    def of(cls, scatter: Floats, least: float) -> "_CholeskyFactor":
        """The scatter is overwritten. `least` is the smallest share that counts as resolved."""
        norms = np.sqrt(scatter.diagonal())
        scatter /= norms
        scatter /= norms[:, None]
        factor, pivots, r, _ = scipy.linalg.lapack.dpstrf(scatter.T, tol=least, overwrite_a=True)
        for column in range(r):
            factor[column + 1 : r, column] = 0
        return cls(factor[:r], pivots - 1, np.full(len(norms) - r, least), np.arange(len(norms)))

    def measured(
        self, probes: Floats, norms: Floats, floor: Floats, rounding: float
    ) -> "_CholeskyFactor":
        """Measure what is left. `floor` is the share of each feature that may be rounding."""
        r, norms, floor = len(self.matrix), norms[self.order], floor[self.order]
        probes, weights = probes[:, self.order] / norms, self._solve(self.matrix[:, r:])

        def left_by(weights: Floats) -> Floats:
            return ((probes[:, r:] - probes[:, :r] @ weights) ** 2).mean(axis=0)

        # The scatter's error leaks through the weights into what is left. But those of copies,
        # sums and indicators are whole numbers, which can be made exact.
        units = norms[r:] / norms[:r, None]
        whole = np.rint(weights * units * (abs(weights) > 1e3 * rounding)) / units
        left, left_by_whole = left_by(weights), left_by(whole)
        is_exact = left_by_whole <= 2 * left + floor[r:]
        weights, left = np.where(is_exact, whole, weights), np.where(is_exact, left_by_whole, left)
        self.matrix[:, r + np.flatnonzero(is_exact)] = self.matrix[:, :r] @ whole[:, is_exact]
        is_copy = (np.count_nonzero(weights, axis=0) == 1) & (left <= (64 * EPSILON) ** 2)
        original = np.where(is_copy, abs(weights).argmax(axis=0), self.original[r:])

        normal = np.random.default_rng(0).standard_normal((r, N_PROBES))
        inverse_trace = (self._solve(normal) ** 2).sum() / N_PROBES
        # As measured: it grows with the trace, and more slowly once the features are many.
        leak = rounding**2 * (min(20 * inverse_trace, 200) + inverse_trace / 2)
        allowed = min(leak, _LARGEST_LEAK) * ~is_exact * (1 + (weights**2).sum(axis=0))
        floor = floor + (2 * rounding) ** 2  # The probes' own.
        allowed += _CHANCE * (floor[r:] + floor[:r] @ weights**2)
        allowed += (np.sqrt(floor[:r]) @ abs(weights) / 4) ** 2  # A sample's total is rounded too.
        is_whole = bool((left <= allowed).all())
        return _CholeskyFactor(
            self.matrix, self.order, left * ~is_copy, np.append(np.arange(r), original), is_whole
        )

    def leading(self, sizes: Floats, k: int, level: float) -> Eigenpairs:
        """Return the modes of features with these sums of squares. Copies are solved as one."""
        r, sizes = len(self.matrix), sizes[self.order]
        kept, place = np.unique_inverse(self.original)
        joint = np.bincount(place, sizes)
        pairs = eigen.of_root(self.matrix[:, kept] * np.sqrt(joint), k + 1)

        # The error among the first r features, that of the others' weights, and what is left.
        amounts = pairs.vectors * np.sqrt(joint)
        noise = level * (self._solve(self.matrix[:, kept] @ amounts.T) ** 2).sum(axis=0)
        leak = np.sqrt(pairs.values * eigen.along(amounts[:, r:], self.left[kept[r:] - r]))
        noise += np.minimum(2 * leak, level * (amounts**2).sum(axis=1)) + self.left @ sizes[r:]

        signs = np.sign((self.matrix * self.matrix[:, self.original]).sum(axis=0))
        vectors = pairs.vectors[:, place] * signs * np.sqrt(sizes / joint[place])
        vectors = vectors[:, np.argsort(self.order)]
        return Eigenpairs(pairs.values, vectors, noise).padded(k).leading(k)

    def _solve(self, columns: Floats) -> Floats:
        triangle = self.matrix[:, : len(self.matrix)]
        return scipy.linalg.solve_triangular(triangle, columns, check_finite=False)


def of_scatter(
    scatter: Floats, probes: Floats | None, pairs: Eigenpairs, scale: Scale
) -> Eigenpairs:
    """Return the pairs that were found, or better ones. The scatter is of the seen features.

    A product's error is relative to its own two features. So scaled to a unit diagonal the matrix
    is accurate in any units, and its Cholesky factor is a root that keeps the small modes.
    """
    k, kept = len(pairs.values), scale.used[scale.features.baseline.seen]
    possible = min(k, scale.rank)
    if possible == 0 or (pairs.n_resolved >= possible and _is_sharp(pairs, possible)):
        return pairs
    squares, rounding = scatter.diagonal()[kept], scale.request.product_rounding
    sizes, level = scale.sizes, eigen.product_noise(rounding, len(squares))
    root = _CholeskyFactor.of(scatter[np.ix_(kept, kept)], eigen.MARGIN * level)
    if probes is not None and len(root.left):
        floor = scale.floor[scale.used] / sizes
        root = root.measured(probes[:, kept], np.sqrt(squares), floor, rounding)
    r = len(root.matrix)
    dependent, last = sizes[root.order[r:]], min(r, possible)

    # With no mode hidden among the dependent features, each pair has the noise of its own.
    hidden = (np.minimum(root.left, level) * dependent).max(initial=0)
    noise = level * eigen.along(pairs.vectors, sizes) + hidden + 8 * EPSILON * pairs.values[0]
    noise[r:] = pairs.noise[r:]
    found = pairs._replace(noise=noise)
    # Among features of one size, the root would resolve no more than the scatter has.
    if not _is_sharp(found, last) or (found.n_resolved < last and eigen.is_graded(sizes)):
        if 56 * root.matrix.size > scale.request.spare_bytes + 32 * k * len(sizes):
            return found
        found = root.leading(sizes, k, level)
        found.noise[r:] = root.left @ dependent + np.finfo(float).tiny
    if r < k and root.is_whole and _is_small(pairs, r):
        found = found.null_from(r)
    # The rounding of the stored values makes modes too, which need not be resolved.
    is_rounding = scale.only_rounding(found.values + found.noise, found.vectors)
    return found.null_from(k - int(is_rounding.sum()))


def has_rank(rows: Floats, r: int, scale: Scale, are_random: bool = False) -> bool:
    """Whether every used feature lies in r dimensions, to within its own rounding.

    The rows are combinations of samples: r that span those dimensions, and then probes.
    """
    squares = (scale.features.squares + scale.features.trend)[scale.used]
    floor = scale.floor[scale.used] / scale.factor[scale.used] ** 2
    rows = rows / np.sqrt(floor + (4 * scale.request.product_rounding) ** 2 * squares)
    if are_random:  # Any r of them would span it, but obliquely.
        rows = eigen.eigh(rows @ rows.T)[1] @ rows
    basis, rest = rows[:r], rows[r:]
    basis /= np.linalg.norm(basis, axis=1, keepdims=True).clip(np.finfo(float).tiny)
    try:
        factor = scipy.linalg.cho_factor(basis @ basis.T, check_finite=False)
    except np.linalg.LinAlgError:
        return False
    for _ in range(3):  # Each round removes the error of the last.
        rest -= scipy.linalg.cho_solve(factor, basis @ rest.T, check_finite=False).T @ basis
    return bool((rest**2).mean(axis=0).max() <= _CHANCE)


def spans_probes(pairs: Eigenpairs, probes: Floats, floor: float) -> bool:
    """Whether the resolved vectors hold all of some probes, but for a total of `floor`."""
    resolved = pairs.leading(pairs.n_resolved)
    along = probes @ resolved.vectors.T
    left = float(((probes - along @ resolved.vectors) ** 2).sum())
    leak = float(((along * resolved.noise / resolved.values) ** 2).sum())
    return left <= 2 * N_PROBES * floor + min(leak, _LARGEST_LEAK * float((probes**2).sum()))


def may_be_null(pairs: Eigenpairs, rank: int) -> bool:
    """Whether modes are in doubt, and are too small to be sure that they exist."""
    r = pairs.n_resolved
    return 0 < r < min(len(pairs.values), rank) and _is_small(pairs, r)


def _is_small(pairs: Eigenpairs, mode: int) -> bool:
    return bool(pairs.values[mode] <= LARGEST_NULL * pairs.values[0] + pairs.noise[mode])


def _is_sharp(pairs: Eigenpairs, k: int) -> bool:
    return bool(pairs.values[k - 1] >= _SMALLEST_SOLVED * pairs.values[0])
