"""The limits that a new normal sample's squared residual (SPE) and Hotelling's T² stay below.

SPE is a sum of squared normal variates, weighted by the eigenvalues of the residual's covariance.
Its limit follows from θ₁, θ₂ and θ₃, the sums of their powers (Jackson and Mudholkar, 1979). The
fitted eigenvalues give those badly: modes fit their own samples better than new ones, and
sampling spreads the rest. Both effects are taken out here, by the Marchenko-Pastur law.
"""

from typing import NamedTuple

import numpy as np
import scipy.special

from streampca._math.arrays import EPSILON, Floats

_FEWEST_SPARE = 5  # Degrees of freedom, beyond those of the baseline and the modes.
_ROUNDING = 1e3 * EPSILON  # Of a difference, as a share of its terms.
_ABOVE_NOISE = 1.1  # Times the largest eigenvalue that noise gives.
_MOST_GUESSED = 1000  # Eigenvalues.
_FITTED_EXCESS = 1.5  # Fitted samples may exceed the limit of T² this many times too often.


class Untold(Exception):
    """The model cannot tell a limit. The text says why."""


class FittedVariances(NamedTuple):
    """What a fit knows of the eigenvalues of its covariance, and of its samples."""

    known: Floats  # The leading ones. The first k are the model's, and are above zero.
    k: int
    total: float  # Of all.
    concentration: float | None  # The sum of all their squares, over the total squared.
    residual_variances: Floats  # Of each feature that varies.
    n_samples: float  # Under sample weights, Kish's equivalent number.
    unevenness: float  # The number of samples over that, less 1.
    divisor: float
    n_terms: int  # Of the baseline,
    n_slopes: int  # and those of them that are no means.
    is_standardized: bool
    filled: float  # The share of the values that were gaps.
    is_mean_filled: bool

    @property
    def freedom(self) -> float:
        return self.n_samples - self.n_terms

    @property
    def to_new(self) -> float:
        """What takes a fitted variance to a new sample's, which the baseline's error adds to."""
        return self.divisor / self.freedom * (1 + self.n_terms / self.n_samples)


class Residual(NamedTuple):
    """The sums of the first three powers of the eigenvalues of a new sample's residual."""

    unit: float  # The variance in which they are measured, so that no power overflows.
    first: float
    second: float
    third: float

    def quantile(self, level: float) -> float:
        """By the chi-square that has the same three moments (Pearson, 1959)."""
        freedom = self.second**3 / self.third**2
        excess = scipy.special.chdtri(freedom, 1 - level) - freedom
        return self.unit * float(self.first + excess * self.third / self.second)

    def as_if_complete(self, spe: Floats, more_spread: Floats) -> Floats:
        """Return what is as likely in a complete sample as this SPE is in one with gaps.

        Both have the same mean. `more_spread` is what the gaps add to one over the degrees of
        freedom. The cube root of a chi-square is nearly normal (Wilson and Hilferty, 1931).
        """
        mean, whole = self.unit * self.first, 2 / 9 * self.second / self.first**2
        gappy = whole + 2 / 9 * more_spread
        deviations = (np.cbrt(spe / mean) - 1 + gappy) / np.sqrt(gappy)
        # A sample that the modes fit exactly stays near zero, and a small residual small.
        mapped = mean * (1 - whole + deviations * np.sqrt(whole)).clip(0) ** 3
        return np.minimum(mapped, spe)


class _Tail(NamedTuple):
    """The population's eigenvalues after the model's, as shares of the total."""

    first: float  # Their sum,
    second: float  # and that of their squares.
    freedom: float

    @property
    def floor(self) -> float:
        """The variance of a typical direction."""
        return self.second / self.first

    @property
    def lift(self) -> float:
        """What these add to the fitted variance of a strong mode."""
        return self.first / self.freedom

    @property
    def edge(self) -> float:
        """The largest eigenvalue that sampling gives them."""
        return float((np.sqrt(self.floor) + np.sqrt(self.lift)) ** 2)

    def true(self, fitted: Floats) -> Floats:
        """Return the eigenvalues that sampling lifts to these (Baik and Silverstein, 2006)."""
        apart = np.maximum(fitted, self.edge) - self.floor - self.lift
        root = np.sqrt((apart**2 - 4 * self.floor * self.lift).clip(0))
        return fitted / (1 + 2 * self.lift / (apart + root))


