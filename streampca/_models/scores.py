"""A model's scores as series in time."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca._errors import LayoutError
from streampca._labels.metadata import Metadata
from streampca._labels.selection import Selection
from streampca._labels.steps import step_numbers, time_coord
from streampca._labels.table import Table
from streampca._labels.window import clock_of
from streampca._math.arrays import Floats, Ints
from streampca._math.modes import Modes
from streampca._math.sampling import Stretch
from streampca._models.labelling import is_whitened
from streampca._options import condition_of

_MOST_STEPS = 1 << 16  # That are looked at for their persistence.


class Scores(NamedTuple):
    """Unwhitened, by member and then by time. They are NaN for samples that were not fitted."""

    values: Floats  # (members, steps, k)
    steps: Ints
    weight: Floats | None  # (members, steps); None if the fit had some that the scores lack

    @classmethod
    def of(cls, given: Any, modes: Modes, metadata: Metadata) -> "Scores":
        scores = _of_fitted(_labelled(given, len(modes.variance)), metadata)
        dims = scores.dims[:-1]
        dim, name = time_coord(scores, dims) or (dims[-1], None)
        steps = step_numbers(scores, name, scores.sizes[dim])
        if steps is None:
            raise LayoutError(
                f"The scores must be in the order of {name!r}. Sort them, with sortby."
            )
        scores = scores.transpose(..., dim, "mode")
        values = scores.values.reshape(-1, *scores.shape[-2:]).astype(float)
        if is_whitened(scores, metadata):
            values = values * np.sqrt(modes.variance)
        if np.isnan(values).any(axis=-1).all():
            raise LayoutError("Every score is NaN. Give those of the fitted samples.")
        weight = None
        if not (name := metadata.options["sample_weights"]):
            weight = np.ones(values.shape[:2])
        elif name in scores.coords:
            spread = scores[name].variable.set_dims(dict(scores[..., 0].sizes))
            weight = spread.values.reshape(values.shape[:2]).astype(float)
        return cls(values, steps, weight)

    def stretch(self) -> Stretch:
        """Return the first of them, weighted and centred."""
        first = int((~np.isnan(self.values[..., 0])).any(axis=0).argmax())
        steps = self.steps[first : first + _MOST_STEPS]
        part = np.s_[: _MOST_STEPS // len(steps), first : first + len(steps)]
        values, clock = self.values[part], clock_of(steps, len(self.values[part]))
        is_there = ~np.isnan(values).any(axis=-1, keepdims=True)
        values = np.where(is_there, values, 0)
        values = (values - values.sum(axis=(0, 1)) / max(is_there.sum(), 1)) * is_there
        if self.weight is not None:
            values *= np.sqrt(np.nan_to_num(self.weight[part]))[..., None]
        return Stretch(values.reshape(-1, values.shape[-1]), clock)


def _labelled(given: Any, k: int) -> xr.DataArray:
    scores = given["scores"] if isinstance(given, xr.Dataset) and "scores" in given else given
    if isinstance(scores, np.ndarray) and scores.ndim == 2:
        scores = xr.DataArray(scores, dims=("sample", "mode"))
    if not isinstance(scores, xr.DataArray) or scores.sizes.get("mode") != k or scores.ndim < 2:
        raise LayoutError(f"Give the scores of all {k} modes, as transform returns them.")
    # Its length may be unknown until it is computed.
    scores = xr.DataArray(scores.values, scores.coords, scores.dims).transpose(..., "mode")
    return scores.sortby("mode") if "mode" in scores.coords else scores


def _of_fitted(scores: xr.DataArray, metadata: Metadata) -> xr.DataArray:
    """`transform` keeps every sample, but only the selected ones were fitted."""
    if not (select := metadata.options["select"]):
        return scores
    table = Table({None: scores}, scores.dims[:-1], scores, False, False, False)
    labelled = (name for name in select if name.partition(".")[0] in scores.coords)
    conditions = {name: condition_of(select[name]) for name in labelled}
    return scores.where(xr.DataArray(Selection.of(table, conditions, "select", True).mask))
