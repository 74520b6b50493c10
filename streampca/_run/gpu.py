"""Move chunks to the GPU while the ones before them are multiplied, one thread at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

from array_api_compat import is_cupy_array

from streampca._errors import PlanError
from streampca._math.arrays import Array, dense

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")

_lock = threading.Lock()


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


def device_lock(block: Array) -> AbstractContextManager[Any]:
    """Let one thread at a time work on the device, while the others read.

    More gain nothing there, and each would compile the same kernels on first use.
    """
    return _lock if is_cupy_array(block) else nullcontext()


@cache
def _copy_stream(device: int) -> Any:
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def upload(block: Array) -> Array:
    """Copy a block to the device, on a stream that does not wait for the products."""
    import cupy

    if is_cupy_array(block):
        return block
    with _copy_stream(cupy.cuda.get_device_id()) as stream:
        on_device = cupy.asarray(dense(block))
        stream.synchronize()
    return on_device


def one_ahead(load: Callable[[Item], Loaded], items: Iterable[Item]) -> Iterator[Loaded]:
    """Yield `load(item)`, loading the next in another thread meanwhile."""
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
