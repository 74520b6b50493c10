"""Put labels on scores and on reconstructions, and read them off the scores that users give."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from streampca._errors import LayoutError, MissingDataError, listing
from streampca._labels import provenance
from streampca._labels.grid import Grid, without_stale
from streampca._labels.inputs import Labelled, as_labelled, fields_of, require_numbers
from streampca._labels.metadata import Metadata
from streampca._labels.stored_scores import last_as_modes, on_dims, with_modes
from streampca._labels.table import Table, coords_on
from streampca._math.arrays import Array, Floats, Ints, divide, namespace, to_host
from streampca._models.matched import Labels
from streampca._run.scheduler import warn_driver

_WATCHED_MODES = 10
_FAR = 20  # Deviations. At most 1 in 400 of the fitted samples can lie further out.


def labelled_scores(
    values: da.Array, labels: Labels, variance: Floats, metadata: Metadata, whiten: bool | None
) -> xr.DataArray:
    table, design, samples, _ = labels
    whiten = metadata.whitens if whiten is None else whiten
    leading = variance[:_WATCHED_MODES]
    deviation = np.sqrt(leading[leading > 1e-6 * leading[0]])
    # As an argument, Dask would make the list a layer of the graph, like an unknown input.
    noticed = partial(_noticed, deviation=deviation.tolist())
    values = values.map_blocks(noticed, meta=da.utils.meta_from_array(values))
    if whiten:
        scale = divide(1, np.sqrt(variance)).astype(values.dtype)
        values = values * np.asarray(scale, like=da.utils.meta_from_array(values))
    coords = coords_on(table.holder, table.sample_dims)
    coords = coords.assign_coords(design.label_coords(table.holder, table.sample_dims, samples))
    coords = coords.assign_coords(mode=np.arange(1, values.shape[-1] + 1))
    if whiten or metadata.whitens:
        coords = coords.assign_coords(whitened=whiten)
    dims = (*table.sample_dims, "mode")
    scores = xr.DataArray(values, coords.drop_encoding().coords, dims, name="scores")
    scores.attrs = _score_attrs(table, metadata, whiten)
    scores = finished(scores, table.is_lazy, table.source)
    if cells := next(iter(table.fields.values())).encoding.get(provenance.CELLS):
        scores.encoding[provenance.CELLS] = cells
    return scores


def as_fitted(arrays: Sequence[da.Array], scores: xr.DataArray, grid: Grid) -> Labelled:
    """Label (*samples, *features) arrays like the fitted data, at the scores' samples."""
    dims, fields = scores.dims[:-1], {}
    coords = coords_on(scores, dims).drop_vars("whitened", errors="ignore").coords
    for (name, each), data in zip(grid.templates.items(), arrays):
        field = xr.DataArray(data, each.coords, (*dims, *each.dims), name, each.attrs)
        field = field.assign_coords(coords).copy(deep=True, data=data)
        fitted = [dim for dim in grid.dim_orders[name] if dim in field.dims]
        fields[name] = field.transpose(..., *fitted)
    return grid.gather(fields)


def as_given(arrays: Sequence[da.Array], table: Table, grid: Grid) -> Labelled:
    """Label (*samples, *features) arrays like the fields of a table."""
    fields = {}
    for (name, field), data in zip(table.fields.items(), arrays):
        dims = (*table.sample_dims, *table.feature_dims(name))
        rebuilt = xr.DataArray(data, field.coords, dims, field.name, without_stale(field.attrs))
        fields[name] = rebuilt.transpose(*field.dims).drop_encoding()
    return finished(grid.gather(fields), table.is_lazy, table.source)


