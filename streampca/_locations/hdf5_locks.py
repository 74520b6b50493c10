"""Use HDF5 and netCDF 4 files on a file system that refuses the library's flock.

The library reads HDF5_USE_FILE_LOCKING once, when it is loaded, and netCDF has no other switch.
So a command sets it at its start, and otherwise the work is done in a new process.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from streampca._errors import StorageError

Result = TypeVar("Result")
_CHILD = """
import pickle, sys
function, arguments = pickle.load(sys.stdin.buffer)
try:
    outcome = function(*arguments), None
except Exception as error:
    outcome = None, error
pickle.dump(outcome, sys.stdout.buffer)
"""


def spare_hdf5_its_locks(paths: Iterable[Path]) -> None:
    """It takes effect only if the library is yet to be loaded."""
    if any(map(refuses_flock, paths)):
        os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")


def on_hdf5(path: Path, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that opens or makes the file at `path`. It may be called twice."""
    try:
        return function(*arguments)
    except OSError:
        if not refuses_flock(path):
            raise
    settings = {
        "HDF5_USE_FILE_LOCKING": "FALSE",
        "DASK_SCHEDULER": "sync",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD],
            input=pickle.dumps((function, arguments)),
            stdout=subprocess.PIPE,
            env=os.environ | settings,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        raise StorageError(
            f"The file system of {path} refuses the locks that HDF5 takes. Set the environment "
            "variable HDF5_USE_FILE_LOCKING=FALSE before Python starts."
        ) from None
    result, error = pickle.loads(done.stdout)
    if error is not None:
        raise error
    return result


def refuses_flock(path: Path) -> bool:
    """Ask it of a file or a folder."""
    error = flock_error(path)
    return error is not None and not isinstance(error, BlockingIOError)


def flock_error(path: Path) -> OSError | None:
    """A BlockingIOError says that a writer holds the lock."""
    with suppress(ImportError, OSError, ValueError):
        import fcntl  # Windows has none.

        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error
        finally:
            os.close(descriptor)
    return None
