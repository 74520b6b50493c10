"""What a pass over any slabs returns: parts that each cover a span of rows or columns."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from streampca._math.arrays import Array, Floats, as_float, to_host
from streampca._math.sketch import Sketch


class PartialSums(dict[tuple[str, int, int], Any]):
    """Keys are (kind, start, stop). A part is an array, which adds, or has a `merge` method."""

    def merge(self, other: "PartialSums") -> "PartialSums":
        """Return the totals of two disjoint parts of the data. Neither is modified."""
        merged = PartialSums(self)
        for (kind, start, stop), part in other.items():
            merged.put(kind, slice(start, stop), part)
        return merged

    def put(self, kind: str, span: slice, part: Any, merge: Any = None) -> None:
        key = (kind, span.start, span.stop)
        if key in self:
            merge = merge or getattr(type(part), "merge", operator.add)
            part = merge(self[key], part)
        self[key] = part

    def add(self, kind: str, span: slice, product: Array) -> None:
        """Sum a new product in float64, in place and on its device."""
        key = (kind, span.start, span.stop)
        if key in self:
            self[key] += product
        else:
            self[key] = as_float(product, "float64")

    def on_host(self) -> "PartialSums":
        def moved(part: Any) -> Any:
            if isinstance(part, Sketch):
                return part.on_host()
            return part if isinstance(part, tuple) else to_host(part)

        return PartialSums({key: moved(part) for key, part in self.items()})

    def parts(self, kind: str) -> Iterator[tuple[slice, Any]]:
        """Yield the spans of one kind with their parts, in order."""
        return ((slice(*key[1:]), self[key]) for key in sorted(self) if key[0] == kind)

    def matrix(self, shape: tuple[int, int], kind: str = "sum") -> Floats:
        """Lay the sums of one kind out as one matrix."""
        sums = list(self.parts(kind))
        if len(sums) == 1 and sums[0][1].shape == shape:
            return sums[0][1]
        matrix = np.zeros(shape)
        for span, part in sums:
            matrix[span] += part
        return matrix
