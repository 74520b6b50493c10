"""Harmonics, covariates, weighted samples, base periods, and no baseline at all."""

import numpy as np
import pytest
import xarray as xr
from climate import ALL_SOLVERS, assert_agrees, globe, reference
from helpers import (
    CountingStore,
    anomalies,
    assert_up_to_sign,
    assert_variances,
    decaying,
    live,
    svd_pca,
    to_zarr,
)
from numpy.testing import assert_allclose
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer

from streampca import LayoutError, MissingDataError, PlanError, accumulate, fit, load, merge

pytestmark = pytest.mark.usefixtures("every_cut")
FIT = {"sample_dims": "time", "n_components": 3}
TERMS = {"groupby": "time.season", "detrend": "time", "harmonics": 2, "covariates": ["gmst"]}


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_means_trend_harmonics_and_covariates_are_one_fit(solver, tmp_path):
    data = globe()
    fit(data.chunk(time=25, lat=2), **FIT, **TERMS, solver=solver).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert_agrees(model, data, reference(data, **TERMS), solver)
    assert model.to_dataset()["slope"].attrs["units"] == "m per day"
    assert model.to_dataset().attrs["format_version"] == 2


def test_scores_carry_what_rebuilds_the_data():
    data = globe()
    model = fit(data, sample_dims="time", **TERMS)
    assert_allclose(model.inverse_transform(model.transform(data)), data, atol=1e-9)


@pytest.mark.parametrize(("calendar", "days"), [("360_day", 360), ("noleap", 365)])
def test_the_phase_is_the_share_of_the_calendars_own_year(calendar, days):
    data = globe().assign_coords(
        time=xr.date_range("1850", periods=120, freq="11D", calendar=calendar)
    )
    angle = 2 * np.pi * np.arange(120) * 11 / days
    left = anomalies(live(data), covariates=np.c_[np.cos(angle), np.sin(angle)])
    assert_variances(fit(data, **FIT, harmonics=1), svd_pca(left)[0], 1e-11)


@pytest.mark.parametrize("solver", ["covariance", "svd", "sketch"])
@pytest.mark.slow
def test_parts_too_short_for_their_own_baseline_merge(solver, tmp_path):
    data = globe()
    for i, rows in enumerate([slice(0, 2), slice(2, 70), slice(70, None)]):
        accumulate(data[rows], sample_dims="time", **TERMS, solver=solver).save(tmp_path / f"{i}")
    total = merge(load(tmp_path / f"{i}") for i in range(3))
    assert_agrees(fit(total, n_components=3), data, reference(data, **TERMS))


def test_collinear_terms_are_named():
    data = globe()
    data = data.assign_coords(twice=(2 * data.gmst + 1).astype("f4"), month=data["time.month"])
    with pytest.raises(LayoutError, match="'twice' is collinear with 'gmst' and the mean"):
        fit(data, **FIT, covariates=["gmst", "twice"])
    with pytest.raises(LayoutError, match="'month' is collinear with the means by time.month"):
        fit(data, **FIT, covariates="month", groupby="time.month")
    with pytest.raises(LayoutError, match="'twice' is collinear"):
        fit(accumulate(data, sample_dims="time", covariates=["gmst", "twice"]))
    with pytest.raises(LayoutError, match="harmonic 'cos 1'"):
        fit(globe(freq="YS"), **FIT, harmonics=1)
    with pytest.raises(LayoutError, match="needs one coordinate of dates"):
        fit(data.drop_vars(["time"]), **FIT, harmonics=1)


@pytest.mark.parametrize("solver", ALL_SOLVERS)
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_sample_weights_are_numpys_aweights(solver, scale):
    x, w = decaying(90, 12, offset=50), np.random.default_rng(0).random(90).round(1) * scale
    assert (w == 0).any()
    expected = np.linalg.eigvalsh(np.cov(x.T, aweights=w, ddof=2))[::-1]
    for dtype, tol in ((float, 1e-6 if solver == "randomized" else 1e-12), ("f4", 3e-6)):
        model = fit(x.astype(dtype), n_components=3, sample_weights=w, ddof=2, solver=solver)
        assert_variances(model, expected, tol)
        assert_allclose(model.mean, np.average(x, axis=0, weights=w), rtol=1e-6)


def test_weighted_statistics_merge(tmp_path):
    data = globe()[:, 3:]
    for i, part in enumerate((data[:30], data[30:])):
        accumulate(part, sample_dims="time", sample_weights="trust").save(tmp_path / f"{i}")
    total = merge(load(tmp_path / f"{i}") for i in range(2))
    expected = np.cov(live(data).T, aweights=data.trust)
    assert_allclose(total.covariance().values.reshape(16, 16), expected, atol=1e-12)
    assert total.count == 120
    with pytest.raises(LayoutError, match="having sample_weights"):
        merge([load(tmp_path / "0"), accumulate(data[30:], sample_dims="time")])


