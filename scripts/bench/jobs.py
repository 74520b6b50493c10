"""Whole jobs on the archives, beside peers that load everything or stream through Dask."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from scipy.sparse.linalg import LinearOperator, eigsh

from bench.archives import ARCHIVES, made
from bench.fits import draw
from bench.measure import Bench, Run


def _opened(folder: Path) -> xr.DataArray:
    """Open an archive as a user of the peers would."""
    archive = ARCHIVES[folder.name]
    if archive.pattern.endswith(".nc"):
        return xr.open_mfdataset(str(folder / archive.pattern))["sst"]
    if archive.pattern.endswith(".npy"):
        return xr.DataArray(np.load(folder / archive.pattern))
    return archive.prepare(xr.open_zarr(folder / archive.pattern, consolidated=False)["x"])


def _matrix(folder: Path, dtype: str) -> Any:
    """Return the samples × features to be decomposed, in memory and not yet centred."""
    options = ARCHIVES[folder.name].options
    if folder.name == "cells":
        import anndata

        return anndata.read_h5ad(folder / "x.h5ad").X.astype(dtype, copy=False)
    samples = np.atleast_1d(options["sample_dims"]).tolist()
    data = _opened(folder).load().transpose(*samples, ...)
    x = data.values.reshape(-1, np.prod(data.shape[len(samples) :])).astype(dtype, copy=False)
    if "groupby" in options:
        is_sea, months = ~np.isnan(x[0]), data["time.month"].values
        x = np.ascontiguousarray(x[:, is_sea])
        for month in np.unique(months):
            x[months == month] -= x[months == month].mean(axis=0)
        x *= np.sqrt(np.cos(np.deg2rad(data.lat.values))).repeat(data.sizes["lon"])[is_sea]
    if options.get("standardize"):
        x /= x.std(axis=0, ddof=1)
    return x


def _exact(folder: Path) -> np.ndarray:
    x, k = _matrix(folder, "f8"), ARCHIVES[folder.name].k
    (m, n), mean = x.shape, np.ravel(x.mean(axis=0))
    if not isinstance(x, np.ndarray):
        scatter = LinearOperator((n, n), lambda v: (x @ v - mean @ v) @ x, dtype=float)
        return np.sort(eigsh(scatter, k)[0])[::-1] / (m - 1)
    x -= mean
    return np.linalg.eigvalsh(x.T @ x if n < m else x @ x.T)[::-1][:k] / (m - 1)


def streampca(folder: Path) -> Run:
    from streampca import fit, open_data

    archive = ARCHIVES[folder.name]

    def run() -> Any:
        data = archive.prepare(open_data(folder / archive.pattern))
        return fit(data, n_components=archive.k, **archive.options).explained_variance.values

    return run


def scikit_learn(folder: Path) -> Run:
    from sklearn.decomposition import PCA

    model = PCA(ARCHIVES[folder.name].k, random_state=0)
    return lambda: model.fit(_matrix(folder, "f4")).explained_variance_


def xeofs(folder: Path) -> Run:
    from xeofs.single import EOF

    def run() -> Any:
        data, is_ocean = _opened(folder).load(), folder.name == "ocean"
        if is_ocean:
            data = (data.groupby("time.month") - data.groupby("time.month").mean()).drop_vars(
                "month"
            )
        data = data.assign_coords({dim: data[dim].values for dim in data.dims})
        model = EOF(ARCHIVES[folder.name].k, use_coslat=is_ocean, random_state=0)
        return model.fit(data, "time").explained_variance().values

    return run


def scanpy(folder: Path) -> Run:
    import scanpy

    def run() -> Any:
        cells = scanpy.read_h5ad(folder / "x.h5ad")
        scanpy.pp.pca(cells, n_comps=ARCHIVES["cells"].k)
        return cells.uns["pca"]["variance"]

    return run


def jobs_suite(bench: Bench) -> None:
    tables = {}
    for name, archive in ARCHIVES.items():
        folder = made(bench, name)
        if not (answer := folder.with_suffix(".variances.npy")).exists():
            np.save(answer, _exact(folder))
        cases = {"streampca": streampca, "scikit-learn, in memory": scikit_learn}
        if archive.options["sample_dims"] == "time":
            cases["xeofs, in memory"] = xeofs
        if name == "cells":
            cases["scanpy, in memory"] = scanpy
        stored = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        truth = np.load(answer)
        cases = {who: partial(case, folder) for who, case in cases.items()}
        tables[name] = (bench.compare(name, cases, truth, stored), truth)
    if bench.chart:
        draw(tables, bench.chart, "streampca", "Time for the job, as a multiple of streampca's.")


def batches(estimator: str) -> Run:
    from sklearn.decomposition import IncrementalPCA

    from streampca.sklearn import PCA

    model = {"streampca": PCA, "IncrementalPCA": IncrementalPCA}[estimator](10)
    parts = np.split(np.random.default_rng(0).standard_normal((51_200, 768), "f4"), 200)

    def run() -> None:
        for part in parts:
            model.partial_fit(part)
        model.transform(parts[0])

    return run


def one_sample(library: str) -> Run:
    x = np.random.default_rng(0).random((2000, 768))
    model = import_module(library).PCA(50).fit(x)
    return lambda: [model.transform(row[None]) for row in x] and None


def batches_suite(bench: Bench) -> None:
    cases = {x: partial(one_sample, x) for x in ("streampca.sklearn", "sklearn.decomposition")}
    bench.compare("transform of one sample of 768, 2,000 times", cases)
    cases = {name: partial(batches, name) for name in ("streampca", "IncrementalPCA")}
    bench.compare("partial_fit on 200 batches of 256 × 768", cases)
