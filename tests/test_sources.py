"""open_data on files made here, of every format."""

import pickle
import shutil
import warnings

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rioxarray  # noqa: F401
import scipy.sparse
import xarray as xr
import zarr
from helpers import CountingStore, assert_variances, decaying, field, live, svd_pca, to_zarr
from numpy.testing import assert_allclose, assert_array_equal

from streampca import (
    FormatError,
    LayoutError,
    MissingDataError,
    StreamPCAError,
    fit,
    open_data,
    write,
)

DATA = field()
X = decaying(60, 7, offset=3)


def h5ad(path, x):
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": f"{x.format}_matrix", "shape": x.shape})
        for name in ("data", "indices", "indptr"):
            group[name] = getattr(x, name)
        for name, size in zip(("obs", "var"), x.shape):
            file[f"{name}/names"] = [f"{name}{i}" for i in range(size)]
            file[name].attrs["_index"] = "names"


def saved_everywhere(x, folder):
    """Save a matrix in every format, and yield the paths."""
    np.save(folder / "c.npy", x)
    np.save(folder / "f.npy", np.asfortranarray(x.astype(">f8")))
    with (
        h5py.File(folder / "plain.h5", "w") as plain,
        h5py.File(folder / "packed.hdf5", "w") as packed,
    ):
        plain["deep/x"] = x
        packed.create_dataset("x", data=x, chunks=(9, 4), compression="gzip")
    h5ad(folder / "x.h5ad", scipy.sparse.csr_array(x))
    pd.DataFrame(x, columns=list("abcdefg")).assign(name="text").to_parquet(
        folder / "x.parquet", row_group_size=25
    )
    pq.write_table(
        pa.table({"id": ["a"] * len(x), "vector": x.tolist()}), folder / "vectors.parquet"
    )
    for name, form in (
        ("3.nc", "NETCDF3_CLASSIC"),
        ("4.nc", "NETCDF4"),
        ("no-suffix", "NETCDF3_64BIT"),
    ):
        xr.DataArray(x, name="x").to_netcdf(folder / name, format=form)
    xr.DataArray(x, name="x").to_netcdf(folder / "grouped.nc", group="a/b")
    zarr.create_array(folder / "2.zarr", data=x, chunks=(9, 4), zarr_format=2, order="F")
    zarr.create_array(
        folder / "blosc.zarr", data=x, chunks=(9, 4), compressors=zarr.codecs.BloscCodec()
    )
    zarr.create_array(folder / "raw.zarr", data=x, chunks=(9, 4), compressors=None)
    zarr.create_array(folder / "3.zarr", name="a/b", data=x, chunks=(5, 7), shards=(20, 7))
    shutil.make_archive(folder / "root", "zip", folder / "2.zarr")
    shutil.make_archive(folder / "wrapped", "zip", folder, "3.zarr")
    return sorted(folder.iterdir())


@pytest.mark.slow
def test_every_format_gives_the_same_model_on_threads_and_workers(tmp_path, client):
    import dask

    x = X.copy()
    x[:, 2] = x[5] = -9999
    expected = np.where(x == -9999, np.nan, x)
    for path in saved_everywhere(x, tmp_path):
        data = open_data(path, nodata=-9999)
        assert data.chunks is not None, path
        assert_variances(fit(data), svd_pca(live(expected))[0])
        with dask.config.set(scheduler="threads"):
            assert_variances(fit(data, solver="gram"), svd_pca(live(expected))[0])
            assert_array_equal(data[3:31:2, ::-1], expected[3:31:2, ::-1])


def test_truncated_files_are_named(tmp_path):
    for path in (path for path in saved_everywhere(X, tmp_path) if path.is_file()):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
        with pytest.raises(StreamPCAError, match=path.name):
            fit(open_data(path))


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"])
def test_cf_decoding_matches_the_netcdf_library(form, tmp_path):
    raw = np.arange(-6, 6).reshape(6, 2)
    cases = {
        "packed": ("i2", {"scale_factor": -0.5, "add_offset": 3.0, "missing_value": np.int16(2)}),
        "ranged": ("f4", {"valid_range": np.array([-3, 4], "f4")}),
        "raw_range": ("i2", {"scale_factor": 0.5, "valid_min": np.int16(-2)}),
        "two_missing": ("i4", {"missing_value": np.array([1, 3], "i4")}),
        "unsigned": ("i1", {"_Unsigned": "true"}),
        "plain": ("f8", {}),
    }
    with netCDF4.Dataset(tmp_path / "x.nc", "w", format=form) as file:
        file.createDimension("time", 7), file.createDimension("x", 2)
        for name, (dtype, attrs) in cases.items():
            variable = file.createVariable(name, dtype, ("time", "x"))
            variable[: 7 if name == "unsigned" else 6] = np.resize(
                raw, (7 if name == "unsigned" else 6, 2)
            )
            variable.setncatts(attrs)
    with netCDF4.Dataset(tmp_path / "x.nc") as file:
        for name in cases:
            assert_array_equal(
                open_data(tmp_path / "x.nc", variables=name),
                file[name][:].astype(float).filled(np.nan),
                name,
            )


