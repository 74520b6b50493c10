"""One BLAS thread for each task. Dask's threaded scheduler would leave them to fight."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from streampca._run.buffers import recycling

_lock = threading.Lock()
_shared = ExitStack()
_n_tasks = 0
_controller = cache(ThreadpoolController)


@contextmanager
def in_task() -> Iterator[None]:
    """Limit BLAS and reuse memory until the last task ends; meet NaN without warnings."""
    global _n_tasks
    with _lock:
        if _n_tasks == 0:
            _shared.enter_context(_limited_by_a_thread_of_its_own())
            _shared.enter_context(recycling())
        _n_tasks += 1
    try:
        # Some libraries, such as MKL, keep a limit for each thread.
        with _controller().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
            yield
    finally:
        with _lock:
            _n_tasks -= 1
            if _n_tasks == 0:
                _shared.close()


@contextmanager
def _limited_by_a_thread_of_its_own() -> Iterator[None]:
    """OpenBLAS's one limit obeys only the thread that set it, which may not be the last to end."""
    with ThreadPoolExecutor(1) as keeper:
        limit = keeper.submit(_controller().limit, limits=1, user_api="blas").result()
        try:
            yield
        finally:
            keeper.submit(limit.restore_original_limits).result()
