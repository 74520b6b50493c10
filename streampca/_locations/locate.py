"""Find the `Location` of a path, a URL or a zarr store."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, ZipStore

from streampca._errors import MissingExtraError, PlanError
from streampca._locations.bucket import SCHEMES, Bucket
from streampca._locations.location import Folder, Location
from streampca._locations.other_store import OtherStore, on_zarr_loop
from streampca._locations.secrets import refuse_credentials, without_secrets
from streampca._locations.website import WEB_OPTIONS, WEB_SCHEMES, Website

StoreLike = str | os.PathLike[str] | Store
StorageOptions = Mapping[str, object] | None


def is_url(path: Any) -> bool:
    return isinstance(path, str) and "://" in path and not path.startswith("file://")


def locate(store: StoreLike, options: StorageOptions = None) -> Location:
    if folder := plain_folder(store):
        return folder
    if isinstance(store, ObjectStore) and hasattr(store.store, "config"):
        return Bucket.around(store.store)
    if isinstance(store, ObjectStore) and hasattr(store.store, "url"):
        return Website.around(store.store)
    if isinstance(store, Store):
        return OtherStore(store, is_distant=not _is_near(store))
    if not isinstance(store, str | os.PathLike) or not os.fspath(store):
        raise PlanError(
            f"Give a path, a URL or a zarr store, not an empty name or a {type(store).__name__}."
        )
    refuse_credentials(os.fspath(store))
    if not is_url(store):
        return Folder(os.fspath(store).removeprefix("file://"))
    url, scheme = str(store), str(store).partition(":")[0]
    if scheme in SCHEMES:
        return Bucket(url, options)
    if scheme in WEB_SCHEMES:
        has_only_fsspec = find_spec("aiohttp") and not find_spec("obstore")
        if WEB_OPTIONS.issuperset(options or ()) and not has_only_fsspec:
            return Website(url, options)
    # An asynchronous file system belongs to the first event loop that uses it.
    settings = {**(options or {}), "skip_instance_cache": True}
    try:
        opened = FsspecStore.from_url(url, storage_options=settings)
    except (ImportError, ValueError) as error:
        text = f"Cannot open {url}: {error}. Check the scheme, and install its fsspec package."
        raise MissingExtraError(without_secrets(text, options)) from None
    return OtherStore(opened, url, options, is_distant=not _is_near(opened))


def _is_near(store: Store) -> bool:
    """Whether a store is known to lie in memory or on a disk."""
    if isinstance(store, FsspecStore):
        files = getattr(store.fs, "sync_fs", store.fs)
        return isinstance(files, LocalFileSystem) or files.protocol == "memory"
    return bool(re.match(r"(\w+-)*(file|memory|zip)://", str(store)))


def plain_folder(store: Any) -> Folder | None:
    """Return the folder of a store that does nothing but hold its files."""
    if type(store) is FsspecStore and type(getattr(store.fs, "sync_fs", None)) is LocalFileSystem:
        return Folder(store.path)
    return Folder(store.root) if type(store) is LocalStore else None


def locate_input(store: Store) -> Location | None:
    """Return where the keys of a store really lie, or None if it could be anywhere."""
    # A LocalStore's text is its URL, and a wrapper only adds a word such as "logging-".
    if local := re.fullmatch(r"(?:\w+-)*file://(.+)", str(store)):
        return Folder(local[1])
    if isinstance(store, ZipStore):
        return Folder(store.path)
    if isinstance(store, FsspecStore):
        files = getattr(store.fs, "sync_fs", store.fs)
        if isinstance(files, LocalFileSystem):
            return Folder(store.path)
        url = files.unstrip_protocol(store.path).replace("gcs://", "gs://")
        is_final = url.partition(":")[0] in (*SCHEMES, "http", "https", "memory")
        return OtherStore(store, url.replace("memory:///", "memory://")) if is_final else None
    return locate(store) if isinstance(store, ObjectStore | MemoryStore) else None


def open_zip(path: str) -> Store:
    """Open for reading only: a writable one that reached a worker would truncate the file."""
    return on_zarr_loop(ZipStore.open(path, mode="r"))
