"""Sketches: as a solver with bounds, and as the start of iteration."""

import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import (
    CountingStore,
    anomalies,
    assert_variances,
    calls_of,
    decaying,
    svd_pca,
    to_zarr,
    without_cache,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from streampca import PlanError, accumulate, fit, load, merge, open_data, plan
from streampca._math import sketch
from streampca._math.sketch import Sketching


def assert_bounded(model, expected):
    found, bound = model.explained_variance.values, model.to_dataset().error_bound.values
    expected = expected[: len(found)]
    assert (found <= expected + 1e-6 * expected[0]).all() and (expected <= found + bound).all()


@settings(max_examples=40)
@given(seed=st.integers(0, 9999), size=st.integers(1, 12), standardize=st.booleans())
def test_the_bound_holds_under_any_later_scaling(seed, size, standardize):
    rng = np.random.default_rng(seed)
    x = decaying(90, 20, seed, power=rng.uniform(0, 3)) * 10 ** rng.uniform(-2, 2, 20)
    x[: rng.integers(60), 3] = 0
    form = Sketching(size, "float64", sketch.Scaling(standardize, rng.random(20).round(1)))
    first, *rest = (form.of(part) for part in np.split(x, np.sort(rng.integers(90, size=4))))
    total = first.add(*rest[:2]).on_host().merge(rest[2].add(rest[3]).on_host())
    assert len(total.matrix) <= size
    for factor in (np.ones(20), rng.random(20), 1 / x.std(axis=0)):
        lost = np.linalg.eigvalsh(
            (x.T @ x - total.matrix.T @ total.matrix) * np.outer(factor, factor)
        )
        assert -1e-13 * (x**2).sum(0) @ factor**2 <= lost[0] and lost[-1] <= total.error_bound(
            factor
        )


def climate(m=900, shape=(30, 30), power=1.0):
    time = pd.date_range("2000", periods=m, freq="3D")
    values = decaying(m, shape[0] * shape[1], power=power).reshape(m, *shape) + 280
    values += (np.sin(time.month.values) + np.arange(m) / m)[:, None, None]
    values[:, :3, :7] = np.nan
    coords = {"time": time, "lat": np.linspace(-90, 90, shape[0])}
    return xr.DataArray(values.astype("f4"), coords, ("time", "lat", "lon"), "x")


ANALYSIS = {"sample_dims": "time", "groupby": "time.month", "detrend": "time"}


def exact(data, standardize=False):
    is_sea = data[0].notnull().values
    weights = np.cos(np.deg2rad(data.lat)).clip(0).broadcast_like(data[0]).values[is_sea]
    z = anomalies(data.values[:, is_sea], data.time.dt.month, np.arange(len(data)))
    return svd_pca(z, standardize=standardize, weights=weights)[0]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.slow
def test_one_read_gives_bounds(standardize, tmp_path):
    data = climate()
    store = CountingStore(to_zarr(data, tmp_path / "x", time=100))
    options = {"feature_weights": "coslat", "standardize": standardize, "n_components": 5}
    model = fit(open_data(store), **ANALYSIS, **options, solver="sketch")
    expected = exact(data, standardize)
    assert len(store.reads) == 9
    assert_bounded(model, expected)
    assert_allclose(model.explained_variance, expected[:5], rtol=1e-3)
    assert_allclose(model.total_variance, expected.sum(), rtol=1e-6)
    assert 0 < model.to_dataset().error_bound[0] < expected[4] / 5
    model.save(tmp_path / "model")
    xr.testing.assert_equal(load(tmp_path / "model").to_dataset(), model.to_dataset())
    assert "error bound" in repr(model.truncate(2))


@pytest.mark.slow
def test_sketches_are_saved_merged_and_fitted_later(tmp_path):
    data = climate()
    for i, part in enumerate([data[:400], data[400:].transpose("time", "lon", "lat")]):
        accumulate(part, **ANALYSIS, solver="sketch").save(tmp_path / str(i))
    total = merge([load(tmp_path / "0"), load(tmp_path / "1")])
    for standardize in (False, True):
        model = fit(total, n_components=5, feature_weights="coslat", standardize=standardize)
        assert_bounded(model, exact(data, standardize))
        assert_allclose(model.explained_variance, exact(data, standardize)[:5], rtol=1e-2)
    with pytest.raises(PlanError, match="keeps 256 modes"):
        fit(total, n_components=300)
    with pytest.raises(PlanError, match="does not hold the covariance"):
        total.covariance()
    with pytest.raises(PlanError, match="only with other sketches"):
        merge([load(tmp_path / "0"), accumulate(data[400:], **ANALYSIS)])


@pytest.mark.parametrize("missing", ["drop_samples", "fill_mean"])
@pytest.mark.filterwarnings("ignore:Dropped")
def test_a_sketch_with_gaps_and_a_checkpoint(missing, tmp_path):
    data = climate(400).chunk(time=50)
    data[5, 9, 9] = np.nan
    options = {"sample_dims": "time", "missing": missing, "n_components": 3}
    model = fit(data, **options, solver="sketch", checkpoint=tmp_path / "state")
    assert_bounded(model, fit(data, **options, solver="svd").explained_variance.values)
    again = fit(data, **options, solver="sketch", checkpoint=tmp_path / "state")
    xr.testing.assert_equal(again.to_dataset(), model.to_dataset())


@pytest.mark.parametrize("chunks", [{"time": 150}, {"lat": 5}])
@pytest.mark.parametrize("power, reads", [(1.5, 2), (1, 3), (0.5, 5)])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.slow
def test_iteration_from_a_sketch_takes_few_reads(
    chunks, power, reads, standardize, tmp_path, monkeypatch
):
    without_cache(monkeypatch)
    monkeypatch.setattr("streampca._run.costs._SECONDS_PER_BYTE_READ", 1e-7)  # As from a bucket.
    cuts = calls_of(monkeypatch, sketch, "_leading_rows")
    data = climate(power=power)
    store = CountingStore(to_zarr(data, tmp_path / "x", **chunks))
    options = {"feature_weights": "coslat", "standardize": standardize, "n_components": 10}
    model = fit(open_data(store), **ANALYSIS, **options, solver="randomized")
    assert cuts and len(store.reads) <= 6 * reads
    assert_allclose(model.explained_variance, exact(data, standardize)[:10], rtol=1e-6)


@pytest.mark.slow
def test_a_mode_too_thinly_spread_for_the_sketch_is_found(monkeypatch):
    """Each chunk has strong features of its own, and a faint share of the leading mode."""
    rng, n_chunks, own = np.random.default_rng(0), 40, 100
    x = np.zeros((n_chunks * 250, n_chunks * own + 1), "f4")
    for i in range(n_chunks):
        left = rng.standard_normal((250, own + 1))
        left = np.linalg.qr(left - left.mean(axis=0))[0]
        variance = np.full(own, 1 - i / 1000) * np.where(np.arange(own) < 3 * (i == 0), 9, 1)
        x[i * 250 : (i + 1) * 250, i * own : (i + 1) * own] = left[:, 1:] * np.sqrt(variance)
        x[i * 250 : (i + 1) * 250, -1] = left[:, 0] * np.sqrt(0.5)
    monkeypatch.setattr("streampca._run.costs._SECONDS_PER_BYTE_READ", 1e-7)
    without_cache(monkeypatch)
    found = calls_of(monkeypatch, sketch.Sketch, "diagonal")
    model = fit(da.from_array(x, (250, -1)), n_components=3, solver="randomized")
    assert abs(found[-1][0].matrix[:, -1]).max() < 1e-2
    assert_allclose(model.explained_variance * (len(x) - 1), [20, 9, 9], rtol=1e-6)


def test_slow_iteration_gives_way_to_the_exact_solver(monkeypatch):
    monkeypatch.setattr("streampca._run.planner._WORTH_SAVING", (0, 0))
    x = np.random.default_rng(0).standard_normal((1200, 1000), "f4")
    planned = plan(x, n_components=3)
    assert planned.solver == "randomized" and "takes over" in planned.reason
    with warnings.catch_warnings(action="error"):
        model = fit(x, n_components=3)
    assert "randomized" not in repr(model)
    assert_variances(model, svd_pca(x)[0], 1e-6)


def test_the_plan_forecasts_reads_and_time():
    maps = da.zeros((15_000, 10**6), dtype="f4", chunks=(8, -1))
    small, large = (
        plan(x, n_components=10, memory_limit="16GB") for x in (maps, da.vstack([maps] * 4))
    )
    assert small.likely_passes <= 3 < small.passes and "likely" in str(small)
    assert 3 < large.seconds / small.seconds < 5
