"""HDF5 datasets by path."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from streampca._errors import MissingDataError, require
from streampca._locations.location import Folder, Input
from streampca._matrix.source import Box, Source, overlaps_in
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, nameless_dims, report_absent
from streampca._sources.deflated import read_deflated
from streampca._sources.files import File, FileSource
from streampca._sources.npy import Mapped

_OWN_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS", "CLASS", "NAME")


def open_hdf5(file: File) -> Any:
    return require("h5py", "hdf5", "Reading HDF5").File(file.handle(), "r")


def holder_of(file: File, node: Any) -> File:
    """Return the file that really holds a node, which an external link may lead out of."""
    return File(Folder(node.file.filename).name, None) if file.is_local else file


class _Dataset(FileSource):
    def __init__(self, file: File, dataset: Any) -> None:
        super().__init__(file, dataset.shape, dataset.dtype, dataset.chunks)
        self._path, self._inflates = dataset.name, dataset.compression == "gzip" and file.is_local

    def checked(self, stored: Stored, subject: str, absent_chunks: str) -> Source:
        with open_hdf5(self.file) as opened:
            dataset, unit = opened[self._path], opened[self._path].chunks or self.shape
            if dataset.is_virtual:
                self._check_sources(dataset, subject, absent_chunks)
            if absent_chunks == "ignore" or dataset.is_virtual or not dataset.size:
                return self
            absent = _unwritten(dataset)
        fate = "They were never written, and are taken as missing."
        report_absent(absent, unit, stored, subject, fate, absent_chunks)
        return _WithHoles(self, unit, set(absent)) if absent else self

    def read_file(self, box: Box) -> Any:
        values = read_deflated(self.file, self._path, self.shape, box) if self._inflates else None
        if values is not None:
            return values
        with open_hdf5(self.file) as opened:
            return opened[self._path][box]

    def _check_sources(self, dataset: Any, subject: str, absent_chunks: str) -> None:
        """HDF5 reads fill values in place of a source that it cannot find."""
        for part in dataset.virtual_sources() if self.file.is_local else ():
            name = self.file.name if part.file_name == "." else part.file_name
            paths = [x for x in (Path(self.file.name).parent / name, Path(name)) if x.is_file()]
            for path in paths[:1]:
                with open_hdf5(File(str(path), None)) as source:
                    paths = [path] * (part.dset_name in source)
                self.inputs += (Input(Folder(path)),)
            if not paths and absent_chunks != "ignore":
                raise MissingDataError(
                    f"{subject} is virtual, and its source {part.dset_name!r} in {name} is gone. "
                    'Restore it, or pass absent_chunks="ignore" to read fill values there.'
                )


def _unwritten(dataset: Any) -> list[tuple[int, ...]]:
    if dataset.chunks is None:
        return [(0,) * dataset.ndim] * (dataset.id.get_storage_size() == 0)
    counts = [math.ceil(size / step) for size, step in zip(dataset.shape, dataset.chunks)]
    if dataset.id.get_num_chunks() >= math.prod(counts):
        return []
    written: set[tuple[int, ...]] = set()
    dataset.id.chunk_iter(
        lambda x: written.add(tuple(np.floor_divide(x.chunk_offset, dataset.chunks)))
    )
    return [index for index in np.ndindex(*counts) if index not in written]


class _WithHoles(Source):
    def __init__(self, source: Source, unit: Any, absent: set[tuple[int, ...]]) -> None:
        dtype = np.result_type(source.dtype, np.float32) if source.dtype.kind == "f" else float
        super().__init__(source.shape, dtype, source.unit)
        self.inputs, self._unit, self._absent = (source,), unit, absent

    def read(self, box: Box) -> Any:
        values = self.inputs[0].read(box).astype(self.dtype)
        for index, _, in_box in overlaps_in(box, self._unit):
            if index in self._absent:
                values[in_box] = np.nan
        return values


def read_hdf5(file: File, options: InputOptions) -> Catalog:
    arrays: dict[str, Stored] = {}
    with open_hdf5(file) as opened:
        paths: list[str] = []
        opened.visit(paths.append)
        if not any(hasattr(opened[path], "shape") for path in paths):
            opened.visit_links(paths.append)
        for path in (*paths, *(name.strip("/") for name in options.wanted or ())):
            if getattr(opened.get(path), "shape", None) is not None:
                arrays[path] = stored_dataset(file, opened[path])
    return Catalog(file.name, arrays)


def stored_dataset(file: File, dataset: Any) -> Stored:
    file = holder_of(file, dataset)
    source: Source = _Dataset(file, dataset)
    if file.is_local and dataset.dtype.kind in "fiu" and dataset.ndim:
        offset = dataset.id.get_offset()  # None unless the values lie in one uncompressed run.
        if offset is not None and dataset.id.get_storage_size() == dataset.nbytes > 0:
            source = Mapped(file, dataset.shape, dataset.dtype, offset)
    attrs = {
        key: value.decode(errors="replace") if isinstance(value, bytes) else value
        for key, value in dataset.attrs.items()
        if key not in _OWN_ATTRIBUTES and not key.startswith("_Netcdf4")
    }
    dims = tuple(
        _dim_name(dim) or fallback
        for dim, fallback in zip(dataset.dims, nameless_dims(dataset.ndim))
    )
    if dataset.is_scale and dataset.ndim == 1:
        dims = (dataset.name.rpartition("/")[2],)
    dims = dims if len(set(dims)) == len(dims) else nameless_dims(dataset.ndim)
    has_fill = dataset.dtype.kind in "fiu" and dataset.fillvalue  # Zero is only HDF5's default.
    return Stored(dims, attrs, source, (dataset.fillvalue,) if has_fill else ())


def _dim_name(dim: Any) -> str:
    return dim[0].name.rpartition("/")[2] if len(dim) else dim.label
