"""What xarray and Dask index in place of a `zarr.Array`, so that our reader does the reading."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streampca._math.arrays import Array
from streampca._matrix.selected import Selected
from streampca._matrix.source import Box, Source
from streampca._matrix.zarr_reader import ZarrReader


class ZarrStandIn:
    """`read` is given a source and a box of it. It may know of bytes that were fetched ahead."""

    def __init__(
        self, reader: ZarrReader, read: Callable[[Source, Box], Array] = Source.read
    ) -> None:
        self.reader, self._read = reader, read
        self.shape, self.dtype, self.ndim = reader.shape, reader.dtype, reader.ndim

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "reader":
            raise AttributeError(name)
        return getattr(self.reader.zarr_array, name)

    def __getitem__(self, key: Any) -> Any:
        """Index each axis on its own, as zarr's `oindex` does."""
        key = key if isinstance(key, tuple) else (key,)
        key = tuple(part for part in key if part is not Ellipsis)
        key += (slice(None),) * (self.ndim - len(key))
        spans = [range(size)[x] for x, size in zip(key, self.shape) if isinstance(x, slice)]
        if len(spans) == self.ndim and all(span.step == 1 for span in spans):
            box = tuple(slice(span.start, max(span.start, span.stop)) for span in spans)
            return self._read(self.reader, box)
        indexers = [_positions(part, size) for part, size in zip(key, self.shape)]
        if any(np.size(each) == 0 for each in indexers):
            return np.empty([len(each) for each in indexers if np.ndim(each)], self.dtype)
        chosen = Selected(self.reader, indexers, ())
        return self._read(chosen, tuple(slice(0, size) for size in chosen.shape))

    @property
    def oindex(self) -> "ZarrStandIn":
        return self

    @property
    def vindex(self) -> "_Points":
        return _Points(self)


class _Points:
    def __init__(self, array: ZarrStandIn) -> None:
        self._array = array

    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        along = [np.unique(each, return_inverse=True) for each in key]
        block = self._array[tuple(positions for positions, _ in along)]
        return block[tuple(x.reshape(np.shape(part)) for (_, x), part in zip(along, key))]


def _positions(part: Any, size: int) -> Any:
    if isinstance(part, slice):
        return np.arange(*part.indices(size))
    part = np.flatnonzero(part) if np.asarray(part).dtype == bool else np.asarray(part)
    return np.where(part < 0, part + size, part)
