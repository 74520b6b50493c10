"""Whole fields scaled by one number, and true cell areas."""

import json
import warnings
from pathlib import Path

import iris_sample_data
import numpy as np
import pyproj
import pytest
import xarray as xr
from climate import ALL_SOLVERS, design_of, globe
from helpers import anomalies, assert_variances, live, svd_pca
from numpy.testing import assert_allclose

from streampca import LayoutError, accumulate, fit, load, open_data

FIT = {"sample_dims": "time", "n_components": 3}


def three_fields():
    sizes = {"olr": 30, "u850": 1e-3, "u200": 1}
    return {
        name: (globe(seed=i) * size).drop_vars(["gmst", "trust"]).assign_coords(level=i)
        for i, (name, size) in enumerate(sizes.items())
    }


def combined_eofs():
    waves = design_of(globe(), harmonics=3)[:, 1:]
    root = np.sqrt(live(0 * globe() + np.cos(np.deg2rad(globe().lat)))[0])
    fields = [anomalies(live(x), covariates=waves) * root for x in three_fields().values()]
    variance, components, _ = svd_pca(
        np.hstack([x / np.sqrt(x.var(0, ddof=1).sum()) for x in fields])
    )
    return variance, (components[:3].reshape(3, 3, -1) ** 2).sum(axis=2)


@pytest.mark.usefixtures("every_cut")
@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_combined_eofs(solver):
    options = {"harmonics": 3, "standardize": "field", "feature_weights": "coslat"}
    fields = {name: x.chunk(time=50, lat=2) for name, x in three_fields().items()}
    model, (variance, shares) = fit(fields, **FIT, **options, solver=solver), combined_eofs()
    assert_variances(model, variance, 1e-6 if solver == "randomized" else 1e-11)
    assert model.total_variance == pytest.approx(3)
    assert_allclose(model.to_dataset()["field_share"], shares, atol=1e-3)
    assert f"{shares[0, 1]:.1%}" in repr(model)


def test_combined_eofs_from_a_shell_and_from_statistics(cli):
    fields = xr.Dataset({name: x.drop_vars("level") for name, x in three_fields().items()})
    fields.to_netcdf("mjo.nc")
    flags = "--sample-dims time --harmonics 3 --standardize field --feature-weights coslat"
    cli("fit", "mjo.nc", "m", "--variables", "olr,u850,u200", *flags.split())
    found, (variance, shares) = json.loads(cli("info", "m", "--json").out), combined_eofs()
    assert_allclose(found["field_share"]["u850"][:3], shares[:, 1])
    statistics = accumulate(fields, sample_dims="time", harmonics=3)
    assert_variances(
        fit(statistics, standardize="field", feature_weights="coslat"), variance, 1e-11
    )
    cli("plan", "--standardize", "mjo.nc", "--variables", "olr", "--sample-dims", "time")


def test_a_list_of_fields_must_share_its_labels():
    assert list(fit([globe(), globe(seed=1)], **FIT).mean) == ["z_1", "z_2"]
    with pytest.raises(LayoutError, match="label a shared dim differently"):
        fit([globe(), globe(freq="D")], **FIT)


def weights_of(data, **options):
    model = fit(data, **FIT, feature_weights="area", **options).to_dataset()
    [factor] = (model[name] for name in model if name.startswith("factor"))
    return factor.values**2


def of_mean_1(areas):
    return np.divide(areas, np.mean(areas))


def on_grid(lat, lon, **attrs):
    values = np.random.default_rng(0).random((9, len(lat), len(lon)))
    return xr.DataArray(values, {"lat": lat, "lon": lon}, ("time", "lat", "lon"), "x", attrs)


def test_the_cells_of_a_regular_grid_cover_the_sphere():
    data = on_grid(np.linspace(90, -90, 7), [200, 270, 330, 20, 80, 140])
    weights = weights_of(data.assign_coords(lon=np.arange(0, 360, 60)))
    assert weights.mean() == pytest.approx(1)
    assert weights[0].sum() == pytest.approx(weights.size * (1 - np.sin(np.deg2rad(75))) / 2)
    assert_allclose(weights_of(data)[3] / weights[3], of_mean_1([70, 65, 55, 55, 60, 60]))
    assert_allclose(weights_of(data, select={"lat": [90, 0]}), of_mean_1(weights_of(data)[[0, 3]]))


