"""`regress` equals least squares on the baseline and the index, and its tests hold their level."""

import dask
import iris_sample_data
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from bench.calibration import regression
from bench.calibration.grid import Cell, red
from bench.calibration.rates import rates
from climate import design_of, globe
from helpers import CountingStore, calls_of, cut_finely, to_zarr, traced
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from numpy.testing import assert_allclose

from streampca import LayoutError, MissingDataError, PlanError, fit, open_data, regress
from streampca._display.regression import maps
from streampca._matrix.matrix import Matrix
from streampca._methods.regress import regressed

pytestmark = pytest.mark.filterwarnings("ignore:Left out")
TIME = {"sample_dims": "time"}


def least_squares(x, y, design, weight=None):
    """Return the slope and the partial correlation of each column, on the samples that it has."""
    x = np.asarray(x).reshape(len(y), -1)
    root, found = np.sqrt(np.ones(len(y)) if weight is None else weight), []
    for column in x.T:
        rows = ~np.isnan(column + y)
        pair, terms = (each[rows] * root[rows, None] for each in (np.c_[column, y], design))
        a, b = (pair - terms @ np.linalg.lstsq(terms, pair)[0]).T
        found.append(
            [a @ b / (b @ b), a @ b / np.sqrt(a @ a * (b @ b))] if len(a) else [np.nan] * 2
        )
    return np.transpose(found)


def assert_equals(found, expected):
    for name, values in zip(("slope", "correlation"), expected):
        assert_allclose(found[name].values.ravel(), values, atol=1e-9)


def monthly(values, dim="x", start="1980"):
    time = pd.date_range(start, periods=len(values), freq="MS")
    return xr.DataArray(values, {"time": time}, ("time", dim)[: np.ndim(values)])


def cyclic_index(data):
    return (data[:, 0, 0] + data["gmst"]).reset_coords(drop=True)


@settings(max_examples=6)
@given(
    seed=st.integers(0, 2**32 - 1),
    terms=st.sampled_from(
        [
            {},
            {"groupby": "time.season", "detrend": "time"},
            {"harmonics": 1, "covariates": ["gmst"]},
        ]
    ),
    is_weighted=st.booleans(),
    gaps=st.sampled_from([0, 0.3]),
    height=st.sampled_from([7, 80]),
    lag=st.integers(-3, 3),
)
def test_each_feature_is_fitted_on_its_own_samples(seed, terms, is_weighted, gaps, height, lag):
    data, rng = globe(80, seed), np.random.default_rng(seed)
    index = cyclic_index(data).where(data.time != data.time[40])
    data = data.where(rng.random(data.shape) >= gaps)
    data[9] = data[:21, 3, 3] = np.nan
    options = TIME | terms | {"sample_weights": "trust" if is_weighted else None}
    with pytest.MonkeyPatch.context() as monkeypatch:
        cut_finely(monkeypatch)
        found = regress(data.chunk(time=height, lat=3), index[::-1], lags=[lag, 5], **options)
    design, weight = design_of(data, **terms), data["trust"].values if is_weighted else None
    for each in (lag, 5):
        shifted = index.shift(time=each).values
        assert_equals(found.sel(lag=each), least_squares(data, shifted, design, weight))
    # Nor do the tests depend on the chunks, or on the other lags.
    alone = regress(data, index, lags=[5], **options)
    xr.testing.assert_allclose(found.sel(lag=[5]), alone, rtol=1e-6)


def test_the_index_loses_the_baseline_of_the_base_period():
    data, options = globe(), {"groupby": "time.season", "detrend": "time"}
    index, design = cyclic_index(data), design_of(data, **options)
    is_base = data["time.year"].values <= 2001
    data[100:110, 0] = np.nan
    both = np.c_[index, data.values.reshape(120, -1)]
    both -= design @ (np.linalg.pinv(design[is_base]) @ both[is_base])
    options |= TIME | {"base_period": {"time": slice("1999", "2001")}}
    found = regress(data.chunk(time=50), index, **options)
    assert_equals(found, least_squares(both[:, 1:], both[:, 0], np.ones((120, 1))))
    data[is_base & (data["time.season"] == "JJA").values, 4, 4] = np.nan
    with pytest.warns(UserWarning, match="1 of 38 slopes are NaN"):
        assert regress(data, index, **options)["slope"][4, 4].isnull()
    with pytest.raises(MissingDataError, match="cannot be that of base_period"):
        regress(data, index.where(index["time.year"] > 2000), **options)


