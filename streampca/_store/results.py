"""Bring a result into the one form that every writer takes, and see whether it holds a value."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import dask
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import LayoutError, MissingDataError, listing
from streampca._labels import origin
from streampca._labels.packing import jsonable, storable
from streampca._labels.provenance import CELLS
from streampca._locations.location import is_desktop_file
from streampca._math.arrays import dense, spans, to_host
from streampca._matrix.graph import with_zarr_readers
from streampca._matrix.source import grown_chunks
from streampca._store.survey import ROOT

_SMALL_CHUNK_VALUES = 1 << 18  # Smaller chunks are joined, while enough of them remain.
_ENOUGH_CHUNKS = 256
_BLOCKS_AT_ONCE = 16
Block = tuple[Hashable, tuple[int, ...], NDArray[Any]]  # A variable, a chunk's index, its values.


def as_dataset(result: Any) -> xr.Dataset:
    """Return the result with fresh encoding, and lazy variables in even chunks."""
    cells, came_of = cells_of(result), origin.origin_of(result)
    if isinstance(result, xr.DataArray):
        name = "data" if result.name is None or result.name in result.coords else result.name
        result = result.to_dataset(name=name)
    stacked = [
        dim for dim in result.dims if dim in result.indexes and result.indexes[dim].nlevels > 1
    ]
    result = result.reset_index(stacked)
    variables = {}
    for name, variable in result.variables.items():
        variables[name] = storable(_in_even_chunks(_in_native_order(variable)))
        if (mapping := variable.encoding.get("grid_mapping")) in result.variables:
            variables[name].attrs.setdefault("grid_mapping", mapping)
    dataset = xr.Dataset(variables, attrs=jsonable(result.attrs)).set_coords(list(result.coords))
    names = _stored_names(dataset)
    dataset = dataset.rename(names)
    dataset.encoding = {CELLS: cells, "names": {new: str(old) for old, new in names.items()}}
    dataset.encoding[origin.KEY] = came_of
    return dataset


def cells_of(result: Any) -> str | None:
    """Return the fingerprint of the matrix that scores were made of, if they carry one."""
    if not isinstance(result, xr.DataArray | xr.Dataset):
        raise LayoutError(f"write takes a DataArray or a Dataset, not a {type(result).__name__}.")
    if isinstance(result, xr.Dataset) and "scores" in result.data_vars:
        return result["scores"].encoding.get(CELLS) or result.encoding.get(CELLS)
    return result.encoding.get(CELLS)


def _stored_names(dataset: xr.Dataset) -> dict[Hashable, str]:
    """Return new names for those that no store takes."""
    every = dict.fromkeys([*dataset.variables, *dataset.dims])
    names: dict[Hashable, str] = {}
    for name in every:
        new = re.sub(r"[/\\]", "_", str(name))
        if not new.strip(".") or new == ROOT or is_desktop_file(new):
            new = f"_{new}"
        if new != name:
            while new in every or new in names.values():
                new += "_"
            names[name] = new
    return names


def _in_native_order(variable: xr.Variable) -> xr.Variable:
    if not isinstance(variable.dtype, np.dtype) or variable.dtype.isnative:
        return variable
    return variable.to_base_variable().astype(variable.dtype.newbyteorder("="))


def _in_even_chunks(variable: xr.Variable) -> xr.Variable:
    if variable.chunks is None or variable.dtype.kind not in "fiu" or not variable.ndim:
        return variable.as_numpy()
    array: Any = with_zarr_readers(variable.data)
    array = array.copy().compute_chunk_sizes() if math.isnan(array.size) else array
    if not array.size:
        return xr.Variable(variable.dims, np.empty(array.shape, array.dtype), variable.attrs)
    values = min(_SMALL_CHUNK_VALUES, array.size // _ENOUGH_CHUNKS)
    even = array.rechunk(grown_chunks(array.shape, array.chunksize, values))
    return xr.Variable(variable.dims, even, variable.attrs)


def unproven(dataset: xr.Dataset) -> list[Hashable]:
    """Return the lazy variables of which one must turn out to hold a value, if any must."""
    floating = {k: x for k, x in dataset.data_vars.items() if x.dtype.kind in "fc" and x.size}
    lazy = [name for name, x in floating.items() if x.chunks is not None]
    if any(holds_value(x.values) for name, x in floating.items() if name not in lazy):
        return []
    if floating and not lazy:
        raise no_value_error(floating)
    return lazy


def holds_value(values: NDArray[Any]) -> bool:
    return not (np.isnan(values.flat[:1]).all() and np.isnan(values).all())


def computed_blocks(dataset: xr.Dataset, names: Iterable[Hashable]) -> Iterator[Block]:
    """Compute each variable's first chunk, and then a few at a time."""
    for name in names:
        blocks = dataset[name].data.to_delayed()
        first, *rest = np.ndindex(blocks.shape)
        for batch in ([first], *(rest[span] for span in spans(len(rest), _BLOCKS_AT_ONCE))):
            for index, values in zip(batch, dask.compute(*(blocks[i] for i in batch))):
                yield name, index, to_host(dense(values))


def no_value_error(names: Iterable[Hashable]) -> MissingDataError:
    return MissingDataError(
        f"Every value of {listing(names)} is NaN, so nothing was written. A sample has no scores "
        "if it lacks any feature that the model was fitted on, so the data may have another mask, "
        "or a feature that is missing throughout. Fill its gaps, or fit without such features, "
        'or apply a PCA with missing="least_squares".'
    )
