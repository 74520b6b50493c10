"""Carry labelled data to scores and back, lazily."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, MissingDataError, listing
from streampca._labels import provenance
from streampca._labels.design import Design
from streampca._labels.grid import without_stale
from streampca._labels.inputs import Labelled, as_chunked, as_labelled, fields_of, require_numbers
from streampca._labels.metadata import Metadata
from streampca._labels.table import Table, coords_on
from streampca._math.arrays import Array, Floats, Ints, divide, namespace, to_host
from streampca._math.modes import Modes
from streampca._math.slab import Samples
from streampca._matrix.gappy import finished_rows
from streampca._matrix.matrix import precision_for
from streampca._matrix.projection import expand, with_gaps_from
from streampca._matrix.source import grown_chunks
from streampca._matrix.vouching import vouched
from streampca._models.matched import Labels, Matched, Usage, by_rows, plain_missing
from streampca._models.scoring import anomalies, gappy_scores
from streampca._run.scheduler import warn_driver

_CHUNK_VALUES = 8 << 20  # In one chunk of a reconstruction from scores.
_WATCHED_MODES = 10
_FAR = 20  # Deviations. At most 1 in 400 of the fitted samples can lie further out.


class Applier:
    """`matrix`, of shape (n, k), takes anomalies to scores. The modes' patterns take them back.

    Least squares needs orthonormal components, so rotated modes give their `unrotated` too.
    """

    def __init__(
        self, modes: Modes, matrix: Floats, metadata: Metadata, unrotated: Modes | None = None
    ) -> None:
        self._modes, self._matrix, self._metadata = modes, matrix, metadata
        self._unrotated = unrotated

    def transform(self, data: Any, whiten: bool | None, usage: Usage) -> xr.DataArray:
        given = Matched.of(self._modes, self._metadata, data, usage)
        return self.labelled_scores(self._scores(given, usage.missing), given.labels, whiten)

    def of_fitted(self, table: Table, samples: Samples, design: Design) -> da.Array:
        """Return the scores of the fit's own table, with any gaps filled as the fit filled them.

        Some of its groups may have had no values.
        """
        metadata = self._metadata
        if samples.group is not None and (groups := metadata.design.groups) is not None:
            numbers = pd.Index(groups).get_indexer(pd.Index(design.groups)).clip(0)
            samples = samples._replace(group=numbers[samples.group])
        features = [each.values for each in metadata.grid.numbers().values()]
        labels = Labels(table, metadata.design, samples, None)
        given = Matched(labels, by_rows(labels, metadata), features, self._modes.baseline)
        return self._scores(given, plain_missing(metadata))

    def labelled_scores(
        self, values: da.Array, labels: Labels, whiten: bool | None
    ) -> xr.DataArray:
        table, design, samples, _ = labels
        whiten = self._metadata.whitens if whiten is None else whiten
        variance = self._modes.variance[:_WATCHED_MODES]
        deviation = np.sqrt(variance[variance > 1e-6 * variance[0]])
        # As an argument, Dask would make the list a layer of the graph, like an unknown input.
        noticed = partial(_noticed, deviation=deviation.tolist())
        values = values.map_blocks(noticed, meta=da.utils.meta_from_array(values))
        if whiten:
            scale = divide(1, np.sqrt(self._modes.variance)).astype(values.dtype)
            values = values * np.asarray(scale, like=da.utils.meta_from_array(values))
        coords = coords_on(table.holder, table.sample_dims)
        coords = coords.assign_coords(design.label_coords(table.holder, table.sample_dims, samples))
        coords = coords.assign_coords(mode=np.arange(1, values.shape[-1] + 1))
        if whiten or self._metadata.whitens:
            coords = coords.assign_coords(whitened=whiten)
        dims = (*table.sample_dims, "mode")
        scores = xr.DataArray(values, coords.drop_encoding().coords, dims, name="scores")
        scores.attrs = self._score_attrs(table, whiten)
        scores = finished(scores, table.is_lazy, table.source)
        if cells := next(iter(table.fields.values())).encoding.get(provenance.CELLS):
            scores.encoding[provenance.CELLS] = cells
        return scores

    def reconstruct(self, data: Any, usage: Usage) -> Labelled:
        """Return what the modes explain; or the data with its gaps filled, if they were tested."""
        given = Matched.of(self._modes, self._metadata, data, usage)
        x, modes = given.matrix, self._modes
        if modes.filling is None:
            scores = self._scores(given, usage.missing)
        else:
            noise, modes = modes.filling.noise, modes.for_filling()
            scores = gappy_scores(given, modes, usage.missing, noise)
        patterns, arrays = modes.patterns.astype(x.precision), []
        for field, features in zip(x.fields, given.features):
            chunks = field.chunks(field.feature_axes)
            rebuilt = expand(scores, chunks, features, x.samples, given.baseline, patterns)
            arrays.append(
                rebuilt if self._modes.filling is None else with_gaps_from(field, rebuilt)
            )
        return self.as_given(arrays, given.labels.table)

    def inverse_transform(self, scores: Any, groupby: Any) -> Labelled:
        scores, is_lazy = self.as_scores(scores)
        modes = self.mode_positions(scores)
        sample_dims = scores.dims[:-1]
        samples = self._metadata.design.samples(scores, sample_dims, groupby)
        patterns = self._modes.patterns[modes]
        if is_whitened(scores, self._metadata):
            patterns = patterns * np.sqrt(self._modes.variance[modes, None])
        patterns = patterns.astype(precision_for([scores.dtype], False))
        values = self._in_chunks(vouched(as_chunked(scores)))
        rows = math.prod(values.chunksize[:-1]) if np.isfinite(values.size) else 1

        def rebuilt(numbers: Ints) -> da.Array:
            chunks = grown_chunks(numbers.shape, (1,) * numbers.ndim, _CHUNK_VALUES / max(rows, 1))
            return expand(values, chunks, numbers, samples, self._modes.baseline, patterns)

        fields = [rebuilt(each.values) for each in self._metadata.grid.numbers().values()]
        return finished(self.as_fitted(fields, scores), is_lazy, scores.encoding.get("source"))

    def as_fitted(self, arrays: Sequence[da.Array], scores: xr.DataArray) -> Labelled:
        """Label (*samples, *features) arrays like the fitted data, at the scores' samples."""
        grid, dims, fields = self._metadata.grid, scores.dims[:-1], {}
        coords = coords_on(scores, dims).drop_vars("whitened", errors="ignore").coords
        for (name, each), data in zip(grid.templates.items(), arrays):
            field = xr.DataArray(data, each.coords, (*dims, *each.dims), name, each.attrs)
            field = field.assign_coords(coords).copy(deep=True, data=data)
            fitted = [dim for dim in grid.dim_orders[name] if dim in field.dims]
            fields[name] = field.transpose(..., *fitted)
        return grid.gather(fields)

    def as_given(self, arrays: Sequence[da.Array], table: Table) -> Labelled:
        """Label (*samples, *features) arrays like the fields of a table."""
        fields = {}
        for (name, field), data in zip(table.fields.items(), arrays):
            dims = (*table.sample_dims, *table.feature_dims(name))
            rebuilt = xr.DataArray(data, field.coords, dims, field.name, without_stale(field.attrs))
            fields[name] = rebuilt.transpose(*field.dims).drop_encoding()
        return finished(self._metadata.grid.gather(fields), table.is_lazy, table.source)

    def _scores(self, given: Matched, missing: str) -> da.Array:
        if missing == "nan":
            return anomalies(given, self._modes).project(self._matrix[given.numbers])
        if self._unrotated is None:
            return gappy_scores(given, self._modes, missing)
        scores = gappy_scores(given, self._unrotated, missing)
        mixing = (np.nan_to_num(self._unrotated.patterns) @ self._matrix).astype(scores.dtype)
        return finished_rows(scores, partial(_mixed, mixing=mixing), len(mixing))

    def _score_attrs(self, table: Table, whiten: bool) -> dict[str, Any]:
        options, fields = self._metadata.options, table.fields.values()
        attrs: dict[str, Any] = {"long_name": "principal component scores"}
        units = {
            str(each.attrs.get("units", "")) for each in self._metadata.grid.templates.values()
        }
        # Before models remembered their input, areas were in m².
        unitless = (None, "coslat", "area" if "input" in self._metadata.findings else None)
        if whiten or options["standardize"]:
            attrs["units"] = "1"
        elif len(units) == 1 and units != {""} and options["feature_weights"] in unitless:
            [attrs["units"]] = units
        for field in fields:
            mapping = (field.attrs | field.encoding).get("grid_mapping")
            if mapping in field.coords:
                attrs["grid_mapping"] = mapping
        return attrs

    def as_scores(self, given: Any) -> tuple[xr.DataArray, bool]:
        scores, is_bare, is_lazy = as_labelled(given)
        if isinstance(scores, xr.Dataset):
            if "scores" not in scores.data_vars:
                raise LayoutError(f"The Dataset has no 'scores', only {listing(scores.data_vars)}.")
            scores = scores["scores"]
        require_numbers(scores.dtype, "The scores array")
        if is_bare and scores.ndim:
            dims = self._metadata.grid.sample_dims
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

    def mode_positions(self, scores: xr.DataArray) -> Ints:
        k = len(self._modes.variance)
        numbers = scores["mode"].values + ("mode" not in scores.coords)
        if not np.isin(numbers, np.arange(1, k + 1)).all() or len(set(numbers)) < len(numbers):
            raise LayoutError(
                f"The scores have modes {listing(numbers.tolist())}, and the model has 1 to {k}. "
                "Select those, once each."
            )
        return numbers.astype(np.int64) - 1

    def _in_chunks(self, scores: da.Array) -> da.Array:
        """Cut scores so that no chunk of their reconstruction is large."""
        rows = max(_CHUNK_VALUES // self._metadata.grid.size, 16)
        if not np.isfinite(scores.size) or math.prod(scores.chunksize[:-1]) <= rows:
            return scores
        return scores.rechunk(
            (*grown_chunks(scores.shape[:-1], (1,) * (scores.ndim - 1), rows), -1)
        )


def _mixed(scores: Floats, mixing: Floats) -> Floats:
    return scores @ mixing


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
