"""The results of the other analyses. Each holds, for each field, a set of real maps as `Modes`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from streampca._display import plots, summary
from streampca._labels.inputs import fields_of
from streampca._labels.metadata import Metadata
from streampca._labels.steps import Runs, even_time
from streampca._locations.locate import StorageOptions, StoreLike, locate
from streampca._math.analytic import analytic_signal, as_complex
from streampca._math.arrays import Floats, divide
from streampca._math.modes import Modes
from streampca._models.matched import plain_missing
from streampca._models.model import Labelled, PCAModel
from streampca._options import FitOptions, checked, integer
from streampca._store.analysis_format import analysis_to_dataset
from streampca._store.bundle import save_bundle

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Side = tuple[Modes, Metadata]


class Result(summary.Summarised):
    """It never changes, and does not hold its input."""

    _MAPS: tuple[str, ...]  # The members that `to_dataset` and `streampca export` give.

    def __init__(
        self, kind: str, sides: Sequence[Side], values: Mapping[str, Floats], facts: dict[str, Any]
    ) -> None:
        self._kind, self._sides, self._values, self._facts = kind, sides, values, facts
        self._modes, self._metadata = sides[0]
        self._k = len(next(iter(values.values())))

    @property
    def variance_kept(self) -> Any:
        """The share of each field's variance that was analysed: 1 where the result is exact."""
        kept = self._facts["variance_kept"]
        return tuple(kept) if kept[1:] else kept[0]

    def to_dataset(self) -> xr.Dataset:
        """Return the results by name. Complex maps are split into real and imaginary parts."""
        found = {name: self._per_mode(name) for name in self._values if name != "offset"}
        return xr.Dataset(
            found | self._maps(), attrs={"variance_kept": self._facts["variance_kept"]}
        )

    def save(
        self, store: StoreLike, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the result, for `load`, as a zarr group or one .nc file."""
        dataset = analysis_to_dataset(self._kind, self._sides, self._values, self._facts)
        save_bundle(dataset, locate(store, storage_options), overwrite)

    def _summary(self) -> summary.Summary:
        return summary.of_analysis(self._kind, self._sides, self._values, self._facts)

    def _maps(self) -> dict[str, xr.DataArray]:
        return named_maps(self, self._MAPS, "")

    def _per_mode(self, name: str) -> xr.DataArray:
        return xr.DataArray(
            self._values[name].copy(), {"mode": np.arange(1, self._k + 1)}, "mode", name
        )

    def _wrap(self, values: Any, name: str, has_units: bool = False, **leading: Any) -> Labelled:
        leading = {"mode": np.arange(1, self._k + 1), **leading}
        return self._metadata.grid.wrap(values.copy(), name, leading, has_units=has_units)

    def _projections(self, data: Any, rows: slice, groupby: Any) -> xr.DataArray:
        maps = PCAModel(self._modes.select(rows), self._metadata)
        return maps.transform(data, missing=plain_missing(self._metadata), groupby=groupby)

    def plot_scores(self, scores: xr.DataArray, k: int = 4, *, ax: Any = None) -> "Figure":
        """Draw the first k modes' scores, or their real parts."""
        return plots.scores(
            scores.real.isel(mode=slice(0, checked("k", integer(1), k))), plots.Canvas(ax)
        )

    def _plot(
        self,
        panels: Mapping[str, Labelled],
        share: str,
        k: int,
        canvas: plots.Canvas,
        select: Any,
        unit: Any = None,
    ) -> "Figure":
        first = slice(0, checked("k", integer(1), k))
        fields = {
            title if key is None else f"{key}, {title}": x.isel(mode=first)
            for title, maps in panels.items()
            for key, x in fields_of(maps).items()
        }
        form = "period {:.3g}" if share == "periods" else "{:.1%}"
        notes = [form.format(x) for x in self._values[share][first]]
        return plots.modes(fields, notes, canvas, FitOptions(select=select).select, unit)


class Field:
    """One of the two fields of an MCA or a CCA."""

    def __init__(self, side: Side, is_canonical: bool) -> None:
        (self._modes, self._metadata), self._is_canonical = side, is_canonical
        self._k = len(self._modes.variance) // 3
        self._weights = PCAModel(self._modes.select(slice(0, self._k)), self._metadata)

    @property
    def components(self) -> Labelled:
        """(mode, *features): scores = z @ components.T. In an MCA they are orthonormal."""
        return self._weights.components

    @property
    def patterns(self) -> Labelled:
        """(mode, *features) in data units: data ≈ baseline + scores @ patterns."""
        return self._weights._maps(self._block(self._is_canonical), "patterns", has_units=True)

    def transform(self, data: Any, *, whiten: bool = False, groupby: Any = None) -> xr.DataArray:
        """Return (*samples, mode) scores; lazily, for chunked data."""
        missing = plain_missing(self._metadata)  # Least squares needs orthonormal maps.
        return self._weights.transform(data, whiten=whiten, missing=missing, groupby=groupby)

    def homogeneous_maps(self) -> Labelled:
        """Return the correlation of each feature with this field's scores."""
        return self._correlations(1, "homogeneous")

    def heterogeneous_maps(self) -> Labelled:
        """Return the correlation of each feature with the other field's scores."""
        return self._correlations(2, "heterogeneous")

    def _block(self, number: int) -> Floats:
        return self._modes.patterns[number * self._k :][: self._k]

    def _correlations(self, block: int, name: str) -> Labelled:
        deviation = np.sqrt(self._modes.feature_variance)
        return self._weights._maps(divide(self._block(block), deviation).clip(-1, 1), name)


class CoupledModel(Result):
    """Pairs of patterns from `mca` or `cca`. `left` is the first field, and `right` the second."""

    _MAPS = ("components", "patterns", "homogeneous_maps", "heterogeneous_maps")

    left = property(lambda self: Field(self._sides[0], self._kind == "cca"))
    right = property(lambda self: Field(self._sides[1], self._kind == "cca"))
    singular_values = property(lambda self: self._per_mode("singular_values"))
    squared_covariance_fraction = property(
        lambda self: self._per_mode("squared_covariance_fraction")
    )
    correlations = property(lambda self: self._per_mode("correlations"))

    def __init__(
        self, kind: str, sides: Sequence[Side], values: Mapping[str, Floats], facts: dict[str, Any]
    ) -> None:
        if "p_values" not in values:
            values = {**values, "p_values": np.full(len(values["correlations"]), np.nan)}
            note = "p_values are NaN, as an earlier release stored this. Run the analysis again."
            facts = facts | {"warnings": [*facts["warnings"], note]}
        super().__init__(kind, sides, values, facts)

    @property
    def p_values(self) -> xr.DataArray:
        """How often unrelated fields would give so strong a mode, after the modes before it."""
        return self._per_mode("p_values")

    def plot_modes(
        self, k: int = 4, *, ax: Any = None, projection: Any = None, select: Any = None
    ) -> "Figure":
        """Draw the first k pairs of homogeneous maps."""
        panels = {"left": self.left.homogeneous_maps(), "right": self.right.homogeneous_maps()}
        return self._plot(
            panels,
            "squared_covariance_fraction",
            k,
            plots.Canvas(ax, projection),
            select,
            "correlation",
        )

    def _maps(self) -> dict[str, xr.DataArray]:
        left, right = (named_maps(getattr(self, x), self._MAPS, f"{x}_") for x in ("left", "right"))
        taken = {name for x in left.values() for name in (*x.dims, *x.coords)} - {"mode"}
        return left | {
            k: x.rename({n: f"right_{n}" for n in taken & {*x.dims, *x.coords}})
            for k, x in right.items()
        }


class ExtendedModel(Result):
    """Sequences of patterns, from `extended`."""

    _MAPS = ("components", "patterns")

    explained_variance = property(lambda self: self._per_mode("explained_variance"))
    explained_variance_ratio = property(lambda self: self._per_mode("explained_variance_ratio"))
    components = property(lambda self: self._by_lag(self._modes.components, "components"))
    patterns = property(lambda self: self._by_lag(self._modes.patterns, "patterns"))

    def transform(self, data: Any, *, groupby: Any = None) -> xr.DataArray:
        """Return the scores of the window that starts at each sample; NaN where it is broken."""
        parts, lags = self._projections(data, slice(None), groupby), self._facts["lags"]
        dim, modes = even_time(parts, parts.dims[:-1], "extended"), np.arange(1, self._k + 1)
        each = [
            parts[..., i :: len(lags)].assign_coords(mode=modes).shift({dim: -lag})
            for i, lag in enumerate(lags)
        ]
        total = sum((x.data for x in each), -self._values["offset"].astype(parts.dtype))
        for lag in set(range(max(lags))) - set(lags):
            total = total + 0 * parts[..., :1].shift({dim: -lag}).data
        return each[0].copy(data=total)

    def plot_modes(
        self, k: int = 2, *, ax: Any = None, projection: Any = None, select: Any = None
    ) -> "Figure":
        """Draw the first k modes' anomalies for a score of one deviation, at up to four lags."""
        maps = self._by_lag(
            self._modes.patterns * np.sqrt(self._modes.variance)[:, None], "patterns"
        )
        lags = self._facts["lags"][:: -(-len(self._facts["lags"]) // 4)]
        panels = {f"lag {lag}": maps.sel(lag=lag, drop=True) for lag in lags}
        return self._plot(
            panels, "explained_variance_ratio", k, plots.Canvas(ax, projection), select
        )

    def _by_lag(self, rows: Floats, name: str) -> Labelled:
        lags = self._facts["lags"]
        return self._wrap(rows.reshape(self._k, len(lags), -1), name, name == "patterns", lag=lags)


class _ComplexModel(Result):
    """anomalies ≈ (scores @ patterns).real"""

    _MAPS = ("components", "patterns", "amplitude_maps", "phase_maps")
    _SHOWN: str  # The value that a plot's titles give.

    components = property(
        lambda self: self._wrap(as_complex(self._modes.components, self._k), "components")
    )
    patterns = property(
        lambda self: self._wrap(as_complex(self._modes.patterns, self._k), "patterns", True)
    )

    def amplitude_maps(self) -> Labelled:
        """Return each pattern's size, in data units, for a score of its typical size."""
        return self._wrap(abs(self._typical), "amplitude", True)

    def phase_maps(self) -> Labelled:
        """Return each pattern's phase in radians. A feature of greater phase leads."""
        return self._wrap(np.angle(self._typical), "phase")

    def plot_modes(
        self, k: int = 2, *, ax: Any = None, projection: Any = None, select: Any = None
    ) -> "Figure":
        """Draw the first k modes at a score that is real, and a quarter of a turn later."""
        parts = {"phase 0": self._typical.real, "phase 90°": -self._typical.imag}
        panels = {title: self._wrap(values, "patterns", True) for title, values in parts.items()}
        return self._plot(panels, self._SHOWN, k, plots.Canvas(ax, projection), select)

    @property
    def _typical(self) -> Any:
        return as_complex(self._modes.patterns, self._k) * np.sqrt(
            self._modes.variance[: self._k, None]
        )

    def _complex_scores(self, data: Any, groupby: Any) -> xr.DataArray:
        """Project on the conjugates of the last maps."""
        k = self._k
        parts = self._projections(data, slice(-2 * k, None), groupby)
        return parts[..., :k].copy(data=parts.data[..., :k] - 1j * parts.data[..., k:])


class HilbertModel(_ComplexModel):
    """Travelling patterns, from `hilbert`."""

    _SHOWN = "explained_variance_ratio"

    explained_variance = property(lambda self: self._per_mode("explained_variance"))
    explained_variance_ratio = property(lambda self: self._per_mode("explained_variance_ratio"))

    def transform(self, data: Any, *, groupby: Any = None) -> xr.DataArray:
        """Return the complex scores of the data's analytic signal, in memory."""
        scores = self._complex_scores(data, groupby)
        dims = scores.dims[:-1]
        axis = dims.index(even_time(scores, dims, "hilbert"))
        values = scores.values.reshape(-1, self._k)
        has_values = ~np.isnan(values[:, 0])
        runs = Runs.of(scores.shape[:-1], axis, np.arange(scores.shape[axis]), has_values).each()
        real, imaginary = (
            analytic_signal(x, runs, self._facts["padding"]) for x in (values.real, values.imag)
        )
        return scores.copy(
            data=np.where(has_values[:, None], real + 1j * imaginary, np.nan).reshape(scores.shape)
        )


class POPModel(_ComplexModel):
    """Damped oscillations, from `pop`. Each that oscillates is followed by its conjugate."""

    _SHOWN = "periods"

    periods = property(lambda self: self._per_mode("periods"))
    damping_times = property(lambda self: self._per_mode("damping_times"))

    def transform(self, data: Any, *, groupby: Any = None) -> xr.DataArray:
        """Return the complex scores; lazily, for chunked data."""
        return self._complex_scores(data, groupby)


KINDS = {
    "mca": CoupledModel,
    "cca": CoupledModel,
    "extended": ExtendedModel,
    "hilbert": HilbertModel,
    "pop": POPModel,
}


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
