"""Apply a model lazily. Each chunk of features gets its own share of it, as one graph node."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array
from dask.base import tokenize
from dask.task_spec import DataNode

from streampca._errors import MissingDataError
from streampca._math.arrays import Block, Floats, Ints, namespace, to_host
from streampca._math.baseline import Baseline
from streampca._math.faults import InfinityFound
from streampca._math.projection import Expander, Projector
from streampca._math.slabs import RowLabels
from streampca._matrix.axis import Axis
from streampca._matrix.matrix import Part, as_tile
from streampca._matrix.source import Chunks
from streampca._run import gpu
from streampca._run.blas import kernel_conditions


def project(
    parts: Sequence[Part],
    features: Sequence[Ints],
    labels: RowLabels,
    baseline: Baseline,
    matrix: Floats,
    *,
    fills_gaps: bool,
    to_gpu: bool,
) -> da.Array:
    """Return (*samples, k) scores, in the dtype of the (n, k) matrix.

    `features` holds, on each part's own grid, the row of `matrix` for each of its features.
    """
    k = matrix.shape[1]

    def projector(rows: Ints) -> Projector:
        return Projector(baseline.take(rows.ravel()), matrix[rows.ravel()], fills_gaps)

    shares = []
    for part, rows in zip(parts, features):
        axes, mode = tuple(range(part.array.ndim)), part.array.ndim
        like = part.meta if is_cupy_array(part.meta) else np.empty(0)
        share = da.blockwise(
            _project_block,
            (*part.sample_axes, *part.feature_axes, mode),
            *(part.array, axes),
            *(_nodes(projector, part.chunks(part.feature_axes), rows), part.feature_axes),
            *_label_arguments(labels, part.chunks(part.sample_axes), part.sample_axes),
            axes=part[1:],
            to_gpu=to_gpu,
            new_axes={mode: k + fills_gaps},
            adjust_chunks=dict.fromkeys(part.feature_axes, 1),
            align_arrays=False,
            meta=np.empty_like(like, matrix.dtype, shape=(0,) * (mode + 1)),
            token="project",
        )
        summed = tuple(range(len(part.sample_axes), mode))
        is_one = all(share.numblocks[axis] == 1 for axis in summed)
        shares.append(
            share[(..., *[0] * len(summed), slice(None))] if is_one else share.sum(summed)
        )
    scores = sum(shares[1:], shares[0])
    return da.where(scores[..., k:] > 0, scores[..., :k], np.nan) if fills_gaps else scores


def expand(
    scores: da.Array,
    feature_chunks: Chunks,
    features: Ints,
    labels: RowLabels,
    baseline: Baseline,
    patterns: Floats,
) -> da.Array:
    """Return (*samples, *features) data, in the dtype of the (k, n) patterns."""
    sample_axes, mode = tuple(range(scores.ndim - 1)), -1
    feature_axes = tuple(range(scores.ndim - 1, scores.ndim - 1 + features.ndim))

    def expander(columns: Ints) -> Expander:
        return Expander(baseline.take(columns.ravel()), patterns[:, columns.ravel()], columns.shape)

    like = da.utils.meta_from_array(scores)
    return da.blockwise(
        _expand_block,
        (*sample_axes, *feature_axes),
        *(scores.rechunk({scores.ndim - 1: -1}), (*sample_axes, mode)),
        *(_nodes(expander, feature_chunks, features), feature_axes),
        *_label_arguments(labels, scores.chunks[:-1], sample_axes),
        adjust_chunks=dict(zip(feature_axes, feature_chunks)),
        align_arrays=False,
        meta=np.empty_like(like, patterns.dtype, shape=(0,) * (len(sample_axes) + features.ndim)),
        token="reconstruct",
    )


def _nodes(make: Callable[[Ints], Any], chunks: Chunks, features: Ints) -> da.Array:
    """Return an array with one block for each chunk of features, holding `make` of them."""
    axis = Axis(chunks)
    made = [make(np.asarray(features[axis.box(chunk)])) for chunk in range(len(axis))]
    name = f"model-{tokenize(chunks, [tuple(share) for share in made])}"
    keys = [(name, *axis.index(chunk)) for chunk in range(len(axis))]
    graph = {key: DataNode(key, share) for key, share in zip(keys, made)}
    return da.Array(graph, name, tuple((1,) * count for count in axis.counts), dtype=object)


def _label_arguments(labels: RowLabels, chunks: Chunks, axes: tuple[int, ...]) -> list[Any]:
    arguments: list[Any] = []
    for values in labels:
        if values is None:
            arguments += [None, None]
        else:
            cut = tuple(1 if size == 1 else along for size, along in zip(values.shape, chunks))
            arguments += [da.from_array(values, cut), axes]
    return arguments


def _ravelled(shape: Sequence[int], *labels: Any) -> RowLabels:
    return RowLabels(*(None if x is None else np.broadcast_to(x, shape).ravel() for x in labels))


def _project_block(
    block: Block,
    projector: Projector,
    *labels: Any,
    axes: tuple[tuple[int, ...], tuple[int, ...]],
    to_gpu: bool,
) -> Block:
    shape = [block.shape[axis] for axis in axes[0]]
    tile = as_tile(block, *axes)
    moves = to_gpu and not is_cupy_array(tile)
    try:
        tile = gpu.upload(tile) if moves else tile
        with kernel_conditions(), gpu.turn(tile):
            scores = projector(tile, _ravelled(shape, *labels))
    except InfinityFound:
        raise MissingDataError(
            "The data holds infinity, which has no scores. Replace it with NaN, or open the "
            "data with nodata=inf."
        ) from None
    scores = to_host(scores) if moves else scores
    return scores.reshape(*shape, *[1] * len(axes[1]), scores.shape[1])


def _expand_block(blocks: list[Block], expander: Expander, *labels: Any) -> Block:
    [scores] = blocks
    *shape, k = scores.shape
    with kernel_conditions(), gpu.turn(scores):
        values = expander(scores.reshape(math.prod(shape), k), _ravelled(shape, *labels))
    return namespace(values).reshape(values, (*shape, *expander.shape))