def test_a_range_in_floats_bounds_unpacked_values(tmp_path):
    attrs = {"scale_factor": 0.01, "add_offset": 280.0, "valid_range": [270.0, 290.0]}
    xr.DataArray(np.array([[0, 500], [2000, -900]], "i2"), name="t", attrs=attrs).to_netcdf(
        tmp_path / "t.nc"
    )
    assert_allclose(open_data(tmp_path / "t.nc"), [[280, 285], [np.nan, 271]])


@pytest.mark.parametrize("version", [2, 3])
def test_zeros_stay_zeros_and_declared_fills_do_not(version, tmp_path):
    x = np.array([[0, 1], [-99, 0], [2, 3]], "i2")
    named = (
        {"attributes": {"_ARRAY_DIMENSIONS": ["t", "y"]}}
        if version == 2
        else {"dimension_names": ["t", "y"]}
    )
    zarr.create_array(tmp_path / "a.zarr", name="x", data=x, zarr_format=version, **named)
    assert_array_equal(open_data(tmp_path / "a.zarr", nodata=np.nan if version == 2 else None), x)
    for dtype in ("i2", "f4"):
        masked = xr.DataArray(np.where(x < 0, np.nan, x), name="x")
        masked.to_zarr(
            tmp_path / dtype,
            zarr_format=version,
            consolidated=False,
            encoding={"x": {"dtype": dtype, "_FillValue": -99}},
        )
        assert_array_equal(open_data(tmp_path / dtype), masked)


def test_a_series_is_joined_in_time_order(tmp_path, client):
    data = DATA.convert_calendar("noleap").assign_coords(height=2.0)
    for name, piece in zip("cabd", (data[:5], data[5:6], data[6:30], data[30:])):
        piece.to_netcdf(tmp_path / f"{name}.nc")
    for source in (tmp_path / "*.nc", [tmp_path / f"{name}.nc" for name in "dcba"]):
        series = open_data(source)
        xr.testing.assert_equal(series, data)
        assert_variances(fit(series, sample_dims="time"), svd_pca(live(DATA))[0])


def test_files_of_one_step_and_of_bare_rows_are_joined(tmp_path):
    for i in range(12):
        DATA[i].to_netcdf(tmp_path / f"{11 - i}.nc")
        np.save(tmp_path / f"part{i}.npy", X[5 * i : 5 * i + 5])
    xr.testing.assert_equal(open_data(tmp_path / "*.nc"), DATA[:12])
    assert_array_equal(open_data(tmp_path / "*.npy"), X)


def test_a_folder_of_parquet_is_one_table(tmp_path):
    import dask.dataframe as dd

    frame = pd.DataFrame(X, columns=list("abcdefg")).astype({"a": "Float64"})
    dd.from_pandas(frame, 12).to_parquet(tmp_path / "table")
    assert_array_equal(open_data(tmp_path / "table", variables=["c", "a"]), X[:, [2, 0]])
    assert open_data(tmp_path / "table").feature.values.tolist() == list("abcdefg")


@pytest.mark.slow
def test_more_files_than_may_be_open(tmp_path):
    import resource

    data = field(300)
    for i in range(300):
        data[i : i + 1].to_netcdf(tmp_path / f"{i}.nc")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert_variances(
            fit(open_data(tmp_path / "*.nc"), sample_dims="time"), svd_pca(live(data))[0]
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    "second, text",
    [
        (DATA[23:], "2001-12-01.*more than once, in .*a.nc.*b.nc"),
        (DATA[:24], "more than once"),
        (DATA[24:, :4], "a.nc and .*b.nc differ in the length of 'lat'"),
        (DATA[24:].assign_coords(lon=DATA.lon + 1), "differ in the coordinate 'lon'"),
        (DATA[24:].assign_attrs(units="degC"), "units of 'sst'"),
        (DATA[24:].convert_calendar("noleap"), "calendar"),
        (DATA[24:].rename("slp"), "variables"),
    ],
)
def test_files_that_are_not_one_series_are_refused(second, text, tmp_path):
    DATA[:24].to_netcdf(tmp_path / "a.nc")
    second.to_netcdf(tmp_path / "b.nc")
    with pytest.raises(LayoutError, match=text):
        open_data(tmp_path / "*.nc")


def test_geotiff_scores_keep_the_crs(tmp_path, client):
    cube = (decaying(20 * 30, 4, offset=9) * 100).astype("i2").reshape(20, 30, 4)
    cube[:3, :5] = -1
    raster = xr.DataArray(
        cube, {"y": np.arange(20.0)[::-1], "x": np.arange(30.0)}, ("y", "x", "band")
    )
    raster.transpose("band", ...).rio.write_crs(32616).rio.write_nodata(-1).rio.to_raster(
        tmp_path / "a.tif"
    )
    data = open_data(tmp_path / "a.tif")
    model = fit(data, feature_dims="band")
    assert_variances(model, svd_pca(cube[cube[..., 0] >= 0])[0])
    write(model.transform(data), tmp_path / "scores.zarr")
    for scores in (model.transform(data), open_data(tmp_path / "scores.zarr")):
        assert scores.rio.crs == "EPSG:32616" and int(scores.isnull().sum()) == 15 * 4


