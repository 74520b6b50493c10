"""missing="iterate": fill the gaps from the modes and solve again, until the modes settle (DINEOF).

The first rounds hide some values, and find the number of modes that predicts those best. The
last rounds fill the true gaps from that many. The fills are never stored: each read makes them
anew from the last round's modes.
"""

from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from streampca._errors import PlanError
from streampca._math import eigen, filling, momentum
from streampca._math.arrays import Ints, divide
from streampca._math.fill_gaps import FillGaps
from streampca._math.gaps import FILL_MEAN, RAISE, GapPolicy
from streampca._math.holding_out import HoldOut
from streampca._math.modes import Filling, Modes, Solution, Validation
from streampca._math.scale import Request
from streampca._matrix.matrix import Matrix
from streampca._solvers import fills

_MOST_MODES = 40  # That fill gaps.
MOST_TRIALS, USUAL_TRIALS = 15, 6  # Rounds with hidden values,
USUAL_ROUNDS = 7  # and those after them.
_FIRST_MODES = 12
_NEGLIGIBLE = 0.01  # Of a squared error: what another mode must gain,
_WORTH_A_TRIAL = 0.04  # and what another trial must.
_TRIAL_MOMENTUM = 0.5
_TRIAL_TOLERANCE = 1e-2  # Of the randomized solver.
_PASSES_IN_A_ROUND = 20

Solve = Callable[[Matrix, Request], Solution]


def most_modes(m: int, n: int, memory: int) -> int:
    """Return how many modes may fill gaps. What they hold takes at most a quarter of the memory."""
    k = max(min(_MOST_MODES, min(m, n) - 1), 1)
    while k > 1 and held_bytes(m, n, k, has_whole_samples=m > n) > memory / 4:
        k -= 1
    return k


def fits_and_reads(trials: int, rounds: int, has_whole_samples: bool) -> tuple[int, int]:
    """The other reads are for the gaps, each trial's test and the error in the data's units."""
    fits = trials + rounds + 1
    return fits, trials + 2 + (0 if has_whole_samples else fits)


def held_bytes(m: int, n: int, k: int, has_whole_samples: bool) -> int:
    """A round holds the last one's modes, and each sample's equations unless slabs are whole."""
    return 64 * n * k + 16 * m + (0 if has_whole_samples else 48 * m * filling.width(k))


def solve(x: Matrix, request: Request, solver: Solve, most_rounds: int, memory: int) -> Solution:
    def one_round(matrix: Matrix, k: int, gaps: GapPolicy, tol: float | None = None) -> Solution:
        passes = x.passes.count + _PASSES_IN_A_ROUND
        asked = request._replace(n_components=k, gaps=gaps, tol=tol, max_passes=passes)
        return solver(matrix, asked)

    x = x.in_whole_rows() if fills.has_whole_samples(x) else x
    hold_out, present = fills.read_hold_out(x, request.seed)
    most = most_modes(*x.shape, memory)
    modes, noise = _cross_validated(
        x, hold_out, present, partial(one_round, tol=_TRIAL_TOLERANCE), most
    )
    validation = Validation(most, fills.read_misses(x, hold_out, _fill(modes, noise, present)))

    k, tol = len(modes.variance), request.tol or _settled(modes, noise)
    start, change, streak = modes, np.inf, 0
    for rounds in count(1):
        filled = x.map(fills.with_scores(x, _fill(start, noise, present)))
        # A feature whose values were all hidden has no modes yet.
        has_modes = modes.baseline.seen[present > 0].all()
        solution = one_round(filled, k, RAISE if has_modes else FILL_MEAN)
        has_gaps = (present[present > 0] < solution.counts.n_rows).any()
        last, change = change, momentum.change(start, solution.modes) if has_gaps else 0.0
        # Nesterov's momentum, which starts again whenever it has overshot.
        streak = streak + 1 if change < last else 1
        start = momentum.carried_on(modes, solution.modes, streak / (streak + 3))
        modes = solution.modes
        if change <= tol and has_modes:
            break
        if rounds == most_rounds:
            raise PlanError(
                f"The fills have not settled in {rounds} rounds: the modes last changed by "
                f"{change:.1e}, and tol is {tol:g}. Raise max_passes or tol, or leave out the "
                "samples and features that are mostly gaps."
            )
    if request.n_components != k:
        solution = one_round(filled, request.n_components, RAISE)
    # The fills' components stay orthonormal under the factor of the last round.
    factor = solution.modes.factor
    rescaled = modes.patterns * np.where(factor > 0, divide(modes.factor, factor), 1)
    return solution._replace(
        modes=solution.modes._replace(filling=Filling(modes.variance, rescaled, noise)),
        counts=solution.counts._replace(present=present),
        unit_scores=None,
        moments=None,
        rounds=(rounds, change, True),
        validation=validation,
    )


def _cross_validated(
    x: Matrix,
    hold_out: HoldOut,
    present: Ints,
    one_round: Callable[[Matrix, int, GapPolicy], Solution],
    most: int,
) -> tuple[Modes, float]:
    """Return the modes that predict the hidden values best, and their mean squared error in z.

    Each trial scores every number of modes, and the next fills the gaps from the best.
    """
    known, tried = x.map(hold_out), min(_FIRST_MODES, most)
    modes = one_round(known, tried, FILL_MEAN).modes
    noise, last = (modes.total_variance - modes.variance[0]) / x.shape[1], np.inf
    start = modes
    for trial in count(1):
        errors = fills.read_errors(x, hold_out, _fill(modes, noise, present))
        k = 1 + int(np.argmax(errors <= (1 + _NEGLIGIBLE) * errors.min()))
        chosen, noise = modes.select(slice(k)), float(errors[k - 1])
        wants_more = k == len(modes.variance) == tried < most
        if trial == MOST_TRIALS or not (wants_more or noise < (1 - _WORTH_A_TRIAL) * last):
            break
        filled = known.map(fills.with_scores(known, _fill(chosen, noise, present)))
        tried, last = min(max(2 * k, _FIRST_MODES), most), noise
        modes = one_round(filled, tried, RAISE).modes
        modes, start = momentum.carried_on(start, modes, _TRIAL_MOMENTUM), modes
    return chosen, noise


def _settled(modes: Modes, noise: float) -> float:
    """Return a change that is small beside the share of the variance that the fills get wrong.

    Further rounds would only fit the noise of the features that have few values.
    """
    missed = noise * np.count_nonzero(modes.factor > 0) / (modes.total_variance or 1)
    return float(np.clip(0.03 * missed, 1e-4, 3e-3))


def _fill(modes: Modes, noise: float, present: Ints) -> FillGaps:
    """Another machine's LAPACK may flip a mode, which would spoil the sums in a checkpoint."""
    signs = eigen.signs(modes.components, np.arange(len(modes.factor)))[:, None]
    signed = modes._replace(components=modes.components * signs, patterns=modes.patterns * signs)
    return FillGaps.of(signed, max(noise, 0), present)
