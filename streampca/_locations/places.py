"""Find many files over few connections."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from streampca._errors import StorageError
from streampca._locations.bucket import SCHEMES, Bucket
from streampca._locations.locate import StorageOptions, is_url, locate
from streampca._locations.location import Folder, Location, Stamp
from streampca._locations.threads import side_by_side
from streampca._locations.website import WEB_SCHEMES

_WORTH_LISTING = 200  # Files in one folder. Fewer are asked about one by one.


class Place(NamedTuple):
    location: Location
    key: str


class Places:
    """The files of one bucket or one web site share a location, and so its connections."""

    def __init__(self, options: StorageOptions) -> None:
        self.options, self._lock = options, threading.Lock()
        self._locations: dict[str, Location] = {}
        self.stamps: dict[str, Stamp | None] = {}  # By URL, for those that have been seen.

    def of(self, path: str) -> Place:
        if not is_url(path):
            return Place(Folder(path.removeprefix("file://")), "")
        scheme, _, host, *inside = path.split("/")
        root, key = f"{scheme}//{host}", "/".join(inside).strip("/")
        if scheme[:-1] in WEB_SCHEMES:
            parts = urlsplit(path)
            if parts.query or parts.fragment or "%" in parts.path:  # It must be sent as it is.
                root, key = path, ""
        elif scheme[:-1] not in SCHEMES:
            root, _, key = path.rpartition("/")
        with self._lock:
            if root not in self._locations:
                self._locations[root] = locate(root, self.options)
        return Place(self._locations[root], key)

    def stamp(self, path: str) -> Stamp | None:
        if path not in self.stamps:
            location, key = self.of(path)
            self.stamps[path] = location.stamp(key)
        return self.stamps[path]

    def stamp_all(self, paths: Sequence[str]) -> list[Stamp | None]:
        folders = Counter(path.rpartition("/")[0] for path in paths if path not in self.stamps)
        for folder in (name for name, count in folders.items() if count >= _WORTH_LISTING):
            location, key = self.of(folder)
            if isinstance(location, Bucket):
                with suppress(StorageError):  # Reading a bucket and listing it are separate rights.
                    self.note(folder, location.level(key)[1])
        unknown = [path for path in paths if path not in self.stamps and is_url(path)]
        list(side_by_side(self.stamp, unknown))
        return list(map(self.stamp, paths))

    def note(self, folder: str, listed: dict[str, Stamp]) -> None:
        for key, (size, version) in listed.items():
            # Azure quotes a version when it is asked about one key, and not when it lists.
            is_bare = version.startswith("0x")
            self.stamps[f"{folder}/{key}"] = Stamp(size, f'"{version}"' if is_bare else version)