def as_scores(given: Any, grid: Grid) -> tuple[xr.DataArray, bool]:
    """Return scores with `mode` last, and whether they are lazy."""
    scores, is_bare, is_lazy = as_labelled(given)
    if isinstance(scores, xr.Dataset):
        if "scores" not in scores.data_vars:
            raise LayoutError(f"The Dataset has no 'scores', only {listing(scores.data_vars)}.")
        scores = scores["scores"]
    if not is_bare and scores.ndim:
        scores = on_dims(last_as_modes(with_modes(scores)), grid.sample_dims)
        is_bare = scores.dims[0] == "dim_0" and "dim_0" not in grid.sample_dims
    require_numbers(scores.dtype, "The scores array")
    if is_bare and scores.ndim:
        dims = grid.sample_dims
        if len(dims) != scores.ndim - 1:
            dims = tuple(f"sample_{i}" for i in range(scores.ndim - 1))
        scores = scores.rename(dict(zip(scores.dims, (*dims, "mode"))))
    elif "mode" not in scores.dims and "mode" in scores.coords:
        scores = scores.expand_dims("mode")
    if "mode" not in scores.dims:
        raise LayoutError(
            f"Scores need a dim named 'mode', and these have {listing(scores.dims)}. To go "
            "from data to data, use reconstruct."
        )
    return scores.transpose(..., "mode"), is_lazy


def mode_positions(scores: xr.DataArray, k: int) -> Ints:
    numbers = scores["mode"].values + ("mode" not in scores.coords)
    if not np.isin(numbers, np.arange(1, k + 1)).all() or len(set(numbers)) < len(numbers):
        raise LayoutError(
            f"The scores have modes {listing(numbers.tolist())}, and the model has 1 to {k}. "
            "Select those, once each."
        )
    return numbers.astype(np.int64) - 1


def _score_attrs(table: Table, metadata: Metadata, whiten: bool) -> dict[str, Any]:
    options, fields = metadata.options, table.fields.values()
    attrs: dict[str, Any] = {"long_name": "principal component scores"}
    units = {str(each.attrs.get("units", "")) for each in metadata.grid.templates.values()}
    # Before models remembered their input, areas were in m².
    unitless = (None, "coslat", "area" if "input" in metadata.diagnostics else None)
    if whiten or options["standardize"]:
        attrs["units"] = "1"
    elif len(units) == 1 and units != {""} and options["feature_weights"] in unitless:
        [attrs["units"]] = units
    for field in fields:
        mapping = (field.attrs | field.encoding).get("grid_mapping")
        if mapping in field.coords:
            attrs["grid_mapping"] = mapping
    return attrs


def is_whitened(scores: xr.DataArray, metadata: Metadata) -> bool:
    """Scores that do not say, as from an npy file, are as their model gives them."""
    return bool(scores["whitened"].all()) if "whitened" in scores.coords else metadata.whitens


def _noticed(scores: Array, deviation: list[float]) -> Array:
    """Say if a block's first samples lie far from all that the model has seen."""
    some = to_host(scores.reshape(-1, scores.shape[-1])[:64, : len(deviation)])
    some = some[~np.isnan(some).any(axis=1)]
    if some.size and (np.median(abs(some), axis=0) > _FAR * np.array(deviation)).any():
        warn_driver(
            f"Some of this data lies over {_FAR} standard deviations from the fitted data. Check "
            "that it is of the same kind: in the same units, and not anomalies for values. "
            'For data with other means, a PCA takes baseline="own", and for anomalies "none".'
        )
    return scores


def finished(result: Any, is_lazy: bool, source: str | None) -> Any:
    """Data that was in memory gives results in memory."""
    if not is_lazy:
        result = result.compute()
        fields = [field.data for field in fields_of(result).values() if field.size]
        if fields and all(namespace(x).isnan(x).all() for x in fields):
            raise MissingDataError(
                "Every value of the result is NaN: each sample is empty, or lacks a feature that "
                "the model was fitted on. Fill those gaps, or apply a PCA with "
                'missing="least_squares".'
            )
    if source:
        result.encoding["source"] = source  # So that `write` never replaces it.
    return result
