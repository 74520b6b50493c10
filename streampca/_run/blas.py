"""One BLAS thread for each task. Dask's threaded scheduler would leave them to fight."""

import threading
from collections.abc import Iterator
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
            _shared.enter_context(_controller().limit(limits=1, user_api="blas"))
            _shared.enter_context(recycling())
        _n_tasks += 1
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        with _lock:
            _n_tasks -= 1
            if _n_tasks == 0:
                _shared.close()
