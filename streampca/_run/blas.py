"""One BLAS thread for each task. Dask's threaded scheduler would leave them to fight."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from streampca._math.buffers import recycling

_lock = threading.Lock()
_limit = ExitStack()
_users = 0
_controller = cache(ThreadpoolController)


@contextmanager
def kernel_conditions() -> Iterator[None]:
    """Limit BLAS and reuse memory until the last user leaves; meet NaN without warnings."""
    global _users
    with _lock:
        if _users == 0:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
            _limit.enter_context(recycling())
        _users += 1
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _limit.close()
