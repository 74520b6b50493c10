"""Reuse the memory of chunks and slabs while tasks run.

The system must clear every fresh page first. Dask starts its workers with an allocator setting
that hands large blocks straight back, so there each new slab would cost as much as its product.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampca._debugging import fast_paths_are_on

# Unused spares add to the peak of a small job.
_SMALLEST = {"chunk": 1 << 20, "stored": 256 << 10, "slab": 1 << 20, "part": 256 << 10}
_spares: dict[str, list[NDArray[np.uint8]]] | None = None


@contextmanager
def recycling() -> Iterator[None]:
    global _spares
    _spares = {} if fast_paths_are_on() else None
    try:
        yield
    finally:
        _spares = None


def empty_bytes(size: int, use: str = "chunk") -> NDArray[np.uint8]:
    """Return bytes that go back among the spares for their use when the last view is gone."""
    spares = _spares
    if spares is None or size < _SMALLEST[use]:
        return np.empty(size, np.uint8)
    spare, memory = spares.setdefault(use, []), None
    with suppress(IndexError):  # Spares of other sizes are dropped, so that none pile up.
        while memory is None or not size <= len(memory) <= size * 9 // 8:
            memory = None
            memory = spare.pop()
    memory = np.empty(size, np.uint8) if memory is None else memory
    lent = np.frombuffer(memory.data, np.uint8, size)  # Views refer to this, not to `memory`.
    weakref.finalize(lent, spare.append, memory)
    return lent


def empty_values(shape: Sequence[int], dtype: np.dtype[Any], use: str = "chunk") -> NDArray[Any]:
    return empty_bytes(math.prod(shape) * dtype.itemsize, use).view(dtype).reshape(shape)


def empty_slab(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return empty_values(shape, dtype, "slab")
