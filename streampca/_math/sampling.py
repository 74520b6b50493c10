"""What an excerpt of the anomalies shows of a model's noise and of its sampling error."""

from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from streampca._math import rule_n
from streampca._math.arrays import Floats, divide
from streampca._math.largest_eigenvalue import Law, Spectrum
from streampca._math.modes import Modes
from streampca._math.persistence import Clock, Persistence, of_covariance, persists
from streampca._math.stationary import Stationary

_MEASURED_MODES = 50  # Later ones are taken to persist as the last of these does.
_FEWEST_FEATURES = 10  # Of the noise, for it to show its persistence better than a mode does.
_ORDER_LAGS = 8


class Stretch(NamedTuple):
    """Weighted and scaled anomalies of some samples in order; zero where there are none."""

    values: Floats  # (samples, features)
    clock: Clock


class Evidence(NamedTuple):
    """An excerpt, and what is known of the whole that it is from."""

    head: Stretch  # The first samples, or all.
    spread: Stretch | None  # Of a longer record, samples at even intervals throughout.
    terms: Floats  # (samples, p) of the head: those series that its baseline has removed
    components: Floats  # (k, features) on the excerpt's features
    is_whole: bool  # Whether the head has every sample.
    n_features: int  # That vary, in the whole.
    n_samples: float  # In the whole, and so many as equal weights would need.
    n_terms: int  # Of the baseline.
    has_trend: bool
    is_dated: bool


