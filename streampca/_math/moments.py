"""The mergeable state of the one-read solvers: counts, means, and a scatter or its root."""

from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Block, Floats, Ints, Mask, like, namespace, to_host
from streampca._math.arrays import triangular_factor as qr
from streampca._math.baseline import Summary, summarise
from streampca._math.centring import Centred, Coverage, centre_complete
from streampca._math.slabs import Slab
from streampca._math.sparse import SparseScatter, as_sparse

_PENDING_ROWS = 256  # Correction rows gathered before one product absorbs them.


class Means(NamedTuple):
    """Group means, each held as a sample of the group plus an offset from it.

    Their differences then keep every digit, however far the data lies from zero.
    """

    counts: Ints  # (groups,)
    origin: Floats  # (groups, w)
    offset: Floats  # (groups, w)

    @classmethod
    def empty(cls, n_groups: int, width: int) -> "Means":
        return cls(np.zeros(n_groups, np.int64), *np.zeros((2, n_groups, width)))

    def pool(self, other: "Means") -> "tuple[Means, Floats]":
        """Return the pooled means, and rows B with BᵀB the scatter between the sides.

        This is Chan et al. (1979). Only differences of means are squared.
        """
        count = self.counts + other.counts
        share = other.counts / np.maximum(count, 1)
        origin = np.where(self.counts[:, None] > 0, self.origin, other.origin)
        shift = (other.origin - origin) + (other.offset - self.offset)
        weight = np.sqrt(self.counts * share)
        pooled = Means(count, origin, self.offset + share[:, None] * shift)
        return pooled, (weight[:, None] * shift)[weight > 0]

    def take(self, groups: Ints) -> "Means":
        return Means(self.counts[groups], self.origin[groups], self.offset[groups])

    def put(self, groups: Ints, other: "Means") -> None:
        self.counts[groups], self.origin[groups], self.offset[groups] = other


