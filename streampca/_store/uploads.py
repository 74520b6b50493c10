"""An output that is one object in a bucket: made in a folder here, and then sent whole."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from streampca._locations.bucket import Bucket
from streampca._locations.location import Folder, Location, failing_to
from streampca._locations.lock import confirm_lock, guarded
from streampca._locations.threads import side_by_side
from streampca._math.digest import digest
from streampca._store.ownership import (
    SEAL_ATTRIBUTE,
    check_object,
    object_seal,
    seal_beside,
    seal_of_stamp,
)
from streampca._store.survey import at_once

_MOST_BYTES = 256 << 20  # In flight from a draft.
_MOST_AT_ONCE = 64
_ADVICE = "It passes through a temporary folder here. Set TMPDIR to one with room for it."


@contextmanager
def staging(remote: Location) -> Iterator[Path]:
    """Yield a private folder, and remove those that killed jobs left for the same URL."""
    prefix = f"streampca-{digest(remote.name)[:16]}-"
    with failing_to("copy", remote.name, _ADVICE, remote.options):
        for left in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
            pid = left.name.removeprefix(prefix).partition("-")[0]
            if pid.isdecimal() and not psutil.pid_exists(int(pid)):
                shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-") as folder:
            yield Path(folder)


def copy_of_draft(work: Location, keys: Collection[str], chunk_bytes: int, path: Path) -> Folder:
    """The writers of files read a chunk at a time, and each read would wait for the network."""

    def copy(key: str) -> None:
        data = work.get(key)
        if data is None:
            with work.failing_to("read"):
                raise FileNotFoundError(f"{key} has gone")
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        (path / key).write_bytes(data)

    path.mkdir()
    list(side_by_side(copy, keys, min(_MOST_BYTES // max(chunk_bytes, 1), _MOST_AT_ONCE)))
    return Folder(path)


def upload(
    path: Path, target: Bucket, kind: str, overwrite: bool, sidecars: Collection[str] = ()
) -> None:
    """Put a whole file in its place, sealed as ours, with the files that belong beside it."""
    folder, key = target.parent()
    folder = guarded(folder, target)
    confirm_lock(target)
    replaces = check_object(target, kind, overwrite)  # It may have changed in the meantime.
    made = [suffix for suffix in sidecars if Path(f"{path}{suffix}").exists()]
    # One that is there and was not made describes a file that is no more.
    stale = partial(folder.remove, [key + suffix for suffix in sidecars if suffix not in made])
    beside = [stale, *(partial(folder.put_file, key + x, Path(f"{path}{x}")) for x in made)]
    if not replaces:  # But an old file keeps its own for as long as the upload takes.
        at_once(folder, *beside)
    seal = object_seal(target, kind, path.stat().st_size)
    folder.put_file(key, path, {SEAL_ATTRIBUTE: seal})
    found, *_ = at_once(folder, partial(folder.head, key), *(beside if replaces else ()))
    if found and found.attributes.get(SEAL_ATTRIBUTE) != seal:  # Not every store keeps metadata.
        folder.put(seal_beside(key), seal_of_stamp(target, kind, found.stamp))
