"""One file, here or far away, held to the version that was opened."""

import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from streampca._errors import PathNotFoundError
from streampca._fetch.prefetch import Prefetch
from streampca._fetch.ranges import WIDEST_GAP, Fetch, Range, pieces
from streampca._locations.locate import is_url
from streampca._locations.location import Input, Stamp
from streampca._locations.places import Places
from streampca._locations.secrets import without_secrets
from streampca._matrix.changes import Pin
from streampca._matrix.source import Box, Source
from streampca._sources.failures import reading
from streampca._sources.parts import Parts, Span, merged, present

Parsed = TypeVar("Parsed")
_MOST_ROUNDS = 24  # Of parsing a header anew. After that, its library waits for each span.
_LONGEST_GUESS = 4 << 20
_parsing = threading.Lock()  # Threads that took turns at every call would only slow each other.


class File:
    """Any worker can read it. While it is being opened, it keeps what it has fetched."""

    def __init__(self, path: str, places: Places | None = None, n_in_series: int = 1) -> None:
        self.path, self.is_local, self.n_in_series = path, not is_url(path), n_in_series
        self.places: Places | None = places or Places(None)
        self.name = path if self.is_local else without_secrets(path, self.places.options)
        self.location, self.key = self.places.of(path)
        self._pin = Pin(self.location.name, self._find_stamp) if self.is_local else None
        stamp = self._pin.version if self._pin else self.places.stamp(path)
        if stamp is None:
            raise PathNotFoundError(f"Nothing is at {self.name}. Check the address.")
        self.stamp: Stamp = stamp
        self.size = stamp.size or 0
        self.header: list[Span] = []  # What its opening has read, if it is distant.
        self._parts = None if self.is_local else Parts(self.range(0, self.size))

    @property
    def input(self) -> Input:
        is_pinned = not self.is_local and self.stamp.version
        return Input(self.location, self.key, self.stamp if is_pinned else None)

    def range(self, start: int, stop: int) -> Range:
        stamp = self._pin.version if self._pin else self.stamp  # streampca may add to an h5ad.
        return Range(
            self.location, self.key, start, stop, stamp.fingerprint if stamp.version else 0
        )

    def expect_header_of(self, other: "File") -> None:
        """Files of a series are laid out alike, so one round trip may bring all of the header."""
        if self._parts and sum(stop - start for start, stop in other.header) <= _LONGEST_GUESS:
            shift = self.size - other.size  # For what lies behind the values.
            self._parts.fetch_all(
                (start + shift, stop + shift) if start > other.size / 2 else (start, stop)
                for start, stop in other.header
            )

    def neighbour(self, path: str) -> "File | None":
        """Return a file that belongs with this one, if it is there. Call it while opening."""
        assert self.places is not None
        is_there = Path(path).is_file() if self.is_local else self.places.stamp(path)
        return File(path, self.places) if is_there else None

    def end_opening(self) -> None:
        if self._parts:
            self.header = merged(self._parts.asked, WIDEST_GAP)
        self._parts = self.places = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Name the file in any failure, and refuse values that come from another version of it."""
        with reading(self.name, self.head):
            try:
                yield
            finally:
                if self._pin:
                    self._pin.check()

    @contextmanager
    def handle(
        self, ranges: Iterable[Range] = (), fetch: Fetch | None = None, views: bool = False
    ) -> Iterator[Any]:
        """Yield what a library can open: a path, or a file object that holds these ranges.

        With `views`, its reads return memory views.
        """
        ranges = list(ranges)
        if self.is_local and not (fetch and isinstance(fetch, Prefetch)):
            yield self.name
            return
        whole = self.range(0, self.size)
        parts = Parts(whole, fetch) if fetch else self._parts or Parts(whole)
        if fetch:
            parts.take(ranges, fetch)
        else:
            parts.fetch_all((each.start, each.stop) for each in ranges)
        parts.gives_views = views
        try:
            with parts.opened() as opened:
                yield opened
        finally:
            parts.gives_views, error, parts.error = False, parts.error, None
            if error:
                raise error

    def parsed(
        self, parse: Callable[[Any], Parsed], next_spans: Callable[[Parts], Iterable[Span]]
    ) -> Parsed:
        """Call `parse` on a handle until it has met nothing that was yet to be fetched.

        HDF5 has one lock for all files, so no other could be opened while it waited.
        """
        if self.is_local:
            return parse(self.name)
        parts = self._parts or Parts(self.range(0, self.size))
        for _ in range(_MOST_ROUNDS):
            missed: list[Span] = []
            n_asked, parts.missed = len(parts.asked), missed
            try:
                with _parsing, parts.opened() as opened:
                    found = parse(opened)
                if not missed:
                    return found
            except Exception:
                if not missed:
                    raise
            finally:
                parts.missed = None
            parts.fetch_all([*parts.widened(missed), *next_spans(parts)])
            del parts.asked[n_asked:]
        with self.handle() as opened:
            return parse(opened)

    @contextmanager
    def local_copy(self) -> Iterator[str]:
        """Yield a path, for a library that reads all of a file and takes nothing else."""
        if self.is_local:
            yield self.name
            return
        ranges = pieces(self.range(0, self.size)) if self.size else []
        with tempfile.TemporaryDirectory(prefix="streampca-") as folder:
            path = Path(folder, "copy" + "".join(PurePosixPath(self.name).suffixes[-2:]))
            with path.open("wb") as copy, Prefetch(ranges, 32 << 20) as fetch:
                for each in ranges:
                    copy.write(present(fetch(each), each))
            yield str(path)

    def head(self, size: int) -> bytes:
        with self.handle() as handle, open_bytes(handle) as opened:
            return bytes(opened.read(size))

    def _find_stamp(self) -> Stamp | None:
        return self.location.stamp("")


def open_bytes(handle: Any) -> Any:
    return Path(handle).open("rb") if isinstance(handle, str) else handle


class FileSource(Source):
    """An array in a file. Subclasses decode; this names the file if they fail."""

    def __init__(self, file: File, shape: Any, dtype: Any, unit: Any = None) -> None:
        super().__init__(shape, dtype, unit)
        self.file, self.location, self.inputs = file, file.location, (file.input,)

    def decode(self, box: Box, fetch: Fetch) -> Any:
        with self.file.reading():
            return self.decode_file(box, fetch)

    def decode_file(self, box: Box, fetch: Fetch) -> Any:
        raise NotImplementedError
