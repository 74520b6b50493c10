"""Find what a slab lacks, and remove its own baseline before any product is taken."""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse

from streampca._math.arrays import (
    Array,
    Floats,
    Ints,
    as_float,
    cached_rows,
    column_sums,
    divide,
    empty_like,
    like,
    minus_row,
    namespace,
    spans,
    take,
    to_host,
)
from streampca._math.counts import Counts
from streampca._math.faults import InfinityFound
from streampca._math.fills import SMALLEST_FILL, refuse_fill
from streampca._math.regression import Means, Regression
from streampca._math.slab import Samples, Slab

LARGEST_VALUE = 1e140  # float64 can square and sum values up to this.
_LARGEST_UNSCANNED = 1e-9 * SMALLEST_FILL  # A mean. One fill among a slab's values exceeds it.
_FEW_GROUPS = 40  # With more, their indicators are quicker to multiply as a sparse matrix.


class Centred(NamedTuple):
    """A slab's complete samples, over the features that it has seen."""

    counts: Counts
    per_row: Ints  # (rows,) values in each sample of the slab, or (1,) if all have as many
    regression: Regression
    residuals: Array  # Times √weight. A new array, which the caller may modify.


def centre(slab: Slab) -> Centred:
    """NaN, infinity and fill values show in the means, so a clean slab is never scanned."""
    if centred := slab.kernel.centred(slab):
        return centred
    values = slab.values()
    xp = namespace(values)
    n_rows, n_columns = values.shape
    if not bool(xp.any(xp.isnan(values[0, :]))):
        regression, residuals = _regress(values, slab)
        if _is_finite(regression):
            if not is_ordinary(regression):
                refuse_fill(values, slab.columns.start)
            full = Counts.full(n_rows, n_columns).weighing(slab.samples.weight)
            return Centred(full, np.array([n_columns]), regression, residuals)
        del residuals  # The next try reuses its memory.

    counts, per_row = _count(values)
    if counts.has_gaps:
        _refuse_huge(values, slab.columns.start)
    is_complete = slab.drops_features or per_row == counts.seen.sum()
    complete = np.broadcast_to(is_complete & (per_row > 0), n_rows)
    counts = counts.without_gappy_features() if slab.drops_features else counts
    part = take(take(values, complete, axis=0), counts.seen, axis=1)
    slab = slab._replace(samples=slab.samples.take(complete))
    counts = counts.weighing(slab.samples.weight)
    if 0 in part.shape:
        empty = Regression.empty(slab.samples.n_covariates, part.shape[1])
        return Centred(counts, per_row, empty, as_float(part, slab.precision))
    regression, residuals = _regress(part, slab)
    if not is_ordinary(regression):
        _refuse_huge(values, slab.columns.start)
    if not _is_finite(regression):
        del residuals
        regression, residuals = _regress(as_float(part, "float64"), slab)
    return Centred(counts, per_row, regression, residuals)


def mean_only(n_rows: int, origin: Floats, offset: Floats) -> Regression:
    """Return the regression of like samples, whose mean is the (1, n) origin plus offset."""
    means = Means(np.full((1, 1), float(n_rows)), origin, offset, *np.zeros((2, 0, 1, 1)))
    return Regression(np.array([0]), means, np.zeros((0, 0, 1)), np.zeros((0, origin.shape[1])))


