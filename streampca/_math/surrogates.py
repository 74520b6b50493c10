"""Series with the spectrum of a given one and random phases (Ebisuzaki, 1997).

One is made, on a circle, and the others are its turns. So they take the memory of one.
"""

from typing import NamedTuple

import numpy as np
import scipy.fft

from streampca._math.arrays import Floats, Ints, Mask, divide

N_SURROGATES = 64
_ROUNDS = 20  # Of deconvolution; or three times that, if many places are empty.
_ROUND_VALUES = 1 << 25  # A very long record gets fewer rounds, to bound the time.
FEWEST_IN_A_SEASON = 8
_FAR_ENDS = 6  # Usual steps between a series' last value and its first.


class Circle(NamedTuple):
    """Where samples lie among evenly spaced places, of which breaks in time leave some empty."""

    places: Ints  # (m,)
    size: int
    length: int  # The places of each member; or all of them, where samples have no time.


class Surrogates(NamedTuple):
    values: Floats  # At each place of the circle.
    places: Ints  # (m,)
    turns: Ints  # (N_SURROGATES,)
    deviation: Floats  # (m,) of the series in each sample's season

    @classmethod
    def of(
        cls, series: Floats, is_known: Mask, circle: Circle, season: Ints | None, seed: int
    ) -> "Surrogates":
        rng, deviation = (
            np.random.default_rng(seed),
            seasonal_deviations(series**2, is_known, season),
        )
        known, places = divide(series, deviation)[is_known], circle.places[is_known]
        if circle.size == circle.length:  # What lies beyond the series' ends is of no account.
            span = int(np.ptp(places)) + 1
            circle = Circle((circle.places - places.min()) % span, span, span)
        circle = _suited(circle, known[np.argsort(places, kind="stable")])
        places, size = circle.places[is_known], circle.size
        power = _spectrum(known, places, size)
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


def seasonal_deviations(squares: Floats, is_known: Mask, season: Ints | None) -> Floats:
    """Return the root mean square of each sample's season, or ones if there are too few to tell.

    Series that vary most in the same season correlate more often by chance.
    """
    if season is not None:
        sizes = np.bincount(season, is_known)
        if sizes[sizes > 0].min() >= FEWEST_IN_A_SEASON:
            return np.sqrt(divide(np.bincount(season, is_known * squares), sizes))[season]
    return np.broadcast_to(1.0, len(squares))


def _suited(circle: Circle, series: Floats) -> Circle:
    """Adapt a circle to a series, which is in the order of its places."""
    step_squared = np.mean(np.diff(series) ** 2)
    if circle.size > 1.5 * len(series) and step_squared < np.mean(series**2):
        # Empty places leave a spectrum in doubt, and a slow series has no need of fine ones.
        taken, which = np.unique_inverse(circle.places)
        steps = np.diff(taken, append=taken[0] + circle.size)
        steps = np.rint(steps / np.quantile(steps, 0.45, method="lower")).clip(1).astype(int)
        places, size = (steps.cumsum() - steps)[which], int(steps.sum())
        circle = Circle(places, size, circle.length * size // circle.size)
    if circle.size == circle.length and (series[-1] - series[0]) ** 2 > _FAR_ENDS**2 * step_squared:
        # On a closed circle, its drift would pass for a sudden jump.
        return circle._replace(size=circle.size + circle.size // 16 + 1)
    return circle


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

    rounds = _ROUNDS if n_known > 0.7 * size else 3 * _ROUNDS
    for _ in range(min(rounds, 2 + _ROUND_VALUES // size)):
        power = power * blurred(seen / (blurred(power) + 1e-12 * seen.max()))
    return power
