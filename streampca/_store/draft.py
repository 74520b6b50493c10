"""Write a store so that it appears whole or not at all."""

import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from streampca._errors import PathExistsError
from streampca._locations.location import TEMPORARY, Folder, Location
from streampca._locations.lock import LOCK, confirm_lock, guarded, lock_check
from streampca._locations.permissions import (
    close_to_others,
    copy_permissions,
    copy_permissions_inside,
    make_writable,
)

ROOT = "zarr.json"
MARKER = "streampca-unfinished.json"
SPARE = "streampca-spare"  # Holds a whole copy while a remote model is replaced.


def root_metadata(location: Location) -> dict[str, Any] | None:
    """Return a store's root document, which is empty if it cannot be parsed."""
    text = location.get(ROOT)
    try:
        root = None if text is None else json.loads(text)
    except ValueError:
        return {}
    return root if root is None or isinstance(root, dict) else {}


def workplace(target: Folder) -> Folder:
    return Folder(target.name + TEMPORARY)


class Draft:
    """A store in the making. Until it is published it has no root, so nothing opens it.

    A folder is made beside its target and renamed. A remote store is made in place.
    """

    def __init__(self, target: Location) -> None:
        self.target = target
        self.work = workplace(target) if isinstance(target, Folder) else guarded(target, target)

    def job(self) -> str | None:
        """Return the key of the job that left this draft, if any did."""
        return _job_at(self.work)

    def was_published_by(self, job: str) -> bool:
        """Whether that job was killed with nothing left to do but remove its marker."""
        return _job_at(self.target) == job and self.target.get(ROOT) is not None

    def start(self, job: str) -> None:
        confirm_lock(self.target)
        self.protect()
        self._mark("")
        stale = [key for key in self.work.listing() if not key.startswith((MARKER, SPARE, LOCK))]
        self.work.remove(key for key in stale if key == ROOT)
        self.work.remove(key for key in stale if key != ROOT)
        if isinstance(self.work, Folder):
            for name in set(self.work.entries()) - {MARKER}:
                Folder(self.work.path / name).remove_whole()
        self._mark(job)

    def protect(self) -> None:
        """Keep out of the draft whoever may not read what it will replace."""
        if isinstance(self.target, Folder) and isinstance(self.work, Folder):
            olds = [x for x in (self.target.path, self.target.path / ROOT) if x.exists()]
            if olds:
                with self.work.failing_to("write"):
                    self.work.path.mkdir(0o700, exist_ok=True)
                    close_to_others(self.work.path, *olds)

    def new_file(self) -> Path:
        """Return a path that not even a writer who was taken for dead is using."""
        return Path(self.work.name, f"{uuid.uuid4().hex}{TEMPORARY}")

    def put_all(self, files: Mapping[str, bytes]) -> None:
        confirm_lock(self.target)
        for key in sorted(files, key=lambda key: key == ROOT):
            self.work.put(key, files[key])

    def publish(self) -> None:
        confirm_lock(self.target)
        if not (isinstance(self.target, Folder) and isinstance(self.work, Folder)):
            return self.target.remove([MARKER])
        target, work = self.target.path, self.work.path
        old = Folder(f"{target}.replaced{TEMPORARY}")
        old.remove_whole()
        with self.target.failing_to("write"):
            if target.exists():
                typical = target / ROOT if (target / ROOT).exists() else target
                copy_permissions_inside(target, work, typical)
                copy_permissions(target, work)
                make_writable(work)  # Until its marker is gone.
                confirm_lock(self.target)
                target.rename(old.path)
            work.rename(target)
            self.target.remove([MARKER])
            if old.path.exists():
                copy_permissions(old.path, target)
        return old.remove_whole()

    def discard(self) -> None:
        if isinstance(self.work, Folder):
            with suppress(PathExistsError):  # The draft is then another writer's.
                lock_check(self.target)()
                self.work.remove_whole()

    def clear(self) -> None:
        """Discard a remote draft too. Whatever it was to replace is gone already."""
        if isinstance(self.work, Folder):
            return self.discard()
        self.start("")
        return self.work.remove([MARKER])

    def _mark(self, job: str) -> None:
        self.work.put(MARKER, json.dumps({"job": job}).encode())


def _job_at(location: Location) -> str | None:
    marker = location.get(MARKER)
    try:
        return None if marker is None else str(json.loads(marker)["job"])
    except (ValueError, KeyError, TypeError):
        return ""  # It was cut short, so belongs to no job.
