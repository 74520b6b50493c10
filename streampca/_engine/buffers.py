"""Reuse chunk-sized memory while tasks run. The system must clear every fresh page first."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

_SMALLEST = 4 << 20  # Below this the allocator reuses memory by itself.
_spare: list[NDArray[np.uint8]] | None = None


@contextmanager
def recycling() -> Iterator[None]:
    global _spare
    _spare = []
    try:
        yield
    finally:
        _spare = None


def empty_bytes(size: int) -> NDArray[np.uint8]:
    """Return bytes that go back among the spares when the last view of them is gone."""
    spare = _spare
    if spare is None or size < _SMALLEST:
        return np.empty(size, np.uint8)
    memory = None
    with suppress(IndexError):  # Spares of other sizes are dropped, so they never raise the peak.
        while memory is None or len(memory) != size:
            memory = None
            memory = spare.pop()
    memory = np.empty(size, np.uint8) if memory is None else memory
    lent = np.frombuffer(memory.data, np.uint8)  # Views of this refer to it, not to `memory`.
    weakref.finalize(lent, spare.append, memory)
    return lent
