"""Stream far more data than memory through the command line, on worker processes.

    python scripts/soak.py --size 1TB              # chunks are hard links to a few distinct ones
    python scripts/soak.py --size 20GB --distinct  # every chunk differs; the scores are checked too

It fails if an eigenvalue is off by 1e-6 of the largest, or all processes together pass --memory.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import zarr
from dask.utils import format_bytes, parse_bytes

import streampca

ROWS, FEATURES, K = 32_768, 256, 10
OFFSET = 280


def chunk(number: int) -> np.ndarray:
    values = np.random.default_rng(number).standard_normal((ROWS, FEATURES), np.float32)
    values *= 10 / np.sqrt(np.arange(1, FEATURES + 1, dtype=np.float32))
    values[:, 1:] += values[:, :-1] / 2
    return values + np.float32(OFFSET + number % 3)  # The chunks' means differ too.


def make_store(path: Path, n_chunks: int, n_distinct: int, compress: bool) -> np.ndarray:
    """Write the store, and return its exact leading variances."""
    array = zarr.create_array(
        path,
        shape=(n_chunks * ROWS, FEATURES),
        chunks=(ROWS, FEATURES),
        dtype="f4",
        compressors="auto" if compress else None,
    )
    scatter, total = np.zeros((FEATURES, FEATURES)), np.zeros(FEATURES)
    for number in range(n_distinct):
        array[number * ROWS : (number + 1) * ROWS] = values = chunk(number)
        copies = range(number, n_chunks, n_distinct)
        for copy in copies[1:]:
            (path / f"c/{copy}").mkdir()
            (path / f"c/{copy}/0").hardlink_to(path / f"c/{number}/0")
        shifted = values.astype(float) - OFFSET
        scatter += len(copies) * (shifted.T @ shifted)
        total += len(copies) * shifted.sum(axis=0)
    count = n_chunks * ROWS
    return np.linalg.eigvalsh(scatter - np.outer(total, total) / count)[::-1][:K] / (count - 1)


def watched(*words: object) -> tuple[float, int]:
    """Run a command. Return its seconds, and the peak resident bytes of all its processes."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "streampca", *map(str, words)], stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(
                peak,
                sum(
                    each.memory_info().rss for each in (process, *process.children(recursive=True))
                ),
            )
        time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"streampca {words[0]} failed")
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--size", type=parse_bytes, default="1TB")
    parser.add_argument("--memory", type=parse_bytes, default="2GiB")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--distinct", action="store_true")
    parser.add_argument("--compress", action="store_true", help="store the chunks with zstd")
    arguments = parser.parse_args()
    n_chunks = -(-arguments.size // (4 * ROWS * FEATURES))
    n_bytes = 4 * ROWS * FEATURES * n_chunks

    with tempfile.TemporaryDirectory(prefix="streampca-soak-") as scratch:
        data, model, scores, state = (
            Path(scratch, name) for name in ("data", "model", "scores", "state")
        )
        truth = make_store(
            data, n_chunks, n_chunks if arguments.distinct else min(7, n_chunks), arguments.compress
        )
        cluster = ("--workers", arguments.workers)
        limit = arguments.memory // (2 * arguments.workers)
        runs = {
            "fit": watched(
                "fit",
                data,
                model,
                "--n-components",
                K,
                "--checkpoint",
                state,
                "--memory-limit",
                limit,
                *cluster,
            )
        }
        found = {"eigenvalues": streampca.load(model).explained_variance.values}
        if arguments.distinct:
            runs["transform"] = watched("transform", model, data, scores, *cluster)
            found["scores' variances"] = (
                streampca.open_data(scores).astype(float).var("dim_0", ddof=1).values
            )

    for name, (seconds, peak) in runs.items():
        rate = format_bytes(int(n_bytes / seconds))
        print(
            f"{name}: {n_bytes / 1e9:,.1f} GB in {seconds:.0f} s, {rate}/s, peak "
            f"{format_bytes(peak)}"
        )
    errors = {name: np.abs(values - truth).max() / truth[0] for name, values in found.items()}
    for name, error in errors.items():
        print(f"{name}: off by {error:.1e} of the largest")
    if max(errors.values()) > 1e-6 or max(peak for _, peak in runs.values()) > arguments.memory:
        raise SystemExit("FAILED")


if __name__ == "__main__":
    main()
