"""Widen float16, which NumPy does one value at a time, by whole-array integer operations."""

import numpy as np
from numpy.typing import NDArray

from streampca._math.arrays import Allocator, Array, as_float, cached_rows
from streampca._math.slab import Kernel, Slab

_SIGN_EXPONENT_FRACTION = np.uint32(0x8FFFE000).view(np.int32)
_BIAS = np.float32(2.0**112)  # Between the two types' exponents.


class HalfKernel(Kernel):
    name = "float16"

    def values(self, slab: Slab) -> Array:
        block = slab.stored
        if isinstance(block, np.ndarray) and block.dtype == np.float16 and block.size > 0:
            return as_float(as_single(block, slab.empty), slab.precision)
        return super().values(slab)


def as_single(block: NDArray[np.float16], empty: Allocator) -> NDArray[np.float32]:
    single = empty(block.shape, np.dtype(np.float32))
    for rows in cached_rows(block):
        values, bits = single[rows], single[rows].view(np.int32)
        np.left_shift(block[rows].view(np.int16), 13, out=bits, dtype=np.int32)
        bits &= _SIGN_EXPONENT_FRACTION
        values *= _BIAS
        if max(values.max(), -values.min()) >= 2**16:  # Infinity or NaN.
            values[...] = block[rows]
    return single
