"""The covariance between samples that independent features would share.

Its correlations depend on the lag alone, and each sample keeps its own variance. So it holds the
samples' persistence, weights and seasons, and none of the patterns that set a real mode apart.
"""

from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Floats, divide
from streampca._math.largest_eigenvalue import Spectrum
from streampca._math.persistence import NEARBY, Clock, Persistence

_LEADING = 48  # Eigenvalues that are found one by one.
_ROUNDS = 10
_COMPARED = 150  # Features, for their persistence.


class Stationary(NamedTuple):
    variances: Floats  # (samples, 1)
    correlation: Floats  # (lags,)
    clock: Clock

    @classmethod
    def of(cls, values: Floats, clock: Clock, removed: Floats) -> "Stationary":
        """Fit it to values that lack the orthonormal columns of `removed`.

        Each round puts back along those what the last round's covariance has there.
        """
        sums, squares = clock.lagged_sums(values), np.vecdot(values, values)
        found = cls._matching(sums, squares, clock)
        for _ in range(_ROUNDS if removed.size else 0):
            images = found.times(removed)
            lost = 2 * images - removed @ (removed.T @ images)
            variances = (squares + np.vecdot(removed, lost)).clip(0)
            found = cls._matching(sums + clock.lagged_sums(removed, lost), variances, clock)
        return found

    @classmethod
    def _matching(cls, sums: Floats, variances: Floats, clock: Clock) -> "Stationary":
        possible = clock.lagged_sums(np.sqrt(variances)[:, None])
        correlation = divide(sums, possible * (possible > 1e-9 * possible[0])).clip(-1, 1)
        return cls(variances[:, None], correlation, clock)

    def times(self, vectors: Floats) -> Floats:
        deviations = np.sqrt(self.variances)
        return deviations * self.clock.convolved(self.correlation, deviations * vectors)

    def persistence(self, has_trend: bool) -> Persistence:
        """Return it with the slow variance that a mean, and perhaps a trend, have taken.

        That is extrapolated from the slowest cosine that they leave.
        """
        is_there, span = self.variances > 0, self.clock.longest_lag + 1
        count, step = max(int(is_there.sum()), 1), self.clock.steps[:, None] % (2 * span)
        cosine = np.cos(np.pi * (1 + has_trend) * (step + 0.5) / span) * is_there
        power = divide(
            (cosine * self.times(cosine)).sum(), (cosine**2).sum() * self.variances.sum()
        )
        lost = power * (1 + 4 * (1 + has_trend) * power)
        terms = self.correlation**2 * self.clock.lagged_sums(is_there.astype(float))
        of_variance = (2 * terms.sum() - terms[0]) / count + (1 + has_trend) * count * lost**2 / 2
        nearby = self.correlation[1 : NEARBY + 1].sum() / NEARBY
        return Persistence(max(float(count * lost), 1), max(float(of_variance), 1), float(nearby))

    def unevenness(self, values: Floats) -> float:
        """Return about how many times longer than the average the slowest features persist.

        Only differences that show in both halves of the record count.
        """
        values = values[:, :: -(-values.shape[1] // _COMPARED)]
        products = values * self.clock.convolved(self.correlation, values)
        sums, squares = (np.add.reduceat(x, [0, len(x) // 2]) for x in (products, values**2))
        varies = (squares > 0).all(axis=0)
        if varies.sum() < 2:
            return 1.0
        each = sums[:, varies] / squares[:, varies]
        shared = (divide(each, each.mean(axis=1, keepdims=True)) - 1).prod(axis=0)
        variance = shared.mean() - shared.std() / np.sqrt(len(shared))
        return float(1 + 3 * np.sqrt(max(variance, 0)))

    def spectrum(self, removed: Floats) -> Spectrum:
        """Return its eigenvalues once the orthonormal columns of `removed` are taken out."""
        size = len(self.variances)
        images = np.random.default_rng(0).standard_normal((size, min(_LEADING, size)))
        for _ in range(3):
            basis = np.linalg.qr(np.hstack([removed, images]))[0][:, removed.shape[1] :]
            images = self.times(basis)
        leading = np.linalg.eigvalsh(basis.T @ images)

        # Of the other eigenvalues, only the sum and the sum of squares are known.
        terms = self.correlation**2 * self.clock.lagged_sums(self.variances)
        lost = self.times(removed)
        inner = removed.T @ lost
        total = self.variances.sum() - inner.trace()
        squares = 2 * terms.sum() - terms[0] - 2 * (lost**2).sum() + (inner**2).sum()
        rest, squares = total - leading.sum(), squares - leading @ leading
        if leading.max(initial=0) <= 0:  # No direction is left.
            return Spectrum.flat(1)
        if rest <= 1e-6 * total or squares <= 0:
            return Spectrum.of(leading)
        values, counts = _most_skewed(rest, squares, size - inner.shape[0] - len(leading), leading)
        return Spectrum.of(np.append(leading, values), np.append(np.ones(len(leading)), counts))


def _most_skewed(
    total: float, squares: float, count: int, leading: Floats
) -> tuple[Floats, Floats]:
    """Return two values and their counts, with these sums: one like the leading, and one low."""
    high = min(max(float(np.median(leading)), squares / total), 2 * leading.max())
    mean = total / max(count, 1)
    variance = min(squares / max(count, 1) - mean**2, mean * (high - mean))
    if variance <= 0:
        return np.array([mean]), np.array([float(count)])
    share = variance / (variance + (high - mean) ** 2)
    return np.array([high, mean - variance / (high - mean)]), count * np.array([share, 1 - share])
