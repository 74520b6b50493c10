"""What the planner is told, and what it answers."""

from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import cache, cached_property
from typing import NamedTuple

from streampca._errors import size_text
from streampca._math.arrays import Ints


class Traffic(NamedTuple):
    """What one read asks of the storage."""

    n_bytes: float = 0
    requests: float = 0
    is_distant: bool = False
    is_fetched_ahead: bool = False  # Into the task's own memory. Local files use the page cache.
    may_be_kept: bool = False  # Whether its bytes pass through our hands, and so can go to a disk.
    latency: float | None = None  # As measured. No choice depends on it, so that reruns agree.


@dataclass(frozen=True, eq=False)
class Problem:
    """The samples × features matrix, as a grid of chunks."""

    heights: Ints  # Samples in each row of chunks; a guess if not `is_counted`.
    widths: Ints  # Features in each column of chunks.
    value_bytes: float  # Per value once read. Less than a number's size for sparse chunks.
    product_bytes: int  # 4 or 8
    n_groups: int = 1
    n_covariates: int = 0
    n_fields: int = 1
    is_weighted: bool = False
    is_counted: bool = True
    is_direct: bool = True  # Whether tasks read chunks themselves, or Dask computes them.
    is_sparse: bool = False
    on_gpu: bool = False
    density: float = 1  # The share of values stored, where that is known.
    source_bytes: float = 0  # What one chunk is computed or decoded from.
    held_bytes: float = 0  # The samples' labels, and reductions that Dask's chunks depend on.
    reads_before: int = 0  # For those reductions.
    cached_bytes: float = 0  # Per value, if kept between passes; 0 if that would save nothing.
    is_part: bool = False  # Whether more samples will be merged with these.
    is_exact_in_float32: bool = False  # Short integers, of which float64 was not demanded.
    has_checkpoint: bool = False
    traffic: Traffic = Traffic()
    disk_bytes: int = 0  # The room in each process for fetched bytes.
    step_copies: int = 0  # Of a slab, made by the steps before the statistic.
    overread: float = 1  # Values decoded for each one kept, as under a selection.
    reads_after: int = 0  # Passes that follow the fit, if it has cached the data.

    @cached_property
    def shape(self) -> tuple[int, int]:
        return int(self.heights.sum()), int(self.widths.sum())

    @cached_property
    def largest_chunk(self) -> tuple[int, int]:
        return int(self.heights.max()), int(self.widths.max())

    @property
    def n_bytes(self) -> float:
        return self.shape[0] * self.shape[1] * self.value_bytes

    @property
    def chunk_bytes(self) -> float:
        return self.largest_chunk[0] * self.largest_chunk[1] * self.value_bytes

    @property
    def has_design(self) -> bool:
        return self.n_groups > 1 or self.n_covariates > 0 or self.is_weighted


class PartitionSettings(NamedTuple):
    """The Dask settings, under `streampca`, that overrule the planner."""

    tasks: int | None = None  # In a pass, if there are chunks enough.
    segment_tasks: int | None = None
    slabs_per_chunk: int | None = None  # With it, no two chunks are joined along a slab.
    memory_cache: bool = True


class Resources(NamedTuple):
    """Where the job runs. With no worker processes, the driver runs the tasks."""

    memory: int  # For each process that runs tasks.
    driver_memory: int
    threads: int  # In each process that runs tasks.
    workers: int = 0
    settings: PartitionSettings = PartitionSettings()

    @property
    def all_threads(self) -> int:
        return self.threads * max(self.workers, 1)


class Partition(NamedTuple):
    """How one pass is cut. A task reads regions of chunks, one at a time, in slabs."""

    row_step: int  # Chunks in a region, down.
    column_step: int  # Chunks in a region, across.
    reads: int  # Above 1, a region is read this many times, keeping a share of its columns.
    slab_axis: int  # A region is cut into slabs along this axis,
    slab_length: int  # to at most this length.
    regions: int
    tasks: int
    segment_tasks: int  # A checkpoint is taken after this many tasks.
    fan_in: int = 2  # The most tasks whose results one task merges.
    is_placed: bool = False  # Whether neighbouring tasks are sent to one worker.

    @property
    def all_tasks(self) -> int:
        """Those that read, and those that merge."""
        whole, rest = divmod(self.tasks, self.segment_tasks)
        each = whole * (_merges(self.segment_tasks, self.fan_in) + 1)
        return self.tasks + each + (_merges(rest, self.fan_in) if rest else -1)


