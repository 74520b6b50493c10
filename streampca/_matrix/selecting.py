"""Make a selection, ours or Dask's, part of the read, so that nothing else is fetched."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from streampca._debugging import fast_paths_are_on
from streampca._fetch.ranges import Fetch
from streampca._math.arrays import Array, Mask
from streampca._matrix.graph import plain_source, stored_behind, traced, with_requests
from streampca._matrix.preprocessed import Preprocessed
from streampca._matrix.selected import Selected, is_run, with_nan
from streampca._matrix.source import (
    CHUNK_BYTES,
    Box,
    ChunkedSource,
    Chunks,
    Packed,
    Source,
    Wrapper,
    as_dask,
    unpacked,
)
from streampca._matrix.tracing import Operation


def selected(array: da.Array, indexers: Sequence[Any], masks: Sequence[Mask]) -> da.Array:
    """Indexers and masks are those of `Selected`."""
    if all(indexer is None for indexer in indexers):
        return array
    if (source := plain_source(array)) is not None:
        token = tokenize(array.name, indexers, masks)
        if isinstance(source, Preprocessed):
            source, indexers = source.keeping(indexers)
        if masks or any(indexer is not None for indexer in indexers):
            source = Selected(source, indexers, masks)
        return as_dask(source, token, like=da.utils.meta_from_array(array))
    for axis in reversed(range(array.ndim)):
        if (indexer := indexers[axis]) is not None:
            array = array[(slice(None),) * axis + (_as_slice(indexer),)]
    return reduce(lambda x, mask: da.where(mask, x, with_nan(x.dtype).type(np.nan)), masks, array)


def read_directly(array: da.Array) -> da.Array:
    """Return the same chunks from one source, if Dask would only select them or convert values."""
    is_derived = len(array.dask.layers) > 2 and array.size > 0
    if not (is_derived and fast_paths_are_on() and (found := traced(array))):
        return array
    origin, trace = found
    source = _source_of(origin)
    if source is None or not isinstance(da.utils.meta_from_array(array), np.ndarray):
        return array
    if trace.operations and source.density:  # Arithmetic might not keep sparse chunks as they are.
        return array
    indexers = [
        None if np.ndim(each) and len(each) == size and is_run(each) else each
        for each, size in zip(trace.positions, source.shape)
    ]
    direct = _AsDaskHasIt(Selected(source, indexers, ()), trace.operations, array)
    return as_dask(direct, tokenize(array.name))


class _AsDaskHasIt(Wrapper):
    """It keeps Dask's chunks, which a checkpoint records."""

    def __init__(self, array: Source, operations: Sequence[Operation], like: da.Array) -> None:
        super().__init__(array, like.dtype)
        self._operations, self._chunks, self.is_fixed = operations, like.chunks, True
        self.packed_bytes, self.reads_runs = array.packed_bytes, array.reads_runs

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        return self._chunks

    def decode(self, box: Box, fetch: Fetch) -> Array | Packed:
        block = self.array.decode(box, fetch)
        return Packed((block,), partial(_applied, self._operations)) if self._operations else block


def _applied(operations: Sequence[Operation], parts: tuple[Any, ...], within: Box) -> Array:
    return reduce(lambda x, operation: operation(x), operations, unpacked(parts[0], within))


def _source_of(origin: Any) -> Source | None:
    """Of another library's arrays, only zarr's tell how they are stored."""
    if isinstance(origin, Source):
        return with_requests(origin)
    [stored] = stored_behind(origin)
    if not (isinstance(stored, Source) and stored.shape == origin.shape):
        return None
    return with_requests(ChunkedSource(origin, tuple((length,) for length in stored.unit)))


def _as_slice(indexer: Any) -> Any:
    is_slice = np.ndim(indexer) and is_run(indexer)
    return slice(int(indexer[0]), int(indexer[-1]) + 1) if is_slice else indexer
