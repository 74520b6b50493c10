"""What the planner is told, and what it answers."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streampca._errors import size_text


class Problem(NamedTuple):
    """The samples × features matrix, as a grid of chunks."""

    heights: NDArray[np.int64]  # Samples in each row of chunks; a guess if not `is_counted`.
    widths: NDArray[np.int64]  # Features in each column of chunks.
    value_bytes: float  # Per value once read. Less than a number's size for sparse blocks.
    product_bytes: int  # 4 or 8
    n_groups: int = 1
    has_trend: bool = False
    is_counted: bool = True
    is_direct: bool = True  # Whether tasks read chunks themselves, or are handed them by Dask.
    is_sparse: bool = False
    on_gpu: bool = False
    density: float = 1  # The share of values stored, where that is known.

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.heights.sum()), int(self.widths.sum())


class Resources(NamedTuple):
    """Where the job runs. With no worker processes, the driver runs the tasks."""

    memory: int  # For each process that runs tasks.
    driver_memory: int
    threads: int  # In each process that runs tasks.
    workers: int = 0
    segment_tasks: int | None = None


class Sweep(NamedTuple):
    """How one pass is cut: into regions of chunks, regions into tasks, tasks into segments."""

    row_step: int  # Chunks in a region, down.
    column_step: int  # Chunks in a region, across.
    slices: int  # Above 1, a region is read this many times, keeping a slice of its columns.
    slab_axis: int  # A region is multiplied in slabs, cut along this axis
    slab_length: int  # to at most this length.
    regions: int
    tasks: int
    segment_tasks: int  # A checkpoint is taken after this many tasks.


class Strategy(NamedTuple):
    """How the engine is to run a plan."""

    strips: Sweep  # The solver's main pass.
    tiles: Sweep  # A pass that needs neither whole rows nor whole columns.
    whole: str  # What a region of `strips` holds: "rows", "columns" or "neither".
    threads: int
    holds_segments: bool  # Whether to finish a segment before starting the next, to save memory.
    block: int = 0  # Randomized: vectors multiplied in a pass,
    capacity: int = 0  # and vectors kept before a restart.
    keeps_loadings: bool = False  # Whether memory is spent to save the read for the components.


@dataclass(frozen=True)
class Plan:
    """What `fit` will do. Sizes are bytes in memory, before any compression.

    For the randomized solver `passes`, `bytes_read` and `tasks` are upper bounds: it stops
    when it has converged. `peak_bytes` is the forecast for the busiest process, above its
    idle size. `n_samples` is None for Dask arrays of unknown chunk sizes.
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
    _strategy: Strategy | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as JSON values, with a `version`."""
        shown = {name: value for name, value in asdict(self).items() if not name.startswith("_")}
        return {"version": 1, **shown}

    def __str__(self) -> str:
        bound = "at most " if self.solver == "randomized" else ""
        samples = "an unknown number of" if self.n_samples is None else f"{self.n_samples:,}"
        rows = {
            "data": f"{samples} samples × {self.n_features:,} features",
            "solver": f"{self.solver}: {self.reason}",
            "modes": f"{self.n_components:,}",
            "passes": f"{bound}{self.passes}",
            "bytes read": bound + size_text(self.bytes_read),
            "tasks": f"{bound}{self.tasks:,}",
            "peak per task": size_text(self.peak_task_bytes),
            "peak on driver": size_text(self.peak_driver_bytes),
            "peak per process": f"{size_text(self.peak_bytes)} of {size_text(self.memory_limit)}",
        }
        return "\n".join(f"{name:17}{value}" for name, value in rows.items())


def plan_to_json(plan: Plan) -> dict[str, Any]:
    """Return all of a plan, so that a resumed job is cut exactly as it first was."""
    return asdict(plan)


def plan_from_json(stored: dict[str, Any]) -> Plan:
    strips, tiles, *rest = stored["_strategy"]
    return replace(Plan(**stored), _strategy=Strategy(Sweep(*strips), Sweep(*tiles), *rest))
