"""The modes of two models side by side, above their congruence."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from streampca._display.plots import Canvas, draw_features, one_level

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_MODES = 12


def side_by_side(
    a: xr.DataArray,
    b: xr.DataArray,
    found: xr.Dataset,
    k: int,
    canvas: Canvas,
    select: Mapping[str, Any],
) -> "Figure":
    """Each of the first's modes lies beside the second's that is most like it, in the same sign."""
    congruence, k = found["congruence"].values, min(k, a.sizes["mode"])
    figure, panels = canvas.panels(2 * k + 2, 2, (5.2, 3.3))
    (a, level), (b, other_level) = one_level(a, select), one_level(b, select)
    for mode in range(k):
        like = int(abs(congruence[mode]).argmax())
        size = congruence[mode, like]
        draw_features(
            panels[2 * mode], a.isel(mode=mode, drop=True), f"first, mode {mode + 1}{level}", None
        )
        title = (
            f"second, mode {like + 1}{other_level}{', negated' * bool(size < 0)} ({abs(size):.2f})"
        )
        other = b.isel(mode=like, drop=True)
        draw_features(
            panels[2 * mode + 1], other.copy(data=other.values * np.sign(size)), title, None
        )
    for axes in panels[-2:] if canvas.projection else ():  # These two are no maps.
        panels[panels.index(axes)] = figure.add_subplot(axes.get_subplotspec())
        axes.remove()
    matrix, bars = panels[-2:]
    shown = abs(congruence[:_MOST_MODES, :_MOST_MODES])
    edges = [np.arange(size + 1) + 0.5 for size in shown.shape[::-1]]
    figure.colorbar(
        matrix.pcolormesh(*edges, shown, vmin=0, vmax=1, cmap="Blues"), label="|congruence|"
    )
    matrix.set(
        xlabel="mode of the second", ylabel="mode of the first", ylim=(len(shown) + 0.5, 0.5)
    )
    bars.bar(found["angle"], np.degrees(found["angles"]))
    bars.set(xlabel="principal angle", ylabel="degrees", ylim=(0, 90))
    matrix.locator_params(integer=True)
    bars.locator_params(axis="x", integer=True)
    return figure
