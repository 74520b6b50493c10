"""What every result is made of: a baseline, weights that give scores, and patterns that undo them.

The public classes are views of one of these, or of one for each field.
"""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import PlanError
from streampca._labels.design import Design
from streampca._labels.inputs import Labelled, as_chunked, is_stream
from streampca._labels.metadata import Metadata
from streampca._labels.table import Table
from streampca._locations.location import Location
from streampca._math.arrays import Array, Floats, Ints, divide
from streampca._math.modes import Modes
from streampca._math.slab import Samples
from streampca._matrix.gappy import finished_rows
from streampca._matrix.matrix import precision_for
from streampca._matrix.projection import expand, with_gaps_from
from streampca._matrix.source import grown_chunks
from streampca._matrix.vouching import vouched
from streampca._models import labelling
from streampca._models.batches import joined_scores
from streampca._models.matched import Labels, Matched, Usage, by_rows, plain_missing
from streampca._models.scoring import anomalies, gappy_scores
from streampca._store.bundle import save_bundle
from streampca._store.formats import maps_of, model_to_dataset

_CHUNK_VALUES = 8 << 20  # In one chunk of a reconstruction from scores.


class Decomposition:
    """It never changes. Its maps are NumPy arrays, and those of its one subclass are Dask's."""

    is_lazy = False

    def __init__(self, modes: Modes, metadata: Metadata) -> None:
        self.modes, self.metadata = _frozen(modes), metadata

    @property
    def numbers(self) -> Ints:
        return np.arange(1, len(self.modes.variance) + 1)

    def per_mode(self, values: Floats, name: str) -> xr.DataArray:
        return xr.DataArray(values.copy(), {"mode": self.numbers}, "mode", name)

    def components(self) -> Labelled:
        return self.labelled(self.maps()["components"], "components")

    def patterns(self) -> Labelled:
        return self.labelled(self.maps()["patterns"], "patterns", has_units=True)

    def mean(self) -> Labelled:
        groups = self.metadata.group_coord()
        means = [(each if groups else each[0]).copy() for each in self.maps()["mean"]]
        return self.metadata.grid.wrap_fields(means, "mean", groups, has_units=True)

    def covariance_maps(self) -> Labelled:
        return self.labelled(self._covariances(self.maps()), "covariance", has_units=True)

    def correlation_maps(self) -> Labelled:
        maps = self.maps()
        pairs = zip(self._covariances(maps), maps["feature_variance"])
        correlations = [divide(each, np.sqrt(variance)).clip(-1, 1) for each, variance in pairs]
        return self.labelled(correlations, "correlation")

    def labelled(self, arrays: list[Array], name: str, has_units: bool = False) -> Labelled:
        """Label each variable's (mode, *features) array."""
        copies, leading = [each.copy() for each in arrays], {"mode": self.numbers}
        return self.metadata.grid.wrap_fields(copies, name, leading, has_units=has_units)

    def transform(self, data: Any, usage: Usage, whiten: bool | None = None) -> xr.DataArray:
        if is_stream(data):
            if usage.baseline == "own" or usage.groupby is not None:
                raise PlanError(
                    'Batches take neither baseline="own" nor groupby, which are of all the samples '
                    "at once. Let each batch carry its labels."
                )
            if self.metadata.options["resample"] or self.metadata.options["band"]:
                raise PlanError("resample and band need the whole series, not batches of it.")
            return joined_scores(data, partial(self.transform, usage=usage, whiten=whiten))
        labels, scores = self._project(data, usage)
        return labelling.labelled_scores(scores, labels, self.modes.variance, self.metadata, whiten)

    def inverse_transform(self, given: Any, groupby: Any) -> Labelled:
        scores, is_lazy = labelling.as_scores(given, self.metadata.grid)
        positions = labelling.mode_positions(scores, len(self.numbers))
        samples = self.metadata.design.samples(scores, scores.dims[:-1], groupby)
        sizes = np.ones(len(positions))
        if labelling.is_whitened(scores, self.metadata):
            sizes = np.sqrt(self.modes.variance[positions])
        arrays = self._expand(vouched(as_chunked(scores)), positions, sizes, samples)
        data = labelling.as_fitted(arrays, scores, self.metadata.grid)
        return labelling.finished(data, is_lazy or self.is_lazy, scores.encoding.get("source"))

    def reconstruct(self, data: Any, usage: Usage) -> Labelled:
        """Return what the modes explain; or the data with its gaps filled, if fills were tested."""
        table, arrays = self._rebuild(data, usage)
        return labelling.as_given(arrays, table, self.metadata.grid)

    def scores_of_fitted(self, table: Table, samples: Samples, design: Design) -> da.Array:
        """Return the scores of the fit's own table, with any gaps filled as the fit filled them.

        Some of its groups may have had no values.
        """
        metadata = self.metadata
        if samples.group is not None and (groups := metadata.design.groups) is not None:
            numbers = pd.Index(groups).get_indexer(pd.Index(design.groups)).clip(0)
            samples = samples._replace(group=numbers[samples.group])
        features = [each.values for each in metadata.grid.numbers().values()]
        labels = Labels(table, metadata.design, samples, None)
        given = Matched(labels, by_rows(labels, metadata), features, self.modes.baseline)
        return self._scores(given, plain_missing(metadata))

    def with_modes(self, modes: Modes) -> Self:
        changed = copy(self)
        changed.modes = _frozen(modes)
        return changed

    def with_metadata(self, **changes: Any) -> Self:
        changed = copy(self)
        changed.metadata = replace(self.metadata, **changes)
        return changed

    def require_in_memory(self, purpose: str, way_out: str) -> None:
        if self.is_lazy:
            raise PlanError(
                f"{purpose} needs the components in memory, and these are too large for memory. "
                f"{way_out}"
            )

    # The rest depends on where the maps are held.

    def maps(self) -> Mapping[str, list[Array]]:
        """Return each kind of map, as an array of shape (..., *features) for each variable."""
        return maps_of(self.modes, self.metadata.grid)

    def select(self, positions: Ints) -> Self:
        return self.with_modes(self.modes.select(positions))

    def signed(self, signs: Floats) -> Self:
        return self.with_modes(self.modes.signed(signs))

    def to_dataset(self) -> xr.Dataset:
        return model_to_dataset(self.modes, self.metadata).copy(deep=True)

    def save(self, target: Location, overwrite: bool) -> None:
        save_bundle(self.to_dataset(), target, overwrite)

    def _project(self, data: Any, usage: Usage) -> tuple[Labels, da.Array]:
        given = Matched.of(self.modes, self.metadata, data, usage)
        return given.labels, self._scores(given, usage.missing)

    def _expand(
        self, scores: da.Array, positions: Ints, sizes: Floats, samples: Samples
    ) -> list[da.Array]:
        """Return each variable, from the scores of some modes, which stand for `sizes` each."""
        patterns = self.modes.patterns[positions] * sizes[:, None]
        patterns = patterns.astype(precision_for([scores.dtype], False))
        height = max(_CHUNK_VALUES // self.metadata.grid.size, 16)
        is_counted = np.isfinite(scores.size)
        if is_counted and math.prod(scores.chunksize[:-1]) > height:
            chunks = grown_chunks(scores.shape[:-1], (1,) * (scores.ndim - 1), height)
            scores = scores.rechunk((*chunks, -1))
        width = _CHUNK_VALUES / max(math.prod(scores.chunksize[:-1]) if is_counted else 1, 1)
        arrays = []
        for numbers in self.metadata.grid.numbers().values():
            chunks = grown_chunks(numbers.shape, (1,) * numbers.ndim, width)
            arrays.append(
                expand(scores, chunks, numbers.values, samples, self.modes.baseline, patterns)
            )
        return arrays

    def _rebuild(self, data: Any, usage: Usage) -> tuple[Table, list[da.Array]]:
        given = Matched.of(self.modes, self.metadata, data, usage)
        x, modes, filling = given.matrix, self.modes, self.modes.filling
        if filling is None:
            scores = self._scores(given, usage.missing)
        else:
            modes = modes.for_filling()
            scores = gappy_scores(given, modes, usage.missing, filling.noise)
        patterns, arrays = modes.patterns.astype(x.precision), []
        for field, features in zip(x.fields, given.features):
            chunks = field.chunks(field.feature_axes)
            rebuilt = expand(scores, chunks, features, x.samples, given.baseline, patterns)
            arrays.append(rebuilt if filling is None else with_gaps_from(field, rebuilt))
        return given.labels.table, arrays

    def _scores(self, given: Matched, missing: str) -> da.Array:
        if missing == "nan":
            return anomalies(given, self.modes).project(self.modes.to_scores()[given.numbers])
        # Least squares needs orthonormal components.
        scores = gappy_scores(given, self.modes.principal(), missing)
        if self.modes.rotation is None:
            return scores
        mixing = self.modes.from_principal_scores().astype(scores.dtype)
        return finished_rows(scores, partial(_mixed, mixing=mixing), len(mixing))

    def _covariances(self, maps: Mapping[str, list[Array]]) -> list[Array]:
        """Of each score, at unit variance, with the anomalies."""
        each = [(patterns.T * np.sqrt(self.modes.variance)).T for patterns in maps["patterns"]]
        if (rotation := self.modes.rotation) is None:
            return each
        return [np.tensordot(rotation.correlations, x, 1) for x in each]


def _frozen(modes: Modes) -> Modes:
    for array in (*modes, *modes.baseline):
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
    return modes


def _mixed(scores: Floats, mixing: Floats) -> Floats:
    return scores @ mixing
