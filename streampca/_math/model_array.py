"""All that a model knows of some features, as the rows of one array that can stay lazy."""

from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Floats, like, to_host
from streampca._math.baseline import Baseline
from streampca._math.features import measure
from streampca._math.products import anomalies_of
from streampca._math.scale import Scaling
from streampca._math.slab import Slab


class ModelArray(NamedTuple):
    """The rows are k patterns, the groups' means, the slopes, the factor and the variance."""

    k: int
    n_groups: int
    origin: Floats  # (p,) of the covariates

    @property
    def rows(self) -> dict[str, slice | int]:
        means = self.k + self.n_groups
        return {
            "patterns": slice(0, self.k),
            "mean": slice(self.k, means),
            "slope": slice(means, -2),
            "factor": -2,
            "feature_variance": -1,
        }

    @property
    def height(self) -> int:
        return self.k + self.n_groups + len(self.origin) + 2

    def of(self, slab: Slab, to_patterns: Floats, scaling: Scaling, divisor: int) -> Floats:
        """Return the stack of a slab of whole columns. Patterns are (m, k) sums of anomalies."""
        measured = measure(slab) or measure(slab := slab.in_float64())
        assert measured is not None
        moments, centred = measured
        baseline = Baseline.side_by_side([moments.baseline(self.n_groups)], self.origin)
        squares, c = moments.varying_squares(), anomalies_of(slab, moments, centred)
        factor = scaling.factor(squares, baseline.seen, baseline.mean[0], slab.columns)
        factor *= np.sqrt(divisor) if scaling.standardize else 1
        patterns = to_host(like(to_patterns, c).T @ c) * (squares > 0)
        stack = np.vstack([patterns, baseline.mean, baseline.slope, factor, squares / divisor])
        stack[:, ~baseline.seen] = np.nan
        return stack

    def baseline(self, stack: Floats) -> Baseline:
        return Baseline(stack[self.rows["mean"]], stack[self.rows["slope"]], self.origin)

    def to_scores(self, stack: Floats) -> Floats:
        """Return the (n, k) matrix that takes anomalies to scores."""
        return np.nan_to_num(stack[: self.k] * stack[self.rows["factor"]] ** 2).T
