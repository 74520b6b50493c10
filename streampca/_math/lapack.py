"""LAPACK's dsyevr, without the GIL.

SciPy's wrapper holds it for as long as the solve takes, so a scheduler in the same process hears
no worker, and restarts them all. NumPy's finds every mode, in four times the time.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg.cython_lapack

from streampca._errors import SolverError
from streampca._math.arrays import Floats

_INTEGER_ARGUMENTS = (3, 5, 8, 9, 11, 14, 15, 17, 18, 19, 20)


def takes_short_integers() -> bool:
    """Whether this SciPy's LAPACK counts in the 32-bit integers that are passed here."""
    types = _signature().decode().partition("(")[2].rstrip(")").split(", ")
    return len(types) == 21 and all(types[i] == "int *" for i in _INTEGER_ARGUMENTS)


def largest_eigenpairs(matrix: Floats, k: int) -> tuple[Floats, Floats]:
    """Return values, largest first, and vectors as rows. The upper triangle is overwritten."""
    assert matrix.flags.c_contiguous and matrix.dtype == np.float64
    n = len(matrix)
    values, vectors, support = np.empty(n), np.empty((k, n)), np.empty(2 * n, np.intc)
    work, integers, results = np.empty(128 * n), np.empty(10 * n, np.intc), np.zeros(2, np.intc)
    flags = [np.frombuffer(letter, "S1") for letter in (b"V", b"I", b"L")]
    arguments = [*flags, n, matrix, n, 0.0, 0.0, n - k + 1, n, 0.0, results[:1], values, vectors, n]
    arguments += [support, work, len(work), integers, len(integers), results[1:]]
    arrays = [np.array(x, np.intc) if isinstance(x, int) else np.asarray(x) for x in arguments]
    _dsyevr()(*(array.ctypes.data for array in arrays))
    if results.tolist() != [k, 0]:
        raise SolverError(
            f"LAPACK failed on an eigenproblem of order {n:,}. Choose another solver."
        )
    return values[:k][::-1], vectors[::-1].copy()


def _capsule() -> Any:
    """SciPy exports each routine for Cython as a capsule, which is how Numba calls it too."""
    return scipy.linalg.cython_lapack.__pyx_capi__["dsyevr"]


def _signature() -> bytes:
    """A capsule's name is its C declaration."""
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    return name(("PyCapsule_GetName", ctypes.pythonapi))(_capsule())


@cache
def _dsyevr() -> Any:
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(_capsule(), _signature())
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 21)(address)
