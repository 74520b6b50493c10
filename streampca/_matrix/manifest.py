"""The chunks that a zarr array had when it was opened, and what it means if one is absent."""

import base64
import math
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import zarr

from streampca._locations.location import Stamp
from streampca._matrix.limits import chunk_counts

Index = tuple[int, ...]
_NUMBER = re.compile(r"\d+")
_KEYS_IN_A_PART, _MOST_PARTS = 2500, 64  # Of a listing. A server gives 1,000 keys at a time.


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
    """For each key, its size and its fingerprint, which is 0 if it was not listed."""

    def __init__(self, array: zarr.Array, listing: Mapping[str, Stamp]) -> None:
        counts = chunk_counts(array.shape, array.shards or array.chunks)
        largest = max((stamp.size or 0 for stamp in listing.values()), default=0)
        self._fingerprints = np.zeros(counts, np.uint32)
        self._sizes = np.zeros(counts, np.min_scalar_type(largest))  # 0 if it is not known.
        self.empty_keys: list[str] = []
        for key, stamp in listing.items():
            index = index_of(key)[: array.ndim]
            is_inside = len(index) == array.ndim and all(i < n for i, n in zip(index, counts))
            if is_inside and array.metadata.encode_chunk_key(index) == key:
                self._fingerprints[index], self._sizes[index] = stamp.fingerprint, stamp.size or 0
                if stamp.size == 0:
                    self.empty_keys.append(key)

    def entry(self, index: Index) -> tuple[int, int]:
        return self._fingerprints.item(index), self._sizes.item(index)

    def indices(self) -> list[Index]:
        return [tuple(index) for index in np.argwhere(self._fingerprints).tolist()]

    def equals(self, other: "Manifest") -> bool:
        return np.array_equal(self._fingerprints, other._fingerprints)

    def absence(
        self, array: zarr.Array, in_shards: Mapping[Index, tuple[int, Index]]
    ) -> Absence | None:
        """`in_shards` holds how many chunks each listed shard lacks, and the first."""
        n_absent = sum(count for count, _ in in_shards.values())
        firsts = [first for _, first in in_shards.values()]
        if not (is_listed := self._fingerprints > 0).all():
            per_key = [size // n for size, n in zip(array.shards or array.chunks, array.chunks)]
            first = np.multiply(np.unravel_index(is_listed.argmin(), is_listed.shape), per_key)
            firsts.append(tuple(map(int, first)))
            counts = [-(-size // n) for size, n in zip(array.shape, array.chunks)]
            n_listed = np.count_nonzero(is_listed)
            if array.shards:  # The last ones may hold fewer chunks.
                left = np.subtract(counts, np.argwhere(is_listed) * per_key)
                n_listed = np.minimum(left, per_key).prod(axis=1).sum()
            n_absent += math.prod(counts) - int(n_listed)
        return Absence(n_absent, min(firsts), array.chunks, array.shape) if n_absent else None


def listing_splits(array: zarr.Array) -> list[str]:
    """Return keys that part a long listing about evenly."""
    counts = chunk_counts(array.shape, array.shards or array.chunks)
    n_parts = min(math.prod(counts) // _KEYS_IN_A_PART, _MOST_PARTS)
    if n_parts < 2:
        return []
    # Keys are listed in the order of their text, so sort a sample of them.
    sample = np.random.default_rng(0).integers(counts, size=(32 * n_parts, len(counts)))
    keys = sorted(array.metadata.encode_chunk_key(tuple(index)) for index in sample.tolist())
    return keys[32::32]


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
