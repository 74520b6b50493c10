"""Short integers multiply without rounding, so they can be centred after their product. Long ones
may not fit in float64.
"""

from typing import Any

import numpy as np

from streampca._math.arrays import Floats
from streampca._math.faults import IntegersRounded
from streampca._math.slab import Slab

_MOST_ROWS = 1 << 18  # Sums of products of 16-bit numbers stay exact in float64.


def is_short_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iub" and dtype.itemsize <= 2


def refuse_rounded(
    mean: Floats, squares: Floats, trend: Floats, weight: float, is_integer: Any, first: int = 0
) -> None:
    """Refuse features that float64 has rounded by more than their variation allows."""
    largest = np.abs(np.nan_to_num(mean)).max(axis=0, initial=0) + np.sqrt(squares + trend)
    is_coarse = np.spacing(largest) > 1e-10 * np.sqrt(squares / weight)
    # Nor could a variation in the last few digits be told from none at all.
    is_lost = (largest >= 2**45) & (squares == 0)
    if (is_rounded := is_integer & (is_lost | ((largest >= 2**53) & is_coarse))).any():
        raise IntegersRounded(first + int(is_rounded.argmax()))


def mean_and_scatter(slab: Slab) -> tuple[Floats, Floats, Floats] | None:
    """Return the mean, as an origin and an offset, and the scatter; or None for other slabs."""
    block = slab.stored
    if not (
        isinstance(block, np.ndarray)
        and is_short_integer(block.dtype)
        and slab.samples.are_alike
        and slab.shift is None
    ):
        return None
    n_rows, n_columns = block.shape
    if not 4 * n_columns <= n_rows <= _MOST_ROWS:  # Otherwise the n × n steps below cost more.
        return None
    values = block.astype(float)
    products, sums = np.dot(values.T, values), np.dot(np.ones(n_rows), values)
    origin = np.rint(sums / n_rows)
    rest = sums - n_rows * origin
    products -= np.outer(origin, sums) + np.outer(rest, origin)
    # About the nearest integer the mean is at most the deviation, so this loses at most one bit.
    products -= np.outer(rest, rest) / n_rows
    return origin, rest / n_rows, products
