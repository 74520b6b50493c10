"""The graph of a pass: tasks that read, and a tree that merges their results in a fixed order."""

import uuid
from collections.abc import Callable
from functools import reduce
from typing import Any, Protocol

from dask.task_spec import DataNode, Task, TaskRef

from streampca._run.blas import in_task
from streampca._run.plan import Partition

Check = Callable[[Any], None]  # Raises as soon as a partial result dooms the job.


class Reading(Protocol):
    """One read of the data. It is a single node of the graph, which every task refers to."""

    @property
    def partition(self) -> Partition: ...

    @property
    def gathered(self) -> tuple[Any, ...]:
        """The keys of any tasks that load the chunks for all the others."""

    def __call__(self, task: int, *chunks: Any) -> Any:
        """Return a task's result, which has a `merge` method."""

    def keys(self, task: int) -> list[Any]:
        """Return the chunks that Dask must compute for a task."""


class Tree:
    """Each segment has a root. The order of all merges is fixed by the cut."""

    def __init__(self, reading: Reading, tasks: range, check: Check | None) -> None:
        self._token, self._fan_in = uuid.uuid4().hex, reading.partition.fan_in
        # Dask queues a group of tasks, and so spares a slow worker, only if the groups that it
        # waits for are small. A tuple's first item names its group; strings would be lumped.
        shared, self._check = (TaskRef((f"{name}-{self._token}", 0)) for name in ("pass", "check"))
        self.graph: dict[Any, Any] = {
            shared.key: DataNode(shared.key, reading),
            self._check.key: DataNode(self._check.key, check),
        }
        size = reading.partition.segment_tasks
        self.leaves = [(f"read-{self._token}", i) for i in tasks]
        self.roots: dict[Any, list[Any]] = {}  # With the leaves of each.
        self.places: dict[Any, float] = {}  # How far through its segment each task lies.
        for first in range(0, len(tasks), size):
            leaves = self.leaves[first : first + size]
            for position, key in enumerate(leaves):
                chunks = map(TaskRef, reading.keys(key[1]))
                self.graph[key] = Task(key, _read, self._check, shared, key[1], *chunks)
                self.places[key] = (position + 0.5) / len(leaves)
            self.roots[self._branch(leaves)] = leaves

    def join_roots(self) -> Any:
        """Add the merges of a running total, and return the key of the last."""
        return reduce(self._merged, self.roots)

    def _branch(self, keys: list[Any]) -> Any:
        if len(keys) <= self._fan_in:
            return self._merged(*keys) if len(keys) > 1 else keys[0]
        return self._merged(*map(self._branch, _halves(keys)))

    def _merged(self, *parts: Any) -> Any:
        key = (f"merge-{self._token}", len(self.graph))
        self.graph[key] = Task(key, merge, self._check, *map(TaskRef, parts))
        self.places[key] = self.places[parts[0]]  # Or Dask would move both to a less busy worker.
        return key


def merge(check: Check | None, *parts: Any) -> Any:
    """Merge half with half, so the bits do not depend on how many parts one task is given.

    A task whose chunks were all empty has no result.
    """
    if len(parts) == 1:
        return parts[0]
    a, b = (merge(check, *half) for half in _halves(parts))
    if a is None or b is None:
        return b if a is None else a
    with in_task():
        result = a.merge(b)
    if check:
        check(result)
    return result


def _halves(items: Any) -> tuple[Any, Any]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def _read(check: Check | None, reading: Reading, task: int, *chunks: Any) -> Any:
    with in_task():
        result = reading(task, *chunks)
    if check and result is not None:
        check(result)
    return result
