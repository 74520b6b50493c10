"""Cut a pass into regions and tasks, and forecast its memory and time. Solvers add these up."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from streampca._kernels.csr import DENSE_ENOUGH
from streampca._math.gaps import GapPolicy
from streampca._run import distance
from streampca._run.plan import Partition, Problem, Resources, Schedule

MIB = 1 << 20
# Rates of one core with AVX2, on zstd chunks. Mostly they rank choices.
_SECONDS_PER_BYTE_READ = 1.5e-9
_SECONDS_PER_BYTE_CENTRED = 0.3e-9
_SECONDS_PER_BYTE_CACHED = 0.2e-9  # The system must clear fresh memory.
_SECONDS_PER_BYTE_MERGED = 1.5e-9
_SECONDS_PER_CHUNK_UNPACKED = 1e-4
_SECONDS_PER_BYTE_SENT = 2e-9  # Between workers.
_FLOAT32_FLOPS = 55e9
DRIVER_FLOPS = 50e9  # In float64, on its own threads.

_SLAB_BYTES = 32 * MIB  # With less, the Python for each slab would keep threads waiting.
_SMALL_SLAB_BYTES = 2 * MIB  # For small data or little memory. It is as quick on a few threads.
_LEAST_SLAB_BYTES = MIB // 2  # Less is mostly Python, so is the last resort.
_LONGEST_SLAB = 1 << 17  # Longer float32 sums lose digits.
_LARGE_SLAB_BYTES = 40 * MIB
_GPU_SLAB_BYTES = 512 * MIB
_TASK_BYTES = 256 * MIB  # What a task reads, given data enough.
_COMPUTED_BYTES = 64 * MIB  # The same where Dask computes all of a task's chunks before it starts.
_MOST_TASKS = 4096
_MOST_FAN_IN = 8
_SHARE_WORTH_PLACING = 0.01
_SHARE_RETURNED = 0.05  # Of the data, by all the tasks of a pass, unless each thread has only one.


class Budget(NamedTuple):
    """A problem, the options that bear on its cost, and how freely memory is spent on speed."""

    problem: Problem
    resources: Resources
    k: int
    gaps: GapPolicy
    max_passes: int
    may_switch: bool = False
    is_by_field: bool = False  # Whether each variable is scaled as a whole.
    threads: int = 1
    shrink: int = 1  # Divides the sizes of slabs and tasks.
    holds_segments: bool = False
    caches: bool = False  # In memory.

    @property
    def ahead_bytes(self) -> int:
        most = distance.ahead_bytes(self.problem.traffic, self.resources.memory, self.threads)
        return int(most / self.shrink)

    @property
    def enough_tasks(self) -> int:
        """So many that few wait long for the last. Workers differ in speed more than threads."""
        return max(32, 16 * self.threads * max(2 * self.resources.workers, 1))


class PassCost(NamedTuple):
    partition: Partition
    task_bytes: float
    process_bytes: float
    seconds: float  # Apart from reading.
    threads: int  # That are busy.


class Cost(NamedTuple):
    """One way for a solver to run a job."""

    schedule: Schedule
    method: str  # In words, for the plan.
    passes: int  # Over the matrix, at most.
    reads: int  # Of the input, at most.
    likely_passes: float
    likely_reads: float
    tasks: int
    task_bytes: float
    driver_bytes: float
    peak_bytes: float  # Of a process that runs tasks.
    seconds: float  # By which it is chosen. Bytes that are fetched again count for more.
    forecast: float  # The seconds that it should really take.
    fetches: float  # How many times the data usually crosses a network.
    order: float  # Of the matrix that LAPACK is given.
    rank: int = 0  # In the solver's own order of preference, whatever the forecasts.


class Solver(NamedTuple):
    """All that the rest of the package knows of a solver."""

    name: str
    solve: Callable[..., Any]  # (Matrix, Request) -> Solution
    costs: Callable[[Budget], Iterator[Cost]]  # The ways it could run, whether or not they fit.
    largest_order: int  # Beyond it LAPACK's 32-bit workspace sizes overflow, at times silently.
    whole: str | None = None  # What its slabs must hold whole.
    is_exact: bool = True
    is_automatic: bool = True  # Whether the planner may choose it unasked.
    is_double: bool = False  # Whether it always multiplies in float64.
    form: Any = None  # How it holds its moments, if one read of mergeable moments is all it needs.
    reason: str = "as asked"  # For running it, when it is the only one offered.


def total_cost(
    budget: Budget,
    whole: str | None,
    method: str,
    main: tuple[PassCost, int],
    free: tuple[PassCost, int],
    *,
    held: float,
    driver: float,
    order: float,
    flops: float = 0,  # On the driver.
    first: PassCost | None = None,  # A pass before the others, on the main one's cut.
    likely: float | None = None,  # How many times the main pass is run, if not always the most.
    maps: bool = True,  # Whether it keeps something for every feature.
) -> Cost:
    """Add up passes, each run a number of times, that keep `held` bytes between them."""
    problem, workers = budget.problem, budget.resources.workers
    runs = [(run, times) for run, times in (main, free) if times]
    graph = 3000 * len(problem.heights) * len(problem.widths) * (not problem.is_direct)
    m, n = problem.shape
    always = (2 * feature_bytes(budget, n) + 40 * n) * maps + graph + problem.held_bytes
    process = max(run.process_bytes for run, _ in runs) + held
    process = max(process, first.process_bytes if first else 0) + always
    # Tasks move between workers. To gather whole columns, each needs all the chunks.
    is_gathered = main[0].partition.reads > 1
    cached_share = budget.caches * (1 if is_gathered else min(2 / max(workers, 1), 1))
    cached = m * n * problem.cached_bytes * cached_share

    runs += [(first, 1)] if first else []
    usual = [(main[0], likely or main[1]), *runs[1:]]
    passes, likely_passes = (
        sum(run.partition.reads * t for run, t in each) for each in (runs, usual)
    )
    reading = read_seconds(problem)
    seconds = sum(run.seconds * times for run, times in usual)
    if budget.caches:
        unpacking = 0.0
        if problem.cached_bytes < problem.value_bytes:
            unpacking = sum(t for _, t in usual) * problem.n_bytes * _SECONDS_PER_BYTE_CENTRED
            # Each region of a gathering visits every chunk, and the first ones need fresh memory.
            visits = (main[0].partition.reads - 1) * len(problem.heights)
            fresh = main[0].task_bytes * main[0].threads * (main[0].partition.slab_axis == 1)
            unpacking += visits * _SECONDS_PER_CHUNK_UNPACKED + 2 * fresh * _SECONDS_PER_BYTE_CACHED
        reading += m * n * problem.cached_bytes * _SECONDS_PER_BYTE_CACHED + unpacking
        seconds += reading / (budget.threads * max(workers, 1))
        seconds += cached * _SECONDS_PER_BYTE_SENT if workers and is_gathered else 0
    else:
        seconds += sum(reading * run.partition.reads * times / run.threads for run, times in usual)
        seconds += reading * problem.reads_after / main[0].threads

    on_disk = 0.0
    if not budget.caches and passes + problem.reads_after > 1:
        on_disk = distance.share_on_disk(problem, budget.resources, is_gathered)
    rereads = 0 if budget.caches else likely_passes + problem.reads_after - 1
    copies = 1.0
    if workers and on_disk:  # Each worker has its own disk, and passes may use other workers.
        idle = max(1 - main[0].partition.tasks / workers, 0) * (len(runs) > 1)
        copies = min(workers, main[0].partition.reads) + idle
    fetches = problem.reads_before + max(1 + rereads * (1 - on_disk), copies)
    seconds += (
        distance.processor_seconds(problem.traffic, fetches, rereads * on_disk) / main[0].threads
    )
    waiting = partial(_waiting, budget, main[0], fetches, seconds / likely_passes)
    again = (fetches - 1) * problem.traffic.n_bytes * problem.traffic.is_distant
    price = again * distance.PRICE_PER_BYTE_FETCHED_AGAIN / (budget.threads * max(workers, 1))
    seconds += flops / DRIVER_FLOPS

    schedule = Schedule(
        whole, main[0].partition, free[0].partition, budget.threads, budget.holds_segments
    )
    schedule = schedule._replace(
        cached_bytes=math.ceil(cached), ahead_bytes=budget.ahead_bytes, share_on_disk=on_disk
    )
    if on_disk and workers:
        partitions = {
            x: getattr(schedule, x)._replace(is_placed=True)
            for x in ("whole_partition", "free_partition")
        }
        schedule = schedule._replace(**partitions)
    if budget.caches:
        method += "; the data stays in memory after one read"
    elif on_disk:
        part = "the data" if schedule.is_read_once else f"{on_disk:.0%} of the data"
        method += f"; {part} stays on a local disk after one read"
    return Cost(
        schedule,
        method,
        passes=problem.reads_before + sum(times for _, times in runs),
        reads=problem.reads_before + (1 if schedule.is_read_once else int(passes)),
        likely_passes=problem.reads_before + likely_passes,
        likely_reads=problem.reads_before + (1 if schedule.is_read_once else likely_passes),
        tasks=sum(run.partition.all_tasks * times for run, times in runs),
        task_bytes=max(run.task_bytes for run, _ in runs),
        driver_bytes=driver + always,
        peak_bytes=cached + (process if workers else max(process, driver + always)),
        seconds=seconds + waiting(distance.USUAL_LATENCY) + price,
        forecast=seconds + waiting(problem.traffic.latency or distance.USUAL_LATENCY),
        fetches=fetches * problem.traffic.is_distant,
        order=order,
    )


def _waiting(
    budget: Budget, run: PassCost, fetches: float, pass_seconds: float, latency: float
) -> float:
    """Return the seconds for which processors wait for the network."""
    traffic, processes = budget.problem.traffic, max(budget.resources.workers, 1)
    if not traffic.is_distant:
        return 0
    wire = distance.wire_seconds(traffic, latency, budget.ahead_bytes, budget.threads, processes)
    if not traffic.is_fetched_ahead:
        return fetches * wire
    starts = math.ceil(run.partition.tasks / run.threads) * distance.first_wait(traffic, latency)
    return fetches * (starts + max(wire - pass_seconds, 0))


def read_seconds(problem: Problem) -> float:
    return problem.n_bytes * problem.overread * _SECONDS_PER_BYTE_READ


def sparse_share(problem: Problem) -> float:
    """The time of a sparse product over that of the dense one."""
    return 1 if problem.has_design else min(problem.density / DENSE_ENOUGH, 1)


def feature_bytes(budget: Budget, width: int) -> float:
    """The size of the moments of some features. Under gaps each has its own regression."""
    g, p = budget.problem.n_groups, budget.problem.n_covariates
    return 8 * width * ((2 * g + 1) * (1 + p) + p * p * budget.gaps.fits_features_apart)


def shortest_for_products(problem: Problem, whole: str | None) -> int:
    """Each slab's product is added to a sum of its own, so slabs should be far larger than that."""
    if sparse_share(problem) < 1:
        return 4096
    length = problem.shape[whole == "rows"] * problem.product_bytes
    return min(max(_LARGE_SLAB_BYTES // length, 96), 256) if whole else 64


def free_pass(budget: Budget, vectors: int) -> PassCost:
    """The features' moments, or one product with `vectors` columns, chunk by chunk."""
    width = budget.problem.largest_chunk[1]
    result = max(feature_bytes(budget, width), 8 * width * vectors)
    flops = 2 * vectors * sparse_share(budget.problem)
    shortest = shortest_for_products(budget.problem, None)
    return one_pass(
        budget, None, shortest_slab=shortest, flops=flops, result=result, scratch=result
    )


def one_pass(
    budget: Budget,
    whole: str | None,
    *,
    shortest_slab: int,  # BLAS loses speed on fewer rows or columns than this.
    flops: float,  # For each value.
    result: float,  # Bytes that every task returns, however little it read.
    scratch: float,  # Other bytes in each task.
    slab_copies: float = 2,
    reads: int = 1,
) -> PassCost:
    problem, resources = budget.problem, budget.resources
    m, n = problem.shape
    row_step, column_step, slab_length, height, width = _region(budget, whole, shortest_slab, reads)
    regions = math.ceil(len(problem.heights) / row_step)
    regions *= math.ceil(len(problem.widths) / column_step) * reads
    region_bytes = max(height * width * problem.value_bytes, 1)
    slab_rows, slab_columns = (height, slab_length) if whole == "columns" else (slab_length, width)
    slab_bytes = slab_rows * slab_columns * problem.product_bytes

    seconds = m * n * problem.product_bytes * _SECONDS_PER_BYTE_CENTRED * sparse_share(problem)
    seconds *= 1 + 2 * problem.has_design
    seconds += m * n / max(slab_rows * slab_columns, 1) * result * _SECONDS_PER_BYTE_CENTRED
    seconds += (
        m * n * flops / _FLOAT32_FLOPS * problem.product_bytes / 4 / (1 + 99 * problem.on_gpu)
    )
    threads = budget.threads * max(resources.workers, 1)
    reading = reads * read_seconds(problem)
    merges_worth = (seconds + reading) / max(result * _SECONDS_PER_BYTE_MERGED, 1e-9)
    tasks = _count_tasks(problem.n_bytes, merges_worth, threads, budget.enough_tasks)
    if resources.workers and not problem.has_checkpoint:  # Results cross the network.
        tasks = min(
            tasks, threads * max(int(_SHARE_RETURNED * problem.n_bytes / result / threads), 1)
        )
    segment = max(16, 8 * threads)
    if problem.traffic.is_distant and problem.traffic.is_fetched_ahead:
        busy_seconds = seconds + reading + distance.processor_seconds(problem.traffic, 1, 0)
        each = distance.tasks_for_a_thread(
            problem.traffic, busy_seconds / threads, problem.has_checkpoint
        )
        tasks = min(tasks, each * threads)
        segment = threads * min(max(each // 4, 1), 8) if problem.has_checkpoint else segment
    if not problem.is_direct:
        at_once = max(_COMPUTED_BYTES, min(result * budget.shrink, _TASK_BYTES)) / budget.shrink
        tasks = max(tasks, math.ceil(regions / max(at_once // region_bytes, 1)))
    tasks = min(resources.settings.tasks or tasks, regions)
    segment = threads if budget.holds_segments else segment
    # Dask deals tasks out in turn, so every merge would fetch a result from another worker.
    is_placed = bool(resources.workers) and problem.is_direct
    is_costly = tasks * result > _SHARE_WORTH_PLACING * problem.n_bytes or tasks <= 2 * threads
    is_placed &= is_costly or budget.caches  # Passes that are cut otherwise must find their chunks.
    if is_placed and not (problem.has_checkpoint or budget.holds_segments):
        segment = tasks
    segment = resources.settings.segment_tasks or segment
    # A worker's threads finish their results together in any case.
    fan_in = _MOST_FAN_IN if result < MIB else budget.threads * bool(resources.workers)
    fan_in = min(max(fan_in, 2), _MOST_FAN_IN)

    # Beside the region is the chunk being decoded, or what that is cut or computed from.
    is_cut = reads > 1 or not problem.is_direct or problem.source_bytes > problem.chunk_bytes
    task_bytes = max(problem.chunk_bytes, problem.source_bytes) * (1 + is_cut)
    computed = 2 * -(-regions // tasks) - 1  # Dask starts on the next task's chunks meanwhile.
    task_bytes += region_bytes * (1 + problem.on_gpu if problem.is_direct else computed)
    task_bytes += budget.ahead_bytes
    task_bytes += (slab_copies + problem.step_copies) * slab_bytes + result + scratch
    if problem.has_design:
        n_groups, p = min(problem.n_groups, slab_rows), problem.n_covariates
        task_bytes += (
            slab_bytes
            + slab_rows * (12 * min(n_groups, 40) + 48 * (1 + max(p, 1)))
            + 8 * (1 + max(p, 1)) * height
        )
        task_bytes += 40 * (n_groups + p) * slab_columns

    # Partial results wait at each level of the tree, beside the running total.
    levels = 1 if budget.holds_segments else math.ceil(math.log2(min(tasks, segment)))
    waiting = min(levels + (tasks > segment) + bool(resources.workers) * budget.threads, tasks - 1)
    process_bytes = min(budget.threads, tasks) * task_bytes + waiting * result
    axis = int(whole == "columns")
    partition = Partition(
        row_step, column_step, reads, axis, slab_length, regions, tasks, segment, fan_in, is_placed
    )
    busy = min(threads, tasks)
    seconds = (
        seconds * math.ceil(tasks / busy) / tasks
        + (tasks - 1) * result * _SECONDS_PER_BYTE_MERGED / busy
    )
    return PassCost(partition, task_bytes, process_bytes, seconds, busy)


def _region(
    budget: Budget, whole: str | None, shortest_slab: int, reads: int
) -> tuple[int, int, int, int, int]:
    """Return a region's chunks down and across, its slab length, its height and its width."""
    problem = budget.problem
    m, n = problem.shape
    tallest, widest = (max(size, 1) for size in problem.largest_chunk)
    across = max({"rows": n, "columns": m, None: widest}[whole], 1)
    slab_bytes = int(min(_SLAB_BYTES, problem.n_bytes / 32)) // budget.shrink
    if not problem.is_direct:  # Gathering chunks that Dask computes would only hold more.
        slab_bytes = _SMALL_SLAB_BYTES
    slab_bytes = _GPU_SLAB_BYTES if problem.on_gpu else max(slab_bytes, _SMALL_SLAB_BYTES)
    length = slab_bytes // (across * problem.product_bytes)
    length = length if length > 2 * shortest_slab else shortest_slab  # That is near enough.
    length = length if problem.on_gpu else min(length, _LONGEST_SLAB)
    if problem.n_groups > 64 and whole != "columns":
        length = min(length, 2048)  # With gaps, centring builds a rows × groups matrix.
    shortest = _LEAST_SLAB_BYTES // (across * problem.product_bytes) * (budget.shrink == 64)
    length = max(length // budget.shrink, min(shortest, length), 1)

    if n_slabs := budget.resources.settings.slabs_per_chunk:
        length = min(length, max((widest if whole == "columns" else tallest) // n_slabs, 2))

    # Small chunks are gathered until they fill a slab, but not so far that threads lack work.
    def step(chunk: int, count: int) -> int:
        enough = max(round(shortest_slab / budget.shrink / chunk), count // budget.enough_tasks)
        if n_slabs or not problem.is_counted:
            return 1
        return max(min(length // chunk, enough, count), 1)

    if whole == "columns":
        column_step = step(widest, len(problem.widths))
        width = math.ceil(min(column_step * widest, n) / reads)
        return len(problem.heights), column_step, max(min(length, width), 1), m, width
    row_step = step(tallest, len(problem.heights))
    height = min(row_step * tallest, m)
    length = height if height < 1.5 * length and budget.shrink == 1 and not n_slabs else length
    column_step = len(problem.widths) if whole == "rows" else 1
    return row_step, column_step, max(min(length, height), 1), height, across


def _count_tasks(data_bytes: float, merges_worth: float, threads: int, enough: int) -> int:
    """Return enough tasks to balance the load, and few enough that merging stays cheap.

    `merges_worth` is the time of the whole pass over the time of one merge.
    """
    wanted = min(
        max(data_bytes / _TASK_BYTES, enough),
        max(_MOST_TASKS, 64 * threads),
        merges_worth / 30,
    )
    tasks = 1 << max(int(wanted), 1).bit_length() - 1
    if tasks < 8 * threads and merges_worth > 2 * threads:
        tasks = math.ceil(tasks / threads) * threads
    return tasks
