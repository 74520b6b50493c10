"""Any zarr store, through its own interface."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import zarr
from zarr.abc.store import RangeByteRequest, Store
from zarr.buffer import default_buffer_prototype
from zarr.storage import FsspecStore, MemoryStore

from streampca._errors import StorageError
from streampca._locations.bucket import SCHEMES
from streampca._locations.location import (
    Fetched,
    Location,
    Stamp,
    is_desktop_file,
    without_desktop_files,
)
from streampca._locations.retrying import BRIEF_SECONDS, RETRY_SECONDS, Failure, Retrying
from streampca._locations.secrets import without_secrets

_NOT_OF_A_SERVER = (PermissionError, NotImplementedError, TypeError, ValueError, MemoryError)


class OtherStore(Location):
    is_atomic = False

    def __init__(
        self,
        store: Store,
        url: str | None = None,
        options: Mapping[str, Any] | None = None,
        is_distant: bool = False,
    ) -> None:
        self._store, self.options, self.is_distant = store, options, is_distant
        self.name = without_secrets(url or str(store), options).rstrip("/")
        if "\n" in self.name:
            self.name = f"the {type(store).__name__}"
        # Other distant stores, such as Icechunk's, have retried before they raise.
        is_patient = is_distant and isinstance(store, FsspecStore)
        self._retrying = Retrying(self.name, RETRY_SECONDS if is_patient else BRIEF_SECONDS, _judge)

    def fetch(self, key: str, start: int = 0, stop: int | None = None) -> Fetched | None:
        span = None if stop is None else RangeByteRequest(start, stop)

        def request() -> Fetched | None:
            asked = time.perf_counter()
            try:
                found = on_zarr_loop(self._store.get(key, default_buffer_prototype(), span))
            except Exception as error:
                if "invalid zarr key" not in str(error):  # Icechunk holds none but zarr 3's own.
                    raise
                return None
            if found is None:
                return None
            self.note_wait(time.perf_counter() - asked)
            return Fetched(memoryview(found.as_numpy_array()), Stamp())

        with self.failing_to("read"):
            return self._retrying(request)

    def stamp(self, key: str) -> Stamp | None:
        with self.failing_to("read"), suppress(FileNotFoundError):
            return Stamp(on_zarr_loop(self._store.getsize(key)))
        return None

    def put(self, key: str, data: bytes | memoryview) -> None:
        buffer = default_buffer_prototype().buffer.from_bytes(bytes(data))
        self._call("write", lambda: self._store.set(key, buffer))

    def listing(self, prefix: str = "", splits: Sequence[str] = ()) -> dict[str, Stamp]:
        folder = f"{prefix}/" if prefix else ""
        keys = self._call("list", lambda: _collect(self._store.list_prefix(folder)))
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
        names = set(self._call("list", lambda: _collect(self._store.list_dir(prefix))))
        return sorted(name for name in names if name and not is_desktop_file(name))

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._call("write", lambda: self._store.delete(key))  # noqa: B023

    def zarr_store(self, *, read_only: bool) -> Store:
        return self._store

    def _call(self, verb: str, request: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        with self.failing_to(verb):
            return self._retrying(lambda: on_zarr_loop(request()))


def on_zarr_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """A store's connections belong to the first event loop that uses them, which is zarr's."""
    return asyncio.run_coroutine_threadsafe(coroutine, _zarr_loop(os.getpid())).result()


@cache
def _zarr_loop(pid: int) -> asyncio.AbstractEventLoop:
    """zarr has no public name for it, but runs every store there."""
    loops = []

    class Asked(MemoryStore):
        async def set(self, *_: Any, **__: Any) -> None:
            loops.append(asyncio.get_running_loop())

    zarr.create_group(Asked())
    return loops[0]


def _judge(error: Exception) -> Failure:
    """Each library has its own kinds of error, so only a store that has worked is waited for."""
    return Failure.FINAL if isinstance(error, _NOT_OF_A_SERVER) else Failure.UNREACHABLE


async def _collect(keys: AsyncIterator[str]) -> list[str]:
    return [key async for key in keys]