def test_with_no_centring_the_line_goes_through_zero():
    data = globe(30) - 279
    data["gmst"] = data["gmst"] - 13.5
    found = regress(data, data["gmst"], center=False, **TIME)
    assert_equals(found, least_squares(data, data["gmst"].values, np.zeros((30, 1))))


@pytest.mark.parametrize("missing", ["drop_samples", "drop_features"])
def test_gaps_can_still_be_dropped_or_refused(missing):
    data = globe(40)
    data[5, 0, 0] = np.nan
    with pytest.raises(MissingDataError, match=missing):
        regress(data, data["gmst"], missing="raise", **TIME)
    with pytest.warns(UserWarning, match="Dropped 1 of"):
        found = regress(data.chunk(time=15), data["gmst"], missing=missing, **TIME)
    data[5 if missing == "drop_samples" else (slice(None), 0, 0)] = np.nan
    assert_equals(found, least_squares(data, data["gmst"].values, np.ones((40, 1))))


def test_lags_use_the_index_beyond_the_field_and_keep_to_members_and_seasons():
    rng = np.random.default_rng(0)
    own = xr.concat([monthly(rng.standard_normal(96)) for _ in range(3)], "member")
    data = xr.concat([monthly(rng.standard_normal((72, 4)), start="1981")] * 3, "member")
    data = (data + own.shift(time=3)).transpose("time", "member", "x")
    winter = data["time.season"].values == "DJF"
    options = {"sample_dims": ("time", "member"), "lags": [3, -14]}
    for index in (own.assign_coords(member=[0, 1, 2]), own[0]):
        data["member"] = [0, 1, 2]
        selected = regress(data.chunk(time=20), index, select={"time.season": "DJF"}, **options)
        xr.testing.assert_allclose(selected, regress(data[winter], index, **options))
        for lag in (3, -14):
            y = (index.shift(time=lag) + 0 * data[winter, :, 0]).transpose("time", "member")
            expected = least_squares(data[winter], y.values.ravel(), np.ones((y.size, 1)))
            assert_equals(selected.sel(lag=lag), expected)


def test_lags_and_gaps_take_one_read_on_workers_too(tmp_path, client):
    data = globe(60)
    index = cyclic_index(data)
    data = data.where(np.random.default_rng(0).random(data.shape) > 0.2)
    path, options = to_zarr(data, tmp_path / "z", time=20, lat=3), TIME | {"lags": [0, 2]}
    on_workers, store = regress(open_data(path), index, **options), CountingStore(path, "z")
    with dask.config.set(scheduler="threads"):
        counted = regress(xr.open_zarr(store, consolidated=False)["z"], index, **options)
    assert len(store.reads) == 6
    expected = least_squares(data, index.shift(time=2).values, np.ones((60, 1)))
    for found in (on_workers, counted):
        assert_equals(found.sel(lag=2), expected)


def test_the_lowest_limit_that_is_accepted_is_kept():
    rng = np.random.default_rng(0)
    data = monthly(rng.standard_normal((60, 4000))).chunk(time=20)
    gappy, index = data.where(data < 2).persist(), monthly(rng.standard_normal(60))
    refusals = []
    for limit in np.geomspace(1e7, 3e8, 12):
        try:
            with traced() as memory:
                regress(gappy, index, lags=[0, 1], memory_limit=limit, **TIME)
            break
        except PlanError as error:
            refusals.append(str(error))
    assert memory.peak < limit < 3e8
    assert "fewer series or lags" in refusals[0] and "The field has gaps" in refusals[-1]


def test_on_independent_samples_the_tests_are_the_textbooks():
    rng = np.random.default_rng(0)
    index = rng.standard_normal(400)
    table = rng.standard_normal((400, 200)) + np.outer(index, np.linspace(0, 1, 200) ** 4 * 5)
    table[:, 0] = 7
    found = regress(table, index)
    fits = [scipy.stats.linregress(index, column) for column in table.T[1:]]
    errors = found["standard_error"].values[1:] / [each.stderr for each in fits]
    assert abs(np.median(errors) - 1) < 0.04 and abs(errors - 1).max() < 0.35
    assert_allclose(found["p_value"][1:], [each.pvalue for each in fits], atol=0.1)
    assert_allclose(found["q_value"][1:], scipy.stats.false_discovery_control(found["p_value"][1:]))
    assert [float(found[name][0]) for name in ("slope", "p_value", "q_value")] == [0, 1, 1]


