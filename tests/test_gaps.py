"""Features dropped for their gaps, and gaps filled from the modes."""

import json
import re

import iris_sample_data
import numpy as np
import pytest
import scipy.ndimage
import xarray as xr
from climate import ALL_SOLVERS, assert_agrees, globe, reference
from helpers import (
    CountingStore,
    assert_variances,
    calls_of,
    live,
    real_file,
    svd_pca,
    to_zarr,
    without_cache,
)
from numpy.testing import assert_allclose, assert_array_equal

from streampca import (
    MissingDataError,
    PCAModel,
    PlanError,
    accumulate,
    fit,
    load,
    merge,
    open_data,
    plan,
)
from streampca._math.holding_out import HoldOut
from streampca._models.decomposition import Decomposition
from streampca._store.formats import model_from_dataset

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


@pytest.mark.parametrize(
    ("solver", "dtype"), [*zip(ALL_SOLVERS, ["f4", "f8", "f4", "f4", "f8"]), ("gram", "f8")]
)
@pytest.mark.slow
def test_iteration_recovers_cloudy_sst(solver, dtype, tmp_path):
    data, clear = cloudy()
    given, options = data.astype(dtype).chunk(time=80, cell=100), {**FIT, "harmonics": 1}
    fit(given, **options, missing="iterate", solver=solver).save(tmp_path / "m")
    model, truth = load(tmp_path / "m"), fit(clear, **options)
    assert_allclose(model.explained_variance, truth.explained_variance, rtol=0.002)
    assert re.search(r"from +3 modes of at most 40; RMS error 0.05\d+, on", repr(model))
    assert re.search(r"rounds +\d+, settled", repr(model))
    rebuilt = model.reconstruct(given)
    assert_array_equal(np.isnan(rebuilt), np.isnan(clear))
    assert_array_equal(rebuilt.where(data.notnull()), given, strict=True)
    assert np.nanstd((rebuilt - clear).where(data.isnull())) < 0.06


def test_the_fills_depend_on_neither_the_modes_kept_nor_the_chunks():
    data = cloudy(60, 100, noise=0.3)[0]
    data = xr.DataArray(data.values.reshape(6, 10, 10, 10), dims=("run", "time", "y", "x"))
    options = {"sample_dims": ["run", "time"], "missing": "iterate", "standardize": True}
    one = fit(data, **options, n_components=1, solver="gram")
    many = fit(data.chunk(time=5, x=6), **options, n_components=30, solver="covariance")
    assert_variances(one, many.explained_variance.values, 1e-9)
    expected = one.reconstruct(data)
    for model in (many, many.truncate(2), many.varimax(2)):
        assert_allclose(model.reconstruct(data.T.chunk(y=4)).T, expected, atol=1e-6)
    assert not fit(data, **options, n_components=1, seed=1).reconstruct(data).equals(expected)
    smooth = many.inverse_transform(many.transform(data))
    assert 0.05 < (smooth - data).std() < 0.3


def test_the_error_is_that_of_each_variable_in_its_units(cli):
    sst = cloudy(80, 100, noise=0.2)[0].assign_attrs(units="K")
    both = xr.Dataset({"sst": sst, "wind": (50 * sst[:, ::-1]).assign_attrs(units="cm/s")})
    both.astype("f4").to_netcdf("x.nc")
    options = ("--variables", "sst,wind", "--sample-dims", "time", "--standardize", "field")
    said = cli("fit", "x.nc", "m.nc", *options, "--n-components", 1, "--missing", "iterate").out
    assert re.search(r"RMS error 0.2\d+ K in sst, 1\d.\d cm/s in wind", said)
    found = json.loads(cli("info", "m.nc", "--json").out)["filling"]
    assert found["modes"] in (4, 5)  # The seasonal cycle is one.
    assert_allclose([*found["rms_error"].values()], [0.2, 10], rtol=0.2)

    cli("reconstruct", "m.nc", "x.nc", "filled.nc")
    cli("reconstruct", "m.nc", "x.nc", "smooth.nc", "--modes", 1)
    given, filled, smooth = (xr.load_dataset(f"{x}.nc") for x in ("x", "filled", "smooth"))
    xr.testing.assert_equal(filled.where(given.notnull()), given)
    assert filled.count() == smooth.count() and (smooth - given)["sst"].std() > 1


