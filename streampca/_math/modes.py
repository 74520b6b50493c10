"""Turn a solver's eigenpairs into modes: variances, components and patterns."""

from typing import NamedTuple

import numpy as np

from streampca._math import eigen
from streampca._math.arrays import Floats, Ints, Mask
from streampca._math.baseline import Baseline, Scaling, Summary
from streampca._math.eigen import Eigenpairs
from streampca._math.faults import InfinityFound

# Below this weight, relative to the largest, dividing a component by it would magnify error.
_FAINT_WEIGHT = 1e-6
# No eigenvalue above this share of the largest is ever called null.
_LARGEST_NULL = 5e-7


class Request(NamedTuple):
    """What is wanted of a solver."""

    scaling: Scaling
    n_components: int
    variance_fraction: float | None
    product_rounding: float  # Machine epsilon of the products.
    stored_rounding: float  # Machine epsilon of the values as stored; 0 for integers.


class Modes(NamedTuple):
    """A fitted PCA on bare arrays. Features with no values are NaN throughout."""

    variance: Floats  # (k,) exactly 0 for null modes
    components: Floats  # (k, n) orthonormal in z
    patterns: Floats  # (k, n) in data units
    baseline: Baseline
    factor: Floats  # (n,) z = anomaly × factor
    feature_variance: Floats  # (n,) of the anomalies
    total_variance: float
    n_samples: int
    residual: Floats | None = None  # (k,) from the randomized solver
    following: tuple[float, ...] = ()  # The variance of mode k + 1, if known.
    group_counts: Ints | None = None  # Samples fitted in each group.

    def select(self, modes: slice | Ints) -> "Modes":
        return self._replace(
            variance=self.variance[modes],
            components=self.components[modes],
            patterns=self.patterns[modes],
            residual=None if self.residual is None else self.residual[modes],
        )

    def take(self, features: Ints | slice) -> "Modes":
        return self._replace(
            components=self.components[:, features],
            patterns=self.patterns[:, features],
            baseline=self.baseline.take(features),
            factor=self.factor[features],
            feature_variance=self.feature_variance[features],
        )


