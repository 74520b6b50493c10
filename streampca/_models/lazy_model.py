"""A model whose maps are too large for memory. They are Dask arrays, on the data or on a store."""

from collections.abc import Hashable
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from streampca._errors import PlanError
from streampca._labels.matching import positions
from streampca._labels.metadata import Metadata
from streampca._locations.locate import StorageOptions, StoreLike, locate
from streampca._math.arrays import Floats
from streampca._math.baseline import Baseline
from streampca._math.gap_sums import GapSums
from streampca._math.least_squares import Prior
from streampca._math.modes import Modes
from streampca._math.stack import Stack
from streampca._matrix import stacks
from streampca._matrix.fields import cut_alike
from streampca._matrix.gappy import Scoring, finished_rows, within_memory
from streampca._matrix.matrix import precision_for
from streampca._matrix.vouching import Watch
from streampca._models.applying import is_whitened
from streampca._models.matched import Labels, Usage
from streampca._models.model import Labelled, PCAModel
from streampca._store.formats import lazy_model_to_dataset
from streampca._store.output import write_result

Stacks = dict[Hashable, da.Array]  # By variable.


class LazyModel(PCAModel):
    """Its `Modes` have no features. Each variable has a lazy stack instead."""

    def __init__(
        self, modes: Modes, metadata: Metadata, held: list[da.Array], watch: Watch | None = None
    ) -> None:
        """`watch` is that of the fit, for as long as the stacks read its data."""
        super().__init__(modes, metadata)
        self._stack = Stack(len(modes.variance), metadata.design.n_groups, modes.baseline.origin)
        self._held, self._watch = dict(zip(metadata.grid.templates, held)), watch

    def _stacks(self) -> Stacks:
        """It lists the input, so a caller asks once."""
        if self._watch:
            self._watch.check()
        return self._held

    @property
    def components(self) -> Labelled:
        return self._wrap(self._components(self._stacks()), "components")

    @property
    def patterns(self) -> Labelled:
        return self._wrap(self._rows(self._stacks(), "patterns"), "patterns", has_units=True)

    @property
    def mean(self) -> Labelled:
        groups, means = self._metadata.group_coord(), self._rows(self._stacks(), "mean")
        means = means if groups else [each[0] for each in means]
        return self._metadata.grid.wrap_fields(means, "mean", groups, has_units=True)

    def covariance_maps(self) -> Labelled:
        return self._wrap(self._lazy_covariances(self._stacks()), "covariance", has_units=True)

    def correlation_maps(self) -> Labelled:
        held = self._stacks()
        pairs = zip(self._lazy_covariances(held), self._rows(held, "feature_variance"))
        maps = [(c / da.where(v == 0, np.inf, np.sqrt(v))).clip(-1, 1) for c, v in pairs]
        return self._wrap(maps, "correlation")

    def inverse_transform(self, scores: Any, *, groupby: Any = None) -> Labelled:
        applier = self._applier
        scores, sizes = applier.as_scores(scores)[0], np.sqrt(self._modes.variance)
        spread = np.diag(sizes if is_whitened(scores, self._metadata) else np.ones_like(sizes))
        spread = spread[applier.mode_positions(scores)].astype(precision_for([scores.dtype], False))
        values = da.asarray(scores.data) @ spread
        samples = self._metadata.design.samples(scores, scores.dims[:-1], groupby)
        arrays = [stacks.expand(values, x, samples, self._stack) for x in self._stacks().values()]
        return applier.as_fitted(arrays, scores)

    def truncate(self, k: int) -> "LazyModel":
        modes = super().truncate(k)._modes
        kept = np.r_[:k, self._stack.k : self._stack.height]
        held = [each[kept] for each in self._stacks().values()]
        return LazyModel(modes, self._metadata, held, self._watch)

    def to_dataset(self) -> xr.Dataset:
        held = self._stacks()
        maps = {key: self._rows(held, key) for key in self._stack.rows}
        maps["components"] = self._components(held)
        return lazy_model_to_dataset(self._modes, self._metadata, maps)

    def save(
        self, store: StoreLike, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        write_result(self.to_dataset(), locate(store, storage_options), overwrite, None, "model")

    def _signed(self, signs: Floats) -> Self:
        flipped = super()._signed(signs)
        rows = np.append(signs, np.ones(self._stack.height - len(signs)))
        flipped._held = {name: (each.T * rows).T for name, each in self._stacks().items()}
        return flipped

    def _transform(self, data: Any, whiten: bool | None, usage: Usage) -> xr.DataArray:
        labels, _, _, scores = self._project(data, usage)
        return self._applier.labelled_scores(scores, labels, whiten)

    def _reconstruct(self, data: Any, usage: Usage) -> Labelled:
        labels, stack, held, scores = self._project(data, usage)
        arrays = [stacks.expand(scores, values, labels.samples, stack) for values in held]
        return self._applier.as_given(arrays, labels.table)

    def _project(self, data: Any, usage: Usage) -> tuple[Labels, Stack, list[da.Array], da.Array]:
        """Return the data's labels, the stacks in its order with their rows, and its scores."""
        if usage.device != "cpu":
            raise PlanError('Components too large for memory are applied with device="cpu" only.')
        grid, options, k = self._metadata.grid, self._metadata.options, self._stack.k
        labels, fitted, held = Labels.of(self._metadata, data, usage), self._stacks(), []
        table, stack = labels.table, self._stack
        for name, each in grid.templates.items():
            picked = positions(each, table.fields[name], "The data is not on the model's grid")
            row: Hashable = "mode"
            values = xr.Variable((row, *each.dims), fitted[name]).isel(picked)
            held.append(values.transpose(row, *table.feature_dims(name)).data)
        if usage.baseline != "model":
            stack, held = _with_baseline(stack, held, labels.baseline)

        fields = cut_alike(table.chunked(), by_rows=False)
        precision = precision_for([x.array.dtype for x in fields], options["precision"] == "double")
        layout, of_sums = GapSums(k, None), precision
        if usage.missing == "least_squares":
            layout, of_sums = within_memory(GapSums.with_triangles(k), fields[0]), "float64"
        sums = stacks.project(fields, held, labels.samples, stack, of_sums, layout)
        scoring = Scoring(layout, usage.missing, Prior.of(self._modes.variance, self.n_samples))
        return labels, stack, held, finished_rows(sums, scoring.scores, k).astype(precision)

    def _rows(self, held: Stacks, key: str) -> list[da.Array]:
        return [each[self._stack.rows[key]] for each in held.values()]

    def _components(self, held: Stacks) -> list[da.Array]:
        pairs = zip(self._rows(held, "patterns"), self._rows(held, "factor"))
        return [patterns * factor for patterns, factor in pairs]

    def _lazy_covariances(self, held: Stacks) -> list[da.Array]:
        deviation = np.sqrt(self._modes.variance)
        return [(each.T * deviation).T for each in self._rows(held, "patterns")]

    def _wrap(self, maps: list[da.Array], name: str, has_units: bool = False) -> Labelled:
        leading = {"mode": np.array(self._numbers)}
        return self._metadata.grid.wrap_fields(maps, name, leading, has_units=has_units)


def _with_baseline(
    stack: Stack, held: list[da.Array], own: Baseline | None
) -> tuple[Stack, list[da.Array]]:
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
    return Stack(stack.k, len(own.mean), own.origin), changed
