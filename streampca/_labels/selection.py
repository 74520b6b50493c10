"""Cut a table to the samples and features that conditions pick, without reading it."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.conditions import NothingSelected, eastward, in_degrees, is_arc, meets
from streampca._labels.geography import is_angle_in_radians
from streampca._labels.inputs import as_chunked
from streampca._labels.lookup import look_up
from streampca._labels.table import Picked, Table
from streampca._math.arrays import Ints
from streampca._matrix.selecting import selected


@dataclass(frozen=True)
class Selection:
    """Each mask lies on some dims. One on several keeps their bounds, and empties the rest."""

    masks: tuple[xr.Variable, ...] = ()
    dropped: frozenset[Hashable] = frozenset()  # Feature dims at which one label was named.
    labels: Mapping[Hashable, xr.Variable] = field(default_factory=dict)  # New longitudes.

    @classmethod
    def of(
        cls, table: Table, conditions: Mapping[str, Any] | None, option: str, is_part: bool = False
    ) -> "Selection":
        """A part of the samples need not hold every label that is listed for them."""
        holder, samples = table.holder, set(table.sample_dims)
        masks, dropped, labels = [], set(), dict[Hashable, xr.Variable]()
        for name, condition in (conditions or {}).items():
            is_position = name in holder.dims and name not in holder.coords
            coord = holder[name] if is_position else look_up(name, holder, option)
            is_converted = is_angle_in_radians(holder, coord)
            if is_converted:
                coord = in_degrees(coord, condition, f"{option} {name}")
            if set(coord.dims) & samples and set(coord.dims) - samples:
                raise LayoutError(
                    f"{option} needs {name!r} to describe either samples or features, and it "
                    f"varies along {listing(coord.dims)}. Mask the data with where instead."
                )
            of_date = coord.name != name
            may_lack = of_date or (is_part and set(coord.dims) <= samples)
            masks.append(
                meets(coord, condition, f"{option} {name}", wraps=of_date, may_lack=may_lack)
            )
            if is_arc(coord, condition) and not is_converted:
                labels[name] = xr.Variable(coord.dims, eastward(coord, condition), coord.attrs)
            is_one = not isinstance(condition, slice | list) and masks[-1].sum() == 1
            if is_one and name in holder.indexes and coord.dims == (name,) and name not in samples:
                dropped.add(name)
        selection = cls(tuple(x for x in masks if x.ndim), frozenset(dropped), labels)
        for dim in (dim for dim, kept in selection.positions.items() if len(kept) == 0):
            nothing = NothingSelected(
                f"Nothing along {dim!r} meets all of {option} {listing(conditions or ())} at once."
            )
            nothing.dims = (dim,)
            raise nothing
        return selection

    @cached_property
    def positions(self) -> dict[Hashable, Ints]:
        """What is kept along each dim that is cut."""
        found = {}
        for mask in self._joined:
            for dim in mask.dims:
                found[dim] = np.flatnonzero(mask.any([d for d in mask.dims if d != dim]))
        for name, longitude in self.labels.items():
            if longitude.dims == (name,):
                kept = longitude.values[found[name]]
                if not (
                    np.diff(kept) < 0
                ).all():  # Across the seam, and any repeated end, in order.
                    found[name] = found[name][np.unique(kept, return_index=True)[1]]
        return found

    def on(self, dims: Iterable[Hashable], *, rest: bool = False) -> "Selection":
        """Return the conditions on these dims, or on the rest."""

        def is_kept(variable: xr.Variable) -> bool:
            return set(variable.dims).isdisjoint(dims) == rest

        labels = {name: each for name, each in self.labels.items() if is_kept(each)}
        return Selection(
            tuple(filter(is_kept, self.masks)), self.dropped if rest else frozenset(), labels
        )

    def also(self, mask: xr.Variable) -> "Selection":
        return replace(self, masks=(*self.masks, mask))

    def thinned(self, table: Table, count: int) -> "Selection":
        """Keep some of the selected features, evenly spread, if they lie along one dim."""
        dims = table.feature_dims(next(iter(table.fields)))
        if len(dims) != 1:
            return self
        mask = np.zeros(table.holder.sizes[dims[0]], bool)
        kept = self.positions.get(dims[0], np.arange(len(mask)))
        mask[kept[np.linspace(0, len(kept) - 1, min(count, len(kept))).astype(int)]] = True
        return self.also(xr.Variable(dims, mask))

    def union(self, other: "Selection") -> "Selection":
        mask = self.mask | other.mask
        return Selection((mask,) if mask.ndim else ())

    @property
    def mask(self) -> xr.Variable:
        return reduce(xr.Variable.__and__, self.masks, xr.Variable((), True))

    def take(self, variable: xr.Variable) -> xr.Variable:
        """Dims of length one stand for the whole, and stay so."""
        kept = {d: x for d, x in self.positions.items() if variable.sizes.get(d, 1) > 1}
        return variable.isel(kept).squeeze([dim for dim in variable.dims if dim in self.dropped])

    def cut(self, table: Table) -> Table:
        if not self.masks:
            return table
        masks = [mask.isel({d: self.positions[d] for d in mask.dims}) for mask in self._joined]
        picked = {
            dim: Picked(table.holder.sizes[dim], kept, dim in self.dropped)
            for dim, kept in self.positions.items()
        }
        return cut(table, picked, self.labels, [mask for mask in masks if not mask.all()])

    @cached_property
    def _joined(self) -> list[xr.Variable]:
        """Masks that share no dim stay apart, as their product could be huge."""
        joined: list[xr.Variable] = []
        for mask in self.masks:
            met = [x for x in joined if set(x.dims) & set(mask.dims)]
            joined = [x for x in joined if not set(x.dims) & set(mask.dims)]
            joined.append(reduce(xr.Variable.__and__, met, mask))
        return joined


def cut(
    table: Table,
    picked: Mapping[Hashable, Picked],
    labels: Mapping[Hashable, xr.Variable],
    masks: Iterable[xr.Variable] = (),
) -> Table:
    """`labels` replace coordinates before the cut; `masks` empty what is left after it."""
    indexers = {dim: x.positions[0] if x.is_dropped else x.positions for dim, x in picked.items()}

    def rest_of(holder: xr.Dataset) -> xr.Dataset:
        new = {name: each for name, each in labels.items() if name in holder.coords}
        return holder.assign_coords(new).isel(indexers, missing_dims="ignore")

    fields = {}
    for name, old in table.fields.items():
        dims = tuple(dim for dim in old.dims if np.ndim(indexers.get(dim, [])))
        own = (x.squeeze(set(x.dims) - set(dims)) for x in masks if set(x.dims) <= set(old.dims))
        kept = [x.set_dims(dims).values for x in own]
        values = selected(as_chunked(old), [indexers.get(dim) for dim in old.dims], kept)
        coords = rest_of(old.coords.to_dataset()).coords
        fields[name] = xr.DataArray(values, coords, dims, old.name, old.attrs)
    of_features = {dim: x for dim, x in picked.items() if dim not in table.sample_dims}
    return replace(table.holding(fields, rest_of), picked={**table.picked, **of_features})
