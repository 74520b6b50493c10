"""Fitted models: the PCA itself, and its varimax rotation."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xarray as xr

from streampca._display import plots, summary
from streampca._errors import LayoutError, PlanError, listing
from streampca._labels.inputs import fields_of
from streampca._labels.metadata import Metadata
from streampca._labels.nearest import distances
from streampca._locations.locate import StorageOptions, StoreLike, locate
from streampca._math import eigen
from streampca._math.arrays import Floats, divide
from streampca._math.modes import Modes
from streampca._math.varimax import promax, varimax
from streampca._models import diagnosing, significance
from streampca._models.applying import Applier
from streampca._models.matched import Usage
from streampca._options import FitOptions, checked, fraction, integer, positive
from streampca._store.bundle import save_bundle
from streampca._store.formats import model_to_dataset

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Labelled = Any  # A DataArray, or a Dataset if one was fitted.
_MOST_DRAWS, _MOST_DRAWN_VALUES = 100_000, 20_000_000  # Of a bootstrap.
_HIGHEST_POWER = 20  # Of promax. Higher ones leave nothing but each mode's largest loading.


class _ModeSet(summary.Summarised):
    """What a PCA and its rotation can both do."""

    def __init__(self, modes: Modes, metadata: Metadata) -> None:
        for array in (*modes, *modes.baseline):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False
        self._modes, self._metadata = modes, metadata

    @property
    def components(self) -> Labelled:
        """(mode, *features) unit vectors, in the space of scaled and weighted anomalies."""
        return self._maps(self._modes.components, "components")

    @property
    def patterns(self) -> Labelled:
        """(mode, *features) in data units: data ≈ baseline + scores @ patterns."""
        return self._maps(self._modes.patterns, "patterns", has_units=True)

    @property
    def mean(self) -> Labelled:
        """The mean of each feature; with `groupby`, of each group."""
        groups, mean = self._metadata.group_coord(), self._modes.baseline.mean
        return self._metadata.grid.wrap(
            (mean if groups else mean[0]).copy(), "mean", groups, has_units=True
        )

    @property
    def explained_variance(self) -> xr.DataArray:
        """The variance of each mode's scores."""
        return self._per_mode(self._modes.variance, "explained_variance")

    @property
    def explained_variance_ratio(self) -> xr.DataArray:
        """Each mode's share of the exact total variance."""
        ratio = self._modes.variance / (self._modes.total_variance or 1)
        return self._per_mode(ratio, "explained_variance_ratio")

    @property
    def total_variance(self) -> float:
        """The variance of all features together, after scaling and weighting."""
        return float(self._modes.total_variance)

    @property
    def n_samples(self) -> int:
        """How many samples the fit used."""
        return int(self._modes.n_samples)

    def transform(
        self,
        data: Any,
        *,
        whiten: bool | None = None,
        baseline: str = "model",
        missing: str | None = None,
        groupby: Any = None,
        device: str = "cpu",
    ) -> xr.DataArray:
        """Return (*samples, mode) scores; lazily, for chunked data. Features are matched by label.

        Parameters
        ----------
        whiten
            Give scores of unit variance; by default, only if `streampca fit --whiten` did.
        baseline
            What is removed: the "model"'s means and trend; the same terms fitted to the data's
            "own" samples, which reads it at once; or "none", if it holds anomalies already.
        missing
            What a sample with gaps gets: scores by "least_squares" on its values, those of
            "fill_mean", which are shrunken, or "nan". The default is "least_squares" if the
            fit filled gaps, and otherwise "nan".
        groupby
            Group labels that the data does not carry itself.
        """
        usage = Usage.of(self._metadata, baseline, missing, groupby, device)
        return self._transform(data, whiten, usage)

    def inverse_transform(self, scores: Any, *, groupby: Any = None) -> Labelled:
        """Return the data that scores stand for. Scores selected by `mode` rebuild those modes."""
        return self._applier.inverse_transform(scores, groupby)

    def reconstruct(
        self,
        data: Any,
        *,
        baseline: str = "model",
        missing: str | None = None,
        groupby: Any = None,
        device: str = "cpu",
    ) -> Labelled:
        """Return the part of the data that the modes explain, with its baseline put back.

        A model fitted with missing="iterate" keeps every value instead, and fills only the gaps.
        The options are those of `transform`.
        """
        usage = Usage.of(self._metadata, baseline, missing, groupby, device)
        return self._reconstruct(data, usage)

    def flip(self, *modes: int) -> Self:
        """Return the model with these modes negated."""
        if strange := [mode for mode in modes if mode not in self._numbers]:
            raise PlanError(f"The model has modes 1 to {len(self._numbers)}, not {strange[0]!r}.")
        return self._signed(np.where(np.isin(self._numbers, modes), -1.0, 1.0))

    def orient(self, **labels: Any) -> Self:
        """Return the model with every mode positive at the nearest feature that varies.

        Name the feature by its coordinates; in a Dataset, perhaps also by `variable`.
        """
        return self._signed(self._signs_at(labels))

    def affine(self) -> tuple[Floats, Floats]:
        """Return (n, k) W and (k,) b, such that x @ W + b are the scores of ravelled samples."""
        needs = [*self._metadata.design.label_names, *(self._metadata.options["preprocess"] or ())]
        if needs or not self._modes.components.size:
            why = f"needs {listing(needs)} for each sample" if needs else "is too large for memory"
            raise PlanError(f"This model {why}, so is not one matrix and offset. Use transform.")
        scale = divide(1, np.sqrt(self._modes.variance)) if self._metadata.whitens else 1
        matrix = self._to_scores * scale
        return matrix, -np.nan_to_num(self._modes.baseline.mean[0]) @ matrix

    def covariance_maps(self) -> Labelled:
        """Return the covariance of each unit-variance score with the unweighted anomalies."""
        return self._maps(self._covariances, "covariance", has_units=True)

    def correlation_maps(self) -> Labelled:
        """Return the correlation of each score with the anomalies; 0 for constant features."""
        deviation = np.sqrt(self._modes.feature_variance)
        correlation = self._covariances / np.where(deviation == 0, np.inf, deviation)
        return self._maps(np.clip(correlation, -1, 1), "correlation")

    def plot_modes(
        self,
        k: int = 4,
        *,
        ax: Any = None,
        projection: Any = None,
        select: Mapping[str, Any] | None = None,
    ) -> "Figure":
        """Draw the first k covariance maps, or correlation maps of a standardised fit.

        They appear as maps, curves or bars, by what the features are. `ax` holds axes for each,
        `projection` is cartopy's, and `select` chooses a level.
        """
        first = slice(0, checked("k", integer(1), k))
        is_scaled = self._metadata.options["standardize"] is True
        maps = self.correlation_maps() if is_scaled else self.covariance_maps()
        maps = maps.isel(mode=first)
        return plots.modes(
            fields_of(maps),
            [f"{ratio:.1%}" for ratio in self.explained_variance_ratio.values[first]],
            plots.Canvas(ax, projection),
            FitOptions(select=select).select,
            "correlation" if is_scaled else None,
        )

    def plot_scores(
        self, scores: xr.DataArray, k: int = 4, *, ax: Any = None, projection: Any = None
    ) -> "Figure":
        """Draw the first k modes' scores: as series, as images on a raster, or as a scatter."""
        first = slice(0, checked("k", integer(1), k))
        return plots.scores(scores.isel(mode=first), plots.Canvas(ax, projection))

    def _transform(self, data: Any, whiten: bool | None, usage: Usage) -> xr.DataArray:
        return self._applier.transform(data, whiten, usage)

    def _reconstruct(self, data: Any, usage: Usage) -> Labelled:
        return self._applier.reconstruct(data, usage)

    def _signs_at(self, labels: Mapping[str, Any]) -> Floats:
        name, distance = distances(self._metadata.grid, labels)
        patterns = self.patterns[name] if self._metadata.grid.is_dataset else self.patterns
        distance = distance.where((abs(patterns.variable) > 0).any("mode"), np.inf).compute()
        if np.isinf(distance).all():
            raise LayoutError(f"orient finds no feature that varies at {labels}. Choose another.")
        index = np.unravel_index(np.argmin(distance.values), distance.shape)
        return np.where(patterns.isel(dict(zip(distance.dims, index))).values < 0, -1.0, 1.0)

    def _signed(self, signs: Floats) -> Self:
        modes, flipped = self._modes, copy(self)
        maps = {name: getattr(modes, name) * signs[:, None] for name in ("components", "patterns")}
        _ModeSet.__init__(flipped, modes._replace(**maps), self._metadata)  # type: ignore[arg-type]
        return flipped

    def _whitening(self) -> Self:
        whitening = copy(self)
        findings = self._metadata.findings | {"whiten": True}
        whitening._metadata = replace(self._metadata, findings=findings)
        return whitening

    def _smoothing(self) -> Self:
        """Return the model whose `reconstruct` replaces observed values too."""
        smoothing = copy(self)
        smoothing._modes = self._modes._replace(filling=None)
        return smoothing

    def _summary(self) -> summary.Summary:
        return summary.of_modes(type(self).__name__, self._modes, self._metadata, None)

    @property
    def _covariances(self) -> Floats:
        return self._modes.patterns * np.sqrt(self._modes.variance)[:, None]

    @property
    def _to_scores(self) -> Floats:
        """The (n, k) matrix that takes anomalies to scores."""
        return np.nan_to_num(self._modes.components * self._modes.factor).T

    @property
    def _applier(self) -> Applier:
        return Applier(self._modes, self._to_scores, self._metadata)

    @cached_property
    def _numbers(self) -> range:
        return range(1, len(self._modes.variance) + 1)

    def _maps(self, values: Floats, name: str, has_units: bool = False) -> Labelled:
        leading = {"mode": np.array(self._numbers)}
        return self._metadata.grid.wrap(values.copy(), name, leading, has_units=has_units)

    def _per_mode(self, values: Floats, name: str) -> xr.DataArray:
        return xr.DataArray(values.copy(), {"mode": np.array(self._numbers)}, "mode", name)


