"""The covariance solver: one read for the moments, then one n × n eigenproblem.

Each slab of samples is centred and multiplied by its own transpose. A tree merges those scatters
into S, the scatter of all the anomalies. With D the features' scaling and weights, the components
are the leading eigenvectors of DSD.
"""

from collections.abc import Iterator
from typing import Any

from streampca._math import resolving, symmetric
from streampca._math.arrays import widen
from streampca._math.modes import MOST_FURTHER, Solution
from streampca._math.scale import Request, Scale
from streampca._math.scatter import Scatter
from streampca._math.sketch import Sketch
from streampca._matrix.matrix import Matrix
from streampca._run.costs import Budget, Cost, Solver, free_pass, one_pass, sparse_share, total_cost
from streampca._solvers.moments_pass import about_baseline, read_filled, read_moments


def solve(x: Matrix, request: Request, form: Any = Scatter) -> Solution:
    if request.gaps.fills:
        return modes_of(*read_filled(x, request, form))
    moments, request = read_moments(x, request, form)
    scatter, scale = about_baseline(moments, request, x.samples.n_groups)
    return modes_of(scatter, scale)._replace(moments=moments)


def modes_of(scatter: Any, scale: Scale) -> Solution:
    """`scatter` holds S as it is, as its R factor or as a sketch."""
    seen, total = scale.features.baseline.seen, scale.total or 1
    factor, is_sketch = scale.factor[seen], isinstance(scatter, Sketch)

    wanted = scale.n_modes + 1 + (MOST_FURTHER if is_sketch else 0)
    found = scatter.leading(factor, wanted, scale.request.product_rounding)
    pairs = found.leading(scale.kept(found.values[: scale.n_modes + 1]))
    if isinstance(scatter, Scatter):  # Squaring may have blurred the smallest modes.
        pairs = resolving.of_scatter(scatter.matrix, scatter.probes, pairs, scale)

    # Features of almost no weight get their patterns by regression on the scores.
    on_scores = scatter.times(widen(pairs.vectors, factor > 0) * factor, scale.low_weight[seen])
    if is_sketch:
        solution = Solution.of(pairs, scale, on_scores, scatter.error_bound(factor))
        return solution.with_further(found.values / total)
    concentration = scatter.squared_norm(factor / total**0.5)
    return Solution.of(pairs, scale, on_scores)._replace(concentration=concentration)


def costs(budget: Budget) -> Iterator[Cost]:
    problem, n = budget.problem, budget.problem.shape[1]
    flops, scratch = n * sparse_share(problem) ** 2, 8 * n * n * (3 if problem.is_sparse else 1)
    yield cost_of_moments(
        budget,
        2,
        symmetric.flops(n, budget.k),
        shortest_slab=min(4 * n, 4096),
        flops=flops,
        scratch=scratch,
    )


def cost_of_moments(budget: Budget, driver_copies: int, solving: float, **work: Any) -> Cost:
    n = budget.problem.shape[1]
    main = one_pass(budget, "rows", result=8 * n * n + 16 * n * budget.problem.n_groups, **work)
    free = (free_pass(budget, 0), int(budget.gaps.fills))
    method = f"it builds one {n:,} × {n:,} matrix from whole samples"
    driver = driver_copies * 8 * n * n + 32 * n * budget.k
    return total_cost(
        budget, "rows", method, (main, 1), free, held=0, driver=driver, order=n, flops=solving
    )


COVARIANCE = Solver("covariance", solve, costs, 32_000, whole="rows", form=Scatter)
