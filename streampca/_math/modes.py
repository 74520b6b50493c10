"""Turn a solver's eigenpairs into modes: variances, components and patterns."""

from typing import NamedTuple

import numpy as np

from streampca._math import eigen
from streampca._math.arrays import Floats, Ints, divide, widen
from streampca._math.baseline import Baseline
from streampca._math.counts import Counts
from streampca._math.eigen import Eigenpairs
from streampca._math.scale import Scale

# No eigenvalue above this share of the largest is ever called null.
_LARGEST_NULL = 5e-7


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
    residual: Floats | None = None  # (k,) from an iterative solver
    error_bound: Floats | None = None  # (k,) from a sketch

    @classmethod
    def without_features(
        cls, variance: Floats, total: float, n_samples: int, origin: Floats
    ) -> "Modes":
        maps, none = np.zeros((len(variance), 0)), np.zeros(0)
        baseline = Baseline(np.zeros((1, 0)), np.zeros((len(origin), 0)), origin)
        return cls(variance, maps, maps, baseline, none, none, total, n_samples)

    def select(self, modes: slice | Ints) -> "Modes":
        return self._replace(
            variance=self.variance[modes],
            components=self.components[modes],
            patterns=self.patterns[modes],
            residual=None if self.residual is None else self.residual[modes],
            error_bound=None if self.error_bound is None else self.error_bound[modes],
        )

    def take(self, features: Ints | slice) -> "Modes":
        return self._replace(
            components=self.components[:, features],
            patterns=self.patterns[:, features],
            baseline=self.baseline.take(features),
            factor=self.factor[features],
            feature_variance=self.feature_variance[features],
        )


class Solution(NamedTuple):
    """A solver's answer, and what to tell the user about it."""

    modes: Modes
    counts: Counts
    groups: Ints  # Those that were fitted.
    next_variances: tuple[float, ...]  # That of mode k + 1, if it is known.
    first_noisy: int  # The number of the first mode that is near the rounding level, or 0.
    unconverged: tuple[int, ...] = ()
    unit_scores: Floats | None = None  # (k, m) of unit length, if the solver found them exactly.
    rounds: tuple[int, float, bool] | None = None  # Of filling; their last change; if it settled.

    @classmethod
    def of(
        cls, pairs: Eigenpairs, scale: Scale, on_scores: Floats, bound: float | None = None
    ) -> "Solution":
        """Finish from eigenpairs of ZᵀZ, over the features that the scale uses.

        `on_scores` holds the product of each mode's scores with each light feature's anomalies.
        """
        request, features = scale.request, scale.features
        pairs = pairs._replace(vectors=widen(pairs.vectors, scale.used))
        values, components = _without_noise(pairs, scale), pairs.vectors
        k = scale.n_modes if request.variance_fraction is None else max(len(values), 1)
        if k > len(values):  # More modes than varying features: the rest are zero.
            values, components, on_scores = (
                np.concatenate([part, np.zeros((k - len(part), *part.shape[1:]))])
                for part in (values, components, on_scores)
            )

        divisor = scale.divisor
        constant = request.scaling.restoring(divisor)
        factor, to_variance = scale.factor * np.sqrt(constant), constant / divisor
        patterns = components / np.where(scale.used, factor, 1)
        patterns[:, scale.light] = divide(on_scores, values[:, None] * np.sqrt(constant))

        feature_variance = features.squares / divisor
        for array in (components, patterns, factor, feature_variance):
            array[..., ~features.baseline.seen] = np.nan
        modes = Modes(
            values * to_variance,
            components,
            patterns,
            features.baseline,
            factor,
            feature_variance,
            scale.total * to_variance,
            scale.n_samples,
            error_bound=None if bound is None else np.full(len(values), bound * to_variance),
        )
        next_variances = tuple(max(value, 0) * to_variance for value in pairs.next_values)
        first_noisy = pairs.first_noisy(scale.rank)
        return cls(modes, features.counts, features.groups, next_variances, first_noisy)

    @classmethod
    def of_nothing(cls, scale: Scale) -> "Solution":
        """Return the baseline and the scale, with modes that are all zero."""
        nothing = Eigenpairs(np.zeros(0), np.zeros((0, scale.used.sum())), np.zeros(0))
        return cls.of(nothing, scale, np.zeros((0, scale.light.sum())))

    @classmethod
    def of_samples(cls, pairs: Eigenpairs, scale: Scale, loadings: Floats) -> "Solution":
        """Finish from eigenpairs U of ZZᵀ and the loadings UᵀC, of shape (k, n)."""
        k = min(len(loadings), int(scale.used.sum()))
        pairs, loadings = pairs.leading(k), loadings[:k]
        on_scores = loadings[:, scale.light] * np.sqrt(np.maximum(pairs.values, 0))[:, None]
        rows = np.compress(scale.used, loadings, axis=1)
        rows *= scale.factor[scale.used]
        vectors = eigen.orthonormal_rows(rows) if k else rows
        return cls.of(pairs._replace(vectors=vectors), scale, on_scores)


def _without_noise(pairs: Eigenpairs, scale: Scale) -> Floats:
    """Zero the eigenvalues that rounding, of the products or of the input, could explain."""
    values, features = np.maximum(pairs.values, 0), scale.features
    magnitude = np.nan_to_num(np.abs(features.baseline.mean).max(axis=0)) * scale.factor
    unit = (scale.request.stored_rounding / 2) ** 2
    per_feature = unit * (scale.factor**2 * features.squares + scale.weight * magnitude**2)
    stored = np.einsum("ij,ij,j->i", pairs.vectors, pairs.vectors, per_feature)
    is_null = values <= np.minimum(pairs.noise + stored, _LARGEST_NULL * values[:1])
    is_null[scale.rank :] = True
    is_null = np.logical_and.accumulate(is_null[::-1])[::-1]  # Keep the order descending.
    return np.where(is_null, 0, values)
