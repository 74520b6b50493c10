"""What earlier releases stored still opens. The files in golden/ are never regenerated."""

import json
import shutil
import warnings

import numpy as np
import pytest
import xarray as xr
from climate import assert_agrees, globe, reference
from golden.write_v1 import ANALYSIS, CHECKPOINTS, FIT, WEIGHTS, data_for
from golden.write_v2 import CHECKPOINTS as UNFINISHED_CHECKPOINTS
from golden.write_v2 import OPTIONS, opened
from helpers import ROOT, anomalies, assert_up_to_sign, assert_variances, live, svd_pca
from numpy.testing import assert_allclose

from streampca import accumulate, fit, load, merge

PLAIN = ROOT / "tests" / "golden" / "v1"
TREND = PLAIN / "trend"
UNFINISHED = ROOT / "tests" / "golden" / "v2" / "unfinished"
DATA = xr.load_dataarray(TREND / "data.nc")
DATASET = xr.Dataset({"sst": DATA[:, :3], "index": DATA[:, 5, 5].drop_vars(["lat", "lon"])})


def detrended(values, time):
    return anomalies(values, time.dt.season, (time - time[0]).dt.days)


def of_dataset():
    return detrended(np.column_stack([live(DATASET["sst"]), DATASET["index"]]), DATA.time)


def test_a_model_and_statistics_still_open():
    data = xr.load_dataarray(PLAIN / "data.nc")
    weights = np.cos(np.deg2rad(data.lat)).broadcast_like(data[0]).values[data[0].notnull()]
    variance, _, scores = svd_pca(anomalies(live(data), data.time.dt.season), weights=weights)

    model = load(PLAIN / "model.zarr")
    assert_variances(model, variance)
    assert_allclose(abs(model.transform(data)), abs(scores[:, :3]), atol=1e-10)
    assert_variances(fit(load(PLAIN / "statistics.zarr"), feature_weights="coslat"), variance)


def test_a_model_of_a_dataset_with_a_slope_still_opens_and_is_saved_as_it_was():
    variance, _, scores = svd_pca(of_dataset(), standardize=True)
    model = load(TREND / "model.zarr")
    assert_variances(model, variance, 1e-11)
    assert_up_to_sign(model.transform(DATASET).T, scores.T[:3], 1e-9)
    stored = xr.load_dataset(TREND / "model.zarr", engine="zarr")
    xr.testing.assert_equal(model.to_dataset(), stored)
    refitted = fit(DATASET, **ANALYSIS, n_components=3, standardize=True).to_dataset()
    xr.testing.assert_allclose(refitted, stored, atol=1e-9)
    assert refitted.attrs["format_version"] == 1


@pytest.mark.parametrize("name", ["scatter", "root"])
@pytest.mark.parametrize("solver", ["covariance", "svd"])
def test_statistics_with_a_slope_still_merge(name, solver):
    recent = accumulate(DATASET.isel(time=slice(90, None)), **ANALYSIS, solver=solver)
    total = merge([load(TREND / f"{name}.zarr"), recent])
    assert_variances(fit(total, n_components=3), svd_pca(of_dataset())[0], 1e-11)


def expected_variances(options):
    x, time = live(data_for(options, DATA)), DATA.time
    is_complete = ~np.isnan(x).any(axis=1)
    if options.get("missing") == "drop_samples":
        x, time = x[is_complete], time[is_complete]
    z = np.zeros_like(x)
    for column, is_there in enumerate(~np.isnan(x).T):
        z[is_there, column] = detrended(x[is_there, column, None], time[is_there])[:, 0]
    return svd_pca(z, weights=WEIGHTS.broadcast_like(DATA[0]).values[DATA[0].notnull()])[0]


