"""The kernel for short integers. They multiply without rounding, so can be centred afterwards."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampca._math import probes
from streampca._math.arrays import Array, Floats, Ints, divide, spans
from streampca._math.centring import Centred, mean_only
from streampca._math.counts import Counts
from streampca._math.features import FeatureMoments
from streampca._math.moments import Moments
from streampca._math.scatter import Scatter
from streampca._math.slab import Kernel, Slab

_MOST_ROWS = 1 << 18  # Sums of products of 16-bit numbers stay exact in float64.
_CACHED_VALUES = 1 << 16


class IntegerKernel(Kernel):
    """Slabs keep their stored codes, in which `fill` marks a gap."""

    def __init__(self, fill: int | None = None) -> None:
        self.fill = fill
        self.name = "integer" if fill is None else f"integer (gaps are {fill})"

    def values(self, slab: Slab) -> Array:
        values = super().values(slab)
        if self.fill is not None and slab.stored.dtype.kind != "f":
            values[slab.stored == self.fill] = np.nan
        return values

    def column_moments(self, slab: Slab) -> tuple[FeatureMoments, Centred] | None:
        if not _is_plain(slab) or slab.drops_features:
            return None
        codes, (n_rows, n_columns) = slab.stored, slab.stored.shape
        sums, squares = np.zeros((2, n_columns))
        present, per_row = np.full(n_columns, n_rows), np.full(n_rows, n_columns)
        for rows, columns in _panels(codes):
            values = codes[rows, columns].astype(float)
            if gaps := self._gaps(codes[rows, columns]):
                values[gaps] = 0
                per_row[rows] -= np.bincount(gaps[0], minlength=values.shape[0])
                present[columns] -= np.bincount(gaps[1], minlength=values.shape[1])
            sums[columns] += np.ones(len(values)) @ values
            squares[columns] += np.einsum("ij,ij->j", values, values)
        origin, rest = _about_an_integer(sums, present)
        squares -= origin * (sums + rest)
        squares -= divide(rest**2, present)
        is_complete = (per_row > 0) & (per_row == np.count_nonzero(present))
        counts = Counts(present, int(np.count_nonzero(per_row)), int(is_complete.sum()))
        regression = mean_only(counts.n_rows, origin[None], divide(rest, present)[None])
        if counts.has_gaps:  # Each feature then has its own samples.
            regression = regression.for_each_feature(counts.seen)
            regression.means.weight[0] = present
        per_row = per_row[:1] if (per_row == per_row[0]).all() else per_row
        centred = Centred(counts, per_row, regression, None)
        return FeatureMoments(present, regression, squares), centred

    def moments(self, slab: Slab, needs_probes: probes.Need) -> Moments | None:
        codes, (n_rows, n_columns) = slab.stored, slab.stored.shape
        is_tall = n_rows >= 4 * n_columns  # Otherwise the n × n steps below cost more.
        if not (_is_plain(slab) and is_tall) or self._gaps(codes):
            return None
        values = codes.astype(float)
        products, sums = np.dot(values.T, values), np.dot(np.ones(n_rows), values)
        origin, rest = _about_an_integer(sums, n_rows)
        products -= np.outer(origin, sums) + np.outer(rest, origin)
        products -= np.outer(rest, rest) / n_rows
        scatter, offset = Scatter(products), rest / n_rows
        if needs_probes(products, n_rows):
            scatter = Scatter(products, probes.of(values - origin - offset))
        regression = mean_only(n_rows, origin[None], offset[None])
        return Moments(Counts.full(n_rows, n_columns), regression, scatter)

    def anomalies(self, slab: Slab, moments: FeatureMoments) -> Array | None:
        if not _is_plain(slab) or slab.drops_features:
            return None
        codes, means, dtype = slab.stored, moments.regression.means, np.dtype(slab.precision)
        mean = (means.origin[0] + means.offset[0]).astype(dtype)
        if _is_by_columns(codes):
            anomalies = slab.empty(codes.shape[::-1], dtype).T
        else:
            anomalies = slab.empty(codes.shape, dtype)
        for rows, columns in _panels(codes):
            part = anomalies[rows, columns]
            part[...] = codes[rows, columns]
            part -= mean[columns]
            if gaps := self._gaps(codes[rows, columns]):
                part[gaps] = 0
        return anomalies

    def _gaps(self, codes: NDArray[Any]) -> tuple[Ints, Ints] | None:
        """Return the rows and the columns of any."""
        if self.fill is None:
            return None
        along_memory = codes.T if _is_by_columns(codes) else codes
        if len(places := np.flatnonzero(along_memory == self.fill)) == 0:
            return None
        slow, fast = np.divmod(places, along_memory.shape[1])
        return (slow, fast) if along_memory is codes else (fast, slow)


def _is_plain(slab: Slab) -> bool:
    """A step may have made floats of the codes."""
    codes = slab.stored
    are_codes = isinstance(codes, np.ndarray) and codes.dtype.kind != "f" and codes.itemsize <= 2
    return are_codes and slab.samples.are_alike and 0 < len(codes) <= _MOST_ROWS


def _about_an_integer(sums: Floats, count: Any) -> tuple[Floats, Floats]:
    """Return the integer nearest to each mean, and the sums about it.

    From there the mean is at most a deviation away, so taking it out loses at most one bit.
    """
    origin = np.rint(divide(sums, count))
    return origin, sums - count * origin


def _is_by_columns(codes: NDArray[Any]) -> bool:
    return abs(codes.strides[0]) < abs(codes.strides[1])


def _panels(codes: NDArray[Any]) -> Iterator[tuple[slice, slice]]:
    """Cut a block along its memory, so that several sweeps of each part stay in the cache."""
    n_rows, n_columns = codes.shape
    if _is_by_columns(codes):
        return ((slice(None), x) for x in spans(n_columns, max(_CACHED_VALUES // n_rows, 1)))
    return ((x, slice(None)) for x in spans(n_rows, max(_CACHED_VALUES // max(n_columns, 1), 8)))
