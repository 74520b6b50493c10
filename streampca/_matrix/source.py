"""Arrays that a task can read any part of by itself, and the chunks that suit them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple, Self

import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array
from numpy.typing import NDArray

from streampca._fetch.prefetch import Prefetch
from streampca._fetch.ranges import Fetch, Range, fetch_now
from streampca._locations.location import Folder, Location
from streampca._math.arrays import Array, dense, shifted
from streampca._matrix.limits import chunk_counts
from streampca._matrix.unwritten import Holes
from streampca._run import scheduler
from streampca._run.distance import most_ahead

CHUNK_BYTES = 32 << 20
Chunks = tuple[tuple[int, ...], ...]
Box = tuple[slice, ...]


class Packed(NamedTuple):
    """Values as compact as they were stored. Its parts are arrays, or are packed too."""

    parts: tuple[Any, ...]
    unpack: Callable[[tuple[Any, ...], Box], Array]


def unpacked(block: Any, within: Box = ()) -> Array:
    """Return the values, or only those in some spans of the first axes."""
    if isinstance(block, Packed):
        return block.unpack(block.parts, within)
    return block[within] if any(span != slice(None) for span in within) else block


class Source:
    """An array in two halves: the bytes that a box needs, and their decoding.

    Dask can index it, and passes read it with no graph at all. A box is slices with a start, a
    stop and no step.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        unit: Sequence[int] | None = None,
        *,
        is_fixed: bool = False,
    ) -> None:
        self.shape, self.ndim, self.dtype = tuple(map(int, shape)), len(shape), np.dtype(dtype)
        self.unit = tuple(unit or (1,) * self.ndim)  # The least that can be read on its own.
        self.is_fixed = is_fixed  # Whether to read one unit at a time, whatever the job.
        self.density: float | None = None  # The share of values stored, if blocks are sparse.
        self.inputs: tuple[Any, ...] = ()  # The sources, or the locations of files, that it reads.
        self.location: Location | None = None  # Of its requests, if it makes any.
        self.packed_bytes: float = self.dtype.itemsize  # For a value; 0 if a read costs nothing.
        self.overread: float = 1  # Values decoded for each one returned.
        self.warnings: Sequence[str] = ()  # What was said when it was opened.
        self.reads_runs = False  # Whether many chunks cost less in one read, and no more memory.

    @property
    def is_local(self) -> bool:
        return self.location is None or isinstance(self.location, Folder)

    def check(self, subject: str, absent_chunks: str) -> Holes | None:
        """Refuse what cannot be vouched for. Return the chunks that are to be taken as missing.

        `open_data` calls it for each array that it has chosen, before any read.
        """
        return None

    def as_codes(self) -> "tuple[Source, int] | None":
        """If its values are short integers with one fill, return them as stored, and that fill."""
        return None

    def requests(self, box: Box) -> Iterable[Range]:
        """Return the bytes that `decode` will fetch, in its order."""
        return ()

    def decode(self, box: Box, fetch: Fetch) -> Array | Packed:
        """Do the dear part of a read. The result may be kept for later passes."""
        raise NotImplementedError

    @contextmanager
    def fetching(self, boxes: Iterable[Box]) -> Iterator[Fetch]:
        """Yield what fetches ahead for these boxes, to be decoded in turn."""
        if self.is_local:
            yield fetch_now
        else:
            ranges = (each for box in boxes for each in self.requests(box))
            with Prefetch(ranges, most_ahead(scheduler.memory_of_a_thread())) as fetch:
                yield fetch

    def read(self, box: Box) -> Array:
        with self.fetching([box]) as fetch:
            return unpacked(self.decode(box, fetch))

    def __getitem__(self, key: Any) -> Array:
        key = key if isinstance(key, tuple) else (key,)
        box: list[slice] = []
        within: list[int | slice] = []
        for index, size in zip((*key, *[slice(None)] * self.ndim), self.shape):
            picked = range(size)[index]
            ends = [picked] if isinstance(picked, int) else [*picked[:1], *picked[-1:]]
            box.append(slice(min(ends, default=0), max(ends, default=-1) + 1))
            within.append(0 if isinstance(picked, int) else slice(None, None, picked.step))
        return dense(self.read(tuple(box)))[tuple(within)]

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        """Return chunks of whole units, grown along `axes` in turn; by default, last axis first."""
        if self.is_fixed:
            n_bytes = 0
        return grown_chunks(self.shape, self.unit, n_bytes / self.dtype.itemsize, axes)


