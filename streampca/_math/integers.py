"""Short integers multiply without rounding, so they can be centred after their product."""

from typing import Any

import numpy as np

from streampca._math.arrays import Floats
from streampca._math.slab import Slab

_MOST_ROWS = 1 << 18  # Sums of products of 16-bit numbers stay exact in float64.


def is_short_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iub" and dtype.itemsize <= 2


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
