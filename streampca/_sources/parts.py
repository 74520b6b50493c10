"""The parts of a distant file that have been fetched, as a file that any library can parse."""

from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from fsspec.spec import AbstractBufferedFile

from streampca._errors import MissingDataError
from streampca._fetch.prefetch import Prefetch
from streampca._fetch.ranges import Fetch, Range, fetch_now

Span = tuple[int, int]
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16 << 10, 1 << 20


class Parts:
    """It is the file system of fsspec's file, which asks it for spans."""

    def __init__(self, whole: Range, fetch: Fetch = fetch_now) -> None:
        self._whole, self._fetch = whole, fetch
        self._held: list[tuple[int, memoryview]] = []  # In order, and none within another.
        self._block = _SMALLEST_BLOCK
        self.asked: list[Span] = []
        self.missed: list[Span] | None = None  # While it is a list, no read waits for the network.
        self.gives_views = False  # Whether reads may return memory views, and not copies.
        self.error: Exception | None = None  # Libraries in C hide what their reader has raised.

    def opened(self) -> Any:
        opened = AbstractBufferedFile(self, "", "rb", cache_type="none", size=self._whole.size)
        opened.details = {"size": self._whole.size, "id": id(opened)}  # It is hashed by these.
        return opened

    def take(self, ranges: Iterable[Range], fetch: Fetch) -> None:
        for each in ranges:
            self._hold(each.start, present(fetch(each), each))

    def fetch_all(self, spans: Iterable[Span]) -> None:
        """Fetch what is lacking of some spans, side by side."""
        lacking = [gap for span in merged(spans) for gap in self._gaps(*span)]
        ranges = [self._whole.span(*gap) for gap in lacking]
        if len(ranges) == 1:
            return self.take(ranges, fetch_now)
        with Prefetch(ranges) as fetch:
            return self.take(ranges, fetch)

    def widened(self, spans: Iterable[Span]) -> list[Span]:
        """What a header needs next often lies close by. Each call looks further ahead."""
        block, self._block = self._block, min(2 * self._block, _LARGEST_BLOCK)
        block = max(min(block, self._whole.size // 32), _SMALLEST_BLOCK)
        return [(start, max(stop, start + block)) for start, stop in spans]

    def cat_file(self, path: str, start: int, end: int) -> bytes | memoryview:
        self.asked.append((start, stop := min(end, self._whole.size)))
        if gaps := list(self._gaps(start, stop)):
            if self.missed is not None:
                self.missed += gaps
            else:
                self._fetch_now(gaps)
        return self.held(start, stop)

    def held(self, start: int, stop: int) -> bytes | memoryview:
        """Return a span, with zeros for whatever has not been fetched."""
        found = None
        for first, data in self._around(start, stop):
            if first <= start and stop <= first + len(data):
                view = data[start - first : stop - first]
                return view if self.gives_views else bytes(view)
            found = found or bytearray(stop - start)
            low, high = max(first, start), min(first + len(data), stop)
            found[low - start : high - start] = data[low - first : high - first]
        return bytes(found or max(stop - start, 0))

    def _fetch_now(self, gaps: list[Span]) -> None:
        try:
            lacking = [gap for span in merged(self.widened(gaps)) for gap in self._gaps(*span)]
            self.take([self._whole.span(*gap) for gap in lacking], self._fetch)
        except Exception as error:
            self.error = error
            raise

    def _hold(self, start: int, data: memoryview) -> None:
        stop = start + len(data)
        if any(self._gaps(start, stop)):
            for each in [x for x in self._around(start, stop) if start <= x[0] <= stop - len(x[1])]:
                del self._held[bisect_right(self._held, each[0], key=itemgetter(0)) - 1]
            insort(self._held, (start, data), key=itemgetter(0))

    def _around(self, start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
        first = max(bisect_right(self._held, start, key=itemgetter(0)) - 1, 0)
        last = bisect_right(self._held, stop - 1, key=itemgetter(0))
        return (x for x in self._held[first:last] if x[0] + len(x[1]) > start)

    def _gaps(self, start: int, stop: int) -> Iterator[Span]:
        start, stop = max(start, 0), min(stop, self._whole.size)
        for first, data in self._around(start, stop):
            if start < first:
                yield start, first
            start = max(start, first + len(data))
        if start < stop:
            yield start, stop


def merged(spans: Iterable[Span], gap: int = 0) -> list[Span]:
    """Return spans in order, with those that lie within `gap` of each other as one."""
    found: list[Span] = []
    for start, stop in sorted(spans):
        if found and start <= found[-1][1] + gap:
            found[-1] = found[-1][0], max(found[-1][1], stop)
        elif start < stop:
            found.append((start, stop))
    return found


def present(data: memoryview | None, wanted: Range) -> memoryview:
    if data is None:
        raise MissingDataError(
            f"{wanted.name} was there when it was opened, and cannot be found now. Restore it, "
            "and check that every worker can reach it."
        )
    return data
