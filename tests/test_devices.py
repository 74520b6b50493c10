"""The same kernels on other array libraries: array-api-strict, and a stand-in for CuPy."""

import os
import subprocess
import sys
from functools import partial

import array_api_strict
import dask.array as da
import numpy as np
import pytest
from helpers import ROOT, SOLVERS, assert_variances, decaying, svd_pca
from numpy.testing import assert_allclose

from streampca import MissingDataError, PlanError, fit
from streampca._kernels import gpu
from streampca._math import products
from streampca._math.baseline import Baseline
from streampca._math.moments import Moments
from streampca._math.scale import Scaling
from streampca._math.scatter import RFactor
from streampca._math.slab import Kernel, Samples, Slab
from streampca._math.steps import EmptyRows, MarkPresent, RemoveBaseline, TakeColumns
from streampca._matrix.slabs import slabs_of
from streampca._store.checkpoint_formats import result_to_arrays

RNG = np.random.default_rng(0)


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
        *[(0, [], partial(Moments.of, form=RFactor))] * (dtype == "float64"),
    ]

    def results(xp):
        chunks, whole = [[xp.asarray(x[:250])], [xp.asarray(x[250:])]], Slab(None, dtype, samples)
        for axis, steps, statistic in passes:
            result = statistic(slabs_of(chunks, whole, axis, 4 if axis else 300, steps))
            arrays = result_to_arrays(result).items()
            yield from (v for k, v in arrays if "double" not in k and "statistic" not in k)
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
    monkeypatch.setattr(Kernel, "turn", gpu.GPUKernel.turn)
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


@pytest.mark.slow
def test_the_gpu_tests_pass_on_a_stand_in():
    words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_gpu.py"]
    path = os.pathsep.join([str(ROOT / "tests/stand_in"), str(ROOT)])
    done = subprocess.run(
        words, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]
