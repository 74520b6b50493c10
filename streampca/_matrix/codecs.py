"""Decode a stored chunk straight into its place. zarr and HDF5 share these, under other names.

None holds the GIL or a library's lock, so chunks decode on every core.
"""

import bz2
import gzip
import zlib
from collections.abc import Sequence
from typing import Any

import numcodecs
import numpy as np
from numpy.typing import NDArray

_CHECKSUMS = ("crc32c", "fletcher32")  # Each adds four bytes.
CODECS = {"zstd", "blosc", "zlib", "gzip", "bz2", "lz4", "shuffle", *_CHECKSUMS}
_ZSTD, _BLOSC = numcodecs.Zstd(), numcodecs.Blosc()


def decode_into(chunk: NDArray[Any], stored: Any, codecs: Sequence[str]) -> None:
    """Fill a contiguous chunk. `codecs` are in the order of encoding. Damage is a ValueError."""
    raw, data = chunk.reshape(-1).view(np.uint8), np.frombuffer(stored, np.uint8)
    if not len(data):
        raise ValueError("it is empty")
    for number, codec in reversed(list(enumerate(codecs))):
        size = len(raw) + 4 * sum(map(_CHECKSUMS.__contains__, codecs[:number]))
        try:
            data = _undone(codec, data, size, chunk.itemsize, None if number else raw)
        except MemoryError:
            raise
        except Exception as error:  # Each library has its own kinds.
            raise ValueError(str(error)) from None
    if len(data) != len(raw):
        raise ValueError(f"it has {len(data):,} bytes, not {len(raw):,}")
    if not np.may_share_memory(data, raw):
        raw[:] = data


def _undone(
    codec: str, data: NDArray[np.uint8], size: int, item_size: int, out: NDArray[np.uint8] | None
) -> NDArray[np.uint8]:
    """`size` is what the result should have, and `out` is memory that it may use."""
    if codec == "shuffle":
        return _unshuffled(data, item_size, out if len(data) == size else None)
    if codec in ("zstd", "blosc"):
        compressor = _ZSTD if codec == "zstd" else _BLOSC
        # A short frame would leave part of `out` unset.
        if _declared_size(codec, data) == size and out is not None:
            compressor.decode(data, out=out)
            return out
        return np.frombuffer(compressor.decode(data), np.uint8)
    if codec == "zlib":
        return np.frombuffer(_inflate(data, size), np.uint8)
    if codec in ("gzip", "bz2"):
        return np.frombuffer((gzip if codec == "gzip" else bz2).decompress(data.data), np.uint8)
    return np.frombuffer(numcodecs.get_codec({"id": codec}).decode(data), np.uint8)


def _unshuffled(
    data: NDArray[np.uint8], item_size: int, out: NDArray[np.uint8] | None
) -> NDArray[np.uint8]:
    """The data holds all the first bytes, then all the second, and last any that are left over."""
    out, end = np.empty_like(data) if out is None else out, len(data) - len(data) % item_size
    planes = out[:end].reshape(-1, item_size).T
    for plane, stored in zip(planes, data[:end].reshape(planes.shape)):
        plane[:] = stored
    out[end:] = data[end:]
    return out


def _declared_size(codec: str, stored: NDArray[np.uint8]) -> int | None:
    header = stored[:18].tobytes()
    if codec == "blosc":  # Blosc trusts its header, even past the end.
        if len(header) < 16 or int.from_bytes(header[12:16], "little") > len(stored):
            raise ValueError("it is cut short")
        return int.from_bytes(header[4:8], "little")
    if len(header) < 18:
        return None
    # RFC 8878, 3.1.1.1: flags, an optional window byte, a dictionary id, then the size.
    width, is_single, id_width = header[4] >> 6, header[4] >> 5 & 1, (0, 1, 2, 4)[header[4] & 3]
    start = 6 - is_single + id_width
    return int.from_bytes(header[start : start + (1 << width)], "little") if width > 1 else None


try:
    from deflate import zlib_decompress as _inflate  # libdeflate, which is quicker.
except ImportError:

    def _inflate(data: Any, size: int) -> bytes:  # type: ignore[misc]
        return zlib.decompress(data, bufsize=size)
