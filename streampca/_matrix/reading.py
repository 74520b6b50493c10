"""What runs on a worker: read regions of chunks, and give their slabs to a statistic."""

import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from streampca._math.arrays import Array
from streampca._math.excerpt import Excerpted, Pieces, Window
from streampca._math.slab import Slab
from streampca._math.steps import Step
from streampca._matrix.chunks import ChunkGrid
from streampca._matrix.slabs import slabs_of
from streampca._run import gpu
from streampca._run.plan import Cut

Statistic = Callable[[Iterable[Slab]], Any]  # Its result has `merge`, or is None if empty.


class _Region(NamedTuple):
    """Chunks that a task holds at once."""

    rows: range
    columns: range
    kept: slice  # The columns of the matrix that it keeps of them.


@dataclass(frozen=True)
class Reading:
    grid: ChunkGrid
    cut: Cut
    precision: str
    steps: tuple[Step, ...]
    statistic: Statistic
    to_gpu: bool
    is_cached: bool
    window: Window | None = None  # Of an excerpt to return with the result.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token  # Dask would pickle every operand and open file, twice, to compare.

    def __call__(self, task: int, *chunks: Array) -> Any:
        computed = dict(zip(self._indices(task), chunks)) if chunks else {}
        pieces: Pieces = {}
        # Closing frees the GPU for other threads, even if the statistic fails.
        with closing(self._slabs(task, computed, pieces)) as slabs:
            result = self.statistic(slabs)
        return result if self.window is None or result is None else Excerpted(result, pieces)

    def keys(self, task: int) -> list[Any]:
        reads_itself = self.grid.sources and not self.is_cached
        return [] if reads_itself else [self.grid.key(*each) for each in self._indices(task)]

    def _slabs(
        self, task: int, computed: dict[tuple[int, int], Array], pieces: Pieces
    ) -> Generator[Slab]:
        def load(region: _Region) -> tuple[_Region, list[list[Array]]]:
            count = len(region.rows) if as_one else 1
            return region, [
                [
                    self._chunk(i, j, count, region.kept, computed.get((i, j)))
                    for j in region.columns
                ]
                for i in region.rows[::count]
            ]

        grid, cut, mapped = self.grid, self.cut, gpu.one_ahead if self.to_gpu else map
        # Whole columns may come from chunks that are far wider, which must pass one at a time.
        as_one = grid.reads_runs and cut.slab_axis == 0 and not computed
        for region, chunks in mapped(load, self._regions(task)):  # type: ignore[operator]
            rows = slice(int(grid.row_edges[region.rows.start]), None)
            whole = Slab(None, self.precision, grid.samples(region.rows), rows, region.kept)
            if self.window is not None:
                pieces |= self.window.pieces_of(chunks, rows.start, region.kept.start)
            yield from slabs_of(chunks, whole, cut.slab_axis, cut.slab_length, self.steps)
            del chunks  # Free this region before the next is read.

    def _chunk(self, i: int, j: int, count: int, kept: slice, computed: Array) -> Array:
        chunk = self.grid.chunk(i, j, computed, count)
        if self.cut.reads > 1:
            left = int(self.grid.column_edges[j])
            chunk = chunk[:, max(kept.start - left, 0) : max(kept.stop - left, 0)]
            if not (self.is_cached and computed and computed.finish is None):
                chunk = chunk.copy()  # A view would keep the rest in memory.
        return gpu.upload(chunk) if self.to_gpu else chunk

    def _indices(self, task: int) -> Iterator[tuple[int, int]]:
        return (index for each in self._regions(task) for index in product(each.rows, each.columns))

    def _regions(self, task: int) -> Iterator[_Region]:
        """Regions run down before across, so that a task's partial results overlap."""
        grid, cut = self.grid, self.cut
        n_rows, n_columns = len(grid.rows), len(grid.widths)
        for number in range(*(cut.regions * i // cut.tasks for i in (task, task + 1))):
            place, read = divmod(number, cut.reads)
            across, down = divmod(place, -(-n_rows // cut.row_step))
            rows = range(n_rows)[down * cut.row_step :][: cut.row_step]
            columns = range(n_columns)[across * cut.column_step :][: cut.column_step]
            start, stop = (int(grid.column_edges[j]) for j in (columns.start, columns.stop))
            edges = [start + (stop - start) * i // cut.reads for i in (read, read + 1)]
            yield _Region(rows, columns, slice(*edges))
