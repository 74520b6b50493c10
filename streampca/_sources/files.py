"""Find the files that a path, a pattern or a list means, here or in a bucket."""

import errno
import fnmatch
import glob
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from zarr.abc.store import Store

from streampca._errors import FormatError, PathNotFoundError, PlanError, StreamPCAError
from streampca._locations.bucket import SCHEMES, Bucket
from streampca._locations.hdf5_locks import flock_error, refuses_flock
from streampca._locations.locate import StorageOptions, is_url
from streampca._locations.location import (
    Folder,
    Input,
    Stamp,
    expanded,
    file_stamp,
    is_desktop_file,
)
from streampca._locations.secrets import cause_of, refuse_credentials, without_secrets
from streampca._matrix.changes import Pin
from streampca._matrix.source import Box, Source
from streampca._matrix.unwritten import Holes

_PATTERN = re.compile(r"[*?[]")
TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
_SIGNATURES = {  # A file's first bytes, the suffixes that go with them, and what to say otherwise.
    b"PK\x03\x04": ((".zip", ".npz"), "It is a zip archive. Unzip it, and open what is inside."),
    b"\x1f\x8b": ((".gz",), "It is compressed with gzip. Decompress it first."),
    b"\x0e\x03\x13\x01": ((), "It is HDF4. Convert it, as with h4toh5 or gdal_translate."),
    b"GRIB": ((".grib", ".grib2", ".grb", ".grb2"), "It is GRIB. Give it the suffix .grib."),
    b"<": ((), "It is a web page, such as a failed download leaves. Download it again."),
}


def expand(source: Any, options: StorageOptions) -> list[Any]:
    """Return absolute paths, URLs or stores. The matches of a pattern are in natural order."""
    if isinstance(source, list | tuple) and source:
        return [path for item in source for path in expand(item, options)]
    if isinstance(source, Store):
        return [source]
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise PlanError(
            "The input must be a path, a pattern, a URL, a list of these, or a zarr store."
        )
    refuse_credentials(text := os.fspath(source))
    if is_url(text):
        found = _expand_url(text, options) if _in_bucket(text) and _PATTERN.search(text) else [text]
    else:
        path = expanded(text.removeprefix("file://"))
        if not os.path.exists(path) and not _PATTERN.search(text):  # noqa: PTH110
            raise PathNotFoundError(f"{path} does not exist. Check the path.")
        is_there = os.path.exists(path)  # noqa: PTH110
        matches = [path] if is_there else glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches = [x for x in map(str, matches) if is_there or not is_desktop_file(Path(x).name)]
        found = [_absolute(match) for match in sorted(matches, key=natural_key)]
    if not found:
        raise PathNotFoundError(f"No file matches {without_secrets(text)}. Check the pattern.")
    return found


def _absolute(path: str) -> str:
    """A link to a file keeps its own name: in a cache of blobs, only that tells the format."""
    resolved = Folder(path)
    return (
        str(Folder(Path(path).parent).path / Path(path).name)
        if resolved.path.is_file()
        else resolved.name
    )


