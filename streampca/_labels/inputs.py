"""Turn whatever a user passes into xarray objects, and their values into Dask arrays."""

import sys
import uuid
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
from array_api_compat import is_cupy_array

from streampca._errors import LayoutError, listing
from streampca._math.arrays import Array
from streampca._math.digest import digest
from streampca._matrix.source import ArraySource, Box, Source, as_dask
from streampca._run.scheduler import current_client

Labelled = xr.DataArray | xr.Dataset


class VariableSource(Source):
    """An xarray variable that is not chunked: in memory, or read from its file on demand."""

    def __init__(self, variable: xr.Variable) -> None:
        stored = variable.encoding.get("preferred_chunks", {})
        super().__init__(variable.shape, variable.dtype, [stored.get(d, 1) for d in variable.dims])
        # xarray has no public way to a lazy array that does not load it.
        self.array, self._dims = variable.to_base_variable()._data, variable.dims
        self.loaded_bytes *= "source" in variable.encoding

    def read(self, box: Box) -> Array:
        return xr.Variable(self._dims, self.array)[box].data


def as_labelled(data: Any) -> tuple[Labelled, bool, bool]:
    """Return the data in xarray, whether it came with no labels, and whether it is lazy."""
    if isinstance(data, xr.DataArray):
        return data, False, data.chunks is not None
    if isinstance(data, Mapping | list | tuple) and not isinstance(data, xr.Dataset):
        data = _as_dataset(data)
    if isinstance(data, xr.Dataset):
        return data, False, any(field.chunks is not None for field in data.data_vars.values())
    if isinstance(data, pd.DataFrame):
        return _from_pandas(data), False, False
    if "dask.dataframe" in sys.modules and isinstance(
        data, sys.modules["dask.dataframe"].DataFrame
    ):
        columns, dtype = numeric_columns(data.dtypes)
        values = data[list(columns)].astype(dtype).to_dask_array()
        return xr.DataArray(values, {"feature": columns}, ("sample", "feature")), False, True
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        raise LayoutError("The data is a path. Open it first, with streampca.open_data(path).")
    array, is_lazy = _as_array(data)
    return xr.DataArray(array).rename(None), True, is_lazy


def _as_dataset(data: Any) -> Any:
    """Take a list or dict of DataArrays as variables. Any other list is left as it is."""
    items = list(data.values() if isinstance(data, Mapping) else data)
    if not (items and all(isinstance(item, xr.DataArray) for item in items)):
        if isinstance(data, Mapping):
            raise LayoutError("A dict must hold DataArrays. For columns, pass a DataFrame.")
        return data
    names = list(data) if isinstance(data, Mapping) else [item.name for item in items]
    if None in names or len(set(names)) < len(names):
        names = [f"{'field' if name is None else name}_{i + 1}" for i, name in enumerate(names)]
    return combined(dict(zip(names, items)))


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
    if isinstance(data, da.Array):
        return data, True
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
    try:
        return np.asarray(data), False
    except (ValueError, TypeError, RuntimeError) as error:
        raise LayoutError(f"The data cannot be read as one array: {error}") from None


def numeric_columns(dtypes: pd.Series) -> tuple[pd.Index, str]:
    """Return the columns of a table that are features, and a type that holds them all."""
    numeric = dtypes[[getattr(dtype, "kind", "O") in "fiu" for dtype in dtypes]]
    if numeric.empty:
        raise LayoutError(
            f"The table has no numeric column among {listing(dtypes.index)}. "
            "Convert the features, as with pandas.to_numeric."
        )
    is_short = all(dtype == np.float32 for dtype in numeric)
    return numeric.index.to_flat_index().rename(None), "float32" if is_short else "float64"


def _from_pandas(frame: pd.DataFrame) -> xr.DataArray:
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()]
        raise LayoutError(f"The table repeats the column {listing(repeated)}. Rename one.")
    frame = frame.set_axis(frame.columns.to_flat_index(), axis=1)
    columns, dtype = numeric_columns(frame.dtypes)
    name = frame.index.name
    dim = name if isinstance(name, str) and name not in ("feature", "mode") else "sample"
    coords: dict[Any, Any] = {
        label: (dim, frame[label].to_numpy())
        for label in frame.columns
        if isinstance(label, str) and label not in (*columns, dim, "feature", "mode")
    }
    if not frame.index.equals(pd.RangeIndex(len(frame))):  # Row numbers label nothing.
        coords[dim] = (dim, frame.index.to_flat_index().to_numpy())
    values = frame[columns].to_numpy(dtype, na_value=np.nan)
    return xr.DataArray(values, {**coords, "feature": columns.to_numpy()}, (dim, "feature"))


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
            f"{subject} is complex, and only real PCA is supported. Pass the real and "
            "imaginary parts as two variables of a Dataset."
        )
    if getattr(dtype, "kind", "O") not in "fiub":
        raise LayoutError(
            f"{subject} holds {dtype} values, not numbers. Convert it with astype(float), or "
            "choose a numeric variable."
        )


def as_chunked(field: xr.DataArray) -> da.Array:
    """Return a field's values as a Dask array, without reading or copying them."""
    if field.chunks is not None:
        if not isinstance(field.data, da.Array):
            raise LayoutError(f"The data is a {type(field.data).__name__}; chunk it with Dask.")
        return field.data
    source = VariableSource(field.variable)
    if current_client() is not None and "source" not in field.encoding:
        return da.from_array(field.data, source.chunks(), name=False)  # Each chunk travels once.
    corner = source.read((slice(0, 0),) * field.ndim) if "source" not in field.encoding else None
    return as_dask(source, uuid.uuid4().hex, like=corner)
