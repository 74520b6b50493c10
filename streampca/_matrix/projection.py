"""Multiply lazily, for scores and back. Each chunk of features has its share as one graph node."""

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import zip_longest
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from array_api_compat import is_cupy_array

from streampca._debugging import fast_paths_are_on
from streampca._errors import MissingDataError
from streampca._kernels.csr import CSRKernel
from streampca._kernels.gpu import GPUKernel
from streampca._math.arrays import Array, Floats, Ints, as_float, dense, like, namespace, to_host
from streampca._math.baseline import Baseline
from streampca._math.centring import refuse_infinity
from streampca._math.faults import FillFound, InfinityFound
from streampca._math.fills import fill_text, refuse_fill
from streampca._math.slab import DENSE, Kernel, Product, Samples, Slab
from streampca._math.steps import Step
from streampca._matrix.axis import Axis
from streampca._matrix.chunks import ChunkGrid
from streampca._matrix.fields import Field, ravel_chunk
from streampca._matrix.graph import nodes, plain_origin
from streampca._matrix.long_tasks import summed_over_features
from streampca._matrix.slabs import slabs_of
from streampca._matrix.source import Box, Chunks, Source, unmasked
from streampca._run.blas import in_task
from streampca._run.scheduler import warn_driver

_SLAB_VALUES = 1 << 19
_HUGE_SCORE = 1e18  # It may come of a fill value.


def project(
    fields: Sequence[Field], grid: ChunkGrid, steps: Sequence[Step], matrix: Floats, **how: Any
) -> da.Array:
    """Return (*samples, k) products, in the dtype of the (n, k) matrix."""
    spans = map(slice, grid.column_edges[:-1], grid.column_edges[1:])
    products = []
    for field, columns, source in zip_longest(fields, grid.columns, grid.sources):
        shares = [
            ([step.for_columns(span) for step in steps], matrix[span])
            for _, span in zip(range(len(columns)), spans)
        ]
        array, mode = _as_stored(field.array), field.array.ndim
        meta = field.meta if is_cupy_array(field.meta) else np.empty(0)
        if source and not source.is_local and array.npartitions > 1:
            function = partial(project_chunk, axes=field[1:], **how)
            rows: Sequence[Samples | None] = _samples_of_chunks(grid.all_samples, grid.rows)
            rows = rows or [None] * len(grid.rows)
            empty = np.empty_like(meta, matrix.dtype, shape=0)
            products.append(
                summed_over_features(field, source, function, shares, rows, empty, how["width"])
            )
            continue
        product = da.blockwise(
            project_chunk,
            (*field.sample_axes, *field.feature_axes, mode),
            *(array, tuple(range(mode))),
            *(nodes(columns, shares), field.feature_axes),
            *sample_arguments(grid.all_samples, grid.rows, field.sample_axes),
            axes=field[1:],
            **how,
            new_axes={mode: how["width"]},
            adjust_chunks=dict.fromkeys(field.feature_axes, 1),
            align_arrays=False,
            meta=np.empty_like(meta, matrix.dtype, shape=(0,) * (mode + 1)),
            token="project",
        )
        summed = tuple(range(len(field.sample_axes), mode))
        is_one = len(columns) == 1
        products.append(product[..., *[0] * len(summed), :] if is_one else product.sum(summed))
    return sum(products[1:], products[0])


def expand(
    scores: da.Array,
    feature_chunks: Chunks,
    features: Ints,
    samples: Samples,
    baseline: Baseline,
    patterns: Floats,
) -> da.Array:
    """Return (*samples, *features) data, in the dtype of the (k, n) patterns.

    `features` holds, on the result's own grid, the column of `patterns` for each feature.
    """
    sample_axes, mode = tuple(range(scores.ndim - 1)), -1
    feature_axes = tuple(range(scores.ndim - 1, scores.ndim - 1 + features.ndim))
    columns = Axis(feature_chunks)
    numbers = (np.asarray(features[columns.box(chunk)]) for chunk in range(len(columns)))
    shares = [(baseline.take(x.ravel()), patterns[:, x.ravel()], x.shape) for x in numbers]
    rows = None if samples.are_alike else Axis(scores.chunks[:-1])
    meta = da.utils.meta_from_array(scores)
    return da.blockwise(
        expand_chunk,
        (*sample_axes, *feature_axes),
        *(scores.rechunk({scores.ndim - 1: -1}), (*sample_axes, mode)),
        *(nodes(columns, shares), feature_axes),
        *sample_arguments(samples, rows, sample_axes),
        adjust_chunks=dict(zip(feature_axes, feature_chunks)),
        align_arrays=False,
        meta=np.empty_like(meta, patterns.dtype, shape=(0,) * (len(sample_axes) + features.ndim)),
        token="reconstruct",
    )


def with_gaps_from(field: Field, fills: da.Array) -> da.Array:
    """Return a field as (*samples, *features), with fills of that shape in its gaps."""
    array, order = field.array, (*field.sample_axes, *field.feature_axes)
    if math.prod(array.numblocks[axis] for axis in field.feature_axes) > 1:
        array = _read_again(array)
    return da.blockwise(
        _fill_chunk,
        order,
        *(fills, order),
        *(array, tuple(range(array.ndim))),
        order=order,
        align_arrays=False,
        meta=da.utils.meta_from_array(fills),
        token="fill",
    )


