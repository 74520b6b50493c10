"""Each reader agrees with its format, and each label means what its metadata says."""

import ctypes
import os
import sys
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import rasterio
import scipy.sparse
import xarray as xr
import zarr
from helpers import anomalies, assert_variances, decaying, field, live, svd_pca
from numpy.testing import assert_allclose, assert_array_equal

from streampca import FormatError, LayoutError, accumulate, fit, open_data
from streampca._fetch.ranges import fetch_now
from streampca._matrix.source import unpacked

X = decaying(25, 6, offset=5)
FRAME = pd.DataFrame(X, columns=list("abcdef"))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_hole_leaves_unsigned_and_packed_values_as_they_are():
    stored = np.arange(70, 250, dtype="u1").reshape(30, 6)
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("x", (40, 6), "i1", chunks=(10, 6))
        dataset[:30] = stored.view("i1")
        dataset.attrs.update(_Unsigned="true", scale_factor=0.5, _FillValue=np.int8(-56))
    with pytest.warns(UserWarning, match="never written"):
        values = open_data("a.h5").values
    assert_array_equal(values[:30], np.where(stored == 200, np.nan, stored / 2))
    assert np.isnan(values[30:]).all()


def test_each_band_has_its_own_scale():
    bands = np.random.default_rng(0).integers(0, 9, (3, 8, 8), "i2")
    scales, offsets = np.array([0.001, 0.02, 1]), np.array([-0.1, 200, 0])
    place = rasterio.Affine(30, 0, 0, 0, -30, 0)
    with rasterio.open("a.tif", "w", "GTiff", 8, 8, 3, "EPSG:32633", place, "int16", 0) as file:
        file.write(bands)
        file.scales, file.offsets = scales, offsets
    expected = np.where(bands == 0, np.nan, (bands.T * scales + offsets).T)
    assert_allclose(open_data("a.tif"), expected)
    model = fit(
        open_data("a.tif"), feature_dims="band", select={"band": [2, 3]}, missing="drop_samples"
    )
    assert_variances(model, svd_pca(pd.DataFrame(expected[1:].reshape(2, -1).T).dropna())[0])

    with h5py.File("a.h5", "w") as file:  # Here nothing says which axis they are for.
        file["x"] = bands
        file["x"].attrs["scale_factor"] = scales
    with pytest.raises(FormatError, match="scale_factor holds 3 different numbers"):
        open_data("a.h5")


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_tiff_of_several_pages_is_refused():
    from PIL import Image

    first, *rest = map(Image.fromarray, np.ones((5, 4, 6), "f4"))
    first.save("a.tif", save_all=True, append_images=rest)
    with pytest.raises(FormatError, match="5 pages"):
        open_data("a.tif")


def test_grib_messages_in_one_place_are_refused():
    import eccodes

    with Path("a.grib").open("wb") as file:
        for day, number in np.ndindex(2, 3):
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            keys = {"parameterCategory": 250, "parameterNumber": number} if number else {}
            for key, value in {"dataDate": 20200101 + day, **keys}.items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    with pytest.raises(FormatError, match="2 messages of 'unknown'"):
        open_data("a.grib", variables="unknown")
    assert open_data("a.grib", variables="t").sizes["time"] == 2


@pytest.mark.parametrize("rows", ["{},{},{},\n", "{},{},{}, \r\n", '"r{3}",{0},{1},{2}\n'])
def test_rows_that_are_longer_than_their_header(rows):
    Path("a.csv").write_text("a,b,c\n" + "".join(rows.format(*x[:3], i) for i, x in enumerate(X)))
    data = open_data("a.csv")
    assert list(data["feature"].values) == ["a", "b", "c"]
    assert_array_equal(data, X[:, :3])


