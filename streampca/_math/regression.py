"""Least squares of each feature on groups and covariates, in a form that merges.

Covariates are held as a triangular factor, never as cross products. So a trend far larger than
the residuals costs them no digits.

Features share their samples, and then b below is 1. Where gaps give each feature its own
samples, b is n.
"""

from typing import Any, NamedTuple

import numpy as np

from streampca._math.arrays import EPSILON, Floats, Ints, Mask, divide, widen
from streampca._math.baseline import Baseline
from streampca._math.statistic import Arrays

_FAR = 4000  # Deviations from zero, past which the rounding of a mean costs 1e-12.
_STORED_MEANS = ("weight", "origin", "offset", "covariate_origin", "covariate_offset")


class Means(NamedTuple):
    """Weighted group means, each held as a sample of the group plus an offset from it.

    Their differences then keep every digit, however far the data lies from zero.
    """

    weight: Floats  # (g, b)
    origin: Floats  # (g, n)
    offset: Floats  # (g, n)
    covariate_origin: Floats  # (p, g, b)
    covariate_offset: Floats  # (p, g, b)

    def pool(self, other: "Means") -> "tuple[Means, Floats, Floats]":
        """Return the pooled means, and rows of covariates and of features whose scatter is that
        between the two sides (Chan et al., 1979). Only differences of means are squared.
        """
        weight = self.weight + other.weight
        share = divide(other.weight, weight)
        size = np.sqrt(self.weight * share)

        def pooled(a: Floats, a_offset: Floats, b: Floats, b_offset: Floats) -> list[Floats]:
            origin = a if self.weight.all() else np.where(self.weight > 0, a, b)
            shift = (b - origin) + (b_offset - a_offset)
            return [origin, a_offset + share * shift, (size * shift)[..., size.any(axis=1), :]]

        origin, offset, rows = pooled(*self[1:3], *other[1:3])
        *covariates, covariate_rows = pooled(*self[3:], *other[3:])
        return Means(weight, origin, offset, *covariates), covariate_rows, rows

    def placed(self, positions: Any, n_groups: int) -> "Means":
        """Return a copy among more groups, which have no weight."""
        wide = Means._make(np.zeros((*x.shape[:-2], n_groups, x.shape[-1])) for x in self)
        for target, values in zip(wide, self):
            target[..., positions, :] = values
        return wide


