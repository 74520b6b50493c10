"""Finish a regression: slopes, and how far chance could explain them.

Under the null a feature's correlation with the index is like those with its surrogates. Their mean
square is 1/(ν + 1) for ν degrees of freedom, which gives Student's test its ν.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from streampca._math.arrays import Floats, Ints, Mask, divide, spans
from streampca._math.baseline import Baseline
from streampca._math.features import Features
from streampca._math.index_products import EACH_SERIES, Gaps, Products, Series, Subset
from streampca._math.partial_sums import PartialSums
from streampca._math.residuals import BaselineFit, indicators
from streampca._math.scale import Scale
from streampca._math.slab import Samples
from streampca._math.surrogates import N_SURROGATES

RESULTS = ("slope", "correlation", "standard_error", "p_value")
FEWEST_SPARE_SAMPLES = 8  # Beyond the terms of the baseline and the slope.
EXPLAINED = 1e-20  # A series with no more than this share of its squares left is only rounding.
_SURROGATE_VALUES = 1 << 24  # In a longer record, a few surrogates show the length of them all.


class Terms(NamedTuple):
    """The baseline, at each row of the matrix."""

    samples: Samples
    is_centred: bool
    in_base: Mask | None  # With a base period, the regression itself fits only a mean.

    @property
    def has_base(self) -> bool:
        return self.in_base is not None

    def lacks_base(self, is_present: Mask) -> Mask:
        """Which of b features have values in some group, but not within the base period."""
        if self.in_base is None:
            return np.zeros(is_present.shape[1], bool)
        groups = indicators(self.samples.group, len(is_present), self.samples.n_groups)
        has_none = groups @ (is_present & self.in_base[:, None]) == 0
        return (has_none & (groups @ self.in_base > 0)[:, None] & (groups @ is_present > 0)).any(0)

    def fit(self, weight: Floats) -> BaselineFit:
        samples = Samples() if self.has_base else self.samples
        return BaselineFit(samples if self.is_centred else None, weight)


class _Index(NamedTuple):
    """One series less its baseline, on the samples of each of b features."""

    squares: Floats  # (b,)
    with_surrogates: Floats  # (N_SURROGATES, b) its products
    spare: Ints  # (b,) samples beyond the terms that are fitted


class _Spread(NamedTuple):
    """The sum of the squares of all surrogates, over that of their series."""

    whole: float
    across: float  # Without their part along the series.


def finished(
    totals: PartialSums,
    number: int,
    subset: Subset,
    scale: Scale,
    terms: Terms,
    is_used: Mask,
    panel_values: int,
) -> Floats:
    """Return (RESULTS, series, n) for the subset of this number. `is_used` marks the samples that
    have any value.
    """
    features, weight = scale.features, (subset.weight * is_used)[:, None]
    found = np.full((len(RESULTS), len(subset.series), len(features.squares)), np.nan)
    if not weight.any():
        return found
    is_seen, is_complete = features.baseline.seen, features.counts.present >= is_used.sum()
    if parts := [part for _, part in totals.parts(f"features {number}")]:
        features = Features.of(parts, features.counts, terms.samples.n_groups, scale.request.base)
    fit = terms.fit(weight)
    whole = list(_indexes(subset, fit))
    spreads = [_spread(*each, fit, panel_values) for each in zip(subset.series, whole)]
    design = _design_products(subset, terms.samples, is_used, features.baseline.origin)
    gaps = {span.start: part.slabs for span, part in totals.parts("gaps")}

    for span, products in totals.parts(f"products {number}"):
        for is_whole, height in ((True, subset.width), (False, max(subset.width, len(weight)))):
            chosen = np.flatnonzero(is_seen[span] & (is_complete[span] == is_whole))
            for columns in _panels(chosen, panel_values // height):
                numbers = span.start + columns
                baseline = _about(features.baseline.take(numbers), products.origin[columns])
                if is_whole:
                    fitted, indexes = design @ np.vstack([baseline.mean, baseline.slope]), whole
                else:
                    is_present = _presence(gaps[span.start], columns, len(weight))
                    is_present &= ~terms.lacks_base(is_present)
                    values = np.nan_to_num(baseline.at(terms.samples, weight)) * is_present
                    fitted = _times(subset, values)
                    indexes = list(_indexes(subset, terms.fit(weight * is_present)))
                sums, squares = products.sums[:, columns] - fitted, features.squares[numbers]
                if terms.has_base:
                    sums, squares = _centred(sums, squares, products, columns)
                for i, each in enumerate(sums[1:].reshape(len(whole), EACH_SERIES, -1)):
                    found[:, i, numbers] = _tested(each, squares, indexes[i], spreads[i])
    return found


def false_discovery_rates(p_values: Floats) -> Floats:
    """Return the q-value of each of these tests (Benjamini and Hochberg, 1995)."""
    order, found = np.argsort(p_values)[::-1], np.empty(len(p_values))
    ranks = np.arange(len(order), 0, -1)
    found[order] = np.minimum.accumulate(p_values[order] * len(order) / ranks)
    return found


def _tested(sums: Floats, squares: Floats, index: _Index, spread: _Spread) -> Floats:
    """`sums` are the products of b features' anomalies with a series and then its surrogates."""
    sums = sums * (squares > 0)
    slope = divide(sums[0], index.squares)
    correlation = divide(sums[0], np.sqrt(index.squares) * np.sqrt(squares)).clip(-1, 1)
    unexplained = 1 - correlation**2

    by_chance = divide(sums[1:], np.sqrt(spread.whole * index.squares) * np.sqrt(squares))
    freedom = divide(1, (by_chance**2).sum(axis=0)) - 1
    # The surrogates are few, so their spread has a sampling error of its own.
    tails = np.minimum(np.minimum(freedom, index.spare), N_SURROGATES).clip(1)
    share = divide(tails * unexplained, tails * unexplained + freedom.clip(1) * correlation**2)
    p_value = np.where(squares > 0, scipy.special.betainc(tails / 2, 0.5, share), 1)

    # The error of a slope comes from the residuals alone, whose spectrum may be another.
    residual = divide(sums[1:] - slope * index.with_surrogates, index.squares)
    error = np.sqrt(divide((residual**2).sum(axis=0), spread.across))

    is_told = (index.spare >= FEWEST_SPARE_SAMPLES) & ((freedom >= 1) | (squares == 0))
    tests = np.where(is_told, [error, p_value], np.nan)
    return np.where(index.squares > 0, [slope, correlation, *tests], np.nan)


