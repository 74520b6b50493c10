"""The errors and warnings that users see, and the wording they share."""

import difflib
import importlib
import inspect
import warnings
from collections.abc import Iterable
from types import ModuleType

from streampca._secrets import scrubbed


class StreamPCAError(Exception):
    """Base of every error that streampca raises on purpose. Its message holds no credential."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(scrubbed(x) if isinstance(x, str) else x for x in parts))


class LayoutError(StreamPCAError, ValueError):
    """The dims, labels, types or weights of the data do not suit the request."""


class MissingDataError(StreamPCAError, ValueError):
    """The data has gaps, infinities or absent chunks, or too few samples."""


class PlanError(StreamPCAError, ValueError):
    """The options are invalid, or the job cannot run in the memory allowed."""


class FormatError(StreamPCAError, ValueError):
    """A file or store is damaged, foreign, or from a newer release."""


class PathNotFoundError(FormatError, FileNotFoundError):
    """Nothing is at the path."""


class PathExistsError(StreamPCAError, FileExistsError):
    """Something is at the path that may not be replaced."""


class StorageError(StreamPCAError, OSError):
    """A store cannot be reached or written."""


class SolverError(StreamPCAError, ArithmeticError):
    """The linear algebra library gave a wrong answer."""


class MissingExtraError(StreamPCAError, ImportError):
    """An optional dependency is not installed."""


class ConvergenceWarning(UserWarning):
    """Some modes are less accurate than the solver promises."""


def warn(*texts: str, category: type[Warning] = UserWarning) -> None:
    """Point at the user's own line, however deep the call."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("streampca.", "contextlib")):
        frame, level = frame.f_back, level + 1
    for text in texts:
        warnings.warn(scrubbed(text), category, stacklevel=level)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"{purpose} needs {package}, which cannot be imported ({error}). "
            f'Run pip install ".[{extra}]" in the streampca checkout.'
        ) from error


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest or "none"


def suggestion(name: object, known: Iterable[object]) -> str:
    """Return " Did you mean ...?" if a known name is close, else nothing."""
    close = difflib.get_close_matches(str(name), [str(other) for other in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def size_text(n_bytes: float) -> str:
    """Write a byte count in binary units."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if n_bytes < 1024 or unit == "PiB":
            break
        n_bytes /= 1024
    return f"{n_bytes:,.0f} {unit}" if unit == "B" or n_bytes >= 100 else f"{n_bytes:.3g} {unit}"
