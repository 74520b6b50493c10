"""Match new data to a fitted grid by label. Nothing is ever joined or interpolated."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, listing, warn
from streampca._labels import variants
from streampca._labels.areas import CELL_AREA
from streampca._labels.averaging import Average
from streampca._labels.geography import BAND_NAME, conflict, is_cyclic, latitudes, longitudes
from streampca._labels.grid import Grid
from streampca._labels.inputs import Labelled, as_labelled
from streampca._labels.metadata import Metadata
from streampca._labels.preprocessing import DEVIATION, MEAN, SHARE, clip, preprocess
from streampca._labels.remembering import as_fitted, average_of, opening_options, steps_of
from streampca._labels.resampling import Periods
from streampca._labels.selection import cut
from streampca._labels.table import Picked, Table, check_fields, coords_on, with_places
from streampca._labels.text_labels import as_typed
from streampca._math.arrays import Ints
from streampca._math.preprocessing import NEEDS_WHOLE_SAMPLES
from streampca._options import recorded_conditions


def table_on(metadata: Metadata, data: Any, baseline: str = "model") -> Table:
    """Find a model's variables in the data. Whatever dims are not features index samples."""
    grid, options = metadata.grid, metadata.options
    [(_, first), *_] = grid.templates.items()
    has_columns = metadata.is_table
    if isinstance(data, pd.Series) and has_columns and first.size > 1:  # One sample.
        data = xr.DataArray(
            data.to_numpy(float), {"feature": data.index.to_flat_index().to_numpy()}, "feature"
        )
    holder, is_bare, is_lazy = as_labelled(data, opening_options(metadata))
    if isinstance(holder, xr.Dataset):
        holder = with_places(holder)
    if has_columns and "feature" in holder.indexes:
        holder = _headed_like(first, holder)
    is_nameless = any(str(dim).startswith("dim_") for dim in holder.dims)
    if isinstance(holder, xr.DataArray) and not options["average"]:
        holder = _with_fitted_dims(grid, holder, is_bare)
    fields = _fields(grid, holder)
    samples, average = [], average_of(metadata)
    for name, field in fields.items():
        if lacking := [dim for dim in grid.templates[name].dims if dim not in field.dims]:
            raise LayoutError(
                f"The data lacks the feature dim {listing(lacking)}; its dims are "
                f"{listing(field.dims)}. Rename them to match the model's."
            )
        features = {*grid.templates[name].dims, *grid.picked, *(average.dims if average else ())}
        samples.append(tuple(dim for dim in field.dims if dim not in features))
    if len(set(map(frozenset, samples))) > 1:
        raise LayoutError(f"The variables have different sample dims: {listing(samples)}.")
    table = Table(fields, samples[0], holder, grid.is_dataset, is_bare, is_lazy)
    check_fields(table)
    if not (is_bare or is_nameless):
        _warn_of_positions(grid, fields)
    table = as_fitted(table, metadata, baseline)
    table = variants.aligned(first, table)
    if NEEDS_WHOLE_SAMPLES & set(options["preprocess"] or ()):
        table = _as_summed(table, metadata)
    if (
        first.dims in (("feature",), ("var",))
        and first.dims[0] in first.indexes
        and not grid.picked
    ):
        table = _with_fitted_columns(first, table)
    if SHARE in first.coords:
        table = _with_fitted_values(grid, table, [SHARE])
    table = _as_selected(grid, preprocess(table, options, steps_of(metadata)))
    if options["clip"]:
        table = clip(_with_fitted_values(grid, table, [MEAN, DEVIATION]), options)
    table = _averaged(average, grid, table) if average else table
    if options["resample"]:
        periods = Periods.of(table, options["resample"], recorded_conditions(options["select"]))
        warn(*periods.warnings)
        table = periods.of_all(table)
    return table


def _averaged(average: Average, grid: Grid, table: Table) -> Table:
    if lacking := [dim for dim in average.dims if dim not in table.holder.dims]:
        raise LayoutError(
            f"The model takes the mean over {listing(lacking)}, which the data lacks."
        )
    table = _as_selected(replace(grid, templates=average.weights, picked=average.picked), table)
    subject = "The data is not on the grid that the model averages"
    weights = {
        name: each.isel(positions(each, table.fields[name], subject))
        for name, each in average.weights.items()
    }
    return average._replace(weights=weights).means(table)