def scale_stored_state(checkpoint, name):
    n_tasks = json.loads((checkpoint / "checkpoint.json").read_text())["done"][name]
    path = checkpoint / f"{name}.{n_tasks}.npz"
    arrays = dict(np.load(path))
    sums = [
        key for key in arrays if key.startswith("sum/") or key.endswith((":spread", ":scatter"))
    ]
    assert sums
    np.savez(path, **arrays | {key: 2 * arrays[key] for key in sums})


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.slow
def test_a_half_done_checkpoint_still_resumes(name, tmp_path):
    options, last = CHECKPOINTS[name]
    data, limit = data_for(options, DATA), 2e6 if name == "randomized-columns" else 1e6

    def resumed(folder, **more):
        return fit(data, **FIT, **options, memory_limit=limit, checkpoint=folder, **more)

    model = resumed(shutil.copytree(TREND / name, tmp_path / "whole"))
    assert_variances(model, expected_variances(options), 1e-6 if "random" in name else 1e-11)
    xr.testing.assert_allclose(model.patterns, fit(data, **FIT, **options).patterns, atol=1e-4)
    xr.testing.assert_equal(resumed(tmp_path / "whole").to_dataset(), model.to_dataset())

    # The answer must come from what was stored.
    scale_stored_state(shutil.copytree(TREND / name, tmp_path / "altered"), last)
    with warnings.catch_warnings(action="ignore"):
        altered = resumed(tmp_path / "altered", max_passes=20)
    assert float(abs(altered.components - model.components).max()) > 1e-3


def test_a_finished_checkpoint_still_resumes(tmp_path):
    checkpoint = shutil.copytree(PLAIN / "checkpoint", tmp_path / "checkpoint")
    scale_stored_state(checkpoint, "pass-1")
    data = xr.load_dataarray(PLAIN / "data.nc")
    model = fit(data, sample_dims="time", n_components=3, checkpoint=checkpoint)
    assert_variances(model, 2 * svd_pca(live(data))[0])


def test_format_2_still_opens():
    data, folder = globe(), ROOT / "tests/golden/v2"
    terms = {"detrend": "time", "harmonics": 1, "sample_weights": "trust"}
    expected = reference(np.sqrt(data.sel(lon=[270, 315, 0, 45])), **terms)
    assert_agrees(load(folder / "model.nc"), data, expected)
    for solver in ("covariance", "sketch"):
        total = merge(
            [load(folder / f"{solver}.nc"), accumulate(data[50:], **OPTIONS, solver=solver)]
        )
        assert_agrees(fit(total, n_components=2), data, expected)


@pytest.mark.filterwarnings("ignore:Nothing shows")
@pytest.mark.parametrize("name", UNFINISHED_CHECKPOINTS)
def test_a_half_done_checkpoint_of_format_2_still_resumes(name, tmp_path):
    data, options = opened(UNFINISHED), UNFINISHED_CHECKPOINTS[name]
    x = np.log1p(live(data)) if name == "preprocess" else live(data)
    edges = np.sin(np.radians([-80, -40, 0, 40, 80]))
    variance = svd_pca(x, weights=np.diff(edges).repeat(5) if name == "area" else 1)[0]

    def shares(folder):
        return fit(data, **options, checkpoint=folder).explained_variance_ratio

    found = shares(shutil.copytree(UNFINISHED / name, tmp_path / "whole"))
    assert_allclose(found, variance[:3] / variance.sum(), rtol=1e-6)
    scale_stored_state(shutil.copytree(UNFINISHED / name, tmp_path / "altered"), "pass-1")
    assert float(abs(shares(tmp_path / "altered") - found).max()) > 1e-3


def test_zarr_statistics_and_a_lazy_model_of_format_2_still_open():
    data = opened(UNFINISHED)
    variance, _, scores = svd_pca(live(data))
    total = merge([load(UNFINISHED / "statistics.zarr"), accumulate(data[25:], sample_dims="time")])
    assert_variances(fit(total), variance, 1e-6)
    lazy = load(UNFINISHED / "lazy.zarr")
    assert_variances(lazy, variance, 1e-6)
    assert_up_to_sign(lazy.transform(data).T, scores.T[:3], 1e-3)
