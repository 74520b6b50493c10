"""Fits whose files are not in the page cache, with and without reading ahead."""

import os
from functools import partial
from pathlib import Path

from bench.archives import made
from bench.distant_archives import DISTANT_ARCHIVES
from bench.measure import Bench, Run


def _evict(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _fit(folder: Path, is_cold: bool, reads_ahead: bool = True) -> Run:
    from streampca import fit, open_data

    archive = DISTANT_ARCHIVES[folder.name]
    if is_cold:
        _evict(folder)
    if not reads_ahead:
        os.posix_fadvise = lambda *_: None

    def run() -> None:
        fit(open_data(folder / archive.pattern), n_components=archive.k, **archive.options)

    return run


def cold_suite(bench: Bench) -> None:
    for name in ("tall", "shards", "vectors"):
        folder = made(bench, name, DISTANT_ARCHIVES[name].make)
        cases = {
            "cold": partial(_fit, folder, True),
            "cold, with no reading ahead": partial(_fit, folder, True, False),
            "from the page cache": partial(_fit, folder, False),
        }
        bench.compare(name, cases)
