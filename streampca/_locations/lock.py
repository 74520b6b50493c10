"""One writer at a time for each output or checkpoint. A dead writer's lock does not block.

A writer keeps renewing a lease. The next one asks the system whether that process lives, or else
watches for a renewal. No clocks are compared.
"""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from streampca._errors import PathExistsError, StorageError
from streampca._locations.lease import Lease, is_alive, writer_of
from streampca._locations.location import Folder, Location
from streampca._locations.slots import LOCK, LockFile, LockKey, Slot

_RENEWAL_SECONDS = 3.0
_MISSED_RENEWALS = 5  # After these a writer is taken for dead.
_TRIES = 3  # A lock may come and go between two looks at it.
_CLAIM = "+"  # Ends the name of the lock on taking a lock over.
# By thread and place, so that a command can hold its outputs around the calls that write them.
_held: dict[tuple[int, str], "_Lock"] = {}


@contextmanager
def one_writer(location: Location, *, inside: bool = False) -> Iterator[None]:
    """A folder is locked from beside it, so that it can be replaced, unless `inside`."""
    key = (threading.get_ident(), location.name)
    with ExitStack() as stack:
        if key not in _held:
            slot: Slot = LockKey(location)
            if isinstance(location, Folder):
                slot = LockFile(location.path / LOCK if inside else Path(f"{location.name}.{LOCK}"))
                stack.callback(_remove_if_empty, [x for x in slot.path.parents if not x.exists()])
            _held[key] = stack.enter_context(_Lock(slot, location.name).held())
            stack.callback(_held.pop, key)
            if isinstance(slot, LockKey) and slot.lacks_conditional_put:
                warnings.warn(
                    f"The store of {location.name} has no conditional PUT, so its lock is not "
                    "atomic. Do not start two jobs that write there at the same moment.",
                    stacklevel=2,
                )
        yield


def is_lock(name: str) -> bool:
    return name.rstrip(_CLAIM) == LOCK


def confirm_lock(location: Location) -> None:
    """Raise if another writer has taken this thread for dead, and taken the place over."""
    if lock := _held.get((threading.get_ident(), location.name)):
        lock.renew()


def lock_check(location: Location) -> Callable[[], None]:
    """Return a `confirm_lock` that only reads, so that workers can call it."""
    lock = _held[threading.get_ident(), location.name]
    return _Check(lock.slot, lock.lease.token, location.name)


class _Check:
    def __init__(self, slot: Slot, token: str, place: str) -> None:
        self._slot, self._token, self._place = slot, token.encode(), place
        self._interval = 0 if isinstance(slot, LockFile) else _RENEWAL_SECONDS  # Requests cost.
        self._last = -math.inf

    def __call__(self) -> None:
        if abs(time.monotonic() - self._last) >= self._interval:
            if self._token not in (self._slot.read() or b""):
                raise _lost(self._place)
            self._last = time.monotonic()


class _Lock:
    def __init__(self, slot: Slot, place: str) -> None:
        self.slot, self._place, self.lease = slot, place, Lease()
        self._written, self._renewing = self.lease.renewed(), threading.Lock()

    @contextmanager
    def held(self) -> Iterator["_Lock"]:
        is_done = threading.Event()

        def keep_alive() -> None:
            while not is_done.wait(_RENEWAL_SECONDS):
                # The writer's next step meets these too.
                with suppress(StorageError, PathExistsError):
                    self.renew()

        with ExitStack() as stack:
            stack.callback(self.lease.end)
            self._acquire(self.slot)
            stack.callback(self._release, self.slot)
            thread = threading.Thread(target=keep_alive, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(is_done.set)
            yield self

    def renew(self) -> None:
        with self._renewing:
            fresh = self.lease.renewed()
            if not self.slot.put_if(fresh, self._written):
                # A renewal that reported a failure may have arrived all the same.
                seen = self.slot.read()
                if not (self._is_ours(seen) and self.slot.put_if(fresh, seen)):
                    raise _lost(self._place)
            self._written = fresh

    def _acquire(self, slot: Slot) -> None:
        for _ in range(_TRIES):
            seen = slot.read()
            if seen is not None:
                now = _watched(slot, seen)
                if is_alive(seen) or now not in (seen, None):
                    raise _in_use(self._place, now)
                seen = now
            if self._take(slot, seen):
                return
        raise _in_use(self._place, None)

    def _take(self, slot: Slot, abandoned: bytes | None) -> bool:
        if abandoned is None or isinstance(slot, LockKey):
            return slot.put_if(self._written, abandoned)
        # A rename replaces whatever is there. So of several waiters only the one that holds
        # this second lock may look once more, and then rename it onto the first.
        claim = LockFile(Path(slot.name + _CLAIM))
        self._acquire(claim)
        try:
            if is_unchanged := slot.read() == abandoned:
                claim.move_to(slot)
            return is_unchanged
        finally:
            self._release(claim)

    def _release(self, slot: Slot) -> None:
        with suppress(StorageError):
            if self._is_ours(slot.read()):
                slot.remove()

    def _is_ours(self, lease: bytes | None) -> bool:
        return self.lease.token.encode() in (lease or b"")


def _watched(slot: Slot, lease: bytes) -> bytes | None:
    """Return what the slot holds once it changes, or once there is no more to learn by waiting."""
    # A file with no lease in it has a writer only in the moment after it is made.
    is_blank = isinstance(slot, LockFile) and writer_of(lease) is None
    deadline = time.monotonic() + (2 if is_blank else _MISSED_RENEWALS) * _RENEWAL_SECONDS
    seen: bytes | None = lease
    while seen == lease and is_alive(lease) is None and time.monotonic() < deadline:
        time.sleep(_RENEWAL_SECONDS / 4)
        seen = slot.read()
    return seen


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _in_use(place: str, lease: bytes | None) -> PathExistsError:
    writer = writer_of(lease or b"")
    who = f" (process {writer['pid']} on {writer['host']})" if writer else ""
    return PathExistsError(
        f"Another job is writing {place}{who}. Wait for it to end, or choose another path."
    )


def _lost(place: str) -> PathExistsError:
    return PathExistsError(
        f"Another job is writing {place} or has written it, or its lock was removed. This job has "
        "stopped there and published nothing. Run it again, or choose another path."
    )
