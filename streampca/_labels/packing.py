"""Lay a grid and its arrays out as one plain Dataset, and read them back.

Users' names are changed where they would collide with ours or upset a store. The layout,
which is JSON, records the real ones.
"""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca._labels.design import Design
from streampca._labels.grid import Grid, template
from streampca._labels.label_json import tagged, untagged
from streampca._labels.table import Picked
from streampca._labels.times import are_boxed_dates, calendar_of, label_values, unboxed

PerFeature = Mapping[
    str, tuple[tuple[str, ...], Any]
]  # Leading dims, and an array for each variable.
Layout = dict[str, Any]
# The pandas type of labels whose nulls are stored as NaN, or where that would round others, as "".
NULLABLE = "nullable_type"


def jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "Mm":
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)  # JSON has no word for it.
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float | None) else str(value)


def storable(variable: xr.Variable) -> xr.Variable:
    """Return a variable with fresh encoding, JSON attributes, and text for odd objects."""
    variable = variable.to_base_variable()
    attrs = jsonable({key: value for key, value in variable.attrs.items() if key != "_FillValue"})
    if getattr(variable.dtype, "kind", "O") in "fiubc" and isinstance(variable.dtype, np.dtype):
        return xr.Variable(variable.dims, variable.data, attrs)
    values = label_values(variable)
    if are_boxed_dates(values):
        first, values = values.flat[0], unboxed(values)
        notes = {
            "time_zone": getattr(first, "tzinfo", None),
            "period": getattr(first, "freqstr", None),
        }
        attrs |= {key: str(value) for key, value in notes.items() if value}
    if calendar_of(values):
        attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar")}
        return xr.Variable(variable.dims, values, attrs)
    kind, is_null = pd.api.types.infer_dtype(values.ravel()), pd.isna(values)
    is_long = False
    if kind in ("integer", "string") and is_null.any():
        largest = max(map(abs, values[~is_null]), default=0) if kind == "integer" else 0
        attrs[NULLABLE] = {"string": "string", "integer": "Int64" if largest < 2**63 else "UInt64"}[
            kind
        ]
        is_long = largest > 2**53
    if kind in ("integer", "floating", "boolean") and not is_long:
        values = np.array((np.where(is_null, np.nan, values) if is_null.any() else values).tolist())
    else:
        texts = ["" if pd.isna(x) is True else str(jsonable(x)) for x in values.ravel()]
        values = np.array(texts, object).reshape(values.shape)
    return xr.Variable(variable.dims, values, attrs)


class _Names:
    def __init__(self, reserved: Iterable[Hashable]) -> None:
        self._taken = {str(name).lower() for name in reserved}
        self._given: dict[Hashable, str] = {}

    def fresh(self, wanted: str) -> str:
        name = re.sub(r"[^\w -]|^__", "_", wanted)[:80] or "_"
        while name.lower() in self._taken:  # Some file systems ignore case.
            name += "_"
        self._taken.add(name.lower())
        return name

    def of(self, name: Hashable) -> str:
        if name not in self._given:
            self._given[name] = self.fresh(str(name))
        return self._given[name]


