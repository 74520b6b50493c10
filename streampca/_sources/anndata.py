"""The matrices of AnnData, in an .h5ad file or a zarr store."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np
import pandas as pd
import scipy.sparse

from streampca._errors import FormatError, require
from streampca._fetch.ranges import Fetch, Range
from streampca._labels import provenance
from streampca._labels.inputs import table_coords
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Source, grown_chunks
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.failures import reading
from streampca._sources.files import File
from streampca._sources.hdf5 import stored_dataset
from streampca._sources.lanes import as_one_lane

PARTS = ("data", "indices", "indptr")


class Compressed(Source):
    """A CSR matrix, read by whole rows, or a CSC one, read by whole columns."""

    def __init__(self, shape: Any, is_by_rows: bool, parts: dict[str, Source], name: str) -> None:
        m, n = shape
        dtype = parts["data"].dtype.newbyteorder("=")  # SciPy takes no other order, nor float16.
        dtype = np.promote_types(dtype, np.float32) if dtype.kind == "f" else dtype
        super().__init__(shape, dtype, (1, n) if is_by_rows else (m, 1))
        self.density = parts["data"].shape[0] / max(self.shape[0] * self.shape[1], 1)
        self._is_by_rows, self._parts, self._name = is_by_rows, parts, name
        self.inputs, self.location = tuple(parts.values()), parts["data"].location
        self._starts = np.empty(0, np.int64)

    def check(self, subject: str, absent_chunks: str) -> None:
        for part in self._parts.values():
            part.check(subject, absent_chunks)
        starts = self._parts["indptr"]
        self._starts = starts.read((slice(0, starts.shape[0]),)).astype(np.int64)
        n_lines, n_stored = self.shape[not self._is_by_rows], self._parts["data"].shape[0]
        steps = np.diff(self._starts, prepend=0, append=n_stored)
        if len(self._starts) != n_lines + 1 or (steps < 0).any():
            raise FormatError(f"The indptr of {subject} is damaged. Check it against the original.")

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        # Dask's own readers get these chunks dense, so they cannot grow with sparsity for long.
        return grown_chunks(self.shape, self.unit, 2 * n_bytes / self.dtype.itemsize)

    def requests(self, box: Box) -> Iterator[Range]:
        return (x for name in PARTS[:2] for x in self._parts[name].requests(self._entries(box)))

    def _entries(self, box: Box) -> Box:
        lines = box[not self._is_by_rows]
        return (slice(int(self._starts[lines.start]), int(self._starts[lines.stop])),)

    def decode(self, box: Box, fetch: Fetch) -> Any:
        lines, across = box if self._is_by_rows else box[::-1]
        starts = self._starts[lines.start : lines.stop + 1]
        data, indices = (self._parts[x].decode(self._entries(box), fetch) for x in PARTS[:2])
        with reading(self._name):
            # A view of a mapped file would change with it.
            data = np.require(data, self.dtype, "W")
            shape = (lines.stop - lines.start, self.shape[self._is_by_rows])
            kind = np.int32 if max(len(data), *shape) < 2**31 else np.int64
            edges = (starts - starts[0]).astype(kind)
            block = scipy.sparse.csr_array((data, np.require(indices, kind, "W"), edges), shape)
            block.check_format()  # SciPy trusts the indices, and would write out of bounds.
        block = block if across == slice(0, shape[1]) else block[:, across]
        return block if self._is_by_rows else block.T


def read_h5ad(file: File, options: InputOptions) -> Catalog:
    with file.handle() as handle, h5py.File(handle, "r") as opened:
        return _catalog(
            file.name, opened, options.wanted, lambda x: stored_dataset(file, opened[x]).source
        )


def read_annotated_zarr(catalog: Catalog, root: Any, wanted: list[str] | None) -> Catalog:
    return _catalog(catalog.name, root, wanted, lambda path: catalog.arrays[path].source)


def _catalog(
    name: str,
    root: Any,
    wanted: list[str] | None,
    source_at: Callable[[str], Source],
) -> Catalog:
    groups = [x for x in ("layers", "obsm") if hasattr(root.get(x), "keys")]

    def place(path: str) -> str:  # Before anndata 0.7, raw/X was raw.X.
        return path if path in root else path.replace("raw/", "raw.")

    tables = {x: _table(root, place(x)) for x in ("obs", "var", "raw/var") if place(x) in root}
    arrays = {}
    for path in ("X", "raw/X", *(f"{group}/{key}" for group in groups for key in root[group])):
        node = root.get(place(path))
        source: Source | None = None
        attrs = {} if node is None else node.attrs
        layout = str(attrs.get("encoding-type", attrs.get("h5sparse_format", "")))
        if "csr" in layout or "csc" in layout:
            parts = {part: source_at(f"{place(path)}/{part}") for part in PARTS}
            source = Compressed(
                attrs["shape" if "shape" in attrs else "h5sparse_shape"],
                "csr" in layout,
                parts,
                name,
            )
        elif getattr(node, "ndim", 0) == 2:
            source = source_at(place(path))
        if source is not None:
            features = {"obsm": "", "raw": "raw/var"}.get(path.partition("/")[0], "var")
            own = {
                dim: tables[key]
                for dim, key in (("obs", "obs"), ("var", features))
                if key in tables
            }
            encoding = {}
            if path in (wanted or ["X"]) and source.dtype.kind in "fiu":
                names = tables["obs"].index if "obs" in tables else None
                is_marked = path == "X" and "uns/log1p" in root
                encoding = provenance.of_cells(node, root.get("X"), names, is_marked)
            dims = ("obs", "var" if features else "feature")
            arrays[path] = Stored(dims, {}, source, (), table_coords(own), encoding)
    return Catalog(name, arrays, default="X" if "X" in arrays else None, join=as_one_lane)


def _table(root: Any, path: str) -> pd.DataFrame:
    read = require("anndata.io", "hdf5", "Reading AnnData").read_elem
    with warnings.catch_warnings(action="ignore"):  # Of files that are merely old.
        table = read(root[path])
        if isinstance(table, dict):  # Written by hand, with no mark of its type.
            return pd.DataFrame(table).set_index(root[path].attrs["_index"])
        if isinstance(table, np.ndarray):  # Once a compound dataset, with its categories apart.
            table = pd.DataFrame({name: table[name] for name in table.dtype.names or ()})
            for name in (name for name, column in table.items() if column.dtype.kind in "OS"):
                table[name] = [x.decode() if isinstance(x, bytes) else x for x in table[name]]
            table = table.set_index(table.columns[0])
            for name in (name for name in table if f"uns/{name}_categories" in root):
                categories = read(root[f"uns/{name}_categories"])
                table[name] = pd.Categorical.from_codes(table[name], categories)
    return table
