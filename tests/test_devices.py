"""The same kernels on other array libraries: array-api-strict always, CuPy if there is a GPU."""

from functools import partial

import array_api_strict
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from helpers import SOLVERS, assert_variances, decaying, field, svd_pca
from numpy.testing import assert_allclose

from streampca import MissingDataError, PlanError, fit, open_data, write
from streampca._math import products
from streampca._math.baseline import Baseline
from streampca._math.moments import Moments
from streampca._math.scale import Scaling
from streampca._math.scatter import Root
from streampca._math.slab import Samples, Slab
from streampca._math.steps import EmptyRows, MarkPresent, RemoveBaseline, TakeColumns
from streampca._matrix.slabs import slabs_of
from streampca._run import gpu
from streampca._store.checkpoint_formats import result_to_arrays

needs_gpu = pytest.mark.skipif(gpu.absence() is not None, reason="needs a GPU and CuPy")
RNG = np.random.default_rng(0)
ANALYSIS = {
    "groupby": "time.season",
    "detrend": "time",
    "feature_weights": "coslat",
    "standardize": True,
}


@pytest.mark.parametrize("holes", ["none", "mask", "gaps"])
@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kernels_use_only_the_array_api(holes, has_labels, dtype):
    x = decaying(600, 6, offset=5, dtype=dtype)
    x[:, 2] = x[:, 2] if holes == "none" else np.nan
    x[7, 0] = np.nan if holes == "gaps" else x[7, 0]
    samples, p = Samples(), 2 * has_labels
    if has_labels:
        samples = Samples(np.arange(600) % 3, RNG.random((600, p)), 1 + RNG.random(600))
    mean = np.tile(x[0].astype(float), (samples.n_groups, 1))
    baseline = Baseline(mean, np.full((p, 6), 1e-3), np.zeros(p))
    fill, keep = RemoveBaseline(baseline, True), RemoveBaseline(baseline, False)
    tall, thin = RNG.random((600, 2)), RNG.random((6, 2))
    gram = partial(products.feature_moments_and_gram, refuses_gaps=False, scaling=Scaling(True))
    passes = [
        (0, [EmptyRows(np.array([3]))], Moments.of),
        (0, [fill, TakeColumns(baseline.seen)], Moments.of),
        (0, [], partial(products.feature_moments, refuses_gaps=False)),
        (0, [keep], partial(products.times, matrix=thin)),
        (0, [MarkPresent()], partial(products.times, matrix=thin)),
        (0, [fill], partial(products.transpose_times, matrix=tall)),
        (0, [fill], partial(products.scatter_times, matrix=thin)),
        (1, [fill], partial(products.gram_times, factor=np.ones(6), matrix=tall)),
        (1, [], partial(gram, basis=None)),
        (1, [], partial(gram, basis=tall)),
        *[(0, [], partial(Moments.of, form=Root))] * (dtype == "float64"),
    ]

    def results(xp):
        chunks, whole = [[xp.asarray(x[:250])], [xp.asarray(x[250:])]], Slab(None, dtype, samples)
        for axis, steps, statistic in passes:
            result = statistic(slabs_of(chunks, whole, axis, 4 if axis else 300, steps))
            yield from (v for k, v in result_to_arrays(result).items() if "double" not in k)
        yield np.from_dlpack(baseline.restore(xp.asarray(x, copy=True), samples))

    with np.errstate(all="ignore"):
        for strict, plain in zip(results(array_api_strict), results(np), strict=True):
            assert_allclose(strict, plain, rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(gpu.absence() is None, reason="there is a GPU")
def test_asking_for_an_absent_gpu_is_an_error():
    with pytest.raises(PlanError, match='needs an NVIDIA GPU and CuPy.*device="cpu"'):
        fit(np.eye(3), device="gpu")


@pytest.mark.parametrize("solver", SOLVERS)
def test_threads_take_turns_on_the_device_and_a_failure_ends_a_turn(solver, monkeypatch):
    monkeypatch.setattr(gpu, "is_cupy_array", lambda block: True)
    values, had_turn = Slab.values, []
    monkeypatch.setattr(
        Slab, "values", lambda slab: had_turn.append(gpu._lock.locked()) or values(slab)
    )
    x = decaying(400, 30)
    model = fit(da.from_array(x, (50, 10)), n_components=3, solver=solver, missing="fill_mean")
    assert_variances(model, svd_pca(x)[0], 1e-6)
    assert_allclose(model.transform(x).var(axis=0, ddof=1), svd_pca(x)[0][:3], rtol=1e-5)
    assert had_turn and all(had_turn)

    x[123, 4] = np.inf
    with pytest.raises(MissingDataError) as failure:  # Its traceback keeps the task's frames.
        fit(x, n_components=3, solver=solver)
    assert "infinity" in str(failure.value) and gpu._lock.acquire(timeout=30)
    gpu._lock.release()


@needs_gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_long_float32_products_lose_no_accuracy(transposed):
    import cupy

    x = cupy.random.default_rng(0).standard_normal((2**17, 2048), dtype="f4")
    x = x * cupy.arange(1, 2049, dtype="f4") ** -0.5 + 280
    x = cupy.ascontiguousarray(x.T) if transposed else x
    c = x.astype(float)
    c -= c.mean(axis=0)
    truth = np.linalg.eigvalsh((c @ c.T if transposed else c.T @ c).get())[::-1] / (len(x) - 1)
    model = fit(da.from_array(x, x.shape, name=False), n_components=3)
    assert_variances(model, truth, 1e-9)


@needs_gpu
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype, tol", [("f4", 1e-6), ("f8", 1e-12)])
@pytest.mark.parametrize("shape", [(3000, 200), (200, 3000)])
def test_cupy_blocks_stay_on_the_device(solver, dtype, tol, shape):
    import cupy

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


@needs_gpu
def test_no_block_is_copied_to_the_host(monkeypatch):
    import cupy

    from streampca._math import arrays

    sizes = []
    monkeypatch.setattr(arrays, "is_cupy_array", lambda block: sizes.append(block.size) or True)
    fit(da.from_array(cupy.asarray(decaying(40_000, 20)), (1000, 20)))
    assert 0 < max(sizes) <= 20 * 20


@needs_gpu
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


@needs_gpu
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


@needs_gpu
def test_a_dask_cuda_cluster():
    import cupy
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
