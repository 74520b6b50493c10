"""What is removed from each feature before the PCA, and how the rest is scaled."""

from typing import Any, NamedTuple

import numpy as np

from streampca._math.arrays import EPSILON, Block, Floats, Ints, Mask, like, minus_row, namespace
from streampca._math.faults import WeightMissing
from streampca._math.slabs import RowLabels


class Baseline(NamedTuple):
    """mean[group] + slope × (time - origin). The mean is NaN for features with no values."""

    mean: Floats  # (groups, n)
    slope: Floats | None = None  # (n,)
    origin: float = 0.0

    @property
    def live(self) -> Mask:
        return ~np.isnan(self.mean[0])

    def take(self, features: Any) -> "Baseline":
        slope = None if self.slope is None else self.slope[features]
        return Baseline(self.mean[:, features], slope, self.origin)

    def remove(self, values: Block, labels: RowLabels) -> Block:
        """Return anomalies, as a new array in the precision of `values`."""
        xp = namespace(values)
        if labels.group is None:
            mean = self.mean
        else:
            groups, member = np.unique_inverse(labels.group)
            mean = self.mean[groups]
        # In float32 a large mean is held as the sum of two numbers, to keep its last digits.
        high = mean.astype(np.float32) if values.dtype == xp.float32 else mean
        for step, part in enumerate([high] if high is mean else [high, mean - high]):
            if labels.group is None:
                values = minus_row(values, like(part, values), in_place=step > 0)
            else:
                values = values - xp.take(like(part, values), xp.asarray(member), axis=0)
        if self.slope is not None:
            values -= self._trend(labels, values)
        return values

    def restore(self, anomalies: Block, labels: RowLabels) -> Block:
        """Add the baseline to anomalies, in place."""
        if self.slope is not None:
            anomalies += self._trend(labels, anomalies)
        anomalies += like(self.mean if labels.group is None else self.mean[labels.group], anomalies)
        return anomalies

    def _trend(self, labels: RowLabels, block: Block) -> Block:
        assert labels.time is not None and self.slope is not None
        return like((labels.time - self.origin)[:, None], block) * like(self.slope, block)


def zero_gaps(anomalies: Block) -> Block:
    """Set missing anomalies to zero, which fills them with the baseline. Works in place."""
    anomalies[namespace(anomalies).isnan(anomalies)] = 0
    return anomalies


class Summary(NamedTuple):
    """What one read of the data says about each feature."""

    baseline: Baseline
    squares: Floats  # (n,) scatter about the baseline; exactly 0 if constant or never seen
    counts: Ints  # (groups,) the most samples that any feature has in each


def summarise(
    count: Ints,
    mean: Floats,
    squares: Floats,
    trend: tuple[Floats, Floats, Floats] | None = None,
) -> Summary:
    """Finish the least-squares fit of group means and one slope for each feature.

    `count` and `mean` are (groups, n), and `squares` is about the group means. `trend` holds
    time's group means, its scatter about them, and its cross products with the features.
    """
    total = count.sum(axis=0)
    share = count / np.maximum(total, 1)
    # What is left below this level is the rounding of the baseline, not variance.
    rounding = total * (2 * EPSILON * np.abs(mean).max(axis=0)) ** 2
    slope, origin = None, 0.0
    if trend is not None:
        time_mean, time_squares, cross = trend
        slope = cross / np.where(time_squares > 0, time_squares, np.inf)
        origin = float((count * time_mean).sum() / max(total.sum(), 1))
        mean = mean - slope * (time_mean - origin)
        rounding = rounding + 64 * EPSILON * squares
        squares = squares - slope * cross
    # A group in which a feature has no value takes the feature's overall mean.
    overall = np.where(total > 0, (share * mean).sum(axis=0), np.nan)
    baseline = Baseline(np.where(count > 0, mean, overall), slope, origin)
    return Summary(baseline, np.where(squares > rounding, squares, 0.0), count.max(axis=1))


class Scaling(NamedTuple):
    """Standardising and weighting: z = anomaly / deviation × √weight."""

    standardize: bool = False
    weights: Floats | None = None  # (n,) on variance
    ddof: int = 1

    @property
    def heaviest(self) -> float:
        return 1.0 if self.weights is None else float(np.nanmax(self.weights))

    def relative(self) -> "Scaling":
        """Return the scaling with its largest weight made 1, so that float32 cannot overflow."""
        return self if self.weights is None else self._replace(weights=self.weights / self.heaviest)

    def check(self, live: Mask, features: slice = slice(0, None)) -> None:
        if self.weights is not None and (lacking := live & np.isnan(self.weights[features])).any():
            raise WeightMissing(features.start + int(lacking.argmax()))

    def factor(self, summary: Summary, features: slice = slice(0, None)) -> Floats:
        """Return what multiplies each anomaly, up to a constant that needs the sample count.

        It is zero for features that are constant or never seen.
        """
        self.check(summary.baseline.live, features)
        varies = summary.squares > 0
        factor = varies.astype(float)
        if self.standardize:
            factor[varies] = summary.squares[varies] ** -0.5
        if self.weights is not None:
            factor[varies] *= np.sqrt(self.weights[features][varies])
        return factor