class PCAModel(_ModeSet):
    """A fitted PCA, from `fit` or `load`. It never changes, and does not hold its input."""

    def truncate(self, k: int) -> "PCAModel":
        """Return the model of the first k modes."""
        k = checked("k", integer(1), k)
        if k > len(self._numbers):
            raise PlanError(
                f"The model has {len(self._numbers)} modes, not {k}. Fit again with "
                f"n_components={k}."
            )
        return PCAModel(self._modes.select(np.arange(k)), self._metadata)

    def diagnostics(
        self,
        data: Any,
        *,
        baseline: str = "model",
        missing: str | None = None,
        groupby: Any = None,
        device: str = "cpu",
    ) -> xr.Dataset:
        """Return each sample's squared residual in z, `spe`, and Hotelling's `t2`; lazily.

        The options are those of `transform`. Under least squares, `spe` is taken over a sample's
        values, and scaled to be judged by the same `limits` as that of a complete sample.
        """
        self._require_components("diagnostics")
        usage = Usage.of(self._metadata, baseline, missing, groupby, device)
        return diagnosing.diagnostics(self._modes, self._metadata, data, usage)

    def limits(self, level: float = 0.99) -> xr.Dataset:
        """Return the `spe` and `t2` of `diagnostics` that this share of new samples stay below.

        They hold for independent normal samples like the fitted ones. A limit that the model
        cannot tell is NaN, with a warning and the attribute `reason`.
        """
        self._require_components("limits")
        return diagnosing.limits(self._modes, self._metadata, level)

    def north_errors(self, effective_samples: Any = None) -> xr.DataArray:
        """Return each eigenvalue's sampling error, λ√(2/N), by North et al. (1982).

        N counts all the samples, unless `effective_samples` gives a number, or the scores to
        estimate it from. Either way the coordinates allow for persistence: `effective_samples`,
        and `separated`, which is False where a mode's error bar meets a neighbour's.
        """
        return significance.north_errors(self._modes, self._metadata, effective_samples)

    def rule_n(self, effective_samples: Any = None, level: float = 0.95) -> xr.DataArray:
        """Return the share of variance that noise stays below in each mode's place, at this level.

        The noise has the variance that the earlier modes leave, and the fit's weights and
        persistence. The coordinate `significant` is True up to the first mode that does not exceed
        its own. Shares that cannot be told are NaN, with a warning and the attribute `reason`.
        """
        level = checked("level", fraction, level)
        return significance.rule_n_shares(self._modes, self._metadata, effective_samples, level)

    def bootstrap(
        self, scores: Any, n: int = 200, block: int | None = None, seed: int = 0
    ) -> xr.Dataset:
        """Resample the scores in blocks, and return `explained_variance` and `congruence`.

        By default it chooses the block, and corrects the variances so that their quantiles are an
        interval for the true ones. With `block` it is a plain circular bootstrap.
        """
        most = min(_MOST_DRAWS, _MOST_DRAWN_VALUES // len(self._numbers))
        n, seed = checked("n", integer(1, most), n), FitOptions(seed=seed).seed
        block = None if block is None else checked("block", integer(1), block)
        return significance.resample(self._modes, self._metadata, scores, n, block, seed)

    def varimax(self, k: int, *, normalize: bool = True) -> "RotatedModel":
        """Rotate the first k modes. `normalize` is Kaiser's normalisation of each feature."""
        return self.promax(k, 1, normalize=normalize)

    def promax(self, k: int, power: float = 4, *, normalize: bool = True) -> "RotatedModel":
        """Rotate the first k modes obliquely, so that their scores may correlate."""
        if not self._modes.components.size:
            raise PlanError(
                "Rotation, as by varimax, needs the components in memory, and these are too large "
                "for it. Fit a region or a coarser grid, or raise memory_limit."
            )
        if not 1 <= (power := checked("power", positive, power)) <= _HIGHEST_POWER:
            raise PlanError(
                f"power must be at least 1, which is varimax, and at most {_HIGHEST_POWER}, not "
                f"{power:g}."
            )
        kept = self.truncate(k)
        if not (kept._modes.variance > 0).all():
            useful = np.count_nonzero(kept._modes.variance)
            raise PlanError(f"Only {useful} modes have any variance. Rotate at most that many.")
        return RotatedModel(kept, normalize, power)

    def plot_scree(self, effective_samples: Any = None, *, ax: Any = None) -> "Figure":
        """Draw each mode's share of the variance, with North's error bars."""
        errors = self._error_bars(effective_samples) / (self.total_variance or 1)
        return plots.scree(self.explained_variance_ratio, errors, plots.Canvas(ax))

    def to_dataset(self) -> xr.Dataset:
        """Return the whole model as the Dataset that `save` writes."""
        return model_to_dataset(self._modes, self._metadata).copy(deep=True)

    def save(
        self, store: StoreLike, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the model as a zarr group or one .nc file. `overwrite` replaces only a model."""
        save_bundle(self.to_dataset(), locate(store, storage_options), overwrite)

    def _require_components(self, method: str) -> None:
        if not self._modes.components.size:
            raise PlanError(f"{method} needs the components in memory. Use reconstruct.")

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


class RotatedModel(_ModeSet):
    """Rotated modes. Components are no longer orthogonal; under promax, nor are the scores."""

    def __init__(self, model: PCAModel, normalize: bool, power: float) -> None:
        modes = model._modes
        deviation = np.sqrt(modes.variance)
        loadings = modes.components * deviation[:, None]
        rotation, has_converged = varimax(np.nan_to_num(loadings.T), normalize)
        if not has_converged:
            raise PlanError(f"Varimax of {len(deviation)} modes does not converge. Rotate fewer.")
        if power > 1:
            rotation = rotation @ promax(np.nan_to_num(loadings.T) @ rotation, power, normalize)
        variance = (rotation**2).T @ modes.variance
        order = np.argsort(-variance, kind="stable")
        rotation, variance = rotation[:, order], variance[order]
        rotation *= eigen.signs(rotation.T @ loadings, model._metadata.grid.canonical_order())
        mixing = (rotation * deviation[:, None] / np.sqrt(variance)).T
        rotated = modes._replace(
            variance=variance,
            components=mixing @ modes.components,
            patterns=mixing @ modes.patterns,
            residual=None,
            error_bound=None,
        )
        super().__init__(rotated, model._metadata)
        self._unrotated = modes
        self._matrix = model._to_scores / deviation @ np.linalg.inv(rotation.T) * np.sqrt(variance)
        self._correlations = np.linalg.inv(rotation.T @ rotation)  # Of the scores.

    @property
    def _covariances(self) -> Floats:
        return self._correlations @ super()._covariances

    @property
    def _to_scores(self) -> Floats:
        return self._matrix

    @property
    def _applier(self) -> Applier:
        return Applier(self._modes, self._matrix, self._metadata, self._unrotated)

    def _signed(self, signs: Floats) -> Self:
        flipped = super()._signed(signs)
        flipped._matrix = self._matrix * signs
        flipped._correlations = self._correlations * np.outer(signs, signs)
        return flipped
