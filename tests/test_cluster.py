"""Worker processes: what they must have, and what happens when they or the driver stop."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask
import dask.array as da
import psutil
import pytest
import xarray as xr
import zarr
from dask.callbacks import Callback
from distributed import Client, LocalCluster, SchedulerPlugin, get_client, get_task_stream
from helpers import (
    assert_variances,
    calls_of,
    cut_finely,
    decaying,
    field,
    partition,
    svd_pca,
    to_zarr,
)
from numpy.testing import assert_allclose

from streampca import StreamPCAError, fit, load, open_data, plan, write
from streampca._api import functions
from streampca._math import lapack, symmetric
from streampca._run import passes
from streampca._store.checkpoint import Checkpoint

pytestmark = pytest.mark.slow


def test_a_killed_worker_changes_no_bit(client, tmp_path):
    flag = tmp_path / "kill"

    def sometimes_die(block, block_id):
        if block_id[0] == 11 and flag.exists():
            flag.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    x = decaying(20_000, 40, offset=280, dtype="f4")
    data = da.from_array(x, (1000, 40)).map_blocks(sometimes_die, meta=x[:0])
    clean = fit(data, n_components=5)
    flag.touch()
    xr.testing.assert_equal(fit(data, n_components=5).to_dataset(), clean.to_dataset())
    assert not flag.exists()


def test_relative_paths_work_on_workers_with_another_folder(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = decaying(50, 4)
    array = zarr.create_array("x.zarr", data=x, chunks=(10, 4))
    for data in (array, da.from_zarr("x.zarr") + 0, open_data("x.zarr")):
        model = fit(data)
        assert_variances(model, svd_pca(x)[0])
        write(model.reconstruct(data), "out.zarr", overwrite=True)
        assert_allclose(open_data("out.zarr"), x, atol=1e-12)


def test_a_store_that_workers_cannot_see_is_never_read_as_fill(client, tmp_path):
    data = xr.open_zarr(to_zarr(field(), tmp_path / "data.zarr", time=9), consolidated=False)
    model = fit(data, sample_dims="time", n_components=2)
    scores = model.transform(data)
    (tmp_path / "data.zarr").rename(tmp_path / "elsewhere")
    with pytest.raises(StreamPCAError, match="worker at tcp.*cannot see.*data.zarr"):
        fit(data, sample_dims="time")
    with pytest.raises(StreamPCAError, match="cannot see"):
        scores.compute()


def test_workers_without_streampca_are_refused():
    def forget():
        sys.modules["streampca"] = sys.modules["streampca._version"] = None

    with (
        LocalCluster(n_workers=1, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        client.run(forget)
        with pytest.raises(StreamPCAError, match="no streampca at tcp"):
            fit(decaying(9, 3))


def test_an_unreachable_scheduler_is_named(cli):
    to_zarr(field(), "data.zarr")
    with socket.socket() as reserved:  # Bound and not listening, so that it refuses.
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        assert address in cli("fit", "data.zarr", "model", "--scheduler", address, status=2).err
    assert (
        "absent.json"
        in cli("fit", "data.zarr", "model", "--scheduler-file", "absent.json", status=2).err
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_closes_the_workers_we_started(number, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(10**9, 64), chunks=(10**5, 64), dtype="f4")
    words = ["fit", "x.zarr", "model", "--workers", "2", "--absent-chunks", "ignore"]
    with subprocess.Popen(
        [sys.executable, "-m", "streampca", *words],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as driver:
        printed = b""
        while b"covariance" not in printed and driver.poll() is None:
            printed += driver.stderr.read1()
        time.sleep(1)
        children = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(number)
        printed += driver.communicate(timeout=60)[1]
    assert driver.returncode == 128 + number and b"Traceback" not in printed
    assert len(children) >= 2
    psutil.wait_procs(children, timeout=5)
    assert not [child for child in children if child.is_running() and child.status() != "zombie"]
    assert [path.name for path in tmp_path.iterdir()] == ["x.zarr"]


@pytest.fixture
def fit_after_a_death(cli, monkeypatch):
    """Run a command whose only worker process is killed as the fit starts."""
    zarr.create_array("x.zarr", data=decaying(60, 5), chunks=(20, 5))
    monkeypatch.setattr("streampca._cli.watchdog.POLL_SECONDS", 0.1)
    fit_data = functions.fit_data

    def run(prepare=lambda nanny: None, status=0):
        def after_a_death(*given):
            client = get_client()
            [nanny], workers = client.cluster.workers.values(), client.nthreads().keys()
            prepare(nanny)
            os.kill(nanny.pid, signal.SIGKILL)
            while workers & client.nthreads().keys():
                time.sleep(0.01)
            client.wait_for_workers(1, timeout=60)
            return fit_data(*given)

        monkeypatch.setattr(functions, "fit_data", after_a_death)
        return cli("fit", "x.zarr", "model.zarr", "--workers", 1, status=status)

    return run


def test_a_worker_that_is_slow_to_restart_is_waited_for(fit_after_a_death):
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "10ms"}):
        fit_after_a_death()
    assert_variances(load("model.zarr"), svd_pca(decaying(60, 5))[0])


def test_workers_that_cannot_restart_are_an_error(fit_after_a_death, tmp_path):
    def breaking(nanny):
        nanny.process.worker_kwargs["scheduler_ip"] = "unusable://"

    with dask.config.set({"streampca.worker-wait": 3}):
        assert "none came back in 3 s" in fit_after_a_death(breaking, status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["x.zarr"]


def test_fits_inside_tasks_do_not_deadlock(client):
    x = decaying(60, 5)
    for model in client.gather([client.submit(fit, x, n_components=k) for k in (1, 2, 3)]):
        assert_variances(model, svd_pca(x)[0])


def test_an_executor_as_the_scheduler():
    with ThreadPoolExecutor(2) as pool, dask.config.set(scheduler=pool):
        assert_variances(fit(decaying(60, 5)), svd_pca(decaying(60, 5))[0])
    with (
        dask.config.set({"array.query-planning": True}),
        pytest.raises(StreamPCAError, match="Turn it off"),
    ):
        fit(decaying(60, 5))


def test_a_cluster_with_no_worker_yet_is_planned_for_its_workers():
    settings = {"n_workers": 0, "memory_limit": "1GB", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings, host="127.0.0.1") as cluster, Client(cluster):
        with (
            dask.config.set({"streampca.worker-wait": 0.1}),
            pytest.raises(StreamPCAError, match="No worker joined"),
        ):
            plan(decaying(60, 5))
        cluster.adapt(maximum=1, interval="50ms", wait_count=99)
        assert plan(decaying(60, 5)).memory_limit == 6e8


def test_a_long_eigenproblem_leaves_the_gil(monkeypatch):
    monkeypatch.setattr(symmetric, "_SLOW_ORDER", 10)
    calls, x = calls_of(monkeypatch, symmetric, "largest_eigenpairs"), decaying(90, 40)
    for k in (3, None):
        assert_variances(fit(x, n_components=k), svd_pca(x)[0])
    assert len(calls) == 2
    assert not lapack._dsyevr()._flags_ & ctypes._FUNCFLAG_PYTHONAPI


@pytest.mark.parametrize("on_cluster", [False, True])
def test_overlapping_segments_resume_bit_for_bit(
    on_cluster, request, tmp_path, monkeypatch, short_segments
):
    if on_cluster:
        request.getfixturevalue("client")
    cut_finely(monkeypatch)
    partition(monkeypatch, tasks=11)
    zarr.create_array(tmp_path / "x", data=decaying(220, 6, dtype="f4"), chunks=(20, 6))
    store = open_data(tmp_path / "x")
    stepwise = fit(store, checkpoint=tmp_path / "a")
    monkeypatch.setattr(passes, "_WORTH_OVERLAPPING", 2)
    graphs, record = calls_of(monkeypatch, passes, "Tree"), Checkpoint.record

    def dying(self, kind, number, n_tasks, result):
        record(self, kind, number, n_tasks, result)
        if n_tasks == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "record", dying)
    with pytest.raises(KeyboardInterrupt):
        fit(store, checkpoint=tmp_path / "b")
    xr.testing.assert_equal(
        fit(store, checkpoint=tmp_path / "b").to_dataset(), stepwise.to_dataset()
    )
    assert [call[1] for call in graphs] == [range(11), range(4, 11)]


def in_many_tasks(monkeypatch, path, n_features, n_tasks=16):
    cut_finely(monkeypatch)
    partition(monkeypatch, tasks=n_tasks)
    x = decaying(20 * n_tasks, n_features, dtype="f4")
    zarr.create_array(path / "x", data=x, chunks=(20, n_features))
    return open_data(path / "x"), x


@pytest.fixture
def ten_segments(tmp_path, monkeypatch):
    """A store that is read in overlapping segments of twelve tasks."""
    data, _ = in_many_tasks(monkeypatch, tmp_path, 6, n_tasks=120)
    monkeypatch.setattr("streampca._run.costs._SHARE_WORTH_PLACING", 99)
    monkeypatch.setattr(passes, "_WORTH_OVERLAPPING", 2)
    with dask.config.set({"streampca.segment-tasks": 12}):
        yield data


def test_reads_run_at_most_two_segments_past_the_checkpoint(ten_segments, tmp_path, monkeypatch):
    records, ahead = calls_of(monkeypatch, Checkpoint, "record"), []

    def pretask(key, *_):
        if key[0].startswith("read-"):
            ahead.append(key[1] // 12 - len(records))

    with Callback(pretask=pretask):
        fit(ten_segments, checkpoint=tmp_path / "state")
    assert len(ahead) == 120 and max(ahead) == 1


def test_a_scheduler_without_callbacks_gives_no_partial_result(ten_segments, tmp_path):
    with (
        dask.config.set(scheduler=lambda graph, keys, **_: dask.get(graph, keys, callbacks=[])),
        pytest.raises(StreamPCAError, match="did not report its finished tasks"),
    ):
        fit(ten_segments, checkpoint=tmp_path / "state")


def test_segments_are_queued_in_order_and_so_spare_a_slow_worker(client, ten_segments, tmp_path):
    queued, started = set(), []

    class Watch(SchedulerPlugin):
        def transition(self, key, start, finish, *args, **kwargs):
            if finish == "queued" and key[0].startswith("read-"):
                queued.add(key[1] // 12)
            if (start, finish) == ("queued", "processing") and key[0].startswith("read-"):
                started.append(key[1] // 12)

    client.cluster.scheduler.add_plugin(Watch(), name="watch")
    try:
        fit(ten_segments, checkpoint=tmp_path / "state")
    finally:
        client.cluster.scheduler.remove_plugin("watch")
    assert queued == set(range(10)) and started == sorted(started)


@contextmanager
def losing_every_worker(client, kind, after):
    """Kill the workers, as a walltime does, once so many tasks of a kind are done. List those."""
    finished, pids = [], client.run(os.getpid).values()

    class Walltime(SchedulerPlugin):
        def transition(self, key, start, finish, *args, **kwargs):
            if (start, finish) == ("processing", "memory") and key[0].startswith(kind):
                finished.append(key[1])
                for pid in pids if len(finished) == after else ():
                    os.kill(pid, signal.SIGKILL)

    client.cluster.scheduler.add_plugin(Walltime(), name="walltime")
    try:
        yield finished
    finally:
        client.cluster.scheduler.remove_plugin("walltime")
    client.wait_for_workers(2, timeout=60)
    assert not set(pids) & set(client.run(os.getpid).values())


@pytest.mark.parametrize("checkpoint, progress", [("state", False), (None, True)])
def test_new_workers_redo_at_most_two_segments(
    checkpoint, progress, client, ten_segments, tmp_path
):
    options = {"checkpoint": checkpoint and tmp_path / checkpoint, "progress": progress}
    clean = fit(ten_segments)
    with losing_every_worker(client, "read-", after=90) as reads:
        model = fit(ten_segments, **options)
    assert 120 < len(reads) <= 120 + 2 * 12
    xr.testing.assert_equal(model.to_dataset(), clean.to_dataset())


@pytest.mark.parametrize("progress", [False, True])
def test_new_workers_do_not_write_finished_chunks_again(progress, client, tmp_path):
    x = da.random.default_rng(0).random((200, 3), chunks=(1, 3))
    with losing_every_worker(client, "write-", after=150) as writes:
        write(xr.DataArray(x), tmp_path / "out.zarr", progress=progress)
    assert max(map(writes.count, writes[:75])) == 1  # The driver may not have heard of the rest.
    assert_allclose(open_data(tmp_path / "out.zarr"), x, rtol=0)


@pytest.mark.parametrize("fan_in, merges", [(2, (8, 7)), (8, (2, 1))])
def test_neighbouring_tasks_run_on_one_worker(fan_in, merges, client, tmp_path, monkeypatch):
    data, x = in_many_tasks(monkeypatch, tmp_path, 40)
    monkeypatch.setattr("streampca._run.costs._MOST_FAN_IN", fan_in)

    async def stealing(dask_scheduler, action):
        await getattr(dask_scheduler.extensions["stealing"], action)()

    client.run_on_scheduler(stealing, action="stop")
    try:
        with get_task_stream() as stream:
            assert_variances(fit(data), svd_pca(x)[0], 1e-6)
    finally:
        client.run_on_scheduler(stealing, action="start")
    ran = sorted((x["key"][1], x["worker"]) for x in stream.data if x["key"][0].startswith("read"))
    first, second = sorted(client.nthreads())
    assert [worker for _, worker in ran] == [first] * 8 + [second] * 8
    merged_on = [x["worker"] for x in stream.data if x["key"][0].startswith("merge")]
    assert sorted(merged_on) == [first] * merges[0] + [second] * merges[1]
    assert len(stream.data) - 2 == plan(data).tasks  # Two nodes only hold what tasks share.


def test_tasks_placed_on_a_worker_that_has_gone_run_elsewhere(client, tmp_path, monkeypatch):
    data, _ = in_many_tasks(monkeypatch, tmp_path, 40)
    clean, info = fit(data), client.scheduler_info()
    _, gone = info["workers"].popitem()
    info["workers"]["tcp://127.0.0.1:1"] = gone  # Only a name: nothing connects to it.
    monkeypatch.setattr(client, "scheduler_info", lambda **_: info)
    xr.testing.assert_equal(fit(data).to_dataset(), clean.to_dataset())


def test_the_fan_in_changes_no_bit(tmp_path, monkeypatch):
    data, _ = in_many_tasks(monkeypatch, tmp_path, 6)
    partition(monkeypatch, tasks=13)
    model, tasks = fit(data), plan(data).tasks
    monkeypatch.setattr("streampca._run.costs._MOST_FAN_IN", 2)
    assert (tasks, plan(data).tasks) == (16, 25)
    xr.testing.assert_equal(fit(data).to_dataset(), model.to_dataset())
