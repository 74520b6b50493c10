"""The bytes of a file as they are once decompressed and in UTF-8, for reading in any order."""

import bz2
import codecs
import errno
import gzip
import lzma
import mmap
import shutil
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from streampca._errors import FormatError, StorageError
from streampca._fetch.prefetch import Prefetch
from streampca._fetch.ranges import Fetch, Range, pieces
from streampca._sources.files import File
from streampca._sources.parts import present

_MOST_COPIES, _MOST_BYTES = 128, 8 << 30  # Past either, the copies that have idled longest go.


def _unzipped(path: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [x for x in archive.namelist() if not x.startswith("__MACOSX") and x[-1] != "/"]
        if len(names) != 1:
            raise FormatError(f"A zipped table must be one file, not {len(names)}. Unzip them.")
        return archive.open(names[0])


COMPRESSIONS: dict[str, Callable[[str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, "zstd"),
    ".zip": _unzipped,
}


class _Copy:
    """It has no name, so no one else can read it, and it goes with its process."""

    def __init__(self) -> None:
        self.lock, self.size = threading.Lock(), 0
        self.file: IO[bytes] | None = None


_copies: dict[Any, _Copy] = {}
_lock = threading.Lock()


def _release(key: Any) -> None:
    _copies.pop(key, None)


class Contents:
    """A stream can only be read from its start, so each process unpacks one to a scratch file."""

    def __init__(self, file: File, encoding: str = "utf-8") -> None:
        self._file, self._encoding = file, codecs.lookup(encoding).name.removesuffix("-sig")
        name = file.name.lower()
        self._unpack = next((x for end, x in COMPRESSIONS.items() if name.endswith(end)), None)
        self.is_as_stored = self._unpack is None and self._encoding == "utf-8"
        self._key = (file.name, file.stamp, self._encoding)
        weakref.finalize(self, _release, self._key)

    @property
    def size(self) -> int:
        return self._file.size if self.is_as_stored else self._copy().size

    def requests(self, start: int, stop: int) -> list[Range]:
        is_asked = self.is_as_stored and start < stop
        return list(pieces(self._file.range(start, stop))) if is_asked else []

    def read(self, start: int, stop: int, fetch: Fetch | None = None) -> bytes:
        if not self.is_as_stored:
            copy = self._copy()
            assert copy.file is not None
            with copy.lock:
                copy.file.seek(start)
                return copy.file.read(stop - start)
        ranges = self.requests(start, min(stop, self._file.size))
        if fetch is not None:
            return b"".join(present(fetch(each), each) for each in ranges)
        if not self._file.is_local:
            with Prefetch(ranges) as ahead:
                return self.read(start, stop, ahead)
        with Path(self._file.name).open("rb") as opened:
            opened.seek(start)
            return opened.read(stop - start)

    def mapped(self) -> Any:
        """Return all of it as a file for Arrow. Pages count as memory only while that lives."""
        if self.is_as_stored and self._file.is_local:
            return pa.memory_map(self._file.name)
        file = self._copy().file
        assert file is not None
        return pa.BufferReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _copy(self) -> _Copy:
        with _lock:
            copy = _copies[self._key] = _copies.pop(self._key, _Copy())
            held = dict(_copies)
            while len(held) > _MOST_COPIES or (
                len(held) > threading.active_count()
                and sum(x.size for x in held.values()) > _MOST_BYTES
            ):
                held.pop(oldest := next(iter(held)))
                _copies.pop(oldest, None)
        with copy.lock:
            if copy.file is None:
                copy.file = self._unpacked()
                copy.size = copy.file.tell()
                weakref.finalize(copy, copy.file.close)
        return copy

    def _unpacked(self) -> IO[bytes]:
        target = tempfile.TemporaryFile(prefix="streampca-")  # noqa: SIM115
        try:
            with (
                self._file.local_copy() as path,
                self._unpack(path) if self._unpack else Path(path).open("rb") as source,
            ):
                if self._encoding == "utf-8":
                    shutil.copyfileobj(source, target, 1 << 20)
                else:
                    parts = iter(lambda: source.read(1 << 20), b"")
                    target.writelines(x.encode() for x in codecs.iterdecode(parts, self._encoding))
            target.flush()
        except BaseException as error:
            target.close()
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise StorageError(
                    f"{tempfile.gettempdir()} has no room to unpack {self._file.name}. Set TMPDIR "
                    "to a larger disk."
                ) from None
            raise
        return target