def _fill_chunk(fills: Array, chunk: Array, order: tuple[int, ...]) -> Array:
    values = chunk if is_cupy_array(chunk) else unmasked(dense(chunk))
    values = like(values.transpose(order), fills)
    xp = namespace(fills)
    return xp.where(xp.isnan(values), fills, values)


def _as_stored(array: da.Array) -> da.Array:
    """Dask's own readers get a sparse source's chunks dense."""
    origin = plain_origin(array)
    if not (isinstance(origin, Source) and origin.density):
        return array
    meta = np.empty((0,) * array.ndim, array.dtype)
    name = f"sparse-{array.name}"
    return da.from_array(origin, array.chunks, name, asarray=False, getitem=_read, meta=meta)


def _read_again(array: da.Array) -> da.Array:
    """Return the same values from tasks of their own, if these can read the store themselves.

    Otherwise a chunk that is needed both before and after a sum over chunks waits in memory.
    """
    origin = plain_origin(array)
    if origin is None:
        return array
    meta, name = da.utils.meta_from_array(array), f"streampca-again-{array.name}"
    return da.from_array(origin, array.chunks, name, asarray=False, fancy=False, meta=meta)


def _read(source: Source, box: Box, **_: Any) -> Array:
    return source.read(box)


def sample_arguments(samples: Samples, rows: Axis | None, axes: tuple[int, ...]) -> list[Any]:
    each = [] if rows is None else _samples_of_chunks(samples, rows)
    return [nodes(rows, each), axes] if rows is not None and each else []


def _samples_of_chunks(samples: Samples, rows: Axis) -> list[Samples]:
    """Return nothing if all samples are alike."""
    chunks = () if samples.are_alike else range(len(rows))
    return [samples.within(rows.shape, [rows.box(chunk)]) for chunk in chunks]


def project_chunk(
    chunk: Array,
    share: tuple[list[Step], Floats],
    samples: Samples | None = None,
    *,
    axes: tuple[tuple[int, ...], tuple[int, ...]],
    to_gpu: bool,
    product: Product = Slab.times,
    width: int = 0,
) -> Array:
    (steps, matrix), shape = share, [chunk.shape[axis] for axis in axes[0]]
    n, k, precision = len(matrix), width or matrix.shape[1], matrix.dtype.name
    chunk = ravel_chunk(chunk, *axes)
    moves = to_gpu and not is_cupy_array(chunk)
    kernel = GPUKernel() if to_gpu else _kernel_of(chunk)
    chunk = kernel.placed(chunk)
    xp, whole = namespace(chunk), Slab(None, precision, samples or Samples(), kernel=kernel)
    result = xp.zeros((chunk.shape[0], k), dtype=precision)
    length = max(_SLAB_VALUES // max(n, 1), 1024 if scipy.sparse.issparse(chunk) else 64)
    with in_task(), closing(slabs_of([[chunk]], whole, 0, length, steps)) as slabs:
        for slab in slabs:
            result[slab.rows] = product(slab, like(matrix, slab.stored))
            if not (abs(result[slab.rows]) < _HUGE_SCORE).all():
                _check_lost(dense(chunk[slab.rows]), result[slab.rows])
    return (to_host(result) if moves else result).reshape(*shape, *[1] * len(axes[1]), k)


def _kernel_of(chunk: Array) -> Kernel:
    """Dask has decoded these chunks, so none holds packed codes."""
    if is_cupy_array(chunk):
        return GPUKernel()
    return CSRKernel() if scipy.sparse.issparse(chunk) and fast_paths_are_on() else DENSE


def _check_lost(values: Array, scores: Array) -> None:
    """A sample with no values at all is expected to have no scores."""
    xp = namespace(values)
    try:
        refuse_infinity(values, 0)
        if (abs(scores) >= _HUGE_SCORE).any():
            refuse_fill(as_float(values, "float64"), 0)
    except FillFound as found:
        raise MissingDataError(fill_text(found.value)) from None
    except InfinityFound:
        raise MissingDataError(
            "The data holds infinity, which has no scores. Replace it with NaN, or open the "
            "data with nodata=inf."
        ) from None
    if (xp.isnan(scores[:, 0]) & ~xp.isnan(values).all(axis=1)).any():
        warn_of_lost_samples()


def warn_of_lost_samples() -> None:
    warn_driver(
        "Some samples lack a feature that the model was fitted on, so their scores are NaN. "
        'Fill their gaps, or apply a PCA with missing="least_squares", which scores them on the '
        "values that they have."
    )


def expand_chunk(
    chunks: list[Array], share: tuple[Baseline, Floats, Any], samples: Samples | None = None
) -> Array:
    [scores], (baseline, patterns, feature_shape) = chunks, share
    *shape, k = scores.shape
    with in_task(), _kernel_of(scores).turn():
        scores = as_float(scores.reshape(math.prod(shape), k), patterns.dtype.name)
        values = baseline.restore(scores @ like(patterns, scores), samples or Samples())
    return values.reshape(*shape, *feature_shape)
