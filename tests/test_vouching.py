"""No read that cannot be vouched for becomes a number, whichever library opened the store."""

import shutil
import time
import warnings
from pathlib import Path

import anndata
import dask
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import CountingStore, assert_variances, decaying, svd_pca
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from zarr.storage import LocalStore, MemoryStore, WrapperStore

from streampca import FormatError, MissingDataError, fit, load, mca, open_data, write
from streampca._matrix import reading

X = decaying(60, 6, offset=288)
VARIANCES = svd_pca(X)[0]
LAYOUTS = {
    "plain": {},
    "gzip": {"compressors": zarr.codecs.GzipCodec()},
    "sharded": {"shards": (20, 6)},
}
OPENERS = {
    "open_data": lambda: open_data("a.zarr"),
    "open_zarr": lambda: xr.open_zarr("a.zarr", consolidated=False).x,
    "unchunked": lambda: xr.open_zarr("a.zarr", consolidated=False, chunks=None).x,
    "inlined": lambda: da.from_zarr("a.zarr/x", inline_array=True),
    "reordered": lambda: xr.open_zarr("a.zarr", consolidated=False, chunks=None).x[:, [1, 0, 2]],
    "arithmetic": lambda: da.from_zarr("a.zarr/x")[::-1] - 273.15,
    "zarr": lambda: zarr.open_array("a.zarr/x", mode="r"),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(values=X, fill=0.0, **layout):
    settings = {"chunks": (10, 6), "fill_value": fill, "dimension_names": ["t", "f"]}
    return zarr.create_array("a.zarr", name="x", data=values, **settings, **layout)


class Flaky(WrapperStore):
    """Answers one request for a chunk with "no such key"."""

    lost = ("x/c/3/0",)

    async def get(self, key, prototype, byte_range=None):
        if key in self.lost:
            self.lost = ()
            return None
        return await super().get(key, prototype, byte_range)


class TestAbsentChunks:
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_every_opener_is_refused(self, layout):
        store(**LAYOUTS[layout])
        model = fit(X)
        Path("a.zarr/x/c/1/0").unlink()
        for name, opener in OPENERS.items():
            with pytest.raises(MissingDataError, match=r'absent.*absent_chunks="ignore"'):
                fit(opener())
            if name != "reordered":
                with pytest.raises(MissingDataError, match="absent"):
                    model.transform(opener()).compute()

    def test_the_refusal_comes_before_any_read(self):
        store()
        Path("a.zarr/x/c/5/0").unlink()
        counted = CountingStore("a.zarr")
        with pytest.raises(MissingDataError, match=r"1 of 6 chunks.*dim_0 50:60"):
            fit(xr.open_zarr(counted, consolidated=False).x)
        assert counted.reads == []

    def test_a_shard_that_lacks_a_chunk(self):
        store(np.where(np.arange(60)[:, None] // 10 == 3, 0, X), shards=(20, 6))
        for opener in OPENERS.values():
            with pytest.raises(MissingDataError, match="absent"):
                fit(opener())

    def test_chunks_beside_a_selection_do_no_harm(self):
        store()
        Path("a.zarr/x/c/5/0").unlink()
        assert_variances(fit(OPENERS["open_zarr"]()[:50]), svd_pca(X[:50])[0])

    @pytest.mark.parametrize("fill", [np.nan, -999.0])
    def test_a_fill_that_means_missing_needs_no_option(self, fill):
        store(fill=fill, attributes={} if np.isnan(fill) else {"missing_value": fill})
        Path("a.zarr/x/c/5/0").unlink()
        with pytest.warns(UserWarning, match="1 of 6 chunks.*taken as missing"):
            model = fit(open_data("a.zarr") - 273.15)
        assert "taken as missing" in str(model)
        for each in (model, *(fit(OPENERS[x]()) for x in ("open_zarr", "zarr", "inlined"))):
            assert_variances(each, svd_pca(X[:50])[0])
        with pytest.raises(MissingDataError, match="1 of 6 chunks"):
            open_data("a.zarr", absent_chunks="raise")

    @given(st.lists(st.booleans(), min_size=6, max_size=6).filter(lambda x: 0 < sum(x) < 6))
    def test_a_store_that_leaves_out_zeros_is_taken_when_told(self, is_dry):
        rain, memory = X * ~np.repeat(is_dry, 10)[:, None], MemoryStore()
        zarr.create_array(memory, data=rain, chunks=(10, 6))
        with pytest.raises(MissingDataError, match=f"{sum(is_dry)} of 6 chunks"):
            open_data(memory)
        assert_array_equal(open_data(memory, absent_chunks="ignore"), rain)
        with pytest.warns(UserWarning, match="They read as 0"):
            assert_array_equal(open_data(memory, absent_chunks="warn"), rain)
        with pytest.warns(UserWarning, match="taken as missing"):
            assert_array_equal(open_data(memory, nodata=0), np.where(rain == 0, np.nan, rain))

    def test_a_first_label_of_zero_is_no_loss(self):
        data = xr.DataArray(X[:5], {"t": np.arange(5)}, ("t", "f"), "x")
        data.to_zarr("a.zarr", encoding={"t": {"chunks": (1,)}}, consolidated=False)
        assert not Path("a.zarr/t/c/0").exists()
        assert_array_equal(open_data("a.zarr")["t"], np.arange(5))
        Path("a.zarr/t/c/3").unlink()
        with pytest.raises(MissingDataError, match="2 of 5 chunks of 't'"):
            open_data("a.zarr")

    @pytest.mark.parametrize("consolidated", [True, False])
    def test_zeros_under_a_fill_of_zero_in_format_2_are_asked_about(self, consolidated):
        rain = np.where(np.arange(60)[:, None] % 3, X, 0)
        for name, values in (("wet", X), ("rain", rain)):
            xr.DataArray(values, name="x").to_zarr(
                name, zarr_format=2, consolidated=consolidated, encoding={"x": {"_FillValue": 0}}
            )
        assert_variances(fit(open_data("wet")), VARIANCES)
        for data in (open_data("rain"), xr.open_zarr("rain", consolidated=False).x):
            with pytest.raises(MissingDataError, match="nodata=0 if.*nodata=nan if"):
                fit(data)
        assert_variances(fit(open_data("rain", nodata=np.nan)), svd_pca(rain)[0])
        assert_variances(fit(open_data("rain", nodata=0)), svd_pca(rain[rain[:, 0] > 0])[0])
        assert_variances(fit(zarr.open_array("rain/x")), svd_pca(rain)[0])


class TestAKeyThatWasListed:
    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("policy", ["auto", "ignore"])
    def test_is_never_filled(self, layout, policy):
        store(fill=np.nan, **LAYOUTS[layout])
        data = open_data("a.zarr", absent_chunks=policy)
        Path("a.zarr/x/c/1/0").unlink()
        for use in (fit, np.asarray, lambda x: x[::7, 2].values):
            with pytest.raises(MissingDataError, match="c/1/0 .* was there when it was opened"):
                use(data)

    @pytest.mark.parametrize("opener", [open_data, lambda x: xr.open_zarr(x, consolidated=False).x])
    def test_even_if_one_request_fails(self, opener):
        store(fill=np.nan)
        with pytest.raises(MissingDataError, match="was there when it was opened"):
            fit(opener(Flaky(LocalStore("a.zarr", read_only=True))))

    def test_on_workers_too(self, client):
        store(fill=np.nan)
        data = open_data("a.zarr")
        assert_variances(fit(data), VARIANCES)
        Path("a.zarr/x/c/1/0").unlink()
        with pytest.raises(MissingDataError, match="was there when it was opened"):
            fit(data)


def save_everywhere(values):
    time.sleep(0.02)  # Some file systems tell the time only that finely.
    shutil.rmtree("a.zarr", ignore_errors=True)
    store(values)
    np.save("a.npy", values)
    xr.DataArray(values, name="x").to_netcdf("new.nc", format="NETCDF3_CLASSIC")
    Path("new.nc").replace("a.nc")


CHANGING = {
    **{name: OPENERS[name] for name in ("open_data", "open_zarr", "arithmetic", "inlined")},
    "npy": lambda: open_data("a.npy"),
    "netCDF": lambda: open_data("a.nc"),
    "netCDF by xarray": lambda: xr.open_dataset("a.nc", chunks={}).x,
}


class TestAnInputThatChanges:
    @pytest.mark.parametrize("name", CHANGING)
    @pytest.mark.parametrize("job", [lambda x: fit(x, solver="gram"), lambda x: mca(x, X)])
    def test_during_a_job(self, name, job, monkeypatch):
        read, changes = reading.Reading.__call__, [lambda: save_everywhere(2 * X)]

        def read_then_change(*arguments):
            result = read(*arguments)
            while changes:
                changes.pop()()
            return result

        save_everywhere(X)
        data = xr.DataArray(CHANGING[name]().data if "x" in name else CHANGING[name]())
        data = data.rename(dict(zip(data.dims, ("sample", "feature"))))
        monkeypatch.setattr(reading.Reading, "__call__", read_then_change)
        with dask.config.set(scheduler="sync"), pytest.raises(FormatError, match="has changed"):
            job(data)

    @pytest.mark.parametrize("name", ["open_data", "npy", "netCDF"])
    def test_after_it_was_opened(self, name):
        save_everywhere(X)
        data = CHANGING[name]()
        scores = fit(data).transform(data)
        save_everywhere(2 * X)
        with pytest.raises(FormatError, match="has changed"):
            write(scores, "scores.zarr")
        assert not Path("scores.zarr").exists()
        assert_variances(fit(CHANGING[name]()), 4 * VARIANCES)

    @pytest.mark.parametrize("opener", [open_data, da.from_zarr])
    def test_before_a_lazy_model_is_saved(self, opener):
        wide = np.random.default_rng(0).standard_normal((12, 60_000), "f4")
        array = zarr.create_array("w.zarr", data=wide, chunks=(12, 3000), compressors=None)
        model = fit(opener("w.zarr"), n_components=10, memory_limit="20MB")
        assert model.components.chunks
        model.save("before.zarr")
        array[0] = 1
        with pytest.raises(FormatError, match="has changed"):
            model.save("after.zarr")
        assert not Path("after.zarr").exists()
        assert_variances(load("before.zarr"), svd_pca(wide)[0], 1e-6)

    def test_whole_chunks_may_be_appended(self):
        array, data = store(), open_data("a.zarr")
        array.append(X)
        assert_variances(fit(data), VARIANCES)

    def test_our_own_scores_do_not_change_an_h5ad(self):
        anndata.AnnData(X).write_h5ad("c.h5ad")
        data = open_data("c.h5ad")
        scores = fit(data).transform(data)
        write(scores, "c.h5ad")
        assert_allclose(anndata.read_h5ad("c.h5ad").obsm["X_pca"], scores)
        assert_variances(fit(data), VARIANCES)


class TestValuesThatWereNeverWritten:
    def test_netcdf_with_no_fill(self):
        with netCDF4.Dataset("a.nc", "w") as file:
            file.createDimension("t", 70), file.createDimension("f", 6)
            file.createVariable("x", "f8", ("t", "f"), fill_value=False, chunksizes=(10, 6))[
                :60
            ] = X
        for policy in ("auto", "ignore"):  # There is no fill to be meant.
            with pytest.warns(UserWarning, match="1 of 7 chunks.*never written"):
                assert_variances(fit(open_data("a.nc", absent_chunks=policy)), VARIANCES)
        for engine in ("netcdf4", "h5netcdf"):
            refused = pytest.raises(MissingDataError, match="never written.*open_data")
            with xr.open_dataset("a.nc", engine=engine) as data, refused:
                fit(data.x)
        with netCDF4.Dataset("a.nc") as file:
            for data in (file["x"], da.from_array(file["x"], 10, lock=True)):
                with pytest.raises(MissingDataError, match="never written"):
                    fit(data)

    def test_hdf5_through_h5py(self):
        with h5py.File("a.h5", "w") as file:
            for name, fill in (("zero", 0), ("marked", -9)):
                file.create_dataset(name, (70, 6), "f8", chunks=(10, 6), fillvalue=fill)[:60] = X
            for data in (file["zero"], da.from_array(file["zero"]) + 1):
                with pytest.raises(MissingDataError, match="never written"):
                    fit(data)
            assert_variances(fit(file["marked"]), VARIANCES)

    def test_a_policy_that_changes_values_changes_the_name(self):
        with h5py.File("a.h5", "w") as file:
            file.create_dataset("x", (70, 6), "f8", chunks=(10, 6))[:60] = X
        with warnings.catch_warnings(action="ignore"):
            both = dask.compute(open_data("a.h5"), open_data("a.h5", absent_chunks="ignore"))
        assert np.isnan(both[0][60:]).all() and (both[1][60:] == 0).all()

    @pytest.mark.parametrize(
        ("rows", "written", "cause"),
        [
            ([slice(0, 30)], 30, "180 of its values are mapped to no source"),
            ([slice(0, 30), slice(10, 40)], 30, "120 of its values are mapped to no source"),
            ([slice(0, 30), slice(30, 60)], 20, "is incomplete"),
        ],
    )
    def test_a_virtual_dataset(self, rows, written, cause):
        with h5py.File("part.h5", "w") as file:
            file.create_dataset("x", (30, 6), "f8", chunks=(10, 6))[:written] = X[:written]
        layout = h5py.VirtualLayout((60, 6), "f8")
        for each in rows:
            layout[each] = h5py.VirtualSource("part.h5", "x", (30, 6))
        with h5py.File("a.h5", "w") as file:
            file.create_virtual_dataset("x", layout)
        with pytest.raises(MissingDataError, match=cause):
            open_data("a.h5")
        with h5py.File("a.h5") as file, pytest.raises(MissingDataError, match=cause):
            fit(file["x"])

    def test_external_storage_that_is_cut_short(self):
        with h5py.File("a.h5", "w") as file:
            file.create_dataset("x", data=X, external=[("raw.bin", 0, X.nbytes)])
        assert_array_equal(open_data("a.h5"), X)
        Path("raw.bin").write_bytes(X[:50].tobytes())
        with pytest.raises(MissingDataError, match="raw.bin is gone or cut short"):
            open_data("a.h5")

    def test_a_classic_file_cut_short_and_opened_by_xarray(self):
        xr.DataArray(X, name="x").to_netcdf("a.nc", format="NETCDF3_CLASSIC")
        Path("a.nc").write_bytes(Path("a.nc").read_bytes()[:-96])
        with xr.open_dataset("a.nc") as data, pytest.raises(FormatError, match="truncated"):
            fit(data.x)


class TestFillsThatAnotherLibraryPassesOn:
    @pytest.mark.parametrize(
        ("dtype", "stored", "attrs"),
        [
            ("i2", -32767, {"scale_factor": 0.01}),
            ("i2", 31000, {"scale_factor": -0.01, "valid_range": np.int16([0, 30000])}),
            ("f8", 1e20, {"missing_value": 1e20}),
            ("f8", -5, {"valid_min": 0.0}),
        ],
    )
    def test_in_netcdf(self, dtype, stored, attrs):
        values = np.vstack([np.round(100 * X), np.full((1, 6), stored)]).astype(dtype)
        with netCDF4.Dataset("a.nc", "w") as file:
            file.createDimension("t", 61), file.createDimension("f", 6)
            file.createVariable("x", dtype, ("t", "f"))[:] = values
            file["x"].setncatts(attrs)
        expected = svd_pca(values[:60] * attrs.get("scale_factor", 1))[0]
        with warnings.catch_warnings(action="ignore"), netCDF4.Dataset("a.nc") as file:
            opened = [file["x"], list(file["x"][:]), xr.load_dataarray("a.nc")]
            opened += [xr.load_dataset("a.nc").chunk(t=20)]
            if "scale_factor" not in attrs:
                opened.append(xr.load_dataarray("a.nc", mask_and_scale=False))
            for data in opened:
                assert_variances(fit(data), expected, 1e-9)

    def test_in_bare_zarr_and_hdf5(self):
        values = np.vstack([X, np.full((1, 6), -9999)])
        array = store(values, attributes={"_FillValue": -9999})
        with h5py.File("a.h5", "w") as file:
            file["x"] = values
            file["x"].attrs["_FillValue"] = -9999
            for data in (array, da.from_zarr(array)[::-1], file["x"]):
                assert_variances(model := fit(data), VARIANCES)
            assert np.isnan(model.transform(array)[-1]).all()

    def test_a_range_is_stale_after_arithmetic(self):
        xr.DataArray(X, name="x", attrs={"valid_min": 200.0}).to_netcdf("a.nc")
        with xr.set_options(keep_attrs=True):
            assert_variances(fit(xr.load_dataarray("a.nc") - 273.15), VARIANCES, 1e-10)


def test_a_lock_given_to_dask_is_kept():
    class Lock:
        taken = 0

        def acquire(self):
            Lock.taken += 1

        def release(self):
            pass

    xr.DataArray(X, name="x").to_netcdf("a.nc")
    with xr.open_dataset("a.nc") as data, dask.config.set(scheduler="sync"):
        locked = data.x.chunk(dim_0=10, lock=Lock())
        for options in ({}, {"select": {"dim_1": slice(0, 5)}}):
            before = Lock.taken
            assert_variances(fit(locked, **options), VARIANCES)
            assert Lock.taken - before == 6
