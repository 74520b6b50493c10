"""Open a job's cache in every process that runs its tasks, and close them all at its end."""

import errno
import tempfile
import uuid
import weakref
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import dask
from distributed import Future

from streampca._errors import StorageError
from streampca._fetch.cache import Cache, close_cache, open_cache
from streampca._fetch.disk_cache import DiskCache, room_in
from streampca._run.scheduler import current_client, on_workers


def disk_room(folder: str | None) -> int:
    """Return the bytes that a process may keep in a folder; by default, its scratch folder."""
    if (client := current_client()) is None:
        return _room_here(folder)
    rooms = on_workers(client, _room_here, folder)
    hosts = [address.rpartition(":")[0] for address in rooms]
    shares = (room // hosts.count(host) for host, room in zip(hosts, rooms.values()))
    return min(shares, default=0) if rooms else _room_here(folder)


def require_cache_folder(folder: str | None) -> None:
    """A folder that the user has named must be of use wherever tasks run."""
    if folder is None:
        return
    client = current_client()
    found = on_workers(client, _fault_in, folder) if client else {"": _fault_in(folder)}
    for worker, fault in found.items():
        if fault:
            where = f"{folder} on {worker}" if worker else folder
            raise StorageError(
                f"Cannot keep a cache in {where}: {fault}. Give "
                "cache_dir a folder that can be written, or false."
            )


class JobCaches:
    def __init__(
        self, memory_share: float = 0, folder: str | None = None, uses_disk: bool = False
    ) -> None:
        self._keeps_any = memory_share > 0 or uses_disk
        self.token, self._client = uuid.uuid4().hex, current_client()
        self._settings = (self.token, memory_share, folder, uses_disk)
        self._guards: dict[str, Future] = {}

    def open(self) -> dict[Hashable, str]:
        """Call it before each pass, as workers may have joined. Return where each task has run."""
        if not self._keeps_any:
            return {}
        if self._client is None:
            _open_here(*self._settings)
            return {}
        tasks = on_workers(self._client, _open_here, *self._settings)
        for worker in tasks.keys() - self._guards.keys():
            # Unlike other results, an actor is never spilled or moved.
            settings = {"workers": [worker], "actor": True, "pure": False}
            self._guards[worker] = self._client.submit(_Guard, self.token, **settings)
        return {task: worker for worker, ran in sorted(tasks.items()) for task in ran}

    def close(self) -> None:
        close_cache(self.token)
        if self._client is not None and self._guards and self._client.status == "running":
            with suppress(OSError):
                on_workers(self._client, close_cache, self.token)
            for guard in self._guards.values():
                guard.release()


class _Guard:
    """Dask lets go of it when its client is gone, so even a driver that is killed frees a cache."""

    def __init__(self, token: str) -> None:
        weakref.finalize(self, close_cache, token)


def _fault_in(folder: str) -> str | None:
    try:
        DiskCache(folder, 0).close()
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)  # That only means fetching again.
        return None if is_full else error.strerror
    return None


def _scratch_folder(dask_worker: Any) -> str:
    own = getattr(dask_worker, "local_directory", None)
    return str(own or dask.config.get("temporary-directory", None) or tempfile.gettempdir())


def _room_here(folder: str | None, dask_worker: Any = None) -> int:
    return room_in(folder or _scratch_folder(dask_worker), may_be_memory=folder is not None)


def _open_here(
    token: str, memory_share: float, folder: str | None, uses_disk: bool, dask_worker: Any = None
) -> list[Hashable]:
    room = _room_here(folder, dask_worker) if uses_disk else 0
    make = partial(Cache, memory_share, folder or _scratch_folder(dask_worker), room)
    return list(open_cache(token, make).tasks.copy())