def pack(
    grid: Grid, design: Design, per_feature: PerFeature, others: xr.Dataset
) -> tuple[xr.Dataset, Layout]:
    names = _Names([*per_feature, *others.variables, *others.dims, "group"])
    variables: dict[str, xr.Variable] = {}
    coords: dict[str, xr.Variable] = {}
    described: dict[str, Any] = {}

    def add_coord(name: Hashable, stored: str, variable: xr.Variable, dims: list[str]) -> None:
        plain = storable(variable)
        coords[stored] = xr.Variable(dims, plain.data, plain.attrs)
        kind = (
            {"O": "cftime", "M": "date", "m": "span"}[plain.dtype.kind]
            if calendar_of(plain.values)
            else None
        )
        described[stored] = {
            "name": jsonable(name),
            "attrs": jsonable(variable.attrs),
            "time": kind,
        }
        values = label_values(variable)
        is_text = pd.api.types.infer_dtype(values.ravel(), skipna=False) in ("string", "empty")
        is_native = values.dtype.kind not in "OS" or kind == "cftime" or is_text
        if not is_native and (plain.dtype.kind not in "fiub" or pd.isna(values).any()):
            described[stored]["labels"] = [tagged(label) for label in values.ravel()]
        elif plain.dtype == bool:
            described[stored]["is_bool"] = True  # netCDF has no such type.

    if design.groups is not None:
        add_coord("group", "group", xr.Variable("group", design.groups), ["group"])
    fields = []
    for number, (name, each) in enumerate(grid.templates.items()):
        stacked = {
            d: list(i.names) for d, i in each.indexes.items() if d in each.dims and i.nlevels > 1
        }
        flat, dims = each.reset_index(list(stacked)), [names.of(dim) for dim in each.dims]
        for key, coord in flat.coords.items():
            add_coord(key, names.of(key), coord.variable, [names.of(dim) for dim in coord.dims])
        arrays = {}
        for key, (leading, values) in per_feature.items():
            arrays[key] = names.fresh(f"{key}_{name}") if grid.is_dataset else key
            variables[arrays[key]] = xr.Variable((*leading, *dims), values[number])
        if "slope" in arrays:
            variables[arrays["slope"]].attrs = {
                "units": design.trend_units(each.attrs.get("units"))
            }
        fields.append(
            {
                "name": name,
                "dims": each.dims,
                "stored_dims": dims,
                "shape": each.shape,
                "order": grid.dim_orders[name],
                "attrs": each.attrs,
                "coords": [names.of(key) for key in flat.coords],
                "stacked": stacked,
                "arrays": arrays,
            }
        )
    layout = {
        "fields": fields,
        "coords": described,
        "sample_dims": grid.sample_dims,
        "is_dataset": grid.is_dataset,
        "is_bare": grid.is_bare,
        "picked": [[d, x.size, _runs(x.positions), x.is_dropped] for d, x in grid.picked.items()],
        "groupby": design.groupby,
        "detrend": design.detrend,
        "calendar": design.calendar,
        "time_unit": design.time_unit,
        "harmonics": design.harmonics,
        "dates": design.dates,
        "covariates": design.covariates,
    }
    return others.assign(variables).assign_coords(coords), jsonable(layout)


def _runs(positions: NDArray[Any]) -> list[tuple[int, int]]:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [(run[0], run[-1] + 1) for run in runs]


def unpack(dataset: xr.Dataset, layout: Layout) -> tuple[Grid, Design, dict[str, list[Any]]]:
    """Undo `pack`, on a Dataset that was opened with no decoding."""

    def coord_values(stored: str) -> Any:
        variable, kind = (
            dataset.variables[stored].to_base_variable(),
            layout["coords"][stored]["time"],
        )
        if (labels := layout["coords"][stored].get("labels")) is not None:
            found = np.fromiter(map(untagged, labels), object, len(labels)).reshape(variable.shape)
            is_zoned = stored != "group" and found.ndim == 1 and getattr(found[0], "tzinfo", None)
            return pd.Index(found.tolist()) if is_zoned else found  # xarray would drop the zone.
        if layout["coords"][stored].get("is_bool"):
            return variable.values.astype(bool)
        if kind == "span":
            variable = xr.coders.CFTimedeltaCoder().decode(variable)
        elif kind:
            variable = xr.coders.CFDatetimeCoder(use_cftime=kind == "cftime" or None).decode(
                variable
            )
        values = variable.values
        return values.astype(object) if values.dtype.kind in "TU" else values

    templates, orders, pieces = {}, {}, dict[str, list[Any]]()
    for field in layout["fields"]:
        dims = dict(zip(field["stored_dims"], field["dims"]))
        coords = {
            layout["coords"][stored]["name"]: xr.Variable(
                [dims[dim] for dim in dataset.variables[stored].dims],
                coord_values(stored),
                layout["coords"][stored]["attrs"],
            )
            for stored in field["coords"]
        }
        each = template(tuple(field["shape"]), tuple(field["dims"]), coords, field["attrs"])
        templates[field["name"]] = each.set_index(field["stacked"])
        orders[field["name"]] = tuple(field["order"])
        for key, stored in field["arrays"].items():
            pieces.setdefault(key, []).append(dataset[stored].data)
    sample_dims = tuple(layout["sample_dims"])
    picked = {
        dim: Picked(size, np.concatenate([np.arange(*run) for run in runs]), is_dropped)
        for dim, size, runs, is_dropped in layout.get("picked", ())
    }
    grid = Grid(templates, orders, sample_dims, layout["is_dataset"], layout["is_bare"], picked)
    groups = coord_values("group") if layout["groupby"] else None
    design = Design(
        layout["groupby"],
        groups,
        layout["detrend"],
        layout["calendar"],
        layout.get("time_unit", layout["calendar"] and "day"),
        layout.get("harmonics", 0),
        layout.get("dates"),
        tuple(layout.get("covariates", ())),
    )
    return grid, design, pieces
