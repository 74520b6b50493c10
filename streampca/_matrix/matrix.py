"""Chunked N-D arrays seen as one samples × features matrix of tiles.

No array is ever reshaped or stacked in Dask, which would shuffle chunks. A tile is a chunk
ravelled inside the task, and `column_positions` undoes the resulting order afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse
from array_api_compat import is_cupy_array
from dask.base import tokenize

from streampca._errors import LayoutError
from streampca._math.arrays import Block, Ints
from streampca._math.slabs import RowLabels
from streampca._matrix.axis import Axis
from streampca._matrix.graph import plain_origin
from streampca._matrix.source import CHUNK_BYTES, Chunks, Source, as_dask
from streampca._run.plan import Problem

_GUESSED_CHUNK_VALUES = 16 << 20  # For chunks of unknown length: Dask's usual 128 MiB.
_MOST_FEATURES_BY_ROWS = 4096


class Part(NamedTuple):
    """One variable, and which of its axes index samples and features."""

    array: da.Array
    sample_axes: tuple[int, ...]
    feature_axes: tuple[int, ...]

    def chunks(self, axes: tuple[int, ...]) -> Chunks:
        return tuple(self.array.chunks[axis] for axis in axes)

    @property
    def n_features(self) -> int:
        return math.prod(self.array.shape[axis] for axis in self.feature_axes)

    @property
    def meta(self) -> Block:
        return da.utils.meta_from_array(self.array)


def as_tile(block: Block, sample_axes: tuple[int, ...], feature_axes: tuple[int, ...]) -> Block:
    """Ravel a chunk to samples × features."""
    if scipy.sparse.issparse(block):
        if len(sample_axes) == len(feature_axes):
            return scipy.sparse.csr_array(block.T if sample_axes == (1,) else block)
        block = block.toarray()
    if isinstance(block, np.ma.MaskedArray):
        block = np.ma.filled(block.astype(np.result_type(block.dtype, np.float32)), np.nan)
    if not is_cupy_array(block):
        block = np.asarray(block)
    shape = [math.prod(block.shape[axis] for axis in axes) for axes in (sample_axes, feature_axes)]
    return block.transpose(*sample_axes, *feature_axes).reshape(shape)


def cut_alike(
    parts: Sequence[Part], n_bytes: float = CHUNK_BYTES, *, by_rows: bool | None = None
) -> list[Part]:
    """Give every part the same chunks along samples.

    Sources that can be read in any shape are cut into whole rows or whole columns: by
    default, so that the short side stays whole.
    """
    for part in parts:
        meta = part.meta
        if not (isinstance(meta, np.ndarray) or scipy.sparse.issparse(meta) or is_cupy_array(meta)):
            raise LayoutError(
                f"The data's blocks are of type {type(meta).__module__}.{type(meta).__name__}. "
                "Convert them to NumPy, CuPy or SciPy sparse arrays, as with map_blocks."
            )
    n = sum(part.n_features for part in parts)
    m = math.prod(parts[0].array.shape[axis] for axis in parts[0].sample_axes)
    if by_rows is None:
        by_rows = n <= max(m, _MOST_FEATURES_BY_ROWS)
    parts = [
        _recut(part, by_rows, n_bytes * (part.n_features / n if by_rows else 1)) for part in parts
    ]
    if len(parts) == 1:
        return parts
    lead = max(parts, key=lambda part: (_free_source(part) is None, part.n_features))
    return [_with_sample_chunks(part, lead.chunks(lead.sample_axes)) for part in parts]


def _free_source(part: Part) -> Source | None:
    origin = plain_origin(part.array)
    return origin if isinstance(origin, Source) and not origin.is_fixed else None


def _recut(part: Part, by_rows: bool, n_bytes: float) -> Part:
    source = _free_source(part)
    if source is None:
        return part
    samples, features = (sorted(axes, reverse=True) for axes in part[1:])
    return _from_source(
        part, source.chunks(features + samples if by_rows else samples + features, n_bytes)
    )


def _with_sample_chunks(part: Part, sample_chunks: Chunks) -> Part:
    wanted = dict(zip(part.sample_axes, sample_chunks))
    if _free_source(part) is None:
        return part._replace(array=part.array.rechunk(wanted))
    return _from_source(part, tuple(wanted.get(*own) for own in enumerate(part.array.chunks)))


def _from_source(part: Part, chunks: Chunks) -> Part:
    token = tokenize(part.array.name, chunks)
    return part._replace(array=as_dask(plain_origin(part.array), token, chunks, part.meta))


class Tiles:
    """All that a task needs to know of the matrix. It holds no graph."""

    def __init__(self, parts: Sequence[Part], labels: RowLabels) -> None:
        sample_chunks = parts[0].chunks(parts[0].sample_axes)
        if not np.isfinite(parts[0].array.size):
            guess = max(_GUESSED_CHUNK_VALUES // parts[0].n_features, 1)
            sample_chunks = tuple(
                tuple(guess if math.isnan(size) else size for size in along)
                for along in sample_chunks
            )
        self.rows = Axis(sample_chunks)
        self.columns = [Axis(part.chunks(part.feature_axes)) for part in parts]
        self.widths: Ints = np.concatenate([axis.sizes for axis in self.columns])
        self.row_edges: Ints = np.append(0, self.rows.sizes.cumsum())
        self.column_edges: Ints = np.append(0, self.widths.cumsum())
        self._first_columns = np.cumsum([0, *map(len, self.columns)])
        self._axes = [(part.sample_axes, part.feature_axes) for part in parts]
        self._labels = labels  # Each has the samples' dims, of full length or of length one.
        sources = [plain_origin(part.array) for part in parts]
        self.sources = sources if all(source is not None for source in sources) else None

    def locate(self, i: int, j: int) -> tuple[int, tuple[int, ...]]:
        """Return the part that holds a tile, and the index of its chunk there."""
        part, chunk = self._part(j)
        return part, self._in_array_order(part, self.rows.index(i), self.columns[part].index(chunk))

    def tile(self, i: int, j: int, block: Block = None) -> Block:
        """Return a tile, from the block that Dask has computed or else from the source."""
        part, chunk = self._part(j)
        if self.sources is not None:
            source = self.sources[part]
            box = self._in_array_order(part, self.rows.box(i), self.columns[part].box(chunk))
            block = source.read(box) if isinstance(source, Source) else np.asarray(source[box])
        return as_tile(block, *self._axes[part])

    def labels(self, rows: range) -> RowLabels:
        def ravelled(values: Any) -> Any:
            whole = np.broadcast_to(values, self.rows.shape)
            return np.concatenate([whole[self.rows.box(i)].ravel() for i in rows])

        return RowLabels(*(None if values is None else ravelled(values) for values in self._labels))

    def _part(self, j: int) -> tuple[int, int]:
        part = int(np.searchsorted(self._first_columns, j, side="right")) - 1
        return part, j - int(self._first_columns[part])

    def _in_array_order(
        self, part: int, samples: tuple[Any, ...], features: tuple[Any, ...]
    ) -> Any:
        sample_axes, feature_axes = self._axes[part]
        by_axis = dict(zip(sample_axes + feature_axes, samples + features))
        return tuple(by_axis[axis] for axis in range(len(by_axis)))


class Matrix:
    """The driver's view: the tiles, and the Dask arrays behind them."""

    def __init__(
        self, parts: Sequence[Part], labels: RowLabels, n_groups: int, is_double: bool
    ) -> None:
        self.parts, self.n_groups, self.has_trend = parts, n_groups, labels.time is not None
        self.tiles = Tiles(parts, labels)
        self.shape = (int(self.tiles.row_edges[-1]), int(self.tiles.column_edges[-1]))
        dtypes = [part.array.dtype for part in parts]
        self.precision = precision_for(dtypes, is_double)
        self.stored_rounding = max(float(np.finfo(t).eps) if t.kind == "f" else 0 for t in dtypes)

    def column_positions(self) -> Ints:
        """Return each column's place among the features, with each part ravelled whole."""
        starts = np.cumsum([0, *(part.n_features for part in self.parts)])
        return np.concatenate(
            [x.positions() + start for x, start in zip(self.tiles.columns, starts)]
        )

    def problem(self, on_gpu: bool) -> Problem:
        densities = [getattr(source, "density", None) for source in self.tiles.sources or [None]]
        value_bytes = sum(part.array.dtype.itemsize * part.n_features for part in self.parts)
        value_bytes /= self.shape[1]
        if densities[0] is not None:
            value_bytes = densities[0] * (value_bytes + 4)  # A value and its column number.
        return Problem(
            self.tiles.rows.sizes,
            self.tiles.widths,
            value_bytes,
            np.dtype(self.precision).itemsize,
            self.n_groups,
            self.has_trend,
            is_counted=bool(np.isfinite(self.parts[0].array.size)),
            is_direct=self.tiles.sources is not None,
            is_sparse=densities[0] is not None or scipy.sparse.issparse(self.parts[0].meta),
            on_gpu=on_gpu,
            density=1 if densities[0] is None else densities[0],
        )


def precision_for(dtypes: Sequence[np.dtype[Any]], is_double: bool) -> str:
    """Short floats are multiplied in float32; all else, integers too, in float64."""
    is_short = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
    return "float32" if is_short and not is_double else "float64"