class Moments(NamedTuple):
    """The moments of the samples that have every feature seen so far.

    The w columns of the means and of `spread` are time, if there is a trend, then the features
    that have been seen. `spread` is the scatter S about the group means, or, if `is_root`,
    an R with RᵀR = S.
    """

    present: Ints  # (n,) samples with a value, complete or not
    n_rows: int  # samples with any value
    counts: Ints  # These three are the `Means` of the complete samples.
    origin: Floats
    offset: Floats
    spread: Floats  # (w, w); a root may have fewer rows
    is_root: bool

    @property
    def means(self) -> Means:
        return Means(self.counts, self.origin, self.offset)

    @property
    def seen(self) -> Mask:
        return self.present > 0

    @property
    def has_trend(self) -> bool:
        return self.origin.shape[1] > int(np.count_nonzero(self.present))

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of two disjoint sets of samples. Neither is modified."""
        present, n_rows = self.present + other.present, self.n_rows + other.n_rows
        # A side that never saw a feature holds no complete sample: listwise deletion.
        whole = [side for side in (self, other) if np.array_equal(side.seen, present > 0)]
        if not whole:
            return _empty(present, n_rows, len(self.counts), self.has_trend, self.is_root)
        if len(whole) == 1:
            return whole[0]._replace(present=present, n_rows=n_rows)
        means, between = self.means.pool(other.means)
        if self.is_root:
            spread = qr(np.concatenate([self.spread, other.spread, between]))
        else:
            spread = np.dot(between.T.copy(), between)  # The copy picks gemm, quicker if thin.
            spread += self.spread
            spread += other.spread
        return Moments(present, n_rows, *means, spread, self.is_root)

    def reorder(self, features: Ints) -> "Moments":
        """Return the moments with feature i taken from position `features[i]`."""
        if (np.diff(features) > 0).all():
            return self
        column = np.cumsum(self.seen) - 1 + self.has_trend
        order = np.concatenate([[0] * self.has_trend, column[features[self.seen[features]]]])
        order = order.astype(np.int64)
        spread = self.spread[:, order] if self.is_root else self.spread[np.ix_(order, order)]
        means = Means(self.counts, self.origin[:, order], self.offset[:, order])
        return Moments(self.present[features], self.n_rows, *means, spread, self.is_root)

    def regroup(self, positions: Ints, n_groups: int) -> "Moments":
        """Return the moments with their groups placed among a larger set."""
        means = Means.empty(n_groups, self.origin.shape[1])
        means.put(positions, self.means)
        return Moments(self.present, self.n_rows, *means, self.spread, self.is_root)

    def finish(self) -> tuple[Summary, Floats]:
        """Return the baseline, and the spread of the seen features about it."""

        def widen(values: Floats) -> Floats:
            wide = np.zeros((*values.shape[:-1], len(self.present)))
            wide[..., self.seen] = values
            return wide

        spread, t = self.spread, int(self.has_trend)
        squares = np.einsum("ij,ij->j", spread, spread) if self.is_root else spread.diagonal()
        count = self.counts[:, None] * self.seen
        means = self.origin + self.offset
        mean = widen(means[:, t:])
        if not self.has_trend:
            return summarise(count, mean, widen(squares)), spread
        cross = spread[0, 0] * spread[0, 1:] if self.is_root else spread[0, 1:]
        trend = (means[:, :1], squares[:1], widen(cross))
        summary = summarise(count, mean, widen(squares[1:]), trend)
        if self.is_root:  # Time comes first, so the QR has already regressed it out.
            rest = spread[int(squares[0] > 0) :, 1:]
            exact = widen(np.einsum("ij,ij->j", rest, rest))
            return summary._replace(squares=np.where(summary.squares > 0, exact, 0)), rest
        return summary, spread[1:, 1:] - np.outer(cross / (squares[0] or 1), cross)


def _empty(present: Ints, n_rows: int, n_groups: int, has_trend: bool, is_root: bool) -> Moments:
    width = int(np.count_nonzero(present)) + has_trend
    spread = np.zeros((0 if is_root else width, width))
    return Moments(present, n_rows, *Means.empty(n_groups, width), spread, is_root)


class Accumulator:
    """Build the `Moments` of a task's slabs, keeping the spread on their device."""

    def __init__(self, n_features: int, n_groups: int, has_trend: bool, is_root: bool) -> None:
        self._has_trend = has_trend
        self._state = _empty(np.zeros(n_features, np.int64), 0, n_groups, has_trend, is_root)
        self._spread: Block = None
        self._sparse: SparseScatter | None = None
        self._pending: list[Floats] = []

    def add(self, slab: Slab) -> None:
        coverage, centred = self._add_if_sparse(slab) or centre_complete(slab)
        state = self._state
        present, n_rows = state.present + coverage.present, state.n_rows + coverage.n_rows
        if (coverage.seen & ~state.seen).any():  # Every sample so far lacked a feature.
            state = _empty(present, n_rows, len(state.counts), self._has_trend, state.is_root)
            self._spread, self._pending = None, []
        self._state = state._replace(present=present, n_rows=n_rows)
        if centred is None or not np.array_equal(coverage.seen, present > 0):
            return
        self._add_baseline(centred)
        if state.is_root:
            self._add_to_root(centred.residuals)
        elif centred.residuals is not None:
            self._add_scatter(centred.residuals.T @ centred.residuals)  # syrk
        if sum(map(len, self._pending)) >= _PENDING_ROWS:
            self._flush()

    def result(self) -> Moments:
        if self._sparse is not None:
            self._add_scatter(self._sparse.finish())
        if self._spread is None:
            return self._state
        self._flush()
        return self._state._replace(spread=to_host(self._spread))

    def _add_if_sparse(self, slab: Slab) -> tuple[Coverage, Centred] | None:
        block = None if self._state.is_root else as_sparse(slab)
        if block is None or not SparseScatter.suits(block):
            return None
        self._sparse = self._sparse or SparseScatter(block.shape[1])
        return self._sparse.add(block)

    def _add_baseline(self, centred: Centred) -> None:
        """Pool the slab's means, and queue the rows that put back what centring took out."""
        origin, offset = centred.origin, centred.offset
        if (trend := centred.trend) is not None:
            origin = np.column_stack([trend.origin, origin])
            offset = np.column_stack([trend.offset, offset])
            self._pending.append(np.sqrt(trend.squares) * np.append(1, trend.slope)[None])
        means = self._state.means
        pooled, between = means.take(centred.groups).pool(Means(centred.counts, origin, offset))
        means.put(centred.groups, pooled)
        self._pending.append(between)

    def _add_scatter(self, scatter: Block) -> None:
        xp, t = namespace(scatter), int(self._has_trend)
        if self._spread is None:
            self._spread = xp.zeros((t + scatter.shape[0],) * 2, dtype=xp.float64)
        self._spread[t:, t:] += scatter

    def _add_to_root(self, residuals: Block) -> None:
        xp = namespace(residuals)
        if self._has_trend:
            no_time = xp.zeros((residuals.shape[0], 1), dtype=residuals.dtype)
            residuals = xp.concat([no_time, residuals], axis=1)
        above = [] if self._spread is None else [self._spread]
        below = [like(rows, residuals) for rows in self._pending]
        self._spread, self._pending = qr(xp.concat([*above, residuals, *below], axis=0)), []

    def _flush(self) -> None:
        if sum(map(len, self._pending)):
            rows = np.concatenate(self._pending)
            if self._spread is None:
                self._spread = rows.T @ rows
            else:
                rows = like(rows, self._spread)
                self._spread += rows.T @ rows
        self._pending = []
