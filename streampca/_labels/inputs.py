"""Turn whatever a user passes into xarray objects, and their values into Dask arrays."""

import os
import sys
import uuid
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
from array_api_compat import is_cupy_array

from streampca._errors import LayoutError, PlanError, listing
from streampca._fetch.ranges import Fetch
from streampca._labels import provenance
from streampca._labels.frames import from_frame, is_frame
from streampca._labels.periods import with_midpoints
from streampca._math.arrays import Array
from streampca._math.digest import digest
from streampca._matrix.source import ArraySource, Box, Source, as_dask
from streampca._matrix.vouching import require_whole_netcdf
from streampca._options import InputOptions
from streampca._run.scheduler import current_client

Labelled = xr.DataArray | xr.Dataset


def _unloaded(variable: xr.Variable) -> Array | None:
    """xarray has no public way to a lazy array that does not load it, so this may give None."""
    return getattr(variable.to_base_variable(), "_data", None)


class VariableSource(Source):
    """An xarray variable that is not chunked: in memory, or read from its file on demand."""

    def __init__(self, variable: xr.Variable) -> None:
        stored = variable.encoding.get("preferred_chunks", {})
        super().__init__(variable.shape, variable.dtype, [stored.get(d, 1) for d in variable.dims])
        self.array, self._dims = _unloaded(variable), variable.dims
        self.packed_bytes *= "source" in variable.encoding

    def decode(self, box: Box, fetch: Fetch) -> Array:
        return xr.Variable(self._dims, self.array)[box].data


class _Backed(Source):
    """AnnData's sparse matrix on disk."""

    def __init__(self, matrix: Any) -> None:
        m, n = matrix.shape
        super().__init__(matrix.shape, matrix.dtype, (1, n) if matrix.format == "csr" else (m, 1))
        self._matrix, self.inputs = matrix, (matrix.group["data"],)
        self.density = matrix.group["data"].shape[0] / max(m * n, 1)

    def decode(self, box: Box, fetch: Fetch) -> Array:
        return scipy.sparse.csr_array(self._matrix[box])


def as_labelled(
    data: Any, opened_with: Mapping[str, Any] | None = None
) -> tuple[Labelled, bool, bool]:
    """Return the data in xarray, whether it came with no labels, and whether it is lazy.

    `opened_with` has the options by which another table was opened, for this one to follow.
    """
    if is_frame(data):
        data = from_frame(data, InputOptions.pick(opened_with or {}), is_strict=False)
    if isinstance(data, xr.DataArray):
        return _with_native_labels(data), False, data.chunks is not None
    if isinstance(data, Mapping | list | tuple) and not isinstance(data, xr.Dataset):
        data = _as_dataset(data)
    if isinstance(data, xr.Dataset):
        is_lazy = any(field.chunks is not None for field in data.data_vars.values())
        return with_midpoints(_with_native_labels(data)), False, is_lazy
    if "anndata" in sys.modules and isinstance(data, sys.modules["anndata"].AnnData):
        if data.X is None:
            raise LayoutError("The AnnData has no X. Pass one of its layers.")
        array, is_lazy = _as_array(data.X)
        coords = table_coords({"obs": data.obs, "var": data.var})
        cells = xr.DataArray(array, coords, ("obs", "var"), "X")
        cells.encoding = provenance.of_cells(data.X, data.X, data.obs_names, "log1p" in data.uns)
        return cells, False, is_lazy
    if isinstance(data, Iterator):
        raise LayoutError("Only fit, accumulate and transform take an iterator. Pass each batch.")
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        raise LayoutError("The data is a path. Open it first, with streampca.open_data(path).")
    array, is_lazy = _as_array(data)
    return xr.DataArray(array).rename(None), True, is_lazy


def is_stream(data: Any) -> bool:
    is_whole = isinstance(data, Sequence | Mapping | os.PathLike) or hasattr(data, "shape")
    return isinstance(data, Iterable) and not is_whole and not hasattr(data, "__array__")


def _with_native_labels(data: Any) -> Any:
    """pandas can index no other byte order."""
    swapped = {
        name: (coord.dims, coord.values.astype(coord.dtype.newbyteorder()), coord.attrs)
        for name, coord in data.coords.items()
        if isinstance(coord.dtype, np.dtype) and not coord.dtype.isnative
    }
    return data.assign_coords(swapped) if swapped else data


def _as_dataset(data: Any) -> Any:
    """Take a list or dict of DataArrays as variables. Any other list is left as it is."""
    items = list(data.values() if isinstance(data, Mapping) else data)
    if not (items and all(isinstance(item, xr.DataArray) for item in items)):
        if isinstance(data, Mapping):
            raise LayoutError("A dict must hold only DataArrays, or only the columns of a table.")
        return data
    names = list(data) if isinstance(data, Mapping) else [item.name for item in items]
    if None in names or len(set(names)) < len(names):
        names = [f"{'field' if name is None else name}_{i + 1}" for i, name in enumerate(names)]
    return combined(dict(zip(names, items)))