@cache
def _merges(parts: int, fan_in: int) -> int:
    if parts <= fan_in:
        return int(parts > 1)
    return 1 + _merges(parts // 2, fan_in) + _merges(parts - parts // 2, fan_in)


class Schedule(NamedTuple):
    """How a plan's passes are run. It fixes the order of every sum."""

    whole: str | None  # What the solver's slabs hold whole: "rows" or "columns".
    whole_partition: Partition
    free_partition: Partition  # For a pass that takes slabs of any shape.
    threads: int
    holds_segments: bool  # Whether to finish a segment before starting the next, to save memory.
    block: int = 0  # For iteration: vectors multiplied in a pass,
    capacity: int = 0  # and vectors kept before a restart.
    keeps_loadings: bool = False  # Whether memory is spent to save the read for the components.
    refines: bool = False  # Whether a float32 solve is corrected by a pass in float64.
    sketches: bool = False  # Whether iteration starts from a sketch.
    cached_bytes: int = 0  # In each process, of the first pass's chunks, for later passes.
    # These change no sum, so a checkpoint does not hold them.
    ahead_bytes: int = 0  # That a task may fetch before it needs them.
    share_on_disk: float = 0  # Of the fetched bytes, which later passes find there.

    @property
    def is_read_once(self) -> bool:
        return self.cached_bytes > 0 or self.share_on_disk == 1


@dataclass(frozen=True)
class Plan:
    """What `fit` will do, from `plan`.

    Attributes
    ----------
    solver, reason : str
        The method, and why it was chosen.
    n_samples, n_features, n_components : int
        `n_samples` is None for Dask arrays whose chunks have unknown lengths.
    passes, bytes_read, tasks : int
        Reads of the input, their uncompressed size, and Dask's tasks. For the randomized solver
        these are upper bounds, and `likely_passes` is the usual number.
    seconds : float
        A rough forecast, for common processors.
    requests, bytes_fetched : int
        The usual numbers for a bucket or a server, and 0 for local data.
    peak_task_bytes, peak_driver_bytes, peak_bytes, memory_limit : int
        Forecasts for one task, the driver and the busiest process, above its idle size; and
        what a process may use.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> streampca.plan(np.ones((20, 5000)), n_components=3).to_dict()["solver"]
    'gram'
    """

    solver: str
    reason: str
    n_samples: int | None
    n_features: int
    n_components: int
    passes: int
    bytes_read: int
    tasks: int
    peak_task_bytes: int
    peak_driver_bytes: int
    peak_bytes: int
    memory_limit: int
    likely_passes: int = 0
    seconds: float = 0
    requests: int = 0
    bytes_fetched: int = 0
    _schedule: Schedule | None = field(default=None, repr=False)
    _exact: "Plan | None" = field(default=None, repr=False)  # Run if iteration proves slow.
    _most_passes: int | None = field(default=None, repr=False)  # Before that.
    _warnings: tuple[str, ...] = field(default=(), repr=False)  # They end the reason, too.

    def to_dict(self) -> dict[str, str | float | None]:
        """Give the plan for other programs.

        Returns
        -------
        dict
            Its attributes as JSON values, with a `version`.
        """
        shown = [spec.name for spec in fields(self) if spec.repr]
        return {"version": 1, **{name: getattr(self, name) for name in shown}}

    def __str__(self) -> str:
        bound = "at most " if 0 < self.likely_passes < self.passes else ""
        samples = "an unknown number of" if self.n_samples is None else f"{self.n_samples:,}"
        rows = {
            "data": f"{samples} samples × {self.n_features:,} features",
            "solver": f"{self.solver}: {self.reason}",
            "modes": f"{self.n_components:,}",
            "passes": f"likely {self.likely_passes}, {bound}{self.passes}"
            if bound
            else self.passes,
            "bytes read": bound + size_text(self.bytes_read),
            "fetched": f"{size_text(self.bytes_fetched)} in about {self.requests:,} requests",
            "time": f"about {timedelta(seconds=max(round(float(f'{self.seconds:.2g}')), 1))}",
            "tasks": f"{bound}{self.tasks:,}",
            "peak per task": size_text(self.peak_task_bytes),
            "peak on driver": size_text(self.peak_driver_bytes),
            "peak per process": f"{size_text(self.peak_bytes)} of {size_text(self.memory_limit)}",
        }
        if not self.requests:
            del rows["fetched"]
        return "\n".join(f"{name:17}{value}" for name, value in rows.items())
