"""The results of the analyses that weigh one covariance against another."""

from typing import Any, Self

import numpy as np
import xarray as xr

from streampca._errors import PlanError
from streampca._labels.inputs import Labelled
from streampca._labels.keywords import Data, Device, NewBaseline, SampleLabels, Shaped
from streampca._models.matched import Usage
from streampca._models.result import PlainMissing, ProjectingResult, plain_usage
from streampca._options import checked, integer


class RealModel(ProjectingResult):
    _MAPS = ("components", "patterns")

    @property
    def eigenvalues(self) -> xr.DataArray:
        """For TICA, each mode's autocorrelation; for MNF, its variance over that of its noise."""
        return self._per_mode("eigenvalues")

    @property
    def components(self) -> Labelled:
        """(mode, *features) weights: scores = anomalies @ components.T."""
        return self._wrap(self._modes.components, "components")

    @property
    def patterns(self) -> Labelled:
        """(mode, *features) in data units: anomalies ≈ scores @ patterns."""
        return self._wrap(self._modes.patterns, "patterns", has_units=True)

    def truncate(self, k: int) -> Self:
        """Keep the first modes.

        Parameters
        ----------
        k
            How many.

        Returns
        -------
        TICAModel or MNFModel
            A new result.
        """
        if (k := checked("k", integer(1), k)) > self._k:
            raise PlanError(f"This {self._kind} has only {self._k:,} modes. Keep fewer than {k:,}.")
        values = {name: each[:k] for name, each in self._values.items()}
        fields = [(self._modes.select(slice(k)), self._metadata)]
        return type(self)(self._kind, fields, values, self._diagnostics)

    def reconstruct(
        self,
        data: Data,
        *,
        baseline: NewBaseline = "model",
        missing: PlainMissing = None,
        groupby: SampleLabels = None,
        device: Device = "cpu",
    ) -> Labelled:
        """Keep the part of some data that the modes explain. For MNF, that removes noise.

        Parameters
        ----------
        data, baseline, missing, groupby, device
            As in `transform`.

        Returns
        -------
        DataArray or Dataset
            Labelled like the data, and lazy if that is chunked.
        """
        usage = plain_usage(self._metadata, baseline, missing, groupby, device)
        return self._fields[0].reconstruct(data, usage)

    def inverse_transform(self, scores: Shaped | xr.Dataset) -> Labelled:
        """Give the data that some scores stand for.

        Parameters
        ----------
        scores
            As `transform` gives them, or a selection of their modes.

        Returns
        -------
        DataArray or Dataset
            On the scores' samples and the fitted features.
        """
        return self._fields[0].inverse_transform(scores, None)

    def _scores(self, data: Data, usage: Usage) -> xr.DataArray:
        scores = self._fields[0].transform(data, usage)
        return scores.assign_attrs(units="1", long_name=f"{self._kind} scores")

    def _panels(self) -> dict[Any, Any]:
        typical = self._modes.patterns * np.sqrt(self._modes.variance)[:, None]
        return {None: self._wrap(typical, "patterns", has_units=True)}

    def _titles(self) -> list[str]:
        return [f"eigenvalue {value:.3g}" for value in self._values["eigenvalues"]]


class TICAModel(RealModel):
    """Slow modes, from `tica`. Their scores have unit variance.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> waves = np.cos(np.outer(np.arange(2000.0), [0.1, 1.0]))
    >>> streampca.tica(waves, lag=1).timescales.values.round(-1).tolist()
    [200.0, 0.0]
    """

    @property
    def timescales(self) -> xr.DataArray:
        """The steps in which each mode's autocorrelation would fall to 1/e."""
        return self._per_mode("timescales")


class MNFModel(RealModel):
    """Noise-adjusted modes, from `mnf`. The noise in their scores has unit variance.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> cube = np.random.default_rng(0).random((20, 20, 3))
    >>> model = streampca.mnf(cube, feature_dims=2)
    >>> np.allclose(model.reconstruct(cube), cube)
    True
    """