def natural_key(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _in_bucket(url: str) -> bool:
    return url.partition(":")[0] in SCHEMES


def _expand_url(pattern: str, options: StorageOptions) -> list[str]:
    folder = _PATTERN.split(pattern)[0].rpartition("/")[0]
    bucket, found = Bucket(folder, options), [""]
    for part in pattern[len(folder) + 1 :].strip("/").split("/"):
        found = [
            f"{above}/{name}".lstrip("/")
            for above in found
            for name in fnmatch.filter(_entries(bucket, above), part)
        ]
    return sorted((f"{folder}/{path}" for path in dict.fromkeys(found)), key=natural_key)


def _entries(bucket: Bucket, folder: str) -> list[str]:
    names = bucket.entries(folder)
    for log in TABLE_LOGS.keys() & set(names):
        raise versioned_table(f"{bucket.name}/{folder}".rstrip("/"), TABLE_LOGS[log])
    return names


def versioned_table(folder: str, kind: str) -> FormatError:
    return FormatError(
        f"{folder} is {kind} table, whose folder also holds deleted and replaced rows. Read it "
        "with its own library and pass that, or export it to plain Parquet."
    )


class File:
    """A file that any worker can open."""

    def __init__(self, path: str, options: StorageOptions) -> None:
        self.name = without_secrets(path, options) if is_url(path) else path
        self._bucket: Bucket | None = None
        if is_url(path):
            if not _in_bucket(path):
                raise FormatError(
                    f"Only zarr can be read from {self.name}. Download the file first."
                )
            folder, _, self._key = path.rpartition("/")
            self._bucket = Bucket(folder, options)
        self.pin = Pin(self.input.name, self._find_stamp)
        if self.pin.version is None:
            raise PathNotFoundError(f"Nothing is at {self.name}. Check the address.")
        self.stamp: Stamp = self.pin.version

    def _find_stamp(self) -> Stamp | None:
        if self._bucket is not None:
            return self._bucket.stamp(self._key)
        with suppress(FileNotFoundError):
            return file_stamp(Path(self.name).stat())
        return None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Name the file in any failure, and refuse values that come from another version of it."""
        with reading(self.name):
            try:
                yield
            finally:
                self.pin.check()

    @property
    def is_local(self) -> bool:
        return self._bucket is None

    @property
    def input(self) -> Input:
        return Input(Folder(self.name)) if self._bucket is None else Input(self._bucket, self._key)

    def local_path(self, kind: str) -> str:
        if not self.is_local:
            raise FormatError(
                f"{self.name}: {kind} is read from local files only. Download it first."
            )
        return self.name

    def handle(self) -> str | BinaryIO:
        """Return what a format's library can open: a path, or a file-like object."""
        if self._bucket is None:
            return self.name
        return _RemoteFile(self._bucket, self._key, self.stamp.size or 0)  # type: ignore[return-value]

    def head(self, size: int) -> bytes:
        handle = self.handle()
        with Path(handle).open("rb") if isinstance(handle, str) else handle as opened:
            return opened.read(size)


class _RemoteFile(io.RawIOBase):
    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._size, self._position = bucket, key, size, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _RemoteFile, (self._bucket, self._key, self._size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._position), 0)
        if count:
            buffer[:count] = self._bucket.fetch(
                self._key, self._position, self._position + count
            ).data
        self._position += count
        return count


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Name the file in whatever its library raises."""
    try:
        yield
    except (StreamPCAError, MemoryError):
        raise
    except Exception as error:  # Each library has its own kinds.
        raise FormatError(
            f"Cannot read {name}: {cause_of(error)}. {_advice(name, error)}"
        ) from None


def _advice(name: str, error: Exception) -> str:
    head = b""
    with suppress(OSError), Path(name).open("rb") as file:
        head = file.read(4)
    for signature, (suffixes, advice) in _SIGNATURES.items():
        if head.startswith(signature) and not name.lower().endswith(suffixes):
            return advice
    if (
        isinstance(error, BlockingIOError)
        or "unable to lock" in str(error).lower()
        or isinstance(flock_error(Path(name)), BlockingIOError)  # netCDF's error is nameless.
    ):
        return "Another program has it open for writing. Close it there, or wait."
    if head.startswith(b"\x89HDF") and refuses_flock(Path(name)):
        return "Its file system has no locks. Set HDF5_USE_FILE_LOCKING=FALSE before Python starts."
    if getattr(error, "errno", None) == errno.EMFILE:
        return "Raise the limit on open files, as with ulimit -n."
    if isinstance(error, PermissionError):
        return "Check its permissions."
    if isinstance(error, TypeError | AttributeError | NameError | AssertionError):
        return (
            f"The file may be sound: the reader met something unexpected ({type(error).__name__})."
        )
    return "It may be truncated, damaged or of another format; check it against the original."


class FileSource(Source):
    """An array in a file. Subclasses read; this names the file if they fail."""

    def __init__(self, file: File, shape: Any, dtype: Any, unit: Any = None) -> None:
        super().__init__(shape, dtype, unit)
        self.file, self.inputs = file, (file.input,)

    def check(self, subject: str, absent_chunks: str) -> Holes | None:
        """Refuse what cannot be vouched for. Return the chunks that are to be taken as missing."""
        return None

    def read(self, box: Box) -> Any:
        with self.file.reading():
            return self.read_file(box)

    def read_file(self, box: Box) -> Any:
        raise NotImplementedError
