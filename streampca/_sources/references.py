"""Kerchunk references: a zarr store whose chunks are spans of other files, in JSON or Parquet."""

import base64
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn
from urllib.parse import urlsplit

import numpy as np
from zarr.abc.store import Store

from streampca._errors import FormatError, MissingDataError, StorageError
from streampca._fetch.ranges import cut_short
from streampca._locations.locate import StorageOptions, is_url
from streampca._locations.location import Fetched, Location, Stamp
from streampca._locations.places import Place, Places
from streampca._locations.secrets import without_secrets
from streampca._locations.threads import side_by_side
from streampca._locations.website import WEB_OPTIONS, WEB_SCHEMES
from streampca._matrix.limits import chunk_counts
from streampca._sources.finding import in_bucket

Reference = bytes | tuple[str, int, int | None]  # Bytes, or a file with an offset and a length.


class References(Location):
    """A listing pins the files that an array refers to. Only what was listed goes to workers."""

    def __init__(self, name: str, references: dict[str, Any], options: StorageOptions) -> None:
        self.name, self.options = name, options
        self._given, self._listed = references, dict[str, Reference]()
        self._files: dict[str, tuple[Place, Stamp]] = {}
        self._places: dict[str, Places] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_given": {}, "_places": {}}

    def fetch(self, key: str, start: int = 0, stop: int | None = None) -> Fetched | None:
        found = self._listed.get(key)
        if found is None and key in self._given:
            found = self._pinned({key: self._given[key]})[key]
        if found is None:
            return None
        if isinstance(found, bytes):
            return Fetched(memoryview(found)[start:stop], self._stamp_of(found))
        (location, inside), pinned = self._files[found[0]]
        end = found[1] + ((self._stamp_of(found).size or 0) if stop is None else stop)
        fetched = location.fetch(inside, found[1] + start, end)
        self.latency = location.latency
        return fetched and Fetched(
            fetched.data, self._stamp_of(found, fetched.stamp if pinned.version else None)
        )

    def stamp(self, key: str) -> Stamp | None:
        return self._stamp_of(self._listed[key]) if key in self._listed else None

    def listing(self, prefix: str = "", splits: Sequence[str] = ()) -> dict[str, Stamp]:
        folder = f"{prefix}/".lstrip("/")
        found = self._pinned(self._under(folder))
        self._listed |= found
        return {key.removeprefix(folder): self._stamp_of(x) for key, x in found.items()}

    def entries(self, prefix: str = "") -> list[str]:
        folder = f"{prefix}/".lstrip("/")
        inside = (key.removeprefix(folder) for key in self._given if key.startswith(folder))
        return sorted({key.partition("/")[0] for key in inside})

    def put(self, key: str, data: bytes | memoryview) -> NoReturn:
        raise StorageError(f"{self.name} holds references, which can only be read.")

    def remove(self, keys: Iterable[str]) -> NoReturn:
        self.put("", b"")

    def zarr_store(self, *, read_only: bool) -> Store:
        raise FormatError(f"{self.name} holds references, which are read only for plain arrays.")

    def _under(self, folder: str) -> dict[str, Any]:
        return {key: x for key, x in self._given.items() if key.startswith(folder)}

    def _pinned(self, given: dict[str, Any]) -> dict[str, Reference]:
        found = {key: _parsed(each) for key, each in given.items()}
        groups: dict[Places, list[str]] = {}
        for path in {x[0] for x in found.values() if isinstance(x, tuple)} - self._files.keys():
            groups.setdefault(self._places_for(path), []).append(path)
        for places, paths in groups.items():
            for path, stamp in zip(paths, places.stamp_all(paths)):
                if stamp is None:
                    raise MissingDataError(
                        f"{self.name} refers to {without_secrets(path)}, which is not there. "
                        "Restore it, or make the references again."
                    )
                self._files[path] = places.of(path), stamp
                self.is_distant |= is_url(path)
        for path, offset, length in (x for x in found.values() if isinstance(x, tuple)):
            if offset + (length or 0) > (self._files[path][1].size or 0):
                raise cut_short(without_secrets(path))
        return found

    def _places_for(self, path: str) -> Places:
        """References may be a stranger's, so they get no credentials for a site of their choice."""
        options, site = dict(self.options or {}), urlsplit(path)
        if site.scheme in WEB_SCHEMES:
            is_own = not is_url(self.name) or urlsplit(self.name)[:2] == site[:2]
            kind = f"{site.scheme} {is_own}"
            options = {key: x for key, x in options.items() if key in WEB_OPTIONS and is_own}
        elif in_bucket(path):
            kind, options = "bucket", {key: x for key, x in options.items() if key != "headers"}
        elif is_url(path) or is_url(self.name):
            raise FormatError(
                f"{self.name} refers to {without_secrets(path)}. References may name buckets and "
                "web sites; and local files, if they are local themselves."
            )
        else:
            kind = "local"
        return self._places.setdefault(kind, Places(options))

    def _stamp_of(self, reference: Reference, of_file: Stamp | None = None) -> Stamp:
        if isinstance(reference, bytes):
            return Stamp(len(reference), str(Stamp(0, reference.hex()).fingerprint))
        path, offset, length = reference
        of_file = of_file or self._files[path][1]
        size = of_file.size if length is None else length
        return Stamp(size, f"{of_file.fingerprint} {offset}")


