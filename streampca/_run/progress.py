"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(label: str, n_bytes: float, done: float, shown: bool | None) -> tqdm:
    """Return a bar that counts bytes. With `shown` None, it appears for long jobs at a terminal."""
    return tqdm(
        desc=label,
        total=round(n_bytes),
        initial=round(done),
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        **_settings(shown),
    )


def batch_counter(batches: Iterable[Any], shown: bool | None) -> Iterable[Any]:
    return tqdm(batches, unit=" batches", **_settings(shown))


def file_counter(files: Iterable[Any], total: int) -> Iterable[Any]:
    return tqdm(files, "opening", total, unit=" files", leave=False, **_settings(None))


def _settings(shown: bool | None) -> dict[str, Any]:
    return {
        "disable": None if shown is None else not shown,
        "delay": 2 if shown is None else 0,
        "mininterval": 0.1 if sys.stderr.isatty() else 10,  # A log needs few lines.
        "smoothing": 0.05,
    }
