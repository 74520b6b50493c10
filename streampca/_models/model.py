"""What a PCA and its rotation can both do."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import TYPE_CHECKING, Any, Generic, Self, cast

import numpy as np
import xarray as xr

from streampca._display import plots, scatters, score_plots, summary
from streampca._display.comparison import side_by_side
from streampca._errors import LayoutError, PlanError, listing
from streampca._labels import origin
from streampca._labels.inputs import Labelled, fields_of
from streampca._labels.keywords import (
    Conditions,
    Data,
    Device,
    Maps,
    NewBaseline,
    NewMissing,
    SampleLabels,
    Shaped,
)
from streampca._labels.metadata import Metadata
from streampca._labels.nearest import distances
from streampca._locations.locate import StorageOptions, StoreLike, locate
from streampca._math.arrays import Floats, divide
from streampca._math.modes import Modes
from streampca._models import labelling
from streampca._models.comparing import comparison
from streampca._models.decomposition import Decomposition
from streampca._models.matched import Usage
from streampca._options import FitOptions, checked, integer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Model(summary.Summarised, Generic[Maps]):
    """A view of one decomposition."""

    def __init__(self, decomposition: Decomposition) -> None:
        self._decomposition = decomposition

    @property
    def components(self) -> Maps:
        """(mode, *features) unit vectors, in the space of scaled and weighted anomalies."""
        return cast(Maps, self._decomposition.components())

    @property
    def patterns(self) -> Maps:
        """(mode, *features) in data units: data ≈ baseline + scores @ patterns."""
        return cast(Maps, self._decomposition.patterns())

    @property
    def mean(self) -> Maps:
        """The mean of each feature; with `groupby`, of each group."""
        return cast(Maps, self._decomposition.mean())

    @property
    def explained_variance(self) -> xr.DataArray:
        """The variance of each mode's scores."""
        return self._decomposition.per_mode(self._modes.variance, "explained_variance")

    @property
    def explained_variance_ratio(self) -> xr.DataArray:
        """Each mode's share of the exact total variance."""
        ratio = self._modes.variance / (self._modes.total_variance or 1)
        return self._decomposition.per_mode(ratio, "explained_variance_ratio")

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
        data: Data,
        *,
        whiten: bool | None = None,
        baseline: NewBaseline = "model",
        missing: NewMissing = None,
        groupby: SampleLabels = None,
        device: Device = "cpu",
    ) -> xr.DataArray:
        """Project data onto the modes.

        Parameters
        ----------
        data
            Any samples of the fitted features, which are matched by label; or an iterator of
            batches of them, which is consumed at once.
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
        device
            "gpu" moves each chunk to the GPU as it is read.

        Returns
        -------
        DataArray
            The (*samples, mode) scores. They are lazy if the data is chunked.
        """
        usage = Usage.of(self._metadata, baseline, missing, groupby, device)
        scores = self._decomposition.transform(data, usage, whiten)
        is_of_cells = isinstance(data, xr.DataArray) and data.dims == ("obs", "var") and data.chunks
        cells = cast(xr.DataArray, data) if is_of_cells else None
        scores.encoding[origin.KEY] = origin.Origin(self._modes, self._metadata, cells)
        return scores

    def inverse_transform(
        self, scores: Shaped | xr.Dataset, *, groupby: SampleLabels = None
    ) -> Maps:
        """Turn scores back into data.

        Parameters
        ----------
        scores
            As `transform` gives them by default. If only some modes are selected, only those
            are rebuilt.
        groupby
            Group labels that the scores do not carry themselves.

        Returns
        -------
        DataArray or Dataset
            The data that the scores stand for, with its baseline.
        """
        return cast(Maps, self._decomposition.inverse_transform(scores, groupby))

    def reconstruct(
        self,
        data: Data,
        *,
        baseline: NewBaseline = "model",
        missing: NewMissing = None,
        groupby: SampleLabels = None,
        device: Device = "cpu",
    ) -> Maps:
        """Keep the part of the data that the modes explain.

        A model fitted with missing="iterate" keeps every value instead, and fills only the gaps.

        Parameters
        ----------
        data, baseline, missing, groupby, device
            As in `transform`.

        Returns
        -------
        DataArray or Dataset
            That part, with the baseline put back. It is lazy if the data is chunked.
        """
        usage = Usage.of(self._metadata, baseline, missing, groupby, device)
        return cast(Maps, self._decomposition.reconstruct(data, usage))

    def flip(self, *modes: int) -> Self:
        """Negate some modes.

        Parameters
        ----------
        *modes
            Their numbers, from 1.

        Returns
        -------
        Self
            A new model.
        """
        numbers = self._decomposition.numbers.tolist()
        if strange := [mode for mode in modes if mode not in numbers]:
            raise PlanError(f"The model has modes 1 to {len(numbers)}, not {strange[0]!r}.")
        return self._signed(np.where(np.isin(numbers, modes), -1.0, 1.0))

    def orient(self, **labels: object) -> Self:
        """Make every mode positive at the nearest feature that varies.

        Parameters
        ----------
        **labels
            The feature's coordinates, such as lat=38, lon=-9. In a Dataset, `variable` chooses
            among the fields.

        Returns
        -------
        Self
            A new model.
        """
        return self._signed(self._signs_at(labels))

    def affine(self, *, whiten: bool | None = None) -> tuple[Floats, Floats]:
        """Give the model as one matrix and one offset, if it needs no labels.

        Parameters
        ----------
        whiten
            As in `transform`.

        Returns
        -------
        W : ndarray
            Of shape (n, k). Put 0 for the features that had no values.
        b : ndarray
            Of shape (k,), such that x @ W + b are the scores of ravelled samples that have been
            through any `preprocess`.
        """
        self._decomposition.require_in_memory("affine", "Use transform.")
        metadata = self._metadata
        if needs := metadata.design.label_names:
            raise PlanError(
                f"This model needs {listing(needs)} for each sample, so is not one matrix and "
                "offset. Use transform."
            )
        whiten = metadata.whitens if whiten is None else whiten
        scale = divide(1, np.sqrt(self._modes.variance)) if whiten else 1
        matrix = self._modes.to_scores() * scale
        return matrix, -np.nan_to_num(self._modes.baseline.mean[0]) @ matrix

    def covariance_maps(self) -> Maps:
        """Give the maps to publish: the anomalies that go with a score of one deviation.

        Returns
        -------
        DataArray or Dataset
            The (mode, *features) covariance of each standardised score with the anomalies.
        """
        return cast(Maps, self._decomposition.covariance_maps())

    def correlation_maps(self) -> Maps:
        """Correlate each score with each feature.

        Returns
        -------
        DataArray or Dataset
            The (mode, *features) correlations. Those of constant features are 0.
        """
        return cast(Maps, self._decomposition.correlation_maps())

    def plot_modes(
        self,
        k: int = 4,
        *,
        ax: "Axes | Iterable[Axes] | None" = None,
        projection: object = None,
        select: Conditions = None,
    ) -> "Figure":
        """Draw the covariance maps, or the correlation maps of a standardised fit.

        Parameters
        ----------
        k
            How many modes to draw.
        ax
            Axes for each panel.
        projection
            One of cartopy's, with coastlines if it has downloaded them.
        select
            The level to draw; by default, the one where the modes are strongest.

        Returns
        -------
        Figure
            Maps, curves or bars, by what the features are.
        """
        first = slice(0, checked("k", integer(1), k))
        is_scaled = self._metadata.options["standardize"] is True
        maps = self.correlation_maps() if is_scaled else self.covariance_maps()
        return plots.modes(
            fields_of(maps.isel(mode=first)),
            [f"{ratio:.1%}" for ratio in self.explained_variance_ratio.values[first]],
            plots.Canvas(ax, projection),
            FitOptions(select=select).select,
            "correlation" if is_scaled else None,
        )

    def plot_comparison(
        self,
        other: "Model[Labelled]",
        k: int = 3,
        *,
        projection: object = None,
        select: Conditions = None,
    ) -> "Figure":
        """Draw each mode beside the one of another model that is most like it.

        Parameters
        ----------
        other
            A model that `compare` takes. Of several variables, the first is drawn.
        k, projection, select
            As in `plot_modes`.

        Returns
        -------
        Figure
            Pairs of covariance maps, above the congruences and the principal angles.
        """
        found = comparison(self._decomposition, other._decomposition)
        ours, theirs = (fields_of(each.covariance_maps()) for each in (self, other))
        name, a = next(iter(ours.items()))
        b = theirs[name] if name in theirs else next(iter(theirs.values()))
        canvas, level = plots.Canvas(None, projection), FitOptions(select=select).select or {}
        return side_by_side(a, b, found, checked("k", integer(1), k), canvas, level)

    def plot_scores(
        self,
        scores: xr.DataArray,
        k: int = 4,
        *,
        color: str | None = None,
        ax: "Axes | Iterable[Axes] | None" = None,
        projection: object = None,
    ) -> "Figure":
        """Draw scores.

        Parameters
        ----------
        scores
            From `transform`.
        color
            A coordinate of the samples, or a date part. The modes are then drawn against each
            other, with a legend. Of over 20,000 samples, so many are drawn at random.
        k, ax, projection
            As in `plot_modes`.

        Returns
        -------
        Figure
            Series, images or a scatter, by what the samples are.
        """
        first = slice(0, checked("k", integer(1), k))
        scores = labelling.as_scores(scores, self._metadata.grid)[0].isel(mode=first)
        canvas, shares = plots.Canvas(ax, projection), self.explained_variance_ratio
        if color is not None or (self._metadata.is_table and not scatters.is_series(scores)):
            return scatters.pairs(scores, shares, color, canvas)
        return score_plots.scores(scores, shares, canvas)

    def plot_biplot(
        self,
        scores: xr.DataArray | None = None,
        *,
        color: str | None = None,
        modes: tuple[int, int] = (1, 2),
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Draw samples as points and features as arrows, on two modes (Gabriel, 1971).

        Parameters
        ----------
        scores
            From `transform`. They are drawn in standard deviations.
        color, ax
            As in `plot_scores`.
        modes
            The two to draw, across and up.

        Returns
        -------
        Figure
            An arrow is a feature's covariance with the two scores, after any scaling and
            weighting: for a standardised fit, its correlation. The 15 longest are drawn.
        """
        self._decomposition.require_in_memory("A biplot", "Use plot_scores.")
        variance, numbers = self.explained_variance, list(modes)
        if len(numbers) != 2 or not np.isin(numbers, variance["mode"]).all():
            raise PlanError(
                f"A biplot needs two of the model's {len(variance)} modes, not {modes}."
            )
        rows, grid = np.subtract(numbers, 1), self._metadata.grid
        arrows = self._modes.components[rows] * np.sqrt(self._modes.variance[rows, None])
        if scores is not None:
            scores = labelling.as_scores(scores, grid)[0]
            scores = scores.assign_coords(mode=labelling.mode_positions(scores, len(variance)) + 1)
            if not np.isin(numbers, scores["mode"]).all():
                raise LayoutError(f"The scores lack one of the modes {modes}. Give all of them.")
            scores = scores.sel(mode=numbers)
            if not labelling.is_whitened(scores, self._metadata):
                scores = scores * divide(1, np.sqrt(self._modes.variance[rows]))
        shares = self.explained_variance_ratio.sel(mode=numbers)
        return scatters.biplot(scores, arrows, grid, shares, color, plots.Canvas(ax))

    def to_dataset(self) -> xr.Dataset:
        """Give the whole model as plain xarray.

        Returns
        -------
        Dataset
            What `save` writes.
        """
        return self._decomposition.to_dataset()

    def save(
        self, store: StoreLike, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the model, for `load`.

        Parameters
        ----------
        store
            A path or a URL. It becomes a zarr group, or one netCDF file if it ends in .nc.
        overwrite
            Replace an earlier model. Nothing else is ever replaced.
        storage_options
            Endpoint, credentials and the like, for a URL.
        """
        self._decomposition.save(locate(store, storage_options), overwrite)

    @property
    def _modes(self) -> Modes:
        return self._decomposition.modes

    @property
    def _metadata(self) -> Metadata:
        return self._decomposition.metadata

    def _of(self, decomposition: Decomposition) -> Self:
        changed = copy(self)
        changed._decomposition = decomposition
        return changed

    def _signs_at(self, labels: Mapping[str, Any]) -> Floats:
        name, distance = distances(self._metadata.grid, labels)
        patterns: Any = self.patterns[name] if self._metadata.grid.is_dataset else self.patterns
        distance = distance.where((abs(patterns.variable) > 0).any("mode"), np.inf).compute()
        if np.isinf(distance).all():
            raise LayoutError(f"orient finds no feature that varies at {labels}. Choose another.")
        index = np.unravel_index(np.argmin(distance.values), distance.shape)
        return np.where(patterns.isel(dict(zip(distance.dims, index))).values < 0, -1.0, 1.0)

    def _signed(self, signs: Floats) -> Self:
        return self._of(self._decomposition.signed(signs))

    def _whitening(self) -> Self:
        diagnostics = self._metadata.diagnostics | {"whiten": True}
        return self._of(self._decomposition.with_metadata(diagnostics=diagnostics))

    def _smoothing(self) -> Self:
        """Return the model whose `reconstruct` replaces observed values too."""
        return self._of(self._decomposition.with_modes(self._modes._replace(filling=None)))


class RotatedModel(Model[Maps]):
    """Modes from `varimax` or `promax`. They are not orthogonal; under promax, nor are the scores.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> model = streampca.fit(np.random.default_rng(0).random((100, 6)), n_components=3)
    >>> model.varimax(2).save("rotated.nc")
    >>> streampca.load("rotated.nc").components.shape
    (2, 6)
    """

    def _summary(self) -> summary.Summary:
        return summary.of_modes("RotatedModel", self._modes, self._metadata, None)
