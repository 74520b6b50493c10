"""One writer at a time for each output or checkpoint. A dead writer's lock does not block.

A writer keeps renewing a lease. The next one asks the system whether that process lives, or else
watches for a renewal. No clocks are compared.

A request costs time, so in a store a lease that was seen to be ours is trusted for a while. That
while is over before whoever takes the lock can begin to write.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from streampca._errors import PathExistsError, PlanError, StorageError, warn
from streampca._locations.bucket import Bucket
from streampca._locations.lease import Lease, is_alive, writer_of
from streampca._locations.location import TEMPORARY, Folder, Location
from streampca._locations.slots import LOCK, LockFile, LockKey, Slot

Place = TypeVar("Place", bound=Location)
_RENEWAL_SECONDS = 3.0
_MISSED_RENEWALS = 5  # After these a writer is taken for dead.
_LOOKS_PER_RENEWAL = 4
_TRIES = 3  # A lock may come and go between two looks at it.
_CLAIM = "+"  # Ends the name of the lock on taking a lock over.
# By thread and place, so that a command can hold its outputs around the calls that write them.
_held: dict[tuple[int, str], "_Lock"] = {}
_trusted_until: dict[str, float] = {}  # By token, on the wall clock, which runs on in sleep.


@contextmanager
def one_writer(
    location: Location, *, inside: bool = False, is_file: bool = False
) -> Iterator[None]:
    """A folder is locked from beside it, so that it can be replaced, unless `inside`.

    A file in a bucket is locked in its draft, as some stores take no key below another.
    """
    refuse_website(location)
    key = (threading.get_ident(), location.name)
    with ExitStack() as stack:
        if key not in _held:
            slot: Slot = LockKey(location)
            if is_file and isinstance(location, Bucket):
                slot = LockKey(location.beside(TEMPORARY))
            if isinstance(location, Folder):
                slot = LockFile(location.path / LOCK if inside else Path(f"{location.name}.{LOCK}"))
                stack.callback(_remove_if_empty, [x for x in slot.path.parents if not x.exists()])
            _held[key] = stack.enter_context(_Lock(slot, location.name).held())
            stack.callback(_held.pop, key)
            if isinstance(slot, LockKey) and slot.lacks_conditional_put:
                warn(
                    f"The store of {location.name} has no conditional PUT, so its lock is not "
                    "atomic. Do not start two jobs that write there at the same moment."
                )
        yield


def refuse_website(location: Location) -> None:
    if location.name.lower().startswith(("http://", "https://")):
        raise PlanError(
            f"Cannot write {location.name}: a web address can only be read. Give a local path, or "
            "a bucket's own URL (s3://, gs:// or az://) with any endpoint_url in storage_options."
        )


def is_lock(name: str) -> bool:
    return name.rstrip(_CLAIM) == LOCK


def confirm_lock(location: Location) -> None:
    """Raise if another writer has taken this thread for dead, and taken the place over."""
    lock_confirmer(location)()


def lock_confirmer(location: Location) -> Callable[[], None]:
    """Return this thread's `confirm_lock`, for another thread to call."""
    lock = _held.get((threading.get_ident(), location.name))
    if lock is None:
        return lambda: None
    return lock.check.afresh if isinstance(location, Bucket) else lock.renew


def lock_check(location: Location) -> Callable[[], None]:
    """Return a `confirm_lock` that at most reads, so that workers can call it for every chunk."""
    return _held[threading.get_ident(), location.name].check


def guarded(place: Place, locked: Location) -> Place:
    """Return a place where a write that is retried through an outage ends with the lease."""
    lock = _held.get((threading.get_ident(), locked.name))
    return place.guarded(lock.check.in_request) if lock and isinstance(place, Bucket) else place


