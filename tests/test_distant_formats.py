"""Every format from a bucket and from the web gives what its own library reads from a disk."""

import base64
import json
import os
import threading
import warnings
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anndata
import eccodes
import h5py
import iris_sample_data
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rasterio
import scipy.sparse
import xarray as xr
import zarr
from helpers import assert_variances, calls_of, decaying, field, live, svd_pca
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from streampca import FormatError, StreamPCAError, fit, open_data, plan
from streampca._fetch.ranges import fetch_now
from streampca._options import InputOptions
from streampca._sources import hdf5_datasets
from streampca._sources.files import File
from streampca._sources.netcdf import read_netcdf

X = decaying(120, 40).astype("f4")
LABELLED = xr.DataArray(X, {"t": np.arange(120.0)}, ("t", "f"), name="x")
FRAME = pd.DataFrame(X.astype(float)).add_prefix("c")
PLACED = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}


def write_hdf5(path, **settings):
    with h5py.File(path, "w", userblock_size=settings.pop("userblock_size", 0)) as file:
        file.create_dataset("g/x", data=X.astype(settings.pop("dtype", "f4")), **settings)


def write_tiff(path, values=None, **settings):
    values = X.T.reshape(40, 10, 12) if values is None else values
    size = dict(zip(("count", "height", "width"), values.shape))
    with rasterio.open(path, "w", dtype=values.dtype, **size, **PLACED | settings) as raster:
        raster.write(values)


def write_grib(path):
    with Path(path).open("wb") as file:
        for day, row in enumerate(X):
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            date = pd.Timestamp("2001") + pd.Timedelta(days=day)
            keys = {"Ni": 8, "Nj": 5, "dataDate": int(f"{date:%Y%m%d}"), "packingType": "grid_ieee"}
            keys |= {
                "latitudeOfLastGridPointInDegrees": 52,
                "longitudeOfLastGridPointInDegrees": 14,
            }
            for key, value in keys.items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, row.astype(float))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)


def write_vectors(path, kind):
    vectors = pa.FixedSizeListArray.from_arrays(X.ravel(), 40).cast(kind)
    pq.write_table(pa.table({"a.b": vectors}), path, row_group_size=50)


def netcdf(form, **encoding):
    settings = {"format": form, "engine": "netcdf4", "unlimited_dims": "t"}
    return partial(LABELLED.to_netcdf, encoding={"x": encoding}, **settings)


WRITERS = {
    "x.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X.astype(">f4"))),
    "x.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(X)),
    "x.csv": lambda path: FRAME.to_csv(path, index=False),
    "x.tsv.gz": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    "x.parquet": lambda path: FRAME.to_parquet(path, row_group_size=50),
    "fixed.parquet": partial(write_vectors, kind=pa.list_(pa.float32(), 40)),
    "lists.parquet": partial(write_vectors, kind=pa.list_(pa.float32())),
    "classic.nc": netcdf("NETCDF3_CLASSIC"),
    "offset.nc": netcdf("NETCDF3_64BIT"),
    "data.nc": netcdf("NETCDF3_64BIT_DATA"),
    "deflated.nc": netcdf("NETCDF4", zlib=True, fletcher32=True, chunksizes=(7, 16)),
    "zstd.nc": netcdf("NETCDF4", compression="zstd", chunksizes=(50, 40)),
    "contiguous.nc": LABELLED.to_netcdf,
    "no_suffix": LABELLED.to_netcdf,
    "a #1 100%.nc": LABELLED.to_netcdf,
    "x.h5": partial(write_hdf5, userblock_size=512),
    "chunked.h5": partial(write_hdf5, chunks=(9, 9), dtype=">f4", userblock_size=512),
    "lzf.h5": partial(write_hdf5, chunks=(30, 40), compression="lzf"),
    "x.h5ad": lambda path: anndata.AnnData(scipy.sparse.csr_matrix(X)).write_h5ad(
        path, compression="gzip"
    ),
    "x.tif": partial(write_tiff, driver="GTiff", interleave="band"),
    "cog.tif": partial(write_tiff, driver="COG"),
    "x.grib": write_grib,
    "x.zarr": lambda path: LABELLED.chunk(t=50).to_zarr(path, zarr_format=2),
}


def address(server, scheme, name):
    if scheme == "s3":
        return {"source": f"s3://b/{name}", "storage_options": server.options}
    quoted = name.replace("%", "%25").replace("#", "%23").replace(" ", "%20")
    return {"source": f"{server.endpoint}/b/{quoted}"}


