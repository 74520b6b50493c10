"""Each format's own marks of absence are honoured, and what is masked or guessed is said."""

import subprocess
import sys
import warnings
import zipfile

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from helpers import decaying, field, to_zarr
from numpy.testing import assert_allclose, assert_array_equal

from streampca import FormatError, MissingDataError, fit, open_data

X = decaying(20, 4, offset=5)


def netcdf(path, values, form="NETCDF4", **attrs):
    with netCDF4.Dataset(path, "w", format=form) as file, warnings.catch_warnings(action="ignore"):
        file.createDimension("time", len(values)), file.createDimension("x", values.shape[1])
        file.createVariable("v", values.dtype, ("time", "x"))[:] = values
        file["v"].setncatts(attrs)
        file.setncattr("mode", "an attribute that SciPy's reader trips on")
    return path


def geotiff(path, values, crs="EPSG:32633", north=5_400_000, mask=None, names=None, **more):
    place = rasterio.Affine(1, 0, 500_000, 0, -1, north)
    with rasterio.open(
        path, "w", "GTiff", *values.shape[::-1], crs, place, values.dtype, **more
    ) as file:
        file.write(values)
        file.descriptions = names or file.descriptions
        if mask is not None:
            file.write_mask(mask)
    return path


@pytest.mark.parametrize("where", ["start", "end"])
def test_chunks_absent_inside_a_shard(where, tmp_path):
    codec = zarr.codecs.ShardingCodec(chunk_shape=(4, 4), index_location=where)
    array = zarr.create_array(
        tmp_path / "a",
        shape=(20, 4),
        chunks=(16, 4),
        dtype="f8",
        serializer=codec,
        compressors=None,
    )
    array[:8], array[12:] = X[:8], X[12:]
    with pytest.raises(MissingDataError, match=r"1 of 5 chunks.*\[dim_0 8:12"):
        open_data(tmp_path / "a", absent_chunks="raise")
    array[8:12] = X[8:12]
    assert_array_equal(open_data(tmp_path / "a", absent_chunks="raise"), X)


def test_damaged_coordinates(tmp_path):
    store = to_zarr(field(), tmp_path / "a")
    (store / "time/c/0").unlink()
    with pytest.raises(MissingDataError, match="chunks of 'time'"):
        open_data(store, absent_chunks="raise")
    (store / "lat/zarr.json").write_bytes(b"")
    with pytest.raises(FormatError, match="lat/zarr.json of .* is damaged"):
        open_data(store)


def test_hdf5_that_was_never_written_or_lies_elsewhere(tmp_path):
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file["x"] = X
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("holes", (20, 4), "i4", chunks=(5, 4))[:15] = 3
        file.create_dataset("filled", (20, 4), "f8", fillvalue=-1)[:15] = X[:15]
        file["external"], layout = (
            h5py.ExternalLink("source.h5", "x"),
            h5py.VirtualLayout((20, 4), "f8"),
        )
        layout[:] = h5py.VirtualSource("source.h5", "x", (20, 4))
        file.create_virtual_dataset("virtual", layout)
    with pytest.warns(UserWarning, match="1 of 4 chunks of 'holes'.*never written"):
        holes = open_data(tmp_path / "a.h5", variables="holes")
    for data in (holes, open_data(tmp_path / "a.h5", variables="filled")):
        assert_array_equal(data.isnull().all("dim_1"), np.arange(20) >= 15)
    for name in ("external", "virtual"):
        assert_array_equal(open_data(tmp_path / "a.h5", variables=name), X)
    (tmp_path / "source.h5").unlink()
    with pytest.raises(MissingDataError, match="source 'x' in source.h5 is gone"):
        open_data(tmp_path / "a.h5", variables="virtual")


@pytest.mark.parametrize(
    ("attrs", "kept"),
    [
        ({"scale_factor": 0.01, "valid_range": [-300.0, 4500.0]}, [0, 1, 1, 0]),
        ({"scale_factor": 0.02, "valid_range": [700.0, 8000.0]}, [0, 0, 1, 1]),
        ({"scale_factor": 0.01, "valid_range": [-5.0, 45.0]}, [1, 1, 1, 0]),
        ({"add_offset": np.int32(1000), "valid_range": np.int32([1000, 5000])}, [0, 1, 1, 0]),
    ],
)
def test_a_range_means_packed_or_unpacked_values_and_is_reported(attrs, kept, tmp_path):
    path = netcdf(tmp_path / "a.nc", np.int16([[-400, 0, 3000, 5000]]), **attrs)
    with pytest.warns(UserWarning, match="'v' in .*outside its valid_range"):
        assert_array_equal(open_data(path).notnull()[0], kept)
    assert open_data(path, valid_range=False).notnull().all()