class _Check:
    def __init__(self, slot: Slot, token: str, place: str) -> None:
        self._slot, self._token, self._place = slot, token, place

    def __call__(self) -> None:
        if not self.is_trusted():
            self.afresh()

    def afresh(self) -> None:
        self._look(self._slot.read)

    def in_request(self) -> None:
        assert isinstance(self._slot, LockKey)
        if not self.is_trusted():
            self._look(self._slot.read_once)

    def _look(self, read: Callable[[], bytes | None]) -> None:
        asked = time.time()
        if self._token.encode() not in (read() or b""):
            self.distrust()
            raise _lost(self._place)
        self.trust(asked + _RENEWAL_SECONDS)

    def is_trusted(self) -> bool:
        # The upper bound is for a clock that was set back.
        return 0 < _trusted_until.get(self._token, 0) - time.time() <= 2 * _RENEWAL_SECONDS

    def trust(self, until: float) -> None:
        if isinstance(self._slot, LockKey):
            _trusted_until[self._token] = max(until, _trusted_until.get(self._token, 0))

    def distrust(self) -> None:
        _trusted_until.pop(self._token, None)


class _Lock:
    def __init__(self, slot: Slot, place: str) -> None:
        self.slot, self._place, self.lease = slot, place, Lease()
        self._written, self._renewing = self.lease.renewed(), threading.Lock()
        self.check = _Check(slot, self.lease.token, place)
        # A busy server is sent few requests at once, and a renewal cannot wait for its turn.
        self._hurried = slot.hurried(_RENEWAL_SECONDS) if isinstance(slot, LockKey) else slot

    @contextmanager
    def held(self) -> Iterator["_Lock"]:
        is_done = threading.Event()

        def keep_alive() -> None:
            while not is_done.wait(_RENEWAL_SECONDS):
                # The writer's next step meets these too.
                with suppress(StorageError, PathExistsError):
                    self.renew()

        def release(error_kind: object, *_: object) -> None:
            if error_kind:  # The store may be what failed, so it is not waited for.
                self.check.distrust()
                self._release(self._hurried)
            else:
                self._release(self.slot)

        with ExitStack() as stack:
            stack.callback(self.lease.end)
            stack.callback(self.check.distrust)
            self._acquire(self.slot)
            stack.push(release)
            thread = threading.Thread(target=keep_alive, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(is_done.set)
            yield self

    def renew(self) -> None:
        with self._renewing:
            slot, fresh, asked = self._hurried, self.lease.renewed(), time.time()
            if not slot.put_if(fresh, self._written):
                # A renewal that reported a failure may have arrived all the same.
                seen = slot.read()
                if not (self._is_ours(seen) and slot.put_if(fresh, seen)):
                    self.check.distrust()
                    raise _lost(self._place)
            self._written = fresh
            self.check.trust(asked + 2 * _RENEWAL_SECONDS)

    def _acquire(self, slot: Slot) -> None:
        for _ in range(_TRIES):
            seen = slot.read()
            if seen is not None:
                now = _watched(slot, seen)
                if is_alive(seen) or now not in (seen, None):
                    raise _in_use(self._place, now)
                seen = now
            asked = time.time()
            if self._take(slot, seen):
                self.check.trust(asked + 2 * _RENEWAL_SECONDS)
                if isinstance(slot, LockKey) and seen and is_alive(seen) is None:
                    time.sleep(_RENEWAL_SECONDS)  # The last writer may still trust its lease.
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
        with suppress(StorageError, PathExistsError):
            if isinstance(slot, LockKey) and isinstance(slot.location, Bucket):
                # A late retry must not remove the next writer's lock.
                slot.location.guarded(self.check.in_request).remove([LOCK])
            elif self._is_ours(slot.read()):
                slot.remove()

    def _is_ours(self, lease: bytes | None) -> bool:
        return self.lease.token.encode() in (lease or b"")


def _watched(slot: Slot, lease: bytes) -> bytes | None:
    """Return what the slot holds once it changes, or once there is no more to learn by waiting."""
    # A file with no lease in it has a writer only in the moment after it is made.
    is_blank = isinstance(slot, LockFile) and writer_of(lease) is None
    seen: bytes | None = lease
    # Looks are counted and not timed, since nobody can renew a lease while the store is down.
    for _ in range((2 if is_blank else _MISSED_RENEWALS) * _LOOKS_PER_RENEWAL):
        if seen != lease or is_alive(lease) is not None:
            break
        time.sleep(_RENEWAL_SECONDS / _LOOKS_PER_RENEWAL)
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
