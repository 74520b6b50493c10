"""Fit distinct chunks from a slow and faulty bucket, on worker processes, killed once and resumed.

    python scripts/soak_bucket.py --size 20GB

The checkpoint and the model are in the bucket too. It fails if an eigenvalue is off by 1e-6 of
the largest, or if the two runs together fetch the data more than 1.25 times.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
from bench.bucket import options_for
from bench.distant import slow_bucket
from dask.utils import format_bytes, parse_bytes
from soak import FEATURES, ROWS, K, make_store, watched

import streampca


def bytes_sent(endpoint: str) -> int:
    """Return what the bucket has sent since it was last asked."""
    return json.load(build_opener(ProxyHandler({})).open(f"{endpoint}/tally"))["bytes"]


def kill_after(words: list[object], endpoint: str, n_bytes: int) -> int:
    """Run a command until it has fetched that much. Return what it did fetch."""
    command, sent = [sys.executable, "-m", "streampca", *map(str, words)], 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while sent < n_bytes:
        if process.poll() is not None:
            raise SystemExit("The first run ended before it could be killed.")
        time.sleep(0.25)
        sent += bytes_sent(endpoint)
    for each in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
    return sent


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--size", type=parse_bytes, default="20GB")
    parser.add_argument("--faults", type=float, default=0.02, help="the share that fails")
    arguments = parser.parse_args()
    n_chunks = -(-arguments.size // (4 * ROWS * FEATURES))
    n_bytes = 4 * ROWS * FEATURES * n_chunks

    with tempfile.TemporaryDirectory(prefix="streampca-soak-") as scratch:
        truth = make_store(Path(scratch, "data.zarr"), n_chunks, n_chunks, compress=False)
        with slow_bucket(Path(scratch), "--faults", arguments.faults) as endpoint:
            reach = options_for(endpoint)
            words: list[object] = ["fit", "s3://soak/data.zarr", "s3://soak/model.zarr"]
            words += ["--n-components", K, "--checkpoint", "s3://soak/state", "--workers", 2]
            words += ["--memory-limit", "1GiB", "--no-progress", "--storage-options"]
            words += [f"{key}={value}" for key, value in reach.items()]
            start = time.perf_counter()
            first = kill_after(words, endpoint, n_bytes // 2)
            before_kill = time.perf_counter() - start
            seconds, peak = watched(*words)
            fetches = (first + bytes_sent(endpoint)) / n_bytes
            model = streampca.load("s3://soak/model.zarr", storage_options=reach)

    error = np.abs(model.explained_variance.values - truth).max() / truth[0]
    print(
        f"{n_bytes / 1e9:.1f} GB: killed after {before_kill:.0f} s, then done in {seconds:.0f} s "
        f"with a peak of {format_bytes(peak)}. Fetched {fetches:.2f} times; off by {error:.1e}."
    )
    if error > 1e-6 or fetches > 1.25:
        raise SystemExit("FAILED")


if __name__ == "__main__":
    main()
