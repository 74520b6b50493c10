"""Where graphs run: on the current `distributed` client, or else on local threads."""

import os
import pkgutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import dask
import dask.local
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client, as_completed, get_worker, warn
from distributed.system import MEMORY_LIMIT

from streampca._errors import PlanError, StorageError, listing
from streampca._run import gpu
from streampca._run.blas import in_task
from streampca._run.plan import Resources
from streampca._version import VERSION

_SHARE_OF_MACHINE = 0.6  # MEMORY_LIMIT already allows for containers and batch jobs.
_SHARE_OF_WORKER = 0.6  # Where a worker starts to spill to disk.


def current_client() -> Client | None:
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


def resources(memory_limit: int | None, on_gpu: bool = False) -> Resources:
    here = int(MEMORY_LIMIT * _SHARE_OF_MACHINE)
    segment_tasks = dask.config.get("streampca.segment-tasks", None)
    client = current_client()
    if client is None:
        is_serial = get_scheduler() is dask.local.get_sync
        threads = 1 if is_serial else dask.config.get("num_workers", None) or CPU_COUNT
        memory = memory_limit or here
        if on_gpu and gpu.absence() is None:
            memory = min(memory, int(gpu.free_memory() * _SHARE_OF_MACHINE))
        return Resources(memory, memory_limit or here, threads, 0, segment_tasks)
    workers = list(client.scheduler_info(n_workers=-1)["workers"].values())
    limits = [int(w["memory_limit"] * _SHARE_OF_WORKER) for w in workers if w["memory_limit"]]
    memory = memory_limit or min(limits, default=here)
    threads = max((worker["nthreads"] for worker in workers), default=1)
    return Resources(memory, max(here, memory), threads, max(len(workers), 1), segment_tasks)


def check_workers(paths: Sequence[str] = (), needs_gpu: bool = False) -> None:
    """Make sure, before a long job, that whatever will run the tasks is able to."""
    client = current_client()
    if client is None:
        if needs_gpu and (reason := gpu.absence()):
            raise gpu.refuse(reason, "this machine")
        return
    # Only functions of the standard library can be sent before streampca is known to be there.
    probe = (pkgutil.resolve_name, "streampca._version:VERSION")
    versions: dict[str, Any] = client.run(*probe, on_error="return")
    try:
        versions["the scheduler"] = client.run_on_scheduler(*probe)
    except ImportError as error:
        versions["the scheduler"] = error
    for where, version in versions.items():
        if version != VERSION:
            found = f"streampca {version}" if isinstance(version, str) else "no streampca"
            raise PlanError(
                f"The cluster has {found} at {where}, and this process has {VERSION}. "
                "Install the same version for the scheduler and every worker."
            )
    for worker, hidden in client.run(_absent, paths).items():
        if hidden:
            raise StorageError(
                f"The worker at {worker} cannot see {listing(hidden, 3)}. Use a file system "
                "that all workers share under the same path, or an object store."
            )
    for worker, reason in (client.run(gpu.absence) if needs_gpu else {}).items():
        if reason:
            raise gpu.refuse(reason, f"the worker at {worker}")


def _absent(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]  # noqa: PTH110


def run(
    graph: Mapping[Any, Any],
    keys: Sequence[Any],
    watched: Sequence[Any] = (),
    on_done: Callable[[Any], object] = id,
    threads: int | None = None,
) -> Sequence[Any]:
    """Compute `keys`, calling `on_done` in this thread as each of `watched` is finished."""
    return run_and_keep(graph, keys, (), watched, on_done, threads)[0]


def run_and_keep(
    graph: Mapping[Any, Any],
    keys: Sequence[Any],
    kept: Sequence[Any],
    watched: Sequence[Any],
    on_done: Callable[[Any], object],
    threads: int | None,
) -> tuple[Sequence[Any], dict[Any, Any]]:
    """Also leave `kept` in memory where it was computed, and return graph nodes for it."""
    client = current_client()
    if client is not None:
        return _run_on_cluster(client, graph, keys, kept, watched, on_done)
    get = get_scheduler() or dask.threaded.get
    wanted = set(watched)
    callback = Callback(posttask=lambda key, *_: key in wanted and on_done(key))
    with in_task(), callback if wanted else nullcontext():
        found = get(graph, [*keys, *kept], **({"num_workers": threads} if threads else {}))
    return found[: len(keys)], {key: DataNode(key, x) for key, x in zip(kept, found[len(keys) :])}


def _run_on_cluster(
    client: Client,
    graph: Mapping[Any, Any],
    keys: Sequence[Any],
    kept: Sequence[Any],
    watched: Sequence[Any],
    on_done: Callable[[Any], object],
) -> tuple[Sequence[Any], dict[Any, Any]]:
    # A future pins its result in memory, so the watched tasks are followed through empty ones.
    ticks = {(f"done-{key[0]}", *key[1:]): key for key in watched}
    graph = {**graph, **{tick: Task(tick, _nothing, TaskRef(key)) for tick, key in ticks.items()}}
    with warnings.catch_warnings():
        # Large operands are in the graph once. Scattered, they would die with their worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        futures = client.get(graph, [*keys, *ticks, *kept], sync=False)
    n_awaited = len(futures) - len(kept)
    try:
        for future in as_completed(futures[:n_awaited]):
            if future.status != "finished":
                future.result()
            if future.key in ticks:
                on_done(ticks[future.key])
        results = client.gather(futures[: len(keys)])
        futures, held = futures[:n_awaited], futures[n_awaited:]
        return results, dict(zip(kept, held))
    finally:
        for future in futures:  # A traceback would keep them, and so the job, alive.
            future.release()


def _nothing(_: object) -> None:
    return None


def warn_driver(text: str) -> None:
    """Warn from a task, so that the user sees it even if a worker runs it."""
    try:
        get_worker()
    except ValueError:
        warnings.warn(text, stacklevel=2)
    else:
        warn(text)
