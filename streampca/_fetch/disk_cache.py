"""Fetched bytes on a local disk, for later passes.

The files have no names. So no other user can open them, and the system removes them when the
process ends, however it ends.
"""

import itertools
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from streampca._fetch.ranges import Range

_FILES = 8  # Each has one reader or writer at a time.
_SHARE_OF_FREE_SPACE = 0.5
_CHECK_EVERY = 64 << 20  # Bytes. Others may be filling the same disk.


def room_in(folder: str, may_be_memory: bool) -> int:
    """Return the bytes that a cache may take there. The folder need not exist yet."""
    path = Path(folder).resolve()
    with suppress(OSError):
        path = next(each for each in (path, *path.parents) if each.exists())
        if may_be_memory or not _is_memory(path):
            return int(shutil.disk_usage(path).free * _SHARE_OF_FREE_SPACE)
    return 0


def _is_memory(path: Path) -> bool:
    mounts = [x for x in psutil.disk_partitions(all=True) if path.is_relative_to(x.mountpoint)]
    nearest = max(reversed(mounts), key=lambda x: len(x.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")


class DiskCache:
    """It stops growing when the disk is too full, and then the rest is only fetched again."""

    def __init__(self, folder: str, room: int) -> None:
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder, self._room = folder, room
        self._must_stay_free = shutil.disk_usage(folder).free - room
        self._files: list[tuple[IO[bytes], threading.Lock]] = [
            (tempfile.TemporaryFile(dir=folder, buffering=0), threading.Lock())  # noqa: SIM115
            for _ in range(_FILES)
        ]
        self._turns = itertools.count()
        self._places: dict[tuple[Any, ...], tuple[int, int, int]] = {}  # File, offset and size.
        self._counting, self._n_bytes = threading.Lock(), 0

    def get(self, whole: Range, ranges: list[Range]) -> memoryview | None:
        """Return a span with those ranges filled in, or None unless all are here."""
        places = [place for each in ranges if (place := self._places.get(_key(each)))]
        if len(places) < len(ranges):
            return None
        data = np.empty(places[0][2] if whole.is_whole else whole.size, np.uint8).data
        for each, (number, offset, size) in zip(ranges, places):
            (file, lock), start = self._files[number], each.start - whole.start
            try:
                with lock:
                    file.seek(offset)
                    if file.readinto(data[start : start + size]) != size:  # type: ignore[attr-defined]
                        return None
            except (OSError, ValueError):  # The disk has failed, or the job has ended.
                return None
        return data

    def put(self, whole: Range, ranges: list[Range], data: memoryview) -> None:
        number = next(self._turns) % _FILES
        file, lock = self._files[number]
        try:
            if not self._reserve(len(data)):
                return
            with lock:
                offset = file.seek(0, 2)
                if file.write(data) != len(data):
                    raise OSError("The disk is full.")
        except (OSError, ValueError):
            self._room = 0
            return
        for each in ranges:
            size = len(data) if whole.is_whole else each.size
            self._places[_key(each)] = number, offset + each.start - whole.start, size

    def close(self) -> None:
        for file, lock in self._files:
            with lock, suppress(OSError):
                file.close()

    def _reserve(self, size: int) -> bool:
        with self._counting:
            before, self._n_bytes = self._n_bytes, self._n_bytes + size
            is_due = self._room and before // _CHECK_EVERY < self._n_bytes // _CHECK_EVERY
            if is_due and shutil.disk_usage(self._folder).free < self._must_stay_free:
                self._room = 0
            return self._n_bytes <= self._room


def _key(wanted: Range) -> tuple[Any, ...]:
    """A worker gets a new copy of each location in every pass."""
    return wanted.location.identity, *wanted[1:]