class Sampling(NamedTuple):
    """All that a model keeps for its tests of chance. It holds nothing of any one sample."""

    verdict: rule_n.Verdict
    effective_samples: list[float]  # Behind each mode's variance,
    between: list[float]  # and behind its covariance with the next mode.
    is_series: bool  # If not, the order of the samples was taken to mean nothing.
    noise: Persistence | None

    def to_json(self) -> dict[str, Any]:
        return {
            "edges": [law.edge for law in self.verdict.laws],
            "scales": [law.scale for law in self.verdict.laws],
            "is_too_short": bool(self.verdict.is_too_short),
            "effective_samples": self.effective_samples,
            "between": self.between,
            "is_series": bool(self.is_series),
            "noise": self.noise and list(self.noise),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Sampling":
        laws = list(map(Law, stored["edges"], stored["scales"]))
        return cls(
            rule_n.Verdict(laws, stored["is_too_short"]),
            stored["effective_samples"],
            stored["between"],
            stored["is_series"],
            stored["noise"] and Persistence(*stored["noise"]),
        )


def measure(modes: Modes, evidence: Evidence, copies: float = 1) -> Sampling:
    """Each feature of the modes stands for `copies` of them."""
    noise = _Noise(evidence, modes.n_samples)
    verdict = rule_n.judge(modes, cache(noise.between_samples), copies)
    count = spare_samples(evidence.n_samples, evidence.n_terms)
    if not noise.is_series:
        return Sampling(verdict, [count], [count], False, None)
    n_real = verdict.n_above(modes.variance)
    persistence = noise.persistence(n_real)
    series = Stretch(noise.scores(), evidence.head.clock)
    return Sampling(
        verdict, *effective_samples(series, count, persistence, n_real), True, persistence
    )


def spare_samples(n_samples: float, n_terms: int) -> float:
    """North's N counts the sample that the mean takes, but not those that other terms do."""
    return max(n_samples - max(n_terms - 1, 0), min(n_samples, 1))


def of_independent(modes: Modes, n_samples: float, n_terms: int = 1) -> Sampling:
    def between_samples(count: int) -> rule_n.Samples:
        return rule_n.Samples(Spectrum.flat(max(n_samples - n_terms - count, 1)))

    count = spare_samples(n_samples, n_terms)
    return Sampling(rule_n.judge(modes, between_samples), [count], [count], False, None)


def persistences(scores: Stretch, noise: Persistence | None, n_real: int) -> list[Persistence]:
    """Return those of the leading modes."""
    series, likes = scores.values.T, _noise_for_each(scores, noise, n_real)
    return [Persistence.of(x, scores.clock, like) for x, like in zip(series, likes)]


def effective_samples(
    scores: Stretch, count: float, noise: Persistence | None, n_real: int
) -> tuple[list[float], list[float]]:
    """Return those behind each mode's variance, and behind its covariance with the next mode."""
    (values, clock), likes = scores, _noise_for_each(scores, noise, n_real)
    each = [Persistence.of(x, clock, like).of_variance for x, like in zip(values.T, likes)]
    pairs = [
        of_covariance(values[:, j : j + 2], clock, noise if all(likes[j : j + 2]) else None)
        for j in range(len(likes))
    ]
    return [float(max(count / x, 2)) for x in each], [float(max(count / x, 2)) for x in pairs]


def _noise_for_each(
    scores: Stretch, noise: Persistence | None, n_real: int
) -> list[Persistence | None]:
    """The noise may owe its persistence to one of its modes, so the others must show their own."""
    return [
        noise if noise and (j < n_real or persists(series, scores.clock)) else None
        for j, series in enumerate(scores.values.T[:_MEASURED_MODES])
    ]


class _Noise:
    """The excerpt, less the modes that come before the one under test."""

    def __init__(self, evidence: Evidence, n_samples: int) -> None:
        self._evidence, self._n_samples = evidence, n_samples
        values = evidence.head.values
        self._n_rows = int(values.any(axis=1).sum())
        self._n_columns = int(values.any(axis=0).sum())
        most = 3 * min(self._n_rows, self._n_columns) // 4
        self._basis = np.linalg.qr(evidence.components[:most].T)[0]

    @cached_property
    def is_series(self) -> bool:
        """Rows that are merely sorted, as by species, are alike in their leading modes alone."""
        if self._evidence.is_dated:
            return True
        head, count = self._evidence.head, min(self._n_columns // 2, self._n_rows // 16)
        values = self._without(head, count)
        if not values.any():
            return False
        correlation = Stationary.of(values, head.clock, values[:, :0]).correlation[
            1 : _ORDER_LAGS + 1
        ]
        features = Spectrum.of((values**2).sum(axis=0)).freedom
        chance = 4 / np.sqrt(self._n_rows * features) + 2 * (count + 1) / self._n_rows
        return bool(abs(correlation).max(initial=0) > chance)

    def between_samples(self, count: int) -> rule_n.Samples:
        evidence, unevenness = self._evidence, 1.0
        values = self._without(evidence.head, count)
        if not values.any():
            values = evidence.head.values
        if self.is_series:
            covariance, removed = self._stationary(values, count)
            spectrum, unevenness = covariance.spectrum(removed), covariance.unevenness(values)
        else:
            spectrum = Spectrum.of(np.einsum("ij,ij->i", values, values))
        copies = self._n_samples / self._n_rows
        spectrum = spectrum.times(min(copies, 1) if evidence.is_whole else copies)
        if self.is_series and evidence.spread is not None:
            spectrum = _with_slower(
                spectrum, evidence.spread, self._without(evidence.spread, count)
            )
        rank = max(self._n_samples - evidence.n_terms - count, 1)
        # The means of groups that keep no time leave the samples alike in ways that no lag shows.
        freedom = min(1 / (1 / spectrum.freedom + 1 / rank - 1 / (rank + evidence.n_terms)), rank)
        factor = freedom / spectrum.freedom / self._allowance(spectrum)
        return rule_n.Samples(spectrum.times(factor), unevenness)

    def persistence(self, count: int) -> Persistence | None:
        head = self._evidence.head
        if self._n_columns - count < _FEWEST_FEATURES or count > self._basis.shape[1]:
            return None
        values = self._without(head, count)
        covariance, _ = self._stationary(divide(values, np.linalg.norm(values, axis=0)), count)
        return covariance.persistence(self._evidence.has_trend)

    def scores(self) -> Floats:
        """Return the leading modes' scores, each to some scale."""
        evidence = self._evidence
        if self._n_columns == evidence.n_features:
            return evidence.head.values @ evidence.components[: _MEASURED_MODES + 1].T
        return evidence.head.values @ self._basis[:, : _MEASURED_MODES + 1]

    def _allowance(self, spectrum: Spectrum) -> float:
        """Return by how much the spectrum's largest shares may be too small.

        They are least sure where they are large, where the excerpt lacks some features, and where
        gaps were filled. With few features, their own error has already made them larger.
        """
        large = min(spectrum.shares.max() / 2, 0.1)
        unseen = max(1 / self._n_columns - 1 / self._evidence.n_features, 0)
        n_values = np.count_nonzero(self._evidence.head.values)
        gaps = 1 - n_values / (self._n_rows * self._n_columns)
        own_error = min(3 / self._n_columns, 0.1)
        return float(1.1 + large + 2 * np.sqrt(2 * unseen) + gaps / 2 - own_error)

    def _stationary(self, values: Floats, count: int) -> tuple[Stationary, Floats]:
        """Return it, and a basis of the series that the baseline and some modes have taken out."""
        head = self._evidence.head
        removed = values[:, :0]
        if self._evidence.is_whole:  # They are taken out of the whole, and not of a part.
            series = np.hstack([self._evidence.terms, head.values @ self._basis[:, :count]])
            removed = scipy.linalg.orth(divide(series, np.linalg.norm(series, axis=0)))
        return Stationary.of(values - removed @ (removed.T @ values), head.clock, removed), removed

    def _without(self, stretch: Stretch, count: int) -> Floats:
        basis = self._basis[:, :count]
        return stretch.values - (stretch.values @ basis) @ basis.T if count else stretch.values


def _with_slower(spectrum: Spectrum, spread: Stretch, values: Floats) -> Spectrum:
    """Add what persists for longer than the first samples can show."""
    n_rows = np.count_nonzero(values.any(axis=1))
    if n_rows == 0:
        return spectrum
    nothing = values[:, :0]
    whole = Stationary.of(values, spread.clock, nothing).spectrum(nothing)
    floor = np.einsum("ij,ij->i", values, values).max() / (values**2).sum()
    shares = whole.shares - 1 / n_rows
    is_slow = (shares > spectrum.shares.max()) & (whole.shares > 2 * floor)
    rest = max(1 - shares[is_slow] @ whole.counts[is_slow], 0)
    return Spectrum.of(
        np.append(rest * spectrum.shares, shares[is_slow]),
        np.append(spectrum.counts, whole.counts[is_slow]),
    )
