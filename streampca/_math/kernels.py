"""What one task computes from its slabs, for each kind of pass.

C is the matrix of anomalies, samples × features, and Z is C with each column scaled.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Block, Floats, like, minus_row, namespace
from streampca._math.baseline import Baseline, Scaling, zero_gaps
from streampca._math.census import Census, take_census
from streampca._math.faults import GapsFound
from streampca._math.moments import Accumulator
from streampca._math.slabs import RowLabels, Slab
from streampca._math.sparse import as_near_zero
from streampca._math.state import State, Sums, part_name, put


class Product(NamedTuple):
    """A slab of C as `values` less one row, which is cheaper to take out of a thin product."""

    values: Block
    rest: Block | None = None  # (1, n)

    def times(self, matrix: Block) -> Block:
        product = self.values @ matrix
        return product if self.rest is None else product - self.rest @ matrix

    def transpose_times(self, matrix: Block) -> Block:
        product = self.values.T @ matrix
        return (
            product
            if self.rest is None
            else product - self.rest.T * namespace(matrix).sum(matrix, axis=0)
        )


class _Operand:
    """A host matrix, converted for a task's slabs once rather than for each."""

    def __init__(self, matrix: Floats) -> None:
        self._host = matrix
        self._converted: Block = None

    def like(self, block: Block) -> Block:
        if self._converted is None or self._converted.dtype != block.dtype:
            self._converted = like(self._host, block)
        return self._converted


class Anomalies(NamedTuple):
    """The recipe for C, once a census has found the baseline."""

    baseline: Baseline
    has_holes: bool  # Whether any value is NaN.

    def of(self, slab: Slab) -> Block:
        anomalies = self.baseline.take(slab.columns).remove(slab.values(), slab.labels)
        return zero_gaps(anomalies) if self.has_holes else anomalies

    def product(self, slab: Slab) -> Product:
        if self.has_holes or slab.has_labels:
            return Product(self.of(slab))
        mean = self.baseline.mean[:, slab.columns]
        if (block := as_near_zero(slab)) is not None:
            return Product(block, mean)
        values, rounded = slab.values(), mean.astype(slab.precision)
        values = minus_row(values, like(rounded, values), in_place=slab.owns(values))
        return Product(values, like(mean - rounded, values))


def moments(
    slabs: Iterable[Slab], *, n_features: int, n_groups: int, has_trend: bool, is_root: bool
) -> State:
    """Means and scatter, from slabs of whole rows."""
    accumulator = Accumulator(n_features, n_groups, has_trend, is_root)
    for slab in slabs:
        accumulator.add(slab)
    return {"moments": accumulator.result()}


def filled_moments(slabs: Iterable[Slab], *, anomalies: Anomalies, is_root: bool) -> State:
    """The scatter of C over the features that have values, with gaps at zero."""
    live = anomalies.baseline.live

    def filled() -> Iterator[Slab]:
        for slab in slabs:
            values = anomalies.of(slab)
            xp = namespace(values)
            values = xp.take(values, xp.asarray(np.flatnonzero(live)), axis=1)
            yield slab._replace(stored=values, labels=RowLabels())

    return moments(
        filled(), n_features=int(live.sum()), n_groups=1, has_trend=False, is_root=is_root
    )


def census(slabs: Iterable[Slab], *, n_groups: int, refuse_gaps: bool) -> State:
    """Per-feature statistics, and the number of values in each sample, from any slabs."""
    state: State = {}
    for slab in slabs:
        _record_census(state, slab, n_groups, refuse_gaps)
    return state


def census_and_gram(
    slabs: Iterable[Slab],
    *,
    n_groups: int,
    refuse_gaps: bool,
    scaling: Scaling,
    basis: Floats | None,
    keeps_loadings: bool = False,
) -> State:
    """A census together with ZZᵀ, or ZZᵀ·basis, from slabs of whole columns.

    A whole column holds all that its centring and scaling depend on.
    """
    state: State = {}
    sums = Sums()
    for slab in slabs:
        found, z = _record_census(state, slab, n_groups, refuse_gaps)
        summary = found.summary()
        factor = scaling.factor(summary, slab.columns)
        if z is None:
            values = slab.values()
            sizes = summary.squares[factor > 0]
            if sizes.min(initial=1) < 1e-24 or sizes.max(initial=1) > 1e24:
                values = slab._replace(precision="float64").values()
            z = zero_gaps(summary.baseline.remove(values, slab.labels))
        if basis is None:
            if (factor != 1).any():
                z *= like(factor, z)
            sums.add(slab.rows, z @ z.T)  # syrk
        else:
            _add_gram_product(sums, slab, Product(z), factor, like(basis, z), keeps_loadings)
    return state | sums.result()


def _record_census(
    state: State, slab: Slab, n_groups: int, refuse_gaps: bool
) -> tuple[Census, Block | None]:
    found, coverage, residuals = take_census(slab, n_groups)
    if refuse_gaps and coverage.has_gaps:
        present = np.concatenate([np.zeros(slab.columns.start, np.int64), coverage.present])
        raise GapsFound(present, coverage.n_rows, 0, False)
    put(state, part_name("census", slab.columns), found)
    put(state, part_name("values", slab.rows), coverage.per_row)
    return found, residuals


def times(slabs: Iterable[Slab], *, anomalies: Anomalies, matrix: Floats) -> State:
    """C·matrix, from any slabs."""
    sums = Sums()
    for slab in slabs:
        c = anomalies.product(slab)
        sums.add(slab.rows, c.times(like(matrix[slab.columns], c.values)))
    return sums.result()


def transpose_times(slabs: Iterable[Slab], *, anomalies: Anomalies, matrix: Floats) -> State:
    """Cᵀ·matrix, from any slabs."""
    sums = Sums()
    for slab in slabs:
        c = anomalies.product(slab)
        sums.add(slab.columns, c.transpose_times(like(matrix[slab.rows], c.values)))
    return sums.result()


def scatter_times(slabs: Iterable[Slab], *, anomalies: Anomalies, matrix: Floats) -> State:
    """CᵀC·matrix, from slabs of whole rows."""
    sums, operand = Sums(), _Operand(matrix)
    for slab in slabs:
        c = anomalies.product(slab)
        sums.add(slab.columns, c.transpose_times(c.times(operand.like(c.values))))
    return sums.result()


def gram_times(
    slabs: Iterable[Slab],
    *,
    anomalies: Anomalies,
    factor: Floats,
    matrix: Floats,
    keeps_loadings: bool = False,
) -> State:
    """ZZᵀ·matrix, from slabs of whole columns. The loadings, Cᵀ·matrix, are found on the way."""
    sums, operand = Sums(), _Operand(matrix)
    for slab in slabs:
        c = anomalies.product(slab)
        vectors = operand.like(c.values)
        _add_gram_product(sums, slab, c, factor[slab.columns], vectors, keeps_loadings)
    return sums.result()


def _add_gram_product(
    sums: Sums, slab: Slab, c: Product, factor: Floats, matrix: Block, keeps_loadings: bool
) -> None:
    loadings, scale = c.transpose_times(matrix), like(factor[:, None], matrix)
    sums.add(slab.rows, c.times(loadings * scale * scale))
    if keeps_loadings:
        sums.add(slab.columns, loadings, kind="loadings")
