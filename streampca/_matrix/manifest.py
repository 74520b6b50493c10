"""The chunks that a zarr array had when it was opened, and what it means if one is absent."""

import base64
import math
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import zarr
from fsspec.asyn import get_loop, sync
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype

from streampca._locations.location import Stamp
from streampca._matrix.limits import chunk_counts

Index = tuple[int, ...]
_NUMBER = re.compile(r"\d+")


class Absence(NamedTuple):
    """Chunks that are not stored."""

    n_absent: int
    first: Index
    chunk_shape: Index
    shape: Index

    @property
    def n_chunks(self) -> int:
        return math.prod(-(-size // n) for size, n in zip(self.shape, self.chunk_shape))

    @property
    def is_total(self) -> bool:
        return self.n_absent == self.n_chunks

    def describe(self, subject: str, dims: Sequence[str] = ()) -> str:
        dims = dims or [f"dim_{axis}" for axis in range(len(self.shape))]
        place = ", ".join(
            f"{dim} {i * n}:{min((i + 1) * n, size)}"
            for dim, i, n, size in zip(dims, self.first, self.chunk_shape, self.shape)
        )
        count = f"{self.n_absent:,} of {self.n_chunks:,} chunks"
        return f"{count} of {subject} are absent, first at [{place}]."


class Manifest:
    """Four bytes for each key: a hash of its size and version, or 0 if it was not listed."""

    def __init__(self, array: zarr.Array, listing: Mapping[str, Stamp]) -> None:
        counts = chunk_counts(array.shape, array.shards or array.chunks)
        self._hashes = np.zeros(counts, np.uint32)
        self.empty_keys: list[str] = []
        self.partial_shards: set[Index] = set()  # Found by `absence`.
        for key, stamp in listing.items():
            index = index_of(key)[: array.ndim]
            is_inside = len(index) == array.ndim and all(i < n for i, n in zip(index, counts))
            if is_inside and array.metadata.encode_chunk_key(index) == key:
                self._hashes[index] = _hash(stamp)
                if stamp.size == 0:
                    self.empty_keys.append(key)

    def has(self, index: Index) -> bool:
        return bool(self._hashes[index])

    def matches(self, index: Index, stamp: Stamp) -> bool:
        return bool(self._hashes[index] == _hash(stamp))

    def equals(self, other: "Manifest") -> bool:
        return np.array_equal(self._hashes, other._hashes)

    def absence(self, array: zarr.Array) -> Absence | None:
        """Count the absent chunks. For a sharded array, that reads the index of each shard."""
        n_absent, firsts = self._hashes.size - int(np.count_nonzero(self._hashes)), []
        if n_absent:
            key = np.unravel_index(self._hashes.argmin(), self._hashes.shape)
            firsts.append(
                np.multiply(key, np.floor_divide(array.shards or array.chunks, array.chunks))
            )
        if array.shards:
            n_absent = math.prod(-(-size // n) for size, n in zip(array.shape, array.chunks))
            shards = [tuple(index) for index in np.argwhere(self._hashes).tolist()]
            with ThreadPoolExecutor(16) as pool:
                found = pool.map(lambda shard: _chunks_of_shard(array, shard), shards)
                for shard, (n_stored, first_absent) in zip(shards, found):
                    n_absent -= n_stored
                    if first_absent is not None:
                        self.partial_shards.add(shard)
                        firsts.append(first_absent)
        if not n_absent:
            return None
        first = min(tuple(map(int, each)) for each in firsts)
        return Absence(n_absent, first, array.chunks, array.shape)


class ShardCutShort(Exception):
    """Its argument is the key of a shard that is shorter than its own index."""


def index_of(key: str) -> Index:
    return tuple(map(int, _NUMBER.findall(key)))


def declared_fills(array: zarr.Array) -> list[Any]:
    """Return the stored values that the array's metadata calls missing."""
    attrs, fills = array.attrs, []
    for value in (attrs[key] for key in ("_FillValue", "missing_value") if key in attrs):
        fills += np.ravel(fill_from_json(value)).tolist()
    # This is how xarray and netCDF store _FillValue in format 2. There, 0 is also the default.
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attrs and array.fill_value:
        fills.append(array.fill_value)
    return [fill for fill in fills if isinstance(fill, int | float | np.number)]


def fill_means_missing(array: zarr.Array) -> bool:
    fill = array.fill_value
    if array.dtype.kind not in "fiu" or fill is None:
        return False
    with np.errstate(over="ignore"):
        return bool(np.isnan(fill)) or any(fill == each for each in declared_fills(array))


def has_ambiguous_zero(array: zarr.Array) -> bool:
    """In format 2 a fill of 0 is xarray's _FillValue=0, and also zarr's own default."""
    metadata, attrs = array.metadata, array.attrs
    is_declared = "_FillValue" in attrs or "missing_value" in attrs
    is_zero = array.dtype.kind in "fiu" and metadata.fill_value == 0
    return (
        metadata.zarr_format == 2 and is_zero and "_ARRAY_DIMENSIONS" in attrs and not is_declared
    )


def fill_from_json(value: Any) -> Any:
    """xarray writes a float's _FillValue as its eight bytes in base 64."""
    if isinstance(value, str) and len(value) == 12 and value.endswith("="):
        return struct.unpack("<d", base64.b64decode(value))[0]
    return value


def _hash(stamp: Stamp) -> int:
    return zlib.crc32(f"{stamp.size} {stamp.version}".encode()) or 1


def _chunks_of_shard(array: zarr.Array, shard: Index) -> tuple[int, Any]:
    """Return how many chunks a shard stores, and the first that it lacks, if any.

    Each shard has an index of its chunks' offsets, which are all ones for an absent one.
    """
    inner = np.floor_divide(array.shards or (), array.chunks)
    metadata: Any = array.metadata.to_dict()
    settings = metadata["codecs"][0].get("configuration", {})
    names = [codec["name"] for codec in settings.get("index_codecs", ())]
    size = 16 * int(inner.prod()) + 4 * ("crc32c" in names)
    is_last = str(settings.get("index_location")) != "start"
    request = SuffixByteRequest(size) if is_last else RangeByteRequest(0, size)
    key = array.metadata.encode_chunk_key(shard)
    path = f"{array.path}/{key}".lstrip("/")
    index = sync(get_loop(), array.store.get, path, default_buffer_prototype(), request)
    if index is None or len(index) < size:
        raise ShardCutShort(key)
    offsets = np.frombuffer(index.to_bytes(), "i8", 2 * inner.prod())[::2].reshape(inner)
    corner = inner * shard
    n_inside = -(-np.array(array.shape) // array.chunks) - corner
    is_absent = offsets[tuple(map(slice, n_inside))] == -1
    return int((~is_absent).sum()), np.argwhere(is_absent)[0] + corner if is_absent.any() else None
