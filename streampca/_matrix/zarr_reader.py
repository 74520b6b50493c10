"""Read a zarr array so that damage, loss and change are named, never mistaken for values."""

import io
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import zarr
from numpy.typing import NDArray
from zarr.storage import LocalStore, StorePath

from streampca._errors import FormatError, MissingDataError, StorageError
from streampca._locations.locate import locate, plain_folder
from streampca._locations.location import Location, Stamp, file_stamp
from streampca._locations.secrets import cause_of, without_secrets
from streampca._matrix import zarr_chunks
from streampca._matrix.changes import changed
from streampca._matrix.manifest import (
    Absence,
    Index,
    Manifest,
    ShardCutShort,
    fill_means_missing,
    has_ambiguous_zero,
    index_of,
)
from streampca._matrix.source import Box, overlaps_in
from streampca._matrix.witness import Witness
from streampca._run.buffers import empty_bytes

_ATTEMPTS = 4


class ZarrReader:
    """Stands in for a `zarr.Array`. Every chunk that it reads is held to the array's manifest.

    A chunk that was never listed reads as the fill only if that means missing, or if `may_fill`.
    """

    def __init__(self, array: zarr.Array, *, may_fill: bool = False) -> None:
        self.folder: Path | None = None
        if root := plain_folder(array.store):
            # A worker would look for a relative path in its own folder, and find only fill.
            array = _on_store(array, LocalStore(root.path, read_only=True))
            self.folder = root.path / array.path
        self.array = array
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self.unit: Index = array.shards or array.chunks  # What one key holds.
        self.may_fill = may_fill or fill_means_missing(array)
        self.refuses_zeros = False  # Whether nothing says if they are values or missing.
        self.manifest: Manifest | None = None  # None unless the store has been listed.
        self._listed: Location | None = None  # Where, if its listing shows versions.
        self._compressor: Any
        self._is_plain, self._compressor = (
            zarr_chunks.plain_codec(array) if self.folder else (False, None)
        )

    @classmethod
    def of(cls, array: zarr.Array, *, masks_fill: bool = False) -> "ZarrReader":
        """Return the reader of an array that another library has opened."""
        reader = cls(array)
        reader.refuses_zeros = masks_fill and has_ambiguous_zero(array)
        with suppress(StorageError):  # Then any chunk that a read lacks is refused.
            reader.list_chunks(locate(reader.array.store))
        if array.shards and not reader.may_fill:
            _ = reader.absence  # It finds the shards that lack chunks.
        return reader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "array":
            raise AttributeError(name)
        return getattr(self.array, name)

    @property
    def where(self) -> str:
        return str(self.folder or without_secrets(str(self.array.store_path)))

    def key(self, index: Index) -> str:
        return self.array.metadata.encode_chunk_key(index)

    def list_chunks(self, location: Location) -> dict[str, Stamp]:
        """Make the manifest, and return the listing."""
        with location.failing_to("list"):  # Some stores have no way to.
            listing = location.listing(self.array.path)
        self.manifest = Manifest(self.array, listing)
        if any(stamp.version for stamp in listing.values()):
            self._listed = location
        for key in self.manifest.empty_keys:
            raise self.corrupt(key, "it is empty")
        return listing

    @cached_property
    def absence(self) -> Absence | None:
        try:
            return self.manifest.absence(self.array) if self.manifest else None
        except ShardCutShort as fault:
            raise self.corrupt(str(fault), "it is shorter than its index") from None

    @property
    def shows_changes(self) -> bool:
        return self._listed is not None

    def check(self) -> None:
        """Refuse an array whose chunks are no longer those that were listed."""
        assert self._listed is not None and self.manifest is not None
        if not self.manifest.equals(Manifest(self.array, self._listed.listing(self.array.path))):
            raise changed(self.where)

    def __getitem__(self, key: Any) -> Any:
        if self._is_plain and (box := self._as_box(key)):
            return self._unambiguous(self._decoded(box))
        return self._through_zarr(lambda array: array[key])

    @property
    def oindex(self) -> "_Indexer":
        return _Indexer(lambda key: self._through_zarr(lambda array: array.oindex[key]))

    @property
    def vindex(self) -> "_Indexer":
        return _Indexer(lambda key: self._through_zarr(lambda array: array.vindex[key]))

    def corrupt(self, key: str, cause: object) -> FormatError:
        return FormatError(
            f"Chunk {key} of {self.where} is corrupt ({cause}). Restore it, or select the "
            "samples around it."
        )

    def unvouched(self, what: str) -> MissingDataError:
        """`what` is a sentence that says which chunks are absent."""
        fill = self.array.fill_value or 0  # Format 2 may have none.
        return MissingDataError(
            f"{what} An absent chunk would read as {fill}, but a killed job or a partial copy "
            f"loses chunks too. Restore the store. Or, if its writer left out chunks that hold "
            f'only {fill}, open it with open_data and absent_chunks="ignore"; if {fill} means '
            f"missing, with nodata={fill}."
        )

    def _unambiguous(self, values: Any) -> Any:
        if self.refuses_zeros and not values.all():
            raise MissingDataError(
                f"{self.where} holds zeros, and its fill value is 0. In zarr 2 that is the "
                "default, and also xarray's mark of missing values. Say which they are: open it "
                "with open_data and nodata=0 if they are missing, or nodata=nan if they are values."
            )
        return values

    def _vouch_for_absent(self, index: Index) -> None:
        metadata = ("zarr.json", ".zarray")
        if self.folder and not any((self.folder / name).exists() for name in metadata):
            raise StorageError(
                f"The process {os.getpid()} that reads {self.where} cannot see it. Keep the "
                "data where every worker finds it under the same path, or in an object store."
            )
        if self.manifest and self.manifest.has(index):
            raise MissingDataError(
                f"Chunk {self.key(index)} of {self.where} was there when it was opened, and cannot "
                "be found now. Restore it, or wait until nothing writes to the store, and open it "
                "again."
            )
        if not self.may_fill:
            raise self.unvouched(f"Chunk {self.key(index)} of {self.where} is absent.")

    def _vouch_for_stored(self, index: Index, stamp: Stamp | None) -> None:
        """Only a local chunk has a `stamp`. Others are listed again when the job ends."""
        if self.manifest is None:
            return
        if not self.manifest.has(index) or (stamp and not self.manifest.matches(index, stamp)):
            raise changed(f"Chunk {self.key(index)} of {self.where}")
        if index in self.manifest.partial_shards and not self.may_fill:
            raise self.unvouched(f"The shard {self.key(index)} of {self.where} lacks chunks.")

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

    def _decode(self, index: Index, chunk: NDArray[Any]) -> NDArray[Any]:
        """Fill a contiguous chunk, and return it."""
        key = self.key(index)
        try:
            file = io.FileIO(f"{self.folder}/{key}")
        except FileNotFoundError:
            self._vouch_for_absent(index)
            chunk[...] = self.array.fill_value or 0
            return chunk
        with file:
            status = os.fstat(file.fileno())
            self._vouch_for_stored(index, file_stamp(status))
            try:
                zarr_chunks.decode(file, status.st_size, self._compressor, chunk)
            except (RuntimeError, ValueError) as error:
                raise self.corrupt(key, error) from None
        return chunk

    def _through_zarr(self, read: Callable[[zarr.Array], Any]) -> Any:
        for attempt in range(1, _ATTEMPTS + 1):
            store = Witness(self.array.store)
            try:
                values = read(_on_store(self.array, store))
            except MemoryError:
                raise
            except Exception as error:  # Each store and codec has its own kinds.
                cause = cause_of(error)
                if not store.has_failed:
                    if not (indices := self._vouch_for(store)):
                        raise  # The selection itself is wrong.
                    raise self.corrupt(self.key(self._first_unreadable(indices)), cause) from None
                if attempt < _ATTEMPTS:
                    time.sleep(0.1 * 3**attempt)
            else:
                self._vouch_for(store)
                return self._unambiguous(values)
        raise StorageError(
            f"Cannot read {self.where} after {_ATTEMPTS} attempts: {cause}. Run the job again "
            "when the store is back; with a checkpoint it goes on from here."
        )

    def _vouch_for(self, store: Witness) -> list[Index]:
        """Check all that one read asked of the store, and return the chunks that it touched."""
        indices = []
        for path, is_stored in list(store.found.items()):
            key = path.removeprefix(self.array.path).lstrip("/")
            indices.append(index := index_of(key)[: self.ndim])
            stamp = None
            try:
                stamp = file_stamp((self.folder / key).stat()) if self.folder else None
            except FileNotFoundError:
                is_stored = False
            if is_stored:
                self._vouch_for_stored(index, stamp)
            else:
                self._vouch_for_absent(index)
        return sorted(indices)

    def _first_unreadable(self, indices: Sequence[Index]) -> Index:
        for index in indices[:-1]:
            try:
                self.array[tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, self.unit))]
            except Exception:
                return index
        return indices[-1]


class _Indexer:
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, key: Any) -> Any:
        return self._read(key)


def _on_store(array: zarr.Array, store: Any) -> zarr.Array:
    return zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store, array.path)))
