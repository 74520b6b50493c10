"""What can sit between the read and the product. A step maps a slab to a slab."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from streampca._math.arrays import Floats, Ints, Mask, divide, like, namespace, take
from streampca._math.baseline import Baseline
from streampca._math.slab import Samples, Slab


class Step(Protocol):
    def __call__(self, slab: Slab, /) -> Slab: ...

    def for_columns(self, columns: slice, /) -> "Step":
        """Return the step for a matrix of these columns alone, holding no more than it needs."""


class RemoveBaseline(NamedTuple):
    """Leave anomalies. Those of features that have no baseline are zero."""

    baseline: Baseline
    fills: bool  # Whether gaps take the baseline, or stay NaN.
    farthest: float = math.inf  # How many deviations any mean lies from zero.

    @classmethod
    def of(cls, baseline: Baseline, variance: Floats, fills: bool) -> "RemoveBaseline":
        largest = np.maximum(baseline.mean.max(axis=0), -baseline.mean.min(axis=0))
        distance = divide(largest, np.sqrt(variance))
        return cls(baseline, fills, float(np.nan_to_num(distance).max(initial=0)))

    def __call__(self, slab: Slab) -> Slab:
        baseline = self.baseline.take(slab.columns)
        seen = baseline.seen
        if seen.all() and slab.samples.are_alike:
            shifted = slab.kernel.shifted(slab, baseline.mean, self.farthest, self.fills)
            if shifted is not None:
                return shifted
        slab = baseline.remove(slab)._replace(samples=Samples(weight=slab.samples.weight))
        if not self.fills and seen.all():
            return slab
        anomalies, xp = slab.stored, namespace(slab.stored)
        if slab.shift is not None:
            anomalies -= slab.shift
        if not self.fills:
            return slab.holding(xp.where(xp.asarray(seen), anomalies, 0.0))
        anomalies[xp.isnan(anomalies)] = 0
        return slab.holding(anomalies)

    def for_columns(self, columns: slice) -> "RemoveBaseline":
        return self._replace(baseline=self.baseline.take(columns))


class Weigh(NamedTuple):
    """Multiply each sample's anomalies by the root of its weight."""

    def __call__(self, slab: Slab) -> Slab:
        if slab.samples.weight is None:
            return slab
        values = slab.values()
        root = like(np.sqrt(slab.samples.weight)[:, None], values)
        return slab.holding(values * root)._replace(samples=Samples())

    def for_columns(self, columns: slice) -> "Weigh":
        return self


class DropGappyFeatures(NamedTuple):
    def __call__(self, slab: Slab) -> Slab:
        return slab._replace(drops_features=True)

    def for_columns(self, columns: slice) -> "DropGappyFeatures":
        return self


class MarkPresent(NamedTuple):
    """Leave 1 for a value and 0 for a gap."""

    def __call__(self, slab: Slab) -> Slab:
        values = slab.values()
        xp = namespace(values)
        return slab.holding(xp.astype(~xp.isnan(values), values.dtype))

    def for_columns(self, columns: slice) -> "MarkPresent":
        return self


class EmptyRows(NamedTuple):
    """Read some samples as having no values, which leaves them out of any fit."""

    rows: Ints  # In order.

    def __call__(self, slab: Slab) -> Slab:
        first, last = np.searchsorted(self.rows, [slab.rows.start, slab.rows.stop])
        if first == last:
            return slab
        values = slab.values()
        is_empty = np.isin(np.arange(slab.rows.start, slab.rows.stop), self.rows[first:last])
        xp = namespace(values)
        return slab.holding(xp.where(xp.asarray(is_empty[:, None]), xp.nan, values))

    def for_columns(self, columns: slice) -> "EmptyRows":
        return self


class TakeColumns(NamedTuple):
    kept: Mask

    def __call__(self, slab: Slab) -> Slab:
        kept, start = self.kept[slab.columns], int(self.kept[: slab.columns.start].sum())
        columns = slice(start, start + int(kept.sum()))
        values = take(slab.values(), kept, axis=1)
        is_copy = slab.is_copy or values is not slab.stored
        return slab._replace(stored=values, shift=None, columns=columns, is_copy=is_copy)

    def for_columns(self, columns: slice) -> "TakeColumns":
        return TakeColumns(self.kept[columns])
