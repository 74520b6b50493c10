"""The canvas of every plot, the scree, and modes as maps, curves or bars."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from streampca._display.maps import TEXT, draw_map, label, marks, places, plane
from streampca._errors import LayoutError, PlanError, listing, require
from streampca._labels.conditions import meets
from streampca._labels.times import calendar_of, unboxed

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, RED = "#2166ac", "#b2182b"
_MOST_BARS, _MOST_SCREE = 24, 40


class Canvas(NamedTuple):
    """Where to draw: on the user's axes, or on a new figure, perhaps under a cartopy projection."""

    ax: Any = None
    projection: Any = None

    def panels(
        self, count: int, columns: int, size: tuple[float, float]
    ) -> "tuple[Any, list[Axes]]":
        pyplot = require("matplotlib.pyplot", "plot", "Plotting")
        if self.ax is not None:
            given = list(np.ravel(self.ax))
            if len(given) < count or self.projection is not None:
                raise PlanError(
                    f"The plot needs {count} axes, made with any projection already, and ax has "
                    f"{len(given)}. Pass more, or a lower k, and no projection."
                )
            return given[0].figure, given[:count]
        rows = math.ceil(count / columns)
        figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        return figure, [
            figure.add_subplot(rows, columns, i + 1, projection=self.projection)
            for i in range(count)
        ]


def scree(
    ratio: xr.DataArray, errors: xr.DataArray, is_cumulative: bool, canvas: Canvas
) -> "Figure":
    figure, [axes] = canvas.panels(1, 1, (7, 3.4))
    ratio, errors = ratio[:_MOST_SCREE] * 100, errors[:_MOST_SCREE] * 100
    for is_separated, face, text in (
        (True, BLUE, "separated, by North's rule"),
        (False, "white", "not separated"),
    ):
        shown = errors["separated"].values == is_separated
        if shown.any():
            x, y, error = ratio["mode"].values[shown], ratio.values[shown], errors.values[shown]
            axes.errorbar(x, y, error, fmt="o", color=BLUE, mfc=face, capsize=3, label=text)
    if is_cumulative:
        axes.plot(ratio["mode"], ratio.cumsum(), ".-", color=RED, label="cumulative")
    axes.set(
        xlabel="mode", ylabel="share of variance (%)", ylim=(0, None), xlim=(0.5, len(ratio) + 0.5)
    )
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.legend(frameon=False)
    return figure


def modes(
    fields: Mapping[Any, xr.DataArray],
    notes: list[str],
    canvas: Canvas,
    select: Any,
    unit: str | None,
) -> "Figure":
    """Each mode has a note for its title."""
    titles = [f"mode {mode} ({note})" for mode, note in enumerate(notes, 1)]
    return titled_maps(fields, titles, canvas, select, unit)


def titled_maps(
    fields: Mapping[Any, xr.DataArray],
    titles: list[str],
    canvas: Canvas,
    select: Any,
    unit: str | None,
) -> "Figure":
    """Each field has a map for each title, along its dim `mode`."""
    known = {name: None for x in fields.values() for name in (*x.dims, *x.coords)}
    for name in (name for name in select or () if name not in known):
        raise LayoutError(f"The maps have no {name!r} to select, only {listing(known)}.")
    levels = {name: one_level(field, select or {}) for name, field in fields.items()}
    columns = len(fields) if 1 < len(fields) <= 4 else min(len(titles) * len(fields), 2)
    figure, panels = canvas.panels(
        len(titles) * len(fields), columns, (min(5.2, 13 / columns), 3.3)
    )
    pairs = [(mode, name) for mode in range(len(titles)) for name in fields]
    for axes, (mode, name) in zip(panels, pairs):
        field, level = levels[name]
        title = f"{titles[mode]}{level}"
        title = title if name is None else f"{name}, {title}"
        draw_features(axes, field.isel(mode=mode, drop=True), title, unit)
    return figure


