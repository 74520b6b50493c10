"""Scores as series, images or a scatter, by what the samples are."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from streampca._display import scatters
from streampca._display.maps import TEXT, label
from streampca._display.plots import BLUE, Canvas, as_numbers, draw_features, one_level
from streampca._errors import require
from streampca._labels.lookup import date_names
from streampca._labels.times import label_values

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PIXELS = 1000


def scores(values: xr.DataArray, shares: xr.DataArray | None, canvas: Canvas) -> "Figure":
    values = values.squeeze([d for d in values.dims if d != "mode" and values.sizes[d] == 1])
    values = values if values.ndim > 1 else values.expand_dims("sample")
    dims = [dim for dim in values.dims if dim != "mode"]
    along = next(
        (values[name] for name in date_names(values, tuple(dims)) if values[name].ndim == 1), None
    )
    if along is None and len(dims) == 1 and dims[0] in values.coords:
        along = values[dims[0]] if values[dims[0]].dtype.kind in "fium" else None
    if along is not None:
        return _series(values, along, canvas)
    if len(dims) == 1:
        return scatters.pairs(values, shares, None, canvas)
    figure, panels = canvas.panels(values.sizes["mode"], min(values.sizes["mode"], 2), (5.2, 3.8))
    values, level = one_level(_thinned(values, dict.fromkeys(dims, _MOST_PIXELS)), {})
    for axes, mode in zip(panels, values["mode"].values):
        draw_features(axes, values.sel(mode=mode, drop=True), f"mode {mode}{level}", None)
    return figure


def _thinned(values: xr.DataArray, most: dict[Hashable, int]) -> xr.DataArray:
    return values.thin({dim: math.ceil(values.sizes[dim] / n) for dim, n in most.items()}).compute()


def _series(values: xr.DataArray, along: xr.DataArray, canvas: Canvas) -> "Figure":
    [dim] = along.dims
    others = [other for other in values.dims if other not in (dim, "mode")]
    values = _thinned(values, {dim: scatters.MOST_POINTS, **dict.fromkeys(others, 8)}).transpose(
        "mode", dim, ...
    )
    figure, panels = canvas.panels(values.sizes["mode"], 1, (10.4, 1.7))
    x = as_numbers(label_values(values[along.name]))
    order = np.argsort(x, kind="stable")
    steps = np.diff(x := x[order]).astype(float)
    gaps: Any = np.flatnonzero(steps > 1.5 * np.median(steps[steps > 0])) + 1 if steps.any() else []
    x = np.insert(x, gaps, x[gaps])  # A line is broken at NaN.
    for axes, series in zip(panels, values):
        axes.axhline(0, color="grey", linewidth=0.6)
        y = np.insert(series.values.reshape(len(order), -1)[order], gaps, np.nan, axis=0)
        axes.plot(x, y, color=BLUE, linewidth=0.9, marker="." if len(gaps) else "", markersize=3)
        axes.set_ylabel(f"mode {int(series['mode'])}")
        if x.dtype.kind != "M":
            axes.ticklabel_format(axis="x", useOffset=False)
        else:
            dates = require("matplotlib.dates", "plot", "Plotting")
            axes.xaxis.set_major_formatter(
                dates.ConciseDateFormatter(axes.xaxis.get_major_locator())
            )
    panels[-1].set_xlabel(label(along), **TEXT)
    return figure