@pytest.mark.parametrize(
    "noise, option", [("red 0.9", "groupby"), ("band-passed", "none"), ("oscillating", "members")]
)
def test_a_slice_of_the_calibration(noise, option):
    found = rates(regression.trial, Cell(noise, (120, 2000), option), 4)
    for name, (low, high) in regression.CALIBRATION.targets.items():
        assert low - 0.02 * (low > 0.5) <= found[name].value <= high and found[name].answered == 1


@pytest.mark.parametrize("kind", ["winters", "seasonal variance", "random walks", "one for all"])
def test_the_level_holds_off_the_grid(kind):
    rng, options = np.random.default_rng(0), dict(TIME)
    data, index = monthly(red(0.9)(rng, 360, 150)), monthly(red(0.9)(rng, 360, 24), "series")
    if kind == "winters":
        options["select"] = {"time.season": "DJF"}
    elif kind == "seasonal variance":
        data, index = (x * (1.1 + np.cos(x["time.month"] * np.pi / 6)) for x in (data, index))
    elif kind == "random walks":
        data, index = data.cumsum("time"), index.cumsum("time")
    else:  # Members that are all alike hold no more evidence than one.
        data, options["sample_dims"] = data.expand_dims(member=4), ("member", "time")
    assert 0.02 < float((regress(data, index, **options)["p_value"] < 0.05).mean()) < 0.08


def test_el_nino_is_significant_and_its_map_hides_nothing():
    sst = open_data(f"{iris_sample_data.path}/ostia_monthly.nc").compute()
    options = TIME | {"groupby": "time.month"}
    index = fit(sst, n_components=1, **options).transform(sst, whiten=True).sel(mode=1)
    found, model, _ = regressed(sst, index, None, None, options)
    assert found["q_value"].where(found["correlation"] > 0.9).max() < 0.05
    figure = maps(found, model._metadata.grid, None)
    mesh, dots = figure.axes[0].collections
    assert mesh.get_array().count() == found["slope"].count()
    lon, lat = (xr.DataArray(each) for each in dots.get_offsets().data.T)
    marked = found["p_value"].sel(longitude=lon % 360, latitude=lat, method="nearest")
    assert marked.size > 20 and (marked < 0.05).all()
    pyplot.close(figure)


def test_what_is_too_short_to_tell_is_nan_and_said():
    rng = np.random.default_rng(0)
    data, index = monthly(rng.standard_normal((40, 3))), monthly(rng.standard_normal(40))
    data[6:, 1] = data[1:, 2] = np.nan
    with pytest.warns(UserWarning) as caught:
        found = regress(data, index, **TIME)
    assert found["slope"].isnull().values.tolist() == [False, False, True]
    assert found["q_value"].isnull().values.tolist() == [False, True, True]
    assert "too short" in str(caught[1].message) and "too short" in found.attrs["warnings"]


@pytest.mark.parametrize(
    "change, options, error, text",
    [
        (lambda y: y["time.month"], {"groupby": "time.month"}, PlanError, "Nothing is left"),
        (lambda y: y, {"lags": [0, 39]}, MissingDataError, "index at lag=39"),
        (lambda y: y, {"lags": [1, 1]}, PlanError, "distinct"),
        (lambda y: y.expand_dims("lag"), {"lags": [1]}, LayoutError, "Rename"),
        (lambda y: y.where(y < 1, np.inf), {}, MissingDataError, "index holds infinity"),
        (lambda y: y[:0], {}, LayoutError, "index is empty"),
        (lambda y: y.to_series().to_period(), {}, LayoutError, 'match="day"'),
        (lambda y: y, {"match": "week"}, PlanError, "match must be"),
    ],
)
def test_refusals_come_before_the_read(change, options, error, text, monkeypatch):
    reads, data = calls_of(monkeypatch, Matrix, "reduce"), globe(40, freq="MS")
    with pytest.raises(error, match=text):
        regress(data, change(data["gmst"]), **options, **TIME)
    assert not reads
