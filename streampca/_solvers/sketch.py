"""The sketch solver: the covariance solver on the leading rows of a root. One read, with bounds."""

from collections.abc import Iterator
from functools import partial

from streampca._math.sketch import Sketch
from streampca._run import costs as cost_of
from streampca._run.costs import Budget, Cost, PassCost, Solver
from streampca._solvers import covariance


def costs(budget: Budget) -> Iterator[Cost]:
    n, k = budget.problem.shape[1], budget.k
    free = (cost_of.free_pass(budget, 0), int(budget.gaps.fills))
    sizes = [min(size, n) for size in (max(8 * k, 256), max(4 * k, 128), 2 * k + 48, k + 16)]
    for rank, size in enumerate(sizes):
        method = f"it keeps {size:,} combinations of whole samples, and bounds the error"
        main, driver = (sketching(budget, "rows", size), 1), 8 * n * (4 * size + 4 * k)
        cost = cost_of.total_cost(
            budget, "rows", method, main, free, held=0, driver=driver, order=3 * size
        )
        schedule = cost.schedule._replace(block=size)
        yield cost._replace(schedule=schedule, rank=rank)


def sketching(budget: Budget, whole: str, size: int) -> PassCost:
    """The pass that sketches whole rows, or whole columns."""
    problem = budget.problem
    length = problem.shape[whole == "rows"]
    rows = problem.product_bytes * length * size
    result = rows + 8 * length * (20 + 2 * problem.n_groups * (whole == "rows"))
    flops = 7.5 * size + 300 * size**2 / length  # The second term is the small eigenproblems.
    scratch = 2.5 * rows + 48 * (4 * size) ** 2
    shortest = cost_of.shortest_for_products(problem, whole)
    return cost_of.one_pass(
        budget, whole, shortest_slab=shortest, flops=flops, result=result, scratch=scratch
    )


solve = partial(covariance.solve, form=Sketch)
SKETCH = Solver("sketch", solve, costs, 16_000, "rows", False, is_automatic=False, form=Sketch)