def test_bounds_and_cell_measures_reach_the_fit_from_a_file(tmp_path):
    data = on_grid([-50.0, 10, 60], [45.0, 135, 225, 315])
    data.lat.attrs["bounds"], data.lon.attrs["bounds"] = "lat_bnds", "lon_bnds"
    dataset = data.to_dataset().assign(
        lat_bnds=(("lat", "two"), [[-90, 0], [0, 30], [30, 90]]),
        lon_bnds=(("lon", "two"), [[0, 90], [90, 180], [180, 270], [270, 0]]),
    )
    dataset.to_netcdf(tmp_path / "a.nc")
    expected = of_mean_1(np.outer([2, 1, 1], np.ones(4)))
    for opened in (
        open_data(tmp_path / "a.nc"),
        dataset,
        xr.load_dataset(tmp_path / "a.nc", decode_coords="all"),
    ):
        assert_allclose(weights_of(opened), expected)
    dataset["x"].attrs["cell_measures"] = "area: areacella"
    dataset.assign(areacella=data[0] + 1).to_netcdf(tmp_path / "b.nc")
    assert_allclose(weights_of(open_data(tmp_path / "b.nc")[:, 1:]), of_mean_1(data[0, 1:] + 1))


def test_a_rotated_grid_has_the_areas_of_its_own_latitudes():
    data = on_grid([-20.0, 0, 20], [0.0, 10]).rename(lat="rlat", lon="rlon")
    rotated = data.assign_coords(lat=data.rlat + 55 + data.rlon / 9, lon=data.rlon + data.rlat / 9)
    assert_allclose(weights_of(rotated), weights_of(data.rename(rlat="lat", rlon="lon")))
    with pytest.warns(UserWarning, match="not the area of these cells: the grid is curvilinear"):
        fit(rotated, **FIT, feature_weights="coslat")
    with pytest.raises(LayoutError, match="needs cell_measures, bounds"):
        weights_of(rotated.drop_vars(["rlat", "rlon"]))


def test_an_ocean_models_curvilinear_grid(cli):
    pattern = f"{iris_sample_data.path}/NEMO/*.nc"
    cli(
        "fit",
        pattern,
        "m",
        "--sample-dims",
        "time_counter",
        "--feature-weights",
        "area",
        "--n-components",
        2,
    )
    areas = load("m").to_dataset()["factor"].values ** 2
    corners = xr.load_dataset(sorted(Path(pattern).parent.glob("*.nc"))[0])
    lon, lat = (corners[name][150, 200].values for name in ("bounds_lon", "bounds_lat"))
    theirs = pyproj.Geod(a=6_371_000, f=0).polygon_area_perimeter(lon, lat)[0]
    oceans = np.nansum(areas) * abs(theirs) / areas[150, 200]
    assert oceans == pytest.approx(3.6e14, rel=0.02)
    lon, lat = (corners[name][100, 120].values for name in ("bounds_lon", "bounds_lat"))
    other = pyproj.Geod(a=6_371_000, f=0).polygon_area_perimeter(lon, lat)[0]
    assert areas[100, 120] / areas[150, 200] == pytest.approx(abs(other / theirs), rel=1e-9)
    printed = cli(
        "fit",
        pattern,
        "n",
        "--sample-dims",
        "time_counter",
        "--feature-weights",
        "coslat",
        "--n-components",
        2,
    )
    assert "not the area" in printed.err


def test_coslat_is_silent_only_where_it_is_the_area():
    gaussian = np.rad2deg(np.arcsin(np.polynomial.legendre.leggauss(32)[0]))
    with warnings.catch_warnings(action="error"):
        fit(on_grid(gaussian, [350, 0, 10]), **FIT, feature_weights="coslat")
    with pytest.warns(UserWarning, match="unevenly spaced"):  # It is still cos(latitude).
        model = fit(data := on_grid([0, 10, 40], [0, 10]), **FIT, feature_weights="coslat")
    weights = np.cos(np.deg2rad([0, 0, 10, 10, 40, 40]))
    assert_variances(model, svd_pca(live(data), weights=weights)[0])
    for name in ("coslat", "area"):
        with pytest.raises(LayoutError, match="could be degrees or radians"):
            fit(on_grid([-1.5, 0, 1.5], [0, 10]), **FIT, feature_weights=name)
