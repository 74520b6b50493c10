"""The kernel for a GPU. Chunks move there while the ones before them are multiplied."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from streampca._errors import PlanError
from streampca._math.arrays import RUN, Array, Floats, dense, namespace, to_host
from streampca._math.centring import Centred, is_ordinary, mean_only
from streampca._math.counts import Counts
from streampca._math.slab import Item, Kernel, Loaded, Slab

_lock = threading.Lock()


class GPUKernel(Kernel):
    """Short floats are widened by the first operation on them, which saves a sweep of memory."""

    name = "GPU"

    def placed(self, chunk: Array) -> Array:
        """The copy has a stream of its own, which does not wait for the products."""
        import cupy

        if is_cupy_array(chunk):
            return chunk
        with _copy_stream(cupy.cuda.get_device_id()) as stream:
            on_device = cupy.asarray(dense(chunk))
            stream.synchronize()
        return on_device

    def loading(self, load: Callable[[Item], Loaded], items: Iterable[Item]) -> Iterator[Loaded]:
        """Another thread loads the next item meanwhile."""
        import cupy

        with ThreadPoolExecutor(1, initializer=cupy.cuda.Device().use) as pool:
            ready = None
            for item in items:
                coming = pool.submit(load, item)
                if ready is not None:
                    yield ready.result()
                    # The copy stream may reuse this memory as soon as it is released.
                    cupy.cuda.get_current_stream().synchronize()
                ready = coming
            if ready is not None:
                yield ready.result()
                cupy.cuda.get_current_stream().synchronize()

    def turn(self) -> AbstractContextManager[Any]:
        """More than one thread gains nothing, and each would compile the same kernels."""
        return _lock

    def centred(self, slab: Slab) -> Centred | None:
        """float64 sums nearby short floats exactly, so one subtraction widens and centres them."""
        if not (_is_short(slab) and slab.samples.are_alike):
            return None
        values, (n_rows, n_columns) = slab.stored, slab.stored.shape
        sums = _widened_sums(values)
        on_host = to_host(sums)
        origin = (on_host / n_rows).astype(values.dtype).astype(float)
        regression = mean_only(n_rows, origin, (on_host - n_rows * origin) / n_rows)
        if not is_ordinary(regression):
            return None
        counts = Counts.full(n_rows, n_columns)
        return Centred(counts, np.array([n_columns]), regression, values - sums / n_rows)

    def less(self, slab: Slab, mean: Floats) -> Array | None:
        return slab.stored - namespace(slab.stored).asarray(mean) if _is_short(slab) else None


def _is_short(slab: Slab) -> bool:
    is_double = slab.precision == "float64" and slab.shift is None
    return is_double and slab.stored.dtype in (np.float16, np.float32)


def _widened_sums(block: Array) -> Array:
    """Sum each column in float64. Runs come first, as a GPU needs many sums to keep busy."""
    xp, (n_rows, n_columns) = namespace(block), block.shape
    whole = n_rows - n_rows % RUN
    runs = xp.reshape(block[:whole, :], (whole // RUN, RUN, n_columns))
    total = xp.sum(xp.sum(runs, axis=1, dtype=xp.float64), axis=0, keepdims=True)
    return total if whole == n_rows else total + xp.sum(block[whole:, :], axis=0, dtype=xp.float64)


def absence() -> str | None:
    """Return why this process cannot use a GPU, or None if it can."""
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA finds no device"
    except (ImportError, RuntimeError) as error:
        return str(error).strip().splitlines()[0]


def free_memory() -> int:
    import cupy

    return cupy.cuda.Device().mem_info[0] + cupy.get_default_memory_pool().free_bytes()


def refuse(reason: str, where: str) -> PlanError:
    return PlanError(
        f'device="gpu" needs an NVIDIA GPU and CuPy, and {where} cannot use one: {reason}. '
        'Install the CuPy wheel for your CUDA version, such as cupy-cuda12x, or use device="cpu".'
    )


@cache
def _copy_stream(device: int) -> Any:
    import cupy

    return cupy.cuda.Stream(non_blocking=True)
