"""The newer options beside checkpoints, workers, lazy components and the other analyses."""

import numpy as np
import pytest
import scipy.stats
import xarray as xr
from climate import assert_agrees, design_of, globe, reference
from helpers import assert_variances, decaying, live, svd_pca, to_zarr
from numpy.testing import assert_allclose

from streampca import extended, fit, hilbert, load, mca, open_data, pop, regress
from streampca._store.checkpoint import Checkpoint

FIT = {"sample_dims": "time", "n_components": 3}
BASE = {"time": slice("1999", "2001")}


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_selection_and_a_base_period_resume_on_workers(solver, client, tmp_path, monkeypatch):
    data, record = open_data(to_zarr(globe(), tmp_path / "z", time=20)), Checkpoint.record
    options = {"select": {"time": slice("2000", None)}, "base_period": BASE, "preprocess": "sqrt"}
    options |= {"harmonics": 1, "solver": solver, "checkpoint": tmp_path / "state"}

    def dying(self, *entry):
        record(self, *entry)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "record", dying)
    with pytest.raises(KeyboardInterrupt):
        fit(data, **FIT, **options)
    years = data["time.year"].values
    expected = reference(np.sqrt(globe()), rows=years >= 2000, base=years <= 2001, harmonics=1)
    assert_agrees(fit(data, **FIT, **options), data, expected)


def test_lazy_components_take_a_selection_and_harmonics(tmp_path, monkeypatch):
    monkeypatch.setattr("streampca._api.planning.Planning._has_large_components", lambda *_: True)
    data = globe(30)
    model = fit(data, **FIT, select={"lat": slice(0, 90)}, harmonics=1, detrend="time")
    model.orient(lat=20, lon=0).save(tmp_path / "m")
    assert_agrees(load(tmp_path / "m"), data, reference(data[:, :3], harmonics=1, detrend="time"))
    assert (load(tmp_path / "m").patterns.sel(lat=20, lon=0) > 0).all()


def test_the_other_analyses_take_datasets(tmp_path):
    data = xr.Dataset({"u": globe(), "v": globe(seed=1)[:, 0].drop_vars(["gmst", "trust", "lat"])})
    flat = xr.DataArray(np.c_[live(data["u"]), live(data["v"])], {"time": data.time}, ("time", "x"))
    cases = [
        (mca, {"y": globe(seed=2)}, "singular_values"),
        (extended, {"lags": [0, 1]}, "explained_variance"),
        (hilbert, {}, "explained_variance"),
        (pop, {"n_pcs": 3}, "damping_times"),
    ]
    for method, more, name in cases:
        method(data, **more, sample_dims="time").save(tmp_path / method.__name__)
        found = load(tmp_path / method.__name__)
        assert_allclose(
            found.to_dataset()[name], getattr(method(flat, **more, sample_dims="time"), name)
        )
    found = regress(data, data["gmst"], sample_dims="time")
    assert_allclose(found["p_value_v"], regress(flat, data["gmst"])["p_value"][-8:])


def test_regression_about_a_base_period_with_weights():
    data = globe()
    x, design, is_base = (
        np.c_[data["gmst"], live(data)],
        design_of(data, "time.season"),
        data["time.year"].values <= 2001,
    )
    root = np.sqrt(data["trust"].values)
    x = (
        x
        - design
        @ np.linalg.lstsq((design * root[:, None])[is_base], (x * root[:, None])[is_base])[0]
    )
    options = {"groupby": "time.season", "base_period": BASE, "sample_weights": "trust"}
    found = regress(data.chunk(time=17), data["gmst"], sample_dims="time", **options)
    assert_allclose(
        live(found["slope"].expand_dims("one"))[0],
        np.polyfit(x[:, 0], x[:, 1:], 1, w=root)[0],
        atol=1e-9,
    )


def test_regression_over_members_and_on_bare_arrays():
    data = xr.concat([globe(), globe(seed=1)], "member", coords="different", compat="equals")
    found = regress(data, data["gmst"], sample_dims=("member", "time"))
    expected = scipy.stats.linregress(data["gmst"].values.ravel(), data.values[:, :, 0, 0].ravel())
    assert float(found["slope"][0, 0]) == pytest.approx(expected.slope)
    x = decaying(50, 4)
    assert_allclose(regress(x, x[:, 0])["correlation"], np.corrcoef(x.T)[0])


def test_batches_take_steps_and_field_scaling():
    x = abs(decaying(90, 6))
    model = fit(iter(np.split(x, 3)), preprocess="l2", standardize="field")
    variance = svd_pca(x / np.linalg.norm(x, axis=1, keepdims=True))[0]
    assert_variances(model, variance / variance.sum())
