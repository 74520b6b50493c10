"""An input is never replaced, and a change to it is never resumed over."""

import functools
import http.server
import threading
import warnings
from pathlib import Path

import dask
import dask.array as da
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import assert_variances, calls_of, decaying, svd_pca
from numpy.testing import assert_allclose

from streampca import StreamPCAError, fit, open_data, write
from streampca._matrix import reading
from streampca._matrix.graph import layers, plain_origin, stored_behind, with_zarr_readers
from streampca._matrix.identity import Identity
from streampca._matrix.zarr_reader import ZarrReader

X = decaying(400, 6, offset=3)
MODEL = fit(X)
UNCHECKABLE = "Nothing shows whether this input has changed"


def save_all(values):
    """Store the values in every format, in place if they are there already."""
    if Path("p").exists():
        zarr.open_array("p/x")[:] = values
    else:
        write(xr.DataArray(da.from_array(values, (50, 6)), name="x"), "p")
    da.to_npy_stack("stack", da.from_array(values, (50, 6)))
    np.save("x.npy", values)


def delayed_load():
    return da.from_delayed(dask.delayed(np.load, pure=True)("x.npy"), X.shape, float).rechunk(50)


def delayed_zarr():
    values = dask.delayed(lambda: zarr.open_array("p/x")[:])()
    return da.from_delayed(values, X.shape, float).rechunk(50)


SEEN_THROUGH = {
    "open_data": lambda: open_data("p").data,
    "open_zarr": lambda: xr.open_zarr("p").x.data,
    "open_zarr inline": lambda: (
        xr.open_dataset("p", engine="zarr", chunks={}, inline_array=True).x.data
    ),
    "from_zarr": lambda: da.from_zarr("p/x"),
    "from_zarr inline": lambda: da.from_zarr("p/x", inline_array=True),
    "from_array": lambda: da.from_array(zarr.open_array("p/x"), 50),
    "file URL": lambda: da.from_zarr(Path("p/x").absolute().as_uri()),
    "mapper": lambda: xr.open_zarr(fsspec.get_mapper("p")).x.data,
    "arithmetic": lambda: (da.from_zarr("p/x") * 2)[::-1][::-1] / 2,
}
OPAQUE = {"from_npy_stack": lambda: da.from_npy_stack("stack"), "from_delayed": delayed_load}
OPENERS = SEEN_THROUGH | OPAQUE


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_all(X)


class TestTheFormOfAGraph:
    """If these fail, Dask or xarray has changed: mend `_matrix/graph.py`."""

    @pytest.mark.parametrize("name", ["open_data", "open_zarr", "from_zarr"])
    def test_tasks_read_a_plain_store_themselves(self, name):
        array = with_zarr_readers(OPENERS[name]())
        origin = plain_origin(array)
        assert [type(each) for each in stored_behind(origin)] == [ZarrReader]
        assert_allclose(origin[(slice(0, 3), slice(0, 6))], X[:3])
        assert plain_origin(array + 1) is None and plain_origin(array[::-1]) is None

    @pytest.mark.parametrize("name", SEEN_THROUGH)
    def test_the_store_is_found(self, name):
        identity = Identity([OPENERS[name]()])
        assert list(identity.inputs) == [str(Path("p/x").resolve())] and identity.version()

    def test_a_netcdf_file_is_found(self):
        xr.DataArray(X, name="x").to_netcdf("x.nc")
        with xr.open_dataset("x.nc", chunks={}) as data:
            identity = Identity([data.x.data])
            assert list(identity.inputs) == [str(Path("x.nc").resolve())] and identity.version()

    @pytest.mark.parametrize("name", OPAQUE)
    def test_what_is_not_recognised_is_unknown(self, name):
        assert not Identity([OPENERS[name]()]).is_known
        assert not Identity([OPENERS[name]() + da.from_zarr("p/x")]).is_known

    def test_layers_have_their_sizes(self):
        array = da.from_zarr("p/x") + 1
        layer = layers(array)[array.name]
        assert (layer.chunk_bytes, layer.n_bytes) == (50 * 6 * 8, X.nbytes)


@pytest.mark.parametrize("opener", [*SEEN_THROUGH.values(), delayed_zarr])
def test_an_input_is_never_replaced(opener):
    with pytest.raises(FileExistsError, match=r"the input|could be"):
        write(MODEL.truncate(1).reconstruct(opener()), "p", overwrite=True)
    assert_allclose(zarr.open_array("p/x")[:], X)


