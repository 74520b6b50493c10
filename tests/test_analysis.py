"""Weights, groups, trends, several fields and rotation."""

import numpy as np
import pytest
import xarray as xr
from helpers import (
    SOLVERS,
    CountingStore,
    assert_up_to_sign,
    assert_variances,
    field,
    live,
    svd_pca,
    to_zarr,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from streampca import LayoutError, PlanError, fit, load, open_data

pytestmark = pytest.mark.usefixtures("every_cut")
every_solver = pytest.mark.parametrize("solver", SOLVERS)
DATA = field(72)


def residuals(x, group, time):
    design = np.column_stack([group[:, None] == np.unique(group), time - time.mean()])
    return x - design @ np.linalg.lstsq(design, x)[0]


@every_solver
@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "all_leap", "julian"])
@pytest.mark.parametrize("dtype, tol", [("f8", 1e-10), ("f4", 1e-6)])
def test_groups_and_trend_are_least_squares(solver, calendar, dtype, tol):
    steps = np.sort(np.random.default_rng(0).choice(240, 72, replace=False))
    time = xr.date_range("1500-01-01", periods=240, freq="MS", calendar=calendar, use_cftime=True)[
        steps
    ]
    days = np.array([(t - time[0]).days for t in time], float)
    cycle = 1e4 * np.sin(time.month / 2) + days / 500
    data = (DATA.assign_coords(time=time) + cycle[:, None, None] * DATA.lon.values / 300).astype(
        dtype
    )

    model = fit(
        data.chunk(time=17, lon=4),
        sample_dims="time",
        groupby="time.month",
        detrend="time",
        n_components=4,
        solver=solver,
    )

    variance, _, scores = svd_pca(residuals(live(data), time.month, days))
    assert_variances(model, variance, tol)
    assert_up_to_sign(model.transform(data[50:]).T, scores[50:, :4].T, 300 * tol)
    assert model.mean.dims == ("month", "lat", "lon")


@every_solver
def test_gaps_are_filled_with_each_features_own_baseline(solver):
    data = DATA + DATA.time.dt.month + np.arange(72)[:, None, None] / 9
    data.values[np.random.default_rng(0).random(data.shape) < 0.05] = np.nan
    x, season, days = (
        live(data),
        data.time.dt.season.values,
        (data.time - data.time[0]).dt.days.values,
    )
    expected = np.zeros_like(x)
    for j, has in enumerate(~np.isnan(x.T)):
        expected[has, j] = residuals(x[has, j], season[has], days[has])
    model = fit(
        data.chunk(time=20),
        sample_dims="time",
        groupby="time.season",
        detrend="time",
        missing="fill_mean",
        solver=solver,
        n_components=3,
    )
    assert_variances(model, svd_pca(expected)[0], 1e-10)


@every_solver
@given(
    standardize=st.booleans(),
    weighted=st.booleans(),
    grouped=st.booleans(),
    detrended=st.booleans(),
    seed=st.integers(0, 9),
)
@pytest.mark.slow
def test_all_modes_return_the_input(solver, standardize, weighted, grouped, detrended, seed):
    data = field(20, seed).chunk(time=6, lat=2)
    weights = np.random.default_rng(seed).random((5, 6))
    weights[3, 3], weights[1, 2] = 0, np.nan  # The second is on land.
    model = fit(
        data,
        sample_dims="time",
        solver=solver,
        standardize=standardize,
        feature_weights=weights if weighted else None,
        groupby="time.season" if grouped else None,
        detrend="time" if detrended else None,
    )
    xr.testing.assert_allclose(model.reconstruct(data), data, rtol=0, atol=1e-8)
    xr.testing.assert_allclose(
        model.inverse_transform(model.transform(data, whiten=True)), data, rtol=0, atol=1e-8
    )


@every_solver
def test_a_feature_of_no_weight_is_regressed_on_the_scores(solver):
    x = live(DATA)
    weights = np.arange(28.0)
    model = fit(x, feature_weights=weights, n_components=3, solver=solver)
    scores = model.transform(x).values
    assert_variances(model, svd_pca(x, weights=weights)[0])
    assert_allclose(model.patterns, np.linalg.lstsq(scores, x - x.mean(axis=0))[0], atol=1e-9)


