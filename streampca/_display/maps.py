"""Draw one map on its true coordinates and in its true proportions, unless it is a thin strip."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from streampca._errors import require
from streampca._labels.geography import degrees, latitudes, longitudes
from streampca._math.arrays import Floats, Mask, divide

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # Users' labels are never markup.
MARKED = "is marked"
_NO_DATA = "#d9d9d9"
_THINNEST = 4
_MOST_DOTS = 70  # Along a map. More would hide it.


def places(field: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray] | None:
    """Return longitudes and latitudes, if the features vary in both."""
    east, north = ([x for x in find(field) if x.ndim] for find in (longitudes, latitudes))
    return (east[0], north[0]) if east and north else None


def plane(field: xr.DataArray) -> list[Any]:
    """Return the dims of a map, the vertical one first. Stations have only one."""
    if found := places(field):
        return list(dict.fromkeys((*found[1].dims, *found[0].dims)))
    dims = [x for x in field.dims if x != "mode"]
    if {"y", "x"} <= set(dims):
        return ["y", "x"]
    return [dim for dim in dims if dim in sorted(dims, key=field.sizes.__getitem__)[-2:]]


def draw_map(axes: "Axes", field: xr.DataArray, unit: str) -> None:
    """Any coordinate named `MARKED` says where to stipple."""
    sizes = np.abs(field.values[np.isfinite(field.values)])
    limit = (np.percentile(sizes, 99.8) or sizes.max() or 1) if sizes.size else 1
    style: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "rasterized": True}
    axes.set_facecolor(_NO_DATA)
    field = field.transpose(*plane(field))
    drawn = (
        _on_earth(axes, field, found, style)
        if (found := places(field))
        else _on_grid(axes, field, style)
    )
    axes.apply_aspect()
    shape = axes.bbox.width / axes.bbox.height
    if is_strip := shape > 4:  # Too low for a bar at its side, or for many ticks.
        axes.locator_params(axis="y", nbins=1, min_n_ticks=1)
    bar = axes.inset_axes(
        (0.25, -0.11 * shape, 0.5, 0.03 * shape) if is_strip else (1.03, 0, 0.035, 1)
    )
    way = "horizontal" if is_strip else "vertical"
    axes.figure.colorbar(drawn, cax=bar, extend="both", orientation=way).set_label(unit, **TEXT)


def draw_colours(axes: "Axes", modes: xr.DataArray) -> None:
    """Stretch each of three modes over its middle 96%."""
    first = modes.isel(mode=0, drop=True)
    values = modes.transpose(*plane(first), "mode").values
    low, high = np.nanpercentile(values, [2, 98], axis=(0, 1))
    colours = divide(np.nan_to_num(values) - low, high - low).clip(0, 1)
    colours = np.dstack([colours, ~np.isnan(values).any(axis=-1)])
    axes.set_facecolor(_NO_DATA)
    _on_grid(axes, first.transpose(*plane(first)), {"rasterized": True}, colours)


def marks(field: xr.DataArray) -> Mask:
    return field[MARKED].values if MARKED in field.coords else np.zeros(field.shape, bool)


def label(coord: xr.DataArray) -> str:
    units = coord.attrs.get("units")
    return f"{coord.name} ({units})" if units else str(coord.name)


def _on_earth(axes: Any, field: xr.DataArray, found: Any, style: dict[str, Any]) -> Any:
    east, north = found
    lon, lat = (
        xr.Variable(x.dims, degrees(x)).set_dims(dict(field.sizes)).values for x in (east, north)
    )
    values, has_projection = field.values, hasattr(axes, "projection")
    marked = marks(field)
    if has_projection:
        style["transform"] = require("cartopy.crs", "plot", "A projection").PlateCarree()
    if field.ndim == 1 or np.isnan(lon + lat).any():
        lon = _together(lon)
        drawn = axes.scatter(
            lon, lat, c=values, s=np.clip(6e4 / values.size, 1, 40), linewidths=0, **style
        )
    else:
        if east.ndim == 1:  # They may be stored in any order, such as 0..40 and then 270..360.
            order = np.ix_(np.argsort(lat[:, 0]), np.argsort(_together(lon[0])))
            lon, lat, values = _together(lon)[order], lat[order], values[order]
            marked = marked[order]
        lon = np.unwrap(lon, period=360)
        middle = lon[:, lon.shape[1] // 2]
        lon = lon + (np.unwrap(middle, period=360) - middle)[:, None]
        if east.ndim > 1:  # Cells at a pole or a fold would streak across the map.
            values = np.where(np.hypot(*np.gradient(lon)) < 30, values, np.nan)
        drawn = axes.pcolormesh(_corners(lon), _corners(lat).clip(-90, 90), values, **style)
    _stipple(axes, lon, lat, marked & np.isfinite(values), style)
    if has_projection:
        _coastlines(axes)
        return drawn
    shown = lon[np.isfinite(values)]
    if east.ndim > 1 and shown.size:
        axes.set_xlim(shown.min() - 1e-3, min(shown.max() + 1e-3, shown.min() + 370))
    aspect = 1 / max(np.cos(np.deg2rad(np.nanmean([np.nanmin(lat), np.nanmax(lat)]))), 0.2)
    axes.set_aspect("auto" if _is_thin(axes, aspect) else aspect)
    axes.xaxis.set_major_formatter(lambda x, _: _compass((x + 180) % 360 - 180, "WE"))
    axes.yaxis.set_major_formatter(lambda y, _: _compass(y, "SN"))
    axes.locator_params(nbins=6, steps=[1, 2, 3, 6, 10])
    return drawn


def _on_grid(axes: "Axes", field: xr.DataArray, style: dict[str, Any], colours: Any = None) -> Any:
    y, x = (field[dim] for dim in field.dims)
    drawn = axes.pcolormesh(
        _in_order(x), _in_order(y), field.values if colours is None else colours, **style
    )
    across, down = np.meshgrid(_in_order(x), _in_order(y))
    _stipple(axes, across, down, marks(field), style)
    is_image = not any(coord.ndim for name, coord in field.coords.items() if name != MARKED)
    if is_image:
        axes.invert_yaxis()
    if (field.dims == ("y", "x") or is_image) and not _is_thin(axes, 1):
        axes.set_aspect("equal")
        axes.ticklabel_format(useOffset=False, style="plain")
        axes.locator_params(nbins=4)
    axes.set_xlabel(label(x), **TEXT)
    axes.set_ylabel(label(y), **TEXT)
    return drawn


def _is_thin(axes: "Axes", aspect: float) -> bool:
    """In its true proportions a strip would be a line, so it fills its panel instead."""
    shape = np.ptp(axes.get_xlim()) / (np.ptp(axes.get_ylim()) * aspect)
    return not 1 / _THINNEST < shape < _THINNEST


def _stipple(axes: Any, x: Floats, y: Floats, marked: Mask, style: dict[str, Any]) -> None:
    if marked.ndim == 2:
        step = -(-max(marked.shape) // _MOST_DOTS)
        strides = (min(step, -(-size // 4)) for size in marked.shape)
        thinned = tuple(slice(stride // 2, None, stride) for stride in strides)
        x, y, marked = x[thinned], y[thinned], marked[thinned]
    if marked.any():
        where = {key: value for key, value in style.items() if key == "transform"}
        # The rim shows a dot on the darkest colours.
        dots = {"s": 3.5, "c": "black", "edgecolors": "white", "linewidths": 0.3}
        axes.scatter(x[marked], y[marked], **dots, **where)


def _together(lon: Floats) -> Floats:
    """Move longitudes by whole turns, so that their widest gap lies outside the map."""
    distinct = np.unique(lon[np.isfinite(lon)])
    gaps = np.diff(distinct, prepend=distinct[-1] - 360)
    west = (
        distinct[gaps.argmax()]
        if gaps.max() > 1.5 * gaps[0] and gaps.max() > 1.5 * np.median(gaps)
        else distinct[0]
    )
    return np.where(lon < west, lon + 360, lon)


def _corners(centres: Floats) -> Floats:
    padded = np.pad(centres, 1, "reflect", reflect_type="odd")
    return (padded[:-1, :-1] + padded[1:, :-1] + padded[:-1, 1:] + padded[1:, 1:]) / 4


def _compass(angle: float, ends: str) -> str:
    return f"{abs(angle):g}°{'' if abs(angle) in (0, 180) else ends[int(angle > 0)]}"


def _coastlines(axes: Any) -> None:
    """Only if cartopy has them already: a batch job must not wait for a download."""
    import cartopy

    for scale in ("110m", "50m", "10m"):
        name = f"shapefiles/natural_earth/physical/ne_{scale}_coastline.shp"
        if any(
            Path(cartopy.config[key], name).exists()
            for key in ("data_dir", "pre_existing_data_dir")
        ):
            axes.coastlines(scale, linewidth=0.6)
            return


def _in_order(coord: xr.DataArray) -> Any:
    index = coord.to_index()
    is_ordered = index.is_monotonic_increasing or index.is_monotonic_decreasing
    return coord.values if coord.dtype.kind in "fiu" and is_ordered else np.arange(coord.size)
