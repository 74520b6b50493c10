"""Time fits on a GPU beside the bare cuBLAS product, and cuML if it is installed.

python scripts/benchmark_gpu.py --gib 16
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import cupy
import dask.array as da
import numpy as np
from dask import delayed

from streampca import accumulate, fit

K = 10


def best_seconds(cases: dict[str, Callable[[], Any]]) -> dict[str, float]:
    best = dict.fromkeys(cases, np.inf)
    for _ in range(3):
        for name, run in cases.items():
            start = time.perf_counter()
            run()
            cupy.cuda.Device().synchronize()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def report(title: str, cases: dict[str, Callable[[], Any]]) -> None:
    print(title)
    times = best_seconds(cases)
    for name, seconds in times.items():
        print(
            f"  {name:32}{seconds:8.3f} s {seconds / next(iter(times.values())):6.2f}×", flush=True
        )


def products(blocks: list[Any]) -> None:
    for block in map(cupy.asarray, blocks):
        block.T @ block


def measure(n: int, n_bytes: int) -> None:
    rows = (1 << 30) // (4 * n)
    rng, scale = cupy.random.default_rng(0), cupy.arange(1, n + 1, dtype="f4") ** -0.5
    x = cupy.empty((rows * (n_bytes >> 30), n), "f4")
    blocks = [x[start : start + rows] for start in range(0, len(x), rows)]
    for block in blocks:
        block[...] = rng.standard_normal(block.shape, dtype="f4") * scale + 280
    data = da.concatenate(
        [da.from_delayed(delayed(block), block.shape, meta=block[:0]) for block in blocks]
    )

    centred = (block.astype(float) - 280 for block in blocks)
    scatter, total = (sum(parts) for parts in zip(*((c.T @ c, c.sum(axis=0)) for c in centred)))
    truth = np.linalg.eigvalsh((scatter - cupy.outer(total, total) / len(x)).get())[::-1][:K] / (
        len(x) - 1
    )
    error = np.abs(fit(data, n_components=K).explained_variance.values - truth).max() / truth[0]
    cases = {
        "bare product": partial(products, blocks),
        "the pass (accumulate)": partial(accumulate, data),
        "fit": partial(fit, data, n_components=K),
    }
    if find_spec("cuml"):
        from cuml import PCA

        cases["cuML"] = lambda: PCA(n_components=K).fit(x)
    report(f"{len(x):,} × {n:,} on the device; error {error:.0e} of the largest eigenvalue", cases)

    host = x[: 4 * rows].get()
    cases = {
        "bare copy and product": partial(products, np.split(host, 32)),
        'fit, device="gpu"': partial(fit, host, n_components=K, device="gpu"),
        'fit, device="cpu"': partial(fit, host, n_components=K),
    }
    report(f"{len(host):,} × {n:,} in host memory", cases)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=16, help="size of the data on the device")
    parser.add_argument("--features", type=int, nargs="+", default=[256, 2048])
    arguments = parser.parse_args()
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    for features in arguments.features:
        measure(features, arguments.gib << 30)
        cupy.get_default_memory_pool().free_all_blocks()
