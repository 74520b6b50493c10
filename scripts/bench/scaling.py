"""What would bind on many cores: idle workers, bytes between them, and the size of a plan."""

import asyncio
import json
import logging
import shutil
import time
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np

from bench import archives
from bench.measure import AFTERWARDS, Bench, Run
from bench.scale import repeated

_CHUNKS_EACH = 32  # For each worker or thread.
_QUIET = {  # Watching so many workers would take the processor from the scheduler.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.interval": "60s",
    "distributed.admin.tick.interval": "1s",
}


def _is_slow(dask_worker: Any) -> bool:
    return bool(dask_worker.name == 0)


def _waiting(n_chunks: int, seconds: float) -> da.Array:
    """Return an array whose reads only wait, and three times as long on one worker."""
    from distributed import get_worker

    from streampca._locations.location import Folder, Input
    from streampca._matrix.source import Source, as_dask

    class Waiting(Source):
        def decode(self, box: Any, fetch: Any) -> np.ndarray:
            try:
                is_slow = _is_slow(get_worker())
            except ValueError:
                is_slow = False
            time.sleep(seconds * (3 if is_slow else 1))
            return np.random.default_rng(box[0].start).random((box[0].stop - box[0].start, 2), "f4")

    source = Waiting((n_chunks << 14, 2), "f4", (1 << 14, 2), is_fixed=True)
    # The planner is told what such a wait would read, and a checkpoint what shows a change.
    source.overread, source.inputs = 100, (Input(Folder(__file__)),)
    return as_dask(source, "waiting")


def _serve(address: str, names: range) -> None:
    """Run many workers in this process, as one for each would not fit in memory."""
    from distributed import Worker

    async def serve() -> None:
        settings = {"nthreads": 1, "memory_limit": 0, "dashboard": False, "host": "127.0.0.1"}
        workers = await asyncio.gather(*(Worker(address, name=i, **settings) for i in names))
        await asyncio.gather(*(worker.finished() for worker in workers))

    dask.config.set(_QUIET)
    logging.disable(logging.ERROR)
    asyncio.run(serve())


def _efficiency(workers: int, threads: int, seconds: float, checkpoint: Path | None) -> Run:
    from distributed import Client

    from streampca import fit

    if workers:
        dask.config.set(_QUIET)
        client = AFTERWARDS.enter_context(Client(n_workers=0, dashboard_address=None))
        for names in (range(first, workers, 2) for first in (0, 1)):
            host = get_context("spawn").Process(
                target=_serve, args=(client.scheduler.address, names)
            )
            host.start()
            AFTERWARDS.callback(host.kill)
        client.wait_for_workers(workers)
        assert sum(client.run(_is_slow).values()) == 1
        fit(np.eye(9))  # The workers' imports are not timed.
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
        model = fit(data, sample_dims="time", n_components=20, memory_limit="1GiB")
        n_bytes, reads = sent() - before, json.loads(model.to_dataset().attrs["facts"])["reads"]
        return f"{n_bytes / 1e6:.0f} MB, or {n_bytes / data.nbytes:.1%} of the data; {reads} reads"

    return run


def _hourly_maps(k: int) -> Run:
    from streampca import plan
    from streampca._matrix.source import Source, as_dask
    from streampca._run import scheduler
    from streampca._run.plan import Resources

    scheduler.resources = lambda *_: Resources(int(20e9), int(14e9), 4, 128)
    data = as_dask(Source((394_000, 721, 1440), "f4", (1, 721, 1440), is_fixed=True), "hourly")

    def run() -> str:
        found = plan(data, sample_dims=0, n_components=k)
        return (
            f"at most {found.tasks:,} tasks; {found.peak_driver_bytes / 1e9:.1f} GB on the driver; "
            f"likely {found.likely_passes} reads"
        )

    return run


def _driver_steps() -> Run:
    """What no worker shares in three reads of those maps: a wide step, then a narrow one."""
    from streampca._math.krylov import Krylov, orthonormalise

    n, k, block, rng = 721 * 1440, 20, 112, np.random.default_rng(0)
    sketch, variances = rng.random((block, n)), 1 / np.arange(1, n + 1)

    def run() -> None:
        krylov = Krylov(n, block, 4 * block, float(np.finfo("f4").eps))
        ritz = krylov.extend(krylov.add(orthonormalise(sketch)) * variances)
        ritz = krylov.extend(krylov.add(krylov.next_vectors(ritz, np.arange(32))) * variances)
        krylov.refined(ritz, k)

    return run


def scaling_suite(bench: Bench) -> None:
    cases = {f"{k} modes": partial(_hourly_maps, k) for k in (10, 20)}
    bench.compare("planning 394,000 maps of 721 × 1,440 for 512 cores", cases)
    bench.compare("the driver's share of that fit", {"20 modes": _driver_steps})
    sizes = {
        "128 workers, 1 s each": (128, 1, 1.0),
        "128 workers, 2 s each": (128, 1, 2.0),  # Here Dask's own work weighs half as much.
        "64 threads, 0.25 s each": (0, 64, 0.25),
    }
    for name, size in sizes.items():
        places = {"no checkpoint": None, "checkpoint": bench.folder / "scaling-checkpoint"}
        cases = {key: partial(_efficiency, *size, place) for key, place in places.items()}
        bench.compare(f"reads that only wait, on {name}", cases)


def traffic_suite(bench: Bench) -> None:
    store = archives.made(bench, "reanalysis") / "data.zarr"
    stores = {"as it is": store, "ten times the samples": repeated(store, 10, bench.folder)}
    cases = {name: partial(_traffic, each) for name, each in stores.items()}
    bench.compare("bytes between processes, for reanalysis on four workers", cases)
