"""What one process keeps of a job's data between passes: decoded chunks, or else fetched bytes."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from streampca._fetch.disk_cache import DiskCache

_open: dict[str, "Cache"] = {}


class Cache:
    """A miss only means reading again. With no room, it keeps nothing."""

    def __init__(self, memory_share: float = 0, folder: str = "", disk_bytes: int = 0) -> None:
        """`memory_share` is the share of the matrix's values that it may hold."""
        self._share_left, self._chunks = memory_share, dict[Hashable, Any]()
        self.holds_chunks, self._lock = memory_share > 0, threading.Lock()
        self.tasks: set[Hashable] = set()  # Those that ran here, and should return.
        self.disk: DiskCache | None = None
        if disk_bytes:
            with suppress(OSError):
                self.disk = DiskCache(folder, disk_bytes)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._chunks

    def chunk(self, key: Hashable, share: float, load: Callable[[], Any]) -> Any:
        if (chunk := self._chunks.get(key)) is None:
            chunk = load()
            with self._lock:
                if self.holds_chunks and share < self._share_left + 1e-9 and key not in self:
                    self._chunks[key] = chunk
                    self._share_left -= share
        return chunk

    def close(self) -> None:
        with self._lock:
            self.holds_chunks, self._chunks = False, {}
        if self.disk:
            self.disk.close()


def open_cache(token: str, make: Callable[[], Cache]) -> Cache:
    if token not in _open:
        _open[token] = make()
    return _open[token]


def cache_of(token: str) -> Cache:
    """Return this process's cache for a job, or else one that keeps nothing."""
    return _open.get(token) or Cache()


def close_cache(token: str) -> None:
    if (cache := _open.pop(token, None)) is not None:
        cache.close()
