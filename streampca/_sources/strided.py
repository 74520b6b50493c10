"""An array that lies in a file as plain bytes: in npy, netCDF 3, or HDF5 without chunks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from streampca._fetch.ranges import WIDEST_GAP, Fetch, Range, cut_short, fetch_now
from streampca._math.arrays import shifted, spans
from streampca._matrix.source import Box
from streampca._sources.files import File, FileSource
from streampca._sources.parts import present

_MOST_MAPPED = 16 << 20
_MOST_MAPS = 64  # Each holds a file descriptor while any view of it lives. Further reads copy.
_maps: "WeakSet[Any]" = WeakSet()


def c_strides(shape: Sequence[int], item_size: int) -> tuple[int, ...]:
    return tuple(item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Strided(FileSource):
    """A local one is mapped anew for each read, so that used pages do not count as memory."""

    def __init__(
        self, file: File, shape: Sequence[int], dtype: Any, offset: int, strides: Sequence[int]
    ) -> None:
        self._stored_type = np.dtype(dtype)
        super().__init__(file, shape, self._stored_type.newbyteorder("="))
        self._offset, self._strides = offset, tuple(strides)
        self.packed_bytes *= not (file.is_local and self._stored_type.isnative)  # Pages are kept.
        if 0 not in self.shape and offset + self._extent(self.shape) > file.size:
            raise cut_short(file.name)

    def requests(self, box: Box) -> Iterator[Range]:
        return (stored for _, stored in self._runs(box))

    def decode_file(self, box: Box, fetch: Fetch) -> NDArray[Any]:
        shape = tuple(span.stop - span.start for span in box)
        if self.file.is_local and fetch is fetch_now and 0 not in shape:
            is_thin = self._extent(shape) > max(
                64 * self.dtype.itemsize * math.prod(shape), _MOST_MAPPED
            )
            return self._copied(box) if is_thin else self._mapped(box)
        values = np.empty(shape, self.dtype)
        for part, stored in self._runs(box):
            target, data = values[part] if part else values, present(fetch(stored), stored)
            target[...] = np.ndarray(target.shape, self._stored_type, data, 0, self._strides)
        return values

    def _copied(self, box: Box) -> NDArray[Any]:
        """Linux maps the pages around each one that is touched, so a thin box goes in pieces."""
        values = np.empty([span.stop - span.start for span in box], self.dtype)
        axis = max(range(self.ndim), key=lambda i: self._strides[i] * (values.shape[i] > 1))
        for span in spans(values.shape[axis], max(_MOST_MAPPED // self._strides[axis], 1)):
            piece = (*box[:axis], shifted(span, box[axis].start), *box[axis + 1 :])
            values[(slice(None),) * axis + (span,)] = self._mapped(piece)
        return values

    def _mapped(self, box: Box) -> NDArray[Any]:
        size = self._extent(self.shape)
        mapped = np.memmap(self.file.name, np.uint8, "r", self._offset, size)
        values = np.ndarray(self.shape, self._stored_type, mapped, 0, self._strides)
        values = values[box] if box else values
        if len(_maps) >= _MOST_MAPS or not (self._stored_type.isnative and values.flags.aligned):
            return np.array(values, self.dtype)
        _maps.add(mapped.base)
        return values

    def _extent(self, shape: Sequence[int]) -> int:
        """Return the bytes from the start of a box's first value to the end of its last."""
        return self.dtype.itemsize + sum((n - 1) * step for n, step in zip(shape, self._strides))

    def _runs(self, box: Box) -> Iterator[tuple[Box, Range]]:
        """Yield parts of a box that have no wide gap in them, each with its bytes."""
        shape = [span.stop - span.start for span in box]
        if 0 in shape:
            return
        run, outer = [1] * self.ndim, sorted(range(self.ndim), key=lambda i: -self._strides[i])
        while outer and (
            shape[outer[-1]] == 1 or self._strides[outer[-1]] - self._extent(run) <= WIDEST_GAP
        ):
            axis = outer.pop()
            run[axis] = shape[axis]
        first = self._offset + sum(span.start * step for span, step in zip(box, self._strides))
        part, size, whole = [slice(None)] * self.ndim, self._extent(run), self.file.range(0, 0)
        for index in np.ndindex(*(shape[axis] for axis in outer)):
            start = first
            for axis, i in zip(outer, index):
                part[axis], start = slice(i, i + 1), start + i * self._strides[axis]
            yield tuple(part), whole.span(start, start + size)
