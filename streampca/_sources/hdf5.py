"""HDF5 datasets by path."""

from pathlib import Path
from typing import Any

import h5py

from streampca._locations.location import Folder, Input
from streampca._matrix import unwritten
from streampca._matrix.source import Box, Source
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, nameless_dims
from streampca._sources.deflated import read_deflated
from streampca._sources.files import File, FileSource
from streampca._sources.npy import Mapped

_OWN_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS", "CLASS", "NAME")


def open_hdf5(file: File) -> Any:
    return h5py.File(file.handle(), "r")


def holder_of(file: File, node: Any) -> File:
    """Return the file that really holds a node, which an external link may lead out of."""
    return File(Folder(node.file.filename).name, None) if file.is_local else file


class _Dataset(FileSource):
    def __init__(self, file: File, dataset: Any) -> None:
        super().__init__(file, dataset.shape, dataset.dtype, dataset.chunks)
        self._path, self._inflates = dataset.name, dataset.compression == "gzip" and file.is_local

    def check(self, subject: str, absent_chunks: str) -> unwritten.Holes | None:
        with open_hdf5(self.file) as opened:
            dataset = opened[self._path]
            if absent_chunks == "ignore" and unwritten.has_fill(dataset):
                return None
            others = unwritten.require_sources(dataset, Path(self.file.name), subject)
            self.inputs += tuple(Input(Folder(path)) for path in others)
            return unwritten.holes_of(dataset)

    def read_file(self, box: Box) -> Any:
        values = read_deflated(self.file, self._path, self.shape, box) if self._inflates else None
        if values is not None:
            return values
        with open_hdf5(self.file) as opened:
            return opened[self._path][box]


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
    return Stored(dims, attrs, source, tuple(unwritten.declared_fills(dataset)))


def _dim_name(dim: Any) -> str:
    return dim[0].name.rpartition("/")[2] if len(dim) else dim.label
