"""A regression's summary and maps."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from streampca._display.maps import MARKED
from streampca._display.plots import Canvas, titled_maps
from streampca._display.summary import Summary
from streampca._labels.grid import Grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEVEL = 0.05
_MOST_MAPS = 6


def summary(result: xr.Dataset, fitted: Summary, own: dict[str, str]) -> Summary:
    details = {
        k: x
        for k, x in fitted.details.items()
        if k not in ("total variance", "errors", "suggested k")
    }
    details |= own
    chances = {
        "p_value": "chance alone gives 5%",
        "q_value": "about 5% of these, at most, are false",
    }
    for kind, chance in chances.items():
        for name in (name for name in result if str(name).startswith(kind)):
            n_tested, n_below = int(result[name].count()), int((result[name] < _LEVEL).sum())
            text = f"{n_below / n_tested:.1%} of them; {chance}" if n_tested else "none was tested"
            details[f"{name} < {_LEVEL}"] = text
    return Summary(f"regress: {fitted.title.partition(' of ')[2]}", details, [], fitted.warnings)


def maps(result: xr.Dataset, grid: Grid, select: Any) -> "Figure":
    """Draw every slope of the first few maps, with dots on those that are significant."""
    fields = {}
    for name, each in grid.templates.items():
        suffix = f"_{name}" if grid.is_dataset else ""
        slope, p_value = (
            result[x + suffix].transpose(..., *each.dims) for x in ("slope", "p_value")
        )
        values, p = (x.values.reshape(-1, *each.shape)[:_MOST_MAPS] for x in (slope, p_value))
        field = xr.DataArray(values, each.coords, ("mode", *each.dims), attrs=slope.attrs)
        fields[name if grid.is_dataset else None] = field.assign_coords(
            {MARKED: (field.dims, p < _LEVEL)}
        )
    dims = slope.dims[: slope.ndim - each.ndim]
    titles = [
        ", ".join(["slope", *(f"{dim} {slope[dim].values[i]}" for dim, i in zip(dims, numbers))])
        for _, numbers in zip(values, np.ndindex(slope.shape[: len(dims)]))
    ]
    figure = titled_maps(fields, titles, Canvas(), select, None)
    count = slope.size // each.size
    shown = f" These are the first {len(titles)} of {count:,} maps." if count > len(titles) else ""
    figure.supxlabel(f"Dots mark p < {_LEVEL}.{shown}", fontsize="medium")
    return figure
