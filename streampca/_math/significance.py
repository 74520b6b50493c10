"""How far chance alone could explain modes and correlations."""

import numpy as np
import scipy.linalg
import scipy.special

from streampca._math.arrays import Floats, divide

_DRAWS = 400


def persistence(squares: Floats, steps: Floats, n_samples: float) -> Floats:
    """Return the lag-1 autocorrelation, from the mean square of a series and that of its steps.

    A sample's falls short of the truth by about (1 + 3r)/N (Kendall, 1954).
    """
    found = 1 - divide(steps, 2 * squares)
    return np.clip(found + (1 + 3 * found) / n_samples, -1, 1)


def independent_samples(n_samples: float, a: Floats, b: Floats) -> Floats:
    """For the product of two red noises of these autocorrelations (Bretherton et al., 1999)."""
    both = np.clip(a * b, 0, 1)
    return n_samples * (1 - both) / (1 + both)


def p_value(correlation: Floats, freedom: Floats) -> Floats:
    """Student's two-sided test of no correlation."""
    return scipy.special.betainc(np.maximum(freedom, 1e-3) / 2, 0.5, 1 - correlation**2)


def noise_shares(n_samples: int, n_features: int, k: int, level: float) -> Floats:
    """Return a quantile of the k largest shares of variance in white noise: Rule N.

    Its spectrum is that of a bidiagonal matrix of chi variates (Dumitriu and Edelman, 2002).
    """
    rng, (small, large) = np.random.default_rng(0), sorted((max(n_samples - 1, 1), n_features))
    shares, count = np.zeros((_DRAWS, k)), min(k, small)
    for draw in shares:
        a, b = rng.chisquare(large - np.arange(small)), rng.chisquare(np.arange(small - 1, 0, -1))
        diagonal, beside = a + np.append(0, b), np.sqrt(a[:-1] * b)
        wanted = (
            {"select": "i", "select_range": (small - count, small - 1)} if count < small / 8 else {}
        )
        values = scipy.linalg.eigvalsh_tridiagonal(diagonal, beside, **wanted)
        draw[:count] = values[::-1][:count] / diagonal.sum()
    thresholds = np.quantile(shares, level, axis=0)
    thresholds[count:] = 1  # So few samples show no more modes.
    return thresholds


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
        values, vectors = np.linalg.eigh((z.T * w) @ z / divisor)
        found[:, member] = values[::-1].clip(0), abs(vectors[:, ::-1].diagonal())
    return found
