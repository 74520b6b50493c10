"""The statistics of the solvers that read more than once: what a task computes from its slabs.

C is the matrix of anomalies, samples × features, and Z is C with each column scaled.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from streampca._math import probes
from streampca._math.arrays import Array, Floats, divide, like
from streampca._math.baseline import Baseline
from streampca._math.centring import Centred
from streampca._math.faults import GapsFound
from streampca._math.features import FeatureMoments, measure
from streampca._math.partial_sums import PartialSums
from streampca._math.precision import is_single, precisely, sums_agree
from streampca._math.scale import Scaling
from streampca._math.scatter import Scatter
from streampca._math.sketch import Sketch, Sketching
from streampca._math.slab import Product, Slab
from streampca._math.steps import RemoveBaseline, Weigh


def feature_moments(slabs: Iterable[Slab], *, refuses_gaps: bool) -> PartialSums:
    """Each feature's moments, and the number of values in each sample, from any slabs."""
    totals = PartialSums()

    def add(slab: Slab) -> PartialSums | None:
        measured = measure(slab)
        if measured:
            _record(refuses_gaps, totals, slab, *measured)
        return measured and totals

    deque(precisely(add, slabs), maxlen=0)
    return totals


def feature_moments_and_gram(
    slabs: Iterable[Slab],
    *,
    refuses_gaps: bool,
    scaling: Scaling,
    basis: Floats | Sketching | None,
    keeps_loadings: bool = False,
    baseline: Baseline | None = None,
) -> PartialSums:
    """`feature_moments` together with ZZᵀ, its sketch or ZZᵀ·basis."""
    return gram(slabs, scaling, partial(_record, refuses_gaps), basis, keeps_loadings, baseline)


def gram(
    slabs: Iterable[Slab],
    scaling: Scaling,
    record: Callable[[PartialSums, Slab, FeatureMoments, Centred], None],
    basis: Floats | Sketching | None = None,
    keeps_loadings: bool = False,
    baseline: Baseline | None = None,
    needs_probes: probes.Need | None = None,
) -> PartialSums:
    """Slabs hold whole columns, and so all that their centring and scaling depend on.

    Any probes combine the features at unit length, so that none is too small to show in them.
    """
    totals = PartialSums()

    def add(slab: Slab) -> PartialSums | None:
        if (measured := measure(slab)) is None:
            return None
        moments, centred = measured
        if baseline is None:
            squares, c = moments.varying_squares(), anomalies_of(slab, moments, centred)
        else:
            own = baseline.take(slab.columns)
            squares, c = moments.squares_about(own), _about(slab, own)
        seen = centred.counts.seen
        factor = scaling.factor(squares * seen, seen, moments.first_mean(), slab.columns)
        if isinstance(basis, Sketching):
            c *= like(factor, c)
            totals.put("sketch", slab.rows, basis.of(c.T), Sketch.add)
        elif basis is not None:
            z = slab.holding(c)._replace(precision="float32" if is_single(c) else "float64")
            _add_gram_product(totals, z, factor, like(basis, c), keeps_loadings)
        else:
            if (factor != 1).any():
                c *= like(factor, c)
            product = Scatter.of(c.T)
            if is_single(c) and not sums_agree(c.T, product.diagonal()):
                return None
            if needs_probes and needs_probes(product.matrix, c.shape[1]):
                c *= like(divide(1, factor * np.sqrt(squares)), c)
                weights = like(probes.weights(slab.columns), c)
                totals.add("probes", slab.rows, c @ weights)
                totals.put("probed", slice(0, 1), np.array([[c.shape[1]]]))
            totals.add("sum", slab.rows, product.matrix)
        record(totals, slab, moments, centred)
        return totals

    deque(precisely(add, slabs), maxlen=0)
    return totals.on_host()


def anomalies_of(slab: Slab, moments: FeatureMoments, centred: Centred) -> Array:
    """Return a new array of whole columns less their baseline, with zero where nothing is."""
    if centred.residuals is not None and centred.residuals.shape == slab.stored.shape:
        return centred.residuals
    if (anomalies := slab.kernel.anomalies(slab, moments)) is not None:
        return anomalies
    return _about(slab, moments.baseline(slab.samples.n_groups))


def _about(slab: Slab, baseline: Baseline) -> Array:
    remove = RemoveBaseline(baseline, fills=True)
    return Weigh()(remove(slab._replace(columns=slice(0, None), is_copy=False))).values()


def _record(
    refuses_gaps: bool, totals: PartialSums, slab: Slab, moments: FeatureMoments, centred: Centred
) -> None:
    counts = centred.counts
    if refuses_gaps and counts.has_gaps:
        present = np.concatenate([np.zeros(slab.columns.start, np.int64), counts.present])
        raise GapsFound(counts._replace(present=present), False)
    totals.put("features", slab.columns, moments)
    totals.put("values", slab.rows, centred.per_row)
    if slab.precision == "float64":  # How much of the variance float32 could not hold.
        totals.put("double", slice(0, 0), np.array([moments.squares.sum()]))


def times(slabs: Iterable[Slab], *, matrix: Floats, product: Product = Slab.times) -> PartialSums:
    """C·matrix, or another product that adds over features, from any slabs."""
    totals = PartialSums()
    for c in slabs:
        totals.add("sum", c.rows, product(c, like(matrix[c.columns], c.stored)))
    return totals.on_host()


def transpose_times(slabs: Iterable[Slab], *, matrix: Floats) -> PartialSums:
    """Cᵀ·matrix, from any slabs."""
    totals = PartialSums()
    for c in slabs:
        totals.add("sum", c.columns, c.transpose_times(like(matrix[c.rows], c.stored)))
    return totals.on_host()


def probed(slabs: Iterable[Slab], *, count: int) -> PartialSums:
    """Cᵀ times `count` random vectors, from any slabs."""
    totals = PartialSums()
    for c in slabs:
        weights = like(probes.weights(c.rows, count), c.stored)
        totals.add("sum", c.columns, c.transpose_times(weights))
    return totals.on_host()


def scatter_times(slabs: Iterable[Slab], *, matrix: Floats) -> PartialSums:
    """CᵀC·matrix, from slabs of whole rows."""
    totals = PartialSums()
    for c, operand in _with_operand(slabs, matrix):
        totals.add("sum", c.columns, c.transpose_times(c.times(operand)))
    return totals.on_host()


def gram_times(
    slabs: Iterable[Slab], *, factor: Floats, matrix: Floats, keeps_loadings: bool = False
) -> PartialSums:
    """ZZᵀ·matrix, from slabs of whole columns. The loadings, Cᵀ·matrix, are found on the way."""
    totals = PartialSums()
    for c, operand in _with_operand(slabs, matrix):
        _add_gram_product(totals, c, factor[c.columns], operand, keeps_loadings)
    return totals.on_host()


def _add_gram_product(
    totals: PartialSums, c: Slab, factor: Floats, matrix: Array, keeps_loadings: bool
) -> None:
    loadings, scale = c.transpose_times(matrix), like(factor[:, None], matrix)
    totals.add("sum", c.rows, c.times(loadings * scale * scale))
    if keeps_loadings:
        totals.add("loadings", c.columns, loadings)


def _with_operand(slabs: Iterable[Slab], matrix: Floats) -> Iterator[tuple[Slab, Array]]:
    """Convert a host matrix for a task's slabs once, rather than for each."""
    operand = None
    for slab in slabs:
        if operand is None or operand.dtype != slab.stored.dtype:
            operand = slab.kernel.operand(slab, matrix)
        yield slab, operand
