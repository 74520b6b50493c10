"""One writer at a time for each output or checkpoint. A dead writer's lock does not block."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from streampca._errors import PathExistsError, StorageError
from streampca._locations.location import Folder, Location

LOCK = "streampca.lock"
_RENEWAL_SECONDS = 3.0
_MISSED_RENEWALS = 5  # After these a writer is taken for dead.
# By thread and place, so that a command can hold its outputs around the calls that write them.
_held: dict[tuple[int, str], Callable[[], None] | None] = {}


@contextmanager
def one_writer(location: Location, *, inside: bool = False) -> Iterator[None]:
    """A folder is locked from beside it, so that it can be replaced, unless `inside`."""
    key = (threading.get_ident(), location.name)
    with ExitStack() as stack:
        if key not in _held:
            is_local = isinstance(location, Folder)
            path = Path(location.name, LOCK) if inside else Path(f"{location.name}.{LOCK}")
            _held[key] = stack.enter_context(
                _locked(location, path) if is_local else _leased(location)
            )
            stack.callback(_held.pop, key)
        yield


def confirm_lock(location: Location) -> None:
    """Raise if another writer has taken this thread for dead, and taken the place over."""
    if renew := _held.get((threading.get_ident(), location.name)):
        renew()


@contextmanager
def _locked(location: Location, path: Path) -> Iterator[None]:
    """The system frees a file's lock when its process ends."""
    lock, made = FileLock(path, blocking=False), [x for x in path.parents if not x.exists()]
    with location.failing_to("write"):
        try:
            lock.acquire()
        except Timeout:
            raise _in_use(location) from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()  # While it is held: whoever is opening it sees that, and tries again.
            for folder in made:
                folder.rmdir()  # If nothing was written.
        lock.release()


@contextmanager
def _leased(location: Location) -> Iterator[Callable[[], None]]:
    """A key is rewritten by conditional put while its writer lives. No clocks are compared."""
    lease = seen = location.get(LOCK)
    deadline = time.monotonic() + _MISSED_RENEWALS * _RENEWAL_SECONDS
    while seen is not None and seen == lease and time.monotonic() < deadline:
        time.sleep(_RENEWAL_SECONDS / 4)
        seen = location.get(LOCK)
    lease = lease if seen else None
    renewing, is_done = threading.Lock(), threading.Event()

    def renew() -> None:
        nonlocal lease
        with renewing:
            if not location.put_if(LOCK, fresh := uuid.uuid4().bytes, lease):
                raise _in_use(location)
            lease = fresh

    def keep_alive() -> None:
        while not is_done.wait(_RENEWAL_SECONDS):
            with suppress(StorageError, PathExistsError):  # The writer's next step meets it too.
                renew()

    renew()
    thread = threading.Thread(target=keep_alive, daemon=True)
    thread.start()
    try:
        yield renew
    finally:
        is_done.set()
        thread.join()
        with suppress(StorageError):
            location.remove([LOCK] * (location.get(LOCK) == lease))


def _in_use(location: Location) -> PathExistsError:
    return PathExistsError(
        f"Another job is writing {location.name}. Wait for it to end, or choose another path."
    )
