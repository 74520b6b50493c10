"""Wait for many requests at once."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from streampca._locations.retrying import MOST_IN_FLIGHT, stop_retrying

Item = TypeVar("Item")
Result = TypeVar("Result")


def request_pool() -> ThreadPoolExecutor:
    """Return this process's threads for single requests. What they run must not wait for them."""
    return _pool_of(os.getpid())  # A forked process has none of its parent's threads.


@cache
def _pool_of(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_IN_FLIGHT, "streampca-request")


def side_by_side(
    function: Callable[[Item], Result], items: Iterable[Item], at_once: int | None = None
) -> Iterator[Result]:
    """Like `map`, on threads of its own. So calls may be nested."""
    items, at_once = list(items), at_once or MOST_IN_FLIGHT
    if min(len(items), at_once) <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(at_once, "streampca-open")
    try:
        yield from pool.map(function, items)
    except KeyboardInterrupt:
        stop_retrying()
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
