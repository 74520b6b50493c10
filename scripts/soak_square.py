"""Fit a store that is large on both sides through the command line; kill the fit, and resume it.

    python scripts/soak_square.py --folder /scratch    # 43 GB of distinct chunks

It fails if an eigenvalue is off by 1e-6 of itself, or the process passes --memory.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import scipy.fft
import zarr
from dask.utils import format_bytes, parse_bytes

import streampca

ROWS, K = 128, 10
IDLE_BYTES = 350 << 20  # The interpreter and its libraries, which memory_limit does not count.


def make_store(path: Path, m: int, n: int) -> np.ndarray:
    """Write data of full rank whose variances are exactly as 1/j, and return the leading ones.

    The scores are columns of a Hadamard matrix, which are centred and orthogonal.
    """
    array = zarr.create_array(path, shape=(m, n), chunks=(ROWS, n), dtype="f4", compressors=None)
    columns = np.random.default_rng(0).permutation(np.arange(1, m, dtype=np.uint32))[:n]
    deviations = np.sqrt(n / np.arange(1, n + 1)).astype("f4")

    def write(start: int) -> None:
        rows = np.arange(start, start + ROWS, dtype=np.uint32)[:, None]
        signs = 1 - 2 * (np.bitwise_count(rows & columns) & 1).view(np.int8)
        values = scipy.fft.dct(signs * deviations, norm="ortho", overwrite_x=True)
        values += 280
        (path / f"c/{start // ROWS}").mkdir(parents=True)
        values.tofile(path / array.metadata.encode_chunk_key((start // ROWS, 0)))

    with ThreadPoolExecutor(psutil.cpu_count()) as pool:
        list(pool.map(write, range(0, m, ROWS)))
    return deviations[:K].astype(float) ** 2 * m / (m - 1)


def watched(words: list[object], is_time: Callable[[], bool]) -> tuple[float, int, int]:
    """Run a command until it ends or `is_time` to kill it. Return seconds, peak and bytes read."""
    start, peak, read = time.perf_counter(), 0, 0
    command = [sys.executable, "-m", "streampca", *map(str, words), "--no-progress"]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak, read = max(peak, process.memory_info().rss), process.io_counters().read_chars
        if is_time():
            process.kill()
        time.sleep(0.1)
    return time.perf_counter() - start, peak, read


def is_in_second_pass(state: Path) -> bool:
    with suppress(FileNotFoundError):
        done = json.loads((state / "checkpoint.json").read_text())["done"]
        return sum(name.startswith("pass") for name in done) > 1
    return False


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--doublings", type=int, default=17, help="there are 2**this samples")
    parser.add_argument("--memory", type=parse_bytes, default="2GiB")
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    m = 1 << arguments.doublings
    n = m * 5 // 8
    with tempfile.TemporaryDirectory(prefix="streampca-soak-", dir=arguments.folder) as scratch:
        data, model, state = (Path(scratch, name) for name in ("data", "model", "state"))
        truth = make_store(data, m, n)
        words = ["fit", data, model, "--n-components", K, "--solver", "randomized"]
        words += ["--checkpoint", state, "--memory-limit", arguments.memory - IDLE_BYTES]
        runs = {"until killed": watched(words, lambda: is_in_second_pass(state))}
        if model.exists():
            raise SystemExit("The fit ended before it could be killed. Use more data.")
        runs["resumed"] = watched(words, lambda: False)
        error = np.abs(streampca.load(model).explained_variance.values / truth - 1).max()
    print(f"{m:,} × {n:,}, {4 * m * n / 1e9:.1f} GB; error {error:.1e}")
    for name, (seconds, peak, read) in runs.items():
        print(f"{name}: {seconds:.0f} s, {read / (4 * m * n):.2f} reads, peak {format_bytes(peak)}")
    if error > 1e-6 or max(peak for _, peak, _ in runs.values()) > arguments.memory:
        raise SystemExit("FAILED")


if __name__ == "__main__":
    main()
