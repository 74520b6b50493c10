"""Rule N, mode after mode: the largest variance that noise would give in each one's place.

The noise has independent features. Each has the variance that the earlier modes leave it, and
all share the persistence and the unequal variances that the samples are left with.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Floats
from streampca._math.largest_eigenvalue import Law, Spectrum
from streampca._math.modes import Modes

USUAL_LEVEL = 0.95
_FEWEST_SAMPLES = 10  # Independent ones. With fewer, it is their number that hides a mode.
_STALE = 0.75  # Samples are measured again when the variance left is this share of what it was.
_FAR_ABOVE = 10  # A mode this many times what noise gives after it is no part of that noise.


class Samples(NamedTuple):
    """The noise between samples."""

    spectrum: Spectrum
    unevenness: float = 1  # How many times longer than the average some features persist.


BetweenSamples = Callable[[int], Samples]  # Once this many modes are taken out of them.


class Verdict(NamedTuple):
    """The law of the noise's largest variance, for each mode up to the first that is below it."""

    laws: list[Law]
    is_too_short: bool  # Whether the samples are too few for that last mode ever to stand out.

    def n_above(self, variance: Floats) -> int:
        """Return how many of the leading modes stand above noise, at the usual level."""
        pairs = zip(variance, self.laws)
        return sum(1 for _ in takewhile(lambda x: x[0] > x[1].quantile(USUAL_LEVEL), pairs))


def judge(modes: Modes, between_samples: BetweenSamples, copies: float = 1) -> Verdict:
    """Each feature of the modes stands for `copies` of them."""
    laws: list[Law] = []
    measured_at, samples = np.inf, Samples(Spectrum.flat(1))
    for j, (variance, (left, features)) in enumerate(zip(modes.variance, _left(modes, copies))):
        if left < _STALE * measured_at:
            measured_at, samples = left, between_samples(j)
        # At worst, all that has gone since was of the samples that persist least.
        at_worst = samples._replace(spectrum=samples.spectrum.times(left / measured_at))
        law = _law(at_worst, features, left)
        if variance <= law.quantile(USUAL_LEVEL) and left < measured_at:
            measured_at, samples = left, between_samples(j)
            law = _law(samples, features, left)
        if variance <= law.quantile(USUAL_LEVEL):
            # A trend or a cycle makes the samples look few, so could hide behind itself.
            others = _law(between_samples(j + 1), features, left)
            if variance > _FAR_ABOVE * others.edge * (1 - variance / left):
                law = others
        laws.append(law)
        if variance <= law.quantile(0.5):
            is_hidden = law.quantile(USUAL_LEVEL) >= left
            return Verdict(laws, is_hidden and samples.spectrum.freedom < _FEWEST_SAMPLES)
    return Verdict(laws, False)


def _law(samples: Samples, features: Spectrum, total: float) -> Law:
    law = Law.of(samples.spectrum, features)
    # Features that persist longer covary more by chance, which is the part that neither side has.
    by_chance = max(law.edge - samples.spectrum.shares.max() - features.shares.max(), 0)
    law = law._replace(edge=law.edge + by_chance * (np.sqrt(samples.unevenness) - 1))
    # The total is known. It grows with the largest variance, whose share thus varies less.
    median = float(np.clip(law.quantile(0.5), 0, 1))
    edge = median + (law.edge - median) * (1 - median)
    return Law(edge * total, law.scale * (1 - median) * total)


def _left(modes: Modes, copies: float) -> Iterator[tuple[float, Spectrum]]:
    """Yield the variance that the modes before each leave, and its spectrum between features."""
    variances = np.nan_to_num(modes.feature_variance * modes.factor**2)
    free, total = (variances > 0).astype(float), modes.total_variance
    for variance, component in zip(modes.variance, modes.components):
        # A feature has only the share `free` of a dimension left, and its variance lies in that.
        each = np.minimum(variances / np.maximum(free, 1e-12), variance)
        if not ((each > 0) & (free > 0)).any():
            return
        yield max(total, variance), Spectrum.of(each, free * copies)
        squares = np.nan_to_num(component) ** 2
        variances, free, total = variances - variance * squares, free - squares, total - variance
