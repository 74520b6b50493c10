"""Write the chunks of one array whose metadata is not yet in the store."""

import json
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numcodecs
import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import MemoryStore, StorePath

from streampca._locations.location import Location
from streampca._locations.lock import lock_check
from streampca._math.arrays import Array, dense, to_host
from streampca._store.draft import Draft
from streampca._store.outbox import Outbox
from streampca._store.results import holds_value


class ChunkWriter:
    def __init__(self, draft: Draft, name: str, files: Mapping[str, bytes]) -> None:
        self._work, self._name, self._check_lock = draft.work, name, lock_check(draft.target)
        self._metadata: Any = json.loads(files[f"{name}/zarr.json"])
        # For a distant store it gives only the layout.
        store = MemoryStore() if self._work.is_distant else self._work.zarr_store(read_only=False)
        self._array = self._in(store)
        self._has_seen_a_value = False  # It saves a read, if the tasks ran in this process.

    def __call__(self, index: tuple[int, ...], block: Array, outbox: Outbox | None = None) -> None:
        box = tuple(
            slice(i * n, i * n + size) for i, n, size in zip(index, self._array.chunks, block.shape)
        )
        values = to_host(dense(block))
        self._has_seen_a_value = self._has_seen_a_value or holds_value(values)
        if not self._work.is_distant:
            self._check_lock()  # Or it could end up in the output of the job that took over.
            with self._work.failing_to("write"):
                self._array[box] = values
            return None
        key, data = self.key(index), self._encoded(values)
        return outbox.send(self._put, key, data) if outbox else self._put(key, data)

    def _encoded(self, values: Array) -> bytes:
        """Return the bytes that zarr would store, in half its time and with the GIL free."""
        array, (as_bytes, zstd) = self._array, self._metadata["codecs"]
        is_big = as_bytes.get("configuration", {}).get("endian") == "big"
        dtype = array.dtype.newbyteorder(">" if is_big else "<")
        if values.shape != array.chunks:  # A chunk at the edge is stored whole.
            padded = np.full(array.chunks, array.fill_value, dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        return numcodecs.Zstd(**zstd["configuration"]).encode(np.ascontiguousarray(values, dtype))

    def _put(self, key: str, data: bytes) -> None:
        self._check_lock()
        self._work.put(key, data)

    def key(self, index: tuple[int, ...]) -> str:
        return f"{self._name}/{self._array.metadata.encode_chunk_key(index)}"

    def holds_value(self) -> bool:
        if self._has_seen_a_value:
            return True
        array = self._in(self._work.zarr_store(read_only=True))
        with self._work.failing_to("read"):
            blocks = (array.blocks[index] for index in np.ndindex(array.cdata_shape))
            return any(holds_value(np.asarray(block)) for block in blocks)

    def written(self, place: Location) -> da.Array:
        """Return the array whose chunks are all in the draft, or in a copy of it."""
        stored = self._in(place.zarr_store(read_only=True))
        meta = np.empty((0,) * stored.ndim, stored.dtype.name)  # netCDF minds zarr's "<".
        array = da.from_array(stored, stored.chunks, name=False, meta=meta)
        return da.Array(array.dask, array.name, array.chunks, meta=meta)

    def _in(self, store: Store) -> zarr.Array:
        path = StorePath(store, self._name)
        return zarr.Array(zarr.AsyncArray(self._metadata, path, {"write_empty_chunks": True}))
