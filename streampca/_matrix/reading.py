"""What runs on a worker: read regions of chunks, and give their slabs to a statistic."""

import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from streampca._math.arrays import Array
from streampca._math.excerpt import Excerpted, Pieces, Window
from streampca._math.slab import Kernel, Slab
from streampca._math.steps import Step
from streampca._matrix.loading import Loader, Region
from streampca._matrix.slabs import slabs_of
from streampca._run.plan import Partition

Statistic = Callable[[Iterable[Slab]], Any]  # Its result has `merge`, or is None if empty.


@dataclass(frozen=True)
class Reading:
    loader: Loader
    partition: Partition
    precision: str
    kernel: Kernel
    steps: tuple[Step, ...]
    statistic: Statistic
    window: Window | None = None  # Of an excerpt to return with the result.
    gathered: tuple[Any, ...] = ()  # The keys of tasks that load all the chunks for this pass.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token  # Dask would pickle every operand and open file, twice, to compare.

    def __call__(self, task: int, *given: Any) -> Any:
        if self.gathered:
            ready = {index: chunk for part in given for index, chunk in part.items()}
        else:
            ready = dict(zip(self._indices(task), given)) if given else {}
        pieces: Pieces = {}
        # Closing frees the GPU for other threads, even if the statistic fails.
        with closing(self._slabs(task, ready, pieces)) as slabs:
            result = self.statistic(slabs)
        return result if self.window is None or result is None else Excerpted(result, pieces)

    def keys(self, task: int) -> list[Any]:
        grid = self.loader.grid
        return [*self.gathered] if grid.sources else [grid.key(*x) for x in self._indices(task)]

    def _slabs(
        self, task: int, ready: dict[tuple[int, int], Any], pieces: Pieces
    ) -> Generator[Slab]:
        def as_matrices(loaded: tuple[Region, Iterable[Iterable[Any]]]) -> Any:
            region, rows = loaded
            return region, [
                [
                    self._chunk(block, j, region.kept, is_shared)
                    for j, block in zip(region.columns, row)
                ]
                for row in rows
            ]

        grid, partition = self.loader.grid, self.partition
        is_shared = bool(ready)  # Then the chunks stay in memory in any case.
        with self.loader.loading(partition, task, ready) as regions:
            for region, chunks in self.kernel.loading(as_matrices, regions):
                rows = slice(int(grid.row_edges[region.rows.start]), None)
                whole = Slab(None, self.precision, grid.samples(region.rows), rows, region.kept)
                whole = whole._replace(kernel=self.kernel)
                if self.window is not None:
                    found = self.window.pieces_of(chunks, rows.start, region.kept.start)
                    for place, piece in found.items():
                        pieces[place] = self.kernel.values(whole._replace(stored=piece))
                yield from slabs_of(
                    chunks, whole, partition.slab_axis, partition.slab_length, self.steps
                )
                del chunks  # Free this region before the next is read.

    def _chunk(self, block: Any, j: int, kept: slice, is_shared: bool) -> Array:
        grid = self.loader.grid
        if self.partition.reads == 1:
            chunk = grid.ravelled(block, j)
        else:
            left = int(grid.column_edges[j])
            columns = slice(max(kept.start - left, 0), max(kept.stop - left, 0))
            chunk = grid.ravelled(block, j, columns)
            if not is_shared:
                chunk = chunk.copy()  # A view would keep the rest in memory.
        return self.kernel.placed(chunk)

    def _indices(self, task: int) -> Iterator[tuple[int, int]]:
        regions = self.loader.regions(self.partition, task)
        return ((i, j) for each in regions for i in each.rows for j in each.columns)