def test_every_way_to_give_weights():
    cosine = np.cos(np.deg2rad(DATA.lat))
    area = cosine.broadcast_like(DATA[0]).drop_vars("time", errors="ignore")
    expected = svd_pca(live(DATA), weights=area.values[DATA[0].notnull()])[0]
    curvilinear = (
        DATA.drop_vars("lat")
        .rename(lat="y")
        .assign_coords(TLAT=(("y", "lon"), np.tile(DATA.lat, (6, 1)).T))
    )
    cases = [
        (DATA, "coslat"),
        (curvilinear, "coslat"),
        (DATA.rename(lat="north"), "coslat"),
        (DATA, cosine[::-1]),
        (DATA, area.T),
        (DATA, cosine.values[:, None]),
        (DATA.to_dataset().assign(area=area), "area"),
        (DATA.to_dataset(), area.to_dataset(name="sst")),
    ]
    for data, weights in cases:
        assert_variances(
            fit(data, sample_dims="time", feature_weights=weights, n_components=3), expected
        )


def test_any_label_groups_samples(tmp_path):
    batch = np.array(["b", "a", "c"])[np.arange(72) % 3]
    expected = svd_pca(
        live(
            DATA.assign_coords(batch=("time", batch))
            .groupby("batch")
            .map(lambda x: x - x.mean("time"))
        )
    )[0]
    labelled = DATA.assign_coords(batch=("time", batch))
    for data, groupby in [
        (labelled, "batch"),
        (DATA.to_dataset().assign(batch=("time", batch)), "batch"),
        (DATA, labelled.batch),
        (DATA, batch),
    ]:
        fit(data, sample_dims="time", groupby=groupby).save(tmp_path / "model", overwrite=True)
        model = load(tmp_path / "model")
        assert_variances(model, expected)
        scores = model.transform(data, groupby=None if isinstance(groupby, str) else groupby)
        xr.testing.assert_allclose(
            model.inverse_transform(scores).drop_vars(["batch", "group"], errors="ignore"),
            data.drop_vars("batch", errors="ignore"),
        )


def test_a_datetime_accessor_works_on_new_dates():
    model = fit(DATA[:48], sample_dims="time", groupby=DATA[:48].time.dt.month, n_components=2)
    assert_allclose(model.mean, DATA[:48].groupby("time.month").mean())
    assert np.isfinite(model.transform(DATA[48:])).all()


@every_solver
def test_several_variables_keep_their_own_grids(solver):
    other = (
        field(72, seed=1, shape=(3, 4), name="slp")
        .rename(lat="y", lon="x")
        .assign_attrs(units="Pa")
    )
    dataset = xr.Dataset(
        {
            "sst": DATA.chunk(time=10),
            "slp": other.chunk(time=7, x=2).transpose("y", "time", "x"),
            "index": DATA[:, 2, 2].drop_vars(["lat", "lon"]),
        }
    )
    x = np.hstack([live(DATA), live(other), live(dataset["index"] + 0)])
    with pytest.warns(UserWarning, match="different units.*standardize"):
        model = fit(dataset, sample_dims="time", solver=solver, n_components=3)
    assert_variances(model, svd_pca(x)[0])
    assert (
        model.patterns["slp"].dims == ("mode", "y", "x")
        and model.patterns["slp"].attrs["units"] == "Pa"
    )
    assert_up_to_sign(
        model.transform(dataset[["slp", "index", "sst"]]).T, svd_pca(x)[2].T[:3], 1e-9
    )
    assert model.reconstruct(dataset)["slp"].dims == ("y", "time", "x")


def test_maps_are_those_of_the_scores():
    model = fit(
        DATA, sample_dims="time", n_components=3, standardize=True, feature_weights="coslat"
    )
    for each in (model, model.varimax(3)):
        scores = each.transform(DATA, whiten=True)
        assert_allclose(np.cov(scores.T), np.eye(3), atol=1e-10)
        assert_allclose(each.covariance_maps(), xr.cov(scores, DATA, "time"), atol=1e-10)
        assert_allclose(each.correlation_maps(), xr.corr(scores, DATA, "time"), atol=1e-10)


