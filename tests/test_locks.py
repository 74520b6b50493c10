"""A lease keeps writers apart on any file system, and never outlives its writer for long."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from streampca import StreamPCAError, fit, load, open_data, write
from streampca._locations import lock
from streampca._locations.locate import locate
from streampca._locations.slots import LockFile
from streampca._store.draft import Draft

X = xr.DataArray(np.random.default_rng(0).normal(size=(20, 3)), dims=("sample", "mode"))
FILE = Path(f"out.{lock.LOCK}")

HOLDING = """
import socket, sys
from streampca._locations import locate, lock
lock._RENEWAL_SECONDS = 0.01
if sys.argv[1:]:
    socket.gethostname = lambda: sys.argv[1]
with lock.one_writer(locate.locate("out")):
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def in_a_folder_without_system_locks(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(524, "Unknown error 524")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.02)
    for name in ("fcntl.flock", "fcntl.lockf", "os.link"):
        monkeypatch.setattr(name, refuse)


@contextmanager
def holder(*host):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDING, *host], **pipes) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def lease(**changes):
    """Return a lease as this process would have left it."""
    with lock.one_writer(locate("other")):
        return json.dumps(json.loads(Path(f"other.{lock.LOCK}").read_bytes()) | changes).encode()


def assert_free():
    write(X, "out", overwrite=True)
    assert_array_equal(open_data("out"), X)
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_a_writer_on_this_machine_is_asked_after_and_not_waited_for(monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 3600)
    with holder() as process:
        psutil.Process(process.pid).suspend()  # It renews nothing, but may go on.
        with pytest.raises(FileExistsError, match=f"Another job .*process {process.pid} on"):
            write(X, "out")
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE
        left = FILE.read_bytes()
        assert_free()
    for dead in (left, lease()):  # Of a process that is gone, and of one that holds it no longer.
        FILE.write_bytes(dead)
        assert_free()


def test_a_writer_on_another_node_is_watched(monkeypatch):
    with holder("node17"), monkeypatch.context() as patch:
        patch.setattr(lock, "_MISSED_RENEWALS", 10_000)
        with pytest.raises(FileExistsError, match="Another job is writing.* on node17"):
            write(X, "out")
    assert FILE.exists()
    assert_free()


@pytest.mark.parametrize(
    "left",
    [b"", b"\xff\0", b"4711\nnode17\n", b"[1]", {"pid": 1}, {"scope": "another user"}, "link"],
)
def test_whatever_a_dead_writer_left_is_taken_over(left):
    for path in (FILE, Path(f"{FILE}+")):  # It may have died while it took over, too.
        if left == "link":
            path.symlink_to("nowhere")
        else:
            path.write_bytes(lease(**left) if isinstance(left, dict) else left)
    assert_free()


def test_a_lock_that_may_not_be_replaced_is_named():
    FILE.mkdir()
    with pytest.raises(StreamPCAError, match=f"{FILE}.*Remove it, or ask its owner"):
        write(X, "out")
    assert list(Path().iterdir()) == [FILE]


@pytest.mark.parametrize("round_", range(5))
@pytest.mark.slow
def test_one_of_many_waiters_takes_over(round_, monkeypatch):
    FILE.write_bytes(lease(host="node17"))
    n, take = 6, lock._Lock._take
    saw_it_dead, tried = threading.Barrier(n), threading.Barrier(n)
    abandoned = FILE.read_bytes()

    def together(self, slot, seen):
        if seen == abandoned:
            saw_it_dead.wait(60)
        return take(self, slot, seen)

    def wins(_):
        try:
            with lock.one_writer(locate("out")):
                tried.wait(60)
                lock.confirm_lock(locate("out"))
                return True
        except FileExistsError:
            tried.wait(60)
            return False

    monkeypatch.setattr(lock._Lock, "_take", together)
    # A waiter that is slow to fill its claim must not be taken for dead.
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 2)
    monkeypatch.setattr(lock, "_MISSED_RENEWALS", 0)
    with ThreadPoolExecutor(n) as pool:
        assert sum(pool.map(wins, range(n))) == 1
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["out", "out.csv"])
def test_a_writer_that_lost_its_lease_leaves_the_winners_output_alone(name):
    def overtaken(block, block_id):
        if block_id[0] == 1:
            Path(f"{name}.{lock.LOCK}").unlink()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(write, X[:5], name, overwrite=True).result()
        return -block

    lazy = X.chunk(sample=5)
    lazy = lazy.copy(data=lazy.data.map_blocks(overtaken, meta=X.values))
    with dask.config.set(num_workers=1), pytest.raises(FileExistsError, match="published nothing"):
        write(lazy, name)
    assert open_data(name).values[:, -3:] == pytest.approx(X.values[:5])
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize("name", ["m", "m.nc", "s", "s.nc", "s.npy", "s.h5ad"])
def test_nothing_is_published_once_the_lease_is_lost(name, monkeypatch):
    def start_and_lose(self, job):
        start(self, job)
        theirs = LockFile(Path("theirs"))
        theirs.put_if(b"another writer", None)
        theirs.move_to(LockFile(Path(f"{name}.{lock.LOCK}")))

    model, start = fit(X.values), Draft.start
    monkeypatch.setattr(Draft, "start", start_and_lose)
    with pytest.raises(FileExistsError, match="published nothing"):
        model.save(name) if name[0] == "m" else write(X.rename("scores"), name)
    assert {path.name for path in Path().iterdir()} == {f"{name}.partial", f"{name}.{lock.LOCK}"}


def test_a_checkpoint_and_a_model_need_no_system_lock():
    fit(X.values, checkpoint="new/state").save("new/model")
    assert load("new/model").n_samples == 20
    assert not list(Path().rglob(f"*{lock.LOCK}*"))
