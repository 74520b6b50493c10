"""Groups, seasons, means and bands equal the same steps in xarray, in the reads of one fit."""

import logging
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import xarray as xr
from helpers import ROOT, CountingStore, anomalies, assert_variances, live, svd_pca, to_zarr
from numpy.testing import assert_allclose, assert_array_equal

import streampca
from streampca import (
    LayoutError,
    PlanError,
    accumulate,
    compare,
    fit,
    fit_by,
    load,
    merge,
    open_data,
    plan,
)
from streampca._methods import groups

FIT = {"sample_dims": "time", "n_components": 3}
BOTH = {"sample_dims": ["member", "time"], "n_components": 3}
pytestmark = pytest.mark.filterwarnings("ignore:Left out the periods")


def archive(m=120, freq="MS", calendar="standard", **more):
    coords = {
        **more,
        "time": xr.date_range("2000", periods=m, freq=freq, calendar=calendar),
        "lat": np.arange(-30.0, 80, 20),
        "lon": np.arange(0.0, 360, 45),
    }
    shape = [len(each) for each in coords.values()]
    values = np.random.default_rng(0).standard_normal(shape) * np.linspace(1, 4, 8) + 280
    return xr.DataArray(values, coords, list(coords), "x")


def counted(data, tmp_path, **chunks):
    store = CountingStore(to_zarr(data, tmp_path / "x.zarr", **chunks))
    return xr.open_zarr(store, consolidated=False)["x"], store.reads


def most_reads(reads):
    return max(Counter(reads).values())


def assert_same(model, expected, data=None, prepared=None):
    assert_allclose(model.explained_variance, expected.explained_variance, rtol=1e-9)
    assert_allclose(abs(model.components), abs(expected.components), atol=1e-7)
    if data is not None:
        assert_allclose(model.transform(data), expected.transform(prepared), atol=1e-7)


