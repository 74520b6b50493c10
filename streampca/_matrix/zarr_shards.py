"""The indexes of a sharded zarr array, which tell where in its shard each chunk lies."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streampca._fetch.ranges import Range, fetch_now
from streampca._matrix.zarr_chunks import ChunkDecoder

Index = tuple[int, ...]
_MOST_KEPT = 32 << 20  # Bytes of indexes. They travel to the workers with the array.


class ShardIndex(NamedTuple):
    shard: Range
    places: NDArray[np.int64]  # (*chunks, 2) offsets and lengths, or -1 for an absent chunk.


class ShardIndexes:
    def __init__(self, metadata: Mapping[str, Any], counts: Index) -> None:
        """`counts` are the chunks along each axis of a shard."""
        settings = metadata["codecs"][0]["configuration"]
        self.counts, self.chunk_codecs = counts, settings["codecs"]
        own = {"codecs": settings["index_codecs"], "data_type": "uint64", "fill_value": 0}
        self._decoder = ChunkDecoder({**metadata, **own}, (*counts, 2), np.uint64)
        n_checksums = sum(codec["name"] == "crc32c" for codec in settings["index_codecs"])
        self._size = 16 * math.prod(counts) + 4 * n_checksums
        self._is_first = settings.get("index_location") == "start"
        self._kept: dict[str, ShardIndex | None] = {}

    def of(self, shard: Range) -> ShardIndex | None:
        """Return None if the shard is absent. Damage is a ValueError."""
        try:
            return self._kept[shard.key]
        except KeyError:
            found = self._read(shard)
        if len(self._kept) > max(_MOST_KEPT // self._size, 64):
            self._kept = {}
        self._kept[shard.key] = found
        return found

    def _read(self, shard: Range) -> ShardIndex | None:
        if shard.is_whole:  # No listing gave its size.
            if (stamp := shard.location.stamp(shard.key)) is None:
                return None
            fingerprint = stamp.fingerprint if stamp.version else 0
            shard = Range(shard.location, shard.key, 0, stamp.size or 0, fingerprint)
        if shard.size < self._size:
            raise ValueError("it is shorter than its index")
        start = 0 if self._is_first else shard.size - self._size
        if (stored := fetch_now(shard.span(start, start + self._size))) is None:
            return None
        places = np.empty(self._decoder.shape, np.uint64)
        self._decoder(places, stored)
        offsets, lengths = np.moveaxis(places.view(np.int64), -1, 0)
        is_inside = (offsets >= 0) & (lengths > 0) & (lengths <= shard.size - offsets)
        if not (is_inside | (offsets == -1)).all():
            raise ValueError("its index points outside it")
        return ShardIndex(shard, places.view(np.int64))
