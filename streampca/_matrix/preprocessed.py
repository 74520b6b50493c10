"""An array with steps applied to each sample, or limits to each feature, as it is read."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from streampca._fetch.ranges import Fetch, Range
from streampca._math.arrays import Array, Floats, Ints, dense
from streampca._math.preprocessing import USUAL_TOTAL, Steps, clipped, preprocessed
from streampca._matrix.graph import plain_source
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Source, Wrapper, as_dask, unpacked


def with_steps(array: da.Array, steps: Steps, features: tuple[int, ...], dtype: str) -> da.Array:
    meta = da.utils.meta_from_array(array)
    # Checkpoints know an array by its name, which the usual steps give by their names alone.
    named = steps.names if steps.keep_zeros and steps.total == USUAL_TOTAL else steps
    if (source := plain_source(array)) is None:
        joined = array.rechunk(dict.fromkeys(features if steps.need_whole_samples else (), -1))
        apply = partial(preprocessed, steps=named, features=features, dtype=dtype)
        meta = meta if steps.keep_zeros or not hasattr(meta, "toarray") else meta.toarray()
        return joined.map_blocks(apply, dtype=dtype, meta=meta.astype(dtype))
    token = tokenize(array.name, tuple(named), features, dtype)
    return as_dask(Preprocessed(source, steps, features, dtype), token, like=meta)


def within_limits(array: da.Array, low: Floats, high: Floats, dtype: str) -> da.Array:
    """The limits broadcast against the array."""
    meta = da.utils.meta_from_array(array)
    if (source := plain_source(array)) is None:
        return array.map_blocks(
            partial(_clipped_chunk, low=low, high=high, dtype=dtype), meta=meta.astype(dtype)
        )
    token = tokenize(array.name, low, high, dtype)
    return as_dask(_Clipped(source, low, high, dtype), token, like=meta)


class Preprocessed(Wrapper):
    """If the steps need whole samples, the features are always read from end to end."""

    def __init__(self, array: Source, steps: Steps, features: tuple[int, ...], dtype: str) -> None:
        super().__init__(array, dtype)
        self._steps, self._features = steps, features
        self._whole = features if steps.need_whole_samples else ()
        self._kept: Ints | None = None
        self.unit = tuple(
            self.shape[i] if i in self._whole else n for i, n in enumerate(array.unit)
        )
        self.density = self.density if steps.keep_zeros else None

    def keeping(self, indexers: Sequence[Any]) -> tuple[Source, list[Any]]:
        """Take over any selection of features, to waste no step. Return the other indexers."""
        if (
            len(self._whole) != 1
            or self._kept is not None
            or np.ndim(indexers[self._whole[0]]) != 1
        ):
            return self, list(indexers)
        [axis], narrow = self._whole, copy(self)
        narrow._kept = kept = np.asarray(indexers[axis])
        narrow.shape, narrow.unit = (
            (*x[:axis], len(kept), *x[axis + 1 :]) for x in (self.shape, self.unit)
        )
        narrow.overread *= self.shape[axis] / len(kept)
        if not self._steps.keep_zeros:  # Only what is kept is made dense.
            narrow.overread = max(narrow.overread * (self.array.density or 1), 1)
        return narrow, [None if i == axis else each for i, each in enumerate(indexers)]

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        axes = range(self.ndim)[::-1] if axes is None else axes
        order = sorted(axes, key=lambda axis: axis not in self._whole)
        own = super().chunks(order, n_bytes)
        return tuple((self.shape[i],) if i in self._whole else x for i, x in enumerate(own))

    def requests(self, box: Box) -> Iterable[Range]:
        return self.array.requests(self._widened(box))

    def _widened(self, box: Box) -> Box:
        shape = self.array.shape
        return tuple(slice(0, shape[i]) if i in self._whole else x for i, x in enumerate(box))

    def decode(self, box: Box, fetch: Fetch) -> Array:
        block = unpacked(self.array.decode(self._widened(box), fetch))
        with np.errstate(invalid="ignore"):
            block = preprocessed(block, self._steps, self._features, self.dtype.name, self._kept)
        if all(box[i].stop - box[i].start == self.shape[i] for i in self._whole):
            return block
        return block[tuple(x if i in self._whole else slice(None) for i, x in enumerate(box))]


class _Clipped(Wrapper):
    def __init__(self, array: Source, low: Floats, high: Floats, dtype: str) -> None:
        super().__init__(array, dtype)
        self._limits = low, high
        self.density = self.density if (low <= 0).all() and (high >= 0).all() else None

    def decode(self, box: Box, fetch: Fetch) -> Array:
        block = unpacked(self.array.decode(box, fetch)).astype(self.dtype, copy=False)
        block = block if self.density is not None else dense(block)
        return clipped(block, *(_part(each, box) for each in self._limits))


def _clipped_chunk(
    chunk: Array, low: Floats, high: Floats, dtype: str, block_info: Any = None
) -> Array:
    box = tuple(slice(*span) for span in block_info[0]["array-location"])
    return clipped(chunk.astype(dtype), _part(low, box), _part(high, box))


def _part(limits: Floats, box: Box) -> Floats:
    return limits[tuple(span if n > 1 else slice(None) for span, n in zip(box, limits.shape))]