@pytest.mark.skipif(sys.platform != "linux", reason="it finds HDF5 through /proc")
def test_edge_chunks_that_hdf5_leaves_unfiltered():
    maps = Path("/proc/self/maps").read_text().splitlines()
    paths = [line.split()[-1] for line in maps if "h5py" in line and "libhdf5-" in line]
    if not paths:
        pytest.skip("h5py does not bring its own HDF5")
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((10, 6)), settings.set_deflate(4)
    assert ctypes.CDLL(paths[0]).H5Pset_chunk_opts(ctypes.c_int64(settings.id), 2) == 0
    with h5py.File("a.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(X.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F64LE, space, settings))[:] = X
    assert_array_equal(open_data("a.h5"), X)


@pytest.mark.parametrize("dtype", [">f8", ">f4", ">f2", ">i2"])
@pytest.mark.slow
def test_the_other_byte_order_in_every_container(dtype):
    x = (20 * X).astype(dtype)
    np.save("a.npy", x)
    labels = {"t": np.arange(25, dtype=">i4"), "f": np.arange(6, dtype=">f4")}
    with h5py.File("a.h5", "w") as file:
        file["x"] = x
        file.create_dataset("deflated", data=x, compression="gzip", shuffle=True)
        for axis, (name, values) in enumerate(labels.items()):
            file[name] = values
            file[name].make_scale()
            file["x"].dims[axis].attach_scale(file[name])
    zarr.create_array("a.zarr", data=x, zarr_format=2)
    anndata.AnnData(scipy.sparse.csr_matrix(x.astype(float))).write_h5ad("a.h5ad")
    with h5py.File("a.h5ad", "a") as file:
        for name, kind in (("X/data", dtype), ("X/indices", ">i4"), ("X/indptr", ">i4")):
            values = file.pop(name)[:]
            file[name] = values.astype(kind)
    opened = [open_data("a.h5", variables=name) for name in ("x", "deflated")]
    opened += [open_data(f"a.{suffix}") for suffix in ("npy", "zarr", "h5ad")]
    records = np.rec.fromarrays(x.T, [(name, dtype) for name in "abcdef"])
    variance, _, scores = svd_pca(x)
    for data in (*opened, x, xr.DataArray(x, labels, ("t", "f")), pd.DataFrame(x), records):
        model = fit(data, n_components=3)
        assert_variances(model, variance, 1e-6)
        reordered = data[:, ::-1] if "f" in getattr(data, "coords", ()) else data
        assert_allclose(abs(model.transform(reordered)), abs(scores[:, :3]), atol=1e-3)
    assert_variances(fit(iter([x[:9], x[9:]])), variance, 1e-6)


def test_links_to_nameless_blobs():
    Path("blobs").mkdir(), Path("snapshot").mkdir()
    for i, part in enumerate((FRAME[:9], FRAME[9:])):
        part.to_parquet(f"blobs/{9 - i}f", index=False)
        Path(f"snapshot/train-{i}.parquet").symlink_to(f"../blobs/{9 - i}f")
    FRAME.to_csv("blobs/c0", index=False, compression="gzip")
    Path("t.csv.gz").symlink_to("blobs/c0")
    for source in ("snapshot", "snapshot/*.parquet", "t.csv.gz"):
        assert_array_equal(open_data(source), X)
    np.save("x.npy", X)
    Path("newest").symlink_to("x.npy")
    assert_array_equal(open_data("newest"), X)
    Path("again.npy").symlink_to("x.npy")
    with pytest.raises(LayoutError, match="given 2 times"):
        open_data("*.npy")


def test_what_a_desktop_leaves_in_a_folder_is_not_data():
    for folder, save in (("npy", np.save), ("parquet", lambda path, _: FRAME.to_parquet(path))):
        Path(folder).mkdir()
        save(f"{folder}/a.{folder}", X)
        for name in (f"._a.{folder}", ".DS_Store", "Thumbs.db", "desktop.ini"):
            Path(folder, name).write_bytes(b"\0\5\x16\7")
        for source in (folder, f"{folder}/*"):
            assert_array_equal(open_data(source), X)


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/0", "metadata/v1.metadata.json"])
def test_a_table_that_keeps_its_dead_files_is_refused(log):
    for path in (Path("t", log), Path("t/data/a")):
        path.parent.mkdir(parents=True)
    Path("t", log).touch()
    for name in "ab":
        FRAME.to_parquet(f"t/data/{name}.parquet")
    for source in ("t", "t/data", "t/data/*.parquet"):
        with pytest.raises(FormatError, match="deleted and replaced rows"):
            open_data(source)
    assert_array_equal(open_data("t/data/a.parquet"), X)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts descriptors through /proc")
def test_many_files_hold_few_descriptors():
    for i in range(200):
        np.save(f"{i}.npy", X + i)
    source = open_data("*.npy").data.dask
    [joined] = (
        x for layer in source.layers.values() for x in layer.values() if hasattr(x, "decode")
    )
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    loaded = joined.decode((slice(0, 5000), slice(0, 6)), fetch_now)
    assert len(os.listdir("/proc/self/fd")) - before <= 64  # noqa: PTH208
    assert_array_equal(unpacked(loaded), np.vstack([X + i for i in range(200)]))


class TestMeansStampedAtTheirEnd:
    EDGES = xr.date_range("2001", periods=49, freq="MS", calendar="noleap", use_cftime=True)
    VALUES = decaying(48, 6) + EDGES[:-1].month[:, None]

    def dataset(self, **attrs):
        time = xr.Variable(
            "time", self.EDGES[1:], {"bounds": "time_bnds"}, {"units": "days since 2001-01-01"}
        )
        bounds = (("time", "end"), np.c_[self.EDGES[:-1], self.EDGES[1:]])
        return xr.Dataset(
            {"t": (("time", "x"), self.VALUES, attrs), "time_bnds": bounds}, {"time": time}
        )

    def test_months_and_ranges_follow_the_bounds(self):
        self.dataset().to_netcdf("all.nc")
        for i in range(0, 48, 12):
            self.dataset().isel(time=slice(i, i + 12)).to_netcdf(f"year{i}.nc")
        months = self.EDGES[:-1].month
        for data in (open_data("all.nc"), open_data("year*.nc"), xr.load_dataset("all.nc")):
            winter = fit(data, select={"time.month": [12, 1, 2]})
            assert_variances(winter, svd_pca(self.VALUES[np.isin(months, [12, 1, 2])])[0])
            assert_variances(fit(data, select={"time": "2002"}), svd_pca(self.VALUES[12:24])[0])
            seasons = fit(data, groupby="time.season")
            assert_variances(seasons, svd_pca(anomalies(self.VALUES, months % 12 // 3))[0])
            scores = seasons.transform(data)
            assert_array_equal(scores["time"], self.EDGES[1:])
            rebuilt = seasons.inverse_transform(scores)
            assert_allclose(
                rebuilt["t"] if "t" in getattr(rebuilt, "data_vars", ()) else rebuilt, self.VALUES
            )
            assert "middle of each period" in str(seasons)

    def test_data_that_has_lost_its_bounds_is_refused(self):
        self.dataset().to_netcdf("a.nc")
        bare, model = xr.load_dataset("a.nc")["t"], fit(open_data("a.nc"), groupby="time.month")
        for use in (model.transform, lambda x: fit(x, groupby="time.season")):
            with pytest.raises(LayoutError, match="bounds 'time_bnds'.*end of each period"):
                use(bare)
        with pytest.raises(LayoutError, match="no bounds show"):
            model.transform(bare.drop_encoding())
        assert_variances(fit(bare), svd_pca(self.VALUES)[0])

    def test_snapshots_keep_their_stamps(self):
        model = fit(self.dataset(cell_methods="time: point"), select={"time": "2002"})
        assert_variances(model, svd_pca(self.VALUES[11:23])[0])


class TestPlaces:
    def mesh(self):
        rng = np.random.default_rng(0)
        places = {
            "latitude": np.arcsin(rng.uniform(-1, 1, 300)),
            "longitude": rng.uniform(-3, 3, 300),
        }
        coords = {
            f"c{name[:3]}": ("cell", x, {"units": "radian", "standard_name": name})
            for name, x in places.items()
        }
        return xr.DataArray(decaying(20, 300), coords, ("time", "cell"))

    def test_a_grid_in_radians_is_selected_in_degrees(self):
        mesh = self.mesh()
        lat, lon = (np.rad2deg(mesh[name].values) for name in ("clat", "clon"))
        model = fit(mesh, select={"clat": slice(-20, 20), "clon": slice(120, 240)})
        kept = (abs(lat) <= 20) & (abs(lon) >= 120)
        assert_variances(model, svd_pca(mesh.values[:, kept])[0])
        assert_allclose(
            model.transform(mesh).var("time", ddof=1), model.explained_variance, atol=1e-12
        )
        oriented = fit(mesh, n_components=9).orient(clat=lat[7], clon=lon[7] % 360)
        assert (oriented.components[:, 7] > 0).all()
        with pytest.raises(LayoutError, match="degrees or in radians"):
            fit(mesh, select={"clat": slice(-0.35, 0.35)})

    def test_a_place_off_the_grid_is_refused(self):
        model = fit(field().assign_coords(lon=np.arange(-20.0, 40, 10)), sample_dims="time")
        assert (model.orient(lat=80, lon=335).components[:, -1, 0] > 0).all()
        for place in ({"lat": 0, "lon": 180}, {"lat": 200, "lon": 0}):
            with pytest.raises(LayoutError, match="off the grid"):
                model.orient(**place)
        along = np.linspace(-60, 60, 120)
        track = xr.DataArray(
            decaying(9, 120), {"lat": ("i", along), "lon": ("i", along)}, ("t", "i")
        )
        with pytest.raises(LayoutError, match="° off the grid"):
            fit(track).orient(lat=-55, lon=55)

    def test_areas_have_a_mean_of_one(self):
        data = field().assign_coords(lat=[-60.0, -30, 0, 30, 60])
        cosine = np.cos(np.deg2rad(data.lat)).broadcast_like(data[0])
        weights = (cosine / cosine.mean()).values[data[0].notnull()]
        areas = (3e12 * cosine).assign_attrs(units="m**2")
        statistics = accumulate(data, sample_dims="time")
        for model in (
            *(fit(data, sample_dims="time", feature_weights=each) for each in ("area", areas)),
            fit(statistics, feature_weights="area"),
            fit(iter([data[:9], data[9:]]), sample_dims="time", feature_weights="area"),
        ):
            assert_variances(model, svd_pca(live(data), weights=weights)[0], 1e-10)
