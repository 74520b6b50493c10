"""Match new data to a fitted grid by label. Nothing is ever joined or interpolated."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.grid import Grid
from streampca._labels.inputs import Labelled, as_labelled
from streampca._labels.table import Table, check_fields
from streampca._math.arrays import Ints


def table_on(grid: Grid, data: Any) -> Table:
    """Find a grid's variables in the data. Whatever dims are not features index samples."""
    holder, is_bare, is_lazy = as_labelled(data)
    if isinstance(holder, xr.DataArray):
        holder = _with_fitted_dims(grid, holder, is_bare)
    fields = _fields(grid, holder)
    samples = []
    for name, field in fields.items():
        if lacking := [dim for dim in grid.templates[name].dims if dim not in field.dims]:
            raise LayoutError(
                f"The data lacks the feature dim {listing(lacking)}; its dims are "
                f"{listing(field.dims)}. Rename them to match the model's."
            )
        samples.append(tuple(dim for dim in field.dims if dim not in grid.templates[name].dims))
        units, fitted = field.attrs.get("units"), grid.templates[name].attrs.get("units")
        if units and fitted and str(units) != str(fitted):
            warnings.warn(f"The data is in {units!r}, but was fitted in {fitted!r}.", stacklevel=4)
    if len(set(map(frozenset, samples))) > 1:
        raise LayoutError(f"The variables have different sample dims: {listing(samples)}.")
    table = Table(fields, samples[0], holder, grid.is_dataset, is_bare, is_lazy)
    check_fields(table)
    return table


def _fields(grid: Grid, holder: Labelled) -> dict[Hashable, xr.DataArray]:
    names = list(grid.templates)
    if isinstance(holder, xr.DataArray):
        found = {names[0] if len(names) == 1 else holder.name: holder}
    else:
        found = dict(holder.data_vars)
        if names == [None] and len(found) == 1:
            found = {None: next(iter(found.values()))}
    if lacking := [name for name in names if name not in found]:
        raise LayoutError(
            f"The model needs the variable {listing(lacking)}, and the data has "
            f"{listing(found)}. Pass a Dataset with every fitted variable, or one DataArray."
        )
    return {name: found[name] for name in names}


def _with_fitted_dims(grid: Grid, array: xr.DataArray, is_bare: bool) -> xr.DataArray:
    """Where either side has no names, features lie on the fitted axes, or else the last."""
    [(name, each), *others] = grid.templates.items()
    order = grid.dim_orders[name]
    is_nameless = any(dims and dims[0] == "dim_0" for dims in (array.dims, order))
    if others or not (is_bare or grid.is_bare or is_nameless) or array.ndim < each.ndim:
        return array
    if not is_bare and set(each.dims) <= set(array.dims) and array.dims[0] != "dim_0":
        return array
    if array.ndim != len(order):
        extra = array.ndim - each.ndim
        order = (*(["sample"] if extra == 1 else [f"sample_{i}" for i in range(extra)]), *each.dims)
    pairs = zip(array.dims, order)
    renamed = {old: new for old, new in pairs if old != new and (is_bare or new in each.dims)}
    if set(renamed.values()) & (set(array.dims) - set(renamed)):  # Samples hold a feature's name.
        renamed |= {dim: f"sample_{dim}" for dim in array.dims if dim not in renamed}
    return array.rename(renamed)


def feature_numbers(grid: Grid, fields: dict[Hashable, xr.DataArray], subject: str) -> list[Ints]:
    """Return the model's number for each feature of each field, in the field's own order."""
    result = []
    for name, numbers in grid.numbers().items():
        field, fitted = fields[name], grid.templates[name]
        picked = numbers.isel(positions(fitted, field, subject))
        result.append(picked.transpose(*(d for d in field.dims if d in fitted.dims)).values)
    return result


def positions(fitted: xr.DataArray, other: xr.DataArray, subject: str) -> dict[Hashable, Any]:
    """For each dim that both have, return where the labels of `other` lie in `fitted`."""
    found: dict[Hashable, Any] = {}
    for dim in (dim for dim in fitted.dims if dim in other.dims):
        if other.sizes[dim] != fitted.sizes[dim]:
            detail = f"has {other.sizes[dim]:,} entries, not {fitted.sizes[dim]:,}"
            if dim in fitted.indexes and dim in other.indexes:
                odd = fitted.indexes[dim].symmetric_difference(other.indexes[dim], sort=False)
                detail += f" (only one side has {listing(odd.tolist(), 4)})"
            raise _mismatch(subject, dim, detail)
        if dim in fitted.indexes and dim in other.indexes:
            found[dim] = _locate(fitted.indexes[dim], other.indexes[dim], dim, subject)
    reordered = fitted.isel(found)
    for name, coord in reordered.coords.items():
        # Where dims have no labels of their own, as on a curvilinear grid, these are the labels.
        is_label = any(dim not in found for dim in coord.dims)
        is_shared = name in other.coords and set(other[name].dims) == set(coord.dims)
        if (
            is_label
            and is_shared
            and not same_values(coord.values, other[name].transpose(*coord.dims).values)
        ):
            raise _mismatch(subject, name, "has other values")
    return found


def _locate(fitted: pd.Index, other: pd.Index, dim: Hashable, subject: str) -> Any:
    if fitted.equals(other):
        return slice(None)
    if not fitted.is_unique or not other.is_unique:
        raise _mismatch(subject, dim, "differs, and repeats labels, so they cannot be matched")
    if {fitted.dtype.kind, other.dtype.kind} <= set("fiu") and "f" in (
        fitted.dtype.kind,
        other.dtype.kind,
    ):
        # The same grid is often stored once in float32 and once in float64.
        values = fitted.to_numpy(float)
        order = np.argsort(values)
        spacing = np.diff(values[order]).min(initial=np.inf)
        tolerance = min(1e-6 * np.abs(values).max(), 0.05 * spacing)
        near = pd.Index(values[order]).get_indexer(
            other.astype(float), "nearest", tolerance=tolerance
        )
        index = np.where(near < 0, -1, order[near])
    else:
        index = fitted.get_indexer(other)
    if (index < 0).any() or len(set(index)) < len(index):
        strange = listing(other[index < 0].tolist(), 4)
        raise _mismatch(
            subject, dim, f"has {strange}, where {listing(fitted.tolist(), 4)} are expected"
        )
    return index


def same_values(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind == "f" and b.dtype.kind in "fiu":
        return np.allclose(a, b, rtol=0, atol=1e-6 * np.abs(np.nan_to_num(a)).max(), equal_nan=True)
    return pd.Index(a.ravel()).equals(pd.Index(b.ravel()))


def _mismatch(subject: str, name: Hashable, detail: str) -> LayoutError:
    return LayoutError(
        f"{subject}: {name!r} {detail}. Select, rename or regrid so that both have the same "
        "features."
    )
