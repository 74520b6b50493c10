"""`select` equals xarray's own selection, reads only its chunks, and is repeated by transform."""

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from climate import ALL_SOLVERS, assert_agrees, globe, reference
from helpers import CountingStore, assert_variances, decaying, live, svd_pca, to_zarr
from numpy.testing import assert_allclose, assert_array_equal

from streampca import LayoutError, accumulate, fit, load, merge, open_data, plan

FIT = {"sample_dims": "time", "n_components": 3}
BOX = {"lat": slice(20, 80), "lon": slice(-90, 45), "time.month": [12, 1, 2]}


def boxed(data):
    return data.sel(lat=[80, 50, 20], lon=[270, 315, 0, 45])


def in_winter(data):
    return data["time.season"].values == "DJF"


def opened(data, form, tmp_path):
    if form == "netcdf":
        data.to_netcdf(tmp_path / "z.nc")
        return open_data(tmp_path / "z.nc")
    if form in ("zarr", "xarray"):
        store = to_zarr(data, tmp_path / "z.zarr", time=7, lon=3)
        return open_data(store) if form == "zarr" else xr.open_zarr(store, consolidated=False)["z"]
    return data.chunk(time=9, lon=3) * 1 if form == "derived" else data


@pytest.mark.usefixtures("every_cut")
@pytest.mark.parametrize("solver", ALL_SOLVERS)
@pytest.mark.parametrize("form", ["memory", "zarr", "xarray", "netcdf", "derived"])
@pytest.mark.slow
def test_a_box_across_the_seam_in_winter(form, solver, tmp_path):
    data = xr.concat([globe(seed=1), globe()], "level").assign_coords(level=[850, 500])
    data = data.drop_vars(["gmst", "trust"]).transpose("time", ...)
    given, select = opened(data, form, tmp_path), BOX | {"level": 500}
    fit(given, **FIT, select=select, feature_weights="coslat", solver=solver).save(tmp_path / "m")
    model = load(tmp_path / "m")
    assert model.components.dims == ("mode", "lat", "lon")
    assert_array_equal(model.components.lon, [-90, -45, 0, 45])
    expected = reference(boxed(globe()), rows=in_winter(data), feature_weights=True)
    assert_agrees(model, given, expected, solver)


def test_the_model_finds_its_features_in_other_layouts():
    data = globe()
    model = fit(data, **FIT, select=BOX)
    scores, centred = model.transform(data), data.assign_coords(lon=(data.lon + 180) % 360 - 180)
    for other in (centred.sortby("lon").sortby("lat"), boxed(data), data.isel(lat=slice(0, 4))):
        assert_allclose(model.transform(other), scores, atol=1e-10)
    assert_array_equal(model.reconstruct(data).lon, model.components.lon)
    with pytest.raises(LayoutError, match="lacks fitted features: 'lat' has 80"):
        model.transform(data.isel(lat=slice(1, None)))


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ({"lon": slice(315, 50)}, {"lon": [315, 0, 45]}),
        ({"lon": [-45, "90"]}, {"lon": [90, 315]}),
        ({"lat": slice(50, -10)}, {"lat": slice(50, -10)}),
        ({"lat": slice(None, "20")}, {"lat": slice(20, None)}),
        ({"time": slice("2000", "2001-03")}, {"time": slice("2000", "2001-03")}),
        ({"time": 2000}, {"time": "2000"}),
        ({"time.month": slice(12, 2)}, {"time": in_winter(globe())}),
        (
            {"time.season": "DJF", "gmst": slice(14, None)},
            {"time": in_winter(globe()) & (globe().gmst > 14)},
        ),
    ],
)
def test_kinds_of_condition(condition, kept):
    assert_variances(fit(globe(), **FIT, select=condition), svd_pca(live(globe().sel(kept)))[0])


def test_dates_of_another_calendar_and_latitudes_in_float32():
    data = (
        globe().convert_calendar("noleap").assign_coords(lat=np.float32([0.1, 0.2, 0.3, 0.4, 0.7]))
    )
    model = fit(data, **FIT, select={"time": slice("2000", "2001"), "lat": slice(0.1, 0.3)})
    assert_variances(model, svd_pca(live(data.sel(time=slice("2000", "2001"))[:, :3]))[0])


