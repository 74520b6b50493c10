"""The svd solver: the covariance solver on a root of the scatter, merged by QR (TSQR).

It never squares the condition number, at several times the cost.
"""

from collections.abc import Iterator
from functools import partial

from streampca._math.scatter import RFactor
from streampca._run.costs import Budget, Cost, Solver
from streampca._solvers import covariance


def costs(budget: Budget) -> Iterator[Cost]:
    n = budget.problem.shape[1]
    yield covariance.cost_of_moments(
        budget,
        7,
        30 * n**3,
        shortest_slab=min(4 * n, 8192),
        flops=8 * n,
        scratch=32 * n * n,
        slab_copies=5,
    )


solve = partial(covariance.solve, form=RFactor)
SVD = Solver("svd", solve, costs, 23_000, "rows", is_automatic=False, is_double=True, form=RFactor)
