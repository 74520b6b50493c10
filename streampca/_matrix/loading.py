"""Bring a task its chunks in order: from memory if they are kept, or else fetched ahead."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef

from streampca._fetch.cache import Cache, cache_of
from streampca._fetch.prefetch import Prefetch
from streampca._fetch.ranges import Fetch, Range, fetch_now
from streampca._fetch.read_ahead import reading_ahead
from streampca._matrix.chunks import ChunkGrid
from streampca._run.blas import in_task
from streampca._run.plan import Partition

Ready = Mapping[tuple[int, int], Any]  # Chunks that Dask has brought, by their place in the grid.


class Region(NamedTuple):
    """Chunks that a task holds at once."""

    rows: range
    columns: range
    kept: slice  # The columns of the matrix that it keeps of them.


@dataclass(frozen=True)
class Loader:
    grid: ChunkGrid
    ahead_bytes: int  # For each task.
    cache_token: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token

    def regions(self, partition: Partition, task: int) -> Iterator[Region]:
        """Regions run down before across, so that a task's partial results overlap."""
        n_rows, n_columns, edges = (
            len(self.grid.rows),
            len(self.grid.widths),
            self.grid.column_edges,
        )
        for number in range(*(partition.regions * i // partition.tasks for i in (task, task + 1))):
            place, read = divmod(number, partition.reads)
            across, down = divmod(place, -(-n_rows // partition.row_step))
            rows = range(n_rows)[down * partition.row_step :][: partition.row_step]
            columns = range(n_columns)[across * partition.column_step :][: partition.column_step]
            start, stop = int(edges[columns.start]), int(edges[columns.stop])
            kept = [start + (stop - start) * i // partition.reads for i in (read, read + 1)]
            yield Region(rows, columns, slice(*kept))

    @contextmanager
    def loading(
        self, partition: Partition, task: int, ready: Ready
    ) -> Iterator[Iterator[tuple[Region, Iterable[Iterable[Any]]]]]:
        """Yield a task's regions, each with its rows of chunks, which are decoded on demand."""
        grid, cache, regions = (
            self.grid,
            cache_of(self.cache_token),
            list(self.regions(partition, task)),
        )
        cache.tasks.add((partition, task))
        # Whole columns may come from chunks that are far wider, which must pass one at a time.
        in_runs = grid.reads_runs and partition.slab_axis == 0 and not (cache.holds_chunks or ready)

        def runs(region: Region) -> list[range]:
            return [region.rows] if in_runs else [range(i, i + 1) for i in region.rows]

        def requests(region: Region) -> Iterator[Range]:
            for rows in runs(region):
                for j in region.columns:
                    if (rows.start, j) not in ready and (rows.start, j) not in cache:
                        yield from grid.requests(rows, j)

        def chunk(rows: range, j: int) -> Any:
            if (index := (rows.start, j)) in ready:
                return ready[index]
            return cache.chunk(index, grid.share(*index), partial(grid.decode, rows, j, fetch))

        def chunks(region: Region) -> tuple[Region, Iterable[Iterable[Any]]]:
            return region, (map(partial(chunk, rows), region.columns) for rows in runs(region))

        with self._fetching((x for region in regions for x in requests(region)), cache) as fetch:
            yield map(chunks, reading_ahead(regions, requests) if fetch is fetch_now else regions)

    def gathering(self, partition: Partition) -> tuple[list[Any], dict[Any, Any]]:
        """Return the keys and the graph of tasks that share out the loading of every chunk."""
        loader = TaskRef((f"loader-{self.token}", 0))
        keys = [(f"load-{self.token}", task) for task in range(partition.tasks)]
        graph = {key: Task(key, Loader._gather, loader, partition, key[1]) for key in keys}
        return keys, graph | {loader.key: DataNode(loader.key, self)}

    def _gather(self, partition: Partition, task: int) -> Ready:
        """Return the chunks if they are kept in memory. Otherwise they wait on the disk."""
        found: dict[tuple[int, int], Any] = {}
        keeps = cache_of(self.cache_token).holds_chunks
        with in_task(), self.loading(partition, task, {}) as regions:
            for region, rows in regions:
                for i, row in zip(region.rows, rows):
                    loaded = {(i, j): chunk for j, chunk in zip(region.columns, row)}
                    found |= loaded if keeps else {}
        return found

    def _fetching(self, ranges: Iterable[Range], cache: Cache) -> AbstractContextManager[Fetch]:
        if all(source.is_local for source in self.grid.sources) and cache.disk is None:
            return nullcontext(fetch_now)
        return Prefetch(ranges, self.ahead_bytes, cache.disk)
