"""Synthetic archives as users have them: packed, masked, integer, sparse, large on both sides."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
import scipy.signal
import scipy.sparse
import xarray as xr
import zarr

from bench.measure import Bench


def maps(m: int, n: int, power: float = 1) -> Iterator[np.ndarray]:
    """Yield runs of samples of unit variance, whose modes fall as j^-power and persist in time."""
    rng, variances = np.random.default_rng(2), np.arange(1.0, n + 1) ** -power
    deviations = np.sqrt(variances / variances.mean()).astype("f4")
    step, state = max((1 << 24) // n, 1), np.zeros((1, n), "f4")
    for start in range(0, m, step):
        noise = rng.standard_normal((min(step, m - start), n), "f4")
        scores, state = scipy.signal.lfilter(
            np.float32([0.8]), np.float32([1, -0.6]), noise, 0, state
        )
        yield scipy.fft.idct(scores * deviations, norm="ortho")


def whole(m: int, n: int, power: float = 1) -> np.ndarray:
    return np.concatenate(list(maps(m, n, power)))


def _to_zarr(folder: Path, values: np.ndarray, chunks: tuple[int, ...], *dims: str) -> None:
    zarr.create_array(
        folder / "data.zarr", name="x", data=values, chunks=chunks, dimension_names=dims
    )


def _reanalysis(folder: Path, shrink: int) -> None:
    values = whole(8192 // shrink, 256 * 256).reshape(-1, 256, 256) + 280
    _to_zarr(folder, values, (4, 256, 256), "time", "y", "x_")


def _ocean(folder: Path, shrink: int) -> None:
    values = whole(3650 // shrink, 180 * 360).reshape(-1, 180, 360) + 15
    values[:, 40:148, 90:270] = np.nan
    coords = {"time": xr.date_range("2001", periods=len(values)), "lat": np.arange(180) - 89.5}
    packed = {"dtype": "i2", "scale_factor": np.float32(0.01), "_FillValue": -999, "zlib": True}
    for year, part in xr.DataArray(values, coords, ("time", "lat", "lon"), "sst").groupby(
        "time.year"
    ):
        part.to_netcdf(
            folder / f"sst_{year}.nc", encoding={"sst": packed | {"chunksizes": (1, 180, 360)}}
        )


def _cells(folder: Path, shrink: int) -> None:
    import anndata

    rng = np.random.default_rng(2)
    rates = rng.lognormal(-4.6, 1.5, 20_000)
    counts = (
        rng.poisson((rates * np.exp(x)).clip(max=20)) for x in maps(65_536 // shrink, 20_000, 1.2)
    )
    logs = [scipy.sparse.csr_matrix(np.log1p(each, dtype="f4")) for each in counts]
    anndata.AnnData(scipy.sparse.vstack(logs)).write_h5ad(folder / "x.h5ad")


def _activations(folder: Path, shrink: int) -> None:
    _to_zarr(folder, whole(32_768 // shrink, 8192), (1024, 8192), "token", "unit")


def _genotypes(folder: Path, shrink: int) -> None:
    liability = whole(2**18 // shrink, 2048, 0.5)
    counts = (liability > -0.6).astype("i1") + (liability > 0.6)
    _to_zarr(folder, counts, (8192, 2048), "variant", "person")


def _scene(folder: Path, shrink: int) -> None:
    bands = (3000 + 300 * whole(6144**2 // shrink, 12, 2)).clip(1).astype("u2")
    _to_zarr(folder, bands.T.reshape(12, -1, 6144), (1, 1024, 1024), "band", "y", "x_")


def _region(folder: Path, shrink: int) -> None:
    values = whole(2**17 // shrink, 32 * 64).reshape(-1, 32, 64) + 280
    _to_zarr(folder, values, (256, 32, 64), "time", "lat", "lon")


def _embeddings(folder: Path, shrink: int) -> None:
    np.save(folder / "x.npy", (whole(2**19 // shrink, 768) + 0.5).astype("f2"))


class Archive(NamedTuple):
    make: Callable[[Path, int], None]
    pattern: str
    k: int
    options: dict[str, Any]
    prepare: Callable[[xr.DataArray], xr.DataArray] = lambda data: data


ARCHIVES = {
    "reanalysis": Archive(
        _reanalysis, "data.zarr", 20, {"sample_dims": "time", "memory_limit": "1GiB"}
    ),
    "ocean": Archive(
        _ocean,
        "sst_*.nc",
        20,
        {"sample_dims": "time", "groupby": "time.month", "feature_weights": "coslat"},
    ),
    "cells": Archive(_cells, "x.h5ad", 50, {"sample_dims": "obs"}),
    "activations": Archive(
        _activations, "data.zarr", 50, {"sample_dims": "token", "solver": "covariance"}
    ),
    "genotypes": Archive(
        _genotypes, "data.zarr", 10, {"sample_dims": "person", "standardize": True}
    ),
    "scene": Archive(_scene, "data.zarr", 6, {"sample_dims": ("y", "x_")}),
    "region": Archive(
        _region,
        "data.zarr",
        20,
        {"sample_dims": "time"},
        lambda data: data[:, 8:24, 16:48] - 273.15,
    ),
    "embeddings": Archive(_embeddings, "x.npy", 256, {"sample_dims": "dim_0"}),
}


def made(bench: Bench, name: str, make: Callable[[Path, int], None] | None = None) -> Path:
    """Return an archive's folder, making it the first time."""
    folder = bench.folder / f"archives-{bench.shrink}" / name
    if not folder.exists():
        draft = folder.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        (make or ARCHIVES[name].make)(draft, bench.shrink)
        draft.rename(folder)
    return folder
