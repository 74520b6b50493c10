"""Some positions along each axis of an array. Only the chunks that hold them are read."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.base import tokenize

from streampca._math.arrays import Array, Ints, Mask, dense, namespace, take
from streampca._matrix.graph import plain_source
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Source, as_dask

_WORTH_SKIPPING = 256 << 10  # Bytes. A shorter gap costs less to read than another call does.


def selected(array: da.Array, indexers: Sequence[Any], masks: Sequence[Mask]) -> da.Array:
    """An indexer is None, positions, or one position, which drops its axis.

    Values are NaN where any of the masks, which broadcast against the result, is False.
    """
    if all(indexer is None for indexer in indexers):
        return array
    if (source := plain_source(array)) is not None:
        token = tokenize(array.name, indexers, masks)
        return as_dask(
            Selected(source, indexers, masks), token, like=da.utils.meta_from_array(array)
        )
    for axis in reversed(range(array.ndim)):
        if (indexer := indexers[axis]) is not None:
            array = array[(slice(None),) * axis + (_as_slice(indexer),)]
    return reduce(lambda x, mask: da.where(mask, x, _float(x.dtype).type(np.nan)), masks, array)


class Selected(Source):
    def __init__(self, array: Source, indexers: Sequence[Any], masks: Sequence[Mask]) -> None:
        self.array, self._masks = array, masks
        self._positions = [
            np.arange(size) if indexer is None else np.atleast_1d(indexer)
            for indexer, size in zip(indexers, array.shape)
        ]
        self._axes = [i for i, x in enumerate(indexers) if x is None or np.ndim(x)]  # Those kept.
        shape = [len(self._positions[axis]) for axis in self._axes]
        dtype = _float(array.dtype) if masks else array.dtype
        unit = [array.unit[axis] if indexers[axis] is None else 1 for axis in self._axes]
        super().__init__(shape, dtype, unit, is_fixed=array.is_fixed)
        self.density = None if masks else array.density
        self.loaded_bytes *= array.loaded_bytes > 0
        self.overread = array.overread * math.prod(map(self._overread, range(array.ndim)))

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        """What is left of each of the array's own."""
        own = self.array.chunks(None if axes is None else [self._axes[i] for i in axes], n_bytes)
        numbers = (np.cumsum(own[i]).searchsorted(self._positions[i], "right") for i in self._axes)
        edges = (np.flatnonzero(np.diff(each, prepend=-1, append=-1)) for each in numbers)
        return tuple(tuple(np.diff(each).tolist()) for each in edges)

    def read(self, box: Box) -> Array:
        positions, shape = list(self._positions), tuple(span.stop - span.start for span in box)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        for axis, span in zip(self._axes, box):
            positions[axis] = positions[axis][span]
        block = self._gathered(positions, 0)
        block = block if block.shape == shape else dense(block).reshape(shape)
        for mask in self._masks:
            xp, kept = namespace(block), np.broadcast_to(mask, self.shape)[box]
            block = xp.where(xp.asarray(kept), dense(block).astype(self.dtype), xp.nan)
        return block

    def _gathered(self, positions: list[Ints], first: int) -> Array:
        for axis in range(first, len(positions)):
            if len(runs := self._runs(positions, axis)) > 1:
                each = ([*positions[:axis], run, *positions[axis + 1 :]] for run in runs)
                blocks = [self._gathered(part, axis + 1) for part in each]
                if scipy.sparse.issparse(blocks[0]):
                    return (scipy.sparse.hstack if axis else scipy.sparse.vstack)(blocks, "csr")
                return np.concatenate(blocks, axis)
        block = self.array.read(tuple(slice(int(x.min()), int(x.max()) + 1) for x in positions))
        for axis, kept in enumerate(positions):
            if not isinstance(_as_slice(kept), slice):
                index = (slice(None),) * axis + (kept - kept.min(),)
                is_dense = not scipy.sparse.issparse(block)
                block = take(block, index[-1], axis) if is_dense else block[index]
        return block

    def _runs(self, positions: list[Ints], axis: int) -> list[Ints]:
        """Split positions where whole stored chunks, or many bytes, lie between them."""
        array, unit = self.array, self.array.unit[axis]
        gaps = abs(np.diff(positions[axis] // unit)) - 1
        if not (array.is_fixed and math.prod(array.unit) > 1):
            across = (
                math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize * (array.density or 1)
            )
            gaps = gaps * unit * across // _WORTH_SKIPPING
        return np.split(positions[axis], np.flatnonzero(gaps > 0) + 1)

    def _overread(self, axis: int) -> float:
        unit, runs = self.array.unit[axis], self._runs(self._positions, axis)
        read = sum(unit * (run.max() // unit - run.min() // unit + 1) for run in runs)
        return float(min(read, self.array.shape[axis]) / len(self._positions[axis]))


def _as_slice(indexer: Any) -> Any:
    is_run = np.ndim(indexer) and (np.diff(indexer) == 1).all()
    return slice(int(indexer[0]), int(indexer[-1]) + 1) if is_run else indexer


def _float(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" else np.dtype(float)
