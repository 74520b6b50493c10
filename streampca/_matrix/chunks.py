"""Chunked N-D arrays seen as one grid of 2-D chunks.

No array is ever reshaped or stacked in Dask, which would shuffle chunks. Each chunk is ravelled
inside its task, and `column_positions` undoes the resulting order afterwards.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import accumulate
from typing import Any

import numpy as np

from streampca._debugging import fast_paths_are_on
from streampca._fetch.ranges import Fetch, Range
from streampca._math.arrays import Array, Ints, shifted
from streampca._math.slab import Samples
from streampca._matrix.axis import Axis
from streampca._matrix.fields import Field, ravel_chunk
from streampca._matrix.graph import plain_source
from streampca._matrix.limits import require_few_chunks
from streampca._matrix.slabs import overlaps
from streampca._matrix.source import Box, Packed, Source, unpacked

_GUESSED_CHUNK_VALUES = 16 << 20  # For chunks of unknown length: Dask's usual 128 MiB.


class ChunkGrid:
    """All that a task needs to know of the stored matrix. It holds no graph."""

    def __init__(self, fields: Sequence[Field], samples: Samples) -> None:
        sample_chunks = fields[0].chunks(fields[0].sample_axes)
        if not np.isfinite(fields[0].array.size):
            guess = max(_GUESSED_CHUNK_VALUES // fields[0].n_features, 1)
            sample_chunks = tuple(
                tuple(guess if math.isnan(size) else size for size in along)
                for along in sample_chunks
            )
        for field in fields:
            require_few_chunks(field.array.npartitions, field.array.shape)
        self.rows = Axis(sample_chunks)
        self.columns = [Axis(field.chunks(field.feature_axes)) for field in fields]
        self.widths: Ints = np.concatenate([axis.sizes for axis in self.columns])
        self.row_edges: Ints = np.append(0, self.rows.sizes.cumsum())
        self.column_edges: Ints = np.append(0, self.widths.cumsum())
        self._first_columns = [0, *accumulate(map(len, self.columns))]
        self._axes = [(field.sample_axes, field.feature_axes) for field in fields]
        self._names, self.all_samples = [field.array.name for field in fields], samples
        sources = [plain_source(x.array) if fast_paths_are_on() else None for x in fields]
        # Empty if Dask must compute any of the chunks.
        self.sources: list[Source] = [] if None in sources else [x for x in sources if x]

    def as_codes(self) -> "tuple[ChunkGrid, int] | None":
        """If all sources hold like integers with one fill, return a grid of those, and the fill."""
        found = [codes for source in self.sources if (codes := source.as_codes())]
        if len(found) < len(self.sources) or len({(x.dtype, fill) for x, fill in found}) != 1:
            return None
        grid = copy(self)
        grid.sources = [source for source, _ in found]
        return grid, found[0][1]

    def key(self, i: int, j: int) -> tuple[Any, ...]:
        """Return the key of a chunk in Dask's graph."""
        field, chunk = self._field(j)
        index = self._in_array_order(field, self.rows.index(i), self.columns[field].index(chunk))
        return (self._names[field], *index)

    @property
    def reads_runs(self) -> bool:
        """Whether neighbouring rows of chunks are best read as one, which lies as if joined."""
        axes = (samples + features for samples, features in self._axes)
        is_in_order = self.rows.is_in_order and all(sorted(x) == list(x) for x in axes)
        return is_in_order and bool(self.sources) and all(x.reads_runs for x in self.sources)

    def requests(self, rows: range, j: int) -> Iterable[Range]:
        source, box = self._source_and_box(rows, j)
        return source.requests(box)

    def decode(self, rows: range, j: int, fetch: Fetch) -> Array | Packed:
        """Return a run of chunks down one column, as their source gives them."""
        source, box = self._source_and_box(rows, j)
        return source.decode(box, fetch)

    def ravelled(self, block: Array | Packed, j: int, columns: slice | None = None) -> Array:
        """Return a chunk in 2-D, or some of its columns. Little more than those is unpacked."""
        field, chunk = self._field(j)
        axes, (_, feature_axes) = self._axes[field], self._axes[field]
        if columns is None or not (isinstance(block, Packed) and feature_axes):
            values = ravel_chunk(unpacked(block), *axes)
            return values if columns is None else values[:, columns]
        step = math.prod(span.stop - span.start for span in self.columns[field].box(chunk)[1:])
        first, last = columns.start // step, -(-columns.stop // step)
        within = (*[slice(None)] * feature_axes[0], slice(first, last))
        return ravel_chunk(unpacked(block, within), *axes)[:, shifted(columns, -first * step)]

    def share(self, i: int, j: int) -> float:
        """Return one chunk's share of all the values."""
        n_values = int(self.row_edges[-1]) * int(self.column_edges[-1])
        return int(self.rows.sizes[i]) * int(self.widths[j]) / max(n_values, 1)

    def _source_and_box(self, rows: range, j: int) -> tuple[Source, Box]:
        field, chunk = self._field(j)
        box = self._in_array_order(field, self.rows.run(rows), self.columns[field].box(chunk))
        return self.sources[field], box

    def samples(self, rows: range) -> Samples:
        """Return the samples of some rows of chunks."""
        boxes = [self.rows.run(rows)] if self.rows.is_in_order else [*map(self.rows.box, rows)]
        return self.all_samples.within(self.rows.shape, boxes)

    def column_positions(self) -> Ints:
        """Return each column's place among the features, with each field ravelled whole."""
        starts = np.cumsum([0, *(math.prod(axis.shape) for axis in self.columns)])
        return np.concatenate([x.positions() + start for x, start in zip(self.columns, starts)])

    def boxes(self, columns: slice) -> Iterator[tuple[int, Box, slice]]:
        """Yield the field, the box and the part of each chunk that some columns lie in."""
        for j, part in overlaps(self.column_edges, columns):
            field, chunk = self._field(j)
            yield field, self.columns[field].box(chunk), part

    def _field(self, j: int) -> tuple[int, int]:
        field = bisect_right(self._first_columns, j) - 1
        return field, j - self._first_columns[field]

    def _in_array_order(
        self, field: int, samples: tuple[Any, ...], features: tuple[Any, ...]
    ) -> Any:
        sample_axes, feature_axes = self._axes[field]
        by_axis = dict(zip(sample_axes + feature_axes, samples + features))
        return tuple(by_axis[axis] for axis in range(len(by_axis)))


class ColumnValues:
    """A value for each column, found when asked for. Each array broadcasts against one field."""

    def __init__(self, grid: ChunkGrid, arrays: Sequence[Array]) -> None:
        self._grid, self._arrays = grid, arrays

    def __getitem__(self, columns: slice) -> Array:
        parts = []
        for field, box, part in self._grid.boxes(columns):
            whole = np.broadcast_to(self._arrays[field], self._grid.columns[field].shape)
            parts.append(whole[box].flat[part])
        return np.concatenate(parts)


class ColumnPositions:
    """`column_positions`, one at a time."""

    def __init__(self, grid: ChunkGrid) -> None:
        self.grid = grid

    def __getitem__(self, column: int) -> int:
        [(field, box, part)] = self.grid.boxes(slice(column, column + 1))
        shapes = [axis.shape for axis in self.grid.columns]
        inside = np.unravel_index(part.start, [span.stop - span.start for span in box])
        index = [span.start + i for span, i in zip(box, inside)]
        return sum(map(math.prod, shapes[:field])) + int(np.ravel_multi_index(index, shapes[field]))
