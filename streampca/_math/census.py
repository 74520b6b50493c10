"""Per-feature statistics over whatever values are present. They merge along samples."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streampca._math.arrays import (
    Block,
    Floats,
    Ints,
    as_float,
    column_squares,
    like,
    namespace,
    to_host,
)
from streampca._math.baseline import Summary, summarise
from streampca._math.centring import Centred, Coverage, centre_complete
from streampca._math.slabs import Slab
from streampca._math.sparse import as_near_zero, mean_and_squares


class Census(NamedTuple):
    """Counts, means and scatters of n features. The time fields are None without a trend."""

    counts: Ints  # (groups, n)
    mean: Floats  # (groups, n)
    squares: Floats  # (n,) about the group means
    time_mean: Floats | None = None  # (groups, n) over the samples that have the feature
    time_squares: Floats | None = None  # (n,)
    cross: Floats | None = None  # (n,)

    def merge(self, other: "Census") -> "Census":
        """Return the census of two disjoint sets of samples, by Chan's formula."""
        count = self.counts + other.counts
        share = other.counts / np.maximum(count, 1)
        weight, shift = self.counts * share, other.mean - self.mean
        squares = self.squares + other.squares + (weight * shift**2).sum(axis=0)
        merged = Census(count, self.mean + share * shift, squares)
        if self.trend is None or other.trend is None:
            return merged
        (time_a, squares_a, cross_a), (time_b, squares_b, cross_b) = self.trend, other.trend
        lag = time_b - time_a
        return merged._replace(
            time_mean=time_a + share * lag,
            time_squares=squares_a + squares_b + (weight * lag**2).sum(axis=0),
            cross=cross_a + cross_b + (weight * lag * shift).sum(axis=0),
        )

    @property
    def trend(self) -> tuple[Floats, Floats, Floats] | None:
        if self.time_mean is None or self.time_squares is None or self.cross is None:
            return None
        return self.time_mean, self.time_squares, self.cross

    def summary(self) -> Summary:
        return summarise(self.counts, self.mean, self.squares, self.trend)

    @staticmethod
    def side_by_side(parts: "list[Census]") -> "Census":
        """Join the censuses of neighbouring features."""
        joined = (None if f[0] is None else np.concatenate(f, axis=-1) for f in zip(*parts))
        return Census(*joined)  # type: ignore[arg-type]


def take_census(slab: Slab, n_groups: int) -> tuple[Census, Coverage, Block | None]:
    """Return a slab's census and coverage, and its residuals if it lacks no value."""
    if (block := as_near_zero(slab)) is not None:
        coverage, (mean, squares) = Coverage.whole(*block.shape), mean_and_squares(block)
        return Census(coverage.present[None], mean[None], squares), coverage, None
    coverage, centred = centre_complete(slab)
    if centred is None or coverage.has_gaps:
        return _with_gaps(slab, n_groups), coverage, None
    is_whole = centred.residuals.shape == slab.stored.shape
    return _from_fit(centred, coverage, n_groups), coverage, centred.residuals if is_whole else None


def _from_fit(centred: Centred, coverage: Coverage, n_groups: int) -> Census:
    seen = coverage.seen

    def by_group(values: NDArray[Any]) -> NDArray[Any]:
        wide = np.zeros((n_groups, len(seen)), values.dtype)
        wide[np.ix_(centred.groups, seen)] = values
        return wide

    squares = np.zeros(len(seen))
    squares[seen] = to_host(column_squares(centred.residuals))[0]
    census = Census(
        by_group(centred.counts[:, None]), by_group(centred.origin + centred.offset), squares
    )  # type: ignore[arg-type]
    if (trend := centred.trend) is None:
        return census
    slope = np.zeros(len(seen))
    slope[seen] = trend.slope
    return census._replace(
        squares=squares + trend.squares * slope**2,
        time_mean=by_group((trend.origin + trend.offset)[:, None]),
        time_squares=np.where(seen, trend.squares, 0.0),
        cross=trend.squares * slope,
    )


def _with_gaps(slab: Slab, n_groups: int) -> Census:
    """Each feature has its own samples here, so each gets its own regression, in float64."""
    values = as_float(slab.values(), "float64")
    xp = namespace(values)
    n_rows = values.shape[0]
    group = np.zeros(n_rows, np.int64) if slab.labels.group is None else slab.labels.group
    groups, member = np.unique_inverse(group)
    indicators = like(np.arange(len(groups))[:, None] == member, values)
    present = ~xp.isnan(values)
    count = indicators @ xp.astype(present, xp.float64)

    def about_means(block: Block) -> tuple[Block, Block]:
        mean = xp.zeros_like(count)
        for _ in range(2):  # The second round removes the rounding of the first.
            block = xp.where(present, block, 0.0)
            step = (indicators @ block) / xp.maximum(count, xp.ones_like(count))
            mean, block = mean + step, block - indicators.T @ step
        return mean, xp.where(present, block, 0.0)

    def by_group(block: Block) -> Floats:
        wide = np.zeros((n_groups, block.shape[1]))
        wide[groups] = to_host(block)
        return wide

    def dot(left: Block, right: Block) -> Floats:
        return to_host(xp.sum(left * right, axis=0))

    mean, residuals = about_means(values)
    census = Census(by_group(count).astype(np.int64), by_group(mean), dot(residuals, residuals))
    if slab.labels.time is None:
        return census
    time_mean, time = about_means(like(slab.labels.time[:, None], values))
    return census._replace(
        time_mean=by_group(time_mean), time_squares=dot(time, time), cross=dot(time, residuals)
    )
