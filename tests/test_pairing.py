"""Two datasets pair by period and on the samples that both have; and the chance of their modes."""

import iris_sample_data
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from bench.calibration import coupled
from bench.calibration.grid import Cell, red
from bench.calibration.rates import rates
from helpers import anomalies, live
from numpy.testing import assert_allclose

from streampca import LayoutError, MissingDataError, cca, load, mca, open_data, regress

pytestmark = pytest.mark.filterwarnings("ignore:Left out", "ignore:Dropped", "ignore:Some samples")
TIME = {"sample_dims": "time"}


def noise(start, m, n=3, freq="MS", calendar="standard", seed=0, dim="x"):
    time = xr.date_range(start, periods=m, freq=freq, calendar=calendar)
    values = np.random.default_rng(seed).standard_normal((m, n))
    return xr.DataArray(values, {"time": time}, ("time", dim))


def singular_values(x, y, group=None, weights=None):
    a, b = (anomalies(each, group, weights=weights) for each in (x, y))
    return np.linalg.svd(np.cov(a.T, b.T, aweights=weights)[: a.shape[1], a.shape[1] :])[1]


def test_real_months_that_are_stamped_on_different_days(cli):
    paths = [f"{iris_sample_data.path}/{name}.nc" for name in ("ostia_monthly", "SOI_Darwin")]
    sst, soi = open_data(paths[0]).sel(longitude=slice(190, 200)), open_data(paths[1])
    with pytest.raises(LayoutError, match='match="month" to pair the 54'):
        regress(sst, soi, **TIME)
    words = "--sample-dims time --select longitude=190..200 --match month --lags=-2,3"
    printed = cli("regress", *paths, "maps.nc", *words.split())
    assert "-2 (54), 3 (54)" in printed.out
    expected = np.polyfit(soi.sel(time=slice("2006-01", "2010-06")), live(sst), 1)[0]
    assert_allclose(xr.load_dataset("maps.nc")["slope"].sel(lag=3).values.ravel(), expected)


def test_days_pair_across_calendars_and_lag_in_the_field_s_own():
    field = noise("2000-02-01", 60, freq="D", calendar="noleap")
    index = noise("2000-01-01 12:00", 80, 1, "D", seed=1)[:, 0]
    with pytest.raises(LayoutError, match='match="day"'):
        regress(field, index, **TIME)
    with pytest.warns(UserWarning, match="Left out 12 of the field's 60 samples"):
        found = regress(field, index.rename(time="date"), match="day", lags=[0, 2], **TIME)
    values = np.delete(index.values, 59)  # 29 February
    for lag in (0, 2):
        y = values[31 - lag :]
        assert_allclose(found["slope"].sel(lag=lag), np.polyfit(y, field[: len(y)], 1)[0])


def test_years_pair_with_their_numbers():
    field, values = noise("1990-07-01", 20, freq="YS-JUL"), np.random.default_rng(1).random(30)
    index = pd.Series(values, pd.Index(np.arange(1985, 2015), name="year")).to_xarray()
    found = regress(field, index, match="year", **TIME)
    assert_allclose(found["slope"], np.polyfit(values[5:25], field, 1)[0])


@pytest.mark.parametrize("method", [regress, mca])
@pytest.mark.parametrize(
    "other, text",
    [
        (noise("2000", 400, freq="D", dim="y"), "has 31 in 2000-01"),
        (noise("2010", 30, dim="y"), r"No month .*2000-01 to 2002-06.*2010-01"),
        (noise("2000", 30, dim="y").drop_vars("time"), "needs dates"),
    ],
)
def test_periods_that_cannot_be_paired_are_refused(method, other, text):
    with pytest.raises(LayoutError, match=text):
        method(noise("2000", 30), other, match="month", **TIME)


