"""Run the passes of a job: a tree of tasks for each segment, then a running total."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from itertools import count
from typing import Any, Protocol

import numpy as np
from dask.optimization import cull

from streampca._math.arrays import Floats
from streampca._math.excerpt import Excerpted, Pieces, Window
from streampca._run.caching import JobCaches
from streampca._run.execution import Segment, Work, run
from streampca._run.plan import Partition, Schedule
from streampca._run.progress import progress_bar
from streampca._run.scheduler import current_client
from streampca._run.tree import Check, Reading, Tree, merge

# Segments this long are for many threads, most of which would wait for the slowest at each end.
_WORTH_OVERLAPPING = 64


class Journal(Protocol):
    """Where a job's entries, each a pass or an operand, outlive the process."""

    def recall(self, kind: str, number: int) -> tuple[int, Any] | None:
        """Return how many tasks were done, and their result."""

    def record(self, kind: str, number: int, n_tasks: int, result: Any) -> None:
        """Store an entry, and forget those after it."""


class Passes:
    """The reads of one job, in order. The order of every merge is fixed, so reruns agree."""

    def __init__(
        self,
        schedule: Schedule,
        journal: Journal | None,
        progress: bool | None,
        caches: JobCaches | None = None,
        reads: int = 0,
        window: Window | None = None,
    ) -> None:
        """The first pass keeps an excerpt, if it is given a window."""
        self.schedule, self.window = schedule, window
        self.excerpt: Pieces = {}
        self.count = reads  # Of passes over the matrix.
        self.reads = reads  # Of the input, which are fewer if it is cached.
        self.caches = caches or JobCaches()
        self._persisted: dict[Any, Any] = {}  # Graph nodes for chunks that Dask has computed.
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

    def confirm(self, operand: Floats) -> None:
        """Forget any later passes that were stored, unless they were made with this operand."""
        if self._journal is None:
            return
        number = next(self._numbers)
        recalled = self._journal.recall("operand", number)
        if not (recalled and np.array_equal(recalled[1], operand)):
            self._journal.record("operand", number, 0, operand)

    def aside(self, partition: Partition) -> "Passes":
        """Return passes over other data, which share the journal and are counted apart."""
        other = copy(self)
        other.schedule = self.schedule._replace(
            free_partition=partition, cached_bytes=0, share_on_disk=0
        )
        other.reads, other.window, other.caches = 0, None, JobCaches()
        return other

    def release(self) -> None:
        """Free the cache, which a traceback might otherwise keep alive."""
        self._persisted.clear()
        self.caches.close()

    def run(
        self,
        label: str,
        reading: Reading,
        n_bytes: float,
        chunk_graph: Callable[[], Mapping[Any, Any]],
        check: Check | None,
    ) -> Any:
        number, partition, journal = next(self._numbers), reading.partition, self._journal
        self.count += 1
        self.reads += (not self._has_read) if self.schedule.is_read_once else partition.reads
        self._has_read = True
        done, total = (journal and journal.recall("pass", number)) or (0, None)
        if self.window is not None:
            check = check and partial(_check_result, check)
            if total is not None and not isinstance(total, Excerpted):
                total = Excerpted(total, {})  # A checkpoint need not hold an excerpt.
        share = n_bytes * partition.reads // partition.tasks
        # Dask would compute the chunks of every segment at once, as nothing holds those back.
        overlaps = (
            not reading.keys(0) and _WORTH_OVERLAPPING <= partition.segment_tasks < partition.tasks
        )
        overlaps &= bool(journal or current_client())  # Workers may die, and lose what they hold.
        is_stepwise = self.schedule.holds_segments or (journal and not overlaps)
        step, arrived = partition.segment_tasks if is_stepwise else partition.tasks, {}

        def receive(leaves: list[Any], part: Any) -> None:
            nonlocal done, total
            arrived[leaves[0][1]] = leaves[-1][1] + 1, part
            while done in arrived:
                done, part = arrived.pop(done)
                total = part if total is None else merge(check, total, part)
                if journal:
                    journal.record("pass", number, done, total)

        with progress_bar(label, share * partition.tasks, share * done, self._progress) as bar:
            for first in range(done, partition.tasks, step):
                tree = Tree(reading, range(first, min(first + step, partition.tasks)), check)
                keys = [] if overlaps else [tree.join_roots()]
                work = self._work(tree, reading, chunk_graph)._replace(
                    keys=keys,
                    watched=[] if bar.disable else tree.leaves,
                    on_done=lambda _: bar.update(share),
                    segments=[
                        Segment(leaves, root, partial(receive, leaves))
                        for root, leaves in tree.roots.items()
                        if overlaps
                    ],
                )
                parts, kept = run(work)
                self._persisted |= kept
                if not overlaps:
                    receive(tree.leaves, parts[0])
                del parts
        self.window = None
        if isinstance(total, Excerpted):
            total, self.excerpt = total
        return total

    def _work(
        self, tree: Tree, reading: Reading, chunk_graph: Callable[[], Mapping[Any, Any]]
    ) -> Work:
        """Add the chunks that tasks do not load themselves, and say where each task should run."""
        needed = dict.fromkeys(key for leaf in tree.leaves for key in reading.keys(leaf[1]))
        graph = tree.graph | {key: self._persisted[key] for key in needed if key in self._persisted}
        if fresh := [key for key in needed if key not in self._persisted]:
            graph |= cull(chunk_graph(), fresh)[0]
        kept = fresh if self.schedule.cached_bytes and not reading.gathered else []
        places = dict(tree.places) if reading.partition.is_placed else {}
        places |= {key: (i + 0.5) / len(reading.gathered) for i, key in enumerate(reading.gathered)}
        # A task returns to the worker that has its data.
        ran = self.caches.open()
        homes = {key: ran.get((reading.partition, key[1])) for key in tree.leaves}
        return Work(graph, kept=kept, places=places, homes=homes, threads=self.schedule.threads)


def _check_result(check: Check, found: Excerpted) -> None:
    check(found.result)