class Regression(NamedTuple):
    """With covariates C and features X about their group means, C = Q·root and cross = QᵀX."""

    groups: Ints  # (g,) the groups that occur, in order
    means: Means
    root: Floats  # (p, p, b): root[j] is the column of covariate j
    cross: Floats  # (p, n)

    @classmethod
    def of(
        cls, groups: Ints, means: Means, covariates: Floats, features: Floats
    ) -> "tuple[Regression, Floats]":
        """Regress (r, n) rows of features on (p, r, b) rows of covariates, by Gram-Schmidt.

        Return the regression, and the (r, n) residuals.
        """
        p, _, b = covariates.shape
        root, cross = np.zeros((p, p, b)), np.zeros((p, features.shape[1]))
        rounding = 1e-12 * np.linalg.norm(covariates, axis=1)
        for j in range(p):
            length = np.linalg.norm(covariates[j], axis=0)
            unit = divide(covariates[j], length * (length > rounding[j]))
            root[j:, j], cross[j] = (unit * covariates[j:]).sum(1), (unit * features).sum(0)
            covariates, features = covariates - unit * root[:, j, None], features - unit * cross[j]
        return cls(groups, means, root, cross), features

    @classmethod
    def empty(cls, p: int, n: int) -> "Regression":
        means = Means(np.zeros((0, 1)), *np.zeros((2, 0, n)), *np.zeros((2, p, 0, 1)))
        return cls(np.zeros(0, np.int64), means, np.zeros((p, p, 1)), np.zeros((p, n)))

    def to_arrays(self) -> dict[str, Any]:
        means = dict(zip(_STORED_MEANS, self.means))
        return {"groups": self.groups, "covariate_root": self.root, "cross": self.cross, **means}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Regression":
        means = Means._make(arrays[name] for name in _STORED_MEANS)
        return cls(arrays["groups"], means, arrays["covariate_root"], arrays["cross"])

    def merge(self, other: "Regression") -> "tuple[Regression, Floats]":
        """Return the regression of both sets of samples, and the rows that it adds to their
        residuals. Neither side is modified.
        """
        if np.array_equal(self.groups, other.groups):
            groups = self.groups
            means, covariates, features = self.means.pool(other.means)
        else:
            groups = np.union1d(self.groups, other.groups)
            means = self.means.placed(groups.searchsorted(self.groups), len(groups))
            met = groups.searchsorted(other.groups)
            ours = Means._make(values[..., met, :] for values in means)
            pooled, covariates, features = ours.pool(other.means)
            for target, values in zip(means, pooled):
                target[..., met, :] = values
        covariates = np.concatenate([self.root, other.root, covariates], axis=1)
        return self.of(groups, means, covariates, np.vstack([self.cross, other.cross, features]))

    def baseline(self, n_groups: int, seen: Mask, squares: Floats) -> Baseline:
        """Finish the fit. A group in which a feature has no value takes its overall mean.

        `squares` are the residuals'. They tell whether the mean needs more digits than float64's.
        """
        means, slope = self.means, self._slope()
        total = means.weight.sum(axis=0)
        covariates = means.covariate_origin + means.covariate_offset
        origin = divide(((means.weight * covariates).sum(1) * seen).sum(1), (total * seen).sum())
        fitted = means.origin + means.offset - self._trend(slope, origin)
        overall = np.where(seen, divide((means.weight * fitted).sum(axis=0), total), np.nan)
        mean = np.tile(overall, (n_groups, 1))
        mean[self.groups] = np.where((means.weight > 0) & seen, fitted, overall)
        if not ((squares > 0) & (abs(overall) > _FAR * np.sqrt(divide(abs(squares), total)))).any():
            return Baseline(mean, slope, origin)
        low, rest = np.zeros_like(mean), means.offset - self._trend(slope, origin)
        low[self.groups] = np.where(means.weight > 0, (means.origin - fitted) + rest, 0)
        return Baseline(mean, slope, origin, low)

    def departures(self, baseline: Baseline) -> Floats:
        """Return the rows that the residuals gain when they are taken about another baseline."""
        means, mean = self.means, baseline.mean[self.groups]
        trend = self._trend(baseline.slope, baseline.origin)
        explained = (self.root * baseline.slope[:, None]).sum(axis=0)
        rest, size = means.offset - trend, abs(mean)
        if baseline.low is not None:
            rest, size = rest - baseline.low[self.groups], abs(means.origin - mean)
        rows = np.vstack([(means.origin - mean) + rest, self.cross - explained])
        sizes = np.vstack([size + abs(means.offset) + abs(trend), abs(explained)])
        rows[abs(rows) <= 8 * EPSILON * sizes] = 0  # The baseline's own rounding.
        rows[: len(mean)] *= np.sqrt(means.weight)
        return rows[rows.any(axis=1)]

    def trend_squares(self) -> Floats:
        """Return the sums of squares that the covariates explain."""
        return (self.cross**2).sum(axis=0)

    def baseline_squares(self) -> Floats:
        """Return the sums of squares of the baseline itself, about zero."""
        means = self.means
        return (means.weight * (means.origin + means.offset) ** 2).sum(
            axis=0
        ) + self.trend_squares()

    def above_rounding(self, squares: Floats) -> Floats:
        """Zero the residual sums of squares that are only the rounding of the baseline."""
        means = self.means
        size = abs(means.origin) + 4 * abs(self._trend(self._slope(), np.zeros(len(self.root))))
        fitted = (means.weight * size**2).sum(axis=0) + 16 * self.trend_squares()
        return np.where(squares <= (2 * EPSILON) ** 2 * fitted, 0, squares)

    def collinear(self) -> Mask:
        """Which covariates the groups and the earlier covariates explain. b must be 1."""
        means, root = self.means, self.root[..., 0]
        weight, centres = (
            means.weight[:, 0],
            (means.covariate_origin + means.covariate_offset)[..., 0],
        )
        overall = divide(centres @ weight, weight.sum())
        spread = np.sqrt((root**2).sum(axis=1) + (centres - overall[:, None]) ** 2 @ weight)
        # Covariates are often stored in float32.
        least = 1e-6 * spread + 1e-12 * np.sqrt(weight.sum()) * abs(centres).max(initial=0, axis=1)
        return root.diagonal() <= least

    def with_features(self, change: Any) -> "Regression":
        """Apply a function to the last axis of all that belongs to features. b must be 1."""
        origin, offset = change(self.means.origin), change(self.means.offset)
        means = self.means._replace(origin=origin, offset=offset)
        return self._replace(means=means, cross=change(self.cross))

    def widen(self, seen: Mask) -> "Regression":
        return self.with_features(lambda values: widen(values, seen))

    def for_each_feature(self, seen: Mask) -> "Regression":
        """Return the regression with b = n, in which the features not seen have no samples."""
        weight, origin, offset, *covariates = self.means
        means = Means(weight * seen, origin, offset, *(values * seen for values in covariates))
        return self._replace(means=means, root=self.root * seen)

    def _slope(self) -> Floats:
        slope = np.zeros(self.cross.shape)
        for j in reversed(range(len(slope))):
            known = (self.root[:, j] * slope).sum(axis=0)
            slope[j] = divide(self.cross[j] - known, self.root[j, j])
        return slope

    def _trend(self, slope: Floats, origin: Floats) -> Floats:
        """Return (g, n): what the covariates add at each group's mean."""
        means = self.means
        centres = (means.covariate_origin - origin[:, None, None]) + means.covariate_offset
        return sum((centre * row for centre, row in zip(centres, slope)), np.zeros((1, 1)))