def test_too_many_modes_do_no_harm_under_real_clouds():
    sst = open_data(f"{iris_sample_data.path}/ostia_monthly.nc")[:, :, 192:336:4].load()
    noise = np.random.default_rng(0).standard_normal(sst.shape)
    cloud = scipy.ndimage.gaussian_filter(noise, (0, 3, 1.5))
    gappy = sst.where(cloud < np.quantile(cloud, 0.6))
    model = fit(gappy, sample_dims="time", n_components=25, missing="iterate")
    assert_allclose(model.explained_variance[:2], svd_pca(live(sst))[0][:2], rtol=0.05)
    error = float(np.sqrt(((model.reconstruct(gappy) - sst).where(gappy.isnull()) ** 2).mean()))
    assert error < 0.45
    assert_allclose(model._metadata.diagnostics["filling"]["rms_error"], error, rtol=0.25)


def test_seas_that_ships_seldom_cross_get_no_wild_fills():
    sst = open_data(real_file("netcdf/coads_sst.nc"), variables="SST").load()
    filled = fit(sst, sample_dims="TIME", n_components=8, missing="iterate").reconstruct(sst)
    assert sst.min() - 3 < filled.min() and filled.max() < sst.max() + 3


def test_features_and_samples_whose_few_values_are_all_hidden(monkeypatch):
    rng = np.random.default_rng(0)
    x = live(cloudy(40, 60)[0])
    x[:, :15] = np.where(np.arange(len(x))[:, None] == rng.integers(len(x), size=15), 285, np.nan)
    masks = calls_of(monkeypatch, HoldOut, "mask")
    model = fit(x, n_components=2, missing="iterate")
    hold_out, slab = masks[0][:2]
    assert (hold_out.mask(slab) | np.isnan(x)).all(axis=0).any()
    assert_allclose(model.reconstruct(x)[~np.isnan(x).all(axis=1), :15], 285)


def test_iteration_counts_its_reads_and_is_refused_until_it_settles(tmp_path, monkeypatch):
    without_cache(monkeypatch)
    store = CountingStore(to_zarr(cloudy(60, 60, 0.5)[0], tmp_path / "x.zarr", time=30), "sst")
    data = xr.open_zarr(store, consolidated=False)["sst"]
    options = {**FIT, "missing": "iterate", "solver": "covariance", "tol": 1e-4}
    model = fit(data, **options)
    assert f"covariance, {len(store.reads) // 2} reads" in repr(model)
    assert len(store.reads) // 2 <= min(plan(data, **options).passes, 35)
    with pytest.raises(PlanError, match="not settled in 2 rounds.*Raise max_passes"):
        fit(data, **options, max_passes=2, checkpoint=tmp_path / "c")
    assert_array_equal(fit(data, **options, checkpoint=tmp_path / "c").patterns, model.patterns)


def test_a_model_whose_fills_were_never_tested_reconstructs_as_it_did():
    data = cloudy(40, 60)[0]
    stored = fit(data, **FIT, missing="iterate").to_dataset()
    layout = json.loads(stored.attrs["layout"])
    del layout["fields"][0]["arrays"]["fill_patterns"]
    stored = stored.drop_dims("fill_mode").assign_attrs(layout=json.dumps(layout))
    old = PCAModel(Decomposition(*model_from_dataset(stored)))
    assert_allclose(old.reconstruct(data), old.inverse_transform(old.transform(data)))


def test_the_bias_of_filling_with_the_mean_is_said():
    with pytest.warns(UserWarning, match="lower the variances by as much as 6[0-9]%"):
        fit(cloudy()[0], **FIT, missing="fill_mean")
    with pytest.raises(PlanError, match="Give n_components"):
        fit(cloudy()[0], missing="iterate")
