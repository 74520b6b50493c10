"""A span of a stored object, and how to fetch it so that no other version can be taken for it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streampca._errors import FormatError
from streampca._locations.location import Folder, Location

LONGEST_REQUEST = 16 << 20  # One request moves under 100 MB/s, so a longer span is cut.
_PIECE = 8 << 20
_LONGEST_JOINED = 4 << 20
WIDEST_GAP = 16 << 10  # Between ranges that are fetched as one.


class Range(NamedTuple):
    location: Location
    key: str
    start: int
    stop: int
    fingerprint: int = 0  # Of the version that was opened; 0 if that is not known.
    is_whole: bool = False  # Whether it is all of the object, so that `stop` may be a guess.

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def name(self) -> str:
        return f"{self.location.name}/{self.key}".rstrip("/")

    def span(self, start: int, stop: int) -> "Range":
        return Range(self.location, self.key, start, stop, self.fingerprint)


class Fetch(Protocol):
    def __call__(self, wanted: Range, spare: NDArray[np.uint8] | None = None) -> memoryview | None:
        """Return the bytes, or None if the object is absent. They may be read into `spare`."""


def fetch_now(wanted: Range, spare: NDArray[np.uint8] | None = None) -> memoryview | None:
    def allocate(size: int) -> NDArray[np.uint8]:
        return np.empty(size, np.uint8) if spare is None or len(spare) < size else spare[:size]

    location, key, stop = wanted.location, wanted.key, None if wanted.is_whole else wanted.stop
    if isinstance(location, Folder):
        found = location.fetch(key, wanted.start, stop, allocate)
    else:
        found = location.fetch(key, wanted.start, stop)
    if found is None:
        return None
    if wanted.fingerprint and found.stamp.fingerprint != wanted.fingerprint:
        raise changed(wanted.name)
    if not wanted.is_whole and len(found.data) != wanted.size:
        raise cut_short(wanted.name)
    return found.data


def joined(ranges: Iterable[Range]) -> Iterator[tuple[Range, list[Range]]]:
    """Yield spans that cover runs of neighbouring ranges, each with the ranges in it."""
    run: list[Range] = []
    start = stop = 0
    for each in ranges:
        if run and not (
            each[:2] == run[0][:2]
            and not (each.is_whole or run[0].is_whole)
            and start <= each.start <= stop + WIDEST_GAP
            and each.stop - start <= _LONGEST_JOINED
        ):
            yield run[0]._replace(stop=stop), run
            run = []
        start, stop = (start, max(stop, each.stop)) if run else (each.start, each.stop)
        run.append(each)
    if run:
        yield run[0]._replace(stop=stop), run


def pieces(span: Range) -> list[Range]:
    """Return the requests for one span."""
    if span.is_whole or span.size <= LONGEST_REQUEST:
        return [span]
    starts = range(span.start, span.stop, _PIECE)
    return [span.span(start, min(start + _PIECE, span.stop)) for start in starts]


def changed(name: str) -> FormatError:
    return FormatError(
        f"{name} has changed since it was opened, so a result could mix old values with new ones. "
        "Wait until nothing writes to it, then open it again and repeat the job."
    )


def cut_short(name: str) -> FormatError:
    return FormatError(f"{name} is truncated: it is shorter than its header says. Copy it again.")
