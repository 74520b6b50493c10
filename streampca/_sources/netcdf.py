"""netCDF 4, which is HDF5 with conventions for dims. The netCDF library cannot read in parts."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import netCDF4
import numpy as np

from streampca._matrix import unwritten
from streampca._matrix.source import ArraySource, Source
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, companions_of, with_companions
from streampca._sources.cf import default_fills
from streampca._sources.files import File
from streampca._sources.hdf5_datasets import Dataset, parsed_hdf5, plain_source_of
from streampca._sources.netcdf3 import read_classic

_HIDDEN = {"CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "least_significant_digit"}
_ONLY_A_DIM = "This is a netCDF dimension but not a netCDF variable"
_RENAMED = "_nc4_non_coord_"  # Starts the name of a variable that is not the dim of its name.
_SMALL_LABEL = 1 << 16  # Values. These are read with the header.


class _Variable(Dataset):
    def check(self, subject: str, absent_chunks: str) -> unwritten.Holes | None:
        is_meant = self.fill_means_missing or (absent_chunks == "ignore" and self.has_fill)
        holes = self.holes()
        return None if is_meant else holes


def read_netcdf(file: File, options: InputOptions) -> Catalog:
    if file.head(3) == b"CDF":
        return read_classic(file)
    return parsed_hdf5(file, lambda opened: _Contents(file, opened).catalog(options.wanted))


class _Contents:
    def __init__(self, file: File, opened: h5py.File) -> None:
        self._file, self._opened = file, opened
        self._datasets: dict[str, h5py.Dataset] = {}  # Of the variables that have been found.
        self._lengths: dict[tuple[str, str], int] = {}  # Of dims, by their group and name.
        self._dims: dict[str, list[tuple[str, str]]] = {}
        self._phony: list[tuple[str, str]] = []

    def catalog(self, wanted: Sequence[str] | None) -> Catalog:
        arrays = with_companions(wanted, self._found) if wanted else None
        if arrays is None or self._phony:  # Made-up dims are numbered through the whole file.
            self._phony, self._lengths = [], {}
            arrays = self._found(list(self._paths(self._opened, is_nested=False)))
            has_data = any(stored.dims != (name,) for name, stored in arrays.items())
            if not has_data or any("/" in name.strip("/") for name in wanted or ()):
                arrays = self._found(list(self._paths(self._opened, is_nested=True)))
        labels = {x for name, stored in arrays.items() for x in companions_of(name, stored)}
        labels -= {name.strip("/") for name in wanted or ()}
        arrays = {
            name: stored._replace(source=self._source(name, stored.attrs, name in labels))
            for name, stored in arrays.items()
        }
        # The one that is sure to be chosen need not have its file opened again.
        rest = {name: x.source for name, x in arrays.items() if name not in labels}
        for name, source in rest.items() if wanted or len(rest) == 1 else ():
            if isinstance(source, _Variable):
                source.note_chunks(self._datasets[name])
        return Catalog(self._file.name, arrays)

    def _paths(self, group: h5py.Group, is_nested: bool) -> Iterator[str]:
        for name in group:
            yield posixpath.join(group.name, name.removeprefix(_RENAMED)).lstrip("/")
        for node in group.values() if is_nested else ():
            if isinstance(node, h5py.Group):
                yield from self._paths(node, is_nested)

    def _found(self, paths: Sequence[str]) -> dict[str, Stored]:
        """Return those that are variables, with no sources yet."""
        found = {}
        for path in dict.fromkeys(paths):
            group, name = posixpath.split(path)
            dataset, attrs = self._dataset_at(path)
            if _ONLY_A_DIM in str(attrs.get("NAME")):
                dataset, attrs = self._dataset_at(posixpath.join(group, _RENAMED + name))
            if dataset is None:
                continue
            self._datasets[path] = dataset
            self._dims[path] = self._dims_of(dataset, attrs, group)
            attrs = {key: value for key, value in attrs.items() if key not in _HIDDEN}
            if dataset.dtype.kind == "S":
                attrs.pop("_FillValue", None)
            dims, fills = [x for _, x in self._dims[path]], default_fills(dataset.dtype, attrs)
            found[path] = Stored(tuple(dims), attrs, Source(dataset.shape, dataset.dtype), fills)
        return found

    def _dataset_at(self, path: str) -> tuple[h5py.Dataset | None, dict[str, Any]]:
        try:
            dataset = h5py.Dataset(h5py.h5d.open(self._opened.id, path.encode()), readonly=True)
        except (KeyError, ValueError):
            if isinstance(self._opened.get(path), h5py.Dataset):
                raise
            return None, {}
        return (None, {}) if dataset.shape is None else (dataset, _attributes(dataset))

    def _dims_of(
        self, dataset: h5py.Dataset, attrs: dict[str, Any], group: str
    ) -> list[tuple[str, str]]:
        scales: list[str | None] = [None] * dataset.ndim
        if (listed := attrs.get("DIMENSION_LIST")) is not None:
            scales = [self._name_of(each[-1]) if len(each) else None for each in listed]
        elif dataset.ndim and dataset.is_scale:
            scales[0] = dataset.name
            if dataset.ndim > 1 and "_Netcdf4Coordinates" in dataset.attrs:
                numbered = self._numbered_scales(dataset.parent)
                scales = [numbered.get(int(i)) for i in dataset.attrs["_Netcdf4Coordinates"]]
        dims: list[tuple[str, str]] = []
        for scale, size in zip(scales, dataset.shape):
            dim = posixpath.split(scale) if scale else self._phony_dim(group, size, dims)
            # An unlimited dim is as long as the longest variable on it.
            self._lengths[dim] = max(self._lengths.get(dim, 0), size)
            dims.append(dim)
        return dims

    def _name_of(self, reference: h5py.Reference) -> str:
        name: str = h5py.h5r.get_name(reference, self._opened.id).decode()
        return name

    def _numbered_scales(self, group: h5py.Group) -> dict[int, str]:
        above = {} if group.name == "/" else self._numbered_scales(group.parent)
        scales = (node for node in group.values() if "_Netcdf4Dimid" in node.attrs)
        return above | {int(x.attrs["_Netcdf4Dimid"]): x.name for x in scales if x.is_scale}

    def _phony_dim(self, group: str, size: int, taken: list[tuple[str, str]]) -> tuple[str, str]:
        """Name a dim of plain HDF5 as the netCDF library does."""
        for dim in self._phony:
            if dim[0] == group and self._lengths[dim] == size and dim not in taken:
                return dim
        self._phony.append((group, f"phony_dim_{len(self._phony)}"))
        return self._phony[-1]

    def _source(self, path: str, attrs: dict[str, Any], is_label: bool) -> Source:
        dataset, shape = self._datasets[path], tuple(self._lengths[x] for x in self._dims[path])
        if shape == dataset.shape:
            if is_label and dataset.size <= _SMALL_LABEL and not dataset.is_virtual:
                return ArraySource(Dataset.values_of(dataset, ...))
            if source := plain_source_of(self._file, dataset):
                return source
        padding = attrs.get("_FillValue", netCDF4.default_fillvals.get(dataset.dtype.str[1:], ""))
        return _Variable(self._file, dataset, shape, padding)


def _attributes(dataset: h5py.Dataset) -> dict[str, Any]:
    """Return them as the netCDF library does: text as text, and one number as a scalar."""
    attrs, found = dataset.attrs, {}
    for name in attrs:
        if name == "DIMENSION_LIST":
            found[name] = attrs[name]
        elif name == "NAME":
            found[name] = (h5py.h5ds.get_scale_name(dataset.id) or b"").decode(errors="replace")
        elif name not in _HIDDEN and not name.startswith("_Netcdf4"):
            found[name] = _plain(attrs[name])
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, h5py.Empty):
        return "" if value.dtype.kind in "SO" else np.empty(0, value.dtype)
    if isinstance(value, bytes):
        return value.decode(errors="replace").replace("\0", "")
    if isinstance(value, np.ndarray) and value.size == 1:
        return _plain(value.flat[0])
    if isinstance(value, np.ndarray):
        is_text = value.dtype.kind in "SO"
        return list(map(_plain, value)) if is_text else value.astype(value.dtype.newbyteorder("="))
    return value
