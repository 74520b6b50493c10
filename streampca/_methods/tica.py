"""Time-lagged independent components: the slowest combinations (Molgedey and Schuster, 1994)."""

from typing import Unpack

import numpy as np

from streampca._api.paired import PairedField, pair_options, pairing_of
from streampca._errors import PlanError, warn
from streampca._labels.analysis import Analysis
from streampca._labels.keywords import Data, PairOptions
from streampca._labels.timeline import Timeline, as_trajectories
from streampca._math import eigen
from streampca._math.baseline import Baseline
from streampca._methods.common import mode_count, options_of, require_stored, shares_kept
from streampca._models.paired import TICAModel
from streampca._options import checked, integer

_NULL = 1e-10  # Of the largest eigenvalue of the correlations.


def tica(
    data: Data, *, lag: int, n_components: int | None = None, **options: Unpack[PairOptions]
) -> TICAModel:
    """Find the combinations of features that keep their value longest.

    Parameters
    ----------
    data
        Samples at even steps of time. Trajectories may lie along another sample dim, in the
        files that `open_data` joined, under a coordinate `trajectory`, or in a list of arrays.
    lag
        The steps between the samples of a pair.
    n_components
        How many modes to keep; by default, ten.
    **options
        Those of `fit` that choose the data and its baseline.

    Returns
    -------
    TICAModel
        The modes, by the size of their autocorrelation at that lag.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> steps = np.arange(2000.0)
    >>> waves = np.cos(np.outer(steps, [0.1, 1.0])) @ [[1, 2], [3, 1]]
    >>> streampca.tica(waves, lag=1).eigenvalues.values.round(1).tolist()
    [1.0, 0.5]
    """
    lag, settings = checked("lag", integer(1), lag), pair_options(options_of(options), "tica")
    analysis = Analysis(as_trajectories(require_stored(data)), settings)
    time, n = Timeline.of(analysis.whole, "tica"), analysis.grid.size
    steps = time.steps(analysis.positions(time.dim))
    pairing = pairing_of(analysis, {time.dim: lag}, {time.dim: steps}, sums=True)
    if pairing.n_pairs <= n:
        raise PlanError(
            f"A lag of {lag:,} leaves {pairing.n_pairs:,} pairs along {time.dim!r}, and {n:,} "
            "features need more than that. Use a shorter lag, or the scores of a fit."
        )
    mode_count(n_components, n)
    field = PairedField("tica", analysis, settings, pairing, options)
    field.read()

    # With s = x + y and d = y - x, the symmetrised covariances are (ssᵀ ± ddᵀ)/4.
    sums, differences = field.of_pairs("sums"), field.of_pairs("differences")
    count, varies = sums.counts.n_complete, field.varies
    apart = differences.about(Baseline.zero(len(varies))).matrix / (4 * count)
    covariance = sums.scatter.matrix / (4 * count) + apart
    scale = np.where(covariance.diagonal() > 0, covariance.diagonal(), np.inf) ** -0.5
    sizes, axes = eigen.eigh(covariance * np.outer(scale, scale))
    rank, warnings = int((sizes > _NULL * sizes[0]).sum()), []
    if rank < len(sizes):
        warnings.append(f"Left out {len(sizes) - rank:,} combinations of features that never vary.")
    warn(*warnings)
    whitening = axes[:rank] * scale / np.sqrt(sizes[:rank, None])
    changes, vectors = eigen.eigh(whitening @ apart @ whitening.T)
    order = np.argsort(-abs(1 - 2 * changes), kind="stable")[: mode_count(n_components, rank)]
    values, weights = 1 - 2 * changes[order], vectors[order] @ whitening

    modes = field.with_maps(weights, weights @ covariance, np.ones(len(values)))
    mean, pooled = modes.baseline.mean.copy(), sums.baseline().mean[:, varies] / 2
    mean[:, varies] = pooled + mean[:, varies] * field.are_anomalies
    modes = modes._replace(baseline=modes.baseline._replace(mean=mean))
    with np.errstate(divide="ignore"):
        found = {"eigenvalues": values, "timescales": lag / abs(np.log(abs(values).clip(max=1)))}
    facts = shares_kept([1]) | time.described() | {"lag": lag, "pairs": count, "warnings": warnings}
    return TICAModel("tica", [(modes, field.metadata)], found, facts)
