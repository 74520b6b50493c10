"""Whole analyses in one command, and every option in combination with the others."""

import warnings

import numpy as np
import pytest
import xarray as xr
from climate import ALL_SOLVERS, assert_agrees, globe, reference
from helpers import decaying
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from streampca import LayoutError, PlanError, fit, load, open_data

FIT = {"sample_dims": "time", "n_components": 3}
NAO = """--sample-dims time --n-components 2 --select level=500 lat=20..80 lon=-90..40
--select time.month=12,1,2 --groupby time.month --base-period time=2001..2005
--feature-weights area --orient lat=38,lon=-9"""
NAO_CONFIG = """
input: z.nc
model: configured.zarr
sample_dims: time
n_components: 2
select: {level: 500, lat: 20..80, lon: -90..40, time.month: [12, 1, 2]}
groupby: time.month
base_period: {time: 2001..2005}
feature_weights: area
orient: {lat: 38, lon: -9}
"""


def test_the_nao_from_a_shell_a_config_and_python(cli, tmp_path):
    height = globe(freq="MS")
    xr.concat([height * 2, height], "level").assign_coords(level=[850, 500]).to_netcdf("z.nc")
    printed = cli("fit", "z.nc", "nao.zarr", *NAO.split(), "--scores", "index.nc").out
    for fact in (
        "1999-02-01 to 2009-01-01",
        "lat 20 to 80, lon -90 to 0, level 500",
        "2001-01-01 to 2005-12-01",
    ):
        assert fact in printed

    box, years = height.sel(lat=[80, 50, 20], lon=[270, 315, 0]), height["time.year"].values
    areas = -np.diff(np.sin(np.deg2rad([90, 65, 35, 5])))
    scaled = box * xr.DataArray(np.sqrt(areas / areas.mean()), dims="lat")
    rows, base = height["time.season"].values == "DJF", (years >= 2001) & (years <= 2005)
    expected = reference(scaled, rows=rows, base=base, groupby="time.month")
    model, data = load("nao.zarr"), open_data("z.nc")
    assert_agrees(model, data, expected)
    assert (model.patterns.sel(lat=50, lon=0) > 0).all()
    assert_allclose(xr.load_dataarray("index.nc"), model.transform(data))

    (tmp_path / "nao.yaml").write_text(NAO_CONFIG)
    cli("run", "nao.yaml")
    assert_array_equal(load("configured.zarr").patterns, model.patterns)
    select = {"level": 500, "lat": slice(20, 80), "lon": slice(-90, 40), "time.month": [12, 1, 2]}
    options = {"groupby": "time.month", "base_period": {"time": slice("2001", "2005")}}
    called = fit(
        data, sample_dims="time", n_components=2, select=select, feature_weights="area", **options
    )
    assert_array_equal(called.orient(lat=38, lon=-9).patterns, model.patterns)


def test_flipping_and_orienting():
    data = globe()
    model, signs = fit(data, **FIT), xr.DataArray([-1, 1, -1], dims="mode")
    for each in (model, model.varimax(3)):
        assert_allclose(each.flip(1, 3).transform(data), each.transform(data) * signs)
        assert_allclose(each.flip(1, 3).reconstruct(data), each.reconstruct(data))
        for flipped in (each, each.flip(1, 2, 3)):  # The nearest cell, at 45°E, is land.
            assert (flipped.orient(lat=62, lon=45).patterns.sel(lat=80, lon=45) > 0).all()
    with pytest.raises(LayoutError, match="where along 'lon' too"):
        model.orient(lat=3)
    with pytest.raises(PlanError, match="modes 1 to 3, not 0"):
        model.flip(0)


def test_scores_that_cost_no_read_are_signed_too(cli):
    xr.DataArray(decaying(30, 400), dims=("time", "cell"), name="z").to_netcdf("z.nc")
    flags = ["--sample-dims", "time", "--n-components", 2, "--solver", "gram"]
    cli("fit", "z.nc", "m", *flags, "--flip", 2, "--scores", "s.nc")
    assert_allclose(xr.load_dataarray("s.nc"), load("m").transform(open_data("z.nc")), atol=1e-9)
    assert "finds no variable" in cli("fit", "z.nc", "n", *flags, "--orient", "x=3", status=2).err


def some(value):
    return st.sampled_from([None, value])


@settings(max_examples=150)
@given(
    seed=st.integers(0, 99),
    solver=st.sampled_from(ALL_SOLVERS),
    dtype=st.sampled_from(["f8", "f8", "f4"]),
    missing=st.sampled_from(["raise", "drop_samples", "drop_features", "fill_mean"]),
    chunks=st.tuples(st.integers(20, 120), st.integers(2, 5)),
    terms=st.fixed_dictionaries(
        {
            "groupby": some("time.season"),
            "detrend": some("time"),
            "harmonics": st.integers(0, 2),
            "covariates": st.sampled_from([(), ["gmst"]]),
            "sample_weights": some("trust"),
            "feature_weights": some("coslat"),
            "standardize": st.sampled_from([False, True, "field"]),
        }
    ),
    flags=st.tuples(*[st.booleans()] * 3),
    center=st.sampled_from([True, True, True, False]),
)
@pytest.mark.slow
def test_options_in_any_combination(seed, solver, dtype, missing, chunks, terms, flags, center):
    data, (has_select, has_base, has_steps) = globe(seed=seed, dtype=dtype), flags
    rows, base = (
        np.ones(120, bool),
        data["time.year"].values <= 2001 if has_base and center else None,
    )
    options = {"base_period": None if base is None else {"time": slice(None, "2001")}}
    if not center:
        data, terms = (
            data - 280,
            terms | {"groupby": None, "detrend": None, "harmonics": 0, "covariates": ()},
        )
        has_steps = False
    if missing != "raise":
        data[40, 0, 0] = data[64, 2, 3] = np.nan
    plain = data.astype(float)
    if has_steps and dtype == "f8":
        options["preprocess"], plain = ["sqrt"], np.sqrt(plain)
    if has_select:
        options["select"] = {"lat": slice(0, 80), "time": slice("2000", None)}
        rows, plain = data["time.year"].values >= 2000, plain[:, :3]
    is_there = plain.notnull() | plain.isnull().all("time")
    if missing == "drop_features":
        plain = plain.where(is_there.all("time"))
    used = is_there.all(["lat", "lon"]).values | (missing != "drop_samples")
    given = data.chunk(time=chunks[0], lat=chunks[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dropped")
        model = fit(
            given,
            sample_dims="time",
            n_components=2,
            missing=missing,
            solver=solver,
            center=center,
            **terms,
            **options,
        )
    base = None if base is None else base[used]
    expected = reference(plain[used], rows=rows[used], base=base, center=center, **terms)
    assert_agrees(model, data[used], expected, solver)
