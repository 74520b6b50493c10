"""Projection, anomalies, and the formats other than zarr."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.sparse
import xarray as xr
from numcodecs import Zstd

from bench import fits
from bench.measure import Bench, Run
from bench.workloads import K, chunk_files, prepared, stored_bytes, synthetic


def _bare_projection(store: Path, out: Path) -> Run:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    matrix = np.random.default_rng(0).standard_normal((256, K), np.float32)

    def project(path: Path) -> None:
        (out / path.parent.name).write_bytes(
            Zstd().encode(fits.decoded(path).reshape(-1, 256) @ matrix)
        )

    return partial(fits.on_every_core, project, chunk_files(store))


def _projection(store: Path, out: Path) -> Run:
    from streampca import fit, write

    shutil.rmtree(out, ignore_errors=True)
    model = fit(fits.opened(store)[:5000], n_components=K)
    return lambda: write(model.transform(fits.opened(store)), out)


def transform_suite(bench: Bench) -> None:
    store, _ = prepared(bench.folder, "tall")
    out = bench.folder / "scores"
    cases = {
        "read, product, write": partial(_bare_projection, store, out),
        "streampca": partial(_projection, store, out),
    }
    bench.compare("transform of tall to zarr", cases, stored_bytes=stored_bytes(store))


def _analysis(store: Path, **options: Any) -> Run:
    from streampca import fit

    def run() -> None:
        fit(fits.opened(store), sample_dims="time", n_components=K, **options)

    return run


def _groupby_then_xeofs(store: Path) -> Run:
    from xeofs.single import EOF

    def run() -> None:
        months = fits.opened(store).groupby("time.month")
        anomalies = (months - months.mean()).drop_vars("month").chunk(time="auto")
        trend = xr.polyval(
            anomalies.time, anomalies.polyfit("time", 1, skipna=False).polyfit_coefficients
        )
        EOF(K, use_coslat=True, random_state=0).fit(
            anomalies - trend, "time"
        ).explained_variance().load()

    return run


def _maps(folder: Path) -> Iterator[tuple[str, Path, int]]:
    """Yield the title, store and size of tall and of wide maps."""
    layouts = {
        "hourly": (2**18, (24, 42), "h", {"time": 8192}),
        "monthly": (1024, (360, 720), "MS", {"lat": 12}),
    }
    for name, (m, (ny, nx), step, chunks) in layouts.items():
        store = folder / f"{name}.zarr"
        if not store.exists():
            coords = {
                "time": xr.date_range("1940", periods=m, freq=step),
                "lat": np.linspace(-89, 89, ny),
                "lon": np.arange(nx) * 360 / nx,
            }
            data = xr.DataArray(synthetic(m, ny * nx).reshape(m, ny, nx), coords, name="x")
            data.chunk(chunks).to_zarr(store, consolidated=False)
        size = sum(path.stat().st_size for path in store.glob("x/c/*/*/*"))
        yield f"{m:,} {name} maps of {ny} × {nx}", store, size


def _with_labels(store: Path, **options: Any) -> Run:
    from streampca import fit

    def run() -> str:
        data = fits.opened(store)
        gmst, trust = np.random.default_rng(0).random((2, len(data))) + 0.5
        data = data.assign_coords(gmst=("time", gmst), trust=("time", trust))
        model = fit(data, sample_dims="time", n_components=K, **options)
        return repr(model).partition("solver")[2].splitlines()[0].strip()

    return run


def options_suite(bench: Bench) -> None:
    """The selection keeps nearly everything, so that it saves no work."""
    options = {
        "select": {"lat": slice(-88, 90), "time": slice("1940-02", None)},
        "base_period": {"time": slice("1950", "1959")},
        **{"detrend": "time", "harmonics": 3, "covariates": "gmst", "sample_weights": "trust"},
        **{"feature_weights": "area", "standardize": "field", "missing": "drop_features"},
    }
    for title, store, size in _maps(bench.folder):
        cases = {
            "plain fit": partial(_with_labels, store),
            "every option but preprocess": partial(_with_labels, store, **options),
            "and log1p": partial(_with_labels, store, **options, preprocess="log1p"),
        }
        bench.compare(f"options together: {title}", cases, stored_bytes=size)


def anomalies_suite(bench: Bench) -> None:
    for title, store, size in _maps(bench.folder):
        options = {"groupby": "time.month", "detrend": "time", "feature_weights": "coslat"}
        cases = {
            "plain fit": partial(_analysis, store),
            "streampca": partial(_analysis, store, **options),
            "groupby, then xeofs": partial(_groupby_then_xeofs, store),
        }
        bench.compare(f"anomalies, trend and weights: {title}", cases, stored_bytes=size)


def _from_file(path: Path) -> Run:
    from streampca import fit, open_data

    return lambda: fit(open_data(path), n_components=K).explained_variance.values


def formats_suite(bench: Bench) -> None:
    store, truth = prepared(bench.folder, "tall")
    paths = {
        "zarr": store,
        "npy": bench.folder / "tall.npy",
        "HDF5": bench.folder / "tall.h5",
        "HDF5, chunked": bench.folder / "tall-chunked.h5",
    }
    if not paths["HDF5, chunked"].exists():
        values = fits.opened(store).values
        np.save(paths["npy"], values)
        for name, chunks in (("HDF5", None), ("HDF5, chunked", (4096, 256))):
            with h5py.File(paths[name], "w") as file:
                file.create_dataset("x", data=values, chunks=chunks)
    bench.compare(
        "tall, by format", {name: partial(_from_file, path) for name, path in paths.items()}, truth
    )


def _sparse_in_memory(path: Path, solver: str) -> Run:
    from sklearn.decomposition import PCA

    with h5py.File(path) as file:
        x = scipy.sparse.csr_array(
            tuple(file["X"][key][:] for key in ("data", "indices", "indptr"))
        )
    return lambda: PCA(K, svd_solver=solver, random_state=0).fit(x).explained_variance_


def sparse_suite(bench: Bench) -> None:
    path, answer = bench.folder / "sparse.h5ad", bench.folder / "sparse.variances.npy"
    if not answer.exists():
        rng, scatter = np.random.default_rng(0), np.zeros((2000, 2000))
        scale = (1 + 10 / np.sqrt(np.arange(1, 2001))).astype("f4")
        block = (rng.random((20_000, 2000), "f4") < 0.05) * rng.random((20_000, 2000), "f4") * scale
        block = scipy.sparse.csr_array(block)
        x = scipy.sparse.vstack([block * np.float32(1 + i / 50) for i in range(50)], "csr")
        for start in range(0, x.shape[0], 20_000):
            rows = x[start : start + 20_000].toarray().astype(float)
            scatter += rows.T @ rows
        mean = x.astype(float).mean(axis=0)
        with h5py.File(path, "w") as file:
            file.create_group("X").attrs.update({"encoding-type": "csr_matrix", "shape": x.shape})
            file["X"].update(data=x.data, indices=x.indices, indptr=x.indptr)
        np.save(
            answer,
            np.linalg.eigvalsh(scatter - x.shape[0] * np.outer(mean, mean))[::-1][:K]
            / (x.shape[0] - 1),
        )
    cases = {"streampca": partial(_from_file, path)}
    cases |= {
        f"scikit-learn {solver}": partial(_sparse_in_memory, path, solver)
        for solver in ("arpack", "covariance_eigh")
    }
    bench.compare(
        "CSR, 1,000,000 × 2,000 at 5%; scikit-learn starts with it in memory",
        cases,
        np.load(answer),
    )


def _open_and_plan(pattern: Path) -> Run:
    from streampca import open_data, plan

    return lambda: plan(open_data(pattern), sample_dims="time", n_components=K).solver


def _open_mfdataset(pattern: Path) -> Run:
    return lambda: xr.open_mfdataset(str(pattern)).close()


def series_suite(bench: Bench) -> None:
    folder = bench.folder / "series"
    if not folder.exists():
        folder.mkdir()
        for year in range(1500, 2000):
            time = xr.date_range(str(year), periods=12, freq="MS", calendar="noleap")
            coords = {"time": time, "lat": np.arange(45.0), "lon": np.arange(90.0)}
            xr.DataArray(np.ones((12, 45, 90), "f4"), coords, name="tas").to_netcdf(
                folder / f"{year}.nc"
            )
    cases = {
        "streampca": partial(_open_and_plan, folder / "*.nc"),
        "xarray.open_mfdataset": partial(_open_mfdataset, folder / "*.nc"),
    }
    bench.compare("open and plan 500 netCDF files", cases)
