"""What a read does about gaps. Features and samples with no value at all are always left out."""

from typing import NamedTuple

from streampca._math.counts import Counts


class GapPolicy(NamedTuple):
    refuses: bool = False
    drops_samples: bool = False
    drops_features: bool = False
    fills: bool = False  # With the baseline.

    @property
    def fits_features_apart(self) -> bool:
        """Whether a first read must find each feature's baseline on the samples that it has."""
        return self.fills or self.drops_samples

    def n_samples(self, counts: Counts) -> int:
        """Return how many are fitted."""
        return counts.n_rows if self.fills else counts.n_complete


RAISE, FILL_MEAN = GapPolicy(refuses=True), GapPolicy(fills=True)
# By the option `missing`. Iteration starts from the means, and its later reads meet no gap.
POLICIES = {
    "raise": RAISE,
    "drop_samples": GapPolicy(drops_samples=True),
    "drop_features": GapPolicy(drops_features=True),
    "fill_mean": FILL_MEAN,
    "iterate": FILL_MEAN,
}