def design_regression(samples: Samples, shape: tuple[int, ...]) -> Regression:
    """Return what the samples on a grid would give for any feature, before one is read."""
    total = Regression.empty(samples.n_covariates, 1)
    for rows in spans(shape[0], max((1 << 16) // max(math.prod(shape[1:]), 1), 1)):
        part = samples.within(shape, [(rows,)])
        zeros = np.zeros(((rows.stop - rows.start) * math.prod(shape[1:]), 1))
        total = total.merge(_regress_on_design(zeros, Slab(zeros, samples=part))[0])[0]
    return total


def _regress(values: Array, slab: Slab) -> tuple[Regression, Array]:
    """Fit and remove the baseline of values that have no gaps.

    A row of the data is subtracted first. That is exact for nearby numbers, so a large
    offset costs no digits, and a constant feature becomes exactly zero.
    """
    if not slab.samples.are_alike:
        return _regress_on_design(values, slab)
    n_rows, first = values.shape[0], values[:1, :]
    residuals = minus_row(values, first, slab.empty)
    offset = column_sums(residuals) / n_rows
    residuals = minus_row(residuals, namespace(values).astype(offset, values.dtype), None)
    return mean_only(n_rows, to_host(first).astype(float), to_host(offset)), residuals


def _regress_on_design(values: Array, slab: Slab) -> tuple[Regression, Array]:
    n_rows, (group, covariates, weight) = values.shape[0], slab.samples[:3]
    groups, firsts, member, _ = np.unique_all(np.zeros(n_rows, int) if group is None else group)
    covariates = np.zeros((0, n_rows)) if covariates is None else covariates.T
    sizes = np.bincount(member, weight).astype(float)
    weights = np.ones(n_rows) if weight is None else weight

    # The design is the groups' indicators, then an orthonormal basis of the covariates about
    # their group means. So each coefficient is one dot product.
    origins = covariates[:, firsts]
    covariates = covariates - origins[:, member]
    offsets = np.reshape(
        [np.bincount(member, weights * c) / sizes for c in covariates], origins.shape
    )
    covariates -= offsets[:, member]
    basis = _orthonormal(covariates, weights)
    design = _design(member, basis, values)
    weighted = design if weight is None else design * like(weight, values)

    first, residuals = take(values, firsts, axis=0), empty_like(values, slab.empty)
    products, parts = 0, cached_rows(values, fewest=4 * len(groups))
    for rows in parts:
        own = first if len(groups) == 1 else take(first, member[rows], axis=0)
        if isinstance(values, np.ndarray):
            np.subtract(values[rows], own, out=residuals[rows])
        else:
            residuals[rows, :] = values[rows, :] - own
        products = products + weighted[:, rows] @ residuals[rows, :]
    coefficients = products / like(np.append(sizes, np.ones(len(basis)))[:, None], values)
    for rows in parts:
        residuals[rows, :] -= design[:, rows].T @ coefficients
        if weight is not None:
            residuals[rows, :] *= like(np.sqrt(weight[rows, None]), values)

    offset, cross = np.split(to_host(coefficients).astype(float), [len(groups)])
    origin = to_host(first).astype(float)
    means = Means(sizes[:, None], origin, offset, origins[..., None], offsets[..., None])
    in_basis = (covariates * weights) @ basis.T
    return Regression.of(groups, means, in_basis[..., None], cross)[0], residuals


def _orthonormal(covariates: Floats, weights: Floats) -> Floats:
    """Return a basis of the rows. In a short slab, some may be constant or collinear."""
    root = np.sqrt(weights)
    rows = divide(covariates * root, np.linalg.norm(covariates * root, axis=1, keepdims=True))
    _, singular, basis = np.linalg.svd(rows, full_matrices=False)
    return basis[singular > 1e-9] / root


def _design(member: Ints, basis: Floats, values: Array) -> Array:
    n_groups, n_rows = int(member.max()) + 1, len(member)
    if n_groups > _FEW_GROUPS and isinstance(values, np.ndarray):
        indicators = scipy.sparse.csc_array((np.ones(n_rows), member, np.arange(n_rows + 1)))
        return scipy.sparse.vstack([indicators, scipy.sparse.csc_array(basis)], "csc", values.dtype)
    return like(np.vstack([np.arange(n_groups)[:, None] == member, basis]), values)


def refuse_infinity(values: Array, first_feature: int) -> None:
    xp = namespace(values)
    too_large = to_host(xp.any(xp.abs(as_float(values, "float64")) > LARGEST_VALUE, axis=0))
    if too_large.any():
        raise InfinityFound(first_feature + int(too_large.argmax()))


def _refuse_huge(values: Array, first_feature: int) -> None:
    xp = namespace(values)
    if bool(xp.any(xp.abs(values) >= SMALLEST_FILL)):
        refuse_infinity(values, first_feature)
        refuse_fill(values, first_feature)


def is_ordinary(regression: Regression) -> bool:
    """Whether the means show that the values hold no NaN, infinity or fill value."""
    return _is_below(regression, _LARGEST_UNSCANNED)


def _is_finite(regression: Regression) -> bool:
    return _is_below(regression, LARGEST_VALUE)


def _is_below(regression: Regression, limit: float) -> bool:
    fitted = (regression.means.origin, regression.means.offset, regression.cross)
    return all(abs(values).max(initial=0) < limit for values in fitted)


def _count(values: Array) -> tuple[Counts, Ints]:
    xp = namespace(values)
    absent = xp.isnan(values)
    n_rows = values.shape[0]
    if bool(xp.all(absent == absent[:1, :])):  # A fixed mask, such as land, needs no counting.
        seen = ~to_host(absent[0, :])
        n_rows *= bool(seen.any())
        return Counts(seen * n_rows, n_rows, n_rows), np.array([seen.sum()])
    present = n_rows - to_host(xp.count_nonzero(absent, axis=0))
    per_row = values.shape[1] - to_host(xp.count_nonzero(absent, axis=1))
    n_complete = int(np.count_nonzero(per_row == np.count_nonzero(present)))
    return Counts(present, int(np.count_nonzero(per_row)), n_complete), per_row
