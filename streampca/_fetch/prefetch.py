"""Keep a task's next requests in flight while it decodes and multiplies."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

import numpy as np
import psutil
from numpy.typing import NDArray

from streampca._fetch.disk_cache import DiskCache
from streampca._fetch.ranges import Range, fetch_now, joined, pieces
from streampca._locations.retrying import Requests
from streampca._locations.threads import request_pool

AHEAD_BYTES = 128 << 20  # Feeds one core through waits of up to about 150 ms.
_MOST_AHEAD = 512  # Requests. More would only stand in the way of other tasks' first ones.


@dataclass(eq=False)
class _Span:
    """Ranges that are fetched together."""

    whole: Range
    ranges: list[Range]
    parts: list["Future[memoryview | None]"]
    buffer: memoryview | None  # Where the parts go, if there are several.
    n_waiting: int = 0  # Places in the queue that need it.

    def bytes_of(self, wanted: Range) -> memoryview | None:
        found = [part.result() for part in self.parts]
        if any(part is None for part in found):
            return None
        data = found[0] if self.buffer is None else self.buffer
        if wanted.is_whole or data is None:
            return data
        return data[wanted.start - self.whole.start : wanted.stop - self.whole.start]


class Prefetch:
    """A `Fetch` that has been told what will be asked of it, and in which order.

    It holds at most `budget` bytes, and one span more. Any other range is fetched when it is
    asked for, so a wrong forecast costs only time.
    """

    def __init__(
        self, ranges: Iterable[Range], budget: float = AHEAD_BYTES, cache: DiskCache | None = None
    ) -> None:
        self._coming, self._budget, self._cache = joined(ranges), budget, cache
        self._queue: deque[tuple[Range, _Span]] = deque()
        self._requests = Requests()
        self._spans: dict[Range, _Span] = {}
        self._n_bytes = self._n_requests = self._n_bytes_in_all = 0

    def __enter__(self) -> Self:
        self._top_up()
        return self

    def __exit__(self, *_: object) -> None:
        while self._queue:
            self._release(self._queue.popleft()[1])
        # Each request thread has its own heap, whose free memory no later pass could use.
        if self._n_bytes_in_all > 2 * AHEAD_BYTES and hasattr(psutil, "heap_trim"):
            psutil.heap_trim()

    def __call__(self, wanted: Range, spare: NDArray[np.uint8] | None = None) -> memoryview | None:
        if not self._queue:
            self._top_up()
        if wanted not in self._spans:
            return self._fetch(wanted, [wanted]) if self._cache else fetch_now(wanted, spare)
        span = self._spans[wanted]
        data = span.bytes_of(wanted)
        if any(queued == wanted for queued, _ in self._queue):
            while True:  # Those before it were passed over.
                queued, owner = self._queue.popleft()
                self._release(owner)
                if queued == wanted:
                    break
        self._top_up()
        return data

    def _top_up(self) -> None:
        while not self._queue or (self._n_bytes < self._budget and self._n_requests < _MOST_AHEAD):
            whole, ranges = next(self._coming, (None, []))
            if whole is None:
                return
            if not all(each in self._spans for each in ranges):
                self._spans |= dict.fromkeys(ranges, self._started(whole, ranges))
            for each in ranges:
                self._spans[each].n_waiting += 1
                self._queue.append((each, self._spans[each]))

    def _started(self, whole: Range, ranges: list[Range]) -> _Span:
        requests, submit = pieces(whole), request_pool().submit
        self._n_bytes += whole.size
        self._n_bytes_in_all += whole.size
        self._n_requests += len(requests)
        if len(requests) == 1:
            return _Span(whole, ranges, [submit(self._fetch, whole, ranges)], None)
        buffer = np.empty(whole.size, np.uint8)
        places = (buffer[x.start - whole.start : x.stop - whole.start] for x in requests)
        parts = [submit(self._fetch_into, *each) for each in zip(requests, places)]
        return _Span(whole, ranges, parts, buffer.data)

    def _release(self, span: _Span) -> None:
        span.n_waiting -= 1
        if span.n_waiting == 0:
            self._n_bytes -= span.whole.size
            self._n_requests -= len(span.parts)
            for part in span.parts:
                part.cancel()
            for each in span.ranges:
                if self._spans.get(each) is span:
                    del self._spans[each]

    def _fetch(self, whole: Range, ranges: list[Range]) -> memoryview | None:
        if self._cache and (data := self._cache.get(whole, ranges)) is not None:
            return data
        with self._requests.making_one():
            data = fetch_now(whole)
        if self._cache and data is not None:
            self._cache.put(whole, ranges, data)
        return data

    def _fetch_into(self, piece: Range, place: NDArray[np.uint8]) -> memoryview | None:
        if (data := self._fetch(piece, [piece])) is None:
            return None
        place[:] = np.frombuffer(data, np.uint8)
        return place.data
