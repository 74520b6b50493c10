"""Hilbert EOFs: the complex PCA of the anomalies' analytic signal (Barnett, 1983)."""

from functools import partial
from typing import Any, Unpack

import numpy as np

from streampca._api.basis_planning import Wanted
from streampca._api.pc_basis import PCBasis
from streampca._labels.keywords import (
    AnalysisOptions,
    Data,
)
from streampca._math import eigen
from streampca._math.analytic import analytic_signal, with_fixed_phase
from streampca._math.arrays import Floats
from streampca._methods.common import mode_count, options_of, precisely, shares_kept
from streampca._models.evolving import HilbertModel
from streampca._options import checked, integer

MOST_PADDING = 10_000_000


def hilbert(
    data: Data,
    *,
    n_components: int | None = None,
    n_pcs: int | None = None,
    padding: int = 0,
    **options: Unpack[AnalysisOptions],
) -> HilbertModel:
    """Find travelling patterns.

    Parameters
    ----------
    data, n_components, n_pcs
        As in `extended`.
    padding
        Zeros that follow each series, so that its end does not wrap round to its start.
    **options
        Those of `fit`, but for `solver`, `variance_fraction` and missing="iterate".

    Returns
    -------
    HilbertModel
        The complex modes.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(120), np.arange(6)) * np.pi / 6)
    >>> streampca.hilbert(wave, n_components=1).explained_variance_ratio.round(6).item()
    1.0
    """
    padding, settings = checked("padding", integer(0, MOST_PADDING), padding), options_of(options)
    field = PCBasis(data, settings, Wanted(mode_count(n_components), 2, n_pcs), options)
    dim, (m, _), r = field.time_dim("hilbert"), field.shape, field.most_modes
    mode_count(n_components, r)
    field.room.require(
        80 * m * r,
        f"The scores of {m:,} samples on {r:,} modes",
        f"pass an n_pcs below {max(field.room.n_bytes // (80 * m), 1) + 1:,}",
    )
    field.room.require(
        32 * m * r + 128 * padding, f"Series with {padding:,} zeros", "lower padding"
    )
    return precisely(partial(_hilbert, dim, n_components, padding), field)


def _hilbert(dim: Any, n_components: int | None, padding: int, field: PCBasis) -> HilbertModel:
    with field.read():
        field.require(field.variance_up_to(mode_count(n_components)))
        # The transform is linear and acts along time, so it may act on the scores instead.
        signal = analytic_signal(np.asarray(field.scores), field.runs(dim).each(), padding)
        covariance = signal.T @ signal.conj() / field.divisor
        k = mode_count(n_components, len(covariance))
        variance, vectors = eigen.eigh(covariance, k=k)
        if variance[-1] < field.smallest_squared * variance[0]:
            variance, vectors = _from_root(signal, k, field)
        field.require(variance / 2)
        modes = field.mapped(np.vstack([vectors.real, vectors.imag]), np.tile(variance, 2))
    found = {
        "explained_variance": variance,
        "explained_variance_ratio": variance / covariance.trace().real * field.kept,
    }
    metadata, diagnostics = field.model._metadata, shares_kept([field.kept])
    modes = with_fixed_phase(modes, metadata.grid.canonical_order())
    return HilbertModel("hilbert", [(modes, metadata)], found, diagnostics | {"padding": padding})


def _as_real(matrix: Any) -> Floats:
    return np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])


def _from_root(signal: Any, k: int, field: PCBasis) -> tuple[Floats, Any]:
    """Solve without squaring. As a real problem, each mode comes twice."""
    pairs = field.modes_of_root(_as_real(np.linalg.qr(signal.conj(), mode="r")), 2 * k, each=2)
    real, imaginary = np.hsplit(pairs.vectors, 2)
    candidates, vectors = real + 1j * imaginary, []
    for mode in range(k):  # Among modes of one variance, twins need not be neighbours.
        lengths = np.linalg.norm(candidates[: 2 * mode + 2], axis=1)
        vectors.append(candidates[lengths.argmax()] / lengths.max())
        candidates = candidates - np.outer(candidates @ vectors[-1].conj(), vectors[-1])
    return pairs.values[::2] / field.divisor, np.array(vectors)
