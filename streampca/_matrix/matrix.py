"""The lazy matrix that every solver, and `transform`, reads."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from array_api_compat import is_cupy_array

from streampca._debugging import fast_paths_are_on
from streampca._kernels.csr import CSRKernel
from streampca._kernels.gpu import GPUKernel
from streampca._kernels.half import HalfKernel
from streampca._kernels.integers import IntegerKernel
from streampca._math.arrays import Floats, Mask, is_short_integer
from streampca._math.slab import DENSE, Kernel, Product, Samples, Slab
from streampca._math.steps import EmptyRows, Step, TakeColumns
from streampca._matrix import projection
from streampca._matrix.chunks import ChunkGrid
from streampca._matrix.derived import Derived
from streampca._matrix.fields import Field
from streampca._matrix.identity import Identity
from streampca._matrix.loading import Loader
from streampca._matrix.reading import Reading, Statistic
from streampca._matrix.traffic import traffic_of
from streampca._run.passes import Passes
from streampca._run.plan import Problem
from streampca._run.tree import Check


class Matrix:
    """Samples × features: an immutable recipe of chunked arrays and of steps on their slabs.

    Columns run chunk after chunk, not in the arrays' order; see `grid.column_positions`.
    """

    passes: Passes
    _derived: Derived

    def __init__(
        self, fields: Sequence[Field], samples: Samples, *, is_double: bool, to_gpu: bool
    ) -> None:
        self.fields, self.samples, self._to_gpu = fields, samples, to_gpu
        self._is_double = is_double
        self.grid = ChunkGrid(fields, samples)
        self.shape = (int(self.grid.row_edges[-1]), int(self.grid.column_edges[-1]))
        self.precision = precision_for([field.array.dtype for field in fields], is_double)
        self._on_gpu = to_gpu or any(is_cupy_array(field.meta) for field in fields)
        self.kernel, self._stored_grid = self._kernel_and_grid()
        self._steps: tuple[Step, ...] = ()
        self._whole: str | None = None  # What the steps need slabs to hold whole.

    @cached_property
    def identity(self) -> Identity:
        return Identity([field.array for field in self.fields])

    def select(self, rows: Mask | None = None, columns: Mask | None = None) -> "Matrix":
        """Keep some rows and columns. The other rows keep their numbers, and read as empty."""
        selected = self if rows is None else self.map(EmptyRows(np.flatnonzero(~rows)))
        if columns is not None and not columns.all():
            selected = selected.map(TakeColumns(columns))
            selected.shape = (self.shape[0], int(columns.sum()))
        return selected

    def map(self, step: Step) -> "Matrix":
        """Apply a step to each slab as it is read."""
        return self._with(_steps=(*self._steps, step))

    def in_float64(self) -> "Matrix":
        return self._with(precision="float64")

    def in_float32(self) -> "Matrix":
        return self._with(precision="float32")

    def in_whole_rows(self) -> "Matrix":
        return self._with(_whole="rows")

    def run_by(self, passes: Passes, derived: Derived) -> "Matrix":
        """Return the matrix ready to be reduced, as a plan has it."""
        return self._with(passes=passes, _derived=derived)

    def run_beside(self, main: "Matrix", derived: Derived) -> "Matrix":
        """Return the matrix ready for passes on any slabs, among those planned for another."""
        partition, (tallest, _) = main.passes.schedule.free_partition, self.problem.largest_chunk
        step = max(partition.row_step * main.problem.largest_chunk[0] // tallest, 1)
        regions = -(-len(self.grid.rows) // step) * len(self.grid.widths)
        partition = partition._replace(
            row_step=step, regions=regions, tasks=min(regions, max(partition.tasks, 8))
        )
        if not self.problem.is_direct:  # Dask computes all of a task's chunks at once.
            partition = partition._replace(tasks=regions)
        return self.run_by(main.passes.aside(partition), derived)

    def reduce(
        self, label: str, statistic: Statistic, whole: str | None = None, check: Check | None = None
    ) -> Any:
        """Read once, and merge the statistic of all slabs, which hold whole "rows" or "columns"."""
        schedule = self.passes.schedule
        assert whole in (None, schedule.whole)
        partition = schedule.whole_partition if whole or self._whole else schedule.free_partition
        loader = Loader(self._stored_grid, schedule.ahead_bytes, self.passes.caches.token)
        graph: Callable[[], Mapping[Any, Any]] = self._derived.graph
        gathered: list[Any] = []
        # Few tasks that need whole columns would each load much of the data, one after another.
        is_uneven = partition.reads > 1 or (
            schedule.cached_bytes and partition.tasks < schedule.free_partition.tasks
        )
        if self.grid.sources and schedule.is_read_once and partition.slab_axis == 1 and is_uneven:
            gathered, loads = loader.gathering(schedule.free_partition)
            graph = loads.copy
        how = (self.precision, self.kernel, self._steps, statistic, self.passes.window)
        reading = Reading(loader, partition, *how, tuple(gathered))
        return self.passes.run(label, reading, self.problem.n_bytes, graph, check)

    def project(self, operand: Floats, product: Product = Slab.times, width: int = 0) -> da.Array:
        """Return the product with an (n, k) matrix, lazily, as (*samples, width or k)."""
        operand = operand.astype(self.precision)
        how = {"to_gpu": self._to_gpu, "product": product, "width": width or operand.shape[1]}
        return projection.project(self.fields, self.grid, self._steps, operand, **how)

    @cached_property
    def problem(self) -> Problem:
        fields, grid = self.fields, self.grid
        density = grid.sources[0].density if grid.sources else None
        held: Sequence[Any] = self._stored_grid.sources or [field.array for field in fields]
        value_bytes = sum(x.dtype.itemsize * field.n_features for x, field in zip(held, fields))
        value_bytes /= grid.column_edges[-1]
        packed = (
            getattr(source, "packed_bytes", field.array.dtype.itemsize) * field.n_features
            for field, source in zip(fields, grid.sources or fields)
        )
        packed_bytes = sum(packed) / grid.column_edges[-1]
        is_counted = bool(np.isfinite(fields[0].array.size))
        if self._on_gpu or not is_counted or self.identity.is_in_memory:
            packed_bytes = 0
        elif density is not None and packed_bytes:
            packed_bytes = density * (packed_bytes + 4)
        overread = max((source.overread for source in grid.sources), default=1)
        return Problem(
            grid.rows.sizes,
            grid.widths,
            # A sparse value has its column number too.
            float(value_bytes if density is None else density * (value_bytes + 4)),
            np.dtype(self.precision).itemsize,
            self.samples.n_groups,
            self.samples.n_covariates,
            n_fields=len(fields),
            is_weighted=self.samples.weight is not None or self.samples.mask is not None,
            is_counted=is_counted,
            is_direct=bool(grid.sources),
            is_sparse=density is not None or scipy.sparse.issparse(fields[0].meta),
            on_gpu=self._on_gpu,
            is_exact_in_float32=not self._is_double
            and all(is_short_integer(x.dtype) for x in held),
            traffic=traffic_of(grid, self.identity, math.prod(self.shape) * value_bytes),
            cached_bytes=float(packed_bytes),
            density=1 if density is None else density,
            overread=overread,
        )

    def _kernel_and_grid(self) -> tuple[Kernel, ChunkGrid]:
        """Return the kernel of every pass, and the grid that gives the slabs which it takes."""
        grid, dtypes = self.grid, [field.array.dtype for field in self.fields]
        if self._on_gpu:
            return GPUKernel(), grid
        if not fast_paths_are_on():
            return DENSE, grid
        has_sparse_source = any(source.density is not None for source in grid.sources)
        if has_sparse_source or any(scipy.sparse.issparse(field.meta) for field in self.fields):
            return CSRKernel(), grid
        if all(map(is_short_integer, dtypes)):
            return IntegerKernel(), grid
        if codes := grid.as_codes():
            return IntegerKernel(fill=codes[1]), codes[0]
        return (HalfKernel() if np.float16 in dtypes else DENSE), grid

    def _with(self, **changes: Any) -> "Matrix":
        changed = copy(self)
        vars(changed).update(changes)
        return changed


def precision_for(dtypes: Sequence[np.dtype[Any]], is_double: bool) -> str:
    """Short floats are multiplied in float32; all else, integers too, in float64."""
    is_short = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
    return "float32" if is_short and not is_double else "float64"
