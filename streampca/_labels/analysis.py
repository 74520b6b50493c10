"""What the options say to analyse: which samples and features, with what labels and weights."""

from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError
from streampca._labels import weights
from streampca._labels.design import Design
from streampca._labels.grid import Grid
from streampca._labels.inputs import require_numbers
from streampca._labels.lookup import look_up, on_samples, per_sample
from streampca._labels.selection import Selection
from streampca._labels.table import as_table
from streampca._math.arrays import Floats
from streampca._math.centring import design_regression
from streampca._options import FitOptions


class Analysis:
    """Making one reads labels, and no data. A part may be too short to fit a baseline alone."""

    def __init__(self, data: Any, options: FitOptions, *, is_part: bool = False) -> None:
        self._options, self._whole = options, (whole := as_table(data, options))
        selection, dims = Selection.of(whole, options.select, "select", is_part), whole.sample_dims
        self._features, rows = selection.on(dims, rest=True), selection.on(dims)
        weight = self._sample_weights(options.sample_weights, rows)
        if weight is not None and not weight.all():
            rows = rows.also((weight > 0).squeeze([d for d in dims if weight.sizes[d] == 1]))
        self.has_every_sample = not rows.masks
        self.table = table = self._features.cut(rows.cut(whole))
        self.grid = Grid.of(table)
        groupby = self._labels(options.groupby, rows, "groupby")
        self.design = design = Design.of(table, options, groupby)
        self.samples = design.samples(table.holder, dims, groupby)
        if weight is not None:  # Any zero that is left belongs to an emptied sample.
            self.samples = self.samples._replace(
                weight=rows.take(weight.where(weight > 0, 1)).values
            )
        if (design.harmonics or design.covariates) and not is_part:
            design.refuse_collinear(design_regression(self.samples, table.sample_shape))
        self.weights = self._weights(options.feature_weights)

    def _labels(self, given: Any, rows: Selection, option: str) -> Any:
        """An array may label all the input's samples, or only the selected ones."""
        if given is None or isinstance(given, str) or not rows.masks:
            return given
        whole = self._whole
        labels = on_samples(given, whole.sample_dims, option)
        sizes = {d: n for d, n in labels.sizes.items() if d in rows.positions}
        return labels.isel(
            {d: rows.positions[d] for d in sizes if sizes[d] == whole.holder.sizes[d]}
        )

    def _sample_weights(self, given: Any, rows: Selection) -> xr.Variable | None:
        """Return them for all the input's samples; zero for those that are not read."""
        if given is None:
            return None
        holder, dims = self._whole.holder, self._whole.sample_dims
        given = look_up(given, holder, "sample_weights") if isinstance(given, str) else given
        given = on_samples(given, dims, "sample_weights")
        require_numbers(given.dtype, "sample_weights")
        if rows.masks and all(holder.sizes.get(dim) == n for dim, n in given.sizes.items()):
            given = given.where(xr.DataArray(rows.mask), 0)
        weight = xr.Variable(dims, per_sample(given, holder, dims, "sample_weights").astype(float))
        for index in np.argwhere(weight.values < 0)[:1]:
            where = ", ".join(f"{dim}={holder[dim].values[i]}" for dim, i in zip(dims, index))
            raise LayoutError(
                f"sample_weights must not be negative, and is {weight.values[*index]:.3g} at "
                f"{where}. Clip them at zero, which leaves a sample out."
            )
        if not weight.any():
            raise LayoutError("Every one of sample_weights is zero. Give some sample a weight.")
        return weight

    def _weights(self, given: Any) -> list[Floats] | None:
        """They too may lie on the whole grid, as areas must to be right at the edges."""
        if given is None:
            return None
        if self._features.masks:
            whole = Grid.of(self._whole)
            try:
                found = weights.compact(given, whole, self._whole.holder)
            except LayoutError:
                if isinstance(given, str):
                    raise
            else:
                variables = map(xr.Variable, (x.dims for x in whole.templates.values()), found)
                taken = [np.asarray(self._features.take(each)) for each in variables]
                return weights.checked(taken, self.grid)
        return weights.checked(weights.compact(given, self.grid, self.table.holder), self.grid)
