"""Stores of float32 near 280: up to 200 modes of variance n/j, in white noise."""

from pathlib import Path

import numpy as np
import zarr
from scipy.sparse.linalg import LinearOperator, eigsh

K = 10
WORKLOADS = {  # Shape, then chunks.
    "narrow": ((2**24, 16), (2**19, 16)),
    "tall": ((2**20, 256), (2**15, 256)),
    "fat": ((2**17, 2048), (4096, 2048)),
    "wide": ((1024, 2**18), (1024, 8192)),
    "wide-by-time": ((1024, 2**18), (32, 2**18)),
    "square": ((2**14, 2**15), (2048, 4096)),
}


def synthetic(m: int, n: int) -> np.ndarray:
    rng = np.random.default_rng(1)
    modes = np.linalg.qr(rng.standard_normal((n, min(n, 200))))[0].T.astype("f4")
    modes *= np.sqrt(n / np.arange(1.0, len(modes) + 1))[:, None]
    values = rng.standard_normal((m, len(modes)), "f4") @ modes
    for rows in np.array_split(values, 32):
        rows += rng.standard_normal(rows.shape, "f4") + np.float32(280)
    return values


def exact_variances(values: np.ndarray) -> np.ndarray:
    """Return the leading K, by Lanczos in float64."""
    anomalies = values.astype(float)
    anomalies -= anomalies.mean(axis=0)
    short = anomalies if len(anomalies) < anomalies.shape[1] else anomalies.T
    operator = LinearOperator((len(short),) * 2, lambda v: short @ (v @ short), dtype=float)
    found = eigsh(operator if len(short) > 4096 else short @ short.T, K)[0]
    return np.sort(found)[::-1] / (len(values) - 1)


def prepared(folder: Path, name: str) -> tuple[Path, np.ndarray]:
    """Return a workload's store and its exact variances, making them the first time."""
    store, answer = folder / f"{name}.zarr", folder / f"{name}.variances.npy"
    if not answer.exists():
        shape, chunks = WORKLOADS[name]
        values = synthetic(*shape)
        names = ("sample", "feature")
        zarr.create_array(
            store, name="x", data=values, chunks=chunks, dimension_names=names, overwrite=True
        )
        np.save(answer, exact_variances(values))
    return store, np.load(answer)


def chunk_files(store: Path) -> list[Path]:
    return sorted(store.glob("x/c/*/*"), key=lambda path: (int(path.parent.name), int(path.name)))


def stored_bytes(store: Path) -> int:
    return sum(path.stat().st_size for path in chunk_files(store))