class Wrapper(Source):
    """A source made from another. Unless it says otherwise, a box is the same box of that."""

    def __init__(self, array: Source, dtype: Any) -> None:
        super().__init__(array.shape, dtype, array.unit, is_fixed=array.is_fixed)
        self.array, self.location = array, array.location
        self.density, self.overread = array.density, array.overread

    def around(self, array: Source) -> Self:
        """Return it over another source of the same values."""
        wrapper = copy(self)
        wrapper.array, wrapper.location = array, array.location
        return wrapper

    def requests(self, box: Box) -> Iterable[Range]:
        return self.array.requests(box)

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        return self.array.chunks(axes, n_bytes * self.array.dtype.itemsize / self.dtype.itemsize)


class ArraySource(Source):
    """Anything that can be sliced: a NumPy, CuPy, SciPy, HDF5 or zarr array."""

    def __init__(self, array: Any, unit: Sequence[int] | None = None, **kwargs: bool) -> None:
        super().__init__(array.shape, array.dtype, unit, **kwargs)
        self.array = array
        if hasattr(array, "nnz"):
            self.packed_bytes = 0
            self.density = array.nnz / max(math.prod(self.shape), 1)

    def decode(self, box: Box, fetch: Fetch) -> Array:
        return self.array[box]


class ChunkedSource(ArraySource):
    """Another library's lazy array, in the chunks that it was opened with."""

    def __init__(self, array: Any, chunks: Chunks) -> None:
        super().__init__(array, [max(*along, 1) for along in chunks], is_fixed=True)
        self._chunks = chunks

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        return self._chunks

    def decode(self, box: Box, fetch: Fetch) -> Array:
        return unmasked(self.array[box])


def unmasked(block: Any) -> NDArray[Any]:
    """Return a NumPy array, with NaN for any masked values."""
    if isinstance(block := np.asanyarray(block), np.ma.MaskedArray):
        return np.ma.filled(block.astype(np.result_type(block.dtype, np.float32)), np.nan)
    return np.asarray(block)


def grown_chunks(
    shape: Sequence[int], unit: Sequence[int], values: float, axes: Sequence[int] | None = None
) -> Chunks:
    chunk = [max(min(step, size), 1) for step, size in zip(unit, shape)]
    for axis in reversed(range(len(shape))) if axes is None else axes:
        units = max(math.ceil(shape[axis] / chunk[axis]), 1)
        pieces = math.ceil(units / max(values // math.prod(chunk), 1))
        chunk[axis] = max(min(chunk[axis] * math.ceil(units / pieces), shape[axis]), 1)
    chunk_counts(shape, chunk)
    return tuple(_cut(int(size), int(length)) for size, length in zip(shape, chunk))


def _cut(size: int, length: int) -> tuple[int, ...]:
    count, rest = divmod(size, length)
    return (length,) * count + ((rest,) if rest or not count else ())


def overlaps_in(box: Box, unit: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Box, Box]]:
    """Yield each stored chunk that a box touches: its index, and their overlap in each."""

    def along(span: slice, step: int) -> Iterator[tuple[int, slice, slice]]:
        for i in range(span.start // step, -(-span.stop // step)):
            start, stop = max(span.start, i * step), min(span.stop, (i + 1) * step)
            yield (
                i,
                shifted(slice(start, stop), -i * step),
                shifted(slice(start, stop), -span.start),
            )

    return (tuple(zip(*each)) for each in itertools.product(*map(along, box, unit)))  # type: ignore[misc]


def as_dask(source: Source, token: str, chunks: Chunks | None = None, like: Any = None) -> da.Array:
    """Wrap a source. `token` must change whenever its values or its chunks could."""
    like = like if is_cupy_array(like) else np.empty(0)
    return da.from_array(
        source,
        chunks or source.chunks(),
        name=f"streampca-{token}",
        meta=np.empty_like(like, source.dtype, shape=(0,) * source.ndim),
        asarray=False,
        fancy=False,
    )
