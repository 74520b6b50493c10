"""Decide which variables are data, and which of their dims index samples."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import xarray as xr

from streampca._errors import LayoutError, PlanError, listing, suggestion, warn
from streampca._labels import provenance, undecoded
from streampca._labels.geography import is_place, latitudes, longitudes
from streampca._labels.inputs import Labelled, as_chunked, as_labelled, require_numbers
from streampca._math.arrays import Ints
from streampca._matrix.fields import Field
from streampca._matrix.graph import layers
from streampca._matrix.limits import require_shape
from streampca._matrix.selecting import read_directly
from streampca._matrix.source import Source
from streampca._matrix.vouching import vouched
from streampca._options import FitOptions

Dims = tuple[Hashable, ...]
# Attributes by which CF points from a variable to others that only describe it.
_DESCRIBING = ("bounds", "climatology", "grid_mapping", "cell_measures", "ancillary_variables")


class Picked(NamedTuple):
    """What a selection kept of a dim."""

    size: int  # Before it.
    positions: Ints
    is_dropped: bool


@dataclass(frozen=True)
class Table:
    """Variables that share their samples."""

    fields: dict[Hashable, xr.DataArray]
    sample_dims: Dims
    holder: Labelled  # Where coordinates, labels and weights are looked up.
    is_dataset: bool
    is_bare: bool
    is_lazy: bool
    picked: Mapping[Hashable, Picked] = dataclasses.field(default_factory=dict)
    warnings: Sequence[str] = ()  # All that was said of the data on its way here.

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return tuple(self.holder.sizes[dim] for dim in self.sample_dims)

    def require_counted(self) -> None:
        if math.isnan(math.prod(self.sample_shape)):
            raise PlanError("The number of samples is unknown. Call compute_chunk_sizes() first.")

    def holding(
        self, fields: dict[Hashable, xr.DataArray], change: Callable[[xr.Dataset], xr.Dataset]
    ) -> "Table":
        """Return the table of new fields. `change` is applied to a Dataset's other variables."""
        for name, each in fields.items():
            each.encoding = self.fields[name].encoding | each.encoding
        holder: Labelled = next(iter(fields.values()))
        if isinstance(self.holder, xr.Dataset):
            names = [name for name in self.fields if name in self.holder.data_vars]
            holder = change(self.holder.drop_vars(names))
            holder = holder.assign({name: fields[name].variable for name in names})
        return replace(self, fields=fields, holder=holder)

    def with_fields(self, fields: dict[Hashable, xr.DataArray]) -> "Table":
        is_same = all(fields[name] is field for name, field in self.fields.items())
        return self if is_same else self.holding(fields, lambda others: others)

    def feature_dims(self, name: Hashable) -> Dims:
        return tuple(dim for dim in self.fields[name].dims if dim not in self.sample_dims)

    def chunked(self) -> list[Field]:
        return [
            Field(
                read_directly(vouched(as_chunked(field))),
                field.get_axis_num(self.sample_dims),
                field.get_axis_num(self.feature_dims(name)),
            )
            for name, field in self.fields.items()
        ]

    @property
    def source(self) -> str | None:
        found = (item.encoding.get("source") for item in (self.holder, *self.fields.values()))
        return next((str(source) for source in found if source), None)


def coords_on(holder: Labelled, dims: Iterable[Hashable]) -> xr.Dataset:
    """Return the coordinates that vary along these dims only."""
    coords, kept = holder.coords.to_dataset(), set(dims)
    return coords.drop_vars([name for name, c in coords.coords.items() if not set(c.dims) <= kept])


