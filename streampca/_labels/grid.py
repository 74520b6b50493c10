"""The features of a fit, with their labels: a flat vector on one side, xarray on the other."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import LayoutError, listing
from streampca._labels import doubts
from streampca._labels.inputs import Labelled
from streampca._labels.table import Dims, Picked, Table, coords_on
from streampca._math.arrays import Floats, Ints, divide

# These describe how values were stored, or their range, and are false of any result.
_STALE = {"_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "coordinates"}
_STALE |= {"valid_min", "valid_max", "valid_range", "actual_range"}


def template(
    shape: tuple[int, ...], dims: Dims, coords: Any, attrs: Mapping[Any, Any]
) -> xr.DataArray:
    """Return an array that has labels and takes no memory."""
    return xr.DataArray(np.broadcast_to(0.0, shape), coords, dims, attrs=without_stale(attrs))


def without_stale(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in attrs.items() if key not in _STALE}


@dataclass(frozen=True)
class Grid:
    """Features are numbered variable after variable, each ravelled in C order."""

    templates: dict[Hashable, xr.DataArray]
    dim_orders: dict[Hashable, Dims]  # All the dims of each variable, as fitted.
    sample_dims: Dims
    is_dataset: bool
    is_bare: bool
    picked: Mapping[Hashable, Picked]

    @classmethod
    def of(cls, table: Table) -> "Grid":
        templates = {}
        for name, field in table.fields.items():
            dims = table.feature_dims(name)
            coords = coords_on(field, dims).compute().copy(deep=True)
            for coord in coords.variables.values():  # xarray may have moved this to the encoding.
                coord.attrs |= {key: x for key, x in coord.encoding.items() if key == "bounds"}
                coord.attrs.pop(doubts.KEY, None)
            attrs = field.attrs | {k: x for k, x in field.encoding.items() if k == "cell_measures"}
            shape = tuple(field.sizes[dim] for dim in dims)
            templates[name] = template(shape, dims, coords.drop_encoding().coords, attrs)
        orders = {name: field.dims for name, field in table.fields.items()}
        return cls(
            templates, orders, table.sample_dims, table.is_dataset, table.is_bare, table.picked
        )

    @property
    def size(self) -> int:
        return sum(each.size for each in self.templates.values())

    def spans(self) -> Iterator[tuple[Hashable, xr.DataArray, slice]]:
        start = 0
        for name, each in self.templates.items():
            yield name, each, slice(start, start + each.size)
            start += each.size

    def numbers(self) -> dict[Hashable, xr.Variable]:
        """Return the number of each feature, on its variable's dims."""
        return {
            name: xr.Variable(each.dims, np.arange(span.start, span.stop).reshape(each.shape))
            for name, each, span in self.spans()
        }

    def field_numbers(self, dims: Dims | None = None) -> Ints:
        """Each variable is a field; or one for each label of any of these dims that it has."""
        known = {dim: None for each in self.templates.values() for dim in each.dims}
        if stray := [dim for dim in dims or () if dim not in known]:
            raise LayoutError(
                f"field_dims has {listing(stray)}; the feature dims are {listing(known)}."
            )
        numbers, count = [], 0
        for each in self.templates.values():
            shape = [size if dim in (dims or ()) else 1 for dim, size in each.sizes.items()]
            own = count + np.arange(math.prod(shape)).reshape(shape)
            numbers.append(np.broadcast_to(own, each.shape).ravel())
            count += own.size
        return np.concatenate(numbers)

    def shares(self, components: Floats) -> Floats:
        """Return each variable's share of each mode."""
        each = [np.nansum(components[:, span] ** 2, axis=1) for _, _, span in self.spans()]
        return divide(each, np.sum(each, axis=0)).T

    def canonical_order(self) -> Ints:
        """Return the features in an order that no transposing of the input changes."""
        numbers = self.numbers()
        ordered = (numbers[name] for name in sorted(numbers, key=str))
        return np.concatenate(
            [x.transpose(*sorted(x.dims, key=str)).values.ravel() for x in ordered]
        )

    def wrap(
        self,
        values: NDArray[Any],
        name: str,
        leading: Mapping[str, Any] | None = None,
        *,
        has_units: bool = False,
    ) -> Labelled:
        """Label (..., n) values. `leading` holds the coordinate of each other dim."""
        return self.wrap_fields(self.shaped(values), name, leading, has_units=has_units)

    def shaped(self, values: NDArray[Any]) -> list[Any]:
        """Split (..., n) values into (..., *features) for each variable."""
        return [
            values[..., span].reshape((*values.shape[:-1], *x.shape)) for _, x, span in self.spans()
        ]

    def wrap_fields(
        self, arrays: list[Any], name: str, leading: Mapping[str, Any] | None, *, has_units: bool
    ) -> Labelled:
        leading, fields = leading or {}, {}
        for (variable, each), shaped in zip(self.templates.items(), arrays):
            kept = ("units", "grid_mapping") if has_units else ("grid_mapping",)
            attrs = {key: each.attrs[key] for key in kept if key in each.attrs}
            field = xr.DataArray(shaped, each.coords.copy(), (*leading, *each.dims), name, attrs)
            fields[variable] = field.assign_coords(leading).copy(deep=True, data=shaped)
        return self.gather(fields)

    def gather(self, fields: Mapping[Hashable, xr.DataArray]) -> Labelled:
        return xr.Dataset(fields) if self.is_dataset else next(iter(fields.values()))

    def describe(self, feature: int) -> str:
        """Name one feature in the user's own labels."""
        name, each, span = next(found for found in self.spans() if feature < found[2].stop)
        index = np.unravel_index(feature - span.start, each.shape)
        where = ", ".join(
            f"{dim}={_short(each[dim].values[i])}" for dim, i in zip(each.dims, index)
        )
        if name is None:
            return where or "the only feature"
        return f"{name!r} at {where}" if where else repr(name)


def _short(label: Any) -> str:
    if isinstance(label, float | np.floating):
        return f"{label:.6g}"
    return repr(str(label)) if isinstance(label, str) else str(label)
