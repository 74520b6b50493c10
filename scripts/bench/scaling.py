"""What would bind on many cores: idle workers, bytes between them, and the size of a plan."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np

from bench.archives import ARCHIVES
from bench.measure import AFTERWARDS, Bench, Run
from bench.workloads import K

_CHUNKS_EACH = 32  # For each worker or thread.


def _waiting(n_chunks: int, seconds: float) -> da.Array:
    """Return an array whose reads only wait, and three times as long on worker 0."""
    from distributed import get_worker

    from streampca._locations.location import Folder, Input
    from streampca._matrix.source import Source, as_dask

    class Waiting(Source):
        def read(self, box: Any) -> np.ndarray:
            try:
                is_slow = get_worker().name == 0
            except ValueError:
                is_slow = False
            time.sleep(seconds * (3 if is_slow else 1))
            return np.random.default_rng(box[0].start).random((box[0].stop - box[0].start, 2), "f4")

    source = Waiting((n_chunks << 14, 2), "f4", (1 << 14, 2), is_fixed=True)
    # The planner is told what such a wait would read, and a checkpoint what shows a change.
    source.overread, source.inputs = 100, (Input(Folder(__file__)),)
    return as_dask(source, "waiting")


def _efficiency(workers: int, threads: int, seconds: float, checkpoint: Path | None) -> Run:
    from distributed import Client

    from streampca import fit

    if workers:
        # The scheduler is real. Its workers share this process, as 128 would not fit beside it.
        quiet = {"worker.profile.enabled": False, "admin.system-monitor.interval": "60s"}
        dask.config.set({f"distributed.{k}": x for k, x in quiet.items()})
        settings = {"threads_per_worker": 1, "processes": False, "dashboard_address": None}
        AFTERWARDS.enter_context(Client(n_workers=workers, memory_limit=0, **settings))
    dask.config.set(num_workers=threads)
    n_chunks = _CHUNKS_EACH * (workers or threads)
    data, speed = _waiting(n_chunks, seconds), workers - 2 / 3 if workers else threads
    if checkpoint:
        shutil.rmtree(checkpoint, ignore_errors=True)

    def run() -> str:
        start = time.perf_counter()
        fit(data, solver="covariance", checkpoint=checkpoint)
        return f"{n_chunks * seconds / speed / (time.perf_counter() - start):.0%} of the ideal"

    return run


def _traffic(store: Path) -> Run:
    from distributed import Client

    from streampca import fit, open_data

    settings = {"threads_per_worker": 1, "dashboard_address": None}
    AFTERWARDS.enter_context(Client(n_workers=4, **settings))
    data = open_data(store)

    def sent() -> int:
        lines = Path("/proc/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")

    def run() -> str:
        before = sent()
        fit(data, sample_dims="time", n_components=20, memory_limit="1GiB")
        return f"{(sent() - before) / data.nbytes:.0%} of the data crossed between processes"

    return run


def _hourly_maps(driver_memory: float) -> Run:
    from streampca import plan
    from streampca._matrix.source import Source, as_dask
    from streampca._run import scheduler
    from streampca._run.plan import Resources

    scheduler.resources = lambda *_: Resources(int(20e9), int(driver_memory), 4, 128)
    data = as_dask(Source((394_000, 721, 1440), "f4", (1, 721, 1440), is_fixed=True), "hourly")

    def run() -> str:
        found = plan(data, sample_dims=0, n_components=K)
        return (
            f"at most {found.tasks:,} tasks; {found.peak_driver_bytes / 1e9:.1f} GB on the driver"
        )

    return run


def scaling_suite(bench: Bench) -> None:
    for name, size in {"128 workers": (128, 1, 1.0), "64 threads": (0, 64, 0.25)}.items():
        places = {"no checkpoint": None, "checkpoint": bench.folder / "scaling-checkpoint"}
        cases = {key: partial(_efficiency, *size, place) for key, place in places.items()}
        bench.compare(f"reads that only wait, on {name}", cases)


def traffic_suite(bench: Bench) -> None:
    folder = bench.folder / f"archives-{bench.shrink}" / "reanalysis"
    if not folder.exists():
        folder.mkdir(parents=True)
        ARCHIVES["reanalysis"].make(folder, bench.shrink)
    bench.compare(
        "reanalysis on four workers", {"loopback": partial(_traffic, folder / "data.zarr")}
    )
    cases = {f"{size} GB on the driver": partial(_hourly_maps, size * 1e9) for size in (14, 6)}
    bench.compare("planning 394,000 maps of 721 × 1,440 for 512 cores", cases)