def _indexes(subset: Subset, fit: BaselineFit) -> Iterator[_Index]:
    is_present = fit.weight > 0
    spare = is_present.sum(axis=0) - fit.rank - 1
    for series in subset.series:
        left = fit.remove(series.values[:, None]) * is_present
        squares = fit.squares(left)
        squares[squares <= EXPLAINED * fit.squares(series.values[:, None])] = 0
        yield _Index(squares, _times(subset._replace(series=[series]), left)[2:], spare)


def _spread(series: Series, index: _Index, fit: BaselineFit, panel_values: int) -> _Spread:
    m, squares = len(series.values), float(index.squares[0]) or np.inf
    count, total = min(max(_SURROGATE_VALUES // m, 8), N_SURROGATES), 0.0
    for numbers in spans(count, max(panel_values // m, 1)):
        total += fit.squares(fit.remove(series.surrogates.at(slice(None), numbers))).sum()
    whole = total / squares * N_SURROGATES / count
    return _Spread(whole, max(whole - float(((index.with_surrogates / squares) ** 2).sum()), 0))


def _times(subset: Subset, values: Floats) -> Floats:
    """Return the (width, b) products of the operand with (m, b) values."""
    total = np.zeros((subset.width, values.shape[1]))
    for rows, operand in subset.operands(slice(0, len(values))):
        total += operand.T @ values[rows]
    return total


def _design_products(subset: Subset, samples: Samples, is_used: Mask, origin: Floats) -> Floats:
    """Return the (width, g + p) products of the operand with the groups and the covariates."""
    g = samples.n_groups
    total = np.zeros((subset.width, g + samples.n_covariates))
    for rows, operand in subset.operands(slice(0, len(is_used))):
        operand *= is_used[rows, None]
        part = samples.take(rows)
        total[:, :g] += (indicators(part.group, len(operand), g) @ operand).T
        if part.covariates is not None:
            total[:, g:] += operand.T @ (part.covariates - origin)
    return total


def _about(baseline: Baseline, origin: Floats) -> Baseline:
    low = 0 if baseline.low is None else baseline.low
    return Baseline((baseline.mean - origin) + low, baseline.slope, baseline.origin)


def _centred(
    sums: Floats, squares: Floats, products: Products, columns: Ints
) -> tuple[Floats, Floats]:
    """Take the anomalies' own mean out of their products and their squares."""
    totals = products.totals if products.totals.shape[1] == 1 else products.totals[:, columns]
    mean = divide(sums[0], totals[0])
    return sums - totals * mean, (squares - sums[0] * mean).clip(0)


def _presence(gaps: Sequence[Gaps], columns: Ints, n_rows: int) -> Mask:
    is_present = np.ones((n_rows, len(columns)), bool)
    for each in gaps:
        is_present[each.rows] = each.presence(columns)
    return is_present


def _panels(columns: Ints, most: int) -> list[Ints]:
    return [columns[panel] for panel in spans(len(columns), max(most, 1))]