class Features:
    """The features of a fit once their baseline is known: their scaling, and their total."""

    def __init__(self, summary: Summary, n_samples: int, request: Request) -> None:
        if not np.isfinite(summary.squares).all():
            raise InfinityFound(int(np.isfinite(summary.squares).argmin()))
        self.summary, self.n_samples, self.request = summary, n_samples, request
        scaling = request.scaling.relative()
        self.factor = scaling.factor(summary)  # Z = C × factor
        self.active: Mask = self.factor > 0
        self.faint: Mask = np.zeros_like(self.active)
        if scaling.weights is not None:
            self.faint = (summary.squares > 0) & (scaling.weights < _FAINT_WEIGHT)
        self.total = float(self.factor**2 @ summary.squares)  # The trace of ZᵀZ.
        self.n_modes = min(request.n_components, n_samples, int(summary.baseline.live.sum()))
        fitted = np.count_nonzero(summary.counts) + (summary.baseline.slope is not None)
        self.rank = int(min(n_samples - fitted, self.active.sum()))  # At most.

    def kept(self, values: Floats) -> int:
        """Return how many of these leading eigenvalues the request keeps."""
        return eigen.modes_for(values[: self.n_modes], self.total, self.request.variance_fraction)

    def solve(self, spread: Floats, is_root: bool) -> tuple[Modes, int]:
        """Finish from the scatter of the live features, or from its root."""
        live = self.summary.baseline.live
        active, faint, factor = self.active[live], self.faint[live], self.factor[self.active]
        if is_root:
            pairs = eigen.of_root(spread[:, active] * factor, self.n_modes + 1)
        else:
            matrix = spread.copy() if active.all() else spread[np.ix_(active, active)]
            if (factor != 1).any():
                matrix *= factor
                matrix *= factor[:, None]
            pairs = eigen.of_symmetric(matrix, self.n_modes + 1, self.request.product_rounding)
            del matrix
        pairs = pairs.leading(self.kept(pairs.values))
        cross = np.zeros((len(factor), 0))
        if faint.any():
            cross = (
                spread[:, active].T @ spread[:, faint] if is_root else spread[np.ix_(active, faint)]
            )
        on_scores = pairs.vectors @ (factor[:, None] * cross)
        return self.modes(
            pairs._replace(vectors=eigen.widen(pairs.vectors, self.active)), on_scores
        )

    def solve_from_samples(self, pairs: Eigenpairs, loadings: Floats) -> tuple[Modes, int]:
        """Finish from eigenpairs U of ZZᵀ and the loadings UᵀC, of shape (k, n)."""
        k = min(len(loadings), int(self.active.sum()))
        pairs, loadings = pairs.leading(k), loadings[:k]
        on_scores = loadings[:, self.faint] * np.sqrt(np.maximum(pairs.values, 0))[:, None]
        rows = np.compress(self.active, loadings, axis=1)
        rows *= self.factor[self.active]
        vectors = eigen.widen(eigen.orthonormal_rows(rows) if k else rows, self.active)
        return self.modes(pairs._replace(vectors=vectors), on_scores)

    def modes(self, pairs: Eigenpairs, on_scores: Floats) -> tuple[Modes, int]:
        """Return the modes, and the number of the first that rounding blurs, or 0.

        `pairs` are those of ZᵀZ, over all features. `on_scores` holds the product of each
        mode's scores with the anomalies of each faint feature.
        """
        request, summary = self.request, self.summary
        values, blurred = self._without_noise(pairs)
        k = self.n_modes if request.variance_fraction is None else max(len(values), 1)
        components = pairs.vectors
        if k > len(values):  # More modes than varying features: the rest are zero.
            values, components, on_scores = (
                np.concatenate([part, np.zeros((k - len(part), *part.shape[1:]))])
                for part in (values, components, on_scores)
            )

        # Put back the constants that `factor` left out.
        divisor = self.n_samples - request.scaling.ddof
        gain = request.scaling.heaviest * (divisor if request.scaling.standardize else 1)
        factor = self.factor * np.sqrt(gain)
        patterns = components / np.where(self.active, factor, 1)
        slopes = on_scores / np.where(values > 0, values * np.sqrt(gain), np.inf)[:, None]
        patterns[:, self.faint] = slopes

        feature_variance = summary.squares / divisor
        for array in (components, patterns, factor, feature_variance):
            array[..., ~summary.baseline.live] = np.nan
        variance, total = values * gain / divisor, self.total * gain / divisor
        return Modes(
            variance,
            components,
            patterns,
            summary.baseline,
            factor,
            feature_variance,
            total,
            self.n_samples,
            following=tuple(max(value, 0) * gain / divisor for value in pairs.following),
            group_counts=summary.counts,
        ), blurred

    def _without_noise(self, pairs: Eigenpairs) -> tuple[Floats, int]:
        """Zero the eigenvalues that rounding, of the products or of the input, could explain."""
        values, summary = np.maximum(pairs.values, 0), self.summary
        magnitude = np.nan_to_num(np.abs(summary.baseline.mean).max(axis=0)) * self.factor
        unit = (self.request.stored_rounding / 2) ** 2
        per_feature = unit * (self.factor**2 * summary.squares + self.n_samples * magnitude**2)
        stored = np.einsum("ij,ij,j->i", pairs.vectors, pairs.vectors, per_feature)
        is_null = values <= np.minimum(pairs.noise + stored, _LARGEST_NULL * values[:1])
        is_null[max(self.rank, 0) :] = True
        is_null = np.logical_and.accumulate(is_null[::-1])[::-1]  # Keep the order descending.
        is_blurred = (values < 20 * pairs.noise)[: max(self.rank, 0)]
        return np.where(is_null, 0, values), int(is_blurred.argmax()) + 1 if is_blurred.any() else 0
