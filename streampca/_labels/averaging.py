"""Weighted means over feature dims, such as a belt of latitudes. The model keeps the weights."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.grid import Grid
from streampca._labels.inputs import as_chunked
from streampca._labels.table import Picked, Table
from streampca._math.arrays import Floats
from streampca._matrix.smoothing import weighted_means
from streampca._matrix.vouching import vouched


class Average(NamedTuple):
    dims: tuple[Hashable, ...]
    weights: dict[Hashable, xr.DataArray]  # Of each variable, on those dims and any that they need.
    picked: dict[Hashable, Picked]  # Along those dims.

    @classmethod
    def of(
        cls, table: Table, dims: Sequence[Hashable], given: list[Floats] | None, mask: xr.Variable
    ) -> "Average":
        """The weights broadcast against each variable's features, and the mask has those kept."""
        grid, weights = Grid.of(table), {}
        known = list(dict.fromkeys(dim for each in grid.templates.values() for dim in each.dims))
        if table.is_bare or not set(dims) <= set(known):
            raise LayoutError(
                f"average={listing(dims)} needs the names of feature dims, and the data has "
                f"{listing([] if table.is_bare else known)}."
            )
        for (name, each), values in zip(
            grid.templates.items(), given or [np.ones(())] * len(grid.templates)
        ):
            is_kept = mask.any([dim for dim in mask.dims if dim not in each.dims])
            full = (
                xr.Variable(each.dims, np.broadcast_to(np.nan_to_num(values), each.shape)) * is_kept
            )
            for dim in set(each.dims) - set(dims):
                full = full.isel({dim: 0}) if (full == full.isel({dim: 0})).all() else full
            labels = {d: each[d].variable for d in full.dims if d in each.indexes}
            labels = {
                d: x
                for d, x in labels.items()
                if x.dtype.kind in "fiuU" or isinstance(x.values[0], str)
            }
            weights[name] = xr.DataArray(full, labels)
        return cls(tuple(dims), weights, {d: x for d, x in table.picked.items() if d in dims})

    def means(self, table: Table) -> Table:
        fields = {}
        for name, field in table.fields.items():
            fields[name], dims = field, [dim for dim in field.dims if dim in self.dims]
            if dims:
                axes = field.get_axis_num(dims), field.get_axis_num(table.sample_dims)
                weights = self.weights[name].variable.set_dims(field.dims).values
                values = weighted_means(vouched(as_chunked(field)), axes[0], weights, axes[1])
                coords = field.coords.to_dataset().drop_dims(dims, errors="ignore").coords
                kept = [dim for dim in field.dims if dim not in dims]
                fields[name] = xr.DataArray(values, coords, kept, field.name, field.attrs)
        means = table.holding(fields, lambda rest: rest.drop_dims(self.dims, errors="ignore"))
        return replace(means, picked={d: x for d, x in table.picked.items() if d not in self.dims})

    def weights_of_means(self, grid: Grid) -> list[Floats] | None:
        """A mean weighs as its features did on average. If all weigh the same, they have none."""
        found = [
            each.variable.mean([dim for dim in each.dims if dim in self.dims])
            .set_dims(x.dims)
            .values
            for each, x in zip(self.weights.values(), grid.templates.values())
        ]
        every = np.concatenate([each.ravel() for each in found])
        return None if np.allclose(every, every[0], rtol=1e-12, atol=0) else found

    def to_json(self) -> dict[str, Any]:
        def plain(each: xr.DataArray) -> dict[str, Any]:
            labels = {
                d: [d, x.values.tolist(), {k: str(v) for k, v in x.attrs.items() if k == "units"}]
                for d, x in each.coords.items()
            }
            return {"data": each.values.tolist(), "coords": labels, "dims": list(each.dims)}

        return {
            "dims": list(self.dims),
            "weights": [[name, plain(each)] for name, each in self.weights.items()],
            "picked": [[d, x.size, x.positions.tolist()] for d, x in self.picked.items()],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Average":
        weights = {
            name: xr.DataArray(x["data"], {d: tuple(c) for d, c in x["coords"].items()}, x["dims"])
            for name, x in stored["weights"]
        }
        picked = {dim: Picked(size, np.array(kept), False) for dim, size, kept in stored["picked"]}
        return cls(tuple(stored["dims"]), weights, picked)
