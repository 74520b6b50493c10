"""HDF5 datasets by path."""

from pathlib import Path
from typing import Any

import h5py

from streampca._locations.location import Folder, Input
from streampca._matrix import unwritten
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, nameless_dims
from streampca._sources.files import File
from streampca._sources.hdf5_datasets import Dataset, parsed_hdf5, plain_source_of

_OWN_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS", "CLASS", "NAME")


def _holder_of(file: File, node: Any) -> File:
    """Return the file that really holds a node, which an external link may lead out of."""
    holder = Folder(node.file.filename).name if file.is_local else file.location.name
    return file if holder == file.location.name else File(holder)


class _Plain(Dataset):
    """A dataset with no conventions, whose fill may be only HDF5's default."""

    def check(self, subject: str, absent_chunks: str) -> unwritten.Holes | None:
        def find_sources(opened: h5py.File) -> list[Path]:
            return unwritten.require_sources(opened[self.path], Path(self.file.name), subject)

        holes = self.holes()
        if absent_chunks == "ignore" and self.has_fill:
            return None
        self.inputs += tuple(Input(Folder(path)) for path in parsed_hdf5(self.file, find_sources))
        return holes


def read_hdf5(file: File, options: InputOptions) -> Catalog:
    def catalog(opened: h5py.File) -> Catalog:
        paths: list[str] = []
        opened.visit(paths.append)
        if not any(hasattr(opened[path], "shape") for path in paths):
            opened.visit_links(paths.append)
        paths += [name.strip("/") for name in options.wanted or ()]
        found = [path for path in paths if getattr(opened.get(path), "shape", None) is not None]
        return Catalog(file.name, {path: stored_dataset(file, opened[path]) for path in found})

    return parsed_hdf5(file, catalog)


def stored_dataset(file: File, dataset: Any) -> Stored:
    file = _holder_of(file, dataset)
    source = plain_source_of(file, dataset) or _Plain(file, dataset)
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
