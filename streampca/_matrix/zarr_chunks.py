"""Decode plain local zarr chunks straight into their place, with none of zarr's copies."""

import io
from typing import Any

import numcodecs
import numpy as np
import zarr
from numpy.typing import NDArray

from streampca._run.buffers import empty_bytes

_COMPRESSORS = {"zstd": numcodecs.Zstd, "blosc": numcodecs.Blosc}


def decode(file: io.FileIO, size: int, compressor: Any, chunk: NDArray[Any]) -> None:
    """Fill a contiguous chunk from a file of `size` bytes. Damage is a Value- or RuntimeError."""
    raw = chunk.reshape(-1).view(np.uint8)
    is_raw = compressor is None and size == len(raw)
    stored = raw if is_raw else empty_bytes(max(size, len(raw)), "stored")[:size]
    done = 0
    while done < size and (count := file.readinto(stored[done:].data)):
        done += count
    if done == 0 or done < size:
        raise ValueError("it is cut short" if done else "it is empty")
    if compressor is None:
        if not is_raw:
            raise ValueError(f"it has {size:,} bytes, not {len(raw):,}")
    elif _declared_size(compressor, stored) == len(raw):
        compressor.decode(stored, out=raw)
    else:
        raw[:] = np.frombuffer(compressor.decode(stored), np.uint8).reshape(raw.shape)


def plain_codec(array: zarr.Array) -> tuple[bool, Any]:
    """Return whether chunks are C-ordered native values under at most one known compressor."""
    metadata: Any = array.metadata.to_dict()
    if array.dtype.kind not in "fiu" or not array.dtype.isnative or not np.little_endian:
        return False, None
    if metadata["zarr_format"] == 2:
        names = [codec.codec_id for codec in array.compressors]  # type: ignore[union-attr]
        is_raw = metadata["order"] == "C" and not metadata["filters"]
    else:
        first, *rest = metadata["codecs"]
        names = [codec["name"] for codec in rest]
        is_raw = first["name"] == "bytes" and first.get("configuration", {}).get("endian") != "big"
    if not is_raw or len(names) > 1 or not set(names) <= _COMPRESSORS.keys():
        return False, None
    return True, _COMPRESSORS[names[0]]() if names else None


def _declared_size(compressor: Any, stored: NDArray[np.uint8]) -> int | None:
    """Read the decoded size from a frame's header. A short frame would leave `out` part unset."""
    header = stored[:18].tobytes()
    if isinstance(compressor, numcodecs.Blosc):  # Blosc trusts its header, even past the end.
        if len(header) < 16 or int.from_bytes(header[12:16], "little") > len(stored):
            raise ValueError("it is cut short")
        return int.from_bytes(header[4:8], "little")
    if len(header) < 18:
        return None
    # RFC 8878, 3.1.1.1: flags, an optional window byte, a dictionary id, then the size.
    width, is_single, id_width = header[4] >> 6, header[4] >> 5 & 1, (0, 1, 2, 4)[header[4] & 3]
    start = 6 - is_single + id_width
    return int.from_bytes(header[start : start + (1 << width)], "little") if width > 1 else None