def test_csr_keeps_its_names_and_is_read_sparse(tmp_path, monkeypatch):
    x = scipy.sparse.random_array((500, 80), density=0.01, rng=0, format="csr")
    expected = svd_pca(x.toarray())[0]
    h5ad(tmp_path / "a.h5ad", x)
    data = open_data(tmp_path / "a.h5ad")
    dense = scipy.sparse.csr_array.toarray
    shapes = []
    monkeypatch.setattr(
        scipy.sparse.csr_array, "toarray", lambda block: shapes.append(block.shape) or dense(block)
    )
    model = fit(data, n_components=3)
    assert not shapes
    assert_variances(model, expected)
    assert model.components["var"][2] == "var2" and model.transform(data).obs[7] == "obs7"


def test_unusable_inputs_name_their_cause(tmp_path):
    class Bomb:
        def __reduce__(self):
            return (open, (str(tmp_path / "exploded"), "w"))

    np.save(tmp_path / "objects.npy", np.array([Bomb()]), allow_pickle=True)
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Bomb()))
    (tmp_path / "folder/inner").mkdir(parents=True)
    (tmp_path / "notes.xyz").write_text("text")
    xr.Dataset({"u": DATA, "v": DATA}).to_netcdf(tmp_path / "two.nc")
    for name, options, text in [
        ("objects.npy", {}, "never loaded"),
        ("pickle.npy", {}, "never loaded"),
        ("notes.xyz", {}, "not known"),
        ("absent.zarr", {}, "absent.zarr does not exist"),
        ("*.tif", {}, "No file matches"),
        ("folder", {}, "give a pattern"),
        ("two.nc", {}, "two.nc holds several variables: 'u', 'v'"),
        ("two.nc", {"variables": "w"}, "no variable 'w'. It has 'u', 'v'"),
        ("two.nc", {"variables": "u", "absent_chunks": "skip"}, "one of 'auto'"),
    ]:
        with pytest.raises(StreamPCAError, match=text):
            open_data(tmp_path / name, **options)
    assert not (tmp_path / "exploded").exists() and not (tmp_path / "absent.zarr").exists()


def test_absent_chunks_warn_raise_or_are_ignored(tmp_path):
    path = to_zarr(DATA, tmp_path / "data.zarr", time=10)
    (path / "sst/c/2/0/0").unlink()
    text = r"1 of 5 chunks of 'sst'.*time 20:30, lat 0:5"
    with pytest.warns(UserWarning, match=text):
        open_data(path)
    with pytest.raises(MissingDataError, match=text):
        open_data(path, absent_chunks="raise")
    with warnings.catch_warnings(action="error"):
        assert fit(open_data(path, absent_chunks="ignore"), sample_dims="time").n_samples == 38


@pytest.mark.parametrize("keep", [0, 0.6])
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"compressors": None},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": zarr.codecs.GzipCodec()},
        {"chunks": (5, 5, 6), "shards": (10, 5, 6)},
    ],
)
def test_a_corrupt_chunk_is_named(keep, encoding, tmp_path):
    path = tmp_path / "data.zarr"
    DATA.chunk(time=10).to_zarr(path, consolidated=False, encoding={"sst": encoding})
    chunk = path / "sst/c/3/0/0"
    chunk.write_bytes(chunk.read_bytes()[: int(keep * chunk.stat().st_size)])
    for opener in (
        open_data,
        lambda path: xr.open_zarr(path, consolidated=False) * 2,
        lambda path: zarr.open_array(path / "sst"),
    ):
        with pytest.raises(FormatError, match="c/3/0/0 of .*sst is corrupt"):
            fit(opener(path), sample_dims=0)


@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_hides_nothing(version, tmp_path):
    path = tmp_path / "data.zarr"
    DATA[:24].to_zarr(path, zarr_format=version, consolidated=True)
    root = path / ("zarr.json" if version == 3 else ".zmetadata")
    stale = root.read_bytes()
    DATA[24:].to_zarr(path, append_dim="time", consolidated=True)
    root.write_bytes(stale)
    assert xr.open_zarr(path).sizes["time"] == 24
    xr.testing.assert_equal(open_data(path), DATA)


def test_transient_errors_are_retried(tmp_path):
    store = CountingStore(to_zarr(DATA, tmp_path / "data.zarr", time=10), "sst")
    errors = [ConnectionResetError(), TimeoutError()]
    store.failure = lambda n_reads: errors.pop() if errors and n_reads >= 2 else None
    assert_variances(fit(open_data(store), sample_dims="time"), svd_pca(live(DATA))[0])
    assert errors == []


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    import sys

    (tmp_path / "a.tif").touch()
    monkeypatch.setitem(sys.modules, "rioxarray", None)
    with pytest.raises(StreamPCAError, match=r'pip install ".\[geotiff\]"'):
        open_data(tmp_path / "a.tif")


def test_other_urls_go_through_fsspec():
    write(DATA, "memory://bucket/data.zarr")
    xr.testing.assert_equal(open_data("memory://bucket/data.zarr"), DATA)
