"""The moments of the sums and differences of paired samples, from one read in any chunks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from streampca._math.arrays import Floats, Ints, Mask, rows_of, spans, to_host
from streampca._math.moments import Form, Moments
from streampca._math.partial_sums import PartialSums
from streampca._math.slab import Slab
from streampca._math.statistic import Arrays, stored_as

_PANEL_VALUES = 1 << 18
_ALL = slice(0, 0)


class Pairing(NamedTuple):
    """Each sample is paired with the one that lies `shift` further along the sample dims."""

    shape: tuple[int, ...]
    shift: tuple[int, ...]
    starts: tuple[Ints, ...]  # Along each dim, the places that do not follow the one before.
    has_sums: bool
    holes: Ints = np.zeros(0, int)  # The `numbers` of samples that no pair may span, in order.

    @property
    def n_pairs(self) -> int:
        """At most."""
        runs = (np.diff([0, *starts, size]) for starts, size in zip(self.starts, self.shape))
        return int(np.prod([(x - by).clip(0).sum() for x, by in zip(runs, self.shift)]))

    def numbers(self, index: tuple[Any, ...]) -> Ints:
        """Count the samples, so that the dim with the longest shift varies fastest."""
        number = np.zeros_like(index[0])
        for dim in np.argsort(self.shift, kind="stable"):
            number = number * self.shape[dim] + index[dim]
        return number

    def begins(self, index: tuple[Ints, ...]) -> Mask:
        """Whether the samples at these places are each the first of a pair."""
        found = np.full(len(index[0]), any(self.shift))
        for places, size, by, starts in zip(index, self.shape, self.shift, self.starts):
            found &= (places >= 0) & (places + by < size)
            found &= starts.searchsorted(places, "right") == starts.searchsorted(
                places + by, "right"
            )
        first = self.numbers(index)
        last = first + self.numbers(self.shift)
        return found & (self.holes.searchsorted(first) == self.holes.searchsorted(last, "right"))


class Halves(NamedTuple):
    """Samples, each with the number of its pair."""

    numbers: Ints
    rows: Floats

    def beside(self, other: "Halves") -> "Halves":
        return Halves(np.append(self.numbers, other.numbers), np.vstack([self.rows, other.rows]))


@stored_as("pairs")
class Pairs(NamedTuple):
    """Samples whose partners lie in other slabs wait for the merge that brings them."""

    moments: PartialSums  # Of the "differences", and perhaps the "sums".
    firsts: Halves
    seconds: Halves
    has_sums: bool

    @classmethod
    def of(cls, values: Floats, index: tuple[Ints, ...], pairing: Pairing) -> "Pairs":
        earlier = tuple(places - by for places, by in zip(index, pairing.shift))
        i, j = (np.flatnonzero(pairing.begins(each)) for each in (index, earlier))
        numbers = pairing.numbers(index)[i], pairing.numbers(earlier)[j]
        return cls._matched(values, i, values, j, *numbers, pairing.has_sums)

    def merge(self, other: "Pairs") -> "Pairs":
        a, b = self.firsts.beside(other.firsts), self.seconds.beside(other.seconds)
        i, j = np.arange(len(a.rows)), np.arange(len(b.rows))
        new = self._matched(a.rows, i, b.rows, j, a.numbers, b.numbers, self.has_sums)
        return new._replace(moments=self.moments.merge(other.moments).merge(new.moments))

    @classmethod
    def _matched(
        cls, a: Floats, i: Ints, b: Floats, j: Ints, of_a: Ints, of_b: Ints, has_sums: bool
    ) -> "Pairs":
        """The rows i of a, and j of b, are halves of the pairs with these numbers."""
        _, in_a, in_b = np.intersect1d(of_a, of_b, assume_unique=True, return_indices=True)

        def combined(operation: np.ufunc) -> Iterator[Slab]:
            for span in spans(len(in_a), max(_PANEL_VALUES // a.shape[1], 2 * a.shape[1])):
                yield Slab(
                    operation(rows_of(b, j[in_b[span]]), rows_of(a, i[in_a[span]])), is_copy=True
                )

        moments = PartialSums()
        for kind, operation in (("differences", np.subtract), ("sums", np.add))[: 1 + has_sums]:
            if len(in_a):
                moments.put(kind, _ALL, Moments.of(combined(operation), k=1))
        firsts = Halves(np.delete(of_a, in_a), a[np.delete(i, in_a)])
        return cls(moments, firsts, Halves(np.delete(of_b, in_b), b[np.delete(j, in_b)]), has_sums)

    def to_arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {"has_sums": self.has_sums}
        for (kind, *_), part in self.moments.items():
            arrays |= {f"{kind}.{key}": value for key, value in part.to_arrays().items()}
        for name, halves in (("firsts", self.firsts), ("seconds", self.seconds)):
            arrays |= {f"{name}_numbers": halves.numbers, name: halves.rows}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Pairs":
        moments = PartialSums()
        for kind in {key.partition(".")[0] for key in arrays if "." in key}:
            own = {key.partition(".")[2]: arrays[key] for key in arrays if key.startswith(kind)}
            moments.put(kind, _ALL, Moments.from_arrays(own))
        a, b = (Halves(arrays[f"{name}_numbers"], arrays[name]) for name in ("firsts", "seconds"))
        return cls(moments, a, b, bool(arrays["has_sums"]))


def samples_and_pairs(
    slabs: Iterable[Slab],
    *,
    pairing: Pairing,
    places_of: Callable[[slice], tuple[Ints, ...]],
    form: Form | None,
) -> PartialSums:
    """From slabs of whole rows. With a `form`, the samples' own moments and counts come too."""
    totals = PartialSums()
    for slab in slabs:
        values = to_host(slab.values())
        totals.put("pairs", _ALL, Pairs.of(values, places_of(slab.rows), pairing))
        if form is not None:
            own = slab._replace(stored=values, shift=None, is_copy=False)
            panels = spans(len(values), max(_PANEL_VALUES // values.shape[1], 2 * values.shape[1]))
            parts = (own._replace(stored=values[x], samples=own.samples.take(x)) for x in panels)
            moments = Moments.of(parts, form, 1)
            assert moments is not None
            totals.put("samples", _ALL, moments)
            n_values = np.array([moments.counts.seen.sum()])
            if moments.counts.n_complete < len(values):
                n_values = np.count_nonzero(~np.isnan(values), axis=1)
            if max(pairing.shift) > 1:  # Only then can a pair span an empty sample.
                totals.put("values", slab.rows, n_values)
    return totals
