"""What is removed from each feature before the PCA."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streampca._math.arrays import (
    Array,
    Floats,
    Mask,
    as_float,
    cached_rows,
    empty_like,
    like,
    minus_row,
    namespace,
    take,
)
from streampca._math.slab import Samples, Slab


class Baseline(NamedTuple):
    """mean[group] + (covariates - origin) @ slope. The mean is NaN for features with no values."""

    mean: Floats  # (groups, n)
    slope: Floats  # (p, n)
    origin: Floats  # (p,)
    low: Floats | None = None  # (groups, n) what float64 rounds off a mean that is far from zero

    @classmethod
    def zero(cls, n: int) -> "Baseline":
        return cls(np.zeros((1, n)), np.zeros((0, n)), np.zeros(0))

    @property
    def seen(self) -> Mask:
        return ~np.isnan(self.mean[0])

    def take(self, features: Any) -> "Baseline":
        low = None if self.low is None else self.low[:, features]
        if isinstance(features, slice):
            return Baseline(self.mean[:, features], self.slope[:, features], self.origin, low)
        width = len(self.mean[0][features])
        mean, slope = (np.empty((len(x), width), x.dtype) for x in (self.mean, self.slope))
        # Row by row, as indexing would lay a table out by columns and need a second copy.
        for target, row in zip([*mean, *slope], [*self.mean, *self.slope]):
            target[:] = row[features]
        return Baseline(mean, slope, self.origin, low)

    def moved(self, shift: Floats) -> "Baseline":
        """Add to the mean, and keep what that rounds away."""
        mean = self.mean + shift
        low = np.nan_to_num((self.mean - mean) + shift, copy=False)
        return self._replace(mean=mean, low=low if self.low is None else low + self.low)

    @staticmethod
    def side_by_side(parts: "Sequence[Baseline]", origin: Floats) -> "Baseline":
        """Join the baselines of neighbouring features, about one origin."""
        mean = np.hstack([part.mean for part in parts])
        slope = np.hstack([part.slope for part in parts])
        shift = np.concatenate([(origin - part.origin) @ part.slope for part in parts])
        if all(part.low is None for part in parts):
            mean += shift
            return Baseline(mean, slope, origin)
        low = np.hstack([np.zeros_like(x.mean) if x.low is None else x.low for x in parts])
        return Baseline(mean, slope, origin, low).moved(shift)

    def remove(self, slab: Slab) -> Slab:
        """Return a dense slab of anomalies. The baseline has the slab's features only."""
        if self.low is not None and slab.precision == "float64":
            slab = Baseline(self.mean, self.slope[:0], self.origin[:0]).remove(slab)
            return Baseline(self.low, self.slope, self.origin).remove(slab)
        is_one_row = slab.samples.group is None and not len(self.slope)
        if is_one_row and (anomalies := slab.kernel.less(slab, self.mean)) is not None:
            return slab.holding(anomalies)
        values = slab.values()
        is_ours = slab.is_copy or values is not slab.stored
        if is_one_row:
            # In float32 a large mean is held as the sum of two numbers, to keep its last digits.
            high = self.mean.astype(slab.precision)
            values = minus_row(values, like(high, values), None if is_ours else slab.empty)
            low = np.nan_to_num(self.mean - high)
            return slab.holding(values, like(low, values) if low.any() else None)
        anomalies = values if is_ours else empty_like(values, slab.empty)
        xp = namespace(values)
        for rows in cached_rows(values):  # In float64, as a trend may dwarf what is left.
            left = values[rows, :] - self.at(slab.samples.take(rows), values)
            anomalies[rows, :] = xp.astype(left, values.dtype, copy=False)
        return slab.holding(anomalies)

    def restore(self, anomalies: Array, samples: Samples) -> Array:
        """Add the baseline to anomalies, in place."""
        xp = namespace(anomalies)
        for rows in cached_rows(anomalies):
            baseline = self.at(samples.take(rows), anomalies)
            anomalies[rows, :] += xp.astype(baseline, anomalies.dtype, copy=False)
        return anomalies

    def at(self, samples: Samples, block: Array) -> Array:
        """Return the baseline of some samples in float64, on a block's device."""
        double = as_float(block[:0, :], "float64")
        baseline = like(self.mean, double)
        if samples.group is not None and isinstance(block, np.ndarray):
            baseline = baseline[samples.group]  # `take` would first copy a strided table whole.
        elif samples.group is not None:
            baseline = take(baseline, samples.group, axis=0)
        if samples.covariates is not None and len(self.slope):
            covariates = like(samples.covariates - self.origin, double)
            slope = like(self.slope, double)
            baseline = baseline + (
                covariates @ slope if len(self.slope) > 1 else covariates * slope
            )
        return baseline
