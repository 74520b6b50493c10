"""The reads that go with filling gaps: for each sample's scores, and for the error of the fills."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from streampca._errors import MissingDataError, PlanError
from streampca._math import filling, holding_out, products
from streampca._math.arrays import Floats, Ints, namespace, shifted, spans, to_host
from streampca._math.fill_gaps import FillGaps
from streampca._math.holding_out import HoldOut
from streampca._math.least_squares import PANEL_VALUES
from streampca._math.partial_sums import PartialSums
from streampca._math.slab import Slab
from streampca._math.steps import MarkPresent
from streampca._matrix.matrix import Matrix


def read_hold_out(x: Matrix, seed: int) -> tuple[HoldOut, Ints]:
    """Read the gaps of a few samples, for others to borrow; and count each feature's values."""
    rows = x.grid.rows.positions()
    operand = np.column_stack([holding_out.donor_weights(rows, seed), np.ones(len(rows))])
    statistic = partial(products.transpose_times, matrix=operand)
    totals = x.in_float64().map(MarkPresent()).reduce("gaps", statistic)
    if any(totals.parts("features")):
        raise PlanError(
            "This checkpoint is from a release that did not cross-validate its fills. Finish the "
            "job with that release, or remove the checkpoint."
        )
    present, counts = totals.matrix((x.shape[1], 2)).T
    hold_out = HoldOut.of(rows, x.grid.column_positions(), present, counts > 0, seed)
    return hold_out, counts.astype(np.int64)


def has_whole_samples(x: Matrix) -> bool:
    return x.passes.schedule.whole == "rows"


def with_scores(x: Matrix, fill: FillGaps) -> FillGaps:
    """Return the step ready for this matrix. If no slab sees a whole sample, that takes a read."""
    if has_whole_samples(x):
        return fill
    totals = x.reduce("scores", partial(_equations, fill))
    equations = totals.matrix((x.shape[0], filling.width(len(fill.penalty))))
    return fill._replace(scores=filling.solved(equations, fill.penalty))


def read_errors(x: Matrix, hold_out: HoldOut, fill: FillGaps) -> Floats:
    """Return the mean squared error in z of the hidden values, for each number of modes."""
    k, is_whole = len(fill.penalty), has_whole_samples(x)
    totals = x.reduce("validation", partial(_tested, hold_out, fill, is_whole))
    if is_whole:
        sums = totals.matrix((1, 1 + k))[0]
    else:
        both = totals.matrix((x.shape[0], 2 * filling.width(k)))
        sums = filling.errors(
            both[:, : filling.width(k)], both[:, filling.width(k) :], fill.penalty
        )
    if sums[0] == 0:
        raise MissingDataError(
            'The data has too few values for missing="iterate" to test its fills on. Pass '
            'missing="fill_mean", or add samples.'
        )
    return sums[1:] / sums[0]


def read_misses(x: Matrix, hold_out: HoldOut, fill: FillGaps) -> Floats:
    """Return (n, 2): each feature's hidden values, and their squared error in its own units."""
    fill = with_scores(x.map(hold_out), fill)
    return x.reduce("errors", partial(_misses, hold_out, fill)).matrix((x.shape[1], 2))


def _equations(fill: FillGaps, slabs: Iterable[Slab]) -> PartialSums:
    totals = PartialSums()
    for slab in _short_runs(slabs, filling.width(len(fill.penalty))):
        totals.add("sum", slab.rows, fill.equations(slab))
    return totals.on_host()


def _tested(
    hold_out: HoldOut, fill: FillGaps, is_whole: bool, slabs: Iterable[Slab]
) -> PartialSums:
    totals, width = PartialSums(), 2 * filling.width(len(fill.penalty))
    for slab in _short_runs(slabs, width):
        values, is_hidden = slab.values(), hold_out.mask(slab)
        xp = namespace(values)
        sides = [xp.where(is_hidden, xp.nan, values), xp.where(is_hidden, values, xp.nan)]
        known, hidden = (to_host(fill.equations(slab.holding(each))) for each in sides)
        if is_whole:
            totals.add("sum", slice(0, 1), filling.errors(known, hidden, fill.penalty)[None])
        else:
            totals.add("sum", slab.rows, np.hstack([known, hidden]))
    return totals


def _short_runs(slabs: Iterable[Slab], width: int) -> Iterator[Slab]:
    """Cut slabs so that neither they nor `width` sums for each of their samples are large."""
    for slab in slabs:
        values = slab.values()
        for rows in spans(
            values.shape[0], max(PANEL_VALUES // max(2 * width, values.shape[1]), 64)
        ):
            samples, placed = slab.samples.take(rows), shifted(rows, slab.rows.start)
            yield slab._replace(
                stored=values[rows], samples=samples, rows=placed, shift=None, is_copy=False
            )


def _misses(hold_out: HoldOut, fill: FillGaps, slabs: Iterable[Slab]) -> PartialSums:
    totals = PartialSums()
    for slab in slabs:
        values = slab.values()
        xp = namespace(values)
        misses = xp.astype(fill(hold_out(slab)).values() - values, xp.float64)
        is_tested = hold_out.mask(slab) & ~xp.isnan(misses)
        sums = [is_tested.sum(axis=0), (xp.where(is_tested, misses, 0) ** 2).sum(axis=0)]
        totals.add("sum", slab.columns, xp.stack(sums, axis=1))
    return totals.on_host()
