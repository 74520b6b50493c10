"""Have the system read local files ahead of a task, into its own page cache."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from streampca._fetch.prefetch import AHEAD_BYTES
from streampca._fetch.ranges import Range, joined
from streampca._locations.location import Folder
from streampca._locations.threads import request_pool

Read = TypeVar("Read")
_STEP = 1 << 20  # Linux follows advice only so far.
_BATCH_BYTES, _BATCH_FILES = 8 << 20, 8  # For one thread. On Lustre and NFS, opening waits too.
_WARM_AFTER = 2  # Seconds with no read from a disk.
_blocks_read, _last_cold = -1, float("-inf")


def reading_ahead(
    reads: Sequence[Read], ranges_of: Callable[[Read], Iterable[Range]]
) -> Iterator[Read]:
    """Yield the reads. Files that are in memory already cost nothing."""
    advised: deque[int] = deque()  # The sizes of this read and the next ones.
    for number, read in enumerate(reads):
        is_cold = _is_cold()
        while is_cold and sum(advised) < AHEAD_BYTES and number + len(advised) < len(reads):
            advised.append(_advise(ranges_of(reads[number + len(advised)])))
            is_cold = advised[-1] > 0
        yield read
        if advised:
            advised.popleft()


def _is_cold() -> bool:
    global _blocks_read, _last_cold
    if sys.platform != "linux":
        return False
    import resource

    count, now = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.monotonic()
    if 0 <= _blocks_read < count:
        _last_cold = now
    _blocks_read = count
    return now - _last_cold < _WARM_AFTER


def _advise(ranges: Iterable[Range]) -> int:
    """Return how many bytes were asked for."""
    batch: list[Range] = []
    total = 0
    for span, _ in joined(each for each in ranges if isinstance(each.location, Folder)):
        batch.append(span)
        total += span.size
        if len(batch) == _BATCH_FILES or sum(each.size for each in batch) >= _BATCH_BYTES:
            request_pool().submit(_will_need, batch)
            batch = []
        if total >= AHEAD_BYTES:
            break
    if batch:
        request_pool().submit(_will_need, batch)
    return total


def _will_need(spans: list[Range]) -> None:
    for span in spans:
        with suppress(OSError), open(span.name, "rb", buffering=0) as file:  # noqa: PTH123
            for start in range(span.start, span.stop, _STEP):
                size = min(_STEP, span.stop - start)
                os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_WILLNEED)