def _as_summed(table: Table, metadata: Metadata) -> Table:
    """A step that adds up each sample must do so over the features that it did in the fit."""
    for dim, names in steps_of(metadata).get("summed", {}).items():
        if dim not in table.holder.indexes:
            continue
        theirs = table.holder.indexes[dim].astype(str)
        if len(lacking := pd.Index(names).difference(theirs, sort=False)):
            raise LayoutError(
                f"Each sample was normalised over {len(names):,} entries of {dim!r} in the fit, "
                f"and this data lacks {len(lacking):,}, such as {listing(lacking, 3)}. Pass it "
                'whole; or fit again on those that both have, as with open_data(join="inner").'
            )
        if not (is_summed := theirs.isin(names)).all():
            warn(f"Left out {listing(theirs[~is_summed], 4)}, which the fitted data lacked.")
            table = cut(table, {dim: Picked(len(theirs), np.flatnonzero(is_summed), False)}, {})
    for dim, old in metadata.grid.picked.items():
        if (size := table.holder.sizes.get(dim, 1)) != old.size:
            raise LayoutError(
                f"Each sample was normalised over {old.size:,} entries of {dim!r} in the fit, and "
                f"this data has {size:,}. Pass it whole, and the model selects its own."
            )
    return table


def _with_fitted_values(grid: Grid, table: Table, names: list[str]) -> Table:
    """Give the data some coordinates of the model's features. They are NaN on any others."""
    [(key, field)] = table.fields.items()
    dims, fitted = table.feature_dims(key), grid.templates[key]
    shape = [field.sizes[dim] for dim in dims]
    places = xr.Variable(dims, np.arange(math.prod(shape)).reshape(shape))
    numbered = xr.DataArray(places, coords_on(field, dims).coords)
    own = _as_selected(grid, Table({key: numbered}, (), numbered, False, False, False)).fields[key]
    [numbers] = feature_numbers(grid, {key: own}, "The data is not on the model's grid")
    new = {}
    for name in names:
        values = np.full(places.size, np.nan)
        values[own.values] = fitted[name].variable.set_dims(fitted.dims).values.ravel()[numbers]
        new[name] = places.copy(data=values.reshape(places.shape))
    return table.holding({key: field.assign_coords(new)}, lambda rest: rest)


def _headed_like(fitted: xr.DataArray, holder: Labelled) -> Labelled:
    """One table may have as text the numbers that head another."""
    ours, theirs = fitted.indexes["feature"], holder.indexes["feature"]
    if ours.dtype.kind == "O" and as_typed("feature") in holder.coords:
        return holder.assign_coords(feature=holder[as_typed("feature")].values)
    if ours.dtype.kind in "fiu" and theirs.dtype.kind == "O":
        found = ours.get_indexer(pd.to_numeric(theirs.astype(str), errors="coerce"))
        headings = [name if i < 0 else ours[i] for i, name in zip(found, theirs)]
        return holder.assign_coords(feature=pd.Index(headings, tupleize_cols=False))
    return holder


def _warn_of_positions(grid: Grid, fields: dict[Hashable, xr.DataArray]) -> None:
    for name, fitted in grid.templates.items():
        ours, theirs = (
            {d for x in each.coords.values() for d in x.dims} for each in (fitted, fields[name])
        )
        if unlabelled := [dim for dim in fitted.dims if dim in ours - theirs]:
            warn(
                f"The data has no labels along {listing(unlabelled)}, so its features are taken to "
                "be the model's, in the model's order."
            )


def _with_fitted_columns(fitted: xr.DataArray, table: Table) -> Table:
    [dim] = fitted.dims
    ours, theirs = fitted.indexes[dim], table.holder.indexes.get(dim)
    if theirs is None or "O" not in (ours.dtype.kind, theirs.dtype.kind):
        return table
    is_fitted = theirs.isin(ours)
    if is_fitted.all() or not ours.isin(theirs).all():
        return table
    warn(f"Left out the columns {listing(theirs[~is_fitted])}, which the model lacks.")
    return cut(table, {dim: Picked(len(theirs), np.flatnonzero(is_fitted), False)}, {})


