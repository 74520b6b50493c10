"""Series with the spectrum of a given one and random phases (Ebisuzaki, 1997).

One is made, on a circle, and the others are its turns. So they take the memory of one.
"""

from typing import NamedTuple

import numpy as np
import scipy.fft

from streampca._math.arrays import Floats, Ints, Mask, divide

N_SURROGATES = 64
_MOST_ROUNDS = 20
_ROUND_VALUES = 1 << 25  # A very long record gets fewer rounds, to bound the time.
_FEWEST_FOR_A_DEVIATION = 8  # Samples in a group.


class Circle(NamedTuple):
    """Where samples lie among evenly spaced places, of which breaks in time leave some empty."""

    places: Ints  # (m,)
    size: int
    length: int  # The places of each member; or all of them, where samples have no time.


class Surrogates(NamedTuple):
    values: Floats  # At each place of the circle.
    places: Ints  # (m,)
    turns: Ints  # (N_SURROGATES,)
    deviation: Floats  # (m,) of the series in each sample's group, such as its season

    @classmethod
    def of(
        cls, series: Floats, is_known: Mask, circle: Circle, group: Ints | None, seed: int
    ) -> "Surrogates":
        rng, size = np.random.default_rng(seed), circle.size
        deviation = _deviations(series, is_known, group)
        power = _spectrum(divide(series, deviation)[is_known], circle.places[is_known], size)
        phases = scipy.fft.rfft(rng.standard_normal(size))
        values = scipy.fft.irfft(phases * divide(np.sqrt(power / size), abs(phases)), size)
        # One turn in each equal arc: they cover the circle, and keep time with no cycle.
        turns = (np.arange(N_SURROGATES) + rng.random(N_SURROGATES)) * size / N_SURROGATES
        return cls(values, circle.places, turns.astype(int), deviation)

    def at(self, rows: slice, numbers: slice = slice(None)) -> Floats:
        """Return (rows, numbers) values."""
        found = self.values.take(self.places[rows, None] + self.turns[numbers], mode="wrap")
        found *= self.deviation[rows, None]
        return found


def _deviations(series: Floats, is_known: Mask, group: Ints | None) -> Floats:
    """A field and an index that vary most in one season correlate more often by chance."""
    if group is not None:
        sizes = np.bincount(group, is_known)
        if sizes[sizes > 0].min() >= _FEWEST_FOR_A_DEVIATION:
            return np.sqrt(divide(np.bincount(group, is_known * series**2), sizes))[group]
    return np.broadcast_to(1.0, len(series))


def _spectrum(series: Floats, places: Ints, size: int) -> Floats:
    """Return the power at each frequency.

    Empty places blur a periodogram, so that the series seems less persistent than it is.
    Deconvolution undoes that, and keeps the power positive (Richardson, 1972; Lucy, 1974).
    """

    def periodogram(values: Floats | float) -> Floats:
        laid_out = np.zeros(size)
        laid_out[places] = values
        return abs(scipy.fft.rfft(laid_out)) ** 2

    power = seen = periodogram(series)
    n_known = len(np.unique(places))
    if n_known == size or not seen.any():
        return power
    pairs = scipy.fft.irfft(periodogram(1), size) / n_known  # At each lag.

    def blurred(spectrum: Floats) -> Floats:
        return scipy.fft.rfft(scipy.fft.irfft(spectrum, size) * pairs).real.clip(0)

    for _ in range(min(_MOST_ROUNDS, 2 + _ROUND_VALUES // size)):
        power = power * blurred(seen / (blurred(power) + 1e-12 * seen.max()))
    return power
