"""The sizes of modes against their frequencies."""

from typing import TYPE_CHECKING

import xarray as xr

from streampca._display.maps import TEXT, label
from streampca._display.plots import BLUE, Canvas
from streampca._math.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def curves(eigenvalues: xr.DataArray, canvas: Canvas) -> "Figure":
    figure, [axes] = canvas.panels(1, 1, (7, 3.4))
    for mode in eigenvalues["mode"].values[:10]:
        each = eigenvalues.sel(mode=mode)
        axes.semilogy(each["frequency"], each.where(each > 0), linewidth=1.2, label=f"mode {mode}")
    axes.set_xlabel(label(eigenvalues["frequency"]), **TEXT)
    axes.set_ylabel("eigenvalue")
    axes.legend(frameon=False)
    return figure


def stems(frequencies: xr.DataArray, sizes: Floats, canvas: Canvas) -> "Figure":
    figure, [axes] = canvas.panels(1, 1, (7, 3.4))
    shown = frequencies.values >= 0  # The others are their conjugates.
    axes.vlines(frequencies[shown], 0, sizes[shown], color=BLUE, linewidth=1)
    axes.plot(frequencies[shown], sizes[shown], "o", color=BLUE)
    axes.set_xlabel(label(frequencies.rename("frequency")), **TEXT)
    axes.set(ylabel="typical score", ylim=(0, None))
    return figure
