"""A regression's summary and maps."""

from typing import TYPE_CHECKING, Any

import xarray as xr

from streampca._display.plots import Canvas, modes
from streampca._display.summary import Summary
from streampca._labels.grid import Grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def summary(result: xr.Dataset, fitted: Summary) -> Summary:
    details = {k: x for k, x in fitted.details.items() if k not in ("total variance", "errors")}
    for name in (name for name in result if str(name).startswith("p_value")):
        share = float((result[name] < 0.05).sum() / result[name].count())
        details[f"{name} < 0.05"] = f"{share:.1%} of them; chance alone gives 5%"
    return Summary(f"regress: {fitted.title.partition(' of ')[2]}", details, [], fitted.warnings)


def maps(result: xr.Dataset, grid: Grid, select: Any) -> "Figure":
    """Draw the slopes on the first four series, where p < 0.05."""
    fields = {}
    for name, each in grid.templates.items():
        suffix = f"_{name}" * grid.is_dataset
        slope = (
            result[f"slope{suffix}"]
            .where(result[f"p_value{suffix}"] < 0.05)
            .transpose(..., *each.dims)
        )
        values = slope.values.reshape(-1, *each.shape)[:4]
        fields[name if grid.is_dataset else None] = xr.DataArray(
            values, each.coords, ("mode", *each.dims), attrs=slope.attrs
        )
    return modes(fields, ["slope, where p < 0.05"] * len(values), Canvas(), select, None)