def of_spe(spectrum: FittedVariances, level: float) -> float:
    return residual_of(spectrum).quantile(level)


def of_t2(spectrum: FittedVariances, level: float) -> float:
    """Hotelling's limit, lowered where new samples vary less along the modes than fitted ones.

    Modes of noise hardly show in new samples, and then the fitted samples set the limit.
    """
    _require_samples(spectrum)
    k, freedom = spectrum.k, spectrum.freedom
    try:
        fitted = spectrum.known[:k] / spectrum.total
        shrinkage = (_tail(spectrum).true(fitted) / fitted) ** 2
    except Untold:
        shrinkage = np.ones(k)
    count = shrinkage.sum() ** 2 / (shrinkage @ shrinkage)
    spare = freedom - count + 1
    of_new = shrinkage.sum() * freedom / spare * scipy.special.fdtri(count, spare, level)
    # A fitted sample's T² is a beta variate (Tracy, Young and Mason, 1992).
    of_fitted = scipy.special.betaincinv(k / 2, (freedom - k) / 2, 1 - _FITTED_EXCESS * (1 - level))
    of_fitted *= spectrum.divisor * freedom / spectrum.n_samples
    # Modes of noise gather on the heaviest samples. The factor was found by simulation.
    of_fitted *= 1 + 6 * spectrum.unevenness * (1 - shrinkage.mean()) ** 2
    # Means in the gaps lower the fitted variances, and least squares does not lower the scores.
    unfilled = (1 - spectrum.filled * spectrum.is_mean_filled) ** -2
    return float(max(of_new * spectrum.to_new, of_fitted) * unfilled)


def residual_of(spectrum: FittedVariances) -> Residual:
    _require_samples(spectrum)
    tail, k = _tail(spectrum), spectrum.k
    fitted, later = np.split(spectrum.known / spectrum.total, [k])

    # Along a fitted mode new samples have the variance true²/fitted. What they lack of the true
    # variance has leaked into the residual, in one direction for each mode.
    true = tail.true(fitted)
    leaks = true - true**2 / fitted
    first = tail.first + leaks.sum()
    second = tail.second + leaks @ (leaks + 2 * tail.floor)
    third = _cubes(tail, later, len(spectrum.residual_variances) - k) + (leaks**3).sum()

    # The sum itself was estimated, and samples differ in their leverage on the slopes.
    second *= 1 + 1 / (spectrum.freedom - k)
    second += spectrum.n_slopes * (first / spectrum.n_samples) ** 2 / 2
    unit = spectrum.total * spectrum.to_new * _without_fills(spectrum, 1 - fitted.sum())
    if spectrum.is_standardized:  # New samples are divided by deviations that were estimated.
        unit *= 1 + 2 * tail.first / (spectrum.freedom - 2)
    return Residual(unit, float(first), float(second), float(max(third, second**2 / first)))


def _require_samples(spectrum: FittedVariances) -> None:
    if spectrum.k == 0:
        raise Untold("No feature of the fitted data varies.")
    if spectrum.freedom - spectrum.k < _FEWEST_SPARE:
        raise Untold(
            f"The baseline and {spectrum.k:,} modes use up nearly all of {spectrum.n_samples:,.0f} "
            "samples, which leaves too few to tell how new ones vary. Keep fewer modes."
        )


