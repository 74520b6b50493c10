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
from streampca._math import eigen, precision, probes, products, resolving, symmetric
from streampca._math.arrays import Floats, Mask, divide
from streampca._math.centring import Centred
from streampca._math.eigen import Eigenpairs
from streampca._math.faults import GapFound
from streampca._math.features import FeatureMoments
from streampca._math.model_array import ModelArray
from streampca._math.partial_sums import PartialSums
from streampca._math.scale import Request
from streampca._math.slab import Slab
from streampca._matrix.chunks import ColumnValues
from streampca._matrix.matrix import Matrix
from streampca._matrix.model_arrays import model_array_of
from streampca._run.costs import Budget, Cost, total_cost
from streampca._solvers.gaps import require_samples
from streampca._solvers.gram import GRAM, matrix_pass


class LazySolution(NamedTuple):
    variances: Floats  # (k + 1,) or (k,) if there are no more
    total_variance: float
    scores: Floats  # (m, k) in the samples' own order; NaN for those with no values
    n_seen: int  # Features with values,
    n_values: int  # and those values.
    n_resolved: int
    has_far_features: bool  # Whether any is too far from zero to be made in float32.
    stack: ModelArray
    stacks: list[da.Array]


def solve(x: Matrix, request: Request, weights: Sequence[Floats] | None) -> LazySolution:
    m, standardize = x.shape[0], request.scaling.standardize
    heaviest = max(float(np.nanmax(each)) for each in weights) if weights else 1
    relative = weights and ColumnValues(x.grid, [each / heaviest for each in weights])
    scaling = request.scaling._replace(weights=relative)  # type: ignore[arg-type]
    totals = x.reduce("gram", partial(_gram, request._replace(scaling=scaling)), whole="columns")
    n_seen, n_values = (
        totals.matrix((size, 1), kind)[:, 0] for size, kind in ((1, "seen"), (m, "values"))
    )
    has_values = _require_complete(n_values, int(n_seen[0]), request)
    divisor = int(has_values.sum()) - request.ddof

    gram = totals.matrix((m, m))
    gram *= heaviest * (divisor if standardize else 1)
    total = float(gram.trace())
    pairs = symmetric.leading(gram, request.n_components + 1, request.product_rounding)
    k = eigen.modes_for(pairs.values[: request.n_components], total, request.variance_fraction)
    pairs = _settled(pairs.leading(k), x, totals, has_values, n_seen[0])
    values = np.maximum([*pairs.values, *pairs.next_values], 0)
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
    stack = ModelArray(k, x.samples.n_groups, origin)
    how = {
        "to_patterns": divide(vectors.T, lengths),
        "scaling": request.scaling._replace(weights=None),
        "divisor": divisor,
    }
    stacks = [
        model_array_of(field, own, x.samples, stack, x.precision, **how)
        for field, own in zip(x.fields, weights or [None] * len(x.fields))  # type: ignore[list-item]
    ]
    scores = np.where(has_values[order, None], vectors.T * lengths, np.nan)
    counts = int(n_seen[0]), int(n_values.sum()), pairs.n_resolved
    is_far = _total(totals, "far") > 0
    return LazySolution(values / divisor, total / divisor, scores, *counts, is_far, stack, stacks)


def _settled(
    pairs: Eigenpairs, x: Matrix, totals: PartialSums, has_values: Mask, n: int
) -> Eigenpairs:
    """Zero the modes that the baseline has used up, and those that the probes show to be null."""
    group = x.samples.group
    groups = [0] if group is None else np.unique(x.grid.rows.ravelled(group)[has_values])
    rank = int(max(min(has_values.sum() - len(groups) - x.samples.n_covariates, n), 0))
    pairs = pairs.null_from(rank)
    if resolving.may_be_null(pairs, rank) and _total(totals, "probed") == x.shape[1]:
        probed = totals.matrix((x.shape[0], probes.N_PROBES), "probes").T
        if resolving.spans_probes(pairs, probed, _total(totals, "floor")):
            return pairs.null_from(pairs.n_resolved)
    return pairs


def _total(totals: PartialSums, kind: str) -> float:
    return float(totals.matrix((1, 1), kind)[0, 0])


def _gram(request: Request, slabs: Iterable[Slab]) -> PartialSums:
    def record(totals: PartialSums, slab: Slab, moments: FeatureMoments, centred: Centred) -> None:
        counts, regression, squares = centred.counts, moments.regression, moments.varying_squares()
        if request.gaps.refuses and counts.has_gaps:
            is_gappy = counts.seen & (counts.present < counts.n_rows)
            raise GapFound(slab.columns.start + int(is_gappy.argmax()))
        trend = regression.trend_squares()
        if request.has_long_integers:
            mean, weight = regression.means.origin, max(counts.n_rows, 1)
            precision.refuse_rounded_integers(
                mean, squares, trend, weight, True, slab.columns.start
            )
        floor = request.rounding_floor(squares + trend, squares + regression.baseline_squares())
        sums = {
            "seen": counts.seen.sum(),
            "floor": divide(floor, squares).sum(),
            "far": int(precision.are_far(regression, squares)),
        }
        for kind, value in sums.items():
            totals.put(kind, slice(0, 1), np.array([[value]]))
        totals.put(
            "values", slab.rows, np.broadcast_to(centred.per_row, slab.stored.shape[0])[:, None]
        )

    return products.gram(
        slabs, request.scaling, record, needs_probes=probes.Need(request.n_components)
    )


def _require_complete(n_values: Floats, n_seen: int, request: Request) -> Mask:
    """Return which samples have any value. No one slab shows a sample that lacks all of it."""
    if request.gaps.refuses and (lacking := (n_values > 0) & (n_values < n_seen)).any():
        raise MissingDataError(
            f"The data has gaps, in {lacking.sum():,} samples. Fill them, or pass "
            'missing="fill_mean" to fill them with the mean.'
        )
    require_samples(int(np.count_nonzero(n_values)), request.ddof)
    return n_values > 0


def costs(budget: Budget) -> Iterator[Cost]:
    m, k = budget.problem.shape[0], budget.k
    matrix, stack = 8 * m * m, 48 * (k + budget.problem.n_groups + 3) * budget.problem.widths.max()
    main = matrix_pass(budget, m, scratch=stack)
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


LAZY_GRAM = GRAM._replace(solve=solve, costs=costs, reason="no other fits")
