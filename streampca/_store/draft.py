"""Write a store so that it appears whole or not at all."""

import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from streampca._errors import PathExistsError
from streampca._locations.bucket import Bucket
from streampca._locations.location import TEMPORARY, Folder, Location
from streampca._locations.lock import LOCK, confirm_lock, guarded, lock_check, lock_confirmer
from streampca._locations.permissions import (
    close_to_others,
    copy_permissions,
    copy_permissions_inside,
    make_writable,
)
from streampca._store.survey import MARKER, ROOT, Survey, at_once

SPARE = "streampca-spare"  # Holds a whole copy while a remote model is replaced.


def workplace(target: Location, is_file: bool = False) -> Location:
    """Return where the unfinished output lies."""
    if isinstance(target, Folder):
        return Folder(target.name + TEMPORARY)
    return target.beside(TEMPORARY) if is_file and isinstance(target, Bucket) else target


class Draft:
    """A store in the making. Until it is published it has no root, so nothing opens it.

    A folder is made beside its target and renamed. A remote store is made in place, and the
    chunks of a remote file lie beside it. The target must be locked by this thread.
    """

    def __init__(self, target: Location, is_file: bool = False) -> None:
        self.target, self.work = target, guarded(workplace(target, is_file), target)
        self.is_in_place = self.work.name == target.name
        self._sizes: dict[str, int | None] = {}

    @cached_property
    def found(self) -> Survey:
        """What the workplace held before this job began."""
        return Survey(self.work)

    def was_published_by(self, job: str) -> bool:
        """Whether that job was killed with nothing left to do but remove its marker."""
        if self.is_in_place:
            found = self.found
        elif isinstance(self.target, Folder) and self.target.get(MARKER) is not None:
            found = Survey(self.target)
        else:
            return False
        return found.job == job and found.root is not None

    def start(self, job: str) -> None:
        self._confirm()
        self.protect()
        if self.work.is_distant and not self.holds_leftovers():
            # The lock has shown that keys may be put, but the marker must also be removed.
            probe = f"{uuid.uuid4().hex}{TEMPORARY}"
            at_once(self.work, partial(self._mark, job), partial(self.work.remove, [probe]))
            return
        self._empty(self.found.listing if self.work.is_distant else self.work.listing())
        if job:
            self._mark(job)

    def holds_leftovers(self) -> bool:
        return bool(_stale(self.found.entries))

    def _empty(self, keys: Iterable[str]) -> None:
        self._mark("")
        stale = _stale(keys)
        self.work.remove(key for key in stale if key == ROOT)
        self.work.remove(key for key in stale if key != ROOT)
        if isinstance(self.work, Folder):
            for name in set(self.work.entries()) - {MARKER}:
                Folder(self.work.path / name).remove_whole()

    def whole_keys(self) -> set[str]:
        """List the draft, and remove what was cut short."""
        requests: list[Callable[[], object]] = [self.work.listing]
        if self.work.is_distant:  # This look at the lock then costs no time.
            requests.append(lock_confirmer(self.target))
        stored = at_once(self.work, *requests)[0]
        self.work.remove(key for key in stored if key.endswith(TEMPORARY))
        self._sizes = {key: x.size for key, x in stored.items() if not key.endswith(TEMPORARY)}
        return {key for key, size in self._sizes.items() if size != 0}

    def note(self, sizes: Mapping[str, int]) -> None:
        self._sizes |= sizes

    def sizes(self) -> Mapping[str, int | None]:
        """A bucket holds what it was last seen to, and what has been put since."""
        if isinstance(self.work, Bucket):
            return self._sizes
        return {key: stamp.size for key, stamp in self.work.listing().items()}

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

    def put_all(self, files: Mapping[str, bytes], folder: str = "") -> None:
        """The root comes last."""
        self._confirm()
        puts = [partial(self.work.put, folder + k, data) for k, data in files.items() if k != ROOT]
        if puts and isinstance(self.work, Bucket):  # The look at the lock costs no time.
            at_once(self.work, lock_confirmer(self.target), *puts)
        else:
            at_once(self.work, *puts)
        if ROOT in files:
            self.work.put(folder + ROOT, files[ROOT])
        self.note({folder + key: len(data) for key, data in files.items()})

    def _confirm(self) -> None:
        if not isinstance(self.work, Bucket):  # Its every write is guarded.
            confirm_lock(self.target)

    def publish(self) -> None:
        self._confirm()
        if not (isinstance(self.target, Folder) and isinstance(self.work, Folder)):
            return self.work.remove([MARKER])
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
        elif not self.is_in_place:
            with suppress(PathExistsError):
                self.work.remove(_stale(self._sizes))
                self.work.remove([MARKER])

    def clear(self) -> None:
        """Discard a draft that is made in place too. Whatever it was to replace is gone already."""
        if not self.is_in_place:
            return self.discard()
        confirm_lock(self.target)
        self._empty(self.work.listing())
        return self.work.remove([MARKER])

    def _mark(self, job: str) -> None:
        self.work.put(MARKER, json.dumps({"job": job}).encode())


def _stale(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if not key.startswith((MARKER, SPARE, LOCK))]
