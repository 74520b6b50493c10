"""Weighted moments of `[covariates | features]`: the mergeable state of the one-read solvers."""

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from streampca._math import probes
from streampca._math.arrays import Floats, Ints, widen
from streampca._math.baseline import Baseline
from streampca._math.centring import centre
from streampca._math.counts import Counts
from streampca._math.features import Features
from streampca._math.fills import refuse_cancelled
from streampca._math.partial_sums import PartialSums
from streampca._math.precision import (
    has_large_copies,
    has_repeats,
    is_precise,
    is_single,
    precisely,
)
from streampca._math.regression import Regression
from streampca._math.scatter import Diagonal, RFactor, Scatter
from streampca._math.sketch import Sketch, Sketching
from streampca._math.slab import FITTED, IN_BASE, Slab
from streampca._math.statistic import Arrays, stored_as

Form = type[Scatter] | type[RFactor] | type[Diagonal] | Sketching
_PENDING_ROWS = 256  # Rows from merging, gathered before one product adds them,
_PENDING_VALUES = 1 << 21  # unless they are very long.


@stored_as("moments")
class Moments(NamedTuple):
    """Those of the complete samples, over the features that have been seen."""

    counts: Counts
    regression: Regression
    scatter: Any  # Of the regression's residuals: a `Scatter`, a `RFactor` or a `Sketch`.

    @classmethod
    def of(
        cls, slabs: Iterable[Slab], form: Form = Scatter, k: int | None = None
    ) -> "Moments | None":
        """Centre each slab, multiply it, and merge the results. No slabs give None.

        `k` is the most modes that will be asked for, if that is known.
        """
        parts = precisely(partial(_of_slab, form, probes.Need(k)), slabs)
        runs = groupby(parts, lambda part: (part.counts.seen.tobytes(), type(part.scatter)))
        merged = (_merge_in_place(run) for _, run in runs)
        first = next(merged, None)
        return first and reduce(Moments.merge, merged, first)

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of two disjoint sets of samples. Neither is modified."""
        counts = self.counts.merge(other.counts)
        complete = [side for side in (self, other) if side.counts.covers(counts)]
        if counts.drops_features:
            complete = [side.within(counts) for side in (self, other) if side.counts.n_rows]
        if len(complete) == 1:
            return complete[0]._replace(counts=counts)
        if not complete:
            p, n = len(self.regression.root), int(counts.seen.sum())
            return Moments(counts, Regression.empty(p, n), self.scatter.emptied(n))
        a, b = complete
        regression, rows = a.regression.merge(b.regression)
        return Moments(counts, regression, a.scatter.pooled(rows, b.scatter))

    def to_arrays(self) -> dict[str, Any]:
        return self.counts.to_arrays() | self.regression.to_arrays() | self.scatter.to_arrays()

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Moments":
        scatter: Any
        if "sketch" in arrays:
            scatter = Sketch.from_arrays(arrays)
        elif "scatter" in arrays:
            scatter = Scatter(arrays["scatter"], arrays.get("probes"))
        else:
            scatter = RFactor(arrays["root"]) if "root" in arrays else Diagonal(arrays["diagonal"])
        return cls(Counts.from_arrays(arrays), Regression.from_arrays(arrays), scatter)

    def within(self, counts: Counts) -> "Moments":
        """Return the moments of those features alone that some other counts have seen."""
        kept = counts.seen[self.counts.seen]
        if kept.all():
            return self._replace(counts=counts)
        regression = self.regression.with_features(lambda values: values[..., kept])
        return Moments(counts, regression, self.scatter.take(np.flatnonzero(kept)))

    def baseline(self, n_groups: int = 1) -> Baseline:
        """Return the least-squares baseline of these samples."""
        seen = self.counts.seen
        squares = widen(self.scatter.diagonal(), seen)
        return self.regression.widen(seen).baseline(n_groups, seen, squares)

    def about(self, baseline: Baseline) -> Any:
        """Return the scatter about any baseline."""
        rows = self.regression.departures(baseline.take(self.counts.seen))
        return self.scatter.pooled(rows) if len(rows) else self.scatter

    def features(self, baseline: Baseline, squares: Floats) -> Features:
        """`squares` is the diagonal of the scatter about the baseline."""
        squares = widen(self.regression.above_rounding(squares), self.counts.seen)
        trend = widen(self.regression.trend_squares(), self.counts.seen)
        return Features(self.counts, self.regression.groups, baseline, squares, trend)

    def reorder(self, features: Ints) -> "Moments":
        """Return the moments with feature i taken from position `features[i]`."""
        if (np.diff(features) > 0).all():
            return self
        present, seen = self.counts.present, self.counts.seen
        order = (np.cumsum(seen) - 1)[features[seen[features]]]
        regression = self.regression.with_features(lambda values: values[..., order])
        counts = self.counts._replace(present=present[features])
        return Moments(counts, regression, self.scatter.take(order))

    def regroup(self, numbers: Ints) -> "Moments":
        """Return the moments with group i renumbered as `numbers[i]`."""
        groups = numbers[self.regression.groups]
        means = self.regression.means.placed(groups.argsort().argsort(), len(groups))
        return self._replace(
            regression=self.regression._replace(groups=np.sort(groups), means=means)
        )


def fitted_and_base(slabs: Iterable[Slab], form: Form, k: int | None) -> PartialSums:
    """The moments of the fitted samples and of the base period, from one read of both."""
    totals = PartialSums()

    def fitted() -> Iterator[Slab]:
        for slab in slabs:
            if (part := slab.masked(IN_BASE)) is not None:
                totals.put("base", slice(0, 0), Moments.of([part], Diagonal))
            if (part := slab.masked(FITTED)) is not None:
                yield part
            del slab, part

    if (moments := Moments.of(fitted(), form, k)) is not None:
        totals.put("fitted", slice(0, 0), moments)
    return totals


def _of_slab(form: Form, needs_probes: probes.Need, slab: Slab) -> Moments | None:
    if form is Scatter and (moments := slab.kernel.moments(slab, needs_probes)):
        return moments
    centred = centre(slab)
    scatter = form.of(centred.residuals, centred.counts.seen)
    if is_single(centred.residuals) and not is_precise(centred, scatter.diagonal()):
        return None
    if isinstance(centred.residuals, np.ndarray):  # On a device, each look is a wait.
        refuse_cancelled(slab, scatter.diagonal())
    if form is Scatter and needs_probes(scatter.matrix, centred.residuals.shape[0]):
        if is_single(centred.residuals) and (
            has_large_copies(scatter.matrix)
            or (needs_probes.is_deficient and has_repeats(centred.residuals, scatter.diagonal()))
        ):
            return None
        scatter = Scatter(scatter.matrix, probes.of(centred.residuals))
    return Moments(centred.counts, centred.regression, scatter)


def _merge_in_place(parts: Iterator[Moments]) -> Moments:
    """Merge parts of one mask on their device, without a new n × n matrix for each."""
    counts, regression, scatter = next(parts)
    pending: list[Floats] = []
    for part in parts:
        counts, scatter = counts.merge(part.counts), scatter.add(part.scatter)
        regression, rows = regression.merge(part.regression)
        pending.append(rows)
        if sum(map(len, pending)) >= min(_PENDING_ROWS, _PENDING_VALUES / max(rows.shape[1], 1)):
            scatter, pending = scatter.add_rows(np.vstack(pending)), []
        del part
    scatter = scatter.add_rows(np.vstack(pending)) if pending else scatter
    return Moments(counts, regression, scatter.on_host())
