"""S3, Google Cloud Storage and Azure, through obstore."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any

from zarr.abc.store import Store
from zarr.storage import ObjectStore

from streampca._errors import PlanError, StorageError, require
from streampca._locations.aws import with_aws_identity
from streampca._locations.location import (
    Location,
    Stamp,
    expanded,
    is_desktop_file,
    without_desktop_files,
)
from streampca._locations.secrets import refuse_credentials
from streampca._secrets import BUCKET_SCHEMES, without_secrets

SCHEMES = BUCKET_SCHEMES
# Users know these options by the names that xarray and fsspec give them.
_RENAMED = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "requester_pays": "request_payer",
}
_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 2}
_RETRIES = {"max_retries": 8, "backoff": _BACKOFF, "retry_timeout": timedelta(minutes=3)}


class Bucket(Location):
    """obstore retries timeouts, dropped connections and server errors by itself."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        refuse_credentials(url)
        if not url.partition("://")[2]:
            raise PlanError(
                "The URL names no bucket. A bucket's name takes no pattern, and credentials go in "
                "storage_options (--storage-options)."
            )
        stores = require("obstore.store", "cloud", f"Opening {url.partition(':')[0]}:// URLs")
        self.name, self.options = without_secrets(url).rstrip("/"), options
        with self.failing_to("open"):
            self._store = stores.from_url(url, **_settings(url, options or {}))

    @classmethod
    def around(cls, store: Any) -> "Bucket":
        """Wrap an obstore store that is already open."""
        bucket = cls.__new__(cls)
        bucket._store = store
        scheme = {"S3Store": "s3", "GCSStore": "gs"}.get(type(store).__name__, "az")
        config = getattr(store, "config", {})
        name = config.get("bucket") or config.get("container_name")
        bucket.name = f"{scheme}://{name}/{getattr(store, 'prefix', None) or ''}".rstrip("/")
        return bucket

    def get(self, key: str) -> bytes | None:
        with self.failing_to("read"):
            try:
                return bytes(self._store.get(key).bytes())
            except FileNotFoundError:
                return None

    def get_range(self, key: str, start: int, stop: int) -> bytes:
        with self.failing_to("read"):
            return bytes(self._store.get_range(key, start=start, end=stop))

    def stamp(self, key: str) -> Stamp | None:
        with self.failing_to("read"):
            try:
                return _stamp(self._store.head(key))
            except FileNotFoundError:
                return None

    def put(self, key: str, data: bytes | memoryview) -> None:
        with self.failing_to("write"):
            self._store.put(key, data)

    def put_if(self, key: str, data: bytes, expected: bytes | None) -> bool:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        refusals = (AlreadyExistsError, PreconditionError, FileNotFoundError)
        with self.failing_to("write"), suppress(*refusals):
            mode: Any = "create"
            if expected is not None:
                found = self._store.get(key)
                mode = {k: v for k, v in found.meta.items() if v and k in ("e_tag", "version")}
                if bytes(found.bytes()) != expected:
                    return False
            self._store.put(key, data, mode=mode)
            return True
        return self.get(key) == data  # A retry may have been refused for its own first try.

    def listing(self, prefix: str = "") -> dict[str, Stamp]:
        with self.failing_to("list"):
            found = self._store.list(prefix or None, chunk_size=1000).collect()
        # Consoles and sync tools leave an empty key for each folder, which obstore names as one.
        folders = {str(parent) for x in found for parent in PurePosixPath(x["path"]).parents}
        found = [x for x in found if x["size"] or x["path"].rstrip("/") not in folders]
        start = len(prefix) + bool(prefix)
        return without_desktop_files({item["path"][start:]: _stamp(item) for item in found})

    def stamps(self, prefix: str = "") -> dict[str, Stamp] | None:
        with suppress(StorageError):  # Reading a bucket and listing it are separate rights.
            return self.listing(prefix) or {prefix: self.stamp(prefix) or Stamp()}
        return None

    def entries(self, prefix: str = "") -> list[str]:
        with self.failing_to("list"):
            found = self._store.list_with_delimiter(prefix or None)
        # Some servers go on listing a folder whose keys are all gone.
        folders = [
            path
            for path in found["common_prefixes"]
            if next(self._store.list(path, chunk_size=1), None)
        ]
        paths = [*folders, *(item["path"] for item in found["objects"])]
        names = [path.rpartition("/")[2] for path in paths if path]
        return sorted(name for name in names if not is_desktop_file(name))

    def remove(self, keys: Iterable[str]) -> None:
        """GCS and Azure object to a key that is gone already."""
        keys = list(dict.fromkeys(keys))
        with self.failing_to("write"):
            try:
                self._store.delete(keys)
            except FileNotFoundError:
                for key in keys:
                    with suppress(FileNotFoundError):
                        self._store.delete(key)

    def zarr_store(self, *, read_only: bool) -> Store:
        return ObjectStore(self._store, read_only=read_only)


def _stamp(item: Mapping[str, Any]) -> Stamp:
    return Stamp(item["size"], str(item["e_tag"] or item["last_modified"]))


def _settings(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    given = {**options.get("client_kwargs", {}), **options}
    given.pop("client_kwargs", None)
    if url.startswith("gs") or given.get("token") == "anon":
        given |= _google_identity(given.pop("token", None))
    settings = {_RENAMED.get(key, key).removeprefix("aws_"): value for key, value in given.items()}
    client = dict(settings.pop("client_options", {}))
    if url.startswith("s3"):
        settings = with_aws_identity(settings)
    if str(settings.get("endpoint")).startswith("http://"):
        client.setdefault("allow_http", True)
    if url.startswith("gs") and "endpoint" in settings:
        settings["base_url"] = settings.pop("endpoint")
    return {"retry_config": _RETRIES, "client_options": client, **settings}


def _google_identity(token: Any) -> dict[str, Any]:
    """Take `token` as gcsfs does: a word, a JSON key file or an access token."""
    if token in (None, "google_default", "cloud"):  # obstore looks in the same places.
        return {}
    if token == "anon":
        return {"anon": True}
    if str(token).endswith(".json"):
        return {"application_credentials": str(expanded(token))}
    return {"bearer_token": token}
