"""Use HDF5 and netCDF 4 files on a file system that refuses the library's flock.

The library reads HDF5_USE_FILE_LOCKING once, when it is loaded, and netCDF has no other switch.
So there the work is done in a new process.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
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
    with suppress(ImportError, OSError), path.open("rb") as file:
        import fcntl  # Windows has none.

        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # That one says that it is taken.
    return False
