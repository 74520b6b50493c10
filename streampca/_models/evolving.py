"""The results of the analyses whose modes evolve in time."""

from typing import Any

import numpy as np
import xarray as xr

from streampca._labels.inputs import Labelled
from streampca._labels.keywords import Data
from streampca._labels.steps import Runs, even_time
from streampca._math.analytic import analytic_signal, as_complex
from streampca._math.arrays import Floats
from streampca._models.matched import Usage
from streampca._models.result import ProjectingResult, Result


class _WithVariances(Result):
    @property
    def explained_variance(self) -> xr.DataArray:
        """The variance of each mode's scores."""
        return self._per_mode("explained_variance")

    @property
    def explained_variance_ratio(self) -> xr.DataArray:
        """Each mode's share of the total variance."""
        return self._per_mode("explained_variance_ratio")


class ExtendedModel(ProjectingResult, _WithVariances):
    """Sequences of patterns, from `extended`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(96), np.arange(5)) * np.pi / 6)
    >>> streampca.extended(wave, lags=[0, 3], n_components=2).patterns.dims[:2]
    ('mode', 'lag')
    """

    _MAPS = ("components", "patterns")

    @property
    def components(self) -> Labelled:
        """(mode, lag, *features) unit vectors, in the space of scaled and weighted anomalies."""
        return self._by_lag(self._modes.components, "components")

    @property
    def patterns(self) -> Labelled:
        """(mode, lag, *features) in data units."""
        return self._by_lag(self._modes.patterns, "patterns")

    def _scores(self, data: Data, usage: Usage) -> xr.DataArray:
        parts, lags = self._fields[0].transform(data, usage), self._diagnostics["lags"]
        dim, modes = even_time(parts, parts.dims[:-1], "extended"), np.arange(1, self._k + 1)
        each = [
            parts[..., i :: len(lags)].assign_coords(mode=modes).shift({dim: -lag})
            for i, lag in enumerate(lags)
        ]
        total = sum((x.data for x in each), -self._values["offset"].astype(parts.dtype))
        for lag in set(range(max(lags))) - set(lags):  # A gap there breaks the window too.
            total = total + 0 * parts[..., :1].shift({dim: -lag}).data
        return each[0].copy(data=total)

    def _panels(self) -> dict[str, Any]:
        typical = self._modes.patterns * np.sqrt(self._modes.variance)[:, None]
        maps, lags = self._by_lag(typical, "patterns"), self._diagnostics["lags"]
        return {f"lag {lag}": maps.sel(lag=lag, drop=True) for lag in lags[:: -(-len(lags) // 4)]}

    def _by_lag(self, rows: Floats, name: str) -> Labelled:
        lags = self._diagnostics["lags"]
        return self._wrap(rows.reshape(self._k, len(lags), -1), name, name == "patterns", lag=lags)


class ComplexModel(ProjectingResult):
    _MAPS = ("components", "patterns", "amplitude_maps", "phase_maps")

    @property
    def components(self) -> Labelled:
        """(mode, *features) complex vectors, in the space of scaled and weighted anomalies."""
        return self._wrap(as_complex(self._modes.components, self._k), "components")

    @property
    def patterns(self) -> Labelled:
        """(mode, *features) in data units: anomalies ≈ (scores @ patterns).real."""
        return self._wrap(as_complex(self._modes.patterns, self._k), "patterns", has_units=True)

    def amplitude_maps(self) -> Labelled:
        """Give each pattern's size, for a score of its typical size.

        Returns
        -------
        DataArray or Dataset
            The (mode, *features) amplitudes, in data units.
        """
        return self._wrap(abs(self._typical), "amplitude", has_units=True)

    def phase_maps(self) -> Labelled:
        """Give each pattern's phase. A feature of greater phase leads.

        Returns
        -------
        DataArray or Dataset
            The (mode, *features) phases, in radians.
        """
        return self._wrap(np.angle(self._typical), "phase")

    @property
    def _typical(self) -> Any:
        deviation = np.sqrt(self._modes.variance[: self._k, None])
        return as_complex(self._modes.patterns, self._k) * deviation

    def _panels(self) -> dict[str, Any]:
        parts = {"phase 0": self._typical.real, "phase 90°": -self._typical.imag}
        return {title: self._wrap(x, "patterns", has_units=True) for title, x in parts.items()}

    def _scores(self, data: Data, usage: Usage) -> xr.DataArray:
        """Project on the conjugates of the last k complex maps."""
        [maps], k = self._fields, self._k
        parts = maps.select(maps.numbers[-2 * k :] - 1).transform(data, usage)
        return parts[..., :k].copy(data=parts.data[..., :k] - 1j * parts.data[..., k:])


class HilbertModel(ComplexModel, _WithVariances):
    """Travelling patterns, from `hilbert`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(96), np.arange(3)) * np.pi / 6)
    >>> phases = streampca.hilbert(wave, n_components=1).phase_maps()
    >>> np.diff(np.degrees(phases.values)).round().tolist()
    [[-30.0, -30.0]]
    """

    def _scores(self, data: Data, usage: Usage) -> xr.DataArray:
        scores = super()._scores(data, usage)
        dims = scores.dims[:-1]
        axis = dims.index(even_time(scores, dims, "hilbert"))
        values = scores.values.reshape(-1, self._k)
        has_values = ~np.isnan(values[:, 0])
        runs = Runs.of(scores.shape[:-1], axis, np.arange(scores.shape[axis]), has_values).each()
        real, imaginary = (
            analytic_signal(x, runs, self._diagnostics["padding"])
            for x in (values.real, values.imag)
        )
        signal = np.where(has_values[:, None], real + 1j * imaginary, np.nan)
        return scores.copy(data=signal.reshape(scores.shape))


class POPModel(ComplexModel):
    """Damped oscillations, from `pop`. Each that oscillates is followed by its conjugate.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(96), np.arange(5)) * np.pi / 6)
    >>> streampca.pop(wave, n_pcs=2).amplitude_maps().shape
    (2, 5)
    """

    @property
    def periods(self) -> xr.DataArray:
        """In steps. A mode that only decays has an infinite one."""
        return self._per_mode("periods")

    @property
    def damping_times(self) -> xr.DataArray:
        """The steps in which each mode falls to 1/e."""
        return self._per_mode("damping_times")

    def _titles(self) -> list[str]:
        return [f"period {period:.3g}" for period in self._values["periods"]]
