"""Find the `Location` of a path, a URL or a zarr store."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

from fsspec.asyn import get_loop, sync
from zarr.abc.store import Store
from zarr.buffer import default_buffer_prototype
from zarr.storage import FsspecStore, LocalStore, ObjectStore, ZipStore

from streampca._errors import MissingExtraError, PlanError
from streampca._locations.bucket import SCHEMES, Bucket
from streampca._locations.location import Folder, Location, Stamp
from streampca._locations.secrets import without_secrets

StoreLike = str | os.PathLike[str] | Store
StorageOptions = Mapping[str, Any] | None


def is_url(path: Any) -> bool:
    return isinstance(path, str) and "://" in path and not path.startswith("file://")


def locate(store: StoreLike, options: StorageOptions = None) -> Location:
    if isinstance(store, LocalStore) and type(store) is LocalStore:
        return Folder(store.root)
    if isinstance(store, ObjectStore) and hasattr(store.store, "config"):
        return Bucket.around(store.store)
    if isinstance(store, Store):
        return OtherStore(store)
    if not isinstance(store, str | os.PathLike) or not os.fspath(store):
        raise PlanError(
            f"Give a path, a URL or a zarr store, not an empty name or a {type(store).__name__}."
        )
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
        found = self._call("read", self._store.get, key, default_buffer_prototype())
        return None if found is None else found.to_bytes()

    def put(self, key: str, data: bytes | memoryview) -> None:
        buffer = default_buffer_prototype().buffer.from_bytes(bytes(data))
        self._call("write", self._store.set, key, buffer)

    def listing(self, prefix: str = "") -> dict[str, Stamp]:
        folder = prefix + "/" * bool(prefix)
        keys = self._call("list", _collect, self._store.list_prefix(folder))
        return {key.lstrip("/").removeprefix(folder): Stamp() for key in keys}

    def entries(self, prefix: str = "") -> list[str]:
        return sorted(set(self._call("list", _collect, self._store.list_dir(prefix))) - {""})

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
