"""HDF5 datasets by path, and the matrices of AnnData's .h5ad."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from streampca._errors import FormatError, require
from streampca._labels.inputs import table_coords
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Source, grown_chunks
from streampca._sources.catalog import Catalog, Stored, nameless_dims
from streampca._sources.deflated import read_deflated
from streampca._sources.files import File, FileSource
from streampca._sources.npy import Mapped

_OWN_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS", "CLASS", "NAME")


def _open(file: File) -> Any:
    return require("h5py", "hdf5", "Reading HDF5").File(file.handle(), "r")


class _Dataset(FileSource):
    def __init__(self, file: File, dataset: Any) -> None:
        super().__init__(file, dataset.shape, dataset.dtype, dataset.chunks)
        self._path, self._inflates = dataset.name, dataset.compression == "gzip" and file.is_local

    def read_file(self, box: Box) -> Any:
        values = read_deflated(self.file, self._path, self.shape, box) if self._inflates else None
        if values is not None:
            return values
        with _open(self.file) as opened:
            return opened[self._path][box]


class _Rows(FileSource):
    """A CSR matrix, read by whole rows."""

    def __init__(self, file: File, group: Any) -> None:
        shape = group.attrs["shape" if "shape" in group.attrs else "h5sparse_shape"]
        super().__init__(file, shape, group["data"].dtype, (1, shape[1]))
        self._path = group.name
        self.density = group["data"].size / max(self.shape[0] * self.shape[1], 1)

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        # Dask's own readers get these chunks dense, so they cannot grow with sparsity for long.
        return grown_chunks(self.shape, self.unit, 2 * n_bytes / self.dtype.itemsize)

    def read_file(self, box: Box) -> Any:
        rows, columns = box
        with _open(self.file) as opened:
            group = opened[self._path]
            starts = group["indptr"][rows.start : rows.stop + 1]
            data, indices = (group[name][starts[0] : starts[-1]] for name in ("data", "indices"))
        shape = (rows.stop - rows.start, self.shape[1])
        block = scipy.sparse.csr_array(
            (data, indices, (starts - starts[0]).astype(indices.dtype)), shape
        )
        block.check_format()  # SciPy trusts the indices, and would write out of bounds.
        return block if columns == slice(0, self.shape[1]) else block[:, columns]


def read_hdf5(file: File, wanted: Sequence[str] | None) -> Catalog:
    arrays: dict[str, Stored] = {}

    def visit(path: str, node: Any) -> None:
        if getattr(node, "shape", None) is not None:
            arrays[path] = _stored(file, node)

    with _open(file) as opened:
        opened.visititems(visit)
    return Catalog(file.name, arrays)


def _stored(file: File, dataset: Any) -> Stored:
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
    return Stored(
        dims if len(set(dims)) == len(dims) else nameless_dims(dataset.ndim), attrs, source
    )


def _dim_name(dim: Any) -> str:
    return dim[0].name.rpartition("/")[2] if len(dim) else dim.label


def read_h5ad(file: File, wanted: Sequence[str] | None) -> Catalog:
    arrays = {}
    with _open(file) as opened:
        paths = [
            "X",
            *(
                f"{group}/{name}"
                for group in ("layers", "obsm")
                if hasattr(opened.get(group), "keys")
                for name in opened[group]
            ),
        ]
        for path in (path for path in paths if path in opened):
            node = opened[path]
            dims = ("obs", "feature" if path.startswith("obsm") else "var")
            layout = str(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format", "")))
            if "csr" in layout:
                arrays[path] = Stored(dims, {}, _Rows(file, node))
            elif getattr(node, "ndim", 0) == 2:
                arrays[path] = Stored(dims, {}, _stored(file, node).source)
            elif "csc" in layout and path in (wanted or ["X"]):
                raise FormatError(
                    f"{path} of {file.name} is stored by columns (CSC), and cannot be streamed by "
                    "rows. Save it again after adata.X = adata.X.tocsr()."
                )
        coords = annotations(opened)
    return Catalog(file.name, arrays, coords, default="X" if "X" in arrays else None)


def annotations(root: Any) -> dict[str, xr.Variable]:
    """Return the names and columns of `obs` and `var`."""
    read = require("anndata.io", "hdf5", "Reading AnnData").read_elem
    tables = {}
    with warnings.catch_warnings(action="ignore"):  # Of files that are merely old.
        for dim in (dim for dim in ("obs", "var") if dim in root):
            table = read(root[dim])
            if isinstance(table, dict):  # Written by hand, with no mark of its type.
                table = pd.DataFrame(table).set_index(root[dim].attrs["_index"])
            if isinstance(table, np.ndarray):  # Once a compound dataset, with its categories apart.
                table = pd.DataFrame({name: table[name] for name in table.dtype.names or ()})
                table = table.set_index(table.columns[0])
                for name in (name for name in table if f"uns/{name}_categories" in root):
                    categories = read(root[f"uns/{name}_categories"])
                    table[name] = pd.Categorical.from_codes(table[name], categories)
            tables[dim] = table
    return table_coords(tables)
