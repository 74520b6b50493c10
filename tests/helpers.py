"""Independent answers, and data with a known structure."""

import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from zarr.storage import LocalStore, WrapperStore

ROOT = Path(__file__).parents[1]
SOLVERS = ["covariance", "svd", "gram", "randomized"]


def real_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data file {name} is not in ../shared/data")
    return path


def decaying(m, n, seed=0, power=1.0, offset=0.0, dtype=float):
    """Samples whose j-th mode has a variance near j ** -power."""
    rng = np.random.default_rng(seed)
    rank = min(m, n)
    left = np.linalg.qr(rng.standard_normal((m, rank)))[0] * np.sqrt(m)
    right = np.linalg.qr(rng.standard_normal((n, rank)))[0]
    return (left * np.arange(1, rank + 1) ** (-power / 2) @ right.T + offset).astype(dtype)


def svd_pca(x, ddof=1, standardize=False, weights=1.0):
    """Variances, components and scores by NumPy's SVD in float64."""
    z = np.asarray(x, float)
    z = z - z[0]
    z -= z.mean(axis=0)
    if standardize:
        deviation = z.std(axis=0, ddof=ddof)
        z /= np.where(deviation > 0, deviation, 1)
    u, s, vt = np.linalg.svd(z * np.sqrt(weights), full_matrices=False)
    return s**2 / (len(z) - ddof), vt, u * s


def live(x):
    """The samples × features matrix, less the rows and columns that have no value."""
    x = np.asarray(x, float).reshape(len(x), -1)
    return x[~np.isnan(x).all(axis=1)][:, ~np.isnan(x).all(axis=0)]


def assert_variances(model, expected, tol=1e-12):
    """Hold each variance to `tol` of the largest, and to a thousand times that of itself."""
    found = model.explained_variance.values
    assert len(found) > 0
    expected = expected[: len(found)]
    assert_allclose(found, expected, rtol=0, atol=tol * expected[0])
    is_resolved = expected > 1e-6 * expected[0]
    assert_allclose(found[is_resolved], expected[is_resolved], rtol=1000 * tol)


def anomalies(x, group=None, covariates=None, weights=None):
    """Residuals of NumPy's least squares on group indicators and covariates, in float64."""
    x = np.asarray(x, float)
    group = np.zeros(len(x)) if group is None else np.asarray(group)
    design = (group[:, None] == np.unique(group)).astype(float)
    if covariates is not None:
        covariates = np.reshape(np.asarray(covariates, float), (len(x), -1))
        covariates = covariates - covariates.mean(axis=0)
        design = np.column_stack([design, covariates / covariates.std(axis=0)])
    root = np.ones((len(x), 1)) if weights is None else np.sqrt(weights)[:, None]
    for _ in range(2):  # The second round removes the rounding of the first.
        x = x - design @ np.linalg.lstsq(design * root, x * root)[0]
    return x


def assert_up_to_sign(found, expected, atol):
    """Compare modes that lie along the first axis."""
    found, expected = (np.reshape(np.asarray(x), (len(x), -1)) for x in (found, expected))
    signs = np.sign(np.nansum(found * expected, axis=1, keepdims=True))
    assert_allclose(found * signs, expected, rtol=0, atol=atol)


def field(m=48, seed=0, shape=(5, 6), name="sst", dtype=float):
    """Monthly maps in kelvin, with two land cells."""
    values = decaying(m, shape[0] * shape[1], seed, offset=280, dtype=dtype).reshape(m, *shape)
    values[:, 1, 2] = values[:, 0, 0] = np.nan
    coords = {
        "time": pd.date_range("2000-01-01", periods=m, freq="MS"),
        "lat": ("lat", np.linspace(-60, 70, shape[0]), {"units": "degrees_north"}),
        "lon": np.linspace(0.1, 300.1, shape[1]),
    }
    return xr.DataArray(values, coords, ("time", "lat", "lon"), name, {"units": "K"})


def to_zarr(data, path, **chunks):
    data.chunk(chunks).to_zarr(path, consolidated=False)
    return path


def command(*arguments, **settings):
    """Run the command line in its own process, as a user does."""
    words = [sys.executable, "-m", "streampca", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=240, **settings)


class CountingStore(WrapperStore):
    """Records the reads of one variable's chunks, and can fail after a number of them."""

    def __init__(self, path, variable="x"):
        super().__init__(path if isinstance(path, LocalStore) else LocalStore(path, read_only=True))
        self.prefix, self.reads, self.failure = f"{variable}/c/", [], None

    def __dask_tokenize__(self):
        return str(self._store)

    async def get(self, key, prototype, byte_range=None):
        if key.startswith(self.prefix):
            if self.failure and (error := self.failure(len(self.reads))):
                raise error
            self.reads.append(key)
        return await super().get(key, prototype, byte_range)


def partition(monkeypatch, **settings):
    """Overrule the planner for the rest of a test, by the Dask settings under `streampca`."""
    ours = dask.config.config.setdefault("streampca", {})
    for key, value in settings.items():
        monkeypatch.setitem(ours, key.replace("_", "-"), value)


def cut_finely(monkeypatch):
    partition(monkeypatch, tasks=5, slabs_per_chunk=3)


def calls_of(monkeypatch, owner, name):
    """Return a list that gains the arguments of each call, to see that a path is reached."""
    calls, original = [], getattr(owner, name)

    def recorded(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, recorded)
    return calls


def without_cache(monkeypatch):
    """Plan as if the data did not fit in memory."""
    partition(monkeypatch, memory_cache=False)


@contextmanager
def traced():
    """Yield an object whose `peak`, after the block, is the most bytes that the block held."""
    memory = SimpleNamespace()
    tracemalloc.start()
    try:
        yield memory
        memory.peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
