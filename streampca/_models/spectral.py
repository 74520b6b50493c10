"""The results of the analyses whose modes each have a frequency."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from streampca._display import plots, spectrum, summary
from streampca._labels.inputs import Labelled
from streampca._math.analytic import as_complex
from streampca._models.evolving import ComplexModel
from streampca._models.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class DMDModel(ComplexModel):
    """Dynamic modes, from `dmd`. Each that oscillates is followed by its conjugate.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(120), np.arange(6)) * np.pi / 5)
    >>> abs(streampca.dmd(wave, rank=2).eigenvalues.values).round(6).tolist()
    [1.0, 1.0]
    """

    @property
    def eigenvalues(self) -> xr.DataArray:
        """The complex number that multiplies each mode in one step."""
        real, imaginary = (self._per_mode(f"eigenvalues_{part}") for part in ("real", "imag"))
        return (real + 1j * imaginary).rename("eigenvalues")

    @property
    def frequencies(self) -> xr.DataArray:
        """In cycles for each unit of the time coordinate: a day for dates, or a step for none."""
        return self._per_mode("frequencies").assign_attrs(units=_per_time(self))

    @property
    def growth_rates(self) -> xr.DataArray:
        """The logarithm of each mode's growth in one such unit."""
        return self._per_mode("growth_rates").assign_attrs(units=_per_time(self))

    @property
    def amplitudes(self) -> xr.DataArray:
        """The scores of the first sample. Each mode's phase is chosen to make them positive."""
        return self._per_mode("amplitudes")

    def _titles(self) -> list[str]:
        return [f"frequency {value:.3g}" for value in self._values["frequencies"]]

    def _spectrum(self, canvas: plots.Canvas) -> "Figure":
        return spectrum.stems(self.frequencies, np.sqrt(self._modes.variance[: self._k]), canvas)


class SPODModel(Result):
    """The modes at each frequency, from `spod`. `plot_modes` draws those at the highest peak.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(256), np.arange(6)) * np.pi / 4)
    >>> streampca.spod(wave, n_fft=32).components.shape
    (17, 3, 6)
    """

    _MAPS = ("components", "patterns")

    @property
    def eigenvalues(self) -> xr.DataArray:
        """(frequency, mode) variances. Frequencies are in the units of `DMDModel.frequencies`."""
        values = self._values["eigenvalues"].reshape(len(self._frequencies), -1)
        coords = {"frequency": self._frequencies, "mode": np.arange(values.shape[1]) + 1}
        return xr.DataArray(values.copy(), coords, ("frequency", "mode"), "eigenvalues")

    @property
    def components(self) -> Labelled:
        """(frequency, mode, *features) complex unit vectors, of scaled and weighted anomalies."""
        return self._by_frequency(as_complex(self._modes.components, self._k), "components")

    @property
    def patterns(self) -> Labelled:
        """(frequency, mode, *features), complex and in data units."""
        return self._by_frequency(as_complex(self._modes.patterns, self._k), "patterns")

    def to_dataset(self) -> xr.Dataset:
        """Give the results as plain xarray.

        Returns
        -------
        Dataset
            Each by its name. The maps are split into real and imaginary parts.
        """
        return xr.Dataset({"eigenvalues": self.eigenvalues} | self._maps())

    def plot_spectrum(self, *, ax: "Axes | Iterable[Axes] | None" = None) -> "Figure":
        """Draw each mode's eigenvalue against frequency.

        Parameters
        ----------
        ax
            The axes to draw on.

        Returns
        -------
        Figure
            A curve for each mode.
        """
        return self._spectrum(plots.Canvas(ax))

    @property
    def _frequencies(self) -> xr.Variable:
        values = np.unique(self._values["frequency"])
        return xr.Variable("frequency", values, {"units": _per_time(self)})

    def _spectrum(self, canvas: plots.Canvas) -> "Figure":
        return spectrum.curves(self.eigenvalues, canvas)

    def _by_frequency(self, rows: Any, name: str) -> Any:
        values = self.eigenvalues
        leading = {"frequency": self._frequencies, "mode": values["mode"].values}
        maps = rows.reshape(*values.shape, -1)
        return self._metadata.grid.wrap(maps, name, leading, has_units=name == "patterns")

    def _at_peak(self) -> Any:
        """Return the rows of the frequency, other than zero, whose first mode is the largest."""
        values = self.eigenvalues.values
        return (1 + values[1:, 0].argmax()) * values.shape[1] + np.arange(values.shape[1])

    def _panels(self) -> dict[str, Any]:
        rows, grid = self._at_peak(), self._metadata.grid
        size, modes = np.sqrt(self._values["eigenvalues"][rows, None]), np.arange(len(rows)) + 1
        parts = {"phase 0": (rows, size), "phase 90°": (rows + self._k, -size)}
        return {
            title: grid.wrap(
                self._modes.patterns[i] * x, "patterns", {"mode": modes}, has_units=True
            )
            for title, (i, x) in parts.items()
        }

    def _titles(self) -> list[str]:
        return [f"frequency {value:.3g}" for value in self._values["frequency"][self._at_peak()]]

    def _summary(self) -> summary.Summary:
        found, values = super()._summary(), self.eigenvalues
        order = np.argsort(-values.values[:, 0], kind="stable")
        rows = np.column_stack([values["frequency"], values])[order]
        header = ["frequency", *(f"mode {mode}" for mode in values["mode"].values)]
        title = f"spod: {len(rows):,} frequencies of {self._modes.n_samples:,} samples"
        table = [header, *([f"{x:.6g}" for x in row] for row in rows)]
        return found._replace(title=f"{title}, the strongest first", table=table)


def _per_time(result: Result) -> str:
    return f"1/{result._diagnostics['time_unit']}"
