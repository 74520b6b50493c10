"""Whole jobs on CuPy. Without a GPU, `test_devices.py` runs these on a stand-in."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from climate import globe
from helpers import SOLVERS, assert_variances, decaying, field, partition, svd_pca
from numpy.testing import assert_allclose

from streampca import MissingDataError, fit, open_data, write
from streampca._kernels import gpu
from streampca._math.moments import Moments
from streampca._math.slab import Slab
from streampca._run import costs

if gpu.absence() is not None:
    pytest.skip("needs a GPU and CuPy", allow_module_level=True)

import cupy

IS_STAND_IN = hasattr(cupy, "counts")
ANALYSIS = {
    "groupby": "time.season",
    "detrend": "time",
    "feature_weights": "coslat",
    "standardize": True,
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.skipif(IS_STAND_IN, reason="it tests cuBLAS")
def test_long_float32_products_lose_no_accuracy(transposed):
    x = cupy.random.default_rng(0).standard_normal((2**17, 2048), dtype="f4")
    x = x * cupy.arange(1, 2049, dtype="f4") ** -0.5 + 280
    x = cupy.ascontiguousarray(x.T) if transposed else x
    c = x.astype(float)
    c -= c.mean(axis=0)
    truth = np.linalg.eigvalsh((c @ c.T if transposed else c.T @ c).get())[::-1] / (len(x) - 1)
    model = fit(da.from_array(x, x.shape, name=False), n_components=3)
    assert_variances(model, truth, 1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype, tol", [("f4", 1e-6), ("f8", 1e-12)])
@pytest.mark.parametrize("shape", [(3000, 200), (200, 3000)])
def test_cupy_blocks_stay_on_the_device(solver, dtype, tol, shape):
    x = decaying(*shape, offset=1e6, dtype=dtype)
    for data in (da.from_array(cupy.asarray(x), (170, 130)), cupy.asarray(x)):
        model = fit(data, n_components=5, solver=solver)
        assert_variances(model, svd_pca(x)[0], 1e-6 if solver == "randomized" else tol)
        scores, rebuilt = (
            model.transform(data).compute().data,
            model.reconstruct(data).compute().data,
        )
        assert isinstance(scores, cupy.ndarray) and isinstance(rebuilt, cupy.ndarray)
        assert_allclose(scores.get(), model.transform(x), atol=100 * tol)
        assert_allclose(rebuilt.get(), model.reconstruct(x), rtol=tol)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_the_kernel_agrees_with_numpy_and_leaves_gaps_to_the_dense_one(dtype):
    x, kernel = decaying(700, 5, offset=50, dtype=dtype), gpu.GPUKernel()
    slab = Slab(kernel.placed(x), kernel=kernel)
    assert kernel.centred(slab) is not None
    assert_allclose(Moments.of([slab]).scatter.matrix, np.cov(x.T.astype(float)) * 699, rtol=1e-10)
    x[3, 3] = np.nan
    assert kernel.centred(Slab(kernel.placed(x), kernel=kernel)) is None


def test_no_block_is_copied_to_the_host(monkeypatch):
    from streampca._math import arrays

    sizes = []
    monkeypatch.setattr(arrays, "is_cupy_array", lambda block: sizes.append(block.size) or True)
    fit(da.from_array(cupy.asarray(decaying(40_000, 20)), (1000, 20)))
    # All that is larger than a result is the excerpt, of about 4,096 samples.
    assert 400 in sizes and sum(size for size in sizes if size > 20 * 20) <= 4200 * 20


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("missing", ["drop_samples", "fill_mean"])
@pytest.mark.filterwarnings("ignore:Dropped")
def test_a_whole_analysis_with_chunks_moved_to_the_gpu(solver, missing):
    data = field(96)
    data[5, 3, 3] = data[9] = np.nan
    options = {
        "sample_dims": "time",
        "n_components": 3,
        "solver": solver,
        "missing": missing,
        **ANALYSIS,
    }
    on_cpu, on_gpu = fit(data, **options), fit(data.chunk(time=10, lon=4), device="gpu", **options)
    xr.testing.assert_allclose(on_gpu.patterns, on_cpu.patterns, atol=1e-9)
    xr.testing.assert_allclose(on_gpu.reconstruct(data, device="gpu"), on_cpu.reconstruct(data))
    with pytest.raises(MissingDataError, match="infinity"):
        fit(data.fillna(np.inf), device="gpu", **options)


def test_the_command_line_and_worker_processes_use_the_gpu(cli):
    x = decaying(5000, 30, offset=280, dtype="f4")
    write(xr.DataArray(x).chunk(dim_0=500), "x.zarr")
    cli(
        "fit",
        "x.zarr",
        "model",
        "--device",
        "gpu",
        "--workers",
        2,
        "--scores",
        "scores",
        "--n-components",
        3,
    )
    assert_allclose(open_data("scores").var("dim_0", ddof=1), svd_pca(x)[0][:3], rtol=1e-4)


def test_a_dask_cuda_cluster():
    from distributed import Client

    dask_cuda = pytest.importorskip("dask_cuda")
    x = decaying(3000, 80, offset=280, dtype="f4")
    data = da.from_array(x, (500, 80))
    with dask_cuda.LocalCUDACluster(dashboard_address="127.0.0.1:0") as cluster, Client(cluster):
        for solver in SOLVERS:
            assert_variances(
                fit(data, device="gpu", solver=solver, n_components=3), svd_pca(x)[0], 1e-6
            )
            model = fit(data.map_blocks(cupy.asarray), solver=solver, n_components=3)
            assert_variances(model, svd_pca(x)[0], 1e-6)
        scores = model.transform(data.map_blocks(cupy.asarray)).data.compute()
    assert_allclose(scores.get(), model.transform(x), atol=1e-4)


@pytest.mark.parametrize("solver", [*SOLVERS, "sketch"])
@pytest.mark.parametrize(
    "options",
    [
        {"select": {"lat": slice(-40, 60), "time.month": [12, 1, 2]}, "harmonics": 1},
        {"base_period": {"time": slice(None, "2005")}, "covariates": "gmst"},
        {"sample_weights": "trust", "standardize": "field", "missing": "drop_features"},
        {"preprocess": ["normalize_total", "log1p", "l2"], "center": False},
    ],
)
def test_options_on_labelled_cupy_data(solver, options):
    data = globe() if "preprocess" not in options else abs(globe().fillna(0))
    options = options | {"sample_dims": "time", "n_components": 3, "solver": solver}
    expected = fit(data, **options).explained_variance.values
    assert_variances(fit(data, device="gpu", **options), expected, 1e-6)
    on_device = data.copy(data=cupy.asarray(data.values))
    for each in (on_device, on_device.chunk(time=50)):
        assert_variances(fit(each, **options), expected, 1e-6)


def counted(monkeypatch, x, length, options):
    monkeypatch.setattr(costs, "_GPU_SLAB_BYTES", 8 * length * min(x.shape))
    partition(monkeypatch, tasks=1)
    data = cupy.asarray(x)
    cupy.counts.clear()
    fit(data, n_components=2, **options)
    return cupy.counts.copy()


@pytest.mark.skipif(not IS_STAND_IN, reason="only the stand-in counts")
@pytest.mark.parametrize(
    "shape, options, most",
    [
        ((8192, 16), {"solver": "covariance"}, (6, 1, 0)),
        ((16, 8192), {"solver": "gram"}, (10, 2, 0)),
        ((8192, 16), {"solver": "randomized"}, (15, 4, 3)),
    ],
)
def test_a_slab_takes_few_launches_and_transfers(shape, options, most, monkeypatch):
    x = decaying(*shape, offset=280, dtype="f4")
    few, many = (counted(monkeypatch, x, length, options) for length in (2048, 1024))
    each = [(many[kind] - few[kind]) / 4 for kind in ("launches", "downloads", "uploads")]
    assert each[0] > 0 and (np.array(each) <= most).all()
    if options["solver"] == "covariance":  # The centred slab, in float64, is all that is written,
        assert many["launches bytes"] < 2.1 * x.nbytes + x[:4096].nbytes  # but for the excerpt.


@pytest.mark.parametrize("dtype, offset", [("f4", 1e6), ("f4", 0), ("f2", 50)])
@pytest.mark.parametrize("solver", ["covariance", "svd", "gram"])
def test_short_floats_are_centred_as_exactly_as_float64(solver, dtype, offset):
    x = decaying(700, 9, offset=offset, dtype=dtype)
    x[:, 3], x[:, 5], x[0, 1] = x[0, 3], np.nan, 1e4
    model = fit(da.from_array(cupy.asarray(x), (300, 9)), n_components=7, solver=solver)
    assert_variances(model, svd_pca(np.delete(x, 5, axis=1))[0], 1e-13)
    assert model.to_dataset()["feature_variance"][3] == 0
