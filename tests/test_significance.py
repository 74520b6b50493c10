"""Promax, and the tests of chance: against their definitions, and calibrated on seeded noise."""

import numpy as np
import pytest
import scipy.signal
import xarray as xr
from helpers import decaying, field, live
from numpy.testing import assert_allclose

from streampca import fit

FIT = {"sample_dims": "time", "n_components": 3}


def red(m, n, r, seed):
    noise = np.random.default_rng(seed).standard_normal((m + 100, n))
    values = scipy.signal.lfilter([np.sqrt(1 - r * r)], [1, -r], noise, axis=0)[100:]
    return xr.DataArray(values, {"time": xr.date_range("2000", periods=m)}, ("time", "x"), "v")


def test_promax_is_a_consistent_oblique_model():
    data = field(200)
    model = fit(data, **FIT)
    oblique, scores = model.promax(3), model.promax(3).transform(data)
    assert abs(np.corrcoef(scores.T)[0, 1:]).max() > 0.05
    assert_allclose(scores.var("time", ddof=1), oblique.explained_variance)
    assert_allclose(oblique.reconstruct(data), model.reconstruct(data))
    expected = np.corrcoef(scores.T, live(data).T)[:3, 3:]
    assert_allclose(
        live(oblique.flip(2).correlation_maps()), expected * [[1], [-1], [1]], atol=1e-12
    )


def test_promax_equals_xeofs():
    xeofs = pytest.importorskip("xeofs", reason="xeofs is in the bench extra")
    theirs = xeofs.single.EOF(3, solver="full").fit(field(200), "time")
    theirs = xeofs.single.EOFRotator(3, power=4, rtol=1e-14, max_iter=9999).fit(theirs)
    assert_allclose(
        fit(field(200), **FIT).promax(3).explained_variance, theirs.explained_variance(), rtol=1e-5
    )


def test_a_bootstrap_of_all_the_scores_is_that_of_the_data():
    x = decaying(50, 4)
    model, rng = fit(x), np.random.default_rng(7)
    found = model.bootstrap(model.transform(x, whiten=True), n=3, seed=7)
    for member in range(3):
        values, vectors = np.linalg.eigh(np.cov(x[rng.integers(50, size=50)].T))
        assert_allclose(found["explained_variance"][member], values[::-1])
        assert_allclose(
            found["congruence"][member], abs(np.vecdot(vectors.T[::-1], model.components.values))
        )


def test_rule_n_is_the_quantile_of_dense_noise():
    noise = np.random.default_rng(0).standard_normal((2000, 30, 12))
    values = np.linalg.svd(noise - noise.mean(axis=1, keepdims=True), compute_uv=False) ** 2
    expected = np.quantile(values / values.sum(axis=1, keepdims=True), 0.95, axis=0)
    assert_allclose(fit(noise[0]).rule_n()[:6], expected[:6], rtol=0.1)
    planted = noise[0] + np.outer(noise[1, :, 0], np.ones(12))
    assert list(fit(planted, n_components=3).rule_n()["significant"]) == [True, False, False]


def test_scores_show_how_many_samples_are_independent(cli):
    data = red(2000, 5, 0.8, 0)
    model = fit(data, **FIT)
    found = model.north_errors(model.transform(data))["effective_samples"]
    assert_allclose(found, 2000 * 0.36 / 1.64, rtol=0.25)
    (red(240, 30, 0.998, 0) * np.arange(30)).to_netcdf("slow.nc")
    flags = ["--sample-dims", "time", "--n-components", 3]
    assumed = cli("fit", "slow.nc", "a", *flags).out
    estimated = cli("fit", "slow.nc", "b", *flags, "--scores", "s").out
    assert "if independent" in assumed and "independent samples" in estimated
    assert "yes" not in assumed + estimated + cli("info", "b", "--scores", "s").out
