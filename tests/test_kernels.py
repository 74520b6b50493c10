"""Every kernel gives the dense answer, says that it ran, and can be turned off."""

import logging
import re

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from helpers import assert_up_to_sign, assert_variances, calls_of, svd_pca, to_zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from streampca import MissingDataError, PlanError, fit, open_data
from streampca._kernels.csr import CSRKernel
from streampca._kernels.half import HalfKernel
from streampca._kernels.integers import IntegerKernel
from streampca._math import probes
from streampca._math.features import measure
from streampca._math.moments import Moments
from streampca._math.products import anomalies_of
from streampca._math.slab import Slab
from streampca._math.steps import RemoveBaseline
from streampca._matrix import zarr_chunks
from streampca._solvers import gram

FILL = 99
ENCODINGS = {
    "CSR": (CSRKernel(), scipy.sparse.csr_array),
    "float16": (HalfKernel(), lambda x: x.astype("f2")),
    "integer": (IntegerKernel(), lambda x: x.astype("i1")),
    "integer, by columns": (IntegerKernel(), lambda x: x.astype("u2", order="F")),
    "with gaps": (IntegerKernel(FILL), lambda x: np.nan_to_num(x, nan=FILL).astype("i1")),
    "with gaps, by columns": (
        IntegerKernel(FILL),
        lambda x: np.nan_to_num(x, nan=FILL).astype("i2", order="F"),
    ),
}


def counts(m, n, seed=0, gaps=0.0):
    rng = np.random.default_rng(seed)
    x = rng.poisson(rng.uniform(0.01, 0.04, n), (m, n)).astype(float)
    return np.where(rng.random((m, n)) < gaps, np.nan, x)


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(seed=st.integers(0, 999), gaps=st.sampled_from([0, 0.02, 0.7]), hole=st.integers(0, 2))
def test_every_kernel_agrees_with_numpy(encoding, seed, gaps, hole):
    kernel, encode = ENCODINGS[encoding]
    x = counts(90, 7, seed, gaps if "gaps" in encoding else 0)
    if "gaps" in encoding and hole:
        x[np.s_[3] if hole == 1 else np.s_[:, 3]] = np.nan
    slab, seen = Slab(encode(x), kernel=kernel, columns=slice(0, 7)), ~np.isnan(x).all(axis=0)
    assert_array_equal(slab.values(), x)

    moments, centred = measure(slab)
    anomalies = np.zeros_like(x)
    anomalies[:, seen] = np.nan_to_num(x[:, seen] - np.nanmean(x[:, seen], axis=0))
    assert_allclose(moments.squares, (anomalies**2).sum(axis=0), atol=1e-12)
    assert_allclose(anomalies_of(slab, moments, centred), anomalies, atol=1e-14)
    plain = measure(Slab(x))[1]
    for found, expected in zip((*centred.counts, centred.per_row), (*plain.counts, plain.per_row)):
        assert np.all(found == expected)

    twice = moments.merge(moments)
    assert_allclose(twice.baseline(1).mean[0, seen], np.nanmean(x[:, seen], axis=0), atol=1e-14)
    shifted = RemoveBaseline.of(twice.baseline(1), twice.squares / 180, fills=True)(slab)
    matrix = np.random.default_rng(seed).random((90, 2))
    assert_allclose(shifted.times(matrix[:7]), anomalies @ matrix[:7], atol=1e-12)
    assert_allclose(shifted.transpose_times(matrix), anomalies.T @ matrix, atol=1e-12)
    if not np.isnan(x).any():
        assert_allclose(Moments.of([slab]).scatter.matrix, anomalies.T @ anomalies, atol=1e-12)


@given(seed=st.integers(0, 999), dtype=st.sampled_from(["i1", "u1", "i2", "u2", "?"]))
def test_integers_near_their_limit_are_centred_exactly(seed, dtype):
    top = 1 if dtype == "?" else np.iinfo(dtype).max
    dips = np.random.default_rng(seed).random((5000, 3)) < [0, 0.001, 0.5]
    slab, kernel = Slab((top - dips).astype(dtype)), IntegerKernel()
    scatter = kernel.moments(slab, probes.Need(None)).scatter.matrix
    assert_allclose(scatter, np.cov(dips.T) * 4999, atol=1e-9)
    assert_allclose(kernel.column_moments(slab)[0].squares, scatter.diagonal(), atol=1e-9)
    assert not scatter[0].any()


