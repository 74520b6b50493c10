"""Apply a model to one block: data to scores, and scores to data."""

from typing import NamedTuple

from streampca._math.arrays import Block, Floats, like, namespace
from streampca._math.baseline import Baseline, zero_gaps
from streampca._math.centring import refuse_infinity
from streampca._math.slabs import Panel, RowLabels, Slab

_SLAB_VALUES = 1 << 19


class Projector(NamedTuple):
    """The share of a projection that falls on one chunk of features."""

    baseline: Baseline
    matrix: Floats  # (n, k) in the precision of the scores; zero for features with no values
    fills_gaps: bool

    def __call__(self, block: Block, labels: RowLabels) -> Block:
        """Return partial scores, (rows, k). A sample that lacks a feature gets NaN.

        If gaps are filled instead, one more column counts the values of each sample.
        """
        n_features, k = self.matrix.shape
        parts = [
            self._project(Slab(stored, self.matrix.dtype.name, labels.take(rows), rows, columns))
            for rows, columns, stored, _ in Panel([[block]]).cut(
                0, max(_SLAB_VALUES // max(n_features, 1), 64)
            )
        ]
        if not parts:
            xp = namespace(block)
            shape = (block.shape[0], k + self.fills_gaps)
            return xp.zeros(shape, dtype=getattr(xp, self.matrix.dtype.name))
        return namespace(parts[0]).concat(parts, axis=0)

    def _project(self, slab: Slab) -> Block:
        values = slab.values()
        xp = namespace(values)
        anomalies = self.baseline.remove(values, slab.labels)
        live = self.baseline.live
        if self.fills_gaps:
            n_values = xp.count_nonzero(~xp.isnan(anomalies), axis=1, keepdims=True)
            anomalies = zero_gaps(anomalies)
        elif not live.all():
            anomalies = xp.where(xp.asarray(live), anomalies, 0.0)
        scores = anomalies @ like(self.matrix, anomalies)
        if not bool(xp.all(xp.isfinite(scores))):
            refuse_infinity(values, 0)
        if self.fills_gaps:
            return xp.concat([scores, xp.astype(n_values, scores.dtype)], axis=1)
        return scores


class Expander(NamedTuple):
    """The share of a reconstruction that falls on one chunk of features."""

    baseline: Baseline
    patterns: Floats  # (k, n) in the precision of the result
    shape: tuple[int, ...]  # of the chunk's n features

    def __call__(self, scores: Block, labels: RowLabels) -> Block:
        xp = namespace(scores)
        scores = xp.astype(scores, getattr(xp, self.patterns.dtype.name), copy=False)
        return self.baseline.restore(scores @ like(self.patterns, scores), labels)