def as_table(data: Any, options: FitOptions) -> Table:
    holder, is_bare, is_lazy = as_labelled(data)
    warnings = list(holder.encoding.get("notes", ()))
    if isinstance(data, list | tuple) and is_bare and holder.ndim > 2:  # type: ignore[operator]
        warnings += _check_list(len(data), options)
    if isinstance(holder, xr.Dataset):
        holder = with_places(holder)
        fields = _data_variables(holder, options)
    else:
        fields = {holder.name: holder}
    dims = tuple(dict.fromkeys(dim for field in fields.values() for dim in field.dims))
    sample_dims = _sample_dims(dims, options, is_bare)
    if is_bare:
        names = _numbered("sample", sample_dims)
        names |= _numbered("feature", [dim for dim in dims if dim not in sample_dims])
        holder = holder.rename(names)
        assert isinstance(holder, xr.DataArray)
        fields, sample_dims = {None: holder}, tuple(names[dim] for dim in sample_dims)
    if fixed := _fixed_coords(holder, sample_dims):
        holder = holder.assign_coords(fixed)
        fields = {
            name: holder if isinstance(holder, xr.DataArray) else holder[name] for name in fields
        }
    varying = _with_samples(fields, sample_dims)
    if static := [name for name in fields if name not in varying]:
        warnings.append(
            f"Left out {listing(static)}, which do not vary along {listing(sample_dims)}."
        )
    table = Table(varying, sample_dims, holder, isinstance(holder, xr.Dataset), is_bare, is_lazy)
    check_fields(table)
    for warning in warnings:
        warn(warning)
    table = replace(table, warnings=[*_warnings_at_opening(varying.values()), *warnings])
    return table.with_fields({name: undecoded.masked(x) for name, x in varying.items()})


def with_places(dataset: xr.Dataset) -> xr.Dataset:
    """Latitudes and longitudes on some of the dims of other variables are their coordinates."""
    dims = [set(each.dims) for each in dataset.data_vars.values()]
    places = [
        name
        for name, each in dataset.data_vars.items()
        if is_place(name, each.attrs) and any(set(each.dims) < other for other in dims)
    ]
    return (
        dataset.assign_coords({name: dataset[name].variable.compute() for name in places})
        if places
        else dataset
    )


def _warnings_at_opening(fields: Iterable[xr.DataArray]) -> list[str]:
    """That still holds after arithmetic, when only the graph shows it."""
    warnings: list[str] = []
    for field in fields:
        warnings += field.encoding.get(provenance.WARNINGS, ())
        if field.chunks is not None:
            origins = (layer.origin for layer in layers(as_chunked(field)).values())
            warnings += [
                warning for x in origins if isinstance(x, Source) for warning in x.warnings
            ]
    return list(dict.fromkeys(warnings))


def _check_list(length: int, options: FitOptions) -> list[str]:
    advice = "If they are batches of samples, pass iter(batches)."
    if options.sample_dims is None and options.feature_dims is None:
        raise LayoutError(
            f"The data is a list of {length:,} arrays. {advice} If each is one sample, "
            "give sample_dims=0."
        )
    if options.sample_dims == (0,):
        return [f"Took the list's {length:,} arrays for as many samples. {advice}"]
    return []


def _fixed_coords(holder: Labelled, sample_dims: Dims) -> dict[Hashable, xr.Variable]:
    """Some models, such as WRF, repeat their latitudes and longitudes for every sample."""
    fixed: dict[Hashable, xr.Variable] = {}
    for coord in (*latitudes(holder), *longitudes(holder)):
        along = [dim for dim in coord.dims if dim in sample_dims]
        if 0 < len(along) < coord.ndim and coord.size:
            first = coord.variable.isel(dict.fromkeys(along, 0))
            fixed |= {coord.name: first} if (coord.variable == first).all() else {}
    return fixed


def check_fields(table: Table) -> None:
    for name, field in table.fields.items():
        subject = "The data" if name is None else repr(name)
        require_numbers(field.dtype, subject)
        if "mode" in field.dims or "mode" in field.coords:
            raise LayoutError(
                f"{subject} has a dim or coordinate named 'mode', which the results need. "
                "Rename it, as with data.rename(mode='old_mode')."
            )
        for dim in table.feature_dims(name):
            if math.isnan(field.sizes[dim]):
                raise LayoutError(
                    f"The length of the feature dim {dim!r} is unknown. "
                    "Call compute_chunk_sizes() on the array first."
                )
            if field.sizes[dim] == 0:
                raise LayoutError(
                    f"{subject} has no features: {dim!r} is empty. Check the selection."
                )
    n_features = sum(
        math.prod(field.sizes[dim] for dim in table.feature_dims(name))
        for name, field in table.fields.items()
    )
    require_shape(math.prod(table.sample_shape), n_features)


