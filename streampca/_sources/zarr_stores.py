"""Zarr from any writer. Consolidated metadata may be stale, so it only ever supplies names."""

import base64
import itertools
import json
import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import zarr
from fsspec.asyn import get_loop, sync
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer import default_buffer_prototype

from streampca._errors import (
    FormatError,
    PathNotFoundError,
    StorageError,
    listing,
)
from streampca._locations.locate import StorageOptions, locate, open_zip
from streampca._locations.location import Folder, Location
from streampca._math.digest import digest
from streampca._matrix.source import CHUNK_BYTES, ArraySource, Chunks, grown_chunks
from streampca._matrix.zarr_reader import ZarrReader
from streampca._sources.catalog import Catalog, Stored, nameless_dims, report_absent
from streampca._store.draft import MARKER

_ARRAY_KEYS = ("zarr.json", ".zarray")
_REMOTE_READ_BYTES = 8 << 20  # zarr fetches the chunks of one read together, which hides latency.


class ZarrSource(ArraySource):
    def __init__(self, array: zarr.Array, location: Location) -> None:
        reader = ZarrReader(array)
        super().__init__(reader, reader.unit, is_fixed=True)
        self.reads_runs = True
        self._is_local = isinstance(location, Folder)

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        unit = self.unit
        if self.array.shards and math.prod(unit) * self.dtype.itemsize > 8 * CHUNK_BYTES:
            return grown_chunks(self.shape, self.array.chunks, CHUNK_BYTES / self.dtype.itemsize)
        least = 0 if self._is_local else _REMOTE_READ_BYTES / self.dtype.itemsize
        return grown_chunks(self.shape, unit, least)