def test_a_negative_weight_is_named():
    data = globe()
    with pytest.raises(LayoutError, match="is -1 at time=1999-01-14"):
        fit(data, **FIT, sample_weights=data.trust.where(data.time != data.time[1], -1))


def in_years(data, first, last):
    return (data["time.year"].values >= first) & (data["time.year"].values <= last)


@pytest.mark.parametrize("solver", ALL_SOLVERS)
@pytest.mark.parametrize("months", [None, [12, 1, 2, 3]])
def test_the_base_period_is_fitted_whatever_is_selected(solver, months):
    data, select = globe(), months and {"time.month": months}
    options = {"select": select, "base_period": {"time": slice("2000", "2001")}, **TERMS}
    model = fit(data.chunk(time=25, lat=2), **FIT, **options, solver=solver)
    rows = months and np.isin(data["time.month"], months)
    assert_agrees(
        model, data, reference(data, rows=rows, base=in_years(data, 2000, 2001), **TERMS), solver
    )
    assert model.n_samples == (rows.sum() if months else 120)


def test_a_base_period_costs_the_covariance_solver_no_read(tmp_path):
    store = CountingStore(to_zarr(globe(), tmp_path / "z.zarr", time=10), "z")
    data = xr.open_zarr(store, consolidated=False)["z"]
    options = {
        "select": {"time": slice("2001-06", None)},
        "base_period": {"time": ["1999", "2001"]},
    }
    fit(data, **FIT, **options, solver="covariance")
    assert sorted(store.reads) == sorted(f"z/c/{t}/0/0" for t in (0, 1, 2, 3, *range(6, 12)))


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_what_the_base_period_lacks_is_named(solver):
    data, options = (
        globe(),
        {**FIT, "base_period": {"time": slice("1999", "1999")}, "solver": solver},
    )
    with pytest.raises(LayoutError, match="no sample with time.month = 7, 8, 9, 10, 11, 12"):
        fit(
            data,
            **options | {"base_period": {"time": slice(None, "1999-06")}},
            groupby="time.month",
        )
    early = data["time.year"] == 1999
    with pytest.raises(MissingDataError, match="no sample with values in the group JJA"):
        fit(data.where(~(early & (data["time.season"] == "JJA"))), **options, groupby="time.season")
    with pytest.raises(MissingDataError, match="no value for 'z' at lat=20, lon=0"):
        fit(
            data.where(~(early & (data.lat == 20))), **options, select={"time": slice("2000", None)}
        )
    with pytest.raises(PlanError, match="Batches take no base_period"):
        fit(iter([data]), sample_dims="time", base_period=options["base_period"])


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_uncentred_tf_idf_is_scikit_learns_truncated_svd(solver):
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.3, size=(200, 4)) @ rng.gamma(0.2, size=(4, 90)) * 0.2
    x = TfidfTransformer().fit_transform(rng.poisson(rates))
    theirs = TruncatedSVD(3, algorithm="arpack").fit(x)
    model = fit(x, n_components=3, center=False, solver=solver)
    is_exact = solver != "randomized"
    assert_variances(model, theirs.singular_values_**2 / 199, 1e-12 if is_exact else 1e-6)
    assert_up_to_sign(model.components, theirs.components_, 1e-9 if is_exact else 1e-3)
    assert not model.mean.any()
    assert_allclose(model.transform(x), x @ model.components.values.T, atol=1e-12)


def test_statistics_can_be_fitted_uncentred():
    x = decaying(50, 6, offset=3)
    expected = np.linalg.svd(x, compute_uv=False) ** 2 / 49
    assert_variances(fit(accumulate(x), center=False), expected)
    assert_variances(fit(iter([x[:20], x[20:]]), center=False), expected)
    with pytest.raises(PlanError, match="takes no detrend"):
        fit(globe(), **FIT, center=False, detrend="time")


@pytest.mark.parametrize(
    "period",
    [
        {"time": slice("1981", "2000")},
        {"time": slice("2001", "2003")},
        {"time.year": slice(1998, 2001)},
        {"time.year": [1998, 1999]},
    ],
)
def test_a_base_period_beyond_the_data_is_refused(period):
    with pytest.raises(LayoutError, match="lacks some of those years.*from 1999 to 2002"):
        fit(globe(), **FIT, base_period=period)


def test_an_open_base_period_takes_what_there_is():
    model = fit(globe(), **FIT, base_period={"time": slice(None, "2005")})
    assert_allclose(model.mean, globe().mean("time"))


def test_a_base_period_with_years_left_out_is_refused():
    data = globe(300)
    data = data.sel(time=data.time.dt.year != 2001)
    with pytest.raises(LayoutError, match="lacks some of those years"):
        fit(data, **FIT, base_period={"time": slice("2000", "2003")})
    model = fit(data, **FIT, base_period={"time.year": [2000, 2002, 2003]})
    assert_agrees(
        model, data, reference(data, base=data.time.dt.year.isin([2000, 2002, 2003]).values)
    )
