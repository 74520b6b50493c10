"""Plots, chosen by what the features and the samples are."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import require
from streampca._labels.geography import latitudes
from streampca._labels.times import calendar_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # Users' labels are never markup.
_BLUE, _RED, _NO_DATA = "#2166ac", "#b2182b", "#d9d9d9"
_MOST_BARS, _MOST_POINTS, _MOST_PIXELS, _MOST_SCREE = 24, 20_000, 1000, 40


def scree(ratio: xr.DataArray, errors: xr.DataArray) -> "Figure":
    figure, [axes] = _panels(1, 1, (7, 3.4))
    ratio, errors = ratio[:_MOST_SCREE] * 100, errors[:_MOST_SCREE] * 100
    for is_separated, face, label in (
        (True, _BLUE, "separated"),
        (False, "white", "not separated"),
    ):
        shown = errors["separated"].values == is_separated
        if shown.any():
            x, y, error = ratio["mode"].values[shown], ratio.values[shown], errors.values[shown]
            axes.errorbar(x, y, error, fmt="o", color=_BLUE, mfc=face, capsize=3, label=label)
    axes.set(
        xlabel="mode", ylabel="share of variance (%)", ylim=(0, None), xlim=(0.5, len(ratio) + 0.5)
    )
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.legend(title="North's rule", frameon=False)
    return figure


def modes(maps: xr.DataArray | xr.Dataset, ratio: xr.DataArray) -> "Figure":
    fields: dict[Any, xr.DataArray] = (
        dict(maps.data_vars) if isinstance(maps, xr.Dataset) else {None: maps}
    )
    columns = len(fields) if 1 < len(fields) <= 4 else min(len(ratio) * len(fields), 2)
    figure, panels = _panels(len(ratio) * len(fields), columns, (min(5.2, 13 / columns), 3.3))
    pairs = [(mode, name) for mode in range(len(ratio)) for name in fields]
    for axes, (mode, name) in zip(panels, pairs):
        title = f"mode {mode + 1} ({float(ratio[mode]):.1%})"
        field = fields[name].isel(mode=mode, drop=True).squeeze(drop=False)
        _draw_features(axes, field, title if name is None else f"{name}, {title}")
    return figure


def scores(values: xr.DataArray) -> "Figure":
    values = values.squeeze([d for d in values.dims if d != "mode" and values.sizes[d] == 1])
    values = values if values.ndim > 1 else values.expand_dims("sample")
    dims = [dim for dim in values.dims if dim != "mode"]
    along = next((c for c in values.coords.values() if c.ndim == 1 and calendar_of(c.values)), None)
    if (
        along is None
        and len(dims) == 1
        and dims[0] in values.coords
        and values[dims[0]].dtype.kind in "fiu"
    ):
        along = values[dims[0]]
    if along is not None:
        return _series(values, along)
    if len(dims) == 1:
        return _scatter(_thinned(values, {dims[0]: _MOST_POINTS}).transpose("mode", ...))
    figure, panels = _panels(values.sizes["mode"], min(values.sizes["mode"], 2), (5.2, 3.8))
    values = _thinned(values, dict.fromkeys(dims, _MOST_PIXELS))
    for axes, mode in zip(panels, values["mode"].values):
        _draw_features(axes, values.sel(mode=mode, drop=True), f"mode {mode}")
    return figure


def _panels(count: int, columns: int, size: tuple[float, float]) -> "tuple[Figure, list[Axes]]":
    pyplot = require("matplotlib.pyplot", "plot", "Plotting")
    rows = math.ceil(count / columns)
    figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _thinned(values: xr.DataArray, most: dict[Hashable, int]) -> xr.DataArray:
    return values.thin({dim: math.ceil(values.sizes[dim] / n) for dim, n in most.items()}).compute()


def _draw_features(axes: "Axes", field: xr.DataArray, title: str) -> None:
    if field.ndim > 2:  # Show the level, or the like, where the mode is strongest.
        plane = _plane(field)
        strongest = (field**2).sum(plane).argmax(...)
        assert isinstance(strongest, dict)
        field = field.isel(strongest)
        title += "".join(
            f", {dim}={field[dim].values if dim in field.coords else int(i)}"
            for dim, i in strongest.items()
        )
    axes.set_title(title, fontsize="medium", **_TEXT)
    points = _points(field)
    if field.ndim == 2 or points:
        _draw_map(axes, field, points)
    elif field.size <= 8 or field[field.dims[0]].dtype.kind in "OUS":
        _draw_bars(axes, field)
    else:
        coord = field[field.dims[0]]
        axes.axhline(0, color="grey", linewidth=0.6)
        axes.plot(_as_numbers(coord.values), field.values, color=_BLUE, linewidth=1.2)
        axes.set_xlabel(_label(coord), **_TEXT)
        axes.set_ylabel(str(field.attrs.get("units", "")), **_TEXT)


def _plane(field: xr.DataArray) -> list[Hashable]:
    """Return the (vertical, horizontal) dims of a map."""
    dims = [
        dim for dim in field.dims if dim in sorted(field.dims, key=field.sizes.__getitem__)[-2:]
    ]
    upright = [c.dims[0] for c in latitudes(field) if c.ndim == 1] or ["y"]
    return dims[::-1] if dims[1] == upright[0] else dims


def _points(field: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray] | None:
    """Return the longitudes and latitudes of features that are stations or mesh cells."""
    north = [c for c in latitudes(field) if c.ndim == 1]
    east = [c for name, c in field.coords.items() if c.ndim == 1 and "lon" in str(name).lower()]
    return (east[0], north[0]) if field.ndim == 1 and north and east else None


def _draw_map(
    axes: "Axes", field: xr.DataArray, points: tuple[xr.DataArray, xr.DataArray] | None
) -> None:
    sizes = np.abs(field.values[np.isfinite(field.values)])
    limit = (np.percentile(sizes, 99.8) or sizes.max() or 1) if sizes.size else 1
    scale: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    axes.set_facecolor(_NO_DATA)
    if points:
        x, y = points
        drawn: Any = axes.scatter(x, y, c=field.values, s=12, **scale)
    else:
        field = field.transpose(*_plane(field))
        y, x = (field[dim] for dim in field.dims)
        drawn = axes.pcolormesh(_in_order(x), _in_order(y), field.values, rasterized=True, **scale)
        if not any(coord.ndim for coord in field.coords.values()):  # An image.
            axes.invert_yaxis()
            axes.set_aspect("equal" if 0.25 < x.size / y.size < 4 else "auto")
    axes.set_xlabel(_label(x), **_TEXT)
    axes.set_ylabel(_label(y), **_TEXT)
    bar = axes.figure.colorbar(drawn, ax=axes, extend="both")
    bar.set_label(str(field.attrs.get("units", "")), **_TEXT)


def _draw_bars(axes: "Axes", field: xr.DataArray) -> None:
    values = np.atleast_1d(field.values)
    names = field[field.dims[0]].values if field.ndim else np.array([""])
    shown = np.arange(len(values))
    if len(values) > _MOST_BARS:
        shown = np.argsort(-np.abs(np.nan_to_num(values)), kind="stable")[:_MOST_BARS]
    axes.barh(range(len(shown)), values[shown], color=np.where(values[shown] > 0, _RED, _BLUE))
    size = "small" if len(shown) < 15 else "xx-small"
    axes.set_yticks(
        range(len(shown)), [str(name)[:40] for name in names[shown]], fontsize=size, **_TEXT
    )
    axes.axvline(0, color="grey", linewidth=0.6)
    axes.invert_yaxis()
    note = f" (the {len(shown)} largest of {len(values):,})" if len(shown) < len(values) else ""
    axes.set_xlabel(f"{field.attrs.get('units', '')}{note}", **_TEXT)


def _series(values: xr.DataArray, along: xr.DataArray) -> "Figure":
    [dim] = along.dims
    others = [other for other in values.dims if other not in (dim, "mode")]
    values = _thinned(values, {dim: _MOST_POINTS, **dict.fromkeys(others, 8)}).transpose(
        "mode", dim, ...
    )
    figure, panels = _panels(values.sizes["mode"], 1, (10.4, 1.7))
    x = _as_numbers(values[along.name].values)
    order = np.argsort(x, kind="stable")
    for axes, series in zip(panels, values):
        axes.axhline(0, color="grey", linewidth=0.6)
        axes.plot(x[order], series.values.reshape(len(x), -1)[order], color=_BLUE, linewidth=0.9)
        axes.set_ylabel(f"mode {int(series['mode'])}")
        if x.dtype.kind != "M":
            axes.ticklabel_format(axis="x", useOffset=False)
    panels[-1].set_xlabel(_label(along), **_TEXT)
    return figure


def _scatter(values: xr.DataArray) -> "Figure":
    """Samples in no order are shown against each other, two modes at a time."""
    count = max(values.sizes["mode"] // 2, 1)
    figure, panels = _panels(count, min(count, 2), (5.2, 3.8))
    for i, axes in enumerate(panels):
        x, y = values[2 * i], values[min(2 * i + 1, len(values) - 1)]
        if len(values) == 1:
            axes.hist(x.values[np.isfinite(x.values)], color=_BLUE)
        else:
            axes.scatter(x, y, s=14 if x.size < 2000 else 2, color=_BLUE, alpha=0.6, linewidths=0)
        axes.set(
            xlabel=f"mode {int(x['mode'])}",
            ylabel=f"mode {int(y['mode'])}" if len(values) > 1 else "samples",
        )
    return figure


def _as_numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Matplotlib knows only one calendar, so the others become decimal years."""
    if values.dtype == object and calendar_of(values):
        return xr.DataArray(values).dt.decimal_year.values
    return values / np.timedelta64(1, "D") if values.dtype.kind == "m" else values


def _in_order(coord: xr.DataArray) -> NDArray[Any]:
    index = coord.to_index()
    is_ordered = index.is_monotonic_increasing or index.is_monotonic_decreasing
    return coord.values if coord.dtype.kind in "fiu" and is_ordered else np.arange(coord.size)


def _label(coord: xr.DataArray) -> str:
    units = coord.attrs.get("units")
    return f"{coord.name} ({units})" if units else str(coord.name)
