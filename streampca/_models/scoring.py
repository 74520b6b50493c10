"""The lazy scores of matched data, for a model in memory."""

import dask.array as da
import numpy as np

from streampca._math import gap_sums
from streampca._math.arrays import Floats
from streampca._math.gap_sums import GapSums
from streampca._math.least_squares import Prior
from streampca._math.modes import Modes
from streampca._math.steps import RemoveBaseline
from streampca._matrix.gappy import Scoring, finished_rows, within_memory
from streampca._matrix.matrix import Matrix
from streampca._models.matched import Matched


def anomalies(given: Matched, modes: Modes) -> Matrix:
    """Gaps stay NaN."""
    numbers = given.numbers
    variance = modes.feature_variance[numbers]
    return given.matrix.map(RemoveBaseline.of(given.baseline.take(numbers), variance, fills=False))


def gappy_scores(
    given: Matched, modes: Modes, missing: str, noise: float | None = None
) -> da.Array:
    """Return (*samples, k) scores. With `noise`, gappy samples get a ridge for that variance."""
    sums, scoring = sums_of(given, modes, missing)
    scores = finished_rows(sums, scoring._replace(noise=noise).scores, len(modes.variance))
    return scores.astype(given.matrix.precision)


def sums_of(
    given: Matched, modes: Modes, missing: str, residual: tuple[Floats, Floats] | None = None
) -> tuple[da.Array, Scoring]:
    """Return each sample's sums, and what makes scores of them.

    If squares are wanted too, `residual` holds each feature's factor and its variance in z.
    """
    x, numbers = anomalies(given, modes), given.numbers
    k, layout = len(modes.variance), GapSums(len(modes.variance), None)
    if missing == "least_squares":
        layout = within_memory(GapSums.shortest(k, len(numbers)), x.fields[0])
    # Solving magnifies rounding, and so does a difference of squares.
    if missing == "least_squares" or residual is not None:
        x = x.in_float64()
    layout = layout._replace(has_squares=residual is not None)

    vectors = np.nan_to_num(modes.components.T[numbers], copy=False)
    to_scores = vectors * np.nan_to_num(modes.factor[numbers, None])
    factor, variance = residual or (modes.factor, np.zeros(len(numbers)))
    seen = modes.baseline.seen[numbers]
    operand = gap_sums.operand(to_scores, seen, factor[numbers], variance[numbers])
    sums = x.project(operand, layout.of, layout.width)
    prior = Prior.of(modes.variance, modes.n_samples)
    return sums, Scoring(layout, missing, prior, vectors if layout.record == "bits" else None)
