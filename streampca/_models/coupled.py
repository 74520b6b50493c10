"""The result of `mca` and `cca`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from streampca._labels.inputs import Labelled
from streampca._labels.keywords import Data, Device, NewBaseline, SampleLabels
from streampca._labels.metadata import Metadata
from streampca._math.arrays import Floats, divide
from streampca._math.modes import Modes
from streampca._models.decomposition import Decomposition
from streampca._models.result import PlainMissing, Result, named_maps, plain_usage


class CoupledField:
    """One of the two fields of an MCA or a CCA.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).random((60, 5))
    >>> streampca.mca(x[:, :3], x[:, 2:], n_components=2).left.transform(x[:, :3]).shape
    (60, 2)
    """

    def __init__(self, maps: Decomposition, is_canonical: bool) -> None:
        """The maps are k weights, k covariances with its own scores, and k with the other's."""
        self._weights, self._with_own, self._with_other = map(
            maps.select, np.split(maps.numbers - 1, 3)
        )
        self._is_canonical, self._metadata = is_canonical, maps.metadata

    @property
    def components(self) -> Labelled:
        """(mode, *features) weights that give the scores. In an MCA they are orthonormal."""
        return self._weights.components()

    @property
    def patterns(self) -> Labelled:
        """(mode, *features) in data units: data ≈ baseline + scores @ patterns."""
        return (self._with_own if self._is_canonical else self._weights).patterns()

    def transform(
        self,
        data: Data,
        *,
        whiten: bool = False,
        baseline: NewBaseline = "model",
        missing: PlainMissing = None,
        groupby: SampleLabels = None,
        device: Device = "cpu",
    ) -> xr.DataArray:
        """Project data of this field onto its modes.

        Parameters
        ----------
        data, whiten, baseline, groupby, device
            As in `PCAModel.transform`.
        missing
            What a sample with gaps gets. The default is "fill_mean" if the analysis used that,
            and otherwise "nan".

        Returns
        -------
        DataArray
            The (*samples, mode) scores. They are lazy if the data is chunked.
        """
        usage = plain_usage(self._metadata, baseline, missing, groupby, device)
        return self._weights.transform(data, usage, whiten)

    def homogeneous_maps(self) -> Labelled:
        """Correlate each feature with this field's scores.

        Returns
        -------
        DataArray or Dataset
            The (mode, *features) correlations.
        """
        return _correlations(self._with_own, "homogeneous")

    def heterogeneous_maps(self) -> Labelled:
        """Correlate each feature with the other field's scores.

        Returns
        -------
        DataArray or Dataset
            The (mode, *features) correlations.
        """
        return _correlations(self._with_other, "heterogeneous")


def _correlations(covariances: Decomposition, name: str) -> Labelled:
    modes, grid = covariances.modes, covariances.metadata.grid
    correlations = divide(modes.patterns, np.sqrt(modes.feature_variance)).clip(-1, 1)
    return covariances.labelled(grid.shaped(correlations), name)


class CoupledModel(Result):
    """Pairs of patterns, from `mca` or `cca`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).random((60, 5))
    >>> model = streampca.cca(x[:, :3], x[:, 2:], n_pcs=3)
    >>> model.correlations.sel(mode=1).round(6).item()  # The fields share a column.
    1.0
    """

    _MAPS = ("components", "patterns", "homogeneous_maps", "heterogeneous_maps")

    def __init__(
        self,
        kind: str,
        fields: Sequence[tuple[Modes, Metadata]],
        values: Mapping[str, Floats],
        diagnostics: dict[str, Any],
    ) -> None:
        if "p_values" not in values:
            values = {**values, "p_values": np.full(len(values["correlations"]), np.nan)}
            warning = "p_values are NaN, as an earlier release stored this. Run the analysis again."
            diagnostics = diagnostics | {"warnings": [*diagnostics["warnings"], warning]}
        super().__init__(kind, fields, values, diagnostics)

    @property
    def left(self) -> CoupledField:
        """The first field."""
        return CoupledField(self._fields[0], self._kind == "cca")

    @property
    def right(self) -> CoupledField:
        """The second field."""
        return CoupledField(self._fields[1], self._kind == "cca")

    @property
    def singular_values(self) -> xr.DataArray:
        """The covariance of each pair of scores; in a CCA, their correlation."""
        return self._per_mode("singular_values")

    @property
    def squared_covariance_fraction(self) -> xr.DataArray:
        """Each mode's share of the sum of all squared singular values."""
        return self._per_mode("squared_covariance_fraction")

    @property
    def correlations(self) -> xr.DataArray:
        """The correlation of each pair of scores."""
        return self._per_mode("correlations")

    @property
    def p_values(self) -> xr.DataArray:
        """How often unrelated fields would give so strong a mode, after the modes before it."""
        return self._per_mode("p_values")

    def _panels(self) -> dict[str, Any]:
        return {"left": self.left.homogeneous_maps(), "right": self.right.homogeneous_maps()}

    def _titles(self) -> list[str]:
        return [f"{share:.1%}" for share in self._values["squared_covariance_fraction"]]

    def _maps(self) -> dict[str, xr.DataArray]:
        left = named_maps(self.left, self._MAPS, "left_")
        right = named_maps(self.right, self._MAPS, "right_")
        taken = {name for x in left.values() for name in (*x.dims, *x.coords)} - {"mode"}
        return left | {
            key: x.rename({name: f"right_{name}" for name in taken & {*x.dims, *x.coords}})
            for key, x in right.items()
        }
