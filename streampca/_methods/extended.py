"""Extended EOFs: the PCA of the anomalies beside their later selves (Weare and Nasstrom, 1982)."""

from collections.abc import Sequence
from typing import Any

import dask
import numpy as np

from streampca._api.reduction import Reduction, rows_of
from streampca._errors import PlanError
from streampca._math import eigen, symmetric
from streampca._math.arrays import EPSILON, Array, Floats, Ints
from streampca._methods.common import mode_count, options_of, shares_kept
from streampca._models.analyses import ExtendedModel
from streampca._options import checked, integer


def extended(
    data: Any,
    *,
    lags: Sequence[int],
    n_components: int | None = None,
    n_pcs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> ExtendedModel:
    """Find the leading sequences of patterns. `lags` are in steps, and `options` are `fit`'s."""
    lags = [checked("lags", integer(0), lag) for lag in np.atleast_1d(lags).tolist()]
    if not lags or len(set(lags)) < len(lags):
        raise PlanError("lags must be distinct numbers of steps, such as [0, 1, 2].")
    settings = options_of(options)
    field = Reduction(data, settings, mode_count(n_components) * len(lags), n_pcs)
    dim = field.time_dim("extended")
    field.is_used = np.ones(field.shape[0], bool)
    _windows(field, dim, lags, settings.ddof)
    with field.read(progress):
        windows = _windows(field, dim, lags, settings.ddof)
        m, width = len(windows[0]), len(lags) * len(field.variance)
        if 32 * min(m, width) ** 2 > field.memory:
            field.cut(max(int((field.memory / 32) ** 0.5) // len(lags), 1))
        k = mode_count(n_components, min(m - settings.center, len(lags) * len(field.variance)))
        solve = _between_windows if m < len(lags) * len(field.variance) else _between_lags
        values, vectors, means, total = solve(field.scores, windows, k, settings.center)
        variance = values.clip(0) / (m - settings.ddof)
        modes = field.mapped(vectors.reshape(k * len(lags), -1), variance.repeat(len(lags)))
    order = field.model._metadata.grid.canonical_order()
    order = (order + len(order) * np.arange(len(lags))[:, None]).ravel()
    signs = eigen.signs(modes.components.reshape(k, -1), order)
    for maps in (modes.components, modes.patterns):
        maps *= signs.repeat(len(lags))[:, None]
    found = {
        "explained_variance": variance,
        "explained_variance_ratio": values.clip(0) / total * field.kept,
        "offset": vectors @ means * signs,
    }
    facts = shares_kept([field.kept], field.is_cut) | {"lags": lags, "windows": m}
    return ExtendedModel("extended", [(modes, field.model._metadata)], found, facts)


def _windows(field: Reduction, dim: Any, lags: list[int], ddof: int) -> list[Ints]:
    windows = field.runs(dim).windows(lags)
    if len(windows[0]) < max(2, ddof + 1):
        raise PlanError(
            f"A lag of {max(lags)} leaves {len(windows[0])} unbroken windows along {dim!r}. Use "
            "shorter lags."
        )
    return windows


def _between_lags(
    scores: Array, windows: list[Ints], k: int, center: bool
) -> tuple[Floats, Floats, Floats, float]:
    """The scatter is made of the scores' lagged products."""
    lagged, lags = [rows_of(scores, rows) for rows in windows], range(len(windows))
    products = {(i, j): lagged[i].T @ lagged[j] for i in lags for j in lags[i:]}
    blocks, means = dask.compute(products, [x.mean(axis=0) for x in lagged])  # In one read.
    means = np.concatenate(means) * center
    scatter = np.block([[blocks[i, j] if i <= j else blocks[j, i].T for j in lags] for i in lags])
    scatter -= len(windows[0]) * np.outer(means, means)
    total, leading = float(scatter.trace()), symmetric.leading(scatter, k, EPSILON)
    return leading.values, leading.vectors, means, total


def _between_windows(
    scores: Array, windows: list[Ints], k: int, center: bool
) -> tuple[Floats, Floats, Floats, float]:
    """The Gram matrix of the windows is a sum of shifted blocks of the samples' own."""
    scores = np.asarray(scores)
    own = scores @ scores.T if len(scores) <= 2 * len(windows[0]) else None
    gram = np.zeros((len(windows[0]),) * 2)
    for rows in windows:
        gram += scores[rows] @ scores[rows].T if own is None else own[np.ix_(rows, rows)]
    for axis in (0, 1) * center:
        gram -= gram.mean(axis, keepdims=True)
    total, leading = float(gram.trace()), symmetric.leading(gram, k, EPSILON)
    vectors = eigen.orthonormal_rows(
        np.hstack([leading.vectors @ scores[rows] for rows in windows])
    )
    means = np.concatenate([scores[rows].mean(axis=0) for rows in windows]) * center
    return leading.values, vectors, means, total
