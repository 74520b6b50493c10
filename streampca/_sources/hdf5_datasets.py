"""Read HDF5 datasets by the places of their chunks. The library decodes under its one lock."""

from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from streampca._debugging import fast_paths_are_on
from streampca._fetch.ranges import Fetch, Range
from streampca._matrix import unwritten
from streampca._matrix.codecs import decode_into
from streampca._matrix.limits import chunk_counts
from streampca._matrix.source import Box, Source, overlaps_in
from streampca._run.buffers import empty_values
from streampca._sources.files import File, FileSource, Parsed
from streampca._sources.parts import Parts, Span, present
from streampca._sources.strided import Strided, c_strides

_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 307: "bz2", 32001: "blosc", 32015: "zstd"}
_PLACE = np.dtype(
    [("offset", "i8"), ("size", "i8"), ("skipped", "u1")]
)  # Skipped filters, as bits.


def parsed_hdf5(file: File, parse: Callable[[h5py.File], Parsed]) -> Parsed:
    def parse_handle(handle: Any) -> Parsed:
        with h5py.File(handle, "r") as opened:
            return parse(opened)

    return file.parsed(parse_handle, _children_of_nodes)


def _children_of_nodes(parts: Parts) -> Iterator[Span]:
    """The index of chunks is a tree all over the file. Ask for each level at once.

    This is only a guess, by the layout of a version 1 B-tree with the default 64 children.
    """
    for start, stop in parts.asked:
        key_size, rest = divmod(stop - start - 24 - 64 * 8, 65)
        node = parts.held(start, stop) if key_size > 0 and not rest else b""
        if node[:5] == b"TREE\x01" and node[5] > 0:
            for i in range(min(int.from_bytes(node[6:8], "little"), 64)):
                at = 24 + key_size + i * (key_size + 8)
                child = int.from_bytes(node[at : at + 8], "little")
                yield child, child + stop - start


def plain_source_of(file: File, dataset: h5py.Dataset) -> Source | None:
    """Return None unless the values lie in one run, as NumPy would hold them."""
    offset = dataset.id.get_offset() if dataset.ndim and _has_plain_numbers(dataset) else None
    if offset is None or not dataset.id.get_storage_size() == dataset.nbytes > 0:
        return None
    strides = c_strides(dataset.shape, dataset.dtype.itemsize)
    return Strided(file, dataset.shape, dataset.dtype, offset, strides)


def _has_plain_numbers(dataset: h5py.Dataset) -> bool:
    dtype = dataset.dtype
    return dtype.kind in "fiu" and bool(dataset.id.get_type() == h5py.h5t.py_create(dtype))


class Dataset(FileSource):
    """The library reads whatever we cannot decode, and then also says what is wrong with it."""

    def __init__(
        self, file: File, dataset: h5py.Dataset, shape: Any = None, padding: Any = 0
    ) -> None:
        """A netCDF variable's `shape` may be longer than its dataset, and ends in `padding`."""
        self._stored_type, self._stored_shape = dataset.dtype, dataset.shape
        dtype = dataset.dtype.newbyteorder("=") if dataset.dtype.kind in "fiu" else dataset.dtype
        super().__init__(file, shape or dataset.shape, dtype, dataset.chunks)
        self.path, self._padding, self._fill = dataset.name, padding, 0
        self.has_fill = self.fill_means_missing = False
        self._codecs: list[str] | None = None
        self._places: NDArray[Any] | None = None  # Of each chunk, once they have been found.
        self._holes: unwritten.Holes | None = None
        self._has_looked = False
        if dtype.kind in "fiu":
            self._fill, self.has_fill = dataset.fillvalue, unwritten.has_fill(dataset)
            self.fill_means_missing = unwritten.fill_means_missing(dataset)

    def note_chunks(self, dataset: h5py.Dataset) -> None:
        """Find where each chunk lies, and which were never written."""
        self._holes = unwritten.holes_of(dataset, self.shape)
        if dataset.chunks and (chunks := unwritten.stored_chunks(dataset)) is not None:
            self._codecs, self._places = _codecs_of(dataset), _places(chunks, self.shape, self.unit)
        self._has_looked = True

    def holes(self) -> unwritten.Holes | None:
        if not self._has_looked:
            parsed_hdf5(self.file, lambda opened: self.note_chunks(opened[self.path]))
        return self._holes

    def requests(self, box: Box) -> Iterator[Range]:
        if self._places is not None and all(span.start < span.stop for span in box):
            whole = self.file.range(0, 0)
            for index, *_ in overlaps_in(box, self.unit):
                offset, size, _ = self._places.item(index)
                if size:
                    yield whole.span(offset, offset + size)

    def decode_file(self, box: Box, fetch: Fetch) -> NDArray[Any]:
        shape = tuple(span.stop - span.start for span in box)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        stored = tuple(slice(x.start, min(x.stop, n)) for x, n in zip(box, self._stored_shape))
        if stored == box:
            return self._stored_values(box, fetch)
        values = np.full(shape, self._padding, self.dtype)
        if all(span.start < span.stop for span in stored):
            inside = tuple(slice(span.stop - span.start) for span in stored)
            values[inside] = self._stored_values(stored, fetch)
        return values

    @staticmethod
    def values_of(dataset: h5py.Dataset, key: Any) -> NDArray[Any]:
        is_text = dataset.dtype.kind == "O" and h5py.check_string_dtype(dataset.dtype)
        if is_text:
            return np.asarray(dataset.asstr(errors="replace")[key], object)
        return np.asarray(dataset[key])

    def _stored_values(self, box: Box, fetch: Fetch) -> NDArray[Any]:
        if self._codecs is not None and (values := self._decoded(box, fetch)) is not None:
            return values
        with self.file.handle(self.requests(box), fetch) as handle, h5py.File(handle) as opened:
            return self.values_of(opened[self.path], box).astype(self.dtype, copy=False)

    def _decoded(self, box: Box, fetch: Fetch) -> NDArray[Any] | None:
        assert self._places is not None and self._codecs is not None
        values = empty_values([span.stop - span.start for span in box], self.dtype)
        whole = self.file.range(0, 0)
        for index, in_chunk, in_box in overlaps_in(box, self.unit):
            (offset, size, skipped), target = self._places.item(index), values[in_box]
            if not size:
                target[...] = self._fill
                continue
            is_direct = target.shape == self.unit and target.flags.c_contiguous
            is_direct &= self._stored_type.isnative
            chunk = target if is_direct else empty_values(self.unit, self._stored_type)
            codecs = [x for bit, x in enumerate(self._codecs) if not skipped >> bit & 1]
            stored = whole.span(offset, offset + size)
            data = present(fetch(stored, None if codecs else chunk.reshape(-1).view("u1")), stored)
            try:
                decode_into(chunk, data, codecs)
            except ValueError:  # It may be damaged, or an edge chunk that is stored as it is.
                return None
            if not is_direct:
                target[...] = chunk[in_chunk]
        return values


def _codecs_of(dataset: h5py.Dataset) -> list[str] | None:
    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
    is_known = _has_plain_numbers(dataset) and set(filters) <= _FILTERS.keys() and len(filters) <= 8
    return [_FILTERS[number] for number in filters] if is_known and fast_paths_are_on() else None


def _places(chunks: list[Any], shape: tuple[int, ...], unit: tuple[int, ...]) -> NDArray[Any]:
    places = np.zeros(chunk_counts(shape, unit), _PLACE)
    for chunk in chunks:
        index = tuple(start // n for start, n in zip(chunk.chunk_offset, unit))
        places[index] = chunk.byte_offset, chunk.size, chunk.filter_mask & 0xFF
    return places