def test_varimax_keeps_the_reconstruction():
    model = fit(
        DATA, sample_dims="time", n_components=6, groupby="time.month", feature_weights="coslat"
    )
    rotated = model.varimax(4)
    xr.testing.assert_allclose(rotated.reconstruct(DATA), model.truncate(4).reconstruct(DATA))
    assert_allclose(rotated.transform(DATA).var("time", ddof=1), rotated.explained_variance)
    assert_allclose(rotated.explained_variance.sum(), model.explained_variance[:4].sum())
    with pytest.raises(PlanError, match="Only 2 modes"):
        fit(DATA[:3], sample_dims="time").varimax(3)


@every_solver
def test_north_marks_the_last_mode_by_the_one_after_it(solver):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((800, 5))
    x = np.linalg.qr(x - x.mean(axis=0))[0] * np.sqrt([9, 4, 3.9, 1, 0.1])
    model = fit(x, n_components=2, solver=solver)
    assert model.north_errors()["separated"].values.tolist() == [True, False]
    assert_allclose(model.north_errors(8), model.explained_variance / 2)
    assert not model.north_errors(8)["separated"].any()


@pytest.mark.parametrize(
    "options, text",
    [
        ({"feature_weights": -DATA.lat}, "not negative.*lat=5"),
        ({"feature_weights": DATA.lat[1:] ** 2}, "'lat' has 5 entries, not 4"),
        (
            {"feature_weights": (DATA.lat**2).assign_coords(lat=DATA.lat + 1)},
            "feature_weights and the data differ",
        ),
        ({"feature_weights": np.ones((6, 5))}, r"shape \(6, 5\)"),
        ({"feature_weights": DATA.lat * np.nan}, "zero or NaN"),
        ({"feature_weights": DATA}, "varies along 'time'"),
        ({"feature_weights": "coslt"}, "Did you mean 'coslat'"),
        ({"groupby": "tim.month"}, "needs the coordinate 'tim'"),
        ({"groupby": "time.mnth"}, "no part 'mnth'"),
        ({"groupby": "lat"}, "only along the sample dims"),
        ({"groupby": np.arange(5)}, "one label for each"),
        ({"groupby": np.full(72, np.nan)}, "missing or infinite"),
        ({"detrend": "year"}, "needs the coordinate 'year'"),
    ],
)
def test_bad_options_are_refused_before_any_read(options, text, tmp_path):
    store = CountingStore(to_zarr(DATA, tmp_path / "data.zarr"), "sst")
    with pytest.raises(LayoutError, match=text):
        fit(open_data(store), sample_dims="time", **options)
    assert store.reads == []


def test_latitude_must_be_one_and_weights_cover_the_data():
    options = {"sample_dims": "time", "feature_weights": "coslat"}
    with pytest.raises(LayoutError, match="finds none"):
        fit(DATA.drop_vars("lat"), **options)
    with pytest.raises(LayoutError, match="several: 'lat', 'other'"):
        fit(DATA.assign_coords(other=DATA.lat.variable), **options)
    with pytest.raises(LayoutError, match="NaN for 'sst' at lat=70"):
        fit(DATA, sample_dims="time", feature_weights=DATA.lat.where(DATA.lat < 70) ** 2)


def test_new_samples_must_suit_the_baseline():
    model = fit(
        DATA.where(DATA.time.dt.month < 12, drop=True),
        sample_dims="time",
        groupby="time.month",
        detrend="time",
        n_components=2,
    )
    with pytest.raises(LayoutError, match="never saw time.month = 12"):
        model.transform(DATA.chunk())
    with pytest.raises(LayoutError, match="standard and is now noleap"):
        model.transform(DATA[:5].convert_calendar("noleap"))
    with pytest.raises(LayoutError, match="needs the coordinate 'time'"):
        model.transform(DATA.drop_vars("time"))


@every_solver
def test_a_group_with_only_empty_samples_is_unseen(solver):
    data = DATA.where(DATA.time.dt.month != 3)
    model = fit(data, sample_dims="time", groupby="time.month", n_components=2, solver=solver)
    with pytest.raises(LayoutError, match="never saw time.month = 3"):
        model.transform(DATA)
