"""Some positions along each axis of a source. Only the chunks that hold them are read."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from streampca._fetch.ranges import Fetch, Range
from streampca._math.arrays import Array, Ints, Mask, dense, namespace, take
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Packed, Source, Wrapper, unpacked

_WORTH_SKIPPING = 256 << 10  # Bytes. A shorter gap costs less to read than another call does.


class Selected(Wrapper):
    """An indexer is None, positions, or one position, which drops its axis.

    Values are NaN where any of the masks, which broadcast against the result, is False.
    """

    def __init__(self, array: Source, indexers: Sequence[Any], masks: Sequence[Mask]) -> None:
        super().__init__(array, with_nan(array.dtype) if masks else array.dtype)
        self._masks = masks
        self._positions = [
            np.arange(size) if indexer is None else np.atleast_1d(indexer)
            for indexer, size in zip(indexers, array.shape)
        ]
        self._axes = [i for i, x in enumerate(indexers) if x is None or np.ndim(x)]  # Those kept.
        self.shape = tuple(len(self._positions[axis]) for axis in self._axes)
        self.ndim = len(self.shape)
        self.unit = tuple(array.unit[i] if indexers[i] is None else 1 for i in self._axes)
        self.density = None if masks else array.density
        self.overread *= math.prod(map(self._overread, range(array.ndim)))
        # A plain box is read as the array is, and stays as packed.
        self._is_box = not masks and self.ndim == array.ndim and all(map(is_run, self._positions))
        if self._is_box or not array.packed_bytes:
            self.packed_bytes, self.reads_runs = array.packed_bytes, array.reads_runs
        # Values of a few bits are smaller with all their neighbours than once they are picked.
        self._stays_packed = 0 < array.packed_bytes < 1 and array.packed_bytes * self.overread < 1
        if self._stays_packed:
            self.packed_bytes = array.packed_bytes * self.overread

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        """What is left of each of the array's own."""
        own = self.array.chunks(None if axes is None else [self._axes[i] for i in axes], n_bytes)
        numbers = (np.cumsum(own[i]).searchsorted(self._positions[i], "right") for i in self._axes)
        edges = (np.flatnonzero(np.diff(each, prepend=-1, append=-1)) for each in numbers)
        return tuple(tuple(np.diff(each).tolist()) for each in edges)

    def as_codes(self) -> tuple[Source, int] | None:
        if self._masks or (found := self.array.as_codes()) is None:
            return None
        codes = self.around(found[0])
        codes.dtype = found[0].dtype
        return codes, found[1]

    def requests(self, box: Box) -> Iterator[Range]:
        if all(span.start < span.stop for span in box):
            for positions in itertools.product(*self._runs_in(box)):
                yield from self.array.requests(_around(positions))

    def decode(self, box: Box, fetch: Fetch) -> Array | Packed:
        if 0 in (shape := tuple(span.stop - span.start for span in box)):
            return np.empty(shape, self.dtype)
        if self._is_box:
            inside = [each[span] for each, span in zip(self._positions, box)]
            return self.array.decode(tuple(slice(int(x[0]), int(x[-1]) + 1) for x in inside), fetch)
        runs = self._runs_in(box)
        blocks = (self.array.decode(_around(each), fetch) for each in itertools.product(*runs))
        if self._stays_packed:
            return Packed(tuple(blocks), partial(self._picked, box, runs))
        return self._picked(box, runs, blocks, ())

    def _picked(
        self, box: Box, runs: list[list[Ints]], blocks: Iterable[Any], within: Box
    ) -> Array:
        shape = tuple(span.stop - span.start for span in box)
        block = self._gathered([], runs, iter(blocks))
        block = block if block.shape == shape else dense(block).reshape(shape)
        for mask in self._masks:
            xp, kept = namespace(block), np.broadcast_to(mask, self.shape)[box]
            block = xp.where(xp.asarray(kept), dense(block).astype(self.dtype), xp.nan)
        return unpacked(block, within)

    def _gathered(
        self, chosen: list[Ints], runs: list[list[Ints]], decoded: Iterator[Any]
    ) -> Array:
        """Join the runs of each axis after those for which one has been chosen."""
        if (axis := len(chosen)) < len(runs):
            blocks = [self._gathered([*chosen, run], runs, decoded) for run in runs[axis]]
            if len(blocks) == 1:
                return blocks[0]
            if scipy.sparse.issparse(blocks[0]):
                return (scipy.sparse.hstack if axis else scipy.sparse.vstack)(blocks, "csr")
            return np.concatenate(blocks, axis)
        block = unpacked(next(decoded))
        for axis, kept in enumerate(chosen):
            if not is_run(kept):
                index = (slice(None),) * axis + (kept - kept.min(),)
                is_dense = not scipy.sparse.issparse(block)
                block = take(block, index[-1], axis) if is_dense else block[index]
        return block

    def _runs_in(self, box: Box) -> list[list[Ints]]:
        positions = list(self._positions)
        for axis, span in zip(self._axes, box):
            positions[axis] = positions[axis][span]
        return [self._runs(each, axis) for axis, each in enumerate(positions)]

    def _runs(self, positions: Ints, axis: int) -> list[Ints]:
        """Split positions where whole stored chunks, or many bytes, lie between them."""
        array, unit = self.array, self.array.unit[axis]
        gaps = abs(np.diff(positions // unit)) - 1
        if not (array.is_fixed and math.prod(array.unit) > 1):
            across = (
                math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize * (array.density or 1)
            )
            gaps = gaps * unit * across // _WORTH_SKIPPING
        return np.split(positions, np.flatnonzero(gaps > 0) + 1)

    def _overread(self, axis: int) -> float:
        unit, runs = self.array.unit[axis], self._runs(self._positions[axis], axis)
        read = sum(unit * (run.max() // unit - run.min() // unit + 1) for run in runs)
        return float(min(read, self.array.shape[axis]) / len(self._positions[axis]))


def _around(positions: Sequence[Ints]) -> Box:
    return tuple(slice(int(each.min()), int(each.max()) + 1) for each in positions)


def is_run(positions: Ints) -> bool:
    return bool((np.diff(positions) == 1).all())


def with_nan(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" else np.dtype(float)
