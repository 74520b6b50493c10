"""Zarr from any writer: a store's catalog, and a check of what is really in it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import zarr
from zarr.storage import MemoryStore, StorePath

from streampca._errors import (
    FormatError,
    MissingDataError,
    PathNotFoundError,
    StorageError,
    StreamPCAError,
    listing,
)
from streampca._locations.bucket import Bucket
from streampca._locations.location import Location, Stamp
from streampca._math.digest import digest
from streampca._matrix.manifest import (
    declared_fills,
    fill_from_json,
    fill_means_missing,
    has_ambiguous_zero,
)
from streampca._matrix.zarr_reader import ZarrReader
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, nameless_dims, with_companions
from streampca._sources.zarr_metadata import Document, ZarrMetadata
from streampca._store.survey import MARKER


class ZarrStore:
    def __init__(self, location: Location, options: InputOptions, zip_name: str = "") -> None:
        self.location, self.name, self._options = location, zip_name or location.name, options
        self._metadata = metadata = ZarrMetadata(location, self.name)
        wanted = [name.strip("/") for name in options.wanted or ()]
        # Some stores object to any key that is not zarr's own.
        metadata.start([MARKER] if isinstance(location, Bucket) else [], wanted)
        if metadata.get("zarr.json") is None and metadata.get(MARKER) is not None:
            raise FormatError(f"The writing of {self.name} was not finished. Run that job again.")
        roots = (metadata.document(key) for key in ("zarr.json", ".zattrs"))
        self.is_anndata = any(
            x.get("attributes", x).get("encoding-type") == "anndata" for x in roots
        )
        self._failures: dict[str, Exception] = {}
        arrays, is_bare = None, False
        if wanted and not self.is_anndata:
            arrays = with_companions(wanted, lambda paths: self._opened(metadata.arrays_at(paths)))
        if arrays is None:
            if not (documents := metadata.all_arrays()):
                raise self._nothing_here()
            # A zip often wraps the store in one more folder.
            wrapper = next(iter(documents)).partition("/")[0] + "/"
            is_wrapped = wrapper.endswith(".zarr/") and all(
                x.startswith(wrapper) for x in documents
            )
            arrays = self._opened(documents, wrapper if zip_name and is_wrapped else "")
            is_bare = list(documents) == [""]
        for name, failure in self._failures.items():
            if name in (wanted or [name]) or any(name in each.dims for each in arrays.values()):
                raise FormatError(
                    f"Cannot open {name!r} in {self.name}: {failure}. Its codec or data type may "
                    "need a package that is not installed, or its metadata is damaged."
                )
        self.catalog = Catalog(self.name, arrays, default="data" if is_bare else None)

    def group(self) -> zarr.Group:
        store = self.location.zarr_store(read_only=True)
        return zarr.open_group(store, mode="r", use_consolidated=False)

    def check_chunks(self, name: str, stored: Stored) -> str:
        """List an array's chunks, and report those that are absent. Return a token of them."""
        reader, subject = stored.source, f"{name!r} in {self.name}"
        if not isinstance(reader, ZarrReader):  # A sparse matrix, whose parts are arrays.
            parts = (Stored(("entry",), {}, part) for part in reader.inputs)
            return digest([self.check_chunks(name, part) for part in parts])
        nodata = self._options.nodata or ()
        reader.may_fill |= reader.fill in nodata
        listed = self._listed(reader)
        self._report_absent(reader, subject, stored.dims)
        identity = (self.name, reader.shape, reader.key_shape, reader.dtype, stored.attrs)
        is_versioned = listed is not None and self._options.absent_chunks != "ignore"
        token = (
            digest(identity, sorted((listed or {}).items())) if is_versioned else digest(identity)
        )
        is_told = 0 in nodata or np.isnan(nodata).any()
        reader.refuses_zeros = has_ambiguous_zero(reader.zarr_array) and not is_told
        return token

    def check_labels(self, name: str, stored: Stored) -> None:
        reader = stored.source
        assert isinstance(reader, ZarrReader)
        self._listed(reader)
        absence, chunk_size = reader.absence, math.prod(map(min, reader.unit, reader.shape))
        if absence and absence.n_absent == chunk_size == 1:
            # Writers leave out the chunk of a label that equals the fill, such as the first time.
            may_fill, reader.may_fill = reader.may_fill, True
            labels = np.ravel(reader.read(tuple(slice(0, size) for size in reader.shape)))
            if (labels[1:] > labels[:-1]).all() or (labels[1:] < labels[:-1]).all():
                return
            reader.may_fill = may_fill
        self._report_absent(reader, f"{name!r} in {self.name}", stored.dims)

    def _listed(self, reader: ZarrReader) -> dict[str, Stamp] | None:
        """If the store cannot be listed, each read checks its own chunks."""
        try:
            return reader.list_chunks()
        except StorageError:
            if self._options.absent_chunks == "raise":
                raise
            if self._options.absent_chunks == "warn":
                self.catalog.warnings.append(
                    f"{self.name} cannot be listed, so absent chunks cannot be found."
                )
            return None

    def _report_absent(self, reader: ZarrReader, subject: str, dims: Sequence[str]) -> None:
        policy = self._options.absent_chunks
        if policy == "ignore" or (absence := reader.absence) is None:
            return
        text = absence.describe(subject, dims)
        if policy == "raise" or not reader.may_fill:
            raise reader.unvouched(text)
        if fill_means_missing(reader.zarr_array) or reader.fill in (self._options.nodata or ()):
            if absence.is_total:
                raise MissingDataError(f"{text} So it holds no value. Check the job that wrote it.")
            self.catalog.warnings.append(f"{text} They are taken as missing.")
        else:
            self.catalog.warnings.append(f"{text} They read as {reader.fill}.")

    def _opened(self, documents: dict[str, Document], wrapper: str = "") -> dict[str, Stored]:
        arrays = {}
        for path, document in documents.items():
            name = path.removeprefix(wrapper) or "data"
            try:
                arrays[name] = self._stored(path, document)
            except StreamPCAError:
                raise
            except (ValueError, TypeError, KeyError) as error:
                self._failures[name] = error
        return arrays

    def _stored(self, path: str, document: Document) -> Stored:
        # zarr only parses the metadata, so needs no store.
        array = zarr.Array(zarr.AsyncArray(document, StorePath(MemoryStore(), path)))  # type: ignore[call-overload]
        attrs: dict[str, Any] = dict(array.attrs)
        named = attrs.pop("_ARRAY_DIMENSIONS", None)
        if "_FillValue" in attrs and array.dtype.kind == "f":
            attrs["_FillValue"] = fill_from_json(attrs["_FillValue"])
        given = named or getattr(array.metadata, "dimension_names", None) or [None] * array.ndim
        dims = tuple(dim or fallback for dim, fallback in zip(given, nameless_dims(array.ndim)))
        may_fill = self._options.absent_chunks in ("warn", "ignore")
        reader = ZarrReader(array, self.location, may_fill=may_fill)
        return Stored(dims, attrs, reader, tuple(declared_fills(array)))

    def _nothing_here(self) -> StreamPCAError:
        entries = self.location.entries()
        for denial in self._metadata.denials.values():
            return denial
        if not entries:
            return PathNotFoundError(f"Nothing is in {self.name}. Check the path.")
        if {"snapshots", "manifests"} <= set(entries):
            return FormatError(
                f"{self.name} is an Icechunk repository. Open a session on it in Python, and give "
                "open_data its store."
            )
        return FormatError(
            f"{self.name} holds no zarr array, only {listing(entries, 4)}. For a folder of files, "
            f"give a pattern such as '{self.name}/*.nc'."
        )
