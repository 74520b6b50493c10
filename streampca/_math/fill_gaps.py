"""The step that fills gaps from a set of modes."""

from typing import NamedTuple

from streampca._math.arrays import Floats, like, namespace, spans
from streampca._math.baseline import Baseline
from streampca._math.filling import PANEL_VALUES, RIDGE_OF_FILLS, normal_equations, solved, width
from streampca._math.slab import Slab
from streampca._math.steps import RemoveBaseline


class FillGaps(NamedTuple):
    """With no scores, slabs must hold whole samples. A sample with no values stays so."""

    baseline: Baseline
    patterns: Floats  # (k, n)
    matrix: Floats  # From `filling.operand`.
    scores: Floats | None  # (m, k)

    def __call__(self, slab: Slab) -> Slab:
        values = slab.values()
        xp, baseline = namespace(values), self.baseline.take(slab.columns)
        is_gap = xp.isnan(values) & xp.asarray(baseline.seen)
        if not is_gap.any():
            return slab
        slab = slab.holding(values if slab.is_copy else values.copy())
        patterns, matrix = like(self.patterns[:, slab.columns], values), like(self.matrix, values)
        k = len(patterns)
        for rows in spans(values.shape[0], max(PANEL_VALUES // max(width(k), values.shape[1]), 64)):
            part = slab._replace(
                stored=slab.stored[rows], samples=slab.samples.take(rows), is_copy=False
            )
            if self.scores is None:
                anomalies = RemoveBaseline(self.baseline, fills=False)(part)
                scores = solved(normal_equations(anomalies, matrix), k, RIDGE_OF_FILLS)
            else:
                scores = self.scores[slab.rows][rows]
            fills = baseline.restore(like(scores, values) @ patterns, part.samples)
            xp.copyto(part.stored, fills, where=is_gap[rows])
        return slab

    def for_columns(self, columns: slice) -> "FillGaps":
        assert self.scores is not None
        return self._replace(
            baseline=self.baseline.take(columns), patterns=self.patterns[:, columns]
        )
