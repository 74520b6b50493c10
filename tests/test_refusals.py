"""A default gives the right answer or is refused, and messages advise only what is taken."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.signal
import scipy.sparse
import xarray as xr
from helpers import SOLVERS, assert_variances, calls_of, decaying, field, live, svd_pca, traced
from numpy.testing import assert_allclose
from test_lazy_model import fit_lazily
from test_small_modes import graded, noise

from streampca import (
    ConvergenceWarning,
    MissingDataError,
    PlanError,
    _options,
    accumulate,
    cca,
    extended,
    fit,
    hilbert,
    mca,
    pop,
    regress,
)
from streampca._math import centring
from streampca._matrix.matrix import Matrix
from streampca._run import planner

FILL, LARGEST = 9.969209968386869e36, float(np.finfo("f4").max)


@pytest.mark.parametrize("solver", [*SOLVERS, "sketch"])
@pytest.mark.parametrize(
    "value, dtype", [(FILL, "f4"), (FILL, "f8"), (-LARGEST, "f4"), (FILL / 86400, "f4")]
)
def test_a_fill_value_that_arrives_as_data_is_refused(solver, value, dtype):
    data = field(dtype=dtype)
    data[17, 4, 1] = value
    with pytest.raises(MissingDataError, match="lat=70, lon=60.1.*open_data.*nodata"):
        fit(data, sample_dims="time", solver=solver, n_components=2)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fit(np.where(np.arange(20) == 3, np.float32(FILL), x)),
        lambda x: fit(np.where(x == 1, np.nan, x), missing="fill_mean"),
        lambda x: fit(np.vstack([x, -x])),
        lambda x: fit(scipy.sparse.csr_array(x)),
        lambda x: fit(scipy.sparse.csr_array(x), solver="randomized"),
        lambda x: fit(x, preprocess="log1p"),
        lambda x: fit(iter([x])),
        lambda x: fit_lazily(x, solver="gram"),
        lambda x: regress(x, np.arange(40.0)),
    ],
)
def test_by_any_route(call):
    x = np.eye(40, 20, dtype="f4")
    x[7, 3] = LARGEST
    with pytest.raises(MissingDataError, match="mean missing"):
        call(x)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_fill_value_gets_no_scores(standardize):
    x = decaying(50, 4).astype("f4")
    model = fit(x, standardize=standardize)
    x[7, 3] = FILL
    with pytest.raises(MissingDataError, match="mean missing"):
        model.transform(x)


def test_clean_data_is_not_scanned_and_huge_data_is_fitted(monkeypatch):
    scans, x = calls_of(monkeypatch, centring, "refuse_fill"), decaying(50, 4, offset=280)
    assert_variances(fit(x), svd_pca(x)[0])
    assert not scans
    assert_variances(fit(x * 1e34), svd_pca(x * 1e34)[0])
    assert scans


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fit_lazily(x, solver="gram"),
        lambda x: fit(iter([x])),
        lambda x: accumulate(x).covariance(),
        lambda x: regress(x, np.arange(30.0)),
    ],
)
@pytest.mark.parametrize("start", [2**53 + 9, -(2**62)])
def test_integers_that_float64_rounds_are_refused(call, start):
    with pytest.raises(MissingDataError, match=r"feature=1 .*2\*\*53"):
        call(np.random.default_rng(0).integers(0, 4, (30, 2)) + np.array([0, start]))


def test_iteration_that_is_far_off_is_refused_unless_its_limit_was_given(monkeypatch):
    x, options = noise(1300, 1300), {"n_components": 3, "solver": "randomized"}
    with pytest.warns(ConvergenceWarning, match="not converged"):
        model = fit(x, **options, max_passes=2)
    assert abs(model.explained_variance / svd_pca(x)[0][:3] - 1).max() > 0.01
    monkeypatch.setattr(_options.FitOptions, "most_passes", 2)
    with pytest.raises(PlanError, match="not converged.*max_passes"):
        fit(x, **options)


def test_iteration_that_only_warns_by_default_is_within_1_percent(monkeypatch):
    x = decaying(900, 900, power=0.25)
    monkeypatch.setattr(_options.FitOptions, "most_passes", 2)
    with pytest.warns(ConvergenceWarning, match="not converged"):
        model = fit(x, n_components=3, solver="randomized")
    assert_allclose(model.explained_variance, svd_pca(x)[0][:3], rtol=0.01)


def test_fills_that_have_not_settled_are_refused(monkeypatch):
    x = np.where(noise(40, 9, seed=1) > 0.3, np.nan, decaying(40, 9))
    monkeypatch.setattr(_options.FitOptions, "most_rounds", 2)
    with pytest.raises(PlanError, match="not settled in 2 rounds"):
        fit(x, missing="iterate", n_components=2)


def test_a_share_of_the_variance_that_is_not_reached_is_refused(monkeypatch):
    monkeypatch.setattr(planner, "_FRACTION_MODES", 4)
    x, options = decaying(80, 40), {"variance_fraction": 0.9, "solver": "randomized"}
    with pytest.raises(PlanError, match="4 modes sought explain .* short of"):
        fit(x, **options)
    assert_variances(fit(x, n_components=4, **options), svd_pca(x)[0], 1e-6)


@pytest.mark.parametrize("weights", [None, "coslat", "area"])
def test_areas_do_not_silence_the_warning_of_units(weights):
    data = xr.Dataset({"t": field(), "p": field(seed=1).assign_attrs(units="Pa")})
    with pytest.warns(UserWarning, match="different units") as caught:
        model = fit(data, sample_dims="time", feature_weights=weights, n_components=3)
    assert caught[0].filename == __file__
    if weights is None:
        assert_variances(model, svd_pca(np.c_[live(data["t"]), live(data["p"])])[0])


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_base_period_that_is_mostly_empty_is_refused(solver):
    data = field()
    data[:10] = np.nan
    options = {"sample_dims": "time", "solver": solver, "n_components": 2}
    with pytest.raises(MissingDataError, match="Only 2 of the 12 samples of base_period"):
        fit(data, base_period={"time": slice("2000", "2000")}, **options)
    model = fit(data, base_period={"time": slice("2000", "2001")}, **options)
    assert_allclose(model.mean, data[:24].mean("time"))


def test_a_lazy_fit_says_what_it_filled():
    x = np.where(noise(20, 50, seed=1) > 1.3, np.nan, decaying(20, 50))
    with pytest.warns(UserWarning, match="filled with the mean") as caught:
        model = fit_lazily(x, missing="fill_mean", n_components=3, solver="gram")
    assert "iterate" not in str(caught[0].message) and "filled with the mean" in repr(model)
    assert_variances(model, svd_pca(np.where(np.isnan(x), np.nanmean(x, axis=0), x))[0])


def test_select_does_not_silence_the_note_on_an_index():
    data, options = field(), {"sample_dims": "time", "select": {"lat": slice(0, 90)}}
    index = data[:, 2, 2].reset_coords(drop=True)
    with pytest.warns(UserWarning, match="samples of the index"):
        found = regress(data[5:], index, **options)
    expected = np.polyfit(index[5:], live(data[5:].sel(lat=slice(0, 90))), 1)[0]
    assert_allclose(live(found["slope"].values[None])[0], expected)


def test_regress_far_from_zero():
    x = xr.DataArray(np.random.default_rng(0).integers(0, 8, (60, 5)), dims=("time", "x"))
    x, index = x.assign_coords(g=("time", np.arange(60) % 3)).chunk(time=25), noise(60)
    near, far = (regress(x + offset, index, groupby="g") for offset in (0, 10**14))
    xr.testing.assert_allclose(far, near, atol=1e-10)


CALLS = {
    "fit": lambda x, **options: fit(x, n_components=2, **options),
    "lazy": lambda x, **options: fit_lazily(x, n_components=2, solver="gram", **options),
    "accumulate": accumulate,
    "batches": lambda x, **options: fit(iter([x]), n_components=2, **options),
    "regress": lambda x, **o: regress(x, np.arange(len(x)) ** 2.0, **{"missing": "raise"} | o),
    "hilbert": hilbert,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_every_advised_way_with_gaps_is_taken(name):
    x = decaying(30, 6)
    x[0, 2] = np.nan
    with pytest.raises(MissingDataError) as refusal:
        CALLS[name](x)
    advised = re.findall(r'missing="(\w+)"', str(refusal.value))
    assert advised
    for missing in advised:
        CALLS[name](x, missing=missing)


def test_the_estimator_is_advised_no_option_that_it_lacks():
    da, PCA = pytest.importorskip("dask.array"), pytest.importorskip("streampca.sklearn").PCA
    x = da.from_array(np.where(np.eye(30, 6), np.nan, decaying(30, 6)))
    for method in (PCA(2).fit, PCA(2).partial_fit):
        with pytest.raises(MissingDataError, match="Fill the gaps, or leave them out"):
            method(x)


def series(x):
    return xr.DataArray(x, {"time": pd.date_range("2000", periods=len(x))}, ("time", "x"))


SQUARE = series(np.broadcast_to(np.float32(0), (3000, 3000)))


@pytest.mark.parametrize(
    "call, text",
    [
        (lambda **o: accumulate(SQUARE, **o), 'Reading .*pass solver="sketch"'),
        (lambda **o: mca(SQUARE, SQUARE, **o), "each of the 2 fields has .*pass n_pcs"),
        (lambda **o: mca(SQUARE, SQUARE, n_pcs=(5, None), **o), "pass n_pcs"),
        (lambda **o: hilbert(SQUARE, **o), "pass n_pcs"),
        (lambda **o: extended(SQUARE, lags=[0, 1], **o), "pass n_pcs"),
        (lambda **o: extended(SQUARE[:, :100], lags=range(50), **o), "lower n_pcs"),
        (lambda **o: extended(SQUARE[:, :9], lags=range(10**12), **o), "at most 10,000"),
        (lambda **o: extended(SQUARE[:, :9], lags=[0, 10**11], **o), "0 unbroken windows"),
        (lambda **o: hilbert(SQUARE[:, :9], padding=10**12, **o), "at most 10,000,000"),
        (lambda **o: hilbert(SQUARE[:, :9], padding=10**7, **o), "lower padding"),
        (lambda **o: pop(SQUARE, n_pcs=10**12, **o), "lower n_pcs"),
        (lambda **o: cca(SQUARE, SQUARE, n_pcs=10**12, **o), "n_pcs"),
        (lambda **o: hilbert(SQUARE[:, :9], n_components=10**12, **o), "more than the 9 modes"),
        (lambda **o: mca(SQUARE[:, :9], SQUARE[:, :8], n_components=10**12, **o), "than the 8"),
    ],
)
def test_what_cannot_be_held_is_refused_before_the_read(call, text, monkeypatch):
    reads = calls_of(monkeypatch, Matrix, "reduce")
    with pytest.raises(PlanError, match=text) as refusal:
        call(memory_limit="60MB")
    assert not reads and not re.search(r'solver="(gram|randomized)', str(refusal.value))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, **o: pop(x, n_pcs=3, **o),
        lambda x, **o: hilbert(x, n_components=6, **o),
        lambda x, **o: extended(x, lags=[0, 1, 2], n_components=4, **o),
        lambda x, **o: mca(x, x, n_components=2, **o),
    ],
)
def test_an_analysis_keeps_the_lowest_limit_that_it_accepts(call):
    x = series(noise(40, 20_000).astype("f4"))
    scipy.signal.hilbert(x.values[:, :2])  # Its first use takes memory of its own.
    for limit in np.geomspace(4e6, 4e7, 16):
        try:
            with traced() as memory:
                call(x, memory_limit=limit)
            break
        except PlanError as error:
            assert "raise memory_limit" in str(error)
    assert 4e6 < limit < 4e7 and memory.peak < limit


@pytest.mark.parametrize("step, weights", [(-1, None), (1, "trust")])
def test_cca_maps_the_whole_of_fields_whose_modes_are_too_many_to_hold(step, weights):
    x, y = (series(decaying(400, 380, seed)) for seed in (0, 1))
    x = x.assign_coords(trust=("time", 1 + noise(400) ** 2))
    options = {"n_pcs": 3, "groupby": "time.month", "sample_weights": weights}
    small, whole = cca(x, y[::step], **options, memory_limit="24MB"), cca(x, y, **options)
    assert "3 reads" in repr(small)
    for side in ("left", "right"):
        found, expected = (getattr(each, side).heterogeneous_maps() for each in (small, whole))
        assert_allclose(found, expected, atol=1e-8)


HARD = {
    "tall float32": graded(200, 6, 4.5, "f4"),
    "wide float32": graded(6, 200, 4.5, "f4")[np.arange(60) % 6] * noise(60, 1).astype("f4"),
    "tall in mixed units": noise(200, 6) @ (np.eye(6) + 0.5) * [1e7, 1e7, 1, 1, 0.1, 0.1],
    "wide in mixed units": noise(40, 90) * np.repeat([1e9, 1], [2, 88]),
}


@pytest.mark.parametrize("kind", HARD)
def test_the_kept_modes_of_the_analyses_are_right(kind):
    x = HARD[kind]
    z, data, other = x - x.mean(axis=0, dtype=float), series(x), noise(len(x), 7, seed=5)
    scores, other = svd_pca(x)[2][:, :5], other - other.mean(axis=0)
    unit = scores / np.linalg.norm(scores, axis=0)

    expected = np.linalg.svd(z.T @ other)[1][:5] / (len(x) - 1)
    assert_allclose(mca(data, series(other), n_components=5).singular_values, expected, rtol=1e-2)
    expected = np.cos(scipy.linalg.subspace_angles(unit, other))[::-1]
    assert_allclose(cca(data, series(other), n_pcs=(5, 7)).singular_values, expected, rtol=1e-2)
    expected = -1 / np.log(abs(np.linalg.eigvals(np.linalg.lstsq(unit[:-1], unit[1:])[0])))
    assert_allclose(pop(data, n_pcs=5).damping_times, np.sort(expected)[::-1], rtol=1e-2)
    signal, model = scipy.signal.hilbert(z, axis=0), hilbert(data, n_components=5)
    expected = np.linalg.svd(signal)[1][:5] ** 2 / (len(x) - 1)
    assert_allclose(model.explained_variance, expected, rtol=1e-2)
    found = (abs(signal @ model.components.values.conj().T) ** 2).sum(axis=0) / (len(x) - 1)
    assert_allclose(found, expected, rtol=1e-2)
    expected = svd_pca(np.c_[z[:-1], z[1:]])[0][:10]
    assert_allclose(extended(data, lags=[0, 1]).explained_variance, expected, rtol=1e-2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(200, 30), (30, 200)])
def test_idle_small_modes_cost_an_analysis_nothing(shape, monkeypatch):
    x, reads = graded(*shape, 8, "f4"), calls_of(monkeypatch, Matrix, "reduce")
    model = hilbert(series(x), n_components=2)
    signal = scipy.signal.hilbert(x - x.mean(axis=0, dtype=float), axis=0)
    expected = np.linalg.svd(signal)[1][:2] ** 2 / (len(x) - 1)
    assert_allclose(model.explained_variance, expected, rtol=1e-5)
    assert {matrix.precision for matrix, *_ in reads} == {"float32"}
