"""Samples as points on two modes, coloured by a label; and the biplot."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca._display.maps import TEXT
from streampca._display.plots import BLUE, Canvas
from streampca._errors import LayoutError, listing, require
from streampca._labels.grid import Grid
from streampca._labels.lookup import look_up
from streampca._labels.steps import names_time
from streampca._labels.times import are_dates, label_values, microseconds
from streampca._math.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_POINTS = 20_000
_MOST_CLASSES, _MOST_ARROWS, _MOST_NAMED_POINTS = 18, 15, 60
_MOST_NUMBERED_CLASSES = 12  # More numbers than these are a quantity.
_OTHERS, _ARROW = "#c4c4c4", "#202020"


class _Points(NamedTuple):
    values: Floats  # (points, modes)
    labels: NDArray[Any] | None
    color: str | None
    n_samples: int


def is_series(scores: xr.DataArray) -> bool:
    """The rows of a table are in no order, unless each has its own time for its id."""
    dim = scores.dims[0]
    if scores.ndim != 2 or dim not in scores.indexes:
        return scores.ndim > 2
    index = scores.indexes[dim]
    is_time = are_dates(label_values(scores[dim])) or (
        names_time(dim) and index.dtype.kind in "fium"
    )
    return bool(is_time and index.is_unique)


def pairs(
    scores: xr.DataArray, shares: xr.DataArray | None, color: str | None, canvas: Canvas
) -> "Figure":
    points, numbers = _points(scores, color), scores["mode"].values + ("mode" not in scores.coords)
    count = max(len(numbers) // 2, 1)
    figure, panels = canvas.panels(
        count, min(count, 2), (5.2 + 1.2 * bool(color) / min(count, 2), 4)
    )
    for i, axes in enumerate(panels):
        axes.set_xlabel(_axis_name(numbers[2 * i], shares))
        if len(numbers) == 1:
            _histogram(axes, points)
        else:
            axes.set_ylabel(_axis_name(numbers[2 * i + 1], shares))
            _draw(axes, points, [2 * i, 2 * i + 1], has_key=i == min(count, 2) - 1)
    return figure


def biplot(
    scores: xr.DataArray | None,
    arrows: Floats,
    grid: Grid,
    shares: xr.DataArray,
    color: str | None,
    canvas: Canvas,
) -> "Figure":
    """`scores` have unit variance, and `arrows` are (2, n)."""
    figure, [axes] = canvas.panels(1, 1, (7 + 1.4 * bool(color), 6.4))
    lengths = np.nan_to_num(np.hypot(*arrows))
    shown = np.argsort(-lengths, kind="stable")[: min(np.count_nonzero(lengths), _MOST_ARROWS)]
    stretch = 1.0
    if scores is not None:
        points = _points(scores, color)
        _draw(axes, points, [0, 1], has_key=True)
        _name_points(axes, scores, points)
        reach = np.nanpercentile(abs(points.values), 99) if len(points.values) else 1
        stretch = (reach or 1) / (lengths.max() or 1)
        scales = (lambda x: x / stretch, lambda x: x * stretch)
        axes.secondary_xaxis("top", functions=scales).set_xlabel("arrows", fontsize="small")
    tips = arrows[:, shown].T * stretch
    style = {"arrowstyle": "-|>", "color": _ARROW, "shrinkA": 0, "shrinkB": 0, "linewidth": 1.1}
    for tip in tips:
        axes.annotate("", tip, (0, 0), arrowprops=style)
    axes.update_datalim([(0, 0), *(1.25 * tips)])
    axes.autoscale()
    axes.set_aspect("equal", "datalim")
    _name_arrows(axes, tips, [_feature_name(grid, int(j)) for j in shown])
    for line in (axes.axhline, axes.axvline):
        line(0, color="grey", linewidth=0.5, zorder=0)
    across, up = (_axis_name(mode, shares) for mode in shares["mode"].values)
    axes.set(xlabel=across, ylabel=up)
    if len(shown) < np.count_nonzero(lengths):
        _corner_note(axes, f"the {len(shown)} longest arrows of {grid.size:,}", is_left=True)
    return figure


def _points(scores: xr.DataArray, color: str | None) -> _Points:
    """Every k-th row could be of one class, so a sample of the rows is drawn at random."""
    scores = scores.compute() if np.isnan(scores.size) else scores
    scores = scores.transpose(..., "mode") if scores.ndim > 1 else scores.expand_dims("sample")
    sizes = dict(zip(scores.dims[:-1], scores.shape))
    labels = None if color is None else look_up(color, scores, "color")
    if labels is not None and not set(labels.dims) <= set(sizes):
        raise LayoutError(
            f"color must label the samples, along {listing(sizes)}, and not the modes."
        )
    total = scores.size // scores.sizes["mode"]
    rows = np.sort(np.random.default_rng(0).choice(total, min(total, MOST_POINTS), replace=False))
    places = np.unravel_index(rows, scores.shape[:-1])
    picked = {dim: xr.Variable("point", each) for dim, each in zip(sizes, places)}
    values = scores.variable.isel(picked).transpose("point", "mode").to_numpy()
    if labels is None:
        return _Points(values, None, None, total)
    whole = xr.Variable(labels.dims, label_values(labels)).set_dims(sizes)
    return _Points(values, whole.values[places], color, total)


def _draw(axes: "Axes", points: _Points, columns: list[int], has_key: bool) -> None:
    x, y = points.values[:, columns].T
    style: dict[str, Any] = {"s": 16 if len(x) < 2000 else 3, "alpha": 0.75, "linewidths": 0}
    if len(x) < points.n_samples:
        _corner_note(axes, f"{len(x):,} of {points.n_samples:,} samples", is_left=False)
    if points.labels is None:
        axes.scatter(x, y, color=BLUE, **style)
    elif (quantity := _as_quantity(points.labels)) is not None:
        drawn = axes.scatter(x, y, c=quantity, plotnonfinite=True, **style)
        drawn.set_cmap(drawn.get_cmap().with_extremes(bad=_OTHERS))
        if has_key:
            axes.figure.colorbar(drawn, ax=axes).set_label(str(points.color), **TEXT)
    else:
        classes = _classes(points.labels)
        handles = [
            # Small classes lie on top, where they can be seen.
            axes.scatter(x[kept], y[kept], color=colour, zorder=2 - kept.mean(), **style)
            for _, kept, colour in classes
        ]
        if has_key:
            _legend(
                axes,
                handles,
                [name for name, *_ in classes],
                points.color,
                (24 / style["s"]) ** 0.5,
            )


def _histogram(axes: "Axes", points: _Points) -> None:
    values = points.values[:, 0]
    is_there, edges = np.isfinite(values), np.histogram_bin_edges(values[np.isfinite(values)], 20)
    axes.set_ylabel("samples")
    if points.labels is None:
        axes.hist(values[is_there], edges.tolist(), color=BLUE)
        return
    classes = _classes(points.labels)
    handles = [
        axes.stairs(np.histogram(values[kept & is_there], edges)[0], edges, color=colour)
        for _, kept, colour in classes
    ]
    _legend(axes, handles, [name for name, *_ in classes], points.color, 1)


def _as_quantity(labels: NDArray[Any]) -> Floats | None:
    """Dates are shown as years."""
    if labels.dtype.kind not in "fiuM" and not are_dates(labels):
        return None
    if len(pd.unique(labels)) <= _MOST_NUMBERED_CLASSES:
        return None
    if not are_dates(labels):
        return labels.astype(float)
    return np.where(pd.isna(labels), np.nan, 1970 + microseconds(labels) / 31_556_952e6)


def _classes(labels: NDArray[Any]) -> list[tuple[str, Any, Any]]:
    """Return the name, the points and the colour of the largest classes, and of the rest."""
    numbers, names = pd.factorize(pd.Series(labels))
    largest = np.argsort(-np.bincount(numbers[numbers >= 0], minlength=len(names)), kind="stable")
    is_text = names.dtype.kind == "O"
    shown = sorted(largest[:_MOST_CLASSES], key=lambda i: str(names[i]) if is_text else names[i])
    paired = require("matplotlib", "plot", "Plotting").colormaps["tab20"].colors
    colours = [x for x in (*paired[::2], *paired[1::2]) if len(set(x)) > 1]  # Grey is for the rest.
    texts = names.astype(str)
    classes = [(texts[i][:40], numbers == i, colour) for i, colour in zip(shown, colours)]
    if (rest := ~np.isin(numbers, shown)).any():
        n_more = len(names) - len(shown)
        classes.append((f"{n_more:,} others" if n_more else "no label", rest, _OTHERS))
    return classes


def _legend(axes: "Axes", handles: list[Any], names: list[str], title: Any, scale: float) -> None:
    where: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False}
    legend = axes.legend(handles, ["-"] * len(names), markerscale=scale, fontsize="small", **where)
    legend.set_title(title)
    legend.get_title().set(**TEXT)
    for text, name in zip(legend.get_texts(), names):  # It would hide one that starts with "_".
        text.set(text=name, **TEXT)


def _name_points(axes: "Axes", scores: xr.DataArray, points: _Points) -> None:
    ids = scores.coords.get(scores.dims[0])
    is_named = scores.ndim == 2 and ids is not None and ids.dtype.kind in "OU"
    if is_named and ids is not None and points.n_samples <= _MOST_NAMED_POINTS:
        style: dict[str, Any] = {
            "textcoords": "offset points",
            "fontsize": "xx-small",
            "color": "#666666",
        }
        for name, place in zip(ids.values, points.values):
            axes.annotate(str(name)[:24], place, (3, 2), **style, **TEXT)


def _name_arrows(axes: "Axes", tips: Floats, names: list[str]) -> None:
    """A name that would lie on an earlier one moves away from the axis across."""
    span, taken = np.ptp(axes.dataLim.get_points(), axis=0).max(), list[Floats]()
    size = span * np.array([0.2, 0.032])
    box = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 1}
    for tip, name in zip(tips, names):
        place = tip * (1 + 0.03 * span / np.hypot(*tip))
        while any((abs(place - other) < size).all() for other in taken):
            place[1] += size[1] / 4 * (1 if tip[1] >= 0 else -1)
        taken.append(place)
        is_level = abs(tip[0]) > abs(tip[1]) / 2
        side = ("left" if tip[0] > 0 else "right") if is_level else "center"
        style: dict[str, Any] = {"ha": side, "va": "center", "color": _ARROW, "bbox": box}
        axes.text(place[0], place[1], name, fontsize="small", **style, **TEXT)
        axes.update_datalim([place + np.array([np.sign(tip[0]) * 0.014 * span * len(name), 0])])
    axes.autoscale()


def _feature_name(grid: Grid, feature: int) -> str:
    first, *others = grid.templates.values()
    if others or first.ndim != 1:
        return grid.describe(feature)[:30]
    return str(first[first.dims[0]].values[feature])[:30]


def _axis_name(mode: Any, shares: xr.DataArray | None) -> str:
    if shares is None or mode not in shares["mode"].values:
        return f"mode {mode}"
    return f"mode {mode} ({float(shares.sel(mode=mode)):.1%})"


def _corner_note(axes: "Axes", text: str, is_left: bool) -> None:
    across, side = (0.01, "left") if is_left else (0.99, "right")
    axes.text(
        across, 0.01, text, transform=axes.transAxes, ha=side, va="bottom", fontsize="x-small"
    )
