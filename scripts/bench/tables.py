"""A fit of 2 GB of CSV, beside the bare parse of the library that reads it."""

import gzip
import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.archives import made, whole
from bench.measure import Bench, Run

_ROWS, _COLUMNS, _REPEATS = 20_000, 100, 135


def _values() -> np.ndarray:
    return whole(_ROWS, _COLUMNS).astype(float).round(4)


def _make(folder: Path, shrink: int) -> None:
    frame = pd.DataFrame(_values()).add_prefix("c")
    header, *rows = frame.to_csv(index=False).splitlines(keepends=True)
    with (folder / "numbers.csv").open("w") as plain, (folder / "ids.csv").open("w") as named:
        plain.write(header)
        named.write("id," + header)
        for repeat in range(_REPEATS // shrink):
            plain.writelines(rows)
            named.writelines(f"s{repeat}-{i},{row}" for i, row in enumerate(rows))
    with (
        (folder / "numbers.csv").open("rb") as source,
        gzip.open(folder / "numbers.csv.gz", "wb", compresslevel=1) as target,
    ):
        shutil.copyfileobj(source, target)


def bare_parse(path: Path) -> Run:
    import pyarrow.csv

    return lambda: pyarrow.csv.read_csv(path) and None


def parse_in_blocks(path: Path) -> Run:
    """The same parse, but it keeps nothing, so needs no fresh memory."""
    import pyarrow.csv

    def blocks() -> Iterator[bytes]:
        with path.open("rb") as file:
            file.readline()
            while block := file.read(1 << 20):
                yield block + file.readline()

    def run() -> None:
        options = pyarrow.csv.ReadOptions(use_threads=False, autogenerate_column_names=True)
        coming, lock = blocks(), threading.Lock()

        def parse(_: int) -> None:
            while True:
                with lock:
                    if not (block := next(coming, b"")):
                        return
                pyarrow.csv.read_csv(pyarrow.py_buffer(block), options)

        with ThreadPoolExecutor() as pool:
            list(pool.map(parse, range(os.cpu_count() or 1)))

    return run


def streampca(path: Path) -> Run:
    from streampca import fit, open_data

    def run() -> Any:
        data = open_data(path, id_column="id" if path.name == "ids.csv" else None)
        return fit(data, n_components=10, ddof=0, memory_limit="500MB").explained_variance.values

    return run


def csv_suite(bench: Bench) -> None:
    folder = made(bench, "csv", _make)
    truth = np.linalg.eigvalsh(np.cov(_values().T, ddof=0))[::-1][:10]
    for path in sorted(folder.iterdir()):
        cases = {
            "pyarrow.csv.read_csv": partial(bare_parse, path),
            "streampca": partial(streampca, path),
        }
        if path.suffix == ".csv":
            cases["the same, keeping nothing"] = partial(parse_in_blocks, path)
        bench.compare(f"{path.name}, {path.stat().st_size / 1e9:.1f} GB", cases, truth)