@pytest.mark.parametrize("name", OPENERS)
@pytest.mark.slow
def test_a_checkpoint_resumes_only_on_unchanged_values(name, monkeypatch):
    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = fit(OPENERS[name](), checkpoint="state")
        assert [(UNCHECKABLE in str(x.message), x.filename) for x in caught] == [
            (True, __file__)
        ] * (name in OPAQUE)
        return model

    run()
    reads = calls_of(monkeypatch, reading.Reading, "__call__")
    assert_variances(run(), svd_pca(X)[0])
    assert not reads
    save_all(X * 10)
    with pytest.raises(StreamPCAError, match=r"another job.*'data'"):
        run()


@pytest.mark.filterwarnings("ignore:.*written afresh")
@pytest.mark.parametrize("name", OPENERS)
@pytest.mark.slow
def test_a_half_done_output_keeps_no_stale_rows(name):
    def scores():
        result = MODEL.transform(OPENERS[name]())
        return result.copy(data=result.data.map_blocks(failing, meta=np.empty((0, 0))))

    with dask.config.set(scheduler="sync"), pytest.raises(ZeroDivisionError):
        write(scores(), "out")
    assert list(Path("out.partial").glob("*/c/*/*"))
    Path("mended").touch()
    save_all(X * 10)
    if name in SEEN_THROUGH:
        with pytest.raises(FileExistsError, match="another job"):
            write(scores(), "out")
    write(scores(), "out", overwrite=name in SEEN_THROUGH)
    assert_allclose(open_data("out"), MODEL.transform(X * 10), atol=1e-10)


def failing(block):
    if len(list(Path("out.partial").glob("*/c/*/*"))) > 2 and not Path("mended").exists():
        raise ZeroDivisionError
    return block


@pytest.mark.filterwarnings(f"ignore:{UNCHECKABLE}")
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: da.from_array(x, 50) + 0])
def test_an_hdf5_dataset_resumes(wrap, monkeypatch):
    def run():
        with h5py.File("x.h5") as file:
            return fit(wrap(file["x"]), checkpoint="state")

    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(50, 6))
    run()
    reads = calls_of(monkeypatch, reading.Reading, "__call__")
    assert_variances(run(), svd_pca(X)[0])
    assert not reads
    with h5py.File("x.h5", "a") as file:
        file["x"][0] = 7
    with pytest.raises(StreamPCAError, match="another job"):
        run()


@pytest.mark.filterwarnings(f"ignore:{UNCHECKABLE}")
def test_a_dask_dataframe_resumes(monkeypatch):
    dd = pytest.importorskip("dask.dataframe")
    pd.DataFrame(X).rename(columns=str).to_parquet("x.parquet")
    fit(dd.read_parquet("x.parquet"), checkpoint="state")
    reads = calls_of(monkeypatch, reading.Reading, "__call__")
    assert_variances(fit(dd.read_parquet("x.parquet"), checkpoint="state"), svd_pca(X)[0])
    assert not reads
    pd.DataFrame(X * 10).rename(columns=str).to_parquet("x.parquet")
    with pytest.raises(StreamPCAError, match="another job"):
        fit(dd.read_parquet("x.parquet"), checkpoint="state")


@pytest.mark.parametrize("k", [2, 12])
@pytest.mark.parametrize("whiten", [False, True])
def test_scores_show_all_that_they_read(k, whiten):
    x = decaying(40, 12)
    zarr.create_array("many.zarr", data=x, chunks=(10, 12))
    scores = fit(x, n_components=k).transform(open_data("many.zarr"), whiten=whiten)
    assert Identity([scores.data]).version() is not None


def test_attributes_are_not_paths():
    data = open_data("p").assign_attrs(history="/" + "long " * 200)
    write(fit(data, checkpoint="state").reconstruct(data), "out")
    assert_allclose(open_data("out"), X)


@pytest.mark.filterwarnings(f"ignore:{UNCHECKABLE}")
def test_a_store_that_cannot_be_listed(tmp_path):
    pytest.importorskip("aiohttp")

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler = functools.partial(Quiet, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/p"
        model = fit(xr.open_zarr(url).x, checkpoint="state")
        write(model.transform(xr.open_zarr(url).x), "out")
        save_all(X * 10)
        with pytest.raises(StreamPCAError, match="another job"):
            fit(xr.open_zarr(url).x, checkpoint="state")
        server.shutdown()
    assert_allclose(open_data("out"), MODEL.transform(X), atol=1e-10)
