"""What a pass returns: named parts that merge in any grouping, and can be stored as arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampca._math.arrays import Block, Floats, as_float, to_host
from streampca._math.census import Census
from streampca._math.moments import Moments

# A part is an array, which adds, or a record with a `merge` method. A part that covers a
# span of rows or columns is named "kind/start/stop".
State = dict[str, Any]
_RECORDS: dict[str, Any] = {"Moments": Moments, "Census": Census}


def merge_states(a: State, b: State) -> State:
    """Return the state of two disjoint parts of the data. Neither is modified."""
    merged = dict(a)
    for name, part in b.items():
        put(merged, name, part)
    return merged


def put(state: State, name: str, part: Any) -> None:
    if name not in state:
        state[name] = part
    else:
        state[name] = state[name].merge(part) if isinstance(part, tuple) else state[name] + part


def part_name(kind: str, span: slice) -> str:
    return f"{kind}/{span.start}/{span.stop}"


def parts(state: State, kind: str) -> Iterator[tuple[slice, Any]]:
    """Yield the spans of one kind with their parts, in order."""
    names = [name.split("/") for name in state if name.startswith(f"{kind}/")]
    for start, stop in sorted((int(start), int(stop)) for _, start, stop in names):
        yield slice(start, stop), state[part_name(kind, slice(start, stop))]


class Sums:
    """Float64 sums of products, one for each span, kept on the device until the task ends."""

    def __init__(self) -> None:
        self._sums: dict[str, Block] = {}

    def add(self, span: slice, product: Block, kind: str = "sum") -> None:
        name = part_name(kind, span)
        if name in self._sums:
            self._sums[name] += product
        else:
            self._sums[name] = as_float(product, "float64")

    def result(self) -> State:
        return {name: to_host(total) for name, total in self._sums.items()}


def assemble(state: State, shape: tuple[int, int], kind: str = "sum") -> Floats:
    """Lay the sums of a pass out as one matrix."""
    sums = list(parts(state, kind))
    if len(sums) == 1 and sums[0][1].shape == shape:
        return sums[0][1]
    matrix = np.zeros(shape)
    for span, part in sums:
        matrix[span] += part
    return matrix


def to_arrays(state: State) -> dict[str, NDArray[Any]]:
    arrays = {}
    for name, part in state.items():
        if isinstance(part, tuple):
            for field, value in part._asdict().items():  # type: ignore[attr-defined]
                if value is not None:
                    arrays[f"{name}:{type(part).__name__}:{field}"] = np.asarray(value)
        else:
            arrays[name] = part
    return arrays


def from_arrays(arrays: Mapping[str, NDArray[Any]]) -> State:
    state: State = {}
    records: dict[tuple[str, str], dict[str, Any]] = {}
    for key, array in arrays.items():
        if ":" in key:
            name, kind, field = key.split(":")
            records.setdefault((name, kind), {})[field] = array if array.ndim else array.item()
        else:
            state[key] = array
    return state | {name: _RECORDS[kind](**fields) for (name, kind), fields in records.items()}