def saved(model, tmp_path):
    model.save(tmp_path / "m.nc", overwrite=True)
    return load(tmp_path / "m.nc")


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize(("freq", "m"), [("MS", 120), ("D", 3600)])
def test_winter_means_leave_out_winters_that_lack_months(calendar, freq, m, tmp_path):
    whole = archive(m, freq, calendar)
    data, reads = counted(whole, tmp_path, time=m // 17)
    with pytest.warns(UserWarning, match="Left out the periods of '1999-12-01'"):
        model = fit(data, **FIT, select={"time.month": [12, 1, 2]}, resample="QS-DEC")
    assert most_reads(reads) == 1
    means = whole.resample(time="QS-DEC").mean()
    winters = means[means["time.month"] == 12][1:10]
    assert_same(model := saved(model, tmp_path), fit(winters, **FIT), data, winters)
    assert_array_equal(model.transform(data)["time"], winters["time"])


def test_a_long_season_with_a_range_a_base_period_and_a_region():
    data, region = archive(240), {"lat": slice(0, 80), "lon": slice(-90, 50)}
    select = {"time.month": [12, 1, 2, 3], "time": slice("2003", "2018")} | region
    options = {"feature_weights": "area", "detrend": "time", **FIT}
    base = {"time": slice("2001", "2010")}
    model = fit(data, select=select, resample="YS-DEC", base_period=base, **options)
    means = data[data["time.month"].isin([12, 1, 2, 3])].resample(time="YS-DEC").mean()[1:-1]
    select, base = region | {"time": slice("2003", "2017")}, {"time": slice("2001", "2009")}
    assert_same(model, fit(means, select=select, base_period=base, **options), data, means)


@pytest.mark.parametrize(
    ("rule", "whole"), [("ME", np.s_[:-1]), ("7D", np.s_[:-1]), ("W", np.s_[1:-1])]
)
def test_other_periods_are_those_of_xarray(rule, whole):
    data = archive(4 * 200, "6h")
    means = data.resample(time=rule).mean()[whole]
    assert_same(fit(data, **FIT, resample=rule), fit(means, **FIT), data, means)


def test_a_period_with_a_lost_or_empty_sample_is_left_out():
    data = archive().drop_isel(time=30)
    data[50] = np.nan
    assert fit(data, **FIT, resample="YS").n_samples == 8
    with pytest.raises(PlanError, match="no period"):
        fit(data, **FIT, resample="winter")


@pytest.mark.parametrize("weights", [None, "coslat"])
@pytest.mark.parametrize("dim", ["lat", "lon"])
def test_average_is_the_weighted_mean_of_what_has_values(dim, weights, tmp_path):
    whole = archive()
    whole[:, 2, 3] = np.nan
    data, reads = counted(whole, tmp_path, time=50, lat=2, lon=3)
    model = fit(data, **FIT, select={"lat": slice(-15, 60)}, average=[dim], feature_weights=weights)
    assert most_reads(reads) == 1
    belt = whole.sel(lat=slice(-15, 60))
    means = belt.weighted(np.cos(np.deg2rad(belt["lat"])) ** bool(weights)).mean(dim)
    expected = fit(means, **FIT, feature_weights=weights if dim == "lon" else None)
    assert_same(saved(model, tmp_path), expected, whole[:, ::-1, ::-1], means)


def test_gaps_that_come_and_go_under_an_average_are_mentioned():
    data = archive()
    data[7, 2, 3] = np.nan
    with pytest.warns(UserWarning, match="Some gaps come and go"):
        fit(data, **FIT, average="lat")


def lanczos(x, short, long):
    k = np.arange(1, long + 1)
    half = (np.sin(2 * np.pi * k / short) - np.sin(2 * np.pi * k / long)) / (np.pi * k)
    half *= np.sin(np.pi * k / long) / (np.pi * k / long)
    weights = np.r_[half[::-1], 2 / short - 2 / long, half]
    return np.apply_along_axis(np.convolve, 0, x, weights, "same")


@pytest.mark.parametrize("steps", [1100, 30])
def test_band_filters_every_step_of_the_anomalies_before_any_are_selected(steps, tmp_path):
    whole = archive(1100, "D")
    whole = whole + 9 * whole["time.month"]
    data, reads = counted(whole.rename("x"), tmp_path, time=steps, lon=5)
    options = {"groupby": "time.month", "band": (20, 100), "select": {"time.month": [1, 2, 3]}}
    assert "band filters anomalies" in plan(data, **FIT, **options).reason
    model = saved(fit(data, **FIT, **options), tmp_path)
    assert most_reads(reads) == 2
    filtered = lanczos(anomalies(live(whole), whole["time.month"]), 20, 100)
    winter = filtered[whole["time.month"] <= 3]
    assert_variances(model, np.linalg.svd(winter)[1] ** 2 / (len(winter) - 1), 1e-10)
    assert_allclose(
        model.transform(data), filtered @ model.components.values.reshape(3, -1).T, atol=1e-8
    )


def test_band_keeps_its_periods_and_no_others():
    waves = np.cos(2 * np.pi * np.arange(6000)[:, None] / [45, 8, 400]) * [1, 5, 5]
    model = fit(waves, band=(20, 100), n_components=2)
    assert_allclose(model.explained_variance, [0.5, 0], atol=0.02)
    with pytest.raises(LayoutError, match="more than 200 steps"):
        fit(waves[:150], band=(20, 100))


def test_each_member_has_its_own_months_and_trend(tmp_path):
    data = archive(member=["a", "b", "c"])
    days = (data["time"] - data["time"][0]) / np.timedelta64(1, "D")
    data = data + days * xr.DataArray([0, 1, -2], dims="member") + data["time.month"]
    options = {"groupby": ["member", "time.month"], "detrend": ["time", "member"]}
    model = saved(fit(data, **BOTH, **options), tmp_path)
    left = np.vstack([anomalies(live(each), data["time.month"], days) for each in data])
    variances, _, scores = svd_pca(left)
    assert_variances(model, variances, 1e-9)
    assert_allclose(abs(model.transform(data[1])), abs(scores[120:240, :3]), atol=1e-6)
    assert_allclose(model.inverse_transform(model.transform(data)), model.reconstruct(data))
    assert_variances(
        fit(saved(accumulate(data, sample_dims=["member", "time"], **options), tmp_path / "s")),
        variances,
        1e-9,
    )
    with pytest.raises(LayoutError, match="groups with own trends"):
        fit(iter([data[:1], data[1:2]]), **BOTH, **options)
    with pytest.raises(LayoutError, match="needs a mean for each"):
        fit(data, **BOTH, detrend=["time", "member"])


@pytest.mark.parametrize("solver", ["covariance", "gram", "randomized"])
def test_each_level_can_be_a_field(solver):
    data = archive(level=[200, 850]) * xr.DataArray([30, 1], dims="level")
    model = fit(data.chunk(lon=3), **FIT, standardize="field", field_dims="level", solver=solver)
    scaled = data / np.sqrt(data.var("time", ddof=1).sum(["lat", "lon"]))
    assert_variances(model, svd_pca(live(scaled.transpose("time", ...)))[0], 1e-6)


def test_a_mesh_whose_places_are_plain_variables(tmp_path):
    rng = np.random.default_rng(0)
    places = {"lat": ("ncol", rng.uniform(-90, 90, 200)), "lon": ("ncol", rng.uniform(0, 360, 200))}
    mesh = xr.Dataset({"T": (("time", "ncol"), rng.random((24, 200))), **places})
    mesh.to_netcdf(tmp_path / "cam.nc")
    north = mesh["T"].values[:, mesh["lat"] >= 20]
    for data in (
        open_data(tmp_path / "cam.nc"),
        open_data(tmp_path / "cam.nc", variables="T"),
        mesh,
    ):
        model = fit(data, **FIT, select={"lat": slice(20, 90)})
        assert_variances(model, svd_pca(north)[0])
        assert model.transform(data).shape == (24, 3)
    assert len(model.plot_modes(1).axes[0].collections[0].get_offsets()) == north.shape[1]


@pytest.mark.parametrize("route", ["its own chunks", "memory", "one pass"])
@pytest.mark.parametrize("by", ["time.month", "member", "level"])
def test_fit_by_equals_a_fit_of_each_group_in_one_read(by, route, tmp_path, monkeypatch, caplog):
    whole = archive(720, member=["a", "b"], level=[200, 850])[..., :2, :3]
    chunks = {"time": 90} | ({by.partition(".")[0]: 1} if route == "its own chunks" else {})
    whole = whole[:, :, :120] if chunks["time"] == 1 else whole
    data, reads = counted(whole, tmp_path, **chunks)
    monkeypatch.setattr(groups, "_SMALL_BYTES", 0 if route == "one pass" else 1e9)
    options = {"groupby": "time.season", "detrend": "time", "feature_weights": "coslat", **BOTH}
    with caplog.at_level(logging.INFO, "streampca"):
        models = fit_by(data, by, **options)
    assert most_reads(reads) == 1
    assert ("groups in memory" in caplog.text) == (route == "memory")
    assert ("for each group" in caplog.text) == (route == "one pass")
    assert list(models) == np.unique(whole[by]).tolist()
    for label, model in models.items():
        assert_same(model, fit(whole, select={by: label}, **options))
        assert (np.diag(compare(next(iter(models.values())), model)["congruence"]) >= 0).all()
    own = whole[:, :, 11::12]
    assert_allclose(saved(model, tmp_path).transform(own), model.transform(own))


def test_fit_by_with_wide_data_and_a_base_period_for_each_member(tmp_path):
    whole, base = archive(36, member=[1, 2]), {"time": slice("2000", "2001")}
    data, reads = counted(whole, tmp_path, time=12)
    models = fit_by(data, "member", **BOTH, base_period=base, select={"time": slice("2001", None)})
    assert most_reads(reads) == 1
    for member, model in models.items():
        own = whole.sel(member=member)
        assert_same(model, fit(own, **FIT, base_period=base, select={"time": slice("2001", None)}))


def test_fit_by_names_the_group_that_fails():
    with pytest.raises(PlanError, match="For time.month=7: n_components=3"):
        fit_by(archive(30), "time.month", **FIT)


def test_compare_matches_features_by_label():
    data = archive()
    a, b = fit(data[:60], **FIT), fit(data[60:], **FIT).truncate(2)
    x, y = (each.components.values.reshape(-1, 48) for each in (a, b))
    found = compare(a, fit(data[60:, ::-1].transpose("lon", ...), **FIT).truncate(2))
    assert_allclose(abs(found["congruence"]), abs(x @ y.T), atol=1e-9)
    assert_allclose(found["angles"], np.arccos(scipy.linalg.svdvals(x @ y.T)), atol=1e-7)
    with pytest.raises(LayoutError, match="grids differ"):
        compare(a, fit(data[:, 1:], **FIT))


@pytest.mark.slow
def test_groups_are_fitted_and_compared_in_a_shell(cli, tmp_path):
    archive(member=["../a", "b"]).to_netcdf("x.nc")
    cli(
        "fit-by",
        "x.nc",
        "of-{}.nc",
        "--by",
        "member",
        "--sample-dims",
        "member,time",
        "--n-components",
        2,
    )
    assert "principal angles" in cli("compare", "of-..%2Fa.nc", "of-b.nc", "--report", "c.html").out
    assert "<img" in (tmp_path / "c.html").read_text()


BASE = {"groupby": "time.month", "base_period": {"time": slice("2001", "2005")}}


def test_statistics_keep_a_base_period(tmp_path):
    data, options = archive(), {"sample_dims": "time", "detrend": "time", **BASE}
    early, late = (accumulate(x, **options) for x in (data[:100], data[100:, ::-1]))
    total = saved(merge([late, saved(early, tmp_path)]), tmp_path)
    model = fit(total, n_components=3)
    assert_allclose(
        abs(model.transform(data)), abs(fit(data, n_components=3, **options).transform(data))
    )
    with pytest.raises(PlanError, match="lack their base_period"):
        fit(late)
    with pytest.raises(LayoutError, match="lacks some of those years"):
        accumulate(data[40:], **options)


@pytest.mark.parametrize(
    ("index", "calendar"), [("i.csv", "standard"), ("i.nc", "noleap"), ("i.csv", "360_day")]
)
def test_a_monthly_update_is_one_command(index, calendar, cli):
    data = archive(calendar=calendar)
    data[:100].to_netcdf("x_000.nc")
    flags = "--sample-dims time --n-components 3 --groupby time.month --base-period time=2001..2005"
    places = ("s.zarr", "m.nc", "--scores", index)
    cli("update", "x_*.nc", *places, *flags.split(), "--feature-weights", "coslat")
    first = open_data(index).values
    for month, given in ((100, "x_100.nc"), (101, "x_*.nc")):
        data[month : month + 1].to_netcdf(f"x_{month}.nc")
        assert "Added 1 new" in cli("update", given, *places).out
    assert "Added 0 new" in cli("update", "x_*.nc", *places).out
    model, scores = load("m.nc"), open_data(index).values
    assert_same(model, fit(data[:102], **FIT, **BASE, feature_weights="coslat"))
    assert_array_equal(scores[:100], first)
    assert_allclose(scores[101:], model.transform(data[101:102]))
    assert (np.diag(np.corrcoef(first.T, model.transform(data[:100]).T), 3) > 0).all()


def test_thin_strips_fill_their_panel_and_members_have_a_legend():
    data = archive(member=["$a$", "b"]).assign_coords(lat=np.linspace(-5, 5, 6))
    model = fit(data, **BOTH)
    assert model.plot_modes(1).axes[0].get_aspect() == "auto"
    axes = model.plot_scores(model.transform(data), 1).axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["$a$", "b"]
    assert len({line.get_color() for line in axes.lines[1:]}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "mnf"])
