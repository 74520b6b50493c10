"""A place that holds keys and bytes: a folder here, or a prefix of a remote store."""

import io
import os
import re
import shutil
import tempfile
import uuid
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, NamedTuple, Self

from zarr.abc.store import Store
from zarr.storage import LocalStore

from streampca._errors import StorageError, StreamPCAError
from streampca._locations.permissions import copy_permissions, make_writable
from streampca._locations.secrets import cause_of, without_secrets

TEMPORARY = ".partial"  # Ends the name of whatever is still being written, by us or by zarr.
_DESKTOP_FILE = re.compile(
    r"\.DS_Store|\._.*|__MACOSX|\.AppleDouble|\.localized|\.apdisk|Icon\r"  # macOS
    r"|\.Spotlight-V100|\.fseventsd"
    r"|(eh)?thumbs(_vista)?\.db(:encryptable)?|desktop\.ini|.*:Zone\.Identifier"  # Windows
    r"|\.directory|@eaDir"  # KDE and Synology
    r"|~\$.+|\.~lock\..+#"  # An office program has the file of that name open.
    r"|\.(nfs|fuse_hidden)[0-9a-f]{16,}",  # A file that was removed while it was open.
    re.IGNORECASE,
)


def is_desktop_file(name: str) -> bool:
    """Whether a system leaves a file or folder of this name unasked, and nobody would miss it."""
    return _DESKTOP_FILE.fullmatch(name) is not None


def without_desktop_files(stamps: Mapping[str, "Stamp"]) -> dict[str, "Stamp"]:
    return {key: x for key, x in stamps.items() if not any(map(is_desktop_file, key.split("/")))}


class Stamp(NamedTuple):
    """What a listing says of a key. Some stores say nothing."""

    size: int | None = None
    version: str = ""

    @property
    def fingerprint(self) -> int:
        """Four bytes, never 0. Servers quote a version in one answer and not in another."""
        version = self.version.removeprefix("W/").strip('"')
        return zlib.crc32(f"{self.size} {version}".encode()) or 1


class Fetched(NamedTuple):
    data: memoryview
    stamp: Stamp  # Of the whole object.


class AccessDenied(StorageError):
    """S3 also says this of an absent key, to those who may not list the bucket."""


@contextmanager
def failing_to(
    verb: str,
    name: str,
    advice: str,
    options: Mapping[str, Any] | None = None,
    kind: type[StorageError] = StorageError,
) -> Iterator[None]:
    try:
        yield
    except (StreamPCAError, MemoryError):
        raise
    except Exception as error:  # Each library has its own kinds.
        raise kind(f"Cannot {verb} {name}: {cause_of(error, options)}. {advice}") from None


