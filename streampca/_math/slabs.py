"""Cut the chunks that a task holds into slabs sized for the cache and for BLAS."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from streampca._math.arrays import Block, Floats, Ints, as_float, dense, namespace

_CACHED_VALUES = 1 << 16


class RowLabels(NamedTuple):
    """What the baseline of each sample depends on. None where it does not."""

    group: Ints | None = None
    time: Floats | None = None

    def take(self, index: Any) -> "RowLabels":
        return RowLabels(*(None if labels is None else labels[index] for labels in self))  # type: ignore[arg-type]


class Slab(NamedTuple):
    """A rectangle of the samples × features matrix, and where it lies."""

    stored: Block  # As read: of any type, and perhaps sparse.
    precision: str
    labels: RowLabels
    rows: slice
    columns: slice
    is_copy: bool = False  # Whether `stored` was put together for this slab alone.

    @property
    def has_labels(self) -> bool:
        return any(labels is not None for labels in self.labels)

    def values(self) -> Block:
        """Return the slab dense, in the precision of the products. Do not modify it."""
        return as_float(dense(self.stored), self.precision)

    def owns(self, values: Block) -> bool:
        """Whether `values()` gave an array that may be modified after all."""
        return self.is_copy or values is not self.stored


class Panel:
    """A grid of 2-D tiles that reads as one matrix without being copied into one."""

    def __init__(self, tiles: Sequence[Sequence[Block]]) -> None:
        self._tiles = tiles
        self._row_edges = np.cumsum([0, *(row[0].shape[0] for row in tiles)])
        self._column_edges = np.cumsum([0, *(tile.shape[1] for tile in tiles[0])])
        self.shape = (int(self._row_edges[-1]), int(self._column_edges[-1]))

    def cut(self, axis: int, length: int) -> Iterator[tuple[slice, slice, Block, bool]]:
        """Yield (rows, columns, values, is_copy), at most `length` along `axis`, whole across."""
        if 0 in self.shape:
            return
        for span in spans(self.shape[axis], length):
            whole = slice(0, self.shape[1 - axis])
            rows, columns = (span, whole) if axis == 0 else (whole, span)
            across = list(_overlaps(self._column_edges, columns))
            strips = [
                _join([self._tiles[i][j][down, along] for j, along in across], axis=1)
                for i, down in _overlaps(self._row_edges, rows)
            ]
            yield rows, columns, _join(strips, axis=0), len(strips) * len(across) > 1


def spans(size: int, longest: int) -> list[slice]:
    """Split a range evenly, at multiples of 64 where they are short next to a span."""
    count = -(-size // longest)
    unit = 64 if longest >= 1024 else 1
    edges = [size * i // count // unit * unit for i in range(count)]
    return [slice(start, stop) for start, stop in pairwise([*edges, size])]


def cache_pieces(values: Block, shortest: int) -> list[slice]:
    """Split rows so that temporaries stay in the CPU's cache. A GPU takes them all at once."""
    n_rows, n_columns = values.shape
    rows = max(_CACHED_VALUES // n_columns, shortest) if isinstance(values, np.ndarray) else n_rows
    return spans(n_rows, rows)


def _overlaps(edges: Ints, span: slice) -> Iterator[tuple[int, slice]]:
    """Yield each tile that a span touches, and the part of it that is touched."""
    first = int(np.searchsorted(edges, span.start, side="right")) - 1
    for tile in range(first, int(np.searchsorted(edges, span.stop))):
        start, stop = int(edges[tile]), int(edges[tile + 1])
        if start < stop:
            yield tile, slice(max(span.start - start, 0), min(span.stop, stop) - start)


def _join(pieces: list[Block], axis: int) -> Block:
    if len(pieces) == 1:
        return pieces[0]
    if all(map(scipy.sparse.issparse, pieces)):
        return (scipy.sparse.hstack if axis else scipy.sparse.vstack)(pieces, format="csr")
    pieces = [dense(piece) for piece in pieces]
    return namespace(pieces[0]).concat(pieces, axis=axis)
