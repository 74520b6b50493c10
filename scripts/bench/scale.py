"""Memory limits, planning, clusters and object stores."""

import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import zarr

from bench import fits
from bench.measure import AFTERWARDS, Bench, Result, Run
from bench.workloads import K, prepared


def repeated(store: Path, times: int, folder: Path) -> Path:
    """Return a store of the same rows many times over, as hard links."""
    longer = folder / f"{store.stem}-{times}.zarr"
    if not longer.exists():
        x = zarr.open_array(store / "x", mode="r")
        settings = {"chunks": x.chunks, "dtype": x.dtype}
        names, shape = x.metadata.dimension_names, (x.shape[0] * times, *x.shape[1:])
        zarr.create_array(longer, name="x", shape=shape, dimension_names=names, **settings)
        for i in range(x.cdata_shape[0] * times):
            rows = store / f"x/c/{i % x.cdata_shape[0]}"
            shutil.copytree(rows, longer / f"x/c/{i}", copy_function=os.link)
    return longer


def memory_suite(bench: Bench) -> None:
    from streampca import plan

    print("\nmemory above the idle process")
    limits = {
        "tall": "200MB",
        "fat": "300MB",
        "wide": "400MB",
        "wide-by-time": "500MB",
        "square": "600MB",
    }
    for name, limit in [
        (x, limit) for x in bench.workloads if x in limits for limit in (limits[x], None)
    ]:
        store, _ = prepared(bench.folder, name)
        planned = plan(fits.opened(store), n_components=K, memory_limit=limit)
        result = bench.once(partial(fits.streampca, store, memory_limit=limit))
        assert isinstance(result, Result), result
        used = result.peak_bytes - result.idle_bytes
        print(
            f"  {name:14}{planned.solver:12}limit {limit or 'default':8}{used >> 20:5} MiB, "
            f"{used / planned.memory_limit:.2f} of the limit, {used / planned.peak_bytes:.2f} of "
            f"the forecast, {result.seconds:.1f} s"
        )
    store, _ = prepared(bench.folder, "narrow")
    for solver in ("covariance", "svd"):
        stores = {"1×": store, "10×": repeated(store, 10, bench.folder)}
        cases = {
            name: partial(fits.streampca, path, solver=solver) for name, path in stores.items()
        }
        bench.compare(f"ten times the samples of narrow, {solver}", cases)


def _empty_store(path: Path, n_chunks: int, rows: int) -> Path:
    shape, names = (n_chunks * rows, 256), ("sample", "feature")
    zarr.create_array(
        path,
        name="x",
        shape=shape,
        chunks=(rows, 256),
        dtype="f4",
        dimension_names=names,
        overwrite=True,
    )
    return path


def _plan(store: Path) -> Run:
    from streampca import plan

    data = fits.opened(store)
    return lambda: f"{plan(data, n_components=K).tasks:,} tasks"


def _launch(role: str, *options: str) -> subprocess.Popen[bytes]:
    words = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--no-dashboard", *options]
    process = AFTERWARDS.enter_context(subprocess.Popen(words, stderr=subprocess.DEVNULL))
    AFTERWARDS.callback(process.terminate)
    return process


def _many_chunks(store: Path) -> Run:
    from distributed import Client, get_task_stream

    from streampca import fit

    file = str(store.with_name("scheduler.json"))
    scheduler = _launch("scheduler", "--host", "127.0.0.1", "--port", "0", "--scheduler-file", file)
    for _ in range(2):
        _launch("worker", "--nthreads", "1", "--scheduler-file", file)
    AFTERWARDS.enter_context(Client(scheduler_file=file)).wait_for_workers(2)
    data = fits.opened(store)
    fit(data[:1000], n_components=K)

    def run() -> str:
        start = time.time()
        with get_task_stream() as stream:
            fit(data, n_components=K)
        first = min(step["start"] for task in stream.data for step in task["startstops"])
        status = Path(f"/proc/{scheduler.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) >> 10
        return f"first task after {first - start:.2f} s; scheduler's peak {peak} MiB"

    return run


def planning_suite(bench: Bench) -> None:
    store = _empty_store(bench.folder / "million.zarr", 10**6, 10**4)
    bench.compare("plan 10 TB in a million chunks", {"streampca": partial(_plan, store)})
    small = bench.folder / "small.zarr"
    if not small.exists():
        values = np.random.default_rng(0).standard_normal((6400, 256), "f4")
        zarr.create_array(
            small, name="x", data=values, chunks=(64, 256), dimension_names=("sample", "feature")
        )
    bench.compare(
        "fit 100,000 chunks on a cluster",
        {"streampca": partial(_many_chunks, repeated(small, 1000, bench.folder))},
    )


def _on_workers(store: Path, count: int) -> Run:
    from distributed import Client

    from streampca import fit

    client = Client(n_workers=count, threads_per_worker=1, dashboard_address=None)
    AFTERWARDS.enter_context(client)
    fit(fits.opened(store)[:, :64], n_components=K)  # The workers' imports are not timed.
    return fits.streampca(store)


def _checkpointed(store: Path, checkpoint: Path) -> Run:
    shutil.rmtree(checkpoint, ignore_errors=True)
    return fits.streampca(store, checkpoint=checkpoint)


def cluster_suite(bench: Bench) -> None:
    store, truth = prepared(bench.folder, "fat")
    bench.compare(
        "fat on worker processes",
        {f"{n} workers": partial(_on_workers, store, n) for n in (2, 1)},
        truth,
    )
    for name, times in (("fat", 1), ("tall", 8)):
        store = repeated(prepared(bench.folder, name)[0], times, bench.folder)
        cases = {
            "without": partial(fits.streampca, store),
            "with": partial(_checkpointed, store, bench.folder / "checkpoint"),
        }
        bench.compare(f"a checkpoint, on {times} × {name}", cases)