def test_two_fields_pair_on_their_overlap_with_the_first_s_weights():
    x, y = noise("2000", 60, 4), noise("2001", 70, 80, "ME", "360_day", 1)
    x["w"] = "time", np.linspace(1, 3, 60)
    options = TIME | {"groupby": "time.month", "sample_weights": "w", "match": "month"}
    with pytest.warns(UserWarning) as caught:
        model = mca(x.chunk(time=25), y[::-1], **options)
    assert "12 of the 60" in str(caught[0].message) and "22 of the 70" in repr(model)
    expected = singular_values(x[12:], y[:48], x["time.month"][12:], x["w"].values[12:])
    assert_allclose(model.singular_values, expected, rtol=1e-9)


@pytest.mark.parametrize("missing", ["raise", "drop_samples"])
def test_fields_with_different_gaps_pair_on_the_samples_that_both_have(missing):
    x, y = noise("2000", 60, 4), noise("2000", 60, 70, seed=1)
    x[[3, 20], 0 if missing == "drop_samples" else slice(None)] = y[[20, 21, 59]] = np.nan
    options = TIME | {"groupby": "time.season", "missing": missing}
    with pytest.warns(UserWarning) as caught:
        model = mca(x, y[::-1].chunk(time=25), **options)
    assert any("on the 56 samples that they share" in str(each.message) for each in caught)
    a, b = (each.drop_isel(time=[3, 20, 21, 59]) for each in (x, y))
    assert_allclose(model.singular_values, singular_values(a, b, a["time.season"]), rtol=1e-9)
    xr.testing.assert_allclose(model.to_dataset(), mca(a, b, **options).to_dataset(), atol=1e-9)
    with pytest.raises(MissingDataError, match="0 in common"):
        mca(x.where(x["time.year"] < 2002), y.where(y["time.year"] >= 2002), **options)


@pytest.mark.filterwarnings("ignore:The fields have different gaps")
def test_two_scenes_with_different_clouds():
    rng = np.random.default_rng(0)
    before = xr.DataArray(rng.standard_normal((3, 30, 30)), dims=("band", "y", "x"))
    after = before + rng.standard_normal(before.shape) * [[[0.1]], [[1]], [[1000]]]
    before[:, :2], after[:, 10:15, 5:9] = np.nan, np.nan
    model = cca(before, after, n_pcs=3, feature_dims="band")
    a, b = (x.values[:, (before + after)[0].notnull()].T for x in (before, after))
    a, b = (np.linalg.qr(anomalies(x))[0] for x in (a, b))
    assert_allclose(model.correlations, np.linalg.svd(a.T @ b)[1], rtol=1e-8)
    assert (model.p_values < 0.05).values.tolist() == [True, True, False]


@pytest.mark.slow
def test_a_slice_of_the_calibration():
    """Many features of red noise are the hard case: their first modes correlate by 0.98."""
    found = rates(coupled.trial, Cell("red 0.9", (120, 400), "groupby"), 4)
    rejected, power, cca_rejected, _ = (each.value for each in found.values())
    assert rejected <= 1 / 8 and cca_rejected <= 1 / 8 and power == 1


@pytest.mark.slow
def test_a_long_record_has_the_same_p_values_from_lazy_scores(tmp_path):
    rng = np.random.default_rng(0)
    shared = red(0.9)(rng, 12_000, 2) * [10, 0.7]
    x, y = (red(0.9)(rng, 12_000, 12) + np.pad(shared, [(0, 0), (0, 10)]) for _ in range(2))
    x[100:200] = y[100:200] = np.nan
    mca(x, y, n_components=4).save(tmp_path / "m.nc")
    model, chunked = (
        load(tmp_path / "m.nc"),
        (xr.DataArray(each).chunk(dim_0=2000) for each in (x, y)),
    )
    assert (model.p_values < 0.05).values.tolist() == [True, True, False, False]
    assert_allclose(mca(*chunked, n_components=4, memory_limit="8MB").p_values, model.p_values)
    assert "p values" in repr(model) and "p_values" in model.to_dataset()


def test_modes_of_too_short_a_record_have_no_p_values():
    x = noise("2000", 14)
    with pytest.warns(UserWarning, match="NaN from mode 3 on, as 14 samples are too few"):
        model = mca(x, x + 0.01 * noise("2000", 14, seed=1), **TIME)
    assert model.p_values.isnull().values.tolist() == [False, False, True]
