"""Read a zarr array so that damage, loss and change are named, never mistaken for values."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from streampca._errors import FormatError, MissingDataError, StorageError
from streampca._fetch.ranges import LONGEST_REQUEST, Fetch, Range, changed
from streampca._locations.locate import locate
from streampca._locations.location import Folder, Location, Stamp
from streampca._locations.threads import side_by_side
from streampca._math.arrays import shifted
from streampca._matrix.manifest import (
    Absence,
    Manifest,
    fill_means_missing,
    has_ambiguous_zero,
    listing_splits,
)
from streampca._matrix.source import (
    CHUNK_BYTES,
    Box,
    Chunks,
    Source,
    grown_chunks,
    overlaps_in,
)
from streampca._matrix.zarr_chunks import ChunkDecoder
from streampca._matrix.zarr_shards import Index, ShardIndex, ShardIndexes
from streampca._run.buffers import empty_bytes, empty_values

_DISTANT_CHUNK_BYTES = 8 << 20  # So that even one of Dask's own tasks has many requests in flight.


class ZarrReader(Source):
    """Every chunk that it reads is held to the array's manifest.

    A chunk that was never listed reads as the fill only if that means missing, or if `may_fill`.
    """

    location: Location

    def __init__(
        self, array: zarr.Array, location: Location | None = None, *, may_fill: bool = False
    ) -> None:
        super().__init__(array.shape, array.dtype, array.chunks, is_fixed=True)
        self.zarr_array, self.location, self.reads_runs = (
            array,
            location or locate(array.store),
            True,
        )
        self.key_shape: Index = array.shards or array.chunks  # What one key holds.
        self.may_fill = may_fill or fill_means_missing(array)
        self.refuses_zeros = False  # Whether nothing says if they are values or missing.
        self.manifest: Manifest | None = None  # None unless the store has been listed.
        self.is_pinned = False  # Whether the listing showed versions, which every read must find.
        self._prefix, self._partial_shards = f"{array.path}/".lstrip("/"), set[Index]()
        metadata: Any = array.metadata.to_dict()
        self._shards: ShardIndexes | None = None
        if array.shards:
            counts = tuple(size // n for size, n in zip(array.shards, array.chunks))
            self._shards = ShardIndexes(metadata, counts)
            metadata |= {"codecs": self._shards.chunk_codecs}
        self._decoder = ChunkDecoder(metadata, array.chunks, array.dtype)

    @classmethod
    def of(cls, array: zarr.Array, *, masks_fill: bool = False) -> "ZarrReader":
        """Return the reader of an array that another library has opened."""
        reader = cls(array)
        reader.refuses_zeros = masks_fill and has_ambiguous_zero(array)
        with suppress(StorageError):  # Then any chunk that a read lacks is refused.
            reader.list_chunks()
        if array.shards and not reader.may_fill:
            _ = reader.absence  # It finds the shards that lack chunks.
        return reader

    @property
    def where(self) -> str:
        return f"{self.location.name}/{self.zarr_array.path}".rstrip("/")

    @property
    def fill(self) -> Any:
        return self.zarr_array.fill_value or 0  # Format 2 may have none.

    def chunks(self, axes: Any = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        if self._shards and math.prod(self.key_shape) * self.dtype.itemsize > 8 * CHUNK_BYTES:
            return grown_chunks(self.shape, self.unit, CHUNK_BYTES / self.dtype.itemsize)
        least = 0 if self.is_local else _DISTANT_CHUNK_BYTES / self.dtype.itemsize
        return grown_chunks(self.shape, self.key_shape, least)

    def list_chunks(self) -> dict[str, Stamp]:
        """Make the manifest, and return the listing."""
        listing = self._listing()
        self.manifest = Manifest(self.zarr_array, listing)
        self.is_pinned = any(stamp.version for stamp in listing.values())
        for key in self.manifest.empty_keys:
            raise self.corrupt(key, "it is empty")
        return listing

    @cached_property
    def absence(self) -> Absence | None:
        """For a sharded array, finding it reads the index of each shard."""
        if self.manifest is None:
            return None
        if self._shards is None:
            return self.manifest.absence(self.zarr_array, {})
        shards = self.manifest.indices()
        found = side_by_side(self._absent_in, shards, 16 if self.is_local else None)
        lacking = {shard: each for shard, each in zip(shards, found) if each is not None}
        self._partial_shards = set(lacking)
        return self.manifest.absence(self.zarr_array, lacking)

    def require_unchanged(self) -> None:
        """Refuse an array whose chunks are no longer those that were listed."""
        assert self.manifest is not None
        if not self.manifest.equals(Manifest(self.zarr_array, self._listing())):
            raise changed(self.where)

    def requests(self, box: Box) -> Iterator[Range]:
        return (stored for stored, *_ in self._parts(box) if stored is not None)

    def decode(self, box: Box, fetch: Fetch) -> NDArray[Any]:
        shape, parts = tuple(x.stop - x.start for x in box), self._parts(box)
        # A small view would keep the whole chunk in memory.
        if len(parts) == 1 and 2 * math.prod(shape) > math.prod(self.unit):
            [(stored, index, in_chunk, _)] = parts
            values = self._filled(self._empty(self.unit), stored, index, fetch)
            return self._unambiguous(values[in_chunk] if box else values)
        values = self._empty(shape)
        for stored, index, in_chunk, in_box in parts:
            target = values[in_box]
            if target.shape == self.unit and target.flags.c_contiguous:
                self._filled(target, stored, index, fetch)
            else:
                target[...] = self._filled(self._empty(self.unit), stored, index, fetch)[in_chunk]
        return self._unambiguous(values)

    def corrupt(self, key: str, cause: object) -> FormatError:
        return FormatError(
            f"Chunk {key} of {self.where} is corrupt ({cause}). Restore it, or select the "
            "samples around it."
        )

    def unvouched(self, what: str) -> MissingDataError:
        """`what` is a sentence that says which chunks are absent."""
        return MissingDataError(
            f"{what} An absent chunk would read as {self.fill}, but a killed job or a partial copy "
            f"loses chunks too. Restore the store. Or, if its writer left out chunks that hold "
            f'only {self.fill}, open it with open_data and absent_chunks="ignore"; if {self.fill} '
            f"means missing, with nodata={self.fill}."
        )

    def _listing(self) -> dict[str, Stamp]:
        with self.location.failing_to("list"):  # Some stores have no way to.
            return self.location.listing(self.zarr_array.path, listing_splits(self.zarr_array))

    def _parts(self, box: Box) -> list[tuple[Range | None, Index, Box, Box]]:
        """Return the chunks in a box, in the order of their bytes, each with its key's index."""
        if not box:
            return [(self._object(()), (), (), ())]
        if any(span.start >= span.stop for span in box):
            return []
        if self._shards is None:
            return [(self._object(x[0]), *x) for x in overlaps_in(box, self.unit)]
        parts = []
        for shard, in_shard, in_box in overlaps_in(box, self.key_shape):
            found = self._shard_index(shard)
            if shard in self._partial_shards and not self.may_fill:
                raise self.unvouched(f"The shard {self._key(shard)} of {self.where} lacks chunks.")
            for chunk, in_chunk, inside in overlaps_in(in_shard, self.unit):
                start, length = found.places[chunk].tolist() if found else (-1, -1)
                stored = found.shard.span(start, start + length) if found and start >= 0 else None
                inside = tuple(shifted(x, outer.start) for x, outer in zip(inside, in_box))
                parts.append((stored, shard, in_chunk, inside))
        return sorted(parts, key=lambda part: (part[1], part[0].start if part[0] else 0))

    def _key(self, index: Index) -> str:
        return self.zarr_array.metadata.encode_chunk_key(index)

    def _object(self, index: Index) -> Range | None:
        """Return all that a key holds, or None if it was absent from the listing."""
        fingerprint, size = self.manifest.entry(index) if self.manifest else (0, 0)
        if self.manifest and not fingerprint:
            return None
        is_whole = not size or (size <= LONGEST_REQUEST and self._shards is None)
        size = size or math.prod(self.key_shape) * self.dtype.itemsize
        key = self._prefix + self._key(index)
        return Range(self.location, key, 0, size, fingerprint * self.is_pinned, is_whole)

    def _shard_index(self, shard: Index) -> ShardIndex | None:
        assert self._shards is not None
        if (stored := self._object(shard)) is None:
            return None
        try:
            found = self._shards.of(stored)
        except FormatError:
            raise
        except ValueError as error:
            raise self.corrupt(self._key(shard), error) from None
        if found is None:
            self._refuse_lost(shard)
        return found

    def _absent_in(self, shard: Index) -> tuple[int, Index] | None:
        """Return how many chunks a listed shard lacks, and the first."""
        found = self._shard_index(shard)
        assert found is not None and self._shards is not None
        corner = np.multiply(self._shards.counts, shard)
        n_inside = -(-np.array(self.shape) // self.unit) - corner
        absent = np.argwhere(found.places[..., 0][tuple(map(slice, n_inside))] == -1)
        return (len(absent), tuple((absent[0] + corner).tolist())) if len(absent) else None

    def _empty(self, shape: Index) -> NDArray[Any]:
        if self._decoder.codecs is None:
            return np.empty(shape, self.dtype)
        return empty_values(shape, self.dtype)

    def _filled(
        self, chunk: NDArray[Any], stored: Range | None, index: Index, fetch: Fetch
    ) -> NDArray[Any]:
        """Fill a contiguous chunk, and return it."""
        data = None
        if stored is not None:
            data = fetch(stored, self._spare(chunk, stored.size))
            if data is None:
                self._refuse_lost(index)
        if data is None:
            if not self.may_fill:
                raise self.unvouched(f"Chunk {self._key(index)} of {self.where} is absent.")
            chunk[...] = self.fill if self.dtype.kind in "fiub" else self.zarr_array.fill_value
            return chunk
        try:
            self._decoder(chunk, data)
        except ValueError as error:
            raise self.corrupt(self._key(index), error) from None
        return chunk

    def _spare(self, chunk: NDArray[Any], size: int) -> NDArray[np.uint8] | None:
        """Return memory for a local file's bytes. One size serves all, so it can be reused."""
        if not self.is_local or self._decoder.codecs is None:
            return None
        if not self._decoder.codecs:
            return chunk.reshape(-1).view(np.uint8)
        return empty_bytes(max(size, chunk.nbytes), "stored")

    def _refuse_lost(self, index: Index) -> None:
        """A key that cannot be found may only be filled if it was never seen."""
        if isinstance(self.location, Folder):
            folder = self.location.path / self.zarr_array.path
            if not any((folder / name).exists() for name in ("zarr.json", ".zarray")):
                raise StorageError(
                    f"The process {os.getpid()} that reads {self.where} cannot see it. Keep the "
                    "data where every worker finds it under the same path, or in an object store."
                )
        if self.manifest:
            raise MissingDataError(
                f"Chunk {self._key(index)} of {self.where} was there when it was opened, and "
                "cannot be found now. Restore it, or wait until nothing writes to the store, and "
                "open it again."
            )

    def _unambiguous(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.refuses_zeros and not values.all():
            raise MissingDataError(
                f"{self.where} holds zeros, and its fill value is 0. In zarr 2 that is the "
                "default, and also xarray's mark of missing values. Say which they are: open it "
                "with open_data and nodata=0 if they are missing, or nodata=nan if they are values."
            )
        return values