def as_matrix(data):
    return data.values.reshape(40, 120).T if "band" in data.dims else data.values.reshape(120, 40)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow
def test_every_format_from_a_bucket_and_from_the_web(server, name, client):
    WRITERS[name](server.folder / name)
    local = open_data(server.folder / name)
    for scheme in ("s3", "http"):
        found = open_data(**address(server, scheme, name))
        xr.testing.assert_identical(
            found.compute(scheduler="sync"), local.compute(scheduler="sync")
        )
        assert_allclose(as_matrix(found.compute(scheduler="sync")), X, rtol=1e-6)
    dims = {"feature_dims": "band"} if "band" in found.dims else {"sample_dims": 0}
    assert_variances(fit(found, n_components=5, **dims), svd_pca(X)[0][:5], 1e-5)


@pytest.mark.parametrize(
    "name", ["x.npy", "classic.nc", "deflated.nc", "x.parquet", "cog.tif", "x.grib"]
)
@pytest.mark.slow
def test_a_file_that_changes_or_goes_is_refused(server, name):
    WRITERS[name](path := server.folder / name)
    data = open_data(**address(server, "s3", name))
    os.utime(path, (0, 0))
    with pytest.raises(FormatError, match="has changed since it was opened"):
        data.compute()
    path.unlink()
    with pytest.raises(StreamPCAError, match="was there when it was opened"):
        data.compute()


@pytest.mark.parametrize("name", ["x.npy", "classic.nc", "deflated.nc", "x.parquet", "x.tif"])
def test_a_truncated_file_is_refused(server, name):
    WRITERS[name](path := server.folder / name)
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(FormatError, match=rf"{name}.*truncated"):
        open_data(**address(server, "s3", name)).compute()


def test_a_server_that_sends_no_ranges(tmp_path):
    for name in ("x.npy", "deflated.nc", "x.zarr"):
        WRITERS[name](tmp_path / name)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        try:
            for name in ("x.npy", "deflated.nc", "x.zarr"):
                assert_array_equal(open_data(f"http://127.0.0.1:{web.server_port}/{name}"), X)
        finally:
            web.shutdown()


def test_a_web_address_may_be_signed_or_hold_a_password(server):
    WRITERS["x.npy"](server.folder / "x.npy")
    url = server.endpoint.replace("//", "//me:p%40ssword@") + "/b/x.npy?signature=s3cr3t"
    data = open_data(url, storage_options={"headers": {"x-own": "1"}})
    assert "s3cr3t" not in str(fit(data).to_dataset().attrs) + str(data.encoding)
    for request in server.log:
        assert (request.verb, request.query) == ("GET", {"signature": "s3cr3t"})
        assert base64.b64decode(request.headers["authorization"][6:]) == b"me:p@ssword"
        assert request.headers["x-own"] == "1"


