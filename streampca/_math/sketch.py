"""A sketch: a root of the scatter, cut to its leading rows whenever it grows.

What is cut away is positive semidefinite. So a sketch's eigenvalues are lower bounds, and the sum
of the largest value lost in each cut bounds their error.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from streampca._math import eigen
from streampca._math.arrays import (
    Array,
    Floats,
    Ints,
    Mask,
    as_float,
    column_squares,
    divide,
    like,
    namespace,
    spans,
    to_host,
)
from streampca._math.eigen import Eigenpairs
from streampca._math.scale import Scaling
from streampca._math.statistic import Arrays, stored_as

_PANEL_VALUES = 1 << 21
_LEAST_WEIGHT = 1e-12  # Every feature needs some, for its loss to be bounded.


class Sketching(NamedTuple):
    """How to sketch. The scaling only chooses what to keep: the rows stay in the data's units."""

    size: int
    precision: str
    scaling: Scaling = Scaling()
    probes: Floats | None = None  # (p, n) vectors to multiply by the whole scatter on the way.

    def of(self, rows: Array, seen: Mask | slice = slice(None)) -> "Sketch":
        n, weights = rows.shape[1], self.scaling.weights
        weights = np.ones(n) if weights is None else np.fmax(weights[seen], _LEAST_WEIGHT)
        probes = np.zeros((0, n)) if self.probes is None else self.probes[:, seen]
        blocks, zeros = (as_float(rows[:0, :], self.precision),), np.zeros(n)
        fields = np.zeros(n, int) if self.scaling.fields is None else self.scaling.fields[seen]
        settings = (self.size, self.scaling.standardize, weights, fields, probes)
        sketch = Sketch(*settings, blocks, zeros, zeros, np.zeros_like(probes), 0.0).beside(rows)
        is_double = rows.dtype == namespace(rows).float64
        return sketch._replace(in_float64=float(sketch.squares.sum()) * is_double)


