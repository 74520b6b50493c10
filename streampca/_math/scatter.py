"""Ways to hold the scatter S = XᵀX of residuals X: as it is, or as a root R with RᵀR = S.

`add` and `add_rows` may modify the sum that they are called on, and never their arguments.
"""

from typing import NamedTuple

import numpy as np

from streampca._math import eigen, probes, symmetric
from streampca._math.arrays import (
    Array,
    Floats,
    Ints,
    Mask,
    as_float,
    column_squares,
    dot,
    like,
    namespace,
    spans,
    to_host,
    triangular_factor,
)
from streampca._math.eigen import Eigenpairs

_CACHED_VALUES = 1 << 16


def squared_norm(matrix: Floats, factor: Floats) -> float:
    """Return the sum of the squared eigenvalues of factor·matrix·factor, from one triangle."""
    # One factor for all can wait until the end, unless the squares would then leave the range.
    is_plain = len(factor) > 0 and 1e-50 < factor.min() == factor.max() < 1e50
    total = 0.0
    for rows in spans(len(matrix), max(_CACHED_VALUES // max(len(matrix), 1), 1)):
        block = matrix[rows, rows.start :]
        block = block if is_plain else block * factor[rows.start :]
        corner = block[:, : len(block)]
        total += factor[rows] ** 2 @ (2 * np.vecdot(block, block) - np.vecdot(corner, corner))
    return float(total * factor[0] ** 2 if is_plain else total)


class Scatter(NamedTuple):
    matrix: Array  # (n, n)
    probes: Floats | None = None  # Of the same rows, unless some were added without.

    @classmethod
    def of(cls, rows: Array, seen: Mask | None = None) -> "Scatter":
        if isinstance(rows, np.ndarray) and len(rows) < 32:
            return cls(np.dot(rows.T.copy(), rows))  # The copy picks gemm, quicker if thin.
        return cls(dot(rows.T, rows))  # syrk

    def to_arrays(self) -> dict[str, Floats]:
        return {"scatter": self.matrix} | ({} if self.probes is None else {"probes": self.probes})

    def emptied(self, n: int) -> "Scatter":
        return Scatter(np.zeros((n, n)), probes.of(np.zeros((0, n))))

    def add(self, *others: "Scatter") -> "Scatter":
        total, probed = as_float(self.matrix, "float64"), self.probes
        for other in others:
            total += other.matrix
            probed = probes.added(probed, other.probes)
        return Scatter(total, probed)

    def add_rows(self, rows: Floats) -> "Scatter":
        total = self.add()
        return total.add(Scatter(self.of(like(rows, total.matrix)).matrix, self._probes_of(rows)))

    def pooled(self, rows: Floats, *others: "Scatter") -> "Scatter":
        """Return a new sum, of these and more rows."""
        return Scatter(self.of(rows).matrix, self._probes_of(rows)).add(self, *others)

    def on_host(self) -> "Scatter":
        return Scatter(to_host(self.add().matrix), self.probes)

    def diagonal(self) -> Floats:
        return to_host(namespace(self.matrix).linalg.diagonal(self.matrix)).astype(float)

    def take(self, features: Ints) -> "Scatter":
        probed = None if self.probes is None else self.probes[:, features]
        return Scatter(self.matrix[np.ix_(features, features)], probed)

    def times(self, rows: Floats, features: Mask) -> Floats:
        """Return some columns of rows·S."""
        return rows @ self.matrix[:, features]

    def leading(self, factor: Floats, k: int, rounding: float) -> Eigenpairs:
        """Solve factor·S·factor, leaving out the features whose factor is zero."""
        if factor.all():
            return symmetric.leading(self.matrix, k, rounding, factor)
        used = np.flatnonzero(factor)
        matrix = self.take(used).matrix
        matrix *= factor[used]
        matrix *= factor[used, None]
        return symmetric.leading(matrix, k, rounding)

    def squared_norm(self, factor: Floats) -> float:
        return squared_norm(self.matrix, factor)

    def _probes_of(self, rows: Floats) -> Floats | None:
        return None if self.probes is None else probes.of(rows)


class RFactor(NamedTuple):
    matrix: Array  # (any, n)

    @classmethod
    def of(cls, rows: Array, seen: Mask | None = None) -> "RFactor":
        return cls(rows)

    def to_arrays(self) -> dict[str, Floats]:
        return {"root": self.matrix}

    def emptied(self, n: int) -> "RFactor":
        return RFactor(np.zeros((0, n)))

    def add(self, *others: "RFactor") -> "RFactor":
        rows = [self.matrix, *(other.matrix for other in others)]
        return RFactor(triangular_factor(namespace(self.matrix).concat(rows, axis=0)))

    def add_rows(self, rows: Floats) -> "RFactor":
        return self.add(RFactor(like(rows, self.matrix)))

    def pooled(self, rows: Floats, *others: "RFactor") -> "RFactor":
        return RFactor(rows).add(self, *others)

    def on_host(self) -> "RFactor":
        height, width = self.matrix.shape
        return RFactor(to_host((self.add() if height > width else self).matrix))

    def diagonal(self) -> Floats:
        return np.einsum("ij,ij->j", self.matrix, self.matrix)

    def take(self, features: Ints) -> "RFactor":
        return RFactor(self.matrix[:, features])

    def times(self, rows: Floats, features: Mask) -> Floats:
        return (rows @ self.matrix.T) @ self.matrix[:, features]

    def leading(self, factor: Floats, k: int, rounding: float) -> Eigenpairs:
        return eigen.of_root(self.matrix[:, factor > 0] * factor[factor > 0], k)

    def squared_norm(self, factor: Floats) -> float:
        root = self.matrix * factor
        return squared_norm(root @ root.T, np.ones(len(root)))


class Diagonal(NamedTuple):
    """The scatter's diagonal alone, for samples of which only the baseline is wanted."""

    matrix: Floats  # (n,)

    @classmethod
    def of(cls, rows: Array, seen: Mask | None = None) -> "Diagonal":
        return cls(np.zeros(rows.shape[1]) if 0 in rows.shape else to_host(column_squares(rows))[0])

    def to_arrays(self) -> dict[str, Floats]:
        return {"diagonal": self.matrix}

    def emptied(self, n: int) -> "Diagonal":
        return Diagonal(np.zeros(n))

    def add(self, *others: "Diagonal") -> "Diagonal":
        return Diagonal(sum((other.matrix for other in others), self.matrix))

    def pooled(self, rows: Floats, *others: "Diagonal") -> "Diagonal":
        return self.of(rows).add(self, *others)

    def add_rows(self, rows: Floats) -> "Diagonal":
        return self.pooled(rows)

    def on_host(self) -> "Diagonal":
        return self

    def diagonal(self) -> Floats:
        return self.matrix

    def take(self, features: Ints) -> "Diagonal":
        return Diagonal(self.matrix[features])