def with_missing_calls(path, m=320, n=900):
    rng = np.random.default_rng(0)
    share = (0.5 + 0.1 * rng.standard_normal((m, 3)) @ rng.standard_normal((3, n))).clip(0, 1)
    calls = np.where(rng.random((m, n)) < 0.002, -1, rng.binomial(2, share)).astype("i1")
    zarr.create_array(path / "x.zarr", data=calls, chunks=(m // 2, n // 3))
    return open_data(path / "x.zarr", nodata=-1), np.where(calls < 0, np.nan, calls)


@pytest.mark.parametrize("solver", ["gram", "covariance", "randomized"])
def test_missing_calls_stay_integers(solver, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(gram, "_WORTH_REFINING", 0)
    data, x = with_missing_calls(tmp_path)
    options = {"n_components": 3, "solver": solver, "select": {"dim_1": slice(5, 899)}}
    with caplog.at_level(logging.INFO, "streampca"):
        model = fit(data, missing="fill_mean", **options)
    assert "Kernel: integer (gaps are -1)" in caplog.text
    assert ("corrected in float64" in caplog.text) == (solver == "gram")
    variance, components, _ = svd_pca(np.where(np.isnan(x), np.nanmean(x, axis=0), x)[:, 5:])
    assert_variances(model, variance, 1e-6 if solver == "randomized" else 1e-12)
    assert_up_to_sign(model.components, components[:3], 1e-3 if solver == "randomized" else 1e-7)
    as_floats = fit(data.compute(), missing="fill_mean", **options)
    assert_allclose(model.rule_n(), as_floats.rule_n(), rtol=0.02)


def test_other_policies_see_the_same_gaps(tmp_path):
    data, x = with_missing_calls(tmp_path, 200, 120)
    with pytest.raises(MissingDataError, match=f"gaps, in {np.isnan(x).any(axis=0).sum()} of"):
        fit(data)
    for missing, axis in (("drop_samples", 1), ("drop_features", 0)):
        expected = svd_pca(x.compress(~np.isnan(x).any(axis=axis), 1 - axis))[0]
        for solver in ("gram", "covariance"):
            with pytest.warns(UserWarning, match="Dropped"):
                assert_variances(
                    fit(data, n_components=3, missing=missing, solver=solver), expected
                )


@pytest.mark.parametrize(
    "kernel, make",
    [
        (
            "integer",
            lambda path: open_data(
                to_zarr(xr.DataArray(counts(200, 9).astype("i2"), name="x"), path)
            ),
        ),
        ("CSR", lambda _: scipy.sparse.csr_array(counts(200, 9).astype("f4"))),
        ("float16", lambda _: counts(200, 9).astype("f2")),
    ],
)
def test_one_setting_turns_the_fast_paths_off(kernel, make, tmp_path, caplog, monkeypatch):
    decoded = calls_of(monkeypatch, zarr_chunks, "decode_into")
    for setting, name, reader in (("on", kernel, "each task"), ("off", "dense", "Dask")):
        monkeypatch.setenv("STREAMPCA_FAST_PATHS", setting)
        caplog.clear(), decoded.clear()
        with caplog.at_level(logging.INFO, "streampca"):
            model = fit(make(tmp_path / setting))
        assert_variances(model, svd_pca(counts(200, 9))[0], 1e-6 if setting == "on" else 1e-12)
        assert f"Kernel: {name}," in caplog.text and f"read by {reader}" in caplog.text
        assert bool(decoded) == (name == "integer")
    monkeypatch.setenv("STREAMPCA_FAST_PATHS", "never")
    with pytest.raises(PlanError, match="STREAMPCA_FAST_PATHS must be true or false"):
        fit(counts(20, 3))


def test_verbose_tells_each_choice(cli):
    np.save("x.npy", counts(200, 9).astype("f4"))
    told = cli("fit", "x.npy", "model.zarr", "--verbose").err
    assert re.search("(?s)Solver: covariance.*Kernel: dense, in float32.*Cache: 0 B", told)
    assert "Solver" not in cli("fit", "x.npy", "model.zarr", "--overwrite").err
