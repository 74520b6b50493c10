"""What is asked of a solver, and how that scales each feature."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from streampca._errors import MissingDataError
from streampca._math import eigen, precision
from streampca._math.arrays import Floats, Ints, Mask, divide
from streampca._math.faults import InfinityFound, WeightMissing
from streampca._math.features import Features
from streampca._math.gaps import GapPolicy
from streampca._math.reference import ReferenceBaseline

# Below this weight, relative to the largest, dividing a component by it would magnify error.
_LOW_WEIGHT = 1e-6
_SINGLE_EPSILON = float(np.finfo(np.float32).eps)


class Scaling(NamedTuple):
    """Standardising and weighting: z = anomaly / deviation × √weight."""

    standardize: bool = False
    weights: Floats | None = None  # (n,) on variance
    fields: Ints | None = None  # (n,) Features of one number are scaled together, to a total of 1.
    is_binomial: bool = False  # Whether the deviation is that of two draws of an allele.

    def by_field(self, squares: Floats) -> "Scaling":
        """Return plain weights that give each field a unit sum of squares."""
        if self.fields is None:
            return self
        weights = np.ones(len(squares)) if self.weights is None else self.weights
        totals = np.bincount(self.fields, np.nan_to_num(weights) * squares)
        return Scaling(False, divide(weights, totals[self.fields]))

    def restoring(self, divisor: float) -> float:
        """What takes the solvers' sums of squares, kept near 1 for float32, to the user's."""
        if self.fields is not None:
            return divisor
        return self.heaviest * (divisor if self.standardize else 1)

    @property
    def heaviest(self) -> float:
        return 1.0 if self.weights is None else float(np.nanmax(self.weights))

    def relative(self) -> "Scaling":
        """Return the scaling with its largest weight made 1, so that float32 cannot overflow."""
        return self if self.weights is None else self._replace(weights=self.weights / self.heaviest)

    def take(self, features: Mask | Ints) -> "Scaling":
        weights, fields = self.weights, self.fields
        return self._replace(
            weights=None if weights is None else weights[features],
            fields=None if fields is None else fields[features],
        )

    def check(self, seen: Mask, features: slice = slice(0, None)) -> None:
        if self.weights is not None and (lacking := seen & np.isnan(self.weights[features])).any():
            raise WeightMissing(features.start + int(lacking.argmax()))

    def factor(
        self, squares: Floats, seen: Mask, mean: Floats, features: slice = slice(0, None)
    ) -> Floats:
        """Return what multiplies each anomaly, given the sums of their squares and the mean.

        It is zero for features that are constant or never seen. Standardising gives a unit sum of
        squares, as the number of samples may not be known yet.
        """
        self.check(seen, features)
        varies = squares > 0
        factor = varies.astype(float)
        if self.standardize:
            factor[varies] = squares[varies] ** -0.5
        if self.is_binomial:
            factor[varies] = _binomial_variance(mean[varies]) ** -0.5
        if self.weights is not None:
            factor[varies] *= np.sqrt(self.weights[features][varies])
        return factor


def _binomial_variance(mean: Floats) -> Floats:
    if (is_outside := (mean <= 0) | (mean >= 2)).any():
        raise MissingDataError(
            'standardize="binomial" is for counts of an allele, from 0 to 2, and a feature that '
            f"varies has a mean of {mean[is_outside][0]:.3g}. If a code marks missing calls, give "
            "it as nodata. For other data, pass standardize=True."
        )
    return mean * (1 - mean / 2)


class Request(NamedTuple):
    """What is wanted of a solver."""

    scaling: Scaling
    n_components: int
    variance_fraction: float | None
    gaps: GapPolicy
    ddof: int
    product_rounding: float  # Machine epsilon of the products.
    stored_rounding: Any  # That of the stored values, or of each feature's; 0 for integers.
    seed: int
    tol: float | None
    max_passes: int
    base: ReferenceBaseline | None = (
        None  # Without one, the baseline is fitted to the samples themselves.
    )
    constraints: int = 0  # With one, the rank that the anomalies are known to lack.
    has_long_integers: bool = False
    spare_bytes: float = 0  # Memory that the plan leaves free, for modes that are in doubt.

    def rounding_floor(self, squares: Floats, about_zero: Floats) -> Floats:
        """Return how much of each feature's sum of squares may be only rounding.

        Storing a value rounds it once. Arithmetic, before that or here, leaves a few times more
        of its variation.
        """
        stored = self.stored_rounding
        arithmetic = np.minimum(np.maximum(stored, self.product_rounding), _SINGLE_EPSILON)
        return (stored / 2) ** 2 * about_zero + np.maximum(
            2 * arithmetic, eigen.FINEST
        ) ** 2 * squares


class Scale:
    """Z = anomalies × factor is the matrix that a solver decomposes."""

    def __init__(self, features: Features, n_samples: int, request: Request) -> None:
        squares, seen = features.squares, features.baseline.seen
        if not np.isfinite(squares).all():
            raise InfinityFound(int(np.isfinite(squares).argmin()))
        self.features, self.n_samples, self.request = features, n_samples, request
        self.divisor = features.counts.divisor(n_samples, request.ddof)
        self.weight = features.counts.divisor(n_samples, 0)  # Of all the samples.
        if request.has_long_integers:
            is_integer = np.equal(request.stored_rounding, 0)
            precision.refuse_rounded_integers(
                features.baseline.mean, squares, features.trend, self.weight, is_integer
            )
        scaling = request.scaling.relative()
        self.factor = scaling.by_field(squares).factor(squares, seen, features.baseline.mean[0])
        self.used: Mask = self.factor > 0
        # The patterns of these come from their regression on the scores.
        self.low_weight: Mask = np.zeros_like(self.used)
        if scaling.weights is not None:
            self.low_weight = (squares > 0) & (scaling.weights < _LOW_WEIGHT)
        self.total = float(self.factor**2 @ squares)  # The trace of ZᵀZ.
        self.n_modes = min(request.n_components, n_samples, int(seen.sum()))
        own = len(features.groups) + len(features.baseline.slope)
        fitted = own if request.base is None else request.constraints
        self.rank = max(int(min(n_samples - fitted, self.used.sum())), 0)  # At most.

    @property
    def sizes(self) -> Floats:
        """The sum of squares in Z of each feature that is used."""
        return (self.factor**2 * self.features.squares)[self.used]

    @cached_property
    def floor(self) -> Floats:
        """(n,) how much of each feature's sum of squares in Z may be only rounding."""
        features, factor = self.features, self.factor
        squares = (features.squares + features.trend) * factor**2
        mean = np.nan_to_num(np.abs(features.baseline.mean).max(axis=0)) * factor
        return self.request.rounding_floor(squares, squares + self.weight * mean**2)

    def only_rounding(self, values: Floats, vectors: Floats) -> Mask:
        """Return which of the last modes rounding could explain. Vectors are on used features."""
        if len(values) == 0 or values[-1] > eigen.LARGEST_NULL * values[0]:
            return np.zeros(len(values), bool)
        # In wide data, the rounding of many features adds up in each mode.
        crowding = max(vectors.shape[1] / self.n_samples, 1)
        floor = crowding * eigen.mainly_along(vectors, self.floor[self.used])
        is_null = values <= np.minimum(floor, eigen.LARGEST_NULL * values[0])
        return np.logical_and.accumulate(is_null[::-1])[::-1]  # Keep the order descending.

    def as_base(self) -> ReferenceBaseline:
        return ReferenceBaseline(self.features.baseline, self.features.groups, self.n_samples)

    def kept(self, values: Floats) -> int:
        """Return how many of these leading eigenvalues the request keeps."""
        return eigen.modes_for(values[: self.n_modes], self.total, self.request.variance_fraction)
