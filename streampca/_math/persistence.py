"""How alike the samples that lie close in time are."""

from typing import NamedTuple

import numpy as np
import scipy.fft

from streampca._math.arrays import Floats, Ints, divide, spans

_FFT_VALUES = 1 << 17  # Transformed at once.
# A lag counts if its χ² exceeds the first; all of them together must gain the second.
_LAG_PENALTY, _LEAST_GAIN = 2.0, 4.0
NEARBY = 3  # Lags.


class Clock(NamedTuple):
    """The step at which each sample lies. Samples of two members are over `longest_lag` apart."""

    steps: Ints
    longest_lag: int

    @classmethod
    def of(cls, steps: Ints, n_members: int = 1) -> "Clock":
        """Lay members that share these steps one after another."""
        steps = steps - steps[0]
        span = int(steps[-1]) + 1
        return cls((2 * span * np.arange(n_members)[:, None] + steps).ravel(), span - 1)

    def lagged_sums(self, x: Floats, y: Floats | None = None) -> Floats:
        """Return Σ x(t)·y(t + lag) for each lag, over all columns; the mean of both directions."""
        power = np.zeros(self._length // 2 + 1)
        for columns in spans(x.shape[1], max(_FFT_VALUES // self._length, 1)):
            a = self._transform(x[:, columns])
            b = a if y is None else self._transform(y[:, columns])
            power += (a.real * b.real + a.imag * b.imag).sum(axis=0)
        return scipy.fft.irfft(power, self._length)[: self.longest_lag + 1]

    def convolved(self, correlation: Floats, values: Floats) -> Floats:
        """Multiply columns by the matrix that has this correlation at each lag."""
        gain = 2 * scipy.fft.rfft(correlation, self._length).real - correlation[0]
        return scipy.fft.irfft(self._transform(values) * gain, self._length)[:, self.steps].T

    @property
    def _length(self) -> int:
        return int(scipy.fft.next_fast_len(int(self.steps[-1]) + self.longest_lag + 1, real=True))

    def _transform(self, values: Floats) -> Floats:
        padded = np.zeros((values.shape[1], self._length))
        padded[:, self.steps] = values.T
        return scipy.fft.rfft(padded)


class Persistence(NamedTuple):
    """How many neighbouring samples of a series are worth one that is independent.

    A short series shows this badly. The noise has many features and shows it well, so its own is
    taken wherever the two look alike. Series are anomalies, and zero where there is no sample.
    """

    of_mean: float = 1  # Σρ over all lags,
    of_variance: float = 1  # and Σρ².
    nearby: float = 0  # The mean of ρ over the first few lags.

    @classmethod
    def of(cls, series: Floats, clock: Clock, noise: "Persistence | None") -> "Persistence":
        lags = _Lags.of(series[:, None], clock)
        own = lags.persistence()
        if noise and own._is_like(noise):
            return noise
        # The estimates fall short where the record is short, and most where the series happened
        # to vary little. These allowances make intervals hold their level on the calibration grid.
        slow, excess = max(own.of_mean - 1, 0), own.of_variance - 1
        of_variance = (own.of_variance + min(excess, 1) / 2) * (1 + 6 * excess / lags.n_samples)
        return cls(1 + 3 * slow, of_variance + 4 * slow**2 / lags.n_samples, own.nearby)

    def _is_like(self, noise: "Persistence") -> bool:
        """Without its mean and trend, a short and slow series can look far less slow."""
        is_as_slow = noise.nearby > 0.1 and self.nearby > max(noise.nearby / 8, noise.nearby - 0.35)
        is_slower = self.nearby > noise.nearby + 0.15 or self.of_variance > 1.5 * noise.of_variance
        return is_as_slow and not is_slower


def persists(series: Floats, clock: Clock) -> bool:
    """Whether its correlations are more than chance."""
    return len(_Lags.of(series[:, None], clock).shares) > 0


def of_covariance(pair: Floats, clock: Clock, noise: Persistence | None) -> float:
    """Return Σρρ′ of two series. It is their covariance by chance that mixes two modes."""
    lags = _Lags.of(pair, clock)
    if noise and lags.persistence()._is_like(noise):
        return 1 + 1.2 * (noise.of_variance - 1)
    if not all(persists(series, clock) for series in pair.T):
        return 1
    # Turning a pair to its principal axes makes their correlations less alike than they are.
    product = 1 + 1.6 * max(2 * lags.shares @ lags.correlations.prod(axis=0), 0)
    first, second = (Persistence.of(x, clock, None).of_variance for x in pair.T[[0, -1]])
    return float(min(product, np.sqrt(first * second)))  # Cauchy and Schwarz.


class _Lags(NamedTuple):
    """The lags up to the one past which some series' correlations look like chance."""

    correlations: Floats  # (series, lags) from lag 1
    shares: Floats  # (lags,) of the samples, that have a partner at that lag
    n_samples: int
    nearby: float

    @classmethod
    def of(cls, series: Floats, clock: Clock) -> "_Lags":
        is_there = (series != 0).sum(axis=1, keepdims=True) > 0
        count = max(int(is_there.sum()), 1)
        most = max(clock.longest_lag // 4, min(count // 4, clock.longest_lag // 2))
        if count < 4 or most < 1:
            return cls(np.zeros((series.shape[1], 0)), np.zeros(0), count, 0)
        pairs = clock.lagged_sums(is_there.astype(float))[1 : most + 1].round()
        sums = np.array([clock.lagged_sums(column[:, None]) for column in series.T])
        correlations = divide(sums[:, 1 : most + 1] * count, sums[:, :1] * pairs)
        pooled = correlations.mean(axis=0)
        gain = np.cumsum(len(sums) * pairs * pooled**2 - _LAG_PENALTY * (pairs > 0))
        width = int(gain.argmax()) + 1 if gain.max() >= _LEAST_GAIN else 0
        nearby = float(pooled[:NEARBY].mean())
        return cls(correlations[:, :width], pairs[:width] / count, count, nearby)

    def persistence(self) -> Persistence:
        pooled, width = self.correlations.mean(axis=0), len(self.shares)
        # Chance adds Σρ²/N to the square of each correlation.
        chance = 2 * np.count_nonzero(self.shares) / self.n_samples / len(self.correlations)
        of_variance = (1 + 2 * self.shares @ pooled**2) / (1 + chance)
        taper = np.minimum(2 - 2 * np.arange(1, width + 1) / (width + 1), 1)
        of_mean = 1 + 2 * (taper * self.shares) @ pooled
        return Persistence(float(of_mean), max(float(of_variance), 1), self.nearby)