def fields_of(data: Labelled) -> dict[Any, xr.DataArray]:
    """Return the variables by name. A DataArray is the only one, and has none."""
    return dict(data.data_vars) if isinstance(data, xr.Dataset) else {None: data}


def combined(fields: Mapping[Hashable, xr.DataArray]) -> xr.Dataset:
    """Each may lie at its own level, but where they share a dim they must share its labels."""
    try:
        xr.align(*fields.values(), join="exact", copy=False)
    except ValueError as error:
        raise LayoutError(
            f"The variables {listing(fields)} label a shared dim differently: {error}. Select the "
            "same samples of each, and rename the dims of different grids."
        ) from None
    named = [x.drop_attrs(deep=False).to_dataset(name=name) for name, x in fields.items()]
    dataset = xr.merge(named, compat="minimal", join="exact", combine_attrs="override")
    for name, field in fields.items():
        dataset[name].attrs, dataset[name].encoding = dict(field.attrs), dict(field.encoding)
    return dataset


def _as_array(data: Any) -> tuple[Any, bool]:
    if getattr(getattr(data, "dtype", None), "name", "") == "bfloat16":
        lazy = data if isinstance(data, da.Array) else da.from_array(data, name=False)
        return lazy.astype(np.float32), isinstance(data, da.Array)
    if isinstance(data, da.Array):
        return data, True
    if hasattr(data, "to_memory") and hasattr(data, "group"):
        return as_dask(_Backed(data), uuid.uuid4().hex), True
    if scipy.sparse.issparse(data):
        return as_dask(ArraySource(scipy.sparse.csr_array(data)), uuid.uuid4().hex), False
    if hasattr(data, "chunks") and hasattr(data, "dtype"):  # zarr or HDF5
        require_numbers(np.dtype(data.dtype), "The data")
        unit = getattr(data, "shards", None) or data.chunks
        where = getattr(data, "store_path", None) or getattr(data, "name", None) or uuid.uuid4()
        file = getattr(getattr(data, "file", None), "filename", "")
        token = digest(f"{file}{where}", data.shape)
        return as_dask(ArraySource(data, unit), token), True
    if isinstance(data, np.ndarray) and not isinstance(data, np.matrix):
        return data, False
    if is_cupy_array(data):
        return data, False
    if isinstance(data, netCDF4.Variable):
        require_whole_netcdf(data)
        return data[...], False  # Its masks become NaN.
    try:
        is_list = isinstance(data, list | tuple)
        if is_list and any(isinstance(item, np.ma.MaskedArray) for item in data):
            return np.ma.array(data), False
        return np.asarray(data), False
    except (ValueError, TypeError, RuntimeError) as error:
        raise LayoutError(f"The data cannot be read as one array: {error}") from None


def table_coords(tables: Mapping[str, pd.DataFrame]) -> dict[str, xr.Variable]:
    """Return the index and columns of each dim's table. A name that is taken gains the dim's."""
    coords = {dim: xr.Variable(dim, np.asarray(x.index, object)) for dim, x in tables.items()}
    taken = Counter(
        [*tables, "mode", "feature", *(str(name) for x in tables.values() for name in x)]
    )
    for dim, table in tables.items():
        for name, column in table.items():
            coords[str(name) if taken[str(name)] == 1 else f"{dim}_{name}"] = xr.Variable(
                dim, column.to_numpy()
            )
    return coords


def require_numbers(dtype: Any, subject: str) -> None:
    if getattr(dtype, "kind", "O") == "c":
        raise LayoutError(
            f"{subject} is complex, and only real data is taken. For complex modes of a real "
            "field, use hilbert. A PCA of the real and imaginary parts gives other modes."
        )
    if getattr(dtype, "kind", "O") not in "fiub":
        raise LayoutError(
            f"{subject} holds {dtype} values, not numbers. Convert it with astype(float), or "
            "choose a numeric variable."
        )


def as_chunked(field: xr.DataArray) -> da.Array:
    """Return a field's values as a Dask array, without reading or copying them."""
    if dask.config.get("array.query-planning", None):
        raise PlanError("Dask's experimental array.query-planning is not supported. Turn it off.")
    if field.chunks is not None:
        if not isinstance(field.data, da.Array):
            raise LayoutError(f"The data is a {type(field.data).__name__}; chunk it with Dask.")
        return field.data
    if _unloaded(field.variable) is None:
        return field.chunk("auto").data
    source = VariableSource(field.variable)
    if current_client() is not None and "source" not in field.encoding:
        return da.from_array(field.data, source.chunks(), name=False)  # Each chunk travels once.
    return as_dask(source, uuid.uuid4().hex, like=source.array)
