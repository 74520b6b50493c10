"""The law of the largest eigenvalue of noise whose covariance is separable.

The noise is A^½ G D^½, for G of independent normal values, A the covariance between samples and
D that between features. Only the eigenvalues of A and D matter.
"""

from typing import NamedTuple

import numpy as np
import scipy.special

from streampca._math.arrays import Floats

_BINS_IN_AN_OCTAVE, _OCTAVES = 16, 16
_GRID = np.geomspace(1e-7, 1e13, 460)
# The Tracy-Widom law is close to a shifted gamma law (Chiani, 2014).
_SHAPE, _SCALE, _SHIFT = 46.446, 0.186054, 9.84801


class Spectrum(NamedTuple):
    """Eigenvalues as shares of their sum. Each occurs `counts` times, which need not be whole."""

    shares: Floats
    counts: Floats

    @classmethod
    def of(cls, values: Floats, counts: Floats | float = 1.0) -> "Spectrum":
        """Gather values that are nearly equal. Those that are not above zero are left out."""
        counts = np.broadcast_to(counts, values.shape)
        kept = (values > 0) & (counts > 0)
        values, counts = values[kept], counts[kept]
        octaves = np.minimum(np.log2(values.max()) - np.log2(values), _OCTAVES)
        bins = (octaves * _BINS_IN_AN_OCTAVE).astype(int)
        sizes, sums = np.bincount(bins, counts).astype(float), np.bincount(bins, counts * values)
        return cls(sums[sizes > 0] / sizes[sizes > 0] / sums.sum(), sizes[sizes > 0])

    @classmethod
    def flat(cls, count: float) -> "Spectrum":
        return cls(np.array([1 / count]), np.array([float(count)]))

    @property
    def freedom(self) -> float:
        """The number of equal eigenvalues that would have the same sum of squares."""
        return float(1 / (self.counts @ self.shares**2))

    def times(self, factor: float) -> "Spectrum":
        """Return the spectrum with this many times the degrees of freedom."""
        return Spectrum(self.shares / factor, self.counts * factor)


class Law(NamedTuple):
    """The largest eigenvalue is `edge` plus `scale` times a Tracy-Widom variable."""

    edge: float
    scale: float

    @classmethod
    def of(cls, samples: Spectrum, features: Spectrum) -> "Law":
        """Return that of noise with a total variance of 1.

        With α(t) the root of Σ aα/(1 - aα) = t, and β(t) the same for D, the spectrum ends at
        the minimum of z(t) = t/(αβ). Its scale there is (z² z''/2)^⅓.
        """
        (t, log_alpha, alpha_slope), (t_2, log_beta, beta_slope) = map(_roots, (samples, features))
        slope = 1 - alpha_slope - np.interp(t, t_2, beta_slope)
        lowest = np.interp(0, slope, t)
        edge = np.exp(lowest - np.interp(lowest, t, log_alpha) - np.interp(lowest, t_2, log_beta))
        curvature = np.interp(lowest, t, np.gradient(slope, t))
        return cls(float(edge), float(edge * np.cbrt(curvature / 2 * np.exp(-2 * lowest))))

    def quantile(self, level: float) -> float:
        return self.edge + self.scale * tracy_widom(level)


def tracy_widom(level: float) -> float:
    return float(_SCALE * scipy.special.gammaincinv(_SHAPE, level) - _SHIFT)


def _roots(spectrum: Spectrum) -> tuple[Floats, Floats, Floats]:
    """Return log t, log α and the slope of one against the other, on a grid."""
    largest = spectrum.shares.max()
    relative, odds = spectrum.shares / largest, _GRID[:, None]
    terms = relative * odds / (1 + odds * (1 - relative))  # aα/(1 - aα), without cancellation.
    t = terms @ spectrum.counts
    slope = t / ((terms * (1 + terms)) @ spectrum.counts)
    return np.log(t), -np.log1p(1 / _GRID) - np.log(largest), slope
