"""Read a zarr array so that damage is named, never mistaken for fill values."""

import io
import math
import os
import time
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import LocalStore, StorePath

from streampca._errors import FormatError, StorageError
from streampca._locations.locate import plain_folder
from streampca._locations.secrets import cause_of, without_secrets
from streampca._matrix.source import Box, chunks_in, overlaps_in
from streampca._run.buffers import empty_bytes

_ATTEMPTS = 4
_COMPRESSORS = {"zstd": numcodecs.Zstd, "blosc": numcodecs.Blosc}
Index = tuple[int, ...]


class ZarrReader:
    """Stands in for a `zarr.Array`.

    Plain local chunks are decoded straight into the result, with none of zarr's copies.
    """

    def __init__(self, array: zarr.Array) -> None:
        self.folder: Path | None = None
        if root := plain_folder(array.store):
            # A worker would look for a relative path in its own folder, and find only fill.
            store = LocalStore(root.path, read_only=True)
            array = zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store, array.path)))
            self.folder = store.root / array.path
        self.array = array
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self.unit: Index = array.shards or array.chunks  # What one key holds.
        self._compressor: Any
        self._is_plain, self._compressor = _plain_codec(array) if self.folder else (False, None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "array":
            raise AttributeError(name)
        return getattr(self.array, name)

    @property
    def where(self) -> str:
        return str(self.folder or without_secrets(str(self.array.store_path)))

    def key(self, index: Index) -> str:
        return self.array.metadata.encode_chunk_key(index)

    def __getitem__(self, key: Any) -> Any:
        box = self._as_box(key)
        if box is None:
            return self.array[key]
        if self._is_plain:
            return self._decoded(box)
        indices = list(chunks_in(box, self.unit))
        for index in indices if self.folder else ():
            self._check_stored(index)
        return self._through_zarr(box, indices)

    def _decoded(self, box: Box) -> NDArray[Any]:
        shape, parts = tuple(x.stop - x.start for x in box), list(overlaps_in(box, self.unit))
        # A small view would keep the whole chunk in memory.
        if len(parts) == 1 and 2 * math.prod(shape) > math.prod(self.unit):
            return self._decode(parts[0][0], self._empty(self.unit))[parts[0][1]]
        values = self._empty(shape)
        for index, in_chunk, in_box in parts:
            target = values[in_box]
            if target.shape == self.unit and target.flags.c_contiguous:
                self._decode(index, target)
            else:
                target[...] = self._decode(index, self._empty(self.unit))[in_chunk]
        return values

    def _empty(self, shape: Index) -> NDArray[Any]:
        return empty_bytes(math.prod(shape) * self.dtype.itemsize).view(self.dtype).reshape(shape)

    def _as_box(self, key: Any) -> Box | None:
        key = key if isinstance(key, tuple) else (key,)
        if not 0 < len(key) == self.ndim or not all(isinstance(part, slice) for part in key):
            return None
        ranges = [range(size)[part] for part, size in zip(key, self.shape)]
        is_box = all(each.step == 1 and len(each) for each in ranges)
        return tuple(slice(each.start, each.stop) for each in ranges) if is_box else None

    def _check_stored(self, index: Index) -> None:
        assert self.folder is not None
        try:
            if (self.folder / self.key(index)).stat().st_size == 0:
                raise self.corrupt(self.key(index), "it is empty")
        except FileNotFoundError:
            if not any((self.folder / name).exists() for name in ("zarr.json", ".zarray")):
                raise StorageError(
                    f"The process {os.getpid()} that reads {self.where} cannot see it. Keep the "
                    "data where every worker finds it under the same path, or in an object store."
                ) from None

    def _decode(self, index: Index, chunk: NDArray[Any]) -> NDArray[Any]:
        """Fill a contiguous chunk, and return it."""
        key, raw = self.key(index), chunk.reshape(-1).view(np.uint8)
        try:
            file = io.FileIO(f"{self.folder}/{key}")
        except FileNotFoundError:
            self._check_stored(index)
            chunk[...] = self.array.fill_value or 0  # Format 2 may have none.
            return chunk
        with file:
            size = os.fstat(file.fileno()).st_size
            is_raw = self._compressor is None and size == len(raw)
            stored = raw if is_raw else empty_bytes(max(size, len(raw)), "stored")[:size]
            done = 0
            while done < size and (count := file.readinto(stored[done:].data)):
                done += count
        try:
            if done == 0 or done < size:
                raise ValueError("it is cut short" if done else "it is empty")
            if self._compressor is None:
                if not is_raw:
                    raise ValueError(f"it has {size:,} bytes, not {len(raw):,}")
            elif _declared_size(self._compressor, stored) == len(raw):
                self._compressor.decode(stored, out=raw)
            else:
                raw[:] = np.frombuffer(self._compressor.decode(stored), np.uint8).reshape(raw.shape)
        except (RuntimeError, ValueError) as error:
            raise self.corrupt(key, error) from None
        return chunk

    def _through_zarr(self, box: Box, indices: list[Index]) -> Any:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self.array[box]
            except MemoryError:
                raise
            except Exception as error:  # Each store and codec has its own kinds.
                cause = cause_of(error)
                if not _is_transport(error):
                    raise self.corrupt(self.key(self._first_unreadable(indices)), cause) from None
                if attempt < _ATTEMPTS:
                    time.sleep(0.1 * 3**attempt)
        raise StorageError(
            f"Cannot read {self.where} after {_ATTEMPTS} attempts: {cause}. Run the job again "
            "when the store is back; with a checkpoint it goes on from here."
        )

    def _first_unreadable(self, indices: list[Index]) -> Index:
        for index in indices[:-1]:
            try:
                self.array[tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, self.unit))]
            except Exception:
                return index
        return indices[-1]

    def corrupt(self, key: str, cause: object) -> FormatError:
        return FormatError(
            f"Chunk {key} of {self.where} is corrupt ({cause}). Restore it, or select the "
            "samples around it."
        )


def _is_transport(error: Exception) -> bool:
    library = type(error).__module__.partition(".")[0]
    is_ours = library in ("obstore", "pyo3_object_store", "aiohttp", "botocore")
    return is_ours or (isinstance(error, OSError) and library not in ("gzip", "bz2"))


def _plain_codec(array: zarr.Array) -> tuple[bool, Any]:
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