@stored_as("sketch")
class Sketch(NamedTuple):
    """With R the blocks stacked and S the scatter, 0 ⪯ S - RᵀR ⪯ diag(lost)."""

    size: int
    standardize: bool
    weights: Floats  # (n,)
    fields: Ints  # (n,) Each has the same say in what is kept.
    probes: Floats  # (p, n)
    blocks: tuple[Array, ...]
    squares: Floats  # (n,) the diagonal of S
    lost: Floats  # (n,)
    probed: Floats  # (p, n) probes·S
    in_float64: float  # How much of the squares came from slabs in float64.

    @property
    def matrix(self) -> Floats:
        """R, once `on_host` has made it one block."""
        [rows] = self.blocks
        return rows

    def emptied(self, n: int) -> "Sketch":
        probes = np.zeros((len(self.probes), n))
        return Sketching(self.size, self.matrix.dtype.name, probes=probes).of(np.zeros((0, n)))

    def beside(self, rows: Array) -> "Sketch":
        """Return the sketch with more rows, and none cut."""
        if 0 in rows.shape:
            return self
        squares = self.squares + to_host(column_squares(rows))[0]
        probed = self.probed
        if len(probed):
            probed = probed + to_host((like(self.probes, rows) @ rows.T) @ rows)
        rows = namespace(self.blocks[0]).asarray(rows, dtype=self.blocks[0].dtype)
        return self._replace(blocks=(*self.blocks, rows), squares=squares, probed=probed)

    def add(self, *others: "Sketch") -> "Sketch":
        total = self
        for other in others:
            lead = max(total, other, key=lambda each: (each.squares.any(), each.size))
            sums = (a + b for a, b in zip(total[5:], other[5:]))  # type: ignore[operator]
            total = Sketch(*lead[:5], *sums)  # type: ignore[arg-type]
        return total._cut() if total._height >= 2.5 * total.size else total

    def add_rows(self, rows: Floats) -> "Sketch":
        return self.beside(rows).add()

    def pooled(self, rows: Floats, *others: "Sketch") -> "Sketch":
        return self.beside(rows).add(*others).on_host()

    def merge(self, other: "Sketch") -> "Sketch":
        return self.add(other).on_host()

    def to_arrays(self) -> dict[str, Any]:
        return {
            "sketch": self.matrix,
            "sketch_size": self.size,
            "sketch_standardize": int(self.standardize),
            "sketch_weights": self.weights,
            "sketch_fields": self.fields,
            "sketch_probes": self.probes,
            "sketch_squares": self.squares,
            "sketch_lost": self.lost,
            "sketch_probed": self.probed,
            "sketch_in_float64": self.in_float64,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Sketch":
        return cls(
            size=int(arrays["sketch_size"]),
            standardize=bool(arrays["sketch_standardize"]),
            weights=arrays["sketch_weights"],
            fields=arrays["sketch_fields"],
            probes=arrays["sketch_probes"],
            blocks=(arrays["sketch"],),
            squares=arrays["sketch_squares"],
            lost=arrays["sketch_lost"],
            probed=arrays["sketch_probed"],
            in_float64=float(arrays["sketch_in_float64"]),
        )

    def on_host(self) -> "Sketch":
        cut = self._cut() if self._height > self.size else self
        rows = [to_host(block) for block in cut.blocks]
        return cut._replace(blocks=(np.concatenate(rows) if len(rows) > 1 else rows[0],))

    def diagonal(self) -> Floats:
        return self.squares

    def take(self, features: Ints) -> "Sketch":
        names = ("weights", "fields", "probes", "squares", "lost", "probed")
        taken = {name: getattr(self, name)[..., features] for name in names}
        return self._replace(blocks=(self.matrix[:, features],), **taken)

    def times(self, rows: Floats, features: Mask) -> Floats:
        return (rows @ self.matrix.T) @ self.matrix[:, features]

    def leading(self, factor: Floats, k: int, rounding: float) -> Eigenpairs:
        root = self.matrix[:, factor > 0] * factor[factor > 0]
        values, rotation = (x[: min(k, root.shape[1])] for x in eigen.eigh(root @ root.T))
        vectors = eigen.orthonormal_rows(rotation @ root) if len(values) else root[:0]
        # The error bound allows for these zeros, and is all that a sketch promises.
        values = np.where(values > 4 * rounding * values[:1], values, 0)
        return Eigenpairs(values, vectors, np.zeros(len(values)))

    def error_bound(self, factor: Floats) -> float:
        """Bound how far any eigenvalue of factor·S·factor lies from that of the sketch."""
        kept = np.einsum("ij,ij->j", self.matrix, self.matrix, dtype=float)
        # The products' rounding, in whichever direction.
        slack = 16 * np.finfo(self.matrix.dtype).eps * (factor**2 @ self.squares)
        by_trace = factor**2 @ np.maximum(self.squares - kept, 0)
        return float(min((factor**2 * self.lost).max(initial=0), by_trace) + slack)

    @property
    def _height(self) -> int:
        return sum(block.shape[0] for block in self.blocks)

    def _cut(self) -> "Sketch":
        """Take in about twice the size at a time, which costs least for each row."""
        shares = divide(self.weights, self.squares) if self.standardize else self.weights
        totals = np.bincount(self.fields, shares * self.squares)
        shares = divide(shares * (self.squares > 0), totals[self.fields])
        xp, first = namespace(self.blocks[0]), self.blocks[0]
        scale = like(np.sqrt(shares).clip(max=xp.finfo(first.dtype).max), first)
        shares, lost = to_host(scale).astype(float) ** 2, 0.0
        stack: list[Array] = []
        pieces = list(self._pieces())
        for number, piece in enumerate(pieces, 1):
            stack.append(piece)
            if sum(x.shape[0] for x in stack) >= 2.5 * self.size or number == len(pieces):
                kept, loss = _leading_rows(stack, scale, self.size)
                stack, lost = [kept], lost + loss
        return self._replace(blocks=tuple(stack), lost=self.lost + divide(lost, shares))

    def _pieces(self) -> Iterator[Array]:
        for block in (each for each in self.blocks if each.shape[0]):
            yield from (block[span, :] for span in spans(block.shape[0], 3 * self.size))


def _leading_rows(blocks: list[Array], scale: Array, size: int) -> tuple[Array, float]:
    """Return the leading combinations of the rows, and the largest eigenvalue that is lost."""
    xp, height, n = namespace(scale), sum(x.shape[0] for x in blocks), scale.shape[0]
    if xp is not np:
        rows = xp.concat(blocks, axis=0)
        scaled = rows * scale
        values, rotation = eigen.eigh(to_host(scaled @ scaled.T).astype(float))
        return like(rotation[:size], scale) @ rows, float(values[size:].max(initial=0))

    # On the host the rows are stacked a panel at a time, in memory that is used again.
    panels = spans(n, max(_PANEL_VALUES // height, 256))
    room = np.empty((height, max(x.stop - x.start for x in panels)), scale.dtype)

    def stacked(panel: slice) -> Array:
        pieces = [block[:, panel] for block in blocks]
        return np.concatenate(pieces, out=room[:, : panel.stop - panel.start])

    gram = np.zeros((height, height))
    for panel in panels:
        scaled = stacked(panel)
        scaled *= scale[panel]
        gram += scaled @ scaled.T
    values, rotation = eigen.eigh(gram)
    mixing = like(rotation[:size], scale)
    kept = np.empty((len(mixing), n), scale.dtype)
    for panel in panels:
        np.matmul(mixing, stacked(panel), out=kept[:, panel])
    return kept, float(values[size:].max(initial=0))
