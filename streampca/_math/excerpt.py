"""A few rows and columns of the matrix, which a pass copies out on its way."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from streampca._math.arrays import Array, Floats, Ints, to_host

Pieces = dict[tuple[int, int], Array]  # By their first row and column in the excerpt.


class Window(NamedTuple):
    """The rows and the columns of the matrix that are wanted, in order."""

    rows: Ints
    columns: Ints

    def pieces_of(self, chunks: Sequence[Sequence[Array]], top: int, left: int) -> Pieces:
        """Copy what is wanted of a grid of chunks that starts at this row and column."""
        pieces = {}
        across = list(_within(self.columns, left, [chunk.shape[1] for chunk in chunks[0]]))
        for i, first, rows in _within(self.rows, top, [row[0].shape[0] for row in chunks]):
            for j, start, columns in across:
                pieces[first, start] = _copied(chunks[i][j], rows, columns)
        return pieces

    def joined(self, pieces: Pieces) -> Floats:
        values = np.full((len(self.rows), len(self.columns)), np.nan)
        for (top, left), piece in pieces.items():
            values[top : top + piece.shape[0], left : left + piece.shape[1]] = piece
        return values


class Excerpted(NamedTuple):
    """The result of a statistic, and the pieces of the excerpt in the chunks that it read."""

    result: Any
    pieces: Pieces

    def merge(self, other: "Excerpted") -> "Excerpted":
        return Excerpted(self.result.merge(other.result), self.pieces | other.pieces)


def _within(wanted: Ints, start: int, lengths: list[int]) -> Iterator[tuple[int, int, Ints]]:
    """Yield each chunk that holds any, the number of its first, and their places in it."""
    edges = np.cumsum([start, *lengths])
    bounds = wanted.searchsorted(edges)
    for i in np.flatnonzero(np.diff(bounds)):
        yield int(i), int(bounds[i]), wanted[bounds[i] : bounds[i + 1]] - edges[i]


def _copied(chunk: Array, rows: Ints, columns: Ints) -> Array:
    """A run is taken as a slice, which is far quicker."""
    down, across = (
        slice(x[0], x[-1] + 1) if x[-1] - x[0] == len(x) - 1 else x for x in (rows, columns)
    )
    if not isinstance(down, slice) and not isinstance(across, slice):
        down = rows[:, None]
    piece = chunk[down, across]
    if not scipy.sparse.issparse(piece):
        return to_host(piece).copy()
    values, stored = np.zeros(piece.shape, piece.dtype), piece.tocoo()
    np.add.at(values, (stored.row, stored.col), stored.data)
    return values
