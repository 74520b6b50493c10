"""Samples' distances from a model, and their control limits."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from bench.calibration.grid import Cell
from bench.calibration.limits import Case, trial
from bench.calibration.rates import rates
from helpers import ROOT, decaying, svd_pca
from numpy.testing import assert_allclose

from streampca import PlanError, accumulate, fit, load, open_data
from streampca._cli import diagnosing


def process(m, seed, n=30):
    """Two strong modes over a little white noise."""
    loadings = 3 * np.random.default_rng(0).standard_normal((2, n))
    rng = np.random.default_rng(seed)
    return 50 + rng.standard_normal((m, 2)) @ loadings + 0.1 * rng.standard_normal((m, n))


MODEL = fit(process(2000, 1), n_components=2)


@pytest.mark.parametrize(
    ("shape", "option", "decays", "k", "solver"),
    [
        ((120, 2000), "groupby", False, 3, "gram"),
        ((120, 2000), "standardize", True, 1, "randomized"),
        ((600, 30), "sample_weights", True, 8, "svd"),
        ((600, 30), "feature_weights", False, 1, "covariance"),
        ((2000, 300), "members", True, 8, "sketch"),
    ],
)
@pytest.mark.slow
def test_about_one_new_sample_in_a_hundred_is_over_each_limit(shape, option, decays, k, solver):
    found = rates(trial, Case(Cell("white", shape, option), decays, k, solver), trials=3)
    for name, (rate, answered) in found.items():
        assert answered == 1 and (0.005 if "new" in name else 0) <= rate <= 0.02, name


def test_with_many_samples_the_limits_are_those_of_chi_squares():
    found = fit(process(20_000, 1), n_components=2).limits(0.95)
    assert_allclose(found["spe"], 0.01 * scipy.stats.chi2.ppf(0.95, 28), rtol=0.01)
    assert_allclose(found["t2"], scipy.stats.chi2.ppf(0.95, 2), rtol=0.01)


@pytest.mark.parametrize("solver", ["covariance", "gram", "svd"])
@pytest.mark.parametrize("weights", [np.ones(290), np.arange(290.0)])
def test_exact_solvers_record_the_squares_of_all_eigenvalues(solver, weights):
    x = decaying(300, 290, power=0.3)
    model = fit(x, n_components=2, solver=solver, feature_weights=weights)
    variance = svd_pca(x, weights=weights)[0]
    found = model._metadata.diagnostics["spectrum"]["concentration"]
    assert_allclose(found, variance @ variance / variance.sum() ** 2, rtol=1e-12)


def test_the_limits_are_the_same_by_any_route(tmp_path):
    x = decaying(200, 20)
    expected = fit(x, n_components=3).limits()
    fit(accumulate(x), n_components=9).save(tmp_path / "m.nc")
    found = load(tmp_path / "m.nc").truncate(3).limits()
    xr.testing.assert_allclose(found, expected, rtol=0.02)
    assert load(ROOT / "tests/golden/v1/model.zarr").limits().to_dataarray().min() > 0


@pytest.mark.parametrize("share", [0.1, 0.6])
def test_gaps_raise_no_false_alarms_and_hide_no_fault(share):
    x = process(6000, 2)
    x[:, 1:][np.random.default_rng(0).random((6000, 29)) < share] = np.nan
    limit = MODEL.limits()["spe"]
    assert 0.005 < (MODEL.diagnostics(x, missing="least_squares")["spe"] > limit).mean() < 0.02
    x[:, 0] += 2
    assert (MODEL.diagnostics(x[:500], missing="least_squares")["spe"] > limit).mean() > 0.98


def test_a_sample_with_no_more_values_than_modes_has_no_residual_to_judge():
    x = process(3, 2)
    x[0, 2:] = x[1, 3:] = np.nan
    assert list(MODEL.diagnostics(x, missing="least_squares")["spe"].isnull()) == [1, 0, 0]


@pytest.mark.parametrize("standardize", [False, True, "field"])
@pytest.mark.parametrize("value", [0, 280.1])
def test_a_feature_that_used_to_be_constant_is_seen(standardize, value):
    x = np.c_[process(300, 1), np.full(300, value)]
    model = fit(x, n_components=2, standardize=standardize)
    before = model.diagnostics(x.astype("f4"))["spe"]
    assert (before > model.limits()["spe"]).mean() < 0.02
    x[:, -1] += 2
    after = model.diagnostics(x)["spe"]
    assert (after > model.limits()["spe"]).all()
    if not standardize:
        assert_allclose(after - before, 4, atol=1e-3)


def test_a_limit_that_cannot_be_told_is_nan_with_a_reason():
    gappy = process(300, 1)
    gappy[::7, 0] = np.nan
    for model, reason, has_t2 in (
        (fit(process(300, 1)), "no residual", True),
        (fit(process(20, 1)), "too few to tell", False),
        (fit(gappy, n_components=2, missing="fill_mean"), "filling gaps with the mean", True),
    ):
        with pytest.warns(UserWarning, match=reason):
            found = model.limits()
        assert found["spe"].isnull() and reason in found["spe"].attrs["reason"]
        assert found["t2"].notnull() == has_t2
    with pytest.raises(PlanError, match="such as 0.99"):
        MODEL.limits(0.01)


@pytest.mark.parametrize("held_bytes", [0, 1e9])
def test_the_command_flags_and_counts(held_bytes, cli, monkeypatch):
    monkeypatch.setattr(diagnosing, "_HELD_BYTES", held_bytes)
    MODEL.save("m.nc")
    x = process(50, 2)
    x[3, 0] += 5
    x[7] = 50 + 20 * (x[7] - 50)
    x[9, 4] = np.nan
    np.save("x.npy", x)
    said = cli("diagnostics", "m.nc", "x.npy", "flags.csv", "--level", "0.9999").out
    assert "spe: 2 of 49 samples are over" in said and "t2: 1 of 49" in said and "1 more" in said
    table = pd.read_csv("flags.csv")
    assert list(np.flatnonzero(table["spe_over"])) == [3, 7]
    assert list(np.flatnonzero(table["t2_over"])) == [7]

    cli("diagnostics", "m.nc", "x.npy", "flags.nc", "--missing", "least_squares")
    found = open_data("flags.nc", variables="spe")
    assert_allclose(found, MODEL.diagnostics(x, missing="least_squares")["spe"])
    assert found.attrs["limit"] == MODEL.limits(0.99)["spe"]
    assert "exists" in cli("diagnostics", "m.nc", "x.npy", "flags.nc", status=2).err
