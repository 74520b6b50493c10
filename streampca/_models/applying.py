"""Carry labelled data to scores and back, lazily."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, MissingDataError, listing
from streampca._labels import provenance
from streampca._labels.design import Design
from streampca._labels.grid import without_stale
from streampca._labels.inputs import Labelled, as_chunked, as_labelled, fields_of, require_numbers
from streampca._labels.matching import feature_numbers, table_on
from streampca._labels.metadata import Metadata
from streampca._labels.table import Table, coords_on
from streampca._math import filling
from streampca._math.arrays import Array, Floats, Ints, divide, namespace, to_host
from streampca._math.modes import Modes
from streampca._math.slab import Samples
from streampca._math.steps import MarkPresent, RemoveBaseline
from streampca._matrix.fields import cut_alike
from streampca._matrix.matrix import Matrix, precision_for
from streampca._matrix.projection import expand
from streampca._matrix.source import grown_chunks
from streampca._matrix.vouching import vouched
from streampca._options import FitOptions
from streampca._run import scheduler
from streampca._run.scheduler import warn_driver

_CHUNK_VALUES = 8 << 20  # In one chunk of a reconstruction from scores.
_WATCHED_MODES = 10
_FAR = 20  # Deviations. At most 1 in 400 of the fitted samples can lie further out.


class _Input(NamedTuple):
    """New data, matched to the model."""

    table: Table
    matrix: Matrix
    features: list[Ints]  # On each field's own grid, the model's number for each feature.


class Applier:
    """`matrix`, of shape (n, k), takes anomalies to scores. The modes' patterns take them back."""

    def __init__(self, modes: Modes, matrix: Floats, metadata: Metadata) -> None:
        self._modes, self._matrix, self._metadata = modes, matrix, metadata

    def transform(self, data: Any, whiten: bool | None, groupby: Any, device: str) -> xr.DataArray:
        given = self._match(data, groupby, device)
        return self.labelled_scores(self._scores(given), given.table, given.matrix.samples, whiten)

    def of_fitted(self, table: Table, samples: Samples, design: Design) -> da.Array:
        """Return the scores of the fit's own table. Some of its groups may have had no values."""
        if samples.group is not None and (groups := self._metadata.design.groups) is not None:
            numbers = pd.Index(groups).get_indexer(pd.Index(design.groups)).clip(0)
            samples = samples._replace(group=numbers[samples.group])
        features = [each.values for each in self._metadata.grid.numbers().values()]
        return self._scores(_Input(table, self._by_rows(table, samples, False), features))

    def labelled_scores(
        self, values: da.Array, table: Table, samples: Samples, whiten: bool | None
    ) -> xr.DataArray:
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
        coords = coords.assign_coords(
            self._metadata.design.label_coords(table.holder, table.sample_dims, samples)
        )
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

    def diagnostics(self, data: Any, groupby: Any, device: str) -> xr.Dataset:
        """The residual is a difference of squares, so float64 is used throughout."""
        given, missing = self._match(data, groupby, device), self._metadata.options["missing"]
        x, modes = given.matrix.in_float64(), self._modes.take(_numbers(given))
        k, anomalies = len(modes.variance), x.map(RemoveBaseline(modes.baseline, False))
        operand = np.c_[filling.operand(modes), np.nan_to_num(modes.factor)]
        product = partial(filling.squares_and_equations, is_complete=missing != "iterate")
        width = 2 + (filling.width(k) if missing == "iterate" else k + 1)
        sums = anomalies.project(operand, product, width)
        finish = partial(filling.diagnostics, variance=modes.variance, missing=missing)
        both = sums.map_blocks(
            finish, chunks=(*sums.chunks[:-1], (2,)), meta=np.empty((0,) * sums.ndim)
        )
        table = given.table
        variables = {
            name: (table.sample_dims, both[..., i]) for i, name in enumerate(["spe", "t2"])
        }
        coords = coords_on(table.holder, table.sample_dims).drop_encoding().coords
        return finished(xr.Dataset(variables, coords), table.is_lazy, table.source)

    def reconstruct(self, data: Any, groupby: Any, device: str) -> Labelled:
        given = self._match(data, groupby, device)
        x, scores, baseline = given.matrix, self._scores(given), self._modes.baseline
        patterns = self._modes.patterns.astype(x.precision)
        arrays = [
            expand(scores, each.chunks(each.feature_axes), features, x.samples, baseline, patterns)
            for each, features in zip(x.fields, given.features)
        ]
        return self.as_given(arrays, given.table)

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

    def _match(self, data: Any, groupby: Any, device: str) -> _Input:
        metadata, to_gpu = self._metadata, FitOptions(device=device).device == "gpu"
        table = table_on(metadata, data)
        features = feature_numbers(
            metadata.grid, table.fields, "The data is not on the model's grid"
        )
        samples = metadata.design.samples(table.holder, table.sample_dims, groupby)
        if to_gpu:
            scheduler.check_workers(needs_gpu=True)
        return _Input(table, self._by_rows(table, samples, to_gpu), features)

    def _by_rows(self, table: Table, samples: Samples, to_gpu: bool) -> Matrix:
        fields = cut_alike(table.chunked(), by_rows=True)
        is_double = self._metadata.options["precision"] == "double"
        return Matrix(fields, samples, is_double=is_double, to_gpu=to_gpu)

    def _scores(self, given: _Input) -> da.Array:
        x, fills = given.matrix, self._metadata.options["missing"] == "fill_mean"
        numbers = _numbers(given)
        if self._metadata.options["missing"] == "iterate":
            return _by_least_squares(x, self._modes.take(numbers))
        baseline = self._modes.baseline.take(numbers)
        variance = self._modes.feature_variance[numbers]
        scores = x.map(RemoveBaseline.of(baseline, variance, fills)).project(self._matrix[numbers])
        if not fills:
            return scores
        n_values = x.map(MarkPresent()).project(baseline.seen[:, None].astype(float))
        return da.where(n_values > 0, scores, np.nan)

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


def _numbers(given: _Input) -> Ints:
    """Return the model's number for each column."""
    numbers = np.concatenate([each.ravel() for each in given.features])
    return numbers[given.matrix.grid.column_positions()]


def _by_least_squares(x: Matrix, modes: Modes) -> da.Array:
    k, anomalies = len(modes.variance), x.in_float64().map(RemoveBaseline(modes.baseline, False))
    equations = anomalies.project(
        filling.operand(modes), filling.normal_equations, filling.width(k)
    )
    solve = partial(filling.solved, k=k, ridge=filling.RIDGE_OF_SCORES)
    meta = np.empty((0,) * equations.ndim)
    return equations.map_blocks(solve, chunks=(*equations.chunks[:-1], (k,)), meta=meta).astype(
        x.precision
    )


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
            "that it is of the same kind: in the same units, and not anomalies for values."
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
                'the model was fitted on. Fill those gaps, or fit with missing="iterate".'
            )
    if source:
        result.encoding["source"] = source  # So that `write` never replaces it.
    return result
