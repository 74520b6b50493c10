"""Make and apply model arrays chunk by chunk, for models that no one process could hold."""

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from streampca._math import gap_sums
from streampca._math.arrays import Array, Floats
from streampca._math.gap_sums import GapSums
from streampca._math.model_array import ModelArray
from streampca._math.scale import Scaling
from streampca._math.slab import Samples, Slab
from streampca._math.steps import RemoveBaseline, Step
from streampca._matrix.axis import Axis
from streampca._matrix.fields import Field, in_whole_columns, ravel_chunk
from streampca._matrix.projection import expand_chunk, project_chunk, sample_arguments
from streampca._matrix.slabs import slabs_of
from streampca._matrix.source import grown_chunks
from streampca._run.blas import in_task

_ROW, _MODE = -1, -2  # Indices for Dask, beside the numbers of the data's axes.
_SLAB_VALUES = 1 << 22


def model_array_of(
    field: Field,
    weights: Floats | None,
    samples: Samples,
    stack: ModelArray,
    precision: str,
    **how: Any,
) -> da.Array:
    """Return the (rows, *features) stack of a field. `weights` broadcast against its features."""
    chunks = field.chunks(field.feature_axes)
    shape = tuple(map(sum, chunks))
    weights = np.ones((1,) * len(shape)) if weights is None else weights
    compact = da.from_array(weights, [x if n > 1 else 1 for x, n in zip(chunks, weights.shape)])
    sample_shape = tuple(field.array.shape[axis] for axis in field.sample_axes)
    every = samples.within(sample_shape, [(slice(None),) * len(sample_shape)])
    return da.blockwise(
        _stack_of_chunk,
        (_ROW, *field.feature_axes),
        *(in_whole_columns(field), tuple(range(field.array.ndim))),
        *(da.broadcast_to(compact, shape, chunks), field.feature_axes),
        axes=field[1:],
        whole=Slab(None, precision, every, columns=slice(0, None)),
        stack=stack,
        **how,
        new_axes={_ROW: stack.height},
        concatenate=True,
        align_arrays=False,
        meta=np.empty((0,) * (len(shape) + 1)),
        token="stack",
    )


def _stack_of_chunk(
    chunk: Array,
    weights: Floats,
    *,
    axes: Any,
    whole: Slab,
    stack: ModelArray,
    scaling: Scaling,
    **how: Any,
) -> Floats:
    chunk, scaling = ravel_chunk(chunk, *axes), scaling._replace(weights=weights.ravel())
    rows = np.empty((stack.height, chunk.shape[1]))
    with in_task():
        for slab in slabs_of([[chunk]], whole, 1, max(_SLAB_VALUES // chunk.shape[0], 64), ()):
            rows[:, slab.columns] = stack.of(slab, scaling=scaling, **how)
    return rows.reshape(len(rows), *weights.shape)


def project(
    fields: Sequence[Field],
    stacks: Sequence[da.Array],
    samples: Samples,
    stack: ModelArray,
    precision: str,
    layout: GapSums,
) -> da.Array:
    """Return (*samples, width) sums. Each stack has its features in its field's order."""
    rows, total = Axis(fields[0].chunks(fields[0].sample_axes)), 0
    for field, values in zip(fields, stacks):
        n_dims = field.array.ndim
        products = da.blockwise(
            _project_chunk,
            (*field.sample_axes, *field.feature_axes, _MODE),
            *(field.array, tuple(range(n_dims))),
            *(values.rechunk((-1, *field.chunks(field.feature_axes))), (_ROW, *field.feature_axes)),
            *sample_arguments(samples, rows, field.sample_axes),
            axes=field[1:],
            stack=stack,
            precision=precision,
            layout=layout,
            new_axes={_MODE: layout.width},
            adjust_chunks=dict.fromkeys(field.feature_axes, 1),
            align_arrays=False,
            meta=np.empty((0,) * (n_dims + 1)),
            token="project",
        )
        total += products.sum(tuple(range(len(field.sample_axes), n_dims)))
    assert isinstance(total, da.Array)
    return total


def _project_chunk(
    chunk: Array,
    held: list[Floats],
    samples: Samples | None = None,
    *,
    axes: Any,
    stack: ModelArray,
    precision: str,
    layout: GapSums,
) -> Floats:
    values = held[0].reshape(stack.height, -1)
    baseline, factor = stack.baseline(values), values[stack.rows["factor"]]
    operand = gap_sums.operand(stack.to_scores(values), baseline.seen, factor).astype(precision)
    steps: list[Step] = [RemoveBaseline(baseline, fills=False)]
    how: dict[str, Any] = {"to_gpu": False, "product": layout.of, "width": layout.width}
    return project_chunk(chunk, (steps, operand), samples, axes=axes, **how).astype(float)


def expand(scores: da.Array, values: da.Array, samples: Samples, stack: ModelArray) -> da.Array:
    """Return the (*samples, *features) data that scores stand for."""
    sample_axes = tuple(range(scores.ndim - 1))
    feature_axes = tuple(range(len(sample_axes), len(sample_axes) + values.ndim - 1))
    height = 2 * _SLAB_VALUES // math.prod(values.chunksize[1:])
    scores = scores.rechunk((*grown_chunks(scores.shape[:-1], (1,) * len(sample_axes), height), -1))
    return da.blockwise(
        _expand_chunk,
        (*sample_axes, *feature_axes),
        *(scores, (*sample_axes, _MODE)),
        *(values.rechunk({0: -1}), (_ROW, *feature_axes)),
        *sample_arguments(samples, Axis(scores.chunks[:-1]), sample_axes),
        stack=stack,
        align_arrays=False,
        meta=np.empty((0,) * (len(sample_axes) + len(feature_axes)), scores.dtype),
        token="reconstruct",
    )


def _expand_chunk(
    scores: list[Array], held: list[Floats], samples: Samples | None = None, *, stack: ModelArray
) -> Array:
    values = held[0].reshape(stack.height, -1)
    patterns = values[: stack.k].astype(scores[0].dtype)
    return expand_chunk(scores, (stack.baseline(values), patterns, held[0].shape[1:]), samples)