def test_the_report_of_a_scene_has_a_composite(command, cli, tmp_path):
    cube = np.random.default_rng(0).random((4, 20, 30))
    xr.DataArray(cube, dims=("band", "y", "x"), name="v").to_netcdf("x.nc")
    cli(command, "x.nc", "m.nc", "--feature-dims", "band", "--report", "m.html")
    assert "as red, green and blue" in (tmp_path / "m.html").read_text()


@pytest.mark.slow
def test_the_configs_of_three_studies_run(cli, tmp_path):
    shutil.copytree(ROOT / "configs", "configs")
    (tmp_path / "data").mkdir()
    archive(12 * 45).assign_coords(time=pd.date_range("1979", periods=540, freq="MS")).rename(
        "slp"
    ).to_netcdf("data/slp_all.nc")
    cli("run", "configs/nao.yaml")
    assert len(pd.read_csv("results/nao/index.csv")) == 44
    days = archive(1500, "D")
    xr.Dataset(
        {"olr": days, "u850": days[:, ::-1].assign_coords(lat=days["lat"]), "u200": days**2}
    ).to_netcdf("data/tropics_all.nc")
    cli("run", "configs/mjo.yaml")
    assert dict(load("results/mjo/model.nc").components.sizes) == {"mode": 2, "lon": 8}
    for number, name in enumerate(["CESM2", "MIROC6"]):
        (archive() * (1 + number) + number).rename("tas").to_netcdf(f"data/tas_{name}.nc")
    cli("run", "configs/common-basis.yaml")
    assert streampca.open_data("results/common-basis/scores.nc").sizes["model"] == 2
