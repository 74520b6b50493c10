"""Where a lease is kept: in a file, or under a key of a store.

A file needs only exclusive creation and rename. The system's own locks are of no use: many
parallel file systems refuse them, and some grant them on every node at once.
"""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from streampca._locations.bucket import Bucket
from streampca._locations.location import Location, failing_to

LOCK = "streampca.lock"


class LockKey:
    def __init__(self, location: Location) -> None:
        self.location, self.name = location, f"{location.name}/{LOCK}"

    @property
    def lacks_conditional_put(self) -> bool:
        return isinstance(self.location, Bucket) and not self.location.has_conditional_put

    def read(self) -> bytes | None:
        return self.location.get(LOCK)

    def read_once(self) -> bytes | None:
        assert isinstance(self.location, Bucket)
        return self.location.get_once(LOCK)

    def hurried(self, seconds: float) -> "LockKey":
        place = self.location
        return LockKey(place.hurried(seconds)) if isinstance(place, Bucket) else self

    def put_if(self, lease: bytes, expected: bytes | None) -> bool:
        return self.location.put_if(LOCK, lease, expected)

    def remove(self) -> None:
        self.location.remove([LOCK])


class LockFile:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)

    def read(self) -> bytes | None:
        """A file that is empty, or may not be read, is told from the next by its time."""
        with suppress(OSError), self.path.open("rb") as file:
            if lease := file.read(4096):
                return lease
        with self._failing_to("read"), suppress(FileNotFoundError, NotADirectoryError):
            return str(self.path.lstat().st_mtime_ns).encode()
        return None

    def put_if(self, lease: bytes, expected: bytes | None) -> bool:
        """Create the file, or renew one's own in place."""
        with self._failing_to("write"):
            if expected is None:
                return self._create(lease)
            with suppress(FileNotFoundError), self.path.open("r+b") as file:
                if file.read(4096) == expected:
                    file.seek(0)
                    file.write(lease)
                    return True
        return False

    def _create(self, lease: bytes) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = self.path.open("xb")
        except (FileExistsError, FileNotFoundError):  # The last writer may remove the folder.
            return False
        try:
            with file:
                file.write(lease)
        except OSError:
            self.path.unlink()
            raise
        with suppress(OSError):
            self.path.chmod(0o644)  # Other users must see whether it is renewed.
        return True

    def move_to(self, other: "LockFile") -> None:
        advice = "Its writer has ended. Remove it, or ask its owner to."
        with failing_to("take over the lock", other.name, advice):
            self.path.replace(other.path)

    def remove(self) -> None:
        with self._failing_to("remove"):
            self.path.unlink(missing_ok=True)

    def _failing_to(self, verb: str) -> AbstractContextManager[None]:
        return failing_to(verb, self.name, "Check the path, its permissions and the free space.")


Slot = LockKey | LockFile
