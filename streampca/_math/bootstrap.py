"""The sampling error of a model's variances, from its scores."""

import numpy as np

from streampca._math.arrays import Floats, divide
from streampca._math.eigen import eigh
from streampca._math.modes import Modes
from streampca._math.persistence import Persistence

FEWEST_SAMPLES = 3  # Independent ones, for an interval to mean anything.
_DAMPED_MODES = 50


def resampled(
    scores: Floats, weight: Floats, n: int, block: int, seed: int, ddof: int, center: bool
) -> Floats:
    """Return (2, n, k): the variances of a circular block bootstrap, and each mode's congruence."""
    (m, k), rng = scores.shape, np.random.default_rng(seed)
    found = np.empty((2, n, k))
    for member in range(n):
        rows = (rng.integers(m, size=(-(-m // block), 1)) + np.arange(block)).ravel()[:m] % m
        w = np.bincount(rows, minlength=m) * weight
        z = scores - center * (w @ scores) / w.sum()
        divisor = w.sum() - ddof * (w @ weight) / w.sum()
        values, vectors = eigh((z.T * w) @ z / divisor)
        found[:, member] = values.clip(0), abs(vectors.diagonal())
    return found


def block_length(each: list[Persistence], m: int) -> int:
    """It grows as the cube root of the record, as the best does (Hall et al., 1995)."""
    excess = max(persistence.of_variance for persistence in each) - 1
    return int(np.clip(round(np.cbrt(excess**2 * m)), 1, max(m // 8, 1)))


def corrected(
    draws: Floats,
    variance: Floats,
    unbiased: Floats,
    each: list[Persistence],
    count: float,
    damping: Floats,
) -> Floats:
    """Move and stretch each mode's (n, k) variances, so that their quantiles cover the truth.

    Blocks lose the correlations across their ends, so their draws are too close together. And
    they lie about the estimate, not about its `unbiased` value. Modes of independent samples with
    a slight bias are left as they are, and those of too few samples become NaN.
    """
    draws = draws.copy()
    for column, own, centre, persistence, share in zip(draws.T, variance, unbiased, each, damping):
        if not (column > 0).all() or centre <= 0:
            continue
        logs, deviation = np.log(column), np.sqrt(2 * persistence.of_variance / count)
        is_biased = abs(np.log(centre / own)) > deviation / 2
        if count / persistence.of_variance < FEWEST_SAMPLES:
            column[:] = np.nan
        elif persistence.of_variance > 1 or is_biased or share < 1:
            stretch = max(deviation / (logs.std() or np.inf), 1)
            errors = deviation**2 / 2 + stretch * (logs - logs.mean())
            column[:] = centre * np.exp(share * errors)
    return draws


def damping_by_standardising(modes: Modes) -> Floats:
    """Return how much less each variance errs, as the features' deviations err along with it.

    For normal samples its square is 1 - 2λΣc⁴ + Σ c²c′²ρ², over the components c and each pair of
    features (Konishi, 1979). The modes at hand stand in for the correlations ρ.
    """
    variances = np.nan_to_num(modes.feature_variance * modes.factor**2)
    components = np.nan_to_num(modes.components[:_DAMPED_MODES])
    loadings = components * divide(np.sqrt(modes.variance[: len(components), None]), variances**0.5)
    unexplained = 1 - (loadings**2).sum(axis=0) ** 2
    squares = np.ones(len(modes.variance))
    for j, (shares, own) in enumerate(zip(components**2, loadings**2)):
        pairs = (((loadings * shares) @ loadings.T) ** 2).sum() + shares**2 @ unexplained
        squares[j] = 1 - 2 * shares @ own + pairs
    return np.sqrt(squares.clip(0, 1))
