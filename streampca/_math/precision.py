"""Check a slab's float32 arithmetic, and do it again in float64 where that falls short."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from streampca._debugging import log
from streampca._math.arrays import Array, Floats, as_float, namespace, take, to_host
from streampca._math.centring import Centred
from streampca._math.faults import IntegersRounded
from streampca._math.regression import Regression
from streampca._math.slab import Slab

Result = TypeVar("Result")

FARTHEST = 8  # Deviations from zero, past which rounding values to float32 costs 1e-6.
_SQUARES_RANGE = (1e-24, 1e30)  # Beyond this, float32 products underflow or overflow.
_SUM_ERROR = 7e-7
_CHECKED_COLUMNS = 32
_LARGEST_SHARE = 0.9  # Of one sample in the largest sum of squares. Later products would suffer.
_LARGEST_RATIO = 1e8  # Of two sums of squares, before the rounding of one nears the other.
_LARGEST_TREND = 1e3  # Its sum of squares over that of the residuals.


def precisely(of_slab: Callable[[Slab], Result | None], slabs: Iterable[Slab]) -> Iterator[Result]:
    """Map a function that returns None where float32 has failed it."""
    failures = 0
    for slab in slabs:
        result = of_slab(slab) if failures < 2 else None  # Twice running is no accident.
        failures = failures + 1 if result is None else 0
        if result is None:
            log.debug(
                "The slab at row %d, column %d needs float64.", slab.rows.start, slab.columns.start
            )
            result = of_slab(slab.in_float64())
        assert result is not None
        del slab  # Its chunks are freed before the next are read.
        yield result


def is_single(block: Array) -> bool:
    return bool(block.dtype == namespace(block).float32)


def is_in_range(squares: Floats) -> bool:
    """Whether float32 can multiply columns with these sums of squares."""
    smallest, largest = _SQUARES_RANGE
    return bool(squares.max() < largest and squares.min(where=squares > 0, initial=1) > smallest)


def is_precise(centred: Centred, squares: Floats) -> bool:
    """Whether float32 residuals, and the sums of their squares, have kept their digits."""
    residuals = centred.residuals
    if 0 in residuals.shape:
        return True
    trend = centred.regression.trend_squares()
    if not is_in_range(squares) or (trend > _LARGEST_TREND * squares).any():
        return False
    is_zero = squares == 0  # The column is constant, or its squares have underflowed.
    if is_zero.any() and bool(namespace(residuals).any(take(residuals, is_zero, axis=1) != 0)):
        return False
    return sums_agree(residuals, squares, _LARGEST_SHARE if residuals.shape[0] > 16 else 2)


def has_large_copies(scatter: Array) -> bool:
    """Whether a feature is repeated that is so large that its rounding would hide the others."""
    squares = to_host(namespace(scatter).linalg.diagonal(scatter))
    large = np.flatnonzero(
        squares > _LARGEST_RATIO * squares.min(where=squares > 0, initial=np.inf).astype(float)
    )
    if len(large) < 2:
        return False
    norms = np.sqrt(squares[large])
    cosines = abs(to_host(take(take(scatter, large, 0), large, 1))) / norms / norms[:, None]
    return bool(np.count_nonzero(cosines > 1 - 1e-5) > len(large))


def has_repeats(block: Array, squares: Floats) -> bool:
    """Whether values recur, so that their products' rounding adds up and blurs a null mode."""
    if 0 in block.shape:
        return False
    values = to_host(block[:1024, int(np.argmax(squares))])
    return 4 * len(np.unique(values)) < len(values)


def refuse_rounded_integers(
    mean: Floats, squares: Floats, trend: Floats, weight: float, is_integer: Any, first: int = 0
) -> None:
    """Refuse features that float64 has rounded by more than their variation allows."""
    largest = np.abs(np.nan_to_num(mean)).max(axis=0, initial=0) + np.sqrt(squares + trend)
    is_coarse = np.spacing(largest) > 1e-10 * np.sqrt(squares / weight)
    # Nor could a variation in the last few digits be told from none at all.
    is_lost = (largest >= 2**45) & (squares == 0)
    if (is_rounded := is_integer & (is_lost | ((largest >= 2**53) & is_coarse))).any():
        raise IntegersRounded(first + int(is_rounded.argmax()))


def are_far(regression: Regression, squares: Floats) -> bool:
    """Whether any feature is too far from zero for its values to be made in float32."""
    return bool((regression.baseline_squares() > FARTHEST**2 * squares).any())


def sums_agree(block: Array, squares: Floats, largest_share: float = 2) -> bool:
    """Check the largest of the columns' sums of squares against float64.

    After an outlier, or among many equal values, every term of a float32 sum rounds the same way.
    """
    largest = int(np.argmax(squares))
    terms, xp = as_float(block[:, largest], "float64") ** 2, namespace(block)
    total = float(xp.sum(terms))
    has_outlier = float(xp.max(terms)) > largest_share * total
    if has_outlier or not abs(total - squares[largest]) <= _SUM_ERROR * total:
        return False
    some = to_host(terms[: min(terms.shape[0], 256)])
    if 4 * np.unique_counts(some).counts.max() <= len(some):
        return True
    # Where one value prevails, as zero does in counts, one column may have agreed by chance.
    others = np.argsort(squares)[-_CHECKED_COLUMNS:]
    totals = to_host(xp.sum(as_float(take(block, others, axis=1), "float64") ** 2, axis=0))
    return bool(abs(totals - squares[others]).max() <= _SUM_ERROR * total)
