"""Compute a graph on the current scheduler, and hear of its tasks as they finish."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from types import MappingProxyType
from typing import Any, NamedTuple

import dask
import dask.threaded
import numpy as np
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client, Scheduler, as_completed, worker_client

from streampca._run.blas import in_task
from streampca._run.scheduler import current_client, is_in_task


class Work(NamedTuple):
    """A graph, and what is wanted of its keys. Functions are called in the thread that runs it."""

    graph: Mapping[Any, Any]
    keys: Sequence[Any]  # Their results are returned.
    watched: Sequence[Any] = ()  # `on_done` is given each of these keys when it is finished.
    on_done: Callable[[Any], object] = id
    receivers: Mapping[Any, Callable[[Any], None]] = MappingProxyType({})  # Of results, at once.
    kept: Sequence[Any] = ()  # Left in memory where they were computed.
    places: Mapping[Any, float] = MappingProxyType({})  # From 0 to 1, along the row of workers.
    priorities: Mapping[Any, int] = MappingProxyType({})  # On a cluster. The rest have 0.
    threads: int | None = None  # Local ones.


def run(work: Work) -> tuple[Sequence[Any], dict[Any, Any]]:
    """Return the results of the keys, and graph nodes that stand for what was kept."""
    if (client := current_client()) is None:
        return _run_here(work)
    # A task that waits for others must give up its thread, or they might never get one.
    with worker_client() if is_in_task() else nullcontext():
        return _run_on_cluster(client, work)


def nothing(*_: object) -> None:
    return None


def _run_here(work: Work) -> tuple[Sequence[Any], dict[Any, Any]]:
    get, watched, n_keys = get_scheduler() or dask.threaded.get, set(work.watched), len(work.keys)

    def posttask(key: Any, result: Any, *_: Any) -> None:
        if key in watched:
            work.on_done(key)
        if key in work.receivers:
            work.receivers[key](result)

    has_own_pool = isinstance(get, partial)  # An executor was given as the scheduler.
    settings = {"num_workers": work.threads} if work.threads and not has_own_pool else {}
    with in_task(), Callback(posttask=posttask) if watched or work.receivers else nullcontext():
        found = get(work.graph, [*work.keys, *work.kept], **settings)
    return found[:n_keys], {key: DataNode(key, x) for key, x in zip(work.kept, found[n_keys:])}


def _run_on_cluster(client: Client, work: Work) -> tuple[Sequence[Any], dict[Any, Any]]:
    # A future pins its result in memory, so the watched tasks are followed through empty ones.
    ticks = {(f"done-{key[0]}", *key[1:]): key for key in work.watched}
    graph = {**work.graph, **{x: Task(x, nothing, TaskRef(key)) for x, key in ticks.items()}}
    with warnings.catch_warnings(), _placing(client, work.places), _ranking(work.priorities):
        # Large operands are in the graph once. Scattered, they would die with their worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        futures = client.get(graph, [*work.keys, *ticks, *work.receivers, *work.kept], sync=False)
    n_awaited = len(futures) - len(work.kept)
    # Whatever a scheduler in this process can reach, so can we, with one copy fewer.
    is_beside = isinstance(getattr(client.cluster, "scheduler", None), Scheduler)
    gather = partial(client.gather, direct=is_beside or None)
    try:
        for future in as_completed(futures[:n_awaited]):
            if future.status != "finished":
                future.result()
            if future.key in ticks:
                work.on_done(ticks[future.key])
            if future.key in work.receivers:
                work.receivers[future.key](gather(future))
                future.release()
        results = gather(futures[: len(work.keys)])
        futures, held = futures[:n_awaited], futures[n_awaited:]
        return results, dict(zip(work.kept, held))
    finally:
        for future in futures:  # A traceback would keep them, and so the job, alive.
            future.release()


def _ranking(priorities: Mapping[Any, int]) -> AbstractContextManager[Any]:
    if not priorities or "priority" in dask.get_annotations():  # The user's own.
        return nullcontext()
    return dask.annotate(priority=defaultdict(int, priorities).__getitem__)


def _placing(client: Client, places: Mapping[Any, float]) -> AbstractContextManager[Any]:
    """Share tasks out by the workers' threads. One that falls idle may still take another's."""
    if not places or dask.get_annotations().keys() & {"workers", "resources"}:  # The user's own.
        return nullcontext()
    workers = sorted(client.scheduler_info(n_workers=-1)["workers"].items())
    edges = list(accumulate(worker["nthreads"] for _, worker in workers))
    if len(workers) < 2:
        return nullcontext()
    numbers = np.searchsorted(edges, np.multiply([*places.values()], edges[-1]), "right")
    homes = defaultdict(list, {key: [workers[i][0]] for key, i in zip(places, numbers)})
    return dask.annotate(workers=homes.__getitem__, allow_other_workers=True)
