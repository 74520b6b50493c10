"""What a model's scores say of its sampling error. No data is read."""

from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, PlanError, listing
from streampca._labels.metadata import Metadata
from streampca._labels.selection import Selection
from streampca._labels.steps import Runs, step_numbers, time_coord
from streampca._labels.table import Table
from streampca._math import significance
from streampca._math.arrays import Floats
from streampca._math.modes import Modes
from streampca._models.applying import is_whitened
from streampca._options import checked, condition_of, positive


def in_time_order(
    scores: Any, modes: Modes, metadata: Metadata
) -> tuple[Floats, Runs, xr.DataArray]:
    """Return the (m, k) scores, unwhitened; their runs; and the scores as given."""
    scores = scores["scores"] if isinstance(scores, xr.Dataset) and "scores" in scores else scores
    if isinstance(scores, np.ndarray) and scores.ndim == 2:
        scores = xr.DataArray(scores, dims=("sample", "mode"))
    k = len(modes.variance)
    if not isinstance(scores, xr.DataArray) or scores.sizes.get("mode") != k or scores.ndim < 2:
        raise LayoutError(f"Give the scores of all {k} modes, as transform returns them.")
    scores = scores.transpose(..., "mode")
    scores = scores.sortby("mode") if "mode" in scores.coords else scores
    values, dims = scores.values.reshape(-1, k).astype(float), scores.dims[:-1]
    if is_whitened(scores, metadata):
        values = values * np.sqrt(modes.variance)
    dim, name = time_coord(scores, dims) or (dims[-1], None)
    steps = step_numbers(scores, name, scores.sizes[dim])
    if steps is None:
        raise LayoutError(f"The scores must be in the order of {name!r}. Sort them, with sortby.")
    has_values = ~np.isnan(values).any(axis=1)
    return values, Runs.of(scores.shape[:-1], dims.index(dim), steps, has_values), scores


def of_fitted(scores: Any, metadata: Metadata) -> Any:
    """`transform` keeps every sample, but only the selected ones were fitted."""
    if not (isinstance(scores, xr.DataArray) and (select := metadata.options["select"])):
        return scores
    table = Table(
        {None: scores}, tuple(x for x in scores.dims if x != "mode"), scores, False, False, False
    )
    labelled = (name for name in select if name.partition(".")[0] in scores.coords)
    conditions = {name: condition_of(select[name]) for name in labelled}
    return scores.where(xr.DataArray(Selection.of(table, conditions, "select", True).mask))


def effective_count(given: Any, modes: Modes, metadata: Metadata) -> Floats:
    """Return the independent samples behind each mode's variance."""
    if np.ndim(given) == 0 and not isinstance(given, xr.Dataset):
        count = modes.n_samples if given is None else checked("effective_samples", positive, given)
        return np.full(len(modes.variance), float(count))
    values, runs, _ = in_time_order(of_fitted(given, metadata), modes, metadata)
    earlier, later = runs.windows([0, 1])
    if len(earlier) == 0:
        raise LayoutError("No two of these scores are neighbours in time. Give a number instead.")
    steps = ((values[later] - values[earlier]) ** 2).mean(axis=0)
    r = significance.persistence(values[runs.rows].var(axis=0), steps, len(runs.rows))
    return significance.independent_samples(modes.n_samples, r, r).clip(2)


def noise_thresholds(modes: Modes, metadata: Metadata, given: Any, level: float) -> Floats:
    """Features of unequal variance count as fewer equal ones."""
    variances = np.nan_to_num(modes.feature_variance * modes.factor**2)
    if not variances.any():
        raise PlanError("rule_n needs features that vary, and their variances in memory.")
    count = modes.variance.sum() / (modes.variance / effective_count(given, modes, metadata)).sum()
    spread = 1 if metadata.options["standardize"] is True else 1 + 2 / max(count - 1, 1)
    n = min(spread * variances.sum() ** 2 / (variances @ variances), np.count_nonzero(variances))
    return significance.noise_shares(round(count), round(n), len(modes.variance), level)


def bootstrap(
    modes: Modes, metadata: Metadata, scores: Any, n: int, block: int, seed: int
) -> xr.Dataset:
    values, runs, scores = in_time_order(of_fitted(scores, metadata), modes, metadata)
    weight, name = np.ones(len(values)), metadata.options["sample_weights"]
    if name and name not in scores.coords:
        raise LayoutError(
            f"The samples were weighted by {name}, and the scores have only "
            f"{listing(scores.coords)}. Fit with the weights as a coordinate."
        )
    if name:
        weight = scores[name].variable.set_dims(dict(scores[..., 0].sizes)).values.ravel()
    if block > len(runs.rows) / 2:
        raise PlanError(
            f"block={block} is over half of the {len(runs.rows):,} samples. Shorten it."
        )
    options = metadata.options
    center = options["center"] and not options["base_period"]
    found = significance.resampled(
        values[runs.rows], weight[runs.rows], n, block, seed, options["ddof"], center
    )
    coords = {"member": np.arange(1, n + 1), "mode": np.arange(1, values.shape[1] + 1)}
    return xr.Dataset(
        {k: (("member", "mode"), x) for k, x in zip(["explained_variance", "congruence"], found)},
        coords,
    )
