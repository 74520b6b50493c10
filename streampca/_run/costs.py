"""Cut one pass into regions and tasks, and forecast its memory and time."""

import math
from typing import NamedTuple

from streampca._run.plan import Problem, Resources, Sweep

MIB = 1 << 20
# Rates of one core. They only rank choices, so a factor of two hardly matters.
SECONDS_PER_BYTE_READ = 1.2e-9
SECONDS_PER_BYTE_MERGED = 1.5e-9
FLOAT32_FLOPS = 60e9

_SLAB_BYTES = 2 * MIB  # Stays in cache between centring and multiplying.
_GPU_SLAB_BYTES = 512 * MIB
_TASK_BYTES = 256 * MIB  # What a task reads, given data enough.
_HANDED_BYTES = 64 * MIB  # The same for tasks that Dask hands all their chunks at once.
_MOST_TASKS = 4096


class Effort(NamedTuple):
    """How freely memory is spent on speed."""

    threads: int
    shrink: int  # Divides the sizes of slabs and batches.
    holds_segments: bool


class Work(NamedTuple):
    """What a pass does with its slabs."""

    whole: str  # "rows", "columns" or "neither"
    shortest_slab: int  # BLAS loses speed on fewer rows or columns than this.
    flops: float  # For each value.
    state: float  # Bytes that every task returns, however little it read.
    scratch: float = 0  # Other bytes in each task.
    slab_copies: float = 2
    slices: int = 1


class Forecast(NamedTuple):
    """A sweep, and what it costs."""

    sweep: Sweep
    task_bytes: float
    process_bytes: float
    seconds: float


def forecast(problem: Problem, resources: Resources, effort: Effort, work: Work) -> Forecast:
    m, n = problem.shape
    row_step, column_step, slab_length, height, width = _region(problem, effort, work)
    regions = math.ceil(len(problem.heights) / row_step)
    regions *= math.ceil(len(problem.widths) / column_step) * work.slices
    region_bytes = max(height * width * problem.value_bytes, 1)
    chunk_bytes = int(problem.heights.max()) * int(problem.widths.max()) * problem.value_bytes
    slab_values = slab_length * (height if work.whole == "columns" else width)

    data_bytes = m * n * problem.value_bytes
    seconds = data_bytes * work.slices * SECONDS_PER_BYTE_READ
    seconds += (
        m * n * work.flops / FLOAT32_FLOPS * problem.product_bytes / 4 / (1 + 99 * problem.on_gpu)
    )
    threads = effort.threads * max(resources.workers, 1)
    tasks = _count_tasks(
        data_bytes, seconds / max(work.state * SECONDS_PER_BYTE_MERGED, 1e-9), threads
    )
    if not problem.is_direct:
        handed = max(_HANDED_BYTES / effort.shrink, min(work.state, _TASK_BYTES / effort.shrink))
        tasks = max(tasks, math.ceil(regions / max(handed // region_bytes, 1)))
    tasks = min(tasks, regions)
    segment = threads if effort.holds_segments else max(16, 8 * threads)
    segment = resources.segment_tasks or segment

    if problem.is_direct:  # The region, and the chunk being decoded.
        read_bytes = region_bytes * (1 + problem.on_gpu) + chunk_bytes * min(work.slices, 2)
    else:
        read_bytes = region_bytes * math.ceil(regions / tasks) + 2 * chunk_bytes
    design_bytes = 0.0
    if problem.n_groups > 1 or problem.has_trend:
        slab_rows = height if work.whole == "columns" else slab_length
        design_bytes = 12 * slab_rows * min(problem.n_groups + 4, slab_rows)
        design_bytes += slab_values * problem.product_bytes
    task_bytes = read_bytes + work.slab_copies * slab_values * problem.product_bytes
    task_bytes += design_bytes + work.state + work.scratch

    # Partial results wait at each level of the tree, beside the running total.
    levels = 1 if effort.holds_segments else math.ceil(math.log2(min(tasks, segment)))
    waiting = min(levels + (tasks > segment) + bool(resources.workers) * effort.threads, tasks - 1)
    process_bytes = min(effort.threads, tasks) * task_bytes + waiting * work.state
    axis = int(work.whole == "columns")
    sweep = Sweep(row_step, column_step, work.slices, axis, slab_length, regions, tasks, segment)
    return Forecast(sweep, task_bytes, process_bytes, seconds / min(threads, tasks))


def _region(problem: Problem, effort: Effort, work: Work) -> tuple[int, int, int, int, int]:
    """Return a region's chunks down and across, its slab length, its height and its width."""
    m, n = problem.shape
    tallest, widest = max(int(problem.heights.max()), 1), max(int(problem.widths.max()), 1)
    across = max({"rows": n, "columns": m, "neither": widest}[work.whole], 1)
    slab_bytes = _GPU_SLAB_BYTES if problem.on_gpu else _SLAB_BYTES
    length = max(slab_bytes // (across * problem.product_bytes), work.shortest_slab)
    if problem.n_groups > 64 and work.whole != "columns":
        length = min(length, 2048)  # Centring builds a rows × groups matrix.
    length = max(length // effort.shrink, 1)

    # Small chunks are gathered until they fill a slab, but not so far that threads go idle.
    def step(chunk: int, count: int) -> int:
        enough = max(math.ceil(work.shortest_slab / effort.shrink / chunk), count // 32)
        return max(min(length // chunk, enough, count), 1) if problem.is_counted else 1

    if work.whole == "columns":
        column_step = step(widest, len(problem.widths))
        width = math.ceil(min(column_step * widest, n) / work.slices)
        return len(problem.heights), column_step, max(min(length, width), 1), m, width
    row_step = step(tallest, len(problem.heights))
    height = min(row_step * tallest, m)
    column_step = len(problem.widths) if work.whole == "rows" else 1
    return row_step, column_step, max(min(length, height), 1), height, across


def _count_tasks(data_bytes: float, merges_worth: float, threads: int) -> int:
    """Return enough tasks to balance the load, and few enough that merging stays cheap.

    `merges_worth` is the time of the whole pass over the time of one merge.
    """
    wanted = min(
        max(data_bytes / _TASK_BYTES, 32), max(_MOST_TASKS, 64 * threads), merges_worth / 30
    )
    tasks = 1 << max(int(wanted), 1).bit_length() - 1
    if tasks < 8 * threads and merges_worth > 2 * threads:
        tasks = math.ceil(tasks / threads) * threads
    return tasks
