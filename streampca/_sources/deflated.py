"""Inflate the chunks of an HDF5 dataset ourselves. The library does it under its one lock."""

import math
import zlib
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampca._matrix.source import Box, chunks_in, overlap
from streampca._sources.files import File

_DEFLATE, _SHUFFLE = 1, 2  # HDF5's numbers for its filters.


def can_inflate(file: File) -> bool:
    return file.is_local and find_spec("h5py") is not None


def read_deflated(file: File, path: str, shape: tuple[int, ...], box: Box) -> NDArray[Any] | None:
    """Return the values, or None unless they are all stored as shuffled and deflated numbers."""
    import h5py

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
                index: dataset.id.read_direct_chunk(tuple(i * n for i, n in zip(index, unit)))
                for index in chunks_in(box, unit)
            }
        except (OSError, RuntimeError, ValueError):  # One was never written.
            return None
    if any(skipped for skipped, _ in stored.values()):
        return None
    values = np.empty([span.stop - span.start for span in box], dtype.newbyteorder("="))
    for index, (_, data) in stored.items():
        chunk = _inflated(data, dtype, math.prod(unit), _SHUFFLE in filters).reshape(unit)
        in_chunk, in_box = overlap(index, unit, box)
        values[in_box] = chunk[in_chunk]
    return values


def _inflated(data: bytes, dtype: np.dtype[Any], count: int, is_shuffled: bool) -> NDArray[Any]:
    raw = np.frombuffer(_decompress(data, count * dtype.itemsize), np.uint8)
    if not is_shuffled:
        return raw.view(dtype)
    values = np.empty((count, dtype.itemsize), np.uint8)
    for byte, plane in enumerate(raw.reshape(dtype.itemsize, count)):
        values[:, byte] = plane
    return values.view(dtype)


try:
    from deflate import zlib_decompress as _decompress  # libdeflate, which is quicker.
except ImportError:

    def _decompress(data: bytes, size: int) -> bytes:  # type: ignore[misc]
        return zlib.decompress(data, bufsize=size)
