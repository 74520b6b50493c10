"""A decomposition whose maps are too large for memory. They lie on the data or on a store."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from streampca._errors import PlanError
from streampca._labels.matching import positions
from streampca._labels.metadata import Metadata
from streampca._labels.table import Table
from streampca._locations.location import Location
from streampca._math.arrays import Floats, Ints
from streampca._math.baseline import Baseline
from streampca._math.gap_sums import GapSums
from streampca._math.least_squares import Prior
from streampca._math.model_array import ModelArray
from streampca._math.modes import Modes
from streampca._math.slab import Samples
from streampca._matrix import model_arrays
from streampca._matrix.fields import cut_alike
from streampca._matrix.gappy import Scoring, finished_rows, within_memory
from streampca._matrix.matrix import precision_for
from streampca._matrix.vouching import Watch
from streampca._models.decomposition import Decomposition
from streampca._models.matched import Labels, Usage
from streampca._store.formats import lazy_model_to_dataset
from streampca._store.output import write_result


class LazyDecomposition(Decomposition):
    """Its `Modes` have no features. Each variable has one lazy array of all its maps instead."""

    is_lazy = True

    def __init__(
        self, modes: Modes, metadata: Metadata, held: list[da.Array], watch: Watch | None = None
    ) -> None:
        """`watch` is that of the fit, for as long as the arrays read its data."""
        super().__init__(modes, metadata)
        self._held, self._watch = held, watch

    def maps(self) -> Mapping[str, list[da.Array]]:
        held = self._arrays()
        maps = {key: [each[rows] for each in held] for key, rows in self._stack.rows.items()}
        maps["components"] = [x * factor for x, factor in zip(maps["patterns"], maps["factor"])]
        return maps

    def select(self, positions: Ints) -> Self:
        selected, stack = super().select(positions), self._stack
        selected._held = [x[np.r_[positions, stack.k : stack.height]] for x in self._arrays()]
        return selected

    def signed(self, signs: Floats) -> Self:
        flipped = super().signed(signs)
        rows = np.append(signs, np.ones(self._stack.height - len(signs)))
        flipped._held = [(each.T * rows).T for each in self._arrays()]
        return flipped

    def to_dataset(self) -> xr.Dataset:
        return lazy_model_to_dataset(self.modes, self.metadata, self.maps())

    def save(self, target: Location, overwrite: bool) -> None:
        write_result(self.to_dataset(), target, overwrite, None, "model")

    @property
    def _stack(self) -> ModelArray:
        return ModelArray(
            len(self.numbers), self.metadata.design.n_groups, self.modes.baseline.origin
        )

    def _arrays(self) -> list[da.Array]:
        """It lists the input, so a caller asks once."""
        if self._watch:
            self._watch.check()
        return self._held

    def _project(self, data: Any, usage: Usage) -> tuple[Labels, da.Array]:
        labels, _, _, scores = self._matched_and_scored(data, usage)
        return labels, scores

    def _expand(
        self, scores: da.Array, positions: Ints, sizes: Floats, samples: Samples
    ) -> list[da.Array]:
        spread = np.eye(self._stack.k)[positions] * sizes[:, None]
        scores = scores @ spread.astype(precision_for([scores.dtype], False))
        return [model_arrays.expand(scores, each, samples, self._stack) for each in self._arrays()]

    def _rebuild(self, data: Any, usage: Usage) -> tuple[Table, list[da.Array]]:
        labels, stack, held, scores = self._matched_and_scored(data, usage)
        return labels.table, [
            model_arrays.expand(scores, each, labels.samples, stack) for each in held
        ]

    def _matched_and_scored(
        self, data: Any, usage: Usage
    ) -> tuple[Labels, ModelArray, list[da.Array], da.Array]:
        """Return the data's labels, the model arrays' rows, those in its order, and its scores."""
        if usage.device != "cpu":
            raise PlanError('Components too large for memory are applied with device="cpu" only.')
        grid, options, k = self.metadata.grid, self.metadata.options, self._stack.k
        labels, fitted, held = Labels.of(self.metadata, data, usage), self._arrays(), []
        table, stack = labels.table, self._stack
        for (name, each), own in zip(grid.templates.items(), fitted):
            picked = positions(each, table.fields[name], "The data is not on the model's grid")
            row: Hashable = "mode"
            values = xr.Variable((row, *each.dims), own).isel(picked)
            held.append(values.transpose(row, *table.feature_dims(name)).data)
        if usage.baseline != "model":
            stack, held = _with_baseline(stack, held, labels.baseline)

        fields = cut_alike(table.chunked(), by_rows=False)
        precision = precision_for([x.array.dtype for x in fields], options["precision"] == "double")
        layout, of_sums = GapSums(k, None), precision
        if usage.missing == "least_squares":
            layout, of_sums = within_memory(GapSums.with_triangles(k), fields[0]), "float64"
        sums = model_arrays.project(fields, held, labels.samples, stack, of_sums, layout)
        scoring = Scoring(
            layout, usage.missing, Prior.of(self.modes.variance, self.modes.n_samples)
        )
        return labels, stack, held, finished_rows(sums, scoring.scores, k).astype(precision)


def _with_baseline(
    stack: ModelArray, held: list[da.Array], own: Baseline | None
) -> tuple[ModelArray, list[da.Array]]:
    """Put the data's own baseline, or else zero, in place of the model's."""
    changed, start = [], 0
    for values in held:
        rows = 0 * values[stack.rows["factor"]][None]  # It is NaN where the model has no feature.
        if own is not None:
            part = own.take(slice(start, start + rows.size))
            terms = np.nan_to_num(np.vstack([part.mean, part.slope])).reshape(-1, *rows.shape[1:])
            rows, start = rows + da.from_array(terms, (-1, *rows.chunks[1:])), start + rows.size
        changed.append(da.concatenate([values[: stack.k], rows, values[-2:]]))
    own = own or Baseline.zero(0)
    return ModelArray(stack.k, len(own.mean), own.origin), changed
