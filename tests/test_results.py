"""A written result has its labels and a value, and shows it if a bit of it has changed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import anndata
import dask
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import xarray as xr
from helpers import field
from numpy.testing import assert_allclose, assert_array_equal
from test_lazy_model import fit_lazily
from zarr.codecs import ZstdCodec
from zarr.storage import MemoryStore

from streampca import FormatError, LayoutError, MissingDataError, fit, load, open_data, write
from streampca._locations.locate import locate
from streampca._store.bundle import is_bundle

pytestmark = pytest.mark.filterwarnings("ignore:Some samples lack")
DATA = field()
MODEL = fit(DATA, sample_dims="time", n_components=3)
SCORES = MODEL.transform(DATA)
TABLES = {"a.csv": pd.read_csv, "a.parquet": pd.read_parquet}
READERS = {
    "a.zarr": lambda path: xr.load_dataarray(path, engine="zarr").values,
    "a.nc": lambda path: xr.load_dataarray(path).values,
    "a.npy": np.load,
    "a.h5ad": lambda path: anndata.read_h5ad(path).obsm["X_pca"],
    **{name: lambda x: TABLES[x](x).filter(regex="mode_|scores").values for name in TABLES},
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flip(path, bit):
    data = bytearray(Path(path).read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    Path(path).write_bytes(data)


@pytest.mark.parametrize("key", ["scores/c/0/0", "time/c/0"])
def test_a_flipped_bit_in_zarr_is_refused_or_harmless(key):
    write(SCORES[:2, :1].chunk(), "out")
    path, n_refused = f"out/{key}", 0
    n_bits = 8 * Path(path).stat().st_size
    opened = open_data("out")
    # Coordinates are read at each opening, which is slow.
    for bit in range(0, n_bits, 1 if "scores" in key else 23):
        flip(path, bit)
        try:
            found = opened if "scores" in key else open_data("out")
            xr.testing.assert_equal(found.compute(scheduler="sync"), SCORES[:2, :1])
        except FormatError:
            n_refused += 1
        flip(path, bit)
    assert n_refused > 5


@pytest.mark.parametrize(
    "name, read",
    [
        ("a.nc", lambda path: open_data(path).values),
        ("a.h5ad", lambda path: open_data(path, variables="obsm/X_pca").values),
        ("a.parquet", lambda x: pyarrow.parquet.read_table(x, page_checksum_verification=True)),
    ],
)
def test_a_flipped_bit_in_a_file_is_refused(name, read):
    write(SCORES.chunk(time=20), name)
    read(shutil.copy(name, f"whole-{name}"))
    flip(name, 8 * Path(name).read_bytes().index(SCORES.values[30, 1].tobytes()))
    with pytest.raises(OSError if "parquet" in name else FormatError):
        read(name)


@pytest.mark.parametrize("key", ["patterns/c/0/0/0", "explained_variance/c/0", "lat/c/0"])
def test_a_flipped_bit_in_a_lazy_model_is_refused(key):
    fit_lazily(DATA.chunk(), sample_dims="time", n_components=2, solver="gram").save("m")
    for _ in range(2):  # Its chunks are still known as the input.
        write(load("m").patterns, "out", overwrite=True)
    flip(f"m/{key}", 8 * Path("m", key).stat().st_size - 50)
    with pytest.raises(FormatError, match="corrupt|damaged"):
        load("m").patterns.compute()


def test_a_draft_whose_chunks_have_no_checksum_resumes(monkeypatch):
    def stop(*_):
        raise ZeroDivisionError

    DATA.chunk(time=9).to_zarr("in", consolidated=False)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("streampca._store.output._CODEC", ZstdCodec())
        patch.setattr("streampca._store.draft.Draft.put_all", stop)
        write(MODEL.transform(open_data("in")), "out")
    monkeypatch.setattr("streampca._store.output._write_block", stop)
    write(MODEL.transform(open_data("in")), "out")
    assert_allclose(open_data("out"), SCORES)


@pytest.mark.parametrize("name", ["a.zarr", "a.csv", "a.h5ad"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_result_with_no_value_is_refused_and_replaces_nothing(name, is_lazy):
    gappy = DATA.where(DATA.lat != DATA.lat[2])
    empty = MODEL.transform(gappy.chunk(time=9))
    empty = empty if is_lazy else empty.compute()
    with pytest.raises(MissingDataError, match="Every value of 'scores' is NaN.*lacks any feature"):
        write(empty, name)
    assert not list(Path().iterdir())
    one = empty.where(empty.time != empty.time[-1], 7.0)
    write(one, name)
    with pytest.raises(MissingDataError):
        write(empty, name, overwrite=True)
    assert_array_equal(READERS[name](name), one)
    assert list(Path().iterdir()) == [Path(name)]


def test_a_store_that_is_written_in_place_is_not_emptied_for_no_value():
    def count(block):
        computed.append(block)
        return block

    store, empty, computed = MemoryStore(), (SCORES * np.nan).chunk(time=9), []
    with pytest.raises(MissingDataError):
        write(empty, store)
    assert not locate(store).listing()
    write(SCORES, store)
    with pytest.raises(MissingDataError):
        write(empty, store, overwrite=True)
    assert_array_equal(open_data(store), SCORES)
    write(empty.fillna(SCORES.where(SCORES.time > SCORES.time[30])), store, overwrite=True)
    assert_array_equal(open_data(store)[31:], SCORES[31:])
    lazy = SCORES.chunk(time=9)
    write(lazy.copy(data=lazy.data.map_blocks(count, meta=SCORES.values)), store, overwrite=True)
    assert len(computed) == 6  # The look at the first chunk is not wasted.
    assert_array_equal(open_data(store), SCORES)


def test_a_command_with_no_score_fails(cli):
    MODEL.save("m")
    DATA.where(DATA.lat != DATA.lat[2]).to_netcdf("in.nc")
    assert "is NaN" in cli("transform", "m", "in.nc", "out.nc", status=2).err
    assert sorted(map(str, Path().iterdir())) == ["in.nc", "m"]


@pytest.mark.parametrize("name", TABLES)
def test_one_map_is_one_row_with_its_time(name):
    write(fit(DATA, sample_dims="time", groupby="time.season").transform(DATA[5]), f"b{name}")
    assert len(TABLES[name](f"b{name}")) == 1
    write(MODEL.transform(DATA[5]), name)
    [(time, *scores)] = TABLES[name](name).itertuples(index=False)
    assert pd.Timestamp(time) == DATA.time[5].values
    assert_allclose(scores, SCORES[5])


@pytest.mark.parametrize("name", TABLES)
def test_a_table_loses_no_label_and_no_column(name):
    labels = {"mode_1": ["u", "v"], "CD4/CD8": [1, 2], "CD4_CD8": [3, 4], "cell type": ["T", "B"]}
    coords = {key: ("time", x) for key, x in labels.items()} | {"member": "r1", "height": 2.0}
    scores = SCORES[:2, :1].assign_coords(coords).assign_attrs(units="K")
    write(scores.chunk(time=1), name)
    table = TABLES[name](name).drop(columns="time")
    assert table.to_dict("list") == labels | {
        "mode_1.1": ["u", "v"],
        "member": ["r1"] * 2,
        "height": [2.0] * 2,
        "mode_1": pytest.approx(list(SCORES.values[:2, 0])),
    }
    assert name == "a.csv" or table.attrs["units"] == "K"
    genes = xr.DataArray([[1.0, 2.0, 3.0]], {"var": ["A", "A", "A.1"]}, ("obs", "var"))
    write(genes, name, overwrite=True)
    assert TABLES[name](name).iloc[0].to_dict() == {"row": 0, "A": 1, "A.2": 2, "A.1": 3}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("part", [np.s_[:], np.s_[:0], np.s_[:, 0], np.s_[3, 1]])
def test_any_shape_and_byte_order(name, part):
    scores = SCORES.astype(">f4").assign_coords(depth=("time", np.arange(48, dtype=">i4")))[part]
    if name == "a.h5ad" and scores.ndim < 2:
        with pytest.raises(LayoutError, match="one sample dim"):
            write(scores, name)
        return
    write(scores.chunk(), name)
    assert_allclose(READERS[name](name).reshape(scores.shape).astype("f4"), scores)


def test_a_name_that_a_format_cannot_hold_is_changed_or_refused():
    lazy = SCORES.chunk()
    write(xr.Dataset({"..": lazy, "zarr.json": lazy * 2, "._a": lazy * 3}), "a.zarr")
    written = xr.open_zarr("a.zarr")
    assert_allclose([written[x] for x in ("_..", "_zarr.json", "_._a")], [lazy, lazy * 2, lazy * 3])
    for result, cause in ((lazy.assign_coords({"% mito": 1}), "% mito"), (lazy * 1j, "complex")):
        with pytest.raises(LayoutError, match=f"{cause}.*zarr"):
            write(result, "a.nc")
    Path("card").mkdir()
    if not Path("CARD").exists():
        Path("CARD").symlink_to("card")  # As if the file system ignored case.
    with pytest.raises(LayoutError, match="cannot tell 'T', 't' apart"):
        write(xr.Dataset({"T": lazy, "t": lazy}), "card/a.zarr")


def test_a_draft_that_nothing_vouches_for_is_written_afresh():
    def read(start):
        if len(list(Path("out.partial").glob("scores/c/*/*"))) == 2 and not Path("mended").exists():
            raise ZeroDivisionError
        return np.load("in.npy")[start : start + 8]

    def lazy():
        shape = (8, 3)
        parts = [dask.delayed(read, pure=True)(start) for start in range(0, 48, 8)]
        return SCORES.copy(
            data=dask.array.concatenate([dask.array.from_delayed(x, shape, float) for x in parts])
        )

    np.save("in.npy", SCORES)
    with dask.config.set(scheduler="sync"), pytest.raises(ZeroDivisionError):
        write(lazy(), "out")
    Path("mended").touch()
    np.save("in.npy", -SCORES)
    with pytest.warns(UserWarning, match="written afresh"):
        write(lazy(), "out")
    assert_array_equal(open_data("out"), -SCORES)


def test_a_link_names_the_format_of_a_nameless_file():
    MODEL.save("m.nc")
    Path("m.nc").rename("9f3a")
    Path("m.nc").symlink_to("9f3a")
    DATA.to_netcdf("77c1")
    assert is_bundle(locate("m.nc")) and is_bundle(locate("9f3a")) and not is_bundle(locate("77c1"))
    assert_array_equal(load("m.nc").components, MODEL.components)
    Path("s.tsv").symlink_to("e0b2")
    write(SCORES, "s.tsv")
    assert_allclose(pd.read_csv("e0b2", sep="\t", index_col=0), SCORES)


NO_FLOCK = "#include <errno.h>\nint flock(int file, int operation) { errno = 524; return -1; }"
JOB = """
import netCDF4, pathlib
from streampca._locations.hdf5_locks import on_hdf5

