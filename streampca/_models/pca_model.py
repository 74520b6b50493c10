"""A fitted PCA: its modes are orthogonal, so they can be cut short, tested and rotated."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xarray as xr

from streampca._display import plots, summary
from streampca._errors import PlanError
from streampca._labels.keywords import (
    Data,
    Device,
    Maps,
    NewBaseline,
    NewMissing,
    SampleLabels,
    Shaped,
)
from streampca._math import eigen
from streampca._math.modes import Rotation
from streampca._math.varimax import promax, varimax
from streampca._models import diagnosing, significance
from streampca._models.matched import Usage
from streampca._models.model import Model, RotatedModel
from streampca._options import FitOptions, checked, fraction, integer, positive

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_DRAWS, _MOST_DRAWN_VALUES = 100_000, 20_000_000  # Of a bootstrap.
_HIGHEST_POWER = 20  # Of promax. Higher ones leave nothing but each mode's largest loading.


class PCAModel(Model[Maps]):
    """A fitted PCA, from `fit` or `load`. It never changes, and does not hold its input.

    The dim `mode` runs from 1. Results on the features are Datasets if a Dataset was fitted.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.outer([-2, -1, 0, 1, 2], [3, 4])
    >>> model = streampca.fit(x, n_components=1)
    >>> model.components.values.round(6).tolist()
    [[0.6, 0.8]]
    >>> model.transform(x[3:]).values.round(6).tolist()
    [[5.0], [10.0]]
    """

    def truncate(self, k: int) -> Self:
        """Keep the leading modes.

        Parameters
        ----------
        k
            How many.

        Returns
        -------
        PCAModel
            A new model.
        """
        k, most = checked("k", integer(1), k), len(self._modes.variance)
        if k > most:
            raise PlanError(
                f"The model has {most} modes, not {k}. Fit again with n_components={k}."
            )
        return self._of(self._decomposition.select(np.arange(k)))

    def diagnostics(
        self,
        data: Data,
        *,
        baseline: NewBaseline = "model",
        missing: NewMissing = None,
        groupby: SampleLabels = None,
        device: Device = "cpu",
    ) -> xr.Dataset:
        """Measure how far each sample lies from the modes, and along them.

        Under least squares, `spe` is taken over a sample's values, and scaled to be judged by the
        same `limits` as that of a complete sample.

        Parameters
        ----------
        data, baseline, missing, groupby, device
            As in `transform`.

        Returns
        -------
        Dataset
            `spe`, the squared residual of the scaled anomalies, and Hotelling's `t2`. They are
            lazy if the data is chunked.
        """
        self._decomposition.require_in_memory("diagnostics", "Use reconstruct.")
        usage = Usage.of(self._metadata, baseline, missing, groupby, device)
        return diagnosing.diagnostics(self._modes, self._metadata, data, usage)

    def limits(self, level: float = 0.99) -> xr.Dataset:
        """Give the control limits for `diagnostics`, for normal samples like the fitted ones.

        Parameters
        ----------
        level
            The share of new, independent samples that stay below each limit.

        Returns
        -------
        Dataset
            `spe` and `t2`. One that the model cannot tell is NaN, with a warning and the
            attribute `reason`.
        """
        self._decomposition.require_in_memory("limits", "Use reconstruct.")
        return diagnosing.limits(self._modes, self._metadata, level)

    def north_errors(self, effective_samples: float | Shaped | None = None) -> xr.DataArray:
        """Give each eigenvalue's sampling error, λ√(2/N), by North et al. (1982).

        Parameters
        ----------
        effective_samples
            N, or the scores to estimate it from. By default it counts all the samples.

        Returns
        -------
        DataArray
            The errors. Their coordinates always allow for persistence: `effective_samples`, and
            `separated`, which is False where a mode's error bar meets a neighbour's.
        """
        return significance.north_errors(self._modes, self._metadata, effective_samples)

    def rule_n(
        self, effective_samples: float | Shaped | None = None, level: float = 0.95
    ) -> xr.DataArray:
        """Test each mode against noise that has the variance which the earlier modes leave.

        Parameters
        ----------
        effective_samples
            A number, or scores, in place of the persistence that the fit measured.
        level
            How often noise stays below each threshold.

        Returns
        -------
        DataArray
            Thresholds on the share of variance. The coordinate `significant` is True up to the
            first mode that does not exceed its own. Those that cannot be told are NaN, with a
            warning and the attribute `reason`.
        """
        level = checked("level", fraction, level)
        return significance.rule_n_shares(self._modes, self._metadata, effective_samples, level)

    def bootstrap(
        self, scores: Shaped | xr.Dataset, n: int = 200, block: int | None = None, seed: int = 0
    ) -> xr.Dataset:
        """Resample the scores in blocks, to see how sure the modes are.

        Parameters
        ----------
        scores
            Those of the fitted samples.
        n
            How many times to resample.
        block
            Gives a plain circular bootstrap. By default the block is chosen, and the variances
            are corrected so that their quantiles are an interval for the true ones.
        seed
            Of the draws.

        Returns
        -------
        Dataset
            `explained_variance` and `congruence`, on (member, mode).
        """
        most = min(_MOST_DRAWS, _MOST_DRAWN_VALUES // len(self._modes.variance))
        n, seed = checked("n", integer(1, most), n), FitOptions(seed=seed).seed
        block = None if block is None else checked("block", integer(1), block)
        return significance.resample(self._modes, self._metadata, scores, n, block, seed)

    def varimax(self, k: int, *, normalize: bool = True) -> RotatedModel[Maps]:
        """Rotate the leading modes, so that each has few large loadings.

        Parameters
        ----------
        k
            How many.
        normalize
            Apply Kaiser's normalisation to each feature.

        Returns
        -------
        RotatedModel
            Modes whose scores are uncorrelated, in order of variance.
        """
        return self.promax(k, 1, normalize=normalize)

    def promax(self, k: int, power: float = 4, *, normalize: bool = True) -> RotatedModel[Maps]:
        """Rotate the leading modes obliquely.

        Parameters
        ----------
        k, normalize
            As in `varimax`.
        power
            From 1, which is varimax, to 20.

        Returns
        -------
        RotatedModel
            Modes whose scores may correlate, in order of variance.
        """
        way_out = "Fit a region or a coarser grid, or raise memory_limit."
        self._decomposition.require_in_memory("Rotation, as by varimax,", way_out)
        if not 1 <= (power := checked("power", positive, power)) <= _HIGHEST_POWER:
            raise PlanError(
                f"power must be at least 1, which is varimax, and at most {_HIGHEST_POWER}, not "
                f"{power:g}."
            )
        modes = self.truncate(k)._modes
        if not (modes.variance > 0).all():
            useful = np.count_nonzero(modes.variance)
            raise PlanError(f"Only {useful} modes have any variance. Rotate at most that many.")
        loadings = np.nan_to_num(modes.components.T) * np.sqrt(modes.variance)
        matrix, has_converged = varimax(loadings, normalize)
        if not has_converged:
            raise PlanError(f"Varimax of {k} modes does not converge. Rotate fewer.")
        if power > 1:
            matrix = matrix @ promax(loadings @ matrix, power, normalize)
        matrix = matrix[:, np.argsort(-Rotation(matrix, modes.variance).variance, kind="stable")]
        matrix *= eigen.signs((loadings @ matrix).T, self._metadata.grid.canonical_order())
        rotated = modes.rotated(Rotation(matrix, modes.variance))
        return RotatedModel(self._decomposition.with_modes(rotated))

    def plot_scree(
        self,
        effective_samples: float | Shaped | None = None,
        *,
        cumulative: bool | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Draw each mode's share of the variance.

        Parameters
        ----------
        effective_samples
            As in `rule_n`.
        cumulative
            Draw their running total too; by default, for a table.
        ax
            The axes to draw on.

        Returns
        -------
        Figure
            The shares, with North's error bars.
        """
        errors = self._error_bars(effective_samples) / (self.total_variance or 1)
        cumulative = self._metadata.is_table if cumulative is None else cumulative
        return plots.scree(self.explained_variance_ratio, errors, cumulative, plots.Canvas(ax))

    def _error_bars(self, effective_samples: Any) -> xr.DataArray:
        """Return North's errors for the independent samples, where their number is known."""
        errors = self.north_errors(effective_samples)
        count = np.nan_to_num(errors["effective_samples"].values, nan=self.n_samples)
        return errors.copy(data=self._modes.variance * np.sqrt(2 / count))

    def _suggestion(self, effective_samples: Any) -> tuple[int | None, str]:
        return significance.suggestion(self._modes, self._metadata, effective_samples)

    def _summary(self, effective_samples: Any = None) -> summary.Summary:
        errors, (_, k) = self._error_bars(effective_samples), self._suggestion(effective_samples)
        return summary.of_modes("PCAModel", self._modes, self._metadata, errors, k)
