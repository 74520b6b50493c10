"""The step that fills gaps from a set of modes."""

from typing import NamedTuple

import numpy as np

from streampca._math import filling
from streampca._math.arrays import Array, Floats, Ints, divide, like, namespace, spans
from streampca._math.baseline import Baseline
from streampca._math.least_squares import PANEL_VALUES, Prior
from streampca._math.modes import Modes
from streampca._math.slab import Slab
from streampca._math.steps import RemoveBaseline


class FillGaps(NamedTuple):
    """With no scores, slabs must hold whole samples. A sample with no values stays so."""

    baseline: Baseline
    patterns: Floats  # (k, n)
    matrix: Floats  # From `filling.operand`.
    penalty: Floats  # (k,)
    scores: Floats | None = None  # (m, k)

    @classmethod
    def of(cls, modes: Modes, noise: float, present: Ints) -> "FillGaps":
        """`noise` is a value's variance in z about the modes, and `present` counts values."""
        penalty = Prior.of(modes.variance, modes.n_samples).penalty(noise)
        patterns = modes.patterns * _trust(modes, noise, present)
        return cls(modes.baseline, patterns, filling.operand(modes), penalty)

    def __call__(self, slab: Slab) -> Slab:
        values = slab.values()
        xp, baseline = namespace(values), self.baseline.take(slab.columns)
        is_gap = xp.isnan(values) & xp.asarray(baseline.seen)
        if not is_gap.any():
            return slab
        slab = slab.holding(values if slab.is_copy else values.copy())
        patterns = like(self.patterns[:, slab.columns], values)
        width = max(filling.width(len(patterns)), values.shape[1])
        for rows in spans(values.shape[0], max(PANEL_VALUES // width, 64)):
            part = slab._replace(
                stored=slab.stored[rows], samples=slab.samples.take(rows), is_copy=False
            )
            if self.scores is None:
                scores = filling.solved(self.equations(part), self.penalty)
            else:
                scores = self.scores[slab.rows][rows]
            fills = baseline.restore(like(scores, values) @ patterns, part.samples)
            xp.copyto(part.stored, fills, where=is_gap[rows])
        return slab

    def equations(self, slab: Slab) -> Array:
        """Return a slab's part of the normal equations, which float32 could leave indefinite."""
        anomalies = RemoveBaseline(self.baseline, fills=False)(slab.in_float64())
        return filling.normal_equations(
            anomalies, like(self.matrix[slab.columns], anomalies.stored)
        )

    def for_columns(self, columns: slice) -> "FillGaps":
        assert self.scores is not None
        return self._replace(
            baseline=self.baseline.take(columns), patterns=self.patterns[:, columns]
        )


def _trust(modes: Modes, noise: float, present: Ints) -> Floats:
    """Return what shrinks each mode's part of each feature's fills, as a ridge would.

    Without it, the loadings of a feature with few values grow from round to round to fit its noise.
    """
    # The loadings' prior variance is the mode's own, spread evenly over the features. Half of
    # that ridge predicts real fields as well as the whole, and lowers the variances less.
    ridge = divide(noise * np.count_nonzero(modes.factor > 0) / modes.n_samples, modes.variance)
    gaps_per_value = (modes.n_samples - present).clip(0) / present.clip(1)
    return 1 / (1 + np.outer(ridge / 2, gaps_per_value))
