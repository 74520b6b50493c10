"""Compute a graph on the current scheduler, and hear of its tasks as they finish."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import accumulate
from types import MappingProxyType
from typing import Any, NamedTuple

import dask
import dask.threaded
import numpy as np
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client, Future, Scheduler, as_completed, worker_client

from streampca._errors import PlanError
from streampca._locations.retrying import stop_retrying
from streampca._run.blas import in_task
from streampca._run.scheduler import current_client, is_in_task

_SEGMENTS_AT_ONCE = 2


class Segment(NamedTuple):
    """Tasks that merge to one result, which `receive` is given as soon as it is made."""

    leaves: Sequence[Any]
    root: Any
    receive: Callable[[Any], None]


class Work(NamedTuple):
    """A graph, and what is wanted of its keys. Functions are called in the thread that runs it."""

    graph: Mapping[Any, Any]
    keys: Sequence[Any] = ()  # Their results are returned.
    writes: Sequence[Any] = ()  # Run for their effect.
    watched: Sequence[Any] = ()  # Tasks that others need.
    on_done: Callable[[Any], object] = id  # Given each write and watched key when it is finished.
    kept: Sequence[Any] = ()  # Left in memory where they were computed.
    segments: Sequence[Segment] = ()  # Each starts when all but one of those before it are done.
    places: Mapping[Any, float] = MappingProxyType({})  # From 0 to 1, along the row of workers.
    homes: Mapping[Any, str | None] = MappingProxyType({})  # Workers, for any that have their own.
    threads: int | None = None  # Local ones.


def run(work: Work) -> tuple[Sequence[Any], dict[Any, Any]]:
    """Return the results of the keys, and graph nodes that stand for what was kept."""
    if (client := current_client()) is None:
        return _run_here(work)
    # A task that waits for others must give up its thread, or they might never get one.
    with worker_client() if is_in_task() else nullcontext(), ExitStack() as releasing:
        return _OnCluster(client, work, releasing).run()


def _nothing(*_: object) -> None:
    return None


def _first(value: Any, *_: object) -> Any:
    return value


def _marker(key: Any, *others: Any) -> Task:
    """Return an empty task that follows a key, and so does not keep its result in memory."""
    return Task((f"done-{key[0]}", *key[1:]), _nothing, *map(TaskRef, (key, *others)))


def _run_here(work: Work) -> tuple[Sequence[Any], dict[Any, Any]]:
    get, n_keys = get_scheduler() or dask.threaded.get, len(work.keys)
    graph, ends = dict(work.graph), list[Any]()
    for leaves, root, _ in work.segments:
        for key in leaves if len(ends) >= _SEGMENTS_AT_ONCE else ():
            graph[key] = Task(key, _first, graph[key], TaskRef(ends[-_SEGMENTS_AT_ONCE]))
        end = _marker(root, *ends[-1:])
        graph[end.key] = end
        ends.append(end.key)
    watched = {*work.watched, *work.writes}
    receivers = {segment.root: segment.receive for segment in work.segments}

    def posttask(key: Any, result: Any, *_: Any) -> None:
        if key in watched:
            work.on_done(key)
        if key in receivers:
            receivers.pop(key)(result)

    has_own_pool = isinstance(get, partial)  # An executor was given as the scheduler.
    settings = {"num_workers": work.threads} if work.threads and not has_own_pool else {}
    with in_task(), Callback(posttask=posttask) if watched or receivers else nullcontext():
        try:
            found = get(graph, [*work.keys, *work.kept, *work.writes, *ends], **settings)
        except (KeyboardInterrupt, SystemExit):
            stop_retrying()
            raise
    if receivers:
        raise PlanError(
            "This Dask scheduler did not report its finished tasks, which a checkpoint needs. "
            "Use Dask's threads or a distributed Client, or pass no checkpoint."
        )
    return found[:n_keys], {key: DataNode(key, x) for key, x in zip(work.kept, found[n_keys:])}


class _OnCluster:
    """Dask computes again whatever died with a worker and is still wanted, and all that it came
    from. So a future is released as soon as it is finished, and no segment refers to another.
    """

    def __init__(self, client: Client, work: Work, releasing: ExitStack) -> None:
        self._client, self._work, self._releasing = client, work, releasing
        self._awaited, self._watched = as_completed(), set(work.watched)
        self._silent = {key: key for key in work.writes}  # Whose results are not fetched.

    def run(self) -> tuple[Sequence[Any], dict[Any, Any]]:
        work = self._work
        if work.segments:
            self._run_segments()
            return [], {}
        kept = self._submit(work.graph, [*work.keys, *work.writes], work.watched, work.kept)
        found = dict(self._results())
        self._releasing.pop_all()  # Only what is kept has not been released.
        return [found[key] for key in work.keys], kept

    def _run_segments(self) -> None:
        graph, segments = self._work.graph, self._work.segments
        operands = {key: node for key, node in graph.items() if isinstance(node, DataNode)}
        graph = {**graph, **self._submit(operands, [], [], [*operands])}
        unfinished, n_started = dict[Any, int](), 0

        def start_more() -> None:
            nonlocal n_started
            oldest = min(unfinished.values(), default=n_started)
            for leaves, root, _ in segments[n_started : oldest + _SEGMENTS_AT_ONCE]:
                watched = [key for key in leaves if key in self._watched]
                self._submit(cull(graph, [root])[0], [root], watched, [])
                unfinished[root], n_started = n_started, n_started + 1

        start_more()
        for root, result in self._results():
            segments[unfinished.pop(root)].receive(result)
            del result
            start_more()

    def _submit(
        self, graph: Mapping[Any, Any], keys: list[Any], watched: Sequence[Any], kept: Sequence[Any]
    ) -> dict[Any, Future]:
        """Start a graph, behind those before it, and return the futures of what is kept."""
        markers = [_marker(key) for key in watched]
        self._silent |= {marker.key: key for marker, key in zip(markers, watched)}
        graph = {**graph, **{marker.key: marker for marker in markers}}
        wanted = [*kept, *keys, *(marker.key for marker in markers)]
        places = {key: self._work.places[key] for key in graph if key in self._work.places}
        with warnings.catch_warnings(), _placing(self._client, places, self._work.homes):
            # Large operands are in the graph once. Scattered, they would die with their worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = self._client.get(graph, wanted, sync=False, fifo_timeout="0s")
        for future in futures:  # A traceback would keep them, and so the job, alive.
            self._releasing.callback(future.release)
        self._awaited.update(futures[len(kept) :])
        return dict(zip(kept, futures))

    def _results(self) -> Iterator[tuple[Any, Any]]:
        # Whatever a scheduler in this process can reach, so can we, with one copy fewer.
        is_beside = isinstance(getattr(self._client.cluster, "scheduler", None), Scheduler)
        for batch in self._awaited.batches():
            for future in batch:
                if future.status != "finished":
                    future.result()
                if future.key in self._silent:
                    future.release()
                    self._work.on_done(self._silent[future.key])
            fetched = [future for future in batch if future.key not in self._silent]
            results = self._client.gather(fetched, direct=is_beside or None) if fetched else []
            for future in fetched:
                future.release()
            for future in fetched:
                yield future.key, results.pop(0)


def _placing(
    client: Client, places: Mapping[Any, float], own: Mapping[Any, str | None]
) -> AbstractContextManager[Any]:
    """Share tasks out by the workers' threads. One that falls idle may still take another's."""
    if not places or dask.get_annotations().keys() & {"workers", "resources"}:  # The user's own.
        return nullcontext()
    workers = sorted(client.scheduler_info(n_workers=-1)["workers"].items())
    edges = list(accumulate(worker["nthreads"] for _, worker in workers))
    if len(workers) < 2:
        return nullcontext()
    numbers = np.searchsorted(edges, np.multiply([*places.values()], edges[-1]), "right")
    homes = defaultdict(
        list, {key: [own.get(key) or workers[i][0]] for key, i in zip(places, numbers)}
    )
    return dask.annotate(workers=homes.__getitem__, allow_other_workers=True)
