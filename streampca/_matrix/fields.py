"""The N-D arrays behind a matrix, and the chunks that they are read in."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse
from array_api_compat import is_cupy_array
from dask.base import tokenize

from streampca._errors import LayoutError
from streampca._math.arrays import Array
from streampca._matrix.graph import plain_origin, plain_source
from streampca._matrix.source import CHUNK_BYTES, Chunks, Source, as_dask, unmasked

_MOST_FEATURES_BY_ROWS = 4096


class Field(NamedTuple):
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
    def meta(self) -> Array:
        return da.utils.meta_from_array(self.array)


def ravel_chunk(block: Array, sample_axes: tuple[int, ...], feature_axes: tuple[int, ...]) -> Array:
    """Ravel a chunk to samples × features."""
    if scipy.sparse.issparse(block):
        if len(sample_axes) == len(feature_axes):
            return scipy.sparse.csr_array(block.T if sample_axes == (1,) else block)
        block = block.toarray()
    if not is_cupy_array(block):
        block = unmasked(block)
    shape = [math.prod(block.shape[axis] for axis in axes) for axes in (sample_axes, feature_axes)]
    return block.transpose(*sample_axes, *feature_axes).reshape(shape)


def cut_alike(
    fields: Sequence[Field], n_bytes: float = CHUNK_BYTES, *, by_rows: bool | None = None
) -> list[Field]:
    """Give every field the same chunks along samples.

    Sources that can be read in any shape are cut into whole rows or whole columns: by
    default, so that the short side stays whole.
    """
    for field in fields:
        meta = field.meta
        if not (isinstance(meta, np.ndarray) or scipy.sparse.issparse(meta) or is_cupy_array(meta)):
            raise LayoutError(
                f"The data's chunks are of type {type(meta).__module__}.{type(meta).__name__}. "
                "Convert them to NumPy, CuPy or SciPy sparse arrays, as with map_blocks."
            )
    n = sum(field.n_features for field in fields)
    m = math.prod(fields[0].array.shape[axis] for axis in fields[0].sample_axes)
    if by_rows is None:
        by_rows = n <= max(m, _MOST_FEATURES_BY_ROWS)
    fields = [
        _recut(field, by_rows, n_bytes * (field.n_features / n if by_rows else 1))
        for field in fields
    ]
    if len(fields) == 1:
        return fields
    lead = max(fields, key=lambda field: (_free_source(field) is None, field.n_features))
    return [_with_sample_chunks(field, lead.chunks(lead.sample_axes)) for field in fields]


def in_whole_columns(field: Field) -> da.Array:
    """For a task that joins all the samples. Distant ones come in one read, and so side by side."""
    array, source = field.array, plain_source(field.array)
    if source is None or source.is_local:
        return array
    chunks = tuple(
        (array.shape[i],) if i in field.sample_axes else x for i, x in enumerate(array.chunks)
    )
    return as_dask(source, tokenize(array.name, chunks), chunks, field.meta)


def _free_source(field: Field) -> Source | None:
    origin = plain_origin(field.array)
    return origin if isinstance(origin, Source) and not origin.is_fixed else None


def _recut(field: Field, by_rows: bool, n_bytes: float) -> Field:
    source = _free_source(field)
    if source is None:
        return field
    samples, features = (sorted(axes, reverse=True) for axes in field[1:])
    return _from_source(
        field, source.chunks(features + samples if by_rows else samples + features, n_bytes)
    )


def _with_sample_chunks(field: Field, sample_chunks: Chunks) -> Field:
    wanted = dict(zip(field.sample_axes, sample_chunks))
    if _free_source(field) is None:
        return field._replace(array=field.array.rechunk(wanted))
    return _from_source(field, tuple(wanted.get(*own) for own in enumerate(field.array.chunks)))


def _from_source(field: Field, chunks: Chunks) -> Field:
    token = tokenize(field.array.name, chunks)
    return field._replace(array=as_dask(plain_origin(field.array), token, chunks, field.meta))
