"""Each pixel of a GeoTIFF lies where the result's coordinates put it, or nothing is written."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import rasterio.warp
import xarray as xr
from numpy.testing import assert_array_equal

from streampca import LayoutError, fit, open_data, write

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
VALUES = np.arange(40.0).reshape(2, 4, 5)
ROWS, COLUMNS = np.arange(4.0), np.arange(5.0)
LAMBERT = {
    "grid_mapping_name": "lambert_conformal_conic",
    "standard_parallel": [25.0, 60.0],
    "longitude_of_central_meridian": -100.0,
    "latitude_of_projection_origin": 42.5,
}
LAMBERT_PROJ = "+proj=lcc +lat_1=25 +lat_2=60 +lon_0=-100 +lat_0=42.5 +datum=WGS84"
POLE = {
    "grid_mapping_name": "rotated_latitude_longitude",
    "grid_north_pole_latitude": 39.25,
    "grid_north_pole_longitude": -162.0,
}
POLE_PROJ = "+proj=ob_tran +o_proj=longlat +o_lat_p=39.25 +o_lon_p=0 +lon_0=18 +datum=WGS84"
SATELLITE = {
    "grid_mapping_name": "geostationary",
    "perspective_point_height": 35_786_023.0,
    "longitude_of_projection_origin": -75.0,
    "sweep_angle_axis": "x",
}
SATELLITE_PROJ = "+proj=geos +h=35786023 +lon_0=-75 +sweep=x +datum=WGS84"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def grid(north, east, names=("y", "x"), mapping=None, **attrs):
    coords = {dim: (dim, x, attrs) for dim, x in zip(names, (north, east)) if x is not None}
    coords |= {"crs": ((), 0, mapping)} if mapping else {}
    return xr.DataArray(VALUES, coords | {"mode": [1, 2]}, ("mode", *names), "maps")


def on_earth(crs, north, east):
    to_degrees = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
    return to_degrees.transform(*np.meshgrid(east, north))


def with_places(field, lon, lat):
    return field.assign_coords(lon=(field.dims[1:], lon), lat=(field.dims[1:], lat))


def assert_lands(path, lon, lat, values=VALUES):
    with rasterio.open(path) as raster:
        x, y = np.array(rasterio.warp.transform("EPSG:4326", raster.crs, lon.ravel(), lat.ravel()))
        columns, rows, _ = np.linalg.solve(np.reshape(raster.transform, (3, 3)), [x, y, x * 0 + 1])
        assert np.allclose([columns % 1, rows % 1], 0.5, atol=0.02) and min(*columns, *rows) > 0
        found = raster.read()[:, rows.astype(int), columns.astype(int)]
    assert_array_equal(found.reshape(values.shape), values)


KM = grid(ROWS + 500, COLUMNS - 70, mapping=LAMBERT, units="km")
KM_PLACES = on_earth(f"{LAMBERT_PROJ} +units=km", ROWS + 500, COLUMNS - 70)
ROTATED, ROTATED_PLACES = (
    grid(ROWS, COLUMNS, ("rlat", "rlon"), POLE),
    on_earth(POLE_PROJ, ROWS, COLUMNS),
)
DEGREES = np.meshgrid(COLUMNS + 10, ROWS + 40)
PLAIN = grid(ROWS + 40, COLUMNS + 10, ("lat", "lon"))
NAMELESS = grid(None, None, ("j", "i"))
PLACED = {
    "kilometres": (KM, KM_PLACES),
    "x before y": (KM.transpose("x", "mode", "y"), KM_PLACES),
    "both backwards": (KM[:, ::-1, ::-1], KM_PLACES),
    "with latitudes too": (with_places(KM, *KM_PLACES), KM_PLACES),
    "a false origin in kilometres": (
        grid(ROWS + 500, COLUMNS + 330, mapping=LAMBERT | {"false_easting": 400}, units="km"),
        KM_PLACES,
    ),
    "other names": (
        KM.rename(y="j", x="i")
        .assign_coords(j=KM.y.rename(y="j").assign_attrs(axis="Y").variable)
        .assign_coords(i=KM.x.rename(x="i").assign_attrs(axis="X").variable)
        .T,
        KM_PLACES,
    ),
    "metres on a CRS in feet": (
        grid(ROWS + 6e4, COLUMNS + 3e5, mapping={"crs_wkt": pyproj.CRS(2263).to_wkt()}, units="m"),
        on_earth(2263, (ROWS + 6e4) * 3937 / 1200, (COLUMNS + 3e5) * 3937 / 1200),
    ),
    "scan angles": (
        grid(0.08 - ROWS / 1e4, COLUMNS / 1e4, mapping=SATELLITE, units="rad"),
        on_earth(SATELLITE_PROJ, (0.08 - ROWS / 1e4) * 35_786_023, COLUMNS / 1e4 * 35_786_023),
    ),
    "a rotated pole": (with_places(ROTATED, *ROTATED_PLACES), ROTATED_PLACES),
    "lon before lat": (PLAIN.T, DEGREES),
    "radians": (
        grid(np.deg2rad(ROWS + 40), np.deg2rad(COLUMNS + 10), ("lat", "lon"), units="radians"),
        DEGREES,
    ),
    "across Greenwich": (
        PLAIN.assign_coords(lon=[358, 359, 0, 1, 2]),
        np.meshgrid(COLUMNS - 2, ROWS + 40),
    ),
    "latitudes on a numbered y": (
        grid(ROWS, COLUMNS).assign_coords(lat=("y", ROWS + 40), lon=("x", COLUMNS + 10)),
        DEGREES,
    ),
    "only 2-D latitudes": (with_places(NAMELESS, *DEGREES), DEGREES),
    "only 2-D latitudes, x first": (with_places(NAMELESS, *DEGREES).T, DEGREES),
}


@pytest.mark.parametrize("case", PLACED)
def test_pixels_land_where_they_were(case):
    field, places = PLACED[case]
    write(field, "a.tif")
    assert_lands("a.tif", *places)


@pytest.mark.parametrize("turn", [0, 20])
@pytest.mark.parametrize("part", [np.s_[:, :], np.s_[1:, ::2], np.s_[::-1, 2:3], np.s_[2:3, 1:2]])
def test_a_selection_of_a_raster_keeps_its_place(part, turn):
    cos, sin = 30 * np.cos(np.deg2rad(turn)), 30 * np.sin(np.deg2rad(turn))
    place = rasterio.Affine(cos, sin, 500_000.1, sin, -cos, 5_400_000.7)
    with rasterio.open("in.tif", "w", "GTiff", 5, 4, 2, "EPSG:32633", place, "float64") as raster:
        raster.write(VALUES)
        raster.descriptions = "red", "near infrared"
    columns, rows = np.meshgrid(COLUMNS + 0.5, ROWS + 0.5)
    east, north = cos * columns + sin * rows + place.c, sin * columns - cos * rows + place.f
    lon, lat = pyproj.Transformer.from_crs(32633, 4326, always_xy=True).transform(east, north)
    write(open_data("in.tif")[:, *part], "a.tif")
    assert_lands("a.tif", lon[part], lat[part], VALUES[:, *part])
    with rasterio.open("a.tif") as raster:
        assert raster.descriptions == ("red", "near infrared")
        assert (raster.transform == place) == (part == np.s_[:, :])


@pytest.mark.parametrize(
    "field, cause",
    [
        (with_places(NAMELESS, *on_earth(LAMBERT_PROJ, ROWS * 5e5, COLUMNS * 5e5)), "uneven"),
        (PLAIN.assign_coords(lat=[1, 2, 3, 5]), "'lat' is uneven"),
        (PLAIN.assign_coords(lat=[1, 2, np.nan, 4]), "'lat' is uneven"),
        (PLAIN.assign_coords(lat=ROWS * 1000), "coordinates are not"),
        (PLAIN[:, :1], "one pixel wide"),
        (PLAIN[:, :0], "bands of one map"),
        (KM.drop_vars("x"), "no coordinates of"),
        (KM.drop_vars("crs").assign_attrs(grid_mapping="crs"), "not among its coordinates"),
        (KM.assign_coords(other=ROTATED.crs.variable), "grid mappings"),
        (grid(ROWS, COLUMNS, mapping=LAMBERT, units="furlong"), "is in 'furlong'"),
        (grid(ROWS, COLUMNS, mapping=LAMBERT, units="rad"), "is in 'rad'"),
        (grid(ROWS, COLUMNS, mapping={"grid_mapping_name": "healpix"}), "gives no CRS"),
        (with_places(grid(ROWS + 500, COLUMNS - 70, mapping=LAMBERT), *KM_PLACES), "cells from"),
        (grid(pd.date_range("2000", periods=4), COLUMNS, ("time", "site")), "labels or dates"),
    ],
)
def test_what_cannot_be_placed_is_refused_before_the_read(field, cause):
    lazy = field.chunk()
    unreadable = lazy.copy(data=lazy.data.map_blocks(lambda _: 1 / 0, meta=field.values))
    with pytest.raises(LayoutError, match=f"{cause}.*rite netCDF"):
        write(unreadable, "a.tif")
    assert not list(Path().iterdir())


def test_a_plain_image_claims_no_place():
    write(NAMELESS.astype("u1"), "a.tif")
    with pytest.warns(rasterio.errors.NotGeoreferencedWarning), rasterio.open("a.tif") as raster:
        assert raster.crs is None
        assert_array_equal(raster.read(), VALUES)


def test_a_crs_beside_the_file_comes_and_goes_with_it(monkeypatch):
    write(PLAIN, "a.tif")
    Path("a.tif").chmod(0o600)
    write(ROTATED, "a.tif", overwrite=True)
    assert Path("a.tif.aux.xml").stat().st_mode & 0o777 == 0o600
    assert_lands("a.tif", *ROTATED_PLACES)
    write(PLAIN, "a.tif", overwrite=True)
    assert not Path("a.tif.aux.xml").exists()
    assert_lands("a.tif", *DEGREES)


def test_a_models_maps_keep_their_place_and_their_labels():
    data = KM.rename(mode="time").assign_attrs(units="K", grid_mapping="crs")
    data.assign_coords(height=2.0).to_netcdf("in.nc")
    patterns = fit(open_data("in.nc"), sample_dims="time", n_components=1).patterns
    write(patterns.assign_attrs(title="Leading mode"), "a.tif")
    assert_lands("a.tif", *KM_PLACES, patterns.values)
    with rasterio.open("a.tif") as raster:
        assert (raster.units, raster.descriptions) == (("K",), ("mode 1",))
        assert raster.tags().items() >= {("height", "2.0"), ("title", "Leading mode")}