class TestOnlyWhatIsNeeded:
    def test_a_series_takes_one_request_to_open_each_file_and_one_to_read_it(self, server):
        sst = field(40, shape=(150, 200), dtype="f4")
        for i in range(40):
            sst[i : i + 1].to_netcdf(server.folder / f"{i}.nc", encoding={"sst": {"zlib": True}})
        server.latency = 0.02
        data = open_data(**address(server, "s3", "*.nc"))
        assert len(server.log) <= 45 and server.most_in_flight > 8
        model = fit(data, sample_dims="time", n_components=3)
        assert_variances(model, svd_pca(live(sst))[0][:3], 1e-5)
        stored = sum(path.stat().st_size for path in server.folder.iterdir())
        assert len(server.log) <= 85 and server.sent.total() < 1.1 * stored

    def test_a_long_index_of_chunks_comes_a_level_at_a_time(self, server, monkeypatch):
        x = decaying(5000, 200)
        with h5py.File(server.folder / "x.h5", "w") as file:
            file.create_dataset("x", data=x, chunks=(1, 200))
        rounds = calls_of(monkeypatch, hdf5_datasets, "_children_of_nodes")
        data = open_data(**address(server, "s3", "x.h5"))
        assert len(rounds) <= 6 and server.sent.total() < x.nbytes / 5
        assert_array_equal(data, x)

    @pytest.mark.parametrize("name", ["x.npy", "x.nc", "x.tif"])
    def test_a_box_of_a_large_file(self, server, name):
        x = np.random.default_rng(0).random((3, 1024, 1024), "f4")
        if name == "x.npy":
            np.save(server.folder / name, x)
        elif name == "x.nc":
            chunks = {"x": {"chunksizes": (1, 128, 128)}}
            xr.DataArray(x, name="x").to_netcdf(server.folder / name, encoding=chunks)
        else:
            write_tiff(server.folder / name, x, driver="COG", blocksize=128, overviews="NONE")
        data = open_data(**address(server, "s3", name))[:, 128:192, 256:384]
        n_opening = len(server.log)
        model = fit(data, feature_dims=0)
        assert_variances(model, svd_pca(x[:, 128:192, 256:384].reshape(3, -1).T)[0], 1e-5)
        assert server.sent.total() < x.nbytes / 10 and len(server.log) - n_opening <= 4

    def test_only_the_chosen_column_of_a_table(self, server):
        x, text = decaying(20_000, 32).astype("f4"), [os.urandom(200).hex() for _ in range(20_000)]
        vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), 32)
        table = pa.table({"text": text, "v": vectors})
        pq.write_table(
            table, server.folder / "x.parquet", row_group_size=2000, use_dictionary=False
        )
        data = open_data(**address(server, "s3", "x.parquet"), variables="v")
        assert_variances(fit(data), svd_pca(x)[0], 1e-5)
        assert server.sent.total() < 1.15 * x.nbytes

    def test_a_list_of_files_shares_one_listing(self, server, monkeypatch):
        monkeypatch.setattr("streampca._locations.places._WORTH_LISTING", 10)
        for i in range(12):
            np.save(server.folder / f"{i}.npy", X[10 * i : 10 * i + 10])
        urls = [f"s3://b/{i}.npy" for i in range(12)]
        for server.may_list in (True, False):
            server.tally()
            assert_array_equal(open_data(urls, storage_options=server.options), X)
            assert sum(x.verb == "HEAD" for x in server.log) == (0 if server.may_list else 12)


def test_a_folder_of_parquet_is_one_table_unless_it_keeps_a_log(server):
    FRAME.assign(year=np.repeat([1, 2], 60)).to_parquet(server.folder / "t", partition_cols="year")
    (server.folder / "t/_SUCCESS").touch()
    found = open_data(**address(server, "s3", "t"))
    assert_array_equal(found, X)
    assert_array_equal(found.year, np.repeat([1, 2], 60))
    (server.folder / "t/_delta_log").mkdir()
    (server.folder / "t/_delta_log/0.json").touch()
    for name in ("t", "t/**/*.parquet"):
        with pytest.raises(FormatError, match="a Delta table"):
            open_data(**address(server, "s3", name))


def test_the_files_beside_a_geotiff_count(server):
    write_tiff(
        path := server.folder / "x.tif", np.arange(24, dtype="f4").reshape(2, 3, 4), driver="GTiff"
    )
    bands = (
        f'<PAMRasterBand band="{i}"><NoDataValue>5</NoDataValue></PAMRasterBand>' for i in (1, 2)
    )
    Path(f"{path}.aux.xml").write_text(f"<PAMDataset>{''.join(bands)}</PAMDataset>")
    found = open_data(**address(server, "s3", "x.tif"))
    assert np.isnan(found[0, 1, 1]) and int(found.isnull().sum()) == 1