def test_a_box_on_a_curvilinear_grid_is_a_mask():
    lat, lon = (
        np.add.outer(np.arange(5) * 10.0, np.arange(8)),
        np.add.outer(np.arange(5.0), np.arange(8) * 45),
    )
    data = xr.DataArray(
        globe().values, {"lat": (("y", "x"), lat), "lon": (("y", "x"), lon)}, ("time", "y", "x")
    )
    model = fit(data, **FIT, select={"lat": slice(14, 36), "lon": slice(-100, 100)})
    inside = (lat >= 14) & (lat <= 36) & ((lon <= 100) | (lon >= 260))
    variance, _, scores = svd_pca(live(data.where(inside)))
    assert_variances(model, variance)
    assert_allclose(abs(model.transform(data)), abs(scores[:, :3]), atol=1e-9)


@pytest.mark.slow
def test_only_the_chunks_that_are_touched_are_read(tmp_path):
    store = CountingStore(to_zarr(globe(), tmp_path / "z.zarr", time=10, lat=1, lon=2), "z")
    select = {"lat": [80, 20], "lon": slice(-45, 0), "time": slice(None, "1999-06")}
    for data in (open_data(store), xr.open_zarr(store, consolidated=False)["z"]):
        store.reads.clear()
        fit(data, **FIT, select=select)
        assert sorted(store.reads) == [
            f"z/c/{t}/{y}/{x}" for t in (0, 1) for y in (0, 2) for x in (0, 3)
        ]
        assert plan(data, **FIT, select=select).bytes_read == 8 * 8 * 20


def test_arrays_of_labels_and_weights_may_cover_the_whole_or_the_selection():
    data, weights = globe(), np.random.default_rng(0).random((5, 8))
    labelled = data[0].drop_vars(["time", "gmst", "trust"]).copy(data=weights)
    cut, group = boxed(data)[in_winter(data)], np.arange(120) % 2
    expected = fit(cut, **FIT, feature_weights=boxed(labelled), groupby=group[in_winter(data)])
    for given in (weights, labelled, boxed(labelled), boxed(labelled).values):
        for groupby in (group, group[in_winter(data)]):
            model = fit(data, **FIT, select=BOX, feature_weights=given, groupby=groupby)
            assert_variances(model, expected.explained_variance.values)


def test_sparse_columns_by_position():
    x = scipy.sparse.csr_array(
        decaying(300, 40) * (np.random.default_rng(0).random((300, 40)) < 0.1)
    )
    model = fit(x, n_components=3, select={"feature": [1, 5, 6, 30], "sample": slice(10, 199)})
    assert_variances(model, svd_pca(x.toarray()[10:200, [1, 5, 6, 30]])[0])
    assert_allclose(model.transform(x), model.transform(x.toarray()[:, [1, 5, 6, 30]]), atol=1e-12)


def test_parts_and_batches_are_selected_too():
    data, expected = globe(), reference(boxed(globe()), rows=in_winter(globe()))
    parts = [accumulate(x, sample_dims="time", select=BOX) for x in (data[:50], data[50:])]
    assert_agrees(fit(merge(parts), n_components=3), data, expected)
    assert_agrees(
        fit((data[i : i + 10] for i in range(110, -1, -10)), **FIT, select=BOX), data, expected
    )


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ({"lat": slice(81, 90)}, "select lat=81..90 matches nothing: 'lat' holds '80.0'"),
        ({"lat": [80, 33]}, "finds no 33"),
        ({"time": slice("1981", "1990")}, "runs from 1999-01-03"),
        ({"time": "1999-01", "time.month": 7}, "Nothing along 'time' meets all"),
        ({"lat": "north"}, "does not suit 'lat'"),
        ({"latt": 3}, "Did you mean 'lat'"),
    ],
)
def test_a_selection_of_nothing_is_named(select, message):
    with pytest.raises(LayoutError, match=message):
        plan(globe(), **FIT, select=select)
