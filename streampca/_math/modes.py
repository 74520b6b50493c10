"""Turn a solver's eigenpairs into modes: variances, components and patterns."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from streampca._math import eigen
from streampca._math.arrays import Floats, Ints, divide, widen
from streampca._math.baseline import Baseline
from streampca._math.counts import Counts
from streampca._math.eigen import Eigenpairs
from streampca._math.moments import Moments
from streampca._math.scale import Scale

MOST_FURTHER = 24


class Filling(NamedTuple):
    """The modes that gaps are filled from, which may be more or fewer than a model keeps."""

    variance: Floats  # (j,)
    patterns: Floats  # (j, n)
    noise: float  # The variance in z of a value about them.


class Rotation(NamedTuple):
    """How rotated modes were made from principal ones."""

    matrix: Floats  # (k, k) Its columns combine the principal modes' loadings.
    principal_variance: Floats  # (k,)

    @property
    def variance(self) -> Floats:
        return (self.matrix**2).T @ self.principal_variance

    @property
    def mixing(self) -> Floats:
        """The rotated maps are this times the principal ones."""
        deviation = np.sqrt(self.principal_variance)[:, None]
        return (self.matrix * deviation / np.sqrt(self.variance)).T

    @property
    def correlations(self) -> Floats:
        """Of the rotated scores with each other."""
        return scipy.linalg.inv(self.matrix.T @ self.matrix)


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
    filling: Filling | None = None
    rotation: Rotation | None = None  # With one, the components are not orthogonal.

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

    def signed(self, signs: Floats) -> "Modes":
        rotation = self.rotation and self.rotation._replace(matrix=self.rotation.matrix * signs)
        return self._replace(
            components=self.components * signs[:, None],
            patterns=self.patterns * signs[:, None],
            rotation=rotation,
        )

    def rotated(self, rotation: Rotation) -> "Modes":
        return self._mixed(rotation.mixing, rotation.variance)._replace(rotation=rotation)

    def principal(self) -> "Modes":
        """Return the modes as they were before any rotation."""
        if self.rotation is None:
            return self
        return self._mixed(scipy.linalg.inv(self.rotation.mixing), self.rotation.principal_variance)

    def from_principal_scores(self) -> Floats:
        """Return the (k, k) matrix that takes the scores of `principal` to those of these modes."""
        assert self.rotation is not None
        return scipy.linalg.inv(self.rotation.mixing)

    def to_scores(self) -> Floats:
        """Return the (n, k) matrix that takes anomalies to scores."""
        if self.rotation is not None:
            return self.principal().to_scores() @ self.from_principal_scores()
        return np.nan_to_num(self.components * self.factor).T

    def _mixed(self, mixing: Floats, variance: Floats) -> "Modes":
        return self._replace(
            variance=variance,
            components=mixing @ self.components,
            patterns=mixing @ self.patterns,
            residual=None,
            error_bound=None,
            rotation=None,
        )

    def for_filling(self) -> "Modes":
        assert self.filling is not None
        variance, patterns, _ = self.filling
        return self.select(slice(0))._replace(
            variance=variance, components=patterns * self.factor, patterns=patterns, rotation=None
        )

    def take(self, features: Ints | slice) -> "Modes":
        filling = self.filling
        return self._replace(
            filling=filling and filling._replace(patterns=filling.patterns[:, features]),
            components=self.components[:, features],
            patterns=self.patterns[:, features],
            baseline=self.baseline.take(features),
            factor=self.factor[features],
            feature_variance=self.feature_variance[features],
        )


class Validation(NamedTuple):
    """How well the fills predicted values that were hidden from the fit."""

    most_modes: int  # That might have been chosen.
    misses: Floats  # (n, 2) each feature's hidden values, and their squared error in its units


class Solution(NamedTuple):
    """A solver's answer, and what to tell the user about it."""

    modes: Modes
    counts: Counts
    groups: Ints  # Those that were fitted.
    next_variances: tuple[float, ...]  # That of mode k + 1, if it is known.
    n_resolved: int  # How many of the leading modes are right to 1% of themselves, or are null.
    noise: float  # How far rounding could have moved the variances of the others.
    n_in_base: int  # Samples with values in the base period, if there is one.
    unconverged: tuple[int, ...] = ()
    error: float = 0  # The largest among those, as a share of its variance; an estimate.
    unit_scores: Floats | None = None  # (k, m) of unit length, if the solver found them exactly.
    rounds: tuple[int, float, bool] | None = None  # Of filling; their last change; if it settled.
    validation: Validation | None = None
    moments: Moments | None = None  # If they were all that the solver read.
    # For control limits: the sum of the squares of all eigenvalues, over the total squared. A
    # solver that cannot tell it gives lower bounds on some variances after `next_variances`.
    concentration: float | None = None
    further_variances: tuple[float, ...] = ()

    @classmethod
    def of(
        cls, pairs: Eigenpairs, scale: Scale, on_scores: Floats, bound: float | None = None
    ) -> "Solution":
        """Finish from eigenpairs of ZᵀZ, over the features that the scale uses.

        `on_scores` holds the product of each mode's scores with each light feature's anomalies.
        """
        request, features = scale.request, scale.features
        pairs = pairs.null_from(scale.rank)
        if pairs.n_resolved == len(pairs.values):
            is_rounding = scale.only_rounding(pairs.values, pairs.vectors)
            pairs = pairs.null_from(len(pairs.values) - int(is_rounding.sum()))
        values, components = np.maximum(pairs.values, 0), widen(pairs.vectors, scale.used)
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
        patterns[:, scale.low_weight] = divide(on_scores, values[:, None] * np.sqrt(constant))

        feature_variance = features.squares / divisor
        for array in (components, patterns, factor, feature_variance):
            array[..., ~features.baseline.seen] = np.nan
        modes = Modes(
            values * to_variance,
            components,
            patterns,
            features.baseline._replace(low=None),
            factor,
            feature_variance,
            scale.total * to_variance,
            scale.n_samples,
            error_bound=None if bound is None else np.full(len(values), bound * to_variance),
        )
        next_variances = tuple(max(value, 0) * to_variance for value in pairs.next_values)
        n_resolved = pairs.n_resolved if pairs.n_resolved < len(pairs.values) else len(values)
        noise = float(pairs.noise[n_resolved:].max(initial=0)) * to_variance
        n_in_base = request.base.n_samples if request.base else 0
        return cls(
            modes, features.counts, features.groups, next_variances, n_resolved, noise, n_in_base
        )

    def with_further(self, shares: Floats) -> "Solution":
        """`shares` are those of the total variance that all the eigenvalues found have."""
        known = len(self.modes.variance) + len(self.next_variances)
        further = shares[known : known + MOST_FURTHER].clip(0) * self.modes.total_variance
        return self._replace(further_variances=tuple(further.tolist()))

    @classmethod
    def of_nothing(cls, scale: Scale) -> "Solution":
        """Return the baseline and the scale, with modes that are all zero."""
        nothing = Eigenpairs(np.zeros(0), np.zeros((0, scale.used.sum())), np.zeros(0))
        return cls.of(nothing, scale, np.zeros((0, scale.low_weight.sum())))

    @classmethod
    def of_samples(cls, pairs: Eigenpairs, scale: Scale, loadings: Floats) -> "Solution":
        """Finish from eigenpairs U of ZZᵀ and the loadings UᵀC, of shape (k, n)."""
        k = min(len(loadings), int(scale.used.sum()))
        pairs, loadings = pairs.leading(k), loadings[:k]
        on_scores = loadings[:, scale.low_weight] * np.sqrt(np.maximum(pairs.values, 0))[:, None]
        rows = np.compress(scale.used, loadings, axis=1)
        rows *= scale.factor[scale.used]
        vectors = eigen.orthonormal_rows(rows) if k else rows
        return cls.of(pairs._replace(vectors=vectors), scale, on_scores)
