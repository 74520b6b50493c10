"""One writer at a time, and nothing of the user's is deleted."""

import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import netCDF4
import pytest
import xarray as xr
from helpers import assert_variances, field, live, svd_pca, to_zarr
from numpy.testing import assert_allclose

from streampca import FormatError, PlanError, fit, load, open_data, write
from streampca._cli.watchdog import _stopped_by
from streampca._locations import lock
from streampca._locations.locate import locate
from streampca._locations.overlap import overlap

pytestmark = pytest.mark.slow

DATA = field()
MODEL = fit(DATA, sample_dims="time", n_components=3)
SCORES = MODEL.transform(DATA.chunk(time=10))

STALLING = """
import pathlib, sys, time, numpy, dask.array as da, xarray, streampca
from streampca._locations import lock
lock._RENEWAL_SECONDS = 0.2
def stall(block):
    pathlib.Path("started").touch()
    time.sleep(120)
data = da.random.default_rng(0).random((20, 3), chunks=10).map_blocks(stall, meta=numpy.ones(0))
if sys.argv[1] == "output":
    streampca.write(xarray.DataArray(data), sys.argv[2])
else:
    streampca.fit(data, checkpoint=sys.argv[2])
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.4)


@pytest.fixture(params=["folder", "bucket"])
def place(request):
    if request.param == "folder":
        return "out"
    if "STREAMPCA_TEST_S3" not in os.environ:
        pytest.skip("needs an S3 server: run under scripts/with-s3.sh")
    locate("s3://tests").put("first", b"")
    return f"s3://tests/{uuid.uuid4().hex}"


@contextmanager
def another_process(*arguments):
    """Keep a writer at work, then kill it."""
    with subprocess.Popen([sys.executable, "-c", STALLING, *arguments]) as process:
        try:
            while not Path("started").exists():
                assert process.poll() is None
                time.sleep(0.05)
            yield
        finally:
            process.send_signal(signal.SIGKILL)


def test_a_second_writer_is_refused_and_a_dead_one_does_not_block(place):
    with another_process("output", place):
        for attempt in (lambda: write(SCORES, place, overwrite=True), lambda: MODEL.save(place)):
            with pytest.raises(FileExistsError, match="Another job is writing"):
                attempt()
    write(SCORES, place, overwrite=True)
    assert_allclose(open_data(place), SCORES)
    assert not [key for key in locate(place).listing() if lock.LOCK in key]
    assert not list(Path().glob(f"*{lock.LOCK}"))


def test_a_checkpoint_has_one_writer(place):
    with (
        another_process("checkpoint", place),
        pytest.raises(FileExistsError, match="Another job is writing"),
    ):
        fit(DATA, sample_dims="time", checkpoint=place)
    with pytest.raises(FormatError, match="belongs to another job"):  # The lock is free.
        fit(DATA, sample_dims="time", checkpoint=place)


def test_a_command_holds_all_its_outputs_before_it_reads(cli):
    to_zarr(DATA, "data.zarr", time=10)
    words = ["fit", "data.zarr", "model", "--sample-dims", "time", "--scores", "out"]
    with another_process("output", "out"):
        assert "Another job is writing" in cli(*words, status=2).err
    assert not Path("model").exists()
    cli(*words, "--overwrite")
    assert_variances(load("model"), svd_pca(live(DATA))[0])


@pytest.mark.parametrize("place", ["bucket"], indirect=True)
def test_a_writer_that_was_taken_for_dead_publishes_nothing(place):
    def taken_over(block):
        locate(place).put(lock.LOCK, b"another writer")
        return block

    lazy = SCORES.copy(data=SCORES.data.map_blocks(taken_over, meta=SCORES.values))
    with pytest.raises(FileExistsError, match="Another job is writing"):
        write(lazy, place)
    assert locate(place).get("zarr.json") is None


def add_variable():
    xr.Dataset({"mine": ("mode", [1, 2, 3])}).to_zarr("out", mode="a")


def add_file():
    Path("out/notes.txt").write_text("mine")


def add_file_in_an_array():
    Path("out/mode/notes.txt").write_text("mine")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("add", [add_variable, add_file, add_file_in_an_array])
@pytest.mark.parametrize("save", [MODEL.save, lambda *a, **k: write(SCORES, *a, **k)])
def test_what_the_user_has_added_is_not_deleted(add, save):
    save("out")
    save("out", overwrite=True)
    add()
    before = locate("out").listing()
    with pytest.raises(FileExistsError, match="never replaced"):
        save("out", overwrite=True)
    assert locate("out").listing() == before


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("name", ["mine.nc", "mine.zarr"])
def test_a_file_that_inherited_our_attributes_is_the_users(name):
    write(SCORES, "ours.nc")
    with xr.open_dataset("ours.nc") as ours:
        mine = ours.load().drop_encoding().isel(time=slice(5))
    mine.to_netcdf(name) if name.endswith("nc") else mine.to_zarr(name)
    with pytest.raises(FileExistsError, match="never replaced"):
        write(SCORES, name, overwrite=True)


def test_our_netcdf_is_replaced_until_the_user_adds_to_it():
    write(SCORES, "out.nc")
    write(SCORES, "out.nc", overwrite=True)
    with netCDF4.Dataset("out.nc", "a") as file:
        file.createVariable("mine", "f4")
    with pytest.raises(FileExistsError, match="never replaced"):
        write(SCORES, "out.nc", overwrite=True)


LITTER = [".DS_Store", "mode/._zarr.json", "mode/c/THUMBS.DB", "__MACOSX/a/b", "Desktop.ini"]


@pytest.mark.parametrize("save", [MODEL.save, lambda *a, **k: write(SCORES, *a, **k)])
def test_what_a_desktop_leaves_is_nobodys(save, place):
    locate(place).put(".DS_Store", b"icons")
    save(place)
    before = locate(place).stamps(), locate(place).entries()
    for key in LITTER:
        locate(place).put(key, b"icons")
    assert (locate(place).stamps(), locate(place).entries()) == before
    save(place, overwrite=True)
    assert not any(Path(place, key).exists() for key in LITTER)
    locate(place).put(".ipynb_checkpoints/notes.ipynb", b"mine")
    with pytest.raises(FileExistsError, match="never replaced"):
        save(place, overwrite=True)


def test_a_checkpoint_that_a_desktop_has_shown_is_used_and_removed(cli):
    to_zarr(DATA, "data.zarr", time=10)
    locate("state").put(".DS_Store", b"icons")
    cli("fit", "data.zarr", "model", "--sample-dims", "time", "--checkpoint", "state")
    assert not Path("state").exists()


def test_a_folder_of_partial_files_is_the_users():
    Path("out").mkdir()
    Path("out/download.partial").write_text("mine")
    with pytest.raises(FileExistsError, match="never replaced"):
        MODEL.save("out", overwrite=True)
    assert Path("out/download.partial").exists()


@pytest.mark.parametrize(
    "a, b, expected",
    [
        (r"C:\Data\in.zarr/sst", r"c:\data", True),
        (r"\\server\share\in", r"\\server\share\IN\out", True),
        (r"C:\data", r"C:\data2", False),
        ("s3a://bucket/in/sst", "s3://bucket/in", True),
        ("s3://bucket/in", "s3://bucket/IN", False),
        ("/", "/data", True),
    ],
)
def test_paths_overlap_as_their_own_system_has_it(a, b, expected):
    assert overlap(a, b) == overlap(b, a) == expected


def test_case_matters_only_where_the_file_system_says_so(tmp_path):
    Path("data").mkdir()
    names = str(tmp_path / "data/in.zarr"), str(tmp_path / "Data/IN.zarr/out")
    if not Path("DATA").exists():
        assert not overlap(*names)
        Path("DATA").symlink_to("data")  # As if it ignored case.
    assert overlap(*names)


def test_a_watchdog_stops_a_command_without_pthread_kill(monkeypatch):
    monkeypatch.delattr(signal, "pthread_kill")
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    armed = threading.Event()
    try:
        with pytest.raises(PlanError, match="gone"), _stopped_by(lambda _: armed.wait() and "gone"):
            armed.set()
            for _ in range(6000):
                time.sleep(0.01)
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_the_demo_replaces_its_own_files(cli):
    for _ in range(2):
        assert "pattern match" in cli("demo", "--size", "1MB", "--folder", "d", "--overwrite").out
