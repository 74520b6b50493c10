"""Several chunked dims read as one axis of the matrix, chunk after chunk."""

import math
from functools import reduce
from itertools import accumulate

import numpy as np

from streampca._math.arrays import Array, Ints
from streampca._matrix.source import Box, Chunks


class Axis:
    """Chunks are numbered in C order, and each is ravelled in C order."""

    def __init__(self, chunks: Chunks) -> None:
        lengths = [np.asarray(along, np.int64) for along in chunks]
        self.counts = tuple(map(len, chunks))
        self.shape = tuple(int(along.sum()) for along in lengths)
        self.sizes: Ints = reduce(np.multiply.outer, lengths, np.ones(1, np.int64)).ravel()
        self._edges = [[0, *accumulate(along.tolist())] for along in lengths]

    def __len__(self) -> int:
        return len(self.sizes)

    def index(self, chunk: int) -> tuple[int, ...]:
        index = []
        for count in reversed(self.counts):
            chunk, i = divmod(chunk, count)
            index.append(i)
        return tuple(index[::-1])

    def box(self, chunk: int) -> Box:
        return tuple(slice(x[i], x[i + 1]) for x, i in zip(self._edges, self.index(chunk)))

    @property
    def is_in_order(self) -> bool:
        """Whether only the first dim is cut, so that any run of chunks is one box."""
        return all(count == 1 for count in self.counts[1:])

    def run(self, chunks: range) -> Box:
        """Return the box from the start of one chunk to the end of another."""
        ends = zip(self.box(chunks[0]), self.box(chunks[-1]))
        return tuple(slice(first.start, last.stop) for first, last in ends)

    def positions(self) -> Ints:
        """Return where each entry would lie if the dims were ravelled whole."""
        whole = np.arange(math.prod(self.shape))
        if self.is_in_order:
            return whole
        whole = whole.reshape(self.shape)
        return np.concatenate([whole[self.box(chunk)].ravel() for chunk in range(len(self))])

    def places(self, index: tuple[Ints, ...]) -> Ints:
        """Return where the entries at these positions in the dims lie along this axis."""
        chunk = inside = np.zeros_like(index[0])
        for positions, count, along in zip(index, self.counts, map(np.array, self._edges)):
            i = along.searchsorted(positions, side="right") - 1
            chunk = chunk * count + i
            inside = inside * (along[i + 1] - along[i]) + positions - along[i]
        return (self.sizes.cumsum() - self.sizes)[chunk] + inside

    def indices(self, entries: slice | Ints) -> tuple[Ints, ...]:
        """Return the positions in the dims of some entries: the inverse of `places`."""
        entries = np.arange(entries.start, entries.stop) if isinstance(entries, slice) else entries
        if self.is_in_order:
            return np.unravel_index(entries, self.shape)
        ends = self.sizes.cumsum()
        chunk = ends.searchsorted(entries, side="right")
        inside, found = entries - (ends - self.sizes)[chunk], []
        for count, along in zip(self.counts[::-1], map(np.array, self._edges[::-1])):
            chunk, i = np.divmod(chunk, count)
            inside, place = np.divmod(inside, along[i + 1] - along[i])
            found.append(along[i] + place)
        return tuple(found[::-1])

    def ravelled(self, values: Array) -> Array:
        """Return values that broadcast against the dims, in the order of this axis."""
        return np.broadcast_to(values, self.shape).ravel()[self.positions()]
