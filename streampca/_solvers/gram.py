"""The gram solver: the m × m problem between samples, then one more read for the components."""

import math
from collections.abc import Iterator
from functools import partial

from streampca._math import eigen, products
from streampca._math.arrays import Floats
from streampca._math.eigen import Eigenpairs
from streampca._math.modes import Solution
from streampca._math.scale import Request, Scale
from streampca._math.totals import Totals
from streampca._matrix.matrix import Matrix
from streampca._run.costs import Budget, Cost, Solver, free_pass, one_pass, total_cost
from streampca._solvers import gaps

_MOST_READS = 6  # To gather whole features from chunks of whole samples.
_LARGEST_QR = 2**31 - 1


def solve(x: Matrix, request: Request) -> Solution:
    anomalies, scale, totals = read_gram(x, request)
    gram = totals.matrix((x.shape[0],) * 2)
    pairs = eigen.of_symmetric(gram, scale.n_modes + 1, request.product_rounding)
    del gram, totals
    return read_components(anomalies, scale, pairs.leading(scale.kept(pairs.values)))


def read_gram(
    x: Matrix, request: Request, basis: Floats | None = None
) -> tuple[Matrix, Scale, Totals]:
    """Find the baseline, and ZZᵀ or ZZᵀ·basis, in one read of whole columns."""
    offered = None
    if request.missing == "drop_samples":
        x, offered = gaps.complete_samples(x, gaps.read_features(x, request), request)
    statistic = partial(
        products.feature_moments_and_gram,
        refuses_gaps=gaps.stops_at_gaps(x, request.missing),
        scaling=request.scaling.relative(),
        basis=basis,
        keeps_loadings=x.passes.schedule.keeps_loadings,
    )
    totals = x.reduce("gram", statistic, whole="columns")
    anomalies, scale = gaps.anomalies(x, totals, request, offered)
    return anomalies, scale, totals


def read_components(anomalies: Matrix, scale: Scale, pairs: Eigenpairs) -> Solution:
    """Turn eigenvectors over samples into components."""
    vectors = anomalies.passes.keep(pairs.vectors.T.copy())
    totals = anomalies.reduce("components", partial(products.transpose_times, matrix=vectors))
    loadings = totals.matrix((anomalies.shape[1], vectors.shape[1]))
    del totals
    return Solution.of_samples(pairs, scale, loadings.T)


def order_with_components(order: int, budget: Budget) -> float:
    """The n × k components go through one QR, whose size LAPACK must be able to count."""
    return order if budget.problem.shape[1] * budget.k <= _LARGEST_QR else math.inf


def costs(budget: Budget) -> Iterator[Cost]:
    m, n = budget.problem.shape
    matrix, modes = 8 * m * m, 8 * n * budget.k
    free = (free_pass(budget, budget.k), 1 + (budget.missing == "drop_samples"))
    driver, order = max(2 * matrix + 16 * m * budget.k, 4 * modes), order_with_components(m, budget)
    for reads in range(1, _MOST_READS + 1 if budget.problem.is_direct else 2):
        main = one_pass(
            budget,
            "columns",
            shortest_slab=min(4 * m, 4096),
            flops=m + 30,
            result=matrix,
            scratch=matrix / 2,
            slab_copies=3,
            reads=reads,
        )
        gathered = f", gathered in {reads} reads" * (reads > 1)
        method = f"it builds one {m:,} × {m:,} matrix from whole features{gathered}"
        yield total_cost(
            budget, "columns", method, (main, 1), free, held=modes, driver=driver, order=order
        )


GRAM = Solver("gram", solve, costs, 32_000, whole="columns")
