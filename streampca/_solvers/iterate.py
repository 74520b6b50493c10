"""missing="iterate": fill the gaps from the modes and solve again, until the modes settle (DINEOF).

The fills are never stored. Each read makes them anew from the last round's modes.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from streampca._math import filling, products
from streampca._math.fill_gaps import FillGaps
from streampca._math.modes import Modes, Solution
from streampca._math.scale import Request
from streampca._math.steps import RemoveBaseline
from streampca._matrix.matrix import Matrix

USUAL_ROUNDS = 12
_SETTLED = 1e-4
_PASSES_IN_A_ROUND = 20


def solve(
    x: Matrix, request: Request, solver: Callable[[Matrix, Request], Solution], most_rounds: int
) -> Solution:
    def one_round(matrix: Matrix, missing: str) -> Solution:
        passes = x.passes.count + _PASSES_IN_A_ROUND
        found = solver(matrix, request._replace(missing=missing, tol=None, max_passes=passes))
        return found._replace(moments=None)

    x = x.in_whole_rows() if x.passes.schedule.whole == "rows" else x
    solution = first = one_round(x, "fill_mean")
    rounds, change, tol = 1, float(first.counts.has_gaps), request.tol or _SETTLED
    while change > tol and rounds < most_rounds:
        modes = solution.modes
        solution = one_round(_filled(x, modes), "raise")
        rounds, change = rounds + 1, _change(modes, solution.modes)
    return solution._replace(
        counts=first.counts, unit_scores=None, rounds=(rounds, change, change <= tol)
    )


def _filled(x: Matrix, modes: Modes) -> Matrix:
    k, matrix, scores = len(modes.variance), filling.operand(modes), None
    if x.passes.schedule.whole != "rows":  # No slab sees a whole sample.
        anomalies = x.map(RemoveBaseline(modes.baseline, fills=False))
        statistic = partial(products.times, matrix=matrix, product=filling.normal_equations)
        equations = anomalies.reduce("scores", statistic).matrix((x.shape[0], filling.width(k)))
        scores = filling.solved(equations, k, filling.RIDGE_OF_FILLS)
    return x.map(FillGaps(modes.baseline, modes.patterns, matrix, scores))


def _change(old: Modes, new: Modes) -> float:
    """Return the relative distance between the covariances that the two sets of modes explain."""
    overlap = np.nan_to_num(old.components) @ np.nan_to_num(new.components).T
    a, b = old.variance, new.variance
    return (abs(float(a @ a + b @ b - 2 * a @ overlap**2 @ b)) / float(b @ b or 1)) ** 0.5
