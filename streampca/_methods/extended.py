"""Extended EOFs: the PCA of the anomalies beside their later selves (Weare and Nasstrom, 1982)."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import dask
import numpy as np

from streampca._api.basis_planning import Wanted
from streampca._api.pc_basis import PCBasis
from streampca._errors import PlanError
from streampca._labels.keywords import (
    AnalysisOptions,
    Data,
)
from streampca._math import eigen, symmetric
from streampca._math.arrays import EPSILON, Array, Floats, Ints, rows_of, spans
from streampca._methods.common import checked_lags, mode_count, options_of, precisely, shares_kept
from streampca._models.evolving import ExtendedModel
from streampca._options import FitOptions

_MOST_LAZY_LAGS = 64  # Each pair of them is a product in Dask's graph.
_PANEL_VALUES = 1 << 18


def extended(
    data: Data,
    *,
    lags: Sequence[int],
    n_components: int | None = None,
    n_pcs: int | None = None,
    **options: Unpack[AnalysisOptions],
) -> ExtendedModel:
    """Find the leading sequences of patterns.

    Parameters
    ----------
    data
        Samples at even steps of time, as `fit` takes them whole.
    lags
        The steps, from 0, at which each sequence has a pattern.
    n_components
        How many modes to keep; by default, ten.
    n_pcs
        Analyse only this many of the field's own modes; by default, all.
    **options
        Those of `fit`, but for `solver`, `variance_fraction` and missing="iterate".

    Returns
    -------
    ExtendedModel
        The modes, with maps on (mode, lag, *features).

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(120), np.arange(6)) * np.pi / 6)
    >>> model = streampca.extended(wave, lags=[0, 3], n_components=2)
    >>> model.explained_variance_ratio.sum().round(6).item()
    1.0
    """
    lags, settings = checked_lags(lags), options_of(options)
    k, n_lags = mode_count(n_components), len(lags)
    field = PCBasis(data, settings, Wanted(k, 1, n_pcs, n_lags=n_lags), options)
    dim, r = field.time_dim("extended"), field.most_modes
    field.room.require(16 * field.shape[0] * n_lags, f"The windows of {n_lags:,} lags", "use fewer")
    field.is_used = np.ones(field.shape[0], bool)
    order = min(len(_windows(field, dim, lags, settings.ddof)[0]), n_lags * r)
    mode_count(n_components, order)
    purpose = f"The products of {r:,} modes at {n_lags:,} lags"
    field.room.require(32 * order**2, purpose, "pass a lower n_pcs, or use fewer lags")
    return precisely(partial(_extended, dim, lags, n_components, settings), field)


def _extended(
    dim: Any,
    lags: list[int],
    n_components: int | None,
    settings: FitOptions,
    field: PCBasis,
) -> ExtendedModel:
    with field.read():
        field.require(field.variance_up_to(-(-mode_count(n_components) // len(lags))))
        windows = _windows(field, dim, lags, settings.ddof)
        m, width = len(windows[0]), len(lags) * len(field.variance)
        k = mode_count(n_components, min(m - settings.center, width))
        if not isinstance(field.scores, np.ndarray) and len(lags) > _MOST_LAZY_LAGS:
            field.room.require(
                32 * field.scores.size,
                f"The scores, for over {_MOST_LAZY_LAGS} lags,",
                "pass a lower n_pcs",
            )
        solve = _between_windows if m < width else _between_lags
        values, vectors, means, total = solve(field.scores, windows, k, settings.center)
        if values[-1] < field.smallest_squared * values[0]:
            ways = "lower n_components, or pass standardize=True for mixed units"
            field.room.require(48 * m * width, "Modes this small", ways)
            lagged = np.hstack([np.asarray(field.scores)[rows] for rows in windows]) - means
            values, vectors = field.modes_of_root(lagged, k)[:2]
        variance = values / (m - settings.ddof)
        field.require(variance / len(lags))
        modes = field.mapped(vectors.reshape(k * len(lags), -1), variance.repeat(len(lags)))
    order = field.model._metadata.grid.canonical_order()
    order = (order + len(order) * np.arange(len(lags))[:, None]).ravel()
    signs = eigen.signs(modes.components.reshape(k, -1), order)
    for maps in (modes.components, modes.patterns):
        maps *= signs.repeat(len(lags))[:, None]
    found = {
        "explained_variance": variance,
        "explained_variance_ratio": values / total * field.kept,
        "offset": vectors @ means * signs,
    }
    diagnostics = shares_kept([field.kept]) | {"lags": lags, "windows": m}
    return ExtendedModel("extended", [(modes, field.model._metadata)], found, diagnostics)


def _windows(field: PCBasis, dim: Any, lags: list[int], ddof: int) -> list[Ints]:
    windows = field.runs(dim).windows([min(lag, field.shape[0]) for lag in lags])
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
    if isinstance(scores, np.ndarray):
        width = len(windows) * scores.shape[1]
        scatter, means = np.zeros((width, width)), np.zeros(width)
        for span in spans(len(windows[0]), max(_PANEL_VALUES // width, width // 2)):
            panel = np.hstack([scores[rows[span]] for rows in windows])
            scatter += panel.T @ panel
            means += panel.sum(axis=0) / len(windows[0])
    else:
        lagged, lags = [rows_of(scores, rows) for rows in windows], range(len(windows))
        products = {(i, j): lagged[i].T @ lagged[j] for i in lags for j in lags[i:]}
        blocks, each = dask.compute(products, [x.mean(axis=0) for x in lagged])  # In one read.
        means = np.concatenate(each)
        scatter = np.block(
            [[blocks[i, j] if i <= j else blocks[j, i].T for j in lags] for i in lags]
        )
    means *= center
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
