"""Zarr from any writer. Consolidated metadata may be stale, so it only ever supplies names."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store

from streampca._errors import (
    FormatError,
    MissingDataError,
    PathNotFoundError,
    StorageError,
    listing,
)
from streampca._locations.locate import locate, open_zip
from streampca._locations.location import Folder, Location, Stamp
from streampca._math.digest import digest
from streampca._matrix.manifest import (
    declared_fills,
    fill_from_json,
    fill_means_missing,
    has_ambiguous_zero,
)
from streampca._matrix.source import CHUNK_BYTES, ArraySource, Chunks, grown_chunks
from streampca._matrix.zarr_reader import ZarrReader
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, nameless_dims
from streampca._store.draft import MARKER

_ARRAY_KEYS = ("zarr.json", ".zarray")
_REMOTE_READ_BYTES = 8 << 20  # zarr fetches the chunks of one read together, which hides latency.


class ZarrSource(ArraySource):
    def __init__(self, reader: ZarrReader, location: Location) -> None:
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

    def __init__(self, path: Any, options: InputOptions) -> None:
        self._options, wanted = options, options.wanted
        is_zip = isinstance(path, str) and path.lower().endswith(".zip")
        self._location = locate(open_zip(path) if is_zip else path, options.storage_options)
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

    def check_chunks(self, name: str, stored: Stored) -> str:
        """List an array's chunks, and report those that are absent. Return a token of them."""
        if not isinstance(stored.source, ZarrSource):  # A sparse matrix, whose parts are arrays.
            parts = (Stored(("entry",), {}, part) for part in stored.source.inputs)
            return digest([self.check_chunks(name, part) for part in parts])
        reader, subject = stored.source.array, f"{name!r} in {self.name}"
        nodata = self._options.nodata or ()
        reader.may_fill |= (reader.fill_value or 0) in nodata
        listed = self._listed(reader)
        self._report_absent(reader, subject, stored.dims)
        identity = (self.name, reader.shape, reader.unit, reader.dtype, stored.attrs)
        is_versioned = listed is not None and self._options.absent_chunks != "ignore"
        token = (
            digest(identity, sorted((listed or {}).items())) if is_versioned else digest(identity)
        )
        is_told = 0 in nodata or np.isnan(nodata).any()
        reader.refuses_zeros = has_ambiguous_zero(reader.array) and not is_told
        return token

    def check_labels(self, name: str, stored: Stored) -> None:
        reader = stored.source.array  # type: ignore[attr-defined]
        self._listed(reader)
        absence, chunk_size = reader.absence, math.prod(map(min, reader.chunks, reader.shape))
        if absence and absence.n_absent == chunk_size == 1:
            # Writers leave out the chunk of a label that equals the fill, such as the first time.
            labels = np.ravel(reader.array[...])
            if (labels[1:] > labels[:-1]).all() or (labels[1:] < labels[:-1]).all():
                reader.may_fill = True
                return
        self._report_absent(reader, f"{name!r} in {self.name}", stored.dims)

    def _listed(self, reader: ZarrReader) -> dict[str, Stamp] | None:
        """If the store cannot be listed, each read checks its own chunks."""
        try:
            return reader.list_chunks(self._location)
        except StorageError:
            if self._options.absent_chunks == "raise":
                raise
            if self._options.absent_chunks == "warn":
                self.catalog.notes.append(
                    f"{self.name} cannot be listed, so absent chunks cannot be found."
                )
            return None

    def _report_absent(self, reader: ZarrReader, subject: str, dims: Sequence[str]) -> None:
        policy = self._options.absent_chunks
        if policy == "ignore" or (absence := reader.absence) is None:
            return
        text, fill = absence.describe(subject, dims), reader.fill_value or 0
        if policy == "raise" or not reader.may_fill:
            raise reader.unvouched(text)
        if fill_means_missing(reader.array) or fill in (self._options.nodata or ()):
            if absence.is_total:
                raise MissingDataError(f"{text} So it holds no value. Check the job that wrote it.")
            self.catalog.notes.append(f"{text} They are taken as missing.")
        else:
            self.catalog.notes.append(f"{text} They read as {fill}.")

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
        if "_FillValue" in attrs and array.dtype.kind == "f":
            attrs["_FillValue"] = fill_from_json(attrs["_FillValue"])
        given = named or getattr(array.metadata, "dimension_names", None) or [None] * array.ndim
        dims = tuple(dim or fallback for dim, fallback in zip(given, nameless_dims(array.ndim)))
        reader = ZarrReader(array, may_fill=self._options.absent_chunks in ("warn", "ignore"))
        return Stored(dims, attrs, ZarrSource(reader, self._location), tuple(declared_fills(array)))

    def _nothing_here(self) -> FormatError:
        entries = self._location.entries()
        if not entries:
            return PathNotFoundError(f"Nothing is in {self.name}. Check the path.")
        return FormatError(
            f"{self.name} holds no zarr array, only {listing(entries, 4)}. For a folder of files, "
            f"give a pattern such as '{self.name}/*.nc'."
        )
