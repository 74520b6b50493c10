"""Memory is reused only once nothing refers to it."""

import numpy as np

from streampca._math.arrays import minus_row
from streampca._run.buffers import empty_bytes, empty_slab, recycling


def test_slabs_reuse_memory_but_never_that_of_a_live_view():
    x = np.random.default_rng(0).random((4096, 256), "f4")
    with recycling():
        first = minus_row(x, x[:1], empty_slab)
        address, view = first.ctypes.data, first[5:].T
        del first
        second = minus_row(x, x[1:2], empty_slab)
        assert not np.shares_memory(second, view)
        assert np.array_equal(view, (x - x[0])[5:].T)
        del view
        assert empty_bytes(x.nbytes).ctypes.data != address  # Chunks have spares of their own.
        shorter = minus_row(x[:4032], x[2:3], empty_slab)
        assert shorter.ctypes.data == address
        assert np.array_equal(shorter, x[:4032] - x[2])