def describing_names(attributes: Iterable[dict[Any, Any]]) -> set[str]:
    """Return the names of bounds, grid mappings and the like, from variables' attributes."""
    text = " ".join(str(attrs.get(key, "")) for attrs in attributes for key in _DESCRIBING)
    return {word.rstrip(":") for word in text.split() if word not in ("area:", "volume:")}


def is_bounds(name: Hashable, dims: Sequence[Hashable], shape: Sequence[int]) -> bool:
    """Whether a variable looks like cell bounds, though no attribute points to it."""
    words = set(str(name).lower().split("_"))
    return len(dims) > 0 and shape[-1] in (2, 4) and bool(words & {"bnds", "bounds"})


def _data_variables(dataset: xr.Dataset, options: FitOptions) -> dict[Hashable, xr.DataArray]:
    skipped: set[Any] = describing_names(v.attrs | v.encoding for v in dataset.variables.values())
    for given in (options.feature_weights, *options.label_names):
        if isinstance(given, str):
            skipped |= {given, given.partition(".")[0]}
    arrays = (options.groupby, options.sample_weights)
    skipped |= {given.name for given in arrays if isinstance(given, xr.DataArray)}
    fields = {
        name: field
        for name, field in dataset.data_vars.items()
        if name not in skipped and field.ndim and not is_bounds(name, field.dims, field.shape)
    }
    if not fields:
        raise LayoutError(
            f"The Dataset has no data variable; it holds {listing(dataset.variables)}. "
            "Pass the variable to analyse, as in dataset['name']."
        )
    return fields


def _sample_dims(dims: Dims, options: FitOptions, is_bare: bool) -> Dims:
    given = options.feature_dims if options.sample_dims is None else options.sample_dims
    if given is None:
        if not 1 <= len(dims) <= 2:
            example = "0" if is_bare or not dims else repr("time" if "time" in dims else dims[0])
            if "band" in dims and "time" not in dims:
                raise LayoutError(
                    f"The data has {len(dims)} dims ({listing(dims)}), so say which index the "
                    "features. For the components of an image, that is feature_dims='band'."
                )
            if dims and "time" not in dims:  # Such as a cube of spectra.
                last = len(dims) - 1 if is_bare else repr(dims[-1])
                example += f", or the features, as in feature_dims={last}"
            raise LayoutError(
                f"The data has {len(dims)} dims ({listing(dims)}), so say which index the "
                f"samples, as in sample_dims={example}."
            )
        return dims[:1]
    named = [_find_dim(dim, dims, is_bare) for dim in given]
    if len(set(named)) < len(named):
        raise LayoutError(f"A dim is named twice in {listing(given)}. Name each once.")
    if options.sample_dims is None:
        named = [dim for dim in dims if dim not in named]
    if not named:
        raise LayoutError(f"No dim is left to index samples. Choose some of {listing(dims)}.")
    return tuple(named)


def _find_dim(given: Any, dims: Dims, is_bare: bool) -> Hashable:
    if given in dims:
        return given
    if str(given).removeprefix("-").isdecimal() and -len(dims) <= int(given) < len(dims):
        return dims[int(given)]
    if is_bare:
        raise LayoutError(
            f"The array has no axis {given!r}. Give numbers from 0 to {len(dims) - 1}."
        )
    raise LayoutError(
        f"The data has no dim {given!r}. Its dims are {listing(dims)}.{suggestion(given, dims)}"
    )


def _numbered(role: str, dims: Sequence[Hashable]) -> dict[Hashable, Hashable]:
    return {dim: role if len(dims) == 1 else f"{role}_{i}" for i, dim in enumerate(dims)}


def _with_samples(
    fields: dict[Hashable, xr.DataArray], sample_dims: Dims
) -> dict[Hashable, xr.DataArray]:
    static = [name for name, field in fields.items() if not set(sample_dims) & set(field.dims)]
    for name, field in fields.items():
        lacking = [dim for dim in sample_dims if dim not in field.dims]
        if lacking and name not in static:
            raise LayoutError(
                f"{name!r} lacks the sample dim {listing(lacking)}. Leave the variable out, or "
                "broadcast it."
            )
    return {name: field for name, field in fields.items() if name not in static}