def _as_selected(grid: Grid, table: Table) -> Table:
    """Cut larger data to the features that the fit selected."""
    picked, labels, holder = dict[Hashable, Picked](), {}, table.holder
    for dim, old in grid.picked.items():
        fitted = next((x[dim] for x in grid.templates.values() if dim in x.coords), None)
        size = holder.sizes.get(dim)
        if size is None or (size == len(old.positions) and not old.is_dropped):
            continue
        if fitted is None or dim not in holder.indexes:
            picked |= {dim: old} if size == old.size else {}
            continue
        wanted, subject = pd.Index(np.atleast_1d(fitted.values)), "The data lacks fitted features"
        is_same = size == old.size and holder.indexes[dim][old.positions].equals(wanted)
        found = old.positions if is_same else _locate(holder[dim], wanted, dim, subject)
        picked[dim] = Picked(size, np.arange(size)[found], old.is_dropped)
        if is_cyclic(fitted):  # As the model has them.
            values = holder[dim].values.astype(np.result_type(holder[dim], fitted))
            values[found] = wanted
            labels[dim] = xr.Variable(dim, values, holder[dim].attrs)
    return cut(table, picked, labels) if picked else table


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
        if dim == "band" and BAND_NAME in fitted.coords and BAND_NAME in other.coords:
            found[dim] = _locate(fitted[BAND_NAME], other[BAND_NAME].to_index(), BAND_NAME, subject)
        elif dim in fitted.indexes and dim in other.indexes:
            found[dim] = _locate(fitted[dim], other.indexes[dim], dim, subject)
    reordered, places = (
        fitted.isel(found),
        [x.name for x in (*latitudes(fitted), *longitudes(fitted)) if x.ndim],
    )
    for name, coord in reordered.coords.items():
        # Where dims have no labels of their own, as on a curvilinear grid, these are the labels.
        is_place = (name not in coord.dims and name in places) or (
            coord.ndim > 1 and name != CELL_AREA
        )
        is_label = is_place or any(dim not in found for dim in coord.dims)
        is_shared = name in other.coords and set(other[name].dims) == set(coord.dims)
        if (
            is_shared
            and not coord.ndim
            and (what := conflict(name, coord.variable, other[name].variable))
        ):
            raise LayoutError(
                f"{subject}: they differ in {what}. If that is meant, drop the coordinate {name!r}."
            )
        if is_label and is_shared and not same_labels(coord, other[name].transpose(*coord.dims)):
            raise _mismatch(subject, name, "has other values")
    for find in (latitudes, longitudes):  # The two sides may have their own names for them.
        for ours, theirs in zip(find(reordered)[:1], find(other)[:1]):
            is_comparable = (
                ours.name != theirs.name and ours.ndim and {*ours.dims} == {*theirs.dims}
            )
            if is_comparable and ours.name not in other.coords:
                theirs = theirs.transpose(*ours.dims)
                if not same_labels(ours, theirs):
                    raise _mismatch(subject, theirs.name, f"has other values than {ours.name!r}")
    return found


def _locate(coord: xr.DataArray, other: pd.Index, dim: Hashable, subject: str) -> Any:
    """Return where some labels lie in a coordinate."""
    fitted = coord.to_index()
    if fitted.equals(other):
        return slice(None)
    if (
        not isinstance(fitted, pd.MultiIndex)
        and pd.api.types.infer_dtype(fitted) == "string"
        and other.astype(str).isin(fitted).all()
    ):
        other = other.astype(str)  # Format 1 kept labels of other kinds as text.
    if is_cyclic(coord) and other.dtype.kind in "fiu":
        west, east = fitted.min() - 1e-4, fitted.max() + 1e-4
        other = other.where((other >= west) & (other <= east), west + (other - west) % 360)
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
        known = listing(fitted.tolist(), 4)
        raise _mismatch(subject, dim, f"has {strange} on one side only; the other has {known}")
    return index


def same_labels(a: xr.DataArray, b: xr.DataArray) -> bool:
    if is_cyclic(a) and b.dtype.kind in "fiu":
        return same_values(a.values * 1.0, b.values + 360 * np.rint((a.values - b.values) / 360))
    return same_values(a.values, b.values)


def same_values(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind == "f" and b.dtype.kind in "fiu":
        if np.array_equal(a, b):
            return True
        # Allow for float32, but never for a share of a cell: northings are millions of metres.
        steps = np.concatenate([[0], *(abs(np.diff(a, axis=i)).ravel() for i in range(a.ndim))])
        spacing = np.median(steps[steps > 0]) if (steps > 0).any() else np.inf
        slack = min(1e-6 * np.abs(np.nan_to_num(a)).max(initial=0), 0.05 * spacing)
        return np.allclose(a, b, rtol=0, atol=slack, equal_nan=True)
    return pd.Index(a.ravel()).equals(pd.Index(b.ravel()))


def _mismatch(subject: str, name: Hashable, detail: str) -> LayoutError:
    return LayoutError(
        f"{subject}: {name!r} {detail}. Select, rename or regrid so that both have the same "
        "features."
    )
