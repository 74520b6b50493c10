"""A baseline that comes from elsewhere than the fitted samples: a base period's, or zero."""

from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Ints, Mask
from streampca._math.baseline import Baseline
from streampca._math.counts import Counts
from streampca._math.faults import BaseMissing, GroupMissing


class ReferenceBaseline(NamedTuple):
    baseline: Baseline
    groups: Ints  # Those that it has a mean for.
    n_samples: int = 0  # That it was fitted to.

    @classmethod
    def zero(cls, n: int) -> "ReferenceBaseline":
        return cls(Baseline.zero(n), np.array([0]))

    def checked(self, counts: Counts, groups: Ints, drops_features: bool) -> Counts:
        """Return the counts of some samples, which this must have a baseline for."""
        if (lacking := counts.seen & ~self.baseline.seen).any():
            if not drops_features:
                raise BaseMissing(int(lacking.argmax()))
            counts = counts._replace(present=counts.present - lacking).without_gappy_features()
        for group in np.setdiff1d(groups, self.groups):
            raise GroupMissing(int(group))
        return counts

    def take(self, features: Ints) -> "ReferenceBaseline":
        """Return it in another order, with no more digits than can be stored."""
        return self._replace(baseline=self.baseline._replace(low=None).take(features))

    def regroup(self, numbers: Ints, n_groups: int) -> "ReferenceBaseline":
        """Return it among more groups, with group i renumbered as `numbers[i]`."""
        mean = np.tile(self.baseline.mean[0], (n_groups, 1))
        mean[numbers] = self.baseline.mean
        return self._replace(
            baseline=self.baseline._replace(mean=mean), groups=np.sort(numbers[self.groups])
        )

    def over(self, seen: Mask) -> Baseline:
        return self.baseline._replace(mean=np.where(seen, self.baseline.mean, np.nan))
