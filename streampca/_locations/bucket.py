"""S3, Google Cloud Storage and Azure, through obstore."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

from zarr.abc.store import Store
from zarr.storage import ObjectStore

from streampca._errors import PlanError, StorageError, require
from streampca._locations.aws import keeping_endpoint
from streampca._locations.bucket_settings import bucket_settings
from streampca._locations.location import (
    AccessDenied,
    Fetched,
    Location,
    Stamp,
    is_desktop_file,
    without_desktop_files,
)
from streampca._locations.retrying import RETRY_SECONDS, Answer, Failure, Retrying
from streampca._locations.secrets import refuse_credentials
from streampca._locations.threads import side_by_side
from streampca._options import checked, number
from streampca._secrets import BUCKET_SCHEMES, without_secrets

SCHEMES = BUCKET_SCHEMES
_PAGE = 1000  # Keys in one answer to a listing.
_LARGEST_SINGLE_PUT = 16 << 20
_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000.
_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=4), "base": 2}


class Head(NamedTuple):
    stamp: Stamp
    attributes: Mapping[str, str]  # The user's metadata, and such as Content-Type.


class Bucket(Location):
    """Requests are retried here, since obstore's own retries would hide that a server is busy."""

    is_distant = True
    has_conditional_put = True  # Until the server shows otherwise.
    _url = ""  # There is none for a store that was already open.
    _guard: Callable[[], None] | None = None

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        refuse_credentials(url)
        if not url.partition("://")[2]:
            raise PlanError(
                "The URL names no bucket. A bucket's name takes no pattern, and credentials go in "
                "storage_options (--storage-options)."
            )
        require("obstore.store", "cloud", f"Opening {url.partition(':')[0]}:// URLs")
        self.name, self.options = without_secrets(url).rstrip("/"), options
        given = dict(options or {})
        # Retries that the user has set for obstore are the only ones.
        seconds = given.pop("retry_seconds", 0 if "retry_config" in given else RETRY_SECONDS)
        seconds = checked("retry_seconds", number, seconds)
        with self.failing_to("open"):
            self._url, self._settings = self._address(url, given)
            self._store = self._opened({"max_retries": 0})
        server = (self.name.split("/")[2], self._settings.get("endpoint"))
        self._retrying = Retrying(str(server), seconds, _judge)

    @classmethod
    def around(cls, store: Any) -> Self:
        """Wrap an obstore store that is already open."""
        bucket = cls.__new__(cls)
        bucket._store = bucket._retrying_store = store
        scheme = {"S3Store": "s3", "GCSStore": "gs"}.get(type(store).__name__, "az")
        config = getattr(store, "config", {})
        name = config.get("bucket") or config.get("container_name")
        url = getattr(store, "url", f"{scheme}://{name}/{getattr(store, 'prefix', None) or ''}")
        bucket.name = without_secrets(url).rstrip("/")
        server = (bucket.name.split("/")[2], config.get("endpoint"))
        bucket._retrying = Retrying(str(server), RETRY_SECONDS, _judge)
        return bucket

    def _address(self, url: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return obstore's URL and settings. In a key, # and % are characters like any other."""
        scheme, _, bucket, *path = url.rstrip("/").split("/")
        return "/".join([scheme, "", bucket, *map(quote, path)]), bucket_settings(url, options)

    def _opened(self, retries: Mapping[str, Any]) -> Any:
        from obstore.store import from_url

        with keeping_endpoint(self._settings.get("endpoint")):
            return from_url(self._url, **{"retry_config": retries, **self._settings})

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens the stores afresh, as its variables could otherwise redirect them."""
        opened = ("_store", "_retrying_store") if self._url else ()
        return {name: x for name, x in vars(self).items() if name not in opened}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._url:
            self._store = self._opened({"max_retries": 0})

    @cached_property
    def _retrying_store(self) -> Any:
        """For requests that zarr makes, or that obstore makes in parts."""
        patience = timedelta(seconds=max(self._retrying.seconds, 0))
        return self._opened({"max_retries": 10_000, "backoff": _BACKOFF, "retry_timeout": patience})

    def guarded(self, guard: Callable[[], None]) -> Self:
        """Return this place with a check before each try at a write, however late a retry is."""
        return self._with(_guard=guard)

    def hurried(self, seconds: float) -> Self:
        """Return this place for requests that give up soon, and queue behind none of the others."""
        return self._with(_retrying=Retrying("hurried", seconds, _judge))

    @property
    def can_be_object(self) -> bool:
        """Whether it was given as a URL with a key."""
        return self._url.count("/") > 2

    def parent(self) -> tuple[Self, str]:
        """Return the folder of this place, and its name there."""
        url, _, key = self._url.rpartition("/")
        return self._moved(url, self.name.rpartition("/")[0]), unquote(key)

    def beside(self, suffix: str) -> Self:
        return self._moved(self._url + quote(suffix), self.name + suffix)

    def _moved(self, url: str, name: str) -> Self:
        other = self._with(_url=url, name=name)
        vars(other).pop("_retrying_store", None)
        with other.failing_to("open"):
            other._store = other._opened({"max_retries": 0})
        return other

    def _with(self, **changes: Any) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        return other

    def _writing(self, request: Callable[[], object]) -> None:
        def guarded_request() -> None:
            if self._guard:
                self._guard()
            request()

        self._asking("write", guarded_request)

    def _asking(self, verb: str, request: Callable[[], Answer]) -> Answer:
        try:
            return self._retrying(request)
        except Exception as error:
            is_denied = _status(error) in (401, 403)
            with self.failing_to(verb, AccessDenied if is_denied else StorageError):
                raise

    def fetch(self, key: str, start: int = 0, stop: int | None = None) -> Fetched | None:
        options = {} if stop is None else {"range": (start, stop)}

        def request() -> Fetched | None:
            asked = time.perf_counter()
            try:
                found = self._store.get(key, options=options)
            except FileNotFoundError:
                return None
            self.note_wait(time.perf_counter() - asked)
            stamp = _stamp(found.meta)
            return Fetched(memoryview(found.bytes()), stamp)

        return self._asking("read", request)

    def stamp(self, key: str) -> Stamp | None:
        def request() -> Stamp | None:
            with suppress(FileNotFoundError):
                return _stamp(self._store.head(key))
            return None

        return self._asking("read", request)

    def head(self, key: str) -> Head | None:
        def request() -> Head | None:
            with suppress(FileNotFoundError):
                found = self._store.get(key, options={"head": True})
                return Head(_stamp(found.meta), found.attributes)
            return None

        return self._asking("read", request)

    def put(
        self, key: str, data: bytes | memoryview, attributes: Mapping[str, str] | None = None
    ) -> None:
        size = memoryview(data).nbytes
        if size <= _LARGEST_SINGLE_PUT:
            settings = {"attributes": attributes, "use_multipart": False}
            return self._writing(lambda: self._store.put(key, data, **settings))
        view = memoryview(data).cast("B")
        starts = range(0, size, _PART_BYTES)
        return self._put_parts(
            key, lambda: (view[i : i + _PART_BYTES] for i in starts), size, attributes
        )

    def put_file(self, key: str, path: Path, attributes: Mapping[str, str] | None = None) -> None:
        def pieces() -> Iterator[bytes]:
            with path.open("rb") as file:
                while piece := file.read(_PART_BYTES):
                    yield piece

        size = path.stat().st_size
        if size <= _LARGEST_SINGLE_PUT:
            return self.put(key, path.read_bytes(), attributes)
        return self._put_parts(key, pieces, size, attributes)

    def _put_parts(
        self,
        key: str,
        pieces: Callable[[], Iterator[bytes | memoryview]],
        size: int,
        attributes: Mapping[str, str] | None,
    ) -> None:
        """An upload may be long, so it is guarded at its end too. obstore aborts it on an error."""

        def guarded_pieces() -> Iterator[bytes | memoryview]:
            yield from pieces()
            if self._guard:
                with ThreadPoolExecutor(1) as pool:  # obstore takes no request within another.
                    pool.submit(self._guard).result()

        part_bytes = max(_PART_BYTES, size // _MOST_PARTS)
        settings = {"attributes": attributes, "use_multipart": True, "chunk_size": part_bytes}
        self._writing(lambda: self._retrying_store.put(key, guarded_pieces(), **settings))

    def put_if(self, key: str, data: bytes, expected: bytes | None) -> bool:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        def atomic() -> bool:
            with suppress(AlreadyExistsError, PreconditionError, FileNotFoundError):
                mode: Any = "create"
                if expected is not None:
                    found = self._store.get(key)
                    mode = {k: v for k, v in found.meta.items() if v and k in ("e_tag", "version")}
                    if bytes(found.bytes()) != expected:
                        return False
                self._store.put(key, data, mode=mode)
                return True
            return False

        def request() -> bool:
            if self.has_conditional_put:
                try:
                    return atomic()
                except Exception as error:
                    if not _is_unsupported(error):
                        raise
            if self.get_once(key) == expected:
                self._store.put(key, data)
                self.has_conditional_put = False  # Only now: a 400 may have had another cause.
            return False  # Another writer may have come between, so it is read back.

        # A retry may have been refused for its own first try.
        return self._asking("write", request) or self.get(key) == data

    def get_once(self, key: str) -> bytes | None:
        """For use within another request, which judges the failure and tries again."""
        with suppress(FileNotFoundError):
            return bytes(self._store.get(key).bytes())
        return None

    def listing(self, prefix: str = "", splits: Sequence[str] = ()) -> dict[str, Stamp]:
        folder = f"{prefix}/" if prefix else ""
        # Azure cannot always start in the middle of a listing.
        edges = [folder + key for key in sorted(splits) if self.name.startswith(("s3", "gs"))]
        spans = pairwise([None, *edges, None])
        found: dict[str, Stamp] = {}
        for part in side_by_side(lambda span: self._listed(prefix, *span), spans):
            found |= part
        # Consoles and sync tools leave an empty key for each folder, which obstore names as one.
        if empty := {key for key, stamp in found.items() if stamp.size == 0}:
            for key in list(found):
                while key := key.rpartition("/")[0]:
                    if key in empty:
                        found.pop(key, None)
        return without_desktop_files({key[len(folder) :]: x for key, x in found.items()})

    def _listed(self, prefix: str, after: str | None, last: str | None) -> dict[str, Stamp]:
        """Return at least the keys in a span. A retry goes on from the page that failed."""
        found: dict[str, Stamp] = {}
        pages, is_sorted, reached = None, True, after

        def next_page() -> list[Any]:
            nonlocal pages
            offset = reached if is_sorted else after  # Not every kind of bucket sorts its keys.
            own, pages = (
                pages or self._store.list(prefix or None, offset=offset, chunk_size=_PAGE),
                None,
            )
            page: list[Any] = next(own, [])
            pages = own
            return page

        while page := self._asking("list", next_page):
            keys = [item["path"] for item in page]
            found.update(zip(keys, map(_stamp, page)))
            is_sorted, reached = is_sorted and keys == sorted(keys), keys[-1]
            if last and is_sorted and keys[-1] >= last:
                break
        return found

    def stamps(self, prefix: str = "") -> dict[str, Stamp] | None:
        with suppress(StorageError):  # Reading a bucket and listing it are separate rights.
            return self.listing(prefix) or {prefix: self.stamp(prefix) or Stamp()}
        return None

    def level(self, prefix: str = "") -> tuple[list[str], dict[str, Stamp]]:
        """Return the folders and the files that lie directly in a folder."""
        found = self._asking("list", lambda: self._store.list_with_delimiter(prefix or None))
        folders = [path.rpartition("/")[2] for path in found["common_prefixes"] if path]
        files = {x["path"].rpartition("/")[2]: _stamp(x) for x in found["objects"] if x["path"]}
        return [name for name in folders if not is_desktop_file(name)], without_desktop_files(files)

    def folders(self, prefix: str = "") -> list[str]:
        return sorted(self.level(prefix)[0])

    def entries(self, prefix: str = "") -> list[str]:
        def holds_a_key(folder: str) -> bool:
            path = f"{prefix}/{folder}".lstrip("/")
            return bool(self._asking("list", lambda: next(self._store.list(path, chunk_size=1), 0)))

        folders, files = self.level(prefix)
        # Some servers go on listing a folder whose keys are all gone.
        is_kept = side_by_side(holds_a_key, folders)
        return sorted([*(name for name, kept in zip(folders, is_kept) if kept), *files])

    def remove(self, keys: Iterable[str]) -> None:
        def request(batch: list[str]) -> None:
            try:
                self._store.delete(batch)
            except FileNotFoundError:  # GCS and Azure object to a key that is gone already.
                for key in batch:
                    with suppress(FileNotFoundError):
                        self._store.delete(key)

        keys = list(dict.fromkeys(keys))
        batches = [keys[first : first + _PAGE] for first in range(0, len(keys), _PAGE)]
        list(side_by_side(lambda batch: self._writing(lambda: request(batch)), batches, 8))

    def zarr_store(self, *, read_only: bool) -> Store:
        kind = _ZarrStore if self._url else ObjectStore
        return kind(self._retrying_store, read_only=read_only)


class _ZarrStore(ObjectStore):
    """Keeps its endpoint on a worker whose variables name another."""

    def __getstate__(self) -> dict[Any, Any]:
        endpoint = getattr(self.store, "config", {}).get("endpoint")
        return super().__getstate__() | {"endpoint": endpoint}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        with keeping_endpoint(state.pop("endpoint")):
            super().__setstate__(state)


def _stamp(item: Mapping[str, Any]) -> Stamp:
    return Stamp(item["size"], str(item["e_tag"] or item["last_modified"].replace(microsecond=0)))


def _status(error: Exception) -> int | None:
    """obstore gives the HTTP status only in its message."""
    found = re.search(r"non-2xx status code: (\d+)", str(error))
    return int(found[1]) if found else None


def _is_unsupported(error: Exception) -> bool:
    """obstore raises the first if conditional_put is "disabled"."""
    is_refused = _status(error) in (400, 501) and _judge(error) is Failure.FINAL
    return isinstance(error, NotImplementedError) or is_refused


def _judge(error: Exception) -> Failure:
    status, text = _status(error), str(error)
    if status in (429, 503):
        return Failure.BUSY
    if status is not None:
        # S3 answers 400 to a connection that it has waited on for too long.
        is_passing = status in (408, 500, 502, 504) or "<Code>RequestTimeout</Code>" in text
        return Failure.PASSING if is_passing else Failure.FINAL
    if "HTTP error: " not in text:
        return Failure.FINAL
    return Failure.UNREACHABLE if re.search(r"\bConnect\b", text) else Failure.PASSING
