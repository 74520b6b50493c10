"""Remove a baseline from series that are in memory, each fitted on samples of its own."""

import numpy as np
import scipy.sparse

from streampca._math.arrays import Floats, Ints, divide
from streampca._math.slab import Samples

_COLLINEAR = 1e-9  # The share of a covariate's length below which nothing is left of it.


def indicators(group: Ints | None, n_rows: int, n_groups: int) -> scipy.sparse.csc_array:
    """Return the (g, m) matrix whose product with some samples sums each group."""
    group = np.zeros(n_rows, int) if group is None else group
    return scipy.sparse.csc_array(
        (np.ones(n_rows), group, np.arange(n_rows + 1)), (n_groups, n_rows)
    )


class BaselineFit:
    """Least squares on groups and covariates, under each of b columns of weights.

    A sample of no weight takes no part in the fit, and still has the baseline removed.
    """

    def __init__(self, samples: Samples | None, weight: Floats) -> None:
        """`weight` is (m, b), and replaces the samples' own. With no samples, none is fitted."""
        self.weight = weight
        self.rank = np.zeros(weight.shape[1], int)  # The degrees of freedom that it takes.
        self._groups, self._basis = None, list[Floats]()
        if samples is None:
            return
        self._groups = indicators(samples.group, len(weight), samples.n_groups)
        self._sizes = self._groups @ weight
        self.rank += np.count_nonzero(self._sizes, axis=0)
        for covariate in () if samples.covariates is None else samples.covariates.T:
            covariate = (covariate - covariate.mean())[:, None]
            left = self.remove(covariate)
            length = np.sqrt(self.squares(left))
            length[length <= _COLLINEAR * np.sqrt(self.squares(covariate))] = 0
            self._basis.append(divide(left, length))
            self.rank += length > 0

    def remove(self, values: Floats) -> Floats:
        """Return the residuals of (m, b) or (m, 1) values; or of any number, if b is 1."""
        if self._groups is None:
            return values
        for _ in range(2):  # The second round removes the rounding of the first.
            means = divide(self._groups @ (self.weight * values), self._sizes)
            values = values - self._groups.T @ means
            for unit in self._basis:
                values -= unit * (self.weight * unit * values).sum(axis=0)
        return values

    def squares(self, values: Floats) -> Floats:
        return (self.weight * values**2).sum(axis=0)
