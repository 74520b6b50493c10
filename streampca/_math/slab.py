"""A slab: the rectangle of the matrix that one BLAS call multiplies, and how it does that."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import scipy.sparse

from streampca._math.arrays import (
    Allocator,
    Array,
    Floats,
    Ints,
    as_float,
    cached_rows,
    dense,
    dot,
    like,
    namespace,
    take,
)

if TYPE_CHECKING:
    from streampca._math.centring import Centred
    from streampca._math.features import FeatureMoments
    from streampca._math.moments import Moments
    from streampca._math.probes import Need

FITTED, IN_BASE = 1, 2
Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


class Samples(NamedTuple):
    """What is known of each sample besides its values. None where nothing is.

    On the driver each array has the sample dims, at full length or at length one.
    """

    group: Ints | None = None  # (rows,)
    covariates: Floats | None = None  # (rows, p)
    weight: Floats | None = None  # (rows,) above zero
    mask: Ints | None = None  # (rows,) FITTED, IN_BASE or both, where one read serves both

    @property
    def are_alike(self) -> bool:
        return all(values is None for values in self)

    @property
    def n_groups(self) -> int:
        return 1 if self.group is None else int(self.group.max(initial=0)) + 1

    @property
    def n_covariates(self) -> int:
        return 0 if self.covariates is None else self.covariates.shape[-1]

    def take(self, rows: Any) -> "Samples":
        return Samples._make(None if values is None else values[rows] for values in self)

    def within(self, shape: tuple[int, ...], boxes: Sequence[tuple[slice, ...]]) -> "Samples":
        """Return the samples in some boxes of their grid, each ravelled in turn."""

        def ravelled(values: Any) -> Any:
            trailing = values.shape[len(shape) :]
            whole = np.broadcast_to(values, (*shape, *trailing))
            parts = [whole[box].reshape(-1, *trailing) for box in boxes]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        return Samples._make(None if values is None else ravelled(values) for values in self)


class Kernel:
    """The arithmetic on dense floats. Other encodings, and the GPU, have subclasses.

    Those may answer with None for any slab, which then has its dense `values` centred and
    multiplied. So each need only know the cases in which it is quicker.
    """

    name = "dense"

    def placed(self, chunk: Array) -> Array:
        """Return a chunk in the memory where it is multiplied."""
        return chunk

    def loading(self, load: Callable[[Item], Loaded], items: Iterable[Item]) -> Iterator[Loaded]:
        return map(load, items)

    def turn(self) -> AbstractContextManager[Any]:
        """Return what a thread holds while it multiplies."""
        return nullcontext()

    def values(self, slab: "Slab") -> Array:
        """Return what is stored, dense and in the slab's precision, with NaN in any gaps."""
        return as_float(dense(slab.stored), slab.precision)

    def centred(self, slab: "Slab") -> "Centred | None":
        return None

    def less(self, slab: "Slab", mean: Floats) -> Array | None:
        """Return a new array of the values less a (1, n) mean."""
        return None

    def column_moments(self, slab: "Slab") -> "tuple[FeatureMoments, Centred] | None":
        return None

    def moments(self, slab: "Slab", needs_probes: "Need") -> "Moments | None":
        """With the whole scatter."""
        return None

    def anomalies(self, slab: "Slab", moments: "FeatureMoments") -> Array | None:
        """Return a new array of the values less their own means, with zero in any gaps."""
        return None

    def shifted(self, slab: "Slab", mean: Floats, farthest: float, fills: bool) -> "Slab | None":
        """Return the slab as it is stored, with the mean as its `shift`."""
        return None

    def operand(self, slab: "Slab", matrix: Floats) -> Array:
        """Return a host matrix in the form that the products below take best."""
        return like(matrix, slab.stored)

    def times(self, slab: "Slab", matrix: Array) -> Array:
        if slab.shift is None:
            return slab.values() @ matrix
        return slab.stored @ matrix - dot(slab.shift, matrix)

    def transpose_times(self, slab: "Slab", matrix: Array) -> Array:
        if slab.shift is None:
            return slab.values().T @ matrix
        product = slab.stored.T @ matrix
        shift, sums = slab.shift.T, namespace(matrix).sum(matrix, axis=0)
        for rows in cached_rows(product):
            product[rows, :] -= shift[rows, :] * sums
        return product


DENSE = Kernel()


class Slab(NamedTuple):
    """Its values are `stored`, less the row `shift` if there is one."""

    stored: Array  # Of any type, and perhaps sparse.
    precision: str = "float64"  # Of the products.
    samples: Samples = Samples()
    rows: slice = slice(0, None)  # Where it lies in the matrix.
    columns: slice = slice(0, None)
    is_copy: bool = False  # Whether `stored` was made for this slab alone, so may be modified.
    shift: Array | None = None  # (1, n). It is cheaper to take out of a thin product.
    empty: Allocator = np.empty
    drops_features: bool = False  # Whether a gap costs its feature, and not its sample.
    kernel: Kernel = DENSE

    def values(self) -> Array:
        """Return the slab dense, in the precision of the products. Do not modify it."""
        values = self.kernel.values(self)
        return values if self.shift is None else values - self.shift

    def holding(self, values: Array, shift: Array | None = None) -> "Slab":
        """Return the slab with new values, which nothing else refers to."""
        return self._replace(stored=values, shift=shift, is_copy=True)

    def masked(self, bit: int) -> "Slab | None":
        """Return the samples that a bit of their mask marks, if there are any."""
        assert self.samples.mask is not None
        kept, slab = (
            self.samples.mask & bit > 0,
            self._replace(samples=self.samples._replace(mask=None)),
        )
        if kept.all() or not kept.any():
            return slab if kept.any() else None
        values = (
            self.stored[kept] if scipy.sparse.issparse(self.stored) else take(self.stored, kept, 0)
        )
        return slab.holding(values)._replace(samples=slab.samples.take(kept))

    def in_float64(self) -> "Slab":
        return self._replace(precision="float64")

    def times(self, matrix: Array) -> Array:
        return self.kernel.times(self, matrix)

    def transpose_times(self, matrix: Array) -> Array:
        return self.kernel.transpose_times(self, matrix)


Product = Callable[[Slab, Array], Array]  # Of a slab and a matrix with a row for each column.
