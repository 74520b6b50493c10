"""How much of the data is there."""

from typing import Any, NamedTuple

import numpy as np

from streampca._math.arrays import Floats, Ints, Mask
from streampca._math.statistic import Arrays


class Counts(NamedTuple):
    present: Ints  # (n,) samples with a value
    n_rows: int  # samples with any value
    n_complete: int  # samples with every feature that any sample has
    weights: Floats | None = None  # Σw and Σw² of the samples that are fitted, if they have weights
    drops_features: bool = False  # Whether a feature with any gap counts as not seen.

    @classmethod
    def full(cls, n_rows: int, n_columns: int) -> "Counts":
        return cls(np.full(n_columns, n_rows), n_rows, n_rows)

    @property
    def seen(self) -> Mask:
        return self.present >= max(self.n_rows * self.drops_features, 1)

    def without_gappy_features(self) -> "Counts":
        return self._replace(n_complete=self.n_rows, drops_features=True)

    @property
    def has_gaps(self) -> bool:
        return self.n_complete < self.n_rows

    def weighing(self, weight: Floats | None) -> "Counts":
        return self._replace(
            weights=None if weight is None else np.array([weight.sum(), weight @ weight])
        )

    @property
    def equivalent_samples(self) -> float | None:
        """Kish's effective sample size, if the samples have weights."""
        return None if self.weights is None else float(self.weights[0] ** 2 / self.weights[1])

    def divisor(self, n_samples: int, ddof: int) -> float:
        """What a sum of squares is divided by, as in `numpy.cov`."""
        total, squares = (n_samples, n_samples) if self.weights is None else self.weights
        return float(total - ddof * (squares / total))

    def covers(self, other: "Counts") -> bool:
        """Whether these samples have seen every feature that the others have."""
        return not (other.seen & ~self.seen).any()

    def to_arrays(self) -> dict[str, Any]:
        names = ("present", "n_rows", "n_complete", "weight_sums", "drops_features")
        return {name: value for name, value in zip(names, self) if value is not None}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Counts":
        sizes = int(arrays["n_rows"]), int(arrays["n_complete"])
        drops = bool(arrays.get("drops_features"))
        return cls(arrays["present"], *sizes, arrays.get("weight_sums"), drops)

    def merge(self, other: "Counts") -> "Counts":
        """A side that never saw a feature holds no complete sample: listwise deletion."""
        drops, weights = self.drops_features or other.drops_features, None
        ours, theirs = drops or self.covers(other), drops or other.covers(self)
        if self.weights is not None and other.weights is not None:
            weights = self.weights * ours + other.weights * theirs
        n_complete = self.n_complete * ours + other.n_complete * theirs
        return Counts(
            self.present + other.present, self.n_rows + other.n_rows, n_complete, weights, drops
        )