def one_level(field: xr.DataArray, select: Mapping[str, Any]) -> tuple[xr.DataArray, str]:
    """Leave one map for each mode: where chosen, or else where the modes together are strongest."""
    index: dict[Any, Any] = {}
    for name in (name for name in select if name in (*field.dims, *field.coords)):
        mask = meets(field[name], select[name], f"select {name}", wraps=False, may_lack=False)
        found = {dim: np.flatnonzero(mask.any(set(mask.dims) - {dim})) for dim in mask.dims}
        index |= {dim: int(x[0]) if len(x) == 1 else x for dim, x in found.items()}
    chosen = field.isel(index)
    chosen = chosen.squeeze([d for d in chosen.dims if d != "mode" and chosen.sizes[d] == 1])
    if others := [dim for dim in chosen.dims if dim not in ("mode", *plane(chosen))]:
        strength = (chosen**2).sum(set(chosen.dims) - set(others)).transpose(*others)
        index |= dict(zip(others, np.unravel_index(strength.values.argmax(), strength.shape)))
        chosen = chosen.isel({dim: index[dim] for dim in others})
    levels = (dim for dim in index if dim not in chosen.dims)
    return chosen, "".join(f", {dim}={field[dim].values[index[dim]]}" for dim in levels)


def draw_features(axes: "Axes", field: xr.DataArray, title: str, unit: str | None) -> None:
    unit = unit or str(field.attrs.get("units", ""))
    axes.set_title(title, fontsize="medium", **TEXT)
    if field.ndim == 2 or places(field):
        draw_map(axes, field, unit)
    elif field.size <= 8 or not _is_axis(field[field.dims[0]]):
        _draw_bars(axes, field, unit)
    else:
        coord = field[field.dims[0]]
        axes.axhline(0, color="grey", linewidth=0.6)
        x = as_numbers(coord.values)
        axes.plot(x, field.values, color=BLUE, linewidth=1.2)
        if (marked := marks(field)).any():
            axes.scatter(x[marked], field.values[marked], s=8, c="black", zorder=3)
        axes.set_xlabel(label(coord), **TEXT)
        axes.set_ylabel(unit, **TEXT)


def _is_axis(coord: xr.DataArray) -> bool:
    """A table's headings may be numbers that only name its columns."""
    index = coord.to_index()
    is_ordered = index.is_monotonic_increasing or index.is_monotonic_decreasing
    return coord.dtype.kind not in "OUS" and (is_ordered or coord.name != "feature")


def _draw_bars(axes: "Axes", field: xr.DataArray, unit: str) -> None:
    values = np.atleast_1d(field.values)
    names = field[field.dims[0]].values if field.ndim else np.array([""])
    shown = np.arange(len(values))
    if len(values) > _MOST_BARS:
        shown = np.argsort(-np.abs(np.nan_to_num(values)), kind="stable")[:_MOST_BARS]
    axes.barh(range(len(shown)), values[shown], color=np.where(values[shown] > 0, RED, BLUE))
    if (marked := np.atleast_1d(marks(field))[shown]).any():
        axes.scatter(values[shown][marked], np.flatnonzero(marked), s=12, c="black", zorder=3)
    size = "small" if len(shown) < 15 else "xx-small"
    axes.set_yticks(
        range(len(shown)), [str(name)[:40] for name in names[shown]], fontsize=size, **TEXT
    )
    axes.axvline(0, color="grey", linewidth=0.6)
    axes.invert_yaxis()
    axes.locator_params(axis="x", nbins=6)
    note = f" (the {len(shown)} largest of {len(values):,})" if len(shown) < len(values) else ""
    axes.set_xlabel(f"{unit}{note}", **TEXT)


def as_numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Matplotlib knows only one calendar, so the others become decimal years."""
    if (values := unboxed(values, local=True)).dtype == object and calendar_of(values):
        return xr.DataArray(values).dt.decimal_year.values
    return values / np.timedelta64(1, "D") if values.dtype.kind == "m" else values