class TestAgainstTheLibraries:
    SAMPLES = sorted(Path(iris_sample_data.path).rglob("*.nc"))

    @staticmethod
    def assert_as_netcdf_reads(path):
        arrays = read_netcdf(File(str(path)), InputOptions()).arrays
        with xr.open_dataset(path, engine="netcdf4", decode_cf=False) as expected:
            assert set(arrays) == set(expected.variables)
            for name, (dims, attrs, source, *_) in arrays.items():
                source.check(name, "auto")
                values = source.decode(tuple(slice(0, n) for n in source.shape), fetch_now)
                assert dims == expected[name].dims
                assert_array_equal(values, expected.variables[name].values)
                wanted = expected.variables[name].attrs
                assert {k: repr(x) for k, x in attrs.items()} == {
                    k: repr(x) for k, x in wanted.items()
                }

    @pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
    def test_real_netcdf(self, path):
        self.assert_as_netcdf_reads(path)

    @pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
    @pytest.mark.parametrize("n_on_records", [1, 3])
    def test_odd_netcdf(self, form, n_on_records, tmp_path):
        with netCDF4.Dataset(tmp_path / "x.nc", "w", format=form) as file:
            for name, size in (("t", None), ("f", 3), ("bare", 2), ("letters", 5)):
                file.createDimension(name, size)
            for i, kind in enumerate(["i1", "i2", "f8"][:n_on_records]):
                file.createVariable(f"v{i}", kind, ("t", "f"))[: 5 - i] = np.arange(3) + i
            file.createVariable("bare", "f4", ("f",))[:] = 1  # It is not on the dim of its name.
            file.createVariable("f", "S1", ("f", "letters"))[:] = b"a"
            scalar = file.createVariable("scalar", "i4", ())
            scalar[...] = 7
            scalar.setncatts({"none": "", "pair": np.array([1, 2], "i2"), "text": "°C", "one": 1.5})
            if form == "NETCDF4":
                file.createVariable("words", str, ("f",))[:] = np.array(["a", "", "é"], object)
                scalar.setncattr_string("several", ["a", "b"])
        self.assert_as_netcdf_reads(tmp_path / "x.nc")

    def test_plain_hdf5_named_as_netcdf(self, tmp_path):
        with h5py.File(tmp_path / "x.nc", "w") as file:
            file["b"], file["a"], file["c"] = X, X[:40], X[0]
        self.assert_as_netcdf_reads(tmp_path / "x.nc")
        assert open_data(tmp_path / "x.nc", variables="b").dims == ("phony_dim_2", "phony_dim_0")

    @given(
        libver=st.sampled_from(["earliest", "latest"]),
        unlimited=st.tuples(*[st.booleans()] * 3),
        chunks=st.tuples(*[st.integers(1, 5)] * 3),
        filters=st.fixed_dictionaries(
            {
                "shuffle": st.booleans(),
                "fletcher32": st.booleans(),
                "compression": st.sampled_from([None, "gzip"]),
            }
        ),
    )
    def test_every_index_of_hdf5_chunks(self, libver, unlimited, chunks, filters, tmp_path_factory):
        x, path = np.arange(210, dtype="i2").reshape(5, 6, 7), tmp_path_factory.mktemp("h") / "x.h5"
        longest = [None if is_open else size for is_open, size in zip(unlimited, x.shape)]
        with h5py.File(path, "w", libver=libver) as file:
            file.create_dataset("x", data=x, chunks=chunks, maxshape=longest, **filters)
        assert_array_equal(open_data(path), x)

    @pytest.mark.parametrize("libver", ["earliest", "latest"])
    @pytest.mark.parametrize(
        "longest", [(None, 6, 7), (5, None, 7), (5, 6, None), (9, 9, 9), (5, None, None)]
    )
    def test_an_unlimited_dim_in_any_place(self, libver, longest, tmp_path):
        x = np.arange(1, 211, dtype="f4").reshape(5, 6, 7)
        with h5py.File(tmp_path / "x.h5", "w", libver=libver) as file:
            file.create_dataset("x", data=x, chunks=(2, 2, 2), maxshape=longest)
            file.create_dataset("y", x.shape, "f4", chunks=(2, 2, 2), maxshape=longest)[:2] = x[:2]
        assert_array_equal(open_data(tmp_path / "x.h5", variables="x"), x)
        x[2:] = np.nan
        with pytest.warns(UserWarning, match="never written"):
            assert_array_equal(open_data(tmp_path / "x.h5", variables="y"), x)

    @pytest.mark.filterwarnings("ignore:Numcodecs codecs")
    @pytest.mark.parametrize("shards", [None, (60, 40)])
    @pytest.mark.parametrize(
        "codec", ["Zlib", "GZip", "BZ2", "LZ4", "LZMA", "Shuffle", "Fletcher32", "CRC32C"]
    )
    def test_zarr_s_codecs(self, codec, shards, tmp_path):
        chain = [getattr(zarr.codecs.numcodecs, codec)(), zarr.codecs.Crc32cCodec()]
        zarr.create_array(tmp_path / "x", data=X, chunks=(20, 20), shards=shards, compressors=chain)
        assert_array_equal(open_data(tmp_path / "x")[5:, 3:], X[5:, 3:])

    def test_xarray_may_index_in_any_way(self, tmp_path):
        LABELLED.chunk(t=50).to_zarr(tmp_path / "x", consolidated=False)
        lazy = xr.open_zarr(tmp_path / "x", consolidated=False, chunks=None).x
        points = {dim: xr.DataArray([[3, 30], [9, 3], [1, 2]], dims=("a", "b")) for dim in "tf"}
        for key in ({"t": slice(None, None, -3)}, {"t": [99, 0, 5], "f": [1, 7]}, points):
            assert_variances(fit(lazy.isel(key)), svd_pca(LABELLED.isel(key).values)[0], 1e-5)


