"""What the results of the other analyses share. Each has a decomposition of each field."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xarray as xr

from streampca._display import plots, score_plots, summary
from streampca._labels.inputs import fields_of
from streampca._labels.keywords import Data, Device, NewBaseline, SampleLabels
from streampca._labels.metadata import Metadata
from streampca._locations.locate import StorageOptions, StoreLike, locate
from streampca._math.arrays import Floats
from streampca._math.modes import Modes
from streampca._models.decomposition import Decomposition
from streampca._models.matched import Usage, plain_missing
from streampca._options import FitOptions, checked, choice, integer
from streampca._store.analysis_format import analysis_to_dataset
from streampca._store.bundle import save_bundle

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PlainMissing = Literal["fill_mean", "nan"] | None  # Least squares needs orthonormal maps.


class Result(summary.Summarised):
    """It never changes, and does not hold its input."""

    _MAPS: tuple[str, ...]  # The members that `to_dataset` and `streampca export` give.

    def __init__(
        self,
        kind: str,
        fields: Sequence[tuple[Modes, Metadata]],
        values: Mapping[str, Floats],
        diagnostics: dict[str, Any],
    ) -> None:
        """`values` has one number for each mode under each name, and `diagnostics` is JSON."""
        self._kind, self._values, self._diagnostics = kind, values, diagnostics
        self._fields = [Decomposition(*each) for each in fields]
        self._modes, self._metadata = fields[0]
        self._k = len(next(iter(values.values())))

    @property
    def variance_kept(self) -> float | tuple[float, ...]:
        """The share of each field's variance that was analysed: 1 where the result is exact."""
        kept = self._diagnostics["variance_kept"]
        return tuple(kept) if kept[1:] else kept[0]

    def to_dataset(self) -> xr.Dataset:
        """Give the results as plain xarray.

        Returns
        -------
        Dataset
            Each by its name. Complex maps are split into real and imaginary parts.
        """
        found = {name: self._per_mode(name) for name in self._values if name != "offset"}
        attrs = {"variance_kept": self._diagnostics["variance_kept"]}
        return xr.Dataset(found | self._maps(), attrs=attrs)

    def save(
        self, store: StoreLike, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the result, for `load`.

        Parameters
        ----------
        store, overwrite, storage_options
            As in `PCAModel.save`.
        """
        save_bundle(analysis_to_dataset(*self._parts()), locate(store, storage_options), overwrite)

    def plot_scores(
        self, scores: xr.DataArray, k: int = 4, *, ax: "Axes | Iterable[Axes] | None" = None
    ) -> "Figure":
        """Draw scores, or their real parts.

        Parameters
        ----------
        scores, k, ax
            As in `PCAModel.plot_scores`.

        Returns
        -------
        Figure
            Series, images or a scatter, by what the samples are.
        """
        first = slice(0, checked("k", integer(1), k))
        return score_plots.scores(scores.real.isel(mode=first), None, plots.Canvas(ax))

    def plot_modes(
        self,
        k: int | None = None,
        *,
        ax: "Axes | Iterable[Axes] | None" = None,
        projection: object = None,
        select: Mapping[str, object] | None = None,
    ) -> "Figure":
        """Draw the leading modes.

        Parameters
        ----------
        k
            How many: by default four, or two if each has several panels.
        ax, projection, select
            As in `PCAModel.plot_modes`.

        Returns
        -------
        Figure
            For coupled modes, both homogeneous maps. For extended ones, the anomalies at up to
            four lags. For complex ones, those at a real score and a quarter of a turn later.
        """
        is_coupled = len(self._fields) > 1
        every = self._panels()
        usual = 4 if is_coupled or len(every) == 1 else 2
        first = slice(0, usual if k is None else checked("k", integer(1), k))
        panels = {
            ", ".join(str(x) for x in (key, title) if x is not None) or None: x.isel(mode=first)
            for title, maps in every.items()
            for key, x in fields_of(maps).items()
        }
        level, unit = FitOptions(select=select).select, "correlation" if is_coupled else None
        return plots.modes(panels, self._titles()[first], plots.Canvas(ax, projection), level, unit)

    def _panels(self) -> dict[Any, Any]:
        raise NotImplementedError

    def _spectrum(self, canvas: plots.Canvas) -> "Figure | None":
        return None

    def _titles(self) -> list[str]:
        return [f"{share:.1%}" for share in self._values["explained_variance_ratio"]]

    def _parts(self) -> tuple[str, list[tuple[Modes, Metadata]], Mapping[str, Floats], Any]:
        fields = [(each.modes, each.metadata) for each in self._fields]
        return self._kind, fields, self._values, self._diagnostics

    def _summary(self) -> summary.Summary:
        return summary.of_analysis(*self._parts())

    def _maps(self) -> dict[str, xr.DataArray]:
        return named_maps(self, self._MAPS, "")

    def _per_mode(self, name: str) -> xr.DataArray:
        modes = {"mode": np.arange(1, self._k + 1)}
        return xr.DataArray(self._values[name].copy(), modes, "mode", name)

    def _wrap(self, values: Any, name: str, has_units: bool = False, **leading: Any) -> Any:
        leading = {"mode": np.arange(1, self._k + 1), **leading}
        return self._metadata.grid.wrap(values.copy(), name, leading, has_units=has_units)


class ProjectingResult(Result):
    def transform(
        self,
        data: Data,
        *,
        baseline: NewBaseline = "model",
        missing: PlainMissing = None,
        groupby: SampleLabels = None,
        device: Device = "cpu",
    ) -> xr.DataArray:
        """Project data onto the modes.

        Parameters
        ----------
        data, baseline, missing, groupby, device
            As in `CoupledField.transform`.

        Returns
        -------
        DataArray
            The (*samples, mode) scores. Extended ones are those of the window that starts at each
            sample, or NaN where it is broken. Hilbert, POP and DMD scores are complex.
            All but Hilbert scores are lazy if the data is chunked.
        """
        return self._scores(data, plain_usage(self._metadata, baseline, missing, groupby, device))

    def _scores(self, data: Data, usage: Usage) -> xr.DataArray:
        raise NotImplementedError


def plain_usage(
    metadata: Metadata, baseline: str, missing: str | None, groupby: Any, device: str
) -> Usage:
    missing = checked("missing", choice("fill_mean", "nan"), missing or plain_missing(metadata))
    return Usage.of(metadata, baseline, missing, groupby, device)


def named_maps(owner: Any, members: Sequence[str], prefix: str) -> dict[str, xr.DataArray]:
    found: dict[str, xr.DataArray] = {}
    for member in members:
        maps = getattr(owner, member)
        for key, field in fields_of(maps() if callable(maps) else maps).items():
            found |= real_parts(field, prefix + member + ("" if key is None else f"_{key}"))
    return found


def real_parts(field: xr.DataArray, name: str) -> dict[str, xr.DataArray]:
    """Few formats have complex numbers."""
    is_complex = field.dtype.kind == "c"
    return {f"{name}_real": field.real, f"{name}_imag": field.imag} if is_complex else {name: field}