def make(path, answer):
    with netCDF4.Dataset(path, "w") as file:
        file.answer = answer
    return answer

def main():
    try:
        make("b.nc", 1)
    except OSError:
        print("refused", on_hdf5(pathlib.Path("a.nc"), make, "a.nc", 7))
"""


@pytest.fixture
def without_flock(tmp_path):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    compile_ = ["cc", "-shared", "-fPIC", "-o", "no_flock.so", "-xc", "-"]
    subprocess.run(compile_, input=NO_FLOCK, text=True, check=True)
    env = os.environ | {"LD_PRELOAD": str(tmp_path / "no_flock.so")}
    env.pop("HDF5_USE_FILE_LOCKING", None)
    return env


@pytest.mark.slow
def test_a_command_reads_and_writes_netcdf_where_hdf5_cannot_lock(without_flock):
    DATA.to_netcdf("in.nc")
    words = [
        "fit",
        "in.nc",
        "model.nc",
        "--sample-dims",
        "time",
        "--n-components",
        "3",
        "--scores",
        "scores.nc",
    ]
    subprocess.run([sys.executable, "-m", "streampca", *words], env=without_flock, check=True)
    assert_allclose(xr.load_dataarray("scores.nc"), SCORES)


def test_netcdf_is_written_where_hdf5_cannot_lock(without_flock):
    Path("job.py").write_text(JOB)
    command = [sys.executable, "-c", "import job; job.main()"]
    printed = subprocess.check_output(command, env=without_flock)
    assert printed.split() == [b"refused", b"7"]
    assert xr.load_dataset("a.nc").attrs == {"answer": 7}
