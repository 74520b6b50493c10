"""Whether two paths or URLs name the same place, or one lies inside the other."""

import re
import unicodedata
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath


def overlap(a: str, b: str) -> bool:
    """Each is the name of a `Location`, so is absolute and holds no link."""
    pairs = list(zip(_parts(a), _parts(b)))
    if all(x == y for x, y in pairs):
        return True
    if "://" in a or "://" in b or any(_folded(x) != _folded(y) for x, y in pairs):
        return False
    return ignores_case(Path(*(x for x, _ in pairs)))


def _parts(name: str) -> tuple[str, ...]:
    if "://" in name:
        return tuple(re.sub("^s3a:", "s3:", name).rstrip("/").split("/"))
    if re.match(r"[A-Za-z]:[/\\]|\\\\", name):
        return PureWindowsPath(name.casefold()).parts
    return PurePosixPath(name).parts


def _folded(part: str) -> str:
    return unicodedata.normalize("NFC", part).casefold()


def ignores_case(path: Path) -> bool:
    """Ask the file system, as macOS's and those of memory cards do."""
    for each in (path, *path.parents):
        with suppress(OSError):
            if each.name != each.name.swapcase() and each.exists():
                other = each.with_name(each.name.swapcase())
                return other.exists() and each.samefile(other)
    return False
