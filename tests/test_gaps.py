"""Features dropped for their gaps, and gaps filled from the modes."""

import re

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from climate import ALL_SOLVERS, assert_agrees, globe, reference
from helpers import (
    CountingStore,
    assert_variances,
    live,
    real_file,
    svd_pca,
    to_zarr,
    without_cache,
)
from numpy.testing import assert_allclose, assert_array_equal

from streampca import (
    ConvergenceWarning,
    MissingDataError,
    PlanError,
    accumulate,
    fit,
    load,
    merge,
    open_data,
    plan,
)

FIT = {"sample_dims": "time", "n_components": 3}
pytestmark = pytest.mark.filterwarnings("ignore:Dropped")


def with_ground():
    """A gap, a long one, one as wide as a chunk, and a sample with no values."""
    data = globe()
    data[5, 0, 0] = data[30:90, 3, 2:4] = data[7, 4] = data[9] = np.nan
    complete = data.where(data.drop_isel(time=9).notnull().all("time"))
    return data, complete.drop_isel(time=9)


@pytest.mark.usefixtures("every_cut")
@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_features_with_any_gap_are_left_out(solver):
    (data, complete), options = with_ground(), {"detrend": "time", "sample_weights": "trust"}
    with pytest.warns(UserWarning, match="Dropped 11 of 38 features.*lat=-10, lon=90 lacks 60"):
        model = fit(
            data.chunk(time=25, lat=1), **FIT, **options, missing="drop_features", solver=solver
        )
    assert_agrees(model, data.drop_isel(time=9), reference(complete, **options), solver)
    assert "2 features with no values, 11 features with gaps" in repr(model)


def test_dropping_features_costs_no_read_and_merges(tmp_path):
    data, complete = with_ground()
    store = CountingStore(to_zarr(data, tmp_path / "z.zarr", time=10), "z")
    fit(xr.open_zarr(store, consolidated=False)["z"], **FIT, missing="drop_features")
    assert len(store.reads) == 12
    for i, part in enumerate((data[:9], data[9:10], data[10:95], data[95:])):
        accumulate(part, sample_dims="time", missing="drop_features").save(tmp_path / f"{i}")
    assert_variances(
        fit(merge(load(tmp_path / f"{i}") for i in range(4))), svd_pca(live(complete))[0]
    )


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_dropping_every_feature_is_an_error(solver):
    with pytest.raises(MissingDataError, match="Every feature has a gap"):
        fit(
            np.where(np.eye(30, 6), np.nan, 1),
            missing="drop_features",
            solver=solver,
            n_components=1,
        )


def test_pressure_levels_under_the_ground():
    data = open_data(f"{real_file('series/cmip6_E3SM')}/*.nc")
    x = live(data)
    assert np.isnan(x).any()
    expected = svd_pca(x[:, ~np.isnan(x).any(axis=0)])[0]
    assert_variances(
        fit(data, sample_dims="time", n_components=2, missing="drop_features"), expected, 1e-6
    )


def cloudy(m=150, n=240, noise=0.05):
    """Three modes and a seasonal cycle, with 40% of the sea under runs of cloud."""
    rng, time = np.random.default_rng(0), xr.date_range("2000", periods=m, freq="5D")
    clear = (rng.standard_normal((m, 3)) * [3, 2, 1]) @ rng.standard_normal((3, n)) + 285
    clear += np.sin(2 * np.pi * (time.dayofyear.values - 1) / (365 + time.is_leap_year))[:, None]
    clear += noise * rng.standard_normal((m, n))
    clear[:, :5] = np.nan
    clear = xr.DataArray(clear, {"time": time}, ("time", "cell"), "sst")
    is_clear = (rng.random((m, n // 10)) > 0.4).repeat(10, axis=1)
    is_clear[3] = False
    return clear.where(is_clear), clear.where(is_clear.any(axis=1, keepdims=True))


@pytest.mark.parametrize("solver", ALL_SOLVERS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_iteration_recovers_cloudy_sst(solver, dtype, tmp_path):
    data, clear = cloudy()
    given, options = data.astype(dtype).chunk(time=80, cell=100), {**FIT, "harmonics": 1}
    fit(given, **options, missing="iterate", solver=solver).save(tmp_path / "m")
    model, truth = load(tmp_path / "m"), fit(clear, **options)
    assert_allclose(model.explained_variance, truth.explained_variance, rtol=0.002)
    assert re.search(r"rounds +\d+, settled", repr(model))
    rebuilt = model.reconstruct(given).values
    assert_array_equal(np.isnan(rebuilt), np.isnan(clear))
    assert np.nanstd(rebuilt - clear.values) < 0.06


def test_the_fills_are_those_of_plain_dineof():
    x = live(cloudy(60, 100, noise=1)[0])
    gaps, filled = np.isnan(x), np.where(np.isnan(x), np.nanmean(x, axis=0), x)
    for _ in range(400):
        _, components, scores = svd_pca(filled)
        filled[gaps] = (filled.mean(axis=0) + scores[:, :2] @ components[:2])[gaps]
    model = fit(x, n_components=2, missing="iterate", tol=1e-6)
    assert_variances(model, svd_pca(filled)[0], 1e-4)
    vectors, anomalies = model.components.values.T, x - model.mean.values
    expected = [np.linalg.lstsq(vectors[~g], row[~g])[0] for row, g in zip(anomalies, gaps)]
    assert_allclose(model.transform(da.from_array(x, 30)), expected, atol=1e-8)
    rotated = model.varimax(2)
    assert_allclose(rotated.reconstruct(x), model.reconstruct(x), atol=1e-7)


def test_iteration_counts_its_reads_and_says_if_it_has_not_settled(tmp_path, monkeypatch):
    without_cache(monkeypatch)
    store = CountingStore(to_zarr(cloudy()[0], tmp_path / "x.zarr", time=50), "sst")
    data = xr.open_zarr(store, consolidated=False)["sst"]
    options = {**FIT, "missing": "iterate", "solver": "covariance", "checkpoint": tmp_path / "c"}
    with pytest.warns(ConvergenceWarning, match="not settled in 3 rounds"):
        model = fit(data, **options, max_passes=3)
    assert "covariance, 4 reads" in repr(model)
    assert len(store.reads) == 3 * 4 <= 3 * plan(data, **options, max_passes=3).passes
    resumed = fit(data, **options)
    assert_array_equal(
        resumed.patterns, fit(data, **options | {"checkpoint": tmp_path / "d"}).patterns
    )


def test_the_bias_of_filling_with_the_mean_is_said():
    with pytest.warns(UserWarning, match="lower the variances by as much as 6[0-9]%"):
        fit(cloudy()[0], **FIT, missing="fill_mean")
    with pytest.raises(PlanError, match="Give n_components"):
        fit(cloudy()[0], missing="iterate")
