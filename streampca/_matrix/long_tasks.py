"""Apply a function to distant chunks in long tasks. One for each chunk would mostly wait."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import DataNode

from streampca._math.arrays import Array
from streampca._matrix.axis import Axis
from streampca._matrix.fields import Field
from streampca._matrix.graph import nodes
from streampca._matrix.source import Box, Chunks, Source, grown_chunks, unpacked
from streampca._run.blas import in_task

# They depend on the data alone, so that an output can be resumed on another cluster.
_FEWEST_TASKS = 4
_MOST_READ, _MOST_RETURNED = 512 << 20, 64 << 20
Member = tuple[Box, Any]  # A chunk's span of the samples or the features, and what goes with it.


def summed_over_features(
    field: Field,
    source: Source,
    function: Callable[..., Array],
    of_columns: Sequence[Any],
    of_rows: Sequence[Any],
    like: Array,
    width: int,
) -> da.Array:
    """Return (*samples, width) sums of `function(chunk, of_column, of_row)`, in the same chunks."""
    array, (sample_axes, feature_axes) = field.array, field[1:]
    chunk_bytes = math.prod(array.chunksize) * array.dtype.itemsize
    height = math.prod(array.chunksize[axis] for axis in sample_axes)
    n_chunks = min(array.nbytes / _FEWEST_TASKS, _MOST_READ) / max(chunk_bytes, 1)
    across = _grouped(field.chunks(feature_axes), n_chunks)
    n_rows = n_chunks / math.prod(map(max, across))
    n_rows = min(n_rows, _MOST_RETURNED / max(height * width * like.itemsize, 1))
    down = _grouped(field.chunks(sample_axes), n_rows)
    rows, columns = (
        _members(field, sample_axes, down, of_rows),
        _members(field, feature_axes, across, of_columns),
    )

    name, mode = f"source-{tokenize(array.name)}", array.ndim
    held = da.Array({(name,): DataNode((name,), source)}, name, (), dtype=object)
    lengths = {
        axis: tuple(np.add.reduceat(array.chunks[axis], np.cumsum([0, *counts[:-1]])).tolist())
        for axis, counts in zip(sample_axes, down)
    }
    sums = da.blockwise(
        _sum_of_group,
        (*sample_axes, *feature_axes, mode),
        *(held, (), rows, sample_axes, columns, feature_axes),
        *(nodes(Axis(()), [function]), ()),
        axes=field[1:],
        new_axes={mode: width},
        adjust_chunks=lengths,
        align_arrays=False,
        meta=np.empty_like(like, shape=(0,) * (mode + 1)),
        token="project",
    )
    total = sums.sum(tuple(range(len(sample_axes), mode)))
    return total.rechunk((*field.chunks(sample_axes), width), method="tasks")


def _grouped(chunks: Chunks, count: float) -> Chunks:
    """Return how many chunks each group has along each axis, for about `count` in a group."""
    return grown_chunks([len(along) for along in chunks], (1,) * len(chunks), count)


def _members(
    field: Field, axes: tuple[int, ...], groups: Chunks, values: Sequence[Any]
) -> da.Array:
    chunks, grid = Axis(field.chunks(axes)), Axis(groups)
    numbers = np.arange(len(chunks)).reshape(chunks.counts)
    each = (np.ravel(numbers[grid.box(group)]).tolist() for group in range(len(grid)))
    return nodes(grid, [[(chunks.box(i), values[i]) for i in inside] for inside in each])


def _sum_of_group(
    source: Source,
    rows: list[Member],
    columns: list[Member],
    function: Callable[..., Array],
    *,
    axes: tuple[tuple[int, ...], tuple[int, ...]],
) -> Array:
    order, pairs = np.argsort(axes[0] + axes[1]), list(product(rows, columns))
    boxes = [tuple((row[0] + column[0])[i] for i in order) for row, column in pairs]
    first, last, total = rows[0][0], rows[-1][0], None
    with in_task(), source.fetching(boxes) as fetch:
        for box, ((samples, of_row), (_, of_column)) in zip(boxes, pairs):
            part = function(unpacked(source.decode(box, fetch)), of_column, of_row)
            if total is None:
                shape = [end.stop - start.start for start, end in zip(first, last)]
                total = np.zeros_like(part, shape=(*shape, *part.shape[len(shape) :]))
            inside = (slice(x.start - at.start, x.stop - at.start) for x, at in zip(samples, first))
            total[tuple(inside)] += part
    return total