class ZarrStore:
    """An open store: its catalog, and a check of what is really in it."""

    def __init__(self, path: Any, options: StorageOptions, wanted: Sequence[str] | None) -> None:
        is_zip = isinstance(path, str) and path.lower().endswith(".zip")
        self._location = locate(open_zip(path) if is_zip else path, options)
        self._store: Store = self._location.zarr_store(read_only=True)
        self.name = path if is_zip else self._location.name
        if self._location.get(MARKER) is not None and self._location.get("zarr.json") is None:
            raise FormatError(f"The writing of {self.name} was not finished. Run that job again.")
        paths = list(self._array_paths(""))
        if not paths:
            raise self._nothing_here()
        # A zip often wraps the store in one more folder.
        wrapper = paths[0].partition("/")[0] + "/"
        is_wrapped = (
            is_zip and wrapper.endswith(".zarr/") and all(p.startswith(wrapper) for p in paths)
        )
        arrays, failures = {}, {}
        for each in paths:
            name = each.removeprefix(wrapper if is_wrapped else "") or "data"
            try:
                arrays[name] = self._stored(each)
            except (ValueError, TypeError, KeyError) as error:
                failures[name] = error
        for name, failure in failures.items():
            if name in (wanted or failures) or any(name in each.dims for each in arrays.values()):
                raise FormatError(
                    f"Cannot open {name!r} in {self.name}: {failure}. Its codec or data type may "
                    "need a package that is not installed, or its metadata is damaged."
                )
        self.catalog = Catalog(self.name, arrays, default="data" if paths == [""] else None)

    @property
    def is_anndata(self) -> bool:
        documents = (self._location.get(key) or b"" for key in ("zarr.json", ".zattrs"))
        roots = (json.loads(each or "{}") for each in documents)
        return any(x.get("attributes", x).get("encoding-type") == "anndata" for x in roots)

    def group(self) -> zarr.Group:
        return zarr.open_group(self._store, mode="r", use_consolidated=False)

    def with_zero_fill(self, name: str, stored: Stored) -> Stored:
        """In format 2 a fill of 0 is xarray's _FillValue=0, and also zarr's own default."""
        array = getattr(stored.source, "array", None)
        if array is None or "_ARRAY_DIMENSIONS" not in array.attrs or array.fill_value != 0:
            return stored
        others = (getattr(x.source, "array", array) for x in self.catalog.arrays.values())
        is_chosen = any(each.metadata.fill_value != 0 for each in others)
        is_chosen |= self._location.get(".zmetadata") is not None
        if array.metadata.zarr_format == 2 and array.metadata.fill_value is not None:
            self.catalog.notes.append(
                f"The fill value of {name!r} is 0, so its zeros are missing, as xarray has them. "
                "If they are values, open it with xarray.open_zarr(..., mask_and_scale=False)."
                if is_chosen
                else f"The fill value of {name!r} is 0, zarr's default, so its zeros are values. "
                "If they mean missing, as xarray would take them, pass nodata=0."
            )
            return stored._replace(fills=(0,) * is_chosen)
        return stored

    def check_chunks(self, name: str, stored: Stored, absent_chunks: str) -> str:
        """Report absent and empty chunks, from one listing. Return a token of the contents."""
        if not isinstance(stored.source, ZarrSource):  # A sparse matrix, whose parts are arrays.
            parts = (Stored(("entry",), {}, part) for part in stored.source.inputs)
            return digest([self.check_chunks(name, part, absent_chunks) for part in parts])
        array = stored.source.array
        identity = (self.name, array.shape, array.unit, array.dtype, stored.attrs)
        if absent_chunks == "ignore":
            return digest(identity)
        try:
            keys = self._location.listing(array.path)
        except StorageError:
            if absent_chunks == "raise":
                raise
            warnings.warn(
                f"{self.name} cannot be listed, so absent chunks cannot be found.", stacklevel=4
            )
            return digest(identity)
        counts = [math.ceil(size / step) for size, step in zip(array.shape, array.unit)]
        for key in (key for key, stamp in keys.items() if stamp.size == 0 and key[-1].isdigit()):
            raise array.corrupt(key, "it is empty")
        absent = [i for i in itertools.product(*map(range, counts)) if array.key(i) not in keys]
        if array.shards:
            absent = self._absent_in_shards(array, counts, set(absent))
        fate = (
            f"They read as {array.fill_value or 0}. Writers skip chunks that hold only that value, "
            "but a killed job or a partial copy loses chunks too."
        )
        report_absent(absent, array.chunks, stored, f"{name!r} in {self.name}", fate, absent_chunks)
        return digest(identity, sorted(keys.items()))

    def _absent_in_shards(
        self, array: ZarrReader, counts: list[int], absent: set[Any]
    ) -> list[Any]:
        """Each shard has an index of its chunks' offsets, which are all ones for an absent one."""
        inner = np.array(array.shards) // array.chunks
        settings = array.metadata.to_dict()["codecs"][0].get("configuration", {})
        names = [codec["name"] for codec in settings.get("index_codecs", ())]
        size = 16 * int(inner.prod()) + 4 * ("crc32c" in names)
        is_last = str(settings.get("index_location")) != "start"
        request = SuffixByteRequest(size) if is_last else RangeByteRequest(0, size)

        def lacking(shard: tuple[int, ...]) -> Any:
            is_absent = np.full(inner, shard in absent)
            if shard not in absent and names:
                key = f"{array.path}/{array.key(shard)}".lstrip("/")
                index = sync(get_loop(), self._store.get, key, default_buffer_prototype(), request)
                if index is None or len(index) < size:
                    raise array.corrupt(array.key(shard), "it is shorter than its index")
                offsets = np.frombuffer(index.to_bytes(), "i8", 2 * inner.prod())[::2]
                is_absent = (offsets == -1).reshape(inner)
            found = np.argwhere(is_absent) + inner * shard
            return found[(found * array.chunks < array.shape).all(axis=1)].tolist()

        with ThreadPoolExecutor(16) as pool:
            return sorted(x for each in pool.map(lacking, np.ndindex(*counts)) for x in each)

    def _array_paths(self, path: str, depth: int = 0) -> Iterator[str]:
        """Walk folders, not groups: some writers leave a parent's metadata out."""
        prefix = path + "/" * bool(path)
        if self._location.get(f"{prefix}.zarray") is not None:
            yield path
            return
        text = self._location.get(f"{prefix}zarr.json")
        try:
            document = {} if text is None else json.loads(text)
        except ValueError:
            raise FormatError(f"{prefix}zarr.json of {self.name} is damaged. Restore it.") from None
        if document.get("node_type") == "array":
            yield path
        elif depth < 8:
            for name in self._children(path, document):
                if name not in _ARRAY_KEYS and not name.startswith("."):
                    yield from self._array_paths(prefix + name, depth + 1)

    def _children(self, path: str, document: dict[str, Any]) -> list[str]:
        if not self.name.startswith(("http://", "https://")):
            return self._location.entries(path)
        names = (document.get("consolidated_metadata") or {}).get(
            "metadata", {}
        )  # HTTP cannot list.
        old = json.loads(self._location.get(".zmetadata") or "{}").get("metadata", {})
        return [] if path else [*names, *(key[:-8] for key in old if key.endswith("/.zarray"))]

    def _stored(self, path: str) -> Stored:
        is_v3 = self._location.get(f"{path}/zarr.json".lstrip("/")) is not None
        array = zarr.open_array(self._store, path=path, mode="r", zarr_format=3 if is_v3 else 2)
        attrs: dict[str, Any] = dict(array.attrs)
        named = attrs.pop("_ARRAY_DIMENSIONS", None)
        fills: tuple[Any, ...] = ()
        if not is_v3 and named is not None and array.fill_value and array.dtype.kind in "fiu":
            fills = (array.fill_value,)  # How xarray and netCDF store _FillValue in format 2.
        if is_v3 and isinstance(attrs.get("_FillValue"), str) and array.dtype.kind == "f":
            attrs["_FillValue"] = _float_from_text(attrs["_FillValue"])
        given = named or getattr(array.metadata, "dimension_names", None) or [None] * array.ndim
        dims = tuple(dim or fallback for dim, fallback in zip(given, nameless_dims(array.ndim)))
        return Stored(dims, attrs, ZarrSource(array, self._location), fills)

    def _nothing_here(self) -> FormatError:
        entries = self._location.entries()
        if not entries:
            return PathNotFoundError(f"Nothing is in {self.name}. Check the path.")
        return FormatError(
            f"{self.name} holds no zarr array, only {listing(entries, 4)}. For a folder of files, "
            f"give a pattern such as '{self.name}/*.nc'."
        )


def _float_from_text(text: str) -> float:
    """xarray writes a float's _FillValue as its eight bytes in base 64."""
    return struct.unpack("<d", base64.b64decode(text))[0] if text.endswith("=") else float(text)
