"""Inflate the chunks of an HDF5 dataset ourselves. The library does it under its one lock."""

import math
import zlib
from operator import mul
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from streampca._matrix.source import Box, chunks_in, overlaps_in
from streampca._sources.files import File

_DEFLATE, _SHUFFLE = 1, 2  # HDF5's numbers for its filters.


def read_deflated(file: File, path: str, shape: tuple[int, ...], box: Box) -> NDArray[Any] | None:
    """Return the values, or None unless they are all stored as shuffled and deflated numbers."""
    try:
        opened = h5py.File(file.name, "r")
    except OSError:  # netCDF's copy of the library may hold it, and can say what else is wrong.
        return None
    with opened:
        dataset = opened.get(path)
        # netCDF pads a variable that is shorter than its unlimited dim, and renames some.
        if getattr(dataset, "shape", None) != shape or dataset.dtype.kind not in "fiu":
            return None
        settings, dtype, unit = dataset.id.get_create_plist(), dataset.dtype, dataset.chunks
        filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
        is_plain = dataset.id.get_type() == h5py.h5t.py_create(dtype)
        if not is_plain or filters not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]):
            return None
        try:
            stored = {
                index: dataset.id.read_direct_chunk(tuple(map(mul, index, unit)))
                for index in chunks_in(box, unit)
            }
        except (OSError, RuntimeError, ValueError):  # One was never written.
            return None
    if any(skipped for skipped, _ in stored.values()):
        return None
    values = np.empty([span.stop - span.start for span in box], dtype.newbyteorder("="))
    n_bytes, is_shuffled = math.prod(unit) * dtype.itemsize, _SHUFFLE in filters
    for index, in_chunk, in_box in overlaps_in(box, unit):
        try:
            raw, target = (
                np.frombuffer(_decompress(stored[index][1], n_bytes), np.uint8),
                values[in_box],
            )
        except Exception:  # The library can tell damage from an edge chunk that is stored as it is.
            return None
        if len(raw) != n_bytes:
            return None
        if is_shuffled and target.shape == unit and target.flags.c_contiguous and dtype.isnative:
            _unshuffle(raw, target)
        else:
            chunk = _unshuffle(raw, np.empty(unit, dtype)) if is_shuffled else raw.view(dtype)
            target[...] = chunk.reshape(unit)[in_chunk]
    return values


def _unshuffle(raw: NDArray[np.uint8], chunk: NDArray[Any]) -> NDArray[Any]:
    """Fill a contiguous chunk from all its first bytes, then all its second, and so on."""
    planes = chunk.view(np.uint8).reshape(-1, chunk.itemsize).T
    for plane, stored in zip(planes, raw.reshape(planes.shape)):
        plane[:] = stored
    return chunk


try:
    from deflate import zlib_decompress as _decompress  # libdeflate, which is quicker.
except ImportError:

    def _decompress(data: bytes, size: int) -> bytes:  # type: ignore[misc]
        return zlib.decompress(data, bufsize=size)
