"""Run a kernel over the whole matrix: a tree of tasks for each segment, then a running total."""

import uuid
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any, Protocol

import dask
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef

from streampca._math.arrays import Floats, Ints
from streampca._math.state import State
from streampca._matrix import tasks
from streampca._matrix.matrix import Matrix
from streampca._matrix.tasks import Check, Kernel, Pass
from streampca._run import scheduler
from streampca._run.plan import Strategy, Sweep
from streampca._run.progress import progress_bar


class Journal(Protocol):
    """Where partial results outlive the process."""

    def recall(self, name: str) -> tuple[int, State] | None:
        """Return how many tasks of a pass were done, and their state."""

    def record(self, name: str, n_tasks: int, state: State) -> None: ...


class Passes:
    """The reads of one job, in order. The order of every merge is fixed, so reruns agree."""

    def __init__(
        self,
        matrix: Matrix,
        strategy: Strategy,
        *,
        to_gpu: bool,
        journal: Journal | None,
        progress: bool | None,
    ) -> None:
        self.matrix, self.strategy = matrix, strategy
        self.dropped: Ints | None = None  # Rows that later passes are to read as empty.
        self.reads = 0
        self._to_gpu, self._journal, self._progress = to_gpu, journal, progress
        self._numbers = count(1)
        self.n_bytes = matrix.shape[0] * matrix.shape[1] * matrix.problem(False).value_bytes

    def strips(self, label: str, kernel: Kernel, check: Check | None = None) -> State:
        """Run a kernel on whole rows or whole columns, as the strategy has it."""
        return self._run(label, self.strategy.strips, kernel, check)

    def tiles(self, label: str, kernel: Kernel, check: Check | None = None) -> State:
        """Run a kernel that takes slabs of any shape."""
        return self._run(label, self.strategy.tiles, kernel, check)

    def keep(self, operand: Floats) -> Floats:
        """Return an operand as it was when this job first got here.

        Another machine's LAPACK may flip a vector's sign, which would spoil a half-done pass.
        """
        if self._journal is None:
            return operand
        name = f"operand-{next(self._numbers)}"
        if recalled := self._journal.recall(name):
            return recalled[1]["operand"]
        self._journal.record(name, 0, {"operand": operand})
        return operand

    def _run(self, label: str, sweep: Sweep, kernel: Kernel, check: Check | None) -> State:
        name = f"pass-{next(self._numbers)}"
        one_pass = Pass(
            self.matrix.tiles, sweep, self.matrix.precision, kernel, self.dropped, self._to_gpu
        )
        self.reads += sweep.slices
        done, total = (self._journal and self._journal.recall(name)) or (0, {})
        share = self.n_bytes * sweep.slices // sweep.tasks
        waits = self._journal is not None or self.strategy.holds_segments
        step = sweep.segment_tasks if waits else sweep.tasks
        with progress_bar(label, share * sweep.tasks, share * done, self._progress) as bar:
            for first in range(done, sweep.tasks, step):
                batch = range(first, min(first + step, sweep.tasks))
                graph, root, leaves = self._graph(one_pass, batch, check)
                watched = [] if bar.disable else leaves
                [state] = scheduler.run(
                    graph, [root], watched, lambda _: bar.update(share), self.strategy.threads
                )
                total = tasks.merge(check, total, state)
                del state
                if self._journal is not None:
                    self._journal.record(name, batch.stop, total)
        return total

    def _graph(
        self, one_pass: Pass, batch: range, check: Check | None
    ) -> tuple[dict[Any, Any], Any, list[Any]]:
        token = uuid.uuid4().hex
        shared, checker = f"pass-{token}", f"check-{token}"
        graph: dict[Any, Any] = {
            shared: DataNode(shared, one_pass),
            checker: DataNode(checker, check),
        }
        leaves = [(f"read-{token}", task) for task in batch]
        chunks: list[Any] = []
        for key, task in zip(leaves, batch):
            keys = list(self._chunk_keys(one_pass, task))
            chunks += keys
            graph[key] = Task(
                key, tasks.read, TaskRef(shared), task, TaskRef(checker), *map(TaskRef, keys)
            )
        if chunks:
            graph |= cull(self._chunk_graph, chunks)[0]

        def merged(a: Any, b: Any) -> Any:
            key = (f"merge-{token}", len(graph))
            graph[key] = Task(key, tasks.merge, TaskRef(checker), TaskRef(a), TaskRef(b))
            return key

        def tree(keys: list[Any]) -> Any:
            half = len(keys) // 2
            return merged(tree(keys[:half]), tree(keys[half:])) if half else keys[0]

        size = one_pass.sweep.segment_tasks
        root = tree(leaves[:size])
        for first in range(size, len(leaves), size):
            root = merged(root, tree(leaves[first : first + size]))
        return graph, root, leaves

    def _chunk_keys(self, one_pass: Pass, task: int) -> Iterator[Any]:
        """Yield the chunks that Dask must hand a task: none, if it can read them itself."""
        tiles = one_pass.tiles
        if tiles.sources is None:
            for i, j in tasks.tiles_of(tiles, one_pass.sweep, task):
                part, index = tiles.locate(i, j)
                yield (self.matrix.parts[part].array.name, *index)

    @cached_property
    def _chunk_graph(self) -> dict[Any, Any]:
        return optimized_graph([part.array for part in self.matrix.parts])


def optimized_graph(arrays: list[Any]) -> dict[Any, Any]:
    """Return one graph that computes every chunk of the arrays, under the same keys."""
    graph = dask.highlevelgraph.HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    keys = [array.__dask_keys__() for array in arrays]
    return dict(arrays[0].__dask_optimize__(graph, keys))
