"""Name the file in whatever its library raises, and say what may be wrong with it."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streampca._errors import FormatError, StreamPCAError
from streampca._locations.hdf5_locks import flock_error, refuses_flock
from streampca._locations.secrets import cause_of

_SIGNATURES = {  # A file's first bytes, the suffixes that go with them, and what to say otherwise.
    b"PK\x03\x04": ((".zip", ".npz"), "It is a zip archive. Unzip it, and open what is inside."),
    b"\x1f\x8b": ((".gz",), "It is compressed with gzip. Decompress it first."),
    b"\x0e\x03\x13\x01": ((), "It is HDF4. Convert it, as with h4toh5 or gdal_translate."),
    b"GRIB": ((".grib", ".grib2", ".grb", ".grb2"), "It is GRIB. Give it the suffix .grib."),
    b"<": ((), "It is a web page, such as a failed download leaves. Download it again."),
}


@contextmanager
def reading(name: str, first_bytes: Callable[[int], bytes] | None = None) -> Iterator[None]:
    try:
        yield
    except (StreamPCAError, MemoryError):
        raise
    except Exception as error:  # Each library has its own kinds.
        head = b""
        with suppress(OSError, StreamPCAError):
            head = first_bytes(4) if first_bytes else b""
        advice = _advice(name, head, error)
        raise FormatError(f"Cannot read {name}: {cause_of(error)}. {advice}") from None


def _advice(name: str, head: bytes, error: Exception) -> str:
    for signature, (suffixes, advice) in _SIGNATURES.items():
        if head.startswith(signature) and not name.lower().endswith(suffixes):
            return advice
    if (
        isinstance(error, BlockingIOError)
        or "unable to lock" in str(error).lower()
        or isinstance(flock_error(Path(name)), BlockingIOError)  # netCDF's error is nameless.
    ):
        return "Another program has it open for writing. Close it there, or wait."
    if head.startswith(b"\x89HDF") and refuses_flock(Path(name)):
        return "Its file system has no locks. Set HDF5_USE_FILE_LOCKING=FALSE before Python starts."
    if getattr(error, "errno", None) == errno.EMFILE:
        return "Raise the limit on open files, as with ulimit -n."
    if isinstance(error, PermissionError):
        return "Check its permissions."
    if isinstance(error, TypeError | AttributeError | NameError | AssertionError):
        return (
            f"The file may be sound: the reader met something unexpected ({type(error).__name__})."
        )
    return "It may be truncated, damaged or of another format; check it against the original."