def _tail(spectrum: FittedVariances) -> _Tail:
    shares, k = spectrum.known / spectrum.total, spectrum.k
    first, freedom = 1 - shares[:k].sum(), spectrum.freedom - k
    if k >= len(spectrum.residual_variances) or first < _ROUNDING or not shares[k : k + 1].all():
        raise Untold("The modes explain all of the variance, and leave no residual. Keep fewer.")
    squares = (spectrum.concentration or 0) - float(shares[:k] @ shares[:k])
    if squares > _ROUNDING * shares[0] ** 2:
        second = _unbiased(first, squares, freedom)
    else:
        second = _guessed_squares(spectrum, first)
    second = min(max(second, _flattest(spectrum, first, k)), first**2)

    # What lifts the fitted modes is missing from the rest, and mostly from its largest.
    tail = _Tail(first, second, freedom)
    for _ in range(3):
        whole = first + (shares[:k] - tail.true(shares[:k])).sum()
        tail = _Tail(whole, second * (whole / first) ** 2, spectrum.freedom)
    return tail._replace(second=min(tail.second * spectrum.freedom / freedom, whole**2))


def _unbiased(first: float, squares: float, freedom: float) -> float:
    """Return tr Σ², from the traces of a Wishart matrix and of its square (Srivastava, 2005)."""
    return (squares - first**2 / freedom) * freedom**2 / ((freedom - 1) * (freedom + 2))


def _flattest(spectrum: FittedVariances, first: float, n_taken: int) -> float:
    """Return the sum of squares of eigenvalues with this sum, if features are uncorrelated."""
    variances = spectrum.residual_variances / spectrum.total
    n, unevenness = len(variances), 1.0
    if variances.any():
        unevenness = n * (variances @ variances) / variances.sum() ** 2 / (1 + 2 / spectrum.freedom)
    return min(max(unevenness, 1) / max(n - n_taken, 1), 1) * first**2


def _guessed_squares(spectrum: FittedVariances, first: float) -> float:
    """Add up the known eigenvalues that stand above a flat rest.

    If even the last does, those after it are taken to go on falling by the same power law.
    """
    shares, k = spectrum.known / spectrum.total, spectrum.k
    last, count, left = len(shares), k, first
    while True:
        rest = _Tail(left, _flattest(spectrum, left, count), spectrum.freedom - count)
        if count == last or shares[count] < _ABOVE_NOISE * rest.edge:
            break
        if shares[count] > 0.999 * left or rest.freedom < _FEWEST_SPARE:
            break
        left, count = left - shares[count], count + 1
    strong = (shares[k:count] - rest.lift).clip(0)
    if count == last > 1:
        middle = last - max(last // 4, 1)
        power = max(np.log(shares[middle - 1] / shares[-1]) / np.log(last / middle), 0.7)
        numbers = np.arange(last + 1, last + _MOST_GUESSED)
        guessed = max(shares[-1] - rest.lift, 0) * (last / numbers) ** power
        guessed = guessed[(guessed > rest.floor) & (guessed.cumsum() < left)]
        strong, count = np.append(strong, guessed), count + len(guessed)
    return float(strong @ strong) + _flattest(spectrum, first - strong.sum(), count)


def _cubes(tail: _Tail, later: Floats, n_directions: int) -> float:
    """Share what the squares have above a flat spectrum among the largest eigenvalues."""
    flat = tail.first**2 / n_directions
    cubes, excess, size = flat**2 / tail.first, max(tail.second - flat, 0), np.inf
    for fitted in later:
        size = min(fitted, excess**0.5)
        cubes, excess = cubes + size**3, max(excess - size**2, 0)
    return float(cubes + 0.8 * excess * min(size, excess**0.5))


def _without_fills(spectrum: FittedVariances, residual: float) -> float:
    """Return what takes the residual of filled data to that of complete data."""
    gaps = spectrum.filled
    if not spectrum.is_mean_filled:  # Fills from the modes have no residual.
        return 1 / (1 - gaps)
    # A mean in a gap lacks its share of the modes, and that goes into the residual.
    spilled = (
        gaps / (1 - gaps) * (1 - residual) * (1 - spectrum.k / len(spectrum.residual_variances))
    )
    if spilled > residual / 2:
        raise Untold(
            "Most of the model's residual comes from filling gaps with the mean. Fit with "
            'missing="iterate" or missing="drop_samples".'
        )
    return (1 - spilled / residual) / (1 - gaps)
