"""Means over periods and over features, and a filter in time. Each reads a chunk once."""

import math
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from streampca._math.arrays import Array, Floats, Ints, dense, to_host
from streampca._matrix.source import CHUNK_BYTES, grown_chunks, unmasked
from streampca._run.scheduler import warn_driver


def means_over_periods(array: da.Array, axis: int, period: Ints) -> da.Array:
    """`period` numbers each step's period, in order. A gap in any step is a gap in the mean."""
    parts = np.split(period, np.cumsum(array.chunks[axis])[:-1])
    distinct = [np.unique(each) for each in parts]
    lengths = [len(each) for each in distinct]
    sums = _by_period(array, axis, period, tuple(lengths), 1.0)
    # A period that was cut moves to the chunk in which it ends.
    period, counts = np.concatenate(distinct), np.bincount(period)
    edges = np.unique([0, *period.searchsorted([x[0] for x in distinct if len(x)]), len(period)])
    sums = sums.rechunk({axis: tuple(np.diff(edges).tolist())})
    lengths = [len(np.unique(each)) for each in np.split(period, edges[1:-1])]
    return _by_period(sums, axis, period, tuple(lengths), counts)


def _by_period(
    array: da.Array, axis: int, period: Ints, lengths: tuple[int, ...], counts: Any
) -> da.Array:
    chunks = (*array.chunks[:axis], lengths, *array.chunks[axis + 1 :])
    add = partial(_add_periods, axis=axis, period=period, counts=counts)
    return array.map_blocks(add, chunks=chunks, meta=np.empty((0,) * array.ndim))


def _add_periods(
    block: Array, axis: int, period: Ints, counts: Any, block_info: Any = None
) -> Floats:
    numbers, starts = np.unique(period[slice(*block_info[0]["array-location"][axis])], True)
    runs = np.split(np.moveaxis(_plain(block), axis, 0), starts[1:])
    sums = np.empty((len(numbers), *runs[0].shape[1:]))
    for i, (number, run) in enumerate(zip(numbers, runs)):
        sums[i] = run.sum(axis=0, dtype=float) / (counts[number] if np.ndim(counts) else counts)
    return np.moveaxis(sums, 0, axis)


def weighted_means(
    array: da.Array, axes: tuple[int, ...], weights: Floats, sample_axes: tuple[int, ...]
) -> da.Array:
    """The weights broadcast against the array. Features with no value count for nothing."""
    chunks = [(1,) * len(x) if i in axes else x for i, x in enumerate(array.chunks)]
    add = partial(_add_features, axes=axes, weights=weights, sample_axes=sample_axes)
    meta = np.empty((0,) * (array.ndim + 1))
    sums = array.map_blocks(add, chunks=(*chunks, 2), new_axis=array.ndim, meta=meta)
    meta = np.empty((0,) * (array.ndim - len(axes)))
    sums = sums.rechunk(dict.fromkeys(axes, -1))
    return sums.map_blocks(partial(_ratio, axes=axes), drop_axis=[*axes, array.ndim], meta=meta)


def _add_features(
    block: Array,
    axes: tuple[int, ...],
    weights: Floats,
    sample_axes: tuple[int, ...],
    block_info: Any = None,
) -> Floats:
    spans = zip(block_info[0]["array-location"], weights.shape)
    block, weights = (
        _plain(block),
        weights[tuple(slice(*x) if n > 1 else slice(1) for x, n in spans)],
    )
    has_value = ~np.isnan(block) & (weights != 0)
    in_each = has_value.any(tuple(set(range(block.ndim)) - set(sample_axes)), keepdims=True)
    if (has_value != (has_value.any(sample_axes, keepdims=True) & in_each)).any():
        warn_driver(
            "Some gaps come and go, and average takes the mean of the values that are left."
        )
    terms = (block * weights, np.broadcast_to(weights, block.shape))
    return np.stack([x.sum(axes, float, keepdims=True, where=has_value) for x in terms], -1)


def _ratio(sums: Floats, axes: tuple[int, ...]) -> Floats:
    total, weight = np.moveaxis(sums.sum(axes), -1, 0)
    return total / np.where(weight == 0, np.nan, weight)


def lanczos_weights(shortest: int, longest: int) -> Floats:
    """A band-pass whose response is a half at these periods (Duchon, 1979)."""
    steps = np.arange(-longest, longest + 1)
    ideal = 2 / shortest * np.sinc(2 * steps / shortest) - 2 / longest * np.sinc(
        2 * steps / longest
    )
    return ideal * np.sinc(steps / longest)


def filtered(anomalies: da.Array, axis: int, weights: Floats) -> da.Array:
    """Gaps, and steps beyond the ends, count as zero. Gaps stay gaps."""
    reach, length = len(weights) // 2, anomalies.shape[axis]
    if min(anomalies.chunks[axis]) < 2 * reach:
        steps = min(max(anomalies.chunksize[axis], 4 * reach), length)
        others = [1 if i == axis else size for i, size in enumerate(anomalies.shape)]
        chunks = list(grown_chunks(others, (1,) * anomalies.ndim, CHUNK_BYTES / 8 / steps))
        edges = np.linspace(0, length, math.floor(length / steps) + 1).astype(int)
        chunks[axis] = tuple(np.diff(edges).tolist())
        anomalies = anomalies.rechunk(tuple(chunks))
    depth = {axis: reach * (anomalies.numblocks[axis] > 1)}
    convolve, meta = (
        partial(_convolved, axis=axis, weights=weights),
        np.empty((0,) * anomalies.ndim),
    )
    return anomalies.map_overlap(convolve, depth=depth, boundary="none", meta=meta)


def _convolved(block: Floats, axis: int, weights: Floats) -> Floats:
    from scipy.signal import fftconvolve  # Late, as it is slow to import.

    is_odd = ~np.isfinite(block)  # A pass names any infinity.
    kernel = np.expand_dims(weights, [i for i in range(block.ndim) if i != axis])
    return np.where(is_odd, block, fftconvolve(np.where(is_odd, 0, block), kernel, "same", axis))


def _plain(block: Array) -> Any:
    return unmasked(block) if isinstance(block, np.ndarray) else to_host(dense(block))
