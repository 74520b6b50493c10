"""The gram solver for more features than the driver can hold a map of.

One read solves the problem between samples, and keeps nothing for each feature. The components
are left as a lazy second read.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import dask.array as da
import numpy as np

from streampca._errors import MissingDataError
from streampca._math import eigen, products, symmetric
from streampca._math.arrays import Floats, Mask, divide
from streampca._math.centring import Centred
from streampca._math.faults import GapFound
from streampca._math.scale import Request, Scaling
from streampca._math.slab import Slab
from streampca._math.stack import Stack
from streampca._math.totals import Totals
from streampca._matrix.chunks import ColumnValues
from streampca._matrix.matrix import Matrix
from streampca._matrix.stacks import stack_of
from streampca._run.costs import Budget, Cost, Solver, one_pass, total_cost
from streampca._solvers.gaps import require_samples


class LazySolution(NamedTuple):
    variances: Floats  # (k + 1,) or (k,) if there are no more
    total_variance: float
    scores: Floats  # (m, k) in the samples' own order; NaN for those with no values
    n_seen: int  # Features with values,
    n_values: int  # and those values.
    first_noisy: int
    stack: Stack
    stacks: list[da.Array]


def solve(x: Matrix, request: Request, weights: Sequence[Floats] | None) -> LazySolution:
    m, standardize = x.shape[0], request.scaling.standardize
    heaviest = max(float(np.nanmax(each)) for each in weights) if weights else 1
    relative = weights and ColumnValues(x.grid, [each / heaviest for each in weights])
    scaling = Scaling(standardize, relative)  # type: ignore[arg-type]
    totals = x.reduce("gram", partial(_gram, scaling, request.missing == "raise"), whole="columns")
    n_seen, n_values = (
        totals.matrix((size, 1), kind)[:, 0] for size, kind in ((1, "seen"), (m, "values"))
    )
    has_values = _require_complete(n_values, int(n_seen[0]), request)
    divisor = int(has_values.sum()) - request.ddof

    gram = totals.matrix((m, m))
    gram *= heaviest * (divisor if standardize else 1)
    total = float(gram.trace())
    pairs = symmetric.leading(gram, request.n_components + 1, request.product_rounding)
    values = np.where(pairs.values > pairs.noise, pairs.values, 0)
    k = eigen.modes_for(values[: request.n_components], total, request.variance_fraction)
    order = np.argsort(x.grid.rows.positions())
    vectors = pairs.vectors[:k, order]
    vectors *= eigen.signs(vectors, np.arange(m))[:, None]
    lengths = np.sqrt(values[:k])

    covariates = x.samples.covariates
    origin = (
        np.zeros(0)
        if covariates is None
        else covariates.reshape(-1, x.samples.n_covariates).mean(0)
    )
    stack = Stack(k, x.samples.n_groups, origin)
    how = {
        "to_patterns": divide(vectors.T, lengths),
        "standardize": standardize,
        "divisor": divisor,
    }
    stacks = [
        stack_of(field, own, x.samples, stack, x.precision, **how)
        for field, own in zip(x.fields, weights or [None] * len(x.fields))  # type: ignore[list-item]
    ]
    scores = np.where(has_values[order, None], vectors.T * lengths, np.nan)
    first_noisy = pairs.first_noisy(k)
    counts = int(n_seen[0]), int(n_values.sum())
    return LazySolution(
        values[: k + 1] / divisor, total / divisor, scores, *counts, first_noisy, stack, stacks
    )


def _gram(scaling: Scaling, refuses_gaps: bool, slabs: Iterable[Slab]) -> Totals:
    def record(totals: Totals, slab: Slab, _: object, centred: Centred) -> None:
        counts = centred.counts
        if refuses_gaps and counts.has_gaps:
            is_gappy = counts.seen & (counts.present < counts.n_rows)
            raise GapFound(slab.columns.start + int(is_gappy.argmax()))
        totals.put("seen", slice(0, 1), np.array([[counts.seen.sum()]]))
        totals.put(
            "values", slab.rows, np.broadcast_to(centred.per_row, slab.stored.shape[0])[:, None]
        )

    return products.gram(slabs, scaling, record)


def _require_complete(n_values: Floats, n_seen: int, request: Request) -> Mask:
    """Return which samples have any value. No one slab shows a sample that lacks all of it."""
    if request.missing == "raise" and (lacking := (n_values > 0) & (n_values < n_seen)).any():
        raise MissingDataError(
            f"The data has gaps, in {lacking.sum():,} samples. Fill them, or pass "
            'missing="fill_mean" to fill them with the mean.'
        )
    require_samples(int(np.count_nonzero(n_values)), request.ddof)
    return n_values > 0


def costs(budget: Budget) -> Iterator[Cost]:
    m, k = budget.problem.shape[0], budget.k
    matrix, stack = 8 * m * m, 48 * (k + budget.problem.n_groups + 3) * budget.problem.widths.max()
    main = one_pass(
        budget,
        "columns",
        shortest_slab=min(4 * m, 4096),
        flops=m,
        result=matrix,
        scratch=max(matrix / 2, stack),
        slab_copies=3,
    )
    method = (
        f"it builds one {m:,} × {m:,} matrix from whole features. The components are too large for "
        "memory, so they stay lazy, and saving them reads the data again"
    )
    driver, flops = 2 * matrix + 16 * m * k, symmetric.flops(m, k)
    yield total_cost(
        budget,
        "columns",
        method,
        (main, 1),
        (main, 0),
        held=0,
        driver=driver,
        order=m,
        flops=flops,
        maps=False,
    )


LAZY_GRAM = Solver("gram", solve, costs, 32_000, whole="columns", reason="no other fits")
