"""Find the arrays of a zarr store in few round trips.

Consolidated metadata may be stale, so it only ever supplies names.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from streampca._errors import FormatError, StorageError
from streampca._locations.location import AccessDenied, Location
from streampca._locations.threads import side_by_side

Document = dict[str, Any]
_KEYS = {3: ("zarr.json",), 2: (".zarray", ".zattrs")}
_DEEPEST = 8


class ZarrMetadata:
    """No key is fetched twice."""

    def __init__(self, location: Location, name: str) -> None:
        self._location, self._name = location, name
        self._fetched: dict[str, bytes | None] = {}
        self._listed: dict[str, list[str] | StorageError] = {}
        self.denials: dict[str, AccessDenied] = {}  # They may only mean that a key is absent.

    def start(self, keys: Iterable[str], wanted: Sequence[str]) -> None:
        """Ask at once for those keys, and for all that the first steps will need."""
        keys = ["zarr.json", ".zattrs", *keys]
        keys += [f"{path}/{key}" for path in wanted for key in (*_KEYS[3], *_KEYS[2])]
        requests: list[Callable[[], Any]] = [partial(self.get, key) for key in keys]
        if not wanted:
            requests += [partial(self.get, ".zarray"), partial(self._folders, "")]
        self._together(lambda request: request(), requests)

    def get(self, key: str) -> bytes | None:
        if key not in self._fetched:
            try:
                self._fetched[key] = self._location.get(key)
            except AccessDenied as denial:
                self._fetched[key], self.denials[key] = None, denial
        return self._fetched[key]

    def document(self, key: str) -> Document:
        try:
            found = {} if (text := self.get(key)) is None else json.loads(text)
        except ValueError:
            found = None
        if not isinstance(found, dict):
            raise FormatError(f"{key} of {self._name} is damaged. Restore it.")
        return found

    def arrays_at(self, paths: Sequence[str]) -> dict[str, Document]:
        """Return the metadata of those that are arrays."""
        found = zip(paths, self._together(self._array_at, paths))
        return {path: document for path, document in found if document}

    def all_arrays(self) -> dict[str, Document]:
        """Walk folders, not groups: some writers leave a parent's metadata out."""
        arrays, paths = dict[str, Document](), [""]
        for _ in range(_DEEPEST + 1):
            arrays |= self.arrays_at(paths)
            groups = [path for path in paths if path not in arrays]
            paths = [path for each in self._together(self._children, groups) for path in each]
        return dict(sorted(arrays.items()))

    def _array_at(self, path: str) -> Document | None:
        prefix = f"{path}/".lstrip("/")
        for version in (3, 2) if self.get("zarr.json") else (2, 3):
            self._together(self.get, [prefix + key for key in _KEYS[version]])
            if version == 3 and self.get(f"{prefix}zarr.json") is not None:
                document = self.document(f"{prefix}zarr.json")
                return document if document.get("node_type") == "array" else None
            if version == 2 and self.get(f"{prefix}.zarray") is not None:
                attributes = self.document(f"{prefix}.zattrs")
                # Those who may list a bucket are told that a key is absent, and not refused it.
                denial = self.denials.get(f"{prefix}.zattrs")
                if denial and not isinstance(self._folders(path), StorageError):
                    raise denial
                return self.document(f"{prefix}.zarray") | {"attributes": attributes}
        return None

    def _children(self, path: str) -> list[str]:
        found = self._folders(path)
        if not isinstance(found, StorageError):
            names = [x for x in found if x != "zarr.json" and not x.startswith(".")]
            return [f"{path}/{name}".lstrip("/") for name in names]
        if path:
            return []
        new = (self.document("zarr.json").get("consolidated_metadata") or {}).get("metadata", {})
        old = {} if new else self.document(".zmetadata").get("metadata", {})
        names = [*new, *(key.removesuffix("/.zarray") for key in old if key.endswith("/.zarray"))]
        if not names:
            if not any(self._fetched.values()):
                raise found
            raise type(found)(f"{found} Name the arrays with variables= (--variable).")
        return names

    def _folders(self, path: str) -> list[str] | StorageError:
        if path not in self._listed:
            try:
                self._listed[path] = self._location.folders(path)
            except StorageError as error:
                self._listed[path] = error
        return self._listed[path]

    def _together(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return list(side_by_side(function, items, None if self._location.is_distant else 1))
