"""What each chunk of features adds to a sample, so that it can be scored despite its gaps.

A sample's sums are one row: its scores with the gaps at zero, six totals, and a record of its
gaps. That is the triangle of UᵀU (see `least_squares`), or a bit for each feature if that is less.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from streampca._errors import PlanError
from streampca._math import least_squares
from streampca._math.arrays import Array, Floats, Ints, namespace, spans, to_host
from streampca._math.least_squares import PANEL_VALUES, Equations
from streampca._math.slab import Slab

# The totals. The last three are over the gaps: of the features that vary, of their variances about
# the modes, and of their leverages.
_N_TOTALS = 6
N_VALUES, N_GAPS, SQUARES, LOST_VARYING, LOST_VARIANCE, LOST_LEVERAGE = range(_N_TOTALS)
# The columns of an operand, after its first k. The variance and the leverage follow.
_NUMBER, _FACTOR, _SEEN, _VARIES = range(-6, -2)
_BITS = 32  # In one float64, which adds them exactly.


def operand(to_scores: Floats, seen: Array, factor: Floats, residual_variance: Any = 0) -> Floats:
    """Return the (n, k + 6) matrix for `GapSums.of`, from the (n, k) one that gives scores."""
    factor = np.nan_to_num(factor)
    leverage = np.vecdot(to_scores, to_scores) / np.where(factor > 0, factor, 1) ** 2
    varies = leverage + residual_variance > 0
    columns = (np.arange(len(seen)), factor, seen, varies, residual_variance, leverage)
    return np.column_stack([to_scores, *np.broadcast_arrays(*columns)])


class GapSums(NamedTuple):
    """How the rows of sums are laid out."""

    k: int
    record: str | None  # "triangle" or "bits"; None if gaps are only counted.
    record_width: int = 0
    has_squares: bool = False
    refusal: str = ""  # What to say of a gap, if there is no room to record it.

    @classmethod
    def with_triangles(cls, k: int) -> "GapSums":
        return cls(k, "triangle", least_squares.triangle_width(k))

    @classmethod
    def shortest(cls, k: int, n: int) -> "GapSums":
        bits = cls(k, "bits", -(-n // _BITS))
        return min(cls.with_triangles(k), bits, key=lambda each: each.width)

    @property
    def width(self) -> int:
        return self.k + _N_TOTALS + self.record_width

    def of(self, anomalies: Slab, matrix: Array) -> Array:
        """Return the (rows, width) sums of a slab, in which gaps are NaN."""
        xp, k, stored = namespace(matrix), self.k, anomalies.stored
        sums = xp.zeros((stored.shape[0], self.width), dtype=matrix.dtype)
        plain, totals, record = self.parts(sums)
        totals[:, N_VALUES] = matrix[:, _SEEN].sum()
        is_sparse = scipy.sparse.issparse(stored)
        if xp.isnan(stored.data if is_sparse else stored).any():
            values = anomalies.values()
            is_gap = xp.isnan(values)
            anomalies = anomalies.holding(xp.where(is_gap, 0.0, values))
            rows = xp.nonzero(is_gap.any(axis=1))[0]
            is_gap = is_gap[rows]
            lost = is_gap.astype(matrix.dtype) @ matrix[:, k:]
            totals[rows, N_GAPS] = lost[:, _SEEN]
            totals[rows, LOST_VARYING:] = lost[:, _VARIES:]
            totals[:, N_VALUES] -= totals[:, N_GAPS]
            if self.refusal:
                raise PlanError(self.refusal)
            if self.record == "triangle":
                record[rows] = least_squares.triangles(is_gap, _components(matrix, k))
            elif self.record == "bits":
                first, skipped = divmod(int(matrix[0, _NUMBER]), _BITS)
                words = _packed(to_host(is_gap), skipped)
                record[rows, first : first + words.shape[1]] = xp.asarray(words)
        plain[...] = anomalies.times(matrix)[:, :k]
        if self.has_squares:
            totals[:, SQUARES] = anomalies.values() ** 2 @ matrix[:, _FACTOR] ** 2
        return sums

    def parts(self, sums: Array) -> tuple[Array, Array, Array]:
        """Return views of the plain scores, the totals and the record."""
        start = self.k + _N_TOTALS
        return sums[:, : self.k], sums[:, self.k : start], sums[:, start:]

    def equations(self, sums: Floats, vectors: Floats | None) -> Iterator[tuple[Ints, Equations]]:
        """Yield those of the samples that have both values and gaps. Bits need the components."""
        plain, totals, record = self.parts(sums)
        gappy = np.flatnonzero((totals[:, N_GAPS] > 0) & (totals[:, N_VALUES] > 0))
        if self.record is None:
            return
        for span in spans(len(gappy), max(PANEL_VALUES // self.width, 1)):
            rows = gappy[span]
            if self.record == "triangle":
                found = least_squares.from_triangles(plain[rows], record[rows])
            else:
                assert vectors is not None
                is_gap = np.unpackbits(record[rows].astype(np.uint32).view(np.uint8), axis=1)
                found = least_squares.from_gaps(plain[rows], is_gap.view(bool), vectors)
            yield from ((rows[some], equations) for some, equations in found)


def _components(matrix: Array, k: int) -> Array:
    factor = matrix[:, _FACTOR, None]
    return matrix[:, :k] / namespace(matrix).where(factor > 0, factor, 1.0)


def _packed(is_gap: Array, skipped: int) -> Floats:
    """Return words of bits, in which the first feature has bit number `skipped`."""
    padding = (skipped, -(skipped + is_gap.shape[1]) % _BITS)
    bits = np.packbits(np.pad(is_gap, [(0, 0), padding]), axis=1)
    return np.ascontiguousarray(bits).view(np.uint32).astype(float)
