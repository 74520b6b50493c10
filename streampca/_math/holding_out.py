"""Values that are hidden from a fit, to see how well its modes predict them.

Single values are far easier to predict than those in the middle of a cloud. So some samples borrow
the gaps of another sample, their donor (Beckers et al., 2006). Whether a value is hidden follows
from a hash of its place, so the chunks do not matter and no mask is stored.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streampca._math.arrays import Array, Floats, Ints, Mask, cached_rows, namespace
from streampca._math.slab import Slab

MOST_DONORS = 48  # Each has one bit of a float64.
_HIDDEN_SHARE = 0.04  # Of the values, at least.
_FEWEST_BORROWERS = 0.25  # Of the samples. The gaps of a few would say little of the others'.
_Hashes = NDArray[np.uint64]


def donor_weights(rows: Ints, seed: int) -> Floats:
    """Return a power of two for each of a few samples, and zero for the others."""
    donors = np.argsort(_hashed(rows, seed, 0))[:MOST_DONORS]
    weights = np.zeros(len(rows))
    weights[donors] = 2.0 ** np.arange(len(donors))
    return weights


class HoldOut(NamedTuple):
    """The step that turns the hidden values into gaps."""

    rows: Ints  # (m,) each one's place in the data, whatever its chunks
    columns: _Hashes  # (n,) of each one's place
    donated: _Hashes  # (n,) a bit for each donor that lacks the feature
    donors: _Hashes  # The bits of those that have values.
    borrowers: float  # The share of the samples that borrow gaps,
    scattered: float  # and that of the values that are hidden singly.
    seed: int

    @classmethod
    def of(cls, rows: Ints, columns: Ints, present: Floats, seen: Mask, seed: int) -> "HoldOut":
        """`present` is the sum of `donor_weights` over each feature's values."""
        bits = present.astype(np.uint64)
        every, each = np.bitwise_or.reduce(bits), (2 ** np.arange(MOST_DONORS)).astype(np.uint64)
        donated, donors = every & ~bits, each[each & every > 0]
        gaps = float(np.bitwise_count(donated[seen]).mean()) / len(donors) if len(donors) else 0
        borrowers = max(_HIDDEN_SHARE / max(gaps, _HIDDEN_SHARE), _FEWEST_BORROWERS)
        scattered = max(_HIDDEN_SHARE - gaps, 0)
        donors = donors if len(donors) else each[:1]
        return cls(rows, _hashed(columns, seed, 1), donated, donors, borrowers, scattered, seed)

    def mask(self, slab: Slab) -> Array:
        """Return which of a slab's places are hidden, if they hold a value."""
        rows, columns = self.rows[slab.rows], self.columns[slab.columns]
        # Steps of the golden ratio spread the borrowers evenly, however few the samples are.
        start = float(_hashed(np.zeros(1, int), self.seed, 2)[0]) / 2**64
        borrows = (start + rows * (5**0.5 - 1) / 2) % 1 < self.borrowers
        keys = _hashed(rows, self.seed, 3)
        donors = self.donors[keys % np.uint64(len(self.donors))] * borrows
        is_hidden = np.empty((len(rows), len(columns)), bool)
        for part in cached_rows(is_hidden):
            is_hidden[part] = donors[part, None] & self.donated[slab.columns] > 0
            if self.scattered:
                is_hidden[part] |= _mixed(keys[part, None] ^ columns) < int(self.scattered * 2**64)
        return namespace(slab.stored).asarray(is_hidden)

    def __call__(self, slab: Slab) -> Slab:
        values = slab.values()
        xp = namespace(values)
        return slab.holding(xp.where(self.mask(slab), xp.nan, values))

    def for_columns(self, columns: slice) -> "HoldOut":
        return self._replace(columns=self.columns[columns], donated=self.donated[columns])


def _hashed(places: Ints, seed: int, purpose: int) -> _Hashes:
    key = np.random.SeedSequence([seed, purpose]).generate_state(1, np.uint64)
    return _mixed(_mixed(places.astype(np.uint64) + key))


def _mixed(numbers: _Hashes) -> _Hashes:
    """Multiplying carries low bits upwards, and the shift brings high ones back down."""
    numbers = numbers * np.uint64(0x9E3779B97F4A7C15)
    numbers ^= numbers >> np.uint64(32)
    return numbers * np.uint64(0x9E3779B97F4A7C15)
