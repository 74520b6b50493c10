"""What a regression needs of each feature, from one read: its moments, its gaps, and its products
with each series of an index and with their surrogates.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streampca._math import products
from streampca._math.arrays import Floats, Ints, Mask, shifted, spans, to_host
from streampca._math.features import measure
from streampca._math.partial_sums import PartialSums
from streampca._math.slab import FITTED, Slab
from streampca._math.statistic import Arrays, stored_as
from streampca._math.surrogates import N_SURROGATES, Surrogates

EACH_SERIES = 1 + N_SURROGATES  # Columns of the operand.
OPERAND_VALUES = 1 << 17  # That are laid out at a time,
FEWEST_ROWS = 256  # though BLAS needs this many rows.


class Series(NamedTuple):
    values: Floats  # (m,) anomalies
    surrogates: Surrogates


class Subset(NamedTuple):
    """Some samples, and the series that are known at just those. Rows are the matrix's own."""

    weight: Floats  # (m,) zero for the other samples
    series: Sequence[Series]

    @property
    def width(self) -> int:
        return 1 + EACH_SERIES * len(self.series)

    def operands(self, rows: slice) -> Iterator[tuple[slice, Floats]]:
        """Yield runs of these rows, counted from the first, each with its weighted operand.

        Its columns are ones, and then each series followed by its surrogates.
        """
        for run in spans(rows.stop - rows.start, max(OPERAND_VALUES // self.width, FEWEST_ROWS)):
            part = shifted(run, rows.start)
            operand = np.ones((run.stop - run.start, self.width))
            for start, series in zip(range(1, self.width, EACH_SERIES), self.series):
                operand[:, start] = series.values[part]
                operand[:, start + 1 : start + EACH_SERIES] = series.surrogates.at(part)
            operand *= self.weight[part, None]
            yield run, operand


class Gaps(NamedTuple):
    """Where a slab has values. Masks along its features are packed into bits."""

    rows: slice
    in_row: Mask
    in_column: NDArray[np.uint8]
    scattered: NDArray[np.uint8] | None  # Of every value, unless those two say it all.

    @classmethod
    def of(cls, rows: slice, is_present: Mask) -> "Gaps":
        in_row, in_column = np.asarray(is_present.any(axis=1)), is_present.any(axis=0)
        is_plain = np.count_nonzero(is_present) == in_row.sum() * in_column.sum()
        scattered = None if is_plain else np.packbits(is_present, axis=1)
        return cls(rows, in_row, np.packbits(in_column), scattered)

    def presence(self, columns: Ints) -> Mask:
        bits = self.in_column if self.scattered is None else self.scattered
        return self.in_row[:, None] & (bits[..., columns // 8] & (128 >> columns % 8) > 0)


@stored_as("gap_masks")
class GapMasks(NamedTuple):
    """The gaps of every slab that covers the same features."""

    slabs: tuple[Gaps, ...]

    def merge(self, other: "GapMasks") -> "GapMasks":
        return GapMasks(self.slabs + other.slabs)

    def to_arrays(self) -> dict[str, Any]:
        arrays = {"rows": np.array([[each.rows.start, each.rows.stop] for each in self.slabs])}
        for i, (_, in_row, in_column, scattered) in enumerate(self.slabs):
            arrays |= {f"in_row_{i}": in_row, f"in_column_{i}": in_column}
            if scattered is not None:
                arrays[f"scattered_{i}"] = scattered
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "GapMasks":
        slabs = []
        for i, rows in enumerate(arrays["rows"].tolist()):
            masks = arrays[f"in_row_{i}"], arrays[f"in_column_{i}"], arrays.get(f"scattered_{i}")
            slabs.append(Gaps(slice(*rows), *masks))
        return cls(tuple(slabs))


@stored_as("index_products")
class Products(NamedTuple):
    """Σ operand · (x - origin), where x has values. The origin is one of them, so an offset costs
    no digits.
    """

    origin: Floats  # (n,) NaN until a feature has a value
    totals: Floats  # (width, n) of the operand; or (width, 1), for every feature with values
    sums: Floats  # (width, n)

    def merge(self, other: "Products") -> "Products":
        origin = np.where(np.isnan(self.origin), other.origin, self.origin)
        sums = other.totals * np.nan_to_num(other.origin - origin)
        sums += self.sums
        sums += other.sums
        ours, theirs = ~np.isnan(self.origin), ~np.isnan(other.origin)
        if (ours == theirs).all() or not (ours.any() and theirs.any()):
            return Products(origin, self.totals + other.totals, sums)
        return Products(origin, self.totals * ours + other.totals * theirs, sums)

    def to_arrays(self) -> dict[str, Any]:
        return {"origin": self.origin, "totals": self.totals, "sums": self.sums}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Products":
        return cls(arrays["origin"], arrays["totals"], arrays["sums"])


def moments_and_products(
    slabs: Iterable[Slab], *, subsets: Sequence[Subset], keeps_gaps: bool, refuses_gaps: bool
) -> PartialSums:
    """Add to the features' moments those of each subset that lacks samples, and its products."""
    more = PartialSums()

    def passing() -> Iterator[Slab]:
        for slab in slabs:
            _add_products(more, slab, subsets, keeps_gaps)
            _add_moments(more, slab, subsets, is_partial)
            yield slab

    is_partial = [not subset.weight.all() for subset in subsets]
    return products.feature_moments(passing(), refuses_gaps=refuses_gaps).merge(more)


def _add_products(
    totals: PartialSums, slab: Slab, subsets: Sequence[Subset], keeps_gaps: bool
) -> None:
    values = to_host(slab.values())
    is_present = ~np.isnan(values)
    origin = values[is_present.argmax(axis=0), np.arange(values.shape[1])]
    values, counted = values - origin, np.ones((len(values), 1), bool)
    if not is_present.all():
        values[~is_present] = 0
        gaps = Gaps.of(slab.rows, is_present)
        counted = gaps.in_row[:, None]
        if keeps_gaps:
            totals.put("gaps", slab.columns, GapMasks((gaps,)))
            counted = counted if gaps.scattered is None else is_present
    for number, subset in enumerate(subsets):
        found = Products(origin, *(np.zeros((subset.width, x.shape[1])) for x in (counted, values)))
        for run, operand in subset.operands(slab.rows):
            found.totals[:] += operand.T @ counted[run].astype(float)
            found.sums[:] += operand.T @ values[run]
        totals.put(f"products {number}", slab.columns, found)


def _add_moments(
    totals: PartialSums, slab: Slab, subsets: Sequence[Subset], is_partial: Sequence[bool]
) -> None:
    found = {}  # Lags lose only the ends of a record, so most slabs are the same for them all.
    for number in np.flatnonzero(is_partial).tolist():
        mask = FITTED * (subsets[number].weight[slab.rows] > 0)
        if (key := mask.tobytes()) not in found:
            part = slab._replace(samples=slab.samples._replace(mask=mask)).masked(FITTED)
            measured = part and measure(part)
            found[key] = measured and measured[0]
        if moments := found[key]:
            totals.put(f"features {number}", slab.columns, moments)