class ParquetReferences(References):
    """A folder of metadata, and for each array some tables with a row for each chunk."""

    def __init__(self, location: Location, document: dict[str, Any]) -> None:
        super().__init__(location.name, document["metadata"], location.options)
        self._location, self._n_rows = location, int(document["record_size"])

    def _under(self, folder: str) -> dict[str, Any]:
        from pyarrow import parquet

        array = json.loads(self.get(f"{folder}.zarray") or "{}")
        counts, found = chunk_counts(array["shape"], array["chunks"]) or (1,), {}
        keys = [f"{folder}refs.{i}.parq" for i in range(-(-math.prod(counts) // self._n_rows))]
        indices, separator = np.ndindex(counts), array.get("dimension_separator") or "."
        for key, data in zip(keys, side_by_side(self._location.get, keys)):
            if data is None:
                raise MissingDataError(f"{key} of {self.name} is absent. Copy it again.")
            rows = parquet.read_table(io.BytesIO(data)).to_pylist()
            rows += [{}] * (self._n_rows - len(rows))
            for row, index in zip(rows, indices):
                name = folder + separator.join(map(str, index))
                if row.get("raw") is not None:
                    found[name] = row["raw"]
                elif row.get("path"):
                    is_whole = row["offset"] == row["size"] == 0
                    found[name] = [row["path"], row["offset"], row["size"]][: 1 if is_whole else 3]
        return found


def references_in_json(name: str, text: bytes, options: StorageOptions) -> References:
    document = json.loads(text)
    references = document.get("refs", document) if isinstance(document, dict) else {}
    if not any(key.endswith((".zarray", "zarr.json")) for key in references):
        raise FormatError(f"{name} holds no kerchunk references, the only JSON that can be read.")
    if document.get("gen"):
        raise FormatError(f"{name} generates its references. Save them written out.")
    if templates := document.get("templates"):
        for each in (x for x in references.values() if isinstance(x, list)):
            each[0] = re.sub(r"{{\s*(\w+)\s*}}", lambda found: templates[found[1]], each[0])
    return References(name, references, options)


def _parsed(given: Any) -> Reference:
    if isinstance(given, list):
        return (given[0], int(given[1]), int(given[2])) if len(given) > 1 else (given[0], 0, None)
    if isinstance(given, dict):
        return json.dumps(given).encode()
    data = given.encode() if isinstance(given, str) else given
    return base64.b64decode(data[7:]) if data.startswith(b"base64:") else data
