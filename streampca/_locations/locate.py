"""Find the `Location` of a path, a URL or a zarr store."""

import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from fsspec.asyn import get_loop, sync
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.buffer import default_buffer_prototype
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, ZipStore

from streampca._errors import MissingExtraError, PlanError, StorageError
from streampca._locations.bucket import SCHEMES, Bucket
from streampca._locations.location import (
    Folder,
    Location,
    Stamp,
    is_desktop_file,
    without_desktop_files,
)
from streampca._locations.secrets import refuse_credentials, without_secrets

StoreLike = str | os.PathLike[str] | Store
StorageOptions = Mapping[str, Any] | None


def is_url(path: Any) -> bool:
    return isinstance(path, str) and "://" in path and not path.startswith("file://")


def locate(store: StoreLike, options: StorageOptions = None) -> Location:
    if folder := plain_folder(store):
        return folder
    if isinstance(store, ObjectStore) and hasattr(store.store, "config"):
        return Bucket.around(store.store)
    if isinstance(store, Store):
        return OtherStore(store)
    if not isinstance(store, str | os.PathLike) or not os.fspath(store):
        raise PlanError(
            f"Give a path, a URL or a zarr store, not an empty name or a {type(store).__name__}."
        )
    refuse_credentials(os.fspath(store))
    if not is_url(store):
        return Folder(os.fspath(store).removeprefix("file://"))
    url = str(store)
    if url.partition(":")[0] in SCHEMES:
        return Bucket(url, options)

    def open_store(read_only: bool) -> Store:
        # An asynchronous file system belongs to the first event loop that uses it.
        settings = {**(options or {}), "skip_instance_cache": True}
        try:
            return FsspecStore.from_url(url, storage_options=settings, read_only=read_only)
        except (ImportError, ValueError) as error:
            text = f"Cannot open {url}: {error}. Check the scheme, and install its fsspec package."
            raise MissingExtraError(without_secrets(text, options)) from None

    return OtherStore(open_store(False), url, options, open_store)


def plain_folder(store: Any) -> Folder | None:
    """Return the folder of a store that does nothing but hold its files."""
    if type(store) is FsspecStore and type(getattr(store.fs, "sync_fs", None)) is LocalFileSystem:
        return Folder(store.path)
    return Folder(store.root) if type(store) is LocalStore else None


def locate_input(store: Store) -> Location | None:
    """Return where the keys of a store really lie, or None if it could be anywhere."""
    # A LocalStore's text is its URL, and a wrapper only adds a word such as "logging-".
    if local := re.fullmatch(r"(?:\w+-)*file://(.+)", str(store)):
        return Folder(local[1])
    if isinstance(store, ZipStore):
        return Folder(store.path)
    if isinstance(store, FsspecStore):
        files = getattr(store.fs, "sync_fs", store.fs)
        if isinstance(files, LocalFileSystem):
            return Folder(store.path)
        url = files.unstrip_protocol(store.path).replace("gcs://", "gs://")
        is_final = url.partition(":")[0] in (*SCHEMES, "http", "https", "memory")
        return OtherStore(store, url.replace("memory:///", "memory://")) if is_final else None
    return locate(store) if isinstance(store, ObjectStore | MemoryStore) else None


def open_zip(path: str) -> Store:
    """Open for reading only: a writable one that reached a worker would truncate the file."""
    return sync(get_loop(), ZipStore.open, path, mode="r")


class OtherStore(Location):
    """Any zarr store, through its own interface."""

    is_atomic = False

    def __init__(
        self,
        store: Store,
        url: str | None = None,
        options: StorageOptions = None,
        reopen: Callable[[bool], Store] | None = None,
    ) -> None:
        self._store, self._reopen, self.options = store, reopen, options
        self.name = without_secrets(url or str(store), options).rstrip("/")

    def get(self, key: str) -> bytes | None:
        try:
            found = self._call("read", self._store.get, key, default_buffer_prototype())
        except StorageError as error:
            if "invalid zarr key" not in str(error):  # Icechunk holds none but zarr 3's own.
                raise
            return None
        return None if found is None else found.to_bytes()

    def put(self, key: str, data: bytes | memoryview) -> None:
        buffer = default_buffer_prototype().buffer.from_bytes(bytes(data))
        self._call("write", self._store.set, key, buffer)

    def listing(self, prefix: str = "") -> dict[str, Stamp]:
        folder = prefix + "/" * bool(prefix)
        keys = self._call("list", _collect, self._store.list_prefix(folder))
        return without_desktop_files(
            {key.lstrip("/").removeprefix(folder): Stamp() for key in keys}
        )

    def stamps(self, prefix: str = "") -> dict[str, Stamp] | None:
        """zarr's interface has none, but a bucket behind fsspec does."""
        store = self._store
        if isinstance(store, FsspecStore) and self.name.startswith(SCHEMES):
            with suppress(StorageError), self.failing_to("list"):
                # An asynchronous file system belongs to zarr's event loop, so make another.
                files = type(store.fs)(**store.fs.storage_options | {"asynchronous": False})
                found = files.find(f"{store.path}/{prefix}".rstrip("/"), detail=True)
                tags = {key: info.get("ETag") or info["etag"] for key, info in found.items()}
                stamps = {key: Stamp(found[key]["size"], tag) for key, tag in tags.items()}
                return without_desktop_files(stamps)
        return None

    def entries(self, prefix: str = "") -> list[str]:
        names = set(self._call("list", _collect, self._store.list_dir(prefix)))
        return sorted(name for name in names if name and not is_desktop_file(name))

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._call("write", self._store.delete, key)

    def zarr_store(self, *, read_only: bool) -> Store:
        return self._reopen(read_only) if self._reopen else self._store

    def _call(self, verb: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.failing_to(verb):
            return sync(get_loop(), function, *arguments)


async def _collect(keys: AsyncIterator[str]) -> list[str]:
    return [key async for key in keys]
