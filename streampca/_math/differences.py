"""What a regression on some series needs of each feature, from one read: its products with them,
and the squares of its steps in time, which give its autocorrelation.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from streampca._math import products
from streampca._math.arrays import Floats, Mask, to_host
from streampca._math.slab import Slab
from streampca._math.totals import Totals


class Series(NamedTuple):
    """Rows are the matrix's own."""

    values: Floats  # (m, q), times the samples' weights
    design: Any  # (m, g + p) sparse: the groups' indicators, then the covariates
    follows: Mask  # (m,) whether a row comes one step after the row before it


class Products(NamedTuple):
    """Σ series · (x - origin). The origin is a sample, so an offset costs no digits."""

    origin: Floats  # (n,) NaN until a feature has a value
    totals: Floats  # (q,) of the series, over the samples with values
    sums: Floats  # (q, n)

    @classmethod
    def of(cls, series: Floats, values: Floats) -> "Products":
        has_values = ~np.isnan(values).all(axis=1)
        origin = values[has_values.argmax()].copy()
        return cls(
            origin, has_values @ series, series.T @ np.nan_to_num(values - origin, copy=False)
        )

    def merge(self, other: "Products") -> "Products":
        origin = np.where(np.isnan(self.origin), other.origin, self.origin)
        moved = np.outer(other.totals, np.nan_to_num(other.origin - origin))
        return Products(origin, self.totals + other.totals, self.sums + other.sums + moved)


class Steps(NamedTuple):
    """Sums over the steps within some spans of rows, and each span's ends, for joining them."""

    series: Series
    sums: Floats  # (1 + g + p, n): Σ Δx², then Σ Δdesign · Δx
    ends: tuple[tuple[int, int, Floats, Floats], ...]  # start, stop, first row, last row

    @classmethod
    def of(cls, series: Series, values: Floats, start: int) -> "Steps":
        ends = (start, start + len(values), values[0].copy(), values[-1].copy())
        return cls(series, _sums(series, values, start), (ends,))

    def merge(self, other: "Steps") -> "Steps":
        sums, [*ends] = self.sums + other.sums, sorted(self.ends + other.ends, key=lambda x: x[0])
        joined = ends[:1]
        for start, stop, first, last in ends[1:]:
            if joined[-1][1] == start:
                sums += _sums(self.series, np.stack([joined[-1][3], first]), start - 1)
                joined[-1] = (joined[-1][0], stop, joined[-1][2], last)
            else:
                joined.append((start, stop, first, last))
        return Steps(self.series, sums, tuple(joined))


def _sums(series: Series, values: Floats, start: int) -> Floats:
    later = slice(start + 1, start + len(values))
    steps = np.nan_to_num(np.diff(values, axis=0), copy=False)
    steps[~series.follows[later]] = 0
    design = series.design[later] - series.design[start : later.stop - 1]
    return np.vstack([np.einsum("ij,ij->j", steps, steps), design.T @ steps])


def moments_and_products(slabs: Iterable[Slab], *, series: Series, refuses_gaps: bool) -> Totals:
    more = Totals()

    def passing() -> Iterator[Slab]:
        for slab in slabs:
            values = to_host(slab.values())
            more.put("products", slab.columns, Products.of(series.values[slab.rows], values))
            more.put("steps", slab.columns, Steps.of(series, values, slab.rows.start))
            del values
            yield slab

    return products.feature_moments(passing(), refuses_gaps=refuses_gaps).merge(more)
