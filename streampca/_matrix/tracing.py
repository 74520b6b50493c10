"""A stand-in for a stored array, which records what is selected of it and done to each value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from streampca._math.arrays import Array


class Operation(NamedTuple):
    """A function of each value alone. The values go between its other arguments."""

    function: Any
    before: tuple[Any, ...]
    after: tuple[Any, ...]

    def __call__(self, values: Array) -> Array:
        return self.function(*self.before, values, *self.after)


class Trace(NDArrayOperatorsMixin):
    """Whatever else is tried on it raises a TypeError."""

    dtype = np.dtype(object)

    def __init__(self, positions: Sequence[Any], operations: tuple[Operation, ...] = ()) -> None:
        """For each stored axis, `positions` are a range, an array, or one that drops the axis."""
        self.positions, self.operations = list(positions), operations
        self.axes = [axis for axis, each in enumerate(positions) if not isinstance(each, int)]
        self.shape = tuple(len(positions[axis]) for axis in self.axes)
        self.ndim = len(self.shape)

    def __getitem__(self, key: Any) -> "Trace":
        key, positions = key if isinstance(key, tuple) else (key,), list(self.positions)
        # NumPy would pair up two lists, or a list and a number.
        has_list = any(np.ndim(part) for part in key)
        n_picks = sum(not isinstance(part, slice) for part in key)
        if len(key) > self.ndim or (has_list and n_picks > 1):
            raise TypeError("The axes are not indexed one by one.")
        for axis, part in zip(self.axes, key):
            if isinstance(part, slice):
                positions[axis] = positions[axis][part]
            elif np.ndim(part) == 1:
                positions[axis] = np.asarray(positions[axis])[part]
            else:
                positions[axis] = int(positions[axis][int(part)])
        return Trace(positions, self.operations)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("A trace has no values.")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **settings: Any) -> Any:
        [place] = (i for i, each in enumerate(inputs) if isinstance(each, Trace))
        before, after = inputs[:place], inputs[place + 1 :]
        is_plain = method == "__call__" and ufunc.signature is None and ufunc.nout == 1
        if settings or not is_plain or any(map(np.ndim, before + after)):
            return NotImplemented
        return Trace(self.positions, (*self.operations, Operation(ufunc, before, after)))

    def __array_function__(self, function: Any, _: Any, arguments: Any, settings: Any) -> Any:
        if function is np.take:
            return self._taken(*arguments[1:], **settings)
        return end_to_end(*arguments, **settings) if function is np.concatenate else NotImplemented

    def astype(self, dtype: Any, **_: Any) -> "Trace":
        return Trace(self.positions, (*self.operations, Operation(_cast, (), (dtype,))))

    def _taken(self, indices: Any, axis: int) -> "Trace":
        return self[(slice(None),) * axis + (np.asarray(indices),)]


def end_to_end(traces: Sequence[Trace], axis: int = 0) -> Trace:
    first, positions = traces[0], list(traces[0].positions)
    along = first.axes[axis]
    for other in traces[1:]:
        across = (pair for i, pair in enumerate(zip(positions, other.positions)) if i != along)
        if not all(np.array_equal(*pair) for pair in across):
            raise TypeError("The parts do not lie side by side.")
    positions[along] = np.concatenate([np.asarray(each.positions[along], int) for each in traces])
    return Trace(positions, first.operations)


def _cast(values: Array, dtype: Any) -> Array:
    return values.astype(dtype, copy=False)