class Location(ABC):
    """Every failure is a `StorageError` that names the place and holds no credential."""

    name: str
    options: Mapping[str, Any] | None = None
    advice: ClassVar[str] = "Check the address, the credentials and storage_options."
    is_atomic: ClassVar[bool] = True  # Whether a key that exists is sure to be complete.
    is_distant = False  # Whether every request waits for a network.
    latency: float | None = None  # The shortest wait for an answer so far, in seconds.
    identity: str  # Its copies on the workers share it. Two servers may have buckets of one name.

    def __new__(cls, *_: Any, **__: Any) -> Self:
        location = super().__new__(cls)
        location.identity = uuid.uuid4().hex
        return location

    @abstractmethod
    def fetch(self, key: str, start: int = 0, stop: int | None = None) -> Fetched | None:
        """Return a span of an object, or with no `stop` all of it. None if it is absent."""

    @abstractmethod
    def stamp(self, key: str) -> Stamp | None: ...

    @abstractmethod
    def put(self, key: str, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def listing(self, prefix: str = "", splits: Sequence[str] = ()) -> dict[str, Stamp]:
        """Return every key under a folder of this place, relative to it, but no desktop file.

        A long listing may be made in parts side by side, which end at the keys in `splits`.
        """

    @abstractmethod
    def entries(self, prefix: str = "") -> list[str]:
        """Return the names directly in a folder of this place, but no desktop file."""

    @abstractmethod
    def remove(self, keys: Iterable[str]) -> None: ...

    @abstractmethod
    def zarr_store(self, *, read_only: bool) -> Store: ...

    @property
    def suffixes(self) -> list[str]:
        """Return what the place's names end in, in lower case."""
        return [PurePosixPath(self.name).suffix.lower()]

    def get(self, key: str) -> bytes | None:
        found = self.fetch(key)
        return None if found is None else bytes(found.data)

    def folders(self, prefix: str = "") -> list[str]:
        """Return `entries`, without the files where that costs nothing."""
        return self.entries(prefix)

    def note_wait(self, seconds: float) -> None:
        self.latency = min(self.latency or seconds, seconds)

    def put_if(self, key: str, data: bytes, expected: bytes | None) -> bool:
        """Put only if the key holds what is expected. Buckets do it atomically."""
        if is_expected := self.get(key) == expected:
            self.put(key, data)
        return is_expected

    def stamps(self, prefix: str = "") -> dict[str, Stamp] | None:
        """Return a listing that changes when any key is rewritten, or None if there is none."""
        return self.listing(prefix)

    def check_writable(self) -> None:
        probe = f"{uuid.uuid4().hex}{TEMPORARY}"
        self.put(probe, b"0")
        self.remove([probe])

    def failing_to(
        self, verb: str, kind: type[StorageError] = StorageError
    ) -> AbstractContextManager[None]:
        return failing_to(verb, self.name, self.advice, self.options, kind)


class Input(NamedTuple):
    """A file, or a zarr array, that a job reads."""

    location: Location
    path: str = ""
    stamp: Stamp | None = None  # Of a distant file, if every read is held to it.

    def stamps(self) -> dict[str, Stamp] | None:
        if self.stamp is None:
            return self.location.stamps(self.path)
        return {self.path.rpartition("/")[2]: self.stamp}

    @property
    def name(self) -> str:
        return f"{self.location.name}/{self.path}".rstrip("/")


class Folder(Location):
    """A local path. It is made absolute, since workers have their own working folders."""

    advice = "Check the path, its permissions and the free space."

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self.path = expanded(path).resolve()
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                self.path.stat()  # A loop of links, or a name that is too long, shows here.
        except Exception:
            with failing_to("use", without_secrets(str(path))[:200], "Check the path."):
                raise
        self.name, self._given = str(self.path), Path(path)

    @property
    def suffixes(self) -> list[str]:
        """A link's own comes first: a cache keeps files under their hashes."""
        return [self._given.suffix.lower(), self.path.suffix.lower()]

    def fetch(
        self,
        key: str,
        start: int = 0,
        stop: int | None = None,
        allocate: Callable[[int], Any] = bytearray,
    ) -> Fetched | None:
        """`allocate` gives the memory to read into."""
        try:
            with io.FileIO(f"{self.name}/{key}" if key else self.name) as file:
                status = os.fstat(file.fileno())
                size = max(min(status.st_size, status.st_size if stop is None else stop) - start, 0)
                data, done = memoryview(allocate(size)), 0
                if start:
                    file.seek(start)
                while done < size and (count := file.readinto(data[done:])):
                    done += count
                return Fetched(data[:done], file_stamp(status))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            with self.failing_to("read"):
                raise

    def stamp(self, key: str) -> Stamp | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return file_stamp((self.path / key).stat())
        return None

    def put(self, key: str, data: bytes | memoryview) -> None:
        target = self.path / key
        temporary = target.with_name(target.name + TEMPORARY)
        with self.failing_to("write"):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary.unlink(missing_ok=True)
                temporary.touch(0o600 if (replaces := target.exists()) else 0o666)
                with temporary.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                if replaces:
                    copy_permissions(target, temporary)
                temporary.replace(target)
            finally:
                temporary.unlink(missing_ok=True)

    def listing(self, prefix: str = "", splits: Sequence[str] = ()) -> dict[str, Stamp]:
        found = {}

        def walk(folder: str, key: str) -> None:
            for entry in os.scandir(folder):
                if is_desktop_file(entry.name):
                    continue
                if entry.is_dir():
                    walk(entry.path, f"{key}{entry.name}/")
                else:
                    with suppress(FileNotFoundError):  # A dangling link reads as absent.
                        found[key + entry.name] = file_stamp(entry.stat())

        with self.failing_to("list"):
            if (self.path / prefix).is_dir():
                walk(str(self.path / prefix), "")
        return found

    def stamps(self, prefix: str = "") -> dict[str, Stamp] | None:
        return {"": file_stamp(self.path.stat())} if self.path.is_file() else self.listing(prefix)

    def entries(self, prefix: str = "") -> list[str]:
        with self.failing_to("list"):
            folder = self.path / prefix
            names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
        return sorted(name for name in names if not is_desktop_file(name))

    def remove(self, keys: Iterable[str]) -> None:
        with self.failing_to("write"):
            for key in keys:
                (self.path / key).unlink(missing_ok=True)

    def remove_whole(self) -> None:
        with self.failing_to("remove"):
            try:
                if self.path.exists():
                    shutil.rmtree(self.path)
            except PermissionError:  # An output may have been protected from writing.
                for folder, _, files in os.walk(self.path):
                    for name in ("", *files):
                        make_writable(Path(folder, name))
                shutil.rmtree(self.path)

    def zarr_store(self, *, read_only: bool) -> Store:
        return LocalStore(self.path, read_only=read_only)

    def check_writable(self) -> None:
        with self.failing_to("write"):
            existing = next(folder for folder in self.path.parents if folder.exists())
            with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:
                probe.write(b"0")


def expanded(path: str | os.PathLike[str]) -> Path:
    with failing_to("use", str(path)[:200], "Check the user's name after the ~."):
        return Path(path).expanduser()


def file_stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, str(status.st_mtime_ns))
