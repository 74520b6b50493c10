"""Find what a slab lacks, and remove its own means and trend before any product is taken."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from streampca._math.arrays import (
    Block,
    Floats,
    Ints,
    Mask,
    as_float,
    column_sums,
    like,
    minus_row,
    namespace,
    take,
    to_host,
)
from streampca._math.buffers import empty_slab
from streampca._math.faults import InfinityFound
from streampca._math.slabs import RowLabels, Slab, cache_pieces

# Deviations outside this range overflow or underflow when float32 squares and sums them.
_FLOAT32_RANGE = (1e-15, 1e12)
FLOAT64_LARGEST = 1e140
_FEW_GROUPS = 40  # With more, their indicators are quicker to multiply as a sparse matrix.


class Trend(NamedTuple):
    """A slab's times, and the slope of each feature against them."""

    origin: Floats  # (g,) the time of each group's first row
    offset: Floats  # (g,) its mean time, less that
    squares: float  # Scatter of time about its group means.
    slope: Floats  # (n,)


class Centred(NamedTuple):
    """The least-squares fit of group means and one slope to a complete slab."""

    residuals: Block  # (rows, n). A new array, which the caller may modify.
    groups: Ints  # (g,) the groups that occur
    counts: Ints  # (g,)
    origin: Floats  # (g, n) each group's first row
    offset: Floats  # (g, n) its mean, less that: a free gauge of the data's scale
    trend: Trend | None = None


class Coverage(NamedTuple):
    """Which values of a slab are there."""

    present: Ints  # (n,) samples with a value
    n_rows: int  # samples with any value
    per_row: Ints  # (rows,) values in each sample, or (1,) if all have as many

    @classmethod
    def whole(cls, n_rows: int, n_columns: int) -> "Coverage":
        return cls(np.full(n_columns, n_rows), n_rows, np.array([n_columns]))

    @property
    def seen(self) -> Mask:
        return self.present > 0

    @property
    def has_gaps(self) -> bool:
        return bool((self.present[self.seen] < self.n_rows).any())


def centre_complete(slab: Slab) -> tuple[Coverage, Centred | None]:
    """Centre the samples of a slab that have every feature the slab has seen.

    NaN and infinity show in the means, so a clean slab is never scanned for them.
    """
    values = slab.values()
    xp = namespace(values)
    n_rows, n_columns = values.shape
    if not bool(xp.any(xp.isnan(values[0, :]))):
        centred = centre(values, slab.labels)
        if _is_in_range(centred):
            return Coverage.whole(n_rows, n_columns), centred
        del centred  # The next try reuses its memory.

    coverage = _cover(values)
    if coverage.has_gaps:
        refuse_infinity(values, slab.columns.start)
    complete = np.broadcast_to(coverage.per_row == coverage.seen.sum(), n_rows)
    if coverage.n_rows == 0 or not complete.any():
        return coverage, None
    part = take(take(values, complete, axis=0), coverage.seen, axis=1)
    centred = centre(part, slab.labels.take(complete))
    if not _is_in_range(centred):
        del centred
        refuse_infinity(values, slab.columns.start)
        centred = centre(as_float(part, "float64"), slab.labels.take(complete))
    return coverage, centred


def centre(values: Block, labels: RowLabels) -> Centred:
    """Fit and remove the baseline of a slab that has no gaps.

    A row of the data is subtracted first. That is exact for nearby numbers, so a large
    offset costs no digits, and a constant feature becomes exactly zero.
    """
    if labels.group is not None or labels.time is not None:
        return _centre_by_regression(values, labels)
    n_rows = values.shape[0]
    first = values[:1, :]
    residuals = minus_row(values, first)
    offset = column_sums(residuals) / n_rows
    xp = namespace(values)
    residuals = minus_row(residuals, xp.astype(offset, values.dtype), in_place=True)
    origin = to_host(first).astype(np.float64)
    return Centred(residuals, np.array([0]), np.array([n_rows]), origin, to_host(offset))


def _centre_by_regression(values: Block, labels: RowLabels) -> Centred:
    n_rows = values.shape[0]
    group = np.zeros(n_rows, np.int64) if labels.group is None else labels.group
    groups, firsts, member, count = np.unique_all(group)
    # Indicators, then time about its group means. The columns are orthogonal, so each
    # coefficient is one dot product.
    n_groups = len(groups)
    design = np.zeros((n_groups + (labels.time is not None), n_rows))
    design[member, np.arange(n_rows)] = 1
    norms = count.astype(float)
    if labels.time is not None:
        time = labels.time - labels.time[firsts][member]
        time_offset = np.bincount(member, time) / count
        time -= time_offset[member]
        time_squares = float(time @ time)
        design[-1] = time / (np.sqrt(time_squares) or 1)
        norms = np.append(norms, 1)

    xp = namespace(values)
    first, regressors = take(values, firsts, axis=0), like(design, values)
    if n_groups > _FEW_GROUPS and xp is np:
        regressors = scipy.sparse.csc_array(regressors)
    residuals = empty_slab(values.shape, values.dtype) if xp is np else xp.empty_like(values)
    products = 0
    pieces = cache_pieces(values, shortest=4 * n_groups)
    for rows in pieces:
        piece = values[rows, :] - take(first, member[rows], axis=0)
        residuals[rows, :], products = piece, products + regressors[:, rows] @ piece
    coefficients = products / like(norms[:, None], values)
    for rows in pieces:
        residuals[rows, :] -= regressors[:, rows].T @ coefficients

    fitted = to_host(coefficients).astype(np.float64)
    trend = None
    if labels.time is not None:
        slope = fitted[-1] / (np.sqrt(time_squares) or 1)
        trend = Trend(labels.time[firsts], time_offset, time_squares, slope)
    origin = to_host(first).astype(np.float64)
    return Centred(residuals, groups, count, origin, fitted[:n_groups], trend)


def refuse_infinity(values: Block, first_feature: int) -> None:
    xp = namespace(values)
    too_large = to_host(xp.any(xp.abs(as_float(values, "float64")) > FLOAT64_LARGEST, axis=0))
    if too_large.any():
        raise InfinityFound(first_feature + int(too_large.argmax()))


def _is_in_range(centred: Centred) -> bool:
    """Whether the residuals are finite, and their precision can square them."""
    size = np.abs(centred.offset)
    if centred.residuals.dtype == namespace(centred.residuals).float64:
        return bool(size.max() < FLOAT64_LARGEST and np.abs(centred.origin).max() < FLOAT64_LARGEST)
    smallest, largest = _FLOAT32_RANGE
    return bool(size.max() < largest and size.min(where=size > 0, initial=1) > smallest)


def _cover(values: Block) -> Coverage:
    xp = namespace(values)
    absent = xp.isnan(values)
    n_rows = values.shape[0]
    if bool(xp.all(absent == absent[:1, :])):  # A fixed mask, such as land, needs no counting.
        seen = ~to_host(absent[0, :])
        return Coverage(seen * n_rows, n_rows * bool(seen.any()), np.array([seen.sum()]))
    present = n_rows - to_host(xp.count_nonzero(absent, axis=0))
    per_row = values.shape[1] - to_host(xp.count_nonzero(absent, axis=1))
    return Coverage(present, int(np.count_nonzero(per_row)), per_row)
