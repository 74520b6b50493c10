"""What runs on a worker: read regions of tiles, cut them into slabs, and call a kernel."""

import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streampca._math.arrays import Block, Ints, as_float, dense, namespace
from streampca._math.slabs import Panel, Slab
from streampca._math.state import State, merge_states
from streampca._matrix.matrix import Tiles
from streampca._run import gpu
from streampca._run.blas import kernel_conditions
from streampca._run.plan import Sweep

Kernel = Callable[[Iterable[Slab]], State]
Check = Callable[[State], None]  # Raises as soon as a partial result dooms the job.
Handed = dict[tuple[int, int], Block]


class Region(NamedTuple):
    """Tiles that a task holds at once."""

    rows: range
    columns: range
    kept: slice  # The columns of the matrix that it keeps of them.


def region(tiles: Tiles, sweep: Sweep, number: int) -> Region:
    """Regions run down before across, so that a task's partial results overlap."""
    n_rows, n_columns = len(tiles.rows), len(tiles.widths)
    number, piece = divmod(number, sweep.slices)
    across, down = divmod(number, -(-n_rows // sweep.row_step))
    rows = range(n_rows)[down * sweep.row_step :][: sweep.row_step]
    columns = range(n_columns)[across * sweep.column_step :][: sweep.column_step]
    start, stop = (int(tiles.column_edges[j]) for j in (columns.start, columns.stop))
    edges = [start + (stop - start) * i // sweep.slices for i in (piece, piece + 1)]
    return Region(rows, columns, slice(*edges))


def regions_of(tiles: Tiles, sweep: Sweep, task: int) -> Iterator[Region]:
    first, last = (sweep.regions * i // sweep.tasks for i in (task, task + 1))
    return (region(tiles, sweep, number) for number in range(first, last))


@dataclass(frozen=True)
class Pass:
    """One read of the data. It is a single node of the graph, which every task refers to."""

    tiles: Tiles
    sweep: Sweep
    precision: str
    kernel: Kernel
    dropped: Ints | None  # Rows to read as empty, in order.
    to_gpu: bool
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token  # Dask would pickle every operand and open file, twice, to compare.

    def slabs(self, task: int, handed: Handed) -> Generator[Slab]:
        def load(region: Region) -> tuple[Region, Panel]:
            rows = [[self._tile(i, j, region, handed) for j in region.columns] for i in region.rows]
            return region, Panel(rows)

        regions = regions_of(self.tiles, self.sweep, task)
        for region, panel in (gpu.one_ahead if self.to_gpu else map)(load, regions):  # type: ignore[operator]
            labels = self.tiles.labels(region.rows)
            top, left = int(self.tiles.row_edges[region.rows.start]), region.kept.start
            cut = panel.cut(self.sweep.slab_axis, self.sweep.slab_length)
            for down, along, stored, is_copy in cut:
                rows = slice(top + down.start, top + down.stop)
                columns = slice(left + along.start, left + along.stop)
                with gpu.turn(stored):
                    stored = self._drop(stored, rows)
                    yield Slab(stored, self.precision, labels.take(down), rows, columns, is_copy)
            del panel, cut
            stored = None  # Free this region before the next is read.

    def _tile(self, i: int, j: int, region: Region, handed: Handed) -> Block:
        tile = self.tiles.tile(i, j, handed.get((i, j)))
        if self.sweep.slices > 1:
            left = int(self.tiles.column_edges[j])
            tile = tile[
                :, max(region.kept.start - left, 0) : max(region.kept.stop - left, 0)
            ].copy()
        return gpu.upload(tile) if self.to_gpu else tile

    def _drop(self, stored: Block, rows: slice) -> Block:
        if self.dropped is None:
            return stored
        first, last = np.searchsorted(self.dropped, [rows.start, rows.stop])
        if first == last:
            return stored
        values = as_float(dense(stored), self.precision)
        is_dropped = np.isin(np.arange(rows.start, rows.stop), self.dropped[first:last])
        xp = namespace(values)
        return xp.where(xp.asarray(is_dropped[:, None]), xp.nan, values)


def read(one_pass: Pass, task: int, check: Check | None, *blocks: Block) -> State:
    """Return the state of one task's regions. `blocks` are their chunks, if Dask reads them."""
    handed = dict(zip(tiles_of(one_pass.tiles, one_pass.sweep, task), blocks)) if blocks else {}
    # Closing gives up the task's turn on the GPU, even if the kernel fails.
    with kernel_conditions(), closing(one_pass.slabs(task, handed)) as slabs:
        state = one_pass.kernel(slabs)
    if check is not None:
        check(state)
    return state


def merge(check: Check | None, a: State, b: State) -> State:
    with kernel_conditions():
        state = merge_states(a, b)
    if check is not None:
        check(state)
    return state


def tiles_of(tiles: Tiles, sweep: Sweep, task: int) -> Iterator[tuple[int, int]]:
    for region in regions_of(tiles, sweep, task):
        yield from ((i, j) for i in region.rows for j in region.columns)
