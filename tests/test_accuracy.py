"""Hard numbers: the answer is within the promise, or a warning names the cause."""

import warnings

import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import xarray as xr
from helpers import SOLVERS, anomalies, assert_up_to_sign, assert_variances, decaying, svd_pca
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from streampca import MissingDataError, StreamPCAError, accumulate, fit, load, merge

pytestmark = pytest.mark.usefixtures("every_cut")
every_solver = pytest.mark.parametrize("solver", SOLVERS)
M = 600
STEPS = np.arange(M)


def series(x):
    return xr.DataArray(x, {"t": STEPS, "g": ("t", STEPS % 3)}, ("t", "feature")).chunk(t=130)


def with_trend(size, dtype):
    slopes = np.random.default_rng(0).standard_normal(12)
    return (decaying(M, 12) + size * STEPS[:, None] / M * slopes).astype(dtype)


@every_solver
@pytest.mark.parametrize("groupby", [None, "g"])
@pytest.mark.parametrize("size", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("missing", ["raise", "fill_mean"])
@pytest.mark.slow
def test_a_large_trend_costs_no_digits(solver, groupby, size, dtype, missing):
    x = with_trend(size, dtype)
    variance, _, scores = svd_pca(anomalies(x, groupby and STEPS % 3, STEPS))
    options = {"detrend": "t", "groupby": groupby, "missing": missing}

    model = fit(series(x), n_components=3, solver=solver, **options)

    # The float64 answer is itself no better than the rounding of values of this size.
    assert_variances(model, variance, 1e-6 if dtype == "f4" else max(1e-16 * size, 1e-12))
    assert_up_to_sign(model.transform(series(x)).T, scores.T[:3], 1e-4)


@pytest.mark.parametrize("solver", ["covariance", "svd"])
def test_stored_statistics_keep_those_digits(solver, tmp_path):
    data = series(x := with_trend(1e6, "f8"))
    accumulate(data[:250], detrend="t", solver=solver).save(tmp_path / "early")
    total = merge([load(tmp_path / "early"), accumulate(data[250:], detrend="t", solver=solver)])
    assert_variances(fit(total), svd_pca(anomalies(x, None, STEPS))[0], 1e-10)


@every_solver
@pytest.mark.parametrize("standardize", [False, True])
def test_a_counter_keeps_its_residual_and_a_straight_line_has_none(solver, standardize):
    x = decaying(M, 6)
    x[:, 0] = 3 * x[:, 0] + 1e6 * STEPS
    expected = svd_pca(anomalies(x, None, STEPS), standardize=standardize)[0]
    x = np.column_stack([x, 0.1 + 1e6 / 3 * STEPS])
    model = fit(series(x), detrend="t", n_components=3, solver=solver, standardize=standardize)
    assert_variances(model, expected, 1e-7)
    assert not model.components[:, -1].any()


@every_solver
@pytest.mark.parametrize("shape", [(20_000, 8), (100, 3000)])
@pytest.mark.parametrize("kind", ["first sample", "later sample", "one value", "mostly zero"])
@pytest.mark.slow
def test_float32_with_outliers(solver, shape, kind):
    if (solver == "gram") != (shape[0] < shape[1]) and solver != "randomized":
        shape = (300, 300)
    x = decaying(*shape, dtype="f4")
    if kind == "mostly zero":
        x = abs(x) * (np.random.default_rng(0).random(shape) < 0.002)
    else:
        x[{"first sample": 0, "later sample": 5, "one value": (5, 2)}[kind]] = 1e7
    assert_variances(fit(x, n_components=1, solver=solver), svd_pca(x)[0], 1e-6)


@every_solver
@pytest.mark.parametrize("scale", [1e-25, 1e-38, 1e25])
@pytest.mark.parametrize("missing", ["raise", "fill_mean"])
def test_float32_of_any_size_whose_first_row_is_its_mean(solver, scale, missing):
    half = (np.round(decaying(16, 5) * 64) * 2.0 ** np.round(np.log2(scale))).astype("f4")
    x = np.vstack([np.zeros((1, 5), "f4"), half, -half])
    model = fit(x, n_components=3, solver=solver, missing=missing)
    assert_variances(model, svd_pca(x)[0], 1e-6)


@every_solver
def test_integers_too_long_for_float64_are_named(solver):
    noise = np.random.default_rng(0).integers(0, 100, (50, 3))
    start = np.array([0, 1_700_000_000_000_000_000, 0])
    with pytest.raises(MissingDataError, match=r"feature=1.*2\*\*53.*Subtract"):
        fit(noise + start, n_components=1, solver=solver)
    spread = noise * np.array([1, 10**14, 1])
    assert_variances(fit(spread + start, n_components=1, solver=solver), svd_pca(spread)[0], 1e-11)


def with_variances(values, rng):
    left = rng.standard_normal((len(values) + 50, len(values)))
    left = np.linalg.qr(left - left.mean(axis=0))[0] * np.sqrt(values * (len(left) - 1))
    return left @ np.linalg.qr(rng.standard_normal((len(values),) * 2))[0]


def test_randomized_finds_one_mode_just_above_a_flat_spectrum():
    values = np.append(1.0001, np.ones(999))
    x = with_variances(values, np.random.default_rng(0))
    assert_variances(fit(x, n_components=1, solver="randomized"), values, 1e-6)


@given(seed=st.integers(0, 999), dtype=st.sampled_from(["f4", "f8"]))
@pytest.mark.slow
def test_randomized_on_nearly_flat_spectra_warns_of_every_miss(seed, dtype):
    rng = np.random.default_rng(seed)
    values = 1 + 10 ** rng.uniform(-9, -3) * rng.random(300)
    values[:3] += 10 ** rng.uniform(-6, -2, 3)
    values = np.sort(values)[::-1]
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = fit(with_variances(values, rng).astype(dtype), n_components=4, solver="randomized")
    assert_allclose(model.explained_variance, values[:4], rtol=1e-5 if caught else 1e-6)


@every_solver
@pytest.mark.parametrize("fault", ["value", "repeated vector", "nan"])
def test_a_wrong_eigensolve_is_caught(solver, fault, monkeypatch):
    def spoiled(solve, is_svd):
        def wrong(*arguments, **keywords):
            *rest, values, vectors = solve(*arguments, **keywords)
            rows = vectors if is_svd else vectors.T
            if fault == "repeated vector" and len(values) > 1:
                values[0], rows[0] = values[1], rows[1]
            else:
                values *= np.nan if fault == "nan" else 1 + 1e-8
            return *rest, values, vectors

        return wrong

    x = da.from_array(decaying(50, 20), 10)
    monkeypatch.setattr(scipy.linalg, "eigh", spoiled(scipy.linalg.eigh, False))
    monkeypatch.setattr(np.linalg, "eigh", spoiled(np.linalg.eigh, False))
    monkeypatch.setattr(np.linalg, "svd", spoiled(np.linalg.svd, True))
    with pytest.raises(StreamPCAError, match="LAPACK's answer.*residual"):
        fit(x, n_components=3, solver=solver)


@pytest.mark.parametrize("m", [200, 5000])
def test_float32_counts_that_are_mostly_zero(m):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.poisson(rng.uniform(0.01, 0.04, 9), (m, 9))
        assert_variances(fit(x.astype("f4")), svd_pca(x)[0], 1e-6)
