"""The moments of each feature alone, over whatever values it has. They merge along samples."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streampca._math.arrays import (
    Array,
    Floats,
    Ints,
    as_float,
    column_squares,
    divide,
    like,
    namespace,
    spans,
    to_host,
    widen,
)
from streampca._math.baseline import Baseline
from streampca._math.centring import Centred, centre
from streampca._math.counts import Counts
from streampca._math.fills import refuse_cancelled
from streampca._math.precision import is_in_range, is_precise, is_single
from streampca._math.reference import ReferenceBaseline
from streampca._math.regression import Means, Regression
from streampca._math.slab import Samples, Slab
from streampca._math.statistic import Arrays, stored_as


class Features(NamedTuple):
    """What one read of the data says of its features."""

    counts: Counts
    groups: Ints  # Those with any sample that was fitted.
    baseline: Baseline
    squares: Floats  # (n,) about the baseline; exactly 0 if constant or never seen
    trend: Floats  # (n,) the squares that covariates explain, whose rounding stays behind

    @classmethod
    def of(
        cls,
        parts: "Sequence[FeatureMoments]",
        counts: Counts,
        n_groups: int,
        base: ReferenceBaseline | None = None,
    ) -> "Features":
        """Finish the moments of neighbouring features."""
        regressions = [part.regression for part in parts]
        groups = np.concatenate([r.groups[r.means.weight.any(axis=1)] for r in regressions])
        trend = np.concatenate([each.trend_squares() for each in regressions])
        if base is not None:
            counts = base.checked(counts, groups, counts.drops_features)
            edges = pairwise(np.cumsum([0, *(len(part.present) for part in parts)]))
            each = (x.squares_about(base.baseline.take(slice(*e))) for x, e in zip(parts, edges))
            return cls(
                counts,
                base.groups,
                base.over(counts.seen),
                np.concatenate(list(each)) * counts.seen,
                trend,
            )
        baselines = [part.baseline(n_groups) for part in parts]
        sizes = np.array([part.present.sum() for part in parts])
        origin = divide(sizes @ np.array([each.origin for each in baselines]), sizes.sum())
        squares = np.concatenate([part.varying_squares() for part in parts])
        baseline = Baseline.side_by_side(baselines, origin)
        baseline.mean[:, ~counts.seen] = np.nan
        return cls(counts, np.unique(groups), baseline, squares * counts.seen, trend)


@stored_as("feature_moments")
class FeatureMoments(NamedTuple):
    present: Ints  # (n,) samples with a value
    regression: Regression
    squares: Floats  # (n,) of its residuals

    def merge(self, other: "FeatureMoments") -> "FeatureMoments":
        """Return the moments of two disjoint sets of samples. Neither is modified."""
        sides, seen = [self.regression, other.regression], [self.present > 0, other.present > 0]
        if sides[0].root.shape != sides[1].root.shape or (seen[0] != seen[1]).any():
            sides = [side.for_each_feature(mask) for side, mask in zip(sides, seen)]
        regression, rows = sides[0].merge(sides[1])
        squares = self.squares + other.squares + np.einsum("ij,ij->j", rows, rows)
        return FeatureMoments(self.present + other.present, regression, squares)

    def to_arrays(self) -> dict[str, Any]:
        return self.regression.to_arrays() | {"present": self.present, "squares": self.squares}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "FeatureMoments":
        return cls(arrays["present"], Regression.from_arrays(arrays), arrays["squares"])

    def baseline(self, n_groups: int) -> Baseline:
        return self.regression.baseline(n_groups, self.present > 0, self.squares)

    def first_mean(self) -> Floats:
        """Return the (n,) means of the first group, or zeros if there is none."""
        means = self.regression.means
        return (means.origin[:1] + means.offset[:1]).sum(axis=0)

    def varying_squares(self) -> Floats:
        return self.regression.above_rounding(self.squares)

    def squares_about(self, baseline: Baseline) -> Floats:
        rows = self.regression.departures(baseline)
        squares = self.squares + np.einsum("ij,ij->j", rows, rows)
        return self.regression.above_rounding(
            np.where(baseline.seen & (self.present > 0), squares, 0)
        )


def measure(slab: Slab) -> tuple[FeatureMoments, Centred] | None:
    """Return a slab's moments and its centring, or None if float32 is too coarse for it."""
    if measured := slab.kernel.column_moments(slab):
        return measured
    centred = centre(slab)
    counts, residuals = centred.counts, centred.residuals
    if counts.has_gaps:
        regression, squares = _regress_each_feature(slab)
        if slab.precision == "float32" and not is_in_range(squares):
            return None
        return FeatureMoments(counts.present, regression, squares), centred
    squares = to_host(column_squares(residuals))[0] if counts.seen.any() else np.zeros(0)
    if is_single(residuals) and not is_precise(centred, squares):
        return None
    refuse_cancelled(slab, squares)
    regression = centred.regression.widen(counts.seen)
    return FeatureMoments(counts.present, regression, widen(squares, counts.seen)), centred


def _regress_each_feature(slab: Slab) -> tuple[Regression, Floats]:
    """With gaps each feature has its own samples, and so its own regression, in float64."""
    values, copies = slab.values(), 4 * (1 + slab.samples.n_covariates)
    panels = spans(values.shape[1], max(values.shape[1] // copies, 1))  # To bound the memory.
    parts, squares = zip(*(_regress_panel(values[:, panel], slab.samples) for panel in panels))
    means = Means._make(np.concatenate(x, axis=-1) for x in zip(*(part.means for part in parts)))
    root, cross = (np.concatenate([part[i] for part in parts], axis=-1) for i in (2, 3))
    return Regression(parts[0].groups, means, root, cross), np.concatenate(squares)


def _regress_panel(values: Array, samples: Samples) -> tuple[Regression, Floats]:
    values, (group, covariates, weight) = as_float(values, "float64"), samples[:3]
    xp, (n_rows, n_columns) = namespace(values), values.shape
    groups, member = np.unique_inverse(np.zeros(n_rows, int) if group is None else group)
    indicators = like(np.arange(len(groups))[:, None] == member, values)
    weighted = indicators if weight is None else indicators * like(weight, values)
    present = ~xp.isnan(values)
    sizes = weighted @ xp.astype(present, xp.float64)

    def about_means(block: Array) -> list[Floats]:
        """Return the origin, the offset and the residuals. The second round corrects the first."""
        steps = []
        for _ in range(2):
            block = xp.where(present, block, 0.0)
            steps.append((weighted @ block) / xp.where(sizes > 0, sizes, 1.0))
            block = block - indicators.T @ steps[-1]
        block = block if weight is None else block * like(np.sqrt(weight)[:, None], values)
        return [to_host(each) for each in (*steps, xp.where(present, block, 0.0))]

    origin, offset, residuals = about_means(values)
    columns = np.zeros((0, n_rows)) if covariates is None else covariates.T
    fitted = [about_means(like(column[:, None], values)) for column in columns]
    origins, offsets, rows = (
        np.reshape([each[i] for each in fitted], (len(fitted), height, n_columns))
        for i, height in enumerate([len(groups), len(groups), n_rows])
    )
    means = Means(to_host(sizes), origin, offset, origins, offsets)
    regression, residuals = Regression.of(groups, means, rows, residuals)
    return regression, np.einsum("ij,ij->j", residuals, residuals)
