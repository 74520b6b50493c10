"""A stand-in for CuPy, on NumPy, that counts what would cost time on a device.

Like CuPy, it refuses to mix its arrays with the host's, or to become one unasked. It knows
nothing of kernels, streams or cuBLAS's rounding.
"""

import builtins
import sys
from collections import Counter
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np

__version__ = "13.0.0"
counts = Counter()  # Of "launches", "downloads" and "uploads", and the bytes that each made.


def _count(kind, result):
    counts.update({kind: 1, f"{kind} bytes": getattr(result, "nbytes", 0)})
    return result


def _unwrapped(value, allows_host=False):
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(each, allows_host) for each in value)
    if isinstance(value, np.ndarray) and value.ndim:
        if not allows_host:
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        _count("uploads", value)
    return value._values if isinstance(value, ndarray) else value


def _wrapped(value):
    if isinstance(value, list | tuple):
        return tuple(map(_wrapped, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _launching(function):
    def call(*arguments, **keywords):
        keywords = {name: _unwrapped(value) for name, value in keywords.items()}
        given, arguments = arguments, _unwrapped(arguments, function.__name__ == "take")
        result = function(*arguments, **keywords)
        is_new = isinstance(result, np.ndarray | np.generic) and not builtins.any(
            isinstance(each, np.ndarray) and np.may_share_memory(each, result) for each in arguments
        )
        if (is_new and result.size and "empty" not in function.__name__) or "out" in keywords:
            _count("launches", result)
        return given[0] if given and result is arguments[0] else _wrapped(result)

    call.__name__ = function.__name__
    return call


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    device = "the stand-in"
    __array_priority__ = 100

    def __init__(self, values):
        self._values = values

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._values, name)
        if callable(found):
            return lambda *more, **named: _launching(getattr(np.ndarray, name))(
                self, *more, **named
            )
        return ndarray(found) if isinstance(found, np.ndarray) else found

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        return _launching(getattr(ufunc, method))(*arguments, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        return _launching(function)(*arguments, **keywords)

    def __getitem__(self, key):
        result = self._values[_unwrapped(key, allows_host=True)]
        is_copy = isinstance(result, np.ndarray) and result.base is None
        return _wrapped(_count("launches", result) if is_copy else result)

    def __setitem__(self, key, value):
        self._values[_unwrapped(key, allows_host=True)] = _count("launches", _unwrapped(value))

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def get(self):
        return _count("downloads", self._values.copy(order="K"))


def asarray(values, dtype=None, **_):
    if isinstance(values, ndarray):
        return values.astype(dtype or values.dtype, copy=False)
    return ndarray(_count("uploads", np.array(values, dtype)))


def array(values, dtype=None, copy=True, **_):
    return asarray(values, dtype).copy() if copy else asarray(values, dtype)


def asnumpy(values):
    return values.get()


def _like_numpy(source):
    found = {name: getattr(source, name) for name in source.__all__ if not name.startswith("_")}
    return {
        name: _launching(x) if callable(x) and not isinstance(x, type) else x
        for name, x in found.items()
        if name not in globals() and not isinstance(x, ModuleType) and name != "test"
    }


def _submodule(name, members):
    module = sys.modules[f"cupy.{name}"] = ModuleType(f"cupy.{name}")
    vars(module).update(members, __all__=list(members))
    return module


class _Stream(nullcontext):
    def __init__(self, **_):
        super().__init__(self)

    def synchronize(self):
        pass


class _Device(nullcontext):
    mem_info = (8 << 30, 8 << 30)

    def use(self):
        pass


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)


linalg, fft = (_submodule(name, _like_numpy(getattr(np, name))) for name in ("linalg", "fft"))
cuda = _submodule(
    "cuda",
    {
        "runtime": SimpleNamespace(getDeviceCount=lambda: 1),
        "Device": _Device,
        "Stream": _Stream,
        "get_current_stream": _Stream,
        "get_device_id": lambda: 0,
    },
)
_submodule("cuda.device", {"Device": _Device})
_shared = {name: x for name, x in _like_numpy(np).items() if name != "bool"}
globals().update(_shared)
__all__ = [*_shared, "ndarray", "asarray", "array"]
