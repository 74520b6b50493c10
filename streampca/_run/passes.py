"""Run the passes of a job: a tree of tasks for each segment, then a running total."""

import uuid
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial, reduce
from itertools import count
from typing import Any, Protocol

from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef

from streampca._math.arrays import Floats
from streampca._run import scheduler
from streampca._run.blas import in_task
from streampca._run.plan import Cut, Schedule
from streampca._run.progress import progress_bar

Check = Callable[[Any], None]  # Raises as soon as a partial result dooms the job.
# Segments this long are for many threads, most of which would wait for the slowest at each end.
_WORTH_OVERLAPPING = 64


class Journal(Protocol):
    """Where a job's entries, each a pass or an operand, outlive the process."""

    def recall(self, kind: str, number: int) -> tuple[int, Any] | None:
        """Return how many tasks were done, and their result."""

    def record(self, kind: str, number: int, n_tasks: int, result: Any) -> None:
        """Store an entry, and forget those after it."""


class Reading(Protocol):
    """One read of the data. It is a single node of the graph, which every task refers to."""

    @property
    def cut(self) -> Cut: ...

    def __call__(self, task: int, *chunks: Any) -> Any:
        """Return a task's result, which has a `merge` method."""

    def keys(self, task: int) -> list[Any]:
        """Return the chunks that Dask must compute for a task."""


class Passes:
    """The reads of one job, in order. The order of every merge is fixed, so reruns agree."""

    def __init__(
        self, schedule: Schedule, journal: Journal | None, progress: bool | None, reads: int = 0
    ) -> None:
        self.schedule, self.count, self.reads = (
            schedule,
            reads,
            reads,
        )  # Of the matrix; of the input.
        self._cache: dict[Any, Any] = {}  # Graph nodes that stand for chunks in memory.
        self._has_read = False
        self._journal, self._progress, self._numbers = journal, progress, count(1)

    def keep(self, operand: Floats) -> Floats:
        """Return an operand as it was when this job first got here.

        Another machine's LAPACK may flip a vector's sign, which would spoil a half-done pass.
        """
        if self._journal is None:
            return operand
        number = next(self._numbers)
        recalled = self._journal.recall("operand", number)
        # With another max_passes or tol, an iteration ends elsewhere and needs other operands.
        if recalled and recalled[1].shape == operand.shape:
            return recalled[1]
        self._journal.record("operand", number, 0, operand)
        return operand

    def aside(self, cut: Cut) -> "Passes":
        """Return passes over other data, which share the journal and are counted apart."""
        other = copy(self)
        other.schedule, other.reads = self.schedule._replace(free_cut=cut, cached_bytes=0), 0
        return other

    def release(self) -> None:
        """Free the cache, which a traceback might otherwise keep alive."""
        self._cache.clear()

    def run(
        self,
        label: str,
        reading: Reading,
        n_bytes: float,
        chunk_graph: Callable[[], Mapping[Any, Any]],
        check: Check | None,
    ) -> Any:
        number, cut, journal = next(self._numbers), reading.cut, self._journal
        caches = self.schedule.cached_bytes > 0
        self.count += 1
        self.reads += (not self._has_read) if caches else cut.reads
        self._has_read = True
        done, total = (journal and journal.recall("pass", number)) or (0, None)
        share = n_bytes * cut.reads // cut.tasks
        # Dask would compute the chunks of every segment at once, as nothing holds those back.
        overlaps = bool(journal) and not reading.keys(0) and cut.segment_tasks >= _WORTH_OVERLAPPING
        is_stepwise = self.schedule.holds_segments or (journal and not overlaps)
        step, arrived = cut.segment_tasks if is_stepwise else cut.tasks, {}

        def receive(tasks: range, part: Any) -> None:
            nonlocal done, total
            arrived[tasks.start] = tasks.stop, part
            while done in arrived:
                done, part = arrived.pop(done)
                total = part if total is None else _merge(check, total, part)
                if journal:
                    journal.record("pass", number, done, total)

        with progress_bar(label, share * cut.tasks, share * done, self._progress) as bar:
            for first in range(done, cut.tasks, step):
                tasks = range(first, min(first + step, cut.tasks))
                graph, roots, leaves = _tree(reading, tasks, check, overlaps)
                chunks = {key for task in tasks for key in reading.keys(task)}
                if fresh := [key for key in chunks if key not in self._cache]:
                    graph |= cull(chunk_graph(), fresh)[0]
                graph |= {key: self._cache[key] for key in chunks & self._cache.keys()}
                parts, kept = scheduler.run_and_keep(
                    graph,
                    [_end_of(root) if overlaps else root for root in roots],
                    fresh * caches,
                    [] if bar.disable else leaves,
                    lambda _: bar.update(share),
                    self.schedule.threads,
                    {root: partial(receive, own) for root, own in roots.items() if overlaps},
                )
                self._cache |= kept
                if not overlaps:
                    receive(tasks, parts[0])
                del parts
        return total


def _end_of(root: Any) -> Any:
    return (f"end-{root[0]}", *root[1:])


def _tree(
    reading: Reading, tasks: range, check: Check | None, overlaps: bool
) -> tuple[dict[Any, Any], dict[Any, range], Any]:
    """Return a graph, its roots with the tasks that each covers, and its leaves.

    If segments overlap, each has a root, and starts once the one before last has ended.
    """
    token, size = uuid.uuid4().hex, reading.cut.segment_tasks
    shared, checker = TaskRef(f"pass-{token}"), TaskRef(f"check-{token}")
    graph: dict[Any, Any] = {
        ref.key: DataNode(ref.key, value) for ref, value in ((shared, reading), (checker, check))
    }

    def merged(a: Any, b: Any) -> Any:
        key = (f"merge-{token}", len(graph))
        graph[key] = Task(key, _merge, checker, TaskRef(a), TaskRef(b))
        return key

    leaves, roots = [(f"read-{token}", task) for task in tasks], dict[Any, range]()
    for first in range(0, len(tasks), size):
        keys, own = leaves[first : first + size], tasks[first : first + size]
        gate = TaskRef(_end_of(list(roots)[-2])) if overlaps and len(roots) > 1 else None
        for key, task in zip(keys, own):
            chunks = map(TaskRef, reading.keys(task))
            graph[key] = Task(key, _read, gate, checker, shared, task, *chunks)
        roots[root := _branch(keys, merged)] = own
        if overlaps:
            graph[_end_of(root)] = Task(_end_of(root), scheduler.nothing, TaskRef(root))
    return graph, roots if overlaps else {reduce(merged, roots): tasks}, leaves


def _branch(keys: list[Any], merged: Callable[[Any, Any], Any]) -> Any:
    """As a closure it would be a cycle, and keep the graph's data until a garbage collection."""
    half = len(keys) // 2
    return merged(_branch(keys[:half], merged), _branch(keys[half:], merged)) if half else keys[0]


def _read(_gate: None, check: Check | None, reading: Reading, task: int, *chunks: Any) -> Any:
    with in_task():
        result = reading(task, *chunks)
    if check and result is not None:
        check(result)
    return result


def _merge(check: Check | None, a: Any, b: Any) -> Any:
    """A task whose chunks were all empty has no result."""
    if a is None or b is None:
        return b if a is None else a
    with in_task():
        result = a.merge(b)
    if check:
        check(result)
    return result
