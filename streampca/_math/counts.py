"""How much of the data is there."""

from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Ints, Mask


class Counts(NamedTuple):
    present: Ints  # (n,) samples with a value
    n_rows: int  # samples with any value
    n_complete: int  # samples with every feature that any sample has

    @classmethod
    def full(cls, n_rows: int, n_columns: int) -> "Counts":
        return cls(np.full(n_columns, n_rows), n_rows, n_rows)

    @property
    def seen(self) -> Mask:
        return self.present > 0

    @property
    def has_gaps(self) -> bool:
        return self.n_complete < self.n_rows

    def covers(self, other: "Counts") -> bool:
        """Whether these samples have seen every feature that the others have."""
        return not (other.seen & ~self.seen).any()

    def merge(self, other: "Counts") -> "Counts":
        """A side that never saw a feature holds no complete sample: listwise deletion."""
        n_complete = self.n_complete * self.covers(other) + other.n_complete * other.covers(self)
        return Counts(self.present + other.present, self.n_rows + other.n_rows, n_complete)
