"""Hilbert EOFs: the complex PCA of the anomalies' analytic signal (Barnett, 1983)."""

from typing import Any

import numpy as np
import scipy.linalg

from streampca._api.reduction import Reduction
from streampca._math import eigen
from streampca._math.analytic import analytic_signal, turned
from streampca._methods.common import mode_count, options_of, shares_kept
from streampca._models.analyses import HilbertModel
from streampca._options import checked, integer


def hilbert(
    data: Any,
    *,
    n_components: int | None = None,
    n_pcs: int | None = None,
    padding: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> HilbertModel:
    """Find travelling patterns. `padding` zeros follow each series; `options` are `fit`'s."""
    padding, settings = checked("padding", integer(0), padding), options_of(options)
    field = Reduction(data, settings, 2 * mode_count(n_components), n_pcs)
    dim = field.time_dim("hilbert")
    with field.read(progress):
        # The transform is linear and acts along time, so it may act on the scores instead.
        signal = analytic_signal(field.held(copies=10), field.runs(dim).each(), padding)
        covariance = signal.T @ signal.conj() / field.divisor
        r, k = len(covariance), mode_count(n_components, len(covariance))
        values, vectors = scipy.linalg.eigh(covariance, subset_by_index=(r - k, r - 1))
        variance, vectors = values[::-1].clip(0), vectors.T[::-1]
        as_real = np.block(
            [[covariance.real, -covariance.imag], [covariance.imag, covariance.real]]
        )
        eigen.check(lambda rows: rows @ as_real, values[::-1], np.c_[vectors.real, vectors.imag])
        modes = field.mapped(np.vstack([vectors.real, vectors.imag]), np.tile(variance, 2))
    found = {
        "explained_variance": variance,
        "explained_variance_ratio": variance / covariance.trace().real * field.kept,
    }
    metadata, facts = field.model._metadata, shares_kept([field.kept], field.is_cut)
    modes = turned(modes, metadata.grid.canonical_order())
    return HilbertModel("hilbert", [(modes, metadata)], found, facts | {"padding": padding})
