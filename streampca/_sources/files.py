"""Find the files that a path, a pattern or a list means, here or in a bucket."""

import fnmatch
import glob
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from zarr.abc.store import Store

from streampca._errors import FormatError, PathNotFoundError, PlanError, StreamPCAError
from streampca._locations.bucket import SCHEMES, Bucket
from streampca._locations.locate import StorageOptions, is_url
from streampca._locations.location import Folder, Input, Stamp, file_stamp
from streampca._locations.secrets import cause_of, without_secrets
from streampca._matrix.source import Box, Source

_PATTERN = re.compile(r"[*?[]")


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
    text = os.fspath(source)
    if is_url(text):
        found = _expand_url(text, options) if _in_bucket(text) and _PATTERN.search(text) else [text]
    else:
        path = Path(text.removeprefix("file://")).expanduser()
        if not path.exists() and not _PATTERN.search(text):
            raise PathNotFoundError(f"{path} does not exist. Check the path.")
        matches = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        found = [Folder(match).name for match in sorted(map(str, matches), key=_natural)]
    if not found:
        raise PathNotFoundError(f"No file matches {without_secrets(text)}. Check the pattern.")
    return found


def _natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _in_bucket(url: str) -> bool:
    return url.partition(":")[0] in SCHEMES


def _expand_url(pattern: str, options: StorageOptions) -> list[str]:
    folder = _PATTERN.split(pattern)[0].rpartition("/")[0]
    urls = (f"{folder}/{name}" for name in Bucket(folder, options).entries())
    return sorted(fnmatch.filter(urls, pattern), key=_natural)


class File:
    """A file that any worker can open."""

    def __init__(self, path: str, options: StorageOptions) -> None:
        self.name = without_secrets(path, options) if is_url(path) else path
        self._bucket: Bucket | None = None
        if not is_url(path):
            self.stamp: Stamp = file_stamp(Path(path).stat())
            return
        if not _in_bucket(path):
            raise FormatError(f"Only zarr can be read from {self.name}. Download the file first.")
        folder, _, self._key = path.rpartition("/")
        self._bucket = Bucket(folder, options)
        stamp = self._bucket.stamp(self._key)
        if stamp is None:
            raise PathNotFoundError(f"Nothing is at {self.name}. Check the address.")
        self.stamp = stamp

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
            buffer[:count] = self._bucket.get_range(
                self._key, self._position, self._position + count
            )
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
        cause = cause_of(error)
        raise FormatError(
            f"Cannot read {name}: {cause}. It may be truncated, damaged or of another format; "
            "check it against the original."
        ) from None


class FileSource(Source):
    """An array in a file. Subclasses read; this names the file if they fail."""

    def __init__(self, file: File, shape: Any, dtype: Any, unit: Any = None) -> None:
        super().__init__(shape, dtype, unit)
        self.file, self.inputs = file, (file.input,)

    def read(self, box: Box) -> Any:
        with reading(self.file.name):
            return self.read_file(box)

    def read_file(self, box: Box) -> Any:
        raise NotImplementedError
