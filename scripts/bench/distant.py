"""Jobs on a bucket where each request waits, beside the floor and the peers."""

import json
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from shutil import rmtree
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, build_opener

import numpy as np
import xarray as xr
import zarr
from numcodecs import Zstd
from scipy.sparse.linalg import LinearOperator, eigsh

from bench.archives import made
from bench.bucket import options_for
from bench.distant_archives import BOX, DISTANT_ARCHIVES, DistantArchive, Span
from bench.fits import draw, on_every_core
from bench.measure import AFTERWARDS, Bench, Run

_IN_FLIGHT = 48


class Served(NamedTuple):
    folder: Path
    endpoint: str

    @property
    def archive(self) -> DistantArchive:
        return DISTANT_ARCHIVES[self.folder.name]

    @property
    def url(self) -> str:
        return f"s3://bench/{self.folder.name}/{self.archive.pattern}"

    def store(self, prefix: str = "") -> Any:
        from obstore.store import S3Store

        return S3Store(
            "bench",
            prefix=prefix or None,
            endpoint=self.endpoint,
            skip_signature=True,
            client_options={"allow_http": True},
        )

    def tally(self) -> dict[str, int]:
        return json.load(build_opener(ProxyHandler({})).open(f"{self.endpoint}/tally"))


@contextmanager
def slow_bucket(folder: Path, *flags: object) -> Iterator[str]:
    """Serve a folder from another process, and yield its endpoint."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    command = [sys.executable, Path(__file__).with_name("bucket.py"), folder, 0, *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def _streamed(job: Served, work: Callable[[np.ndarray], Any]) -> Run:
    """Return a run that gives each block of samples to `work`, with requests always in flight."""
    store, archive = job.store(), job.archive
    spans, step = archive.spans(job.folder), archive.spans_per_product
    ahead = threading.Semaphore(_IN_FLIGHT + (len(os.sched_getaffinity(0)) + 1) * step)

    def fetch(span: Span) -> Any:
        ahead.acquire()
        key = span[0].relative_to(job.folder.parent).as_posix()
        return memoryview(store.get_range(key, start=span[1], end=span[2]))

    def decode(arriving: list[Future]) -> None:
        rows = []
        while arriving:
            rows.append(archive.decode(arriving.pop().result()))
        ahead.release(len(rows))
        work(np.concatenate(rows) if len(rows) > 1 else rows[0])

    def run() -> None:
        with ThreadPoolExecutor(_IN_FLIGHT) as wire:
            runs = (spans[start : start + step] for start in range(0, len(spans), step))
            on_every_core(decode, [[wire.submit(fetch, span) for span in run] for run in runs])

    return run


def floor(job: Served) -> Run:
    """It is told what to fetch, so it lists and opens nothing."""

    def multiply(block: np.ndarray) -> None:
        if block.shape[1] <= 4096:
            np.matmul(block.T, block)
        else:  # One step of an iterative solver.
            width = 128 if job.folder.name == "maps" else 32
            np.matmul((block @ np.ones((block.shape[1], width), "f4")).T, block)

    return _streamed(job, multiply)


def _start_workers(workers: int) -> None:
    from distributed import Client

    if workers:
        client = Client(n_workers=workers, threads_per_worker=1, dashboard_address=None)
        AFTERWARDS.enter_context(client).run(exec, "import obstore, streampca._api.functions")


def streampca(job: Served, workers: int = 0, cuts_in_xarray: bool = False) -> Run:
    from streampca import fit, open_data

    _start_workers(workers)
    options = dict(job.archive.options)
    box = options.pop("select") if cuts_in_xarray else {}

    def run() -> Any:
        data = open_data(job.url, storage_options=options_for(job.endpoint)).sel(box)
        return fit(data, n_components=job.archive.k, **options).explained_variance.values

    return run


def scikit_learn(job: Served) -> Run:
    from sklearn.decomposition import PCA

    blocks: list[np.ndarray] = []
    download, model = _streamed(job, blocks.append), PCA(job.archive.k, random_state=0)
    return lambda: download() or model.fit(np.concatenate(blocks)).explained_variance_


def _opened_by_xarray(job: Served) -> xr.DataArray:
    store = zarr.storage.ObjectStore(job.store(f"{job.folder.name}/data.zarr"), read_only=True)
    data = xr.open_zarr(store)["x"]
    return data.sel(BOX) if "select" in job.archive.options else data


def xeofs(job: Served) -> Run:
    from xeofs.single import EOF

    def run() -> Any:
        data = _opened_by_xarray(job)
        data = data.assign_coords(time=np.arange(len(data)))
        return EOF(job.archive.k, random_state=0).fit(data, "time").explained_variance().values

    return run


def dask_ml(job: Served) -> Run:
    from dask_ml.decomposition import PCA

    solver = "randomized" if job.folder.name == "maps" else "full"
    model = PCA(job.archive.k, svd_solver=solver, iterated_power=2, random_state=0)

    def run() -> Any:
        data = _opened_by_xarray(job).data
        return model.fit(data.reshape(len(data), -1).rechunk(("auto", -1))).explained_variance_

    return run


def _transform_floor(job: Served) -> Run:
    store, weights = job.store(f"out/{uuid.uuid4()}"), np.ones((256, job.archive.k), "f4")
    wire = ThreadPoolExecutor(_IN_FLIGHT)

    def score(block: np.ndarray) -> None:
        wire.submit(store.put, uuid.uuid4().hex, Zstd().encode(block @ weights))

    stream = _streamed(job, score)
    return lambda: stream() or wire.shutdown()


def _transform(job: Served, workers: int = 0) -> Run:
    from streampca import fit, open_data, write

    sample = open_data(job.folder / job.archive.pattern)[:8192]
    model, reach = fit(sample, n_components=job.archive.k), options_for(job.endpoint)
    _start_workers(workers)

    def run() -> None:
        scores = model.transform(open_data(job.url, storage_options=reach))
        write(scores, f"s3://bench/out/{uuid.uuid4()}.zarr", storage_options=reach)

    return run


def _exact(folder: Path) -> np.ndarray:
    archive, rows = DISTANT_ARCHIVES[folder.name], []
    for file, start, stop in archive.spans(folder):
        rows.append(archive.decode(np.fromfile(file, "u1", stop - start, offset=start)))
    x = np.concatenate(rows, dtype=float)
    x -= x.mean(axis=0)
    short = x if len(x) < x.shape[1] else x.T
    square: Any = LinearOperator((len(short),) * 2, lambda v: short @ (v @ short), dtype=float)
    if len(short) <= 4096:
        square = short @ short.T
    return np.sort(eigsh(square, archive.k)[0])[::-1] / (len(x) - 1)


def buckets_suite(bench: Bench) -> None:
    folders = [made(bench, name, DISTANT_ARCHIVES[name].make) for name in DISTANT_ARCHIVES]
    tables = {}
    with slow_bucket(folders[0].parent, "--latency", bench.latency) as endpoint:
        for job in (Served(folder, endpoint) for folder in folders):
            if not (answer := job.folder.with_suffix(".variances.npy")).exists():
                np.save(answer, _exact(job.folder))
            cases = {"floor": floor, "streampca": streampca}
            cases["streampca, on two workers"] = partial(streampca, workers=2)
            if "select" in job.archive.options:
                cases["streampca, cut in xarray"] = partial(streampca, cuts_in_xarray=True)
            cases["scikit-learn, downloaded"] = scikit_learn
            if job.archive.pattern.endswith(".zarr"):
                cases |= {"xeofs": xeofs, "dask-ml": dask_ml}
            needed = sum(stop - start for _, start, stop in job.archive.spans(job.folder))
            results = bench.compare(
                job.folder.name,
                {who: partial(case, job) for who, case in cases.items()},
                truth := np.load(answer),
                needed,
                lambda job=job: job.tally()["bytes"],
            )
            drawn = {who: x for who, x in results.items() if not who.startswith("streampca,")}
            tables[job.folder.name] = drawn, truth
        cases = {"floor": _transform_floor, "streampca": _transform}
        cases["streampca, on two workers"] = partial(_transform, workers=2)
        tall = Served(folders[-1], endpoint)
        bench.compare("transform of tall", {who: partial(x, tall) for who, x in cases.items()})
    rmtree(folders[0].parent / "out", ignore_errors=True)
    if bench.chart:
        caption = "Time to fit from a bucket, as a multiple of a bare fetch and product."
        draw(tables, bench.chart, "floor", caption)