class TestVirtualStores:
    @pytest.fixture
    def virtual(self, server):
        """Two netCDF files in a bucket, as one array of VirtualiZarr's."""
        from obspec_utils.registry import ObjectStoreRegistry
        from virtualizarr import open_virtual_dataset
        from virtualizarr.parsers import HDFParser

        from streampca._locations.locate import locate

        store = locate("s3://b", server.options).zarr_store(read_only=True).store
        self.registry, parts = ObjectStoreRegistry({"s3://b": store}), []
        for i in range(2):
            encoding = {"x": {"zlib": True, "chunksizes": (2, 40)}}
            LABELLED[60 * i : 60 * i + 60].to_netcdf(server.folder / f"{i}.nc", encoding=encoding)
            with warnings.catch_warnings(action="ignore"):
                parts.append(open_virtual_dataset(f"s3://b/{i}.nc", self.registry, HDFParser()))
        return xr.concat(parts, "t")

    def assert_read_once_and_ahead(self, server, data, expected=X):
        server.latency = 0.02
        server.tally()
        model = fit(data, n_components=3, solver="randomized")
        assert_variances(model, svd_pca(expected)[0][:3], 1e-5)
        assert len(server.log) <= len(expected) // 2 + 2 and server.most_in_flight >= 12

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.parametrize("name", ["refs.json", "refs.parquet"])
    def test_kerchunk(self, server, virtual, name):
        virtual.vz.to_kerchunk(server.folder / name, format=name[5:])
        for source in (server.folder / name, f"s3://b/{name}"):
            data = open_data(source, storage_options=server.options)
            assert_array_equal(data.t, LABELLED.t)
            assert plan(data).requests == 60
            self.assert_read_once_and_ahead(server, data)
        os.utime(server.folder / "1.nc", (0, 0))
        with pytest.raises(FormatError, match="has changed"):
            fit(data)
        (server.folder / "1.nc").unlink()
        with pytest.raises(StreamPCAError, match="refers to s3://b/1.nc, which is not there"):
            open_data(source, storage_options=server.options)

    def test_references_from_afar_get_no_local_file_and_no_credentials(self, server, tmp_path):
        (server.folder / "raw").write_bytes(X.tobytes())
        array = {
            "zarr_format": 2,
            "shape": X.shape,
            "chunks": X.shape,
            "dtype": "<f4",
            "order": "C",
        }
        array |= {"compressor": None, "filters": None, "fill_value": None}

        def opened(target):
            refs = {"x/.zarray": json.dumps(array), "x/0.0": ["{{u}}/raw"]}
            document = {"version": 1, "templates": {"u": target}, "refs": refs}
            (server.folder / "refs.json").write_text(json.dumps(document))
            return open_data("s3://b/refs.json", storage_options=server.options)

        assert_array_equal(opened(f"{server.endpoint}/b"), X)
        assert not any("authorization" in x.headers for x in server.log if x.key == "raw")
        with pytest.raises(FormatError, match="local files, if they are local themselves"):
            opened(str(server.folder))

    @pytest.mark.filterwarnings("ignore")
    def test_a_store_of_virtualizarr_s(self, server, virtual):
        from virtualizarr.parsers import HDFParser

        store = HDFParser()("s3://b/0.nc", self.registry)
        self.assert_read_once_and_ahead(server, open_data(store), X[:60])
        opened = xr.open_zarr(store, zarr_format=3, consolidated=False)
        self.assert_read_once_and_ahead(server, opened.x, X[:60])

    @pytest.mark.filterwarnings("ignore")
    def test_icechunk(self, server):
        import icechunk

        keys = {"access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
        where = {"endpoint_url": server.endpoint, "allow_http": True, "force_path_style": True}
        storage = icechunk.s3_storage(bucket="b", prefix="ice", **keys, **where)
        config = icechunk.RepositoryConfig(inline_chunk_threshold_bytes=0)
        session = icechunk.Repository.create(storage, config).writable_session("main")
        LABELLED.to_zarr(session.store, consolidated=False, encoding={"x": {"chunks": (2, 40)}})
        session.commit("data")
        store = icechunk.Repository.open(storage).readonly_session("main").store
        self.assert_read_once_and_ahead(server, open_data(store))
        with pytest.raises(FormatError, match="an Icechunk repository"):
            open_data("s3://b/ice", storage_options=server.options)