def test_a_range_that_masks_nothing_or_is_text(tmp_path):
    with warnings.catch_warnings(action="error"):
        open_data(
            netcdf(tmp_path / "a.nc", np.where(X > 6, -9, X), valid_min=0.0, missing_value=-9.0)
        ).load()
    with pytest.raises(FormatError, match="valid range of 'v'.*valid_range=False"):
        open_data(path := netcdf(tmp_path / "b.nc", X, valid_range="0 - 9 K"))
    assert_array_equal(open_data(path, valid_range=False), X)


@pytest.mark.slow
def test_workers_warn_the_user(tmp_path, client):
    with pytest.warns(UserWarning, match="outside its valid_range"):
        fit(open_data(netcdf(tmp_path / "a.nc", X - [9, 0, 0, 0], valid_min=0.0)))
        client.submit(abs, 1).result()


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("repeats", [1, 1000])
def test_a_classic_file_short_of_a_few_bytes(form, repeats, tmp_path):
    path = netcdf(tmp_path / "a.nc", np.tile(X, (repeats, 1)), form)
    assert_array_equal(open_data(path)[:20], X)
    (tmp_path / "b.nc").write_bytes(path.read_bytes()[:-8])
    with pytest.raises(FormatError, match="truncated"):
        open_data(tmp_path / "b.nc")


@pytest.mark.filterwarnings("ignore:Took band 4")
def test_a_geotiffs_mask_and_alpha(tmp_path):
    pixels, valid = (
        np.random.default_rng(0).integers(1, 200, (3, 8, 8), "u1"),
        np.tri(8, dtype=bool),
    )
    rgba = np.concatenate([pixels, np.uint8(255) * valid[None]])
    for path in (
        geotiff(tmp_path / "a.tif", pixels, mask=valid),
        geotiff(tmp_path / "b.tif", rgba, photometric="RGB", alpha="YES"),
    ):
        assert_array_equal(open_data(path), np.where(valid, pixels, np.nan))


def test_scores_lost_to_a_new_gap_are_said():
    data = field()
    model = fit(data, sample_dims="time", n_components=2)
    data[3] = np.nan
    with warnings.catch_warnings(action="error"):
        model.transform(data)
    whole = model.transform(data)
    data[10:, 2, 2] = np.nan
    with pytest.warns(UserWarning, match="lack a feature that the model was fitted on"):
        assert_allclose(model.transform(data), whole.where(np.arange(48)[:, None] < 10))
        with pytest.raises(MissingDataError, match="Every value of the result is NaN"):
            model.transform(data[10:])


def test_a_failure_names_its_true_cause(tmp_path):
    with zipfile.ZipFile(tmp_path / "zip.nc", "w") as archive:
        archive.write(netcdf(tmp_path / "a.nc", X), "a.nc")
    (tmp_path / "old.hdf").write_bytes(b"\x0e\x03\x13\x01" + bytes(999))
    for name, cause in (("zip.nc", "zip archive"), ("old.hdf", "HDF4")):
        with pytest.raises(FormatError, match=cause):
            open_data(tmp_path / name)
    code = "import h5py, sys; f = h5py.File(sys.argv[1], 'a'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "a.nc"], **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(FormatError, match="open for writing"):
            open_data(tmp_path / "a.nc")
        writer.communicate(b"\n")


def test_odd_paths_and_flags_get_a_message(cli, tmp_path):
    np.save("x.npy", X)
    (tmp_path / "loop").symlink_to("loop")
    for model in ("~nosuchuser/m", "loop", "m" * 300):
        assert "Check the" in cli("fit", "x.npy", model, status=2).err
    assert "free there" in cli("demo", "--size", "1e17", status=2).err
    assert "--variance-fraction 0.9" in cli("plan", "x.npy", "--n-components", 0.9, status=2).err
    (tmp_path / "s.partial").mkdir()
    (tmp_path / "s.partial/streampca-unfinished.json").touch()
    cli("fit", "--variables", "data", "x.npy", "m", "--scores", "s")
    assert_allclose(xr.load_dataarray("s", engine="zarr"), fit(X).transform(X), atol=1e-12)
