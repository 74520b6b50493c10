"""Scores as series, images or a scatter, by what the samples are."""

import math
from collections.abc import Hashable
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from streampca._display import scatters
from streampca._display.maps import TEXT, draw_colours, label
from streampca._display.plots import BLUE, Canvas, as_numbers, draw_features, one_level
from streampca._errors import require
from streampca._labels.lookup import date_names
from streampca._labels.steps import names_time
from streampca._labels.times import label_values

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PIXELS = 1000
_MOST_MEMBERS = 10  # Matplotlib has so many colours.


def scores(values: xr.DataArray, shares: xr.DataArray | None, canvas: Canvas) -> "Figure":
    values = values.squeeze([d for d in values.dims if d != "mode" and values.sizes[d] == 1])
    values = values if values.ndim > 1 else values.expand_dims("sample")
    dims = [dim for dim in values.dims if dim != "mode"]
    along = next(
        (values[name] for name in date_names(values, tuple(dims)) if values[name].ndim == 1), None
    )
    if along is None and len(dims) == 1 and dims[0] in values.coords:
        along = values[dims[0]] if values[dims[0]].dtype.kind in "fium" else None
    if along is None and (timed := [dim for dim in dims if names_time(dim)]):
        along = values[timed[0]] if values[timed[0]].dtype.kind in "fium" else None
    if along is not None:
        return _series(values, along, canvas)
    if len(dims) == 1:
        return scatters.pairs(values, shares, None, canvas)
    figure, panels = canvas.panels(values.sizes["mode"], min(values.sizes["mode"], 2), (5.2, 3.8))
    values, level = one_level(_thinned(values, dict.fromkeys(dims, _MOST_PIXELS)), {})
    for axes, mode in zip(panels, values["mode"].values):
        draw_features(axes, values.sel(mode=mode, drop=True), f"mode {mode}{level}", None)
    return figure


def is_scene(values: xr.DataArray) -> bool:
    dims = tuple(dim for dim in values.dims if dim != "mode" and values.sizes[dim] > 1)
    is_dated = any(values[name].ndim for name in date_names(values, dims))
    return len(dims) == 2 and not is_dated and not any(map(names_time, dims))


def for_drawing(values: xr.DataArray) -> xr.DataArray:
    """A scene is drawn twice, and computed once."""
    return (
        _thinned(values, dict.fromkeys(values.dims, _MOST_PIXELS)) if is_scene(values) else values
    )


def composite(values: xr.DataArray) -> "Figure | None":
    """Draw a scene's first three modes as red, green and blue."""
    if not is_scene(values) or values.sizes["mode"] < 3:
        return None
    figure, [axes] = Canvas().panels(1, 1, (7.5, 6.5))
    draw_colours(axes, for_drawing(values.real.isel(mode=slice(3))).squeeze())
    return figure


def _thinned(values: xr.DataArray, most: dict[Hashable, int]) -> xr.DataArray:
    return values.thin({dim: math.ceil(values.sizes[dim] / n) for dim, n in most.items()}).compute()


def _series(values: xr.DataArray, along: xr.DataArray, canvas: Canvas) -> "Figure":
    [dim] = along.dims
    others = [other for other in values.dims if other not in (dim, "mode")]
    n_members = math.prod(values.sizes[other] for other in others)
    values = values.assign_coords({other: values[other] for other in others})
    most = dict.fromkeys(others, int(_MOST_MEMBERS ** (1 / max(len(others), 1))))
    values = _thinned(values, {dim: scatters.MOST_POINTS, **most}).transpose("mode", dim, *others)
    members = [", ".join(map(str, x)) for x in product(*(values[other].values for other in others))]
    figure, panels = canvas.panels(values.sizes["mode"], 1, (10.4, 1.7))
    x = as_numbers(label_values(values[along.name]))
    order = np.argsort(x, kind="stable")
    steps = np.diff(x := x[order]).astype(float)
    gaps: Any = np.flatnonzero(steps > 1.5 * np.median(steps[steps > 0])) + 1 if steps.any() else []
    x = np.insert(x, gaps, x[gaps])  # A line is broken at NaN.
    for axes, series in zip(panels, values):
        axes.axhline(0, color="grey", linewidth=0.6)
        y = np.insert(series.values.reshape(len(order), -1)[order], gaps, np.nan, axis=0)
        if not others:
            axes.set_prop_cycle(color=[BLUE])
        lines = axes.plot(x, y, linewidth=0.9, marker="." if len(gaps) else "", markersize=3)
        axes.set_ylabel(f"mode {int(series['mode'])}")
        if x.dtype.kind != "M":
            axes.ticklabel_format(axis="x", useOffset=False)
        else:
            dates = require("matplotlib.dates", "plot", "Plotting")
            axes.xaxis.set_major_formatter(
                dates.ConciseDateFormatter(axes.xaxis.get_major_locator())
            )
    if others:
        title = ", ".join(map(str, others)) + f" ({len(members)} of {n_members:,})" * (
            len(members) < n_members
        )
        legend = panels[0].legend(
            lines,
            members,
            title=title,
            ncols=5,
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            frameon=False,
        )
        for text in (legend.get_title(), *legend.get_texts()):
            text.set(**TEXT)
    panels[-1].set_xlabel(label(along), **TEXT)
    return figure
