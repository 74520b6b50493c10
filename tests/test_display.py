"""Plots, reprs and the report."""

import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import decaying, field
from numpy.testing import assert_allclose

from streampca import fit, write
from streampca._cli.report import _like_maps

HOSTILE = r"<img src=x onerror=alert(1)>$\frac$ {{ 7*7 }}"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_maps_are_on_a_scale_centred_on_zero():
    model = fit(field().transpose("lon", "time", "lat"), sample_dims="time")
    [mesh] = model.plot_modes(1).axes[0].collections
    assert mesh.norm.vmin == -mesh.norm.vmax
    assert_allclose(
        mesh.get_array().filled(np.nan), model.covariance_maps()[0].transpose("lat", "lon")
    )


def test_the_kind_of_plot_follows_the_features_and_samples():
    cube = xr.DataArray(decaying(600, 40).reshape(20, 30, 40), dims=("y", "x", "band"))
    spectra = fit(cube, feature_dims="band", n_components=2)
    assert_allclose(
        spectra.plot_modes().axes[0].lines[-1].get_ydata(), spectra.covariance_maps()[0]
    )
    assert spectra.plot_scores(spectra.transform(cube)).axes[0].collections[
        0
    ].get_array().shape == (20, 30)

    table = pd.DataFrame(decaying(30, 3), columns=["a", "b", "c"])
    named = fit(table)
    assert [label.get_text() for label in named.plot_modes().axes[0].get_yticklabels()] == [
        "a",
        "b",
        "c",
    ]
    assert_allclose(
        named.plot_scores(named.transform(table)).axes[0].collections[0].get_offsets(),
        named.transform(table)[:, :2],
    )

    data = field().convert_calendar("360_day", align_on="date")
    model = fit(data, sample_dims="time")
    years, series = model.plot_scores(model.transform(data.chunk())).axes[0].lines[-1].get_data()
    assert_allclose(years, 2000 + np.arange(48) / 12)
    assert_allclose(series, model.transform(data)[:, 0])


def test_the_scree_has_norths_bars():
    model = fit(field(), sample_dims="time", n_components=3)
    bars = [
        segment
        for each in model.plot_scree().axes[0].collections
        for segment in each.get_segments()
    ]
    heights = sorted((top[1] - bottom[1] for bottom, top in bars), reverse=True)
    assert_allclose(heights, 200 * model.north_errors() / model.total_variance)


def hostile_model():
    data = field().assign_attrs(units=HOSTILE).rename(lon=HOSTILE)
    names = (
        data[:, 2]
        .drop_vars("lat")
        .rename({HOSTILE: "name"})
        .assign_coords(name=[f"{HOSTILE}{i}" for i in range(6)])
    )
    dataset = xr.Dataset({HOSTILE + "1": data, "table": names.assign_attrs(units="m")})
    with pytest.warns(UserWarning, match="different units"):
        return fit(dataset, sample_dims="time", n_components=5), dataset


def test_users_text_stays_text_in_plots_and_reprs():
    model, _ = hostile_model()
    figure = model.plot_modes(1)
    figure.canvas.draw()  # It would fail on the bad TeX.
    assert figure.axes[0].get_title().startswith(HOSTILE)
    assert HOSTILE in repr(model) and "<img" not in model._repr_html_()


@pytest.mark.slow
def test_the_report_in_a_browser(cli):
    from playwright.sync_api import sync_playwright

    browser_path = shutil.which("chromium") or shutil.which("google-chrome")
    if browser_path is None:
        pytest.skip("needs Chromium on the PATH")
    model, dataset = hostile_model()
    model.save("model.zarr")
    write(model.transform(dataset), "scores.zarr")
    cli("report", "model.zarr", "--scores", "scores.zarr", "--varimax", 3)

    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=quiet)
        page, requests = browser.new_context(offline=True).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("model.html").absolute().as_uri())

        assert [url[:5] for url in requests if not url.startswith("data:")] == ["file:"]
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth > 300)")
            == [True] * 3
        )
        assert HOSTILE in page.inner_text(
            "#facts"
        ) and "2 features with no values" in page.inner_text("#facts")
        assert "different units" in page.inner_text(".warning")
        assert f"{float(model.explained_variance[4]):.6g}" in page.inner_text("#variance")
        assert "n_components\t5" in page.inner_text("#options")
        browser.close()


def test_a_report_replaces_only_a_report(cli):
    fit(field(), sample_dims="time", n_components=1).save("model.zarr")
    Path("mine.html").write_text("mine")
    assert (
        "never replaced"
        in cli("report", "model.zarr", "-o", "mine.html", "--overwrite", status=2).err
    )
    cli("report", "model.zarr")
    assert "--overwrite" in cli("report", "model.zarr", status=2).err
    cli("report", "model.zarr", "--overwrite")


def mesh_of(figure):
    return figure.axes[0].collections[0]


@pytest.mark.parametrize(
    ("stored", "west"),
    [([0, 20, 40, 300, 320, 340], 290), ([150, 170, -170, -150, -130, -110], 140)],
)
def test_a_box_across_a_seam_is_drawn_whole_and_in_proportion(stored, west):
    data = field().assign_coords(lon=stored, lat=np.linspace(40, 80, 5))
    model = fit(data, sample_dims="time", n_components=1)
    figure = model.plot_modes()
    assert_allclose(mesh_of(figure).get_coordinates()[0, :, 0], west + 20 * np.arange(7))
    eastward = model.covariance_maps()[0].values[:, np.argsort((np.array(stored) - west) % 360)]
    assert_allclose(mesh_of(figure).get_array().filled(np.nan), eastward)
    assert figure.axes[0].get_aspect() == pytest.approx(2)


def test_a_curvilinear_grid_lies_on_its_coordinates_under_a_projection():
    crs = pytest.importorskip("cartopy.crs")
    lat, lon = (
        np.add.outer(np.arange(5) + 50.0, np.arange(6)),
        np.add.outer(np.arange(5.0), np.arange(6) * 3),
    )
    coords = {"lat": (("j", "i"), lat), "lon": (("j", "i"), lon)}
    model = fit(
        xr.DataArray(field().values, coords, ("time", "j", "i")),
        sample_dims="time",
        standardize=True,
    )
    figure = model.plot_modes(1, projection=crs.NorthPolarStereo())
    assert_allclose(
        mesh_of(figure).get_coordinates()[1, 1], [lon[:2, :2].mean(), lat[:2, :2].mean()]
    )
    assert figure.axes[0].child_axes[0].get_ylabel() == "correlation"
    figure.canvas.draw()


def test_one_level_for_every_mode_on_the_users_axes():
    from matplotlib.figure import Figure

    data = xr.concat([field(), 3 * field(seed=1)], "level").assign_coords(level=[850, 500])
    model, axes = fit(data, sample_dims="time", n_components=2), Figure().subplots(1, 2)
    assert all(x.get_title().endswith("level=500") for x in model.plot_modes().axes)
    model.plot_modes(ax=axes, select={"level": 850})
    assert all(x.get_title().endswith("level=850") for x in axes)


def test_score_lines_break_across_gaps_and_the_report_scales_them():
    winters = field().sel(time=field()["time.season"] == "DJF")
    model = fit(winters, sample_dims="time", n_components=3)
    line = model.plot_scores(scores := model.transform(winters), 1).axes[0].lines[-1]
    assert np.isnan(line.get_ydata()).sum() == 4
    rotated = model.varimax(2)
    assert_allclose(
        _like_maps(scores, model, rotated), rotated.transform(winters, whiten=True), atol=1e-9
    )
